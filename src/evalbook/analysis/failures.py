"""The worst runs of an experiment, or the regressions of a comparison, each with its reason."""

from dataclasses import dataclass

import numpy as np

from evalbook.analysis.changes import Change, reasons_for, runs_in
from evalbook.analysis.gists import contrasted, shortened
from evalbook.analysis.results import Flags, Floats, Results, default_metrics, grid_of
from evalbook.analysis.subjects import Subject
from evalbook.records import Example
from evalbook.stats.means import is_binary
from evalbook.store.paging import chunks, examples_by_id
from evalbook.values import Json, decode

_ROOM = 1000


@dataclass(frozen=True)
class Failure:
    example: Example
    run_id: str
    metric: str
    output: Json
    score: float | None
    """`None` if the evaluator gave none."""
    reason: str | None
    change: Change | None = None
    """Of a regression, whose `score` is the mean over repetitions."""

    @classmethod
    def of(cls, change: Change, metric: str) -> "Failure":
        output, reason = change.candidate_output, change.candidate_reason
        run_id = change.candidate_run_id
        return cls(change.example, run_id, metric, output, change.candidate, reason, change)

    def to_dict(self) -> dict[str, Json]:
        """With long values shortened."""
        found = {
            "example_id": self.example.id,
            "run_id": self.run_id,
            "metric": self.metric,
            "input": shortened(self.example.input, _ROOM),
            "expected": shortened(self.example.output, _ROOM),
            "output": shortened(self.output, _ROOM),
            "score": self.score,
            "reason": shortened(self.reason, _ROOM),
        }
        if change := self.change:
            before = shortened(change.baseline_output, _ROOM)
            if before == found["output"] and change.baseline_output != self.output:
                outputs = [change.baseline_output, self.output]
                before, found["output"], _ = contrasted(outputs, None, _ROOM)
            found |= {
                "baseline_run_id": change.baseline_run_id,
                "baseline_output": before,
                "baseline_score": change.baseline,
                "baseline_reason": shortened(change.baseline_reason, _ROOM),
            }
        return found


def failing_metric(results: Results) -> str | None:
    """The first on which an evaluator erred, or a run missed the best score that there is."""
    for name in default_metrics(results):
        grid = results.metrics[name]
        best = best_score(grid.evaluator.bounds, grid.evaluator.direction, grid.score)
        if grid.errored.any() or (best is not None and (abs(grid.score - best) > 0).any()):
            return name
    return None


def worst_runs(results: Results, subject: Subject, limit: int) -> tuple[list[Failure], int]:
    """Errors come first, and an example's further repetitions last. Also how many there are.

    A run with the best possible score is no failure. Without bounds, any run could be one.
    """
    (stored, _, side), grid = subject.sides[0], grid_of(results, subject.metric)
    broken: Flags = results.runs.failed | (grid.errored if grid else False)
    scores = np.broadcast_to(side.each_run, broken.shape)
    best = best_score(grid.evaluator.bounds if grid else None, subject.direction, scores)
    wrong = broken | (~np.isnan(scores) & (scores != best))
    gains = np.where(broken, -np.inf, -scores if subject.direction == "minimize" else scores)
    turn = np.argsort(np.argsort(np.where(wrong, gains, np.inf), axis=1, kind="stable"), axis=1)
    places = np.argwhere(wrong)[np.lexsort([gains[wrong], turn[wrong]])]
    found = []
    for page in chunks(places[:limit].tolist()):
        runs = runs_in(stored, [(ordinal, column + 1) for ordinal, column in page])
        ids = (run.example_id for run in runs)
        examples = examples_by_id(stored.store, stored.record.selection, ids)
        for run, reason in zip(runs, reasons_for(stored, side.source, runs), strict=True):
            score = float(scores[run.ordinal, run.repetition - 1])
            example, known = examples[run.example_id].to_example(), not np.isnan(score)
            output = decode(run.output)
            found.append(
                Failure(
                    example, run.key.id, subject.metric, output, score if known else None, reason
                )
            )
    return found, len(places)


def best_score(bounds: tuple[float, float] | None, direction: str, scores: Floats) -> float | None:
    ends = bounds or ((0, 1) if is_binary(scores) else None)
    return ends[direction == "maximize"] if ends else None
