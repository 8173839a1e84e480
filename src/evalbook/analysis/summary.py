"""Summarises one experiment: its scores, in which failures count, and its cost."""

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from evalbook.analysis.display import Reported
from evalbook.analysis.groups import (
    Cluster,
    Key,
    Outlines,
    SliceName,
    own_clusters,
    slices_of,
    title_of,
    values_of,
)
from evalbook.analysis.results import (
    Flags,
    Floats,
    Indices,
    Results,
    RunGrid,
    ScoreGrid,
    example_means,
    never_scored,
)
from evalbook.errors import UsageError
from evalbook.records import EvaluationResult, ExperimentStatus, Usage
from evalbook.rows.clock import SECOND
from evalbook.rows.experiments import Direction, ExperimentRecord
from evalbook.rows.results import (
    HARNESS,
    TASK,
    EvaluationRow,
    MetricOutline,
    RunRow,
    SpanRow,
    Spending,
)
from evalbook.stats.means import is_binary, mean_interval
from evalbook.stats.tests import Interval, chance_of_all, chance_of_any
from evalbook.store.liveness import status_of
from evalbook.store.protocol import RunQuery
from evalbook.tracing.prices import Prices, cost_of, spending_of, why_unpriced
from evalbook.tracing.usage import ModelCall, model_calls

_TRACES_READ = 5
_NOT_IN_TRACE = "A model call had no price, and its trace does not show which."


@dataclass(frozen=True)
class Unpriced:
    """Why a total cost is unknown, and how much of it is known."""

    count: int
    """The runs or evaluations that have no cost."""
    subtotal: float
    """Dollars, for all the others."""
    reasons: list[str] = field(default_factory=list)
    """From the traces of the first few. Only a whole experiment's summary has them."""


class StepCost(NamedTuple):
    """What the task, or one evaluator, spent on a run."""

    step: str
    spending: Spending
    calls: dict[str, float | None]
    """Each call's cost, by span id. Empty if the prices that were used are no longer known."""
    untraced: Spending | None
    """The part that the trace does not show."""
    reasons: list[str]
    """Why the cost is unknown, if it is."""


def step_costs(
    record: ExperimentRecord,
    run: RunRow,
    evaluations: Iterable[EvaluationRow],
    spans: Sequence[SpanRow],
) -> list[StepCost]:
    """Of the steps that called a model, the task first."""
    harness = Spending.from_text(run.harness_spending)
    spent = defaultdict(Spending, {TASK: run.spending, HARNESS: harness})
    for row in evaluations:
        more = Spending(row.model_calls, row.input_tokens, row.output_tokens, row.cost, row.paid)
        spent[row.evaluator] = spent[row.evaluator].plus(more)
    steps, calls = {span.span_id: span.step or TASK for span in spans}, defaultdict(list)
    for call in model_calls(spans):
        calls[steps[call.span_id]].append(call)
    return [
        _step_cost(step, spending, calls[step], record.prices)
        for step, spending in spent.items()
        if spending.model_calls
    ]


def unpriced_runs(runs: RunGrid) -> Unpriced | None:
    count = int(np.isnan(runs.cost).sum())
    return Unpriced(count, float(np.nansum(runs.cost))) if count else None


def explain_unpriced_runs(results: Results) -> Unpriced | None:
    if (found := unpriced_runs(results.runs)) is None:
        return None
    if results.record.imported:
        return replace(found, reasons=["The imported results do not give it."])
    ordinals = np.flatnonzero((results.runs.present & np.isnan(results.runs.cost)).any(axis=1))
    return replace(found, reasons=_reasons(results, ordinals.tolist(), of_task=True))


def explain_unpriced_evaluations(results: Results) -> Unpriced | None:
    outlines = results.outlines
    if not (count := sum(each.unpriced for each in outlines)):
        return None
    ordinals = [each.first_unpriced for each in outlines if each.first_unpriced is not None]
    subtotal = sum(each.subtotal for each in outlines)
    return Unpriced(count, subtotal, _reasons(results, ordinals, of_task=False))


