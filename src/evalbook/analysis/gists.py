"""The part of a value that matters, for the terminal, Markdown and pages alike.

A conversation is its last question or reply. If a value is too long, what all rows share is left
out, short fields come before long ones, and a text starts near where it parts from the others.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rapidfuzz.distance import Prefix

from evalbook import words
from evalbook.rows.datasets import hash_text
from evalbook.tracing.messages import turns_of
from evalbook.values import Json, described, encode

_MOST_ROWS = 100
_MOST_FIELDS = 200
_DEEPEST = 3
_LEAST_ROOM = 60
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,")
_REPLYING = ("assistant", "model")


class _Field(NamedTuple):
    label: str
    text: str
    is_turn: bool = False
    is_spare: bool = False
    """A turn that is shown only if nothing else tells the rows apart."""
    is_nested: bool = False


class Column:
    """Puts a value on one line, so that it can be told from those that it stands among."""

    def __init__(self, among: Iterable[Json], width: int, *, is_output: bool = False) -> None:
        self._width, self._is_output = width, is_output
        rows = [set(self._fields(each)) for each in itertools.islice(among, _MOST_ROWS)]
        self._shared = set.intersection(*rows) if len(rows) > 1 else set()
        self._texts: dict[str, set[str]] = defaultdict(set)
        for field in itertools.chain(*rows):
            self._texts[field.label].add(field.text)

    def __call__(self, value: Json) -> str:
        fields = self._fields(value)
        main = [each for each in fields if not each.is_spare]
        own = [each for each in fields if each not in self._shared]
        telling = [each for each in own if not each.is_spare] or own[:1] or main
        if telling[0].is_spare:
            return self._line(telling, labelled=True)
        lengths = (len(f"{each.label}: {each.text} · ") for each in main)
        if sum(lengths) <= self._width and not any(each.is_turn for each in main):
            return self._line(main, labelled=len(main) > 1)
        # What is nested in an input, such as a customer's record, must not crowd out the request.
        is_input = not self._is_output
        telling.sort(key=lambda e: (e.is_turn, is_input and e.is_nested, self._length(e)))
        return self._line(telling, labelled=len(main if self._is_output else telling) > 1)

    def _fields(self, value: Json) -> list[_Field]:
        return list(_fields(described(value), "", _REPLYING if self._is_output else ("user",)))

    def _length(self, field: _Field) -> int:
        """The longest in any row, so that the fields have one order."""
        return max(map(len, self._texts.get(field.label) or [field.text]))

    def _line(self, fields: list[_Field], *, labelled: bool) -> str:
        shown = []
        for label, text, is_turn, is_spare, _ in fields:
            is_plain = not labelled or (is_turn and not is_spare and label == "messages")
            heading = "" if is_plain else f"{label}: "
            room = max(self._width - len(heading), self._width // 2)
            shown.append(heading + _from_parting(text, self._texts.get(label, ()), room))
        return words.brief(" · ".join(shown), self._width)


def gist(value: Json, width: int = 160, *, is_output: bool = False) -> str:
    """Of a value that stands alone."""
    return Column((), width, is_output=is_output)(value)


def contrasted(outputs: list[Json], expected: Json, width: int) -> list[str]:
    """One example's outputs and then its expected value, at the place where they differ."""
    values = [*outputs, expected]
    column = Column(outputs if len(outputs) > 1 else values, width, is_output=True)
    lines = list(map(column, values))
    exact = [json.dumps(described(each), ensure_ascii=False, sort_keys=True) for each in values]
    cells, shown = list(zip(values, lines, exact, strict=True)), []
    for value, line, text in cells:
        # Such as 1 and "1". Beside an object that is spelt out, a text can stay as it is.
        rivals = (each for each in cells if isinstance(value, dict) or type(each[0]) is not dict)
        alike = {other for _, its, other in rivals if its == line}
        spelt = words.brief(_from_parting(text, alike, width).replace("  ", "··"), width)
        shown.append(spelt if len(alike) > 1 else line)
    return shown


def shortened(value: Json, room: int = 1000) -> Json:
    """In its own shape, with about `room` characters. A long text or list keeps its two ends."""
    value = described(value)
    if len(text := value if isinstance(value, str) else encode(value)) <= room:
        return value
    most = room // _LEAST_ROOM
    if isinstance(value, dict) and len(value) <= most:
        return {key: shortened(each, room // len(value)) for key, each in value.items()}
    if isinstance(value, list) and most > 3:
        if len(value) > (kept := most // 4 + 1):
            value = [value[0], f"… {len(value) - kept:,} more …", *value[1 - kept :]]
        return [shortened(each, (room - 2) // len(value)) for each in value]
    return f"{text[: room // 2]} … {text[-room // 2 :]}"


def _fields(value: Json, path: str, speakers: tuple[str, ...], depth: int = 0) -> Iterator[_Field]:
    if turns := turns_of(value):
        last = ([each for each in turns if each.role in speakers] or turns)[-1]
        yield _Field(path, last.text, is_turn=True)
        yield from (_Field(words.name(role), text, True, True) for role, text in turns)
    elif isinstance(value, dict) and 0 < len(value) <= _MOST_FIELDS and depth < _DEEPEST:
        for key, each in value.items():
            label = f"{path}.{words.name(key)}" if path else words.name(key)
            yield from _fields(each, label, speakers, depth + 1)
    elif isinstance(value, str) and (media := _DATA_URL.match(value)):
        yield _Field(path, f"<{media[1]}, {hash_text(value)[:8]}>")
    elif isinstance(value, str) and value.strip():
        yield _Field(path, value, is_nested=depth > 1)
    else:
        yield _Field(path, json.dumps(value, ensure_ascii=False, default=str), is_nested=depth > 1)


def _from_parting(text: str, others: Iterable[str], room: int) -> str:
    """If others begin with the same words, from a little before the first of them parts."""
    shared = (Prefix.similarity(text, each) for each in others if each != text)
    parting = min((each for each in shared if each > room // 2), default=0)
    if len(text) <= room or not parting:
        return text[: 4 * room + 1]
    start = min(parting - room // 4, len(text) - room + 1)
    start = max(start, text.find(" ", start, parting) + 1)
    return words.tail(text[: start + 4 * room], start)
