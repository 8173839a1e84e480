"""Drops the systems that another has certainly beaten, by betting on each next example.

For each ordered pair there is the wealth of betting that one beats the other by more than the
margin. Against the best system none of these bets gains on average, so the mean of its rivals'
wealths ever reaches 5/alpha with a chance of at most alpha/5.
"""

import numpy as np

from evalbook.stats.betting import SHARE_OF_ALPHA, STAKES
from evalbook.stats.means import Values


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
