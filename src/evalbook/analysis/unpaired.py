"""Compares two selections of live traffic, which share no examples, and reaches the verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np

from evalbook import words
from evalbook.analysis.causes import LiveSubject, explain_traffic, mix_shifts
from evalbook.analysis.comparison import Comparison, Side, overall
from evalbook.analysis.differences import (
    Difference,
    Gap,
    Measured,
    allowing_for_outage,
    judge,
    with_possible_loss,
)
from evalbook.analysis.doubts import Doubt
from evalbook.analysis.explanation import Depth, Explanation
from evalbook.analysis.groups import SliceName, slices_of
from evalbook.analysis.results import SUCCEEDED, Indices
from evalbook.analysis.traffic import (
    SHARES_LEVEL,
    Scored,
    Scoring,
    Traffic,
    in_common_strata,
    is_check,
    release_rank,
    scoring_of,
    units_of,
    values_named,
)
from evalbook.errors import UsageError, suggest
from evalbook.records import ExperimentStatus, Usage
from evalbook.rows.datasets import hash_value
from evalbook.rows.experiments import BUILT_IN_METRICS
from evalbook.stats.means import PairedTest
from evalbook.stats.tests import least_p
from evalbook.stats.unpaired import Sample, difference_interval, ranked, unpaired_test
from evalbook.values import Json

_HOW_TO_SCORE = "Use evaluate_traces, or `evalbook traces evaluate`."
_UNFAIR: tuple[Gap, ...] = "shares_differ", "scored_unlike"
"""With these, not even a fall says anything."""
_MOST_RELEASES = 3
_LEFT_OUT = 0.05
"""The share of the candidate's sessions that a strict check lets go uncompared."""


