"""Draws blocks as Markdown that fits a pull-request comment."""

import re
from collections.abc import Iterable, Sequence

from evalbook import words
from evalbook.report.blocks import (
    Block,
    Edit,
    Examples,
    Headline,
    Line,
    Notes,
    Outcomes,
    Section,
    Table,
    Warnings,
    is_filled,
)
from evalbook.values import printable

# These keep a check with its comparison under GitHub's limit of 65,536 characters for a comment.
_MAX_LINES = 30
_LINE_WIDTH = 400
_MAX_DIFF = 10_000

_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.I)
# A mention or a reference is found after escapes are read, so only a character between stops it.
_SUMMONS = re.compile(r"(?<=[@#])(?=\w)")
_LIST_MARK = re.compile(r"^(\d*)([-+]|(?<=\d)[.)])(?=[ -]|$)")
_WORD_JOINER = "\u2060"


def render(blocks: Iterable[Block]) -> str:
    return "\n\n".join(_drawn(block) for block in blocks if is_filled(block))


def _drawn(block: Block) -> str:
    match block:
        case Headline():
            return f"**{_escaped(block.text)}**"
        case Line():
            return _paragraph(block.text)
        case Warnings():
            return _bullets([f"Warning: {line}" for line in block.lines])
        case Notes():
            return _bullets(block.lines)
        case Outcomes():
            return _bullets([f"{line.tone.capitalize()}: {line}" for line in block.lines])
        case Table():
            drawn = _list(block) if block.listed else _table(block)
            return f"**{_escaped(block.title)}**\n\n{drawn}" if block.title else drawn
        case Examples():
            folded = f"<details><summary>Examples</summary>\n\n{_table(block.table)}\n\n</details>"
            return f"{_paragraph(block.text)}\n\n{folded}"
        case Edit():
            return f"**{_escaped(block.title)}**\n\n{_diff(block.lines())}"
        case Section():
            return render(block.blocks)


def _escaped(text: str) -> str:
    """Text on one line, which makes no markup, link or mention."""
    return _MARKUP.sub(r"\\\g<0>", _SUMMONS.sub(_WORD_JOINER, _one_line(text)))


def _paragraph(text: str) -> str:
    """At the start of a line, text could also open a list."""
    return _LIST_MARK.sub(r"\1\\\2", _escaped(text))


def _code(text: str) -> str:
    """Text in which nothing is markup."""
    if not (line := _one_line(text)):
        return ""
    return f"{_fence(line)} {line} {_fence(line)}" if "`" in line else f"`{line}`"


def _diff(lines: Sequence[str]) -> str:
    text = printable("\n".join(lines))
    if len(text) > _MAX_DIFF:
        text = f"{text[:_MAX_DIFF]}\n… and {len(text) - _MAX_DIFF:,} more characters"
    fence = _fence(f"{text} ``")
    return f"{fence}diff\n{text}\n{fence}"


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _code_cell(text: str) -> str:
    return _code(text).replace("|", r"\|")


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _bullets(lines: Sequence[str]) -> str:
    shown = [f"- {_paragraph(words.brief(line, _LINE_WIDTH))}" for line in lines[:_MAX_LINES]]
    if hidden := len(lines) - len(shown):
        shown.append(f"- And {hidden:,} more.")
    return "\n".join(shown)


def _list(table: Table) -> str:
    lines = []
    for (first, *cells, last), reason in zip(table.rows, table.reasons, strict=True):
        lines.append(
            f"- {_code(first)}, {_escaped(last)}" + (f": {_code(reason)}" if reason else "")
        )
        for heading, cell in zip(table.headings[1:-1], cells, strict=True):
            lines += [f"  - {heading.removeprefix('>')}: {_code(cell)}"] if cell else []
    return "\n".join(lines)


def _table(table: Table) -> str:
    show = _code_cell if table.verbatim else _escaped
    table = table.with_reasons()
    rows = [
        [_escaped(heading.removeprefix(">")) for heading in table.headings],
        ["--:" if heading.startswith(">") else "---" for heading in table.headings],
        *(list(map(show, row)) for row in table.rows[:_MAX_LINES]),
    ]
    shown = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    hidden = len(table.rows) - _MAX_LINES
    return f"{shown}\n\nAnd {words.count(hidden, 'more row')}." if hidden > 0 else shown
