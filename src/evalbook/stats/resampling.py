"""Tests and intervals for a statistic of all the outputs, such as macro-F1, by resampling."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.means import ROUNDING
from evalbook.stats.tests import Interval, least_p

Numbers: TypeAlias = NDArray[np.intp]
Statistic: TypeAlias = Callable[[Numbers], float]
"""Of an array of runs' numbers, whose first axis is the examples. NaN where it has no value."""

SWAP_TEST = "swap test"

_LEAST_SWAPS, _MOST_SWAPS = 999, 19_999
_ENOUGH_AS_LARGE = 50
_RESAMPLES = 500

ClassScore: TypeAlias = Literal["accuracy", "precision", "recall", "f1"]


def swap_test(
    statistic: Statistic,
    old: Numbers,
    new: Numbers,
    clusters: Numbers,
    differing: int,
    level: float,
) -> float:
    """The two-sided p-value, from swapping the sides at random within each cluster.

    There are enough swaps to reach `level`. They end once enough have given as large a difference,
    which leaves the p-value exact (Besag and Clifford, 1991).
    """
    before, after = statistic(old), statistic(new)
    seen = abs(after - before) - ROUNDING * max(abs(before), abs(after))
    if not seen > 0:
        return 1.0
    rng, as_large = np.random.default_rng(0), 0
    swaps = min(_MOST_SWAPS, max(_LEAST_SWAPS, math.ceil(4 / level)))
    units, column, gap = int(clusters.max()) + 1, (-1, *[1] * (old.ndim - 1)), new - old
    for done in range(1, swaps + 1):
        moved = gap * rng.integers(2, size=units, dtype=bool)[clusters].reshape(column)
        # A swap that has no value counts against the finding.
        as_large += not abs(statistic(new - moved) - statistic(old + moved)) < seen
        if as_large == _ENOUGH_AS_LARGE:
            return max(as_large / done, least_p(differing))
    return max((1 + as_large) / (1 + swaps), least_p(differing))


def resamples_for(alpha: float) -> int:
    return min(_MOST_SWAPS, max(_RESAMPLES, math.ceil(10 / alpha)))


def bootstrap(
    estimate: Callable[[Numbers], float], clusters: Numbers, alpha: float
) -> tuple[Interval | None, float]:
    """The percentile interval and the standard error of an estimate from the examples' indices.

    Whole clusters are drawn. There is no interval if the draws do not vary, or mostly fail.
    """
    rng, order = np.random.default_rng(0), np.argsort(clusters, kind="stable")
    sizes = np.unique(clusters, return_counts=True)[1]
    starts = np.cumsum(sizes) - sizes

    def resample() -> Numbers:
        drawn = rng.integers(sizes.size, size=sizes.size)
        if sizes.size == order.size:
            return drawn
        ends = np.cumsum(sizes[drawn])
        return order[
            np.repeat(starts[drawn] + sizes[drawn] - ends, sizes[drawn]) + np.arange(ends[-1])
        ]

    count = resamples_for(alpha)
    draws = np.array([estimate(resample()) for _ in range(count)])
    draws = draws[~np.isnan(draws)]
    if 2 * draws.size < count or np.ptp(draws) <= ROUNDING * np.abs(draws).max():
        return None, 0.0
    low, middle, high = np.quantile(draws, [alpha / 2, 0.5, 1 - alpha / 2]).tolist()
    # Repeated examples can move a statistic, as they do a count of distinct outputs.
    seen = estimate(np.arange(order.size))
    shift = 0.0 if low <= seen <= high else seen - middle
    return (low + shift, high + shift), float(draws.std(ddof=1))


