"""Tests and races that stay valid however often one looks, by betting on each next difference.

Against equal systems no bet gains on average, so wealth that starts at 1 ever reaches 1/a with a
chance of at most a (Waudby-Smith and Ramdas, arXiv 2010.09686). Differences are scaled to [-1, 1].

For each ordered pair there is the wealth of betting that one beats the other by more than the
margin. Against the best system none of these bets gains on average, so the mean of its rivals'
wealths ever reaches 5/alpha with a chance of at most alpha/5.
"""

import math
from typing import NamedTuple

import numpy as np

from evalbook.stats.means import Clusters, PairedTest, Values, by_cluster, differences
from evalbook.stats.tests import edge, least_p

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


class Race:
    """Scores run from 0 for the worst to 1 for the best, and the margin is on that scale."""

    def __init__(self, systems: int, margin: float, alpha: float) -> None:
        self.live = np.ones(systems, bool)
        self._margin, self._goal = margin, (systems - 1) / (alpha * SHARE_OF_ALPHA)
        self._stakes = np.array(STAKES)[:, None, None]
        # By stake, then by the system that is bet on, then by the one that is bet against.
        self._wealth = np.tile(1 - np.eye(systems), (len(STAKES), 1, 1))

    def count(
        self, with_failures: Values, without_failures: Values, largest: int
    ) -> list[tuple[int, int]]:
        """Bet on one example or cluster. Returns each system that is dropped, and who beat it.

        Both have a row for each system and a column for each example, with NaN for no score. A
        system's failures count against its challenges, but never towards its own defeat. A cluster
        weighs by its size against the `largest`, as it does in the mean that ranks them.
        """
        gaps = with_failures[:, None] - without_failures[None, :]
        known = ~np.isnan(gaps) & (self.live[:, None] & self.live)[:, :, None]
        leads = np.where(known, gaps - self._margin, 0).sum(axis=2)
        bets = leads / largest / (1 + self._margin)
        self._wealth *= 1 + self._stakes * bets
        wealth = self._wealth.mean(axis=0)
        against, dropped = wealth.sum(axis=0) * self.live, []
        for system in np.argsort(-against, kind="stable").tolist():
            if against[system] < self._goal or self.live.sum() < 2:
                break
            self.live[system] = False
            dropped.append((system, int(wealth[:, system].argmax())))
        return dropped
