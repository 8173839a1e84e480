"""Reads JSON files, lines and cells, with errors that give the place and the fix.

JSON and JSON Lines are often saved under each other's suffix.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalbook.errors import DataError, mention, suggest
from evalbook.files.options import FileOptions
from evalbook.files.reading import (
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
    Rows,
    Unreadable,
    first_repeated,
    quoted,
    read_lines,
    read_text,
)
from evalbook.values import Json, has_more_values

_SPACE = re.compile(r"\s*")
_PUNCTUATION = re.compile(r"[\s,:]*")
_LENIENT = json.JSONDecoder()

EXAMPLE_FIELDS = ("id", "input", "output", "metadata", "dataset_row", "splits")

JSON_CELLS = "json_cells"
"""The column of a CSV export that names the row's cells that are JSON and not text."""

PARQUET_JSON_MARK = {b"evalbook": b"json"}
"""The metadata of a Parquet column of JSON text."""

# Leading apostrophes count too, so that exactly one can always be taken off again.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-+=@＝＋－＠])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = first_repeated([key for key, _ in pairs])
        raise Unreadable(f"the key {quoted(key)} is repeated. Remove or rename one.")
    return found


_STRICT = json.JSONDecoder(object_pairs_hook=_without_repeats)
"""Python's own decoder would keep the last of two values for one key."""

_JSON_FAULTS = (ValueError, RecursionError, Unreadable)


def json_line_rows(path: Path, options: FileOptions) -> Rows:
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        first = True
        for number, line in enumerate(lines, 1):
            if not line or line.isspace():
                continue
            if first and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from _rows(_Document(path, options), None, wrapped=False)
                return
            first = False
            try:
                row = _decode_value(line)
            except _JSON_FAULTS as error:
                column = f", column {error.pos + 1}" if hasattr(error, "pos") else ""
                raise Unreadable(_explain(error), f"line {number}{column}") from None
            yield f"line {number}", row


def json_rows(path: Path, options: FileOptions) -> Rows:
    return _rows(_Document(path, options), options.records_key, wrapped=True)


def only_object(path: Path, encoding: str | None) -> dict[str, Json] | None:
    """The file's content, if that is one object. A list or lines of objects are not decoded."""
    with contextlib.closing(read_lines(path, encoding, limit=None)) as lines:
        if not next(filter(None, map(str.strip, lines)), "").startswith("{"):
            return None
    document = _Document(path, FileOptions(encoding=encoding))
    value, end = document.decode(document.skip(_SPACE, 0), _LENIENT)
    return value if document.skip(_SPACE, end) == len(document.text) else None


def json_values(path: Path, options: FileOptions) -> Rows:
    """A file's objects: one, those of a list, or one on each line, whatever its suffix."""
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        first = next(filter(None, map(str.strip, lines)), "")
    if first.endswith("}"):
        return json_line_rows(path, options)
    return _rows(_Document(path, options), None, wrapped=False)


def key_of_rows(document: Json, records_key: str | None) -> str | None:
    """The key that holds the rows, or `None` when the document is the list or a single row."""
    if not isinstance(document, dict):
        if records_key is not None:
            raise Unreadable(
                f"there is no key {records_key!r} at the top. "
                + mention("Leave out {records_key}.")
            )
        return None
    lists = [key for key, value in document.items() if isinstance(value, list)]
    if records_key is not None:
        if records_key not in lists:
            raise Unreadable(
                f"there is no list under {records_key!r}. {suggest(records_key, lists)}"
            )
        return records_key
    tables = [key for key in lists if not document[key] or isinstance(document[key][0], dict)]
    if len(tables) > 1:
        raise Unreadable(
            f"there are several lists of rows ({', '.join(map(repr, tables))}). "
            + mention("Choose one with {records_key}.")
        )
    if tables:
        return str(tables[0])
    if any(isinstance(value, list | dict) for value in document.values()):
        raise Unreadable(
            "there is no list of rows, at the top or under a key. Save a list with an object for "
            'each example, as pandas does with orient="records".'
        )
    return None


def decode_typed(text: str) -> Json:
    """What a person typed. Raises `DataError` with the cause and the fix."""
    try:
        return _decode_value(text)
    except _JSON_FAULTS as error:
        line = f"On line {error.lineno}, " if isinstance(error, json.JSONDecodeError) else "Here "
        raise DataError(line + _explain(error)) from None


def decode_cell(column: str, cell: Any) -> Json:
    """An empty cell is null. One that is no text has been decoded already."""
    if not isinstance(cell, str):
        return cell
    try:
        return _decode_value(cell) if cell.strip() else None
    except _JSON_FAULTS as error:
        raise Unreadable(
            f"in column {quoted(column)}, {_explain(error)} "
            + mention("To keep the column as text, leave it out of {json_keys}.")
        ) from None


