"""Holds an experiment for one process, and records how it ended."""

import contextlib
import time
from dataclasses import replace

from evalbook.binding.fingerprints.changes import as_run
from evalbook.binding.fingerprints.inputs import as_memo, file_name, present, was_made_since
from evalbook.binding.fingerprints.walk import Walk, fingerprint
from evalbook.binding.steps import Step
from evalbook.engine.interrupts import Reason
from evalbook.engine.plans import Plan, already_running
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import Code, ExperimentRecord, Owner, StopReason, Total
from evalbook.rows.results import Spending
from evalbook.tracing.prices import Prices


class Lease:
    def __init__(self, plan: Plan, owner: Owner, prices: Prices | None) -> None:
        located = {step.name: step.location for step in plan.summary_evaluators if step.location}
        self.plan, self.owner = plan, owner
        self._began = time.time()
        walks = {step.key: Walk() for step in plan.steps}
        self._before = {step.key: walks[step.key].through(step.function) for step in plan.steps}
        self._named_files = {
            key: {name: present(name) for name in map(file_name, walk.files)}
            for key, walk in walks.items()
        }
        # After a kill, nobody would know what had changed, so the worst is stored until the end.
        scorers = [step.name for step in plan.evaluators]
        self._record = replace(
            plan.record,
            summary_locations=plan.record.summary_locations | located,
            totals=plan.totals_after(new_outputs=bool(plan.task), scored_by=scorers),
        )
        if prices or plan.is_new:
            given = {model: (float(a), float(b)) for model, (a, b) in (prices or {}).items()}
            self._record = replace(self._record, prices=(plan.record.prices or {}) | given)

    def take(self) -> None:
        store, record = self.plan.store, self._record
        running = replace(record, status=ExperimentStatus.RUNNING, owner=self.owner)
        if self.plan.is_new:
            self._record = replace(record, created_by=store.add_experiment(running))
        elif not store.replace_experiment(running, record.owner.token if record.owner else None):
            with contextlib.suppress(IndexError):
                record = store.experiments(record.id)[0]
            raise already_running(record)

    def note_state(self) -> None:
        """Store what has proved to be state, early, so that it is known after a kill too."""
        before, self._record = self._record, self._updated()
        if self._record != before:
            running = replace(self._record, status=ExperimentStatus.RUNNING, owner=self.owner)
            self.plan.store.replace_experiment(running, self.owner.token)

    def release(
        self, *, finished: bool, reason: Reason | None, totals: dict[str, Total]
    ) -> ExperimentRecord:
        """`finished` says whether the plan was carried out to its end."""
        plan, record = self.plan, self._updated()
        status = ExperimentStatus.INTERRUPTED
        stop_reason: StopReason | None = None
        is_whole = plan.task and record.stop_reason != "search"  # That runs a few at a time.
        if not finished:
            if reason == "budget" or reason == "verdict":
                status, stop_reason = ExperimentStatus.STOPPED, reason
        elif is_whole or sum(plan.store.count_runs(record.id)) >= record.due_runs:
            status = ExperimentStatus.COMPLETED
        elif record.stop_reason:  # Scoring leaves an unfinished experiment as it was.
            status, stop_reason = ExperimentStatus.STOPPED, record.stop_reason

        evaluators = dict(record.evaluators)
        for step in plan.evaluators:
            evaluators[step.name] = replace(evaluators[step.name], finished=finished)
        record = replace(
            record,
            evaluators=evaluators,
            totals=totals,
            wasted=Spending.from_text(record.wasted).plus(plan.stats.wasted).to_text(),
            status=status,
            stop_reason=stop_reason,
            owner=None,
        )
        plan.store.replace_experiment(record, self.owner.token)
        return record

    def _updated(self) -> ExperimentRecord:
        """The record, with what the runs so far have shown."""
        record, task = self._record, self.plan.task
        evaluators = dict(record.evaluators)
        for step in self.plan.evaluators:
            code = self._as_run(evaluators[step.name].code, step)
            evaluators[step.name] = replace(evaluators[step.name], code=code)
        task_code = self._as_run(record.task, task) if task else record.task
        models = sorted(self.plan.stats.models.union(record.models))
        return replace(record, task=task_code, evaluators=evaluators, models=models)

    def _as_run(self, code: Code, step: Step) -> Code:
        inputs = step.inputs.copy()
        if step.evaluator:  # A file that a task made is an output, and no part of the evaluator.
            inputs = {
                n: part for n, part in inputs.items() if not was_made_since(n, part, self._began)
            }
        # Whether a call read these is not known, so they hold up a reuse and not a resume.
        for name, part in self._named_files[step.key].items():
            if part == present(name):
                inputs.setdefault(name, as_memo(part))
        return as_run(code, self._before[step.key], fingerprint(step.function), inputs)
