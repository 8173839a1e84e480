"""Creating, finding, listing and deleting datasets."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from evalbook.api.client import Client, ClientLike, client_for, location_of, store_of
from evalbook.api.dataset import Dataset, selection_of
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.jsonable import decode, storable
from evalbook.report import words
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection, VersionRow
from evalbook.sources.examples import read_examples
from evalbook.sources.options import SourceOptions
from evalbook.sources.roles import Layout
from evalbook.store.protocol import VersionDraft


def create_dataset(
    name: str,
    source: Any,
    *,
    input_keys: Sequence[str] | None = None,
    output_keys: Sequence[str] | None = None,
    metadata_keys: Sequence[str] | None = None,
    id_key: str | None = None,
    split_key: str | None = None,
    description: str | None = None,
    client: ClientLike = None,
) -> Dataset:
    """Make the dataset equal to a file, a data frame, or an iterable of dicts or `Example`s.

    The same content gives the same version, so a script can call this on every run.

    >>> len(create_dataset("sums", [{"input": "2 + 2", "expected": "4"}]))
    1
    """
    options = SourceOptions(
        input_keys=input_keys,
        output_keys=output_keys,
        metadata_keys=metadata_keys,
        id_key=id_key,
        split_key=split_key,
    )
    draft = VersionDraft(read_name(name, "dataset"), description and storable(description))
    return import_source(client_for(client), draft, source, options)


def get_dataset(
    dataset: Dataset | str,
    *,
    version: str | None = None,
    splits: Sequence[str] | None = None,
    client: ClientLike = None,
) -> Dataset:
    """A dataset's current version or an older one, whole or only the examples of some splits.

    >>> _ = create_dataset("sums", [{"input": "2 + 2", "expected": "4"}])
    >>> [example.output for example in get_dataset("sums")]
    ['4']
    """
    client = client_for(client, dataset)
    row = find_dataset(client, dataset)
    versions = {each.id: each for each in store_of(client).versions(row.id)}
    version_id = row.version_id if version is None else str(version)
    if version_id not in versions:
        raise NotFoundError(
            f"The dataset {row.name!r} has no version {version!r}. {suggest(version_id, versions)}"
        )
    found = versions[version_id]
    chosen = None if splits is None else _known_splits(row, found, splits)
    return Dataset(client, row, found, Selection(row.id, found.id, chosen))


def list_datasets(*, client: ClientLike = None) -> list[Dataset]:
    """The current version of every dataset, newest first."""
    client = client_for(client)
    return [get_dataset(row.id, client=client) for row in store_of(client).datasets()]


def delete_dataset(
    dataset: Dataset | str, *, force: bool = False, client: ClientLike = None
) -> None:
    """Delete a dataset with all its versions. One that has experiments needs `force=True`."""
    client = client_for(client, dataset)
    row, store = find_dataset(client, dataset), store_of(client)
    if not force and (experiments := store.experiments(dataset_id=row.id)):
        names = ", ".join(repr(record.name) for record in experiments[:10])
        raise UsageError(
            f"Deleting {row.name!r} would also delete its experiments ({names}), "
            f"{len(experiments):,} in all. Delete those first, or pass force=True."
        )
    store.delete_dataset(row.id)


def import_source(
    client: Client, draft: VersionDraft, source: Any, options: SourceOptions
) -> Dataset:
    version = store_of(client).put_version(draft, examples_of(source, options))
    return get_dataset(version.dataset_id, version=version.id, client=client)


def examples_of(source: Any, options: SourceOptions) -> Iterator[ExampleRow]:
    def announce(layout: Layout) -> None:
        if options.input_keys is not None or layout.shape == "export":
            return
        message = f"Columns were given these roles. {layout}."
        if layout.shape == "plain" and not options.output_keys and layout.input.columns[1:]:
            hint = (
                "The task will see every input column: to keep an answer from it, pass output_keys."
            )
            logging.getLogger("evalbook").warning("%s %s", message, hint)
        else:
            logging.getLogger("evalbook").info("%s", message)

    return read_examples(source, options, announce)


def find_dataset(client: Client, dataset: object) -> DatasetRow:
    reference = selection_of(dataset).dataset_id if isinstance(dataset, Dataset) else dataset
    if not isinstance(reference, str):
        raise UsageError(f"A dataset is given as its object, id or name, not as {dataset!r}.")
    store = store_of(client)
    if found := store.datasets(storable(reference)):
        return next((row for row in found if row.id == reference), found[0])
    raise NotFoundError(
        f"There is no dataset {reference!r} in {location_of(client)}. "
        f"{suggest(reference, (row.name for row in store.datasets()))}"
    )


def read_name(name: object, noun: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(
            f"The {noun}'s name must be text that is not empty, not {words.brief(repr(name))}."
        )
    return storable(name)


def _known_splits(row: DatasetRow, version: VersionRow, splits: Sequence[str]) -> list[str]:
    known = sorted({name for names in version.split_counts for name in decode(names)})
    chosen = [splits] if isinstance(splits, str) else list(splits)
    for name in chosen:
        if name not in known:
            raise NotFoundError(
                f"The dataset {row.name!r} has no split {name!r}. {suggest(str(name), known)}"
            )
    return chosen
