"""The frozen records that users read. None holds a connection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Literal, TypeAlias

from evalbook.values import Json

Kind: TypeAlias = Literal["CODE", "LLM", "HUMAN"]
"""Who scores: a program, a model or a person."""
SpanStatus: TypeAlias = Literal["OK", "ERROR", "UNSET"]


class _Word(StrEnum):
    """A word from a fixed list, which is and prints as a plain string."""

    def __repr__(self) -> str:
        return repr(self.value)


class ExperimentStatus(_Word):
    """Where an experiment stands. Each member equals its name as a string."""

    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    INTERRUPTED = "INTERRUPTED"
    STOPPED = "STOPPED"


class RunStatus(_Word):
    """Whether the task returned. Each member equals its name as a string."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"


class _FieldsByKey(Mapping[str, Any]):
    """Lets a dataclass be read as `record["field"]` too."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __getitem__(self, key: str) -> Any:
        if key not in self.__dataclass_fields__:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dataclass_fields__)

    def __len__(self) -> int:
        return len(self.__dataclass_fields__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Example(_FieldsByKey):
    """One case of a dataset. Its fields read by attribute and by key.

    >>> Example(input={"question": "2 + 2"}, output="4")["output"]
    '4'
    """

    id: str = ""
    """Left empty, it is derived from the input."""
    input: Json
    output: Json = None
    """The expected value."""
    metadata: dict[str, Json] = field(default_factory=dict)
    dataset_row: dict[str, Json] = field(default_factory=dict)
    """Every original column, as it was read."""
    splits: list[str] = field(default_factory=list)
    updated_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class EvaluationResult:
    """What an evaluator found. With neither score nor label, the run counts as skipped.

    >>> EvaluationResult(score=0.5, explanation="One of two facts is right.").score
    0.5
    """

    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    metadata: dict[str, Json] = field(default_factory=dict)
    name: str | None = None
    """Overrides the evaluator's name."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens and dollars spent on model calls."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """What the calls cost when they were made. `None` when a price is unknown."""
    paid: float | None = field(default=None, kw_only=True)
    """`cost`, less the calls that were replayed or reused."""

    def __post_init__(self) -> None:
        if self.paid is None:
            object.__setattr__(self, "paid", self.cost)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            paid=None if self.paid is None or other.paid is None else self.paid + other.paid,
        )


@dataclass(frozen=True, slots=True)
class EvaluationRun:
    """One evaluation of one run."""

    id: str
    run_id: str
    evaluator_name: str
    kind: Kind
    result: EvaluationResult | None
    """`None` when the evaluator failed."""
    error: str | None
    traceback: str | None = field(repr=False)
    start_time: datetime
    end_time: datetime
    usage: Usage
    annotator: str | None = field(default=None, kw_only=True)
    """Who gave this label. `None` if it has no name, or stands for several people's."""


@dataclass(frozen=True)
class Run:
    """One call of the task on one example."""

    id: str
    experiment_id: str
    dataset_example_id: str
    repetition: int
    output: Json
    error: str | None
    traceback: str | None = field(repr=False)
    status: RunStatus
    start_time: datetime
    end_time: datetime
    trace_id: str
    evaluations: dict[str, EvaluationRun]
    usage: Usage
    """The task's own. Each evaluation carries its evaluator's."""
    cached_calls: int = field(default=0, kw_only=True)
    """How many of the task's calls were replayed. With any, its times are no latency."""
    reused_from: str | None = field(default=None, kw_only=True)
    """The id of the earlier run that this is a copy of."""
    first_output_time: datetime | None = field(default=None, kw_only=True)
    """When a generator task yielded its first piece. `None` if a call was replayed."""


@dataclass(frozen=True, slots=True)
class Span:
    """One step of a run's trace."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    kind: str
    """OpenInference's kind, such as `CHAIN`, `LLM` or `TOOL`, or `UNKNOWN`."""
    start_time: datetime
    end_time: datetime
    status: SpanStatus
    status_message: str | None
    attributes: dict[str, Json]
    events: list[dict[str, Json]]
    """Each has a `name`, a `time` and `attributes`."""
    resource: dict[str, Json] = field(default_factory=dict, kw_only=True)
    """For a span that came over OTLP, its sender's attributes, such as `service.name`."""


@dataclass(frozen=True, slots=True)
class ToolCall(_FieldsByKey):
    """A tool that a task ran, as its trace shows. Its fields read by attribute and by key."""

    name: str
    arguments: Json
    """`None` if the trace does not hold them."""
    result: Json
    error: str | None
    turn: int
    """From 0. Calls that one reply asked for, or that overlap in time, share a turn."""


@dataclass(frozen=True, slots=True)
class Document(_FieldsByKey):
    """What a retriever found, as its span shows. Its fields read by attribute and by key."""

    id: str | None
    content: str | None
    score: float | None
    metadata: Json


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One request that an application served, as its spans tell it, or a whole session."""

    trace_id: str
    """Of a session, its last turn's."""
    project: str
    input: Json
    output: Json
    error: str | None
    """`None` unless the request failed. An attempt that was retried with success is no failure."""
    start_time: datetime
    end_time: datetime
    session_id: str | None
    usage: Usage
    spans: list[Span] = field(repr=False)
    """Each before its children."""
    attributes: dict[str, Json] = field(default_factory=dict)
    """What its spans and their senders say of it, such as `service.version`, without content."""
    evaluations: dict[str, EvaluationRun] = field(default_factory=dict)
    """Evaluators' scores and feedback. Several of one name are averaged."""
    turns: list["Trace"] = field(default_factory=list, repr=False)
    """A session's traces, oldest first. Empty for a trace."""


@dataclass(frozen=True, slots=True)
class GitState(_FieldsByKey):
    """The checkout that an experiment ran in."""

    commit: str | None
    branch: str | None
    dirty: bool


@dataclass(frozen=True)
class ExperimentInfo:
    """What is known of an experiment without loading its runs."""

    id: str
    name: str
    description: str | None
    dataset_id: str
    dataset_version_id: str
    project_name: str
    metadata: dict[str, Json]
    repetitions: int
    created_at: datetime
    git: GitState | None
    status: ExperimentStatus
    params: dict[str, Json] = field(default_factory=dict, kw_only=True)
    """The task's keyword arguments. For a labelled value of a sweep's grid, the label."""
    sweep: str | None = field(default=None, kw_only=True)
    """The id of the sweep that it is a variant of."""
    created_by: str | None = field(default=None, kw_only=True)
    """The name of the key that stored it on a server, if that had one."""
    tags: list[str] = field(default_factory=list, kw_only=True)
    """Those that it holds now, sorted, each without its `@`."""
