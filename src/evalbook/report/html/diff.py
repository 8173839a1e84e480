"""Two values side by side: paired by structure, marked word by word, and then folded."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

from evalbook import words
from evalbook.report.html.values import (
    MAX_PARTS,
    Block,
    Part,
    Piece,
    Shown,
    as_code,
    field,
    fitted,
    folded,
    shown,
    with_attachments,
)
from evalbook.tracing.messages import turns_of
from evalbook.values import Json, canonical, described

Item = TypeVar("Item")

# Chinese and Japanese have no spaces, so each of their characters stands for a word. A word is
# not `\w+`, which would part the vowel signs of Indic scripts from their letters.
_ALONE = r"!-/:-@\[-^`{-~\u2010-\u205e\u3000-\u30ff\u3400-\u9fff\uff00-\uff65"
_WORD = re.compile(rf"\d+(?:[.,]\d+)+|[^\s{_ALONE}]+|\s+|.", re.S)
_SENTENCE = re.compile(r".+?(?:[.!?]\s|[\n。]|\Z)", re.S)
_LONG_TO_ALIGN = 5000
# The best alignment takes time and memory for each pair of items. Past that, it is found only
# where few items differ.
_MAX_PAIRS = 10**8
_MAX_EDITS = 2000

# A shorter match between two changes is chance, and would shred the marks.
_SHORTEST_MATCH = 4
# Marks on most of two long texts point at nothing, and make both hard to read.
_LONG_TEXT = 120
_MOST = 0.7
_OPEN_UNCHANGED, _OPEN_CHANGED = 300, 900
_SHORTEST_FOLD = 3
_UNSEEN = re.compile(r"[\s\xad\u200b-\u200f\u2060\ufeff]")
_SIGNS = {" ": "·", "\n": "↵\n", "\t": "⇥"}
_TYPES = {
    str: "text",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "list",
    dict: "object",
}


def aligned_texts(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Stretches of both, equal where they agree. Long texts go by sentence first, for speed."""
    is_long = max(len(old), len(new)) > _LONG_TO_ALIGN
    for before, after in _split(_SENTENCE, old, new) if is_long else [(old, new)]:
        yield from [(before, after)] if before == after else _split(_WORD, before, after)


def aligned_items(
    old: Sequence[Item], new: Sequence[Item], *keys: Callable[[Item], Hashable]
) -> Iterator[tuple[Item | None, Item | None]]:
    """Pairs by the first key, and what lies between those by the next. The rest stand alone."""
    if not (keys and old and new):
        yield from ((each, None) for each in old)
        yield from ((None, each) for each in new)
        return
    for before, after, equal in _stretches(list(map(keys[0], old)), list(map(keys[0], new))):
        if equal:
            yield from zip(old[before], new[after], strict=True)
        else:
            yield from aligned_items(old[before], new[after], *keys[1:])


def _split(pattern: re.Pattern[str], old: str, new: str) -> Iterator[tuple[str, str]]:
    first, second = pattern.findall(old), pattern.findall(new)
    for before, after, _ in _stretches(first, second):
        yield "".join(first[before]), "".join(second[after])


def _stretches(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[slice, slice, bool]]:
    old_at = new_at = 0
    for old_start, new_start, size in _matches(old, new):
        if (old_start, new_start) != (old_at, new_at):
            yield slice(old_at, old_start), slice(new_at, new_start), False
        old_at, new_at = old_start + size, new_start + size
        if size:
            yield slice(old_start, old_at), slice(new_start, new_at), True


def _matches(old: list[Hashable], new: list[Hashable]) -> list[tuple[int, int, int]]:
    """Where each match starts in both, and its size. The last reaches the end of both."""
    if len(old) * len(new) <= _MAX_PAIRS:
        edits = Indel.editops(old, new)
    elif (count := Levenshtein.distance(old, new, score_cutoff=_MAX_EDITS)) <= _MAX_EDITS:
        edits = Levenshtein.editops(old, new, score_hint=count)
    else:
        head = Prefix.similarity(old, new)
        tail = Postfix.similarity(old[head:], new[head:])
        return [(0, 0, head), (len(old) - tail, len(new) - tail, tail)]
    return [(each.a, each.b, each.size) for each in edits.as_matching_blocks()]


class _Field(NamedTuple):
    path: str | None
    value: Json


class _Pair(NamedTuple):
    old: Part | None
    new: Part | None
    notes: tuple[str | None, str | None] = None, None


def side_by_side(old: Json, new: Json, limit: int | None) -> tuple[Shown, Shown]:
    """At most `limit` characters of each. What they share is left out before what differs."""
    if _same(old, new):
        return (shown(old, limit, _OPEN_CHANGED),) * 2
    given, (old, new) = (old, new), map(described, (old, new))
    pairs = list(_paired(_Field(None, old), _Field(None, new)))
    # Two conversations can read the same, and differ in their ids or their shape.
    if len(pairs) > MAX_PARTS or not any(map(_differs, pairs)):
        pairs = [_Pair(_literal(_Field(None, old)), _literal(_Field(None, new)))]
    sides: tuple[list[Block], list[Block]] = [], []
    for differs, run in groupby(pairs, _differs):
        rows = list(map(_marked, run))
        middle = range(1, len(rows) - 1) if not differs and len(rows) >= _SHORTEST_FOLD + 2 else ()
        if not (differs or sides[0]) and len(rows) > 2 and rows[0][0].form == "turn":
            middle = range(len(rows) - 1)  # Two conversations open where they part.
        for at, row in enumerate(rows):
            for blocks, block in zip(sides, row, strict=True):
                blocks.append(block._replace(folded=True) if at in middle else block)
    before, after = (
        with_attachments(fitted(blocks, limit), value)
        for blocks, value in zip(sides, given, strict=True)
    )
    return before, after


