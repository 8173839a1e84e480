"""Rewrites a task's prompts from its failures, and tests the best on examples that are held out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from evalbook import words
from evalbook.analysis.optimization import Optimization, level_of
from evalbook.analysis.results import SUCCEEDED
from evalbook.analysis.steadiness import Attempts
from evalbook.api.client import Client, ClientLike, client_for, store_of
from evalbook.api.comparing import compare
from evalbook.api.finding import Found
from evalbook.api.launch import showing, with_cache
from evalbook.api.planning import DatasetLike, store_examples
from evalbook.api.signatures import as_keywords, awaitable, takes_options
from evalbook.arguments import read_name, require_alpha, require_count
from evalbook.binding.steps import Evaluators, Step, evaluator_steps, task_step
from evalbook.engine.options import NewRunOptions, Options
from evalbook.engine.plans import Plan, already_running, plan_resume
from evalbook.engine.racing import require_scored_by
from evalbook.engine.scheduler import run_plans
from evalbook.errors import UsageError, require_extra, suggest
from evalbook.evaluators.judges.asking import JudgeModel
from evalbook.optimizing import held_out
from evalbook.optimizing.budget import Budget
from evalbook.optimizing.entry import Entry
from evalbook.optimizing.trials import Trials
from evalbook.records import ExperimentStatus
from evalbook.report.run_progress import search_progress
from evalbook.report.terminal import console
from evalbook.rows.experiments import ExperimentRecord, Search
from evalbook.store.liveness import status_of
from evalbook.store.paging import experiment_by_id, parts_of
from evalbook.store.protocol import Store
from evalbook.values import Json, canonical


@takes_options
def optimize(
    dataset: DatasetLike,
    task: Any,
    evaluators: Evaluators,
    *,
    model: str,
    llm: Any = None,
    tune: str | Iterable[str] | None = None,
    metric: str | None = None,
    max_runs: int | None = None,
    cluster: str | Literal[False] | None = None,
    name: str | None = None,
    resume: bool = False,
    alpha: float = 0.05,
    allow_changed: bool = False,
    client: ClientLike = None,
    **options: Unpack[NewRunOptions],
) -> Optimization:
    """Rewrite a task's prompts from its failures, and test the best on held-out examples.

    The split `test` is held out, or else a seeded third of the examples. It needs `params`, and
    one of `max_runs` and `max_cost`, which hold for the search, its writer and the test together.

    Args:
        dataset: A stored dataset or its name, or anything that `create_dataset` reads.
        task: Called on each example, with each candidate's `params`.
        evaluators: They score each output: one, a list, or a dict by metric name.
        model: The writer's name at the endpoint.
        llm: The writer's client or function, as for `llm_judge`.
        tune: The names of the `params` to rewrite. By default, all texts but `model`.
        metric: The one that the search improves. By default, the first.
        max_runs: The most runs of the task.
        cluster: A metadata key or a path that groups examples which are not independent. Each
            group stays on one side.
        name: By default, the task's name and `-optimized`.
        resume: Go on with the newest optimisation of this name.
        alpha: How often a rewrite that is no different may be called better or worse.
        allow_changed: Resume although the code has changed.
        client: Where results live.
        **options: As in `run_experiment`. `params` holds the texts to start from.

    >>> def greet(input, word):
    ...     return f"{word} {input}"
    >>> def correct(output, expected):
    ...     return output == expected
    >>> examples = [{"input": n, "expected": f"Hello {n}"} for n in range(30)]
    >>> found = optimize(examples, greet, [correct], params={"word": "Bye"}, max_runs=100,
    ...                  model="stand-in", llm=lambda messages: "```Hello```", progress=False)
    >>> found.verdict, found.params
    ('better', {'word': 'Hello'})
    """
    found = launch_optimization(**as_keywords(locals()))
    if options.get("progress") is not False:
        console(stderr=True).print(found)
    return found


async_optimize = awaitable(optimize)
"""`optimize`, with the same arguments, on the running event loop."""


def launch_optimization(
    dataset: DatasetLike,
    task: Any,
    evaluators: Evaluators,
    *,
    model: str,
    llm: Any = None,
    tune: str | Iterable[str] | None,
    metric: str | None,
    max_runs: int | None,
    cluster: str | Literal[False] | None,
    name: str | None,
    resume: bool,
    alpha: float,
    allow_changed: bool,
    client: ClientLike,
    **given: Unpack[NewRunOptions],
) -> Optimization:
    require_extra("optimize", "optimize", "gepa")
    options = Options(**given)
    params = options.json_params
    step, scorers = task_step(task, params), evaluator_steps(evaluators)
    name = f"{step.name}-optimized" if name is None else read_name(name, "optimisation")
    require_alpha(alpha)
    _require_metric(metric, scorers)
    _require_budget(max_runs, options, resume)
    wanted = Search(
        original=params, tune=_read_tune(tune, params), model=model, metric=metric, alpha=alpha
    )
    writer = JudgeModel.of("optimize", model, llm, cache=False)
    _ = writer.client  # A missing key is told before the first run is paid for.

    examples = store_examples(dataset, client, record=options.is_stored).clustered_by(cluster)
    examples.note_missing_expected(scorers, options.log)
    settings = options.repetitions, options.description, options.metadata, params
    plan = examples.plan(name, step, scorers, *settings)
    plan = replace(plan, record=replace(plan.record, search=wanted))
    home = store_of(client_for(client, dataset))
    if earlier := next((each for each in home.experiments(name) if resume and each.search), None):
        entry, system = _resumed(plan, earlier, allow_changed, options)
    else:
        if resume:
            options.log.warning(f"There is no optimisation {name!r} to resume, so it starts now.")
        record = held_out.arranged(plan, max_runs, home, options.log)
        entry, system = Entry.new(replace(plan, record=record)), plan
    search = entry.search
    seen = held_out.on_examples(system.record, [*search.learning, *search.scoring], plan.store)
    system = replace(system, record=seen)
    return _carry_out(examples.client, home, entry, system, writer, max_runs, options)


def _carry_out(
    client: Client,
    home: Store,
    entry: Entry,
    system: Plan,
    model: JudgeModel,
    max_runs: int | None,
    options: Options,
) -> Optimization:
    """`home` is the store that holds earlier optimisations, also if this one is not recorded."""
    from evalbook.optimizing.search import Searcher  # These two import the extra.
    from evalbook.optimizing.writer import Writer

    def engine(plans: list[Plan], options: Options) -> None:
        run_plans(with_cache(plans, client, options), options)

    budget = Budget(max_runs, options.max_cost, entry.record.planned_runs)
    options.log.said.add("budget")  # The engine would name only the search's share.
    trials = Trials(entry, system, budget, options, engine)
    scratch = store_examples([{"input": "rewrite"}], client, record=False).plan("writer", None, [])
    searcher = Searcher(
        entry, trials, Writer(entry, model, scratch, budget, options, engine), budget
    )
    if options.dry_run:
        projection = searcher.rehearse(int(options.dry_run))
        return replace(Optimization.of(entry.record, None), projection=projection)
    progress = search_progress(entry.record.name, trials.spending, max_runs, options.max_cost)
    try:
        with showing(options, progress):
            if entry.search.use is None:
                with entry.running():
                    searcher.run()
                entry.settle(held_out.next_use(entry.store, entry.record, home))
            if entry.search.use:
                trials.test()
    finally:
        is_over = entry.record.status == ExperimentStatus.COMPLETED
        if options.is_stored and not is_over and entry.record.stop_reason != "search":
            options.log.warning(
                f"{entry.record.name!r} is unfinished. What it has paid for is stored. "
                "To go on, run it again with resume=True (--resume)."
            )
    return optimization_of(Found(client, entry.record))


def optimization_of(found: Found) -> Optimization:
    """Of the experiment that stands for one."""
    search = found.record.search
    if search is None:
        raise UsageError(f"{found.record.name!r} is an experiment, and no optimisation.")
    baseline = search.baseline_id and experiment_by_id(found.store, search.baseline_id)
    if not (baseline and search.use and search.metric):
        return Optimization.of(found.record, None)
    sides, level = (baseline.id, found.record.id), level_of(search.use, search.alpha)
    comparison = compare(*sides, alpha=level, client=found.client)
    if Attempts.named(search.metric) and search.metric not in comparison.metrics:
        metrics = [search.metric, *(name for name in comparison.metrics if name != SUCCEEDED)]
        comparison = compare(*sides, metrics=metrics, alpha=level, client=found.client)
    return Optimization.of(found.record, comparison)


def _resumed(
    plan: Plan, earlier: ExperimentRecord, allow_changed: bool, options: Options
) -> tuple[Entry, Plan]:
    """The stored entry, and a plan with the code as it is now, which must be as it was."""
    new, old, wanted = plan.record, earlier.search, plan.record.search
    assert old and wanted and plan.task
    metric = old.metric if old.candidates else wanted.metric
    differences = {
        "dataset": earlier.selection.dataset_id != new.selection.dataset_id,
        "params": canonical(old.original) != canonical(wanted.original),
        "tune": set(old.tune) != set(wanted.tune),
        "metric": wanted.metric not in (None, metric),
        "evaluators": earlier.evaluators.keys() != new.evaluators.keys(),
        "repetitions": earlier.repetitions != new.repetitions,
        "cluster": new.cluster not in (None, earlier.cluster),
        "alpha": old.alpha != wanted.alpha,
    }
    if changed := [name for name, differs in differences.items() if differs]:
        raise UsageError(
            f"{earlier.name!r} began with other values for {words.listed(changed)}. Resume with "
            "the same, or leave out resume=True to start a new optimisation."
        )
    if earlier.selection.version_id != new.selection.version_id:
        options.log.warning("The search goes on with the examples that it began with.")
    if status_of(earlier) == ExperimentStatus.RUNNING:
        raise already_running(earlier)
    newest = max(parts_of(plan.store, earlier), key=lambda each: each.heartbeat_at, default=earlier)
    system = plan_resume(plan.store, newest, plan.task, plan.evaluators, allow_changed, options.log)
    search = old if old.use else replace(old, model=wanted.model, metric=metric)
    return Entry(plan.store, replace(earlier, search=search)), system


def _read_tune(tune: str | Iterable[str] | None, params: dict[str, Json]) -> list[str]:
    texts = [name for name, value in params.items() if isinstance(value, str)]
    if tune is None:
        names = [name for name in texts if name != "model"]
    else:
        names = list(tune) if isinstance(tune, Iterable) and not isinstance(tune, str) else [tune]
    for name in names:
        if name not in texts:
            advice = suggest(str(name), texts)
            raise UsageError(f"tune names {name!r}, which is no text in params. {advice}")
    if not names:
        raise UsageError(
            "There is no text to rewrite. Have the task take its prompt as a parameter, and pass "
            "params={'prompt': PROMPT} (--param prompt=@prompt.txt)."
        )
    return list(dict.fromkeys(names))


def _require_budget(max_runs: int | None, options: Options, resume: bool) -> None:
    if max_runs is not None:
        require_count("max_runs", max_runs, least=1)
    elif options.max_cost is None:
        raise UsageError("A search needs a budget. Pass max_runs, max_cost or both.")
    if resume and not options.is_stored:
        raise UsageError("A search that is not stored cannot be resumed. Leave out resume=True.")


def _require_metric(metric: object, scorers: Sequence[Step]) -> None:
    if not scorers:
        raise UsageError("A search needs scores. Pass an evaluator.")
    if not isinstance(metric, str | None):
        raise UsageError(f"metric must be a metric's name, not {metric!r}.")
    if metric is not None:
        require_scored_by("metric", metric, [step.name for step in scorers])
