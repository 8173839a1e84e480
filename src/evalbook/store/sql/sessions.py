"""Keeps the small rows that stand for production's sessions, and reads them with their scores."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, case, literal, select
from sqlalchemy.sql.elements import ColumnElement

from evalbook.rows.clock import SECOND, now
from evalbook.rows.results import EvaluationRow
from evalbook.rows.traces import (
    EVALUATOR_STATE,
    FEEDBACK,
    NO_RUN,
    Score,
    ScoreRow,
    StateRow,
    TraceOutline,
    attribute_hash,
    attribute_text,
    scorers_in,
)
from evalbook.store.labels import merged, scores_by_name
from evalbook.store.paging import chunks
from evalbook.store.sql.database import upsert
from evalbook.store.sql.tables import (
    project_states,
    projects,
    session_scores,
    trace_scores,
    trace_sessions,
    traces,
)
from evalbook.tracing.production import RELEASE_KEYS
from evalbook.values import decode, encode, storable

_OUTLINES = {
    False: select(
        *traces.c["trace_id", "session", "project", "session_id", "start_time", "end_time"],
        literal(1),
        case((traces.c.error.is_(None), 0), else_=1),
        traces.c.span_count,
        (traces.c.end_time - traces.c.start_time) / float(SECOND),
        *traces.c["model_calls", "input_tokens", "output_tokens", "cost", "error"],
        literal(0),
        traces.c.attributes,
    ),
    True: select(
        trace_sessions.c.id,
        trace_sessions.c.id.label("session"),
        *trace_sessions.c[TraceOutline._fields[2:-1]],
    ),
}
_TURN_ORDER = (traces.c.start_time, traces.c.trace_id)
_IS_SILENT = (traces.c.input == "null") & (traces.c.output == "null") & traces.c.error.is_(None)


def rows_among(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    column: ColumnElement[str],
    keys: Iterable[str],
) -> Iterator[Any]:
    """Those whose `column` has one of any number of keys."""
    for chunk in chunks(keys):
        yield from connection.execute(query.where(column.in_(chunk))).all()


def scores_of(connection: Connection, targets: Iterable[str]) -> dict[str, list[ScoreRow]]:
    """Of every version."""
    found = defaultdict(list)
    query = select(trace_scores).order_by(*trace_scores.primary_key)
    for row in rows_among(connection, query, trace_scores.c.target, targets):
        evaluation = EvaluationRow._make((*NO_RUN, *row[4:]))
        found[row.target].append(ScoreRow._make((*row[:4], evaluation)))
    return found


def current_versions(connection: Connection, project: str) -> dict[str, str]:
    """For each name of an evaluator's, the version that is read. Other names are feedback's."""
    column = project_states.c
    query = select(project_states).where(
        column.project == project, column.name.startswith(EVALUATOR_STATE)
    )
    scorers = scorers_in(map(StateRow._make, connection.execute(query)))
    return {name: each.current for each in scorers.values() for name in each.names}


def current(rows: Iterable[ScoreRow], versions: dict[str, str]) -> list[ScoreRow]:
    return [row for row in rows if row.version == versions.get(row.evaluation.name, FEEDBACK)]


def turn_ids(connection: Connection, keys: Iterable[str]) -> dict[str, list[str]]:
    """Of each session, oldest first."""
    query, found = (
        select(traces.c.session, traces.c.trace_id).order_by(*_TURN_ORDER),
        defaultdict(list),
    )
    for key, trace_id in rows_among(connection, query, traces.c.session, keys):
        found[key].append(trace_id)
    return dict(found)


def read_outlines(connection: Connection, ids: list[str], sessions: bool) -> list[TraceOutline]:
    key = trace_sessions.c.id if sessions else traces.c.trace_id
    found = {row[0]: _outline(row) for row in rows_among(connection, _OUTLINES[sessions], key, ids)}
    turns = turn_ids(connection, found) if sessions else {}
    targets = {id: {id, *turns.get(id, ())} for id in found}
    scores = scores_of(connection, itertools.chain(*targets.values()))
    names = {each.project for each in found.values()}
    versions = {project: current_versions(connection, project) for project in names}
    for id, outline in found.items():
        given = (row for target in sorted(targets[id]) for row in scores[target])
        rows = current(given, versions[outline.project])
        errored = {row.evaluation.name for row in rows if row.evaluation.error is not None}
        for name, row in scores_by_name(rows, id).items():
            said = row.evaluation
            is_own = row.target == id
            is_either = row.version == FEEDBACK or outline.session_id is None
            outline.scores[name] = Score(
                *(said.evaluator, row.version, said.kind, said.score, said.label),
                errored=bool(said.error) if is_own else name in errored,
                span_count=row.span_count,
                of_session=None if is_either else sessions and is_own,
            )
    return [found[id] for id in ids if id in found]


def _outline(row: Sequence[Any]) -> TraceOutline:
    return TraceOutline._make((*row[:-1], decode(row[-1]), {}))


def refresh_sessions(connection: Connection, keys: Collection[str]) -> None:
    """Derive these sessions anew from their traces and scores. They arrive in this order."""
    turns, spoken = defaultdict(list), {}
    query = _OUTLINES[False].add_columns(_IS_SILENT).order_by(*_TURN_ORDER)
    for *row, is_silent in rows_among(connection, query, traces.c.session, keys):
        turns[row[1]].append(turn := _outline(row))
        if not is_silent:
            spoken[turn.session] = turn
    for gone in chunks(key for key in keys if key not in turns):
        connection.execute(trace_sessions.delete().where(trace_sessions.c.id.in_(gone)))
    query = select(trace_sessions.c.id, trace_sessions.c.arrival)
    arrivals = dict(rows_among(connection, query, trace_sessions.c.id, turns))
    numbers = _numbered(connection, {key: turns[key][0].project for key in keys if key in turns})
    rows = (
        _session(turns[key], spoken.get(key), arrivals.get(key, number), number)
        for key, number in numbers.items()
    )
    upsert(connection, trace_sessions, rows)
    # What has failed is never scored again, so a score from before that would stand for ever.
    failed = {turn.id for each in turns.values() for turn in each if turn.failed}
    drop_evaluators_scores(connection, failed | {key for key in spoken if spoken[key].failed})
    _refresh_scores(connection, keys, turns)


def drop_evaluators_scores(connection: Connection, targets: Iterable[str]) -> None:
    """Feedback stays."""
    delete = trace_scores.delete().where(trace_scores.c.version != FEEDBACK)
    for chunk in chunks(targets):
        connection.execute(delete.where(trace_scores.c.target.in_(chunk)))


def _numbered(connection: Connection, sessions: dict[str, str]) -> dict[str, int]:
    """A new number for each, given its project. There is one writer, so numbers only rise."""
    names = set(sessions.values())
    received = rows_among(connection, select(projects.c.received_at), projects.c.name, names)
    last = max([now(), *(time for (time,) in received)])
    upsert(connection, projects, ((name, last + len(sessions)) for name in names))
    return dict(zip(sessions, itertools.count(last + 1)))


def _session(
    turns: list[TraceOutline], last_spoken: TraceOutline | None, arrival: int, changed: int
) -> tuple[object, ...]:
    first, costs = turns[0], [each.cost for each in turns if each.cost is not None]
    attributes = {key: value for each in turns for key, value in each.attributes.items()}
    superseded = {
        attribute_hash(key, value)
        for each in turns[:-1]
        for key, value in each.attributes.items()
        if value != attributes[key] and attribute_text(value) != attribute_text(attributes[key])
    }
    releases = (
        storable(f"{key}={attribute_text(attributes[key])}")
        for key in RELEASE_KEYS
        if key in attributes
    )
    return (
        first.session,
        first.project,
        None if first.session == first.id else first.session_id,
        first.start_time,
        max(each.end_time for each in turns),
        len(turns),
        sum(each.failed for each in turns),
        sum(each.span_count for each in turns),
        math.fsum(each.latency for each in turns) / len(turns),
        sum(each.model_calls for each in turns),
        _bounded(sum(each.input_tokens for each in turns)),
        _bounded(sum(each.output_tokens for each in turns)),
        sum(costs) if len(costs) == len(turns) else None,
        last_spoken and last_spoken.error,
        arrival,
        encode(attributes),
        changed,
        next(releases, None),
        " ".join(sorted(superseded)),
    )


def _bounded(count: int) -> int:
    return min(count, 2**63 - 1)


def _refresh_scores(
    connection: Connection, keys: Collection[str], turns: dict[str, list[TraceOutline]]
) -> None:
    for chunk in chunks(keys):
        connection.execute(session_scores.delete().where(session_scores.c.session.in_(chunk)))
    targets = {key: {key, *(turn.id for turn in each)} for key, each in turns.items()}
    scores, groups = scores_of(connection, itertools.chain(*targets.values())), defaultdict(list)
    for key, each in targets.items():
        for row in (row for target in each for row in scores[target]):
            groups[key, row.evaluation.name, row.version].append(row)
    rows = []
    for (key, name, version), given in groups.items():
        first, score = turns[key][0], merged(given, key).evaluation.score
        rows.append(
            (key, name, version, first.project, first.start_time, score and _squarable(score))
        )
    upsert(connection, session_scores, rows)


def _squarable(score: float) -> float:
    """PostgreSQL fails a whole query for one square that is too large or too small."""
    return min(max(round(score, 100), -1e100), 1e100)
