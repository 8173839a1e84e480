"""Lines up two experiments, example by example."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from evalbook.analysis.groups import (
    Cluster,
    Key,
    Outlines,
    SliceName,
    clusters_among,
    slices_of,
    title_of,
    values_of,
)
from evalbook.analysis.results import (
    Floats,
    Indices,
    Results,
    ScoreGrid,
    example_means,
    grid_of,
    never_scored,
)
from evalbook.rows.experiments import Code, Direction, EvaluatorRecord
from evalbook.stats.means import is_binary
from evalbook.stats.tests import Interval


@dataclass(frozen=True, slots=True)
class Pairing:
    """The examples that both sides have. A pair is an index into these arrays."""

    baseline: Indices
    """Each pair's ordinal on that side."""
    candidate: Indices
    unpaired: int = 0
    by: str | None = None
    slices: dict[SliceName, Indices] = field(default_factory=dict)
    clusters: Indices | None = None
    """For each pair, the first pair of its cluster."""

    def clusters_at(self, pairs: Indices) -> Indices | None:
        return None if self.clusters is None else self.clusters[pairs]


@dataclass(frozen=True, slots=True)
class SideScores:
    """One side's numbers on one metric, with a row for each pair and NaN where there is none."""

    runs: Floats
    """Each repetition's score, with the worst for a failure."""
    mean: Floats
    successes: Floats
    """As `runs`, without the failures."""
    unscored: Floats
    """The share of the runs that succeeded but got no score."""
    source: str | None = None
    """The name of the evaluations that give the runs their reasons."""
    attempts: Floats | None = None
    """For a metric such as `correct^4`, the runs' scores on `correct`."""

    @property
    def each_run(self) -> Floats:
        return self.runs if self.attempts is None else self.attempts


@dataclass(frozen=True, slots=True)
class PairedScores:
    direction: Direction
    baseline: SideScores
    candidate: SideScores
    bounds: Interval | None = None
    worst: float = 0

    @property
    def sign(self) -> int:
        """Turns a difference into a gain."""
        return -1 if self.direction == "minimize" else 1

    @property
    def span(self) -> float:
        """How far a score can move: by its bounds or, without any, by the scores that were seen."""
        ends = (self.bounds or (0, 1)) if self.has_range else ()
        seen = np.concatenate([self.baseline.runs, self.candidate.runs, ends], axis=None)
        return float(np.nanmax(seen) - np.nanmin(seen))

    @property
    def has_range(self) -> bool:
        sides = self.baseline, self.candidate
        return bool(self.bounds) or all(is_binary(side.runs) for side in sides)

    @property
    def is_skewed(self) -> bool:
        """Times, costs and errors have a floor and no ceiling, so a few outliers rule the mean."""
        return self.direction == "minimize" and not self.has_range


def pair_examples(
    baseline: Outlines, candidate: Outlines, by: Key | None = None, cluster: Cluster = None
) -> Pairing:
    """Pair by id, where input and expected value agree."""
    is_same = baseline.selection == candidate.selection
    if is_same:
        old = new = np.arange(candidate.record.example_count)
        unpaired = 0
    else:
        places = {(each.id, each.pairing): at for at, each in enumerate(baseline.rows)}
        found = np.array([places.get((each.id, each.pairing), -1) for each in candidate.rows], int)
        old, new = found[found >= 0], np.flatnonzero(found >= 0)
        unpaired = len({each.id for each in baseline.rows + candidate.rows}) - len(new)
    sides, slices = [(candidate, new), (baseline, old)], {}
    if by is not None:
        parts = [each.part(at) for each, at in (sides[:1] if is_same else sides)]
        slices = slices_of(values_of("by", by, *parts))
    return Pairing(old, new, unpaired, title_of(by), slices, clusters_among(sides, cluster))


def pair_scores(baseline: Results, candidate: Results, pairing: Pairing, name: str) -> PairedScores:
    old, new = grid_of(baseline, name), grid_of(candidate, name)
    settings, worst = shared_scale([new, old])
    return PairedScores(
        settings.direction,
        side_scores(baseline, old, pairing.baseline, worst, name),
        side_scores(candidate, new, pairing.candidate, worst, name),
        settings.bounds,
        worst,
    )


def shared_scale(grids: Sequence[ScoreGrid | None]) -> tuple[EvaluatorRecord, float]:
    """The direction and the first bounds that any side declares, and what a failure counts as."""
    sides = [grid.evaluator for grid in grids if grid]
    minimised = any(each.direction == "minimize" for each in sides)
    bounds = next((each.bounds for each in sides if each.bounds), None)
    settings = EvaluatorRecord(Code(""), "CODE", "minimize" if minimised else "maximize", bounds)
    # One scale for failures, or the side with the lower low would pay more for each.
    worsts = [replace(grid, evaluator=settings).worst_score() for grid in grids if grid]
    return settings, (max if minimised else min)(worsts, default=0.0)


def side_scores(
    results: Results, grid: ScoreGrid | None, ordinals: Indices, worst: float, name: str
) -> SideScores:
    if grid is None:
        nothing = np.full(len(ordinals), np.nan)
        return SideScores(nothing[:, None], nothing, nothing[:, None], nothing)
    scores, succeeded = grid.counting_failures(worst)[ordinals], results.runs.succeeded
    unscored = never_scored(grid, results.runs) | (grid.reached & np.isnan(grid.score))
    successes = scores
    if results.runs.failed.any():
        successes = grid.over_attempts(np.where(succeeded, grid.score, np.nan))[ordinals]
    return SideScores(
        scores,
        example_means(scores),
        successes,
        example_means(np.where(succeeded, unscored, np.nan)[ordinals]),
        grid.attempts.metric if grid.attempts else name,
        grid.each_run(worst)[ordinals] if grid.attempts else None,
    )
