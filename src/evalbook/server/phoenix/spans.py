"""The route that lists a project's spans."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

from fastapi import Query, Response
from pydantic import BaseModel, Field

from evalbook.errors import DataError, NotFoundError
from evalbook.rows.clock import from_datetime
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import SpanRow
from evalbook.server.limits import parse_json
from evalbook.server.phoenix import shapes
from evalbook.server.phoenix.backend import (
    MAX_LIMIT,
    Ordinal,
    Shared,
    Time,
    new_router,
    page_of,
    read_cursor,
)
from evalbook.server.phoenix.shapes import Moment
from evalbook.store.paging import run_pages, whole_runs
from evalbook.store.protocol import PAGE_ROWS, RunQuery
from evalbook.store.sql import SqlStore
from evalbook.tracing.spans import whole_trace
from evalbook.values import Json

_RUNS_AT_A_TIME = 100

# A cursor holds one of two keys: that of a span which a client sent, or of one in a run of ours.
_SentKey = tuple[Time, str, str]
_OwnKey = tuple[Ordinal, Ordinal, Ordinal]

router = new_router()


class SpanQuery(BaseModel):
    limit: int = Field(100, ge=1, le=MAX_LIMIT)
    cursor: str | None = None
    start_time: Moment | None = None
    end_time: Moment | None = None
    trace_id: list[str] = Field([], max_length=PAGE_ROWS)
    span_id: list[str] = []
    parent_id: str | None = None
    """`null` asks for root spans."""
    name: list[str] = []
    span_kind: list[str] = []
    status_code: list[str] = []
    attribute: list[Annotated[str, Field(pattern=":")]] = []
    """Each is `key:value`."""

    def admits(self, row: SpanRow, shown: Json) -> bool:
        choices = (
            (row.trace_id, self.trace_id),
            (row.span_id, self.span_id),
            (row.parent_id or "null", [self.parent_id] if self.parent_id else []),
            (row.name, self.name),
            (shown["span_kind"].upper(), [kind.upper() for kind in self.span_kind]),
            (row.status, [code.upper() for code in self.status_code]),
        )
        return (
            all(value in wanted for value, wanted in choices if wanted)
            and not (self.start_time and row.start_time < from_datetime(self.start_time))
            and not (self.end_time and row.start_time >= from_datetime(self.end_time))
            and all(_has_attribute(shown["attributes"], each) for each in self.attribute)
        )


@router.get("/v1/projects/{project:path}/spans")
def list_spans(backend: Shared, project: str, query: Annotated[SpanQuery, Query()]) -> Response:
    store, record = backend.store, backend.store.experiment_of_project(project)
    if record is None and not store.has_project(project):
        raise NotFoundError(f"There is no project {project!r}. One appears with its first span.")
    sent, own = read_cursor(query.cursor, tuple[_SentKey | None, _OwnKey | None]) or (None, None)

    def rows() -> Iterator[tuple[Json, SpanRow]]:
        if own is None:
            for row in _sent_spans(store, project, sent, query.trace_id):
                yield (_sent_key(row), None), row
        if record is not None:
            yield from (((None, key), row) for key, row in _own_spans(store, record, own))

    shown = ((key, row, shapes.span(row)) for key, row in rows())
    return page_of(
        ((key, span) for key, row, span in shown if query.admits(row, span)), query.limit
    )


def _sent_key(row: SpanRow) -> _SentKey:
    return row.start_time, row.trace_id, row.span_id


def _sent_spans(
    store: SqlStore, project: str, before: _SentKey | None, trace_ids: list[str]
) -> Iterator[SpanRow]:
    while page := store.project_spans(project, before, trace_ids):
        yield from page
        before = _sent_key(page[-1])


def _own_spans(
    store: SqlStore, record: ExperimentRecord, last: _OwnKey | None
) -> Iterator[tuple[_OwnKey, SpanRow]]:
    """The traces that are built from runs, from the last run toward the first."""
    before = (last[0], last[1] + 1) if last else None
    query = RunQuery(record.id, after=before, descending=True, limit=_RUNS_AT_A_TIME)
    for page in run_pages(store, query):
        if not (runs := [run for run in page if run.root_span_id]):
            continue
        stored = defaultdict(list)
        for span in store.spans([run.trace_id for run in runs]):
            if span.project is None:
                stored[span.trace_id].append(span)
        for example, run, evaluations in whole_runs(store, record, runs):
            trace = whole_trace(record, example, run, evaluations, stored[run.trace_id])
            for index, span in reversed(list(enumerate(trace))):
                key = run.ordinal, run.repetition, index
                if last is None or key < last:
                    yield key, span


def _has_attribute(attributes: dict[str, Json], condition: str) -> bool:
    """The value is JSON where it reads as such, and otherwise text."""
    key, _, text = condition.partition(":")
    wanted: Json = text
    with contextlib.suppress(DataError):
        wanted = parse_json(text)
    found = attributes.get(key)
    return key in attributes and (found, type(found) is bool) == (wanted, type(wanted) is bool)
