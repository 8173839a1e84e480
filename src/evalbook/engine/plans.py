"""What one call of the engine is to do, and the record and totals that it leaves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from evalbook.binding.fingerprints.changes import (
    at_start,
    continued,
    corrections,
    edits,
    is_known,
    unverified,
)
from evalbook.binding.fingerprints.parts import unseen_in
from evalbook.binding.fingerprints.walk import fingerprint
from evalbook.binding.steps import Step
from evalbook.caching.calls import Cache
from evalbook.engine.options import Log
from evalbook.engine.reuse import Reuse
from evalbook.errors import UsageError
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import Code, EvaluatorRecord, ExperimentRecord, Total
from evalbook.rows.results import TASK, EvaluationRow, RunRow, Spending
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position
from evalbook.store.protocol import Store
from evalbook.values import Json, canonical
from evalbook.words import listed

_QUICK_MICROSECONDS = 1000
_EVALUATIONS_TO_KNOW = 20


@dataclass(slots=True)
class RunStats:
    done: int = 0
    """Runs that need no more work, earlier ones included."""
    tasks: int = 0
    failed: int = 0
    errored: int = 0
    scored_by: set[str] = field(default_factory=set)
    never_scored: list[str] = field(default_factory=list)
    """The evaluators whose earlier scores stand, since no call of theirs gave one."""
    models: set[str] = field(default_factory=set)
    """Those that the task called."""
    microseconds: int = 0
    """The time spent in tasks and evaluators."""
    evaluations: int = 0
    evaluator_microseconds: int = 0
    scores: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Each metric's sum and count."""
    task_spending: Spending = field(default_factory=Spending)
    evaluator_spending: Spending = field(default_factory=Spending)
    wasted: Spending = field(default_factory=Spending)
    """The part of that which no run holds, since its harness failed."""
    final_record: ExperimentRecord | None = None
    """As the engine left it, also when the call raised."""

    @classmethod
    def sum(cls, parts: Iterable["RunStats"]) -> "RunStats":
        """The counts and the spending of several plans."""
        total = cls()
        for each in parts:
            for name in ("done", "tasks", "failed", "errored", "microseconds", "never_scored"):
                setattr(total, name, getattr(total, name) + getattr(each, name))
            total.task_spending = total.task_spending.plus(each.task_spending)
            total.evaluator_spending = total.evaluator_spending.plus(each.evaluator_spending)
        return total

    @property
    def spending(self) -> Spending:
        return self.task_spending.plus(self.evaluator_spending)

    def add_spending(self, step: str, spending: Spending, models: Iterable[str | None]) -> None:
        if step == TASK:
            self.models.update(filter(None, models))
            self.task_spending = self.task_spending.plus(spending)
        else:
            self.evaluator_spending = self.evaluator_spending.plus(spending)

    def add_call(self, step: str, microseconds: int, *, failed: bool) -> None:
        self.microseconds += microseconds
        if step == TASK:
            self.tasks += 1
            self.failed += failed
        else:
            self.scored_by.add(step)
            self.errored += failed
            self.evaluations += 1
            self.evaluator_microseconds += microseconds

    def scoring_is_free(self) -> bool:
        """Whether the evaluators have shown that they call no model and take next to no time."""
        is_quick = self.evaluator_microseconds < _QUICK_MICROSECONDS * self.evaluations
        is_known = self.evaluations >= _EVALUATIONS_TO_KNOW
        return is_known and is_quick and not self.evaluator_spending.model_calls

    def add_score(self, name: str, score: float) -> None:
        total, count = self.scores.get(name, (0.0, 0))
        self.scores[name] = total + score, count + 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    store: Store
    record: ExperimentRecord
    """With the code of the steps below."""
    task: Step | None
    """`None` when only scoring."""
    evaluators: Sequence[Step]
    summary_evaluators: Sequence[Step] = ()
    is_new: bool = False
    other_metrics: dict[str, str] = field(default_factory=dict)
    """The evaluator behind each name that is already stored."""
    order: Sequence[tuple[int, str]] | None = None
    """The ordinal and id of each example, if they are not to run in the dataset's order."""
    to_stop: Callable[[RunRow, list[EvaluationRow]], Iterable[str]] | None = None
    """Told of each scored run. It returns the ids of the experiments that need no more."""
    is_on_trial: Callable[[], bool] | None = None
    """While this holds, one run is made at a time."""
    reuse: Reuse | None = None
    """The earlier experiment whose results a new one starts with."""
    cache: Cache | None = None
    stats: RunStats = field(default_factory=RunStats)

    @property
    def steps(self) -> list[Step]:
        return [self.task, *self.evaluators] if self.task else list(self.evaluators)

    @cached_property
    def metric_owners(self) -> dict[str, str]:
        """The evaluator that each metric's name belongs to. It grows as results bring names."""
        return self.other_metrics | {name: name for name in self.record.evaluators}

    @cached_property
    def needs_trace(self) -> bool:
        return any(step.binding.asks_for("trace") for step in self.evaluators)

    def totals_after(self, *, new_outputs: bool, scored_by: Iterable[str]) -> dict[str, Total]:
        """The stored totals, without the results that no longer describe the runs."""
        rescored = not set(self.other_metrics.values()).isdisjoint(scored_by)
        return {
            name: replace(total, result=None, error=None)
            if new_outputs or (rescored and total.reads_scores)
            else total
            for name, total in self.record.totals.items()
        }

    def precheck(self) -> None:
        """Let each evaluator or simulated user refuse the examples, before anything is paid for."""
        for step in self.steps:
            if (code := step.evaluator or step.simulation) and code.precheck:
                rows = by_position(self.store.examples, self.record.selection)
                code.precheck(row.to_example() for row in rows)


