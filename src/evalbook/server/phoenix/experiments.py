"""The routes for experiments, their runs and evaluations, and the links that clients print."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import Query, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field, FiniteFloat, model_validator
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException

from evalbook.binding.evaluator import read_metric_name
from evalbook.errors import DataError, NotFoundError
from evalbook.records import ExperimentStatus
from evalbook.report.html.environment import url
from evalbook.rows.clock import from_datetime, now
from evalbook.rows.experiments import Code, EvaluatorRecord, ExperimentRecord, new_id, project_of
from evalbook.rows.results import TASK, Batch, EvaluationRow, RunCounts, RunKey, RunRow, Superseded
from evalbook.server.phoenix import shapes
from evalbook.server.phoenix.backend import (
    MAX_LIMIT,
    Backend,
    Keyed,
    Limit,
    Ordinal,
    Shared,
    Time,
    bare_list,
    data,
    descending_page,
    new_router,
    page_of,
    read_cursor,
)
from evalbook.server.phoenix.shapes import (
    Call,
    Name,
    Object,
    Text,
    Value,
    find_dataset,
    find_experiment,
)
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position, chunks, experiment_by_id, run_pages, whole_runs
from evalbook.store.protocol import RunQuery, Store
from evalbook.store.sql import SqlStore, TraceOwner
from evalbook.tracing.spans import new_span_id, new_trace_id
from evalbook.values import encode

MAX_REPETITIONS = 1000

router = new_router()

_EXAMPLES_AT_A_TIME = 100


class NewExperiment(BaseModel):
    name: Name | None = None
    description: Text | None = None
    metadata: Object | None = None
    version_id: Text | None = None
    splits: list[Text] | None = None
    repetitions: Annotated[int, Field(ge=1, le=MAX_REPETITIONS)] | None = None


@router.post("/v1/datasets/{dataset_id}/experiments")
def create_experiment(backend: Shared, dataset_id: str, body: NewExperiment) -> Response:
    with backend.writing() as store:
        dataset = shapes.find_dataset(store, dataset_id)
        version = shapes.find_version(store, dataset, body.version_id)
        selection = shapes.select_splits(version, body.splits)
        if not version.size:
            raise DataError(f"The dataset {dataset.name!r} is empty. Add examples to it first.")
        experiment_id = new_id()
        project = project_of(experiment_id)
        record = ExperimentRecord(
            id=experiment_id,
            name=body.name if body.name and body.name.strip() else project,
            description=body.description,
            metadata=body.metadata or {},
            project_name=project,
            created_at=now(),
            selection=selection,
            example_count=version.size_of(selection.splits),
            repetitions=body.repetitions or 1,
            task=Code("task"),
            status=ExperimentStatus.RUNNING,
        )
        store.add_experiment(record)
    return data(shapes.experiment(record, RunCounts(0, 0)))


@router.get("/v1/datasets/{dataset_id}/experiments")
def list_experiments(
    backend: Shared, dataset_id: str, limit: Limit = 50, cursor: str | None = None
) -> Response:
    store, before = backend.store, read_cursor(cursor, tuple[int, str])
    found = store.experiments(dataset_id=shapes.find_dataset(store, dataset_id).id)
    records = {(record.created_at, record.id): record for record in found}
    return descending_page(
        records, lambda each: shapes.experiment(each, store.count_runs(each.id)), before, limit
    )


@router.get("/v1/experiments/{experiment_id}")
def get_experiment(backend: Shared, experiment_id: str) -> Response:
    record = shapes.find_experiment(backend.store, experiment_id)
    return data(shapes.experiment(record, backend.store.count_runs(record.id)))


@router.delete("/v1/experiments/{experiment_id}", status_code=204)
def delete_experiment(backend: Shared, experiment_id: str) -> None:
    """Its spans go too, whatever `delete_project` says: nothing else would ever remove them."""
    with backend.writing() as store:
        record = shapes.find_experiment(store, experiment_id)
        store.delete_evaluation_traces(record.id)
        store.delete_experiment(record.id)


class PostedRun(Call):
    dataset_example_id: Text
    output: Value
    repetition_number: Annotated[int, Field(ge=1)]


class Result(BaseModel):
    score: FiniteFloat | None = None
    label: Text | None = None
    explanation: Text | None = None
    metadata: Object | None = None


class PostedEvaluation(Call):
    experiment_run_id: Text
    name: Name
    annotator_kind: Literal["LLM", "CODE", "HUMAN"]
    result: Result | None = None
    metadata: Object | None = None

    @model_validator(mode="after")
    def _has_an_outcome(self) -> "PostedEvaluation":
        if self.result is None and self.error is None:
            raise ValueError("give a result or an error")
        return self


@router.post("/v1/experiments/{experiment_id}/runs")
def post_run(backend: Shared, experiment_id: str, body: PostedRun) -> Response:
    with backend.writing() as store:
        key = _store_run(backend, store, shapes.find_experiment(store, experiment_id), body)
    return data({"id": shapes.global_id("ExperimentRun", key.id)})


@router.post("/v1/experiment_evaluations")
def post_evaluation(backend: Shared, body: PostedEvaluation) -> Response:
    with backend.writing() as store:
        key = _store_evaluation(backend, store, body)
    return data({"id": shapes.hashed_id("ExperimentEvaluation", key.id, body.name)})


def _store_run(
    backend: Backend, store: SqlStore, record: ExperimentRecord, run: PostedRun
) -> RunKey:
    index = backend.index_of(store, record)
    if run.repetition_number > record.repetitions:
        raise DataError(
            f"The experiment has {record.repetitions} as its last repetition_number. "
            "For more, create it with more repetitions."
        )
    key = RunKey(record.id, index.ordinal_of(run.dataset_example_id), run.repetition_number)
    if _is_being_run(record):  # Not 409, which clients take for success.
        raise HTTPException(423, f"evalbook is running {record.name!r}. Wait for it to end.")
    failed_before = store.has_failed(key)
    if failed_before is False:
        raise HTTPException(409, "This run has already succeeded. Only a failed one is replaced.")

    row = RunRow(
        *key,
        index.example_ids[key.ordinal],
        run.trace_id or new_trace_id(),
        from_datetime(run.start_time),
        from_datetime(run.end_time),
        **backend.traces.claim(store, run.trace_id, TraceOwner(key, TASK))._asdict(),
        error=run.error,
        output=encode(run.output),
    )
    if not run.trace_id:
        row = row._replace(root_span_id=new_span_id(), span_id=new_span_id())
    # No trace is named, since clients go on reading the spans of a failed attempt.
    superseded = [Superseded(key.ordinal, key.repetition, "", TASK)] if failed_before else []
    store.write([Batch(record.id, superseded=superseded, runs=[row])])

    is_complete = record.status == ExperimentStatus.COMPLETED or index.is_complete(store, record)
    status = ExperimentStatus.COMPLETED if is_complete else ExperimentStatus.RUNNING
    # Summary evaluators have not seen this run, so their totals no longer hold.
    _update(store, record, replace(record, status=status, stop_reason=None, owner=None, totals={}))
    return key


def _store_evaluation(backend: Backend, store: SqlStore, posted: PostedEvaluation) -> RunKey:
    name, kind = read_metric_name(posted.name), posted.annotator_kind
    key = RunKey.parse(shapes.own_id("ExperimentRun", posted.experiment_run_id))
    record = experiment_by_id(store, key.experiment_id) if key else None
    if key is None or record is None or store.has_failed(key) is None:
        raise shapes.unknown("ExperimentRun", posted.experiment_run_id)

    result = posted.result if posted.result and posted.error is None else Result()
    metadata = (result.metadata or {}) | (posted.metadata or {})
    evaluator = record.evaluators.get(name)
    row = EvaluationRow(
        *key,
        name,
        name,
        evaluator.revision if evaluator else 0,
        kind,
        result.score,
        result.label,
        from_datetime(posted.start_time),
        from_datetime(posted.end_time),
        **backend.traces.claim(store, posted.trace_id, TraceOwner(key, name))._asdict(),
        trace_id=posted.trace_id or None,
        error=posted.error,
        explanation=result.explanation,
        metadata=encode(metadata) if metadata else None,
    )
    store.write([Batch(record.id, evaluations=[row])])
    if evaluator is None and kind != "HUMAN" and not _is_being_run(record):
        # As finished, so that `evaluate_experiment` under this name scores afresh.
        evaluators = record.evaluators | {name: EvaluatorRecord(Code(name), kind, finished=True)}
        changed = replace(record, evaluators=evaluators, status=_status(record), owner=None)
        _update(store, record, changed)
    return key


def _is_being_run(record: ExperimentRecord) -> bool:
    return record.owner is not None and status_of(record) == ExperimentStatus.RUNNING


def _status(record: ExperimentRecord) -> ExperimentStatus:
    """An experiment whose process died must not read as running once its owner is dropped."""
    return status_of(record) if record.owner else record.status


def _update(store: SqlStore, old: ExperimentRecord, new: ExperimentRecord) -> None:
    if new != old:
        store.replace_experiment(new, old.owner.token if old.owner else None)


@router.get("/v1/experiments/{experiment_id}/runs")
def list_runs(
    backend: Shared,
    experiment_id: str,
    limit: Annotated[int | None, Query(ge=1, le=MAX_LIMIT)] = None,
    cursor: str | None = None,
) -> Response:
    record = find_experiment(backend.store, experiment_id)
    before = read_cursor(cursor, tuple[Ordinal, Ordinal])
    query = RunQuery(record.id, after=before, descending=True)
    pages = run_pages(backend.store, query, limit and limit + 1)
    items = (
        (run.key[1:], shapes.run(record.selection.dataset_id, run))
        for page in pages
        for run in page
    )
    return page_of(items, limit)


@router.get("/v1/experiments/{experiment_id}/json")
def export_runs(backend: Shared, experiment_id: str) -> Response:
    store, record = backend.store, find_experiment(backend.store, experiment_id)
    if not store.runs(RunQuery(record.id, limit=1)):
        raise NotFoundError(f"The experiment {record.name!r} has no runs yet.")
    return bare_list(
        shapes.exported_run(record.selection.dataset_id, *whole)
        for page in run_pages(store, RunQuery(record.id))
        for whole in whole_runs(store, record, page)
    )


@router.get("/v1/experiments/{experiment_id}/incomplete-runs")
def list_incomplete_runs(
    backend: Shared, experiment_id: str, limit: Limit = 50, cursor: str | None = None
) -> Response:
    """For a client that resumes. The list shrinks between pages."""
    record = find_experiment(backend.store, experiment_id)
    start, position = read_cursor(cursor, tuple[Ordinal, Time]) or (0, 0)
    if start > record.example_count:
        return page_of([], limit)
    return page_of(_incomplete_runs(backend.store, record, start, position), limit)


@router.get("/v1/experiments/{experiment_id}/incomplete-evaluations")
def list_incomplete_evaluations(
    backend: Shared,
    experiment_id: str,
    evaluation_name: Annotated[list[str] | None, Query()] = None,
    limit: Limit = 50,
    cursor: str | None = None,
) -> Response:
    record = find_experiment(backend.store, experiment_id)
    if not evaluation_name:
        raise HTTPException(400, "Give at least one evaluation_name.")
    query = RunQuery(record.id, failed=False, after=read_cursor(cursor, tuple[Ordinal, Ordinal]))
    names = list(dict.fromkeys(evaluation_name))
    return page_of(_incomplete_evaluations(backend.store, record, query, names), limit)


def _incomplete_runs(
    store: Store, record: ExperimentRecord, start: int, position: int
) -> Iterator[Keyed]:
    """From the example of the ordinal `start`, which is the first past `position`."""
    examples = by_position(
        lambda part, after: store.examples(part, after or position), record.selection
    )
    for chunk in chunks(zip(itertools.count(start), examples), _EXAMPLES_AT_A_TIME):
        runs = store.run_columns(record.id, chunk[0][0], chunk[-1][0] + 1)
        outcomes = zip(runs.ordinal, runs.repetition, runs.failed, strict=True)
        done = {(ordinal, repetition) for ordinal, repetition, failed in outcomes if not failed}
        for ordinal, example in chunk:
            if left := [n for n in range(1, record.repetitions + 1) if (ordinal, n) not in done]:
                shown = shapes.example(record.selection.dataset_id, example)
                item = {"dataset_example": shown, "repetition_numbers": left}
                yield (ordinal + 1, example.position), item


def _incomplete_evaluations(
    store: Store, record: ExperimentRecord, query: RunQuery, names: list[str]
) -> Iterator[Keyed]:
    dataset_id = record.selection.dataset_id
    for page in run_pages(store, query):
        for example, run, evaluations in whole_runs(store, record, page):
            done = {row.name for row in evaluations if _is_done(record, row)}
            if left := [name for name in names if name not in done]:
                item = {
                    "experiment_run": shapes.run(dataset_id, run),
                    "dataset_example": shapes.example(dataset_id, example),
                    "evaluation_names": left,
                }
                yield run.key[1:], item


def _is_done(record: ExperimentRecord, row: EvaluationRow) -> bool:
    evaluator = record.evaluators.get(row.evaluator)
    return row.error is None and row.revision >= (evaluator.revision if evaluator else 0)


class _PhoenixDatasetId(StringConvertor):
    """Matches only base64 of `Dataset:`, and so leaves the same paths free for our own ids."""

    regex = "RGF0YXNldD[A-Za-z0-9]+=*"


register_url_convertor("phoenix_dataset", _PhoenixDatasetId())


@router.get("/datasets/{dataset_id:phoenix_dataset}/experiments")
def dataset_experiments(backend: Shared, dataset_id: str) -> Response:
    return _redirect("datasets", find_dataset(backend.store, dataset_id).id)


@router.get("/datasets/{dataset_id:phoenix_dataset}/examples")
def dataset_examples(backend: Shared, dataset_id: str) -> Response:
    return _redirect("datasets", find_dataset(backend.store, dataset_id).id, "examples")


@router.get("/datasets/{dataset_id:phoenix_dataset}/compare")
def experiment(
    backend: Shared, dataset_id: str, experiment_id: Annotated[str, Query(alias="experimentId")]
) -> Response:
    """It names one experiment, whose page offers the others to compare it with."""
    find_dataset(backend.store, dataset_id)
    return _redirect("experiments", find_experiment(backend.store, experiment_id).id)


def _redirect(*path: str) -> Response:
    return RedirectResponse(url(*path), 303)
