"""Checks of the kinds of argument that many functions take. numpy's numbers pass as numbers."""

import math
import numbers
import re
from datetime import timedelta
from typing import Any

from evalbook import words
from evalbook.errors import UsageError
from evalbook.values import storable

_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def age_in(text: str) -> timedelta | None:
    """Such as `90m` or `7d`."""
    found = _AGE.fullmatch(text.strip())
    return found and timedelta(**{_UNITS[found[2]]: float(found[1])})


def is_finite(value: Any) -> bool:
    """Whether it is a finite number. `True` is none, since it is mostly a slip."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(-math.inf < value < math.inf)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def require_count(name: str, value: Any, *, least: int) -> None:
    if not _is_whole(value) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")


def require_seed(seed: object) -> None:
    if not _is_whole(seed):
        raise UsageError(f"seed takes a whole number, not {seed!r}.")


def require_alpha(alpha: Any) -> None:
    if not is_finite(alpha) or not 1e-12 <= alpha < 1:
        raise UsageError(f"alpha must be a number between 0 and 1, such as 0.05, not {alpha!r}.")


def require_margin(margin: Any) -> None:
    if not is_finite(margin) or margin < 0:
        raise UsageError(f"margin is the size of a loss, a number from 0 up, not {margin!r}.")


def read_name(name: object, noun: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(
            f"The {noun}'s name must be text that is not empty, not {words.brief(repr(name))}."
        )
    return storable(name)
