"""Production traces, as stored: a row for each, derived from its spans, and their scores."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from evalbook.records import EvaluationResult, EvaluationRun, Trace, Usage
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.experiments import EvaluatorRecord, Owner
from evalbook.rows.results import EvaluationRow, RunKey, SpanRow
from evalbook.values import Json, decode, encode, storable

DEFAULT_PROJECT = "default"
FEEDBACK = ""
"""The version of a score that came from outside, and not from an evaluator."""
EVALUATOR_STATE = "evaluator:"
MONITOR_STATE = "monitor:"
NO_RUN = RunKey("", 0, 0)
"""The place of an evaluation that belongs to no experiment."""


class TraceRow(NamedTuple):
    trace_id: str
    project: str
    start_time: int
    end_time: int
    span_count: int
    model_calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    session_id: str | None
    session: str
    """The key of its session."""
    name: str
    error: str | None
    attributes: str
    attribute_hashes: str
    """The `attribute_hash` of each attribute of any span, so that a filter reads no spans."""
    input: str
    output: str

    @property
    def latency(self) -> float:
        return (self.end_time - self.start_time) / SECOND

    def to_record(self, spans: Iterable[SpanRow]) -> Trace:
        return Trace(
            trace_id=self.trace_id,
            project=self.project,
            input=decode(self.input),
            output=decode(self.output),
            error=self.error,
            start_time=to_datetime(self.start_time),
            end_time=to_datetime(self.end_time),
            session_id=self.session_id,
            usage=Usage(self.input_tokens, self.output_tokens, self.cost),
            spans=[span.to_record() for span in spans],
            attributes=decode(self.attributes),
        )


class Score(NamedTuple):
    """What a trace or a session has under one name, without its explanation."""

    evaluator: str
    version: str
    kind: str
    score: float | None
    label: str | None
    errored: bool
    span_count: int
    of_session: bool | None = None
    """Whether an evaluator saw a whole session or its turns. `None` if that is all the same."""

    def is_like(self, of_session: bool | None) -> bool:
        """A score of a whole conversation and the mean of its turns' are different measures."""
        return of_session is None or self.of_session in (None, of_session)


class TraceOutline(NamedTuple):
    """A trace or a session, without its content."""

    id: str
    """A trace's id, or a session's key."""
    session: str
    project: str
    session_id: str | None
    start_time: int
    end_time: int
    traces: int
    failed: int
    span_count: int
    latency: float
    """Seconds, on average over its traces."""
    model_calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    error: str | None
    """Of its last trace."""
    arrival: int
    """A session's number in the order in which they first arrived. 0 for a trace."""
    attributes: dict[str, Json]
    scores: dict[str, Score]


class Sums(NamedTuple):
    """Of some sessions' values: enough for their mean and its interval."""

    sessions: int = 0
    total: float = 0
    squares: float = 0
    lowest: float = 0
    highest: float = 0


class ScoreRow(NamedTuple):
    target: str
    """A trace's id or a session's key, unless it is feedback that still waits for either."""
    version: str
    """Of the evaluator's code, or `FEEDBACK`."""
    source: str
    """Who gave feedback, and on what span. Their later word replaces it."""
    span_count: int
    """How many spans the evaluator saw. With more, it is due again."""
    evaluation: EvaluationRow


class Feedback(NamedTuple):
    """A score from outside, on something that may have yet to arrive."""

    about: Literal["trace", "span", "session"]
    id: str
    evaluation: EvaluationRow
    source: str = ""
    project: str | None = None
    """Tells sessions of one id apart."""


class StateRow(NamedTuple):
    """What a project's evaluator or monitor remembers between passes."""

    project: str
    name: str
    token: str
    """New with each write."""
    document: str


@dataclass(frozen=True, slots=True)
class Scorer:
    """The state of an evaluator of a project's traces. A new field needs a default."""

    versions: dict[str, EvaluatorRecord]
    current: str
    """The version whose scores are read: the last that was used and could score."""
    names: list[str]
    """Of its results."""
    owner: Owner | None = None
    heartbeat_at: int = 0


class ProjectOutline(NamedTuple):
    """A project's traces, added up."""

    name: str
    traces: int
    failed: int
    subtotal: float
    """Dollars, for those whose cost is known."""
    unpriced: int
    latest: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceFilter:
    project: str
    since: int | None = None
    until: int | None = None
    """A trace that starts at this time is left out."""
    status: Literal["OK", "ERROR"] | None = None
    text: str | None = None
    """Sought in the input, the output and the error."""
    attribute_hashes: list[str] = field(default_factory=list)
    session_id: str | None = None
    min_latency: float | None = None
    """In seconds."""
    min_cost: float | None = None
    scores: dict[str, float | str] = field(default_factory=dict)
    """A score or a label, by name."""
    sessions: bool = False
    """Whether it chooses whole sessions."""


def label_row(
    name: str, kind: str, result: EvaluationResult, time: int, annotator: str | None = None
) -> EvaluationRow:
    """A label or feedback. It took no time, and is on no run yet."""
    return EvaluationRow(
        *NO_RUN,
        name=name,
        evaluator=name,
        revision=0,
        kind=kind,
        score=result.score,
        label=result.label,
        start_time=time,
        end_time=time,
        explanation=result.explanation,
        metadata=encode(result.metadata) if result.metadata else None,
        annotator=annotator,
    )


def evaluation_on(id: str, row: EvaluationRow) -> EvaluationRun:
    """The record of a score on this trace or session."""
    return replace(row.to_record(), id=f"{id}-{row.name}", run_id=id)


def session_key(project: str, session_id: str) -> str:
    """It is part of the stored format. A trace with no session has its own id as the key."""
    pair = storable(f"{project}\0{session_id}")
    return f"session-{hashlib.blake2b(pair.encode(), digest_size=12).hexdigest()}"


def id_of(trace: Trace) -> str:
    """What its scores are stored under."""
    if trace.turns and trace.session_id:
        return session_key(trace.project, trace.session_id)
    return trace.trace_id


def scorers_in(states: Iterable[StateRow]) -> dict[str, Scorer]:
    return {
        row.name.removeprefix(EVALUATOR_STATE): msgspec.convert(decode(row.document), Scorer)
        for row in states
        if row.name.startswith(EVALUATOR_STATE)
    }


def evaluators_in(states: Iterable[StateRow]) -> dict[str, EvaluatorRecord]:
    return {name: each.versions[each.current] for name, each in scorers_in(states).items()}


def attribute_hash(key: str, value: Json) -> str:
    """The same for a value and its text, which is all that a form or a command line can give.

    It is part of the stored format.
    """
    pair = f"{key}\0{attribute_text(value)}"
    return hashlib.blake2b(storable(pair).encode(), digest_size=7).hexdigest()


def attribute_text(value: Json) -> str:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else encode(value)
