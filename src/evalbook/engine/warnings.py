"""Tells the user of trouble while runs go on, once for each kind."""

from collections.abc import Hashable

from evalbook.binding.steps import Step
from evalbook.engine.calls import Failure
from evalbook.engine.options import Log
from evalbook.rows.experiments import ExperimentRecord
from evalbook.tracing.capture import Router


class RunWarnings:
    def __init__(self, log: Log, *, names_experiments: bool) -> None:
        self._log, self._names_experiments = log, names_experiments
        self._strays = Router.strays

    def once(self, topic: Hashable, message: str, *, is_error: bool = False) -> None:
        if topic not in self._log.said:
            self._log.said.add(topic)
            (self._log.error if is_error else self._log.warning)(message)

    def failed(self, record: ExperimentRecord, step: Step, failure: Failure, where: str) -> None:
        message = (
            f"The {step.title}{self._of(record)} failed {where}. Further errors of this kind are "
            f"stored but not shown.\n{(failure.traceback or str(failure)).rstrip()}"
        )
        self.once((step.key, failure.kind), message, is_error=True)

    def nonfinite(self, example_id: str) -> None:
        self.once(
            "nonfinite",
            f"The output for example {example_id!r} holds NaN or infinity, which JSON lacks. "
            "Such values are stored as null.",
        )

    def throttled(self, record: ExperimentRecord, step: Step, seconds: float) -> None:
        calls = "its calls" if self._names_experiments else "calls"
        self.once(
            "429",
            f"The {step.title}{self._of(record)} was told to slow down (HTTP 429, 503 or 529). "
            f"All {calls} pause for {seconds:.1f} s, then ramp up.",
        )

    def check_strays(self) -> None:
        if Router.strays != self._strays:
            self.once(
                "strays",
                "A model call was made outside every run, so its tokens and cost are not counted. "
                "If a task starts threads, submit contextvars.copy_context().run to them.",
            )

    def _of(self, record: ExperimentRecord) -> str:
        return f" of {record.name!r}" if self._names_experiments else ""
