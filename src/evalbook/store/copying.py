"""Copies datasets' versions and experiments from one store to another."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from evalbook.errors import EvalbookError, NotFoundError, StoreError, UsageError
from evalbook.records import ExperimentStatus
from evalbook.rows.datasets import Selection
from evalbook.rows.experiments import ExperimentRecord, without_parts
from evalbook.rows.results import TASK, Batch, EvaluationRow, RunKey, RunRow, SpanRow, Superseded
from evalbook.store import liveness
from evalbook.store.callers import held_by_labels, not_yours
from evalbook.store.paging import (
    by_position,
    chunks,
    experiment_by_id,
    judgement_pages,
    parts_of,
    run_pages,
    with_evaluations,
)
from evalbook.store.protocol import RunQuery, Store, VersionDraft
from evalbook.store.sql import SqlStore
from evalbook.store.sql.sqlite import SqliteFile


class Copied(NamedTuple):
    record: ExperimentRecord
    """As the target has it."""
    changed: bool


class _Results(NamedTuple):
    run: RunRow
    evaluations: list[EvaluationRow]
    spans: list[SpanRow]


def copy_version(source: Store, target: Store, selection: Selection) -> Selection:
    """Copy the selection's whole version. A dataset of that name keeps its current version."""
    dataset = next(iter(source.datasets(selection.dataset_id)), None)
    if dataset is None:
        raise NotFoundError(f"The dataset {selection.dataset_id} no longer exists.")
    for same_name in target.datasets(dataset.name):
        if any(version.id == selection.version_id for version in target.versions(same_name.id)):
            return replace(selection, dataset_id=same_name.id)
    draft = VersionDraft(dataset.name, dataset.description, False, dataset.id, selection.version_id)
    authors = {version.id: version.created_by for version in source.versions(dataset.id)}
    created_by = authors.get(selection.version_id)
    draft = replace(draft, followed_file=dataset.followed_file, created_by=created_by)
    if selection.version_id == dataset.version_id:  # An older one may have had other options.
        draft = replace(draft, import_options=dataset.import_options)
    whole = Selection(dataset.id, selection.version_id)
    version = target.put_version(draft, by_position(source.examples, whole))
    return replace(selection, dataset_id=version.dataset_id)


def copy_experiment(source: Store, target: Store, record: ExperimentRecord) -> Copied:
    """Copy an experiment with its version, scores and traces, or bring an older copy up to date.

    A copy that is running, or has results of its own other than people's labels, is refused.
    """
    _require_own_labels(source, target, record)
    selection = copy_version(source, target, record.selection)
    copy = _without_owner(replace(record, selection=selection))
    if present := experiment_by_id(target, record.id):  # Each store keeps its own name for it.
        copy = replace(copy, name=present.name, description=present.description)
        copy = replace(copy, rescored=present.rescored)
    # Until its last row is there, the copy must not pass for finished.
    unfinished = replace(copy, status=ExperimentStatus.INTERRUPTED, stop_reason=None)
    created_by = present.created_by if present else target.add_experiment(unfinished)
    copy = replace(copy, created_by=created_by)
    if present and not _is_behind(source, target, copy, present):
        return Copied(present, changed=False)

    with _claimed(target, unfinished, present) as token:
        for batch in _updates(source, target, record):
            target.write([replace(batch, token=token)])
        for judgements in _new_judgements(source, target, record.id):
            target.put_judgements(record.id, judgements)
        if not target.replace_experiment(copy, token):
            raise _busy(record)
    return Copied(copy, changed=True)


def copy_with_parts(source: Store, target: Store, record: ExperimentRecord) -> Copied:
    """With an optimisation's other experiments, on which its verdict rests."""
    copied = copy_experiment(source, target, record)
    for part in parts_of(source, record):
        copy_experiment(source, target, part)
    return copied


def copy_to_file(source: Store, record: ExperimentRecord, path: Path) -> None:
    """Make a new store of the one experiment, as a single plain file."""
    with contextlib.closing(SqliteFile(path)) as database:
        copy_with_parts(source, SqlStore(database), record)
        database.seal()


