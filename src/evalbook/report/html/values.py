"""Lays out a user's value for reading: as text, fields, a conversation or media, and folded."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import urlencode

from evalbook import words
from evalbook.attachments import UNKNOWN, Attachment, attachments_in, digest, size, suffix_for
from evalbook.tracing.messages import turns_of
from evalbook.values import Json, described

Form: TypeAlias = Literal["text", "code", "turn"]

PREVIEW = 1500
"""Characters of a long text that are open, from its start and its end."""

_LINE = 60
_SHORTEST_FOLD = 4 * _LINE
_SHORTEST_CUT = 40
_BREAKS = re.compile(r"\n"), re.compile(r"[.!?]\s|[。！？]"), re.compile(r"\s")

MAX_PARTS = 2000

_MAX_FIELDS = 200
_MAX_OPEN_PARTS = 40
_LINE_WIDTH = 60
_MAX_COMPARED = 5000

# A browser runs no script of an SVG that stands in an <img>.
_IMAGES = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp|svg\+xml)")
_PLAYED = re.compile(r"(audio|video)/(wav|mpeg|flac|ogg|opus|mp4|aac|webm)")
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,(.*)", re.S)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}={0,2}")
# How providers and conventions name the two fields of a block of bytes.
_TYPE_KEYS = ("media_type", "mime_type", "mediaType", "mimeType")
_BYTES_KEYS = ("data", "base64", "content")
_TRACEBACK = re.compile(r'^ +File ".+", line \d|^[ \t]+at .+:\d+\)?$', re.M)
_EMBEDDED = re.compile(r';base64,[A-Za-z0-9+/=]*"')


class Inline(NamedTuple):
    """An image or a sound whose bytes are in the value itself."""

    media_type: str
    encoded: str

    def __str__(self) -> str:
        mark = hashlib.sha256(self.encoded.encode()).hexdigest()[:8]
        return f"<{self.media_type}, {len(self.encoded) * 3 // 4:,} bytes, {mark}>"


class Piece(NamedTuple):
    text: str
    changed: bool = False
    folded: bool = False
    left_out: int = 0
    """Characters that came after the text."""


class Block(NamedTuple):
    label: str | None
    form: Form
    pieces: list[Piece]
    note: str | None = None
    folded: bool = False
    attachments: tuple[Attachment | Inline, ...] = ()
    """Those that its text names."""


class Shown(NamedTuple):
    blocks: list[Block]
    left_out: int = 0
    """Characters."""
    attachments: tuple[Attachment | Inline, ...] = ()
    """Those that no block names, as when its text was cut."""

    @property
    def sections(self) -> list[tuple[bool, list[Block]]]:
        """Neighbours that are folded open together."""
        return [(key, list(run)) for key, run in groupby(self.blocks, lambda each: each.folded)]


def folded(piece: Piece, preview: int) -> list[Piece]:
    """With the middle of a long text folded. Short lines count as full ones."""
    text = piece.text if piece.changed else piece.text.replace("\r\n", "\n")
    if _height(text) > preview + _SHORTEST_FOLD:
        first, last = preview * 2 // 3, preview // 3
        head = "".join(text[:first].splitlines(True)[: first // _LINE + 1])
        tail = "".join(text[-last:].splitlines(True)[-(last // _LINE + 2) :])
        start, end = _break_near(text, len(head)), _break_near(text, len(text) - len(tail))
        if start < end:
            middle = Piece(text[start:end], piece.changed, folded=True)
            return [Piece(text[:start], piece.changed), middle, Piece(text[end:], piece.changed)]
    return [Piece(text, piece.changed)]


def fitted(blocks: list[Block], limit: int | None) -> Shown:
    """Within `limit` characters. What is folded is left out first, and the ends last."""
    pieces = [(block, piece) for block in blocks for piece in block.pieces]
    lengths = [len(piece.text) for _, piece in pieces]
    if limit is None or sum(lengths) <= limit:
        return Shown(blocks)
    hidden = [block.folded or piece.folded for block, piece in pieces]
    rooms: dict[int, int] = {}
    for wanted in (False, True):
        places = [at for at, each in enumerate(hidden) if each == wanted]
        rooms |= _shares({at: lengths[at] for at in places}, limit - sum(rooms.values()))
    each_room = (rooms.get(at, 0) for at in range(len(pieces)))
    cut = [
        block._replace(pieces=_cut([(piece, next(each_room)) for piece in block.pieces]))
        for block in blocks
    ]
    return Shown(cut, sum(lengths) - sum(rooms.values()))


def _height(text: str) -> int:
    return max(len(text), _LINE * text.count("\n"))


def _break_near(text: str, at: int) -> int:
    """The nearest end of a line before it, or else of a sentence or a word."""
    start = max(0, at - _LINE)
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, start, at)]:
            return ends[-1]
    return at


def _shares(lengths: dict[int, int], limit: int) -> dict[int, int]:
    """Room for each text. Short ones stay whole, and the long ones share what is left."""
    places, ends = list(lengths), max(1, limit // _SHORTEST_CUT // 2)
    if sum(lengths.values()) > limit and len(places) > 2 * ends:
        places = places[:ends] + places[-ends:]
    rooms = {}
    for done, at in enumerate(sorted(places, key=lengths.__getitem__)):
        rooms[at] = min(lengths[at], limit // (len(places) - done))
        limit -= rooms[at]
    return rooms


def _cut(pieces: list[tuple[Piece, int]]) -> list[Piece]:
    kept: list[Piece] = []
    for piece, room in pieces:
        lost = len(piece.text) - room
        if lost and not room and kept:
            kept[-1] = kept[-1]._replace(left_out=kept[-1].left_out + lost)
        else:
            text = f"{piece.text[:room]}…" if lost else piece.text[:room]
            kept.append(piece._replace(text=text, left_out=lost))
    return kept


class Part(NamedTuple):
    label: str | None
    """A field's name, or who speaks."""
    form: Form
    text: str


