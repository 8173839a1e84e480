"""Edits, differences and samples of datasets."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from evalbook.api.transfer import Announce, importing
from evalbook.engine.options import require_count
from evalbook.errors import NotFoundError, UsageError
from evalbook.jsonable import storable
from evalbook.records import Example
from evalbook.report import words
from evalbook.rows.datasets import (
    DatasetRow,
    ExampleOutline,
    ExampleRow,
    Selection,
    VersionRow,
    sample_rank,
)
from evalbook.sources.additions import Additions
from evalbook.sources.corrections import corrected
from evalbook.sources.options import SourceOptions
from evalbook.store.paging import by_position
from evalbook.store.protocol import Conflict, Store

_MAX_IDS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class DatasetDiff:
    """The ids of the examples in which two datasets differ, each list in dataset order."""

    added: list[str]
    changed: list[str]
    removed: list[str]


def add(
    store: Store,
    dataset: DatasetRow,
    source: Any,
    options: SourceOptions,
    announce: Announce | None,
) -> VersionRow:
    current = Selection(dataset.id, dataset.version_id)
    imported = SourceOptions.from_json(dataset.import_options) if dataset.import_options else None
    stored = by_position(store.examples, current)
    with closing(Additions()) as additions:
        with importing(source, options, announce, stored, imported) as examples:
            version = store.edit_dataset(dataset.id, additions.noted(examples), [])
        additions.warn(by_position(store.examples, current))
    return version


def remove(store: Store, dataset: DatasetRow, given: object) -> VersionRow:
    ids = _known_ids(store, dataset, given, "Nothing was removed.")
    version = next(each for each in store.versions(dataset.id) if each.id == dataset.version_id)
    if len(ids) == version.size:
        raise UsageError(
            f"That would remove every example of {dataset.name!r}. Delete the dataset instead."
        )
    return store.edit_dataset(dataset.id, [], ids)


def add_split(store: Store, dataset: DatasetRow, name: str, given: object) -> VersionRow:
    if not (ids := list(_read_ids(given))):
        raise UsageError(f"The split {name!r} would be empty. Give the ids of its examples.")

    def join(example: Example) -> ExampleRow:
        return ExampleRow.of(replace(example, splits=[*example.splits, name]))

    return _change(store, dataset, ids, join, "No split was added.")


def update(store: Store, dataset: DatasetRow, given: object, fields: dict[str, Any]) -> VersionRow:
    if len(ids := list(_read_ids(given))) != 1:
        raise UsageError("update_example takes one example, as its object or id.")
    if not fields:
        raise UsageError("There is nothing to change. Pass input, output, metadata or splits.")
    return _change(
        store, dataset, ids, lambda each: corrected(each, fields), "Nothing was changed."
    )


def _change(
    store: Store,
    dataset: DatasetRow,
    given: list[str],
    change: Callable[[Example], ExampleRow],
    outcome: str,
) -> VersionRow:
    """Starts again if somebody changes one of these examples meanwhile, so both edits are kept."""
    while True:
        ids = _known_ids(store, dataset, given, outcome)
        rows = by_position(store.examples, Selection(dataset.id, dataset.version_id, ids=ids))
        changed = (change(row.to_example()) for row in rows)
        try:
            return store.edit_dataset(dataset.id, changed, [], dataset.version_id)
        except Conflict:
            dataset = next(iter(store.datasets(dataset.id)), dataset)


def diff(before: Iterable[ExampleOutline], after: Iterable[ExampleOutline]) -> DatasetDiff:
    digests = {outline.id: outline.digest for outline in before}
    added, changed = [], []
    for outline in after:
        digest = digests.pop(outline.id, None)
        if digest is None:
            added.append(outline.id)
        elif digest != outline.digest:
            changed.append(outline.id)
    return DatasetDiff(added, changed, list(digests))


def sample(store: Store, selection: Selection, n: int, seed: int) -> Selection:
    require_count("n", n, least=1)
    require_seed(seed)
    ranked = (
        (sample_rank(seed, outline.id), outline.position, outline.id)
        for outline in by_position(store.outlines, selection)
    )
    chosen = sorted(each[1:] for each in heapq.nsmallest(int(n), ranked))
    return replace(selection, ids=[example_id for _, example_id in chosen], seed=int(seed))


def _known_ids(store: Store, dataset: DatasetRow, given: object, outcome: str) -> list[str]:
    ids = list(dict.fromkeys(_read_ids(given)))
    current = Selection(dataset.id, dataset.version_id, ids=ids)
    known = {outline.id for outline in by_position(store.outlines, current)}
    if unknown := [each for each in ids if each not in known]:
        shown = ", ".join(words.brief(repr(each)) for each in unknown[:_MAX_IDS_SHOWN])
        raise NotFoundError(
            f"The current version of {dataset.name!r} has no example {shown}"
            f"{', …' if unknown[_MAX_IDS_SHOWN:] else ''}. {outcome}"
        )
    return ids


def require_seed(seed: object) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise UsageError(f"seed takes a whole number, not {seed!r}.")


def _read_ids(given: object) -> Iterator[str]:
    lone = isinstance(given, str | Example) or not isinstance(given, Iterable)
    items: Any = [given] if lone else given
    for item in items:
        if not isinstance(item, str | Integral | Example):
            raise UsageError(f"An example is given as its object or id, not as {item!r}.")
        yield storable(item.id if isinstance(item, Example) else str(item))
