"""Exports a dataset or an experiment. The tables of columns here also say how one is imported."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalbook.errors import UsageError
from evalbook.files.reading import Counting
from evalbook.files.writing import (
    EXAMPLE_FIELDS,
    EXPORT_SUFFIXES,
    ColumnKind,
    Sheet,
    read_target,
    replacing,
    write_sheet,
)
from evalbook.records import RunStatus
from evalbook.rows.clock import to_datetime
from evalbook.rows.datasets import ExampleRow, Selection
from evalbook.rows.experiments import EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunRow, Spending
from evalbook.store.copying import copy_to_file, is_untouched_copy
from evalbook.store.paging import by_position, run_pages, whole_runs
from evalbook.store.protocol import RunQuery, Store
from evalbook.values import decode, inlined

CALL_COLUMNS: dict[str, ColumnKind] = {
    "error": "text",
    "traceback": "text",
    "start_time": "time",
    "end_time": "time",
    "latency": "number",
    "input_tokens": "integer",
    "output_tokens": "integer",
    "cost": "number",
}
"""Of the task's call and of each evaluator's. Each is an attribute of the row."""

RUN_FIELDS: dict[str, ColumnKind] = {"first_output_time": "time"}
"""Further fields of `RunRow`, which an export holds and an import restores as they are."""

HARNESS_COLUMNS: dict[str, ColumnKind] = {
    f"harness_{name}": CALL_COLUMNS[name] for name in ("input_tokens", "output_tokens", "cost")
}

_RUN_COLUMNS: dict[str, ColumnKind] = {
    "run_id": "text",
    "example_id": "text",
    "repetition": "integer",
    "input": "json",
    "expected": "json",
    "output": "json",
    "status": "text",
    **CALL_COLUMNS,
    "metadata": "json",
    "splits": "json",
    "dataset_row": "json",
    "trace_id": "text",
    "experiment_id": "text",
    "experiment_name": "text",
}
_METRIC_COLUMNS: dict[str, ColumnKind] = {
    "score": "number",
    "label": "text",
    "explanation": "text",
    "metadata": "json",
    "kind": "text",
    **CALL_COLUMNS,
}
_SCALE_COLUMNS: dict[str, ColumnKind] = {"direction": "text", "bounds": "json"}
_EXAMPLES_PER_PAGE = 10_000


def export_dataset(
    store: Store, selection: Selection, path: object, total: int, counting: Counting
) -> None:
    target = read_target(path, EXPORT_SUFFIXES)
    _export(_dataset_sheet(store, selection), target, total, counting)


def export_experiment(
    store: Store, record: ExperimentRecord, path: object, total: int, counting: Counting
) -> None:
    target = read_target(path, (*EXPORT_SUFFIXES, ".db"))
    if target.suffix.lower() == ".db":
        _write_baseline(store, record, target)
    else:
        _export(experiment_sheet(store, record), target, total, counting)


def _export(sheet: Sheet, target: Path, total: int, counting: Counting) -> None:
    # A name with a dot is a metric's, which holds no attachment.
    values = [
        name
        for name, kind in sheet.columns.items()
        if kind == "json" and "." not in name and name != "params"
    ]
    with counting("Exporting", sheet.rows, total) as rows:
        whole = (row | {name: inlined(row[name]) for name in values} for row in rows)
        write_sheet(sheet._replace(rows=whole), target)


def _write_baseline(store: Store, record: ExperimentRecord, target: Path) -> None:
    """Write an experiment as a store of its own."""
    with replacing(target) as draft:
        if target.exists() and target.stat().st_size and not is_untouched_copy(target):
            raise UsageError(
                f"{target} exists and is not an export, or was written to since: it may be a "
                "store in use. It was left as it is. Choose another name, or delete it first."
            )
        copy_to_file(store, record, draft)


def _dataset_sheet(store: Store, selection: Selection) -> Sheet:
    """Without times, so that a version always gives the same file."""
    examples = map(ExampleRow.to_example, by_position(store.examples, selection))
    return Sheet(
        {name: "text" if name == "id" else "json" for name in EXAMPLE_FIELDS},
        ({name: example[name] for name in EXAMPLE_FIELDS} for example in examples),
    )


def experiment_sheet(store: Store, record: ExperimentRecord) -> Sheet:
    metrics = _metric_names(store, record)
    params: dict[str, ColumnKind] = {"params": "json"} if record.params else {}
    columns = _RUN_COLUMNS | params | RUN_FIELDS
    has_streams, has_harness = _rare_usage(store, record)
    if not has_streams:
        del columns["first_output_time"]
    if has_harness:
        columns |= HARNESS_COLUMNS
    fixed: dict[str, Any] = {}
    for metric, evaluator in metrics.items():
        scale = _scale_cells(record.evaluators.get(evaluator))
        fields = _METRIC_COLUMNS | {field: _SCALE_COLUMNS[field] for field in scale}
        columns |= {f"{metric}.{field}": kind for field, kind in fields.items()}
        fixed |= {f"{metric}.{field}": cell for field, cell in scale.items()}
    return Sheet(columns, _run_rows(store, record, dict.fromkeys(columns) | fixed, set(metrics)))


def _rare_usage(store: Store, record: ExperimentRecord) -> tuple[bool, bool]:
    """Whether any run streamed, and whether any has a harness that called a model."""
    has_streams = has_harness = False
    for at in range(0, record.example_count, _EXAMPLES_PER_PAGE):
        page = store.usage_columns(record.id, at, at + _EXAMPLES_PER_PAGE)
        has_streams = has_streams or any(each is not None for each in page.first_output)
        has_harness = has_harness or any(page.harness_spending)
    return has_streams, has_harness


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
    fields = {name: kind for name, kind in RUN_FIELDS.items() if name in empty}
    for page in run_pages(store, RunQuery(record.id)):
        for example, run, evaluations in whole_runs(store, record, page):
            row = empty | _run_cells(run, example) | _cells(run, CALL_COLUMNS | fields)
            if run.harness_spending and "harness_cost" in row:
                spent = Spending.from_text(run.harness_spending)
                row |= {
                    key: getattr(spent, key.removeprefix("harness_")) for key in HARNESS_COLUMNS
                }
            for evaluation in evaluations:
                if evaluation.name in metrics:  # A running experiment may gain one meanwhile.
                    row |= _metric_cells(evaluation, record)
            yield row


def _run_cells(run: RunRow, stored: ExampleRow) -> dict[str, Any]:
    example = stored.to_example()
    return {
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


def _metric_cells(evaluation: EvaluationRow, record: ExperimentRecord) -> dict[str, Any]:
    cells = {
        "score": evaluation.score,
        "label": evaluation.label,
        "explanation": evaluation.explanation,
        "metadata": decode(evaluation.metadata or "{}"),
        "kind": evaluation.kind,
    } | _cells(evaluation, CALL_COLUMNS)
    if record.imported and not evaluation.span_id and not cells["latency"]:
        cells |= {"latency": None, "cost": evaluation.cost or None}  # The score came with the file.
    return {f"{evaluation.name}.{field}": cell for field, cell in cells.items()}


def _cells(row: RunRow | EvaluationRow, columns: dict[str, ColumnKind]) -> dict[str, Any]:
    cells = {}
    for name, kind in columns.items():
        cell = getattr(row, name)
        cells[name] = to_datetime(cell) if kind == "time" and cell is not None else cell
    return cells
