"""Measures each metric's difference, and judges a family of them together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from evalbook.analysis.pairing import PairedScores, SideScores
from evalbook.analysis.results import Floats, Indices, example_means
from evalbook.rows.experiments import Direction
from evalbook.stats.means import (
    SIGNED_RANKS,
    Clusters,
    PairedTest,
    detectable_effect,
    differences,
    exchange_test,
    lowest_mean,
    mean_difference,
    paired_test,
    signed_rank_test,
)
from evalbook.stats.tests import Interval, holm, least_p

Verdict: TypeAlias = Literal["better", "worse", "inconclusive", "incomplete"]
Gap: TypeAlias = Literal[
    "baseline_lacks",
    "candidate_lacks",
    "baseline_unscored",
    "candidate_unscored",
    "shares_differ",
    "scored_unlike",
    "untestable",
]
Test: TypeAlias = Callable[[Floats, Floats, Indices], PairedTest | None]
"""Takes both sides' runs, and the pairs that they belong to."""
Moves: TypeAlias = dict[str, dict[str, tuple[int, int]]]
Key = TypeVar("Key")

_UNSCORED_LEVEL = 0.01


@dataclass(frozen=True, kw_only=True)
class Labels:
    """What people's labels say of a metric's difference."""

    name: str
    n: int
    """The labelled pairs of different outputs or, unless `is_paired`, each side's fewest labels."""
    difference: float
    """An estimate of what people would find on all examples."""
    interval: Interval
    p_value: float
    verdict: Verdict
    decides: bool
    """Whether they are enough. The metric's own `verdict` then follows them."""
    evaluators_verdict: Verdict
    is_paired: bool
    more_needed: int | None
    """How many more pairs it takes for them to decide, or about how many to tell."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How one metric moved, over the `n` examples that have a score on both sides."""

    verdict: Verdict
    direction: Direction
    n: int = 0
    units: int = 0
    """How many are independent: `n`, or the number of clusters."""
    baseline_n: int | None = None
    """Set for live traffic: the baseline's sessions with a score. `n` is then the candidate's."""
    baseline: float | None = None
    candidate: float | None = None
    difference: float | None = None
    """Candidate minus baseline, whatever the direction."""
    interval: Interval | None = None
    p_value: float | None = None
    adjusted_p_value: float | None = None
    """Allows for the other tests that were made. It decides, by being at most `level`."""
    level: float | None = None
    method: str | None = None
    improved: int = 0
    regressed: int = 0
    unscored: int = 0
    """The paired examples that are left out, for want of a score on a side."""
    detectable: float | None = None
    """The smallest effect that this many examples find 80% of the time."""
    examples_needed: int | None = None
    """When inconclusive, about how many it would take to find the observed effect."""
    too_small: bool = False
    """So few examples differ that no outcome could have been significant."""
    too_few_clusters: bool = False
    """The examples show a clear loss, which their clusters are too few to confirm or rule out."""
    possible_loss: float | None = None
    """The largest loss that is not ruled out, which a margin is held against. `None` if any."""
    gap: Gap | None = None
    """Why the scores are no fair sample."""
    where_both_succeeded: "Difference | None" = None
    """Set when a task failed in the baseline alone, which may hide a loss."""
    labels: Labels | None = None
    """Set when people have labelled runs of both sides."""
    confusion: Moves | None = field(default=None, compare=False, repr=False)
    """For a `classification`: by expected class and answer, the two sides' counts of runs."""


@dataclass(frozen=True, slots=True)
class Measured:
    """A difference that waits for its family to be judged."""

    difference: Difference
    test: PairedTest | None
    loss_by_example: float = 1
    """The p-value of a loss, were the examples of a cluster independent."""


def test_runs(
    scores: PairedScores,
    old: Floats,
    new: Floats,
    clusters: Clusters,
    alpha: float,
    *,
    favours_losses: bool = False,
) -> PairedTest:
    """The test that suits these runs. Each example has a row, with a score on both sides."""
    sign = scores.sign if favours_losses else 0
    test = paired_test(example_means(old), example_means(new), alpha, clusters, sign)
    # A mean of few runs is skewed otherwise than one of many, which misleads the t test.
    if ((~np.isnan(old)).sum(axis=1) != (~np.isnan(new)).sum(axis=1)).any():
        test = replace(test, p_value=max(test.p_value, exchange_test(old, new)))
    return _with_ranks(test, old, new, clusters, alpha) if scores.is_skewed else test


