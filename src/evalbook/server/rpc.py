"""The routes behind the remote store. They are private: see `store.wire`."""

import functools
import io
import json
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import IO, Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

from evalbook.errors import DataError, EvalbookError, NotFoundError, UsageError, no_room
from evalbook.rows.datasets import ExampleRow, Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import Batch, EntryRow, SpanRow
from evalbook.server import permissions
from evalbook.server.limits import parse_json
from evalbook.store import wire
from evalbook.store.protocol import PAGE_ROWS, Outage, RunQuery, Store
from evalbook.values import Json

MAX_LINE_BYTES = 2**30
"""A line is held in memory. Neither database keeps a longer value."""

MAX_UPLOADS = 256
MAX_IDLE_SECONDS = 600


class _Event(msgspec.Struct):
    name: str
    time: int
    attributes: dict[str, Any]


class UploadLost(Exception):
    """The server was restarted, or the client was silent for too long. It must start again."""


class Uploads:
    """Keeps the parts of a long call on disk until the call that names them."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[IO[bytes], float]] = {}
        self._lock = threading.Lock()

    def append(self, name: str, offset: int, part: bytes) -> None:
        file = self.take(name) if offset else self._begin()
        try:
            if file.tell() != offset:
                file.close()
                raise UploadLost
            file.write(part)
            file.flush()
        except OSError as error:
            raise no_room(error) from None
        with self._lock:
            self._waiting[name] = file, time.monotonic()

    def take(self, name: str) -> IO[bytes]:
        with self._lock:
            if name not in self._waiting:
                raise UploadLost
            return self._waiting.pop(name)[0]

    def drop_abandoned(self) -> None:
        with self._lock:
            for name, (file, touched) in list(self._waiting.items()):
                if time.monotonic() - touched > MAX_IDLE_SECONDS:
                    del self._waiting[name]
                    file.close()

    def _begin(self) -> IO[bytes]:
        if len(self._waiting) >= MAX_UPLOADS:
            raise Outage(f"{MAX_UPLOADS} uploads are under way already.")
        try:
            return tempfile.TemporaryFile()  # Nameless, so not even a kill leaves it behind.
        except OSError as error:
            raise no_room(error) from None


def install(app: FastAPI, store: Store) -> None:
    uploads = Uploads()

    def call(request: Request, body: bytes) -> object:
        method = wire.METHODS.get(request.path_params["method"])
        if method is None:
            raise NotFoundError("The store has no such method.")
        permissions.check_call(method.name)
        uploads.drop_abandoned()
        upload = request.query_params.get("upload")
        with uploads.take(upload) if upload else io.BytesIO(body) as lines:
            lines.seek(0)
            arguments = _read_arguments(method, lines)
            permissions.check_arguments(store, method.name, arguments)
            return getattr(store, method.name)(**arguments)

    def append(request: Request, body: bytes) -> None:
        offset = request.query_params.get("offset", "")
        if not offset.isdecimal() or len(offset) > 18:
            raise UsageError("offset must be the number of bytes sent so far.")
        uploads.append(request.path_params["upload"], int(offset), body)

    app.add_route(wire.CALLS_PATH + "/{method}", functools.partial(_route, call), ["POST"])
    app.add_route(wire.UPLOADS_PATH + "/{upload}", functools.partial(_route, append), ["POST"])


async def _route(work: Callable[[Request, bytes], object], request: Request) -> Response:
    if request.headers.get(wire.VERSION_HEADER) != wire.VERSION:
        return _refusal(
            wire.VERSION_DIFFERS,
            f"It runs evalbook {version('evalbook')}, whose calls differ from this client's. "
            "Install the same release on both.",
        )
    return await run_in_threadpool(_answer, work, request, await request.body())


def _answer(work: Callable[[Request, bytes], object], request: Request, body: bytes) -> Response:
    try:
        return _reply(200, wire.dumps(work(request, body)), "application/json")
    except UploadLost:
        return _refusal(wire.UPLOAD_LOST, "The server no longer has the upload's earlier parts.")
    except tuple(wire.ERRORS) as error:
        return explain(error)


def explain(error: EvalbookError) -> Response:
    statuses = {Outage: wire.TRY_AGAIN} | wire.ERRORS
    status = next(code for kind, code in statuses.items() if isinstance(error, kind))
    return _refusal(status, str(error))


def _refusal(status: int, message: str) -> Response:
    return _reply(status, message.encode(errors="backslashreplace"), "text/plain")


def _reply(status: int, body: bytes, media_type: str) -> Response:
    return Response(body, status, {wire.VERSION_HEADER: wire.VERSION}, media_type)


def _read_arguments(method: wire.Method, body: IO[bytes]) -> dict[str, Any]:
    """Refuses a call that evalbook would never make. Examples are read as the store asks."""
    lines = _lines(body)
    given = _convert(next(lines, None), dict[str, Any], "The first line")
    if given.keys() != method.parameters.keys():
        raise DataError(f"{method.name} takes {', '.join(method.parameters)}.")
    arguments = {name: _convert(given[name], method.parameters[name], name) for name in given}
    for name, value in arguments.items():
        _check(name, value)
    if method.streamed:
        arguments[method.streamed] = _examples(lines)
    return arguments


def _lines(body: IO[bytes]) -> Iterator[Json]:
    for line in iter(functools.partial(body.readline, MAX_LINE_BYTES + 1), b""):
        if len(line) > MAX_LINE_BYTES:
            raise DataError("A server stores at most 1 GiB at a time. Keep such outputs in files.")
        yield parse_json(line)


def _convert(value: Json, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise DataError(f"{name} has the wrong form: {error}.") from None


def _examples(pages: Iterable[Json]) -> Iterator[ExampleRow]:
    for page in pages:
        examples = _convert(page, list[ExampleRow], "A page of examples")
        _require_page(examples)
        for splits in {example.splits for example in examples}:
            _convert(parse_json(splits), list[str], "splits")
        for each in examples:
            _require_json(each.input, each.output, each.metadata, each.columns)
        yield from examples


def _check(name: str, value: Any) -> None:
    match value:
        case [Batch(), *_] as batches:
            for batch in batches:
                _check_batch(batch)
        case [EntryRow(), *_]:
            _require_page(value)
            _require_json(*(text for each in value for text in (each.request, each.value)))
        case [SpanRow(), *_]:
            _check_sent_spans(value)
        case list() if name != "remove":
            _require_page(value)
        case Selection():
            _require_page(value.ids or [])
        case RunQuery():
            _require_page(value.ordinals or [])
            if value.limit < 0 or value.offset < 0:
                raise UsageError("A limit or an offset cannot be negative.")
        case ExperimentRecord():
            _check_record(value)


def _check_record(record: ExperimentRecord) -> None:
    try:
        json.dumps(msgspec.to_builtins(record), allow_nan=False)
    except ValueError:
        raise DataError("The record holds a number too large for a float.") from None


def _check_batch(batch: Batch) -> None:
    owners = {row.experiment_id for rows in (batch.runs, batch.evaluations) for row in rows}
    if owners - {batch.experiment_id}:
        raise DataError("A batch holds the results of one experiment only.")
    if any(span.experiment_id not in (None, batch.experiment_id) for span in batch.spans):
        raise DataError("A batch holds the spans of one experiment only.")
    if not all(math.isfinite(row.score or 0) for row in batch.evaluations):
        raise DataError("A score must be finite.")
    _require_json(*(run.output for run in batch.runs))
    _require_json(*(row.metadata for row in batch.evaluations if row.metadata))
    for span in batch.spans:
        _require_json(span.attributes, span.events)


def _check_sent_spans(spans: list[SpanRow]) -> None:
    _require_page(spans)
    for span in spans:
        if span.project is None or span.experiment_id is not None:
            raise DataError("A span that came by OTLP has a project, and no experiment.")
        _convert(parse_json(span.events), list[_Event], "events")
        for text in (span.attributes, span.resource or "{}"):
            _convert(parse_json(text), dict[str, Any], "attributes")


def _require_page(items: list[Any]) -> None:
    if len(items) > PAGE_ROWS:
        raise UsageError(f"A page holds at most {PAGE_ROWS} rows. Use several calls.")


def _require_json(*texts: str) -> None:
    """Text that is stored unread would fail everyone who reads it later."""
    for text in texts:
        parse_json(text)
