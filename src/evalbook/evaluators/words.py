"""Splits an answer into the words that `token_f1` counts and `contains` finds."""

import re
import string

import regex

from evalbook.evaluators.numerals import SIGNED, UNSPACED, plain_number, plain_text

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LETTER = rf"[^\W\d_{UNSPACED}]"
_WORD = regex.compile(
    rf"""
    {SIGNED.pattern}
    | (?=[{UNSPACED}]) \X
    | (?P<initials> (?: \p{{LC}}\. )+ \p{{LC}} (?!\w) )
    | {_LETTER} (?: '?{_LETTER} | \d )* (?: [+#]+ (?!\w) | (?<=\b\p{{LC}}{{1,2}}) - (?![\w-]) )?
    | [^\P{{S}}`] | [%‰\p{{No}}] | (?<=\d) [/:] (?=\d)
    """,
    regex.VERBOSE,
)
# An article stands before a word. The "A" of "vitamin A deficiency" and of "A or B" is a name.
_ARTICLE = regex.compile(
    r"""(?<![\w'-]) (?: (?i:the|an) | (?: a | (?<=(?:^|[.!?:\n])\W{0,3}) A )
        (?!\s+(?:and|or|is)\b) )
    (?=\s+ ["'(*\p{Sc}]* (?:\w[\w.'-]|\d))""",
    regex.VERBOSE,
)


def words(text: str, articles: bool = False) -> list[str]:
    """Numbers and symbols are words, as is each character of a script that has no spaces."""
    text = plain_text(text)
    kept = text if articles else _ARTICLE.sub(" ", text)
    found = []
    # Folding the case of "İ" leaves its dot behind.
    for word in _WORD.finditer(kept.casefold().replace("i\N{COMBINING DOT ABOVE}", "i")):
        if word["digits"]:
            found += [*regex.findall(r"\p{Sc}", word[0]), plain_number(word)]
        else:
            found.append(word[0].replace(".", ""))
    return found or text.split()


def has_letter(text: str, letter: str) -> bool:
    """As a word of its own. A script without spaces may touch it."""
    inside = r"[\p{LC}\p{M}\d]"
    alone = rf"(?<!{inside}'?){regex.escape(letter)}(?!'?{inside})"
    return bool(regex.search(alone, text))


def squad_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()
