"""Finds examples whose inputs are the same, apart from case, spacing and punctuation."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import regex

from evalbook.rows.datasets import ExampleRow, hash_text
from evalbook.values import Json, canonical, decode

# Unicode's plain forms would turn 2² into 22.
_RAISED = regex.compile(r"[⁰¹²³⁴-⁹⁻]+")
_DASHES = regex.compile(r"[\p{Pd}−]")
_FILLER = regex.compile(
    r"""(?P<kept> [*/%\#&@\\] | - (?= \s* [(.,]? \d ) | (?<! \p{L} ) [.,] (?= \d )
            | (?<= \d ) \p{P} (?= \d ) | [(\[] (?= -? \d ) | (?<= \d ) [)\]]
            # Formulas: x - y, -xy, a != b, 5!, f'(x) and (a + b)c.
            | - (?= \s* [a-z] \b ) | (?<! [^\s(=] ) - (?= [a-z] )
            | ! (?= = ) | (?<= \d ) ! | (?<= \b [a-z] '* ) ' (?= '* \( )
            | \( (?= [^()]* [-+*/^] ) | (?<= [-+*/^] [^()]* ) \) )
        | (?P<gap> (?<= \d ) (?: \s | [,;.:] (?! \d ) )+ (?= \d ) )
        | [\p{P}\p{Cf}\s]""",
    regex.VERBOSE,
)
_BLANK = ("null", "{}", '""', "[]")


@dataclass(frozen=True)
class Duplicates:
    """Examples with one input."""

    example_ids: list[str]
    contradictory: bool
    """They expect different answers."""
    across_splits: bool


def plain(value: Json) -> Json:
    """Without case, spacing and punctuation. What belongs to a number or a formula stays."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, bool | int | float):
        value = str(value)
    if not isinstance(value, str):
        return value
    text = unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0>", value)).casefold()
    bare = _FILLER.sub(_kept, _DASHES.sub("-", text))
    return bare or text.strip()


def _kept(found: regex.Match[str]) -> str:
    return found["kept"] or (" " if found["gap"] else "")


def find_duplicates(examples: Iterable[ExampleRow]) -> list[Duplicates]:
    """Those that contradict each other or cross splits come first."""
    groups: dict[str, list[tuple[str, str | None, str]]] = defaultdict(list)
    for row in examples:
        if row.input not in _BLANK:
            expected = None if row.output in _BLANK else _digest(row.output)
            groups[_digest(row.input)].append((row.id, expected, row.splits))
    found = [
        Duplicates(list(ids), len({*expected} - {None}) > 1, len({*splits}) > 1)
        for ids, expected, splits in (zip(*each, strict=True) for each in groups.values())
        if len(ids) > 1
    ]
    return sorted(found, key=lambda each: (not each.contradictory, not each.across_splits))


def _digest(text: str) -> str:
    return hash_text(ascii(canonical(plain(decode(text)))))
