"""What the readers share: the form of their rows, their errors and limits, and lines of text."""

import logging
import os
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from evalbook.errors import DataError, UsageError, mention, message_of, suggest
from evalbook.values import MAX_DEPTH

MAX_EXAMPLE_CHARACTERS = 32_000_000
# An exported line holds each cell twice: in its role and in the original row.
MAX_LINE_CHARACTERS = 4 * MAX_EXAMPLE_CHARACTERS
TOO_DEEP = f"a value nests more than {MAX_DEPTH} levels deep. Flatten it."
# Python spends up to 200 bytes on a value that JSON writes in three characters.
MAX_VALUES = 5_000_000
TOO_MANY_VALUES = (
    f"it holds more than {MAX_VALUES:,} values. Keep content of this size in a file, and its path "
    "in the row."
)

Rows: TypeAlias = Generator[tuple[str, Any], None, None]
"""Each row with its place, such as `line 3`."""

Item = TypeVar("Item")

log = logging.getLogger("evalbook")


class Counting(Protocol):
    """Passes items on, and shows how far they have got."""

    def __call__(
        self, title: str, items: Iterator[Item], total: int | None
    ) -> AbstractContextManager[Iterator[Item]]: ...


class Unreadable(DataError):
    """A fault at some place in a source. `faults_of` adds the source's name."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


def at(place: str, error: DataError) -> Unreadable:
    return Unreadable(message_of(error), place)


@contextmanager
def faults_of(origin: str) -> Iterator[None]:
    """Puts the source's name and the place before each problem."""
    try:
        yield
    except Unreadable as error:
        where = f"{origin}, {error.place}" if error.place else origin
        raise DataError(f"{where}: " + message_of(error)) from None
    except MemoryError:
        raise DataError(
            f"{origin}: it does not fit in memory. Shorten its longest rows, or save it as CSV or "
            "JSON Lines, which are read row by row."
        ) from None


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, else the only one that differs just in case or spaces."""
    if name in columns:
        return name
    wanted = fold(name)
    alike = [column for column in columns if fold(column) == wanted]
    return alike[0] if len(alike) == 1 else None


def require_column(key: str, columns: Collection[str]) -> None:
    if key not in columns:
        raise Unreadable(f"there is no column {key!r}. {suggest(key, columns)}")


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


def as_in_more(count: int) -> str:
    """Follows the first of `count` cases."""
    return f", as in {count - 1:,} more" if count > 1 else ""


def read_path(given: str | os.PathLike[str]) -> Path:
    if "\0" in os.fspath(given):
        raise UsageError(f"{given!r} is no path: it has a NUL character.")
    # Path's own method raises for a name such as ~draft.csv.
    return Path(os.path.expanduser(given))  # noqa: PTH111


def read_lines(
    path: Path, encoding: str | None, limit: int | None = MAX_LINE_CHARACTERS
) -> Generator[str, None, None]:
    """Lines with their endings as written, and without a byte order mark."""
    number = 0
    with (
        _decoding(encoding, lambda: number),
        path.open(encoding=encoding or "utf-8", newline="") as file,
    ):
        while line := file.readline(limit or -1):
            number += 1
            if len(line) == limit:
                raise Unreadable(
                    f"the line reaches the limit of {limit:,} characters. Put each row on a "
                    "line of its own, and keep content of this size in separate files.",
                    f"line {number}",
                )
            yield line if number > 1 else line.removeprefix("\ufeff")


@contextmanager
def _decoding(encoding: str | None, lines_read: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        number = lines_read() + 1
        if isinstance(error, UnicodeDecodeError):
            number += error.object.count(b"\n", 0, error.start)  # Decoding runs ahead.
        raise Unreadable(
            f"the text is not {encoding or 'UTF-8'}. Save the file as UTF-8, or "
            + mention("name its encoding with {encoding}, such as 'cp1252' or 'utf-16'."),
            f"line {number}",
        ) from None


def read_text(path: Path, encoding: str | None) -> str:
    """With all line ends alike, and without a byte order mark."""
    with _decoding(encoding, lambda: 0):
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
