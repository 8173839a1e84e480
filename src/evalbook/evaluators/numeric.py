"""Finds a text's final number, in prose or LaTeX, and compares it with the expected one."""

import math
import numbers
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias
from unicodedata import normalize

import regex

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import Fields, quoted, single_texts, unit_evaluator, verdict
from evalbook.evaluators.prose import (
    ANSWER_WORD,
    BOLD,
    DIGITS,
    LEADS_TO,
    MINUS,
    plain_digits,
    plain_text,
    tagged_answer,
    without_markdown,
)
from evalbook.records import EvaluationResult
from evalbook.values import Json

Value: TypeAlias = tuple[Fraction | str, ...]
"""One number, or the parts of a list. What is not worked out, such as a root, stays text."""

_NOISE = Fraction(5, 10**15)  # A workbook shows 15 digits, and stores 0.1 + 0.2 with 17.


class Answer(NamedTuple):
    text: str
    value: Value
    """The usual reading."""
    others: tuple[Value, ...] = ()
    """What else the writer may have meant."""
    is_doubtful: bool = False
    """Whether the text around it speaks against the usual reading."""
    is_percentage: bool = False


_SCALES = {
    word: 10**power
    for power, words in {
        2: "hundred 百",
        3: "thousand tausend тыс 千 천",
        5: "lakh lakhs",
        6: "million millions millionen millón millones milhão milhões milioni mio млн",
        7: "crore crores",
        4: "万 萬 만",
        8: "亿 億 억",
        9: "billion milliard milliards milliarde milliarden mrd млрд",
        12: "trillion",
    }.items()
    for word in words.split()
}
_SCALE = "|".join(
    rf"{word}(?![米克瓦卡帕分])" if len(word) == 1 else rf"(?i:{word})\b" for word in _SCALES
)
_GROUP = r"\{" + r"(?:[^{}]|\{" * 5 + r"[^{}]*+" + r"\})*+" * 5 + r"\}"
_POWER = rf"""(?:
    (?: [ ]?\^[ ]? | (?<=[\d)]) \*\* (?=-?\d) )
    (?: (?=\{{[^}}]*\d) {_GROUP} | \( [^()]* \) | [-+]? \d+ (?:\.\d+)? ) (?: /\d+ )?
    | ⁻? [⁰¹²³⁴-⁹]+
)"""
_SYMBOL = rf"""(?:
    (?: √ (?:\[\d+\])? \s* (?: {_GROUP} | \(\d+\) | \d+ ) | π | ∞ | \\overline {_GROUP} )
    {_POWER}? (?: /\d+ )?
)"""
_ITEM = r"(?: [^\p{L}()\[\],;\n] | \\[a-z]+ | π )++"
_NUMBER = regex.compile(
    rf"""
    (?P<unit> (?<=[^\W\dπ]|\}}) (?: {_POWER} | _\d+ | _{_GROUP} ) )  # As in "5 cm^2" and "x_1".
    | (?P<list> [(\[] (?=[^()\[\]]*\d) (?! {DIGITS} (?<=,\d{{3}}|,\d{{3}}\.\d+) [)\]] )
        {_ITEM} (?: [,;] {_ITEM} )+ [)\]] )
    | (?: (?P<minus> {MINUS} \** | (?<=(?:=|(?<!\S)\$)[ ]?) -[ ]
            | (?<![\d%][ ]?) (?: \b(?i:negative|minus|moins|menos|минус)
                | [负負] | 零下 | マイナス ) [ ]?
        ) | (?P<dash> (?<!\d) — ) )?
    (?:
        (?P<formula>
            (?: (?: {DIGITS}\.? | \\frac {_GROUP} {_GROUP} ) [ ]? \*? )? (?: {_SYMBOL} )+
            | \( (?=[^()]*\d) [^()]* \) {_POWER}
            | (?: {DIGITS} [ ]? )? ± [ ]? {DIGITS}
            | \d+ (?: :\d+ )+
        )
        | (?: (?P<whole>\d+) [ ]? )? \\frac \s* (?P<over> {_GROUP} | \d )
            \s* (?P<under> {_GROUP} | \d )
        | (?P<whole>\d+) [ ] (?P<over>\d\d?) / (?P<under>\d\d?) (?![.,/]?\d)
        | (?: (?P<part>{DIGITS}) [ ]? (?P<scale> (?: (?:{_SCALE}) (?:[ ](?=\p{{L}}))? )+ ) )+
          (?P<rest> (?<![ ]) \d+ )?
        | (?P<digits> {DIGITS} )
          (?P<exponent> [eE] [-+]? \d{{1,3}} (?![0-9a-zA-Z]) )?
          (?P<divisors> (?: /{DIGITS} )* )
          (?: (?P<times> [ ]? [×x*·] [ ]? 10 )? (?P<power> {_POWER} ) )?
    )
    """,
    regex.VERBOSE,
)
_BOX = regex.compile(rf"\\(?:boxed|fbox)\s*(?:({_GROUP})|(?<=\s)([^\s$]+))")
_MATH = regex.compile(
    r"(?:\\[a-zA-Z]+|(?<![\p{L}'])[a-zA-Z](?![\p{L}'])|\.(?=\d|\\)|[-+*/^_(){}\[\],; π√∞±×·\d²³])+"
)
# "#### 41" is GSM8K's mark, and "#### 2 Result" a heading. "1." may begin a list of steps.
_MARK = regex.compile(
    rf"""{ANSWER_WORD} {LEADS_TO} (?! (?:not|n't)\b | 1[.)][ ].*\n+2[.)][ ] )
    | \#{{4}} [ ]* (?= [^\p{{L}}\n]{{1,40}} (?:[ ]\p{{Ll}}+)? \.?[ \r]* (?:\n|$) )""",
    regex.VERBOSE,
)
# A statement ends with its sentence, or where a remark on its number begins.
_STATEMENT = regex.compile(
    r"""[^\d\n.]{0,300}+ \.?\d .{0,300}?
    (?= [.!?](?:\s|$) | (?:[,;]|[ ][-—])[ ]\p{L} | (?<![-+*/=×:,])[ ]\( | [。\n] | $ )""",
    regex.VERBOSE,
)
_AFTERTHOUGHT = regex.compile(r"(?i)[.\s]*(?:$|\(|check|verif|expla|reason|note|confiden)")
_BEFORE_NUMBER = regex.compile(r"(?i)(?:[^\p{L}\d]|about|approximately|exactly|\b[a-z] ?=)*+")
_NOT_A_UNIT = regex.compile(r"\\[a-zA-Z]|[-+^!<>≤≥|√π]|(?<!\p{L})[abcinpqrxyz](?!\p{L})")
_SPELLINGS = [
    (regex.compile(pattern), plain)
    for pattern, plain in {
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!|\\(?=[$%])": "",
        r"\\[()\[\]]": "$",
        r"(?<=\d)\\[,;: ]\s*(?=\d{3}(?!\d))": "\N{NO-BREAK SPACE}",
        r"\\[,;: ]|\\q?quad|~": " ",
        r"\{([-,.])\}|\$(-)\$(?=\d)": r"\1\2",
        r"\^\s*(?:\\circ|\{\\circ\})|\\degree": "°",
        r"\\[cdt]frac": r"\\frac",
        r"\\(?:approx|simeq)|≈": "=",
        r"\\(?:times|cdot)|⋅": "×",
        r"\\pi(?![a-zA-Z])|(?<=\d[ *]?)pi\b": "π",
        r"\\sqrt|\bsqrt(?=\()": "√",
        r"\\infty": "∞",
        r"\\pm|\+/-": "±",
        r"\\(?:math|text)(?:bf|it|rm|)\s*\{([-\d.,\s$%]+)\}": r"\1",
        r"\\(?=[{}])": "",
        r"(?<=[\d.] ?|\p{L})\[\d{1,2}\]": "",  # A citation.
    }.items()
]
_BARE = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", "{}() ")
_MAX_POWER, _MAX_POWER_CHARACTERS, _MAX_FORMULA_CHARACTERS = 999, 50, 1000


