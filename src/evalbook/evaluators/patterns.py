"""Searches for a pattern of `re` with the `regex` package, which frees the GIL and can time out.

The two read some patterns differently, such as `\\w`, `[[:alpha:]]` and `a{e}`. So `re` parses the
pattern, and it is written out again in terms that leave no doubt.
"""

import functools
import os
import re
from re import _parser  # type: ignore[attr-defined]
from string import ascii_letters
from typing import Any

import regex

from evalbook.engine.executor import CALL_TIMEOUT

_SETS = {  # Each in Unicode, then in ASCII.
    "DIGIT": (r"\d", "0-9"),
    "SPACE": (r"\s\x1c-\x1f", r" \t-\r"),
    "WORD": (r"\p{L}\p{N}_", "a-zA-Z0-9_"),
}
_REPEATS = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_DOTTED_AND_DOTLESS = "iIİı"


def search(pattern: re.Pattern[str], text: str) -> str | None:
    """The first match."""
    # The engine reports a timeout, and this one only ends the abandoned thread. It counts the
    # processor time of all threads.
    seconds = CALL_TIMEOUT.get()
    limit = seconds and seconds * (os.cpu_count() or 1) + 1
    found = _compiled(pattern).search(text, concurrent=True, timeout=limit)
    return found[0] if found else None


@functools.lru_cache(maxsize=256)
def _compiled(pattern: re.Pattern[str]) -> regex.Pattern[str]:
    tree = _parser.parse(pattern.pattern, pattern.flags)
    return regex.compile(_scoped(tree, pattern.flags), regex.V1)


def _scoped(tree: Any, flags: int) -> str:
    case = "i-f" if flags & re.IGNORECASE else "-i"
    return f"(?{'a' if flags & re.ASCII else 'u'}{case}:{_written(tree, flags)})"


def _written(tree: Any, flags: int) -> str:
    return "".join(_node(str(kind), value, flags) for kind, value in tree or ())


def _node(kind: str, value: Any, flags: int) -> str:
    match kind:
        case "LITERAL":
            return _set([(kind, value)], flags)
        case "NOT_LITERAL":
            return _set([("NEGATE", None), ("LITERAL", value)], flags)
        case "IN":
            return _set(value, flags)
        case "ANY":
            return "(?s:.)" if flags & re.DOTALL else "."
        case "AT":
            return _position(str(value), flags)
        case "BRANCH":
            return f"(?:{'|'.join(_written(each, flags) for each in value[1])})"
        case "SUBPATTERN":
            group, added, removed, inner = value
            kept = flags & ~re.ASCII if added & re.UNICODE else flags
            return f"({'' if group else '?:'}{_scoped(inner, (kept | added) & ~removed)})"
        case "ATOMIC_GROUP":
            return f"(?>{_written(value, flags)})"
        case "ASSERT" | "ASSERT_NOT":
            opening = "<" * (value[0] < 0) + ("=" if kind == "ASSERT" else "!")
            return f"(?{opening}{_written(value[1], flags)})"
        case "GROUPREF":
            return rf"\g<{value}>"
        case "GROUPREF_EXISTS":
            return f"(?({value[0]}){_written(value[1], flags)}|{_written(value[2], flags)})"
        case "FAILURE":
            return "(?!)"
    least, most, inner = value
    most = "" if most == _parser.MAXREPEAT else most
    return f"(?:{_written(inner, flags)}){{{least},{most}}}{_REPEATS[kind]}"


def _set(members: Any, flags: int) -> str:
    """Written without negated or nested sets, in which `regex` folds case differently."""
    ranges, choices = "", []
    for kind, value in members:
        if str(kind) == "CATEGORY":
            inside = _SETS[str(value).rpartition("_")[2]][bool(flags & re.ASCII)]
            choices.append(f"(?-i:[{'^' * ('NOT' in str(value))}{inside}])")
        elif value is not None:
            low, high = value if str(kind) == "RANGE" else (value, value)
            ranges += rf"\U{low:08x}" + rf"-\U{high:08x}" * (high > low)
            ranges += _other_cases(low, high, flags) if flags & re.IGNORECASE else ""
    own = f"(?-i:[{ranges}])" if flags & re.ASCII else f"[{ranges}]"
    either = "|".join([*choices, own] if ranges else choices)
    if str(members[0][0]) == "NEGATE":
        return f"(?!{either})(?s:.)"
    return f"(?>{either})" if "|" in either else either


def _other_cases(low: int, high: int, flags: int) -> str:
    """Those that `regex` would not fold as `re` does."""
    if flags & re.ASCII:
        return "".join(each.swapcase() for each in ascii_letters if low <= ord(each) <= high)
    return _DOTTED_AND_DOTLESS * any(low <= ord(each) <= high for each in _DOTTED_AND_DOTLESS)


def _position(name: str, flags: int) -> str:
    word = f"(?-i:[{_SETS['WORD'][bool(flags & re.ASCII)]}])"
    edge = f"(?<={word})(?!{word})|(?<!{word})(?={word})"
    return {
        "AT_BEGINNING": "(?m:^)" if flags & re.MULTILINE else "^",
        "AT_END": "(?m:$)" if flags & re.MULTILINE else "$",
        "AT_BEGINNING_STRING": r"\A",
        "AT_END_STRING": r"\Z",
        "AT_BOUNDARY": f"(?:{edge})",
        # Before Python 3.14, \B is not found in an empty text.
        "AT_NON_BOUNDARY": f"(?!{edge})" if re.search(r"\B", "") else rf"(?!{edge}|\A\Z)",
    }[name]
