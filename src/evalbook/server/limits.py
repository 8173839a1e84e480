"""Bounds on what a request may hold. Routes get a whole, decompressed body."""

import contextlib
import json
import zlib
from typing import NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalbook.errors import DataError
from evalbook.store.wire import UPLOADS_PATH
from evalbook.tracing.otlp import MAX_VALUES
from evalbook.values import Json, has_more_values

MAX_BODY_BYTES = 64 * 2**20
MAX_NESTING = 256
"""Room for a value of `values.MAX_DEPTH` levels inside a request's own structure."""

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FRAMING = (b"content-encoding", b"content-length", b"transfer-encoding")


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            body = await _read_body(request := Request(scope, receive))
            _require_few_values(body, request)
        except ClientDisconnect:
            return None
        except HTTPException as refusal:
            response = PlainTextResponse(refusal.detail, refusal.status_code)
            return await response(scope, receive, send)

        headers = [header for header in scope["headers"] if header[0] not in _FRAMING]
        headers.append((b"content-length", b"%d" % len(body)))
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app({**scope, "headers": headers}, replay, send)


def parse_json(body: bytes | str) -> Json:
    """Parse JSON that a client sent, or raise `DataError`."""
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise DataError(f"The request is not valid JSON: {error}.") from None
    level: list[Json] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) is list or type(child) is dict
        ]
        if not level:
            return value
    raise _too_deep()


async def _read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _require_room(int(declared))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _require_room(len(body))
    return decompressed(bytes(body), request.headers.get("content-encoding"))


def decompressed(packed: bytes, encoding: str | None, broken: int = 400) -> bytes:
    """`broken` is the status for data that does not fit its encoding."""
    encoding = (encoding or "identity").strip().lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "That Content-Encoding is unknown. Send gzip, deflate or none.")
    if encoding == "identity" or not packed:
        return packed
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    with contextlib.suppress(zlib.error):
        _require_room(len(body := stream.decompress(packed, MAX_BODY_BYTES + 1)))
        if stream.eof and not stream.unused_data:
            return body
    raise HTTPException(
        broken, f"The data must be one whole {encoding} stream, as its Content-Encoding says."
    )


def _require_room(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413,
            f"A body may hold {MAX_BODY_BYTES >> 20} MiB after decompression. "
            "Send the data in several requests.",
        )


def _require_few_values(body: bytes, request: Request) -> None:
    """A few bytes of JSON can take a hundred times as much memory once they are parsed."""
    is_json = "json" in request.headers.get("content-type", "json").lower()
    is_part = UPLOADS_PATH in request.scope["path"]  # It may start within a string.
    if is_json and not is_part and has_more_values(body.decode("latin-1"), MAX_VALUES):
        raise HTTPException(
            413, f"A body may hold {MAX_VALUES:,} values. Send the data in several requests."
        )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep() -> DataError:
    return DataError(f"The request nests more than {MAX_NESTING} levels deep. Flatten it.")