def expected_answer(text: str) -> Answer | None:
    """What is boxed, or all of a text that has no words, or else as for a given answer."""
    text = _tidied(tagged_answer(text) or text)
    bare = text.strip("$. \n")
    if _MATH.fullmatch(bare.rpartition("=")[2]) and _last_number(bare) and not _boxed(text):
        return _whole(bare)
    return _boxed(text) or _marked(text) or _last_number(text)


def given_answer(text: str, wanted: Answer) -> Answer | None:
    """What is marked as the answer, or else the last number, or formula if one is wanted."""
    written = tagged_answer(text) or text
    text = _tidied(written)
    if boxed := _boxed(text):
        return boxed
    if not isinstance(wanted.value[0], Fraction) or len(wanted.value) > 1:
        said = next((each[0] for each in _statements(text)), text)
        formulas = [each for each in _MATH.findall(said) if regex.search(r"[\dπ∞]", each)]
        formula = formulas[-1].strip(" ,;*") if formulas else ""
        if len(wanted.value) == 1 and "," not in wanted.text:
            formula = formula.rpartition(", ")[2]
        if ":" not in wanted.text and formula:
            return _whole(formula)
    return _marked(text) or _in_bold(written, _last_number(text))


def _statements(text: str) -> Iterator[regex.Match[str]]:
    """What follows each mark such as "Answer:". The last comes first."""
    for mark in reversed(list(_MARK.finditer(text))):
        statement = _STATEMENT.match(text, mark.end())
        if statement and (_is_short(statement[0]) or not _may_head_working(mark, statement)):
            yield statement


