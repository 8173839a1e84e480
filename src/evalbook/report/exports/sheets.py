"""What an export holds: the columns and rows of a dataset or an experiment."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from evalbook.files.json_files import EXAMPLE_FIELDS
from evalbook.records import RunStatus
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.datasets import ExampleRow, Selection
from evalbook.rows.experiments import EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunRow
from evalbook.store.paging import by_position, run_pages, whole_runs
from evalbook.store.protocol import RunQuery, Store
from evalbook.values import decode

Kind: TypeAlias = Literal["text", "integer", "number", "time", "json"]

_STEP_COLUMNS: dict[str, Kind] = {
    "error": "text",
    "traceback": "text",
    "start_time": "time",
    "end_time": "time",
    "latency": "number",
    "input_tokens": "integer",
    "output_tokens": "integer",
    "cost": "number",
}
_RUN_COLUMNS: dict[str, Kind] = {
    "run_id": "text",
    "example_id": "text",
    "repetition": "integer",
    "input": "json",
    "expected": "json",
    "output": "json",
    "status": "text",
    **_STEP_COLUMNS,
    "metadata": "json",
    "splits": "json",
    "dataset_row": "json",
    "trace_id": "text",
    "experiment_id": "text",
    "experiment_name": "text",
}
_METRIC_COLUMNS: dict[str, Kind] = {
    "score": "number",
    "label": "text",
    "explanation": "text",
    "metadata": "json",
    "kind": "text",
    **_STEP_COLUMNS,
}
_SCALE_COLUMNS: dict[str, Kind] = {"direction": "text", "bounds": "json"}
_EXAMPLES_PER_PAGE = 10_000


class Sheet(NamedTuple):
    columns: dict[str, Kind]
    rows: Iterator[dict[str, Any]]
    """Each has every column, in order. Any cell may be `None`."""


def dataset_sheet(store: Store, selection: Selection) -> Sheet:
    """Without times, so that a version always gives the same file."""
    examples = map(ExampleRow.to_example, by_position(store.examples, selection))
    return Sheet(
        {name: "text" if name == "id" else "json" for name in EXAMPLE_FIELDS},
        ({name: example[name] for name in EXAMPLE_FIELDS} for example in examples),
    )


def experiment_sheet(store: Store, record: ExperimentRecord) -> Sheet:
    metrics = _metric_names(store, record)
    params: dict[str, Kind] = {"params": "json"} if record.params else {}
    columns = _RUN_COLUMNS | params
    if _has_streams(store, record):
        columns["first_output_time"] = "time"
    fixed: dict[str, Any] = {}
    for metric, evaluator in metrics.items():
        scale = _scale_cells(record.evaluators.get(evaluator))
        fields = _METRIC_COLUMNS | {field: _SCALE_COLUMNS[field] for field in scale}
        columns |= {f"{metric}.{field}": kind for field, kind in fields.items()}
        fixed |= {f"{metric}.{field}": cell for field, cell in scale.items()}
    return Sheet(columns, _run_rows(store, record, dict.fromkeys(columns) | fixed, set(metrics)))


def _has_streams(store: Store, record: ExperimentRecord) -> bool:
    starts = range(0, record.example_count, _EXAMPLES_PER_PAGE)
    pages = (store.usage_columns(record.id, at, at + _EXAMPLES_PER_PAGE) for at in starts)
    return any(each is not None for page in pages for each in page.first_output)


def _scale_cells(evaluator: EvaluatorRecord | None) -> dict[str, Any]:
    """Only what an import could not assume."""
    cells: dict[str, Any] = {}
    if evaluator and evaluator.direction == "minimize":
        cells["direction"] = evaluator.direction
    if evaluator and evaluator.bounds and evaluator.bounds != (0, 1):
        cells["bounds"] = list(evaluator.bounds)
    return cells


def _metric_names(store: Store, record: ExperimentRecord) -> dict[str, str]:
    """Each one's evaluator, in the evaluators' order. One that never ran still has its columns."""
    names: dict[str, list[str]] = {evaluator: [] for evaluator in record.evaluators}
    for outline in store.metrics(record.id):
        names.setdefault(outline.evaluator, []).append(outline.name)
    return {name: evaluator for evaluator, found in names.items() for name in found or [evaluator]}


def _run_rows(
    store: Store, record: ExperimentRecord, empty: dict[str, Any], metrics: set[str]
) -> Iterator[dict[str, Any]]:
    empty = empty | {"experiment_id": record.id, "experiment_name": record.name}
    empty |= {"params": record.params} if record.params else {}
    for page in run_pages(store, RunQuery(record.id)):
        for example, run, evaluations in whole_runs(store, record, page):
            row = empty | _run_cells(run, example)
            if run.first_output_time and "first_output_time" in row:
                row["first_output_time"] = to_datetime(run.first_output_time)
            for evaluation in evaluations:
                if evaluation.name in metrics:  # A running experiment may gain one meanwhile.
                    row |= _metric_cells(evaluation, record)
            yield row


def _run_cells(run: RunRow, stored: ExampleRow) -> dict[str, Any]:
    example = stored.to_example()
    return (
        {
            "run_id": run.key.id,
            "example_id": run.example_id,
            "repetition": run.repetition,
            "input": example.input,
            "expected": example.output,
            "output": decode(run.output),
            "status": str(RunStatus.COMPLETED if run.error is None else RunStatus.FAILED),
            "metadata": example.metadata,
            "splits": example.splits,
            "dataset_row": example.dataset_row,
            "trace_id": run.trace_id,
        }
        | _step_cells(run)
        | {"latency": run.latency}
    )


def _metric_cells(evaluation: EvaluationRow, record: ExperimentRecord) -> dict[str, Any]:
    cells = {
        "score": evaluation.score,
        "label": evaluation.label,
        "explanation": evaluation.explanation,
        "metadata": decode(evaluation.metadata or "{}"),
        "kind": evaluation.kind,
    } | _step_cells(evaluation)
    if record.imported and not evaluation.span_id and not cells["latency"]:
        cells |= {"latency": None, "cost": evaluation.cost or None}  # The score came with the file.
    return {f"{evaluation.name}.{field}": cell for field, cell in cells.items()}


def _step_cells(step: RunRow | EvaluationRow) -> dict[str, Any]:
    return {
        "error": step.error,
        "traceback": step.traceback,
        "start_time": to_datetime(step.start_time),
        "end_time": to_datetime(step.end_time),
        "latency": None if step.cached_calls else (step.end_time - step.start_time) / SECOND,
        "input_tokens": step.input_tokens,
        "output_tokens": step.output_tokens,
        "cost": step.cost,
    }
