"""What an explanation is about: one metric's scores, and the runs that lie behind them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from evalbook.analysis.changes import (
    Stored,
    chosen_runs,
    reasons_for,
)
from evalbook.analysis.groups import Cluster, Outlines, own_clusters
from evalbook.analysis.pairing import SideScores, side_scores
from evalbook.analysis.results import (
    SUCCEEDED,
    Floats,
    Indices,
    Results,
    default_metrics,
    grid_of,
    require_metrics,
)
from evalbook.analysis.summary_metrics import SummaryMetric
from evalbook.errors import UsageError
from evalbook.records import Example
from evalbook.rows.experiments import Direction
from evalbook.rows.results import RunRow
from evalbook.rows.traces import TraceOutline
from evalbook.stats.means import differences
from evalbook.store.paging import examples_by_id, read_in_pages

_ALPHA = 0.05


class ScoredSide(NamedTuple):
    stored: Stored
    ordinals: Indices
    scores: SideScores


class Reply(NamedTuple):
    """What a live trace or session gave, which a case has in place of a run."""

    output: str
    error: str | None
    source: TraceOutline


class Case(NamedTuple):
    """One example, with each side's mean score and the run that best shows how it fared."""

    example: Example
    scores: list[float]
    runs: Sequence[RunRow | Reply]
    reason: str | None
    """For the last of the runs."""


class Explainable(Protocol):
    """What the views of an explanation need: a `Subject`, or its like for live traffic."""

    is_paired: ClassVar[bool]

    @property
    def metric(self) -> str: ...
    @property
    def noun(self) -> str: ...
    @property
    def is_comparison(self) -> bool: ...
    @property
    def is_classifier(self) -> bool: ...
    @property
    def rows(self) -> Indices: ...
    def cases(self, rows: Indices, start: int, count: int) -> list[Case]: ...


@dataclass(frozen=True, eq=False)
class Subject:
    """A row is an index into the sides' arrays."""

    metric: str
    direction: Direction
    sides: list[ScoredSide]
    """The experiment, after its baseline if it has one."""
    among: Indices
    """The rows that count."""
    clusters: Indices | None
    alpha: float
    is_classifier: bool = False
    """Then the scores say which answers are right, and their mean is not the metric."""

    is_paired: ClassVar[bool] = True
    noun: ClassVar[str] = "example"

    @property
    def is_comparison(self) -> bool:
        return len(self.sides) > 1

    @cached_property
    def values(self) -> Floats:
        """Each row's mean score, or its difference from the baseline's."""
        means = [side.scores.mean for side in self.sides]
        return differences(*means) if self.is_comparison else means[0]

    @cached_property
    def gains(self) -> Floats:
        """The values, signed so that more is better."""
        return -self.values if self.direction == "minimize" else self.values

    @cached_property
    def rows(self) -> Indices:
        """Those that count and have a value, in the dataset's order."""
        return np.sort(self.among[~np.isnan(self.values[self.among])])

    def runs(self, rows: list[int]) -> Iterator[tuple[RunRow, ...]]:
        return itertools.chain.from_iterable(self.run_pages(rows))

    def run_pages(self, rows: list[int]) -> Iterator[list[tuple[RunRow, ...]]]:
        """For each row, the baseline's best run if there is a baseline, and then the worst run."""
        is_high = self.direction == "minimize"

        def read(page: list[int]) -> list[tuple[RunRow, ...]]:
            highest = [not is_high, is_high][-len(self.sides) :]
            sides = zip(self.sides, highest, strict=True)
            runs = (chosen_runs(*side, page, [high] * len(page)) for side, high in sides)
            return list(zip(*runs, strict=True))

        return read_in_pages(rows, read, lambda runs: sum(len(each.output) for each in runs))

    def cases(self, rows: Indices, start: int, count: int) -> list[Case]:
        """Some of these rows, counted from the one that fared worst."""
        chosen = rows[np.argsort(self.gains[rows], kind="stable")][start : start + count].tolist()
        runs, (store, record) = list(self.runs(chosen)), self.sides[-1].stored
        examples = examples_by_id(store, record.selection, (each[-1].example_id for each in runs))
        last = self.sides[-1]
        reasons = reasons_for(last.stored, last.scores.source, [each[-1] for each in runs])
        return [
            Case(
                examples[each[-1].example_id].to_example(),
                [float(side.scores.mean[row]) for side in self.sides],
                list(each),
                reason,
            )
            for row, each, reason in zip(chosen, runs, reasons, strict=True)
        ]


def subject_in(
    results: Results,
    metric: str | None = None,
    cluster: Cluster = None,
    summary: SummaryMetric | None = None,
) -> Subject:
    """One experiment, by default on the first metric whose scores vary."""
    if metric is None:
        scored = [each for each in default_metrics(results) if results.metrics[each].has_scores]
        varied = [each for each in scored if _varies(results, each)]
        metric = next(iter(varied + scored), SUCCEEDED)
    record, ordinals = results.record, np.arange(results.record.example_count)
    if summary:
        (scores,) = summary.right_answers(summary.runs([results], [ordinals]))
        direction: Direction = "maximize"
    elif metric in record.totals and metric not in results.metrics:
        raise no_scores_to_explain(metric)
    else:
        require_metrics("metric", [metric], results)
        grid = grid_of(results, metric)
        scores = side_scores(results, grid, ordinals, grid.worst_score() if grid else 0, metric)
        direction = grid.evaluator.direction if grid else "minimize"
    clusters = own_clusters(Outlines(results.store, record), cluster)
    side = ScoredSide(Stored(results.store, record), ordinals, scores)
    return Subject(metric, direction, [side], ordinals, clusters, _ALPHA, bool(summary))


def no_scores_to_explain(metric: str) -> UsageError:
    return UsageError(
        f"{metric!r} is a summary metric, which gives no example a score of its own. "
        "Name a metric that does."
    )


def _varies(results: Results, metric: str) -> bool:
    grid = results.metrics[metric]
    scores = grid.counting_failures(grid.worst_score())
    return bool(np.nanmax(scores) > np.nanmin(scores))
