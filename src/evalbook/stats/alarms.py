"""Watches an endless stream of scores for a fall and then for a recovery, by betting.

Each block of scores adds a little fresh wealth to the bet that the mean is below a floor, so that
a late fall is seen soon. All that is ever added sums to 1, so a stream whose mean stays at the
floor or above ever reaches a wealth of 1/a with a chance of at most a.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from evalbook.stats.betting import STAKES
from evalbook.stats.means import Values
from evalbook.stats.tests import wilson
from evalbook.stats.unpaired import mean_bounds

_BLOCK = 50
_REMEMBERED = 2000
_NEARLY, _NEAREST = 0.25, 0.025


@dataclass(slots=True)
class Fall:
    """What has been seen since the scores fell."""

    since: int
    total: float
    count: int
    ceiling: float = 1
    """The lowest that the mean's upper bound has been."""

    @property
    def mean(self) -> float:
        return self.total / self.count


@dataclass(slots=True)
class Watch:
    """Scores run from 0 for the worst to 1 for the best, and the margin is on that scale."""

    usual: float = 0
    """The reference's mean."""
    floor: float = 0
    """Its lower bound, less the margin."""
    margin: float = 0
    alpha: float = 0.05
    """Half is for the floor, and half for the bets."""
    bets: int = 0
    wealth: list[float] = field(default_factory=lambda: [0.0] * len(STAKES))
    recent: list[tuple[int, float]] = field(default_factory=list)
    """The last times and scores, from which a fall is dated."""
    fall: Fall | None = None

    def aim(self, reference: Values, margin: float, alpha: float) -> None:
        self.usual, self.margin, self.alpha = float(reference.mean()), margin, alpha
        self.floor = max(0.0, mean_bounds(reference, (0, 1), alpha)[0] - margin)

    def count(self, time: int, score: float) -> bool:
        """Whether this score shows a fall or, after one, a recovery."""
        block, place = divmod(self.bets, _BLOCK)
        fresh = 0 if place else 1 / ((block + 1) * (block + 2))
        if fall := self.fall:
            if not place:
                fall.ceiling = min(fall.ceiling, wilson(fall.total, fall.count)[1])
            lead = score - self._recovered(fall)
            fall.total, fall.count = fall.total + score, fall.count + 1
        else:
            lead = self.floor - score
            self.recent.append((time, score))
            if not place:
                del self.recent[:-_REMEMBERED]
        held = zip(self.wealth, STAKES, strict=True)
        self.wealth = [(amount + fresh) * (1 + stake * lead) for amount, stake in held]
        self.bets += 1
        if sum(self.wealth) / len(STAKES) < 2 / self.alpha:
            return False
        self.begin(None if fall else self._dated())
        return True

    def begin(self, fall: Fall | None) -> None:
        """Bet anew: on a recovery from this fall or, without one, on a fall."""
        self.fall, self.bets, self.wealth, self.recent = fall, 0, [0.0] * len(STAKES), []

    def _recovered(self, fall: Fall) -> float:
        """The mean to beat: above where it fell to, and nearly back.

        To beat the floor itself would take many thousands of scores, as it lies so near the usual.
        """
        wanted = max(0.0, self.usual - self.margin)
        nearly = wanted - max(_NEAREST, _NEARLY * math.sqrt(wanted * (1 - wanted)))
        return min(self.floor, max(fall.ceiling, nearly))

    def _dated(self) -> Fall:
        """The likeliest start is that of the last stretch which lies most clearly below."""
        times, scores = zip(*self.recent[::-1], strict=True)
        totals, counts = np.cumsum(scores), np.arange(1, len(scores) + 1)
        last = int(np.argmax((counts * self.usual - totals) / np.sqrt(counts)))
        return Fall(min(times[: last + 1]), float(totals[last]), last + 1)
