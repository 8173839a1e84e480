"""Answers errors as Phoenix's clients expect: plain text, and JSON for a schema's failures."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from evalbook.errors import EvalbookError, NotFoundError, StoreError
from evalbook.jsonable import encode, storable

_MAX_FAULTS_SHOWN = 20


def new_router() -> APIRouter:
    return APIRouter(route_class=_Route)


class _Route(APIRoute):
    """Handles errors here and not on the app, whose other routes have their own forms."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                return _schema_failure(error)
            except HTTPException as error:
                return PlainTextResponse(storable(error.detail), error.status_code)
            except EvalbookError as error:
                return PlainTextResponse(storable(str(error)), _status_of(error))

        return answer


def _schema_failure(error: RequestValidationError) -> Response:
    # The input is left out: it may be huge, or have no JSON form.
    faults = [
        {key: fault[key] for key in ("type", "loc", "msg")}
        for fault in error.errors()[:_MAX_FAULTS_SHOWN]
    ]
    return Response(encode({"detail": faults}), 422, media_type="application/json")


def _status_of(error: EvalbookError) -> int:
    if isinstance(error, StoreError):
        return 503
    return 404 if isinstance(error, NotFoundError) else 422
