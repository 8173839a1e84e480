"""Runs candidates through the engine. Each is an experiment, which meets an example only once."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from evalbook import words
from evalbook.analysis.results import Flags, Results, load_results, never_scored
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan, RunStats
from evalbook.errors import UsageError
from evalbook.optimizing.budget import Budget, Ended, Tally
from evalbook.optimizing.entry import Entry
from evalbook.records import ExperimentStatus
from evalbook.rows.clock import now
from evalbook.rows.experiments import ExperimentRecord, new_id, project_of
from evalbook.rows.results import Spending
from evalbook.store.paging import parts_of, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.values import Json, canonical, encode

Params: TypeAlias = dict[str, Json]
Engine: TypeAlias = Callable[[list[Plan], Options], None]


class Trials:
    def __init__(
        self, entry: Entry, system: Plan, budget: Budget, options: Options, engine: Engine
    ) -> None:
        """`system` is the original's plan, on the examples that the search may see."""
        self._entry, self._system, self._budget = entry, system, budget
        self._options, self._engine = options, engine
        self.ids = system.record.selection.ids or []
        """Of the examples, by ordinal."""
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        """By the id of the experiment."""
        self._running: list[Plan] = []
        self._parts = {each.id: each for each in parts_of(entry.store, entry.record)}
        self._results: dict[str, Results] = {}
        self._next_start = 0.0
        for record in (entry.record, *self._parts.values()):
            self._count_stored(record)
        # A failed run that was made again is no longer stored.
        budget.spent.runs = max(budget.spent.runs, entry.search.runs)
        self._candidates = {
            canonical(each.params): each.id
            for each in self._parts.values()
            if each.selection == system.record.selection
        }

    def per_run(self, params: Params) -> float:
        """What a run has cost, or 0 if none was made."""
        return self._tallies[self._candidates.get(canonical(params), "")].per_run

    def spending(self) -> tuple[int, float]:
        """The runs and dollars so far, with those of the engine's present call."""
        spent, live = self._budget.spent, RunStats.sum(plan.stats for plan in self._running)
        return spent.runs + live.tasks, spent.paid + (live.spending.spent or 0)

    def results(self, params: Params, ordinals: Sequence[int], *, retry: bool = False) -> Results:
        """The candidate's, once it has met these examples. With `retry`, no failure stands."""
        known = self._candidates.get(canonical(params))
        lacking = list(dict.fromkeys(ordinals))
        if known and not retry:
            is_settled = self._settled(known)
            lacking = [at for at in lacking if not is_settled[at]]
        if lacking:
            known = self._run(params, known, lacking)
        assert known
        return self._loaded(known)

    def test(self) -> None:
        """Run the original and the best on the held-out examples, with what is left to spend."""
        entry, search = self._entry, self._entry.search
        stored = self._parts.get(search.baseline_id or "")
        original = stored or self._new_part("original", search.original, entry.record)
        if not stored:
            entry.update(baseline_id=original.id)
        if not self._fits_budget([original, entry.record]):
            return
        sides = self._plan(original, is_new=not stored), self._plan(entry.record, is_new=False)
        plans = [replace(each, summary_evaluators=self._options.summarisers) for each in sides]
        if (left := self._budget.left()) is None or left > 0:
            try:
                self._carry_out(plans, left)
            finally:
                if final := plans[1].stats.final_record:
                    entry.record = final
                    entry.update(**self._budget.totals())

    def _fits_budget(self, sides: list[ExperimentRecord]) -> bool:
        """A resume makes failed runs again, which the test's share did not allow for."""
        budget, store = self._budget, self._entry.store
        lacking = sum(each.planned_runs - store.count_runs(each.id).succeeded for each in sides)
        if budget.max_runs is None or budget.spent.runs + lacking <= budget.max_runs or not lacking:
            return True
        advice = f"Raise max_runs to {budget.spent.runs + lacking:,}"
        if any(each.status != ExperimentStatus.COMPLETED for each in sides):
            raise UsageError(f"The final test lacks {words.count(lacking, 'run')}. {advice}.")
        self._options.log.warning(f"{advice} to make the final test's failed runs again.")
        return False

    def _run(self, params: Params, known: str | None, ordinals: list[int]) -> str:
        system, per_run = self._system.record, self.per_run(params) or self._budget.best
        made = int(self._loaded(known).runs.succeeded[ordinals].sum()) if known else 0
        runs = len(ordinals) * system.repetitions - made
        left = self._budget.allow(runs, runs * per_run, per_run)
        title = f"candidate-{len(self._candidates)}"
        record = self._parts[known] if known else self._new_part(title, params, system)
        plan = self._plan(replace(record, stop_reason="search"), is_new=not known)
        self._results.pop(record.id, None)
        self._carry_out([replace(plan, order=[(at, self.ids[at]) for at in ordinals])], left)
        self._candidates[canonical(params)] = record.id
        self._adopt_code(self._parts[record.id])
        is_settled = self._settled(record.id)
        if missing := [at for at in ordinals if not is_settled[at]]:
            if self._parts[record.id].stop_reason == "budget":
                raise Ended("The search spent its share of max_cost.")
            # As after an error of a simulated user. Were a resume to make them, it would score
            # otherwise, and so take another path than the one that was paid for.
            key = f"missing {record.id}"
            self._entry.note(key, [*self._entry.notes.get(key, ()), *missing])
        return record.id

    def _carry_out(self, plans: list[Plan], max_cost: float | None) -> None:
        options = copy.copy(self._options)
        options.max_cost = max_cost
        time.sleep(max(0, self._next_start - time.monotonic()))  # The rate limit spans the calls.
        self._running = plans
        try:
            self._engine(plans, options)
        finally:
            self._running = []
            for plan in plans:
                self._parts[plan.record.id] = plan.stats.final_record or plan.record
                self._count(plan.record, plan.stats.tasks, plan.stats.spending)
        self._next_start = time.monotonic() + (1 / options.rate_limit if options.rate_limit else 0)
        self._budget.require_prices(RunStats.sum(plan.stats for plan in plans).spending)

    def _new_part(self, title: str, params: Params, like: ExperimentRecord) -> ExperimentRecord:
        whole = self._entry.record
        return replace(
            like,
            id=(part_id := new_id()),
            name=f"{whole.name}/{title}",
            project_name=project_of(part_id),
            created_at=now(),
            params=params,
            search=None,
            part_of_search=whole.id,
            wasted=None,
            owner=None,
        )

    def _plan(self, record: ExperimentRecord, is_new: bool) -> Plan:
        """All parts record the same code, which a resume has checked once."""
        system, task = self._system, self._system.task
        assert task
        task = replace(task, binding=replace(task.binding, params=encode(record.params)))
        record = replace(record, task=system.record.task, evaluators=system.record.evaluators)
        return replace(system, record=record, task=task, is_new=is_new, stats=RunStats())

    def _adopt_code(self, ran: ExperimentRecord) -> None:
        """Runs show which parts of the code are state, and which files it reads."""
        record = self._system.record
        evaluators = {
            name: replace(each, code=ran.evaluators[name].code)
            for name, each in record.evaluators.items()
        }
        record = replace(record, task=ran.task, evaluators=evaluators)
        self._system = replace(self._system, record=record)

    def _loaded(self, part_id: str) -> Results:
        if part_id not in self._results:
            record = replace(self._parts[part_id], evaluators=self._system.record.evaluators)
            self._results[part_id] = load_results(self._entry.store, record)
        return self._results[part_id]

    def _settled(self, part_id: str) -> Flags:
        """For each example, whether it needs nothing more. A failure stands."""
        results = self._loaded(part_id)
        unscored = [never_scored(grid, results.runs) for grid in results.metrics.values()]
        is_settled: Flags = ~np.logical_or.reduce([~results.runs.present, *unscored]).any(axis=1)
        is_settled[self._entry.notes.get(f"missing {part_id}", [])] = True
        return is_settled

    def _count_stored(self, record: ExperimentRecord) -> None:
        store = self._entry.store
        self._count(record, 0, Spending.from_text(record.wasted))
        for page in run_pages(store, RunQuery(record.id)):
            for run in page:
                self._count(record, 1, run.spending.plus(Spending.from_text(run.harness_spending)))
        for each in store.metrics(record.id):
            self._count(record, 0, Spending(cost=each.cost, paid=each.paid))

    def _count(self, record: ExperimentRecord, runs: int, spending: Spending) -> None:
        self._tallies[record.id].add(runs, spending)
        self._budget.spent.add(runs, spending)
