"""The SQL store's scores on production traces and sessions, and each project's stored state."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
    project_states,
    runs,
    session_scores,
    spans,
    trace_scores,
    trace_sessions,
    traces,
)
from evalbook.tracing.feedback import read_feedback_name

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
        for problem in self.receive_feedback([mine]).values():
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
    homes, query = _homes(connection, targets), select(runs.c.trace_id)
    of_runs = {trace_id for (trace_id,) in rows_among(connection, query, runs.c.trace_id, targets)}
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
    connection.execute(trace_scores.delete().where(column.version == FEEDBACK, is_old, *homeless))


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
    latest = {(row.target, row.evaluation.name, row.source): row for row in in_time}
    _upsert(connection, latest.values())
    for (target, name, source), row in latest.items():
        if row.evaluation.is_withdrawn:
            key = {"target": target, "name": name, "version": FEEDBACK, "source": source}
            connection.execute(trace_scores.delete().filter_by(**key))


def _upsert(connection: Connection, rows: Iterable[ScoreRow]) -> None:
    unplaced = len(RunKey._fields)
    upsert(connection, trace_scores, ((*row[:-1], *row.evaluation[unplaced:]) for row in rows))
