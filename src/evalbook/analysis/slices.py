"""Lists the slices that a search tries. They come from the examples alone."""

import itertools
import json
import math
import re
import unicodedata
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import regex

from evalbook.analysis.results import Floats, Indices
from evalbook.attachments import Attachment
from evalbook.rows.datasets import ExampleRow
from evalbook.stats.search import Candidates
from evalbook.values import Json, decode

BREAK = "\0"
"""Stands between the parts of a text. No pair reaches across it."""

# A script that has no spaces is read character by character, so that a pair is near to a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_TOKEN = regex.compile(rf"(?=[{_UNSPACED}])\X|{_LETTER}+(?:'{_LETTER}+)?|\d+|(?=[^\s\0])\X|\0")
_ASCII_TOKEN = re.compile(r"[a-z]+(?:'[a-z]+)?|\d+|\S")  # The same, at several times the speed.
_is_unspaced = regex.compile(f"[{_UNSPACED}]").match
_LONGEST_GROWN = 12

LENGTH = ("input is longer than", "input is shorter than")
"""How the slices by an input's length begin."""

MOST_BYTES = 10_000
"""Of an input's text, which is searched at its two ends if it is longer."""

_LEAST_BYTES, _BYTES_IN_ALL = 500, 50_000_000
_LEAST_EXAMPLES = 5
_MOST_SLICES, _MOST_MEMBERSHIPS = 20_000, 8_000_000
_LONGEST_VALUE, _LONGEST_QUOTED = 200, 60
_LONGEST_NAME = 30
"""In bytes, of a value such as "New York". What is longer is a text."""
_STEPS, _WIDEST_BAND = 10, 3
# A pair holds much the same examples as its words do, and is named only if it is clearly lower.
_PAIR_HANDICAP = 1.0

_Scalar = str | int | float | bool


class Phrase(NamedTuple):
    text: str
    words: int
    """In a script that has no spaces, 1."""
    members: Indices
    """The texts that hold it."""


class Mention(NamedTuple):
    text: str
    start: int
    """Where the phrase begins in it."""


def folded(text: str) -> str:
    """The form in which a text is searched."""
    return unicodedata.normalize("NFC", text).lower().replace("’", "'")


