"""A comparison and a check as Markdown that fits a pull-request comment."""

import re
from collections.abc import Callable, Sequence

from evalbook import words
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.explanation import Depth, Explanation, Finding, Symptom
from evalbook.analysis.gate import Checked
from evalbook.report import comparison_words as wording
from evalbook.report import explanation as explaining
from evalbook.report.confusion import matrices
from evalbook.values import printable

# These keep a check with its comparison under GitHub's limit of 65,536 characters for a comment.
_MAX_LINES = 30
_LINE_WIDTH = 400
_VALUE_WIDTH = 120
_CASE_WIDTH = 60

_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.I)
# A mention or a reference is found after escapes are read, so only a character between stops it.
_SUMMONS = re.compile(r"(?<=[@#])(?=\w)")
_WORD_JOINER = "\u2060"


def comparison_markdown(comparison: Comparison, depth: Depth = "quick") -> str:
    blocks = [escaped(wording.settings(comparison)), f"**{escaped(wording.headline(comparison))}**"]
    if comparison.paired:
        tables = wording.metric_table(comparison), wording.slice_table(comparison)
        blocks += (table(cells, escaped) for cells in tables if cells.rows)
    for title, cells, _ in matrices(comparison):
        blocks += [f"**{escaped(title)}**", table(cells, escaped)]
    blocks.append(bullets(wording.notes(comparison)))
    if explanation := explaining.explanation_of(comparison, depth):
        blocks.append(explanation_markdown(explanation).rstrip())
    if comparison.paired:
        blocks.append(table(wording.side_table(comparison), escaped))
    for title, changes in wording.worst_regressions(comparison):
        cells = wording.change_table(changes, _VALUE_WIDTH)
        blocks += [f"**{escaped(title)}**", table(cells, _code)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def explanation_markdown(explanation: Explanation) -> str:
    def folded(kind: str, found: Finding | Symptom) -> str:
        examples = table(explaining.case_table(explanation, found, _CASE_WIDTH), _code)
        line = escaped(explaining.line(explanation, found))
        return f"{kind}: {line}\n\n<details><summary>Examples</summary>\n\n{examples}\n\n</details>"

    blocks = [f"**{escaped(explaining.headline(explanation))}**"]
    blocks += (folded("Finding", each) for each in explanation.findings)
    blocks += [f"**{explaining.symptoms_title(explanation)}**"] * bool(explanation.symptoms)
    blocks += (folded("Symptom", each) for each in explanation.symptoms)
    return "\n\n".join(blocks) + "\n"


def warnings_markdown(warnings: Sequence[str]) -> str:
    return f"{bullets([f'Warning: {warning}' for warning in warnings])}\n\n" if warnings else ""


def conditions_markdown(checked: Checked) -> str:
    ordered = sorted(checked.conditions, key=lambda each: each.passed)
    lines = [f"{wording.outcome(each).capitalize()}: {each.message}" for each in ordered]
    headline = escaped(wording.check_headline(checked))
    return f"{warnings_markdown(checked.warnings)}**{headline}**\n\n{bullets(lines)}\n"


def escaped(text: str) -> str:
    """Text on one line, which makes no markup, link or mention."""
    line = _SUMMONS.sub(_WORD_JOINER, " ".join(printable(text).split()))
    return _MARKUP.sub(r"\\\g<0>", line)


def _code(text: str) -> str:
    """A table cell in which nothing is markup."""
    if not text:
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return fence + padding + text.replace("|", r"\|") + padding + fence


def bullets(lines: Sequence[str]) -> str:
    shown = [f"- {escaped(words.brief(line, _LINE_WIDTH))}" for line in lines[:_MAX_LINES]]
    return "\n".join(
        shown + [f"- And {len(lines) - len(shown):,} more."] * (len(lines) > len(shown))
    )


def table(cells: wording.Cells, show: Callable[[str], str]) -> str:
    rows = [
        [escaped(heading.removeprefix(">")) for heading in cells.headings],
        ["--:" if heading.startswith(">") else "---" for heading in cells.headings],
        *(list(map(show, row)) for row in cells.rows[:_MAX_LINES]),
    ]
    shown = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    hidden = len(cells.rows) - _MAX_LINES
    return f"{shown}\n\nAnd {words.count(hidden, 'more row')}." if hidden > 0 else shown
