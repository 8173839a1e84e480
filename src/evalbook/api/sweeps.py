"""Runs the variants of a grid as ordinary experiments, under one set of limits."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from opentelemetry.trace import TracerProvider

from evalbook import words
from evalbook.analysis.groups import Outlines, clusters_among
from evalbook.analysis.ranking import require_margin
from evalbook.analysis.results import load_results
from evalbook.api.client import ClientLike, read_name, store_of
from evalbook.api.finding import (
    members_of,
)
from evalbook.api.labels import require_alpha
from evalbook.api.launch_sweep import launch_sweep
from evalbook.api.planning import DatasetLike, Staged, read_metadata, stage
from evalbook.api.ranking import Sweep
from evalbook.binding.signature import read_params
from evalbook.binding.steps import Evaluators, Step, evaluator_steps, summary_steps, task_step
from evalbook.engine.options import CacheMode, Log, Options, require_count
from evalbook.engine.plans import plan_resume
from evalbook.engine.racing import Racing, race_metric, sweep_order
from evalbook.errors import UsageError
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import ExperimentRecord, Membership, new_id
from evalbook.tracing.prices import Prices
from evalbook.values import Json, canonical

MAX_VARIANTS = 1000

Grid: TypeAlias = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
Tasks: TypeAlias = Callable[..., Any] | Mapping[str, Callable[..., Any]]

_MAX_NAMED_WIDTH = 60


class Variant(NamedTuple):
    name: str
    """Such as `model=small,prompt=short`."""
    params: dict[str, Json]
    labelled: list[str]
    task: Step


class _Labelled(NamedTuple):
    label: Json
    value: object


def variants_of(task: Tasks, grid: Grid | None, shared: dict[str, Json]) -> list[Variant]:
    """`shared` are the parameters that every variant has."""
    is_several = isinstance(task, Mapping)
    tasks = _choices("task", task) if is_several else [_Labelled(None, task)]
    settings = [{}] if grid is None and is_several else _settings(grid)
    _require_few(len(tasks) * len(settings))
    variants: dict[str, Variant] = {}
    for chosen, setting in itertools.product(tasks, settings):
        for name in setting.keys() & {*shared, *["task"] * is_several}:
            raise UsageError(f"{name!r} is in the grid, and is also given apart. Keep one.")
        objects = {name: each.value for name, each in setting.items() if type(each) is _Labelled}
        plain = read_params(
            {name: setting[name] for name in setting if name not in objects}, "grid"
        )
        own = {"task": chosen.label} if is_several else {}
        labelled = [*own, *objects]
        own |= {name: plain[name] if name in plain else setting[name].label for name in setting}
        step = task_step(chosen.value, shared | plain, objects)
        name = ",".join(f"{name}={_named(value)}" for name, value in own.items()) or "defaults"
        variant = Variant(name, shared | own, labelled, step)
        if variants.setdefault(canonical(own), variant) is not variant:
            raise UsageError(f"The grid gives the variant {name} twice. Keep one.")
    return list(variants.values())


def stored_arguments(record: ExperimentRecord) -> dict[str, Json]:
    """What a resume gives the task."""
    labelled = record.sweep.labelled if record.sweep else []
    if record.sweep and (lacking := [name for name in labelled if name != "task"]):
        raise UsageError(
            f"Only the label of {lacking[0]!r} is stored with {record.name!r}. Call sweep again "
            f"with the same grid, name={record.sweep.name!r} and resume=True."
        )
    return {name: value for name, value in record.params.items() if name not in labelled}


def _settings(grid: object) -> list[Mapping[str, Any]]:
    settings: list[Any] = []
    if isinstance(grid, Mapping) and grid:
        choices = [_choices(name, values) for name, values in grid.items()]
        _require_few(math.prod(map(len, choices)))
        settings = [dict(zip(grid, each, strict=True)) for each in itertools.product(*choices)]
    elif isinstance(grid, Iterable):
        settings = list(_some(grid))
    if not settings or not all(isinstance(each, Mapping) for each in settings):
        raise UsageError(
            'grid must name what to vary, as in {"model": ["small", "large"]}, or list the '
            f"parameters of each variant. It is {words.brief(repr(grid))}."
        )
    return settings


def _choices(name: str, values: object) -> list[Any]:
    if isinstance(values, Mapping):
        labels = read_params({"labels": list(values)}, f"grid[{name!r}]")["labels"]
        choices = list(map(_Labelled, labels, values.values()))
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | Set):
        choices = list(_some(values))
    else:
        raise UsageError(
            f"The values of {name!r} must be a list or {{label: value}}, not "
            f"{words.brief(repr(values))}. Put what does not vary in params=."
        )
    if not choices:
        raise UsageError(f"{name!r} has no values, so the grid is empty.")
    return choices


def _some(values: Iterable[Any]) -> Iterator[Any]:
    """Enough to tell that there are too many."""
    return itertools.islice(values, MAX_VARIANTS + 1)


def _require_few(count: int) -> None:
    if count > MAX_VARIANTS:
        raise UsageError(
            f"The grid has {count:,} variants or more, and the limit is {MAX_VARIANTS:,}. Vary "
            "fewer parameters at a time, or list a sample of the combinations."
        )


def _named(value: Json) -> str:
    whole = value if isinstance(value, str) else canonical(value)
    shown = words.brief(whole, _MAX_NAMED_WIDTH)
    # Two long prompts may begin alike.
    return shown if shown == whole else f"{words.brief(whole, 24)}#{hash_text(whole)[:6]}"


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
    params: Mapping[str, Any] | None = None,
    experiment_description: str | None = None,
    experiment_metadata: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    repetitions: int = 1,
    dry_run: bool | int = False,
    record: bool = True,
    logger: Any = None,
    progress: bool | None = None,
    tracer_provider: TracerProvider | None = None,
    set_global_tracer_provider: bool = True,
    use_batch_span_processor: bool = True,
    timeout: float | None = None,
    retries: int = 0,
    rate_limit: float | None = None,
    max_cost: float | None = None,
    prices: Prices | None = None,
    summary_evaluators: Evaluators = None,
    executor: Any = None,
    cache: CacheMode = True,
    client: ClientLike = None,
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
        params: Keyword arguments that every variant gets.
        experiment_description: Stored with each variant.
        experiment_metadata: JSON values, stored with each variant.
        concurrency: How many runs are in flight at once, over all variants.
        repetitions: How many runs each example gets.
        dry_run: Run the first example, or this many, store nothing, and project the cost.
        record: `False` keeps the results only for as long as you hold them.
        logger: It gets warnings and errors. By default, `logging.getLogger("evalbook")`.
        progress: `False` hides the standings and the closing ranking.
        tracer_provider: An OpenTelemetry provider that gets every span too.
        set_global_tracer_provider: Install a provider if there is none, to see model calls.
        use_batch_span_processor: `False` stores each span as it ends, not with its run.
        timeout: Seconds for each call of a task or evaluator.
        retries: Further attempts after a failure.
        rate_limit: The most runs to start in a second, over all variants.
        max_cost: Stop all variants once model calls have cost this many US dollars.
        prices: `{model: (input, output)}`, in dollars for a million tokens.
        summary_evaluators: Called once for each variant, on all its outputs.
        executor: `"processes"`, `"processes=N"`, a Dask client, or a Dask scheduler's address.
        cache: For what is wrapped with `cached`: `False` neither reads nor writes the cache, and
            `"refresh"` only writes it.
        client: Where results live.

    >>> def repeat(input, times):
    ...     return input * times
    >>> found = sweep([{"input": "a"}], repeat, [len], grid={"times": [1, 2]}, progress=False)
    >>> [each.name for each in found.experiments]
    ['repeat/times=1', 'repeat/times=2']
    """
    options = Options(
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
        rate_limit=rate_limit,
        max_cost=max_cost,
        prices=prices,
        tracer_provider=tracer_provider,
        set_global_tracer_provider=set_global_tracer_provider,
        use_batch_span_processor=use_batch_span_processor,
        executor=executor,
        cache=cache,
        progress=progress,
        log=Log(logger),
    )
    variants = variants_of(task, grid, read_params(params))
    scorers, summarisers = evaluator_steps(evaluators), summary_steps(summary_evaluators)
    metric = None if race is None else race_metric(race, scorers)
    metadata = read_metadata(experiment_metadata)
    require_count("repetitions", repetitions, least=1)
    require_alpha(alpha)
    require_margin(0 if margin is None else margin)
    if not isinstance(dry_run, bool):
        require_count("dry_run", dry_run, least=1)
    if resume and (dry_run or not record):
        raise UsageError("A sweep that is not stored cannot be resumed. Leave out resume=True.")
    default_name = "sweep" if isinstance(task, Mapping) else variants[0].task.name
    name = default_name if name is None else read_name(name, "sweep")

    staged = stage(dataset, client, record=record and not dry_run, limit=int(dry_run) or None)
    store = store_of(staged.client)
    earlier = members_of(store, name) if resume else []
    if earlier:
        staged = _as_before(staged, earlier[0], repetitions, options.log)
        assert earlier[0].sweep
        margin = earlier[0].sweep.margin if margin is None else margin
        if race is None and earlier[0].sweep.metric:
            metric = race_metric(earlier[0].sweep.metric, scorers)
    elif resume:
        options.log.warning(f"There is no sweep {name!r} to resume, so it starts now.")
    staged = staged.clustered_by(earlier[0].cluster if earlier and cluster is None else cluster)
    margin = float(margin or 0)

    first = earlier[0].sweep if earlier else None
    stored, plans = {canonical(each.params): each for each in earlier}, []
    shared = Membership(first.id if first else new_id(), first.name if first else name, 0)
    for index, (title, values, labelled, step) in enumerate(variants):
        if old := stored.pop(canonical(values), None):
            plan = plan_resume(store, old, step, scorers, allow_changed, options.log)
        else:
            title, text = f"{shared.name}/{title}", experiment_description
            plan = staged.plan(title, step, scorers, repetitions, text, metadata, values)
        # A drop was judged by the old scores and clusters.
        stands = old and not _is_rescored(old, plan.record) and old.cluster == staged.cluster
        drop = old.drop if old and stands else None
        place = Membership(shared.id, shared.name, index, labelled, metric, margin, drop)
        member = replace(plan.record, sweep=place, cluster=staged.cluster)
        plans.append(replace(plan, record=member, summary_evaluators=summarisers))

    sides = [(Outlines(store, plan.record), np.arange(staged.example_count)) for plan in plans]
    ids = [each.id for each in sides[0][0].rows]
    order = sweep_order(ids, clusters_among(sides, None))
    keys = [(ordinal, ids[ordinal]) for group in order for ordinal in group]
    plans = [replace(plan, order=keys) for plan in plans]

    racing = None
    results = [load_results(store, plan.record) for plan in plans if not plan.is_new]
    if metric is not None:
        racing = Racing([plan.record for plan in plans], order, metric, margin, alpha, options.log)
        racing.replay(results)
    full_runs = len(plans) * staged.full_count * repetitions if dry_run else None
    return launch_sweep(staged.client, plans, results, racing, options, margin, alpha, full_runs)


def _as_before(staged: Staged, member: ExperimentRecord, repetitions: int, log: Log) -> Staged:
    """Variants are compared example by example, so a resume keeps to the recorded ones."""
    if member.selection.dataset_id != staged.selection.dataset_id:
        raise UsageError(
            f"{member.name!r} ran on another dataset, or on other examples of no dataset. "
            "Resume with the same, or leave out resume=True to start a new sweep."
        )
    if member.repetitions != repetitions:
        raise UsageError(f"{member.name!r} ran with repetitions={member.repetitions}. Pass that.")
    if member.selection != staged.selection:
        log.warning(
            f"The sweep goes on with the examples that it began with, of version "
            f"{member.selection.version_id}."
        )
    return staged._replace(selection=member.selection, example_count=member.example_count)


def _is_rescored(old: ExperimentRecord, new: ExperimentRecord) -> bool:
    return any(
        each.revision != new.evaluators[name].revision for name, each in old.evaluators.items()
    )
