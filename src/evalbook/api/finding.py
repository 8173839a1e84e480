"""Finds the experiments that a call names, by object, id, name, tag or file."""

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeAlias

from evalbook.analysis.changes import Stored
from evalbook.analysis.steadiness import Attempts
from evalbook.api.client import (
    Client,
    ClientLike,
    ScratchClient,
    ServedClient,
    client_for,
    location_of,
    store_of,
)
from evalbook.errors import DataError, NotFoundError, UsageError, suggest
from evalbook.files.formats import SUFFIXES
from evalbook.files.options import ResultOptions
from evalbook.files.reading import read_path
from evalbook.importers.runs import SeveralSystems
from evalbook.records import ExperimentInfo, ExperimentStatus
from evalbook.report.progress import counting
from evalbook.rows.experiments import BUILT_IN_METRICS, ExperimentRecord, without_parts
from evalbook.store.protocol import Store
from evalbook.values import storable

ExperimentLike: TypeAlias = ExperimentInfo | str | os.PathLike[str]
"""The object, its id, its name (the newest of that name), `@` and its tag, or a file."""


class Found(NamedTuple):
    client: Client
    record: ExperimentRecord
    file: str | None = None
    """Its path, if that is how it was named."""

    @property
    def store(self) -> Store:
        return store_of(self.client)

    @property
    def stored(self) -> Stored:
        return Stored(self.store, self.record)


FileReader: TypeAlias = Callable[[str, str | None, str], Found]
"""Reads a path's system, as an experiment of the given name that is not stored."""


class SeveralTagged(UsageError):
    """Several datasets have the tag, and nothing says which is meant."""


def resolve(
    *references: object,
    client: ClientLike,
    near: object = None,
    candidate: Found | None = None,
    read_file: FileReader | None = None,
) -> list[Found]:
    """Find all of a call's experiments. Only with `read_file` may one be a file of results.

    Names are sought at `client`, or else in the store of `near` or of an object among them. The
    last is the candidate, unless that is given. Any other's name or tag means the one on the
    candidate's dataset, and a name never means the candidate itself.
    """
    for each in references:
        if not isinstance(each, ExperimentInfo | str | os.PathLike):
            raise UsageError(f"An experiment is given as its object, id or name, not {each!r}.")
    if client is None:
        homes = (getattr(each, "_client", None) for each in (near, *reversed(references)))
        client = next((each for each in homes if type(each) is Client), None)
    is_alone = len(references) == 1 and near is None and candidate is None

    def find(reference: object, beside: Found | None) -> Found:
        assert isinstance(reference, ExperimentInfo | str | os.PathLike)
        if isinstance(reference, ExperimentInfo):
            # Beside others, it stays in its own store. Alone, `client` may name a copy of it.
            is_at_home = hasattr(reference, "_client") and not is_alone
            return _in_store(client_for(None if is_at_home else client, reference), reference.id)
        return _named(os.fspath(reference), client, beside, read_file)

    found: dict[int, Found] = {}
    for at in reversed(range(len(references))) if candidate is None else ():
        try:
            found[at] = candidate = find(references[at], None)
            break
        except SeveralTagged:  # Another of them may say which dataset is meant.
            if at == 0:
                raise
    return [found.get(at) or find(each, candidate) for at, each in enumerate(references)]


def file_reader(metrics: Collection[object] = ()) -> FileReader:
    """With the default options. A table's columns that `metrics` names hold scores."""
    wanted = [name for name in metrics if isinstance(name, str) and name not in BUILT_IN_METRICS]
    wanted += [each.metric for each in map(Attempts.named, wanted) if each]

    @functools.cache
    def read(path: str, system: str | None, name: str) -> Found:
        from evalbook.importers.storing import Details, store_import

        options, scratch = ResultOptions(system=system, wanted_metrics=wanted), ScratchClient()
        record = store_import(store_of(scratch), path, options, Details(name=name), counting)
        return Found(scratch, record, name)

    return read


def members_of(store: Store, reference: str) -> list[ExperimentRecord]:
    """Of the sweep with this id, or the newest with this name, in the grid's order."""
    newest_first = [(each.sweep, each) for each in store.experiments() if each.sweep]
    named = [place.id for place, _ in newest_first if reference in (place.id, place.name)]
    chosen = reference if reference in named else next(iter(named), None)
    members = [(place.index, each) for place, each in newest_first if place.id == chosen]
    return [record for _, record in sorted(members, key=lambda each: each[0])]


def systems_in(reference: str, read_file: FileReader) -> list[str]:
    """A reference for each system, if this is a file that holds several."""
    if _file_and_system(reference) != (reference, None):
        return []
    try:
        read_file(reference, None, reference)
    except DataError as error:
        if isinstance(cause := error.__context__, SeveralSystems):
            return [f"{reference}#{system}" for system in cause.systems]
        raise
    return []


