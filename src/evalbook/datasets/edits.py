"""Corrects stored examples, and warns of additions that contradict them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from evalbook import words
from evalbook.errors import DataError, UsageError
from evalbook.files.options import EXPECTED_IN_DATASETS
from evalbook.files.reading import MAX_EXAMPLE_CHARACTERS, fold, log, quoted
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow, hash_value
from evalbook.rows.spools import ScratchTables
from evalbook.values import Json, canonical, decode, encode, storable, to_json

# A column that holds a whole role has one of these in its name.
_COLUMN_NAMES = {"input": ["input"], "output": EXPECTED_IN_DATASETS, "metadata": ["metadata"]}

_TABLES = """
CREATE TABLE added (id TEXT PRIMARY KEY, input TEXT, pairing TEXT, parts TEXT) WITHOUT ROWID;
CREATE INDEX added_by_input ON added (input, pairing);
"""
_SAME_ID = "SELECT parts FROM added WHERE id = ?"
_OTHER_ANSWER = "SELECT id FROM added WHERE input = ? AND pairing != ? LIMIT 1"


def corrected(example: Example, fields: Mapping[str, Any]) -> ExampleRow:
    new = replace(example, **{name: _read(name, value) for name, value in fields.items()})
    cells = {
        name: cell for name in example.dataset_row if (cell := _cell(name, example, new)) is not ...
    }
    row = ExampleRow.of(replace(new, dataset_row=cells))
    if row.characters() > MAX_EXAMPLE_CHARACTERS:
        raise DataError(
            f"An example holds at most {MAX_EXAMPLE_CHARACTERS:,} characters. Shorten it."
        )
    return row


def same(one: Json, other: Json) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and True."""
    return canonical(one) == canonical(other)


def _read(name: str, value: Any) -> Json:
    if name == "metadata" and not isinstance(value, Mapping):
        raise UsageError("The metadata must be a dict. For none, give {}.")
    if name != "splits":
        return to_json(value, name)
    names = [*value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if isinstance(value, Mapping) or not all(isinstance(n, str) and n.strip() for n in names):
        raise UsageError(
            "The splits must be a list of names that are not empty. For none, give []."
        )
    return list(map(storable, names))


def _cell(name: str, old: Example, new: Example) -> Json:
    """A column's new cell, or `...` if it is gone. Evaluators may read it, so it must not lag."""
    cell = old.dataset_row[name]
    holders = [
        new[role]
        for role in _COLUMN_NAMES
        if isinstance(old[role], dict) and name in old[role] and same(cell, old[role][name])
    ]
    for value in holders:
        if not isinstance(value, dict) or name not in value:
            return ...
        if not same(cell, value[name]):
            return value[name]
    for role, names in _COLUMN_NAMES.items():
        if not holders and any(each in fold(name) for each in names):
            if same(cell, old[role]):
                return new[role]
            if role == "metadata" and same(cell, _without(old.metadata, old.dataset_row)):
                return _without(new.metadata, old.dataset_row)
    return cell


def _without(metadata: dict[str, Json], columns: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in metadata.items() if key not in columns}


class Additions(ScratchTables):
    """An outline of each added example."""

    def __init__(self) -> None:
        super().__init__(_TABLES)

    def noted(self, examples: Iterable[ExampleRow]) -> Iterator[ExampleRow]:
        for each in examples:
            outline = each.id, _input_hash(each), each.pairing, encode(_parts(each))
            self._db.execute("INSERT INTO added VALUES (?, ?, ?, ?)", outline)
            yield each

    def warn(self, stored: Iterable[ExampleRow]) -> None:
        """One warning of each kind, about its first case."""
        first: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for kind, message in filter(None, map(self._warning, stored)):
            first.setdefault(kind, message)
            counts[kind] += 1
        for kind, message in first.items():
            total = f" {counts[kind]:,} examples were {kind}." if counts[kind] > 1 else ""
            log.warning(message + total)

    def _warning(self, old: ExampleRow) -> tuple[str, str] | None:
        if found := self._db.execute(_SAME_ID, (old.id,)).fetchone():
            kept = set(decode(found[0]))
            if lost := [part for part in _parts(old) if part not in kept]:
                return "replaced with less", (
                    f"The example {quoted(old.id)} was replaced whole, and lost its "
                    f"{words.first_few(lost, 10)}. To keep a value, add the "
                    "example again with it. The previous version still has it."
                )
        elif found := self._db.execute(_OTHER_ANSWER, (_input_hash(old), old.pairing)).fetchone():
            return "contradicted", (
                f"The added example {quoted(found[0])} has the input of {quoted(old.id)} and "
                "another expected value, and the dataset now has both. To correct an example, "
                "add it with its id. Otherwise remove one of the two."
            )
        return None


def _input_hash(example: ExampleRow) -> str:
    return hash_value(decode(example.input))


def _parts(example: ExampleRow) -> list[str]:
    """What the example has, of all that a row may leave out."""
    parts = [f"metadata {quoted(key)}" for key in decode(example.metadata)]
    if example.output not in ("null", "{}"):
        parts.append("expected value")
    return parts if example.splits == "[]" else [*parts, "splits"]
