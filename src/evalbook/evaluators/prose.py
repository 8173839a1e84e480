"""Reads what a model writes: its reasoning and Markdown, its words, and digits in any script."""

import re
import string
import unicodedata

import regex

from evalbook.values import Json

_TAGS = "think|thinking|thought|reasoning|scratchpad"
# A tag within backticks or quotes is talked about, and not used.
_REASONING_TAG = regex.compile(
    rf"""(?! (?<=[`"']) [^>\]]{{1,12}} [>\]] [`"'] )
    (?: (?P<opens> <(?:{_TAGS})> | \[THINK\] | <\|channel\|>analysis<\|message\|> )
        | </(?:{_TAGS})> | \[/THINK\] | <\|channel\|>final<\|message\|> )""",
    regex.VERBOSE,
)
_JSON_OR_CODE = regex.compile(r'\s*(?:\{\s*"|\[\s*["{]|```)')
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")

ANSWER_WORD = r"""(?i:
    (?<! (?:wrong|incorrect) [ ] )
    (?: \b(?: answer | antwort | réponse | respuesta | resposta | risposta | ответ )
        (?: [ ] (?: correcte | correcta | correta | corretta | finale? ) )?
        | 答案 | 答え | 正解 | 정답 )
)"""
LEADS_TO = r"""(?i:
    (?: ["']?[ ]?[:=] | [ ] (?: is | (?:would|must|should)[ ]be | ist | lautet | est | es | é | è )
        \b :? | [是为為は은] :? | (?<= (?:^|\n) [\#\ ]{0,7} (?:final[ ])? answer ) (?=[ ]*\n) )
    \s*+
)"""
"""After `ANSWER_WORD`, it says that the answer comes next. Both are verbose patterns."""

BOLD = regex.compile(r"(?<![\d)*])\*{2,3}(?=[^\s*])([^\n]{1,300}?)(?<=[^\s*])\*{2,3}(?!\d)")
_MARKDOWN = [
    BOLD,
    regex.compile(r"(?<![\w)*])\*(?=[^\s*])([^\n*]{1,300})(?<=\S)\*(?![\w(])"),
    regex.compile(r"(?<![\w}])_{1,3}(?=[^\s_])([^\n_]{1,300})_{1,3}(?![\w{])"),
    regex.compile(r"\[([^\[\]\n]{1,300})\]\((?:https?://|#)[^\s()]{1,2000}\)"),
    regex.compile(r"~~[^\n~]{1,300}~~|\[\^\w{1,20}\]|```\w*|`|</?(?:b|strong|em)>()"),
]
_TAGGED = regex.compile(r"(?is)<(?:final_)?answer>((?:(?!</?(?:final_)?answer>).)*+)</")

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that put no space between words."""

# A dash after a word or a number is a hyphen or a range, as in "B-52", "3-5" and "3月-5月".
MINUS = rf"""
    (?<! [^\W_{UNSPACED}\p{{Hangul}}] | [)%°\-] | \d[{UNSPACED}\p{{Hangul}}] ) -
    (?P<currency> [A-Z]{{0,2}} \p{{Sc}} [ ]? )?
