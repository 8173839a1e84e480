"""Marks the words in which two values differ."""

import re

from rapidfuzz.distance import Indel, Prefix

from evalbook.jsonable import Json
from evalbook.report.html.values import Block, Piece, Shown, as_code, parts_of, shares

# Chinese and Japanese have no spaces, so each of their characters stands for a word.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"\d+(?:[.,]\d+)+|[^\W{_IDEOGRAPHS}]+|\s+|.", re.S)
# A shorter match between two changes is chance, and would shred the marks.
_SHORTEST_MATCH = 4
# Marks on most of two long texts point at nothing, and make both hard to read.
_LONG_TEXT = 120
_MOST = 0.7


def side_by_side(old: Json, new: Json, limit: int) -> tuple[Shown, Shown]:
    """At most `limit` characters of each, field by field where both have the same fields."""
    before, after = parts_of(old), parts_of(new)
    if [part.label for part in before] != [part.label for part in after]:
        before, after = [as_code(old)], [as_code(new)]
    pairs = list(zip(before, after, strict=True))
    rooms = shares([max(len(one.text), len(other.text)) for one, other in pairs], limit)
    blocks: tuple[list[Block], list[Block]] = [], []
    left_out = [0, 0]
    for pair, room in zip(pairs, rooms, strict=True):
        start = _window_start(pair[0].text, pair[1].text, room)
        texts = [part.text[start : start + room] for part in pair]
        for side, pieces in enumerate(word_diff(*texts)):
            label, form, whole = pair[side]
            opening, ending = [Piece("…")] * bool(start), [Piece("…")] * (len(whole) > start + room)
            blocks[side].append(Block(label, form, opening + pieces + ending))
            left_out[side] += len(whole) - len(texts[side])
    if rewritten := all(map(_is_mostly_marked, blocks)):
        blocks = _unmarked(blocks[0]), _unmarked(blocks[1])
    return Shown(blocks[0], left_out[0], rewritten), Shown(blocks[1], left_out[1], rewritten)


def word_diff(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """Each text in pieces, which join to give it back."""
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    steps = Indel.opcodes(before, after).as_list()
    sides: tuple[list[Piece], list[Piece]] = [], []
    for at, (tag, old_start, old_end, new_start, new_end) in enumerate(steps):
        texts = "".join(before[old_start:old_end]), "".join(after[new_start:new_end])
        is_chance = 0 < at < len(steps) - 1 and len(texts[0].strip()) < _SHORTEST_MATCH
        changed = tag != "equal" or is_chance
        for pieces, text in zip(sides, texts, strict=True):
            if pieces and pieces[-1].changed == changed:
                pieces[-1] = Piece(pieces[-1].text + text, changed)
            elif text:
                pieces.append(Piece(text, changed))
    return sides


def _is_mostly_marked(blocks: list[Block]) -> bool:
    pieces = [piece for block in blocks for piece in block.pieces]
    marked = sum(len(piece.text) for piece in pieces if piece.changed)
    return marked > max(_LONG_TEXT, _MOST * sum(len(piece.text) for piece in pieces))


def _unmarked(blocks: list[Block]) -> list[Block]:
    return [
        block._replace(pieces=[Piece("".join(piece.text for piece in block.pieces))])
        for block in blocks
    ]


def _window_start(old: str, new: str, room: int) -> int:
    """Long texts that begin alike are shown from a little before they part."""
    common, longest = Prefix.similarity(old, new), max(len(old), len(new))
    if old == new or longest <= room or common < room // 2:
        return 0
    return min(common - room // 4, longest - room)
