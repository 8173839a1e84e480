"""Asks a browser for a key, once, and signs it out."""

from typing import Annotated

from fastapi import Form, Response
from fastapi.responses import RedirectResponse

from evalbook.report.html.environment import inline_style_policy, stylesheet
from evalbook.server.pages.visits import FORM_POLICY, Visit, Visiting, new_router, own_page

PATH = "/sign-in"

router = new_router()


@router.get(PATH)
def ask(visit: Visiting) -> Response:
    if not visit.request.app.state.access.needs_key():
        return RedirectResponse(_destination(visit), 303)
    return _form(visit, refused=False)


@router.post(PATH)
def answer(visit: Visiting, key: Annotated[str, Form()] = "") -> Response:
    response = RedirectResponse(_destination(visit), 303)
    if visit.request.app.state.access.sign_in(visit.request, response, key):
        return response
    return _form(visit, refused=True)


@router.post("/sign-out")
def sign_out(visit: Visiting) -> Response:
    # The browser keeps attachments, though no page.
    response = RedirectResponse(PATH, 303, {"clear-site-data": '"cache"'})
    visit.request.app.state.access.sign_out(visit.request, response)
    return response


def _destination(visit: Visit) -> str:
    return own_page(visit.request.query_params.get("next", ""))


def _form(visit: Visit, *, refused: bool) -> Response:
    """It carries its own style, since every other address needs the key."""
    policy = f"{inline_style_policy()}; {FORM_POLICY}"
    return visit.show(
        "sign_in", 403 if refused else 200, policy, style=stylesheet(), refused=refused
    )
