"""The pages' stylesheet and script."""

import functools
from importlib import resources

from fastapi import APIRouter, Response

from evalbook.report.html.environment import stylesheet, url
from evalbook.rows.datasets import hash_text

# A file's address holds a hash of its content, so a browser may keep it.
_HEADERS = {"cache-control": "private, max-age=31536000", "x-content-type-options": "nosniff"}
_PARTS = {
    "pages.css": ["pages.css", "forms.css"],
    "pages.js": ["keys.js", "live.js", "forms.js", "labels.js", "audit.js"],
}

router = APIRouter()


@router.get("/static/pages.css")
def style() -> Response:
    return Response(_content("pages.css"), headers=_HEADERS, media_type="text/css")


@router.get("/static/pages.js")
def script() -> Response:
    return Response(_content("pages.js"), headers=_HEADERS, media_type="text/javascript")


@functools.cache
def address(name: str) -> str:
    return url("static", name, v=hash_text(_content(name)))


@functools.cache
def _content(name: str) -> str:
    folder = resources.files("evalbook.server.pages") / "static"
    own = "\n".join((folder / part).read_text("utf-8") for part in _PARTS[name])
    return str(stylesheet()) + own if name.endswith(".css") else own
