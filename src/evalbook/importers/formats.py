"""Picks the reader for a source of results, by its shape, and reads production traces as runs."""

import itertools
import os
import re
import statistics
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from evalbook.datasets.examples import example_of
from evalbook.datasets.ids import IdCounter
from evalbook.errors import mention
from evalbook.files.formats import SUFFIXES, open_rows
from evalbook.files.json_files import only_object
from evalbook.files.options import ResultOptions
from evalbook.files.reading import Unreadable, log, read_path, read_text
from evalbook.importers import inspect_logs, lm_eval, promptfoo
from evalbook.importers.exports import exported_runs, is_export
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedRun,
    ImportedRuns,
    no_such_system,
)
from evalbook.importers.tables import plain_rows, table_runs
from evalbook.records import Span, Trace
from evalbook.rows.clock import from_datetime
from evalbook.rows.results import SpanRow
from evalbook.rows.traces import id_of
from evalbook.tracing.usage import model_calls
from evalbook.values import encode, has_more_values

_MAX_SYSTEMS_KEPT = 1000
# A log in JSON is held whole, at up to 4 bytes a character and 200 a value.
MAX_LOG_BYTES, MAX_LOG_VALUES = 150_000_000, 6_000_000
_HEAD_BYTES = 10_000
_WAYS_ROUND = {
    rb'"eval"\s*:\s*\{': "Make it an .eval file, with `inspect log convert --to eval`.",
    rb'"evalId"\s*:': "Have promptfoo write its results as .jsonl, which is read by line.",
}

WHAT_IS_READ = "Have the instrumentor record content, or set output.value on the request's span."


def read_runs(source: Any, options: ResultOptions) -> tuple[About, ImportedRuns]:
    """The first is complete once the second has been read to its end."""
    if isinstance(source, str | os.PathLike):
        about = About(os.fspath(source), Path(source).stem)
    else:
        about = About("The source", "imported")
    runs = _runs(source, options, about)
    return about, runs if options.system is None else _of_system(runs, options.system)


def _runs(source: Any, options: ResultOptions, about: About) -> ImportedRuns:
    path = read_path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_file() and (runs := _whole_log(path, options, about)):
        yield from runs
        return
    if path and path.suffix.lower() == ".eval":
        raise Unreadable(f"there is no such file. The current folder is {Path.cwd()}.")
    if path and path.suffix.lower() not in SUFFIXES and not options.delimiter:
        raise Unreadable(
            f"the format is not known. Results are read from .eval, {', '.join(SUFFIXES)}, or "
            + mention("from a text table whose separator is given with {delimiter}.")
        )
    raw, _, tabular = open_rows(source, options)
    with closing(raw):
        head = list(itertools.islice(raw, 1))
        if head and isinstance(head[0][1], Trace):
            yield from trace_runs(itertools.chain(head, raw), options, about)
            return
        rest = plain_rows(itertools.chain(head, raw))
        if (first := next(rest, None)) is None:
            raise Unreadable("there are no rows. An experiment needs at least one run.")
        rows = itertools.chain([first], rest)
        if is_export(first[1]):
            yield from exported_runs(rows, options, about)
        elif promptfoo.is_promptfoo_row(first[1]):
            options.refuse_columns("promptfoo's results")
            yield from promptfoo.promptfoo_runs(rows, options.system, about)
        elif path and lm_eval.is_harness_row(first[1]):
            options.refuse_columns("samples of lm-evaluation-harness")
            yield from lm_eval.harness_runs(
                lambda: plain_rows(open_rows(path, options)[0]), path, about
            )
        else:
            yield from table_runs(rows, options, about, tabular=tabular)


def _whole_log(path: Path, options: ResultOptions, about: About) -> ImportedRuns | None:
    """The runs of a log that is one archive or one JSON object."""

    def refuse_options(source: str, *allowed: str) -> None:
        options.refuse_columns(source)
        options.allow_only(allowed, source)

    if path.suffix.lower() == ".eval":
        refuse_options("a log of Inspect")
        return inspect_logs.eval_log_runs(path, about)
    if path.suffix.lower() != ".json" or options.records_key:
        return None
    try:
        _require_small(path, options.encoding)
        document = only_object(path, options.encoding) or {}
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror or error}.") from None
    if inspect_logs.is_inspect_log(document):
        refuse_options("a log of Inspect", "encoding")
        return inspect_logs.json_log_runs(document, about)
    if promptfoo.is_promptfoo_log(document):
        refuse_options("promptfoo's results", "encoding")
        return promptfoo.document_runs(document, options.system, about)
    if lm_eval.is_harness_summary(document):
        raise Unreadable(
            "this holds only the totals of lm-evaluation-harness. Import the samples_*.jsonl that "
            "it writes beside this file when it is run with --log_samples."
        )
    return None


def _require_small(path: Path, encoding: str | None) -> None:
    """Knows a log by its first bytes, so that one that is too large is never decoded."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for opening, advice in _WAYS_ROUND.items():
        if re.match(rb"[^{\[]*\{[^{\[]*" + opening, head) and (
            path.stat().st_size > MAX_LOG_BYTES
            or has_more_values(read_text(path, encoding), MAX_LOG_VALUES)
        ):
            raise Unreadable(
                f"the log is over the limit of {MAX_LOG_BYTES:,} bytes or {MAX_LOG_VALUES:,} "
                f"values. {advice}"
            )


def _of_system(runs: ImportedRuns, wanted: str) -> ImportedRuns:
    systems: dict[str, None] = {}
    with closing(runs):
        for run in runs:
            if run.system == wanted or (run.system and len(systems) < _MAX_SYSTEMS_KEPT):
                systems[run.system] = None
            if run.system == wanted:
                yield run
    if wanted not in systems:
        raise no_such_system(wanted, systems)


def trace_runs(
    rows: Iterable[tuple[str, object]], options: ResultOptions, about: About
) -> ImportedRuns:
    """A trace that is given twice is one run. One whose outcome is unknown is a missing run."""
    options.refuse_columns("traces")
    unread = 0
    with IdCounter() as seen:
        for place, trace in rows:
            if not isinstance(trace, Trace):
                raise Unreadable("it is no Trace, as the first is. Import the two apart.", place)
            if seen.count(id_of(trace)) > 1:
                continue
            about.name = trace.project
            about.planned_runs += 1
            if trace.output is None and trace.error is None:
                unread += 1
            else:
                yield _run(trace, about)
    if unread and unread == about.planned_runs:
        raise Unreadable(f"none has an output or an error. {WHAT_IS_READ}")
    if unread:
        log.warning(
            f"Traces with no output and no error are left out: {unread:,} of "
            f"{about.planned_runs:,}. {WHAT_IS_READ}"
        )


def _run(trace: Trace, about: About) -> ImportedRun:
    example, spans = example_of(trace), list(map(_row, trace.spans))
    calls, turns = model_calls(spans), trace.turns or [trace]
    about.models = sorted({*about.models, *(call.model for call in calls if call.model)})
    return ImportedRun(
        place=f"trace {trace.trace_id}",
        example_id=example.id,
        input=example.input,
        metadata=example.metadata,
        output=trace.output,
        step=ImportedCall(
            error=trace.error,
            start_time=from_datetime(trace.start_time),
            latency=statistics.fmean((e.end_time - e.start_time).total_seconds() for e in turns),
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
