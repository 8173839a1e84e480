"""Follows a series of experiments, each against one baseline, to find a slow slide."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from evalbook.analysis.comparison import judge_whole, overall
from evalbook.analysis.differences import Difference, Verdict, gain
from evalbook.analysis.display import Reported
from evalbook.analysis.groups import Outlines
from evalbook.analysis.pairing import PairedScores, Pairing, pair_examples
from evalbook.analysis.results import Indices, Results
from evalbook.analysis.steadiness import Attempts
from evalbook.binding.fingerprints.changes import changed_parts, corrections
from evalbook.records import ExperimentInfo
from evalbook.stats.means import differences
from evalbook.stats.onset import earliest_onset
from evalbook.stats.tests import normal_quantile

_EARLY_POINTS = 10
"""The first so many after the baseline share half of alpha."""


@dataclass(frozen=True, kw_only=True)
class Point:
    """One experiment against the baseline, on the examples that both have."""

    experiment: ExperimentInfo
    commit: str | None
    verdict: Verdict | None
    """`None` for the baseline itself."""
    metrics: dict[str, Difference]
    alpha: float
    """Its share of the history's. Its intervals are as wide as that demands."""
    changed_evaluators: list[str]
    """The metrics that other code scored than in the baseline. They are incomplete."""


@dataclass(frozen=True, repr=False, kw_only=True)
class History(Reported):
    """The experiments of one name, oldest first, and since when they have been worse."""

    name: str
    branch: str | None
    baseline: ExperimentInfo
    points: list[Point]
    alpha: float
    worse_since: ExperimentInfo | None = None
    """The first of the certainly worse experiments that run unbroken up to the newest.

    A sample that is too small to show whether the fall is over does not break that run.
    """
    metric: str | None = None
    """The one that has been worse for longest. The next two fields are about it."""
    may_have_begun: ExperimentInfo | None = None
    """The earliest with which the fall could have begun. The latest is `worse_since`."""
    failing_since: list[str] = field(default_factory=list)
    """The ids of the examples that have scored below the baseline in every one since."""


def follow(
    baseline: Results,
    series: Iterable[Results],
    infos: Sequence[ExperimentInfo],
    baseline_info: ExperimentInfo,
    metrics: Sequence[str],
    alpha: float,
    branch: str | None,
) -> History:
    """`series` is read once, so that one experiment at a time is in memory."""
    before = Outlines(baseline.store, baseline.record)
    after, points, losses = None, [], []
    start = sum(each.created_at < baseline_info.created_at for each in infos)
    has_baseline = any(each.id == baseline_info.id for each in infos)
    for at, (results, info) in enumerate(zip(series, infos, strict=True)):
        after = (after or Outlines(results.store, results.record)).for_experiment(results.record)
        pairing = pair_examples(before, after)
        share = alpha * _share(max(1, start - at if at < start else at - start + 1 - has_baseline))
        scores, found = judge_whole(baseline, results, pairing, metrics, share)
        changed = [name for name in found if _was_scored_otherwise(baseline, results, name)]
        found |= {name: replace(found[name], verdict="incomplete") for name in changed}
        verdict = overall([each.verdict for each in found.values()], worse_slice=False)
        points.append(
            Point(
                experiment=info,
                commit=info.git.commit if info.git else None,
                verdict=None if info.id == baseline_info.id else verdict,
                metrics=found,
                alpha=share,
                changed_evaluators=changed,
            )
        )
        worse = (name for name, each in found.items() if each.verdict == "worse")
        losses.append({name: _losses(scores[name], pairing) for name in worse})

    history = History(
        name=infos[-1].name, branch=branch, baseline=baseline_info, points=points, alpha=alpha
    )
    if not (fallen := _still_worse(points)):
        return history
    since, latest = fallen[0], losses[fallen[-1]]
    metric = max(latest, key=lambda name: sum(name in each for each in losses[since:]))
    failing = latest[metric][0]
    for lost, shared in (each[metric] for each in losses[since:] if metric in each):
        failing = np.setdiff1d(failing, np.setdiff1d(shared, lost))
    first = start + has_baseline if since >= start else 0
    return replace(
        history,
        worse_since=infos[since],
        metric=metric,
        may_have_begun=_onset(points[first:], metric, since - first).experiment,
        failing_since=[before.rows[ordinal].id for ordinal in failing.tolist()],
    )


def _still_worse(points: list[Point]) -> list[int]:
    """The places of the worse points since the last one that ended a fall."""
    fallen: list[int] = []
    for at, point in enumerate(points):
        if any(each.verdict == "worse" for each in point.metrics.values()):
            fallen.append(at)
        elif fallen and not _is_too_small(point, points[fallen[-1]]):
            fallen = []
    return fallen


def _is_too_small(point: Point, worse: Point) -> bool:
    """It has fewer examples than the worse one, and leaves that one's fall plausible."""
    for name, fall in worse.metrics.items():
        now = point.metrics.get(name)
        if fall.verdict == "worse" and now and now.verdict == "inconclusive" and now.n < fall.n:
            low, high = now.interval or (-np.inf, np.inf)
            if low <= (fall.difference or 0) <= high:
                return True
    return False


def _share(distance: int) -> float:
    """These add up to 1, so the promise holds however long a history grows and is looked at."""
    return _EARLY_POINTS / (distance + _EARLY_POINTS - 1) / (distance + _EARLY_POINTS)


def _was_scored_otherwise(baseline: Results, results: Results, metric: str) -> bool:
    if metric not in baseline.metrics and (attempts := Attempts.named(metric)):
        metric = attempts.metric
    if metric not in baseline.metrics or metric not in results.metrics:
        return False
    old, new = (each.metrics[metric].evaluator.code for each in (baseline, results))
    return old != new and bool(changed_parts(old, new) or corrections(old, new))


def _losses(scores: PairedScores, pairing: Pairing) -> tuple[Indices, Indices]:
    """The baseline's ordinals of the examples that lost, and of all that have both scores."""
    gains = scores.sign * differences(scores.baseline.mean, scores.candidate.mean)
    return pairing.baseline[gains < 0], pairing.baseline[~np.isnan(gains)]


def _onset(points: list[Point], metric: str, latest: int) -> Point:
    """A point that was not measured may have been the first of a fall that follows it."""
    places, gains, errors = [], [], []
    for at, point in enumerate(points):
        found = point.metrics.get(metric)
        if found and found.difference is not None and found.verdict != "incomplete":
            low, high = found.interval or (0, 0)
            places.append(at)
            gains.append(gain(found, found.difference))
            errors.append((high - low) / 2 / normal_quantile(1 - point.alpha / 2))
    # The baseline leads the series, and no point is taken to be much surer than the usual one.
    usual = float(np.median(errors)) or 1e-6
    spreads = np.maximum([usual, *errors], usual / 2)
    measured = sum(at <= latest for at in places)
    onset = earliest_onset(np.array([0, *gains]), spreads, measured)
    return points[places[onset - 2] + 1 if onset > 1 else 0]
