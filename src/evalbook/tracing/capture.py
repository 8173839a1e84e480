"""Collects the spans that a call starts, beside whatever tracer provider the user has."""

import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import Token
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, get_current
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, SpanContext, Status, StatusCode, TraceFlags

from evalbook.errors import UsageError
from evalbook.rows.clock import now
from evalbook.rows.results import RunRow, SpanRow
from evalbook.tracing.harness import IN_HARNESS, MARK
from evalbook.tracing.spans import (
    DROPPED_SPANS,
    MAX_SPANS_PER_CALL,
    exception_attributes,
    is_about_a_model,
    new_span_id,
    new_trace_id,
    stored_attributes,
    stored_event,
)
from evalbook.values import Json, decode, encode, storable

_UNSET = Status()
(_CURRENT_SPAN,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())

# The call that each open span belongs to, by trace id and span id.
_calls: dict[tuple[int, int], "CallSpan"] = {}

MAX_ATTRIBUTES_PER_SPAN = 10_000
"""The SDK's default of 128 would cut a long conversation."""

_joined: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
_joining = threading.Lock()


class CallSpan(trace.Span):
    """The current span while user code runs. It keeps what is set on it, and its descendants.

    An SDK span costs more than all the rest of a run. This one costs nothing until it is used.
    """

    _name = ""
    _status = _UNSET
    _attributes: Mapping[str, Any] = {}
    _events: tuple[dict[str, Json], ...] = ()
    _context: SpanContext | None = None
    _included: list["Section | list[SpanRow]"] | None = None
    _dropped = 0
    _closed = False

    def __init__(
        self,
        trace_id: str,
        span_id: str,
        experiment_id: str,
        step: str,
        on_span: Callable[[SpanRow], None] | None,
    ) -> None:
        self._trace_id, self._span_id = trace_id, span_id
        self._experiment_id, self._step = experiment_id, step
        self._on_span = on_span
        self._routes: list[tuple[int, int]] = []
        self._descendants: list[Span] = []

    def attach(self) -> Token[Context]:
        """Make this the current span, until `context.detach` gets the token."""
        return attach(Context({**get_current(), _CURRENT_SPAN: self}))

    def get_span_context(self) -> SpanContext:
        if self._context is None:
            ids = int(self._trace_id, 16), int(self._span_id, 16)
            self._context = SpanContext(*ids, False, TraceFlags(TraceFlags.SAMPLED))
            self._route(self._context)
        return self._context

    def is_recording(self) -> bool:
        return not self._closed

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes = {**self._attributes, **stored_attributes(attributes)}

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._events += (stored_event(name, timestamp // 1000 if timestamp else now(), attributes),)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        stack = "".join(traceback.format_exception(exception))
        described = exception_attributes(type(exception).__name__, str(exception), stack)
        self.add_event("exception", {**described, **(attributes or {})}, timestamp)

    def update_name(self, name: str) -> None:
        self._name = name

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self._status = status if isinstance(status, Status) else Status(status, description)

    def end(self, end_time: int | None = None) -> None:
        """Does nothing: the span ends when the call does."""

    def adopt(self, span: Span) -> None:
        self._route(span.context)
        if len(self._descendants) < MAX_SPANS_PER_CALL:
            self._descendants.append(span)
        else:
            self._dropped += 1

    def include(self, spans: "Section | list[SpanRow]") -> None:
        """Take in descendants that no provider reports: replayed ones, or a section's."""
        vars(self).setdefault("_included", []).append(spans)

    def ended(self, span: ReadableSpan) -> None:
        if self._on_span and not self._dropped:
            self._on_span(self._row(span))

    def close(self, parent_id: str | None, start_time: int, end_time: int) -> list[SpanRow]:
        """The descendants, then a row for what was set on this span itself, if anything was."""
        self._closed = True
        is_marked = self._attributes or self._events or self._name or self._status is not _UNSET
        if not is_marked and not self._routes:
            return []
        for route in self._routes:
            _calls.pop(route, None)
        rows = [self._row(span) for span in self._descendants]
        if self._included:
            rows = list({row.span_id: row for row in (*rows, *self._included_rows())}.values())
        if self._dropped:
            self.set_attribute(DROPPED_SPANS, self._dropped)
        if is_marked or self._dropped:
            own = self._span_id, parent_id, self._name, start_time, end_time
            rows.append(self._stored(own, self._status, dict(self._attributes), list(self._events)))
        return rows

    def _included_rows(self) -> Iterator[SpanRow]:
        home: dict[str, Any] = {"trace_id": self._trace_id, "experiment_id": self._experiment_id}
        for part in self._included or ():
            for row in part.finish() if isinstance(part, Section) else part:
                yield row._replace(**home, step=self._step)

    def _route(self, context: SpanContext) -> None:
        if not self._closed:
            self._routes.append(key := _key(context))
            _calls[key] = self

    def _row(self, span: ReadableSpan) -> SpanRow:
        attributes = stored_attributes(span.attributes)
        marks = {
            "evalbook.unfinished": span.end_time is None,
            "evalbook.dropped_attributes": span.dropped_attributes,
            "evalbook.dropped_events": span.dropped_events,
        }
        attributes |= {mark: value for mark, value in marks.items() if value}
        outline = (
            trace.format_span_id(span.context.span_id),
            trace.format_span_id(span.parent.span_id) if span.parent else None,
            span.name,
            (span.start_time or 0) // 1000,
            span.end_time // 1000 if span.end_time else now(),
        )
        events = [
            stored_event(each.name, each.timestamp // 1000, each.attributes) for each in span.events
        ]
        return self._stored(outline, span.status, attributes, events)

    def _stored(
        self,
        outline: tuple[str, str | None, str, int, int],
        status: Status,
        attributes: dict[str, Json],
        events: list[dict[str, Json]],
    ) -> SpanRow:
        span_id, parent_id, name, start_time, end_time = outline
        return SpanRow(
            trace_id=self._trace_id,
            span_id=span_id,
            parent_id=parent_id,
            name=storable(str(name)),
            start_time=int(start_time),
            end_time=int(end_time),
            status=status.status_code.name,
            status_message=status.description and storable(status.description),
            experiment_id=self._experiment_id,
            step=self._step,
            project=None,
            attributes=encode(attributes),
            events=encode(events),
        )


class Section(CallSpan):
    """A part of a call whose spans are wanted apart too. It ends with the call at the latest."""

    def __init__(self, holder: CallSpan, span_id: str, parent_id: str) -> None:
        home = holder._experiment_id, holder._step, holder._on_span
        super().__init__(holder._trace_id, span_id, *home)
        self._parent_id, self._start_time = parent_id, now()
        self._rows: list[SpanRow] | None = None
        holder.include(self)

    def finish(self) -> list[SpanRow]:
        if self._rows is None:
            self._rows = self.close(self._parent_id, self._start_time, now())
        return self._rows


def holder_of(context: SpanContext) -> CallSpan | None:
    """What collects the children of this span."""
    return _calls.get(_key(context))


class Router(SpanProcessor):
    """Hands each span to the call that its parent belongs to, and ignores all others."""

    strays = 0
    """How many model calls have ended with no parent to say whose they are."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if span.parent and (call := _calls.get(_key(span.parent))):
            call.adopt(span)
            if IN_HARNESS.get():  # LangChain's spans are no children of the current one.
                span.set_attribute(MARK, True)

    def on_end(self, span: ReadableSpan) -> None:
        if call := _calls.get(_key(span.context)):
            call.ended(span)
        elif not span.parent and any(map(is_about_a_model, span.attributes or ())):
            Router.strays += 1

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _key(context: SpanContext) -> tuple[int, int]:
    return context.trace_id, context.span_id


class _SpanIds(RandomIdGenerator):
    def generate_span_id(self) -> int:
        return int(new_span_id(), 16)


class _OwnProvider(TracerProvider):
    """The global provider where the user set none. It exports nothing."""

    used_by_user = False

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        self.used_by_user = True
        super().add_span_processor(span_processor)


def check_provider(provider: object) -> None:
    if provider is not None and not isinstance(provider, TracerProvider):
        raise UsageError(
            "tracer_provider must be an opentelemetry.sdk.trace.TracerProvider, "
            f"not {type(provider).__name__}."
        )


def connect(provider: TracerProvider | None, *, set_global: bool) -> trace.Tracer | None:
    """Start capturing. Returns a tracer if a provider of the user's is to get our spans."""
    with _joining:
        if set_global and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            limits = SpanLimits(MAX_ATTRIBUTES_PER_SPAN, max_events=MAX_ATTRIBUTES_PER_SPAN)
            trace.set_tracer_provider(
                _OwnProvider(
                    resource=Resource({"service.name": "evalbook"}),
                    id_generator=_SpanIds(),
                    span_limits=limits,
                )
            )
        candidates = (provider, trace.get_tracer_provider())
        providers = [each for each in candidates if isinstance(each, TracerProvider)]
        for each in providers:
            if each not in _joined:
                _joined.add(each)
                # Not each.add_span_processor: phoenix.otel's override drops the user's exporter.
                TracerProvider.add_span_processor(each, Router())
    for each in providers:
        if not isinstance(each, _OwnProvider) or each.used_by_user:
            return each.get_tracer("evalbook")
    return None


class Mirror:
    """One run's SDK spans. The built spans take their ids, and give them their content."""

    def __init__(self, tracer: trace.Tracer, earlier: RunRow | None) -> None:
        self._tracer = tracer
        self._open: dict[str, trace.Span] = {}
        self._root: trace.Span
        if earlier:
            ids = int(earlier.trace_id, 16), int(earlier.root_span_id or "0", 16)
            self._root = NonRecordingSpan(SpanContext(*ids, True, TraceFlags(TraceFlags.SAMPLED)))
        else:  # The empty context keeps the run out of any span that the application has open.
            self._root = tracer.start_span("Run", Context())
        context = self._root.get_span_context()
        self.trace_id = (
            trace.format_trace_id(context.trace_id) if context.is_valid else new_trace_id()
        )
        self.root_span_id = self._remember(self._root)

    def start(self, name: str) -> str:
        """Open a span below the root, and return its id."""
        parent = trace.set_span_in_context(self._root, Context())
        return self._remember(self._tracer.start_span(name, parent))

    def end(self, built: SpanRow) -> None:
        _finish(self._open.pop(built.span_id), built, None)

    def forward(self, rows: Sequence[SpanRow]) -> None:
        """Send copies of a worker's spans, which come each after its parent."""
        spans = dict(self._open)
        for row in rows:
            parent = trace.set_span_in_context(
                spans.get(row.parent_id or "", self._root), Context()
            )
            spans[row.span_id] = self._tracer.start_span(
                row.name, parent, start_time=row.start_time * 1000
            )
            _finish(spans[row.span_id], row, row.end_time * 1000)

    def _remember(self, span: trace.Span) -> str:
        # A disabled SDK hands out invalid spans, or the parent again.
        fresh = span.get_span_context().is_valid and span not in self._open.values()
        span_id = trace.format_span_id(span.get_span_context().span_id) if fresh else new_span_id()
        self._open[span_id] = span
        return span_id


def _finish(span: trace.Span, row: SpanRow, end_time: int | None) -> None:
    span.update_name(row.name)
    span.set_attributes(decode(row.attributes))
    for event in decode(row.events):
        span.add_event(event["name"], event["attributes"], event["time"] * 1000)
    span.set_status(StatusCode[row.status], row.status_message)
    span.end(end_time)
