"""Estimates from one value for each example: of a mean, and of a paired difference."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.tests import (
    Interval,
    edge,
    least_p,
    normal_quantile,
    sign_test,
    student,
    t_test,
    tango,
    wilson,
    z_test,
)

Values: TypeAlias = NDArray[np.float64]
Clusters: TypeAlias = NDArray[np.intp] | None
"""A number for each example, which those of one cluster share."""

POWER = 0.8
MCNEMAR = "exact McNemar"
SIGNED_RANKS = "signed ranks"
# Averaging the same scores in another order changes the last digits, and that is no difference.
ROUNDING = 1e-12
_FLIPPED_EXACTLY = 12
_LARGEST_SCALE = 1e6  # One huge score must not turn the others' differences into rounding.


@dataclass(frozen=True, slots=True)
class PairedTest:
    """The evidence on candidate minus baseline."""

    difference: float
    interval: Interval | None
    """`None` when every difference is the same, which leaves the spread unknown."""
    p_value: float
    standard_error: float
    units: int
    """The examples, or the clusters."""
    least_p: float
    """The lowest p-value that so few differing units could give."""
    method: str
    is_reversed: bool = False
    """The p-value is for a change in most examples that goes against the mean's."""
    step: float = 0
    """The typical size of a unit's difference, where it has one."""

    @property
    def lead(self) -> float:
        """Its sign is the way that the evidence points."""
        return -self.difference if self.is_reversed else self.difference


def is_binary(values: Values) -> bool:
    """Whether all but NaN are 0 or 1."""
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def by_cluster(values: Values, clusters: Clusters) -> tuple[Values, Values]:
    """Each cluster's sum and size, in the order in which they first appear."""
    if clusters is None:
        return values, np.ones(values.size)
    _, first, numbers = np.unique(clusters, return_index=True, return_inverse=True)
    order = np.argsort(first)
    sums, sizes = np.bincount(numbers, values), np.bincount(numbers)
    return sums[order].astype(float), sizes[order].astype(float)


def mean_interval(
    values: Values, alpha: float = 0.05, clusters: Clusters = None
) -> Interval | None:
    """Wilson's for 0/1 values, else Student's, which needs values that are not all equal."""
    if not values.size:
        return None
    mean, largest = float(values.mean()), max(values.max(), -values.min())
    if clusters is None:
        units, freedom = values.size, values.size - 1.0
        error = float(values.std(ddof=1)) / math.sqrt(units) if units > 1 else 0.0
    else:
        sums, sizes = by_cluster(values, clusters)
        units, (error, freedom) = sums.size, _error_of_mean(sums, sizes)
    varies = error * math.sqrt(values.size) > ROUNDING * largest
    if is_binary(values) and (units == values.size or not varies):
        return wilson(mean * units, units, alpha)
    return student(mean, error, freedom, alpha) if varies else None


def differences(baseline: Values, candidate: Values) -> Values:
    """Beside 0, what is left of a subtraction is as large as the other scores' rounding."""
    raw, sizes = candidate - baseline, np.fmax(np.abs(baseline), np.abs(candidate))
    scale = min(float(np.nanmax(sizes, initial=0)), _LARGEST_SCALE)
    return np.where(np.abs(raw) <= ROUNDING * np.maximum(sizes, scale), 0.0, raw)


def mean_difference(each: Values) -> float:
    """Gains and losses that cancel give 0, and not what rounding leaves of them."""
    mean = float(each.mean())
    return 0.0 if abs(mean) <= ROUNDING * float(np.abs(each).mean()) else mean


def paired_test(
    baseline: Values, candidate: Values, alpha: float, clusters: Clusters = None, sign: int = 0
) -> PairedTest:
    """McNemar's test with Tango's interval for 0/1 values, else the paired t.

    `sign` is that of a gain. Given it, clusters that are too few to show a gain may show a loss.
    """
    each = differences(baseline, candidate)
    n, mean, (sums, sizes) = each.size, mean_difference(each), by_cluster(each, clusters)
    units, moved = sums.size, np.abs(sums).sum()
    least = least_p(int(np.count_nonzero(np.abs(sums) > ROUNDING * moved)))
    if units < n and least_p(units) > alpha and sign * mean < 0:
        least /= 2  # No gain could ever be significant, so a loss has all of alpha.
    error, freedom = _error_of_mean(sums, sizes)
    if error * math.sqrt(n) <= ROUNDING * max(np.abs(baseline).max(), np.abs(candidate).max()):
        error = 0.0

    interval, p_value, method = None, least, "paired t" if units == n else "clustered t"
    if units == n and is_binary(baseline) and is_binary(candidate):
        gains, losses = int((each > 0).sum()), int((each < 0).sum())
        interval, p_value = tango(gains, losses, n, alpha), sign_test(gains, losses)
        method = MCNEMAR
    elif error:
        interval = student(mean, error, freedom, alpha)
        p_value = max(least, t_test(mean, error, freedom))
        if np.ptp(sizes) and least_p(units) <= alpha:
            p_value = max(p_value, sign_flip_test(sums))
    step = float(moved / sizes[sums != 0].sum()) if moved else 0.0
    return PairedTest(mean, interval, p_value, error, units, least, method, step=step)


