"""A ranking as its template shows it: intervals, a cost frontier, effects and a grid of scores."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evalbook.analysis.groups import Outlines
from evalbook.analysis.lineup import Lineup
from evalbook.analysis.ranking import Entry, Ranking
from evalbook.analysis.results import COST, LATENCY
from evalbook.records import Example
from evalbook.report import ranking as wording
from evalbook.report.comparison_words import amount, amounts
from evalbook.report.html.charts import Mark, Scale, Tick, extent
from evalbook.rows.results import RunKey
from evalbook.store.paging import examples_by_id
from evalbook.values import Json, canonical

MAX_COLUMNS = 30

_MAX_PARAMETERS = 4
_SHADES = 4
_WIDE_RATIO = 20


class Point(NamedTuple):
    number: int
    """The entry's place in the table."""
    entry: Entry
    across: float
    mark: Mark
    on_frontier: bool
    """Nothing that costs no more has a better mean."""


class Scatter(NamedTuple):
    measure: str
    points: list[Point]
    """The cheapest first."""
    across: list[Tick]
    up: list[Tick]


class Cell(NamedTuple):
    run_id: str | None
    score: str
    shade: int | None
    """From 0 for the worst score to `_SHADES` for the best."""


class ScoreTable(NamedTuple):
    rows: list[tuple[Example, list[Cell]]]
    total: int
    disagreements: int


def overview(ranking: Ranking) -> dict[str, Any]:
    """What the template needs above the grid of examples."""
    full = [each for each in ranking.entries if not each.dropped_after]
    scale = Scale.covering(end for each in full for end in extent(each.mean, each.interval))
    effects = [each for values in ranking.effects.values() for each in values.values()]
    reach = (end for each in effects for end in extent(each.difference, each.interval))
    effect_scale = Scale.covering([0, *reach])
    params, sweep = _varied(ranking.entries), wording.sweep_name(ranking)
    return {
        "ranking": ranking,
        "sweep": sweep,
        "params": dict(list(params.items())[:_MAX_PARAMETERS]),
        # A variant's name only repeats its parameters.
        "goes_by_params": bool(sweep) and 0 < len(params) <= _MAX_PARAMETERS,
        "headline": wording.headline(ranking),
        "labels": [wording.label(ranking, each) for each in ranking.entries],
        "amount": amount,
        "interval": partial(wording.interval, ranking.metric),
        "full": full,
        "costs": wording.costs(full),
        "scale": scale,
        "ticks": _ticks(ranking.metric, scale),
        "effect_scale": effect_scale,
        "effect_ticks": _ticks(ranking.metric, effect_scale),
        "scatter": _scatter(ranking, full, scale),
        "dropped": wording.dropped_table(ranking),
        "slices": wording.slice_table(ranking),
        "notes": wording.notes(ranking),
        "scores_examples": not (summary := ranking._lineup.summary) or bool(summary.answers),
    }


def score_table(
    ranking: Ranking, start: int, count: int, *, only_disagreements: bool
) -> ScoreTable:
    """The examples on which the first entries differ most come first."""
    lineup = ranking._lineup
    rows = ranking._rows()[:MAX_COLUMNS]
    means = np.ma.masked_invalid(lineup.means[rows])
    spread = means.var(axis=0).filled(0)
    differing = np.argsort(-spread, kind="stable")[: np.count_nonzero(spread > 1e-18)]
    columns = differing if only_disagreements else np.arange(spread.size)
    shown = columns[start : start + count].tolist()
    low, high = lineup.settings.bounds or (means.min(), means.max()) if means.count() else (0, 1)

    def cell(row: int, column: int) -> Cell:
        ordinal, mean = int(lineup.ordinals[row, column]), float(lineup.means[row, column])
        run_id = RunKey(lineup.results[row].record.id, ordinal, 1).id if ordinal >= 0 else None
        if math.isnan(mean):
            return Cell(run_id, "–" if run_id else "", None)
        shade = round(_SHADES * (mean - low) / (high - low)) if high > low else _SHADES // 2
        shade = shade if lineup.sign > 0 else _SHADES - shade
        return Cell(run_id, amounts(ranking.metric, mean)[0], shade)

    cells = ([cell(row, column) for row in rows] for column in shown)
    listed = list(zip(_examples(lineup, shown), cells, strict=True))
    return ScoreTable(listed, columns.size, differing.size)


def _varied(entries: list[Entry]) -> dict[str, list[Json]]:
    """The parameters in which the entries differ, with their values."""
    names = dict.fromkeys(name for each in entries for name in each.params)
    given = {name: [each.params.get(name) for each in entries] for name in names}
    return {name: each for name, each in given.items() if len(set(map(canonical, each))) > 1}


def _ticks(metric: str, scale: Scale) -> list[Tick]:
    """Labels with units are wide, so only every other tick has one."""
    if metric not in (COST, LATENCY):
        return scale.ticks()
    ticks = scale.ticks(partial(amount, metric))
    return [tick._replace(label="") if at % 2 else tick for at, tick in enumerate(ticks)]


def _examples(lineup: Lineup, columns: list[int]) -> list[Example]:
    fullest = int((lineup.ordinals >= 0).sum(axis=1).argmax())
    outlines = Outlines(lineup.results[fullest].store, lineup.results[fullest].record)
    ids = [outlines.rows[lineup.ordinals[fullest, column]].id for column in columns]
    found = examples_by_id(outlines.store, outlines.selection, ids)
    return [found[each].to_example() for each in ids]


def _scatter(ranking: Ranking, full: list[Entry], scale: Scale) -> Scatter | None:
    """Against cost or, where no cost is known, against latency."""
    measure = COST if any(each.cost is not None for each in full) else LATENCY
    costs = {at: each.cost if measure == COST else each.latency for at, each in enumerate(full)}
    known = {at: cost for at, cost in costs.items() if cost is not None and full[at].n}
    if len(known) < 2 or measure == ranking.metric:
        return None
    is_wide = 0 < _WIDE_RATIO * min(known.values()) < max(known.values())
    places = {at: math.log10(cost) if is_wide else cost for at, cost in known.items()}
    across = Scale.covering([*places.values(), *([] if is_wide else [0])])
    points, best = [], -math.inf
    for at in sorted(known, key=known.__getitem__):
        entry = full[at]
        merit, mark = (
            ranking._lineup.sign * (entry.mean or 0),
            scale.mark(entry.mean, entry.interval),
        )
        assert mark
        points.append(Point(at + 1, entry, across.place(places[at]), mark, merit > best))
        best = max(best, merit)

    def label(place: float) -> str:
        return amount(measure, float(f"{10**place if is_wide else place:.2g}"))

    return Scatter(measure, points, across.ticks(label), _ticks(ranking.metric, scale))