class Answers:
    """The true and the given class of each run. `None` for the second is no answer."""

    def __init__(
        self, pairs: Sequence[tuple[str, str | None]], labels: Collection[str] | None
    ) -> None:
        numbers = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
        self.cells = list(numbers)
        """The distinct pairs."""
        self.cell_of = np.array([numbers[pair] for pair in pairs], np.intp)
        seen = (name for cell in self.cells for name in cell if name is not None)
        names = dict.fromkeys([*(labels or ()), *seen, None])
        classes = {name: at for at, name in enumerate(names)}
        self._truth, self._given = (
            np.array([classes[cell[side]] for cell in self.cells], np.intp) for side in (0, 1)
        )
        self.is_right = self._truth == self._given
        """Of each cell."""
        self._are_fixed = labels is not None
        self._averaged = np.array(
            [name in labels if labels else name is not None for name in names]
        )

    def counts(self, runs: NDArray[np.intp]) -> NDArray[np.intp]:
        """How many of these runs are in each cell."""
        return np.bincount(self.cell_of[runs], minlength=len(self.cells))

    def score(self, runs: NDArray[np.intp], name: ClassScore) -> float:
        """Without fixed labels, the average is over the classes that these runs have."""
        return self._score(self._truth, self._given, self.counts(runs), name)

    def difference(
        self,
        old: NDArray[np.intp],
        new: NDArray[np.intp],
        clusters: NDArray[np.intp],
        name: ClassScore,
        alpha: float,
    ) -> tuple[Interval, float]:
        """The interval and standard error of the new runs' score less the old ones'.

        They come from random weights on whole clusters (a Bayesian bootstrap). Each class also
        has one made-up example that is lost and one that is won, since a rare class that happened
        not to change would otherwise seem certain. The runs' first axis is the examples.
        """
        of_run = np.broadcast_to(clusters.reshape(-1, *[1] * (old.ndim - 1)), old.shape)[old >= 0]
        cells = [self.cell_of[side[side >= 0]] for side in (old, new)]
        right = np.unique(self._truth[cells[0]])
        if self._are_fixed:
            right = np.union1d(right, np.flatnonzero(self._averaged))
        wrong = np.roll(right, 1) if right.size > 1 else np.full(1, self._averaged.size - 1)
        truth = np.concatenate([self._truth, right, right])
        given = np.concatenate([self._given, right, wrong])
        # Accuracy has no rare class to fear, so it takes a fixed share of made-up examples.
        made_up = 2 / right.size if name == "accuracy" else max(1, 2 / right.size)
        weight = float(np.square(np.bincount(of_run)).sum() / of_run.size)
        rng, units = np.random.default_rng(0), int(clusters.max()) + 1

        def draw() -> float:
            weights = rng.standard_exponential(units)[of_run]
            lost, won = weight * rng.standard_gamma(made_up, (2, right.size))
            before, after = (
                np.concatenate([np.bincount(side, weights, len(self.cells)), *extra])
                for side, extra in zip(cells, [(lost, won), (won, lost)], strict=True)
            )
            return self._score(truth, given, after, name) - self._score(truth, given, before, name)

        draws = np.array([draw() for _ in range(resamples_for(alpha))])
        low, high = np.quantile(draws, [alpha / 2, 1 - alpha / 2]).tolist()
        # The made-up examples pull the draws towards 0.
        seen = self.score(new[new >= 0], name) - self.score(old[old >= 0], name)
        return (min(low, seen), max(high, seen)), float(draws.std(ddof=1))

    def _score(
        self,
        truth: NDArray[np.intp],
        given: NDArray[np.intp],
        counts: NDArray[Any],
        name: ClassScore,
    ) -> float:
        size = self._averaged.size
        hits = np.bincount(truth, counts * (truth == given), size)
        if name == "accuracy":
            return float(hits.sum() / counts.sum())
        truths, answers = np.bincount(truth, counts, size), np.bincount(given, counts, size)
        below = {"precision": answers, "recall": truths}.get(name, (truths + answers) / 2)
        averaged = self._averaged if self._are_fixed else self._averaged & (truths + answers > 0)
        return float((hits / np.maximum(below, 1e-12))[averaged].sum() / averaged.sum())
