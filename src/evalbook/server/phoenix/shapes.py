"""Phoenix's ids and values, and our rows in the shapes that its clients read.

An id is base64 of `Type:integer`. The integer spells or hashes one of ours.
"""

import base64
import contextlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from evalbook.datasets.ids import is_derived
from evalbook.errors import DataError, NotFoundError, suggest
from evalbook.rows.clock import to_datetime
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection, VersionRow, hash_text
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunCounts, RunRow, SpanRow
from evalbook.store.paging import experiment_by_id
from evalbook.store.protocol import Store
from evalbook.tracing.spans import KIND
from evalbook.values import Json, decode, storable, to_json

MAX_NAME_CHARACTERS = 400
"""Names and ids are indexed, and PostgreSQL limits the size of an index's entry."""
_YEARS = range(1970, 9999)

Spelt: TypeAlias = Literal["Dataset", "DatasetVersion", "Experiment", "ExperimentRun"]
Hashed: TypeAlias = Literal["DatasetExample", "ExperimentEvaluation", "Span"]

SOURCE_COLUMN = "source_span_id"
"""The column of `dataset_row` that keeps the span an example was made from."""


def _storable(value: object) -> object:
    return storable(value) if isinstance(value, str) else value


def _strict_json(value: object) -> Json:
    try:
        return to_json(value, "it")
    except DataError as error:
        raise ValueError(storable(str(error))) from None


def _aware(moment: datetime) -> datetime:
    if moment.year not in _YEARS:
        raise ValueError(f"the year must be from {_YEARS[0]} to {_YEARS[-1]}")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Text = Annotated[str, BeforeValidator(_storable)]
Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS), BeforeValidator(_storable)]
Value = Annotated[Any, AfterValidator(_strict_json)]
Object = Annotated[dict[Any, Any], AfterValidator(_strict_json)]
Moment = Annotated[datetime, AfterValidator(_aware)]


class Call(BaseModel):
    """What is told of every call of a task or evaluator."""

    start_time: Moment
    end_time: Moment
    trace_id: Name | None = None
    error: Text | None = None

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> "Call":
        if self.end_time < self.start_time:
            raise ValueError("end_time must not be before start_time")
        return self


def global_id(kind: Spelt, own_id: str) -> str:
    return _encoded(kind, int.from_bytes(own_id.encode()))


