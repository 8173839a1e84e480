"""Runs the variants of a grid as ordinary experiments, under one set of limits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Unpack

from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.ranking import Ranking
from evalbook.analysis.results import Results, load_results
from evalbook.analysis.summary import replays_in
from evalbook.api.client import ClientLike, store_of
from evalbook.api.finding import members_of
from evalbook.api.launch import Outcome, launch
from evalbook.api.planning import DatasetLike, StoredExamples, store_examples
from evalbook.api.ranking import Sweep, rank_results, scored_metrics, sweep_of
from evalbook.api.signatures import as_keywords, awaitable, takes_options
from evalbook.arguments import read_name, require_alpha, require_margin
from evalbook.binding.grids import Grid, Tasks, expand_grid
from evalbook.binding.steps import Evaluators, evaluator_steps
from evalbook.engine.options import Log, NewRunOptions, Options
from evalbook.engine.plans import plan_resume
from evalbook.engine.racing import line_up_plans, race_metric, race_savings
from evalbook.errors import UsageError
from evalbook.report.ranking import cheapest_line
from evalbook.report.summary import savings
from evalbook.report.terminal import console, text
from evalbook.rows.experiments import ExperimentRecord, Membership, new_id
from evalbook.values import canonical


@takes_options
def sweep(
    dataset: DatasetLike,
    task: Tasks,
    evaluators: Evaluators = None,
    *,
    grid: Grid | None = None,
    name: str | None = None,
    resume: bool = False,
    race: bool | str | None = None,
    margin: float | None = None,
    cluster: str | Literal[False] | None = None,
    alpha: float = 0.05,
    allow_changed: bool = False,
    client: ClientLike = None,
    **options: Unpack[NewRunOptions],
) -> Sweep:
    """Run many variants of a system on the same examples, each as an experiment of its own.

    Args:
        dataset: A stored dataset or its name, or anything that `create_dataset` reads.
        task: The function to run, or `{label: function}`, which adds the parameter `task`.
        evaluators: They score each output: one, a list, or a dict by metric name.
        grid: `{name: values}` for every combination, or a list of each variant's parameters.
            The values are a list, or `{label: value}` for values that are long or are not JSON.
        name: By default, the task's name.
        resume: Finish the newest sweep of this name, and run the variants that are new to it.
        race: `True`, or a metric's name: stop each variant once another has certainly beaten it.
            A resume keeps the sweep's own race and margin, unless it is given others or `False`.
        margin: A race drops only a variant that loses by more than this, in the metric's units.
        cluster: A metadata key or a path that groups examples which are not independent. A
            resume keeps the sweep's own unless it is given another.
        alpha: How often the best variant may be ruled out.
        allow_changed: Resume although the code has changed.
        client: Where results live.
        **options: As in `run_experiment`. Every variant gets `params`, while `concurrency`,
            `rate_limit` and `max_cost` hold for all variants together.

    >>> def repeat(input, times):
    ...     return input * times
    >>> found = sweep([{"input": "a"}], repeat, [len], grid={"times": [1, 2]}, progress=False)
    >>> [each.name for each in found.experiments]
    ['repeat/times=1', 'repeat/times=2']
    """
    outcome = launch_sweep(**as_keywords(locals()))
    if options.get("progress") is not False:
        console(stderr=True).print(Group(*outcome.shown()))
    return outcome.sweep


async_sweep = awaitable(sweep)
"""`sweep`, with the same arguments, on the running event loop."""


@dataclass(frozen=True)
class SweepOutcome:
    """Its results are read only if they are to be shown."""

    sweep: Sweep
    members: list[ExperimentRecord]
    """Also those of earlier calls that this grid lacks."""
    launched: Outcome
    place: Membership
    alpha: float

    @cached_property
    def ranking(self) -> Ranking | None:
        scored = scored_metrics(self._results)
        metric = self.place.metric or next(iter(scored), None)
        if metric not in scored:
            return None
        return rank_results(self._results, self.sweep.experiments, metric, alpha=self.alpha)

    @cached_property
    def notes(self) -> list[str]:
        notes = []
        if not self.ranking:
            variants = words.count(len(self.members), "variant")
            notes.append(f"{self.sweep.name}: {variants}, unscored.")
        elif self.place.margin:
            notes.append(cheapest_line(self.ranking, self.place.margin))
        if self.place.metric is not None:
            notes.append(race_savings(self._results))
        return list(filter(None, [*notes, *_replayed(self._results), self.launched.note]))

    @property
    def has_errors(self) -> bool:
        is_unfinished = any(each.status != "COMPLETED" and not each.drop for each in self.members)
        return is_unfinished or bool(self.launched.stats.failed or self.launched.stats.errored)

    def shown(self) -> list[RenderableType]:
        notes: list[RenderableType] = list(map(text, self.notes))
        if not self.ranking:
            return notes
        return [self.ranking, "", *notes] if notes else [self.ranking]

    @cached_property
    def _results(self) -> list[Results]:
        return [load_results(store_of(self.launched.client), each) for each in self.members]


def launch_sweep(
    dataset: DatasetLike,
    task: Tasks,
    evaluators: Evaluators,
    *,
    grid: Grid | None,
    name: str | None,
    resume: bool,
    race: bool | str | None,
    margin: float | None,
    cluster: str | Literal[False] | None,
    alpha: float,
    allow_changed: bool,
    client: ClientLike,
    **given: Unpack[NewRunOptions],
) -> SweepOutcome:
    options = Options(**given)
    variants, scorers = expand_grid(task, grid, options.json_params), evaluator_steps(evaluators)
    metric = None if race is None else race_metric(race, scorers)
    require_alpha(alpha)
    require_margin(0 if margin is None else margin)
    if resume and not options.is_stored:
        raise UsageError("A sweep that is not stored cannot be resumed. Leave out resume=True.")
    default_name = "sweep" if isinstance(task, Mapping) else variants[0].task.name
    name = default_name if name is None else read_name(name, "sweep")

    examples = store_examples(dataset, client, record=options.is_stored, limit=int(options.dry_run))
    examples.note_missing_expected(scorers, options.log)
    store = store_of(examples.client)
    earlier = members_of(store, name) if resume else []
    if earlier:
        examples = _as_before(examples, earlier[0], options.repetitions, options.log)
        assert earlier[0].sweep
        margin = earlier[0].sweep.margin if margin is None else margin
        if race is None and earlier[0].sweep.metric:
            metric = race_metric(earlier[0].sweep.metric, scorers)
    elif resume:
        options.log.warning(f"There is no sweep {name!r} to resume, so it starts now.")
    examples = examples.clustered_by(earlier[0].cluster if earlier and cluster is None else cluster)
    margin = float(margin or 0)

    first = earlier[0].sweep if earlier else None
    stored, plans = {canonical(each.params): each for each in earlier}, []
    sweep_id, name = (first.id, first.name) if first else (new_id(), name)
    for index, (title, values, labelled, step) in enumerate(variants):
        if old := stored.pop(canonical(values), None):
            plan = plan_resume(store, old, step, scorers, allow_changed, options.log)
        else:
            settings = options.repetitions, options.description, options.metadata, values
            plan = examples.plan(f"{name}/{title}", step, scorers, *settings)
        # A drop was judged by the old scores and clusters.
        stands = old and not _is_rescored(old, plan.record) and old.cluster == examples.cluster
        drop = old.drop if old and stands else None
        place = Membership(sweep_id, name, index, labelled, metric, margin, drop)
        member = replace(plan.record, sweep=place, cluster=examples.cluster)
        plans.append(replace(plan, record=member))

    plans, racing = line_up_plans(plans, metric, margin, alpha, options.log)
    launched = launch(
        examples.client, plans, options, full_count=examples.full_count, sweep=place, racing=racing
    )
    members = members_of(store, sweep_id)
    return SweepOutcome(sweep_of(examples.client, members), members, launched, place, alpha)


def _as_before(
    examples: StoredExamples, member: ExperimentRecord, repetitions: int, log: Log
) -> StoredExamples:
    """Variants are compared example by example, so a resume keeps to the recorded ones."""
    if member.selection.dataset_id != examples.selection.dataset_id:
        raise UsageError(
            f"{member.name!r} ran on another dataset, or on other examples of no dataset. "
            "Resume with the same, or leave out resume=True to start a new sweep."
        )
    if member.repetitions != repetitions:
        raise UsageError(f"{member.name!r} ran with repetitions={member.repetitions}. Pass that.")
    if member.selection != examples.selection:
        log.warning(
            f"The sweep goes on with the examples that it began with, of version "
            f"{member.selection.version_id}."
        )
    return examples._replace(selection=member.selection, example_count=member.example_count)


def _is_rescored(old: ExperimentRecord, new: ExperimentRecord) -> bool:
    return any(
        each.revision != new.evaluators[name].revision for name, each in old.evaluators.items()
    )


def _replayed(results: list[Results]) -> list[str]:
    found = list(map(replays_in, results))
    calls, ages, saved = (
        [each[name] for each in found] for name in ("cached_calls", "cached_age", "saved")
    )
    oldest = max(age or 0 for age in ages)
    return savings(0, sum(calls), oldest, None if None in saved else sum(saved))
