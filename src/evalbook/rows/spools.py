"""Where rows wait on disk, so that memory does not grow with their number."""

import pickle
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self, TypeVar

from evalbook.errors import no_room

Item = TypeVar("Item")


@contextmanager
def spooled(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Reads all the items before the block starts, and gives them once more, in order."""
    count = 0
    try:
        with ExitStack() as unless_written:
            file = unless_written.enter_context(tempfile.TemporaryFile())
            for item in items:
                pickle.dump(item, file)
                count += 1
            file.seek(0)
            unless_written.pop_all()
    except OSError as error:
        raise no_room(error) from None
    with file:
        yield (pickle.load(file) for _ in range(count))


class ScratchTables:
    """For rows that are looked up or sorted. The tables are gone once this is closed."""

    def __init__(self, schema: str) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(schema)

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise no_room(OSError(error)) from None
