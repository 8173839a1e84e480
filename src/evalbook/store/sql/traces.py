"""The SQL store's projects and production traces. A trace that a run names is not one."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    and_,
    bindparam,
    exists,
    func,
    literal,
    select,
    tuple_,
)

from evalbook.errors import DataError
from evalbook.rows.clock import SECOND
from evalbook.rows.results import TASK, Batch, RunKey, RunRow, SpanRow, Spending
from evalbook.rows.traces import FEEDBACK, Feedback, ProjectOutline, TraceFilter, TraceRow
from evalbook.store.paging import chunks
from evalbook.store.protocol import PAGE_ROWS, TraceOrder
from evalbook.store.sql.database import Database, read_page, upsert
from evalbook.store.sql.scores import (
    claim_feedback,
    drop_unclaimed_feedback,
    put_feedback,
    traces_of_experiments,
)
from evalbook.store.sql.search import Search
from evalbook.store.sql.sessions import (
    current_versions,
    drop_evaluators_scores,
    refresh_sessions,
    rows_among,
)
from evalbook.store.sql.tables import (
    evaluations,
    projects,
    runs,
    spans,
    trace_scores,
    trace_sessions,
    traces,
)
from evalbook.tracing.feedback import ON_SPAN, feedback_on
from evalbook.tracing.production import late_feedback, summarise

_RUN_ORDER = (runs.c.ordinal, runs.c.repetition)
_SPAN_ORDER = (spans.c.start_time, spans.c.trace_id, spans.c.span_id)

# Built once, since every posted run and evaluation needs them.
_FROM_KEY = and_(
    runs.c.experiment_id == bindparam("experiment_id"),
    tuple_(*_RUN_ORDER) >= tuple_(bindparam("ordinal"), bindparam("repetition")),
)
_KEYS_FROM = select(*_RUN_ORDER).where(_FROM_KEY).order_by(*_RUN_ORDER).limit(bindparam("limit"))
_HAS_FAILED = select(runs.c.error.is_not(None)).where(
    *(runs.c[field] == bindparam(field) for field in RunKey._fields)
)

_KEYS_PER_PAGE = 10_000
# No conversation is longer. Past this, the id names something else, and each trace stands alone.
_MAX_TURNS = 1000
_ANY = select(traces.c.trace_id).limit(1)
_KEY = (traces.c.start_time, traces.c.trace_id)
_LATENCY = traces.c.end_time - traces.c.start_time
_NEWEST = [column.desc() for column in _KEY]
_ORDERS: dict[TraceOrder, Sequence[ColumnElement[Any]]] = {
    "newest": _NEWEST,
    "oldest": _KEY,
    "slowest": [_LATENCY.desc(), *_NEWEST],
    "dearest": [traces.c.cost.desc().nulls_last(), *_NEWEST],
}


class SqlProjects:
    database: Database

    def has_failed(self, key: RunKey) -> bool | None:
        """`None` when there is no such run."""
        with self.database.reading() as connection:
            failed = connection.scalar(_HAS_FAILED, key._asdict())
        return None if failed is None else bool(failed)

    def run_keys_from(self, first: RunKey, limit: int) -> list[RunKey]:
        with self.database.reading() as connection:
            rows = connection.execute(_KEYS_FROM, {**first._asdict(), "limit": limit})
            return [RunKey(first.experiment_id, *row) for row in rows]

    def runs_of_traces(self, trace_ids: list[str]) -> list[RunRow]:
        """The runs of at most `PAGE_ROWS` traces, without their outputs."""
        query = select(*list(runs.c)[:-1]).where(runs.c.trace_id.in_(trace_ids))
        with self.database.reading() as connection:
            return [RunRow(*row) for row in connection.execute(query)]

    def project_spans(
        self, project: str, before: tuple[int, str, str] | None, trace_ids: list[str]
    ) -> list[SpanRow]:
        """A page, newest first. No `trace_ids` means all."""
        query = select(spans).where(spans.c.project == project)
        if trace_ids:
            query = query.where(spans.c.trace_id.in_(trace_ids))
        if before is not None:
            bounds = (
                literal(value, each.type) for value, each in zip(before, _SPAN_ORDER, strict=True)
            )
            query = query.where(
                spans.c.start_time <= before[0], tuple_(*_SPAN_ORDER) < tuple_(*bounds)
            )
        query = query.order_by(*(column.desc() for column in _SPAN_ORDER)).limit(PAGE_ROWS)
        with self.database.reading() as connection:
            return read_page(connection, query, SpanRow._make, lambda span: len(span.attributes))

    def has_project(self, project: str) -> bool:
        query = select(spans.c.project).where(spans.c.project == project).limit(1)
        with self.database.reading() as connection:
            return connection.scalar(query) is not None

    def put_spans(self, rows: list[SpanRow]) -> None:
        """Store spans of any experiment, or of none. No two may have the same key."""
        with self.database.writing() as connection:
            upsert(connection, spans, rows)

    def adopt_trace(self, trace_id: str, experiment_id: str) -> None:
        with self.database.writing() as connection:
            adopt(connection, trace_id, experiment_id)

    def delete_evaluation_traces(self, experiment_id: str) -> None:
        """Delete the stray spans that the experiment's evaluations point to."""
        traces = select(evaluations.c.trace_id).where(evaluations.c.experiment_id == experiment_id)
        stray = spans.c.experiment_id.is_(None)
        with self.database.writing() as connection:
            connection.execute(spans.delete().where(stray, spans.c.trace_id.in_(traces)))

    def set_spending(self, key: RunKey, step: str, trace_id: str, spending: Spending) -> None:
        """Correct a run (`TASK`) or its evaluation of this name, if it still has this trace."""
        table = runs if step == TASK else evaluations
        update = table.update().filter_by(**key._asdict(), trace_id=trace_id)
        if step != TASK:
            update = update.filter_by(name=step)
        with self.database.writing() as connection:
            connection.execute(update.values(spending._asdict()))


