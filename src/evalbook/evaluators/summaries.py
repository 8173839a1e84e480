"""Makes metrics of summary evaluators, given or stored, to compare and to rank on."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evalbook.analysis.groups import Cluster
from evalbook.analysis.results import Indices, Results, default_metrics
from evalbook.analysis.subjects import Subject, subject_in
from evalbook.analysis.summary_metrics import Pool, SummaryMetric
from evalbook.binding.evaluator import read_results
from evalbook.binding.steps import Evaluators, Step, summary_steps
from evalbook.engine.threads import background_loop
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.classes import classifier_of, stored_classification
from evalbook.records import EvaluationResult
from evalbook.rows.experiments import ExperimentRecord, Total
from evalbook.stats.resampling import Answers


def summary_metrics(
    results: Sequence[Results], given: Evaluators, named: Iterable[str]
) -> dict[str, SummaryMetric]:
    """Each result of the `given` evaluators, and the stored ones among the `named` metrics."""
    scored = {name for each in results for name in each.metrics}
    steps, metrics = summary_steps(given), {}
    wanted = [
        name
        for name in dict.fromkeys(named)
        if name not in scored and any(name in each.record.totals for each in results)
    ]
    if not steps and not wanted:
        return {}
    pool = Pool(results)
    for step in steps:
        for name, metric in _metrics(step, pool, results):
            if name in scored or name in metrics:
                raise UsageError(
                    f"Two metrics are named {name!r}. Name the summary evaluator with a dict: "
                    'summary_evaluators={"other_name": ...}.'
                )
            metrics[name] = metric
    for name in wanted:
        if name not in metrics:
            metrics.update(_metrics(_stored_step(name, results), pool, results))
    return metrics


def stored_classifications(records: Iterable[ExperimentRecord]) -> list[str]:
    totals = (each for record in records for each in record.totals.items())
    return [*{name: None for name, total in totals if stored_classification(name, total.result)}]


def subject_for(results: Results, metric: str | None, cluster: Cluster = None) -> Subject:
    """One experiment's metric to explain, which may be a stored classification."""
    stored = [
        each for each in stored_classifications([results.record]) if each not in results.metrics
    ]
    if metric is None and stored and not default_metrics(results):
        metric = stored[0]
    summary = summary_metrics([results], None, [metric])[metric] if metric in stored else None
    return subject_in(results, metric, cluster, summary)


def with_totals(results: Results, metrics: dict[str, SummaryMetric]) -> Results:
    """As if the experiment had been run with these summary evaluators. Nothing is stored."""
    totals = dict(results.record.totals)
    for name, metric in metrics.items():
        score = metric.value(metric.pool.grid(results)[:, None])
        totals[name] = Total(name, EvaluationResult(None if math.isnan(score) else score))
    return replace(results, record=replace(results.record, totals=totals))


def _stored_step(name: str, results: Sequence[Results]) -> Step:
    """The first experiment's settings hold for all, so a candidate cannot choose easier ones."""
    for total in filter(None, (each.record.totals.get(name) for each in results)):
        if evaluator := stored_classification(name, total.result):
            return summary_steps([evaluator])[0]
    raise UsageError(
        f"{name!r} is a summary evaluator, and a test must call it again. "
        "Pass the function in summary_evaluators= (--summary-evaluator)."
    )


def _metrics(
    step: Step, pool: Pool, results: Sequence[Results]
) -> Iterator[tuple[str, SummaryMetric]]:
    assert step.evaluator
    settings = step.evaluator.direction, step.evaluator.bounds
    if step.evaluator.kind != "CODE":
        raise UsageError(
            f"A test calls {step.name!r} thousands of times, so it must be of the kind CODE. "
            "Score each run with an evaluator, and summarise those scores from `runs`."
        )
    if classifier := classifier_of(step.function):
        try:
            answers = Answers(*classifier.read(pool.column("outputs"), pool.column("expected")))
        except DataError as error:
            raise DataError(
                f"{step.name!r} cannot be worked out. {error} Pass it in summary_evaluators=."
            ) from None
        score = partial(answers.score, name=classifier.score)
        metric = SummaryMetric(pool, score, *settings, answers.cell_of, answers, classifier.score)
        yield step.name, metric
        return
    names: dict[str, float] = {}
    for each in results:
        try:
            runs = pool.grid(each)
            names |= _scores(step, pool, runs[runs >= 0]) if each.runs.present.any() else {}
        except Exception as error:
            raise DataError(
                f"The summary evaluator {step.name!r} failed on {each.record.name!r}, with "
                f"{type(error).__name__}: {error}"
                + " (A failed run's output is None.)"
                * bool(each.runs.failed.any())
            ) from error
    if not names and any(each.runs.present.any() for each in results):
        raise UsageError(f"The summary evaluator {step.name!r} gives no score. Return a number.")
    kinds = None if step.binding.asks_for("runs") else pool.outputs
    for name in names or [step.name]:
        yield name, SummaryMetric(pool, _scorer(step, pool, name), *settings, kinds)


def _scorer(step: Step, pool: Pool, name: str) -> Callable[[Indices], float]:
    def score(runs: Indices) -> float:
        try:
            return _scores(step, pool, runs).get(name, math.nan)
        except Exception:  # A slice or a draw may lack what it needs, such as a second class.
            return math.nan

    return score


def _scores(step: Step, pool: Pool, runs: Indices) -> dict[str, float]:
    assert step.evaluator
    numbers = np.ravel(runs).tolist()
    value = step.binding.call(
        step.function, lambda name: list(map(pool.column(name).__getitem__, numbers))
    )
    if inspect.isawaitable(value):
        value = asyncio.run_coroutine_threadsafe(_awaited(value), background_loop()).result()
    found = read_results(value, step.evaluator.bounds)
    return {each.name or step.name: each.score for each in found if each.score is not None}


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value
