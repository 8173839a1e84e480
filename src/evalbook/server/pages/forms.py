"""What every form that saves has in common, with `static/forms.js`.

The script sends a form without leaving its page, so no refusal costs what was typed. A route takes
`form: Submitted`, reads each field within `about(field)`, and returns `form.saved(...)`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from evalbook import words
from evalbook.errors import DataError, EvalbookError, UsageError
from evalbook.rows.datasets import hash_value
from evalbook.store.callers import caller
from evalbook.store.protocol import Forbidden

_MADE_FOR = "x-made-for"
_MAX_FIELDS = 1000
_MAX_QUOTED = 600


class FieldError(UsageError):
    """Shown beside its field. With `replaces`, sending the form again overrules it."""

    def __init__(self, field: str, message: str, replaces: str | None = None) -> None:
        super().__init__(message)
        self.field, self.replaces = field, replaces


class Submission:
    def __init__(self, typed: dict[str, str], *, by_script: bool) -> None:
        self.typed, self._by_script = typed, by_script

    def __getitem__(self, field: str) -> str:
        return self.typed.get(field, "")

    def edited(self, field: str, stored: str | None) -> str | None:
        """The field's new text, or `None` if there is none to store.

        The form says in `seen.FIELD` what its page showed, which may be older than `stored`.
        """
        seen = self.typed.get(f"seen.{field}")
        if field not in self.typed or fingerprint(self[field]) in (seen, fingerprint(stored)):
            return None
        self.require_seen(field, stored)
        return self[field]

    def require_seen(self, field: str, stored: str | None) -> None:
        """Before `stored` is replaced."""
        if stored and self.typed.get(f"seen.{field}") not in (None, fingerprint(stored)):
            now = words.brief(stored, _MAX_QUOTED)
            self.confirm(field, stored, f"Since this page was opened, this has become “{now}”.")

    def confirm(self, field: str, stored: str, message: str) -> None:
        """Refuse once, so that the visitor learns what would be replaced."""
        if self[f"replaces.{field}"] != (replaces := fingerprint(stored)):
            raise FieldError(field, f"{message} To replace it, save again.", replaces)

    def saved(self, address: str, confirmation: str | None = None) -> Response:
        """Go on to a page, which shows the confirmation."""
        if self._by_script:
            return JSONResponse({"next": address, "confirmation": confirmation})
        return RedirectResponse(address, 303)


async def _read(request: Request) -> Submission:
    if is_by_script(request) and request.headers[_MADE_FOR] != made_for():
        raise Forbidden(
            "This page was opened with somebody else's key. Reload it to go on as "
            f"{caller().name or 'the holder of the present key'}."
        )
    # The framework's own reader would refuse a box of more than a megabyte.
    body = (await request.body()).decode(errors="replace")
    if body.count("&") >= _MAX_FIELDS:
        raise UsageError(f"A form has at most {_MAX_FIELDS:,} fields.")
    typed = {name: plain_lines(text) for name, text in parse_qsl(body, keep_blank_values=True)}
    return Submission(typed, by_script=is_by_script(request))


Submitted = Annotated[Submission, Depends(_read)]


@contextmanager
def about(field: str) -> Iterator[None]:
    """A wrong value within is that field's."""
    try:
        yield
    except FieldError:
        raise
    except (DataError, UsageError) as error:
        raise FieldError(field, str(error)) from None


def refusal(error: EvalbookError, status: int) -> Response:
    """For the script to show in the form."""
    said: dict[str, str | None] = {"message": words.brief(str(error), 1500)}
    if isinstance(error, FieldError):
        said |= {"field": error.field, "replaces": error.replaces}
    return JSONResponse(said, status)


def is_by_script(request: Request) -> bool:
    return _MADE_FOR in request.headers


def made_for() -> str:
    """Stands for the visitor in a page, since its tab may outlast their sign-in."""
    return fingerprint(caller().name)


def fingerprint(text: str | None) -> str:
    return hash_value(plain_lines(text or ""))


def plain_lines(text: str) -> str:
    """A browser sends each line break as CR LF, whatever it was given."""
    return re.sub("\r\n?", "\n", text)