def common_phrases(texts: Sequence[str], least: int) -> Iterator[Phrase]:
    """Those that at least `least` of the folded texts hold: words and signs, and then pairs."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    stream, lengths = array("i"), []
    for text in texts:
        found = (_ASCII_TOKEN if text.isascii() else _TOKEN).findall(text + BREAK)
        stream.extend(map(numbers.__getitem__, found))
        lengths.append(len(found))
    tokens, names = np.frombuffer(stream, np.intc), list(numbers)
    owners = np.repeat(np.arange(len(texts), dtype=np.intc), lengths)

    can_pair = np.zeros(len(names), bool)
    for token, members in _holders(tokens, owners, least):
        if names[token] != BREAK:
            can_pair[token] = names[token][0].isalnum()
            yield Phrase(names[token], 1, members)
    starts = np.flatnonzero(can_pair[tokens[:-1]] & can_pair[tokens[1:]])
    pairs = tokens[starts].astype(np.int64) * len(names) + tokens[starts + 1]
    for pair, members in _holders(pairs, owners[starts], least):
        first, second = (names[each] for each in divmod(pair, len(names)))
        if _is_unspaced(first) or _is_unspaced(second):
            yield Phrase(first + second, 1, members)
        else:
            yield Phrase(f"{first} {second}", 2, members)


def grown(phrase: str, texts: Sequence[str]) -> str:
    """Without spaces, a phrase may be part of a word. Add what is around it in all of its texts."""
    if not _is_unspaced(phrase):
        return phrase
    for step in range(2 * _LONGEST_GROWN):
        side = rf"(?=[{_UNSPACED}])\X"
        pattern = side + regex.escape(phrase) if step % 2 else regex.escape(phrase) + side
        longer = regex.findall(pattern, texts[0]) if len(phrase) < _LONGEST_GROWN else []
        phrase = next((each for each in longer if all(each in text for text in texts)), phrase)
    return phrase


def find_mention(phrase: str, texts: Iterable[str]) -> Mention | None:
    """The first, as a search reads it: "us" is not in "user"."""
    wanted = _TOKEN.findall(phrase)
    for text in texts:
        if wanted[0] in (searched := folded(text)):
            recent: deque[regex.Match[str]] = deque(maxlen=len(wanted))
            for token in _TOKEN.finditer(searched):
                recent.append(token)
                if [each[0] for each in recent] == wanted:
                    return Mention(unicodedata.normalize("NFC", text), recent[0].start())
    return None


def _holders(
    keys: np.typing.NDArray[np.integer], owners: np.typing.NDArray[np.intc], least: int
) -> Iterator[tuple[int, Indices]]:
    """Each key that has at least `least` owners, with them."""
    count = int(owners.max(initial=0)) + 1
    entries = keys.astype(np.int64) * count + owners
    entries.sort()
    entries = entries[np.diff(entries, prepend=-1) > 0]
    starts = np.flatnonzero(np.diff(entries // count, prepend=-1, append=-2))
    for at in np.flatnonzero(np.diff(starts) >= least).tolist():
        yield int(entries[starts[at]] // count), entries[starts[at] : starts[at + 1]] % count


class Slice(NamedTuple):
    description: str
    members: Indices
    family: str | None = None
    phrase: str | None = None
    handicap: float = 0.0


class Catalogue:
    """The distinct slices of some examples. Of two with the same members, the plainer stays."""

    def __init__(self, examples: Iterable[ExampleRow], count: int) -> None:
        """`count` is how many examples there will be, at most."""
        self.ids: list[str] = []
        self.phrases: dict[str, str] = {}
        """Of the slices that have been described, by their descriptions."""
        self._texts: list[str] = []
        self._lengths: list[int] = []
        self._fields: dict[tuple[str, str, str], dict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        """By role, path and verb, the examples of each value's JSON."""
        room = min(MOST_BYTES, max(_LEAST_BYTES, _BYTES_IN_ALL // max(1, count)))
        for example in examples:
            self._add(example, room)
        self.slices = self._distinct(itertools.chain(self._by_field(), self._by_text()))

    def candidates(self) -> Candidates:
        from scipy.sparse import csr_array

        ends = np.cumsum([0, *(each.members.size for each in self.slices)], dtype=np.intc)
        columns = np.concatenate([[], *(each.members for each in self.slices)]).astype(np.intc)
        shape = len(self.slices), len(self.ids)
        first: dict[object, int] = {}
        families = [first.setdefault(each.family or at, at) for at, each in enumerate(self.slices)]
        return Candidates(
            csr_array((np.ones(columns.size, np.float32), columns, ends), shape),
            np.array([each.handicap for each in self.slices]),
            np.array(families),
        )

    def describe(self, found: Slice) -> str:
        if found.phrase is None:
            return found.description
        texts = [self._texts[at] for at in found.members.tolist()]
        phrase = grown(found.phrase, texts)
        self.phrases[description := f"{found.description} {quoted(phrase)}"] = phrase
        return description

    def _add(self, example: ExampleRow, room: int) -> None:
        at, texts = len(self.ids), []
        self.ids.append(example.id)
        for role, root, stored in (
            ("metadata", "", example.metadata),
            ("splits", "splits", example.splits),
            ("expected", "expected", example.output),
            ("input", "input", example.input),
        ):
            for path, verb, value in _leaves(decode(stored), root, "is"):
                if role == "input" and _is_text(value):
                    texts.append(value)
                if _is_label(value, role, path):
                    members = self._fields[role, path, verb][_spelt(value)]
                    if not members or members[-1] != at:
                        members.append(at)
        self._lengths.append(sum(map(len, texts)))
        self._texts.append(folded(_ends(BREAK.join(texts), room)))

    def _by_field(self) -> Iterator[Slice]:
        count, roles = len(self.ids), ["metadata", "splits", "expected", "input"]
        for role, path, verb in sorted(self._fields, key=lambda key: (roles.index(key[0]), key)):
            values, name = self._fields[role, path, verb], _cut(path)
            for text in sorted(each for each in values if len(values[each]) >= _LEAST_EXAMPLES):
                # Inputs and expected values have many more values, most of which mean nothing.
                if role in ("metadata", "splits") or len(values[text]) >= _least_of_many(count):
                    subject = "the split is" if role == "splits" else f"{name} {verb}"
                    yield Slice(f"{subject} {quoted(json.loads(text))}", np.array(values[text]))
            if verb != "is" or role == "expected":
                continue
            if len(values) > 2 and (numbers := _numbers(values, count)) is not None:
                yield from _ranges(name, numbers)
            if role == "metadata" and max(map(len, values.values())) > 1:
                present = np.fromiter(itertools.chain(*values.values()), np.intp)
                yield Slice(f"{name} is missing", np.setdiff1d(np.arange(count), present))

    def _by_text(self) -> Iterator[Slice]:
        lengths = np.array(self._lengths, float)
        phrases = common_phrases(self._texts, _least_of_many(len(self.ids)))
        # Rare words come first, since they say the most for the least work.
        for text, words, members in sorted(phrases, key=lambda p: (p.words, p.members.size)):
            yield Slice("input mentions", members, None, text, _PAIR_HANDICAP * (words > 1))
        for cut in _cuts(lengths):
            for phrase, inside in (
                (f"{LENGTH[0]} {cut - 1:,.0f}", lengths >= cut),
                (f"{LENGTH[1]} {cut:,.0f}", lengths < cut),
            ):
                yield Slice(f"{phrase} characters", np.flatnonzero(inside), "input")

    def _distinct(self, slices: Iterable[Slice]) -> list[Slice]:
        kept: dict[bytes, Slice] = {}
        room = _MOST_MEMBERSHIPS
        for each in slices:
            size = each.members.size
            fits = each.family == "input" or (size <= room and len(kept) < _MOST_SLICES)
            if fits and _LEAST_EXAMPLES <= size <= len(self.ids) - _LEAST_EXAMPLES:
                key = each.members.astype(np.intc).tobytes()
                if key not in kept:
                    kept[key], room = each, room - size
        return list(kept.values())


def quoted(value: Json) -> str:
    return json.dumps(_cut(value) if isinstance(value, str) else value, ensure_ascii=False)


def texts_of(value: Json) -> Iterator[str]:
    return (each for _, _, each in _leaves(value, "", "") if _is_text(each))


def _is_text(value: _Scalar) -> TypeGuard[str]:
    return isinstance(value, str) and not value.startswith("data:")


def _cut(text: str) -> str:
    half = _LONGEST_QUOTED // 2
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:half]}…{text[1 - half :]}"


