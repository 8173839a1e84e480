"""Scoring production traces and sessions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Unpack

from evalbook import words
from evalbook.analysis.results import load_results
from evalbook.analysis.summary import Summary, summarise
from evalbook.api.client import ClientLike, store_of
from evalbook.api.launch import launch
from evalbook.api.selections import Traces, as_traces
from evalbook.api.signatures import awaitable, takes_options
from evalbook.binding.steps import Evaluators, Step, evaluator_steps
from evalbook.datasets.examples import with_earlier_turns
from evalbook.engine.options import EngineOptions, Options
from evalbook.engine.traces import Scorers, Stage
from evalbook.engine.writer import unsaved_path
from evalbook.errors import DataError, StoreError, UsageError
from evalbook.files.options import ResultOptions
from evalbook.importers.formats import WHAT_IS_READ
from evalbook.importers.storing import Details, store_import
from evalbook.records import Example, Trace, Usage
from evalbook.report.progress import counting
from evalbook.report.terminal import console
from evalbook.rows.clock import to_datetime
from evalbook.rows.traces import TraceOutline
from evalbook.store.paging import chunks


@takes_options
def evaluate_traces(
    traces: Iterable[Trace],
    evaluators: Evaluators,
    *,
    client: ClientLike = None,
    **options: Unpack[EngineOptions],
) -> Summary:
    """Score production traces or sessions, and store each score on its trace or session.

    Only what lacks a score from an evaluator's present code is scored, so calling it again resumes.
    A request that failed is not scored, and counts as the worst score in the summary.

    Args:
        traces: From `get_traces` or `get_sessions`, or some of those.
        evaluators: They score each output: one, a list, or a dict by metric name.
        client: The store, if not the one that the traces came from.
        **options: How it runs, as in `run_experiment`: `concurrency`, `max_cost` and the rest.

    >>> for project in list_projects():
    ...     print(evaluate_traces(get_sessions(project, since="24h"), {"length": len}))
    """
    summary = launch_trace_scoring(traces, evaluators, client, **options)
    if options.get("progress") is not False:
        console(stderr=True).print(summary)
    return summary


async_evaluate_traces = awaitable(evaluate_traces)
"""`evaluate_traces`, with the same arguments, on the running event loop."""


def launch_trace_scoring(
    given: Iterable[Trace], evaluators: Evaluators, client: ClientLike, **how: Unpack[EngineOptions]
) -> Summary:
    options = Options(**how)
    if not (steps := evaluator_steps(evaluators)):
        raise UsageError("There is nothing to score with. Pass at least one evaluator.")
    if isinstance(given, Iterator):
        given = list(given)
    if isinstance(given, list | Traces) and not given:
        raise UsageError("No trace is selected, so nothing would be scored.")
    if (traces := as_traces(given, client)) is None:
        raise UsageError(
            "evaluate_traces takes what get_traces or get_sessions gives, not "
            f"{words.brief(repr(given))}. For an experiment, use evaluate_experiment."
        )
    if (summary := score_traces(traces, steps, options)) is None:
        raise DataError(f"No {traces.noun} has an output or an error. {WHAT_IS_READ}")
    return summary


def score_traces(traces: Traces, steps: Sequence[Step], options: Options) -> Summary | None:
    """Prints no ending. `None` if nothing that was chosen has an output or an error."""
    scorers = Scorers(store_of(traces.client), traces.project, steps)
    with scorers.holding(options.log):
        stage = Stage(scorers)
        runs = _as_runs(traces, steps, options, stage)
        if (first := next(runs, None)) is None:
            return None
        source = itertools.chain([first], runs)
        record = store_import(stage, source, ResultOptions(), Details(), counting)
        plan = stage.plan(record, steps)
        try:
            [record] = launch(traces.client, [plan], options).records
        except StoreError as error:
            unsaved_path(record.id).unlink(missing_ok=True)  # Nothing will resume that experiment.
            raise StoreError(f"{error.__cause__ or error} Score again to do the rest.") from error
    summary = summarise(load_results(stage, record), cluster=False if traces.sessions else _session)
    return replace(summary, unit=traces.noun)


def _as_runs(
    traces: Traces, steps: Sequence[Step], options: Options, stage: Stage
) -> Iterator[Trace]:
    """Content is read only of those that some evaluator is to see."""

    def is_asked(*names: str) -> bool:
        return any(step.binding.asks_for(name) for step in steps for name in names)

    with_spans, with_metadata, unread = is_asked("trace"), is_asked("metadata", "example"), 0
    for page in chunks(traces.outlines()):
        due = stage.note(page)
        ids = [each.id for each in page if options.summarisers or each.id in due]
        for trace in replace(traces, ids=ids).read(spans=with_spans):
            if trace.output is None and trace.error is None:
                unread += 1
            else:
                yield trace if with_metadata else with_earlier_turns(trace, list)
        yield from (_blank(each) for each in page if not options.summarisers and each.id not in due)
    if unread:
        left_out = words.count(unread, traces.noun)
        options.log.warning(f"Left out {left_out} with no output and no error. {WHAT_IS_READ}")


def _blank(outline: TraceOutline) -> Trace:
    """Enough of one for a summary."""
    start = to_datetime(outline.start_time)
    return Trace(
        trace_id=outline.id,
        project=outline.project,
        input=None,
        output="",
        error=outline.error,
        start_time=start,
        end_time=start + timedelta(seconds=outline.latency),
        session_id=outline.session_id,
        usage=Usage(outline.input_tokens, outline.output_tokens, outline.cost),
        spans=[],
    )


def _session(example: Example) -> str:
    return str(example.metadata.get("session_id", example.id))
