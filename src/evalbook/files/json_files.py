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
    MAX_LINE_CHARACTERS,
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

_NOT_SPACE = re.compile(r"\S")


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = first_repeated([key for key, _ in pairs])
        raise Unreadable(
            f"the key {quoted(key)} is repeated, in the object that starts with "
            f"{quoted(pairs[0][0])}: {quoted(pairs[0][1])}. Remove or rename one."
        )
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
                yield from json_rows(path, options, may_wrap=False)
                return
            first = False
            try:
                row = _decode_value(line)
            except _JSON_FAULTS as error:
                column = f", column {error.pos + 1}" if hasattr(error, "pos") else ""
                raise Unreadable(_explain(error), f"line {number}{column}") from None
            yield f"line {number}", row


def json_rows(path: Path, options: FileOptions, *, may_wrap: bool = True) -> Rows:
    """The rows of each value in the file. Those of a list are known by their number in it."""
    text = _read_document(path, options.encoding)
    may_have_large_rows = has_more_values(text, MAX_VALUES)
    for line, value, is_alone in _values(text):
        rows = rows_in(value, options.records_key, may_wrap=may_wrap and is_alone)
        for number, row in enumerate(rows, 1):
            place = f"line {line}" if row is value else f"record {number}"
            if may_have_large_rows and has_more_values(json.dumps(row), MAX_VALUES):
                raise Unreadable(TOO_MANY_VALUES, place)
            yield place, row


def only_object(path: Path, encoding: str | None) -> dict[str, Json] | None:
    """The file's content, if that is one object. Any fault is left for `json_rows` to explain."""
    if not _first_line(path, encoding, None).startswith("{"):
        return None
    text = _read_document(path, encoding)
    try:
        document: dict[str, Json] = json.loads(text)
    except _JSON_FAULTS:
        return None
    return document


def json_values(path: Path, options: FileOptions) -> Rows:
    """A file's objects: one, those of a list, or one on each line, whatever its suffix."""
    if _first_line(path, options.encoding, MAX_LINE_CHARACTERS).endswith("}"):
        return json_line_rows(path, options)
    return json_rows(path, options, may_wrap=False)


def rows_in(document: Json, records_key: str | None, *, may_wrap: bool) -> list[Json]:
    """A document is a list of rows, or one row. With `may_wrap`, it may hold them under a key."""
    if not isinstance(document, dict):
        if records_key is not None:
            raise Unreadable(
                f"there is no key {records_key!r} at the top. "
                + mention("Leave out {records_key}.")
            )
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if records_key is not None:
        if records_key not in lists:
            raise Unreadable(
                f"there is no list under {records_key!r}. {suggest(records_key, lists)}"
            )
        return lists[records_key]
    if not may_wrap:
        return [document]
    tables = [key for key, rows in lists.items() if not rows or isinstance(rows[0], dict)]
    if len(tables) > 1:
        raise Unreadable(
            f"there are several lists of rows ({', '.join(map(repr, tables))}). "
            + mention("Choose one with {records_key}.")
        )
    if tables:
        return lists[tables[0]]
    if any(isinstance(value, list | dict) for value in document.values()):
        raise Unreadable(
            "there is no list of rows, at the top or under a key. Save a list with an object for "
            'each example, as pandas does with orient="records".'
        )
    return [document]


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


def _first_line(path: Path, encoding: str | None, limit: int | None) -> str:
    with contextlib.closing(read_lines(path, encoding, limit)) as lines:
        return next(filter(None, map(str.strip, lines)), "")


def _read_document(path: Path, encoding: str | None) -> str:
    text = read_text(path, encoding)
    if has_more_values(text, limit := MAX_VALUES + len(text) // 20, "[{"):
        raise Unreadable(
            f"it holds more than {limit:,} lists and objects, too many to read at once. "
            "Save it as JSON Lines, with an object on each line."
        )
    return text


def _values(text: str) -> Iterator[tuple[int, Json, bool]]:
    """Each of the values that follow one another: its line, itself, and whether it is alone."""
    line, counted = 1, 0
    first = found = _NOT_SPACE.search(text)
    while found:
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = _STRICT.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise Unreadable(
                _explain(error), f"line {error.lineno}, column {error.colno}"
            ) from None
        except _JSON_FAULTS as error:
            raise Unreadable(_explain(error)) from None
        following = _NOT_SPACE.search(text, end)
        yield line, value, found is first and not following
        found = following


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
