"""Tells Phoenix's clients which of its releases we answer for. They gate features on it."""

from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalbook.server.phoenix.refusals import new_router

VERSION = "19.6.0"
"""The first release with everything that these routes offer."""

router = new_router()


@router.get("/arize_phoenix_version", response_class=PlainTextResponse)
async def get_version() -> str:
    return VERSION


class Announcing:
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