def sign_flip_test(sums: Values) -> float:
    """How often random signs give as large a total. It holds however unequal the clusters are.

    The largest few take every pattern of signs, and the sum of the rest is close to normal.
    """
    from scipy.special import ndtr

    sizes, totals = np.sort(np.abs(sums))[::-1], np.zeros(1)
    for size in sizes[:_FLIPPED_EXACTLY]:
        totals = np.concatenate([totals + size, totals - size])
    slack = ROUNDING * sizes.sum()
    rest = max(math.sqrt(np.square(sizes[_FLIPPED_EXACTLY:]).sum()), slack / 10)
    return min(1.0, 2 * float(ndtr((totals - abs(sums.sum()) + slack) / rest).mean()))


def exchange_test(baseline: Values, candidate: Values) -> float:
    """The p-value from shuffling each example's runs between the sides, by its normal limit.

    Each has a row for each example, with NaN for no run. On 0/1 scores this is the test of
    Cochran, Mantel and Haenszel. Unlike the t test, it holds when one side has more runs.
    """
    before, after = ((~np.isnan(side)).sum(axis=1) for side in (baseline, candidate))
    spread = np.nanvar(np.hstack([baseline, candidate]), axis=1, ddof=1)
    gap = (np.nanmean(candidate, axis=1) - np.nanmean(baseline, axis=1)).sum()
    return z_test(gap, math.sqrt((spread * (1 / before + 1 / after)).sum()))


def signed_rank_test(each: Values, clusters: Clusters) -> tuple[float, float]:
    """Wilcoxon's sum of signed ranks, and its p-value from flipping whole clusters' signs."""
    _, numbers, counts = np.unique(np.abs(each), return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[numbers] - np.count_nonzero(each == 0)
    sums, _ = by_cluster(np.sign(each) * ranks, clusters)
    p_value = z_test(total := float(sums.sum()), math.sqrt(np.square(sums).sum()))
    return total, p_value


def lowest_mean(gains: Values, span: float, alpha: float, clusters: Clusters = None) -> float:
    """The lowest true mean that these differences leave plausible, if none can be below -`span`.

    It allows for a loss that is too rare to have been seen. This is the score bound under the
    likeliest distribution that has the mean in question, so on 0/1 scores it is Tango's.
    """
    sums, sizes = by_cluster(gains, clusters)
    mean, usual_size = float(gains.mean()), float(np.square(sizes).sum() / gains.size)
    reach = normal_quantile(1 - alpha / 2) ** 2 / gains.size
    counts: NDArray[np.intp] | int = 1
    if clusters is None:  # Most scores take few values.
        (sums, counts), sizes = np.unique(sums, return_counts=True), np.ones(1)

    def is_plausible(true_mean: float) -> bool:
        # The tilt at which the score statistic would be just significant.
        tilt, excess = reach / (mean - true_mean), sums - sizes * true_mean
        if tilt * max(usual_size * (span + true_mean), -excess.min()) >= 1:
            return True
        return bool((counts * excess / (1 + tilt * excess)).sum() <= 0)

    return edge(is_plausible, mean, -span) if mean + span > 1e-3 * span else -span


def detectable_effect(test: PairedTest, level: float) -> float:
    """The smallest true difference that a test at this level finds with a chance of `POWER`."""
    from scipy.special import gammaincinv

    # However little the scores vary, enough units must differ to bring `least_p` down to the level.
    fewest = float(gammaincinv(math.ceil(1 - math.log2(level)), POWER))
    by_spread = (normal_quantile(1 - level / 2) + normal_quantile(POWER)) * test.standard_error
    is_sparse = test.least_p > least_p(test.units) or test.method == MCNEMAR
    return max(by_spread, fewest * test.step / test.units if is_sparse else 0)


def _error_of_mean(sums: Values, sizes: Values) -> tuple[float, float]:
    """The standard error and degrees of freedom of Bell and McCaffrey (CR2).

    With clusters of one size they are the usual ones. A large cluster pulls the mean towards
    itself, which would otherwise hide its own error.
    """
    if sums.size < 2:
        return 0.0, 0.0
    shares = sizes / (n := float(sizes.sum()))
    error = math.sqrt((np.square(sums - shares * sums.sum()) / (1 - shares)).sum()) / n
    pulls = shares**2 / (1 - shares)
    return error, 1 / float(np.square(shares).sum() + pulls.sum() ** 2 - np.square(pulls).sum())
