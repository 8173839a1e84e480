"""The templates and what they may call. Whatever they print is escaped."""

import base64
import functools
import hashlib
from importlib import resources
from urllib.parse import quote, urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from evalbook import words
from evalbook.analysis.gists import Column, gist
from evalbook.report.blocks import is_filled
from evalbook.report.html import diff, values
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.results import RunRow, SpanRow
from evalbook.store.liveness import status_of
from evalbook.tracing.usage import is_replayed
from evalbook.values import decode, printable

POLICY = "default-src 'none'; img-src data:; media-src data:; base-uri 'none'"
"""The Content-Security-Policy that reports and pages both start from."""

_PACKAGE = "evalbook.report.html"
_SHEETS = ("base.css", "parts.css")


@functools.cache
def environment(*packages: str) -> Environment:
    """With the templates of this package, and of any others."""
    made = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, _PACKAGE)]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.globals |= {"url": url, "status_of": status_of, "here": None}
    made.tests["filled"] = is_filled
    made.filters |= {
        "brief": words.brief,
        "named": words.name,
        "counted": words.count,
        "number": words.number,
        "interval": words.interval,
        "p_value": words.p_value,
        "duration": words.duration,
        "dollars": words.dollars,
        "shown": values.shown,
        "side_by_side": diff.side_by_side,
        "column": Column,
        "reply": functools.partial(gist, is_output=True),
        "telling": values.telling,
        "figure": values.figure,
        "decoded": decode,
        "grouped": "{:,}".format,
        "score": lambda score: f"{score:g}" if float(score).is_integer() else words.number(score),
        "elapsed": _elapsed,
        "paid": lambda spent: words.paid(spent.cost, spent.paid),
        "latency": _latency,
        "moment": lambda time: f"{to_datetime(time):%Y-%m-%d %H:%M} UTC",
    }
    return made


def _elapsed(span: SpanRow) -> str:
    seconds = max(0, span.end_time - span.start_time) / SECOND
    return "replayed" if is_replayed(span) else words.duration(seconds)


def _latency(run: RunRow) -> str:
    if run.latency is None:
        return "replayed" if run.cached_calls else "–"
    return words.duration(max(0, run.latency))


def url(*path: str, **query: object) -> str:
    """An address on the server. Parameters that are `None` are left out."""
    given = urlencode({name: value for name, value in query.items() if value is not None})
    address = "/" + "/".join(quote(part, safe="") for part in path)
    return f"{address}?{given}" if given else address


@functools.cache
def stylesheet() -> Markup:
    folder = resources.files(_PACKAGE) / "static"
    return Markup("".join((folder / name).read_text("utf-8") for name in _SHEETS))


def inline_style_policy() -> str:
    """Allows the stylesheet inside a document, and no other style."""
    digest = base64.b64encode(hashlib.sha256(stylesheet().encode()).digest()).decode()
    return f"{POLICY}; style-src 'sha256-{digest}'"


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if is_text else value