def _spelt(value: _Scalar) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _least_of_many(count: int) -> int:
    """Each small slice makes it harder for the others to stand out, and words have thousands."""
    return max(_LEAST_EXAMPLES, round(0.4 * math.sqrt(count)))


def _leaves(value: Json, path: str, verb: str) -> Iterator[tuple[str, str, _Scalar]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{key}" if path else key, verb)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path, "includes")
    elif isinstance(value, Attachment):
        yield f"{path}.media_type", verb, value.media_type
    elif value is not None:
        yield path, verb, value


def _is_label(value: _Scalar, role: str, path: str) -> bool:
    """An input's text is searched by its words. Only a field such as a language is a label."""
    if not isinstance(value, str):
        return True
    if role == "input" and path == role:
        return False
    if role == "input" and (" " in value or not value.isascii()):
        return len(value.encode(errors="replace")) <= _LONGEST_NAME and value.count(" ") < 3
    return len(value) <= _LONGEST_VALUE


def _ends(text: str, room: int) -> str:
    if len(text) * 4 <= room or len(data := text.encode(errors="replace")) <= room:
        return text
    return BREAK.join(
        end.decode(errors="ignore") for end in (data[: room // 2], data[-room // 2 :])
    )


def _numbers(values: dict[str, list[int]], count: int) -> Floats | None:
    """Each example's number or NaN, if all values are numbers, or spell them as a CSV file does."""
    numbers = np.full(count, np.nan)
    try:
        for text, members in values.items():
            numbers[members] = float(text.strip('"') or "nan")
    except ValueError:
        return None
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _cuts(numbers: Floats) -> list[float]:
    """The values at which each tenth but the first begins."""
    known = np.sort(numbers[~np.isnan(numbers)])
    cuts = known[np.arange(1, _STEPS) * known.size // _STEPS] if known.size else known
    return [cut for cut in np.unique(cuts).tolist() if cut > known[0]]


def _ranges(name: str, numbers: Floats) -> Iterator[Slice]:
    edges = [-math.inf, *_cuts(numbers), math.inf]
    for (first, low), (last, high) in itertools.combinations(enumerate(edges), 2):
        members = np.flatnonzero((numbers >= low) & (numbers < high))
        if not members.size or (math.isfinite(high - low) and last - first > _WIDEST_BAND):
            continue
        least, most = (f"{end(numbers[members]):.10g}" for end in (np.min, np.max))
        span = f"at most {most}" if low == -math.inf else f"from {least} to {most}"
        span = f"at least {least}" if high == math.inf else span
        yield Slice(f"{name} is {span}", members, f"ranges of {name}")
