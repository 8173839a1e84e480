"""A comparison as its template shows it: a forest plot, and the examples that changed."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalbook.analysis.changes import Change, Stored, telling_label
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.differences import Difference
from evalbook.analysis.gists import Column
from evalbook.analysis.groups import SliceName
from evalbook.analysis.results import COST, LATENCY
from evalbook.report import comparison_words as wording
from evalbook.report.comparison import matrices
from evalbook.report.html.charts import Mark, Scale, Tick, extent
from evalbook.report.html.diff import side_by_side
from evalbook.report.html.values import Shown, shown
from evalbook.report.labels import readings
from evalbook.rows.datasets import hash_value
from evalbook.rows.results import RunKey
from evalbook.store.paging import run_pages
from evalbook.store.protocol import RunQuery
from evalbook.values import Json, decode

_SHORTEST_REPETITION = 200
_LONGEST_SLICE_KEY = 200
_INPUTS_COMPARED = 10


class Place(NamedTuple):
    """Names one list of changed examples."""

    metric: str
    part: SliceName | None = None
    improved: bool = False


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


class Produced(NamedTuple):
    """What one run gave."""

    run_id: str
    output: Json
    error: str | None


class Repetition(NamedTuple):
    number: int
    result: Produced
    score: str | None
    output: Shown
    """Marked against the run that the other side opens with."""
    explanation: str | None
    is_open: bool


class Outcome(NamedTuple):
    """One side of a changed example."""

    mean: str
    repetitions: list[Repetition]


class Card(NamedTuple):
    change: Change
    gist: str
    baseline: Outcome
    candidate: Outcome


class Listing(NamedTuple):
    place: Place
    cards: Iterator[Card]
    """Read as they are rendered, since each holds its outputs whole."""
    shown: int
    total: int


def overview(comparison: Comparison) -> dict[str, Any]:
    """What the template needs above the changed examples."""
    return {
        "comparison": comparison,
        "reason": wording.reason(comparison),
        "slice_key": slice_key,
        "is_by_people": wording.is_by_people,
        "headings": [each.removeprefix(">") for each in wording.metric_table(comparison).headings],
        "forests": _forests(comparison) if comparison.paired else [],
        "settings": wording.settings(comparison),
        "doubts": wording.doubts(comparison),
        "notes": wording.notes(comparison),
        "matrices": matrices(comparison),
        "sides": wording.side_table(comparison),
    }


def worst_places(comparison: Comparison) -> list[Place]:
    """The regressions that the terminal shows first."""
    return [Place(metric, part) for part, metric, _ in wording.worst_differences(comparison)]


def slice_key(part: SliceName | None) -> str | None:
    """Names a slice in an address, which cannot hold every text, nor tell empty from absent."""
    if part is None:
        return None
    text = str(part)
    return text if 0 < len(text) <= _LONGEST_SLICE_KEY and text.isprintable() else hash_value(text)


def listing(comparison: Comparison, place: Place, start: int, count: int, limit: int) -> Listing:
    """`count` changed examples, with at most `limit` characters of each output."""
    part = comparison if place.part is None else comparison.slices[place.part]
    found = part._changes(place.metric, improved=place.improved)
    changes = found.part(start, count)
    asked = Column((each.example.input for each in found.part(start, _INPUTS_COMPARED)), 120)
    cards = (_card(comparison, place.metric, each, asked, limit) for each in changes)
    return Listing(place, cards, len(changes), len(found))


def _card(comparison: Comparison, metric: str, change: Change, asked: Column, limit: int) -> Card:
    old = Produced(change.baseline_run_id, change.baseline_output, change.baseline_error)
    new = Produced(change.candidate_run_id, change.candidate_output, change.candidate_error)
    stored = comparison._evidence.baseline, comparison._evidence.candidate
    paired = comparison._scores(metric)
    sources = paired.baseline.source, paired.candidate.source
    opened = _outputs(old, new, limit)
    means = wording.amounts(metric, change.baseline, change.candidate)

    def outcome(side: int, scores: Sequence[float | None]) -> Outcome:
        chosen, room = (old, new)[side], max(_SHORTEST_REPETITION, limit // len(scores))
        repetitions = []
        for number, result, explanation in _repetitions(stored[side], sources[side], chosen):
            if is_open := result.run_id == chosen.run_id:
                output = opened[side]
            else:
                output = (_outputs(old, result, room) if side else _outputs(result, new, room))[
                    side
                ]
            score = scores[number - 1]
            amount = None if score is None else wording.amounts(metric, score)[0]
            amount = amount if len(scores) > 1 else means[side]
            repetitions.append(Repetition(number, result, amount, output, explanation, is_open))
        return Outcome(means[side], repetitions)

    sides = outcome(0, change.baseline_scores), outcome(1, change.candidate_scores)
    return Card(change, asked(change.example.input), *sides)


def _outputs(old: Produced, new: Produced, limit: int) -> tuple[Shown, Shown]:
    if old.error is None and new.error is None:
        return side_by_side(old.output, new.output, limit)
    if all(isinstance(each.output, dict) for each in (old, new)):  # A conversation's earlier turns.
        return side_by_side(_with_error(old), _with_error(new), limit)
    return shown(old.error or old.output, limit), shown(new.error or new.output, limit)


def _with_error(run: Produced) -> Json:
    return run.output if run.error is None else run.output | {"error": run.error}


def _repetitions(
    side: Stored, metric: str | None, one: Produced
) -> Iterator[tuple[int, Produced, str | None]]:
    """Each run of the same example, with its number and the evaluator's explanation or label."""
    key = RunKey.parse(one.run_id)
    assert key
    rows = side.store.evaluations(key.experiment_id, [key.ordinal])
    explanations = {
        row.repetition: row.explanation or telling_label(row) for row in rows if row.name == metric
    }
    if side.record.repetitions == 1:
        yield 1, one, explanations.get(1)
        return
    for page in run_pages(side.store, RunQuery(key.experiment_id, [key.ordinal])):
        for run in page:
            result = Produced(run.key.id, decode(run.output), run.error)
            yield run.repetition, result, explanations.get(run.repetition)


def _forests(comparison: Comparison) -> list[Forest]:
    whole = [(None, name, found) for name, found in comparison.metrics.items()]
    rows = [
        Row(Place(name, part), each, wording.row(name, each))
        for part, name, found in [*whole, *wording.worst_slices(comparison)]
        for each in readings(found)
    ]
    return [_forest([row for row in rows if row.place.metric == name]) for _, name, _ in whole]


def _forest(rows: list[Row]) -> Forest:
    metric = rows[0].place.metric
    ends = (end for row in rows for end in extent(row.found.difference, row.found.interval))
    reach = max((abs(end) for end in ends if end), default=1.0)
    # No change is in the middle, so that the rows of every metric line up.
    half = Scale.covering([0, reach], steps=2)
    scale = Scale(-half.high, half.high, half.step)

    def label(value: float) -> str:
        size = wording.amount(metric, value) if metric in (LATENCY, COST) else f"{value:,g}"
        return f"+{size}" if value > 0 else size if value else "0"

    marked = [
        row._replace(mark=scale.mark(row.found.difference, row.found.interval)) for row in rows
    ]
    return Forest(marked, scale.place(0), scale.ticks(label))
