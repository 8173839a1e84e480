"""Records the spans of a cached function, and puts them into a later trace."""

import contextlib
from collections.abc import Iterator, Sequence

from opentelemetry import trace

from evalbook.rows.clock import now
from evalbook.rows.results import SpanRow
from evalbook.tracing.capture import CallSpan, Section, holder_of
from evalbook.tracing.spans import KIND, in_tree_order, new_span_id
from evalbook.tracing.usage import CACHE_HITS, CACHE_MISSES, CACHED_AT
from evalbook.values import decode, encode


@contextlib.contextmanager
def recording(call: CallSpan, name: str) -> Iterator[Section]:
    holder, parent_id = _place(call)
    # The user's exporter gets the spans within, and so needs their parent too.
    twin = trace.get_tracer("evalbook").start_span(name, attributes={KIND: "CHAIN"})
    is_real = twin.is_recording() and twin is not trace.get_current_span()
    span_id = trace.format_span_id(twin.get_span_context().span_id) if is_real else new_span_id()
    section = Section(holder, span_id, parent_id)
    section.update_name(name)
    section.set_attribute(KIND, "CHAIN")
    try:
        with trace.use_span(section):
            yield section
    finally:
        section.finish()
        if is_real:
            twin.end()


def replay(call: CallSpan, spans: Sequence[SpanRow], made_at: int) -> None:
    """Add copies below the current span. They take next to no time, and overlap as they did."""
    holder, parent_id = _place(call)
    ids = {span.span_id: new_span_id() for span in spans}
    moments = sorted({time for span in spans for time in (span.start_time, span.end_time)})
    times = {moment: time for time, moment in enumerate(moments, now() - len(moments))}
    copies = []
    for span in in_tree_order(spans):
        attributes = {CACHED_AT: made_at} | decode(span.attributes) | {CACHE_HITS: 1}
        attributes.pop(CACHE_MISSES, None)
        copies.append(
            span._replace(
                span_id=ids[span.span_id],
                parent_id=ids.get(span.parent_id or "", parent_id),
                start_time=times[span.start_time],
                end_time=times[span.end_time],
                attributes=encode(attributes),
            )
        )
    holder.include(copies)


def _place(call: CallSpan) -> tuple[CallSpan, str]:
    """What collects the current span's children, and that span's id."""
    current = trace.get_current_span().get_span_context()
    holder = holder_of(current)
    parent = current if holder else call.get_span_context()
    return holder or call, trace.format_span_id(parent.span_id)