@contextlib.contextmanager
def staying_a_copy(path: Path, close: Callable[[], None]) -> Iterator[None]:
    """An export that is written to in the block is still one file, which an export may replace."""
    was_untouched = is_untouched_copy(path)
    try:
        yield
    finally:
        if was_untouched:
            close()
            with contextlib.closing(SqliteFile(path)) as database:
                database.seal()


def is_untouched_copy(path: Path) -> bool:
    """Whether the file is as `copy_to_file` left it."""
    with contextlib.closing(SqliteFile(path)) as database, contextlib.suppress(StoreError):
        return database.is_sealed() and len(without_parts(SqlStore(database).experiments())) == 1
    return False


def _require_own_labels(source: Store, target: Store, record: ExperimentRecord) -> None:
    """A server would refuse others' labels too, but only halfway through the copy."""
    if (name := target.key_name()) and any(
        each.kind == "HUMAN" for each in source.metrics(record.id)
    ):
        for batch in _updates(source, target, record):
            for row in batch.evaluations:
                if row.annotator and row.annotator != name:
                    raise not_yours(name, row.annotator)


def _is_behind(
    source: Store, target: Store, copy: ExperimentRecord, present: ExperimentRecord
) -> bool:
    """Reads all before anything is written, so that a refusal leaves the target as it was."""
    if liveness.status_of(present) == ExperimentStatus.RUNNING:
        raise _busy(present)
    for each in target.metrics(copy.id):
        if each.kind == "HUMAN" and each.name in copy.evaluators.keys() - present.evaluators.keys():
            raise held_by_labels(each.name)
    if present.totals.keys() - copy.totals.keys() and present.evaluators == copy.evaluators:
        raise _ahead(copy)
    for name, theirs in present.evaluators.items():
        if name not in copy.evaluators or theirs.revision > copy.evaluators[name].revision:
            raise _ahead(copy)
    if sum(1 for _ in _updates(source, target, copy)):
        return True
    if any(_new_judgements(source, target, copy.id)):
        return True
    is_finished = present.status == ExperimentStatus.COMPLETED
    if is_finished and copy.status != ExperimentStatus.COMPLETED:
        return False
    return _without_owner(present) != copy


@contextlib.contextmanager
def _claimed(
    target: Store, unfinished: ExperimentRecord, present: ExperimentRecord | None
) -> Iterator[str]:
    """Keeps a resume or another copy from writing at the same time."""
    owner = liveness.new_owner()
    running = replace(unfinished, status=ExperimentStatus.RUNNING, owner=owner)
    try:
        last_token = present.owner.token if present and present.owner else None
        if not target.replace_experiment(running, last_token):
            raise _busy(unfinished)
        try:
            yield owner.token
        except BaseException:
            with contextlib.suppress(EvalbookError):
                target.replace_experiment(unfinished, owner.token)
            raise
    finally:
        liveness.release(owner)


def _new_judgements(source: Store, target: Store, experiment_id: str) -> Iterator[dict[str, str]]:
    known = {key for page in judgement_pages(target, experiment_id) for key in page}
    for page in judgement_pages(source, experiment_id):
        if new := {key: value for key, value in page.items() if key not in known}:
            yield new


def _without_owner(record: ExperimentRecord) -> ExperimentRecord:
    is_running = record.status == ExperimentStatus.RUNNING
    status = ExperimentStatus.INTERRUPTED if is_running else record.status
    return replace(record, status=status, owner=None, heartbeat_at=0, labelled_at=None, tags=[])


def _busy(record: ExperimentRecord) -> UsageError:
    return UsageError(
        f"{record.name!r} ({record.id}) is running in the store that it was to be copied to. "
        "Copy it once that has ended."
    )


