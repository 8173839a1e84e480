"""Reads which of several options a reply settles on."""

import string
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import regex

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import (
    Fields,
    as_text,
    field_among,
    quoted,
    unit_evaluator,
    unpacked,
    verdict,
)
from evalbook.evaluators.prose import (
    ANSWER_WORD,
    LEADS_TO,
    plain_text,
    tagged_answer,
    without_markdown,
)
from evalbook.records import EvaluationResult
from evalbook.values import Json, to_json

Options: TypeAlias = dict[str, str]
"""The text of each letter. It is empty where only the letter is known."""

_LETTERS = string.ascii_uppercase
_USUAL_KEYS = ("choices", "options")
_MAX_MARKS = 200  # A model that is caught in a loop writes thousands.
_MAX_READ = 1000  # Characters after a mark.

_LATEX = regex.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}|\\[()\[\]]|\$")
_MARK = regex.compile(
    rf"""(?: {ANSWER_WORD} (?i: [ ] (?:choice|option|letter|here|to[ ]th\w+[ ]question) )?
        | (?i: \b (?:correct|best|right|final|my) [ ] (?:choice|option|letter|one) )
        | (?i: \bmost [ ] (?:appropriate|accurate|likely|suitable) [ ] (?:choice|option) )
    ) (?: {LEADS_TO} | [ ]-[ ] )
    | \\boxed\s*\{{ | [选選][择擇]?
    | (?i: \bI (?:'d|'ll|[ ]would|[ ]will)? [ ] (?:choose|pick|select|go[ ]with) :? \s* )
    | (?i: ^ (?:I[ ]think[ ])? it (?:'s|[ ]is) [ ] )
    | (?<! (?:[A-Z]\)?,|\b(?i:and|n?or|if|whether)) [ ] \(? ) (?<![\w'])
      (?= \(?[A-Z] (?: \)? | [.):][ ][^\n.]{{1,100}}? ) [ ]is[ ]
        (?: (?:correct|right)[.,!\n] | correct$
        | the[ ](?:(?:correct|right|best)[ ](?:answer|option|choice|one)|answer)\b ) )""",
    regex.VERBOSE,
)
# "A" and "I" are also words, and a letter may begin "B-cell", "C++" or "E. coli".
_LETTER = r"""(?i: (?:option|choice|letter)[ ] | 选项 )? [(\["'{]*
    (?: (?! [AI][ ] (?! (?:is|because|since|as|and|or)\b ) [\p{Ll}\d] ) (?P<letter>[A-Z])
        | (?P<letter>[a-z]) (?= [)\]}"'] | [.,]?[ ]*(?:\n|$) | \.[ ] ) )
    (?! [\p{LC}\d+\#] | [-'.]\p{LC} ) [)\]"'}]*"""
_CHOSEN = regex.compile(
    rf"""(?i: (?:most[ ])? (?:likely|probably|clearly|therefore|thus|either) ,?[ ] )? {_LETTER}
    (?: [ ]? (?: [,/&、或和] | ,?[ ]?(?:and|or)[ ] ) [ ]? (?:(?:maybe|possibly|perhaps)[ ])?
        {_LETTER} (?! [ ] (?:is|was|would|does)\b ) )*""",
    regex.VERBOSE,
)
_LABELLED = regex.compile(
    r"(?m)^[-#> ]*(?i:option )?[(\[]?([A-Z]|[a-z](?=\)))(?:[)\]]|[.:](?!\w)| -| *$)(.*)"
)
_CONCLUDES = regex.compile(r"(?:\b(?:is|are|be)|'s|:) +(?:(?:an?|the) )?")
_SUPPOSES = regex.compile(
    r"answer would(?<=\bIf [^.\n]{1,200})|(?<=\b(?i:other|if|whether) (?:the )?)"
)
_REJECTS = regex.compile(r"\W*(?:is )?(?:incorrect|not|wrong)\b")
_DENIAL = regex.compile(r"(?i)\b(?:not|wrong|incorrect|neither|unless|if|whether)\b|n't|\?")


