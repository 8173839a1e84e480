"""What every reader shares: the form of its rows, its errors and its limits."""

import logging
from collections.abc import Collection, Generator
from typing import Any, TypeAlias

from evalbook.errors import DataError
from evalbook.jsonable import MAX_DEPTH

MAX_EXAMPLE_CHARACTERS = 32_000_000
# An exported line holds each cell twice: in its role and in the original row.
MAX_LINE_CHARACTERS = 4 * MAX_EXAMPLE_CHARACTERS
TOO_DEEP = f"a value nests more than {MAX_DEPTH} levels deep. Flatten it."

Rows: TypeAlias = Generator[tuple[str, Any], None, None]
"""Each row with its place, such as `line 3`."""

log = logging.getLogger("evalbook")


class Unreadable(DataError):
    """A fault at some place in a source. `read_examples` adds the source's name."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, else the only one that differs just in case or spaces."""
    if name in columns:
        return name
    wanted = fold(name)
    alike = [column for column in columns if fold(column) == wanted]
    return alike[0] if len(alike) == 1 else None


def first_repeated(names: list[Any]) -> Any:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def quoted(text: object, width: int = 60) -> str:
    shown = repr(text)
    return shown if len(shown) <= width else f"{shown[: width - 1]}…"
