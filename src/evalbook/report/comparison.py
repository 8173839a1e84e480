"""A comparison and a check, for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from evalbook.analysis.comparison import Comparison
from evalbook.analysis.gate import Finding
from evalbook.report import comparison_words as wording
from evalbook.report.terminal import table, text

_VALUE_WIDTH = 40
_COLOURS = {
    "better": "green",
    "passed": "green",
    "worse": "red",
    "failed": "red",
    "incomplete": "yellow",
    "broken": "yellow",
}


def show_comparison(
    comparison: Comparison, regressions: Sequence[wording.Regressions]
) -> RenderableType:
    colour = _COLOURS.get(comparison.verdict, "")
    parts: list[RenderableType] = [text(wording.headline(comparison), f"bold {colour}")]
    for cells in (wording.metric_table(comparison), wording.slice_table(comparison)):
        if cells.rows and comparison.paired:
            parts += ["", _with_coloured_verdicts(cells)]
    if notes := wording.notes(comparison):
        parts += ["", *map(text, notes)]
    if comparison.paired:
        parts += ["", table(*wording.side_table(comparison))]
    for title, changes in regressions:
        parts += ["", text(title, "bold"), table(*wording.change_table(changes, _VALUE_WIDTH))]
    return Group(*parts)


def show_findings(name: str, findings: Sequence[Finding]) -> RenderableType:
    lines = [text(wording.check_headline(name, findings), "bold")]
    for finding in sorted(findings, key=lambda each: each.passed):
        outcome = wording.outcome(finding)
        lines.append(text("  ") + text(outcome, _COLOURS[outcome]) + text(f"  {finding.message}"))
    return Group(*lines)


def _with_coloured_verdicts(cells: wording.Cells) -> RenderableType:
    at = cells.headings.index("verdict")
    rows = (
        (*row[:at], text(row[at], _COLOURS.get(row[at], "")), *row[at + 1 :]) for row in cells.rows
    )
    return table(cells.headings, rows)
