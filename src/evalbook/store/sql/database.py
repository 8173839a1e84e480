"""What the SQL store needs from a database, and the reading and writing of many rows.

`executemany` would give up the GIL for every row, and wait 5 ms to get it back whenever a task is
computing.
"""

import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias, TypeVar

from sqlalchemy import Connection, Executable, Table

from evalbook.errors import DataError
from evalbook.store.protocol import PAGE_CHARACTERS

# Without these a database server sends the whole result at once. SQLite never does.
_STREAMED = {"stream_results": True, "max_row_buffer": 250}

Row = TypeVar("Row")

_SQLITE_ROWS, _POSTGRES_ROWS = 100, 1000
# SQLite takes longer to prepare an insert of a new size than to run it, so few sizes are used.
_SQLITE_FEWER_ROWS = 20
_POSTGRES_TYPES = {int: "numeric", float: "double precision", str: "text"}

_Values: TypeAlias = tuple[Any, ...]

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def unstorable(cause: object) -> DataError:
    return DataError(f"The store cannot hold one of the values: {cause}. Nothing was stored.")


class Database(Protocol):
    """Hands out transactions, and turns its driver's errors into `StoreError`."""

    def reading(self) -> AbstractContextManager[Connection]:
        """A database that holds no store yet reads as an empty one, and stays as it is."""
        return self.writing()

    def writing(self, *, create: bool = False) -> AbstractContextManager[Connection]:
        """One writer at a time. Without `create`, a missing store is an error."""

    def is_locked(self) -> bool:
        """Whether another writer holds the lock for more than a moment."""
        return False

    def held_open(self) -> AbstractContextManager[None]:
        """Around many reads, for a database that is otherwise closed between them."""
        return nullcontext()

    def close(self) -> None: ...


class OpenTransaction(Database):
    """A database whose every read and write joins one transaction."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def writing(self, *, create: bool = False) -> AbstractContextManager[Connection]:
        return nullcontext(self._connection)

    def close(self) -> None:
        """The connection belongs to whoever began the transaction."""


def read_page(
    connection: Connection,
    query: Executable,
    make: Callable[[Any], Row],
    characters: Callable[[Row], int],
) -> list[Row]:
    """Read rows until they run out or grow large. `make` may get a plain tuple."""
    page: list[Row] = []
    size, count = 0, 1
    is_sqlite = connection.dialect.name == "sqlite"
    with connection.execute(query, execution_options={} if is_sqlite else _STREAMED) as result:
        fetch = result.cursor.fetchmany if is_sqlite else result.fetchmany
        while size <= PAGE_CHARACTERS and (rows := list(map(make, fetch(count)))):
            page += rows
            size += sum(map(characters, rows))
            # Few at first, and then as many as fit if they are like these.
            count = max(1, min(4 * len(page), (PAGE_CHARACTERS - size) * len(page) // (size + 1)))
    return page


def upsert(connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
    """Insert rows that are in column order, replacing any of the same key."""
    remaining, is_postgres = iter(rows), connection.dialect.name == "postgresql"
    size, build = (_POSTGRES_ROWS, _for_postgres) if is_postgres else (_SQLITE_ROWS, _for_sqlite)
    while chunk := list(itertools.islice(remaining, size)):
        step = size if is_postgres or len(chunk) == size else _SQLITE_FEWER_ROWS
        for start in range(0, len(chunk), step):
            connection.exec_driver_sql(*build(table, chunk[start : start + step]))


def escape_for_postgres(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. These escapes keep both equality and order."""
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


def _for_sqlite(table: Table, rows: list[Sequence[Any]]) -> tuple[str, _Values]:
    columns, count = list(zip(*rows, strict=True)), len(rows)
    # Binding None is slow in sqlite3, so a column that is all None is written as NULL.
    bound = [column[0] is not None or column.count(None) < count for column in columns]
    values = itertools.chain.from_iterable(zip(*itertools.compress(columns, bound), strict=True))
    row = f"({','.join('?' if each else 'NULL' for each in bound)})"
    return _statement(table).format(f"VALUES {','.join([row] * count)}"), tuple(values)


def _for_postgres(table: Table, rows: list[Sequence[Any]]) -> tuple[str, _Values]:
    """A column goes as one value if all rows share it, and else as one JSON array.

    That leaves the work for each value to the server, where `COPY` would do it in this process.
    """
    places = [index for index, column in enumerate(table.columns) if column.primary_key]
    # PostgreSQL refuses a statement that has one key twice.
    distinct = dict(zip(map(operator.itemgetter(*places), rows), rows, strict=True)).values()
    bound: list[object] = []
    selected, arrays = [], {}
    for column, values in zip(table.columns, zip(*distinct, strict=True), strict=True):
        is_shared = values[0] == values[-1] and values.count(values[0]) == len(values)
        bound.append(values[0] if is_shared else _json_array(values))
        name = f"${len(bound)}" if is_shared else f"c{len(bound)}"
        selected.append(f"{name}::{_POSTGRES_TYPES[column.type.python_type]}")
        if not is_shared:
            arrays[name] = f"json_array_elements_text(${len(bound)}::json)"
    source = f" FROM ROWS FROM ({','.join(arrays.values())}) AS given ({','.join(arrays)})"
    query = f"SELECT {','.join(selected)}{source if arrays else ''}"
    return _statement(table).format(query), tuple(bound)


@functools.cache
def _statement(table: Table) -> str:
    """With `{}` in the place of the rows."""
    names = [f'"{column.name}"' for column in table.columns]
    key = [f'"{column.name}"' for column in table.primary_key]
    changes = ",".join(f"{name}=excluded.{name}" for name in names if name not in key)
    return (
        f"INSERT INTO {table.name} ({','.join(names)}) {{}} "
        f"ON CONFLICT ({','.join(key)}) DO UPDATE SET {changes}"
    )


def _json_array(values: _Values) -> str:
    text = _encode(values)
    if "\\u0000" in text or "\\u0001" in text:
        return _encode([each and escape_for_postgres(each) for each in values])
    return text
