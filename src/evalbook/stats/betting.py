"""Tests that stay valid however often one looks, by betting on each next difference.

Against equal systems no bet gains on average, so wealth that starts at 1 ever reaches 1/a with a
chance of at most a (Waudby-Smith and Ramdas, arXiv 2010.09686). Differences are scaled to [-1, 1].
"""

import math
from typing import NamedTuple

import numpy as np

from evalbook.stats.intervals import edge
from evalbook.stats.means import Clusters, PairedTest, Values, by_cluster, differences
from evalbook.stats.tests import least_p

# Small stakes find small gaps and large stakes find large ones soon. Wealth is their average.
STAKES = (0.05, 0.1, 0.2, 0.4, 0.8)
SHARE_OF_ALPHA = 0.2
"""What the bets may spend. A run that reaches its end still gets the usual test."""


class Wealth(NamedTuple):
    """Of betting that the differences are positive."""

    goal: float
    by_stake: tuple[float, ...] = (1.0,) * len(STAKES)
    has_won: bool = False

    def after(self, difference: float) -> "Wealth":
        if self.has_won or not difference:
            return self
        held = tuple(
            amount * (1 + stake * difference)
            for amount, stake in zip(self.by_stake, STAKES, strict=True)
        )
        return Wealth(self.goal, held, sum(held) / len(held) >= self.goal)


def sequential_test(
    baseline: Values,
    candidate: Values,
    span: float,
    alpha: float,
    clusters: Clusters = None,
    largest: int = 1,
) -> PairedTest:
    """The betting test and its confidence sequence, for scores in a range as wide as `span`.

    A cluster is one bet, in proportion to its size against the `largest`.
    """
    each = differences(baseline, candidate)
    (sums, sizes), mean = by_cluster(each, clusters), float(each.mean())
    scaled, shares = sums / span / largest, sizes / largest
    p_value = min(1.0, 2 * math.exp(-_peak_log_wealth(scaled if mean > 0 else -scaled)))
    ends = [sign * span * _lowest_mean(sign * scaled, shares, alpha) for sign in (1, -1)]
    least = least_p(int(np.count_nonzero(sums)))
    return PairedTest(mean, (min(ends), max(ends)), p_value, 0.0, sums.size, least, "betting")


def _lowest_mean(scaled: Values, shares: Values, alpha: float) -> float:
    def stands(mean: float) -> bool:
        # The divisor keeps every loss within the stake.
        return _peak_log_wealth((scaled - shares * mean) / (1 + mean)) < math.log(2 / alpha)

    return edge(stands, 1, -1)


def _peak_log_wealth(scaled: Values) -> float:
    paths = np.log1p(np.outer(STAKES, scaled)).cumsum(axis=1)
    return float(np.logaddexp.reduce(paths, axis=0).max()) - math.log(len(STAKES))
