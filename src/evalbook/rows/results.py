"""Runs, evaluations, spans and cached calls, as stored."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from evalbook.records import (
    EvaluationResult,
    EvaluationRun,
    Kind,
    Run,
    RunStatus,
    Span,
    SpanStatus,
    Usage,
)
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.values import decode, encode

TASK = ""
"""The `SpanRow.step` of a task's spans. No evaluator can have this name."""

HARNESS = " "
"""The same for the spans within `harness()`."""

SEVERAL = ""
"""The `EvaluationRow.annotator` of a row that stands for several people's labels."""


class Spending(NamedTuple):
    """The model calls of one task or evaluator, over all its attempts."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    paid: float | None = None
    """`None` if all of `cost` was paid. These four cost nothing to store while unset."""
    cached_calls: int | None = None
    cache_misses: int | None = None
    cached_age: int | None = None
    """Of the oldest entry that was replayed, at that time."""

    @property
    def spent(self) -> float | None:
        """What was paid. `None` when that is unknown."""
        return self.cost if self.paid is None else self.paid

    def to_text(self) -> str | None:
        return None if self == Spending() else encode(list(self))

    @classmethod
    def from_text(cls, text: str | None) -> "Spending":
        return cls(*decode(text)) if text else cls()

    def plus(self, other: "Spending") -> "Spending":
        is_all_paid = self.paid is None and other.paid is None
        return Spending(
            self.model_calls + other.model_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            _sum(self.cost, other.cost),
            None if is_all_paid else _sum(self.spent, other.spent),
            (self.cached_calls or 0) + (other.cached_calls or 0) or None,
            (self.cache_misses or 0) + (other.cache_misses or 0) or None,
            max(self.cached_age or 0, other.cached_age or 0) or None,
        )


def _sum(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one + other


class RunKey(NamedTuple):
    """A run's place. Its id spells this out, so ids need no index and survive a resume."""

    experiment_id: str
    ordinal: int
    """The example's place in the experiment's selection, from 0."""
    repetition: int

    @property
    def id(self) -> str:
        return f"{self.experiment_id}-{self.ordinal}-{self.repetition}"

    @classmethod
    def parse(cls, run_id: str) -> "RunKey | None":
        experiment_id, *numbers = run_id.split("-")
        if len(numbers) == 2 and all(part.isdecimal() and len(part) < 10 for part in numbers):
            return cls(experiment_id, *map(int, numbers))
        return None


class EvaluationRow(NamedTuple):
    experiment_id: str
    ordinal: int
    repetition: int
    name: str
    evaluator: str
    """Differs from `name` when the evaluator named its results."""
    revision: int
    kind: str
    score: float | None
    label: str | None
    start_time: int
    end_time: int
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    paid: float | None = None
    cached_calls: int | None = None
    cache_misses: int | None = None
    cached_age: int | None = None
    span_id: str | None = None
    """Set when the evaluation's span is to be built from this row."""
    trace_id: str | None = None
    """Set when another client traced the evaluation apart from its run."""
    error: str | None = None
    explanation: str | None = None
    metadata: str | None = None
    traceback: str | None = None
    annotator: str | None = None

    @property
    def latency(self) -> float | None:
        return None if self.cached_calls else (self.end_time - self.start_time) / SECOND

    @property
    def has_answer(self) -> bool:
        return self.score is not None or self.label is not None

    @property
    def is_withdrawn(self) -> bool:
        """Of a label. It stays as an empty row, so that a copy can pass the withdrawal on."""
        return not self.has_answer and (self.error, self.explanation, self.metadata) == (None,) * 3

    @property
    def result(self) -> EvaluationResult | None:
        if self.error is not None:
            return None
        metadata = decode(self.metadata) if self.metadata else {}
        return EvaluationResult(self.score, self.label, self.explanation, metadata, self.name)

    def to_record(self) -> EvaluationRun:
        run_id = RunKey(self.experiment_id, self.ordinal, self.repetition).id
        return EvaluationRun(
            id=f"{run_id}-{self.name}" + (f"@{self.annotator}" if self.annotator else ""),
            run_id=run_id,
            evaluator_name=self.name,
            kind=cast(Kind, self.kind),
            result=self.result,
            error=self.error,
            traceback=self.traceback,
            start_time=to_datetime(self.start_time),
            end_time=to_datetime(self.end_time),
            usage=Usage(self.input_tokens, self.output_tokens, self.cost, paid=self.paid),
            annotator=self.annotator or None,
        )