def _reasons(results: Results, ordinals: list[int], *, of_task: bool) -> list[str]:
    store, record, ordinals = results.store, results.record, ordinals[:_TRACES_READ]
    unpriced = defaultdict(list)
    for row in [] if of_task else store.evaluations(record.id, ordinals):
        if row.cost is None:
            unpriced[row.ordinal, row.repetition].append(row)

    def lacks_cost(run: RunRow) -> bool:
        if of_task:
            return run.cost is None
        return run.key[1:] in unpriced or Spending.from_text(run.harness_spending).cost is None

    runs, reasons = list(filter(lacks_cost, store.runs(RunQuery(record.id, ordinals)))), []
    for run in runs[:_TRACES_READ]:
        evaluations = unpriced[run.ordinal, run.repetition]
        for each in step_costs(record, run, evaluations, store.spans([run.trace_id])):
            reasons += each.reasons if (each.step == TASK) == of_task else []
    return list(dict.fromkeys(reasons))


def _step_cost(
    step: str, stored: Spending, calls: list[ModelCall], prices: Prices | None
) -> StepCost:
    """The stored figures stand. The calls are priced again, and shown only if they agree."""
    costs = {call.span_id: cost_of(call, prices or {}) for call in calls}
    traced, untraced = spending_of(calls, prices or {}), None
    reasons = [why_unpriced(call) for call in calls if costs[call.span_id] is None]
    if stored.model_calls > traced.model_calls:
        costs = {} if prices is None else costs
        untraced = Spending(
            stored.model_calls - traced.model_calls,
            stored.input_tokens - traced.input_tokens,
            stored.output_tokens - traced.output_tokens,
            stored.cost - traced.cost if costs and stored.cost and traced.cost else None,
        )
    elif not _same_cost(stored.cost, traced.cost):
        costs = dict.fromkeys(costs, stored.cost) if len(calls) == 1 else {}
    reasons = list(dict.fromkeys(reasons or [_NOT_IN_TRACE])) if stored.cost is None else []
    return StepCost(step, stored, costs, untraced, reasons)


def _same_cost(one: float | None, other: float | None) -> bool:
    return one is other if one is None or other is None else math.isclose(one, other)


class Passes(NamedTuple):
    repetitions: int
    examples: Counter[tuple[int, int]]
    """How many have each count of passes and of runs."""


@dataclass(frozen=True)
class Metric:
    """One evaluator's scores. The counts are of runs, but for `examples`.

    >>> first = {"first": lambda repetition: repetition == 1}
    >>> experiment = run_experiment([{"input": 1}], abs, first, repetitions=2, progress=False)
    >>> metric = experiment.summary().metrics["first"]
    >>> metric.mean, metric.pass_at(2), metric.pass_all(2)
    (0.5, 1.0, 0.0)
    """

    mean: float | None
    interval: Interval | None
    """At 95%, by example or cluster. `None` if scores other than 0/1 are all equal."""
    examples: int
    """Those behind the mean."""
    scored: int
    failed: int
    """Runs whose task failed. Each counts as the worst score."""
    errored: int
    skipped: int
    unscored: int
    """Runs that the evaluator was never called on."""
    total: int
    labels: dict[str, int]
    flaky: list[str]
    """The ids of the examples whose repetitions disagree, on a 0/1 score or on a bare label."""
    passes: InitVar[Passes | None]
    direction: Direction = "maximize"
    """Whether higher scores are better, or lower."""
    by_people: bool = False
    """Whether these are people's labels, which may be on only some of the runs."""

    def __post_init__(self, passes: Passes | None) -> None:
        self._passes: Passes | None
        object.__setattr__(self, "_passes", passes)

    def pass_at(self, k: int) -> float | None:
        """The chance that at least one of `k` attempts at an example passes."""
        return self._average(chance_of_any, k)

    def pass_all(self, k: int) -> float | None:
        """The chance that all of `k` attempts at an example pass."""
        return self._average(chance_of_all, k)

    def _average(self, chance: Callable[[int, int, int], float], k: int) -> float | None:
        if self._passes is None:
            raise UsageError("pass_at and pass_all need scores of 0 and 1. Return a bool.")
        repetitions, examples = self._passes
        if not isinstance(k, numbers.Integral) or not 1 <= k <= repetitions:
            raise UsageError(
                f"k must be a whole number from 1 to the experiment's repetitions, {repetitions}, "
                f"not {k!r}."
            )
        usable = {outcome: count for outcome, count in examples.items() if outcome[1] >= k}
        total = sum(chance(*outcome, k) * count for outcome, count in usable.items())
        return total / sum(usable.values()) if usable else None


