"""Checks the spans that OTLP brings, in either of its encodings, and makes rows of them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from evalbook.errors import DataError
from evalbook.jsonable import Json, encode, storable
from evalbook.rows.results import SpanRow
from evalbook.rows.traces import DEFAULT_PROJECT
from evalbook.tracing.attributes import stored_attributes, stored_event

MAX_SPANS = 100_000
"""In one request to a server. The Collector's batches hold 8,192."""
MAX_EVENTS = 100_000
"""On one span. The SDKs keep 128."""
MAX_VALUES = 4_000_000
"""In one request. An attribute counts as about four."""
MAX_PROJECT_CHARACTERS = 400
# Each span keeps its own copy.
MAX_RESOURCE_CHARACTERS = 10_000

Event = TypeVar("Event")

_PROJECT = "openinference.project.name"
_STATUSES = {1: "OK", 2: "ERROR"}
_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8


class SentSpan(NamedTuple):
    """As it was decoded, with its times in nanoseconds."""

    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start_time: int
    end_time: int
    status_code: int
    status_message: str
    attributes: dict[str, Json]
    events: list[tuple[str, int, dict[str, Json]]]


Sent: TypeAlias = Iterable[tuple[dict[str, Json], Iterable[SentSpan]]]
"""Each resource's attributes, with its spans."""


class TooMany(DataError):
    """A request that is refused for its size, before it fills the memory."""

    def __init__(self, limit: int, things: str) -> None:
        super().__init__(f"one request holds more than {limit:,} {things}. Use smaller batches.")


@dataclass(slots=True)
class Received:
    spans: list[SpanRow] = field(default_factory=list)
    rejected: int = 0
    problem: str = ""
    """Why the first span was rejected, or else what was left out of an accepted one."""


def few_events(events: Collection[Event]) -> Collection[Event]:
    if len(events) > MAX_EVENTS:
        raise DataError(f"a span has more than {MAX_EVENTS:,} events. Lower the SDK's limit.")
    return events


def read_spans(sent: Sent, project: str | None = None, limit: int = MAX_SPANS) -> Received:
    """The valid spans. `project` comes before the one that their resource names."""
    received = Received()
    for resources, (attributes, spans) in enumerate(sent):
        if resources == limit:
            raise TooMany(limit, "resources")
        name = storable(project or str(attributes.get(_PROJECT) or DEFAULT_PROJECT))
        kept = _shortest(stored_attributes(attributes))
        if len(kept) < len(attributes) and not received.problem:
            received.problem = (
                f"A resource is over {MAX_RESOURCE_CHARACTERS:,} characters, so its longest "
                "attributes were left out."
            )
        resource = encode(kept) if kept else None
        for span in spans:
            if len(received.spans) + received.rejected == limit:
                raise TooMany(limit, "spans")
            try:
                received.spans.append(_row(span, name, resource))
            except DataError as error:
                received.problem = received.problem if received.rejected else str(error)
                received.rejected += 1
    return received


def _shortest(attributes: dict[str, Json]) -> dict[str, Json]:
    """As many as fit in a resource."""
    sizes = sorted((len(encode({key: value})), key) for key, value in attributes.items())
    room = MAX_RESOURCE_CHARACTERS
    return {key: attributes[key] for size, key in sizes if (room := room - size) >= 0}


def _row(span: SentSpan, project: str, resource: str | None) -> SpanRow:
    if len(project) > MAX_PROJECT_CHARACTERS:
        raise DataError(f"The project's name is longer than {MAX_PROJECT_CHARACTERS} characters.")
    sizes = len(span.trace_id), len(span.span_id)
    if sizes != (_TRACE_ID_BYTES, _SPAN_ID_BYTES) or not (any(span.trace_id) and any(span.span_id)):
        raise DataError(
            f"The span {span.name[:100]!r} needs a trace id of {_TRACE_ID_BYTES} bytes "
            f"and a span id of {_SPAN_ID_BYTES}, neither all zeros."
        )
    events = [stored_event(name, time // 1000, fields) for name, time, fields in span.events]
    return SpanRow(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_id.hex() if any(span.parent_id) else None,
        name=storable(span.name),
        start_time=span.start_time // 1000,
        end_time=span.end_time // 1000,
        status=_STATUSES.get(span.status_code, "UNSET"),
        status_message=storable(span.status_message) or None,
        experiment_id=None,
        step=None,
        project=project,
        attributes=encode(stored_attributes(span.attributes)),
        events=encode(events),
        resource=resource,
    )
