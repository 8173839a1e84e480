"""Lays out a user's JSON value for reading: as text, as fields or as a conversation."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from evalbook.jsonable import Json
from evalbook.report import words

Form: TypeAlias = Literal["text", "code", "turn"]

_MAX_FIELDS = 40
_MAX_PARTS = 200
_LABEL_WIDTH = 80
_LINE_WIDTH = 60
# Another client's spans spell a message's keys with this in front.
_FLATTENED = "message."


class Part(NamedTuple):
    label: str | None
    """A field's name, or who speaks."""
    form: Form
    text: str


class Piece(NamedTuple):
    text: str
    changed: bool = False


class Block(NamedTuple):
    label: str | None
    form: Form
    pieces: list[Piece]


class Shown(NamedTuple):
    blocks: list[Block]
    left_out: int
    """Characters."""
    rewritten: bool = False
    """It differs so much from the value beside it that nothing is marked."""


def shown(value: Json, limit: int) -> Shown:
    """At most `limit` characters of a value."""
    parts = parts_of(value)
    blocks = [
        Block(part.label, part.form, [Piece(part.text[:room] + "…" * (len(part.text) > room))])
        for part, room in zip(parts, shares([len(each.text) for each in parts], limit), strict=True)
    ]
    return Shown(blocks, max(0, sum(len(part.text) for part in parts) - limit))


def gist(value: Json, width: int = 160) -> str:
    """What a value is about, on one line: of a conversation, the user's last words."""
    parts = parts_of(value)
    turns = [part for part in parts if part.form == "turn"]
    if turns:
        return words.brief(([t for t in turns if t.label == "user"] or turns)[-1].text, width)
    if len(parts) == 1:
        return words.brief(parts[0].text, width)
    return words.brief(" · ".join(f"{part.label}: {part.text[:width]}" for part in parts), width)


def parts_of(value: Json) -> list[Part]:
    if not (isinstance(value, dict) and 0 < len(value) <= _MAX_FIELDS) or _is_message(value):
        parts = _parts(None, value)
    else:
        parts = [part for name, field in value.items() for part in _parts(name, field)]
    return parts if len(parts) <= _MAX_PARTS else [as_code(value)]


def as_code(value: Json) -> Part:
    """Text stays text, unless there would be nothing to see."""
    if isinstance(value, str) and value.strip():
        return Part(None, "text", value)
    line = json.dumps(value, ensure_ascii=False)
    is_short = len(line) <= _LINE_WIDTH
    return Part(None, "code", line if is_short else json.dumps(value, indent=2, ensure_ascii=False))


def shares(lengths: list[int], limit: int) -> list[int]:
    """Room for each text. Short ones stay whole, and the long ones share what is left."""
    rooms = [0] * len(lengths)
    for done, at in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        rooms[at] = min(lengths[at], limit // (len(lengths) - done))
        limit -= rooms[at]
    return rooms


def _parts(label: str | None, value: Json) -> list[Part]:
    messages = value if isinstance(value, list) else [value]
    if messages and all(map(_is_message, messages)):
        heading = [] if label in (None, "messages") else [Part(_label(label), "text", "")]
        return heading + list(map(_turn, messages))
    _, form, text = as_code(value)
    return [Part(None if label is None else _label(label), form, text.replace("\r\n", "\n"))]


def _label(name: object) -> str:
    return words.brief(name, _LABEL_WIDTH)


def _is_message(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    message = _plain_keys(value)
    has_body = any(key.startswith(("content", "tool_calls")) for key in message)
    return has_body and isinstance(message.get("role"), str)


def _plain_keys(message: dict[str, Json]) -> dict[str, Json]:
    return {key.removeprefix(_FLATTENED): value for key, value in message.items()}


def _turn(given: dict[str, Json]) -> Part:
    message = _plain_keys(given)
    role = _label(message.pop("role"))
    return Part(role, "turn", "\n".join(_lines(message)).replace("\r\n", "\n"))


def _lines(message: dict[str, Json]) -> Iterator[str]:
    content = message.pop("content", None)
    for each in content if isinstance(content, list) else [content]:
        match each:
            case {"text": str(text)} | str(text):
                yield text
            case None:
                pass
            case _:
                yield as_code(each).text
    calls = message.pop("tool_calls", None) or []
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                yield f"→ {name}({as_code(arguments).text})"
            case _:
                yield f"→ {as_code(call).text}"
    for key, value in message.items():
        if value not in (None, [], {}):
            yield f"{key}: {as_code(value).text}"
