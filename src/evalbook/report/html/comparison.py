"""A comparison as its template shows it: a forest plot, and the examples that changed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from evalbook.analysis.changes import Change, Stored
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.differences import Difference
from evalbook.analysis.groups import SliceName
from evalbook.analysis.metrics import COST, LATENCY
from evalbook.report import comparison_words as wording
from evalbook.report.html.charts import Mark, Scale, Tick, extent
from evalbook.report.html.diff import side_by_side
from evalbook.report.html.values import Shown, shown
from evalbook.rows.results import EvaluationRow, RunKey
from evalbook.store.paging import chunks

_URGENCY = ("worse", "incomplete", "better", "inconclusive")


class Place(NamedTuple):
    """Names one list of changed examples."""

    metric: str
    part: SliceName | None = None
    improved: bool = False


class Compared(NamedTuple):
    """A comparison, with the means to read the examples behind it."""

    comparison: Comparison
    baseline: Stored
    candidate: Stored
    changes: Callable[[Place], Sequence[Change]]


class Row(NamedTuple):
    place: Place
    found: Difference
    cells: Sequence[str]
    """As in `metric_table`."""
    mark: Mark | None = None


class Forest(NamedTuple):
    """One metric, overall and then by slice, on one scale."""

    rows: list[Row]
    zero: float
    ticks: list[Tick]


class Outcome(NamedTuple):
    """One side of a changed example."""

    run_id: str
    score: str
    output: Shown
    failed: bool
    evaluation: EvaluationRow | None


class Card(NamedTuple):
    change: Change
    baseline: Outcome
    candidate: Outcome


class Listing(NamedTuple):
    place: Place
    cards: list[Card]
    total: int


def overview(comparison: Comparison) -> dict[str, Any]:
    """What the template needs above the changed examples."""
    verdict, _, reason = wording.headline(comparison).partition(": ")
    return {
        "comparison": comparison,
        "verdict": verdict,
        "reason": reason,
        "headings": [each.removeprefix(">") for each in wording.metric_table(comparison).headings],
        "forests": _forests(comparison) if comparison.paired else [],
        "notes": wording.notes(comparison),
        "sides": wording.side_table(comparison),
    }


def worst_places(comparison: Comparison) -> list[Place]:
    """The regressions that the terminal shows first."""
    places = []

    def note(part: SliceName | None, metric: str) -> list[Change]:
        places.append(Place(metric, part))
        return []

    wording.worst_regressions(comparison, note)
    return places


def listing(compared: Compared, place: Place, start: int, count: int, limit: int) -> Listing:
    """`count` changed examples, with at most `limit` characters of each output."""
    found = compared.changes(place)
    changes = found[start : start + count]
    before = _evaluations(compared.baseline, place, [each.baseline_run_id for each in changes])
    after = _evaluations(compared.candidate, place, [each.candidate_run_id for each in changes])

    def outcome(
        run_id: str,
        score: float,
        output: Shown,
        error: str | None,
        by_run: dict[str, EvaluationRow],
    ) -> Outcome:
        amount = wording.amount(place.metric, score).removesuffix(".000")
        return Outcome(run_id, amount, output, error is not None, by_run.get(run_id))

    cards = []
    for each in changes:
        old, new = _outputs(each, limit)
        cards.append(
            Card(
                each,
                outcome(each.baseline_run_id, each.baseline, old, each.baseline_error, before),
                outcome(each.candidate_run_id, each.candidate, new, each.candidate_error, after),
            )
        )
    return Listing(place, cards, len(found))


def _outputs(change: Change, limit: int) -> tuple[Shown, Shown]:
    old, new = change.baseline_output, change.candidate_output
    if change.baseline_error is None and change.candidate_error is None:
        return side_by_side(old, new, limit)
    return shown(change.baseline_error or old, limit), shown(change.candidate_error or new, limit)


def _evaluations(side: Stored, place: Place, run_ids: list[str]) -> dict[str, EvaluationRow]:
    ordinals = [key.ordinal for key in map(RunKey.parse, run_ids) if key]
    return {
        RunKey(*row[:3]).id: row
        for chunk in chunks(ordinals)
        for row in side.store.evaluations(side.record.id, chunk)
        if row.name == place.metric
    }


def _forests(comparison: Comparison) -> list[Forest]:
    sliced = [row for name, part in comparison.slices.items() for row in _rows(part, name)]
    sliced.sort(key=lambda row: _URGENCY.index(row.found.verdict))
    del sliced[wording.MAX_SLICE_ROWS :]
    return [
        _forest([whole, *(row for row in sliced if row.place.metric == whole.place.metric)])
        for whole in _rows(comparison, None)
    ]


def _rows(comparison: Comparison, part: SliceName | None) -> list[Row]:
    table = zip(comparison.metrics.items(), wording.metric_table(comparison).rows, strict=True)
    return [Row(Place(name, part), found, cells) for (name, found), cells in table]


def _forest(rows: list[Row]) -> Forest:
    metric = rows[0].place.metric
    ends = (end for row in rows for end in extent(row.found.difference, row.found.interval))
    reach = max((abs(end) for end in ends if end), default=1.0)
    # No change is in the middle, so that the rows of every metric line up.
    half = Scale.covering([0, reach], steps=2)
    scale = Scale(-half.high, half.high, half.step)

    def label(value: float) -> str:
        size = wording.amount(metric, value) if metric in (LATENCY, COST) else f"{value:,g}"
        return "+" * (value > 0) + size if value else "0"

    marked = [
        row._replace(mark=scale.mark(row.found.difference, row.found.interval)) for row in rows
    ]
    return Forest(marked, scale.place(0), scale.ticks(label))
