"""How well one set of labels follows another, and a judge's mean corrected by trusted labels."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.means import Clusters, Values, by_cluster
from evalbook.stats.tests import Interval, normal_quantile

MAX_DENSE_CLASSES = 100
"""Past this, a confusion matrix leaves out its zeros, whose number grows with the square."""

_MOST_STRATA = 5
_RARE = 0.05
_LOOKS_RANDOM = 0.2

Value = TypeVar("Value", bound=Hashable)


class ClassScores(NamedTuple):
    precision: float
    recall: float
    f1: float


class Confusion:
    """Counts of (true class, given class). `None` for the second is no answer, and no class."""

    def __init__(self, pairs: Iterable[tuple[str, str | None]]) -> None:
        self.cells = Counter(pairs)
        self.truths: Counter[str] = Counter()
        self.given: Counter[str] = Counter()
        for (truth, given), count in self.cells.items():
            self.truths[truth] += count
            if given is not None:
                self.given[given] += count
        self.classes = sorted(self.truths.keys() | self.given.keys())
        self.total = self.truths.total()
        self.agreed = sum(self.cells[each, each] for each in self.classes)

    @property
    def accuracy(self) -> float:
        return self.agreed / self.total

    @property
    def kappa(self) -> float | None:
        """Cohen's. `None` when both sides always give one and the same class."""
        chance = sum(count * self.given[each] for each, count in self.truths.items())
        room = self.total**2 - chance
        return (self.agreed * self.total - chance) / room if room else None

    def scores(self, name: str) -> ClassScores:
        """A ratio with nothing below the line is 0."""
        hits, given, truths = self.cells[name, name], self.given[name], self.truths[name]
        return ClassScores(
            hits / (given or 1), hits / (truths or 1), 2 * hits / (given + truths or 1)
        )

    def macro_scores(self, classes: Sequence[str]) -> ClassScores:
        columns = zip(*map(self.scores, classes), strict=True)
        return ClassScores(*(math.fsum(column) / len(classes) for column in columns))

    def matrix(self) -> dict[str, dict[str, int]]:
        """Counts by true class, then by given class."""
        columns = self.classes if len(self.classes) <= MAX_DENSE_CLASSES else []
        rows = {truth: dict.fromkeys(columns, 0) for truth in self.classes}
        for (truth, given), count in self.cells.items():
            if given is not None:
                rows[truth][given] = count
        return rows


def krippendorff_alpha(
    units: Iterable[Sequence[Value]], distances: Callable[[Sequence[Value]], float]
) -> float | None:
    """One less the ratio of the disagreement within units to that among all values.

    A unit holds the values that people gave one thing, and one with a single value says nothing.
    `None` if no two values differ. `distances` adds up over all ordered pairs of values.
    """
    paired = [unit for unit in units if len(unit) > 1]
    values = list(itertools.chain.from_iterable(paired))
    if len(set(values)) < 2 or not (overall := distances(values) / (len(values) - 1)):
        return None
    return 1 - math.fsum(distances(unit) / (len(unit) - 1) for unit in paired) / overall


def nominal_distances(values: Sequence[Hashable]) -> float:
    """How many ordered pairs differ."""
    return len(values) ** 2 - sum(count**2 for count in Counter(values).values())


def interval_distances(values: Sequence[float]) -> float:
    """The sum of the squared differences of all ordered pairs."""
    mean = math.fsum(values) / len(values)
    return 2 * len(values) * math.fsum((each - mean) * (each - mean) for each in values)


