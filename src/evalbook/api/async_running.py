"""The awaitable twins. Async tasks run on the caller's loop, and a cancellation interrupts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from opentelemetry.trace import TracerProvider

from evalbook.api.client import ClientLike
from evalbook.api.experiments import Experiment
from evalbook.api.finding import (
    ExperimentLike,
)
from evalbook.api.importing import import_experiment
from evalbook.api.planning import DatasetLike
from evalbook.api.ranking import Sweep
from evalbook.api.running import evaluate_experiment, resume_experiment, run_experiment
from evalbook.api.sweeps import Grid, Tasks, sweep
from evalbook.binding.steps import Evaluators
from evalbook.engine.options import CacheMode
from evalbook.engine.scheduler import awaited
from evalbook.files.options import Source
from evalbook.tracing.prices import Prices


async def async_run_experiment(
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
    """`run_experiment`, on the running event loop.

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

    >>> import asyncio
    >>> asyncio.run(async_run_experiment([{"input": "a"}], str.upper, progress=False)).status
    'COMPLETED'
    """
    return await awaited(run_experiment, locals())


async def async_resume_experiment(
    experiment: ExperimentLike,
    task: Callable[..., Any],
    evaluators: Evaluators = None,
    *,
    allow_changed: bool = False,
    concurrency: int = 1,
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
) -> Experiment:
    """`resume_experiment`, on the running event loop.

    Args:
        experiment: The experiment, its id or its name.
        task: Called on each example. What it returns is the run's output.
        evaluators: They score each output: one, a list, or a dict by metric name.
        allow_changed: Go on although the code has changed since the experiment began.
        concurrency: How many runs are in flight at once.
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
        executor: `"processes"`, `"processes=N"`, a Dask client, or a Dask scheduler's address.
        cache: For what is wrapped with `cached`: `False` neither reads nor writes the cache, and
            `"refresh"` only writes it.
        client: Where results live.

    >>> import asyncio
    >>> first = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> asyncio.run(async_resume_experiment(first, str.upper, progress=False)).status
    'COMPLETED'
    """
    return await awaited(resume_experiment, locals())


async def async_evaluate_experiment(
    experiment: ExperimentLike,
    evaluators: Evaluators = None,
    *,
    dataset: DatasetLike | None = None,
    concurrency: int = 1,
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
) -> Experiment:
    """`evaluate_experiment`, on the running event loop.

    Args:
        experiment: The experiment, its id or its name.
        evaluators: They score each output: one, a list, or a dict by metric name.
        dataset: Another version of the examples to score against, as a new experiment. An example
            whose input has changed is a missing run there.
        concurrency: How many runs are in flight at once.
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
        executor: `"processes"`, `"processes=N"`, a Dask client, or a Dask scheduler's address.
        cache: For what is wrapped with `cached`: `False` neither reads nor writes the cache, and
            `"refresh"` only writes it.
        client: Where results live.

    >>> import asyncio
    >>> first = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> asyncio.run(async_evaluate_experiment(first, [len], progress=False)).status
    'COMPLETED'
    """
    return await awaited(evaluate_experiment, locals())


async def async_sweep(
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
    """`sweep`, on the running event loop.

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

    >>> import asyncio
    >>> asyncio.run(async_sweep([{"input": "a"}], {"upper": str.upper}, progress=False)).name
    'sweep'
    """
    return await awaited(sweep, locals())


async def async_import_experiment(
    source: Source,
    evaluators: Evaluators = None,
    *,
    name: str | None = None,
    dataset: DatasetLike | None = None,
    output_key: str | None = None,
    score_keys: Sequence[str] | None = None,
    input_keys: Sequence[str] | None = None,
    expected_keys: Sequence[str] | None = None,
    metadata_keys: Sequence[str] | None = None,
    id_key: str | None = None,
    repetition_key: str | None = None,
    error_key: str | None = None,
    latency_key: str | None = None,
    cost_key: str | None = None,
    params: Mapping[str, Any] | None = None,
    system: str | None = None,
    minimize: Sequence[str] | None = None,
    json_keys: Sequence[str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    records_key: str | None = None,
    experiment_description: str | None = None,
    experiment_metadata: Mapping[str, Any] | None = None,
    record: bool = True,
    concurrency: int = 1,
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
) -> Experiment:
    """`import_experiment`, on the running event loop.

    Args:
        source: A table or frame with a row for each run, an export, another tool's log, or traces.
        evaluators: They score each output: one, a list, or a dict by metric name.
        name: By default, the one in the source, or the file's.
        dataset: The examples that the rows belong to, matched by id or else by input.
        output_key: The column of outputs. By default `output`.
        score_keys: The columns that become metrics. By default those named like `score`.
        input_keys: The columns of the input.
        expected_keys: The columns of the expected value.
        metadata_keys: The columns that results can be sliced by. By default, those left over.
        id_key: The column of the examples' ids. Rows of one id are repetitions.
        repetition_key: The column that tells an example's repetitions apart.
        error_key: The column that is filled where a run failed. By default `error`.
        latency_key: The column of seconds, or of milliseconds if its name ends in `ms`.
        cost_key: The column of US dollars.
        params: The settings that the results were made with.
        system: The one to import, of a file that holds several.
        minimize: The imported scores of which less is better.
        json_keys: The columns whose cells are JSON text.
        encoding: Of a text file, if not UTF-8.
        delimiter: Of a CSV file, if not a comma, semicolon or tab.
        columns: The names, for a table with no header.
        sheet: Of a workbook with several.
        records_key: The key that holds the rows, in JSON or YAML.
        experiment_description: Stored with the experiment.
        experiment_metadata: JSON values, stored with the experiment.
        record: `False` keeps the results only for as long as you hold them.
        concurrency: How many runs are scored at once.
        logger: It gets the scoring's warnings and errors.
        progress: `False` hides the scoring's bar and the summary.
        tracer_provider: An OpenTelemetry provider that gets the evaluators' spans too.
        set_global_tracer_provider: Install a provider if there is none, to see model calls.
        use_batch_span_processor: `False` stores each span as it ends, not with its run.
        timeout: Seconds for each call of an evaluator.
        retries: Further attempts after an evaluator's failure.
        rate_limit: The most runs to start scoring in a second.
        max_cost: Stop scoring once model calls have cost this many US dollars.
        prices: `{model: (input, output)}`, in dollars for a million tokens, for the evaluators.
        summary_evaluators: Called once, on all outputs.
        executor: `"processes"`, `"processes=N"`, a Dask client, or a Dask scheduler's address.
        cache: For what is wrapped with `cached`: `False` neither reads nor writes the cache, and
            `"refresh"` only writes it.
        client: Where results live.

    >>> import asyncio
    >>> rows = [{"input": "a", "output": "A"}]
    >>> asyncio.run(async_import_experiment(rows, [str.isupper], progress=False)).status
    'COMPLETED'
    """
    return await awaited(import_experiment, locals())
