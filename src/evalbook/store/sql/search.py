"""The one text search, as conditions on columns of plain text or of JSON.

Neither database can fold case and accents as Unicode does. So the stored text is read as it is,
and the phrase becomes a pattern of all the ways to spell it.
"""

import functools
import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import TypeAlias
from unicodedata import is_normalized, normalize

from sqlalchemy import Boolean, ColumnElement, Connection, func

from evalbook.values import decode, encode

Letter: TypeAlias = list[str]
"""Its spellings."""

_SPACES = [*" \t\n\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B))]
_SPACE = f"(?:{'|'.join(_SPACES)})"
_IN_STRING = r'(?:[^"\\]|\\[^u]|\\u....)*'
_BARE_VALUE = re.compile(r"[\w.+-]+")
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_DOTTED_I = "i\N{COMBINING DOT ABOVE}"
_LAST_VARIANT = 0x2FA1D  # No later character has another case or form.


class Search:
    """A phrase, in any case and Unicode form and with any spacing. It has no wildcards.

    Each condition starts with a quick test that the words occur at all, so that few rows reach
    the exact one.
    """

    def __init__(self, connection: Connection, phrase: str) -> None:
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._phrase = _fold(phrase.strip())
        self._words = [list(_letters(word)) for word in re.split(f"{_SPACE}+", self._phrase)]
        self._pattern = _regex(self._words, _SPACE)

    def in_text(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        return self._occur(column, self._words) & column.regexp_match(self._pattern)

    def is_all_of(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        """But for spaces around it."""
        exact = column.regexp_match(f"^{_SPACE}*{self._pattern}{_SPACE}*$")
        return self._occur(column, self._words) & exact

    def in_json(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        """In one value at any depth, and never in a key, an escape or the punctuation."""
        stored = [list(map(_in_json, word)) for word in self._words]
        if self._is_sqlite:
            holds = func.json_holds(column, self._pattern, type_=Boolean)
            return self._occur(column, stored) & holds
        # PostgreSQL's JSON types refuse NUL and lone surrogates, so the text is read as it is.
        phrase = _regex(stored, _any_of(_in_json(_SPACES)))
        value = f'"{_IN_STRING}{phrase}{_IN_STRING}"(?:[^:]|$)'
        if _BARE_VALUE.fullmatch(self._phrase):
            value += f"|{phrase}"
        exact = column.regexp_match(f'^(?:[^"]|"{_IN_STRING}")*(?:{value})')
        return self._occur(column, stored) & exact

    def _occur(self, column: ColumnElement[str], words: list[list[Letter]]) -> ColumnElement[bool]:
        def pattern(spell: Callable[[Letter], str], anything: str) -> str:
            return anything.join(["", *("".join(map(spell, word)) for word in words), ""])

        if self._phrase.isascii():
            like = column.like if self._is_sqlite else column.ilike
            return like(pattern(_for_like, "%"), escape="/")
        # LIKE knows the case of ASCII letters alone: in SQLite, and in PostgreSQL's C collation.
        if self._is_sqlite:
            return column.bool_op("GLOB")(pattern(_for_glob, "*"))
        return column.regexp_match(pattern(_any_of, ".*"))


def json_holds(document: str, pattern: str) -> bool:
    """Whether a value matches. SQLite calls this."""
    search, values = _compile(pattern).search, [decode(document)]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif search(value if isinstance(value, str) else encode(value)):
            return True
    return False


_compile = functools.lru_cache(maxsize=16)(re.compile)  # Quicker than the module's own cache.


def _fold(text: str) -> str:
    """The same for all spellings. Turkish pairs its i's otherwise, so all four are one letter."""
    folded = normalize("NFD", text).casefold()
    return normalize("NFC", folded.replace(_DOTLESS_I, "i").replace(_DOTTED_I, "i"))


@functools.cache
def _variants() -> dict[str, list[str]]:
    """The characters that fold to each text, such as `ß` to `ss`."""
    found = defaultdict(list)
    for each in map(chr, range(_LAST_VARIANT + 1)):
        if each.casefold() != each or not is_normalized("NFC", each) or each == _DOTLESS_I:
            found[_fold(each)].append(each)
    return dict(found)


def _letters(word: str) -> Iterator[Letter]:
    """Of a folded word. Those that one character can stand for are taken together."""
    while word:
        letter = next((word[:size] for size in (3, 2) if word[:size] in _variants()), word[0])
        yield _spellings(letter)
        word = word[len(letter) :]


def _spellings(letter: str) -> Letter:
    cases = [letter, *_variants().get(letter, ())]
    for at in range(1, len(letter)):
        cases += map("".join, product(_spellings(letter[:at]), _spellings(letter[at:])))
    found = {*cases, *([_DOTTED_I] if letter == "i" else [])}
    for apart in (normalize("NFD", each) for each in cases):
        # Vietnamese keyboards compose all of a letter but its tone.
        partly = (normalize("NFC", apart.replace(mark, "", 1)) + mark for mark in apart[1:])
        found.update([apart], (each for each in partly if _fold(each) == letter))
    return sorted(found)


def _in_json(letter: Letter) -> Letter:
    return [encode(each)[1:-1] for each in letter]


def _regex(words: list[list[Letter]], space: str) -> str:
    return f"{space}+".join("".join(map(_any_of, word)) for word in words)


def _any_of(spellings: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, spellings))})"


def _for_like(letter: Letter) -> str:
    return re.sub("[%_/]", r"/\g<0>", letter[0]) if "".join(letter).isascii() else "%"


def _for_glob(letter: Letter) -> str:
    if len(letter) == 1:
        return glob.escape(letter[0])
    return f"[{''.join(letter)}]" if all(len(each) == 1 for each in letter) else "*"
