"""Puts the server together, and gives it a socket."""

import os
import socket

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from evalbook.api.client import ServedClient
from evalbook.errors import EvalbookError, NotFoundError, StoreError, UsageError
from evalbook.server import otlp, pages, phoenix, rpc
from evalbook.server.access import HEALTH_PATH, Access, Guard
from evalbook.server.limits import BodyLimit
from evalbook.server.pages import visits
from evalbook.store import wire
from evalbook.store.protocol import Forbidden
from evalbook.store.sql import SqlStore
from evalbook.store.wire import KEY_VARIABLE, is_loopback
from evalbook.values import storable

_STATUSES = {Forbidden: 403, NotFoundError: 404, StoreError: 503}

_SHUTDOWN_SECONDS = 30
# Longer than clients keep an idle connection, so that none is closed under a request.
_KEEP_ALIVE_SECONDS = 75


def create_app(store: SqlStore, api_key: str | None) -> FastAPI:
    """Routes find the store's `Client` at `app.state.client`, and `Access` at `.access`."""
    store = SqlStore(store.database)  # Without retries: in an outage, the clients do the waiting.
    app = FastAPI(
        openapi_url=None,  # Also turns off FastAPI's own pages, which load scripts from a CDN.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.client = ServedClient(store)
    app.state.access = Access(store, api_key)
    app.add_exception_handler(EvalbookError, _explain)
    app.add_api_route(HEALTH_PATH, _health, methods=["GET", "HEAD"])
    rpc.install(app, store)
    otlp.install(app, store)
    phoenix.install(app)
    pages.install(app, store)
    # The last one added is the first to see a request.
    app.add_middleware(BodyLimit)
    app.add_middleware(Guard, access=app.state.access, explain=_refuse)
    app.add_middleware(otlp.ErrorsAsStatus)
    return app


async def _health() -> PlainTextResponse:
    return PlainTextResponse("OK")


def _refuse(request: Request, error: EvalbookError) -> Response:
    """An error from before any route was reached, in the form that the caller reads."""
    if wire.VERSION_HEADER in request.headers:
        return rpc.explain(error)
    if "text/html" in request.headers.get("accept", ""):
        return visits.explain(request, error)
    return _explain(request, error)


def _explain(request: Request, error: Exception) -> PlainTextResponse:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    return PlainTextResponse(storable(str(error)), status)


def listen(host: str, port: int, needs_key: bool) -> socket.socket:
    if not needs_key and not is_loopback(host):
        raise UsageError(
            f"Serving on {host!r} would let other machines read and delete the results. "
            "Make a key with `evalbook keys create NAME --role admin`, "
            f"set {KEY_VARIABLE} to a long random secret, or leave out --host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        code = getattr(error, "errno", None) or 0
        raise UsageError(
            f"Cannot listen on {host}:{port}: {os.strerror(code) if code > 0 else error}. "
            "Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: FastAPI) -> uvicorn.Server:
    """Its `run([listener])` serves until a signal, then lets requests under way finish."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
