"""The stored form of one part of a fingerprint."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "function",
    "constant",
    "setting",  # Given to a partial.
    "object",  # A library's, by its class.
    "attribute",  # Within a library's object.
    "memo",  # What may differ with no edit, such as the contents of a functools.cache.
    "file",
    "variable",  # Of the environment.
    "unseen",  # It cannot be read.
]
Parts: TypeAlias = dict[str, str]
"""`KIND PORTABLE EXACT` by place, such as `CONFIG.model`. The function's own place is empty."""

LOCAL = "-"
"""In place of a portable hash, for what two machines need not agree on."""
UNSEEN = f"unseen {LOCAL} {LOCAL}"
EMPTY = "empty"

_STEP = re.compile(r"[.\[']")


class Part(NamedTuple):
    kind: str
    portable: str
    """Leaves out locations. That of bytecode starts with the version of Python and a colon."""
    exact: str

    @classmethod
    def of(cls, stored: str) -> "Part":
        return cls(*stored.split())


def hash_of(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


NONE = hash_of("None")
ZEROS = frozenset(map(hash_of, ("0", "0.0")))
_BLANK = ZEROS | {NONE, *map(hash_of, (f"{EMPTY} dict", f"{EMPTY} list", "False"))}


def is_blank(stored: str | None) -> bool:
    """Whether it is as a counter, a log or a lazily made value starts."""
    return stored is None or Part.of(stored).exact in _BLANK


def unseen_in(parts: Parts) -> list[str]:
    return [name for name, part in parts.items() if part == UNSEEN]


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def is_below(name: str, places: Collection[str]) -> bool:
    """Whether a place lies within one of those, as `a.b[0]` does in `a`."""
    return any(step.start() and name[: step.start()] in places for step in _STEP.finditer(name))
