"""The SQL store's projects and production traces. A trace that a run names is not one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, bindparam, func, literal, select, tuple_

from evalbook.rows.clock import SECOND, now
from evalbook.rows.results import TASK, Batch, RunKey, RunRow, SpanRow, Spending
from evalbook.rows.traces import ProjectOutline, TraceFilter, TraceRow
from evalbook.store.paging import chunks
from evalbook.store.protocol import PAGE_ROWS, TraceOrder
from evalbook.store.sql.database import Database, read_page, upsert
from evalbook.store.sql.search import Search
from evalbook.store.sql.tables import evaluations, projects, runs, spans, traces
from evalbook.tracing.production import summarise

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
        query = select(*_KEY).order_by(*_NEWEST).limit(max(0, min(limit, _KEYS_PER_PAGE)))
        if before is not None:
            bounds = (literal(value, each.type) for value, each in zip(before, _KEY, strict=True))
            query = query.where(_KEY[0] <= before[0], tuple_(*_KEY) < tuple_(*bounds))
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
            query = select(traces.c.trace_id).where(*_conditions(connection, wanted))
            trace_ids = connection.scalars(query.limit(PAGE_ROWS)).all()
            for table in (spans, traces):
                connection.execute(table.delete().where(table.c.trace_id.in_(trace_ids)))
            return len(trace_ids)

    def put_traces(self, whole: Mapping[str, Sequence[SpanRow]]) -> None:
        """Sum up at most `PAGE_ROWS` traces, given all the spans that each has so far."""
        with self.database.writing() as connection:
            _put_traces(connection, whole)


def rebuild_traces(connection: Connection) -> None:
    """From the spans, which are all that an older format may have."""
    sent = select(spans.c.trace_id).where(spans.c.project.is_not(None)).distinct()
    for trace_ids in chunks(connection.scalars(sent).all(), 100):
        whole = defaultdict(list)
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
        delete = traces.delete().where(traces.c.trace_id.in_(trace_ids))
        for trace_id in connection.scalars(delete.returning(traces.c.trace_id)).all():
            adopt(connection, trace_id, named[trace_id])


def _put_traces(connection: Connection, whole: Mapping[str, Sequence[SpanRow]]) -> None:
    taken = {id for id, each in whole.items() if any(span.experiment_id for span in each)}
    for table in (runs, evaluations):
        taken.update(
            connection.scalars(select(table.c.trace_id).where(table.c.trace_id.in_(list(whole))))
        )
    if taken:
        connection.execute(traces.delete().where(traces.c.trace_id.in_(taken)))
    rows = [summarise(each) for id, each in whole.items() if each and id not in taken]
    upsert(connection, traces, rows)
    upsert(connection, projects, ((name, now()) for name in {row.project for row in rows}))


def _conditions(connection: Connection, wanted: TraceFilter) -> Iterator[ColumnElement[bool]]:
    column = traces.c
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
        yield literal(wanted.min_latency * float(SECOND)) <= _LATENCY
    if wanted.min_cost is not None:
        yield column.cost >= wanted.min_cost
    for each in wanted.attribute_hashes:
        yield column.attribute_hashes.contains(each)
    if wanted.text:
        search = Search(connection, wanted.text)
        yield (
            search.in_json(column.input)
            | search.in_json(column.output)
            | search.in_text(column.error)
        )