def multiple_choice(
    choices: Sequence[str] | Mapping[str, str] | str | None = None,
    *,
    name: str = "multiple_choice",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the reply settles on the expected option, by its letter or its text.

    A reply that settles on none, or on several, scores 0.

    The last marked answer counts, as in `ANSWER: B`, `\\boxed{B}` or `答案是B`. Failing that, it is
    an option that stands alone, opens the reply or ends it. The expected value is a letter or an
    option's text, never a position, since datasets count from 0 or from 1.

    Args:
        choices: The options' texts, as a list or by letter, or the field of the input or metadata
            that holds each example's. By default `choices`, `options`, or `A`, `B` and so on.
            Without any, only letters are read.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> multiple_choice()(output="A is tempting, but the answer is (C).", expected="C").score
    1.0
    >>> multiple_choice(["yes", "no", "maybe"])(output="No, it does not.", expected="B").score
    1.0
    """
    fields = Fields(output_key, expected_key)
    key = choices if isinstance(choices, str) and not _is_alphabet(choices) else None
    try:
        listed = list(choices) if isinstance(choices, str) else choices
        shared = {} if choices is None or key else _options(to_json(listed, "choices"))
    except DataError as error:
        raise UsageError(str(error)) from None

    def evaluate(
        output: Json, expected: Json, input: Json = None, metadata: Any = None
    ) -> EvaluationResult:
        options = shared or _own_options(key, input, metadata)
        wanted = _expected(fields.expected_text(expected), options, is_shared=bool(shared))
        given = _settled_on(_plain(fields.output_text(output)), options)
        if len(given) == 1:
            # Some questions have one option twice.
            same = wanted in given or bool(options[wanted] and options[wanted] == options[given[0]])
            return verdict(same, f"Expected {wanted}, and the reply settles on {given[0]}.")
        named = f"names {' and '.join(given)}" if given else "settles on no option"
        return verdict(False, f"Expected {wanted}, and the reply {named}.")

    settings = {"fields": fields, "choices": key or shared}
    return unit_evaluator(evaluate, name, Identity("multiple_choice", settings))


def _is_alphabet(letters: Sequence[str]) -> bool:
    return list(letters) == list(_LETTERS[: len(letters)])


def _own_options(key: str | None, input: Json, metadata: Any) -> Options:
    if key:
        return _options(field_among(key, {"input": input, "metadata": metadata}))
    for holder in (each for each in (input, metadata) if isinstance(each, Mapping)):
        lettered = {letter: holder[letter] for letter in _LETTERS if letter in holder}
        for found in (*map(holder.get, _USUAL_KEYS), lettered):
            if isinstance(found := unpacked(found), list | dict) and len(found) > 1:
                return _options(found)
    return dict.fromkeys(_LETTERS, "")


def _options(choices: Json) -> Options:
    match choices := unpacked(choices):
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):  # ARC's.
            pairs = list(zip(labels, texts, strict=True))
        case dict():
            pairs = list(choices.items())
        case list() if len(choices) <= len(_LETTERS):
            pairs = list(zip(_LETTERS, choices, strict=False))
        case _:
            pairs = []
    options = {str(letter).upper(): text for letter, text in pairs if text is not None}
    is_flat = not any(isinstance(text, list | dict) for text in options.values())
    if len(options) < 2 or not is_flat or not options.keys() <= set(_LETTERS):
        raise DataError(
            f"The choices must be 2 to 26 texts, as a list or by letter, not {quoted(choices)}."
        )
    # An option may come with its letter, as in "(A) Paris".
    return {
        letter: regex.sub(rf"^\(?{letter}(?:[.):] +|$)", "", _plain(as_text(text)))
        for letter, text in options.items()
    }


def _expected(text: str, options: Options, *, is_shared: bool) -> str:
    text = _plain(text)
    if text.isdecimal() and float(text) <= len(options) and not (is_shared and _is(text, options)):
        raise DataError(
            f"The expected value {text} may count the options from 0 or from 1, or be the text "
            "of one. Give the option's letter."
        )
    if len(found := _settled_on(text, options)) != 1:
        raise DataError(
            f"The expected value is not one option: {quoted(text)}. Give its letter, or name the "
            "options with choices=."
        )
    return found[0]


def _plain(text: str) -> str:
    return _LATEX.sub(r"\1", without_markdown(plain_text(text))).replace("\r", "").strip()


def _settled_on(reply: str, options: Options) -> list[str]:
    """The letters of the clearest statement."""
    return next(filter(None, _statements(tagged_answer(reply) or reply, options)), [])


def _statements(reply: str, options: Options) -> Iterator[list[str]]:
    """From the clearest to the faintest. Of those that are marked, the last comes first."""
    yield _alone(reply, options)
    for mark in reversed(deque(_MARK.finditer(reply), _MAX_MARKS)):
        if _SUPPOSES.match(reply, mark.start()):
            continue
        rest = reply[mark.end() : mark.end() + _MAX_READ]
        line = rest.partition("\n")[0]
        # "Answer:" may also head a review of every option.
        if not (mark[0].rstrip(" ").endswith("\n") and len(_labelled(rest, options)) > 1):
            yield _alone(line, options) or _letters(line, options) or _opens_with(line, options)
    first, last = reply.partition("\n")[0], reply.rpartition("\n")[2]
    labelled = _labelled(reply, options)
    bare = [line for line in reply.split("\n") if len(line) < 10 and _alone(line, options)]
    if len(set(bare)) == 1 and bare[0] in (first, last):
        yield _alone(bare[0], options)
    if len(labelled) == 1 and not any(map(_REJECTS.match, labelled.values())):
        yield list(labelled)
    if not _DENIAL.search(sentence := regex.split(r"[.!?] +", last[-_MAX_READ:])[-1]):
        yield from (_alone(sentence[at.end() :], options) for at in _CONCLUDES.finditer(sentence))
    if len(labelled) < 2:
        yield _opens_with(first, options)
        if regex.match(r"[A-Z](?:,| because| since| \()", first):
            yield _letters(first, options)


def _alone(text: str, options: Options) -> list[str]:
    """Of a text that is an option and nothing else. A letter comes before an option like it."""
    text = text.strip().rstrip(".!。")
    if len(text) > 1 and (found := _is(text, options)):
        return found
    return (_CHOSEN.fullmatch(text) and _letters(text, options)) or _is(text, options)


def _is(text: str, options: Options) -> list[str]:
    texts = {letter: each.rstrip(".!。") for letter, each in options.items() if each}
    exact = [letter for letter, each in texts.items() if each == text]
    return (exact or [key for key, each in texts.items() if each.lower() == text.lower()])[:1]


def _letters(text: str, options: Options) -> list[str]:
    found = _CHOSEN.match(text)
    letters = dict.fromkeys(map(str.upper, found.captures("letter") if found else ()))
    return list(letters) if letters.keys() <= options.keys() else []


def _opens_with(line: str, options: Options) -> list[str]:
    """The longest option that stands before a mark of punctuation."""
    line = line[:_MAX_READ].lstrip("\"'")
    ends = [each.start() for each in regex.finditer(r"""[.,;:!](?!\d)|["'}。]| [-(]|$""", line)]
    return next(filter(None, (_is(line[:end], options) for end in reversed(ends))), [])


def _labelled(text: str, options: Options) -> dict[str, str]:
    """The lines that begin as `B.` or `(B)` does."""
    found = {letter.upper(): rest for letter, rest in _LABELLED.findall(text)}
    return {letter: rest for letter, rest in found.items() if letter in options}
