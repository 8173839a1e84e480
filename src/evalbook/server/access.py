"""Who is calling: the holder of a key or, while there is none, this machine's own programs."""

import hmac
from collections.abc import Callable
from urllib.parse import urlencode

from fastapi.routing import iter_route_contexts
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from evalbook.errors import EvalbookError
from evalbook.rows.clock import SECOND, now
from evalbook.rows.keys import VIEWER, SessionRow, digest_of, new_secret
from evalbook.server import permissions
from evalbook.store.callers import UNNAMED, Caller, acting_for
from evalbook.store.sql import SqlStore
from evalbook.store.wire import KEY_VARIABLE, is_loopback

HEALTH_PATH = "/healthz"

_COOKIE = "evalbook"
_COOKIE_SECONDS = 30 * 24 * 3600
_READING = ("GET", "HEAD", "OPTIONS")
_STRANGER = Caller(None, VIEWER)
"""Stands in on the routes that need no key."""


class Access:
    """Named keys are looked up for each request, so that a change holds at once on every server."""

    def __init__(self, store: SqlStore, api_key: str | None) -> None:
        self._store, self._key = store, api_key
        self.was_closed = api_key is not None
        """Once it has needed a key it always will, even if the store is emptied under it."""
        self.sign_in_path: str | None = None
        """A page that needs no key and asks for it. Browsers are sent there, with `?next=`."""

    def needs_key(self) -> bool:
        if not self.was_closed and self._store.has_keys():
            self.was_closed = True
        return self.was_closed

    def admit(self, request: Request) -> Caller | Response:
        """The caller, or the answer that turns them away. Too low a role raises `Forbidden`."""
        who = self._bearer(request)
        if who is None:
            # Another site can point its own name at 127.0.0.1, and so pass for the same origin.
            if not (needs_key := self.needs_key()) and not is_loopback(_host_name(request)):
                return PlainTextResponse(
                    "Without a key, this server answers only as localhost or 127.0.0.1. To reach "
                    f"it by another name, run `evalbook keys create`, or set {KEY_VARIABLE}.",
                    403,
                )
            who = self._browser(request) if needs_key else UNNAMED
            if who is None and not self._is_open(request):
                return self._ask_for_key(request)
            if request.method not in _READING and _is_cross_site(request):
                return PlainTextResponse(
                    "A page of another site may not write to this server.", 403
                )
        if who and who != UNNAMED and (role := _role_for(route := _route_of(request))):
            permissions.check_use(who, route or "", role)
        return who or _STRANGER

    def sign_in(self, request: Request, response: Response, offered_key: str) -> bool:
        """If the key is right, set a cookie on `response` that stands for it from now on."""
        if self._key is not None and _same(offered_key.strip(), self._key):
            cookie = _cookie_for(self._key)  # Not stored, so that a read-only store can be served.
        elif key := self._store.valid_key(digest_of(offered_key.strip())):
            cookie, end = new_secret(), now() + _COOKIE_SECONDS * SECOND
            self._store.add_session(SessionRow(digest_of(cookie), key.digest, end))
        else:
            return False
        self._end_session(request)
        _set_cookie(request, response, cookie, _COOKIE_SECONDS)
        return True

    def sign_out(self, request: Request, response: Response) -> None:
        self._end_session(request)
        _set_cookie(request, response, "", 0)

    def _end_session(self, request: Request) -> None:
        if self._store.key_of_session(digest := digest_of(request.cookies.get(_COOKIE, ""))):
            self._store.end_session(digest)

    def _bearer(self, request: Request) -> Caller | None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        if self._key is not None and _same(offered.strip(), self._key):
            return UNNAMED
        if key := self._store.valid_key(digest_of(offered.strip())):
            self.was_closed = True
        return Caller(key.name, key.role) if key else None

    def _browser(self, request: Request) -> Caller | None:
        if not (offered := request.cookies.get(_COOKIE)):
            return None
        if self._key is not None and _same(offered, _cookie_for(self._key)):
            return UNNAMED
        key = self._store.key_of_session(digest_of(offered))
        return Caller(key.name, key.role) if key else None

    def _is_open(self, request: Request) -> bool:
        is_sign_in = request.scope["path"] == self.sign_in_path  # It must not redirect to itself.
        return is_sign_in or _role_for(_route_of(request)) is permissions.ANYONE

    def _ask_for_key(self, request: Request) -> Response:
        is_browser = "text/html" in request.headers.get("accept", "")
        is_form = request.headers.get("content-type") == "application/x-www-form-urlencoded"
        if self.sign_in_path and is_browser and (request.method == "GET" or is_form):
            wanted = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            query = urlencode({"next": wanted.removesuffix(b"?")})
            if is_form:  # Its own address may be no page.
                query = urlencode({"next": referring_page(request), "unsaved": 1})
            return RedirectResponse(f"{self.sign_in_path}?{query}", 303)
        return PlainTextResponse(
            "This server needs a valid API key, as the header `Authorization: Bearer KEY`.",
            401,
            {"www-authenticate": "Bearer"},
        )


class Guard:
    """Applies `Access` before any of a body is read, and tells the routes who is calling."""

    def __init__(
        self, app: ASGIApp, access: Access, explain: Callable[[Request, EvalbookError], Response]
    ) -> None:
        self._app, self._access, self._explain = app, access, explain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The health check answers even while the store, which holds the keys, is out of reach.
        if scope["type"] != "http" or scope["path"] == HEALTH_PATH:
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            outcome = await run_in_threadpool(self._access.admit, request)
        except EvalbookError as error:
            outcome = self._explain(request, error)
        if isinstance(outcome, Response):
            return await outcome(scope, receive, send)
        with acting_for(outcome):
            return await self._app(scope, receive, send)


def referring_page(request: Request) -> str:
    """The address of this server's page that led to a request, or else of the front page."""
    host, _, address = request.headers.get("referer", "").partition("://")[2].partition("/")
    return f"/{address}" if host == request.headers.get("host") else "/"


def _route_of(request: Request) -> str | None:
    for route in iter_route_contexts(request.app.routes):
        if route.matches(request.scope)[0] == Match.FULL:
            return f"{request.method} {route.path_format}"
    return None


def _role_for(route: str | None) -> str | None:
    """A viewer may be told that there is no such route."""
    return permissions.role_for(route) if route else VIEWER


def _set_cookie(request: Request, response: Response, value: str, seconds: int) -> None:
    # Behind a proxy that adds TLS, only the browser may know that it is there.
    origin = request.headers.get("origin", "")
    secure = request.scope["scheme"] == "https" or origin.startswith("https://")
    response.set_cookie(_COOKIE, value, seconds, secure=secure, httponly=True, samesite="lax")


def _host_name(request: Request) -> str:
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    return (name if port.isdecimal() else host).removeprefix("[").removesuffix("]")


def _is_cross_site(request: Request) -> bool:
    """Browsers say where a request comes from. Other programs send neither header."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _cookie_for(key: str) -> str:
    # Browsers send a cookie to every port of the host, so it must not give the key away.
    return hmac.new(key.encode(), b"evalbook sign-in", "sha256").hexdigest()


def _same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())