@dataclass(frozen=True, repr=False)
class Summary(Reported):
    """An experiment's means, each with its interval and counts, and its latency and usage."""

    name: str
    status: ExperimentStatus
    repetitions: int
    metrics: dict[str, Metric]
    totals: dict[str, EvaluationResult]
    """The results of summary evaluators."""
    total_errors: dict[str, str]
    """The errors of summary evaluators."""
    runs: int
    failed: int
    missing: int
    latency_p50: float | None
    """Seconds, over the tasks that succeeded with no call replayed."""
    latency_p95: float | None
    latency_p99: float | None
    task_usage: Usage
    evaluator_usage: Usage | None
    """With the calls in `harness()`. `None` in a slice, since it is kept for the whole."""
    by: str | None
    slices: dict[SliceName, "Summary"]
    unpriced_runs: Unpriced | None = None
    """Set when the cost of the tasks is unknown."""
    unpriced_evaluations: Unpriced | None = None
    """Set when the cost of the evaluators is unknown."""
    cached_calls: int = 0
    """How many calls were replayed: of tasks and, except in a slice, of evaluators."""
    cached_age: float | None = None
    """Seconds: how old the oldest of them was."""
    reused_runs: int = 0
    saved: float | None = 0.0
    """Dollars that replaying and reusing spared. `None` when a price is unknown."""
    first_output_p50: float | None = None
    """Seconds until the first piece, over the streams that succeeded with no call replayed."""
    first_output_p95: float | None = None
    unit: str = "run"
    """What `runs` counts: `"trace"` or `"session"` for live traffic."""
    has_harness: bool = False
    """Whether `evaluator_usage` holds calls in `harness()`, such as a simulated user's."""


def summarise(results: Results, by: Key | None = None, cluster: Cluster = None) -> Summary:
    record = results.record
    outlines = Outlines(results.store, record)
    clusters = own_clusters(outlines, cluster)
    worst = {name: grid.worst_score() for name, grid in results.metrics.items()}

    whole = range(record.example_count)

    def part(rows: Indices | slice) -> Summary:
        runs, ordinals = results.runs.take(rows), whole if isinstance(rows, slice) else rows
        p50, p95, p99 = latency_percentiles(runs)
        first_p50, first_p95, _ = _percentiles(runs.first_output, runs.succeeded)
        metrics = {
            name: metric_of(
                grid.take(rows),
                runs,
                worst[name],
                None if clusters is None else clusters[rows],
                lambda at: outlines.rows[ordinals[at]].id,
            )
            for name, grid in results.metrics.items()
        }
        return Summary(
            name=record.name,
            status=status_of(record),
            repetitions=record.repetitions,
            metrics=metrics,
            totals={},
            total_errors={},
            runs=int(runs.present.sum()),
            failed=int(runs.failed.sum()),
            missing=int((~runs.present).sum()),
            latency_p50=p50,
            latency_p95=p95,
            latency_p99=p99,
            first_output_p50=first_p50,
            first_output_p95=first_p95,
            task_usage=task_usage(runs),
            evaluator_usage=None,
            by=None,
            slices={},
            unpriced_runs=unpriced_runs(runs),
            **_replays(runs),
        )

    values = [] if by is None else values_of("by", by, outlines.part(np.array(whole)))
    return replace(
        part(slice(None)),
        totals={name: total.result for name, total in record.totals.items() if total.result},
        total_errors={name: total.error for name, total in record.totals.items() if total.error},
        evaluator_usage=results.evaluator_usage,
        has_harness=any(each.evaluator == HARNESS for each in results.outlines),
        unpriced_runs=explain_unpriced_runs(results),
        unpriced_evaluations=explain_unpriced_evaluations(results),
        **replays_in(results),
        by=title_of(by),
        slices={name: part(rows) for name, rows in slices_of(values).items()},
    )


