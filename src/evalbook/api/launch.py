"""Takes a plan through the engine, and tells the user how it goes and how it ended."""

import contextlib
import math
import shlex
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.changes import Stored
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.results import load_results
from evalbook.analysis.summary import Summary
from evalbook.api.client import Client, ScratchClient, cache_location_of, location_of
from evalbook.api.comparing import compare_loaded
from evalbook.api.experiments import Experiment, described
from evalbook.binding.fingerprints.changes import before_any_call
from evalbook.caching.calls import PATIENCE_SECONDS, Cache
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan, RunStats
from evalbook.engine.scheduler import run_plans
from evalbook.records import ExperimentStatus
from evalbook.report.progress import Progress, experiment_progress, person_is_watching, progress_bar
from evalbook.report.summary import show_summary
from evalbook.report.terminal import console, text
from evalbook.rows.clock import SECOND
from evalbook.rows.datasets import hash_text
from evalbook.rows.results import TASK
from evalbook.values import canonical


class Ending(NamedTuple):
    experiment: Experiment
    note: str
    comparison: Comparison | None
    has_unstored_errors: bool = False
    """An evaluator never scored, which its earlier scores in the summary do not show."""

    def shown(self, summary: Summary | None) -> list[RenderableType]:
        parts = [show_summary(summary)] if summary else []
        parts += [text(self.note)] if summary and self.note else []
        return parts + (["", self.comparison] if self.comparison else [])


report_ending: ContextVar[Callable[[Any], None] | None] = ContextVar("report", default=None)
"""The command line sets it, to print the ending in its own way."""


def launch(
    client: Client,
    plan: Plan,
    options: Options,
    baseline: Stored | None = None,
    full_runs: int | None = None,
) -> Experiment:
    """For a dry run, `full_runs` is how many runs the whole experiment would have."""
    record, stats, log, report = plan.record, plan.stats, options.log, report_ending.get()
    report_ending.set(None)  # A task may run an experiment of its own.
    log.info(f"Running {record.name!r} ({record.id}).")
    try:
        with showing(options, experiment_progress(record.name, record.planned_runs, stats)):
            run_plans(with_cache([plan], client, options), options)
    finally:
        _say_how_to_go_on(client, plan, options)
    assert stats.final_record
    record, note = stats.final_record, projection(stats, options, full_runs)
    if note and plan.reuse:
        note = (
            "Dry run: nothing was stored. Reused runs take no time and cost nothing, so leave out "
            "reuse for a projection."
        )
    log.info(f"{record.name!r} is {record.status.lower()}. {note}".strip())
    comparison = baseline and compare_loaded(
        load_results(*baseline), load_results(plan.store, record)
    )
    experiment = described(Experiment, client, record)
    return conclude(Ending(experiment, note, comparison, bool(stats.never_scored)), options, report)


def conclude(ending: Ending, options: Options, report: Callable[[Any], None] | None) -> Experiment:
    if report:
        report(ending)
    elif parts := ending.shown(None if options.progress is False else ending.experiment.summary()):
        console(stderr=True).print(Group(*parts))
    return ending.experiment


def with_cache(plans: list[Plan], client: Client, options: Options) -> list[Plan]:
    if options.cache is False:
        return plans
    # A store that hangs must not use up the time that a call is given.
    patience = min(PATIENCE_SECONDS, max(0.5, (options.timeout or math.inf) / 4))
    reads, writes = options.cache is True, not isinstance(client, ScratchClient)
    location = cache_location_of(client)
    return [
        replace(plan, cache=Cache(location, _code_hashes(plan), reads, writes, patience))
        for plan in plans
    ]


def _code_hashes(plan: Plan) -> dict[str, str]:
    record = plan.record
    codes = {name: [before_any_call(each.code)] for name, each in record.evaluators.items()}
    task = {TASK: [before_any_call(record.task), record.params]}
    return {step: hash_text(canonical(code)) for step, code in (codes | task).items()}


def showing(
    options: Options, read: Callable[[], Progress]
) -> contextlib.AbstractContextManager[None]:
    is_shown = person_is_watching() if options.progress is None else options.progress
    return progress_bar(read) if is_shown else contextlib.nullcontext()


def projection(stats: RunStats, options: Options, runs: int | None) -> str:
    if runs is None or not stats.done:
        return ""
    scale = runs / stats.done
    seconds = stats.microseconds / SECOND * scale / min(options.concurrency, runs)
    seconds = max(seconds, runs / options.rate_limit if options.rate_limit else 0)
    cost = stats.spending.cost
    if not stats.spending.model_calls:
        price = "No model call was seen, so no cost is projected."
    elif cost is None:
        price = "A price is unknown, so no cost is projected: pass prices=."
    else:
        price = f"They would cost about {words.dollars(cost * scale)}."
    if stats.spending.cached_calls:
        price += " Calls were replayed here, so any that the cache lacks will take longer."
    return (
        f"Dry run: nothing was stored. All {words.count(runs, 'run')} would take about "
        f"{words.duration(seconds)} at concurrency {options.concurrency}. {price}"
    )


def _say_how_to_go_on(client: Client, plan: Plan, options: Options) -> None:
    record = plan.stats.final_record
    if record is None or record.status == ExperimentStatus.COMPLETED:
        return
    if record.stop_reason == "verdict" or isinstance(client, ScratchClient):
        return
    if record.imported and not plan.task:
        return  # There is no task to resume with.
    location = location_of(client)
    elsewhere = location != location_of(Client())
    if all(step.location for step in plan.steps):
        command = ["evalbook", "resume", record.id] + ["--client", location] * elsewhere
        how = shlex.join(command)
    else:
        where = f", client={location!r}" * elsewhere
        how = f"evalbook.resume_experiment({record.id!r}, task, evaluators{where})"
    options.log.warning(
        f"{record.name!r} is {record.status.lower()}. Its finished runs are stored. "
        f"To resume: {how}"
    )
