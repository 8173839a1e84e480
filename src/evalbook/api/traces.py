"""Traces, of runs and of production: finding, importing and deleting them."""

import heapq
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

from evalbook import words
from evalbook.api.client import Client, ClientLike, ScratchClient, client_for, location_of, store_of
from evalbook.api.experiments import find_run
from evalbook.api.selections import Traces, trace_rows
from evalbook.arguments import age_in, is_finite, read_name, require_count, require_seed
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.importers.otlp_files import spans_in_file
from evalbook.records import Span, Trace
from evalbook.rows.clock import from_datetime
from evalbook.rows.datasets import hash_text
from evalbook.rows.results import SpanRow
from evalbook.rows.spools import spooled
from evalbook.rows.traces import TraceFilter, attribute_hash, session_key
from evalbook.store.paging import chunks, whole_runs
from evalbook.store.protocol import Store
from evalbook.tracing.spans import in_tree_order, whole_trace
from evalbook.values import storable, to_json

Moment: TypeAlias = datetime | date | timedelta | str


# A run's words for the same two are taken too.
_STATUSES: dict[str, Literal["OK", "ERROR"]] = {
    "OK": "OK",
    "ERROR": "ERROR",
    "COMPLETED": "OK",
    "FAILED": "ERROR",
}


def read_moment(name: str, given: object) -> int | None:
    """As a stored time. A duration counts back from now."""
    try:
        return None if given is None else from_datetime(_as_datetime(given))
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{name} takes a time such as '2026-03-01' or '2026-03-01 14:30', or an age such as "
            f"'90m', '24h' or '7d', not {words.brief(repr(given))}."
        ) from None