def _with_ranks(
    test: PairedTest, old: Floats, new: Floats, clusters: Clusters, alpha: float
) -> PairedTest:
    """Ranks find a rise that outliers hide from the mean, and the mean finds new outliers."""
    width = min(old.shape[1], new.shape[1])
    each = example_means(differences(old[:, :width], new[:, :width]))
    rise, by_ranks = signed_rank_test(np.nan_to_num(each), clusters)
    is_reversed = rise * test.difference < 0
    # Against the mean, ranks may only show a loss, and only while the mean proves no gain.
    if by_ranks < test.p_value and (not is_reversed or (rise > 0 and test.p_value > alpha)):
        test = replace(test, p_value=by_ranks, method=SIGNED_RANKS, is_reversed=is_reversed)
    # Two tests are two chances, but the floor is the same for both.
    is_at_floor = test.p_value <= test.least_p
    return replace(test, p_value=test.least_p if is_at_floor else min(1.0, 2 * test.p_value))


def possible_loss(
    scores: PairedScores, pairs: Indices, clusters: Clusters, alpha: float
) -> float | None:
    """The largest loss that these pairs do not rule out. `None` if the scores have no range."""
    old, new = scores.baseline.mean[pairs], _with_extra_skips_as_worst(scores, pairs)
    both = ~np.isnan(old + new)
    if not both.any() or not (span := scores.span):
        return None
    if not scores.has_range and least_p(int(both.sum())) > alpha:  # So few show no range.
        return None
    skips = np.nansum((scores.candidate.unscored - scores.baseline.unscored)[pairs])
    if scores.is_skewed and skips > 0:  # With no ceiling, the worst that was seen is no bound.
        return None
    gains = scores.sign * differences(old[both], new[both])
    span = max(span, -float(gains.min()))
    return -lowest_mean(gains, span, alpha, None if clusters is None else clusters[both])


def _with_extra_skips_as_worst(scores: PairedScores, pairs: Indices) -> Floats:
    """The candidate's means. What it left unscored beyond the baseline's number could be lost."""
    old, new = scores.baseline, scores.candidate
    more, means = np.nan_to_num((new.unscored - old.unscored)[pairs]), new.mean[pairs]
    if more.sum() <= 0:
        return means
    share = np.maximum(more, 0) * more.sum() / more[more > 0].sum()
    rest = np.where(np.isnan(means), old.mean[pairs], means)
    return np.where(share > 0, share * scores.worst + (1 - share) * rest, means)


def where_both_succeeded(scores: PairedScores) -> PairedScores:
    def successes(side: SideScores) -> SideScores:
        return replace(side, runs=side.successes, mean=example_means(side.successes))

    return replace(
        scores, baseline=successes(scores.baseline), candidate=successes(scores.candidate)
    )


def measure(scores: PairedScores, pairs: Indices, test: Test) -> Measured:
    old, new = scores.baseline.mean[pairs], scores.candidate.mean[pairs]
    both = ~np.isnan(old) & ~np.isnan(new)
    found = Difference(
        verdict="incomplete", direction=scores.direction, unscored=int((~both).sum())
    )
    if not both.any():
        lacking: Gap = "baseline_lacks" if np.isnan(old).all() else "candidate_lacks"
        return Measured(replace(found, gap=lacking), None)
    old, new, scored = old[both], new[both], pairs[both]
    each = differences(old, new)
    result = test(scores.baseline.runs[scored], scores.candidate.runs[scored], scored)
    found = replace(
        found,
        n=old.size,
        units=result.units if result else old.size,
        baseline=float(old.mean()),
        candidate=float(new.mean()),
        difference=mean_difference(each),
        interval=result.interval if result else None,
        p_value=result.p_value if result else None,
        method=result.method if result else None,
        improved=int((each * scores.sign > 0).sum()),
        regressed=int((each * scores.sign < 0).sum()),
        gap=_unscored_gap(scores, pairs) if result else "untestable",
    )
    if found.units < found.n and scores.sign * each.sum() < 0:
        return Measured(found, result, paired_test(old, new, _UNSCORED_LEVEL).p_value)
    return Measured(found, result)


