"""The routes that tell a resuming client what is left. Their lists shrink between pages."""

import itertools
from collections.abc import Iterator
from typing import Annotated

from fastapi import Query, Response
from starlette.exceptions import HTTPException

from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow
from evalbook.server.phoenix import answers, shapes
from evalbook.server.phoenix.answers import Keyed, Limit, Ordinal, Time, read_cursor
from evalbook.server.phoenix.backend import Shared
from evalbook.server.phoenix.finding import find_experiment
from evalbook.server.phoenix.refusals import new_router
from evalbook.server.phoenix.runs import whole_runs
from evalbook.store.paging import by_position, chunks, run_pages
from evalbook.store.protocol import RunQuery, Store

_EXAMPLES_AT_A_TIME = 100

router = new_router()


@router.get("/v1/experiments/{experiment_id}/incomplete-runs")
def list_incomplete_runs(
    backend: Shared, experiment_id: str, limit: Limit = 50, cursor: str | None = None
) -> Response:
    record = find_experiment(backend.store, experiment_id)
    start, position = read_cursor(cursor, tuple[Ordinal, Time]) or (0, 0)
    if start > record.example_count:
        return answers.page([], limit)
    return answers.page(_incomplete_runs(backend.store, record, start, position), limit)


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
    return answers.page(_incomplete_evaluations(backend.store, record, query, names), limit)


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
            done = {row.name for row in evaluations if _stands(record, row)}
            if left := [name for name in names if name not in done]:
                item = {
                    "experiment_run": shapes.run(dataset_id, run),
                    "dataset_example": shapes.example(dataset_id, example),
                    "evaluation_names": left,
                }
                yield run.key[1:], item


def _stands(record: ExperimentRecord, row: EvaluationRow) -> bool:
    evaluator = record.evaluators.get(row.evaluator)
    return row.error is None and row.revision >= (evaluator.revision if evaluator else 0)