def _updates(source: Store, target: Store, record: ExperimentRecord) -> Iterator[Batch]:
    """Batches that bring the target up to date. Raises if it is ahead of the source."""
    only_there, keys = sum(target.count_runs(record.id)), (source.key_name(), target.key_name())
    for page in run_pages(source, RunQuery(record.id)):
        same_examples = RunQuery(record.id, ordinals=list({run.ordinal for run in page}))
        present: dict[RunKey, _Results] = {}
        for runs in run_pages(target, same_examples):
            present |= _read(target, runs)
        batch = Batch(record.id)
        for key, results in _read(source, page).items():
            only_there -= key in present
            theirs = present.get(key)
            if theirs:
                results = _as_named_there(results, theirs, record, keys)
            _add(batch, results, theirs, record)
        if batch.runs:
            yield batch
    if only_there > 0:
        raise _ahead(record)


def _ahead(record: ExperimentRecord) -> UsageError:
    return UsageError(
        f"The other store has newer results of {record.name!r} ({record.id}), which a copy would "
        "replace. Copy it in the other direction, or delete it there first."
    )


def _read(store: Store, runs: list[RunRow]) -> dict[RunKey, _Results]:
    scored = with_evaluations(store, runs, outdated=True, by_person=True)
    traces = [
        list(filter(None, dict.fromkeys([run.trace_id, *(row.trace_id for row in evaluations)])))
        for run, evaluations in scored
    ]
    spans = defaultdict(list)
    for chunk in chunks({trace_id for ids in traces for trace_id in ids}):
        for span in store.spans(chunk):
            spans[span.trace_id].append(span._replace(experiment_id=runs[0].experiment_id))
    return {
        run.key: _Results(run, evaluations, [span for each in ids for span in spans[each]])
        for (run, evaluations), ids in zip(scored, traces, strict=True)
    }


def _as_named_there(
    ours: _Results, theirs: _Results, record: ExperimentRecord, keys: tuple[str | None, str | None]
) -> _Results:
    """Whoever copies labels under their key's name on a server, and under none at home."""

    def is_label(row: EvaluationRow) -> bool:
        return row.kind == "HUMAN" and row.evaluator not in record.evaluators

    (source_key, target_key), rows = keys, []
    labels = list(filter(is_label, theirs.evaluations))
    unnamed = {row.name: row.end_time for row in labels if row.annotator is None}
    for row in sorted(ours.evaluations, key=lambda row: row.end_time):
        person = row.annotator
        if is_label(row) and person is None and row.end_time > unnamed.get(row.name, -1):
            person = target_key
        elif is_label(row) and person == source_key and not target_key and row.name in unnamed:
            person = None
        rows.append(row._replace(annotator=person))
    return ours._replace(evaluations=rows)


def _add(batch: Batch, ours: _Results, theirs: _Results | None, record: ExperimentRecord) -> None:
    run, evaluations, spans = ours
    if theirs:
        if _is_ahead(theirs, ours):
            raise _ahead(record)
        # People label in either store, and each one's later label stands.
        labels = (row for row in theirs.evaluations if row.kind == "HUMAN")
        times = {(row.name, row.annotator): row.end_time for row in labels}
        evaluations = [
            row for row in evaluations if row.end_time > times.get((row.name, row.annotator), -1)
        ]
        scores = {row for row in theirs.evaluations if row.kind != "HUMAN"}
        if run == theirs.run and set(evaluations) == scores and set(spans) <= set(theirs.spans):
            return
        batch.superseded.append(Superseded(run.ordinal, run.repetition, theirs.run.trace_id, TASK))
        if run.trace_id == theirs.run.trace_id:  # Other clients' spans may have come since.
            spans = [span for span in theirs.spans if span.step is None] + spans
    batch.runs.append(run)
    batch.evaluations += evaluations
    batch.spans += spans


def _is_ahead(theirs: _Results, ours: _Results) -> bool:
    if theirs.run.end_time != ours.run.end_time:
        has_succeeded = theirs.run.error is None and ours.run.error is not None
        return has_succeeded or theirs.run.end_time > ours.run.end_time
    latest: dict[str, tuple[int, int]] = defaultdict(lambda: (-1, -1))
    for row in ours.evaluations:
        latest[row.evaluator] = max(latest[row.evaluator], (row.revision, row.end_time))
    return any(
        (row.revision, row.end_time) > latest[row.evaluator]
        for row in theirs.evaluations
        if row.kind != "HUMAN"
    )
