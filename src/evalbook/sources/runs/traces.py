"""Reads production traces as runs."""

from collections.abc import Iterable
from contextlib import closing

from evalbook.jsonable import encode
from evalbook.records import Span, Trace
from evalbook.rows.clock import from_datetime
from evalbook.rows.results import SpanRow
from evalbook.sources.columns.ids import IdCounter
from evalbook.sources.reading import Unreadable, log
from evalbook.sources.runs.imported import About, ImportedRun, ImportedRuns, Step
from evalbook.sources.runs.options import RunOptions
from evalbook.sources.traces import example_of
from evalbook.tracing.usage import model_calls

_WHAT_IS_READ = "Have the instrumentor record content, or set output.value on the request's span."


def trace_runs(
    rows: Iterable[tuple[str, object]], options: RunOptions, about: About
) -> ImportedRuns:
    """A trace that is given twice is one run. One whose outcome is unknown is a missing run."""
    options.refuse_columns("traces")
    unread = 0
    with closing(IdCounter()) as seen:
        for place, trace in rows:
            if not isinstance(trace, Trace):
                raise Unreadable("it is no Trace, as the first is. Import the two apart.", place)
            if seen.count(trace.trace_id) > 1:
                continue
            about.name = trace.project
            about.planned_runs += 1
            if trace.output is None and trace.error is None:
                unread += 1
            else:
                yield _run(trace, about)
    if unread and unread == about.planned_runs:
        raise Unreadable(f"none has an output or an error. {_WHAT_IS_READ}")
    if unread:
        log.warning(
            f"Traces with no output and no error are left out: {unread:,} of "
            f"{about.planned_runs:,}. {_WHAT_IS_READ}"
        )


def _run(trace: Trace, about: About) -> ImportedRun:
    example, spans = example_of(trace), list(map(_row, trace.spans))
    calls = model_calls(spans)
    about.models = sorted({*about.models, *(call.model for call in calls if call.model)})
    return ImportedRun(
        place=f"trace {trace.trace_id}",
        example_id=example.id,
        input=example.input,
        metadata=example.metadata,
        output=trace.output,
        step=Step(
            error=trace.error,
            start_time=from_datetime(trace.start_time),
            latency=(trace.end_time - trace.start_time).total_seconds(),
            input_tokens=trace.usage.input_tokens,
            output_tokens=trace.usage.output_tokens,
            cost=trace.usage.cost,
            model_calls=len(calls),
        ),
        spans=spans,
    )


def _row(span: Span) -> SpanRow:
    return SpanRow(
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_id=span.parent_id,
        name=span.name,
        start_time=from_datetime(span.start_time),
        end_time=from_datetime(span.end_time),
        status=span.status,
        status_message=span.status_message,
        experiment_id=None,
        step=None,
        project=None,
        attributes=encode(span.attributes),
        events=encode([each | {"time": from_datetime(each["time"])} for each in span.events]),
        resource=encode(span.resource) if span.resource else None,
    )