@dataclass(frozen=True, eq=False)
class _Sides:
    """All the traffic, or one slice of it. Each pair has the baseline's and the candidate's."""

    traffic: tuple[Traffic, Traffic]
    units: tuple[Indices, Indices]
    strata: tuple[Indices, Indices]
    scorings: dict[str, Scoring]
    alpha: float
    whole: "_Sides | None" = None
    """Set for a slice."""

    def slice(self, stratum: int) -> "_Sides":
        old, new = (np.flatnonzero(each == stratum) for each in self.strata)
        return replace(
            self,
            traffic=(self.traffic[0].take(old), self.traffic[1].take(new)),
            units=(_renumbered(self.units[0][old]), _renumbered(self.units[1][new])),
            strata=(np.zeros_like(old), np.zeros_like(new)),
            whole=self,
        )

    def scored(self, metric: str, *, with_failures: bool = True) -> list[Scored]:
        sides = []
        for side, units, strata in zip(self.traffic, self.units, self.strata, strict=True):
            values = side.scores(metric)
            values = self.scorings[metric].with_failures(side, values) if with_failures else values
            sides.append(Scored(side, values, units, strata))
        return sides

    @cached_property
    def baseline_failed_more(self) -> bool:
        """At the end of its sessions, or in any of their turns."""
        old, new = (
            np.array([side.failed, 1 - side.scores(SUCCEEDED)]).mean(axis=1) if side.items else 0
            for side in self.traffic
        )
        return bool(np.any(old > new))

    def measure(self, metric: str, level: float, *, with_failures: bool = True) -> Measured:
        scoring, sides = self.scorings[metric], self.scored(metric, with_failures=with_failures)
        old, new = in_common_strata(*sides)
        before, after = (side.traffic.count_sessions(side.rows) for side in (old, new))
        found = Difference(
            verdict="incomplete",
            direction=scoring.record.direction,
            n=after,
            baseline_n=before,
            unscored=new.traffic.count_sessions() - after,
        )
        if not after:
            lacking: Gap = "candidate_lacks" if sides[0].rows.size else "baseline_lacks"
            return Measured(replace(found, gap=lacking), None)
        samples = old.sample(), new.sample()
        test = self._test(scoring, *samples, level)
        found = replace(
            found,
            units=test.units,
            baseline=samples[0].mean(samples[0].mix),
            candidate=samples[1].mean(samples[0].mix),
            difference=test.difference,
            interval=test.interval,
            p_value=test.p_value,
            method=test.method,
            gap=self._gaps[metric],
        )
        measured = Measured(found, None if found.gap in _UNFAIR else test)
        return with_possible_loss(measured, self._possible_loss(scoring, *samples))

    def _test(self, scoring: Scoring, old: Sample, new: Sample, level: float) -> PairedTest:
        test = unpaired_test(old, new, self.alpha, level)
        if scoring.bounds or scoring.sign > 0:
            return test
        # Times and costs have outliers, which hide from the mean a rise that ranks find.
        by_ranks = unpaired_test(*ranked(old, new), self.alpha, level)
        other = by_ranks.p_value if by_ranks.difference * test.difference > 0 else 1
        return replace(test, p_value=min(1.0, 2 * min(test.p_value, other)))

    def _possible_loss(self, scoring: Scoring, old: Sample, new: Sample) -> float | None:
        seen = np.concatenate([old.values, new.values, scoring.bounds or ()])
        # A few values show no range.
        is_too_few = least_p(min(old.values.size, new.values.size)) > self.alpha
        if not np.ptp(seen) or (is_too_few and not scoring.bounds):
            return None
        ends = difference_interval(old, new, (seen.min(), seen.max()), self.alpha)
        return max(-scoring.sign * end for end in ends)

    @cached_property
    def _gaps(self) -> dict[str, Gap | None]:
        """A slice may be too small to show what the whole does, such as a change of shares."""
        known = self.whole._gaps if self.whole else {}
        unfair = {name: gap for name, gap in known.items() if gap in _UNFAIR}
        return {name: unfair.get(name) or self._gap(name) for name in self.scorings}

    def _gap(self, metric: str) -> Gap | None:
        """Whether the sides clearly differ in how, or how often, their successes were scored."""
        sides = self.scored(metric, with_failures=False)
        if self._shift(each._replace(values=each.traffic.of_sessions(metric)) for each in sides):
            return "scored_unlike"
        shift = self._shift(
            side._replace(values=1.0 - np.isnan(side.values)).only(~side.traffic.failed)
            for side in sides
        )
        if not shift:
            return None
        if self.scorings[metric].is_feedback:
            return "shares_differ"
        return "candidate_unscored" if shift < 0 else "baseline_unscored"

    def _shift(self, flags: Iterable[Scored]) -> float:
        """How much larger the candidate's share of them is. 0 unless that is clear."""
        old, new = in_common_strata(*flags)
        if not new.rows.size or not np.ptp(np.append(old.values[old.rows], new.values[new.rows])):
            return 0
        test = unpaired_test(old.sample(), new.sample(), self.alpha, SHARES_LEVEL)
        return test.difference if test.p_value <= SHARES_LEVEL else 0


@dataclass(frozen=True, repr=False)
class UnpairedComparison(Comparison):
    """No example is on both sides, so none can be said to have changed."""

    unit: str = field(default="session", kw_only=True)

    @property
    def _sides(self) -> _Sides:
        return cast(_Sides, self._evidence)

    def explain(self, metric: str | None = None) -> Explanation:
        """Search the sessions' attributes and words for where `metric` fared worst."""
        if not self.metrics:
            raise UsageError("These traces have no scores, so there is nothing to explain.")
        return self._explain(metric, "full")

    def _explain(self, metric: str | None, depth: Depth) -> Explanation:
        return explain_traffic(self._live_subject(metric), depth)

    def _search(self, depth: Depth) -> Explanation | None:
        is_varied = any(each.difference for each in self.metrics.values())
        return self._explain(None, depth) if is_varied else None

    def _live_subject(self, metric: str | None = None) -> LiveSubject:
        """By default, on the metric that is most clearly worse."""

        def badness(name: str) -> tuple[bool, bool, bool, float]:
            found = self.metrics[name]
            is_loss = self._sides.scorings[name].sign * (found.difference or 0) < 0
            return found.verdict != "worse", bool(found.gap), not is_loss, found.p_value or 0

        metric = min(self.metrics, key=badness) if metric is None else metric
        if metric not in self.metrics:
            raise UsageError(f"{metric!r} was not compared. {suggest(str(metric), self.metrics)}")
        old, new = (
            side._replace(strata=np.zeros_like(side.strata)) for side in self._sides.scored(metric)
        )
        return LiveSubject(metric, self._sides.scorings[metric], old, new, self.alpha)

    def _details(self) -> dict[str, Json]:
        return {"steadiness": {}, "regressions": []}

    def _changes(self, metric: str, *, improved: bool) -> NoReturn:
        raise _no_pairs()

    def to_label(self, n: int = 60, metric: str | None = None) -> NoReturn:
        """It takes pairs."""
        raise _no_pairs()