def _as_datetime(given: object) -> datetime:
    match given:
        case datetime():
            return given.astimezone(UTC)  # With no zone it is local, as `datetime.now()` is.
        case date():
            return datetime.combine(given, time(), UTC)
        case timedelta() if given >= timedelta():
            return datetime.now(UTC) - given
        case str() if given.strip().lower() == "now":
            return datetime.now(UTC)
        case str() if (age := age_in(given)) is not None:
            return _as_datetime(age)
        case str():
            moment = datetime.fromisoformat(given.strip().removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    raise ValueError(given)


def get_traces(
    project: str,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    status: str | None = None,
    text: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    scores: Mapping[str, float | str] | None = None,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
    client: ClientLike = None,
) -> Sequence[Trace]:
    """A project's traces, newest first. They are chosen now, and read page by page.

    Args:
        project: The name that its spans were sent under.
        since: The earliest start: a datetime, a date, an age as a timedelta, or text such as
            `"2026-03-01 14:30"` or `"24h"`.
        until: Traces that start then or later are left out.
        status: `"OK"` or `"ERROR"`.
        text: A phrase in the input, the output or the error, in any case.
        attributes: Values that the trace must have, each on any of its spans or their resources.
        scores: Scores or labels that it must have, such as `{"thumbs": False}`.
        sample: Draws this many of the matches at random, or all if there are no more.
        seed: The same one draws the same sample.
        limit: Keeps only the newest.
        client: The store, if not the default.

    >>> for project in list_projects():
    ...     print([trace.error for trace in get_traces(project, since="24h", status="ERROR")])
    """
    wanted = read_filter(project, since, until, status, text, attributes, scores)
    return select_traces(client_for(client), wanted, sample, seed, limit)


def get_sessions(
    project: str,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    status: str | None = None,
    text: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    scores: Mapping[str, float | str] | None = None,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
    client: ClientLike = None,
) -> Sequence[Trace]:
    """A project's whole conversations, newest first. Each can stand wherever a trace can.

    Its input is the messages up to the user's last one, and its output is the last reply. A trace
    with no session is a session of its own.

    Args:
        project: The name that its spans were sent under.
        since: The earliest start of its first turn, as in `get_traces`.
        until: Sessions that start then or later are left out.
        status: `"OK"` or `"ERROR"`, as its last turn ended.
        text: A phrase in any of its turns.
        attributes: Values that it must have. Where its turns differ, the last one's counts.
        scores: Scores or labels that it, or one of its turns, must have.
        sample: Draws this many of the matches at random, or all if there are no more.
        seed: The same one draws the same sample.
        limit: Keeps only the newest.
        client: The store, if not the default.

    >>> for project in list_projects():
    ...     print([each.input for each in get_sessions(project, scores={"thumbs": False})])
    """
    wanted = read_filter(project, since, until, status, text, attributes, scores, sessions=True)
    return select_traces(client_for(client), wanted, sample, seed, limit)


def list_projects(*, client: ClientLike = None) -> list[str]:
    """The names of the projects that have traces in the store `client`, sorted.

    >>> list_projects(client="empty.db")
    []
    """
    return [each.name for each in store_of(client_for(client)).projects() if each.traces]


def delete_traces(
    project: str, *, older_than: Moment | None = None, client: ClientLike = None
) -> int:
    """Delete a project's traces, and return how many. Experiments and datasets stay whole.

    Args:
        project: Its name.
        older_than: An age, such as `timedelta(days=30)` or `"30d"`, or a time. By default all go.
        client: The store, if not the default.

    >>> sum(delete_traces(project, older_than="30d") for project in list_projects())
    0
    """
    until, client = read_moment("older_than", older_than), client_for(client)
    wanted = TraceFilter(project=read_name(project, "project"), until=until)
    deleted = 0
    if choose_traces(client, wanted, limit=1):
        # A page at a time, so that arriving spans never wait long.
        while count := store_of(client).delete_traces(wanted):
            deleted += count
    return deleted


def read_filter(
    project: object,
    since: object = None,
    until: object = None,
    status: object = None,
    text: object = None,
    attributes: object = None,
    scores: object = None,
    sessions: bool = False,
) -> TraceFilter:
    if status is not None and str(status).upper() not in _STATUSES:
        raise UsageError(f"status takes 'OK' or 'ERROR', not {words.brief(repr(status))}.")
    if not isinstance(text, str | None):
        raise UsageError(f"text takes a phrase to search for, not {words.brief(repr(text))}.")
    if not isinstance(attributes, Mapping | None):
        raise UsageError(f"attributes takes a dict, not {words.brief(repr(attributes))}.")
    pairs = to_json(attributes or {}, "attributes").items()
    return TraceFilter(
        project=read_name(project, "project"),
        since=read_moment("since", since),
        until=read_moment("until", until),
        status=_STATUSES.get(str(status).upper()),
        text=storable((text or "").strip()) or None,
        attribute_hashes=[attribute_hash(key, value) for key, value in pairs],
        scores=_read_scores({} if scores is None else scores),
        sessions=sessions,
    )


def score_in(text: str) -> float | str:
    """What a form or a command line means: a number, true or false, or else a label."""
    try:
        return float({"true": "1", "false": "0"}.get(text.strip().lower(), text))
    except ValueError:
        return text


def _read_scores(given: object) -> dict[str, float | str]:
    scores = to_json(given, "scores") if isinstance(given, Mapping) else None
    if scores is None or not all(
        each.strip() if isinstance(each, str) else isinstance(each, bool) or is_finite(each)
        for each in scores.values()
    ):
        raise UsageError(
            "scores takes a number, a bool or a label for each name, as in {'thumbs': False}, "
            f"not {words.brief(repr(given))}."
        )
    return {
        storable(name): storable(each) if isinstance(each, str) else float(each)
        for name, each in scores.items()
    }


def select_traces(
    client: Client,
    wanted: TraceFilter,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
) -> Traces:
    ids = choose_traces(client, wanted, sample, seed, limit)
    return Traces(client, wanted.project, ids, wanted.sessions, wanted)


def choose_traces(
    client: Client,
    wanted: TraceFilter,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
) -> list[str]:
    """Their ids, newest first."""
    for name, count in (("sample", sample), ("limit", limit)):
        if count is not None:
            require_count(name, count, least=1)
    require_seed(seed)
    if sample is None:
        keys = list(_keys(store_of(client), wanted, int(limit or sys.maxsize)))
    else:
        # By a hash of the id, so that traces which arrive later displace few of the chosen.
        every = _keys(store_of(client), wanted, sys.maxsize)
        drawn = heapq.nsmallest(int(sample), every, lambda key: hash_text(f"{seed} {key[1]}"))
        keys = sorted(drawn, reverse=True)[:limit]
    if not keys:
        require_project(client, wanted.project)
    return [trace_id for _, trace_id in keys]


def require_project(client: Client, project: str) -> None:
    """One whose traces were all deleted is still known."""
    if project not in (names := store_of(client).project_names()):
        raise NotFoundError(
            f"There is no project {project!r} in {location_of(client)}. {suggest(project, names)}"
        )


class Imported(NamedTuple):
    spans: int
    traces: dict[str, int]
    """How many of the file's each project now has."""


def import_traces(
    client: Client, file: str | os.PathLike[str], project: str | None, encoding: str | None
) -> Imported:
    """Nothing is stored unless the whole file can be read."""
    store, name = store_of(client), None if project is None else read_name(project, "project")
    spans = (span for request in spans_in_file(file, name, encoding) for span in request)
    trace_ids: set[str] = set()
    count = 0
    with spooled(chunks(spans)) as pages:
        for page in pages:
            store.add_spans(page)
            trace_ids.update(span.trace_id for span in page)
            count += len(page)
    return Imported(count, Counter(row.project for row in trace_rows(store, list(trace_ids))))


def _keys(store: Store, wanted: TraceFilter, limit: int) -> Iterator[tuple[int, str]]:
    before = None
    while limit and (page := store.trace_keys(wanted, before, limit)):
        yield from page
        before, limit = page[-1], limit - len(page)


def get_trace(trace_id: str, *, client: ClientLike = None) -> list[Span]:
    """The spans of `trace_id` in the store `client`, each before its children.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> [span.name for run in experiment.runs.values() for span in get_trace(run.trace_id)]
    ['Run', 'Task: upper']
    """
    return [span.to_record() for span in find_trace(client_for(client), trace_id)]


def find_trace(client: Client, reference: str) -> list[SpanRow]:
    """By a trace's id or a run's."""
    if not isinstance(reference, str):
        raise UsageError(f"A trace is given by its id, such as run.trace_id, not {reference!r}.")
    for holder in (client, *ScratchClient.alive):
        if spans := _read_trace(store_of(holder), storable(reference)):
            return spans
    raise NotFoundError(f"There is no trace or run {reference!r} in {location_of(client)}.")


def find_session(client: Client, session_id: str, project: str | None) -> Trace:
    """By its id, or by the key that an evaluator's error names it by."""
    projects = [project] if project else list_projects(client=client)
    chosen = (
        Traces(client, e, [session_key(e, session_id), session_id], sessions=True) for e in projects
    )
    if not (found := [one for each in chosen for one in each if one.project == each.project]):
        what = f"session {session_id!r} of {project!r}"
        what = what if project else f"trace or run {session_id!r}, and no such session,"
        raise NotFoundError(f"There is no {what} in {location_of(client)}.")
    if found[1:]:
        names = words.listed(repr(each.project) for each in found)
        raise UsageError(f"{names} each have a session {session_id!r}. Name one with --project.")
    return found[0]


def _read_trace(store: Store, reference: str) -> list[SpanRow]:
    run = find_run(store, reference) or store.run_of_trace(reference)
    if run is None:  # Its task is still running, or another client sent it.
        return in_tree_order(store.spans([reference]))
    record = store.experiments(run.experiment_id)[0]
    [(example, _, evaluations)] = whole_runs(store, record, [run])
    return whole_trace(record, example, run, evaluations, store.spans([run.trace_id]))
