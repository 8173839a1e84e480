"""Runs a sweep as a race: counts its runs in order, and records which variants are dropped."""

import difflib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from evalbook import words
from evalbook.analysis.groups import Outlines, clusters_among
from evalbook.analysis.results import Floats, Indices, Results, example_means, grid_of, load_results
from evalbook.analysis.steadiness import Attempts
from evalbook.analysis.stopping import Scale
from evalbook.binding.evaluator import BOOLEAN_LABELS
from evalbook.binding.steps import Step
from evalbook.engine.options import Log
from evalbook.engine.plans import Plan
from evalbook.errors import UsageError, suggest
from evalbook.records import ExperimentStatus
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import BUILT_IN_METRICS, Drop, EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunRow
from evalbook.stats.betting import Race

FAILING_AFTER_RUNS = 50
"""A variant whose first runs all fail is stopped, so that it does not fail through the dataset."""

_MAX_TRIAL_RUNS = 3


def sweep_order(ids: Sequence[str], clusters: Indices | None) -> list[list[int]]:
    """The ordinals of each cluster, in a random order that edits elsewhere leave as it is."""
    hashes = [hash_text(f"sweep {id}") for id in ids]
    members: dict[int, list[int]] = {}
    for ordinal in range(len(ids)):
        members.setdefault(ordinal if clusters is None else clusters[ordinal], []).append(ordinal)
    # By one member's hash: the lowest of all would put large clusters first.
    return sorted(members.values(), key=lambda ordinals: hashes[ordinals[0]])


class RaceCounter:
    """Merits run from 0 for the worst score to 1 for the best. NaN stands for no score."""

    def __init__(
        self,
        race: Race,
        order: list[list[int]],
        repetitions: int,
        by_example: Callable[[Floats], Floats] = example_means,
    ) -> None:
        self._race, self._order, self._by_example = race, order, by_example
        self._largest = max(map(len, order))
        shape = len(race.live), sum(map(len, order)), repetitions
        self.merit = np.full(shape, np.nan)
        self.failed, self.known = np.zeros(shape, bool), np.zeros(shape, bool)
        self.leaves_after: dict[int, int] = {}
        """For a variant that was dropped before a resume, the examples that it is counted on."""
        self.beaten: dict[int, tuple[int, int]] = {}
        """For each dropped variant, the one that beat it, and after how many examples."""
        self.failing: list[int] = []
        self._turn = self._examples = 0
        self._has_succeeded = np.zeros(shape[0], bool)

    def add(self, variant: int, ordinal: int, repetition: int, merit: float | None) -> list[int]:
        """`merit` is `None` if the task failed. Returns the variants to stop."""
        cell = variant, ordinal, repetition - 1
        if self.known[cell]:
            return []
        self.known[cell] = True
        if merit is None:
            self.failed[cell] = True
        else:
            self.merit[cell] = merit
        is_awaited = self._turn < len(self._order) and ordinal in self._order[self._turn]
        return self.advance() if is_awaited else []

    def advance(self) -> list[int]:
        """Count each next cluster that every variant still in the race has finished."""
        live, stopped = self._race.live, []
        while self._turn < len(self._order):
            for variant, examples in self.leaves_after.items():
                live[variant] &= self._examples < examples
            ordinals = self._order[self._turn]
            if not self.known[:, ordinals][live].all():
                break
            self._turn, self._examples = self._turn + 1, self._examples + len(ordinals)
            stopped += self._count(ordinals)
        return stopped

    def is_live(self, variant: int) -> bool:
        return bool(self._race.live[variant])

    def mean(self, variant: int, examples: int) -> float:
        """Over the first examples of the order, with failures as the worst."""
        first = list(itertools.islice(itertools.chain(*self._order), examples))
        merits = np.where(self.failed[variant, first], 0, self.merit[variant, first])
        return float(np.nanmean(self._by_example(merits)))

    def _count(self, ordinals: list[int]) -> list[int]:
        merit, failed = self.merit[:, ordinals], self.failed[:, ordinals]
        with_failures = self._by_example(np.where(failed, 0, merit))
        dropped = self._race.count(with_failures, self._by_example(merit), self._largest)
        self.beaten |= {variant: (winner, self._examples) for variant, winner in dropped}
        self._has_succeeded |= ~failed.all(axis=(1, 2))
        failing = []
        if self._examples * merit.shape[2] >= FAILING_AFTER_RUNS:
            failing = np.flatnonzero(self._race.live & ~self._has_succeeded).tolist()
            self._race.live[failing] = False
            self.failing += failing
        return [variant for variant, _ in dropped] + failing


