"""Phoenix's HTTP protocol, so that its official clients work against our store."""

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalbook.server.phoenix import annotations, datasets, experiments, spans
from evalbook.server.phoenix.backend import Backend

VERSION = "19.6.0"
"""Phoenix's first release with all that these routes offer. Its clients gate features on it."""


def install(app: FastAPI) -> None:
    """Add Phoenix's routes to `app`."""
    app.state.phoenix = Backend(app.state.receiver)
    app.add_middleware(_VersionHeader)
    app.add_api_route("/arize_phoenix_version", _version)
    for module in (spans, annotations, experiments, datasets):
        app.include_router(module.router)


async def _version() -> PlainTextResponse:
    return PlainTextResponse(VERSION)


class _VersionHeader:
    """Adds the version to every response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def announce(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = b"x-phoenix-server-version", VERSION.encode()
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        await self._app(scope, receive, announce)
