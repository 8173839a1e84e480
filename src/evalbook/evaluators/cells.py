"""Reads the value that a table's cell stands for, since examples are stored as they came."""

import ast
import json
import re
import warnings

from evalbook.errors import DataError
from evalbook.evaluators.fields import Fields, parse_json, parsed_if_json, quoted
from evalbook.jsonable import Json

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = re.compile(rf"{_STRING}|-?\d[\d.]*+|\.\.\.")
# NumPy writes no commas, so Python would join its texts into one.
_ARRAY = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern}))++\s*\]")
_NUMPY_SCALAR = re.compile(rf"({_STRING})|np\.\w+\(({_ITEM.pattern})\)")
_TIME = re.compile(r"(\d\d:\d\d):00")
_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser takes a hundred times that in memory.


def unpacked(value: Json) -> Json:
    """The list or dict that a text spells, as JSON or as pandas writes it. Else the value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{", "(")):
        return value
    if isinstance(parsed := parsed_if_json(text), list | dict):
        return parsed
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return value
    if _ARRAY.fullmatch(text):
        if "..." in (items := _ITEM.findall(text)) and len(items) > 1:
            raise DataError("NumPy left out the middle of this cell's list. Write it as JSON.")
        text = f"[{','.join(items)}]"
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            literal = ast.literal_eval(_NUMPY_SCALAR.sub(r"\1\2", text))
        parsed = parse_json(json.dumps(sorted(literal) if isinstance(literal, set) else literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def lists_texts(value: Json) -> bool:
    """Whether it is a list of answers, where `[1, 8]` may be one answer."""
    items = unpacked(value)
    return isinstance(items, list) and bool(items) and all(isinstance(x, str) for x in items)


def single_texts(fields: Fields, output: Json, expected: Json) -> tuple[str, str]:
    """The output and the one expected answer. A cell's list is text only beside another list."""
    wanted, given = fields.expected_text(expected), fields.output_text(output)
    if not lists_texts(wanted) or wanted in given or given.lstrip().startswith("["):
        return given, wanted
    first, *others = unpacked(wanted)
    if others:
        raise DataError(
            f"The expected value is a list, not one text: {quoted(wanted)}. Of the ready-made "
            "evaluators, token_f1 takes the best of several answers."
        )
    return given, first


def as_shown(value: Json) -> list[str]:
    """What a workbook may show for a value: it stores 25% as 0.25, and 9:30 as 09:30:00."""
    if isinstance(value, float) and not value.is_integer():
        return [f"{value:.15g}", f"{value * 100:.15g}%"]
    if isinstance(value, str) and (time := _TIME.fullmatch(value)):
        return [time[1], time[1].removeprefix("0")]
    return []