def _no_pairs() -> UsageError:
    return UsageError(
        "Two selections of traces share no examples, so they have no pairs to list. "
        "explain() says where the candidate fared worst, with sessions to read."
    )


def compare_traffic(
    old: Traffic,
    new: Traffic,
    *,
    metrics: Sequence[str] | None = None,
    margins: Sequence[str] = (),
    by: object = None,
    cluster: object = None,
    alpha: float = 0.05,
) -> UnpairedComparison:
    """A metric with a margin is compared too, and `task_succeeded` always is."""
    _require_apart(old, new)
    default = [name for name in old.metrics if name in new.metrics and not is_check(name)]
    names = dict.fromkeys([*(metrics or default), *margins, SUCCEEDED])
    size = len(old.items)
    slices = {} if by is None else slices_of(values_named("by", by, old, new))
    strata = np.zeros(size + len(new.items), np.intp)
    for number, rows in enumerate(slices.values()):
        strata[rows] = number
    clusters = values_named("cluster", cluster, old, new) if cluster else None
    whole = _Sides(
        (old, new),
        (units_of(old, clusters and clusters[:size]), units_of(new, clusters and clusters[size:])),
        (strata[:size], strata[size:]),
        {name: scoring_of(name, old, new) for name in names},
        alpha,
    )
    parts: dict[SliceName | None, _Sides] = {
        name: whole.slice(number)
        for number, (name, rows) in enumerate(slices.items())
        if rows[0] < size <= rows[-1]
    }
    # As for experiments, each further look for a loss halves the level of a gain.
    for_gains = alpha / 2 ** (bool(parts) + whole.baseline_failed_more)
    judged = _family({None: whole}, alpha, for_gains) | _family(parts, alpha / 2)
    sliced: dict[SliceName, Comparison] = {
        name: _result(parts[name], judged[name]) for name in parts if name is not None
    }
    is_worse = any(each.verdict == "worse" for each in sliced.values())
    found = _result(whole, judged[None], is_worse, may_abstain=not metrics)
    left_out = new.count_sessions(~np.isin(strata[size:], strata[:size]))
    doubts = list(_doubts(whole, metrics is None, by if old.items else None, left_out))
    by = by if isinstance(by, str) else None
    notices = list(_left_out(old, new, metrics is None))
    notices += (
        f"The mix of traffic changed: {shift}. That alone may move a metric. To compare at the "
        f"same mix, pass by={key!r} (--by)."
        for key, shift in mix_shifts(old, new, by).items()
    )
    if left_out and by and not any(each.name == "every slice" for each in doubts):
        notices.append(_new_slices(by, left_out))
    warnings = [*(each.message for each in doubts), *notices]
    evidence = found._evidence
    return replace(found, by=by, slices=sliced, doubts=doubts, warnings=warnings, evidence=evidence)


def _require_apart(old: Traffic, new: Traffic) -> None:
    # A session holds its traces, so a side's session also overlaps the other's trace of it.
    ids, sessions = ({getattr(each, key) for each in old.items} for key in ("id", "session"))
    shared = [
        each for each in new.items if each.id in ids or each.session in ids or each.id in sessions
    ]
    if shared:
        noun = "session" if shared[0].id == shared[0].session else "trace"
        raise UsageError(
            f"The two selections overlap, in {words.count(len(shared), noun)}. Choose periods "
            "that do not, with until= and since=, or different values of one attribute."
        )


def _family(
    parts: dict[SliceName | None, _Sides], level: float, for_gains: float | None = None
) -> dict[SliceName | None, dict[str, Difference]]:
    keys = [(part, name) for part, sides in parts.items() for name in sides.scorings]
    least = (for_gains or level) / max(1, len(keys))
    measured = {(part, name): parts[part].measure(name, least) for part, name in keys}
    judged = judge(measured, level, None, for_gains)
    again = {
        (part, name): parts[part].measure(name, least, with_failures=False)
        for part, name in keys
        if parts[part].baseline_failed_more and parts[part].scorings[name].worst is not None
    }
    for key, found in judge(again, level / 2).items():
        judged[key] = allowing_for_outage(judged[key], found)
    found_in: dict[SliceName | None, dict[str, Difference]] = {part: {} for part in parts}
    for part, name in keys:
        if part is None or judged[part, name].n:
            found_in[part][name] = judged[part, name]
    return found_in