def shown(value: Json, limit: int | None, preview: int = PREVIEW) -> Shown:
    """At most `limit` characters of a value. Each long text has about `preview` of them open."""
    parts = parts_of(value)
    ends = _MAX_OPEN_PARTS // 4
    middle = range(ends, len(parts) - ends) if len(parts) > _MAX_OPEN_PARTS else ()
    blocks = [
        Block(label, form, folded(Piece(text), preview), folded=at in middle)
        for at, (label, form, text) in enumerate(parts)
    ]
    return with_attachments(fitted(blocks, limit), value)


def with_attachments(found: Shown, value: Json) -> Shown:
    """Each is shown with the turn or the field that names it."""
    inline: dict[str, Inline] = {}
    without_inline(value, inline)
    named: dict[str, Attachment | Inline] = {str(each): each for each in attachments_in(value)}
    named.update(inline)
    if not named:
        return found
    blocks, left = [], dict(named)
    for block in found.blocks:
        text = "".join(piece.text for piece in block.pieces)
        own = sorted((name for name in named if name in text), key=text.index)
        blocks.append(block._replace(attachments=tuple(named[name] for name in own)))
        for name in own:
            left.pop(name, None)
    return found._replace(blocks=blocks, attachments=tuple(left.values()))


def without_inline(value: Json, found: dict[str, Inline]) -> Json:
    """With a few words for each image or sound in base64. `found` gains them, by those words."""

    def named(media_type: Json, encoded: Json) -> str | None:
        is_shown = isinstance(media_type, str) and element_for(media_type) != "a"
        if not (is_shown and isinstance(encoded, str) and _BASE64.fullmatch(encoded)):
            return None
        name = str(inline := Inline(media_type, encoded))
        found[name] = inline
        return name

    if isinstance(value, list):
        return [without_inline(each, found) for each in value]
    if isinstance(value, dict):
        media_type = next((value[key] for key in _TYPE_KEYS if key in value), None)
        return {
            key: (key in _BYTES_KEYS and named(media_type, each)) or without_inline(each, found)
            for key, each in value.items()
        }
    address = _DATA_URL.fullmatch(value) if isinstance(value, str) else None
    return (address and named(address[1], address[2])) or value