def corrected_mean(
    judge: Values,
    human: Values,
    failed: NDArray[np.bool_],
    worst: float,
    alpha: float,
    clusters: Clusters = None,
) -> tuple[float | None, Interval | None]:
    """The mean had people labelled every run. `None` while a common verdict has no label.

    The grids have a row for each example and a column for each repetition, with NaN for no score.
    A failed run needs no judging and counts as `worst`. There is no interval when the labels do
    not vary, since they then say nothing of their own spread.
    """
    judged = ~np.isnan(judge)
    labelled, strata = judged & ~np.isnan(human), score_strata(judge)
    sizes = np.bincount(strata[judged])
    counts = np.bincount(strata[labelled], minlength=sizes.size)
    unseen = float(sizes[counts == 0].sum() / sizes.sum())
    if unseen > _RARE:
        return None, None
    # The shares are each run's part in the estimate's error. Adding up those of an example or a
    # cluster before squaring keeps them from passing for independent evidence.
    span = float(np.nanmax([judge, human]) - np.nanmin([judge, human]))
    if _could_be_random(counts, sizes):
        (mean, shares), variance, unseen = _prediction_powered(judge, human), 0.0, 0.0
    else:
        mean, shares, variance = _stratified(judge, human, strata, span)

    counted = judged | failed
    success = float(judged[counted].mean())
    shares *= success
    shares[counted] += (mean - worst) * (judged[counted] - success) / counted.sum()
    mean = success * mean + (1 - success) * worst

    if labelled.any(axis=1).sum() < 2 or np.ptp(human[labelled]) == 0:
        return mean, None
    variance = success**2 * variance + np.square(by_cluster(shares.sum(axis=1), clusters)[0]).sum()
    # A rare verdict that nobody labelled could be worth anything.
    reach = normal_quantile(1 - alpha / 2) * math.sqrt(variance) + unseen * span
    return mean, (mean - reach, mean + reach)


def score_strata(judge: Values) -> NDArray[np.intp]:
    """A number for each of the judge's scores or, if it gives many, for each range of them."""
    given = np.unique(known := judge[~np.isnan(judge)])
    if given.size > _MOST_STRATA:
        given = np.unique(np.quantile(known, np.arange(1, _MOST_STRATA + 1) / _MOST_STRATA))
    return np.searchsorted(given, judge)


def _could_be_random(counts: NDArray[np.intp], sizes: NDArray[np.intp]) -> bool:
    """Whether the labels fall on the judge's verdicts much as a random sample's would."""
    from scipy.special import chdtrc

    share, used = counts.sum() / sizes.sum(), sizes > 0
    if share == 1 or used.sum() < 2:
        return True
    gaps = np.square(counts - share * sizes)[used] / (sizes[used] * share * (1 - share))
    return bool(chdtrc(used.sum() - 1, gaps.sum()) > _LOOKS_RANDOM)


def _prediction_powered(judge: Values, human: Values) -> tuple[float, Values]:
    """Tuned prediction-powered inference (PPI++, arXiv 2311.01453), for a random sample."""
    labelled, unlabelled = ~np.isnan(judge + human), ~np.isnan(judge) & np.isnan(human)
    weight = _trust(judge[labelled], human[labelled], judge[unlabelled])
    shares, mean = np.zeros(judge.shape), 0.0
    for cells, values in ((labelled, human - weight * judge), (unlabelled, weight * judge)):
        if cells.any():
            mean += (part := float(values[cells].mean()))
            shares[cells] = (values[cells] - part) / cells.sum()
    return mean, shares


def _stratified(
    judge: Values, human: Values, strata: NDArray[np.intp], span: float
) -> tuple[float, Values, float]:
    """Each verdict's labels weigh by its share of all runs, however many of them people chose.

    The last value is the variance of half a made-up label at each end of the range, in each
    stratum. Without it, a few labels that agree would seem certain.
    """
    judged = ~np.isnan(judge)
    fitted, shares, variance = judge.copy(), np.zeros(judge.shape), 0.0
    for stratum in np.unique(strata[judged]):
        inside = judged & (strata == stratum)
        if count := (labelled := inside & ~np.isnan(human)).sum():
            fitted[inside], weight = human[labelled].mean(), inside.sum() / judged.sum() / count
            shares[labelled] = weight * (human - fitted)[labelled]
            variance += (weight * span) ** 2 / 2
    mean = float(fitted[judged].mean())
    shares[judged] += (fitted[judged] - mean) / judged.sum()
    return mean, shares, variance


def _trust(judge: Values, human: Values, others: Values) -> float:
    """The weight on the judge, from 0 to 1, that makes the interval narrowest."""
    everywhere = np.concatenate([judge, others])
    if not others.size or np.ptp(everywhere) == 0:
        return 0.0
    covariance = ((human - human.mean()) * (judge - judge.mean())).mean()
    spread = (1 + judge.size / others.size) * everywhere.var(ddof=1)
    return float(np.clip(covariance / spread, 0, 1))
