"""Datasets: the handle on one version, and the functions that create, find and delete them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from evalbook import words
from evalbook.api.client import Client, ClientLike, client_for, location_of, store_of
from evalbook.arguments import read_name
from evalbook.datasets import curation
from evalbook.datasets.curation import DatasetDiff
from evalbook.datasets.examples import Announce
from evalbook.errors import NotFoundError, UsageError, require_extra, suggest
from evalbook.exporting import export_dataset
from evalbook.files.options import Source, SourceOptions
from evalbook.records import Example
from evalbook.report.progress import counting
from evalbook.rows.datasets import DatasetRow, ExampleOutline, Selection, VersionRow
from evalbook.rows.experiments import spelt
from evalbook.store.paging import by_position
from evalbook.store.protocol import VersionDraft
from evalbook.values import decode, storable

if TYPE_CHECKING:
    import pandas


class Dataset:
    """One version of a dataset, or a part of one. Its examples are read page by page.

    >>> letters = create_dataset("letters", [{"id": each, "input": each} for each in "abc"])
    >>> len(letters.sample(2)), len(letters.to_pandas())
    (2, 3)
    >>> letters.diff(letters.remove_examples(["b"]))
    DatasetDiff(added=[], changed=[], removed=['b'])
    >>> letters.versions()[0].export("letters.jsonl")
    """

    def __init__(
        self, client: Client, row: DatasetRow, version: VersionRow, selection: Selection
    ) -> None:
        self._client, self._row, self._version, self._selection = client, row, version, selection
        self.id, self.name, self.description = row.id, row.name, row.description or None
        self.version_id = version.id

    def __len__(self) -> int:
        ids = self._selection.ids
        return self._version.size_of(self._selection.splits) if ids is None else len(ids)

    def __iter__(self) -> Iterator[Example]:
        for row in by_position(store_of(self._client).examples, self._selection):
            yield row.to_example()

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}, version {self.version_id}, {len(self):,} examples>"

    def add_examples(
        self,
        source: Source,
        *,
        input_keys: Sequence[str] | None = None,
        output_keys: Sequence[str] | None = None,
        metadata_keys: Sequence[str] | None = None,
        id_key: str | None = None,
        split_key: str | None = None,
        json_keys: Sequence[str] | None = None,
        attachment_keys: Sequence[str] | None = None,
        attachment_root: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        columns: Sequence[str] | None = None,
        sheet: str | None = None,
        records_key: str | None = None,
    ) -> "Dataset":
        """Add a source's examples to the dataset's current version, and return the new one.

        An example with an id replaces the one of that id. One without is added, unless the same
        content is there already. Without roles, the dataset's own columns keep theirs.
        Where the dataset has dicts of one key, a bare value goes under that key. An example of
        another shape is refused.

        Args:
            source: A file's path, a data frame, or an iterable of dicts, `Example`s or `Trace`s.
            input_keys: The columns that the task gets.
            output_keys: The columns of the expected value.
            metadata_keys: The columns that results can be sliced by.
            id_key: The column of ids. By default `id`, or else an id is made from the input.
            split_key: The column that names each example's split.
            json_keys: The columns whose cells are JSON text.
            attachment_keys: The columns whose cells are paths of files, to become `Attachment`s.
            attachment_root: The folder that those files must lie in. By default, the source's.
            encoding: Of a text file, if not UTF-8.
            delimiter: Of a CSV file, if not a comma, semicolon or tab.
            columns: The names, for a table with no header.
            sheet: Of a workbook with several.
            records_key: The key that holds the rows, in JSON or YAML.

        >>> sums = create_dataset("added", [{"input": "2 + 2", "expected": "4"}])
        >>> len(sums.add_examples([{"input": "3 + 3", "expected": "6"}])), len(sums)
        (2, 1)
        """
        options = SourceOptions.among(locals())
        return add_source(self, source, options)

    def update_example(
        self,
        id: str | Example,
        *,
        input: Any = ...,
        output: Any = ...,
        metadata: Mapping[str, Any] | EllipsisType = ...,
        splits: Sequence[str] | EllipsisType = ...,
    ) -> "Dataset":
        """Correct one example of the current version, and return the new version.

        A field that is given is replaced whole. The others stay, and so do the id and the place.

        Args:
            id: The example, or its id.
            input: What the task gets.
            output: The expected value. `None` removes it.
            metadata: What results can be sliced by.
            splits: The names of all the splits that it is in.

        >>> sums = create_dataset("corrected", [{"id": "a", "input": "2 + 2", "expected": "5"}])
        >>> [example.output for example in sums.update_example("a", output="4")]
        ['4']
        """
        fields = {"input": input, "output": output, "metadata": metadata, "splits": splits}
        given = {name: value for name, value in fields.items() if value is not ...}
        row = dataset_row(self._client, self.id)
        return whole(self._client, row, curation.update(store_of(self._client), row, id, given))

    def remove_examples(self, ids: Iterable[str | Example] | str) -> "Dataset":
        """Remove the examples with these `ids` from the current version, and return the new one."""
        row = dataset_row(self._client, self.id)
        return whole(self._client, row, curation.remove(store_of(self._client), row, ids))

    def add_split(self, name: str, ids: Iterable[str | Example] | str) -> "Dataset":
        """Put examples of the current version in a split, and return the new version.

        Args:
            name: The split's name. If it exists, the examples join it.
            ids: The examples, such as a finding's `example_ids`. They keep their other splits.

        >>> letters = create_dataset("split", [{"id": each, "input": each} for each in "abc"])
        >>> len(get_dataset(letters.add_split("hard", ["a", "c"]), splits=["hard"]))
        2
        """
        row, name = dataset_row(self._client, self.id), read_name(name, "split")
        return whole(self._client, row, curation.add_split(store_of(self._client), row, name, ids))

    def versions(self) -> list["Dataset"]:
        """Every version of the dataset, newest first."""
        row = dataset_row(self._client, self.id)
        return [whole(self._client, row, each) for each in store_of(self._client).versions(row.id)]

    def diff(self, other: "Dataset | str") -> DatasetDiff:
        """What happened on the way from this to `other`: a version's id, or any dataset."""
        return curation.diff(self._outlines(), self._find(other)._outlines())

    def sample(self, n: int, seed: int = 0) -> "Dataset":
        """`n` examples, drawn at random by `seed`, or all if there are no more, in order."""
        selection = curation.sample(store_of(self._client), self._selection, n, seed)
        return Dataset(self._client, self._row, self._version, selection)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write to `path` as `.jsonl`, `.json`, `.csv` or `.parquet`, which imports as it was."""
        export_dataset(store_of(self._client), self._selection, path, len(self), counting)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each example."""
        require_extra("pandas", "to_pandas()", "pandas")
        import pandas

        # Otherwise whole numbers would turn to floats beside a None.
        frame = pandas.DataFrame(map(dict, self), columns=list(Example(input=None)), dtype=object)
        return frame.astype({"id": str, "updated_at": "datetime64[us, UTC]"})

    def _outlines(self) -> Iterator[ExampleOutline]:
        return by_position(store_of(self._client).outlines, self._selection)

    def _find(self, other: object) -> "Dataset":
        if isinstance(other, Dataset):
            return other
        versions = {each.version_id: each for each in self.versions()}
        if isinstance(other, str) and other in versions:
            return versions[other]
        try:
            row = dataset_row(self._client, other)
        except NotFoundError as error:
            raise NotFoundError(f"{self.name!r} has no version {other!r}. {error}") from None
        return whole(self._client, row, find_version(self._client, row, None))


