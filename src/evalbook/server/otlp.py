"""Receives spans by OTLP over HTTP, and answers as its specification asks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from google.protobuf import json_format
from google.protobuf.message import Message as Answer
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalbook.errors import DataError
from evalbook.store.sql import SpanIngestion, SqlStore
from evalbook.tracing.otlp import TooMany, from_json_body, read_spans
from evalbook.tracing.otlp_protobuf import from_protobuf
from evalbook.values import storable

_PATH = "/v1/traces"
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_BODY = {"content": {_PROTOBUF: {"schema": {"type": "string", "format": "binary"}}}}

router = APIRouter()


class Receiver:
    """Stores what clients send piece by piece. Use `traces` inside `writing`, which guards it."""

    def __init__(self, store: SqlStore) -> None:
        self.store, self.traces, self._lock = store, SpanIngestion(), threading.Lock()

    @contextmanager
    def writing(self) -> Iterator[SqlStore]:
        # Waiting here is also quicker than in SQLite, which sleeps between tries.
        with self._lock, self.store.transaction() as store:
            yield store


def install(app: FastAPI, store: SqlStore) -> None:
    app.state.receiver = Receiver(store)
    app.include_router(router)


@router.post(_PATH, openapi_extra={"requestBody": _BODY})
async def post_traces(
    request: Request, x_project_name: Annotated[str | None, Header()] = None
) -> Response:
    if (kind := _encoding(request.headers)) is None:
        return PlainTextResponse(f"Send spans as {_PROTOBUF} or {_JSON}, with OTLP over HTTP.", 415)
    receiver, body = request.app.state.receiver, await request.body()
    try:
        answer = await run_in_threadpool(_receive, receiver, body, kind, x_project_name)
    except HTTPException as refusal:
        return PlainTextResponse(storable(refusal.detail), refusal.status_code)
    return Response(_encoded(answer, kind), media_type=kind)


class ErrorsAsStatus:
    """Puts each refusal's text in a `Status`, also when other middleware refused."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope.get("path", "").endswith(_PATH) and _encoding(Headers(scope=scope))
        if not kind:
            return await self._app(scope, receive, send)
        refusal: Message = {}

        async def convert(message: Message) -> None:
            if message.get("status", 0) >= 400:
                return refusal.update(message)
            if refusal:  # Its text comes in one piece.
                body = _encoded(Status(message=message["body"].decode()), kind)
                framing = {"content-type": kind, "content-length": str(len(body))}
                MutableHeaders(scope=refusal).update(framing)
                await send(refusal)
                message = {**message, "body": body}
            return await send(message)

        return await self._app(scope, receive, convert)


def _encoding(headers: Headers) -> str | None:
    given = headers.get("content-type", "").lower()
    return next((kind for kind in (_PROTOBUF, _JSON) if given.startswith(kind)), None)


def _encoded(answer: Answer, kind: str) -> bytes:
    if kind == _JSON:
        return json_format.MessageToJson(answer, indent=None).encode()
    return answer.SerializeToString()


def _receive(receiver: Receiver, body: bytes, kind: str, project: str | None) -> Answer:
    try:
        sent = from_json_body(body) if kind == _JSON else from_protobuf(body)
        received = read_spans(sent, project)
    except TooMany as error:
        raise HTTPException(413, f"The body is too large: {error}") from None
    except DataError as error:
        raise HTTPException(400, f"The body cannot be read: {error}") from None
    if received.rejected and not received.spans:
        raise HTTPException(400, received.problem)
    if received.spans:
        with receiver.writing() as store:
            receiver.traces.receive(store, received.spans)
    answer = ExportTraceServiceResponse()
    if received.problem:
        answer.partial_success.rejected_spans = received.rejected
        answer.partial_success.error_message = received.problem
    return answer