def telling(value: Json, among: Iterable[Json], width: int) -> str:
    """On one line. If another would be cut to the same words, from where the two part."""
    short, text = words.brief(value, width), words.brief(value, _MAX_COMPARED)
    alike = {words.brief(it, _MAX_COMPARED) for it in among if words.brief(it, width) == short}
    if len(alike) < 2:
        return short
    shared = os.path.commonprefix(list(alike))  # noqa: RUF071, since these are no paths
    last_word = re.split(r"[\s/,]", shared)[-1][-width // 2 :]
    return words.brief(f"…{last_word}{text[len(shared) :]}", width)


def parts_of(value: Json) -> list[Part]:
    value = described(value)
    if isinstance(value, dict) and 0 < len(value) <= _MAX_FIELDS and not turns_of(value):
        parts = [part for key, each in value.items() for part in field(words.name(key), each)]
    else:
        parts = field(None, value)
    return parts if len(parts) <= MAX_PARTS else [as_code(None, value)]


def field(label: str | None, value: Json) -> list[Part]:
    """One part, or one for each turn."""
    value = without_inline(value, {})
    if turns := turns_of(value):
        heading = [] if label in (None, "messages") else [Part(label, "text", "")]
        return heading + [Part(words.name(role), "turn", text) for role, text in turns]
    if isinstance(value, str) and value.strip():
        return [Part(label, "code" if _TRACEBACK.search(value) else "text", value)]
    return [as_code(label, value)]


def as_code(label: str | None, value: Json, *, sort_keys: bool = False) -> Part:
    text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=str)
    if len(text) > _LINE_WIDTH:
        text = json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=str, indent=2)
    return Part(label, "code", text)


class Figure(NamedTuple):
    element: str
    """`img`, `audio`, `video`, or `a` for a file that can only be saved."""
    address: str | None
    """`None` if the report has no room for it."""
    file_name: str
    caption: str


@dataclass(slots=True)
class _Room:
    left: int


_room: ContextVar[_Room | None] = ContextVar("room", default=None)


@contextmanager
def embedding(most_bytes: int) -> Iterator[None]:
    """For a document that stands alone. Elsewhere, a figure has an address on the server."""
    token = _room.set(_Room(most_bytes))
    try:
        yield
    finally:
        _room.reset(token)


def without_embedded(document: str) -> str:
    return _EMBEDDED.sub("", document)


def element_for(media_type: str) -> str:
    if played := _PLAYED.fullmatch(media_type):
        return played[1]
    return "img" if _IMAGES.fullmatch(media_type) else "a"


def served_type(media_type: str) -> str:
    return UNKNOWN if element_for(media_type) == "a" else media_type


def figure(given: Attachment | Inline) -> Figure:
    media_type, caption = given.media_type, str(given)[1:-1]
    if isinstance(given, Inline):
        fits = _take_room(len(given.encoded) * 3 // 4)
        address = f"data:{media_type};base64,{given.encoded}" if fits else None
        return Figure(element_for(media_type), address, media_type, caption)
    file_name = given.name or digest(given)[:8] + suffix_for(media_type, None)
    return Figure(element_for(media_type), _address(given), file_name, caption)


def _address(attachment: Attachment) -> str | None:
    if _room.get() is None:
        return f"/attachments/{digest(attachment)}?{urlencode({'type': attachment.media_type})}"
    if not _take_room(size(attachment)):
        return None
    text = base64.b64encode(attachment.data).decode()
    return f"data:{served_type(attachment.media_type)};base64,{text}"


def _take_room(wanted: int) -> bool:
    """Whether there was as much. A page on the server has no limit."""
    if room := _room.get():
        if wanted > room.left:
            return False
        room.left -= wanted
    return True
