"""Receives spans and feedback by OTLP over HTTP, and answers as its specification asks."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from google.protobuf import json_format
from google.protobuf.message import Message as Answer
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalbook.errors import DataError
from evalbook.store.sql import SpanIngestion, SqlStore
from evalbook.tracing.feedback import EVENT, feedback_in
from evalbook.tracing.otlp import (
    MAX_SPANS,
    TooMany,
    from_json_body,
    logs_from_json_body,
    read_spans,
)
from evalbook.tracing.otlp_protobuf import from_protobuf, logs_from_protobuf
from evalbook.values import storable

_TRACES, _LOGS = "/v1/traces", "/v1/logs"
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


ProjectName = Annotated[str | None, Header(alias="x-project-name")]


@router.post(_TRACES, openapi_extra={"requestBody": _BODY})
async def post_traces(request: Request, project: ProjectName = None) -> Response:
    return await _answer(request, _receive_spans, project)


@router.post(_LOGS, openapi_extra={"requestBody": _BODY})
async def post_logs(request: Request, project: ProjectName = None) -> Response:
    """Only evaluation events are kept."""
    return await _answer(request, _receive_logs, project)


async def _answer(
    request: Request,
    receive: Callable[[Receiver, bytes, str, str | None], Answer],
    project: str | None,
) -> Response:
    if (kind := _encoding(request.headers)) is None:
        return PlainTextResponse(f"Send {_PROTOBUF} or {_JSON}, with OTLP over HTTP.", 415)
    receiver, body = request.app.state.receiver, await request.body()
    try:
        answer = await run_in_threadpool(receive, receiver, body, kind, project)
    except HTTPException as refusal:
        return PlainTextResponse(storable(refusal.detail), refusal.status_code)
    return Response(_encoded(answer, kind), media_type=kind)


class ErrorsAsStatus:
    """Puts each refusal's text in a `Status`, also when other middleware refused."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope.get("path", "").endswith((_TRACES, _LOGS)) and _encoding(Headers(scope=scope))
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


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TooMany as error:
        raise HTTPException(413, f"The body is too large: {error}") from None
    except DataError as error:
        raise HTTPException(400, f"The body cannot be read: {error}") from None


def _receive_spans(receiver: Receiver, body: bytes, kind: str, project: str | None) -> Answer:
    with _reading():
        sent = from_json_body(body) if kind == _JSON else from_protobuf(body)
        received = read_spans(sent, project)
    if received.rejected and not received.spans:
        raise HTTPException(400, received.problem)
    if received.spans:
        with receiver.writing() as store:
            for problem in receiver.traces.receive(store, received.spans):
                received.problem = received.problem or _left_out(problem)
    answer = ExportTraceServiceResponse()
    if received.problem:
        answer.partial_success.rejected_spans = received.rejected
        answer.partial_success.error_message = received.problem
    return answer


def _receive_logs(receiver: Receiver, body: bytes, kind: str, project: str | None) -> Answer:
    with _reading():
        logs = logs_from_json_body(body) if kind == _JSON else logs_from_protobuf(body)
        feedback = list(itertools.islice(feedback_in(logs, project), MAX_SPANS + 1))
        if len(feedback) > MAX_SPANS:
            raise TooMany(MAX_SPANS, "evaluation events")
    answer = ExportLogsServiceResponse()
    if feedback:
        with receiver.writing() as store:
            problems = list(store.receive_feedback(feedback).values())
        if len(problems) == len(feedback):
            raise HTTPException(400, _left_out(problems[0]))
        if problems:
            answer.partial_success.rejected_log_records = len(problems)
            answer.partial_success.error_message = _left_out(problems[0])
    return answer


def _left_out(problem: str) -> str:
    return storable(f"A {EVENT} event was left out. {problem}")
