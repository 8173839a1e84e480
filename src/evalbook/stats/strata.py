"""A mean from a few labels, each weighted by the true share of its stratum.

So it does no harm that people label some strata more than others. A stratum with no label may
have any value in the range.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.means import POWER, Clusters, Values, by_cluster
from evalbook.stats.tests import Interval, normal_quantile, student, t_test, wilson

KNOWN = -1
"""The stratum of values that need no label."""


class Estimate(NamedTuple):
    value: float
    error: float
    freedom: float
    below: float = 0
    """How much lower the value would be if the strata with no label were at their lowest."""
    above: float = 0

    def interval(self, alpha: float) -> Interval:
        low, high = student(self.value, self.error, self.freedom, alpha)
        return low - self.below, high + self.above

    @property
    def p_value(self) -> float:
        """Against 0."""
        sure = max(self.value - self.below, -self.value - self.above)
        return t_test(sure, self.error, self.freedom) if sure > 0 and self.error else 1.0

    def less(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate."""
        return Estimate(
            self.value - other.value,
            math.hypot(self.error, other.error),
            min(self.freedom, other.freedom),
            self.below + other.above,
            self.above + other.below,
        )


class Stratified:
    """`labels` has NaN for no label. `guesses` stand for `KNOWN` values and unlabelled strata."""

    def __init__(
        self,
        strata: NDArray[np.intp],
        labels: Values,
        guesses: Values,
        bounds: Interval,
        clusters: Clusters = None,
    ) -> None:
        self._strata, self._guesses, self._bounds = strata, guesses, bounds
        self._clusters, self._is_asked = clusters, strata != KNOWN
        self._labels = np.where(self._is_asked, labels, np.nan)
        self.is_labelled = ~np.isnan(self._labels)
        own, given = strata[self.is_labelled], labels[self.is_labelled]
        self._shares = np.bincount(strata[self._is_asked], minlength=1) / strata.size
        self._counts, sums, squares = (
            np.bincount(own, weights, self._shares.size) for weights in (None, given, given**2)
        )
        self._means = sums / np.maximum(self._counts, 1)
        # Half a made-up label at each end of the range, or a few that agree would seem certain.
        ends, padded = np.array(bounds, float), self._counts + 1
        self._variances = (squares + np.square(ends).mean()) / padded
        self._variances -= np.square((sums + ends.mean()) / padded)

    @property
    def unlabelled(self) -> int:
        return int((self._is_asked & ~self.is_labelled).sum())

    def estimate(self) -> Estimate:
        fitted, (low, high) = self._fitted(), self._bounds
        unseen = self._guesses[self._is_asked & (self._counts[self._strata] == 0)]
        below, above = ((unseen - low).sum() / fitted.size, (high - unseen).sum() / fitted.size)
        units = fitted.size if self._clusters is None else np.unique(self._clusters).size
        error = math.sqrt(sum(self._variance()))
        return Estimate(float(fitted.mean()), error, max(1, units - 1), float(below), float(above))

    def unseen_loss(self, alpha: float) -> float:
        """How far a loss that is too rare to have been labelled could lower the mean."""
        reach = (self._bounds[1] - self._bounds[0]) / 2
        counts = [(1.0, self._strata.size), *zip(self._shares, self._counts, strict=True)]
        return reach * max(float(share) * wilson(0, int(k), alpha)[1] for share, k in counts if k)

    def labels_needed(self, level: float) -> int | None:
        """About how many more would show that the mean is not 0. `None` if no number would."""
        found, (of_examples, of_labels) = self.estimate(), self._variance()
        z = normal_quantile(1 - level / 2) + normal_quantile(POWER)
        if (room := (found.value / z) ** 2 - of_examples) <= 0:
            return None
        more = math.ceil(self.is_labelled.sum() * (of_labels / room - 1))
        return max(1, more) if more <= self.unlabelled else None

    def next_to_label(self, count: int, ranks: NDArray[np.uint64]) -> list[int]:
        """The places whose labels would narrow the interval most. Low `ranks` come first."""
        order = np.argsort(ranks, kind="stable")
        order = order[(self._is_asked & ~self.is_labelled)[order]]
        counts = self._counts.astype(float)
        waiting = [order[self._strata[order] == at][:count].tolist() for at in range(counts.size)]
        chosen: list[int] = []
        while len(chosen) < count and any(waiting):
            gains = self._shares**2 * self._variances / np.maximum(counts * (counts + 1), 1e-12)
            best = max((at for at, left in enumerate(waiting) if left), key=gains.__getitem__)
            chosen.append(waiting[best].pop(0))
            counts[best] += 1
        return sorted(chosen, key=lambda place: int(ranks[place]) % 2**32)  # It hides the strata.

    def _fitted(self) -> Values:
        has_labels = self._is_asked & (self._counts[self._strata] > 0)
        return np.where(has_labels, self._means[self._strata], self._guesses)

    def _variance(self) -> tuple[float, float]:
        """What comes from which examples were drawn, and from which of them were labelled."""
        fitted, weights = self._fitted(), self._shares / np.maximum(self._counts, 1)
        between = (fitted - fitted.mean()) / fitted.size
        of_examples = float(np.square(between).sum())
        if self._clusters is not None:  # The parts of one cluster err together.
            parts = between + weights[self._strata] * np.nan_to_num(self._labels - fitted)
            sums, _ = by_cluster(parts, self._clusters)
            together = np.square(sums).sum() * sums.size / max(1, sums.size - 1)
            of_examples += max(0.0, float(together - np.square(parts).sum()))
        return of_examples, float(
            (self._shares * weights * self._variances)[self._counts > 0].sum()
        )
