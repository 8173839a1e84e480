"""Takes a sweep's plans through the engine, and tells the user how they stand and ended."""

import contextlib
from typing import NamedTuple

import numpy as np
from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.ranking import Ranking
from evalbook.analysis.results import Results, load_results
from evalbook.analysis.summary import replays_in
from evalbook.api.client import Client, ScratchClient, store_of
from evalbook.api.finding import (
    members_of,
)
from evalbook.api.launch import projection, report_ending, showing, with_cache
from evalbook.api.ranking import Sweep, rank_results, scored_metrics, sweep_of
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan, RunStats
from evalbook.engine.racing import Racing
from evalbook.engine.scheduler import run_plans
from evalbook.errors import StoreError
from evalbook.records import ExperimentStatus
from evalbook.report.progress import sweep_progress
from evalbook.report.ranking import cheapest_line
from evalbook.report.summary import savings
from evalbook.report.terminal import console, text


class SweepEnding(NamedTuple):
    sweep: Sweep
    ranking: Ranking | None
    notes: list[str]
    has_errors: bool

    def shown(self) -> list[RenderableType]:
        above: list[RenderableType] = (
            [self.ranking, *[""] * bool(self.notes)] if self.ranking else []
        )
        return [*above, *map(text, self.notes)]


def launch_sweep(
    client: Client,
    plans: list[Plan],
    stored: list[Results],
    racing: Racing | None,
    options: Options,
    margin: float,
    alpha: float,
    full_runs: int | None,
) -> Sweep:
    """`stored` is what the resumed variants have so far."""
    member, store, report = plans[0].record.sweep, store_of(client), report_ending.get()
    assert member
    report_ending.set(None)  # A task may run an experiment of its own.
    _count_earlier_scores(plans, stored)
    running = racing.entered(plans) if racing else plans
    options.log.info(f"Running the sweep {member.name!r} ({member.id}).")
    try:
        with showing(
            options, sweep_progress(member.name, plans, racing.is_out if racing else None)
        ):
            if running:
                run_plans(with_cache(running, client, options), options)
    finally:
        with contextlib.suppress(StoreError):  # A resume would drop the same variants again.
            _store_drops(plans, running, racing)
        _say_how_to_go_on(client, plans, options)
    members = members_of(store, member.id)
    sweep = sweep_of(client, members)
    if not report and options.progress is False:
        return sweep

    results = [load_results(store, record) for record in members]
    metric = member.metric or next(iter(scored_metrics(results)), None)
    has_scores = metric in scored_metrics(results)
    ranking = rank_results(results, sweep.experiments, metric, alpha=alpha) if has_scores else None
    notes = [] if ranking else [f"{sweep.name}: {words.count(len(members), 'variant')}, unscored."]
    notes += [cheapest_line(ranking, margin)] if ranking and margin else []
    notes += [_savings(results)] if racing else []
    notes += _replayed(results)
    notes += [projection(RunStats.sum(plan.stats for plan in plans), options, full_runs)]
    has_errors = any(plan.stats.failed or plan.stats.errored for plan in plans)
    has_errors |= any(each.status != "COMPLETED" and not each.drop for each in members)
    ending = SweepEnding(sweep, ranking, list(filter(None, notes)), has_errors)
    if report:
        report(ending)
    else:
        console(stderr=True).print(Group(*ending.shown()))
    return sweep


def _count_earlier_scores(plans: list[Plan], stored: list[Results]) -> None:
    """So that the standings of a resume take up where they were."""
    stats = {plan.record.id: plan.stats for plan in plans}
    for results in stored:
        for name, grid in results.metrics.items():
            if count := int((~np.isnan(grid.score)).sum()):
                stats[results.record.id].scores[name] = float(np.nansum(grid.score)), count


def _store_drops(plans: list[Plan], running: list[Plan], racing: Racing | None) -> None:
    ran = {plan.record.id for plan in running}
    for plan in plans:
        last = plan.stats.final_record if plan.record.id in ran else plan.record
        if racing and last:
            marked = plan.stats.final_record = racing.marked(last)
            if marked is not last:
                plan.store.replace_experiment(marked, last.owner.token if last.owner else None)


def _say_how_to_go_on(client: Client, plans: list[Plan], options: Options) -> None:
    ended = [plan.stats.final_record for plan in plans if plan.stats.final_record]
    left = [each for each in ended if each.status != ExperimentStatus.COMPLETED and not each.drop]
    if left and left[0].sweep and not isinstance(client, ScratchClient):
        options.log.warning(
            f"The sweep {left[0].sweep.name!r} has {words.count(len(left), 'unfinished variant')}. "
            "Its finished runs are stored. To go on, run it again with resume=True (--resume)."
        )


def _replayed(results: list[Results]) -> list[str]:
    found = list(map(replays_in, results))
    calls, ages, saved = (
        [each[name] for each in found] for name in ("cached_calls", "cached_age", "saved")
    )
    oldest = max(age or 0 for age in ages)
    return savings(0, sum(calls), oldest, None if None in saved else sum(saved))


def _savings(results: list[Results]) -> str:
    planned = sum(each.record.planned_runs for each in results)
    dropped = [each for each in results if each.record.drop]
    if not dropped:
        return "The race dropped no variant, so it saved nothing."
    calls, dollars = 0, 0.0
    for each in dropped:
        # What the cache replays would not have been paid for anyway.
        made, judging = int(each.runs.present.sum()), each.evaluator_usage.paid
        cost = each.runs.paid[each.runs.present].sum() + (np.nan if judging is None else judging)
        calls += each.record.planned_runs - made
        dollars += cost / made * (each.record.planned_runs - made)
    money = f", and about {words.dollars(dollars)}" if dollars > 0 else ""
    return (
        f"The race dropped {words.count(len(dropped), 'variant')}, which saved {calls:,} of "
        f"{planned:,} calls of the task ({calls / planned:.0%}){money}."
    )
