"""Lets GEPA search: gives it scores and new texts, notes what it keeps, and tells it to stop."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import gepa.api
import numpy as np
from gepa.core.adapter import EvaluationBatch
from gepa.core.state import GEPAState

from evalbook import words
from evalbook.analysis.changes import Stored
from evalbook.analysis.failures import best_score
from evalbook.analysis.results import (
    Floats,
    ScoreGrid,
    default_metrics,
    example_means,
    grid_of,
    require_metrics,
)
from evalbook.errors import EvalbookError, UsageError
from evalbook.optimizing.budget import Budget, Ended
from evalbook.optimizing.entry import Entry
from evalbook.optimizing.trials import Params, Trials
from evalbook.optimizing.writer import Writer, feedback_on, question_for, text_in
from evalbook.rows.experiments import Candidate
from evalbook.stats.means import is_binary
from evalbook.values import canonical

Texts = dict[str, str]

_EXAMPLES_SHOWN = 3
_MOST_USELESS_REPLIES = 20
_SHARE_KEPT = 1 / 3
"""Of the rewrites, as a dry run assumes."""


class Searcher:
    """GEPA's adapter. An example is its ordinal, and a gain is a score for which more is better."""

    def __init__(self, entry: Entry, trials: Trials, writer: Writer, budget: Budget) -> None:
        self._entry, self._trials, self._writer, self._budget = entry, trials, writer, budget
        search, ordinals = entry.search, {id: at for at, id in enumerate(trials.ids)}
        self._original, self._metric = search.original, search.metric or ""
        self._learning = [ordinals[id] for id in search.learning]
        self._scoring = [ordinals[id] for id in search.scoring]
        self._sign, self._worst, self._usual, self._perfect = 1, math.inf, 0.0, math.inf
        self._gains: dict[tuple[str, int], float] = {}
        """What GEPA was told of each candidate and example."""
        self._parents: dict[str, str] = {}
        self._kept: list[Candidate] = []
        self._error: Exception | None = None
        self._unsound = self._useless = self._idle = 0

    def run(self) -> None:
        """Search until something ends it, and store what was found."""
        try:
            self._begin()
            gepa.api.optimize(
                {name: self._original[name] for name in self._entry.search.tune},
                trainset=self._learning,
                valset=self._scoring,
                adapter=cast(Any, self),  # Its protocol asks for an attribute, not a method.
                skip_perfect_score=False,  # Which score is perfect may show only later.
                reflection_minibatch_size=min(_EXAMPLES_SHOWN, len(self._learning)),
                stop_callbacks=self._between_rounds,
                logger=SimpleNamespace(log=lambda message: None),
                track_best_outputs=False,
                seed=0,
                # It would pickle its state to a folder, and report to these trackers.
                run_dir=None,
                use_wandb=False,
                use_mlflow=False,
            )
        except Ended as ending:
            if not self._kept:
                raise UsageError(self._too_little()) from None
            self._save(ending=str(ending))

    def rehearse(self, count: int) -> str:
        """Run the original on a few examples, ask the writer once, and project the whole."""
        ordinals = list(dict.fromkeys([*self._scoring, *self._learning]))[:count]
        repetitions, budget = self._entry.record.repetitions, self._budget
        try:
            self._measure(ordinals)
            self._rewrite(self._original, self._entry.search.tune[0], ordinals[:_EXAMPLES_SHOWN])
        except Ended:
            return self._too_little()
        scoring = len(self._scoring) * repetitions
        each_round = 2 * _EXAMPLES_SHOWN * repetitions + scoring * _SHARE_KEPT
        return budget.projected(scoring, each_round, self._writer.dearest)

    def _begin(self) -> None:
        # A few runs show what the test will cost, before more is spent.
        for ordinals in (self._scoring[:_EXAMPLES_SHOWN], self._scoring):
            self._trials.results(self._original, ordinals)
            self._budget.original = self._budget.best = self._trials.per_run(self._original)
        self._measure(self._scoring)

    def _measure(self, ordinals: list[int]) -> None:
        """Learn from the original's scores which metric is meant, and how to read it."""
        results = self._trials.results(self._original, ordinals)
        if self._entry.notes.get("unscored"):  # The cause may have been mended.
            results = self._trials.results(self._original, ordinals, retry=True)
        metric = self._metric or next(iter(default_metrics(results)), None)
        if metric is None:
            raise UsageError("A search needs scores. Have an evaluator return a number or a bool.")
        grid = grid_of(results, metric)
        if not results.runs.succeeded.any() or (grid and not grid.scored.any()):
            self._entry.note("unscored", True)
            raise EvalbookError(
                f"The original got no score for {metric!r}, so there is nothing to improve on. "
                f"To see why: evalbook failures {results.record.id}"
            )
        require_metrics("metric", [metric], results)
        assert grid
        if self._entry.notes.get("unscored"):
            self._entry.note("unscored", False)
        grid, self._metric = grid.take(np.array(ordinals)), metric
        bounds, direction = grid.evaluator.bounds, grid.evaluator.direction
        self._sign = 1 if direction == "maximize" else -1
        if (best := best_score(bounds, direction, grid.score)) is not None:
            self._perfect = self._sign * best
        self._usual = float(np.nanmean(self._gains_in(grid)))
        self._budget.original = self._budget.best = self._trials.per_run(self._original)
        self._entry.update(metric=metric, direction=direction)

    def evaluate(
        self, batch: list[int], candidate: Texts, capture_traces: bool = False
    ) -> EvaluationBatch[int, None]:
        """Where the evaluator gave no score, a candidate counts as equal to its parent."""
        key = canonical(params := self._original | candidate)
        if new := [at for at in batch if (key, at) not in self._gains]:
            grid = grid_of(self._trials.results(params, new), self._metric)
            gains = self._gains_in(grid.take(np.array(new))) if grid else np.full(len(new), np.nan)
            for at, gain in zip(new, gains.tolist(), strict=True):
                parents = self._gains.get((self._parents.get(key, ""), at), self._usual)
                self._gains[key, at] = parents if math.isnan(gain) else gain
            self._idle = 0
        scores = [self._gains[key, at] for at in batch]
        return EvaluationBatch([None] * len(batch), scores, batch)

    def _gains_in(self, grid: ScoreGrid) -> Floats:
        """A failed run takes the worst score: without bounds, the worst that was seen."""
        if grid.evaluator.bounds is None and not is_binary(grid.score):
            self._perfect = math.inf  # It only looked like a pass or a fail.
        self._worst = min(self._worst, self._sign * grid.worst_score())
        return self._sign * example_means(grid.counting_failures(self._sign * self._worst))

    def make_reflective_dataset(
        self, candidate: Texts, eval_batch: Any, components_to_update: list[str]
    ) -> dict[str, list[dict[str, int]]]:
        shown = [{"ordinal": at} for at in dict.fromkeys(eval_batch.trajectories)]
        return dict.fromkeys(components_to_update, shown)

    def propose_new_texts(
        self,
        candidate: Texts,
        reflective_dataset: Mapping[str, Sequence[Mapping[str, int]]],
        components_to_update: list[str],
    ) -> Texts:
        """Nothing, for a reply that is not worth a run."""
        [name], params = components_to_update, self._original | candidate
        ordinals = [each["ordinal"] for each in reflective_dataset[name]]
        if min(self._gains[canonical(params), at] for at in ordinals) >= self._perfect:
            return {}
        try:
            new = self._rewrite(params, name, ordinals)
        except Exception as error:  # GEPA would swallow it, and ask again without end.
            self._error = error
            return {}
        if new is None or params | {name: new} in (each.params for each in self._kept):
            return {}
        self._useless = 0
        self._parents[canonical(params | {name: new})] = canonical(params)
        return {name: new}

    def _rewrite(self, params: Params, name: str, ordinals: list[int]) -> str | None:
        results = self._trials.results(params, ordinals)
        grid = grid_of(results, self._metric)
        if not grid or not (verdicts := self._verdicts(grid, ordinals)):
            return None
        source = grid.attempts.metric if grid.attempts else self._metric
        feedback = list(feedback_on(Stored(results.store, results.record), source, verdicts))
        question = question_for(params[name], feedback)
        runs_to_follow = (len(ordinals) + len(self._scoring)) * results.record.repetitions
        new = text_in(self._writer.ask(question, runs_to_follow), params[name])
        self._useless, self._unsound = self._useless + 1, self._unsound + (new is None)
        if self._budget.max_runs is None and not self._budget.spent.cost:
            raise UsageError("No call has cost anything, so max_cost is no limit. Pass max_runs.")
        return None if new == params[name].strip() else new

    def _verdicts(self, grid: ScoreGrid, ordinals: list[int]) -> dict[tuple[int, int], str]:
        """Each example's worst run, with its score in words. An evaluator's error tells nothing."""
        title, found = words.directed(self._metric, grid.evaluator.direction), {}
        best = f" The best is {self._sign * self._perfect:g}." if self._perfect < math.inf else ""
        for at in ordinals:
            gains = np.where(grid.failed[at], -np.inf, self._sign * grid.score[at])
            if not np.isnan(gains).all():
                column = int(np.nanargmin(gains))
                scored = f"It scored {grid.score[at, column]:g} on {title}.{best}"
                found[at, column + 1] = "The task failed." if grid.failed[at, column] else scored
        return found

    def _between_rounds(self, gepa_state: GEPAState[None, int]) -> bool:
        """GEPA asks whether to stop. The answer is an exception, as it is within a round."""
        if self._error:
            raise self._error
        found, parents = gepa_state.program_candidates, gepa_state.parent_program_for_candidate
        for at in range(len(self._kept), len(found)):
            self._keep(found[at], parents[at][0])
        self._idle += 1
        if any(self._sign * each.score >= self._perfect for each in self._kept):
            best = self._sign * self._perfect
            raise Ended(f"The search ended at a score of {best:g}, which it takes for the best.")
        if self._useless >= _MOST_USELESS_REPLIES:
            raise Ended(f"The writer's last {self._useless} replies held nothing new and sound.")
        if self._idle > max(_MOST_USELESS_REPLIES, len(self._learning)):
            raise Ended("The examples had nothing more to teach.")
        return False

    def _keep(self, texts: Texts, parent: int | None) -> None:
        key = canonical(params := self._original | texts)
        score = self._sign * float(np.mean([self._gains[key, at] for at in self._scoring])) + 0.0
        record = self._trials.results(params, self._scoring).record
        runs = len(self._gains) * record.repetitions
        self._kept.append(Candidate(params, parent, score, runs, record.id))
        best = max(self._kept, key=lambda each: self._sign * each.score)
        self._budget.best = self._trials.per_run(best.params)
        if len(self._kept) > len(self._entry.search.candidates):  # Else a resume is catching up.
            self._save(ending=None)

    def _save(self, ending: str | None) -> None:
        counts = {"replies": self._writer.replies, "unsound": self._unsound}
        self._entry.update(
            candidates=list(self._kept), ending=ending, **counts, **self._budget.totals()
        )

    def _too_little(self) -> str:
        budget = self._budget
        scoring = budget.original * len(self._scoring) * self._entry.record.repetitions
        return (
            f"The budget is too small to begin. The final test takes {budget.test_runs:,} runs, "
            f"about {words.dollars(budget.test_cost())}, and scoring one candidate about "
            f"{words.dollars(scoring)}. Raise it, or pass a sample of the examples."
        )