def _result(
    sides: _Sides,
    metrics: dict[str, Difference],
    worse_slice: bool = False,
    may_abstain: bool = True,
) -> UnpairedComparison:
    """Feedback that is no fair sample abstains, unless it was asked for by name."""
    verdicts = [e.verdict for e in metrics.values() if e.gap != "shares_differ" or not may_abstain]
    old, new = map(_side, sides.traffic)
    count = metrics[SUCCEEDED].n
    verdict = overall(verdicts, worse_slice)
    alpha, pairable, evidence = sides.alpha, new.examples, cast(Any, sides)
    return UnpairedComparison(
        verdict, old, new, metrics, None, {}, count, 0, alpha, False, [], pairable, evidence
    )


def _side(side: Traffic) -> Side:
    items = side.items
    seconds = [each.latency for each in items if each.error is None]
    p50, p95 = np.percentile(seconds, [50, 95]).tolist() if seconds else (None, None)
    costs = [each.cost for each in items if each.cost is not None]
    tokens = sum(each.input_tokens for each in items), sum(each.output_tokens for each in items)
    usage = Usage(*tokens, cost=sum(costs, 0.0) if len(costs) == len(items) else None)
    traces, has_calls = sum(each.traces for each in items), any(each.model_calls for each in items)
    releases = {
        key: next(iter(counts)) if len(counts) == 1 else sorted(map(str, counts))
        for key, counts in side.attributes.items()
        if release_rank(key) is not None and 0 < len(counts) <= _MOST_RELEASES
    }
    return Side(
        id=hash_value([each.id for each in items])[:8],
        name=side.name,
        status=ExperimentStatus.COMPLETED,
        finished=True,
        examples=side.count_sessions(),
        runs=traces,
        failed=sum(each.failed for each in items),
        latency_p50=p50,
        latency_p95=p95,
        task_usage=usage,
        cost_per_run=usage.cost / traces if has_calls and usage.cost is not None else None,
        params=releases,
    )


def _doubts(sides: _Sides, is_default: bool, by: object, left_out: int) -> Iterator[Doubt]:
    old, new = sides.traffic
    for name, evaluator in old.metrics.items() if is_default and new.items else ():
        if name not in new.metrics and evaluator in old.evaluators:
            message = f"Only the baseline has scores of {name!r}, so a loss would not be seen."
            yield Doubt(f"{name} scored on both sides", f"{message} {_HOW_TO_SCORE}")
    for name in sides.scorings.keys() - set(BUILT_IN_METRICS):
        before, after = (
            {item.scores[name].version for item in side.items if name in item.scores}
            for side in (old, new)
        )
        if before and after and before != after:
            message = f"The two sides' scores of {name!r} come from different evaluators."
            yield Doubt(f"{name} scored alike on both sides", f"{message} Score both with one.")
    if by and left_out > _LEFT_OUT * new.count_sessions():
        yield Doubt("every slice", _new_slices(str(by), left_out))


def _new_slices(by: str, count: int) -> str:
    return (
        f"Left out: {words.count(count, 'session')} of the candidate, with a value of {by!r} that "
        "the baseline lacks. A loss there would not be seen."
    )


def _left_out(old: Traffic, new: Traffic, is_default: bool) -> Iterator[str]:
    if not (is_default and old.items and new.items):
        return
    lone = [name for name in new.metrics if name not in old.metrics]
    lone += (
        n for n, by in old.metrics.items() if n not in new.metrics and by not in old.evaluators
    )
    if lone:
        yield f"Not compared: {words.listed(map(repr, lone))}, which only one side has."
    elif not old.metrics:
        yield f"These traces have no scores, so only failures count. {_HOW_TO_SCORE}"


def _renumbered(numbers: Indices) -> Indices:
    return np.unique(numbers, return_inverse=True)[1]