def create_dataset(
    name: str,
    source: Source,
    *,
    input_keys: Sequence[str] | None = None,
    output_keys: Sequence[str] | None = None,
    metadata_keys: Sequence[str] | None = None,
    id_key: str | None = None,
    split_key: str | None = None,
    json_keys: Sequence[str] | None = None,
    attachment_keys: Sequence[str] | None = None,
    attachment_root: str | os.PathLike[str] | None = None,
    description: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    records_key: str | None = None,
    client: ClientLike = None,
) -> Dataset:
    """Make the dataset of this name equal to a source.

    The same content gives the same version, so a script can call this on every run. It warns if
    that undoes an edit, or goes back to an older version.

    Args:
        name: The dataset's name.
        source: A file's path, a data frame, or an iterable of dicts, `Example`s or `Trace`s.
        input_keys: The columns that the task gets.
        output_keys: The columns of the expected value.
        metadata_keys: The columns that results can be sliced by.
        id_key: The column of ids. By default `id`, or else an id is made from the input.
        split_key: The column that names each example's split.
        json_keys: The columns whose cells are JSON text.
        attachment_keys: The columns whose cells are paths of files, to become `Attachment`s.
        attachment_root: The folder that those files must lie in. By default, the source's.
        description: What the dataset is for.
        encoding: Of a text file, if not UTF-8.
        delimiter: Of a CSV file, if not a comma, semicolon or tab.
        columns: The names, for a table with no header.
        sheet: Of a workbook with several.
        records_key: The key that holds the rows, in JSON or YAML.
        client: The store, if not the default.

    >>> len(create_dataset("sums", [{"input": "2 + 2", "expected": "4"}]))
    1
    """
    options = SourceOptions.among(locals())
    return import_source(client_for(client), draft_of(name, description), source, options)


