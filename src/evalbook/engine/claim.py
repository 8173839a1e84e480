"""Holds an experiment for one process, and records how it ended."""

import contextlib
from dataclasses import replace

from evalbook.binding.fingerprint import fingerprint, steady_parts
from evalbook.binding.steps import Step
from evalbook.engine.plans import Plan, already_running
from evalbook.engine.stop import Reason
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import Code, ExperimentRecord, Total
from evalbook.store import liveness


class Claim:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.owner = liveness.new_owner()

    def take(self) -> None:
        store, record = self._plan.store, self._plan.record
        running = replace(record, status=ExperimentStatus.RUNNING, owner=self.owner)
        if self._plan.is_new:
            store.add_experiment(running)
        elif not store.replace_experiment(running, record.owner.token if record.owner else None):
            with contextlib.suppress(IndexError):
                record = store.experiments(record.id)[0]
            raise already_running(record)

    def give_up(
        self, *, finished: bool, reason: Reason | None, totals: dict[str, Total]
    ) -> ExperimentRecord:
        """`finished` says whether the plan was carried out to its end."""
        plan, record = self._plan, self._plan.record
        status, stop_reason = ExperimentStatus.INTERRUPTED, None
        if not finished:
            if reason == "budget" or reason == "verdict":
                status, stop_reason = ExperimentStatus.STOPPED, reason
        elif plan.task or sum(plan.store.count_runs(record.id)) == record.planned_runs:
            status = ExperimentStatus.COMPLETED
        elif record.stop_reason:  # Scoring leaves an unfinished experiment as it was.
            status, stop_reason = ExperimentStatus.STOPPED, record.stop_reason

        evaluators = dict(record.evaluators)
        for step in plan.evaluators:
            code = _without_state(evaluators[step.name].code, step)
            evaluators[step.name] = replace(evaluators[step.name], code=code, finished=finished)
        record = replace(
            record,
            task=_without_state(record.task, plan.task) if plan.task else record.task,
            evaluators=evaluators,
            totals=totals,
            status=status,
            stop_reason=stop_reason,
            owner=None,
        )
        plan.store.replace_experiment(record, self.owner.token)
        return record

    def forget(self) -> None:
        liveness.release(self.owner)


def _without_state(code: Code, step: Step) -> Code:
    return replace(code, fingerprint=steady_parts(code.fingerprint, fingerprint(step.function)))
