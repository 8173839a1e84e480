"""Estimates of the difference between two samples that share no units, such as two weeks."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.means import ROUNDING, PairedTest, Values, is_binary, lowest_mean
from evalbook.stats.tests import Interval, t_test

FISHER, PERMUTATION = "Fisher's exact", "permutation"

_LEAST_DRAWS, _MOST_DRAWS = 1999, 199_999
_ENOUGH_AS_FAR = 50
_MOST_LEVELS = 32
_TIE = 1e-7


class Sample(NamedTuple):
    """A value for each unit in each stratum. Both sides have the same strata, numbered from 0."""

    values: Values
    strata: NDArray[np.intp]
    units: NDArray[np.intp]
    """A unit that appears in several strata has one number in all."""

    def by_stratum(self) -> list[Values]:
        ends = np.cumsum(np.bincount(self.strata))[:-1]
        return np.split(self.values[np.argsort(self.strata, kind="stable")], ends)

    def mean(self, mix: Values) -> float:
        return float(mix @ (np.bincount(self.strata, self.values) / np.bincount(self.strata)))

    @property
    def mix(self) -> Values:
        """Each stratum's share."""
        return np.bincount(self.strata) / self.strata.size


def unpaired_test(old: Sample, new: Sample, alpha: float, level: float) -> PairedTest:
    """The new mean less the old, both at the old mix. The p-value is exact enough for `level`.

    Units are shuffled between the sides, within strata. A t test alone is misled by a small side
    of skewed scores, and shuffles alone by a small side that is noisier, so both must agree.
    """
    pooled = np.concatenate([old.values, new.values])
    rounding = ROUNDING * float(np.abs(pooled).max())
    difference = new.mean(old.mix) - old.mean(old.mix)
    difference = difference if abs(difference) > rounding else 0.0
    error = math.hypot(*(_error(side, old.mix, side.units) for side in (old, new)))
    fewest, units = sorted(np.unique(side.units).size for side in (old, new))
    is_plain = is_binary(pooled) and old.mix.size == 1
    varies = np.ptp(pooled) > rounding
    least = min(1.0, _chance_of_one_split(fewest, units)) if varies else 1.0
    if not difference:
        p_value = 1.0
    elif is_plain:
        passes = int(old.values.sum()), int(new.values.sum())
        p_value = shares_test(passes, (old.values.size, new.values.size))
    else:
        by_t = t_test(difference, error, max(1, fewest - 1)) if error > rounding else 0
        p_value = max(least, by_t, _shuffle_test(old, new, level))
    low, high = float(pooled.min()), float(pooled.max())
    # Means of 0/1 scores could be either, even where only one end was seen.
    is_share = 0 <= low <= high <= 1 and (low == 0 or high == 1)
    bounds = (0, 1) if is_share else (low, high)
    interval = difference_interval(old, new, bounds, alpha) if varies or is_share else None
    method = FISHER if is_plain else PERMUTATION
    error = error if error > rounding else 0.0
    return PairedTest(
        difference, interval, p_value, error, np.unique(new.units).size, least, method
    )


def difference_interval(old: Sample, new: Sample, bounds: Interval, alpha: float) -> Interval:
    """Allows for values within `bounds` that are too rare to have been seen.

    Each mean's own interval is added in squares, so on 0/1 values this is Newcombe's.
    """
    mix, reaches = old.mix, []
    for side in (old, new):
        ends = [np.subtract(mean_bounds(v, bounds, alpha), v.mean()) for v in side.by_stratum()]
        alone = _error(side, mix, np.arange(side.values.size))
        widening = max(1, _error(side, mix, side.units) / alone) if alone else 1
        reaches.append(widening * np.sqrt(np.square(mix) @ np.square(ends)))
    down, up = np.hypot(reaches[1], reaches[0][::-1]).tolist()
    difference = new.mean(mix) - old.mean(mix)
    return difference - down, difference + up


def mean_bounds(values: Values, bounds: Interval, alpha: float) -> Interval:
    """The score interval of a mean of values within `bounds`. On 0/1 values it is Wilson's."""
    low, high = bounds
    return (
        high + lowest_mean(values - high, high - low, alpha),
        low - lowest_mean(low - values, high - low, alpha),
    )


