"""Gives examples their ids, for a new version or for additions to one, and refuses repeats."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalbook.errors import DataError, mention
from evalbook.rows.datasets import ExampleRow, hash_value
from evalbook.rows.spools import ScratchTables
from evalbook.values import Json, decode, storable

_TABLES = """
PRAGMA cache_size=-8000;
CREATE TABLE seen (id TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID;
"""
_FIRST = "INSERT OR IGNORE INTO seen VALUES (?, 1)"
_COUNT = "UPDATE seen SET n = n + 1 WHERE id = ? RETURNING n"
_TAKE = "UPDATE seen SET n = n - 1 WHERE id = ? AND n > 0"


def read_id(value: Json) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A frame's column of numbers turns to floats at one empty cell.
    if isinstance(value, list | dict):
        raise DataError(f"an id must be text or a number, not a {type(value).__name__}.")
    return None if value is None else storable(str(value)) or None


def is_derived(example_id: str, input: Json) -> bool:
    """Whether `IdCounter.derived` could have made this id."""
    return example_id.partition("-")[0] == hash_value(input)


class IdCounter(ScratchTables):
    def __init__(self) -> None:
        super().__init__(_TABLES)
        self._cursor = self._db.cursor()

    def given(self, value: Json) -> str:
        example_id = read_id(value) or ""
        if self.count(example_id) > 1:
            raise DataError(
                f"the id {example_id!r} is repeated. "
                + mention("Make the ids unique, or name another column with {id_key}.")
            )
        return example_id

    def derived(self, input: Json) -> str:
        """An id from the input and from how often that input has occurred."""
        first = hash_value(input)
        while (occurrence := self.count(first)) > 1:
            if self.count(later := f"{first}-{occurrence}") == 1:
                return later
        return first

    def take(self, key: str) -> bool:
        """Take back one occurrence of a key, if there is one."""
        return bool(self._db.execute(_TAKE, (key,)).rowcount)

    def count(self, key: str) -> int:
        """Note a key, and say how often it has occurred."""
        # Most keys are new, and RETURNING costs several times the insert.
        if self._cursor.execute(_FIRST, (key,)).rowcount:
            return 1
        count: int = self._db.execute(_COUNT, (key,)).fetchone()[0]
        return count


class IdAssigner:
    """An addition without an id never takes a stored one's, and is dropped if it is stored."""

    def __init__(self, stored: Iterable[ExampleRow] | None) -> None:
        self._read, self._taken, self._contents = IdCounter(), IdCounter(), IdCounter()
        self._adding = stored is not None
        # Not read until an addition turns out to have no id.
        self._unseen: Iterator[ExampleRow] = iter(stored or ())

    def close(self) -> None:
        for counter in (self._read, self._taken, self._contents):
            counter.close()

    def example(self, fields: dict[str, Any]) -> ExampleRow | None:
        given = fields.pop("id")
        if given is not None and given != "":
            example_id = self._read.given(given)
            if self._adding:
                self._taken.count(example_id)
        elif not self._adding:
            example_id = self._read.derived(fields["input"])
        elif self._is_stored(ExampleRow.pack("", **fields)):
            return None
        else:
            example_id = self._read.given(self._taken.derived(fields["input"]))
        return ExampleRow.pack(example_id, **fields)

    def is_new(self, example_id: str) -> bool:
        """Whether it is neither stored nor was asked about before."""
        self._read_stored()
        return self._taken.count(example_id) == 1

    def _read_stored(self) -> None:
        for example in self._unseen:
            self._taken.count(example.id)
            self._contents.count(_content(example))

    def _is_stored(self, addition: ExampleRow) -> bool:
        self._read_stored()
        # Each stored example matches once, so that a row that is meant twice is kept twice.
        return self._contents.take(_content(addition))


def _content(example: ExampleRow) -> str:
    """A hash of the roles and the splits, and of the columns that neither these nor the id hold."""
    splits = decode(example.splits)
    # A packed cell is a list of one when no role holds it.
    cells = decode(example.columns).items()
    spare = {name: packed[0] for name, packed in cells if isinstance(packed, list)}
    others = {
        name: cell
        for name, cell in spare.items()
        if cell not in (None, "", splits) and str(cell) not in (example.id, *splits)
    }
    return hash_value([example.pairing, decode(example.metadata), splits, others])
