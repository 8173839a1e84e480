"""The one text search, as conditions on columns of plain text or of JSON."""

import functools
import glob
import re
from collections.abc import Callable

from sqlalchemy import Boolean, ColumnElement, Connection, func

from evalbook.values import decode, encode

_SPACE = r"[ \t\n\r]"
_IN_STRING = r'(?:[^"\\]|\\[^u]|\\u....)*'
_BARE_VALUE = re.compile(r"[\w.+-]+")


class Search:
    """A phrase, in any case and with any spacing between its words. It has no wildcards.

    Each condition starts with a quick test that the words occur at all, so that few rows reach
    the exact one.
    """

    def __init__(self, connection: Connection, phrase: str) -> None:
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._words = re.split(f"{_SPACE}+", phrase.strip())

    def in_text(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        exact = column.regexp_match(_regex(self._words, f"{_SPACE}+"))
        return self._occur(column, self._words) & exact

    def is_all_of(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        """But for spaces around it."""
        return self._like(func.trim(column), [" ".join(self._words)])

    def in_json(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        """In one value at any depth, and never in a key, an escape or the punctuation."""
        stored = [encode(word)[1:-1] for word in self._words]
        if self._is_sqlite:
            pattern = f"{_SPACE}+".join(re.escape(word.casefold()) for word in self._words)
            return self._occur(column, stored) & func.json_holds(column, pattern, type_=Boolean)
        # PostgreSQL's JSON types refuse NUL and lone surrogates, so the text is read as it is.
        phrase = _regex(stored, r"(?: |\\[tnr])+")
        value = f'"{_IN_STRING}{phrase}{_IN_STRING}"(?:[^:]|$)'
        if _BARE_VALUE.fullmatch(" ".join(self._words)):
            value += f"|{phrase}"
        exact = column.regexp_match(f'^(?:[^"]|"{_IN_STRING}")*(?:{value})')
        return self._occur(column, stored) & exact

    def _occur(self, column: ColumnElement[str], words: list[str]) -> ColumnElement[bool]:
        return self._like(column, ["", *words, ""])

    def _like(self, column: ColumnElement[str], parts: list[str]) -> ColumnElement[bool]:
        """Whether the text consists of these parts, with anything between them."""
        if all(part.isascii() for part in parts):
            pattern = "%".join(re.sub("[%_/]", r"/\g<0>", part) for part in parts)
            return (column.like if self._is_sqlite else column.ilike)(pattern, escape="/")
        # LIKE knows the case of ASCII letters alone: in SQLite, and in PostgreSQL's C collation.
        if self._is_sqlite:
            return column.bool_op("GLOB")("*".join(_any_case(part, glob.escape) for part in parts))
        return column.regexp_match(f"^{_regex(parts, '.*')}$")


def json_holds(document: str, pattern: str) -> bool:
    """Whether a value, folded to lower case, matches. SQLite calls this."""
    search, values = _compile(pattern).search, [decode(document)]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif search((value if isinstance(value, str) else encode(value)).casefold()):
            return True
    return False


_compile = functools.lru_cache(maxsize=16)(re.compile)  # Quicker than the module's own cache.


def _regex(words: list[str], between: str) -> str:
    return between.join(_any_case(word, re.escape) for word in words)


def _any_case(text: str, escape: Callable[[str], str]) -> str:
    def pattern(letter: str) -> str:
        # At the end of a word, the Greek sigma has a second lower case.
        forms = letter, letter.lower(), letter.upper(), *f"{letter}{letter}".upper().lower()
        cases = {each for each in forms if each.casefold() == letter.casefold() and len(each) == 1}
        return f"[{''.join(sorted(cases))}]" if len(cases) > 1 else escape(letter)

    return "".join(map(pattern, text))