def own_id(kind: Spelt, global_id: str) -> str:
    with contextlib.suppress(ValueError):
        prefix, _, digits = base64.b64decode(global_id, validate=True).decode().partition(":")
        if prefix == kind and digits.isdecimal():
            number = int(digits)
            return number.to_bytes((number.bit_length() + 7) // 8).decode()
    raise unknown(kind, global_id)


def unknown(kind: Spelt, global_id: str) -> NotFoundError:
    return NotFoundError(
        f"There is no {kind} with the id {global_id!r}. Use an id that this server gave out."
    )


def hashed_id(kind: Hashed, scope: str, name: str) -> str:
    """For what is named by a user's text, which can be of any length."""
    return _encoded(kind, int(hash_text(f"{scope}/{name}"), 16))


def node_id(dataset_id: str, example_id: str) -> str:
    return hashed_id("DatasetExample", dataset_id, example_id)


def _encoded(kind: str, number: int) -> str:
    return base64.b64encode(f"{kind}:{number}".encode()).decode()


def find_dataset(store: Store, global_id: str) -> DatasetRow:
    wanted = own_id("Dataset", global_id)
    for row in store.datasets(wanted):
        if row.id == wanted:
            return row
    raise unknown("Dataset", global_id)


def find_version(store: Store, dataset: DatasetRow, global_id: str | None = None) -> VersionRow:
    """Without an id, the current one."""
    wanted = own_id("DatasetVersion", global_id) if global_id else dataset.version_id
    for version in store.versions(dataset.id):
        if version.id == wanted:
            return version
    raise NotFoundError(
        f"The dataset {dataset.name!r} has no version {global_id!r}. "
        "Leave version_id out for the current one."
    )


def select_splits(version: VersionRow, splits: list[str] | None) -> Selection:
    known = sorted({name for names in version.split_counts for name in decode(names)})
    for name in splits or ():
        if name not in known:
            raise NotFoundError(f"The dataset has no split {name!r}. {suggest(name, known)}")
    return Selection(version.dataset_id, version.id, list(dict.fromkeys(splits or ())) or None)


def find_experiment(store: Store, global_id: str) -> ExperimentRecord:
    if record := experiment_by_id(store, own_id("Experiment", global_id)):
        return record
    raise unknown("Experiment", global_id)


def dataset(row: DatasetRow, current: VersionRow) -> Json:
    return {
        "id": global_id("Dataset", row.id),
        "name": row.name,
        "description": row.description,
        "metadata": {},
        "created_at": _time(row.created_at),
        "updated_at": _time(row.updated_at),
        "example_count": current.size,
    }


def version(row: VersionRow) -> Json:
    return {
        "version_id": global_id("DatasetVersion", row.id),
        "description": None,
        "metadata": {},
        "created_at": _time(row.created_at),
    }


def example(dataset_id: str, row: ExampleRow) -> Json:
    node, input, span_id = node_id(dataset_id, row.id), decode(row.input), source_of(row)
    return {
        "id": node if is_derived(row.id, input) else row.id,
        "node_id": node,
        "input": input,
        "output": expected_of(row),
        "metadata": decode(row.metadata),
        "updated_at": _time(row.updated_at),
        "source": span_id and {"span_id": span_id, "span_node_id": _span_node_id(span_id)},
    }


def expected_of(row: ExampleRow) -> Json:
    """Phoenix spells "no expected value" as an empty object."""
    return {} if row.output == "null" else decode(row.output)


def source_of(row: ExampleRow) -> str | None:
    span_id = row.dataset_row().get(SOURCE_COLUMN) if SOURCE_COLUMN in row.columns else None
    return str(span_id) if span_id else None


def experiment(record: ExperimentRecord, counts: RunCounts) -> Json:
    return {
        "id": global_id("Experiment", record.id),
        "dataset_id": global_id("Dataset", record.selection.dataset_id),
        "dataset_version_id": global_id("DatasetVersion", record.selection.version_id),
        "name": record.name,
        "description": record.description,
        "repetitions": record.repetitions,
        "metadata": record.metadata,
        "project_name": record.project_name,
        "created_at": _time(record.created_at),
        "updated_at": _time(max(record.created_at, record.heartbeat_at)),
        "example_count": record.example_count,
        "successful_run_count": counts.succeeded,
        "failed_run_count": counts.failed,
        "missing_run_count": record.planned_runs - sum(counts),
    }


def run(dataset_id: str, row: RunRow) -> Json:
    return {
        "id": global_id("ExperimentRun", row.key.id),
        "experiment_id": global_id("Experiment", row.experiment_id),
        "dataset_example_id": node_id(dataset_id, row.example_id),
        "repetition_number": row.repetition,
        "output": decode(row.output),
        **_call(row),
    }


def exported_run(
    dataset_id: str, example: ExampleRow, row: RunRow, evaluations: Iterable[EvaluationRow]
) -> Json:
    return {
        "example_id": node_id(dataset_id, row.example_id),
        "repetition_number": row.repetition,
        "input": decode(example.input),
        "reference_output": expected_of(example),
        "output": decode(row.output),
        "latency_ms": (row.end_time - row.start_time - (row.harness_time or 0)) / 1000,
        "prompt_token_count": row.input_tokens if row.model_calls else None,
        "completion_token_count": row.output_tokens if row.model_calls else None,
        "annotations": list(map(_annotation, evaluations)),
        **_call(row),
    }


def span(row: SpanRow) -> Json:
    attributes = decode(row.attributes)
    return {
        "id": _span_node_id(row.span_id),
        "name": row.name,
        "context": {"trace_id": row.trace_id, "span_id": row.span_id},
        "span_kind": str(attributes.pop(KIND, "UNKNOWN")),
        "parent_id": row.parent_id,
        "start_time": _time(row.start_time),
        "end_time": _time(row.end_time),
        "status_code": row.status,
        "status_message": row.status_message or "",
        "attributes": attributes,
        "events": [
            {
                "name": each["name"],
                "timestamp": _time(each["time"]),
                "attributes": each["attributes"],
            }
            for each in decode(row.events)
        ],
    }


def _annotation(row: EvaluationRow) -> Json:
    return {
        "name": row.name,
        "annotator_kind": row.kind,
        "label": row.label,
        "score": row.score,
        "explanation": row.explanation,
        "metadata": decode(row.metadata or "{}"),
        **_call(row),
    }


def _call(row: RunRow | EvaluationRow) -> dict[str, Json]:
    return {
        "error": row.error,
        "trace_id": row.trace_id,
        "start_time": _time(row.start_time),
        "end_time": _time(row.end_time),
    }


def _span_node_id(span_id: str) -> str:
    return hashed_id("Span", "", span_id)


def _time(microseconds: int) -> str:
    return to_datetime(microseconds).isoformat()
