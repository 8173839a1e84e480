"""Making an experiment of results from elsewhere."""

from collections.abc import Sequence
from typing import Any, Unpack

from evalbook.api.client import ClientLike, ScratchClient, client_for, store_of
from evalbook.api.experiments import Experiment
from evalbook.api.launch import Outcome, launch
from evalbook.api.planning import DatasetLike, store_examples
from evalbook.api.signatures import as_keywords, awaitable, takes_options
from evalbook.arguments import read_name
from evalbook.binding.steps import Evaluators, evaluator_steps
from evalbook.engine.options import Options, RecordOptions
from evalbook.engine.plans import Plan, plan_scoring
from evalbook.files.options import ResultOptions, Source, declared
from evalbook.importers.storing import Details, store_import
from evalbook.report.progress import counting
from evalbook.rows.experiments import ExperimentRecord


@takes_options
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
    system: str | None = None,
    minimize: Sequence[str] | None = None,
    json_keys: Sequence[str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    records_key: str | None = None,
    client: ClientLike = None,
    **options: Unpack[RecordOptions],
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
        system: The one to import, of a file that holds several.
        minimize: The imported scores of which less is better.
        json_keys: The columns whose cells are JSON text.
        encoding: Of a text file, if not UTF-8.
        delimiter: Of a CSV file, if not a comma, semicolon or tab.
        columns: The names, for a table with no header.
        sheet: Of a workbook with several.
        records_key: The key that holds the rows, in JSON or YAML.
        client: Where results live.
        **options: As in `run_experiment`, for the scoring. `params` are the settings that the
            results were made with.

    >>> rows = [{"input": "2 + 2", "output": "4", "right": "TRUE"},
    ...         {"input": "3 + 3", "output": "5", "right": "FALSE"}]
    >>> experiment = import_experiment(rows, score_keys=["right"], progress=False)
    >>> experiment.summary().metrics["right"].mean
    0.5
    """
    return launch_import(**as_keywords(locals())).announce().experiment


async_import_experiment = awaitable(import_experiment)
"""`import_experiment`, with the same arguments, on the running event loop."""


def launch_import(
    source: Source,
    evaluators: Evaluators = None,
    *,
    name: str | None = None,
    dataset: DatasetLike | None = None,
    client: ClientLike = None,
    **given: Any,
) -> Outcome:
    """`given` has the run's options, and those that say how the source is read."""
    how = {name: given.pop(name, None) for name in declared(ResultOptions)}
    options, scorers = Options(**given), evaluator_steps(evaluators)
    names = [step.name for step in (*scorers, *options.summarisers)]
    reading = ResultOptions(**how, evaluators=names)
    details = Details(
        name=None if name is None else read_name(name, "experiment"),
        description=options.description,
        params=options.json_params,
        metadata=options.metadata,
    )
    if dataset is None:
        home = client_for(client) if options.record else ScratchClient(client_for(client))
        selection = None
    else:
        home, selection, *_ = store_examples(dataset, client, record=options.record)
    store = store_of(home)
    if not names:
        record = store_import(store, source, reading, details, counting, selection)
        return Outcome(home, [record], options)
    plans: list[Plan] = []

    def plan(stored: ExperimentRecord) -> None:
        plans.append(plan_scoring(store, stored, scorers, options.log))
        plans[0].precheck()  # A refusal must come while the import can still be taken back.

    store_import(store, source, reading, details, counting, selection, accept=plan)
    return launch(home, plans, options)