class _Document:
    """A file's text, decoded value by value so that each row's line is known."""

    def __init__(self, path: Path, options: FileOptions) -> None:
        # JSON has line ends only between values, so they can be made alike.
        self.text = read_text(path, options.encoding).replace("\r\n", "\n").replace("\r", "\n")
        self._counted_to, self._line = 0, 1
        if has_more_values(self.text, limit := MAX_VALUES + len(self.text) // 20, "[{"):
            raise Unreadable(
                f"it holds more than {limit:,} lists and objects, too many to read at once. "
                "Save it as JSON Lines, with an object on each line."
            )

    def skip(self, pattern: re.Pattern[str], position: int) -> int:
        skipped = pattern.match(self.text, position)
        return skipped.end() if skipped else position

    def place(self, position: int) -> str:
        """Positions must not go back."""
        self._line += self.text.count("\n", self._counted_to, position)
        self._counted_to = position
        return f"line {self._line}"

    def decode(self, position: int, decoder: json.JSONDecoder) -> tuple[Json, int]:
        try:
            return decoder.raw_decode(self.text, position)
        except json.JSONDecodeError as error:
            raise Unreadable(
                _explain(error), f"line {error.lineno}, column {error.colno}"
            ) from None
        except _JSON_FAULTS as error:
            raise Unreadable(_explain(error), self.place(position)) from None

    def row(self, position: int) -> tuple[Json, int]:
        value, end = self.decode(position, _STRICT)
        if end - position > MAX_VALUES and has_more_values(self.text[position:end], MAX_VALUES):
            raise Unreadable(TOO_MANY_VALUES, self.place(position))
        return value, end

    def members(self, opening: int) -> Iterator[tuple[int, Json]]:
        """The items of a valid list, or the keys and values in turn of a valid object."""
        position = self.skip(_PUNCTUATION, opening + 1)
        is_list = self.text[opening] == "["
        while self.text[position] not in "]}":
            value, end = self.row(position) if is_list else self.decode(position, _LENIENT)
            yield position, value
            position = self.skip(_PUNCTUATION, end)


def _rows(document: _Document, records_key: str | None, *, wrapped: bool) -> Rows:
    """With `wrapped`, a file's only object may hold the rows under a key."""
    first = start = document.skip(_SPACE, 0)
    while start < len(document.text):
        value, end = document.decode(start, _LENIENT)
        following = document.skip(_SPACE, end)
        alone = start == first and following == len(document.text)
        key = key_of_rows(value, records_key) if records_key or (wrapped and alone) else None
        del value
        if key is not None:
            start = _position_of(key, document, start)
        if document.text[start] == "[":
            for number, (position, row) in enumerate(document.members(start), 1):
                yield f"{document.place(position)}, record {number}", row
        else:
            yield document.place(start), document.row(start)[0]
        start = following


def _position_of(key: str, document: _Document, opening: int) -> int:
    members = document.members(opening)
    found = [at for (_, name), (at, _) in zip(members, members, strict=True) if name == key]
    if len(found) > 1:
        raise Unreadable(f"the key {key!r} is repeated. Join its lists.", document.place(found[1]))
    return found[0]


def _decode_value(text: str) -> Json:
    """Decode a row or a cell. Raises one of `_JSON_FAULTS`."""
    if has_more_values(text, MAX_VALUES):
        raise Unreadable(TOO_MANY_VALUES)
    return _STRICT.decode(text)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, Unreadable):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes."
    rest = error.doc[error.pos : error.pos + 30].strip()
    if error.doc[: error.pos].rstrip().endswith(",") and rest.startswith(("]", "}")):
        cause = "a comma stands before a closing bracket. Remove it."
    elif rest.startswith(("#", "//", "/*", "```")):
        cause = f"it has no comments or code fences. Remove {quoted(rest.splitlines()[0])}."
    else:
        where = quoted(rest) if rest else "the end"
        may_be_cut = not rest or error.msg.startswith("Unterminated")
        cause = f"{error.msg.removesuffix(' at').lower()} at {where}. "
        cause += "Check the quotes, commas and brackets"
        cause += ", and whether the file was cut off." if may_be_cut else "."
    return f"this is not valid JSON: {cause}"


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def read_csv_export(row: dict[str, Json]) -> dict[str, Json]:
    encoded = str(row[JSON_CELLS]).split()
    return {
        name: decode_cell(name, cell) if name in encoded else _without_apostrophe(cell)
        for name, cell in row.items()
    }


def _without_apostrophe(cell: Json) -> Json:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell)
    return cell[1:] if is_escaped else cell
