"""Imports, edits, differences and samples of datasets, and a warning when an edit is undone."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from evalbook import words
from evalbook.arguments import require_count, require_seed
from evalbook.datasets.edits import Additions, corrected
from evalbook.datasets.examples import Announce, read_examples
from evalbook.datasets.shapes import DatasetShape
from evalbook.errors import NotFoundError, UsageError
from evalbook.files.options import SourceOptions
from evalbook.files.reading import Counting, log
from evalbook.records import Example
from evalbook.rows.clock import to_datetime
from evalbook.rows.datasets import (
    EDIT,
    IMPORT,
    DatasetRow,
    ExampleOutline,
    ExampleRow,
    HistoryRow,
    Selection,
    VersionRow,
    sample_rank,
)
from evalbook.store.paging import by_position, chunks, examples_by_id
from evalbook.store.protocol import Conflict, Store, VersionDraft
from evalbook.values import canonical, storable

_MAX_EDITS_NAMED = 5
_PRESENCE = "presence"


@dataclass(frozen=True, slots=True)
class DatasetDiff:
    """The ids of the examples in which two datasets differ, each list in dataset order."""

    added: list[str]
    changed: list[str]
    removed: list[str]


def put(
    store: Store,
    draft: VersionDraft,
    source: Any,
    options: SourceOptions,
    announce: Announce | None,
    counting: Counting,
) -> VersionRow:
    draft = replace(draft, import_options=options.to_json())
    read = read_examples(source, options, announce)
    with _warning_of_undoing(store, draft), counting("Importing", read, None) as examples:
        return store.put_version(draft, examples)


def add(
    store: Store,
    dataset: DatasetRow,
    source: Any,
    options: SourceOptions,
    announce: Announce | None,
    counting: Counting,
) -> VersionRow:
    current = Selection(dataset.id, dataset.version_id)
    imported = SourceOptions.from_json(dataset.import_options) if dataset.import_options else None
    stored = by_position(store.examples, current)
    shape = DatasetShape(by_position(store.examples, current))
    read = read_examples(source, options, announce, stored, imported, shape)
    with Additions() as additions:
        with counting("Importing", read, None) as examples:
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
        shown = words.first_few(words.brief(repr(each)) for each in unknown)
        raise NotFoundError(
            f"The current version of {dataset.name!r} has no example {shown}. {outcome}"
        )
    return ids


def _read_ids(given: object) -> Iterator[str]:
    lone = isinstance(given, str | Example) or not isinstance(given, Iterable)
    items: Any = [given] if lone else given
    for item in items:
        if not isinstance(item, str | Integral | Example):
            raise UsageError(f"An example is given as its object or id, not as {item!r}.")
        yield storable(item.id if isinstance(item, Example) else str(item))


@contextmanager
def _warning_of_undoing(store: Store, draft: VersionDraft) -> Iterator[None]:
    """Around the storing of `draft`. A dataset that follows a file has no edits to lose."""
    found = store.datasets(draft.name) if draft.name and not draft.followed_file else []
    dataset = next((each for each in found if each.name == draft.name), None)
    known = len(store.history(dataset.id)) if dataset else 0
    yield
    if dataset:
        history = store.history(dataset.id)
        for at, step in enumerate(history[: len(history) - known]):
            if step.kind == IMPORT:
                edits = itertools.takewhile(lambda each: each.kind == EDIT, history[at + 1 :])
                _warn(store, dataset.name, step, list(edits))


def _warn(store: Store, name: str, step: HistoryRow, edits: list[HistoryRow]) -> None:
    numbers = {each.id: each.number for each in store.versions(step.dataset_id)}
    old, new = numbers[step.old_version_id], numbers[step.new_version_id]
    said = [f"goes back from v{old} to v{new}"] if new < old else []
    if undone := _undone(store, step, edits) if edits else {}:
        shown = itertools.islice(undone.items(), _MAX_EDITS_NAMED)
        named = [_name_edit(store, edits, part, ids) for part, ids in shown]
        if len(undone) > len(named):
            named.append("and more")
        said.append(f"undoes {'; '.join(named)}")
    elif said and (ids := _differing(store, step, step.old_version_id, step.new_version_id)):
        said.append(f"changes {_listed(ids)}")
    if said:
        log.warning(
            f"This import of {name!r} {', and '.join(said)}. If that is not meant, bring the "
            f"source up to date from the version {step.old_version_id}, which is still stored."
        )


def _undone(store: Store, step: HistoryRow, edits: list[HistoryRow]) -> dict[str, list[str]]:
    """For each part, the examples in which it was edited, and which the import has otherwise."""
    versions = edits[-1].old_version_id, step.old_version_id, step.new_version_id
    undone = defaultdict(list)
    for ids in chunks(_differing(store, step, *versions[:2])):
        first, edited, imported = (
            examples_by_id(store, Selection(step.dataset_id, each), ids) for each in versions
        )
        for each in ids:
            made = _changes(first.get(each), edited.get(each))
            lost = _changes(edited.get(each), imported.get(each))
            if each not in first:
                made += lost  # All of an added example is the edit's.
            for part in dict.fromkeys(made):
                if part in lost or _PRESENCE in lost:
                    undone[part].append(each)
    return undone


def _differing(store: Store, step: HistoryRow, *versions: str) -> list[str]:
    found = diff(*(by_position(store.outlines, Selection(step.dataset_id, v)) for v in versions))
    return [*found.changed, *found.added, *found.removed]


def _changes(old: ExampleRow | None, new: ExampleRow | None) -> list[str]:
    """The parts in which two states of an example differ."""
    if old is None or new is None:
        return [_PRESENCE] if old or new else []
    first, last = old.to_example(), new.to_example()
    titles = {"input": "input", "output": "expected value", "metadata": "metadata"}
    return [
        *(title for key, title in titles.items() if canonical(first[key]) != canonical(last[key])),
        *(f"split {words.brief(repr(name))}" for name in sorted({*first.splits} ^ {*last.splits})),
    ]


def _name_edit(store: Store, edits: list[HistoryRow], part: str, ids: list[str]) -> str:
    """With who last made it in the first of these examples, and when."""

    def state(version_id: str) -> ExampleRow | None:
        selection = Selection(edits[0].dataset_id, version_id)
        return examples_by_id(store, selection, ids[:1]).get(ids[0])

    for edit in edits:
        new = state(edit.new_version_id)
        if {part, _PRESENCE} & {*_changes(state(edit.old_version_id), new)}:
            break
    what = f"edit to the {part}" if part != _PRESENCE else "addition" if new else "removal"
    by = f"by {words.brief(edit.created_by)}, " if edit.created_by else ""
    when = f"{to_datetime(edit.created_at):%F %R} UTC"
    which = "the first " if len(ids) > 1 else ""
    return f"the {what} of {_listed(ids)} ({which}{by}on {when})"


def _listed(ids: list[str]) -> str:
    return words.listed((words.brief(repr(each)) for each in ids), 3)
