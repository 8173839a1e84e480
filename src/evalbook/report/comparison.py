"""The view of a comparison. Its sentences and most tables are in `comparison_words.py`."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.differences import Moves
from evalbook.analysis.explanation import Depth
from evalbook.analysis.summary_metrics import NO_ANSWER
from evalbook.report import comparison_words as wording
from evalbook.report import explanation
from evalbook.report.blocks import (
    Block,
    Headline,
    Line,
    Notes,
    Section,
    Table,
    Toned,
    Warnings,
)

_MOST_COLUMNS = 6
_MOST_MOVES = 12
_CLASS_WIDTH = 24


def view(comparison: Comparison, compact: bool, depth: Depth | None = "quick") -> Iterator[Block]:
    """`depth` is that of the search for findings, if there is to be one."""
    yield Warnings(wording.doubts(comparison))
    yield from body(comparison, compact, depth)


def body(comparison: Comparison, compact: bool, depth: Depth | None = "quick") -> Iterator[Block]:
    """Without the doubts, which a check lists among its conditions."""
    yield Line(wording.settings(comparison))
    verdict = comparison.verdict
    yield Headline(Toned(f"{verdict.capitalize()}: {wording.reason(comparison)}", verdict))
    if comparison.paired:
        yield wording.metric_table(comparison)
        yield wording.slice_table(comparison)
    if compact and depth == "quick":
        yield from explanation.first_finding(comparison)
    yield from matrices(comparison)
    yield Notes(wording.notes(comparison))
    if comparison.paired and (compact or depth == "full"):
        yield wording.side_table(comparison)
    yield from wording.regression_tables(comparison, compact)
    if depth == "full":
        if found := comparison.explain() if compact else explanation.search(comparison, depth):
            yield Section(explanation.view(found, compact))
    elif depth and not compact and comparison.paired:
        yield Section(
            [Line(wording.sides_in_brief(comparison)), Notes(explanation.in_brief(comparison))]
        )


def matrices(comparison: Comparison) -> list[Table]:
    """One for each different classification in which anything moved."""
    found: list[Moves] = []
    shown = []
    for name, difference in comparison.metrics.items():
        moves = difference.confusion or {}
        if moves not in found and any(a != b for row in moves.values() for a, b in row.values()):
            found.append(moves)
            shown.append(_matrix(f"Confusion in {words.name(name)}, baseline to candidate", moves))
    return shown


def _matrix(title: str, moves: Moves) -> Table:
    answers = {given for row in moves.values() for given in row} | {*moves}
    if len(answers) > _MOST_COLUMNS:
        return _largest_moves(title, moves)
    columns = sorted(answers, key=lambda each: (each not in moves, each == NO_ANSWER, each))
    rows = [
        (_named(truth), *(_cell(truth, given, row.get(given, (0, 0))) for given in columns))
        for truth, row in moves.items()
    ]
    return Table(("expected", *(f">said {_named(each)}" for each in columns)), rows, title=title)


def _largest_moves(title: str, moves: Moves) -> Table:
    cells = [(truth, given, cell) for truth, row in moves.items() for given, cell in row.items()]
    moved = [each for each in cells if each[2][0] != each[2][1]]
    shown = sorted(moved, key=lambda each: -abs(each[2][1] - each[2][0]))[:_MOST_MOVES]
    rows = [(_named(a), _named(b), _cell(a, b, counts)) for a, b, counts in shown]
    title += f" (the largest {len(shown)} of {words.count(len(moved), 'change')})"
    return Table(("expected", "said", ">runs"), rows, title=title)


def _named(label: str) -> str:
    return words.brief(words.name(label), _CLASS_WIDTH)


def _cell(truth: str, given: str, counts: tuple[int, int]) -> str:
    old, new = counts
    if old == new:
        return f"{old:,}"
    return Toned(f"{old:,} to {new:,}", "better" if (new > old) == (truth == given) else "worse")
