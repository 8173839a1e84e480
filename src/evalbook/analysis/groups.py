"""Groups examples into slices or clusters, by what `by=` or `cluster=` names."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import cachetools
import numpy as np

from evalbook.analysis.results import Indices
from evalbook.binding.signature import name_of
from evalbook.errors import UsageError, suggest
from evalbook.records import Example
from evalbook.rows.datasets import ExampleOutline, ExampleRow, Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.paging import by_position
from evalbook.store.protocol import Store
from evalbook.values import Json, canonical, decode, described, to_json

Key: TypeAlias = str | Callable[[Example], object]
"""A metadata key, a path such as `"input.language"`, or a function of the example."""

_ROOTS = {
    "input": "input",
    "expected": "output",
    "output": "output",
    "metadata": "metadata",
    "splits": "splits",
}
_ABSENT = object()

SliceName: TypeAlias = str | int | float | bool
Cluster: TypeAlias = Key | Literal[False] | None
"""`None` takes what the experiments declared, and `False` takes every example as independent."""

NO_VALUE = "(none)"
MAX_SLICES = 1000

_NOTHING = ("null", "{}", '""')
# What a task sees of an example under each name, beside the expected value.
_SEEN: dict[str, Callable[[ExampleRow], str]] = {
    "input": lambda row: row.pairing if row.input not in _NOTHING else "null",
    "metadata": lambda row: canonical(decode(row.metadata)),
    "dataset_row": lambda row: canonical(row.dataset_row()),
}


class Part(NamedTuple):
    """Some of an experiment's examples."""

    store: Store
    selection: Selection
    rows: Sequence[ExampleOutline]


def title_of(key: Key | None) -> str | None:
    return key if key is None or isinstance(key, str) else name_of(key)


def values_of(option: str, key: object, *sides: Part) -> list[Json]:
    """Each example's value, from the first side that has one. The sides' rows correspond."""
    if callable(key):
        return _called(option, key, sides[0])
    if not isinstance(key, str):
        raise UsageError(
            f"{option} must be one metadata key, a path such as 'input.language', or a function "
            f"of the example, not {key!r}."
        )
    if not sides[0].rows:
        return []
    known: set[str] = set()
    for read in (_from_metadata, _from_path):
        for parts in (sides, _newest(sides)):
            columns = [column for part in parts if (column := read(key, part, known))]
            if columns:
                rows = zip(*columns, strict=True)
                return [next((each for each in row if each is not None), None) for row in rows]
    raise UsageError(
        f"{option}={key!r} is not a metadata key of these examples, nor a path in them. "
        f"{suggest(key, sorted(known | {'expected'}))}"
    )


def _called(option: str, function: Callable[[Example], object], part: Part) -> list[Json]:
    values = {}
    for row in _examples(part):
        try:
            values[row.id] = to_json(function(row.to_example()), "its result")
        except Exception as error:
            raise UsageError(
                f"{option}={name_of(function)} failed on the example {row.id!r}, with "
                f"{type(error).__name__}: {error}. It gets an Example, and returns a plain value."
            ) from error
    return [values[row.id] for row in part.rows]


def _from_metadata(key: str, part: Part, known: set[str]) -> list[Json] | None:
    """`None` if no example has the key. The keys that they do have are added to `known`."""
    found = {}
    for text in {row.metadata for row in part.rows}:
        known.update(metadata := decode(text))
        found[text] = _follow(metadata, key)
    return _column([found[row.metadata] for row in part.rows])


def _from_path(key: str, part: Part, known: set[str]) -> list[Json] | None:
    root, _, path = key.partition(".")
    if root not in _ROOTS:
        return None
    found: dict[str, Json] = {}
    for row in _examples(part):
        value = decode(getattr(row, _ROOTS[root]))
        if isinstance(value, dict) and not found:
            known.update(f"{root}.{each}" for each in value)
        if root == "splits" and not path:
            value = ", ".join(value) or _ABSENT
        elif isinstance(value, dict) and len(value) == 1 and not path:
            (value,) = value.values()
        found[row.id] = _follow(value, path) if path else value
    return _column([found.get(row.id, _ABSENT) for row in part.rows])


def _column(values: list[Json]) -> list[Json] | None:
    if all(each is _ABSENT for each in values):
        return None
    return [None if each is _ABSENT else each for each in values]


def _follow(value: Json, path: str) -> Json:
    """A key may hold dots itself. In a list, a number is an index."""
    first, dot, rest = path.partition(".")
    if isinstance(value, list):
        indexed = enumerate(value)
        value = {str(index): each for at, each in indexed for index in (at, at - len(value))}
    if not isinstance(value, dict):
        return _ABSENT
    if path in value:
        return value[path]
    return _follow(value[first], rest) if dot and first in value else _ABSENT


def _examples(part: Part) -> Iterator[ExampleRow]:
    wanted = {row.id for row in part.rows}
    return (row for row in by_position(part.store.examples, part.selection) if row.id in wanted)


def _newest(sides: Sequence[Part]) -> Iterator[Part]:
    """The same examples in each dataset's newest version, where that is another."""
    seen = {(side.selection.dataset_id, side.selection.version_id) for side in sides}
    for store, selection, rows in sides:
        for dataset in store.datasets(selection.dataset_id):
            if dataset.id == selection.dataset_id and (dataset.id, dataset.version_id) not in seen:
                seen.add((dataset.id, dataset.version_id))
                newest = Selection(dataset.id, dataset.version_id)
                found = {each.id: each for each in by_position(store.outlines, newest)}
                now = [found.get(row.id) or row._replace(metadata="{}") for row in rows]
                yield Part(store, newest, now)