def _is_short(statement: str) -> bool:
    return len(statement.split()) < 4 and not regex.search(r"\d ?[-+*×=]", statement)


def _may_head_working(mark: regex.Match[str], statement: regex.Match[str]) -> bool:
    """As an opening "Answer:" may, or "This is how to get the answer:"."""
    text, before = mark.string, mark.string[max(0, mark.start() - 500) : mark.start()]
    if not regex.match(r"\w+ ?[:\n]", mark[0]) or _AFTERTHOUGHT.match(text, statement.end()):
        return False
    return not regex.search(r"(?is)(?:\d.*\n|(?:^|\n)[# ]*final )[# ]*$", before)


def _marked(text: str) -> Answer | None:
    for statement in _statements(text):
        start, end = statement.span()
        if found := [each for each in _NUMBER.finditer(text, start, end) if not each["unit"]]:
            leads = _BEFORE_NUMBER.fullmatch(text, start, found[0].start())
            is_sum = regex.match(r" ?[-+*/×]|.*=", text[found[0].end() : end])
            last = _read(found[-1])
            return _or_else(_read(found[0]), last) if leads and not is_sum else last
    return None


def _in_bold(written: str, last: Answer | None) -> Answer | None:
    """The one number that the last line with numbers has in bold, or else the `last`."""
    line = next((each for each in reversed(written.split("\n")) if regex.search(r"\d", each)), "")
    bold = [each for each in BOLD.findall(line) if regex.search(r"\d", each)]
    if last and len(bold) == 1 and not regex.match(r"(?i)step|.*:$|\d+\.(?!\d)", bold[0]):
        after = _tidied(line[line.index(f"**{bold[0]}") :])
        number = _last_number(_tidied(bold[0]))
        if number and len(_NUMBER.findall(after)) > 1 and "=" not in after:
            return _or_else(number, last)
    return last


def _or_else(usual: Answer, other: Answer) -> Answer:
    """Of a statement such as "41 apples in 3 days", which may also be "3 boxes cost 41"."""
    return (
        usual if other.value == usual.value else usual._replace(others=(*usual.others, other.value))
    )


def _tidied(text: str) -> str:
    text = without_markdown(text)
    text = regex.sub("[¼-¾⅐-⅞]", lambda each: " " + normalize("NFKC", each[0]), text)
    text = plain_text(regex.sub(r"(?<![\d)][ ]?)−[ ]", "-", text))
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return regex.sub(r"(?<=[\d-]) +(?= \d+/)|(?<=-) (?=\d/\d)(?<![\d)] ?- )", "", text)


def _boxed(text: str) -> Answer | None:
    # An empty box repeats the prompt's instruction.
    boxes = [each for group, bare in _BOX.findall(text) if (each := group[1:-1].strip() or bare)]
    return _whole(boxes[-1]) if boxes else None


def _whole(text: str) -> Answer:
    """A formula, a list, or one number with its unit."""
    text = text.strip("$. ")
    if len(text) > _MAX_FORMULA_CHARACTERS:
        return Answer(text, (text,))
    words = r"\\(?:text[a-z]*|math[a-z]+|mbox)\s*\{([^{}]*)\}(?:\^\{?\d\}?)?"
    text = regex.sub(words, lambda each: _said(each[1], text), text)
    text = regex.sub(r"[ \n]+", " ", text).strip()
    if "," not in text.rpartition("=")[0]:
        text = text.rpartition("=")[2].strip()
    text = regex.sub(r"^([-+])\s+|^\+", lambda sign: "-" if sign[1] == "-" else "", text)
    found = [each for each in _NUMBER.finditer(text) if not each["unit"]]
    if len(found) == 1 and not _NOT_A_UNIT.search(_NUMBER.sub(" ", text)):
        return _read(found[0])
    return _list(text)


def _said(words: str, formula: str) -> str:
    """Words beside a number are its unit or a remark, unless they scale or join numbers."""
    if regex.fullmatch(r"\s*(?:and|or)\s*", words):
        return ", "
    is_alone = not regex.search(r"\d", formula.replace(words, ""))
    return words if is_alone or regex.match(rf"\s*(?:{_SCALE})", words) else " "


