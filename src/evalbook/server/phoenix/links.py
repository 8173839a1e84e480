"""The three links that Phoenix's clients print."""

import html
from collections.abc import Iterable
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import HTMLResponse
from starlette.convertors import StringConvertor, register_url_convertor

from evalbook.rows.datasets import DatasetRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.server.phoenix.backend import Shared
from evalbook.server.phoenix.finding import find_dataset, find_experiment, find_version
from evalbook.server.phoenix.refusals import new_router
from evalbook.store.liveness import status_of
from evalbook.store.protocol import Store


class _PhoenixDatasetId(StringConvertor):
    """Matches only base64 of `Dataset:`, and so leaves the same paths free for our own ids."""

    regex = "RGF0YXNldD[A-Za-z0-9]+=*"


register_url_convertor("phoenix_dataset", _PhoenixDatasetId())

router = new_router()


@router.get("/datasets/{dataset_id:phoenix_dataset}/experiments")
def dataset_experiments(backend: Shared, dataset_id: str) -> Response:
    return _show_dataset(backend.store, find_dataset(backend.store, dataset_id))


@router.get("/datasets/{dataset_id:phoenix_dataset}/examples")
def dataset_examples(backend: Shared, dataset_id: str) -> Response:
    return _show_examples(backend.store, find_dataset(backend.store, dataset_id))


@router.get("/datasets/{dataset_id:phoenix_dataset}/compare")
def experiment(
    backend: Shared, dataset_id: str, experiment_id: Annotated[str, Query(alias="experimentId")]
) -> Response:
    find_dataset(backend.store, dataset_id)
    return _show_experiment(backend.store, find_experiment(backend.store, experiment_id))


def _show_dataset(store: Store, dataset: DatasetRow) -> Response:
    records = store.experiments(dataset_id=dataset.id)
    lines = [f"{record.name} ({record.id}): {status_of(record).lower()}" for record in records]
    return _page(f"Experiments on {dataset.name}", lines or ["There are none yet."])


def _show_examples(store: Store, dataset: DatasetRow) -> Response:
    size = find_version(store, dataset).size
    return _page(dataset.name, [f"Examples: {size:,}", f"evalbook datasets show {dataset.id}"])


def _show_experiment(store: Store, record: ExperimentRecord) -> Response:
    succeeded, failed = store.count_runs(record.id)
    counts = f"Runs: {record.planned_runs:,} planned, {succeeded:,} succeeded, {failed:,} failed"
    status = f"Status: {status_of(record).lower()}"
    return _page(record.name, [status, counts, f"evalbook experiments show {record.id}"])


def _page(title: str, lines: Iterable[str]) -> Response:
    heading = html.escape(title)
    body = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
    return HTMLResponse(f"<!doctype html><title>{heading}</title><h1>{heading}</h1>{body}")
