"""What the routes share: the store, what is remembered between requests, and streamed answers."""

import base64
import itertools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from cachetools import LRUCache
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from evalbook.errors import DataError, NotFoundError
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import RunKey
from evalbook.server.otlp import Receiver
from evalbook.server.phoenix.shapes import node_id
from evalbook.store.paging import by_position
from evalbook.store.protocol import PAGE_ROWS
from evalbook.store.sql import SqlStore
from evalbook.values import Json, encode, storable

MAX_LIMIT = 10_000
_PIECE_CHARACTERS = 250_000
_JSON = "application/json"

Row = TypeVar("Row")
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Ordinal = Annotated[int, msgspec.Meta(ge=0, lt=2**31 - 1)]
Time = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

Keyed: TypeAlias = tuple[Json, Json]
"""An item's key, from which a later page goes on, and the item."""

_MAX_FAULTS_SHOWN = 20

_MAX_EXAMPLES_KEPT = 500_000


def new_router() -> APIRouter:
    return APIRouter(route_class=_Route)


def data(value: Json) -> Response:
    return Response(encode({"data": value}), media_type=_JSON)


def data_with_list(fields: dict[str, Json], name: str, items: Iterable[Json]) -> Response:
    opening = f'{{"data":{encode(fields)[:-1]},"{name}":'
    return _streamed(itertools.chain([opening], _array(items), ["}}"]))


def bare_list(items: Iterable[Json]) -> Response:
    return _streamed(_array(items))


def page_of(items: Iterable[Keyed], limit: int | None) -> Response:
    """The first `limit` items, and a cursor if there are more."""
    remaining = iter(items)
    last_key = None

    def shown() -> Iterator[Json]:
        nonlocal last_key
        for key, item in itertools.islice(remaining, limit):
            last_key = key
            yield item

    def texts() -> Iterator[str]:
        yield '{"data":'
        yield from _array(shown())
        cursor = _cursor(last_key) if next(remaining, None) else None
        yield f',"next_cursor":{encode(cursor)}}}'

    return _streamed(texts())


def descending_page(
    rows: Mapping[Any, Row], shape: Callable[[Row], Json], before: Any, limit: int
) -> Response:
    """A page of the rows whose keys sort below `before`, from the greatest down."""
    keys = (key for key in sorted(rows, reverse=True) if before is None or key < before)
    return page_of(((key, shape(rows[key])) for key in keys), limit)


def read_cursor(cursor: str | None, key_type: Any) -> Any:
    """The key that `page` put in a cursor."""
    if not cursor:
        return None
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=key_type)
    except (ValueError, msgspec.MsgspecError):
        raise DataError(
            f"{cursor!r} is not a cursor of this list. Pass the last page's next_cursor."
        ) from None


def _cursor(key: Json) -> str:
    return base64.urlsafe_b64encode(encode(key).encode()).decode()


def _array(items: Iterable[Json]) -> Iterator[str]:
    yield "["
    for index, item in enumerate(items):
        yield f",{encode(item)}" if index else encode(item)
    yield "]"


def _streamed(texts: Iterable[str]) -> Response:
    pieces = _pieces(texts)
    first = next(pieces)  # Read before the status is sent, so that an early error can change it.
    if len(first) < _PIECE_CHARACTERS:
        return Response(first, media_type=_JSON)
    return StreamingResponse(itertools.chain([first], pieces), media_type=_JSON)


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    piece, size = [], 0
    for text in texts:
        piece.append(text)
        size += len(text)
        if size >= _PIECE_CHARACTERS:
            yield "".join(piece)
            piece, size = [], 0
    yield "".join(piece)


class _Route(APIRoute):
    """Answers errors as Phoenix's clients expect: plain text, and JSON for a schema's failures."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                return _schema_failure(error)
            except HTTPException as error:
                return PlainTextResponse(storable(error.detail), error.status_code)

        return answer


def _schema_failure(error: RequestValidationError) -> Response:
    # The input is left out: it may be huge, or have no JSON form.
    faults = [
        {key: fault[key] for key in ("type", "loc", "msg")}
        for fault in error.errors()[:_MAX_FAULTS_SHOWN]
    ]
    return Response(encode({"detail": faults}), 422, media_type="application/json")


class ExampleIndex:
    """An experiment's examples in order, and how far its runs reach without a gap.

    With it, storing a run costs the same at any size.
    """

    def __init__(self, store: SqlStore, record: ExperimentRecord) -> None:
        self.selection = record.selection
        self.example_ids = [each.id for each in by_position(store.outlines, record.selection)]
        self._ordinals = {
            node_id(record.selection.dataset_id, example_id): ordinal
            for ordinal, example_id in enumerate(self.example_ids)
        }
        self._gapless = 0

    def ordinal_of(self, reference: str) -> int:
        """By the example's node id, or by its own, which is what TypeScript 4 sends."""
        for node in (reference, node_id(self.selection.dataset_id, reference)):
            if node in self._ordinals:
                return self._ordinals[node]
        raise NotFoundError(
            f"The experiment has no example {reference!r}. "
            "Use the node_id of an example in its version and splits."
        )

    def is_complete(self, store: SqlStore, record: ExperimentRecord) -> bool:
        """Whether every planned run is stored. Over all calls, each run is looked at about once."""

        def key_at(place: int) -> RunKey:
            ordinal, earlier = divmod(place, record.repetitions)
            return RunKey(record.id, ordinal, earlier + 1)

        limit = 2
        while self._gapless < record.planned_runs:
            start = self._gapless
            for key in store.run_keys_from(key_at(start), limit):
                if key != key_at(self._gapless):
                    break
                self._gapless += 1
            if self._gapless < min(start + limit, record.planned_runs):
                return False
            limit = min(4 * limit, PAGE_ROWS)
        # A write may have been rolled back since it was seen, so the store is asked.
        self._gapless = 0
        return sum(store.count_runs(record.id)) == record.planned_runs


def _cached_size(index: ExampleIndex) -> int:
    """The floor bounds how many are kept. The cap lets a huge one stay beside small ones."""
    return min(max(len(index.example_ids), 500), _MAX_EXAMPLES_KEPT // 2 + 1)


class Backend:
    """`index_of` and `traces` are for use inside `writing`, which guards them."""

    def __init__(self, receiver: Receiver) -> None:
        self.store, self.traces, self.writing = receiver.store, receiver.traces, receiver.writing
        self._indexes: LRUCache[str, ExampleIndex] = LRUCache(_MAX_EXAMPLES_KEPT, _cached_size)

    def index_of(self, store: SqlStore, record: ExperimentRecord) -> ExampleIndex:
        index = self._indexes.get(record.id)
        if index is None or index.selection != record.selection:
            index = self._indexes[record.id] = ExampleIndex(store, record)
        return index


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.phoenix
    return backend


Shared = Annotated[Backend, Depends(_backend)]