def metric_of(
    grid: ScoreGrid,
    runs: RunGrid,
    worst: float,
    clusters: Indices | None,
    id_of: Callable[[int], str],
) -> Metric:
    scores = grid.counting_failures(worst)
    means = example_means(scores)
    if (unknown := np.isnan(means)).any():
        means, clusters = means[~unknown], None if clusters is None else clusters[~unknown]
    binary = grid.gives_scores and is_binary(scores)
    interval = within(mean_interval(means, clusters=clusters), grid.evaluator.bounds, scores)
    labels = Counter(grid.label[grid.scored & np.not_equal(grid.label, np.array(None))].tolist())
    return Metric(
        mean=float(means.mean()) if means.size else None,
        interval=interval,
        examples=means.size,
        scored=int(grid.scored.sum()),
        failed=int(grid.failed.sum()),
        errored=int(grid.errored.sum()),
        skipped=int(grid.skipped.sum()),
        unscored=int(never_scored(grid, runs).sum()),
        total=int(runs.present.sum()),
        labels=dict(labels.most_common()),
        flaky=list(map(id_of, np.flatnonzero(_disagreeing(grid, scores, binary)).tolist())),
        passes=_passes(scores) if binary else None,
        direction=grid.evaluator.direction,
        by_people=grid.by_people,
    )


def within(interval: Interval | None, bounds: Interval | None, scores: Floats) -> Interval | None:
    """A mean's interval, cut to the values that it can take."""
    low, high = likely_bounds(bounds, scores)
    return interval and (max(interval[0], low), min(interval[1], high))


def likely_bounds(declared: Interval | None, scores: Floats) -> Interval:
    low, high = -np.inf if (scores < 0).any() else 0.0, 1.0 if is_binary(scores) else np.inf
    return declared or (low, high)


def latency_percentiles(runs: RunGrid) -> list[float | None]:
    """The 50th, 95th and 99th, over the tasks that succeeded."""
    return _percentiles(runs.latency, runs.succeeded)


def _percentiles(seconds: Floats, wanted: Flags) -> list[float | None]:
    if not (known := seconds[wanted & ~np.isnan(seconds)]).size:
        return [None] * 3
    return list(np.percentile(known, [50, 95, 99], overwrite_input=True).tolist())


def task_usage(runs: RunGrid) -> Usage:
    tokens = int(runs.input_tokens.sum()), int(runs.output_tokens.sum())
    return Usage(*tokens, cost=_known(runs.cost.sum()), paid=_known(runs.paid.sum()))


def replays_in(results: Results) -> dict[str, Any]:
    return _replays(results.runs, results.outlines)


def _replays(runs: RunGrid, outlines: Sequence[MetricOutline] = ()) -> dict[str, Any]:
    """The summary's fields about what was not paid for again."""
    calls = int(runs.cached_calls.sum()) + sum(each.cached_calls for each in outlines)
    ages = [runs.cached_age.max(initial=0)]
    ages += ((each.cached_age or 0) / SECOND for each in outlines)
    spared = runs.reused | (runs.cached_calls > 0)
    saved = (runs.cost[spared] - runs.paid[spared]).sum()
    for each in outlines:
        if each.cached_calls or each.paid != each.cost:
            saved += np.nan if each.cost is None or each.paid is None else each.cost - each.paid
    return {
        "cached_calls": calls,
        "cached_age": float(max(ages)) if calls else None,
        "reused_runs": int(runs.reused.sum()),
        "saved": _known(saved),
    }


def _known(dollars: float) -> float | None:
    return None if np.isnan(dollars) else float(dollars)


def _disagreeing(grid: ScoreGrid, scores: Floats, binary: bool) -> Flags:
    if binary:
        return np.asarray((scores == 0).any(axis=1) & (scores == 1).any(axis=1))
    if grid.gives_scores:
        return np.zeros(len(scores), bool)
    return np.array([len(set(labels) - {None}) > 1 for labels in grid.label.tolist()])


def _passes(scores: Floats) -> Passes:
    repetitions, examples = scores.shape[1], Counter[tuple[int, int]]()
    small = np.min_scalar_type(repetitions)
    passes, runs = (flags.sum(axis=1, dtype=small) for flags in (scores == 1, ~np.isnan(scores)))
    for count in np.unique(runs).tolist():
        found, times = np.unique(passes[runs == count], return_counts=True)
        examples.update({(int(each), count): int(n) for each, n in zip(found, times, strict=True)})
    return Passes(repetitions, examples)
