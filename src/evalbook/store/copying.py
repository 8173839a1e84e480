"""Copies datasets' versions and experiments from one store to another."""

from dataclasses import replace

from evalbook.records import ExperimentStatus
from evalbook.rows.datasets import Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import Batch
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position, chunks, judgement_pages, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store, VersionDraft


def copy_version(source: Store, target: Store, selection: Selection) -> Selection:
    """Copy the selection's whole version. A dataset of that name keeps its current version."""
    dataset = source.datasets(selection.dataset_id)[0]
    for twin in target.datasets(dataset.name):
        if any(version.id == selection.version_id for version in target.versions(twin.id)):
            return replace(selection, dataset_id=twin.id)
    draft = VersionDraft(dataset.name, dataset.description, False, dataset.id, selection.version_id)
    whole = Selection(dataset.id, selection.version_id)
    version = target.put_version(draft, by_position(source.examples, whole))
    return replace(selection, dataset_id=version.dataset_id)


def copy_experiment(source: Store, target: Store, record: ExperimentRecord) -> ExperimentRecord:
    """Copy an experiment with its version, scores and traces. Copying again changes nothing."""
    selection = copy_version(source, target, record.selection)
    copy = replace(record, selection=selection, status=status_of(record), owner=None)
    # Until its last row is there, the copy must not pass for finished.
    target.add_experiment(replace(copy, status=ExperimentStatus.INTERRUPTED))
    for page in run_pages(source, RunQuery(record.id)):
        evaluations = [row for _, rows in with_evaluations(source, page) for row in rows]
        traces = {run.trace_id for run in page} | {row.trace_id for row in evaluations}
        spans = [
            span._replace(experiment_id=record.id)
            for ids in chunks(filter(None, traces))
            for span in source.spans(ids)
        ]
        target.write(Batch(record.id, runs=page, evaluations=evaluations, spans=spans))
    for judgements in judgement_pages(source, record.id):
        target.put_judgements(record.id, judgements)
    target.replace_experiment(copy, None)
    return copy