def _list(text: str) -> Answer:
    """Brackets count, since (1, 8] is not (1, 8)."""
    parts: list[Fraction | str] = []
    comma = ";" if ";" in text else ", " if ", " in text else ","
    inside = regex.fullmatch(r"([(\[])(.*[,;].*)([)\]])", text)
    for part in [inside[1], *inside[2].split(comma), inside[3]] if inside else text.split(comma):
        number = _NUMBER.fullmatch(part.strip())
        parts += _read(number).value if number and not number["list"] else [_squeezed(part)]
    # "(7,5)" may be a number in brackets.
    inner = regex.fullmatch(r"\((\d+),(\d+)\)", text)
    return Answer(text, tuple(parts), ((_exact(".".join(inner.groups())),),) if inner else ())


def _last_number(text: str) -> Answer | None:
    last = deque((each for each in _NUMBER.finditer(text) if not each["unit"]), maxlen=1)
    return _read(last[0]) if last else None


def _read(number: regex.Match[str]) -> Answer:
    written, digits = number[0].strip(), number["digits"] or ""
    if number["list"]:
        return _list(written)
    value = _size(number)
    if value is None:
        return Answer(written, (_squeezed(written),))
    others, is_doubtful = [], False
    if number["scale"]:  # The question may have asked how many millions.
        others.append(_exact(number["part"]))
    elif regex.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
        others.append(value * 1000 if "." in digits else value / 1000)
        is_doubtful = _has_decimal_commas(number.string)
    elif " " in digits and not digits.rpartition(" ")[2].startswith("0"):  # Two numbers?
        others.append(_exact(digits.rpartition(" ")[2]))
    if regex.match(r"[kKM]\b", number.string, pos=number.end()):
        others.append(value * (10**6 if number.string[number.end()] == "M" else 1000))
    if number["dash"]:
        others.append(-value)
        is_doubtful = not regex.search(r"\p{LC}$", number.string[: number.start()][-1:])
    sign = -1 if number["minus"] else 1
    is_percentage = bool(regex.match(r" ?(?:%|per ?cent\b)", number.string, pos=number.end()))
    readings = tuple((sign * each,) for each in others)
    return Answer(written, (sign * value,), readings, is_doubtful, is_percentage)


def _has_decimal_commas(text: str) -> bool:
    """Whether its other numbers have decimal commas, and none has a point."""
    decimal = r"(?<![\d.,(\[])\d+(?:\.\d{3})*%s(?:\d\d?|\d{4,})(?![.,]?\d)"
    return bool(regex.search(decimal % ",", text)) and not regex.search(decimal % r"\.", text)


def _size(number: regex.Match[str]) -> Fraction | None:
    """The value without its sign. `None` for what is not worked out."""
    digits = [
        number["digits"] or "",
        *number.captures("part"),
        *(number["divisors"] or "").split("/"),
    ]
    if number["formula"] or any(plain_digits(each).count(".") > 1 for each in digits):
        return None
    if number["over"]:
        over, under = _plain(number["over"]), _plain(number["under"])
        return None if over is None or not under else _exact(number["whole"] or "0") + over / under
    if number["scale"]:
        return _scaled(number)
    value = _exact(number["digits"]) * Fraction(f"1{number['exponent'] or ''}")
    divisors = [_exact(each) for each in number["divisors"].split("/")[1:]]
    if number["power"]:
        power = _plain(number["power"].lstrip(" ^*"))
        if power is None or power.denominator > 1 or abs(power) > _MAX_POWER:
            return None
        if divisors or len(number[0]) > _MAX_POWER_CHARACTERS or (power < 0 and not value):
            return None
        return value * Fraction(10) ** int(power) if number["times"] else value ** int(power)
    if len(divisors) > 1:  # No fraction, but a date such as 3/4/2024.
        return divisors[-1]
    return value if not divisors else value / divisors[0] if divisors[0] else None


def _scaled(number: regex.Match[str]) -> Fraction:
    """As in "1.5 million" and "1億2千3百万": a scale takes in the smaller ones before it."""
    terms: list[Fraction] = []
    for part, words in zip(number.captures("part"), number.captures("scale"), strict=True):
        term = _exact(part)
        for word in regex.findall(_SCALE, words):
            scale = _SCALES.get(word.casefold(), 1)
            while terms and terms[-1] < scale:
                term += terms.pop()
            term *= scale
        terms.append(term)
    return sum(terms, _exact(number["rest"] or "0"))


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(plain_digits(digits)))


