"""Running totals of one plan, for the progress bar and the closing words."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import TASK, Spending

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
    final_record: ExperimentRecord | None = None
    """As the engine left it, also when the call raised."""

    @classmethod
    def sum(cls, parts: Iterable["RunStats"]) -> "RunStats":
        """The counts and the spending of several plans."""
        total = cls()
        for each in parts:
            for name in ("done", "tasks", "failed", "errored", "microseconds"):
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