def get_dataset(
    dataset: Dataset | str,
    *,
    version: str | None = None,
    splits: Sequence[str] | None = None,
    client: ClientLike = None,
) -> Dataset:
    """A dataset's current version or an older one, whole or in part.

    Args:
        dataset: Its object, id or name.
        version: A version's id, or its number as the pages show it, such as `"v2"`.
        splits: Keeps only the examples in any of these.
        client: The store, if not the default.

    >>> _ = create_dataset("sums", [{"input": "2 + 2", "expected": "4"}])
    >>> [example.output for example in get_dataset("sums")]
    ['4']
    """
    client = client_for(client, dataset)
    row = find_dataset(client, dataset)
    found = find_version(client, row, version)
    chosen = None if splits is None else _known_splits(row, found, splits)
    return Dataset(client, row, found, Selection(row.id, found.id, chosen))


def list_datasets(*, client: ClientLike = None) -> list[Dataset]:
    """The current version of every dataset in the store `client`, newest first.

    >>> list_datasets(client="empty.db")
    []
    """
    client = client_for(client)
    return [get_dataset(row.id, client=client) for row in store_of(client).datasets()]


def delete_dataset(
    dataset: Dataset | str, *, force: bool = False, client: ClientLike = None
) -> None:
    """Delete a dataset with all its versions.

    Args:
        dataset: Its object, id or name.
        force: Also delete its experiments, tagged or not. Otherwise any is a refusal.
        client: The store, if not the default.

    >>> delete_dataset(create_dataset("draft", [{"input": "a"}]))
    """
    client = client_for(client, dataset)
    row, store = find_dataset(client, dataset), store_of(client)
    if not force and (experiments := store.experiments(dataset_id=row.id)):
        experiments.sort(key=lambda record: not record.tags)
        names = ", ".join(f"{each.name!r} {spelt(each.tags)}".strip() for each in experiments[:10])
        raise UsageError(
            f"Deleting {row.name!r} would also delete its experiments ({names}), "
            f"{len(experiments):,} in all. Delete those first, or pass force=True."
        )
    store.delete_dataset(row.id)


def whole(client: Client, row: DatasetRow, version: VersionRow) -> Dataset:
    return Dataset(client, row, version, Selection(row.id, version.id))


def add_source(
    dataset: Dataset, source: Source, options: SourceOptions, announce: Announce | None = None
) -> Dataset:
    client = dataset._client
    row = dataset_row(client, dataset.id)
    version = curation.add(store_of(client), row, source, options, announce, counting)
    return whole(client, row, version)


def dataset_row(client: Client, reference: object) -> DatasetRow:
    if not isinstance(reference, str):
        raise UsageError(f"A dataset is given as its object, id or name, not as {reference!r}.")
    store = store_of(client)
    if found := store.datasets(storable(reference)):
        return next((row for row in found if row.id == reference), found[0])
    raise NotFoundError(
        f"There is no dataset {reference!r} in {location_of(client)}. "
        f"{suggest(reference, (row.name for row in store.datasets()))}"
    )


def find_version(client: Client, row: DatasetRow, version: str | None) -> VersionRow:
    versions = {each.id: each for each in store_of(client).versions(row.id)}
    version_id = row.version_id if version is None else str(version)
    versions = {f"v{each.number}": each for each in versions.values()} | versions
    if version_id not in versions:
        raise NotFoundError(
            f"The dataset {row.name!r} has no version {version!r}. {suggest(version_id, versions)}"
        )
    return versions[version_id]


def selection_of(dataset: Dataset) -> Selection:
    return dataset._selection


def version_of(dataset: Dataset) -> VersionRow:
    return dataset._version


def draft_of(name: str, description: str | None) -> VersionDraft:
    if not isinstance(description, str | None):
        raise UsageError(f"description= takes text, not {words.brief(repr(description))}.")
    return VersionDraft(read_name(name, "dataset"), description and storable(description))


def import_source(
    client: Client,
    draft: VersionDraft,
    source: Source,
    options: SourceOptions,
    announce: Announce | None = None,
) -> Dataset:
    version = curation.put(store_of(client), draft, source, options, announce, counting)
    return get_dataset(version.dataset_id, version=version.id, client=client)


def find_dataset(client: Client, dataset: object) -> DatasetRow:
    reference = selection_of(dataset).dataset_id if isinstance(dataset, Dataset) else dataset
    return dataset_row(client, reference)


def split_sizes(version: VersionRow) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for names, count in version.split_counts.items():
        sizes.update(dict.fromkeys(decode(names), count))
    return dict(sorted(sizes.items()))


def _known_splits(row: DatasetRow, version: VersionRow, splits: Any) -> list[str]:
    known = split_sizes(version)
    chosen = [splits] if isinstance(splits, str) or not isinstance(splits, Iterable) else [*splits]
    for name in chosen:
        if not isinstance(name, str):
            raise UsageError(f"splits= takes the names of splits, as text, not {name!r}.")
        if name not in known:
            raise NotFoundError(
                f"The dataset {row.name!r} has no split {name!r}. {suggest(name, known)}"
            )
    return chosen
