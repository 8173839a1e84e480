"""An example as the boxes of a form, and back. A box that was left alone keeps its exact value."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec

from evalbook.errors import DataError
from evalbook.jsonable import Converter, Json, decode, encode, printable
from evalbook.records import Example
from evalbook.sources.corrections import same
from evalbook.sources.formats.json_files import decode_typed

TITLES = {"input": "Input", "output": "Expected", "metadata": "Metadata", "splits": "Splits"}

_MAX_KEYS = 30


class Box(NamedTuple):
    name: str
    field: str
    key: str | None
    """Of a dict whose values have a box each."""
    kind: Literal["text", "json", "lines"]
    value: Json

    @property
    def text(self) -> str:
        if self.kind == "json":
            return _json_text(self.value)
        return "\n".join(self.value) if self.kind == "lines" else plain_lines(self.value or "")

    def read(self, typed: str) -> Json:
        if typed == self.text:
            return self.value
        if self.kind == "json":
            return _json_value(typed)
        if self.kind == "lines":
            return [line.strip() for line in typed.split("\n") if line.strip()]
        return typed.replace("\n", "\r\n") if "\r\n" in (self.value or "") else typed


def boxes_of(example: Example, *, as_json: bool) -> list[Box]:
    if as_json:
        return [Box(field, field, None, "json", example[field]) for field in TITLES]
    are_lines = all(each.isprintable() and each == each.strip() for each in example.splits)
    return [
        *_boxes("input", example.input),
        *_boxes("output", example.output),
        Box("metadata", "metadata", None, "json", example.metadata),
        Box("splits", "splits", None, "lines" if are_lines else "json", example.splits),
    ]


def read_boxes(
    example: Example, boxes: list[Box], typed: Mapping[str, str]
) -> tuple[dict[str, Json], dict[str, str]]:
    """The fields that changed, and what is wrong with each box that cannot be read."""
    fields, problems = {field: example[field] for field in TITLES}, {}
    for box in boxes:
        try:
            value = box.read(typed.get(box.name, box.text))
        except DataError as error:
            problems[box.name] = str(error)
        else:
            fields[box.field] = value if box.key is None else fields[box.field] | {box.key: value}
    return {name: new for name, new in fields.items() if not same(new, example[name])}, problems


def merged(base: Example, mine: Example, theirs: Example) -> Example:
    """Both edits of `base`. Where they changed the same value, mine."""
    dropped, added = {*base.splits} - {*mine.splits}, {*mine.splits} - {*base.splits}
    roles = ("input", "output", "metadata")
    values = {role: _merged(base[role], mine[role], theirs[role]) for role in roles}
    return replace(theirs, **values, splits=sorted({*theirs.splits} - dropped | added))


def plain_lines(text: str) -> str:
    """A browser sends each line break as CR LF, whatever it was given."""
    return re.sub("\r\n?", "\n", text)


def _merged(base: Json, mine: Json, theirs: Json) -> Json:
    if same(base, mine):
        return theirs
    if not all(isinstance(each, dict) for each in (base, mine, theirs)):
        return mine
    kept = {key: value for key, value in theirs.items() if key in mine or key not in base}
    return kept | {
        key: _merged(base[key], value, theirs.get(key)) if key in base else value
        for key, value in mine.items()
        if key not in base or not same(base[key], value)
    }


def _boxes(field: str, value: Json) -> Iterator[Box]:
    if isinstance(value, dict) and 0 < len(value) <= _MAX_KEYS:
        for at, (key, each) in enumerate(value.items()):
            yield Box(f"{field}.{at}", field, key, "text" if _is_plain(each) else "json", each)
    else:
        yield Box(
            field, field, None, "text" if value is None or _is_plain(value) else "json", value
        )


def _is_plain(value: Json) -> bool:
    """Whether it is text that a box can show: one kind of line ending, and no control character."""
    if not isinstance(value, str):
        return False
    lines = plain_lines(value)
    return printable(lines) == lines and value in (lines, lines.replace("\n", "\r\n"))


def _json_text(value: Json) -> str:
    """The stored text is only laid out, never encoded anew, so it reads back as it was stored."""
    text = _laid_out(encode(value), 2)
    return re.sub("[^ -~\n]", lambda found: _visible(found[0]), text)


def _visible(character: str) -> str:
    return character if printable(character) == character else f"\\u{ord(character):04x}"


def _json_value(text: str) -> Json:
    converter = Converter()
    converter.convert(decode_typed(text), "The value")
    if converter.saw_nonfinite:
        raise DataError("JSON has no NaN or infinity. Write null, or put it in quotes.")
    return decode(_laid_out(text, -1))


def _laid_out(text: str, indent: int) -> str:
    with suppress(msgspec.DecodeError):  # It refuses a lone surrogate.
        return msgspec.json.format(text, indent=indent)
    return text