def _named(
    reference: str, client: ClientLike, candidate: Found | None, read_file: FileReader | None
) -> Found:
    """A stored id or name comes before a file of results."""
    if isinstance(client, ServedClient):  # Visitors must not reach the server's files.
        return _in_store(client, reference, candidate)
    if reference.endswith(".db") and Path(reference).is_file():
        return _newest_completed(reference, candidate)
    try:
        return _in_store(client_for(client), reference, candidate)
    except NotFoundError as error:
        if reference.endswith(".db"):
            message = f"There is no file {reference}. Experiment.export writes one."
            raise NotFoundError(message) from None
        if (file := _file_and_system(reference)) is None:
            if read_file and reference.lower().endswith((*SUFFIXES, ".eval")):
                raise NotFoundError(f"There is no file {reference}. {error}") from None
            raise
        if read_file is None:
            raise NotFoundError(
                f"{reference} is a file, and this needs a stored experiment. Import it first, "
                "with import_experiment (evalbook experiments import)."
            ) from None
    return read_file(*file, reference)


def _in_store(client: Client, reference: str, candidate: Found | None = None) -> Found:
    store, other_than = store_of(client), candidate and candidate.record.id
    found = _nearest_first(store, store.experiments(storable(reference)), candidate)
    by_id = [record for record in found if record.id == reference]
    for record in by_id or [record for record in found if record.id != other_than]:
        return Found(client, record)
    if reference.startswith("@"):
        return Found(client, _tagged(store, reference, candidate))
    names = dict.fromkeys(each.name for each in store.experiments() if each.id != other_than)
    raise NotFoundError(
        f"There is no {'other ' if found else ''}experiment {reference!r} in "
        f"{location_of(client)}. {suggest(reference, names)}"
    )


def _newest_completed(path: str, candidate: Found | None) -> Found:
    store = store_of(client := Client(path))
    records = without_parts(store.experiments())
    completed = [each for each in records if each.status == ExperimentStatus.COMPLETED]
    if not completed:
        raise NotFoundError(f"{location_of(client)} holds no completed experiment.")
    return Found(client, _nearest_first(store, completed, candidate)[0], path)


def _nearest_first(
    store: Store, records: list[ExperimentRecord], candidate: Found | None
) -> list[ExperimentRecord]:
    """Those on the candidate's dataset come first."""
    if candidate is None or len(records) < 2:
        return records
    ids = _same_datasets(store, candidate)
    # The candidate itself comes last: an export may hold it alone.
    return sorted(
        records,
        key=lambda each: (each.id == candidate.record.id, each.selection.dataset_id not in ids),
    )


def _tagged(store: Store, reference: str, candidate: Found | None) -> ExperimentRecord:
    """Beside a candidate, only its own dataset's will do."""
    records, place = [each for each in store.experiments() if each.tags], ""
    if candidate:
        ids = _same_datasets(store, candidate)
        records = [each for each in records if each.selection.dataset_id in ids]
        place = f" on the dataset of {candidate.record.name!r}"
    holders = [each for each in records if reference[1:] in each.tags]
    if not holders:
        known = sorted({f"@{tag}" for each in records for tag in each.tags})
        advice = suggest(reference, known) if known else "`evalbook experiments tag` sets one."
        raise NotFoundError(f"No experiment{place} is tagged {reference!r}. {advice}")
    if len(holders) > 1:
        names = {dataset.id: dataset.name for dataset in store.datasets()}
        listed = (f"{each.id} on {names.get(each.selection.dataset_id)!r}" for each in holders)
        raise SeveralTagged(
            f"{len(holders)} datasets have the tag {reference!r}. "
            f"Give its experiment's id: {', '.join(listed)}."
        )
    return holders[0]


def _same_datasets(store: Store, candidate: Found) -> set[str]:
    """The ids that the candidate's dataset may have in `store`. In another, its name tells."""
    own = candidate.record.selection.dataset_id
    names = [dataset.name for dataset in candidate.store.datasets(own)]
    return {own, *(dataset.id for name in names for dataset in store.datasets(name))}


def _file_and_system(reference: str) -> tuple[str, str | None] | None:
    """`FILE#SYSTEM` names one system of a file that holds several."""
    cuts = [len(reference), *(at for at, mark in enumerate(reference) if mark == "#")]
    for at in cuts if "\0" not in reference else ():
        if os.path.isfile(read_path(reference[:at])):  # noqa: PTH113  Path's raises on a long name.
            return reference[:at], reference[at + 1 :] or None
    return None