def race_metric(race: object, evaluators: Sequence[Step]) -> str | None:
    names = [step.name for step in evaluators]
    if race is False:
        return None
    if not isinstance(race, str | bool):
        raise UsageError(f"race must be True, False or a metric's name, not {race!r}.")
    if not names:
        raise UsageError("A race needs scores. Pass an evaluator.")
    if race is True and len(names) > 1:
        raise UsageError(
            f"Name the metric to race on, as in race={names[0]!r}. It is one of {names}."
        )
    metric = race if isinstance(race, str) else names[0]
    require_scored_by("race", metric, names)
    return metric


def require_scored_by(option: str, metric: str, names: list[str]) -> None:
    """A name that is no evaluator's may be one that an evaluator gives to a result."""
    attempts = Attempts.named(metric)
    is_known = metric in names or (attempts and attempts.metric in names)
    is_misspelt = not is_known and difflib.get_close_matches(metric, names, cutoff=0.8)
    if is_misspelt or metric in BUILT_IN_METRICS:
        advice = suggest(metric, names)
        raise UsageError(f"{option} names {metric!r}, which is no evaluator. {advice}")


class Racing:
    def __init__(
        self,
        records: list[ExperimentRecord],
        order: list[list[int]],
        metric: str,
        margin: float,
        alpha: float,
        log: Log,
    ) -> None:
        self._records, self._order, self._log = records, order, log
        self._metric, self._margin, self._alpha = metric, margin, alpha
        self._places = {record.id: at for at, record in enumerate(records)}
        self._counter: RaceCounter | None = None
        self._early: list[tuple[RunRow, list[EvaluationRow]]] = []
        """The runs that came before the metric's scale was known."""
        self._stored: list[Results] = []
        self._given_up = False
        self._attempts: Attempts | None = None
        """Set once the metric is known to be one such as `correct^4`, and no evaluator's own."""
        if (declared := records[0].evaluators.get(metric)) and declared.bounds:
            self._begin(declared, is_bool=False)

    def replay(self, stored: list[Results]) -> None:
        """Count what an earlier call has stored, which drops the same variants again."""
        self._stored = stored
        if self._counter:
            self._take_stored(self._counter)
            return
        for results in stored:
            if (grid := grid_of(results, self._metric)) and grid.has_scores:
                self._take_attempts(grid.attempts, is_binary=True)
                self._begin(grid.evaluator, set(grid.label[grid.scored]) <= BOOLEAN_LABELS)
                return

    def entered(self, plans: list[Plan]) -> list[Plan]:
        """The plans that are still to run, each reporting to the race."""
        return [
            replace(plan, to_stop=self._to_stop, is_on_trial=self._is_on_trial)
            for plan in plans
            if not self._drop(plan.record)
        ]

    def marked(self, record: ExperimentRecord) -> ExperimentRecord:
        """A variant's last record, with the reason if the race cut it short."""
        assert record.sweep
        drop = self._drop(record)
        is_failing = self._counter and self._places[record.id] in self._counter.failing
        if record.status == ExperimentStatus.COMPLETED or not (drop or is_failing):
            return record
        return replace(
            record,
            status=ExperimentStatus.STOPPED,
            stop_reason="beaten" if drop else "failing",
            sweep=replace(record.sweep, drop=drop),
            owner=None,
        )

    def is_out(self, experiment_id: str) -> bool:
        return bool(self._counter and not self._counter.is_live(self._places[experiment_id]))

    def _drop(self, record: ExperimentRecord) -> Drop | None:
        counter, variant = self._counter, self._places[record.id]
        earlier = self._records[variant].drop
        if earlier and earlier.metric == self._metric and earlier.margin >= self._margin:
            return earlier
        if not counter or variant not in counter.beaten or self._has_finished(variant):
            return None
        winner, after = counter.beaten[variant]
        mean, winners_mean = (
            self._scale.score(counter.mean(at, after)) for at in (variant, winner)
        )
        return Drop(after, self._records[winner].id, mean, winners_mean, self._metric, self._margin)

    def _has_finished(self, variant: int) -> bool:
        return self._records[variant].status == ExperimentStatus.COMPLETED

    def _is_on_trial(self) -> bool:
        return not self._counter and not self._given_up and len(self._early) < _MAX_TRIAL_RUNS

    def _to_stop(self, run: RunRow, evaluations: list[EvaluationRow]) -> list[str]:
        runs = [(run, evaluations)]
        if not self._counter:
            self._early += runs
            runs = self._early
            self._learn_scale(evaluations)
        if not self._counter or self._given_up:
            return []
        stopped = [variant for each in runs for variant in self._add(self._counter, *each)]
        return [self._records[at].id for at in stopped if not self._has_finished(at)]

    def _learn_scale(self, evaluations: list[EvaluationRow]) -> None:
        evaluators, attempts = self._records[0].evaluators, Attempts.named(self._metric)
        names = self._metric, attempts and attempts.metric
        given = {row.name: row for row in evaluations if row.score is not None or row.label}
        if row := given.get(self._metric):
            self._begin(evaluators[row.evaluator], row.label in BOOLEAN_LABELS)
        elif attempts and (row := given.get(attempts.metric)):
            self._take_attempts(attempts, is_binary=row.score in (0, 1))
            self._begin(replace(evaluators[row.evaluator], bounds=(0, 1)), is_bool=True)
        elif given and not any(row.name in names or row.error for row in evaluations):
            raise UsageError(
                f"The race is on {self._metric!r}, which no evaluator gave. Name a metric, as in "
                f"race={next(iter(given))!r}. {suggest(self._metric, given)}"
            )

    def _take_attempts(self, attempts: Attempts | None, *, is_binary: bool) -> None:
        if attempts:
            first = self._records[0]
            attempts.require(first.name, first.repetitions, is_binary=is_binary)
        self._attempts = attempts

    @property
    def _source(self) -> str:
        """The name of the scores that are counted."""
        return self._attempts.metric if self._attempts else self._metric

    def _by_example(self, merits: Floats) -> Floats:
        if self._attempts is None:
            return example_means(merits)
        # Between 0 and 1, scores and merits turn into each other in the same way.
        return self._scale.merit(self._attempts.chances(self._scale.merit(merits)))

    def _begin(self, evaluator: EvaluatorRecord, is_bool: bool) -> None:
        if not evaluator.bounds and not is_bool:
            raise UsageError(
                f"A race needs to know the range of {self._metric!r}, whose results are not bools. "
                "Declare it, by as_evaluator(..., bounds=(low, high))."
            )
        self._scale = Scale(evaluator.bounds or (0.0, 1.0), evaluator.direction == "minimize")
        low, high = self._scale.bounds
        if self._margin >= high - low:
            raise UsageError(
                f"{self._metric!r} runs from {low:g} to {high:g}, so a margin of {self._margin:g} "
                "would drop nothing. A margin is in the metric's own units."
            )
        race = Race(len(self._records), self._margin / (high - low), self._alpha)
        self._counter = RaceCounter(
            race, self._order, self._records[0].repetitions, self._by_example
        )
        self._take_stored(self._counter)

    def _take_stored(self, counter: RaceCounter) -> None:
        for results in self._stored:
            variant, grid = self._places[results.record.id], results.metrics.get(self._source)
            if grid:  # Failed runs and errors are made again, so they are not known yet.
                counter.merit[variant] = self._scale.merit(grid.score)
                counter.known[variant] = grid.scored | grid.skipped
            if drop := self._drop(results.record):
                counter.known[variant], counter.failed[variant] = True, results.runs.failed
                counter.leaves_after[variant] = drop.after
        if np.nanmax(np.abs(counter.merit - 0.5), initial=0) > 0.5:
            self._give_up()
        else:
            counter.advance()

    def _add(self, counter: RaceCounter, run: RunRow, rows: list[EvaluationRow]) -> list[int]:
        scores = (row.score for row in rows if row.name == self._source and row.score is not None)
        merit = self._scale.merit(next(scores, math.nan))
        if abs(merit - 0.5) > 0.5 or (self._attempts and 0 < merit < 1):
            self._give_up()
            return []
        variant = self._places[run.experiment_id]
        return counter.add(variant, run.ordinal, run.repetition, None if run.error else merit)

    def _give_up(self) -> None:
        self._given_up = True
        self._log.warning(
            f"{self._metric!r} gave a score outside {self._scale.bounds}, so the race drops no "
            "more. Declare its range, by as_evaluator(..., bounds=(low, high))."
        )


