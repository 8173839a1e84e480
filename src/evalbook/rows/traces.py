"""Production traces, as stored: a row for each, derived from its spans."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalbook.records import Trace, Usage
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.results import SpanRow
from evalbook.values import Json, decode, encode, storable

DEFAULT_PROJECT = "default"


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
    name: str
    error: str | None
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
        )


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


def attribute_hash(key: str, value: Json) -> str:
    """The same for a value and its text, which is all that a form or a command line can give.

    It is part of the stored format.
    """
    if type(value) is float and value.is_integer():
        value = int(value)
    pair = f"{key}\0{value if isinstance(value, str) else encode(value)}"
    return hashlib.blake2b(storable(pair).encode(), digest_size=7).hexdigest()
