"""A handle on one version of a dataset."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from evalbook.api.client import Client, store_of
from evalbook.errors import require_extra
from evalbook.records import Example
from evalbook.rows.datasets import DatasetRow, Selection, VersionRow
from evalbook.store.paging import by_position

if TYPE_CHECKING:
    import pandas


class Dataset:
    """One version of a dataset, or a part of one. Its examples are read page by page."""

    def __init__(
        self, client: Client, row: DatasetRow, version: VersionRow, selection: Selection
    ) -> None:
        self._client, self._version, self._selection = client, version, selection
        self.id, self.name, self.description = row.id, row.name, row.description
        self.version_id = version.id

    def __len__(self) -> int:
        selection, version = self._selection, self._version
        if selection.ids is not None:
            return len(selection.ids)
        if selection.splits is not None:
            return sum(
                version.split_counts[each] for each in version.split_values(selection.splits)
            )
        return version.size

    def __iter__(self) -> Iterator[Example]:
        for row in by_position(store_of(self._client).examples, self._selection):
            yield row.to_example()

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}, version {self.version_id}, {len(self):,} examples>"

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each example."""
        require_extra("pandas", "to_pandas()", "pandas")
        import pandas

        return pandas.DataFrame(map(dict, self))


def selection_of(dataset: Dataset) -> Selection:
    return dataset._selection
