"""Takes plans through the engine, and tells the user how they go and how they ended."""

import contextlib
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.summary import Summary
from evalbook.api.client import Client, ScratchClient, cache_location_of, location_of
from evalbook.api.experiments import Experiment, described
from evalbook.binding.fingerprints.changes import before_any_call
from evalbook.caching.calls import PATIENCE_SECONDS, Cache
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan, RunStats
from evalbook.engine.racing import Racing, store_drops
from evalbook.engine.scheduler import run_plans
from evalbook.errors import StoreError
from evalbook.records import ExperimentStatus
from evalbook.report.progress import Progress, person_is_watching, progress_bar
from evalbook.report.run_progress import experiment_progress, sweep_progress
from evalbook.report.terminal import console, text
from evalbook.rows.clock import SECOND
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import ExperimentRecord, Membership
from evalbook.rows.results import TASK
from evalbook.values import canonical


@dataclass(frozen=True)
class Outcome:
    """How a launch ended. Nothing of it is printed until `announce`."""

    client: Client
    records: list[ExperimentRecord]
    options: Options
    stats: RunStats = field(default_factory=RunStats)
    note: str = ""
    comparison: Comparison | None = None

    @property
    def experiment(self) -> Experiment:
        [record] = self.records
        return described(Experiment, self.client, record)

    def shown(self, summary: Summary | None) -> list[RenderableType]:
        parts: list[RenderableType] = [summary] if summary else []
        parts += [text(self.note)] if summary and self.note else []
        return parts + (["", self.comparison] if self.comparison else [])

    def announce(self) -> Self:
        summary = None if self.options.progress is False else self.experiment.summary()
        if parts := self.shown(summary):
            console(stderr=True).print(Group(*parts))
        return self


def launch(
    client: Client,
    plans: list[Plan],
    options: Options,
    *,
    full_count: int = 0,
    sweep: Membership | None = None,
    racing: Racing | None = None,
) -> Outcome:
    """Run one experiment, or the variants of a `sweep`.

    `full_count` is how many examples there were before a dry run's cut.
    """
    plans = [replace(plan, summary_evaluators=options.summarisers) for plan in plans]
    running, first = racing.entered(plans) if racing else plans, plans[0].record
    if sweep:
        options.log.info(f"Running the sweep {sweep.name!r} ({sweep.id}).")
        progress = sweep_progress(sweep.name, plans, racing.is_out if racing else None)
    else:
        options.log.info(f"Running {first.name!r} ({first.id}).")
        progress = experiment_progress(first.name, first.planned_runs, plans[0].stats)
    try:
        with showing(options, progress):
            if running:
                run_plans(with_cache(running, client, options), options)
    finally:
        if racing:
            with contextlib.suppress(StoreError):  # A resume would drop the same variants again.
                store_drops(plans, running, racing)
        if not isinstance(client, ScratchClient):
            advice = _to_resume_sweep(sweep, plans) if sweep else _to_resume(client, plans[0])
            if advice:
                options.log.warning(advice)
    records = [plan.stats.final_record or plan.record for plan in plans]
    stats = RunStats.sum(plan.stats for plan in plans)
    note = _projection(plans, stats, options, full_count) if options.dry_run and stats.done else ""
    if not sweep:
        options.log.info(f"{records[0].name!r} is {records[0].status.lower()}. {note}".strip())
    return Outcome(client, records, options, stats, note)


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


def _projection(plans: list[Plan], stats: RunStats, options: Options, full_count: int) -> str:
    if any(plan.reuse for plan in plans):
        return (
            "Dry run: nothing was stored. Reused runs take no time and cost nothing, so leave out "
            "reuse for a projection."
        )
    runs = len(plans) * full_count * options.repetitions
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


def _to_resume(client: Client, plan: Plan) -> str | None:
    record = plan.stats.final_record
    if not record or record.status == ExperimentStatus.COMPLETED or record.stop_reason == "verdict":
        return None
    if record.imported and not plan.task:
        return None  # There is no task to resume with.
    location = location_of(client)
    is_default = location == location_of(Client())
    if all(step.location for step in plan.steps):
        flags = [] if is_default else ["--client", location]
        how = shlex.join(["evalbook", "resume", record.id, *flags])
    else:
        where = "" if is_default else f", client={location!r}"
        how = f"evalbook.resume_experiment({record.id!r}, task, evaluators{where})"
    return (
        f"{record.name!r} is {record.status.lower()}. Its finished runs are stored. "
        f"To resume: {how}"
    )


def _to_resume_sweep(sweep: Membership, plans: list[Plan]) -> str | None:
    ended = [plan.stats.final_record for plan in plans if plan.stats.final_record]
    left = [each for each in ended if each.status != ExperimentStatus.COMPLETED and not each.drop]
    if not left:
        return None
    return (
        f"The sweep {sweep.name!r} has {words.count(len(left), 'unfinished variant')}. "
        "Its finished runs are stored. To go on, run it again with resume=True (--resume)."
    )
