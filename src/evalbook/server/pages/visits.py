"""One request for a page: its parameters, and the page or the explanation that answers it."""

import math
import re
from collections.abc import Callable, Coroutine, Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from evalbook.api.finding import (
    Found,
    resolve,
)
from evalbook.errors import EvalbookError, NotFoundError, StoreError, UsageError, suggest
from evalbook.report.html.environment import POLICY, environment, url
from evalbook.rows.experiments import ExperimentRecord
from evalbook.server.access import referring_page
from evalbook.server.pages import assets, forms
from evalbook.server.pages.cache import AnalysisCache, state_of
from evalbook.server.permissions import may_use
from evalbook.store.callers import caller
from evalbook.store.protocol import Forbidden
from evalbook.store.sql import SqlStore

Choice = TypeVar("Choice")

FORM_POLICY = "form-action 'self'; frame-ancestors 'none'"

_SOURCES = POLICY.replace("data:", "'self' data:")
_POLICY = f"{_SOURCES}; style-src 'self'; script-src 'self'; connect-src 'self'; {FORM_POLICY}"
_HEADERS = {
    "cache-control": "no-store",  # Or Back would show a page after its reader has signed out.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_MAX_PARAMETER = 2000
_MAX_PAGE = 10**7
# Browsers take //host and /\host for another site, and first drop any tab or line break.
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")


class Pager(NamedTuple):
    number: int
    size: int
    total: int = 0

    @property
    def start(self) -> int:
        return (self.number - 1) * self.size

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))

    def of(self, total: int) -> "Pager":
        return self._replace(total=total)


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.store: SqlStore = request.app.state.store
        self.cache: AnalysisCache = request.app.state.cache
        self.watched: list[ExperimentRecord] = []
        """The experiments that the page shows. While it is open, it notices their changes."""

    def experiment(
        self, reference: str, candidate: ExperimentRecord | None = None
    ) -> ExperimentRecord:
        client = self.request.app.state.client
        beside = None if candidate is None else Found(client, candidate)
        [found] = resolve(reference, client=client, candidate=beside)
        self.watched.append(found.record)
        return found.record

    def text(self, name: str) -> str | None:
        """`None` if it is absent, or empty as a form's unused field is."""
        given = self.request.query_params.get(name, "")
        if len(given) > _MAX_PARAMETER or "\0" in given:
            raise UsageError(
                f"{name} takes up to {_MAX_PARAMETER:,} characters, none of which is NUL."
            )
        return given or None

    def phrase(self, name: str) -> str | None:
        """Text to search for. `None` if it is blank."""
        return (self.text(name) or "").strip() or None

    def choice(self, name: str, choices: Iterable[Choice]) -> Choice | None:
        given, known = self.text(name), {str(each): each for each in choices}
        if given is not None and given not in known:
            raise UsageError(f"{name}={given!r} is unknown. {suggest(given, known)}")
        return None if given is None else known[given]

    def number(self, name: str) -> float | None:
        given = self.text(name)
        return None if given is None else read_number(name, given)

    def position(self, name: str) -> int | None:
        given = self.number(name)
        if given is not None and not (given.is_integer() and 1 <= given <= _MAX_PAGE):
            raise UsageError(f"{name} takes a whole number from 1 to {_MAX_PAGE:,}, not {given:g}.")
        return None if given is None else int(given)

    def pager(self, size: int) -> Pager:
        return Pager(self.position("page") or 1, size)

    def here(self, /, **changes: object) -> str:
        """This page's address, with some parameters changed."""
        given = {name: value for name, value in self.request.query_params.items() if value}
        return url(*self.request.scope["path"].split("/")[1:], **(given | changes))

    def show(
        self, template: str, status: int = 200, policy: str = _POLICY, **context: object
    ) -> Response:
        # Unlike the context, these reach imported macros.
        shared = {"may_use": may_use, "fingerprint": forms.fingerprint}
        found = environment("evalbook.server.pages").get_template(f"{template}.html", None, shared)
        page = found.render(
            context,
            frame="page.html",
            here=self.here,
            query=self.request.query_params,
            asset=assets.address,
            visitor=caller() if self.request.app.state.access.was_closed else None,
            made_for=forms.made_for(),
            watch=self.watched and url("state", of=",".join(each.id for each in self.watched)),
            state=state_of(*self.watched),
        )
        return HTMLResponse(page, status, {**_HEADERS, "content-security-policy": policy})


Visiting = Annotated[Visit, Depends(Visit)]


def read_number(name: str, given: str) -> float:
    try:
        if math.isfinite(number := float(given)):
            return number
    except ValueError:
        pass
    raise UsageError(f"{name} takes a number, not {given!r}.")


def own_page(address: str) -> str:
    """Safe to redirect to: the front page, unless the address is one of this server's."""
    return address if _OWN_PAGE.fullmatch(address) else "/"


def new_router() -> APIRouter:
    return APIRouter(route_class=_Page)


async def no_such_page(request: Request, error: Exception) -> Response:
    """Programs get the usual answer, and browsers a way back."""
    if isinstance(error, HTTPException) and "text/html" not in request.headers.get("accept", ""):
        return await http_exception_handler(request, error)
    return explain(request, NotFoundError("There is no page at this address."))


class _Page(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                if "\0" in request.scope["path"]:
                    raise NotFoundError("No id or name holds the character NUL.")
                return await handle(request)
            except EvalbookError as error:
                return explain(request, error)

        return answer


def explain(request: Request, error: EvalbookError) -> Response:
    status, title = 400, "That cannot be done"
    if isinstance(error, NotFoundError):
        status, title = 404, "Not found"
    elif isinstance(error, Forbidden):
        status, title = 403, "Your key does not allow that"
    elif isinstance(error, StoreError):
        status, title = 503, "The store is out of reach"
    if forms.is_by_script(request):
        return forms.refusal(error, status)
    back = own_page(referring_page(request))
    return Visit(request).show("problem", status, title=title, message=str(error), back=back)