def ranked(old: Sample, new: Sample) -> tuple[Sample, Sample]:
    """With each value's rank among both sides' in its place."""
    pooled = np.concatenate([old.values, new.values])
    _, numbers, counts = np.unique(pooled, return_inverse=True, return_counts=True)
    before, after = np.split((np.cumsum(counts) - counts / 2)[numbers], [old.values.size])
    return old._replace(values=before), new._replace(values=after)


def shares_test(counts: tuple[int, int], sizes: tuple[int, int]) -> float:
    """Fisher's two-sided p-value for two shares, each a count out of a size."""
    from scipy.special import gammaln  # Far quicker to import than the whole of scipy.stats.

    least = max(0, sum(counts) - sizes[1])
    first = np.arange(least, min(sum(counts), sizes[0]) + 1)
    cells = [first, sizes[0] - first, sum(counts) - first, sizes[1] - sum(counts) + first]
    logs = -gammaln(np.add(cells, 1)).sum(axis=0)
    chances = np.exp(logs - logs.max())
    return float(chances[logs <= logs[counts[0] - least] + _TIE].sum() / chances.sum())


def _error(side: Sample, mix: Values, units: NDArray[np.intp]) -> float:
    """The standard error of the side's mean, where only different `units` are independent."""
    sizes = np.bincount(side.strata)
    means, weights = np.bincount(side.strata, side.values) / sizes, mix / sizes
    weights *= np.sqrt(sizes / np.maximum(1, sizes - 1))
    pulls = (side.values - means[side.strata]) * weights[side.strata]
    return float(np.linalg.norm(np.bincount(units, pulls)))


def _chance_of_one_split(first: int, second: int) -> float:
    ways = math.lgamma(first + second + 1) - math.lgamma(first + 1) - math.lgamma(second + 1)
    return math.exp(-ways) * (2 if first == second else 1)


def _shuffle_test(old: Sample, new: Sample, level: float) -> float:
    """Twice the smaller tail. Only a p-value that is small takes more than the fewest draws."""
    rng, most = np.random.default_rng(0), min(_MOST_DRAWS, max(10 * _LEAST_DRAWS, 8 / level))
    strata = [
        (share * (1 / before.size + 1 / after.size), after.size, *_levels(before, after))
        for share, before, after in zip(old.mix, old.by_stratum(), new.by_stratum(), strict=True)
    ]
    slack = ROUNDING * sum(weight * size * np.abs(at).max() for weight, size, at, *_ in strata)
    tails, done = np.zeros(2), 0
    while done < most and tails.min() < _ENOUGH_AS_FAR:
        gaps = sum(
            weight * (rng.multivariate_hypergeometric(pool, size, _LEAST_DRAWS) - seen) @ levels
            for weight, size, levels, pool, seen in strata
        )
        tails += np.sum(gaps <= slack), np.sum(gaps >= -slack)
        done += _LEAST_DRAWS
    return min(1.0, 2 * (1 + float(tails.min())) / (1 + done))


def _levels(old: Values, new: Values) -> tuple[Values, NDArray[np.intp], NDArray[np.intp]]:
    """The distinct values, and how often both sides and the new side have each.

    A shuffle then costs the same for any number of units. Many values are pooled into bands, by
    rank and by size, which takes no account of the sides and so leaves the test exact.
    """
    pooled = np.concatenate([old, new])
    distinct, numbers = np.unique(pooled, return_inverse=True)
    if distinct.size > _MOST_LEVELS:
        steps = np.linspace(0, 1, _MOST_LEVELS // 2)
        cuts = np.union1d(np.quantile(pooled, steps), distinct[0] + steps * np.ptp(pooled))
        numbers = np.unique(np.searchsorted(cuts, pooled), return_inverse=True)[1]
    counts = np.bincount(numbers)
    seen = np.bincount(numbers[old.size :], minlength=counts.size)
    return np.bincount(numbers, pooled) / counts, counts, seen