def with_possible_loss(measured: Measured, loss: float | None) -> Measured:
    """It is never less than the interval shows."""
    found = measured.difference
    if loss is not None and found.interval:
        loss = max(loss, *(-gain(found, end) for end in found.interval))
    return replace(measured, difference=replace(found, possible_loss=loss))


def judge(
    family: Mapping[Key, Measured],
    level: float,
    shares: int | None = None,
    level_of_gains: float | None = None,
) -> dict[Key, Difference]:
    """Holm's correction at `level`, or an equal split among `shares` that was fixed beforehand."""
    tests = {key: each.test for key, each in family.items() if each.test}
    able = {key: test.p_value for key, test in tests.items() if test.least_p <= level}
    p_values = list(able.values())
    corrected = [min(1.0, p * shares) for p in p_values] if shares else holm(p_values)
    adjusted = dict(zip(able, corrected, strict=True))
    judged = {key: each.difference for key, each in family.items()}
    for key, test in tests.items():
        found, p_value = judged[key], adjusted.get(key, test.p_value)
        lead, first_level = gain(found, test.lead), level / max(1, len(able))
        own_level = level_of_gains if level_of_gains and lead > 0 else level
        verdict = _verdict(lead if p_value <= own_level else 0, found.gap)
        is_out_of_reach = verdict != "worse" and least_p(test.units) > first_level
        found = replace(
            found,
            verdict=verdict,
            adjusted_p_value=p_value,
            level=own_level,
            too_small=test.least_p > own_level,
            too_few_clusters=is_out_of_reach and family[key].loss_by_example <= first_level,
        )
        judged[key] = _with_power(found, test, first_level)
    return judged


def allowing_for_outage(found: Difference, among_successes: Difference) -> Difference:
    verdict = "worse" if among_successes.verdict == "worse" else found.verdict
    return replace(found, verdict=verdict, where_both_succeeded=among_successes)


def hidden_loss(found: Difference) -> Difference | None:
    """The difference among the successes, if only that shows the loss."""
    hidden, p_value = found.where_both_succeeded, found.adjusted_p_value
    is_plain = p_value is not None and p_value <= (found.level or 0)
    is_plain = is_plain and gain(found, found.difference or 0) < 0
    if found.labels and found.labels.decides:
        is_plain = found.labels.verdict == "worse"
    return hidden if hidden and hidden.verdict == "worse" and not is_plain else None


def gain(found: Difference, value: float) -> float:
    """A difference, signed so that more is better."""
    return -value if found.direction == "minimize" else value


def _verdict(significant_gain: float, gap: Gap | None) -> Verdict:
    if significant_gain < 0:
        return "worse"
    if gap:
        return "incomplete"
    return "better" if significant_gain > 0 else "inconclusive"


def _with_power(found: Difference, test: PairedTest, level: float) -> Difference:
    if not test.standard_error or (test.units < found.n and least_p(test.units) > level):
        return found
    needed = examples_needed(test, found.n, level) if found.verdict == "inconclusive" else None
    return replace(found, detectable=detectable_effect(test, level), examples_needed=needed)


def examples_needed(test: PairedTest, examples: int, level: float) -> int | None:
    """About how many it would take to find the observed effect."""
    by_spread = detectable_effect(replace(test, step=0), level)
    # A mean that is 0 but for rounding would ask for an astronomical number.
    if (seen := abs(test.difference)) <= by_spread * 1e-6:
        return None
    factor = max((by_spread / seen) ** 2, detectable_effect(test, level) / seen)
    return max(examples + 1, math.ceil(examples * factor))


def _unscored_gap(scores: PairedScores, pairs: Indices) -> Gap | None:
    old, new = scores.baseline.unscored[pairs], scores.candidate.unscored[pairs]
    both = ~np.isnan(old) & ~np.isnan(new)
    if (old[both] == new[both]).all():
        return None
    test = paired_test(old[both], new[both], _UNSCORED_LEVEL)
    if test.p_value >= _UNSCORED_LEVEL:
        return None
    return "candidate_unscored" if test.difference > 0 else "baseline_unscored"