def line_up_plans(
    plans: list[Plan], metric: str | None, margin: float, alpha: float, log: Log
) -> tuple[list[Plan], Racing | None]:
    """Give a sweep's plans one order of examples, and a race if there is a metric to race on."""
    records, store = [plan.record for plan in plans], plans[0].store
    sides = [(Outlines(store, each), np.arange(each.example_count)) for each in records]
    ids = [each.id for each in sides[0][0].rows]
    order = sweep_order(ids, clusters_among(sides, None))
    keys = [(ordinal, ids[ordinal]) for group in order for ordinal in group]
    stored = [load_results(store, plan.record) for plan in plans if not plan.is_new]
    racing = None
    if metric is not None:
        racing = Racing(records, order, metric, margin, alpha, log)
        racing.replay(stored)
    _count_earlier_scores(plans, stored)
    return [replace(plan, order=keys) for plan in plans], racing


def _count_earlier_scores(plans: list[Plan], stored: list[Results]) -> None:
    """So that the standings of a resume take up where they were."""
    stats = {plan.record.id: plan.stats for plan in plans}
    for results in stored:
        for name, grid in results.metrics.items():
            if count := int((~np.isnan(grid.score)).sum()):
                stats[results.record.id].scores[name] = float(np.nansum(grid.score)), count


def store_drops(plans: list[Plan], running: list[Plan], racing: Racing) -> None:
    ran = {plan.record.id for plan in running}
    for plan in plans:
        if last := plan.stats.final_record if plan.record.id in ran else plan.record:
            marked = plan.stats.final_record = racing.marked(last)
            if marked is not last:
                plan.store.replace_experiment(marked, last.owner.token if last.owner else None)


def race_savings(results: list[Results]) -> str:
    planned = sum(each.record.planned_runs for each in results)
    dropped = [each for each in results if each.record.drop]
    if not dropped:
        return "The race dropped no variant, so it saved nothing."
    calls, dollars = 0, 0.0
    for each in dropped:
        # What the cache replays would not have been paid for anyway.
        made, judging = int(each.runs.present.sum()), each.evaluator_usage.paid
        cost = each.runs.paid[each.runs.present].sum() + (np.nan if judging is None else judging)
        calls += each.record.planned_runs - made
        dollars += cost / made * (each.record.planned_runs - made)
    money = f", and about {words.dollars(dollars)}" if dollars > 0 else ""
    return (
        f"The race dropped {words.count(len(dropped), 'variant')}, which saved {calls:,} of "
        f"{planned:,} calls of the task ({calls / planned:.0%}){money}."
    )
