"""Reads CSV and TSV, with whichever separator the file has."""

import contextlib
import copy
import csv
import itertools
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalbook.errors import mention
from evalbook.files.options import FileOptions
from evalbook.files.reading import (
    MAX_EXAMPLE_CHARACTERS,
    MAX_VALUES,
    TOO_MANY_VALUES,
    Rows,
    Unreadable,
    read_lines,
)
from evalbook.files.tables import HEAD_LINES, Head, Line, find_header, table_rows

_DELIMITERS = (",", ";", "\t")
_SEP_LINE = re.compile(r'("?)sep=([^"\r\n])\1\2*\s*', re.IGNORECASE)

_field_limit = threading.Lock()


def delimited_rows(path: Path, options: FileOptions) -> Rows:
    with contextlib.closing(read_lines(path, options.encoding)) as file:
        first = next(file, "")
        stated = _SEP_LINE.fullmatch(first)
        # Copies of a tee look ahead, and hold only the lines that they have seen.
        (text,) = itertools.tee(itertools.chain(["\n" if stated else first], file), 1)
        usual = "\t" if path.suffix.lower() == ".tsv" else ","
        delimiter = options.delimiter or (stated[2] if stated else _choose(text, usual, options))
        spaced = _has_space_after_separators(_peek(text, delimiter, spaced=False)[0])
        yield from table_rows(_parse(text, delimiter, spaced), options, str(path), "line")


def _parse(text: Iterator[str], delimiter: str, spaced: bool) -> Iterator[Line]:
    def checked(line: str) -> str:
        if len(line) > MAX_VALUES and line.count(delimiter) > MAX_VALUES:
            raise _Unparsed(TOO_MANY_VALUES, f"line {reader.line_num + 1}")
        return line

    spaced = spaced and delimiter != " "
    reader = csv.reader(
        map(checked, text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    while True:
        number = reader.line_num + 1
        # The limit belongs to the whole process, so it is raised only while a row is parsed.
        with _field_limit:
            usual_limit = csv.field_size_limit(MAX_EXAMPLE_CHARACTERS)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise _Unparsed(_explain(error), f"line {number}") from None
            finally:
                csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield Line(number, cells)


class _Unparsed(Unreadable):
    """May only mean that the separator is another."""


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"a cell is over the limit of {MAX_EXAMPLE_CHARACTERS:,} characters. Look for a quote "
            "that is never closed, or keep content of this size in separate files."
        )
    if "end of data" in str(error):
        return "a quote is never closed. Close it, or check whether the file was cut short."
    return mention(
        "text follows a closing quote. Put the whole cell in double quotes, and double the "
        "quotes inside it. If the separator was mistaken, name it with {delimiter}."
    )


def _peek(text: Iterator[str], delimiter: str, *, spaced: bool) -> tuple[list[Line], bool]:
    """The first lines, and whether they all parsed."""
    lines: list[Line] = []
    try:
        lines.extend(itertools.islice(_parse(copy.copy(text), delimiter, spaced), HEAD_LINES))
    except _Unparsed:
        return lines, False
    return lines, True


def _has_space_after_separators(lines: list[Line]) -> bool:
    """Whether the file is typed as `a, b, c` throughout, so that the spaces are not data."""
    wide = [list(filter(None, line.cells[1:])) for line in lines if len(line.filled) > 1]
    if not wide or not all(cell.startswith(" ") for cell in wide[0]):
        return False
    spaces = [cell.startswith(" ") for cells in wide[1:] for cell in cells]
    return 2 * sum(spaces) > len(spaces)


class _Fit(NamedTuple):
    """How well a separator explains the first lines. A greater one is better."""

    recognised: bool = False
    even_columns: bool = False
    several_columns: bool = False
    earliness: int = 0


def _choose(text: Iterator[str], usual: str, options: FileOptions) -> str:
    fits: dict[str, _Fit] = {}
    heads: dict[str, Head] = {}
    for delimiter in _DELIMITERS:
        lines, parsed = _peek(text, delimiter, spaced=True)
        if lines and options.columns:
            count = len(options.columns)
            matching = [line.filled[-1] < count <= len(line.cells) for line in lines]
            fits[delimiter] = _Fit(matching[0], parsed and all(matching), count > 1 and matching[0])
        elif lines:
            head = heads[delimiter] = find_header(lines, options)
            several = len(head.header.cells) > 1
            even = several and parsed and head.even
            fits[delimiter] = _Fit(head.recognised, even, several, -head.header.number)
    best = max(fits.values(), default=_Fit())
    if not best.several_columns:
        return usual
    rivals = [delimiter for delimiter, fit in fits.items() if fit == best]
    if rivals[0] != usual and _may_be_one_column(heads.get(rivals[0]), heads.get(usual)):
        rivals.append(usual)
    if len(rivals) > 1:
        raise Unreadable(
            f"the separator could be {' or '.join(map(repr, rivals))}. "
            + mention("Name it with {delimiter}.")
        )
    return rivals[0]


def _may_be_one_column(split: Head | None, whole: Head | None) -> bool:
    """Whether a title and a table could as well be one column that has separators in its text."""
    if not (split and whole and split.titles):
        return False
    return whole.even and not (split.recognised or split.title_is_set_off)
