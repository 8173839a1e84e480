"""The errors that evalbook raises, and the phrases that their messages share."""

import difflib
import importlib.util
import tempfile
from collections.abc import Iterable, Mapping

MAX_CHOICES_SHOWN = 20


class Message(str):
    """Text that knows where it names an option, so that a command can show its flag there.

    `+` keeps that knowledge, and plain text on either side stays as it is.
    """

    _template: str

    def with_flags(self, flags: Mapping[str, str]) -> str:
        return self._template.format_map(_Spelling(flags))

    def __add__(self, other: str) -> "Message":
        return mention(self._template + _as_template(other))

    def __radd__(self, other: str) -> "Message":
        return mention(_as_template(other) + self._template)


class _Spelling(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return f"{name}="


def _as_template(text: str) -> str:
    if isinstance(text, Message):
        return text._template
    return text.replace("{", "{{").replace("}", "}}")


def mention(template: str) -> Message:
    """Our own words, with options in braces: `{sheet}` reads `sheet=`. Add users' text with `+`."""
    message = Message(template.format_map(_Spelling()))
    message._template = template
    return message


def option(name: str) -> Message:
    return mention(f"{{{name}}}")


class EvalbookError(Exception):
    """The base of every error that evalbook raises."""


def message_of(error: EvalbookError) -> Message:
    """Unlike `str`, this keeps the options that it names."""
    first = error.args[0] if error.args else None
    return first if isinstance(first, Message) else mention("") + str(error)


class UsageError(EvalbookError):
    """A wrong call, refused before any work is done."""


class DataError(EvalbookError):
    """A file or value that cannot be read."""


class NotFoundError(EvalbookError):
    """A dataset, version, experiment, run or trace that the store does not hold."""


class StoreError(EvalbookError):
    """A store that cannot be opened, read or written."""


class CheckFailed(EvalbookError, AssertionError):
    """An experiment that did not pass `check`."""

    def __init__(self, message: str, reasons: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.reasons = list(reasons)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Name the choice closest to a misspelt one, then list the choices."""
    known = list(choices)
    if not known:
        return "There are none."
    by_folded = {choice.casefold(): choice for choice in known}
    closest = difflib.get_close_matches(wrong.casefold(), by_folded, n=1)
    guess = f"Did you mean {by_folded[closest[0]]!r}? " if closest else ""
    shown = ", ".join(map(repr, known[:MAX_CHOICES_SHOWN]))
    return f"{guess}Choose from {shown}{', …' if len(known) > MAX_CHOICES_SHOWN else ''}."


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse, with the command that installs it, when an optional dependency is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{purpose} needs {module}, which is not installed. Install evalbook again as "
                f'evalbook[{extra}], or in a clone of it run: pip install ".[{extra}]"'
            )


def no_room(error: OSError) -> StoreError:
    return StoreError(
        f"The data does not fit in {tempfile.gettempdir()}: {error}. "
        "Free some space there, or set TMPDIR."
    )