class RunRow(NamedTuple):
    experiment_id: str
    ordinal: int
    repetition: int
    example_id: str
    trace_id: str
    start_time: int
    end_time: int
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    paid: float | None = None
    cached_calls: int | None = None
    cache_misses: int | None = None
    cached_age: int | None = None
    root_span_id: str | None = None
    """Set, with `span_id`, when the `Run` and `Task` spans are to be built from this row."""
    span_id: str | None = None
    reused_from: str | None = None
    error: str | None = None
    traceback: str | None = None
    output: str = "null"
    untimed: int = 0
    """1 for an imported run whose source does not say how long it took. It ends as it starts."""
    first_output_time: int | None = None
    """As it would have been without the time in `harness()`."""
    harness_time: int | None = None
    """The microseconds between the start and the end that were spent in `harness()`."""
    harness_spending: str | None = None
    """From `Spending.to_text`. It is one column, since most runs have none."""

    @property
    def key(self) -> RunKey:
        return RunKey(self.experiment_id, self.ordinal, self.repetition)

    @property
    def latency(self) -> float | None:
        """A replayed call takes no time, so a run with one says nothing of the system's speed."""
        is_timed = not self.untimed and not self.cached_calls
        took = self.end_time - self.start_time - (self.harness_time or 0)
        return took / SECOND if is_timed else None

    @property
    def spending(self) -> Spending:
        return Spending._make(getattr(self, name) for name in Spending._fields)

    def to_record(self, evaluations: Iterable[EvaluationRow]) -> Run:
        return Run(
            id=self.key.id,
            experiment_id=self.experiment_id,
            dataset_example_id=self.example_id,
            repetition=self.repetition,
            output=decode(self.output),
            error=self.error,
            traceback=self.traceback,
            status=RunStatus.COMPLETED if self.error is None else RunStatus.FAILED,
            start_time=to_datetime(self.start_time),
            end_time=to_datetime(self.end_time),
            trace_id=self.trace_id,
            evaluations={row.name: row.to_record() for row in evaluations},
            usage=Usage(self.input_tokens, self.output_tokens, self.cost, paid=self.paid),
            cached_calls=self.cached_calls or 0,
            reused_from=self.reused_from,
            first_output_time=to_datetime(first) if (first := self.first_output_time) else None,
        )


class SpanRow(NamedTuple):
    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start_time: int
    end_time: int
    status: str
    status_message: str | None
    experiment_id: str | None
    step: str | None
    """`TASK`, or the evaluator that made the span. `None` for spans from other clients."""
    project: str | None
    """Set only for spans from other clients."""
    attributes: str
    events: str
    resource: str | None = None
    """The attributes of the program that sent the span. Set only for spans from other clients."""

    def to_record(self) -> Span:
        attributes = decode(self.attributes)
        return Span(
            name=self.name,
            trace_id=self.trace_id,
            span_id=self.span_id,
            parent_id=self.parent_id,
            kind=str(attributes.get("openinference.span.kind", "UNKNOWN")),
            start_time=to_datetime(self.start_time),
            end_time=to_datetime(self.end_time),
            status=cast(SpanStatus, self.status),
            status_message=self.status_message,
            attributes=attributes,
            events=[{**event, "time": to_datetime(event["time"])} for event in decode(self.events)],
            resource=decode(self.resource or "{}"),
        )


class Superseded(NamedTuple):
    """What one step had left for a run, and a new call replaces."""

    ordinal: int
    repetition: int
    trace_id: str
    step: str
    """An evaluator's name, or `TASK`: then all evaluations but people's go, and the trace."""


@dataclass(slots=True)
class Batch:
    """Results of one experiment that are stored together. Storing it twice is harmless."""

    experiment_id: str
    token: str | None = None
    """The writer's `Owner.token`. If it no longer owns the experiment, nothing is stored."""
    superseded: list[Superseded] = field(default_factory=list)
    runs: list[RunRow] = field(default_factory=list)
    evaluations: list[EvaluationRow] = field(default_factory=list)
    spans: list[SpanRow] = field(default_factory=list)


class RunCounts(NamedTuple):
    succeeded: int
    failed: int


class RunColumns(NamedTuple):
    """A page of runs without their outputs, column by column, for analysis."""

    ordinal: list[int]
    repetition: list[int]
    failed: list[int]
    """1 or 0, as are the other columns of flags."""
    duration: list[int | None]


class UsageColumns(NamedTuple):
    """Like `RunColumns`, of just the runs that called a model, streamed or were not made anew."""

    ordinal: list[int]
    repetition: list[int]
    model_calls: list[int]
    input_tokens: list[int]
    output_tokens: list[int]
    cost: list[float | None]
    paid: list[float | None]
    cached_calls: list[int | None]
    cache_misses: list[int | None]
    cached_age: list[int | None]
    reused: list[int]
    first_output: list[int | None]
    harness_spending: list[str | None]


class ScoreColumns(NamedTuple):
    """A page of one metric's evaluations without their explanations, column by column."""

    ordinal: list[int]
    repetition: list[int]
    errored: list[int]
    score: list[float | None]
    label: list[str | None]


IN_A_PAIR = "chosen_in_a_pair"
"""In a label's metadata. Its run was chosen for differing from another, so it is no fair sample."""


class Answer(NamedTuple):
    """What one person said of one run, without their note."""

    ordinal: int
    repetition: int
    annotator: str | None
    score: float | None
    label: str | None
    metadata: str | None = None


class MetricOutline(NamedTuple):
    """The evaluations of one name in one experiment, added up."""

    name: str
    evaluator: str
    kind: str
    has_results: bool
    """Whether any has a score or a label."""
    input_tokens: int
    output_tokens: int
    subtotal: float
    """Dollars, for those whose cost is known."""
    unpriced: int
    first_unpriced: int | None
    """An ordinal."""
    paid: float | None
    cached_calls: int
    cached_age: int | None

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else self.subtotal


class EntryRow(NamedTuple):
    key: str
    created_at: int
    made_by: str
    """The id of the experiment that paid for it. The entry outlives that."""
    example: str
    """A hash of the example's id, by which the nearest entry to a miss is found."""
    request: str
    """What was asked, without credentials. It only explains misses."""
    value: str


class CacheOutline(NamedTuple):
    entries: int
    oldest: int | None
    newest: int | None
