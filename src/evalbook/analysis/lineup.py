"""Lines up several experiments on one metric, with a column for each example that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evalbook.analysis.groups import Cluster, Key, Outlines, SliceName, clusters_among
from evalbook.analysis.pairing import (
    PairedScores,
    SideScores,
    pair_examples,
    shared_scale,
    side_scores,
)
from evalbook.analysis.results import Floats, Indices, Results, grid_of
from evalbook.analysis.summary_metrics import SummaryMetric
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import Code, EvaluatorRecord
from evalbook.store.liveness import status_of

_GRIDS = ("ordinals", "means", "unscored")


@dataclass(frozen=True, slots=True)
class Lineup:
    results: Sequence[Results]
    finished: list[bool]
    settings: EvaluatorRecord
    ordinals: Indices
    """By experiment and example, or -1 where the experiment has no run of it."""
    means: Floats
    """Over repetitions, with the worst score for a failure, and NaN for no score."""
    unscored: Floats
    clusters: Indices | None
    slices: dict[SliceName, Indices]
    unpaired: int
    scores: Sequence[Floats]
    """For each experiment, by example and repetition."""
    worst: float
    summary: SummaryMetric | None = None
    """Then `means` only tell which examples ran and, for a classifier, which were right."""

    @property
    def sign(self) -> int:
        return -1 if self.settings.direction == "minimize" else 1

    def runs(self, rows: Sequence[int]) -> tuple[Indices, Indices | None]:
        """For the summary metric, the runs that these experiments share, and their clusters."""
        assert self.summary
        runs = self.summary.runs([self.results[row] for row in rows], list(self.ordinals[[*rows]]))
        shared = (runs >= 0).any(axis=(1, 2))
        return runs[shared], None if self.clusters is None else self.clusters[shared]

    def paired(self, baseline: int, candidate: int) -> PairedScores:
        old, new = (
            SideScores(self.scores[row], self.means[row], self.scores[row], self.unscored[row])
            for row in (baseline, candidate)
        )
        return PairedScores(self.settings.direction, old, new, self.settings.bounds, self.worst)

    def take(self, columns: Indices) -> "Lineup":
        grids = {name: getattr(self, name)[:, columns] for name in _GRIDS}
        clusters = None if self.clusters is None else self.clusters[columns]
        scores = [each[columns] for each in self.scores]
        return replace(self, **grids, scores=scores, clusters=clusters, slices={}, unpaired=0)

    def only(self, rows: list[int]) -> "Lineup":
        grids = {name: getattr(self, name)[rows] for name in _GRIDS}
        results, finished = [self.results[at] for at in rows], [self.finished[at] for at in rows]
        scores = [self.scores[at] for at in rows]
        return replace(self, **grids, scores=scores, results=results, finished=finished)


def line_up(
    results: Sequence[Results],
    metric: str,
    by: Key | None,
    cluster: Cluster,
    summary: SummaryMetric | None = None,
) -> Lineup:
    """The examples are those that all finished ones share or, with none, all that have begun."""
    finished = [status_of(each.record) == ExperimentStatus.COMPLETED for each in results]
    begun = [
        each.record.stop_reason not in ("beaten", "failing") and bool(each.runs.present.any())
        for each in results
    ]
    deciding = np.flatnonzero(finished if any(finished) else begun if any(begun) else [True])
    first = results[deciding[0]]
    own, count = Outlines(first.store, first.record), first.record.example_count
    grids = [grid_of(each, metric) for each in results]
    settings, worst = shared_scale(grids)
    if summary:
        settings = EvaluatorRecord(Code(metric), "CODE", summary.direction, summary.bounds)
    ordinals = np.full((len(results), count), -1)
    means, unscored = np.full((2, len(results), count), np.nan)
    runs = [np.full((count, each.record.repetitions), np.nan) for each in results]
    foreign: set[str] = set()
    sides = []
    for at, each in enumerate(results):
        sides.append(theirs := Outlines(each.store, each.record))
        pairing = pair_examples(theirs, own, cluster=False)
        if pairing.unpaired:
            foreign |= {row.id for row in theirs.rows} - {row.id for row in own.rows}
        ran = each.runs.present[pairing.baseline].any(axis=1)
        columns, rows = pairing.candidate[ran], pairing.baseline[ran]
        scores = side_scores(each, grids[at], rows, worst, metric)
        ordinals[at, columns], means[at, columns] = rows, scores.mean
        unscored[at, columns], runs[at][columns] = scores.unscored, scores.runs
        if summary:
            right = summary.right_answers(summary.runs([each], [rows]))
            means[at, columns] = right[0].mean if right else 0
    is_shared = np.asarray((ordinals[deciding] >= 0).all(axis=0))
    shared, column = np.flatnonzero(is_shared), np.cumsum(is_shared) - 1
    slices = pair_examples(own, own, by, cluster=False).slices
    slices = {name: column[each[is_shared[each]]] for name, each in slices.items()}
    whole = Lineup(
        results, finished, settings, ordinals, means, unscored, None, {}, 0, runs, worst, summary
    )
    return replace(
        whole.take(shared),
        clusters=clusters_among([(sides[at], ordinals[at, shared]) for at in deciding], cluster),
        slices={name: members for name, members in slices.items() if members.size},
        unpaired=count + len(foreign) - shared.size,
    )
