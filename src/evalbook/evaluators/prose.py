"""What a model writes around its answer: reasoning, Markdown, and words that point to it."""

import regex

from evalbook.jsonable import Json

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