def adopt(connection: Connection, trace_id: str, experiment_id: str) -> None:
    """Make the trace's stray spans the experiment's, so that they are deleted with it."""
    # An `IS NULL` here would draw the planner to the index of experiments, and to every stray.
    stray = spans.c.experiment_id.concat("").is_(None)
    update = spans.update().where(spans.c.trace_id == trace_id, stray)
    connection.execute(update.values(experiment_id=experiment_id))


class SqlTraces:
    database: Database

    def project_names(self) -> list[str]:
        with self.database.reading() as connection:
            return list(connection.scalars(select(projects.c.name).order_by(projects.c.name)))

    def projects(self) -> list[ProjectOutline]:
        column = traces.c
        query = select(
            projects.c.name,
            func.count(column.start_time),
            func.count(column.error),
            func.coalesce(func.sum(column.cost), 0.0),
            func.count(column.start_time) - func.count(column.cost),
            func.max(column.start_time),
        ).outerjoin_from(projects, traces, column.project == projects.c.name)
        with self.database.reading() as connection:
            rows = connection.execute(query.group_by(projects.c.name).order_by(projects.c.name))
            return list(map(ProjectOutline._make, rows))

    def trace_keys(
        self, wanted: TraceFilter, before: tuple[int, str] | None, limit: int
    ) -> list[tuple[int, str]]:
        key = tuple(trace_sessions.c["start_time", "id"]) if wanted.sessions else _KEY
        query = select(*key).order_by(*(each.desc() for each in key))
        query = query.limit(max(0, min(limit, _KEYS_PER_PAGE)))
        if before is not None:
            bounds = (literal(value, each.type) for value, each in zip(before, key, strict=True))
            query = query.where(key[0] <= before[0], tuple_(*key) < tuple_(*bounds))
        with self.database.reading() as connection:
            rows = connection.execute(query.where(*_conditions(connection, wanted)))
            return [(time, trace_id) for time, trace_id in rows]

    def find_traces(
        self, wanted: TraceFilter, order: TraceOrder, offset: int, limit: int
    ) -> list[str]:
        """The ids of those that match."""
        query = select(traces.c.trace_id).order_by(*_ORDERS[order]).offset(offset).limit(limit)
        with self.database.reading() as connection:
            return list(connection.scalars(query.where(*_conditions(connection, wanted))))

    def traces(self, trace_ids: list[str]) -> list[TraceRow]:
        with self.database.reading() as connection:
            rows = connection.execute(select(traces).where(traces.c.trace_id.in_(trace_ids)))
            found = {row.trace_id: TraceRow._make(row) for row in rows}
        return [found[each] for each in trace_ids if each in found]

    def delete_traces(self, wanted: TraceFilter) -> int:
        with self.database.writing() as connection:
            conditions = _conditions(connection, replace(wanted, sessions=False))
            query = select(traces.c.trace_id).where(*conditions).limit(PAGE_ROWS)
            trace_ids = _remove(connection, connection.scalars(query).all())
            connection.execute(spans.delete().where(spans.c.trace_id.in_(trace_ids)))
            if not trace_ids:
                drop_unclaimed_feedback(connection)
            return len(trace_ids)

    def put_traces(self, whole: Mapping[str, Sequence[SpanRow]]) -> list[str]:
        """Sum up at most `PAGE_ROWS` traces, given all the spans that each has so far.

        Returns why any feedback on their spans was left out.
        """
        with self.database.writing() as connection:
            return _put_traces(connection, whole)


