"""The SQL store's scores on production traces and sessions, and each project's stored state."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, select

from evalbook import words
from evalbook.binding.evaluator import read_kind
from evalbook.errors import DataError, UsageError
from evalbook.records import EvaluationResult
from evalbook.rows.clock import DAY, now
from evalbook.rows.results import RunKey, SpanRow
from evalbook.rows.traces import (
    FEEDBACK,
    Feedback,
    ScoreRow,
    StateRow,
    TraceOutline,
    TraceRow,
    label_row,
    session_key,
)
from evalbook.store.callers import caller, not_yours
from evalbook.store.paging import chunks
from evalbook.store.sql.database import Database, upsert
from evalbook.store.sql.sessions import (
    current,
    current_versions,
    read_outlines,
    refresh_sessions,
    rows_among,
    scores_of,
    turn_ids,
)
from evalbook.store.sql.tables import (
    evaluations,
    project_states,
    runs,
    session_scores,
    spans,
    trace_scores,
    trace_sessions,
    traces,
)
from evalbook.tracing.feedback import ON_SPAN, read_feedback_name

_ARRIVALS_PER_PAGE = 10_000
_DAYS_WAITED = 30


class SqlScores:
    database: Database

    def trace_outlines(self, ids: list[str], sessions: bool) -> list[TraceOutline]:
        with self.database.reading() as connection:
            return read_outlines(connection, ids, sessions)

    def turns(self, keys: list[str]) -> dict[str, list[str]]:
        with self.database.reading() as connection:
            return turn_ids(connection, keys)

    def arrivals(self, project: str, after: int) -> list[tuple[int, str]]:
        column = trace_sessions.c
        query = select(column.changed, column.id).order_by(column.changed).limit(_ARRIVALS_PER_PAGE)
        with self.database.reading() as connection:
            rows = connection.execute(
                query.where(column.project == project, column.changed > after)
            )
            return [(number, key) for number, key in rows]

    def trace_scores(self, project: str, ids: list[str], outdated: bool = False) -> list[ScoreRow]:
        with self.database.reading() as connection:
            rows = [row for each in scores_of(connection, ids).values() for row in each]
            return rows if outdated else current(rows, current_versions(connection, project))

    def score_names(self, project: str) -> list[str]:
        column = session_scores.c
        with self.database.reading() as connection:
            return [name for (name,) in firsts(connection, column.project == project, column.name)]

    def put_scores(self, rows: list[ScoreRow]) -> None:
        with self.database.writing() as connection:
            homes = _homes(connection, {row.target for row in rows})
            calls = defaultdict(set)
            for row in rows:
                calls[row.version, row.evaluation.evaluator].add(row.target)
            column = trace_scores.c
            for (version, evaluator), targets in calls.items():
                earlier = trace_scores.delete().filter_by(version=version, evaluator=evaluator)
                connection.execute(earlier.where(column.target.in_(targets)))
            _upsert(connection, (row for row in rows if row.target in homes))
            refresh_sessions(connection, {session for _, session in homes.values()})

    def add_feedback(self, feedback: Feedback) -> str | None:
        name, given = caller().name, feedback.evaluation
        if name and given.annotator and given.annotator != name:
            raise not_yours(name, given.annotator)
        person = name or given.annotator
        annotator = person if given.kind == "HUMAN" else None
        # Made anew, since a caller's row could claim any time, cost or evaluator.
        result, kind = given.result or EvaluationResult(), read_kind(given.kind)
        row = label_row(read_feedback_name(given.name), kind, result, now(), annotator)
        mine = feedback._replace(evaluation=row, source=f"@{person or ''}")
        with self.database.writing(create=True) as connection:
            _require_same_kind(connection, mine)
            for problem in put_feedback(connection, [mine]).values():
                raise UsageError(problem)
        return annotator

    def receive_feedback(self, given: Sequence[Feedback | DataError]) -> dict[int, str]:
        """Store all that can be. Returns why the others cannot, by their place."""
        with self.database.writing(create=True) as connection:
            return put_feedback(connection, given)

    def states(self, project: str) -> list[StateRow]:
        query = select(project_states).filter_by(project=project).order_by(project_states.c.name)
        with self.database.reading() as connection:
            return list(map(StateRow._make, connection.execute(query)))

    def swap_states(self, rows: list[StateRow], old_tokens: list[str | None]) -> bool:
        with self.database.writing() as connection:
            for row, old in zip(rows, old_tokens, strict=False):
                query = select(project_states.c.token).filter_by(project=row.project, name=row.name)
                # It has the new token when this call is repeated because its answer was lost.
                if connection.scalar(query) not in (old, row.token):
                    return False
            upsert(connection, project_states, rows)
            return True


def firsts(
    connection: Connection, where: ColumnElement[bool], *order: ColumnElement[Any]
) -> Iterator[Any]:
    """The first row for each text in the first column. With an index, the rest are never read."""
    query, last = select(*order).where(where).order_by(*order).limit(1), ""
    while row := connection.execute(query.where(order[0] > last)).first():
        yield row
        last = row[0]


def put_feedback(connection: Connection, given: Sequence[Feedback | DataError]) -> dict[int, str]:
    """An error stands for an item that could not be read."""
    problems, rows = {}, {}
    for at, each in enumerate(given):
        try:
            if isinstance(each, DataError):
                raise each
            rows[at] = ScoreRow(
                _target(connection, each), FEEDBACK, each.source, 0, each.evaluation
            )
        except DataError as error:
            problems[at] = str(error)
    targets = {row.target for row in rows.values()}
    homes, of_runs = _homes(connection, targets), traces_of_experiments(connection, targets)
    versions = functools.cache(functools.partial(current_versions, connection))
    for at, (target, *_, said) in rows.items():
        if target in of_runs:
            problems[at] = f"The trace {target} is an experiment's. Label its run instead."
        elif target in homes and said.name in versions(homes[target][0]):
            problems[at] = (
                f"In the project {homes[target][0]!r}, the name {said.name!r} belongs to an "
                f"evaluator. Use another, such as '{said.name}_human'."
            )
    _put_latest(connection, [row for at, row in rows.items() if at not in problems])
    refresh_sessions(connection, {session for _, session in homes.values()})
    return dict(sorted(problems.items()))


def traces_of_experiments(connection: Connection, trace_ids: Collection[str]) -> set[str]:
    """Those that a run or an evaluation names."""
    keys = runs.c.trace_id, evaluations.c.trace_id
    return {id for key in keys for (id,) in rows_among(connection, select(key), key, trace_ids)}


def claim_feedback(connection: Connection, rows: Sequence[TraceRow], of: Iterable[SpanRow]) -> None:
    """Give these traces the feedback that has waited for their spans or their sessions."""
    targets = {_waiting("span", span.span_id): span.trace_id for span in of}
    targets |= {_waiting("session", row.session_id): row.session for row in rows if row.session_id}
    for name, waiting in scores_of(connection, targets).items():
        connection.execute(trace_scores.delete().filter_by(target=name))
        _put_latest(connection, [row._replace(target=targets[name]) for row in waiting])


def drop_unclaimed_feedback(connection: Connection) -> None:
    """What has waited so long is about a trace that was never sent, or is deleted."""
    column = trace_scores.c
    homeless = (
        ~exists().where(key == column.target) for key in (traces.c.trace_id, trace_sessions.c.id)
    )
    is_old = column.end_time < now() - _DAYS_WAITED * DAY
    delete = trace_scores.delete().where(column.version == FEEDBACK, is_old, *homeless)
    dropped = connection.execute(delete.returning(column.target, column.source)).all()
    # The late spans that brought it are in no trace, and have the same words.
    carried = {target for target, source in dropped if source.startswith(ON_SPAN)}
    for chunk in chunks(carried - traces_of_experiments(connection, carried)):
        connection.execute(spans.delete().where(spans.c.trace_id.in_(chunk)))


def _require_same_kind(connection: Connection, feedback: Feedback) -> None:
    """As on a run, a model's label must not replace a person's, nor be mixed into their mean."""
    given, target = feedback.evaluation, _target(connection, feedback)
    query = select(trace_scores.c.kind).filter_by(target=target, name=given.name, version=FEEDBACK)
    if other := connection.scalar(query.where(trace_scores.c.kind != given.kind).limit(1)):
        raise UsageError(
            f"On this {feedback.about}, {given.name!r} is of kind {other}, not {given.kind}. "
            f"Pass kind={other!r}, or give the label another name."
        )


def _waiting(about: str, id: str) -> str:
    return f"span:{id}" if about == "span" else session_key("", id)


def _target(connection: Connection, feedback: Feedback) -> str:
    about, id = feedback.about, feedback.id
    if about == "trace":
        return id
    if about == "span":
        query = select(spans.c.trace_id).where(spans.c.span_id == id, spans.c.project.is_not(None))
        found = connection.scalars(query.limit(2)).all()
        advice = "Give the trace's id instead."
    elif feedback.project:
        return session_key(feedback.project, id)
    else:
        query = select(traces.c.project).filter_by(session_id=id).distinct()
        found = [session_key(project, id) for project in connection.scalars(query)]
        advice = "Name the project in the header x-project-name."
    if found[1:]:
        raise DataError(f"Several {about}s have the id {words.brief(repr(id))}. {advice}")
    return found[0] if found else _waiting(about, id)


def _homes(connection: Connection, targets: set[str]) -> dict[str, tuple[str, str]]:
    """The project and the session of those that are stored."""
    homes: dict[str, tuple[str, str]] = {}
    for key, session in ((traces.c.trace_id, traces.c.session), (trace_sessions.c.id,) * 2):
        query = select(key, key.table.c.project, session.label("home"))
        homes |= {row[0]: (row[1], row[2]) for row in rows_among(connection, query, key, targets)}
    return homes


def _put_latest(connection: Connection, rows: list[ScoreRow]) -> None:
    """An exporter may repeat itself, or send out of order, so each source's latest word stands."""
    stored = scores_of(connection, {row.target for row in rows}).values()
    known = [row for each in stored for row in each if row.version == FEEDBACK]
    in_time = sorted([*known, *rows], key=lambda row: row.evaluation.end_time)
    latest = {(e.target, e.evaluation.name, e.source.removeprefix(ON_SPAN)): e for e in in_time}
    standing = [row for row in latest.values() if not row.evaluation.is_withdrawn]
    for target, version, source, _, said in set(known).difference(standing):
        key = {"target": target, "name": said.name, "version": version, "source": source}
        connection.execute(trace_scores.delete().filter_by(**key))
    _upsert(connection, standing)


def _upsert(connection: Connection, rows: Iterable[ScoreRow]) -> None:
    unplaced = len(RunKey._fields)
    upsert(connection, trace_scores, ((*row[:-1], *row.evaluation[unplaced:]) for row in rows))