"""
_SPACED = r"[1-9]\d{0,2} (?: [ \N{NO-BREAK SPACE}'] \d{3} (?!\d) )+"
_COMMAS = r"[1-9]\d{0,2} (?:,\d{3})+ | [1-9]\d? (?:,\d\d)+ ,\d{3}"  # The second is India's.
_POINTS = r"[1-9]\d{0,2} (?: (?:\.\d{3}){2,} (?:,\d+)? | \.\d{3},\d+ )"
DIGITS = rf"""(?:
    (?<!\d[.,]) (?:
        {_SPACED} (?:[.,]\d+)? | (?:{_COMMAS}) (?:\.\d+)? | {_POINTS} | \d+,\d+
    ) (?![.,]?\d)
    | \d+ (?:\.\d+)*
    | (?<![^\W{UNSPACED}]|\.) \.\d+
)"""
SIGNED = regex.compile(rf"(?P<minus>{MINUS})? (?P<digits>{DIGITS})", regex.VERBOSE)

_GROUPED_BY_COMMAS = regex.compile(rf"(?:{_COMMAS}) (?:\.\d+)?", regex.VERBOSE)
_GROUPED_BY_POINTS = regex.compile(_POINTS, regex.VERBOSE)
_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("−–‐‑‒﹣", "-")
    | dict.fromkeys("‘’‚‛ʼ٬", "'")
    | dict.fromkeys("“”„‟«»", '"')
    | {"٫": ".", "⁄": "/", "…": "..."}
    | {chr(wide): chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
)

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


def without_reasoning(text: str) -> str:
    """What follows and surrounds `<think>` and its kin. Reasoning that was cut off is no answer."""
    if _JSON_OR_CODE.match(text):
        return text
    kept: list[str] = []
    start, opening = 0, None
    for tag in _REASONING_TAG.finditer(text):
        if tag["opens"]:
            opening = opening or tag
            continue
        # Some chat templates put the opening tag in the prompt.
        kept = [*kept, text[start : opening.start()]] if opening else []
        start, opening = tag.end(), None
    if opening and not text[start : opening.start()].rpartition("\n")[2].strip():
        return "".join([*kept, text[start : opening.start()]]).strip()
    return "".join([*kept, text[start:]]).strip() if start else text


def without_reasoning_blocks(value: Json) -> Json:
    """Of a provider's whole response, or any other value that holds replies."""
    if isinstance(value, dict):
        return {
            key: without_reasoning_blocks(each)
            for key, each in value.items()
            if key != "reasoning_content" and not (key == "reasoning" and "role" in value)
        }
    if isinstance(value, list):
        return [without_reasoning_blocks(each) for each in value if not _is_reasoning(each)]
    return without_reasoning(value) if isinstance(value, str) else value


def names_reasoning(pattern: str) -> bool:
    return bool(regex.search(rf"(?:{_TAGS})\)?\\?>|THINK\\?\]", pattern))


def without_markdown(text: str) -> str:
    """Emphasis, links' addresses, footnotes and what is struck out. `2**3` and `x_1` stay."""
    for pattern in _MARKDOWN:
        text = pattern.sub(r"\1", text)
    return text


def tagged_answer(text: str) -> str | None:
    """What is in the last `<answer>` that is not empty."""
    return next(filter(None, map(str.strip, reversed(_TAGGED.findall(text)))), None)


def _is_reasoning(block: Json) -> bool:
    return isinstance(block, dict) and (
        block.get("type") in _REASONING_BLOCKS or block.get("thought") is True
    )


def plain_text(text: str) -> str:
    """One spelling of each accent, digit, dash, quote and space. Invisible marks are dropped."""
    if text.isascii():
        return text
    text = regex.sub(r"[\p{Cf}\p{Variation_Selector}]", "", text)
    # Chinese lists numbers with a wide comma, which groups only wide digits.
    text = regex.sub(r"(?<=[0-9])，(?=[0-9])", ", ", text).translate(_PLAIN_MARKS)
    text = regex.sub(r"[^\D0-9]", lambda digit: str(unicodedata.digit(digit[0], digit[0])), text)
    text = regex.sub(r"[ﬀ-ﬆ｡-ﾟ]+", lambda run: unicodedata.normalize("NFKC", run[0]), text)
    # Between digits, a special space can only be a thousands mark.
    text = regex.sub(r"(?<=\d)[^\P{Zs} ](?=\d{3}(?!\d))|(\p{Zs})", _space, text)
    return unicodedata.normalize("NFC", text)


def plain_digits(digits: str) -> str:
    """A match of `DIGITS` with a decimal point and no thousands marks. "1,250" is 1250."""
    if _GROUPED_BY_COMMAS.fullmatch(digits):
        return digits.replace(",", "")
    if _GROUPED_BY_POINTS.fullmatch(digits):
        digits = digits.replace(".", "")
    return regex.sub(r"^(?=\.)", "0", regex.sub(r"[\s']", "", digits).replace(",", "."))


def plain_number(number: regex.Match[str]) -> str:
    """One spelling of a match of `SIGNED`. "40.00" is 40, but "3.10" may be a version."""
    digits = regex.sub(r"^(\d+)\.00?$", r"\1", plain_digits(number["digits"]))
    return f"-{digits}" if number["minus"] else digits


def _space(found: regex.Match[str]) -> str:
    return " " if found[1] else "\N{NO-BREAK SPACE}"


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