class Outlines:
    """An experiment's examples by ordinal, read only if they are needed."""

    def __init__(self, store: Store, record: ExperimentRecord) -> None:
        self.store, self.record, self.selection = store, record, record.selection

    @cached_property
    def rows(self) -> list[ExampleOutline]:
        return list(by_position(self.store.outlines, self.selection))

    def for_experiment(self, record: ExperimentRecord) -> "Outlines":
        """Another's in the same store. Examples that have been read are not read again."""
        other = Outlines(self.store, record)
        if other.selection == self.selection and "rows" in vars(self):
            other.rows = self.rows
        return other

    def part(self, ordinals: Indices) -> Part:
        return Part(self.store, self.selection, [self.rows[at] for at in ordinals.tolist()])


def slices_of(values: list[Json]) -> dict[SliceName, Indices]:
    """The examples of each value, in the values' order."""
    members: dict[SliceName | None, list[int]] = defaultdict(list)
    for index, name in enumerate(names_of(values)):
        members[name].append(index)
    if len(members) > MAX_SLICES:
        raise UsageError(
            f"by= would make {len(members):,} slices, and the limit is {MAX_SLICES:,}. "
            "Name something with fewer values."
        )
    slices = {name: members[name] for name in sorted(each for each in members if each is not None)}
    if None in members:
        slices[NO_VALUE] = sorted(slices.get(NO_VALUE, []) + members[None])
    return {name: np.array(indices) for name, indices in slices.items()}


def clusters_among(sides: Sequence[tuple[Outlines, Indices]], cluster: Cluster) -> Indices | None:
    """For each example, the index of its cluster's first. `None` if all are independent.

    The sides' ordinals correspond. Copies of an example join whatever else groups it.
    """
    declared = dict.fromkeys(each.record.cluster for each, _ in sides)
    keys = [each for each in declared if each] if cluster is None else [cluster]
    if cluster is False or (not keys and False in declared):
        return None
    distinct = {repr(each.selection): (each, at) for each, at in sides if keys}
    parts = [each.part(at) for each, at in distinct.values()]
    groupings = [numbered(names_of(values_of("cluster", key, *parts))) for key in keys]
    if (copies := _copies_among(sides)) is not None:
        groupings.append(copies)
    return joined(groupings) if groupings else None


def own_clusters(outlines: Outlines, cluster: Cluster = None) -> Indices | None:
    """Of one experiment's examples."""
    return clusters_among([(outlines, np.arange(outlines.record.example_count))], cluster)


def numbered(names: Iterable[object]) -> Indices:
    """An example without a name is a cluster of its own."""
    first: dict[object, int] = {}
    numbers = (at if name is None else first.setdefault(name, at) for at, name in enumerate(names))
    return np.fromiter(numbers, np.intp)


def joined(groupings: list[Indices]) -> Indices | None:
    """Examples that any grouping puts together, directly or through others, are one cluster."""
    alone = np.arange(groupings[0].size)
    found, before = alone, None
    while before is None or (found != before).any():
        before = found
        for numbers in groupings:
            lowest = alone.copy()
            np.minimum.at(lowest, numbers, found)
            found = found[lowest[numbers]]
    return None if (found == alone).all() else found


def _copies_among(sides: Sequence[tuple[Outlines, Indices]]) -> Indices | None:
    """Copies have one expected value, and no side's task can tell them apart."""
    columns = []
    for each, ordinals in sides:
        record = each.record
        reads = ["input"] if record.imported and record.task.reads is None else record.task.reads
        if reads is None or "example" in reads:  # An example shows its id.
            return None
        if names := tuple(name for name in _SEEN if name in reads):
            if (numbers := _copies_in(each.store, each.selection, names)) is None:
                return None
            columns.append(numbers[ordinals].tolist())
    return numbered(zip(*columns, strict=True)) if columns else None


@cachetools.cached(
    cachetools.LRUCache(16),
    # A version's id is a hash of its content, so the store does not matter.
    key=lambda store, selection, names: (hash(repr(selection)), names),
    lock=threading.Lock(),
)
def _copies_in(store: Store, selection: Selection, names: tuple[str, ...]) -> Indices | None:
    if "input" in names:  # Outlines are quick to read, and usually show that there are none.
        outlines = by_position(store.outlines, selection)
        hashes = np.sort(np.fromiter((int(each.pairing, 16) for each in outlines), np.uint64))
        if (hashes[1:] != hashes[:-1]).all():
            return None

    def seen(row: ExampleRow) -> int | None:
        values = [_SEEN[name](row) for name in names]
        is_blank = all(each in _NOTHING for each in values)
        return None if is_blank else hash((canonical(decode(row.output)), *values))

    return numbered(map(seen, by_position(store.examples, selection)))


def names_of(values: list[Json]) -> list[SliceName | None]:
    """Values of one plain type name themselves. Others become text, which hashes and sorts."""
    types = set(map(type, values)) - {type(None)}
    if types <= {int, float} or types == {bool}:
        return values
    return [
        each if each is None or type(each) is str else canonical(each)
        for each in map(described, values)
    ]
