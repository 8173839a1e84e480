"""Summarises one experiment. Failures count."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from evalbook.analysis.results import Results, RunGrid, ScoreGrid, example_means
from evalbook.records import EvaluationResult, ExperimentStatus, Usage
from evalbook.store.liveness import status_of


@dataclass(frozen=True)
class Metric:
    """One evaluator's scores. The counts are of runs."""

    mean: float | None
    scored: int
    failed: int
    """Runs whose task failed. Each counts as the worst score."""
    errored: int
    skipped: int
    total: int
    labels: dict[str, int]


@dataclass(frozen=True)
class Summary:
    name: str
    status: ExperimentStatus
    metrics: dict[str, Metric]
    totals: dict[str, EvaluationResult]
    """The results of summary evaluators."""
    total_errors: dict[str, str]
    """The errors of summary evaluators."""
    runs: int
    failed: int
    missing: int
    latency_p50: float | None
    """Seconds, over the tasks that succeeded."""
    latency_p95: float | None
    latency_p99: float | None
    task_usage: Usage
    evaluator_usage: Usage


def summarise(results: Results) -> Summary:
    record, runs = results.record, results.runs
    latencies = runs.latency[runs.present & ~runs.failed]
    p50, p95, p99 = (
        np.percentile(latencies, [50, 95, 99]).tolist() if latencies.size else [None] * 3
    )
    return Summary(
        name=record.name,
        status=status_of(record),
        metrics={name: _metric(grid, runs) for name, grid in results.metrics.items()},
        totals={name: total.result for name, total in record.totals.items() if total.result},
        total_errors={name: total.error for name, total in record.totals.items() if total.error},
        runs=int(runs.present.sum()),
        failed=int(runs.failed.sum()),
        missing=int((~runs.present).sum()),
        latency_p50=p50,
        latency_p95=p95,
        latency_p99=p99,
        task_usage=_usage(runs),
        evaluator_usage=results.evaluator_usage,
    )


def _metric(grid: ScoreGrid, runs: RunGrid) -> Metric:
    means = example_means(grid.counting_failures(grid.worst_score()))
    means = means[~np.isnan(means)]
    labels = Counter(label for label in grid.label[grid.scored] if label is not None)
    return Metric(
        mean=float(means.mean()) if means.size else None,
        scored=int(grid.scored.sum()),
        failed=int(grid.failed.sum()),
        errored=int(grid.errored.sum()),
        skipped=int(grid.skipped.sum()),
        total=int(runs.present.sum()),
        labels=dict(labels.most_common()),
    )


def _usage(runs: RunGrid) -> Usage:
    cost = float(runs.cost[runs.present].sum())
    tokens = (int(np.nansum(grid)) for grid in (runs.input_tokens, runs.output_tokens))
    return Usage(*tokens, cost=None if np.isnan(cost) else cost)  # type: ignore[misc]
