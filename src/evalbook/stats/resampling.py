"""Tests and intervals for a statistic of all the outputs, such as macro-F1, by resampling."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.intervals import Interval
from evalbook.stats.means import ROUNDING
from evalbook.stats.tests import least_p

Numbers: TypeAlias = NDArray[np.intp]
Statistic: TypeAlias = Callable[[Numbers], float]
"""Of an array of runs' numbers, whose first axis is the examples. NaN where it has no value."""

SWAP_TEST = "swap test"

_LEAST_SWAPS, _MOST_SWAPS = 999, 19_999
_ENOUGH_AS_LARGE = 50
_RESAMPLES = 500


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
