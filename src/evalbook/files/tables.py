"""Turns the lines of a table, in a text file or a sheet alike, into rows under its header."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from evalbook.errors import mention, option
from evalbook.files.options import FileOptions
from evalbook.files.reading import Rows, Unreadable, first_repeated, fold, log, quoted

HEAD_LINES = 30

_NAMES_WITH_A_ROLE = ("id", "input")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_SENTENCE = re.compile(r"\S+\s+\S+\s.*[?.]|(\S+\s+){7}.*", re.DOTALL)

_NO_HEADER = mention("If the file has no header, name its columns with {columns}.")
_TOTALS = ("total", "totals", "grand total", "sum")
_UNNAMED_INDEX = "column 1"


class Line(NamedTuple):
    """One row of a table that is not empty."""

    number: int
    cells: list[Any]

    @property
    def texts(self) -> list[str]:
        return [str(cell).strip() for cell in self.cells]

    @property
    def filled(self) -> list[int]:
        return [index for index, text in enumerate(self.texts) if text]


@dataclass(frozen=True, slots=True)
class Head:
    """A table's first lines, divided."""

    titles: Sequence[Line]
    header: Line
    body: Sequence[Line]
    recognised: bool
    """Whether the header has a column that the caller named, or that has a role by its name."""

    @property
    def even(self) -> bool:
        return _fits(self.header, self.body)

    @property
    def title_is_set_off(self) -> bool:
        """Whether the title is plainly one, and not the header of a single column."""
        title = self.titles[-1]
        padded, comment = len(title.cells) > 1, title.texts[0].startswith("#")
        return padded or comment or title.number + 1 < self.header.number

    @property
    def looks_like_data(self) -> bool:
        if self.recognised:
            return False
        names = {index: name for index, name in enumerate(self.header.texts) if name}
        below = {cell for line in self.body for cell in enumerate(line.texts)}
        numbers = {index for index, name in names.items() if _NUMBER.fullmatch(name)}
        recurring = {index for index, name in names.items() if (index, name) in below}
        return (
            any(map(_SENTENCE.fullmatch, names.values()))
            or len(numbers) == len(names)
            or bool(recurring and numbers)
        )


def find_header(lines: Sequence[Line], options: FileOptions) -> Head:
    """The first line, unless what stands above a later one can only be a title."""
    wanted = set(map(fold, (*options.keys, *_NAMES_WITH_A_ROLE)))
    fullest = 0
    for index, line in enumerate(lines):
        # A line as full as this one, above it, would make this one data.
        if len(line.filled) > fullest and wanted.intersection(map(fold, line.texts)):
            return Head(lines[:index], line, lines[index + 1 :], recognised=True)
        fullest = max(fullest, len(line.filled))
    index = next((index for index, line in enumerate(lines) if len(line.filled) > 1), 0)
    titles, header, body = lines[:index], lines[index], lines[index + 1 :]
    # A lone name after an empty corner is a header: pandas leaves its index unnamed.
    at_left = all(title.filled[0] <= header.filled[0] for title in titles)
    if at_left and body and _fits(header, body):
        return Head(titles, header, body, recognised=False)
    return Head([], lines[0], lines[1:], recognised=False)


def table_rows(lines: Iterator[Line], options: FileOptions, origin: str, unit: str) -> Rows:
    """`unit` is what a place is counted in, such as `line`."""
    first = list(itertools.islice(lines, HEAD_LINES))
    if not first:
        return
    body: Sequence[Line]
    if options.columns:
        names, body, header = _given_names(options.columns, first, unit), first, None
    else:
        head = find_header(first, options)
        names, body, header = _read_names(head, unit), head.body, head.header.cells
        if head.titles:
            log.warning(
                f"{origin}: the header is {unit} {head.header.number}. What stands above it "
                f"({quoted(' '.join(head.titles[0].texts).strip())}) was taken for a title."
            )
    if not body:
        return
    gapless = all(names)
    for line in itertools.chain(body, lines):
        place, cells = f"{unit} {line.number}", line.cells
        if len(names) > 1 and cells == header:
            raise Unreadable(
                "the header is repeated, as where files were joined. Remove it.", place
            )
        if gapless and len(cells) == len(names):
            yield place, dict(zip(names, cells, strict=True))
            continue
        unnamed = [index for index in line.filled if index >= len(names) or not names[index]]
        if unnamed or len(cells) < len(names):
            _refuse(line, names, unnamed, place, named_by_caller=header is None)
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    last = line.texts
    if fold(last[line.filled[0]]).rstrip(":") in _TOTALS and not all(last[: len(names)]):
        log.warning(f"{origin}, {place}: this looks like a row of totals, but is now an example.")


def _given_names(columns: Sequence[str], first: Sequence[Line], unit: str) -> list[str]:
    if list(map(fold, filter(None, first[0].texts))) == list(map(fold, columns)):
        raise Unreadable(
            mention(
                "this is a header already, and {columns} would make it an example. Leave that out."
            ),
            f"{unit} {first[0].number}",
        )
    spare = min(len(line.cells) for line in first) - len(columns)
    margin = min(spare, *(line.filled[0] for line in first))
    return [""] * margin + list(columns)


def _read_names(head: Head, unit: str) -> list[str]:
    place = f"{unit} {head.header.number}"
    names = head.header.texts[: head.header.filled[-1] + 1]
    if any("\0" in name for name in names):
        raise Unreadable(
            "the header has NUL characters. If the file is text, "
            + mention("name its encoding with {encoding}, such as 'utf-16-le'."),
            place,
        )
    if head.looks_like_data:
        raise Unreadable(
            f"this looks like an example and not a header ({quoted(names[0])}). "
            + _NO_HEADER
            + mention(" If this is the header, name a column of it with {input_keys}."),
            place,
        )
    if not names[0] and any(line.filled[0] == 0 for line in head.body):
        names[0] = _UNNAMED_INDEX
    if repeated := first_repeated(list(filter(None, names))):
        raise Unreadable(
            f"the column {quoted(repeated)} is repeated. Rename one. " + _NO_HEADER, place
        )
    return names


def _refuse(
    line: Line, names: list[str], unnamed: list[int], place: str, *, named_by_caller: bool
) -> NoReturn:
    header = option("columns") if named_by_caller else "the header"
    counts = header + f" has {len(names)} columns and this row has {len(line.cells)}"
    if not unnamed:
        raise Unreadable(
            counts + f": after {quoted(line.cells[-1])}, column {quoted(names[len(line.cells)])} "
            "is missing. Add separators for empty cells, put a cell that has a line break in "
            "double quotes, and remove notes and code fences.",
            place,
        )
    for name, text in zip(names, line.texts, strict=False):
        if name and text.count("{") + text.count("[") > text.count("}") + text.count("]"):
            raise Unreadable(
                counts + f". Column {quoted(name)} seems to hold bare JSON: put the cell in "
                "double quotes, and double the quotes inside it.",
                place,
            )
    raise Unreadable(
        f"column {unnamed[0] + 1} has a value ({quoted(line.cells[unnamed[0]])}) but no name. "
        "Name it in "
        + (header if named_by_caller else "a header of one row")
        + ", or put a cell that holds the separator in double quotes.",
        place,
    )


def _fits(header: Line, body: Sequence[Line]) -> bool:
    last = header.filled[-1]
    return all(line.filled[-1] <= last < len(line.cells) for line in body)
