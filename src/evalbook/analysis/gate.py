"""Holds an experiment to its limits and its baseline, and finds every reason why it fails."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from evalbook.analysis.comparison import Comparison
from evalbook.analysis.corrections import LabelNames, is_correctable, labels_name
from evalbook.analysis.differences import Difference, Gap, gain, hidden_loss
from evalbook.analysis.display import Reported
from evalbook.analysis.doubts import Doubt
from evalbook.analysis.groups import Outlines, own_clusters
from evalbook.analysis.labelled import LabelledRuns, Level, corrected_level, why_unreadable
from evalbook.analysis.results import (
    COST,
    FIRST_OUTPUT,
    LATENCY,
    Flags,
    Results,
    example_means,
    grid_of,
    never_scored,
)
from evalbook.analysis.traffic import Scored, Traffic, scoring_of
from evalbook.binding.evaluator import BOOLEAN_LABELS
from evalbook.errors import UsageError
from evalbook.records import ExperimentStatus
from evalbook.stats.means import SIGNED_RANKS
from evalbook.store.liveness import status_of

GAPS: dict[Gap, str] = {
    "baseline_lacks": "the baseline has no score for it",
    "candidate_lacks": "the candidate has no score for it where the baseline has one",
    "baseline_unscored": "the baseline left clearly more examples unscored, so the rest are no "
    "fair sample",
    "candidate_unscored": "the candidate left clearly more examples unscored, so the rest are no "
    "fair sample",
    "shares_differ": "the shares of sessions that gave it clearly differ, so it does not decide",
    "scored_unlike": "one side was scored as whole sessions and the other by request; score both "
    "alike",
    "untestable": "the early stop did not bet on it; resume the experiment to test it",
}
_ANY_RANGE = -math.inf, math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    minimum: Mapping[str, float]
    maximum: Mapping[str, float]
    margin: Mapping[str, float]
    max_errors: int
    strict: bool
    labels: LabelNames = None


@dataclass(frozen=True, slots=True)
class Condition:
    """One condition of a check, and how it came out."""

    name: str
    passed: bool
    message: str
    broken: bool = False
    """It failed for want of a sound measurement, not for a bad score."""


@dataclass(frozen=True, repr=False)
class Checked(Reported):
    """The outcome of a check, passed or not."""

    name: str
    conditions: list[Condition]
    warnings: list[str]
    """What would have failed a strict check."""
    comparison: Comparison | None

    @property
    def reasons(self) -> list[str]:
        return [each.message for each in self.conditions if not each.passed]

    def _fields(self) -> object:
        return {
            "passed": not self.reasons,
            "reasons": self.reasons,
            "findings": self.conditions,
            "warnings": self.warnings,
            "comparison": self.comparison and self.comparison.to_dict(),
        }


def examine(results: Results, limits: Limits, comparison: Comparison | None) -> Checked:
    stopped_early = bool(comparison and comparison.stopped_early)
    conditions = [_finished(results, stopped_early), _errors(results, limits), _scored(results)]
    if not stopped_early:
        conditions += _unscored(results)
    for kind, limited in (("minimum", limits.minimum), ("maximum", limits.maximum)):
        for name, limit in limited.items():
            level = _by_people(results, name, limits.labels, comparison)
            conditions.append(_limit(results, name, limit, kind, level))
    if comparison:
        for name, margin in limits.margin.items():
            require_reachable(name, margin, _range_of(name, results, comparison))
        conditions += _against_baseline(comparison, limits.margin)
    doubts = _thin_limits(results, limits)
    return _outcome(results.record.name, conditions, doubts, limits, comparison)


def examine_traffic(traffic: Traffic, limits: Limits, comparison: Comparison | None) -> Checked:
    """Live traffic always has failed requests. They count in its metrics, and not as errors."""
    errors = sum(
        len({each.evaluator for each in item.scores.values() if each.errored})
        for item in traffic.items
    )
    message = f"Failed evaluations: {errors:,}. max_errors allows {limits.max_errors:,}."
    has_scores = bool(traffic.metrics or {*limits.minimum, *limits.maximum, *limits.margin})
    conditions = [
        _sound("errors", errors <= limits.max_errors, message),
        _sound("scored", has_scores, f"The traces have {'' if has_scores else 'no '}scores."),
    ]
    for kind, limited in (("minimum", limits.minimum), ("maximum", limits.maximum)):
        for name, limit in limited.items():
            values = scoring_of(name, traffic).with_failures(traffic, traffic.scores(name))
            scored = Scored(traffic, values, traffic.sessions, np.zeros(values.size, np.intp))
            means = scored.sample().values
            basis = f"{means.size:,} of {traffic.count_sessions():,} sessions scored"
            value = float(means.mean()) if means.size else None
            conditions.append(_held_to(name, kind, limit, value, basis))
    if comparison:
        for name, margin in limits.margin.items():
            require_reachable(name, margin, scoring_of(name, traffic).bounds or _ANY_RANGE)
        conditions += _against_baseline(comparison, limits.margin)
    return _outcome(traffic.name, conditions, [], limits, comparison)


def _outcome(
    name: str,
    conditions: list[Condition],
    doubts: Iterable[Doubt],
    limits: Limits,
    comparison: Comparison | None,
) -> Checked:
    warnings = []
    for doubt in [*doubts, *(comparison.doubts if comparison else ())]:
        if limits.strict or doubt.certain:
            conditions.append(_sound(doubt.name, False, doubt.message))
        else:
            warnings.append(doubt.message)
    return Checked(name, conditions, warnings, comparison)


def _thin_limits(results: Results, limits: Limits) -> Iterator[Doubt]:
    total = int(results.runs.present.sum())
    for name in {**limits.minimum, **limits.maximum}:
        if (grid := grid_of(results, name)) and grid.has_scores:
            counted = int((~np.isnan(grid.counting_failures(0))).sum())
            if 2 * counted < total:
                message = f"The limit on {name!r} rests on only {counted:,} of {total:,} runs."
                yield Doubt(f"{name} scored half of the runs", message)


def _range_of(name: str, results: Results, comparison: Comparison) -> tuple[float, float]:
    if comparison.metrics[name].confusion:
        return 0, 1
    grid = grid_of(results, name)
    if grid is None or not grid.has_scores:
        return _ANY_RANGE
    gives_bools = set(grid.label[grid.scored]) <= BOOLEAN_LABELS
    return grid.evaluator.bounds or ((0, 1) if gives_bools else _ANY_RANGE)


def require_reachable(name: str, margin: float, bounds: tuple[float, float]) -> None:
    low, high = bounds
    if margin >= high - low:
        raise UsageError(
            f"{name!r} runs from {low:g} to {high:g}, so a margin of {margin:g} could never fail. "
            f"A margin is in the metric's own units: five points in 100 is {(high - low) / 20:g}."
        )


def _sound(name: str, passed: bool, message: str) -> Condition:
    return Condition(name, passed, message, broken=not passed)


def _finished(results: Results, stopped_early: bool) -> Condition:
    if stopped_early:
        return Condition("finished", True, "The experiment stopped early, with its verdict.")
    if (status := status_of(results.record)) == ExperimentStatus.COMPLETED:
        return Condition("finished", True, "The experiment is finished.")
    runs = f"{results.runs.present.sum():,} of {results.record.due_runs:,} runs"
    advice = "Import results that have them all." if results.record.imported else "Resume it."
    advice = "Wait for it." if status == ExperimentStatus.RUNNING else advice
    message = f"The experiment is unfinished: {status.lower()}, with {runs}. {advice}"
    return _sound("finished", False, message)


def _errors(results: Results, limits: Limits) -> Condition:
    # An evaluator's one error shows under each of the names that it gives.
    calls: dict[str, Flags] = {}
    for grid in results.metrics.values():
        evaluator = grid.evaluator.code.name
        calls[evaluator] = grid.errored | calls.get(evaluator, False)
    totals = {each.evaluator for each in results.record.totals.values() if each.error}
    tasks = int(results.runs.failed.sum())
    evaluations = sum(int(errored.sum()) for errored in calls.values()) + len(totals)
    message = (
        f"Failed tasks: {tasks:,}. Failed evaluations: {evaluations:,}. "
        f"max_errors allows {limits.max_errors:,}."
    )
    return _sound("errors", tasks + evaluations <= limits.max_errors, message)


def _scored(results: Results) -> Condition:
    totals = [each.result for each in results.record.totals.values() if each.result]
    scored = any(grid.has_scores for grid in results.metrics.values())
    scored = scored or any(each.score is not None for each in totals)
    return _sound("scored", scored, f"The experiment has {'' if scored else 'no '}scores.")


def _unscored(results: Results) -> Iterator[Condition]:
    for name, grid in results.metrics.items():
        if count := int(never_scored(grid, results.runs).sum()):
            message = (
                f"{name!r} was never run on {count:,} of {results.runs.present.sum():,} runs. "
                "Score them with evaluate_experiment."
            )
            yield _sound(f"{name} scored every run", False, message)


def _by_people(
    results: Results, metric: str, names: LabelNames, comparison: Comparison | None
) -> Level | str | None:
    """Text says why the labels cannot be read."""
    name = labels_name(metric, names)
    if name is None or name not in results.metrics or not is_correctable(results, metric):
        return None
    pairs = comparison._evidence.labelled.labelled_pairs(metric) if comparison else None
    worst = results.metrics[metric].worst_score()
    sides = pairs.sides if pairs else LabelledRuns.load([results], metric, name, worst)
    if why := why_unreadable(name, sides):
        return f"the labels {name!r} cannot be read, as {why}"
    clusters = own_clusters(Outlines(results.store, results.record))
    return corrected_level(sides[-1], clusters, comparison.alpha if comparison else 0.05, pairs)


def _limit(
    results: Results, name: str, limit: float, kind: str, level: Level | str | None
) -> Condition:
    value, basis = _value(results, name)
    if results.record.stop_reason == "verdict":
        value, basis = None, "an early stop leaves a biased mean. Resume the experiment"
    if isinstance(level, str):
        value, basis, level = None, level, None
    return _held_to(name, kind, limit, value, basis, level)


def _held_to(
    name: str, kind: str, limit: float, value: float | None, basis: str, level: Level | None = None
) -> Condition:
    title = f"{name} {'>=' if kind == 'minimum' else '<='} {limit:g}"
    if value is None:
        return _sound(title, False, f"{name!r} is unknown, so its {kind} is not met: {basis}.")

    def meets(mean: float) -> bool:
        within = mean >= limit if kind == "minimum" else mean <= limit
        return within or math.isclose(mean, limit, rel_tol=1e-12)

    if level and not meets(value) and level.interval[0] <= value <= level.interval[1]:
        basis += f", and people's {level.n:,} labels do not rule that out"
    elif level and not meets(value) and not level.is_fair:
        basis += ", and labels make up for that only in pairs with the baseline, or on every run"
    elif level:
        value, basis = level.mean, f"by people's labels on {level.n:,} runs; it scored {value:.4g}"
    passed = meets(value)
    relation = "which meets" if passed else "below" if kind == "minimum" else "above"
    shown = f"{value:.4g}" if passed or float(f"{value:.4g}") != limit else repr(value)
    return Condition(
        title, passed, f"{name!r} is {shown}, {relation} its {kind} of {limit:g} ({basis})."
    )


def _value(results: Results, name: str) -> tuple[float | None, str]:
    """A metric's mean or a summary evaluator's score, and what it rests on or why there is none."""
    grid = grid_of(results, name)
    if name in (LATENCY, COST) and results.record.imported and not (grid and grid.has_scores):
        extent = " for every run" if name == COST else ""
        return None, f"the imported results do not give it{extent}"
    if grid is None and name == COST:
        if results.runs.model_calls.any():
            return None, "a model's price is unknown. Run with prices="
        return None, "no model call was seen. Instrument the model's client"
    if grid is None:
        total = results.record.totals[name]
        if total.is_stale:
            return None, "the runs have changed since. Compute it again with evaluate_experiment"
        score = total.result.score if total.result else None
        return score, "from a summary evaluator" + (" that gave no score" if score is None else "")
    if name in (LATENCY, FIRST_OUTPUT) and name not in results.metrics and not grid.has_scores:
        if (results.runs.cached_calls > 0).any():
            return None, "every run had a call replayed. Run with cache=False (--no-cache)"
        if name == FIRST_OUTPUT:
            return None, "no run streamed an output. Make the task a generator"
    means = example_means(grid.counting_failures(grid.worst_score()))
    counts = f"{grid.scored.sum():,} of {results.runs.present.sum():,} runs scored"
    if failed := int(grid.failed.sum()):
        counts += f", and {failed:,} failed and took the worst score"
    is_known = grid.has_scores and not np.isnan(means).all()
    return (float(np.nanmean(means)) if is_known else None), counts


def _against_baseline(comparison: Comparison, margins: Mapping[str, float]) -> Iterator[Condition]:
    baseline = comparison.baseline
    if not baseline.finished:
        message = f"The baseline {baseline.name!r} is unfinished: {baseline.status.lower()}."
        yield _sound("baseline finished", False, message)
    if not comparison.paired:
        why = nothing_in_common(comparison)
        yield _sound(f"{comparison.unit}s paired", False, f"{why[0].upper()}{why[1:]}.")
        return
    fewest = min(baseline.examples, comparison.candidate.examples)
    if 2 * comparison.pairable < fewest:
        message = (
            f"Only {comparison.pairable:,} of the smaller side's {fewest:,} examples can be paired "
            "by id, input and expected value, which is less than half. Run the baseline on the "
            "candidate's dataset."
        )
        yield _sound("examples paired", False, message)
    conditions = [
        _metric(name, found, margins.get(name)) for name, found in comparison.metrics.items()
    ]
    for value, part in comparison.slices.items():
        for name, found in part.metrics.items():
            if found.verdict == "worse" and _loss(found) > margins.get(name, -math.inf):
                where = f"where {comparison.by} is {value!r}"
                message = f"{name!r} is worse than the baseline {where}: {_move(found)}."
                conditions.append(Condition(f"{name} {where}", False, message))
    yield from conditions
    explained = not (baseline.finished and comparison.candidate.finished)
    if comparison.verdict == "incomplete" and not explained and all(c.passed for c in conditions):
        if comparison.stopped_early and comparison.metrics:
            message = "The early stop did not settle these metrics. Resume the experiment."
        elif comparison.metrics:
            message = "A metric that was asked for has no fair test."
        else:
            message = "The baseline has no scores to compare with."
        yield _sound("verdict", False, message)


def nothing_in_common(comparison: Comparison) -> str:
    if comparison.unit == "example":
        return "no example has the same id, input and expected value on both sides"
    for role, side in (("baseline", comparison.baseline), ("candidate", comparison.candidate)):
        if not side.examples:
            return f"the {role} has no traces"
    return f"no value of {comparison.by!r} is on both sides"


def _metric(name: str, found: Difference, margin: float | None) -> Condition:
    title = f"{name} against the baseline"
    if found.verdict == "worse" and margin is None:
        return Condition(title, False, f"{name!r} is worse than the baseline: {_move(found)}.")
    if found.gap == "shares_differ" and margin is None:
        return Condition(title, True, f"{name!r} is left out: {GAPS[found.gap]}.")
    if found.gap:
        return _sound(title, False, f"{name!r} cannot be compared: {GAPS[found.gap]}.")
    if margin is None and found.too_few_clusters and found.verdict != "better":
        message = f"{name!r} fell, and {too_few_clusters(found)}: {_move(found)}."
        return _sound(title, False, message)
    if margin is None:
        state = "better" if found.verdict == "better" else "not clearly worse"
        return Condition(title, True, f"{name!r} is {state} than the baseline: {_move(found)}.")
    if (loss := largest_loss(found)) is None:
        message = (
            f"{name!r} has too few examples, too few different scores, or too many unscored runs "
            "to show how far it could fall. For a margin, declare its range: "
            "as_evaluator(..., bounds=(low, high))."
        )
        return _sound(title, False, message)
    relation = "within" if loss <= margin else "more than"
    lost = f"may have lost up to {loss:.3g}" if loss > 0 else "has lost nothing"
    message = f"{name!r} {lost}, {relation} its margin of {margin:g}: {_move(found)}."
    return Condition(title, loss <= margin, message)


def too_few_clusters(found: Difference) -> str:
    return (
        f"the examples are only {found.units:,} independent ones, which is too few to tell (add "
        "different examples; to run one several times, use repetitions)"
    )


def largest_loss(found: Difference) -> float | None:
    """That is not ruled out, also where both sides succeeded. `None` if any is possible."""
    hidden = found.where_both_succeeded
    if found.possible_loss is None or hidden is None or hidden.possible_loss is None:
        return found.possible_loss
    return max(found.possible_loss, hidden.possible_loss)


def _loss(found: Difference) -> float:
    if found.labels and found.labels.verdict == "worse" and found.labels.decides:
        return -gain(found, found.labels.difference)
    views = filter(None, (found, found.where_both_succeeded))
    return max(-gain(each, each.difference or 0) for each in views)


def _mean(value: float | None) -> str:
    """With more digits where three would make it look whole."""
    return f"{value:.{7 if float(f'{value:.3g}').is_integer() else 3}g}"


def _move(found: Difference) -> str:
    where = ""
    if hidden := hidden_loss(found):
        found, where = hidden, " where both sides' tasks succeeded"
    if (labels := found.labels) and labels.decides:
        low, high = labels.interval
        return (
            f"by people's labels, a change of {labels.difference:+.3g} [{low:+.3g}, {high:+.3g}]"
            f"{where}, and by its own scores {found.difference:+.3g}"
        )
    interval = " [{:+.3g}, {:+.3g}]".format(*found.interval) if found.interval else ""
    noun = "examples" if found.baseline_n is None else "sessions"
    most = f", of which {found.regressed:,} got worse" if found.method == SIGNED_RANKS else ""
    return (
        f"{_mean(found.baseline)} to {_mean(found.candidate)}{where}, a change of "
        f"{found.difference:+.3g}{interval} on {found.n:,} {noun}{most}"
    )
