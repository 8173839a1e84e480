"""Running, resuming and re-scoring experiments.

Each has a `launch_` function that does the work and prints no ending, which commands call too.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from opentelemetry.trace import TracerProvider

from evalbook.analysis.results import load_results
from evalbook.api.client import ClientLike
from evalbook.api.comparing import compare_loaded
from evalbook.api.experiments import Experiment
from evalbook.api.finding import ExperimentLike, Found, SeveralTagged, file_reader, resolve
from evalbook.api.launch import Outcome, launch
from evalbook.api.planning import DatasetLike, store_examples
from evalbook.api.signatures import awaitable, takes_options
from evalbook.arguments import read_name
from evalbook.binding.grids import stored_arguments
from evalbook.binding.steps import Evaluators, evaluator_steps, task_step
from evalbook.engine.early_stopping import stopping_early
from evalbook.engine.options import CacheMode, EngineOptions, NewRunOptions, Options
from evalbook.engine.plans import plan_resume, plan_reuse, plan_scoring, require_reusable
from evalbook.errors import UsageError
from evalbook.store.copying import staying_a_copy
from evalbook.tracing.prices import Prices


def run_experiment(
    dataset: DatasetLike,
    task: Callable[..., Any],
    evaluators: Evaluators = None,
    *,
    params: Mapping[str, Any] | None = None,
    experiment_name: str | None = None,
    experiment_description: str | None = None,
    experiment_metadata: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    repetitions: int = 1,
    cluster: str | None = None,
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
    baseline: ExperimentLike | None = None,
    stop_early: bool = False,
    reuse: ExperimentLike | None = None,
    allow_changed: bool = False,
    executor: Any = None,
    cache: CacheMode = True,
    client: ClientLike = None,
) -> Experiment:
    """Run a task on every example of a dataset, score its outputs, and store it all.

    The task and the evaluators are plain functions, sync or async, whose parameters are bound by
    name: `input`, `expected`, `metadata`, `example`, and for evaluators `output`.

    Args:
        dataset: A stored dataset or its name, or anything that `create_dataset` reads.
        task: Called on each example. What it returns is the run's output.
        evaluators: They score each output: one, a list, or a dict by metric name.
        params: Keyword arguments for the task, as JSON values. They are stored.
        experiment_name: By default, the task's name.
        experiment_description: Stored with the experiment.
        experiment_metadata: JSON values, stored with the experiment.
        concurrency: How many runs are in flight at once.
        repetitions: How many runs each example gets.
        cluster: A metadata key or a path that groups examples which are not independent. It is
            stored, and every interval and verdict on the experiment allows for it.
        dry_run: Run the first example, or this many, store nothing, and project the cost.
        record: `False` keeps the results only for as long as you hold them.
        logger: It gets warnings and errors. By default, `logging.getLogger("evalbook")`.
        progress: `False` hides the bar and the summary. By default only a person sees the bar.
        tracer_provider: An OpenTelemetry provider that gets every span too.
        set_global_tracer_provider: Install a provider if there is none, to see model calls.
        use_batch_span_processor: `False` stores each span as it ends, not with its run.
        timeout: Seconds for each call of a task or evaluator.
        retries: Further attempts after a failure.
        rate_limit: The most runs to start in a second.
        max_cost: Stop once model calls have cost this many US dollars.
        prices: `{model: (input, output)}`, in dollars for a million tokens.
        summary_evaluators: Called once, on all outputs.
        baseline: An experiment to print the comparison with.
        stop_early: Stop once any metric is certainly worse, or all are certainly better.
        reuse: An earlier experiment of the same task. Its runs and scores that still hold are
            taken over, and only the rest are made.
        allow_changed: Reuse them although the task has changed, or reads what cannot be seen.
        executor: `"processes"`, `"processes=N"`, a Dask client, or a Dask scheduler's address.
        cache: For what is wrapped with `cached`: `False` neither reads nor writes the cache, and
            `"refresh"` only writes it.
        client: Where results live.

    >>> def correct(output, expected):
    ...     return output == expected
    >>> examples = [{"input": "a", "expected": "A"}, {"input": "b", "expected": "C"}]
    >>> experiment = run_experiment(examples, str.upper, [correct], progress=False)
    >>> experiment.summary().metrics["correct"].mean
    0.5
    """
    return launch_run(**locals()).announce().experiment


@takes_options
def resume_experiment(
    experiment: ExperimentLike,
    task: Callable[..., Any],
    evaluators: Evaluators = None,
    *,
    allow_changed: bool = False,
    client: ClientLike = None,
    **options: Unpack[EngineOptions],
) -> Experiment:
    """Run what is missing or failed, and score what is unscored. No finished task is called again.

    Args:
        experiment: The experiment, its id or its name.
        task: Called on each example. What it returns is the run's output.
        evaluators: They score each output: one, a list, or a dict by metric name.
        allow_changed: Go on although the code has changed since the experiment began.
        client: Where results live.
        **options: How it runs, as in `run_experiment`: `concurrency`, `timeout` and the rest.

    >>> first = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> resume_experiment(first, str.upper, progress=False).status
    'COMPLETED'
    """
    outcome = launch_resume(experiment, task, evaluators, allow_changed, client, **options)
    return outcome.announce().experiment


@takes_options
def evaluate_experiment(
    experiment: ExperimentLike,
    evaluators: Evaluators = None,
    *,
    dataset: DatasetLike | None = None,
    client: ClientLike = None,
    **options: Unpack[EngineOptions],
) -> Experiment:
    """Score an experiment's stored outputs with new or edited evaluators. No task is called.

    Args:
        experiment: The experiment, its id or its name.
        evaluators: They score each output: one, a list, or a dict by metric name.
        dataset: Another version of the examples to score against, as a new experiment. An example
            that has changed in anything that the task reads is a missing run there.
        client: Where results live.
        **options: How it runs, as in `run_experiment`: `concurrency`, `timeout` and the rest.

    >>> first = run_experiment([{"input": "abc"}], str.upper, progress=False)
    >>> evaluate_experiment(first, [len], progress=False).summary().metrics["len"].mean
    3.0
    """
    return launch_scoring(experiment, evaluators, dataset, client, **options).announce().experiment


async_run_experiment = awaitable(run_experiment)
"""`run_experiment`, with the same arguments, on the running event loop."""

async_resume_experiment = awaitable(resume_experiment)
"""`resume_experiment`, with the same arguments, on the running event loop."""

async_evaluate_experiment = awaitable(evaluate_experiment)
"""`evaluate_experiment`, with the same arguments, on the running event loop."""


def launch_run(
    dataset: DatasetLike,
    task: Callable[..., Any],
    evaluators: Evaluators,
    *,
    experiment_name: str | None,
    cluster: str | None,
    baseline: ExperimentLike | None,
    stop_early: bool,
    reuse: ExperimentLike | None,
    allow_changed: bool,
    client: ClientLike,
    **given: Unpack[NewRunOptions],
) -> Outcome:
    options = Options(**given)
    params = options.json_params
    step, scorers = task_step(task, params), evaluator_steps(evaluators)
    name = step.name if experiment_name is None else read_name(experiment_name, "experiment")
    if stop_early and baseline is None:
        raise UsageError("stop_early needs something to compare with. Pass a baseline too.")
    if allow_changed and reuse is None:
        raise UsageError("allow_changed is about an experiment to reuse. Pass reuse too.")
    if reuse is not None and stop_early:
        raise UsageError(
            "stop_early needs runs in a random order, and reused ones come first. "
            "Leave out one of the two."
        )

    read = file_reader()

    def find(reference: ExperimentLike, new: Found | None = None) -> Found:
        return resolve(reference, client=client, near=dataset, candidate=new, read_file=read)[0]

    # A wrong name is refused before the dataset is stored. Whose tag is meant is known only then.
    with suppress(SeveralTagged):
        if baseline is not None:
            find(baseline)
    with suppress(SeveralTagged):
        if reuse is not None:
            require_reusable(find(reuse).record, step, params, allow_changed)

    examples = store_examples(dataset, client, record=options.is_stored, limit=int(options.dry_run))
    examples = examples.clustered_by(cluster)
    examples.note_missing_expected(scorers, options.log)
    settings = options.repetitions, options.description, options.metadata, params
    plan, against = examples.plan(name, step, scorers, *settings), None
    if reuse is not None:
        earlier = find(reuse, Found(examples.client, plan.record))
        if doubt := require_reusable(earlier.record, step, params, allow_changed):
            options.log.warning(f"{doubt} Its runs are reused all the same.")
        plan = plan_reuse(plan, *earlier.stored)
    if baseline is not None:
        against = find(baseline, Found(examples.client, plan.record)).stored
        plan = stopping_early(plan, against, options.log) if stop_early else plan
    outcome = launch(examples.client, [plan], options, full_count=examples.full_count)
    if against is None:
        return outcome
    results = load_results(plan.store, outcome.records[0])
    return replace(outcome, comparison=compare_loaded(load_results(*against), results))


def launch_resume(
    experiment: ExperimentLike,
    task: Callable[..., Any],
    evaluators: Evaluators,
    allow_changed: bool,
    client: ClientLike,
    **given: Unpack[EngineOptions],
) -> Outcome:
    options, scorers = Options(**given), evaluator_steps(evaluators)
    [found] = resolve(experiment, client=client)
    if found.record.search or found.record.part_of_search:
        raise UsageError(
            f"{found.record.name!r} belongs to an optimisation. To go on with that, call optimize "
            "as before, with resume=True (--resume)."
        )
    step = task_step(task, stored_arguments(found.record))
    plan = plan_resume(*found.stored, step, scorers, allow_changed, options.log)
    return launch(found.client, [plan], options)


def launch_scoring(
    experiment: ExperimentLike,
    evaluators: Evaluators,
    dataset: DatasetLike | None,
    client: ClientLike,
    **given: Unpack[EngineOptions],
) -> Outcome:
    options, scorers = Options(**given), evaluator_steps(evaluators)
    if not scorers and not options.summarisers:
        raise UsageError("There is nothing to score with. Pass at least one evaluator.")
    [found] = resolve(experiment, client=client)
    client, record, file = found
    if dataset is None:
        plan = plan_scoring(*found.stored, scorers, options.log)
        with staying_a_copy(Path(file), client.close) if file else nullcontext():
            return launch(client, [plan], options)
    examples = store_examples(dataset, client, record=True)
    examples = examples._replace(git=record.git, cluster=record.cluster)
    settings = record.repetitions, record.description, record.metadata, record.params
    plan = plan_reuse(examples.plan(record.name, None, scorers, *settings), *found.stored)
    return launch(examples.client, [plan], options)