def word_diff(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """Each text in pieces, which join to give it back."""
    steps = [
        (is_equal, *map("".join, zip(*run, strict=True)))
        for is_equal, run in groupby(aligned_texts(old, new), lambda each: each[0] == each[1])
    ]
    sides: tuple[list[Piece], list[Piece]] = [], []
    for at, (is_equal, *texts) in enumerate(steps):
        is_chance = 0 < at < len(steps) - 1 and len(texts[0].strip()) < _SHORTEST_MATCH
        changed = not is_equal or is_chance
        for pieces, text in zip(sides, texts, strict=True):
            if pieces and pieces[-1].changed == changed:
                pieces[-1] = Piece(pieces[-1].text + text, changed)
            elif changed or text:
                pieces.append(Piece(text, changed))
    return sides


def _same(old: Json, new: Json) -> bool:
    # `==` alone would take 1, 1.0 and True for one value.
    return bool(old == new) and canonical(old) == canonical(new)


def _paired(old: _Field | None, new: _Field | None) -> Iterator[_Pair]:
    if old is None or new is None:
        yield from (_Pair(part, None) for part in (field(*old) if old else ()))
        yield from (_Pair(None, part) for part in (field(*new) if new else ()))
    elif _same(old.value, new.value):
        yield from map(_Pair, field(*old), field(new.path, old.value))
    elif turns_of(old.value) or turns_of(new.value):
        before, after = (field(*each) if each.value != [] else [] for each in (old, new))
        found = aligned_items(before, after, lambda part: part, _kind_of_turn)
        yield from (_Pair(*each) for each in found)
    elif _type(old) != _type(new):
        yield _Pair(_literal(old), _literal(new), (_type(old), _type(new)))
    elif isinstance(old.value, dict) and old.value and new.value:
        for key in old.value | new.value:
            yield from _paired(_member(old, key), _member(new, key))
    elif isinstance(old.value, list) and all(map(_is_worth_listing, (old.value, new.value))):
        for items in aligned_items(_items(old), _items(new), lambda it: canonical(it.value), _type):
            yield from _paired(*items)
    elif isinstance(old.value, str) and old.value.strip() and new.value.strip():
        yield _Pair(Part(old.path, "text", old.value), Part(new.path, "text", new.value))
    else:
        yield _Pair(_literal(old), _literal(new))


def _kind_of_turn(part: Part) -> tuple[str | None, bool]:
    return part.label, part.text.startswith("→")


def _type(given: _Field) -> str:
    return _TYPES.get(type(given.value), "null")


def _literal(given: _Field) -> Part:
    if isinstance(given.value, str):
        return Part(given.path, "code", f'"{given.value}"')
    return as_code(*given, sort_keys=True)


def _member(parent: _Field, key: str) -> _Field | None:
    path = ".".join(filter(None, [parent.path, words.name(key)]))
    return _Field(path, parent.value[key]) if key in parent.value else None


def _items(parent: _Field) -> list[_Field]:
    return [_Field(f"{parent.path or ''}[{at}]", each) for at, each in enumerate(parent.value)]


def _is_worth_listing(items: list[Json]) -> bool:
    """A list of numbers or of single words reads better whole."""
    return any(isinstance(each, dict | list) or " " in str(each) for each in items)


def _differs(pair: _Pair) -> bool:
    return pair.old is None or pair.new is None or pair.old.text != pair.new.text


def _marked(pair: _Pair) -> tuple[Block, Block]:
    old, new, notes = pair
    if old is None or new is None:
        label, form, text = old or new or Part(None, "text", "")
        whole = Block(label, form, folded(Piece(text, changed=True), _OPEN_CHANGED))
        # In a list, the next item has taken the index.
        absent = Block(label and re.sub(r"\[\d+\]$", "[]", label), form, [], "absent")
        return (whole, absent) if old else (absent, whole)
    sides = word_diff(old.text, new.text)
    if _looks(old.text) == _looks(new.text):
        sides = _spelled(sides[0], exactly=True), _spelled(sides[1], exactly=True)
    elif all(map(_is_mostly_marked, sides)):
        notes = (notes[0] or "rewritten", notes[1] or "rewritten")
        sides = [Piece(old.text)], [Piece(new.text)]
    else:
        sides = _spelled(sides[0], exactly=False), _spelled(sides[1], exactly=False)
    return _block(old, sides[0], notes[0]), _block(new, sides[1], notes[1])


def _block(part: Part, pieces: list[Piece], note: str | None) -> Block:
    def preview(piece: Piece) -> int:
        return _OPEN_CHANGED if piece.changed or note == "rewritten" else _OPEN_UNCHANGED

    kept = [each for piece in pieces if piece.text for each in folded(piece, preview(piece))]
    return Block(part.label, part.form, kept, note)


def _looks(text: str) -> str:
    return unicodedata.normalize("NFC", _UNSEEN.sub("", text))


def _spelled(pieces: list[Piece], *, exactly: bool) -> list[Piece]:
    """With signs for what a mark alone cannot show. `exactly` is for texts that look the same."""

    def spell(text: str) -> str:
        if exactly and not _UNSEEN.search(text):  # Letters that are composed in another way.
            return ascii(text)[1:-1]
        plain = "" if exactly or not text.strip() else " "
        return _UNSEEN.sub(
            lambda it: it[0] if it[0] == plain else _SIGNS.get(it[0], ascii(it[0])[1:-1]), text
        )

    return [Piece(spell(each.text), True) if each.changed else each for each in pieces]


def _is_mostly_marked(pieces: list[Piece]) -> bool:
    marked = sum(len(piece.text) for piece in pieces if piece.changed)
    return marked > max(_LONG_TEXT, _MOST * sum(len(piece.text) for piece in pieces))