def rebuild_traces(connection: Connection) -> None:
    """From the spans, which are all that an older format may have."""
    sent = select(spans.c.trace_id).where(spans.c.project.is_not(None))
    sent = sent.group_by(spans.c.trace_id).order_by(func.min(spans.c.start_time))
    for trace_ids in chunks(connection.scalars(sent).all(), 100):
        whole: dict[str, list[SpanRow]] = {trace_id: [] for trace_id in trace_ids}
        for row in connection.execute(select(spans).where(spans.c.trace_id.in_(trace_ids))):
            whole[row.trace_id].append(SpanRow._make(row))
        _put_traces(connection, whole)


def hand_over_traces(connection: Connection, batches: Sequence[Batch]) -> None:
    """Spans that came before their run passed for production's. They are the experiment's."""
    if connection.scalar(_ANY) is None:
        return
    named = {
        row.trace_id: batch.experiment_id
        for batch in batches
        for rows in (batch.runs, batch.evaluations)
        for row in rows
        if row.trace_id
    }
    for trace_ids in chunks(named):
        for trace_id in _remove(connection, trace_ids):
            adopt(connection, trace_id, named[trace_id])


def _remove(connection: Connection, trace_ids: Collection[str]) -> list[str]:
    """With their scores, and all that judged them as part of a session. Returns those found."""
    delete = traces.delete().where(traces.c.trace_id.in_(trace_ids))
    rows = connection.execute(delete.returning(traces.c.trace_id, traces.c.session)).all()
    if sessions := {row.session for row in rows}:
        drop_evaluators_scores(connection, sessions)
        refresh_sessions(connection, sessions)
        target = trace_scores.c.target
        is_over = target.in_(sessions) & ~exists().where(trace_sessions.c.id == target)
        for gone in (target.in_([row.trace_id for row in rows]), is_over):
            connection.execute(trace_scores.delete().where(gone))
    return [row.trace_id for row in rows]


