"""An optimisation's chart of scores by runs spent, and its candidates."""

from typing import Any, NamedTuple

from evalbook.analysis.optimization import Optimization
from evalbook.report import optimization as view
from evalbook.report.blocks import Edit, Headline
from evalbook.report.html.charts import Scale
from evalbook.rows.experiments import Candidate

MOST_CHARACTERS = 50_000
"""Of each text."""


class Point(NamedTuple):
    candidate: Candidate
    across: float
    down: float
    edits: list[Edit]
    """From its parent."""


def overview(found: Optimization) -> dict[str, Any]:
    blocks, kept = list(view.outcome(found)), found.candidates
    runs = Scale.covering([0, *(each.runs for each in kept)])
    scores = Scale.covering(each.score for each in kept)
    points = [
        Point(
            each,
            runs.place(each.runs),
            100 - scores.place(each.score),
            [] if each.parent is None else view.edits(kept[each.parent], each),
        )
        for each in kept
    ]
    return {
        "found": found,
        "blocks": blocks,
        "headline": next(each for each in blocks if isinstance(each, Headline)),
        "lines": view.about_the_search(found),
        "points": points,
        "run_ticks": runs.ticks(),
        "score_ticks": scores.ticks(),
    }
