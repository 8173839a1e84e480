"""How a classifier's confusion matrix changed, as table cells."""

from collections.abc import Sequence
from typing import NamedTuple

from evalbook import words
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.differences import Moves
from evalbook.analysis.summary_metrics import NO_ANSWER
from evalbook.report.comparison_words import Cells

_MOST_COLUMNS = 6
_MOST_MOVES = 12
_CLASS_WIDTH = 24


class Matrix(NamedTuple):
    title: str
    cells: Cells
    tones: list[list[str]]
    """Of each cell: "better", "worse" or nothing."""


def matrices(comparison: Comparison) -> list[Matrix]:
    """One for each different classification in which anything moved."""
    found: list[Moves] = []
    shown = []
    for name, difference in comparison.metrics.items():
        moves = difference.confusion or {}
        if moves not in found and any(a != b for row in moves.values() for a, b in row.values()):
            found.append(moves)
            shown.append(_matrix(f"Confusion in {words.name(name)}, baseline to candidate", moves))
    return shown


def _matrix(title: str, moves: Moves) -> Matrix:
    answers = {given for row in moves.values() for given in row} | {*moves}
    if len(answers) > _MOST_COLUMNS:
        return _largest_moves(title, moves)
    columns = sorted(answers, key=lambda each: (each not in moves, each == NO_ANSWER, each))
    counts = {truth: [row.get(given, (0, 0)) for given in columns] for truth, row in moves.items()}
    rows: list[Sequence[str]] = [(_named(truth), *map(_cell, row)) for truth, row in counts.items()]
    tones = [
        ["", *(_tone(truth, given, cell) for given, cell in zip(columns, row, strict=True))]
        for truth, row in counts.items()
    ]
    headings = ("expected", *(f">said {_named(each)}" for each in columns))
    return Matrix(title, Cells(headings, rows), tones)


def _largest_moves(title: str, moves: Moves) -> Matrix:
    cells = [(truth, given, cell) for truth, row in moves.items() for given, cell in row.items()]
    moved = [each for each in cells if each[2][0] != each[2][1]]
    shown = sorted(moved, key=lambda each: -abs(each[2][1] - each[2][0]))[:_MOST_MOVES]
    rows: list[Sequence[str]] = [(_named(a), _named(b), _cell(cell)) for a, b, cell in shown]
    return Matrix(
        f"{title} (the largest {len(shown)} of {words.count(len(moved), 'change')})",
        Cells(("expected", "said", ">runs"), rows),
        [["", "", _tone(*each)] for each in shown],
    )


def _named(label: str) -> str:
    return words.brief(words.name(label), _CLASS_WIDTH)


def _cell(counts: tuple[int, int]) -> str:
    return " to ".join(f"{each:,}" for each in dict.fromkeys(counts))


def _tone(truth: str, given: str, counts: tuple[int, int]) -> str:
    if counts[0] == counts[1]:
        return ""
    return "better" if (counts[1] > counts[0]) == (truth == given) else "worse"
