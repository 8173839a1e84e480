"""Making an experiment of results from elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry.trace import TracerProvider

from evalbook.api.client import ClientLike, ScratchClient, client_for, read_name, store_of
from evalbook.api.experiments import Experiment, described
from evalbook.api.launch import Ending, conclude, launch, report_ending
from evalbook.api.planning import DatasetLike, read_metadata, stage
from evalbook.binding.signature import read_params
from evalbook.binding.steps import Evaluators, evaluator_steps, summary_steps
from evalbook.engine.options import CacheMode, Log, Options
from evalbook.engine.plans import Plan, plan_scoring
from evalbook.files.options import Source, SourceOptions, read_names
from evalbook.importers.runs import ResultOptions
from evalbook.importers.storing import Details, store_import
from evalbook.rows.experiments import ExperimentRecord
from evalbook.tracing.prices import Prices


def import_experiment(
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
    """Store results that were made elsewhere as an experiment, all or nothing, and score them.

    What the source does not say, such as latency and cost, stays unknown.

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

    >>> rows = [{"input": "2 + 2", "output": "4", "right": "TRUE"},
    ...         {"input": "3 + 3", "output": "5", "right": "FALSE"}]
    >>> experiment = import_experiment(rows, score_keys=["right"], progress=False)
    >>> experiment.summary().metrics["right"].mean
    0.5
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
    scorers, summarisers = evaluator_steps(evaluators), summary_steps(summary_evaluators)
    file = SourceOptions(
        json_keys=json_keys,
        encoding=encoding,
        delimiter=delimiter,
        columns=columns,
        sheet=sheet,
        records_key=records_key,
    )
    reading = ResultOptions(
        output_key=output_key,
        score_keys=score_keys,
        input_keys=input_keys,
        expected_keys=expected_keys,
        metadata_keys=metadata_keys,
        id_key=id_key,
        repetition_key=repetition_key,
        error_key=error_key,
        latency_key=latency_key,
        cost_key=cost_key,
        system=system,
        file=file,
        evaluators=[step.name for step in (*scorers, *summarisers)],
    )
    labels = Details(
        name=None if name is None else read_name(name, "experiment"),
        description=None if experiment_description is None else str(experiment_description),
        params=read_params(params),
        metadata=read_metadata(experiment_metadata),
        minimize=() if minimize is None else read_names("minimize", minimize),
    )
    if dataset is None:
        home, selection = client_for(client) if record else ScratchClient(client_for(client)), None
    else:
        home, selection, *_ = stage(dataset, client, record=record, limit=None)
    if not scorers and not summarisers:
        experiment = described(
            Experiment, home, store_import(home, source, reading, labels, selection)
        )
        return conclude(Ending(experiment, "", None), options, report_ending.get())
    plans: list[Plan] = []

    def plan(stored: ExperimentRecord) -> None:
        plans.append(plan_scoring(store_of(home), stored, scorers, options.log))
        plans[0].precheck()  # A refusal must come while the import can still be taken back.

    store_import(home, source, reading, labels, selection, accept=plan)
    return launch(home, replace(plans[0], summary_evaluators=summarisers), options)