def _put_traces(connection: Connection, whole: Mapping[str, Sequence[SpanRow]]) -> list[str]:
    taken = {id for id, each in whole.items() if any(span.experiment_id for span in each)}
    taken |= traces_of_experiments(connection, whole)
    if taken:
        _remove(connection, taken)
    own = {id: each for id, each in whole.items() if id not in taken}
    rows: list[TraceRow] = []
    feedback: list[Feedback | DataError] = []
    for each in own.values():
        late = late_feedback(each)
        if served := [span for span in each if span.span_id not in late]:
            rows.append(summarise(served))
        feedback += (
            one for span in each for one in feedback_on(span, is_late=span.span_id in late)
        )

    query = select(traces.c.trace_id, traces.c.session)
    earlier = dict(rows_among(connection, query, traces.c.trace_id, own))
    rows = sorted(_within_sessions(connection, rows, earlier), key=lambda row: row.start_time)
    upsert(connection, traces, rows)
    if feedback:  # Whether a span is late can change as others arrive, so it is derived anew.
        derived = trace_scores.c.target.in_(own) & trace_scores.c.source.startswith(ON_SPAN)
        connection.execute(trace_scores.delete().where(derived))
    claim_feedback(connection, rows, (span for each in own.values() for span in each))
    refresh_sessions(connection, dict.fromkeys([*(row.session for row in rows), *earlier.values()]))
    return list(put_feedback(connection, feedback).values())


def _within_sessions(
    connection: Connection, rows: list[TraceRow], earlier: dict[str, str]
) -> Iterator[TraceRow]:
    """The rows, of which those that find their session full are sessions of their own."""
    query, keys = select(*trace_sessions.c["id", "traces"]), {row.session for row in rows}
    sizes = Counter(dict(rows_among(connection, query, trace_sessions.c.id, keys)))
    for row in rows:
        is_new = earlier.get(row.trace_id) != row.session
        sizes[row.session] += is_new
        is_left_out = is_new and sizes[row.session] > _MAX_TURNS
        yield row._replace(session=row.trace_id) if is_left_out else row


def _conditions(connection: Connection, wanted: TraceFilter) -> Iterator[ColumnElement[bool]]:
    column = trace_sessions.c if wanted.sessions else traces.c
    if wanted.session_id is None:
        yield column.project == wanted.project
    else:  # The concatenation keeps the planner on the index of sessions.
        yield column.project.concat("") == wanted.project
        yield column.session_id == wanted.session_id
    if wanted.since is not None:
        yield column.start_time >= wanted.since
    if wanted.until is not None:
        yield column.start_time < wanted.until
    if wanted.status:
        yield column.error.is_(None) if wanted.status == "OK" else column.error.is_not(None)
    if wanted.min_latency is not None:
        seconds = column.latency if wanted.sessions else _LATENCY / float(SECOND)
        yield seconds >= wanted.min_latency
    if wanted.min_cost is not None:
        yield column.cost >= wanted.min_cost

    def in_a_turn(condition: ColumnElement[bool]) -> ColumnElement[bool]:
        if not wanted.sessions:
            return condition
        return exists().where(traces.c.session == column.id, condition)

    for each in wanted.attribute_hashes:
        yield in_a_turn(traces.c.attribute_hashes.contains(each))
        if wanted.sessions:
            yield ~column.superseded.contains(each)
    if wanted.text:
        search = Search(connection, wanted.text)
        said = search.in_json(traces.c.input) | search.in_json(traces.c.output)
        yield in_a_turn(said | search.in_text(traces.c.error))
    for has_score in _score_conditions(connection, wanted):
        target = trace_scores.c.target
        on_a_trace = in_a_turn(exists().where(target == traces.c.trace_id, has_score))
        on_itself = wanted.sessions and exists().where(target == column.id, has_score)
        yield on_a_trace | on_itself


def _score_conditions(connection: Connection, wanted: TraceFilter) -> Iterator[ColumnElement[bool]]:
    column = trace_scores.c
    for name, value in wanted.scores.items():
        version = current_versions(connection, wanted.project).get(name, FEEDBACK)
        if isinstance(value, str):
            has_value = Search(connection, value).is_all_of(column.label)
        else:
            has_value = column.score == value
        yield and_(column.name == name, column.version == version, has_value)
