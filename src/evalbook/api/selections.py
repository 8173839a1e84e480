"""Chosen production traces or sessions, which are read page by page."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import overload

from evalbook import words
from evalbook.api.client import Client, ClientLike, client_for, remembering, store_of
from evalbook.datasets.examples import with_earlier_turns
from evalbook.errors import NotFoundError, UsageError
from evalbook.records import EvaluationRun, Trace
from evalbook.rows.results import SpanRow
from evalbook.rows.traces import ScoreRow, TraceFilter, TraceOutline, TraceRow, evaluation_on, id_of
from evalbook.store.labels import scores_by_name
from evalbook.store.paging import chunks, read_in_pages
from evalbook.store.protocol import Store
from evalbook.tracing.conversations import conversation, session_of
from evalbook.tracing.spans import in_tree_order
from evalbook.values import Json, decode


@dataclass(frozen=True, repr=False, eq=False)
class Traces(Sequence[Trace]):
    """Holds only ids. A loop passes over a trace that was deleted since."""

    client: Client
    project: str
    ids: list[str]
    sessions: bool
    wanted: TraceFilter | None = None
    """What they were chosen by, unless the user listed them."""

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<{words.count(len(self), self.noun)}>"

    def __iter__(self) -> Iterator[Trace]:
        return self.read()

    @overload
    def __getitem__(self, at: int) -> Trace: ...
    @overload
    def __getitem__(self, at: slice) -> "Traces": ...
    def __getitem__(self, at: int | slice) -> "Trace | Traces":
        if isinstance(at, slice):
            return replace(self, ids=self.ids[at])
        for trace in replace(self, ids=[self.ids[at]]):
            return trace
        raise NotFoundError(f"The {self.noun} {self.ids[at]} was deleted.")

    @property
    def noun(self) -> str:
        return "session" if self.sessions else "trace"

    def outlines(self) -> Iterator[TraceOutline]:
        for ids in chunks(self.ids):
            yield from store_of(self.client).trace_outlines(ids, self.sessions)

    def read(self, *, spans: bool = True) -> Iterator[Trace]:
        read = functools.partial(self._page, with_spans=spans)
        for page in read_in_pages(self.ids, read, lambda found: found[1]):
            yield from (remembering(self.client, trace) for trace, _ in page)

    def _page(self, ids: list[str], with_spans: bool) -> list[tuple[Trace, int]]:
        """Each with its size."""
        store = store_of(self.client)
        turns = store.turns(ids) if self.sessions else {id: [id] for id in ids}
        trace_ids = [each for listed in turns.values() for each in listed]
        rows = {row.trace_id: row for chunk in chunks(trace_ids) for row in store.traces(chunk)}
        spans: dict[str, list[SpanRow]] = defaultdict(list)
        for chunk in chunks(rows) if with_spans else ():
            for span in store.spans(chunk):
                spans[span.trace_id].append(span)
        scores: dict[str, list[ScoreRow]] = defaultdict(list)
        for chunk in chunks({*ids, *rows}):
            for score in store.trace_scores(self.project, chunk):
                scores[score.target].append(score)

        def record(row: TraceRow) -> Trace:
            trace = row.to_record(in_tree_order(spans[row.trace_id]))
            trace = replace(trace, evaluations=evaluations_of(row.trace_id, scores[row.trace_id]))
            earlier = functools.partial(earlier_turns, self.client, row.session, row.trace_id)
            trace = trace if row.session == row.trace_id else with_earlier_turns(trace, earlier)
            return remembering(self.client, trace)

        page = []
        for id in ids:
            if not (own := [rows[each] for each in turns.get(id, ()) if each in rows]):
                continue
            found = list(map(record, own))
            if self.sessions:
                given = (row for each in dict.fromkeys([id, *turns[id]]) for row in scores[each])
                session_id = None if id in rows else own[0].session_id
                found = [session_of(found, session_id, evaluations_of(id, given))]
            size = sum(len(span.attributes) for row in own for span in spans[row.trace_id])
            page.append((found[0], size + sum(len(row.input + row.output) for row in own)))
        return page


def as_traces(given: object, client: ClientLike = None) -> Traces | None:
    """`None` for anything but a selection, or a list of one project's traces or sessions."""
    if isinstance(given, Traces):
        return given if client is None else replace(given, client=client_for(client))
    listed = [given] if isinstance(given, Trace) else given
    if not isinstance(listed, list | tuple) or not any(isinstance(e, Trace) for e in listed):
        return None
    kinds = {(e.project, bool(e.turns)) if isinstance(e, Trace) else None for e in listed}
    if len(kinds) > 1:
        raise UsageError("Give the traces of one project, or else its sessions, and nothing else.")
    first, ids = listed[0], list(dict.fromkeys(map(id_of, listed)))
    return Traces(client_for(client, first), first.project, ids, bool(first.turns))


def evaluations_of(id: str, rows: Iterable[ScoreRow]) -> dict[str, EvaluationRun]:
    named = scores_by_name(rows, id)
    return {name: evaluation_on(id, row.evaluation) for name, row in named.items()}


def earlier_turns(client: Client, session: str, trace_id: str) -> list[Json]:
    """The messages of a session before one of its traces."""
    store = store_of(client)
    ids = store.turns([session]).get(session, [])
    rows = trace_rows(store, ids[: ids.index(trace_id)] if trace_id in ids else [])
    return conversation((decode(row.input), decode(row.output)) for row in rows)


def trace_rows(store: Store, trace_ids: Sequence[str]) -> Iterator[TraceRow]:
    for page in read_in_pages(trace_ids, store.traces, lambda row: len(row.input + row.output)):
        yield from page