def code_of(step: Step) -> Code:
    reads = sorted({*step.binding.positional, *step.binding.keywords.values()})
    return at_start(Code(step.name, fingerprint(step.function), step.location, [], reads))


def evaluator_record(step: Step, revision: int = 0) -> EvaluatorRecord:
    assert step.evaluator
    settings = step.evaluator.kind, step.evaluator.direction, step.evaluator.bounds
    return EvaluatorRecord(code_of(step), *settings, revision, choices=step.evaluator.choices)


def plan_resume(
    store: Store,
    record: ExperimentRecord,
    task: Step,
    evaluators: Sequence[Step],
    allow_changed: bool,
    log: Log,
) -> Plan:
    """Run what is missing or failed, and score what is unscored."""
    _require_idle(record)
    task_code = code_of(task)
    changes = _changes(task, record.task, task_code)
    if record.imported and not record.task.fingerprint:
        changes = ["its runs were imported, so their task is not known"]
    records = dict(record.evaluators)
    for step in evaluators:
        old, new = records.get(step.name), evaluator_record(step)
        if old:
            edited = _changes(step, old.code, new.code)
            changes += edited
            corrected = corrections(old.code, new.code)
            if corrected and not edited:
                log.warning(
                    f"evalbook's {' and '.join(corrected)} has changed since {record.name!r} was "
                    f"scored, so {step.name!r} scores its stored outputs again."
                )
            new = replace(new, revision=old.revision + bool(edited or corrected))
            new = replace(new, code=new.code if edited else continued(old.code, new.code))
        records[step.name] = new
    if changes and not allow_changed:
        raise UsageError(
            f"The code has changed since {record.name!r} ran: {'; '.join(changes)}. Resuming "
            "would mix two systems in one result. Run a new experiment, or pass "
            "allow_changed=True (--allow-changed on the command line)."
        )
    if changes:
        log.warning(f"Resuming with changed code: {'; '.join(changes)}.")
    codes = [task_code, record.task, *(records[step.name].code for step in evaluators)]
    if unseen := sorted({name for code in codes for name in unseen_in(code.fingerprint)}):
        log.warning(f"Resuming, though evalbook cannot tell whether {listed(unseen)} has changed.")
    if left_out := records.keys() - {step.name for step in evaluators}:
        log.warning(
            f"Runs made now will lack {', '.join(map(repr, sorted(left_out)))}. "
            "To score them, resume with the experiment's evaluators."
        )
    task_code = task_code if changes else continued(record.task, task_code)
    return _continuation(
        store, replace(record, task=task_code, evaluators=records), task, evaluators
    )


def require_reusable(
    earlier: ExperimentRecord, task: Step, params: dict[str, Json], allow_changed: bool
) -> str | None:
    """Returns what speaks against it, if that is allowed."""
    if not earlier.task.fingerprint:
        raise UsageError(
            f"The code that {earlier.name!r} ran is not known, so its runs cannot stand in for "
            "this task's. To score them on other examples, use evaluate_experiment(dataset=)."
        )
    code = code_of(task)
    changes = _changes(task, earlier.task, code)
    old, new = ({n: canonical(v) for n, v in each.items()} for each in (earlier.params, params))
    changes += (f"the parameter {name!r}" for name in old | new if old.get(name) != new.get(name))
    if changes:
        doubt = f"The system has changed since {earlier.name!r} ran: {'; '.join(changes)}."
    elif unseen := unverified(earlier.task, code):
        doubt = (
            f"evalbook cannot tell whether {listed(unseen)} in the {task.title} has changed since "
            f"{earlier.name!r} ran."
        )
    else:
        return None
    if not allow_changed:
        raise UsageError(
            f"{doubt} Reusing its runs would hide a change. Leave out reuse, and wrap the calls "
            "with evalbook.cached to pay only for those that differ, or pass allow_changed=True "
            "(--allow-changed on the command line)."
        )
    return doubt