def _plain(text: str) -> Fraction | None:
    found = regex.fullmatch(rf"(?x) ([-+]?) ({DIGITS})", text.translate(_BARE))
    if not found or plain_digits(found[2]).count(".") > 1:
        return None
    return -_exact(found[2]) if found[1] == "-" else _exact(found[2])


def _squeezed(formula: str) -> str:
    """Without the spaces, braces and products that are a matter of style."""
    formula = regex.sub(r"^0?(\d\d?:\d\d)(?::00)?$", r"\1", formula)  # As a workbook stores a time.
    formula = regex.sub(r"\s|[*×·](?=\s*[π√a-z])", "", formula).translate({178: "^2", 179: "^3"})
    return regex.sub(r"(?<=√)[{(](\d+)[})]|\{(\w)\}", r"\1\2", formula)


def numeric_match(
    tolerance: float = 0,
    *,
    name: str = "numeric_match",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the number that the output marks as its answer, or else its last, is the expected.

    A number that matches in only one of two readings, as "1.250" does 1250, is an error.

    It looks in the last `<answer>` if there is one. It takes the last `\\boxed{}`, else the number
    after the last mark such as `Answer:` or `####`, else a lone bold number in the last line.

    It reads signs, decimals, thousands, fractions and scales, such as `7,5`, `12 500`,
    `\\frac{3}{4}`, `1.5 million` and `3万5000`. A list is compared part by part. Expressions such
    as `2x+1` must be written alike on both sides.

    Args:
        tolerance: How far apart the two numbers may be.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> numeric_match()(output="3 months lose -$1,250.00.", expected=-1250).score
    1.0
    """
    fields = Fields(output_key, expected_key)
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, numbers.Real | Decimal)
        or not 0 <= float(tolerance) < math.inf
    ):
        raise UsageError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
    tolerance = float(tolerance)

    # In exact arithmetic, since in floats 1.1 is more than 0.1 away from 1.
    allowed = Fraction(str(tolerance))

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        reply, text = single_texts(fields, output, expected)
        if not (wanted := expected_answer(text)):
            raise DataError(f"The expected value has no number in it: {quoted(text)}.")
        if not (given := given_answer(reply, wanted)):
            return verdict(False, f"Expected {wanted.text}, and the output has no number.")
        # Only text can be read in two ways.
        if not isinstance(fields.expected(expected), str):
            wanted = Answer(wanted.text, wanted.value)
        if not isinstance(fields.output(output), str):
            given = Answer(given.text, given.value)
        stored = fields.expected(expected)
        noise = abs(Fraction(stored)) * _NOISE if isinstance(stored, float) and stored % 1 else 0
        close = _agree(given, wanted, allowed + noise)
        margin = f" ± {tolerance:g}" if tolerance else ""
        return verdict(close, f"Expected {wanted.text}{margin}, and the answer is {given.text}.")

    settings = {"fields": fields, "tolerance": tolerance}
    return unit_evaluator(evaluate, name, Identity("numeric_match", settings, version=3))


def _agree(given: Answer, wanted: Answer, tolerance: Fraction) -> bool:
    usual = _close(given.value, wanted.value, tolerance)
    if usual and given.text == wanted.text:
        return True
    if not usual and given.is_percentage != wanted.is_percentage:
        given, wanted = _with_share(given), _with_share(wanted)
        # A workbook stores 25% as 0.25. A whole number more likely counts percent itself.
        share = given.others[-1] if given.is_percentage else ()
        if (
            _close(share, wanted.value, min(tolerance, _NOISE))
            and Fraction(share[0]).denominator > 1
        ):
            return True
    for one, other in ((given, wanted), (wanted, given)):
        for value in one.others:
            if _close(value, other.value, tolerance) != usual and (one.is_doubtful or not usual):
                raise DataError(
                    f"{quoted(one.text)} is ambiguous: it may be {_shown(one.value)} or "
                    f"{_shown(value)}, and only one of them matches {quoted(other.text)}. "
                    "Have it written as a plain number, or return a number in place of text."
                )
    return usual


def _with_share(answer: Answer) -> Answer:
    if not answer.is_percentage:
        return answer
    return answer._replace(others=(*answer.others, (Fraction(answer.value[0]) / 100,)))


def _close(given: Value, wanted: Value, tolerance: Fraction) -> bool:
    return len(given) == len(wanted) and all(
        one == other
        if isinstance(one, str) or isinstance(other, str)
        else abs(one - other) <= tolerance
        for one, other in zip(given, wanted, strict=True)
    )


def _shown(value: Value) -> str:
    return " ".join(
        each if isinstance(each, str) else str(Decimal(each.numerator) / each.denominator)
        for each in value
    )