def plan_reuse(plan: Plan, store: Store, earlier: ExperimentRecord) -> Plan:
    """Start a new experiment's plan from what still holds of an earlier one, in `store`."""
    records, unchanged = dict(plan.record.evaluators), []
    for step in plan.evaluators:
        old, new = earlier.evaluators.get(step.name), records[step.name]
        if not old or (old.kind, old.bounds) != (new.kind, new.bounds):
            continue
        if is_as_it_was(old.code, new.code) and not unverified(old.code, new.code):
            unchanged.append(step)
            records[step.name] = replace(new, code=continued(old.code, new.code))
    task = plan.record.task if plan.task else earlier.task
    if plan.task and is_as_it_was(earlier.task, task):
        task = continued(earlier.task, task)
    record = replace(
        plan.record,
        task=task,
        evaluators=records,
        models=earlier.models,
        prices=earlier.prices,
    )
    if earlier.imported:  # The repetitions that its source never had are not missed here either.
        due_runs = record.planned_runs - (earlier.planned_runs - earlier.due_runs)
        record = replace(record, imported=replace(earlier.imported, due_runs=max(1, due_runs)))
    return replace(plan, record=record, reuse=Reuse(store, earlier, plan.task, unchanged))


def plan_scoring(
    store: Store, record: ExperimentRecord, evaluators: Sequence[Step], log: Log
) -> Plan:
    """Score every stored output afresh, or finish a scoring that was cut short."""
    _require_idle(record)
    records = dict(record.evaluators)
    for step in evaluators:
        old, new = records.get(step.name), evaluator_record(step)
        afresh = old is not None and (old.finished or not is_as_it_was(old.code, new.code))
        if old and not afresh:
            new = replace(new, code=continued(old.code, new.code))
        if afresh:
            log.warning(f"The new scores of {step.name!r} replace its earlier ones.")
        records[step.name] = replace(new, revision=(old.revision if old else 0) + afresh)
    return _continuation(store, replace(record, evaluators=records), None, evaluators)


def _continuation(
    store: Store, record: ExperimentRecord, task: Step | None, evaluators: Sequence[Step]
) -> Plan:
    stored = store.metrics(record.id)
    kinds = {step.name: record.evaluators[step.name].kind for step in evaluators}
    for metric in stored:
        if metric.name not in kinds:
            continue
        if metric.evaluator != metric.name or metric.kind == "HUMAN" != kinds[metric.name]:
            holder = "people's labels" if metric.kind == "HUMAN" else repr(metric.evaluator)
            raise UsageError(
                f"In this experiment, the name {metric.name!r} belongs to {holder}. "
                "Give the evaluator another name."
            )
    names = {metric.name: metric.evaluator for metric in stored}
    return Plan(store=store, record=record, task=task, evaluators=evaluators, other_metrics=names)


def _require_idle(record: ExperimentRecord) -> None:
    if status_of(record) == ExperimentStatus.RUNNING:
        raise already_running(record)


def already_running(record: ExperimentRecord) -> UsageError:
    where = f" in process {record.owner.pid}" if record.owner else ""
    return UsageError(
        f"The experiment {record.name!r} ({record.id}) is already running{where}. "
        "Wait for it to end, or stop it first."
    )


def is_as_it_was(old: Code, new: Code) -> bool:
    return is_known(old) and not edits(old, new) and not corrections(old, new)


def _changes(step: Step, old: Code, new: Code) -> list[str]:
    """Such as `the constant PROMPT in the task 'answer'`."""
    if not is_known(old):
        # Imported scores have no code, and so no hashes of an earlier release.
        why = f"perhaps the {step.title}, whose code an earlier release of evalbook recorded"
        return [why] if old.fingerprint else []
    found = edits(old, new)
    own = [f"the {step.title}"] if "function" in found else []
    others = [f"the {label}" for label in found if label != "function"]
    return [*own, f"{listed(others)} in the {step.title}"] if others else own
