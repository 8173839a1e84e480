"""SQLite databases: a file that several processes share, and a scratch one that nobody keeps."""

import functools
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sqlalchemy import Connection, QueuePool, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError, IntegrityError

from evalbook.errors import StoreError
from evalbook.store import schema, tables
from evalbook.store.database import unstorable

MAX_BUSY_SECONDS = 600
DEFAULT_FOLDER = ".evalbook"

_files: weakref.WeakSet["SqliteFile"] = weakref.WeakSet()


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(
            "sqlite://",
            creator=functools.partial(_connect, str(path)),
            poolclass=QueuePool,
            pool_size=2,
            max_overflow=-1,
            pool_use_lifo=True,
        )
        self._opening = threading.Lock()
        self._opened: tuple[int, int] | None = None
        _files.add(self)
        # The last connection to close folds the write-ahead log into the file.
        weakref.finalize(self, self._engine.dispose)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._errors():
            exists = self._open(create=False)
            with self._read() if exists else empty_database().reading() as connection:
                yield connection

    @contextmanager
    def writing(self, *, create: bool = False) -> Iterator[Connection]:
        with self._errors():
            if not self._open(create=create):
                raise StoreError(f"The store {self._path} is gone. Was it deleted or moved?")
            with self._write() as connection:
                yield connection

    def close(self) -> None:
        self._engine.dispose()

    def seal(self) -> None:
        """Leave one plain file, which also reads from a folder that cannot be written."""
        self.close()
        with self._errors(), self._engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=DELETE")
        self.close()

    def start_afresh(self) -> None:
        """In a forked child, which lacks the threads that held the lock and the connections."""
        self._opening = threading.Lock()
        self._engine.dispose(close=False)

    def _open(self, *, create: bool) -> bool:
        """Check the file when it is first seen, and again if it was replaced."""
        with self._opening:
            identity = self._identity()
            if identity and identity == self._opened:
                return True
            if self._opened:
                self._empty_old_log()
            self._opened = None
            self._engine.dispose()  # An open connection would go on using a deleted file.
            revision = self._revision() if identity else None
            if revision is None and not create:
                return False
            if revision != tables.REVISION:
                self._make_folder()
                with self._write() as connection:
                    schema.bring_up_to_date(connection, str(self._path))
            self._opened = self._identity()
            return True

    def _empty_old_log(self) -> None:
        """SQLite would apply a replaced file's write-ahead log to the file that took its name."""
        if isinstance(pool := self._engine.pool, QueuePool) and pool.checkedin():
            with self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def _identity(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino

    def _revision(self) -> str | None:
        with self._read() as connection:
            return schema.revision_of(connection, str(self._path))

    def _make_folder(self) -> None:
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        if folder.name == DEFAULT_FOLDER:
            (folder / ".gitignore").write_text("*\n")

    @contextmanager
    def _read(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            _patiently(connection, "BEGIN")
            _patiently(connection, "PRAGMA schema_version")  # Takes the read lock.
            yield connection

    @contextmanager
    def _write(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if "writes" not in connection.info:
                _patiently(connection, "PRAGMA journal_mode=WAL")
                # A commit then outlives this process without waiting for the disk, which may take
                # longer than the 50 ms that a kill is allowed to cost.
                _patiently(connection, "PRAGMA synchronous=NORMAL")
                connection.info["writes"] = True
            _patiently(connection, "BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (IntegrityError, OverflowError, UnicodeEncodeError) as error:
            raise unstorable(getattr(error, "orig", error)) from None
        except (DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            if _code(cause) == sqlite3.SQLITE_NOTADB:
                raise StoreError(
                    f"{self._path} is not an evalbook store. It was left as it is. "
                    "Name another location."
                ) from None
            raise StoreError(
                f"The store {self._path} cannot be used: {cause}. "
                "Check the path, its permissions and the free disk space."
            ) from cause


class ScratchDatabase:
    """Lives in memory, spills to a nameless file when large, and goes with this object."""

    def __init__(self) -> None:
        self._engine = create_engine(
            "sqlite://", creator=functools.partial(_connect, ""), poolclass=StaticPool
        )
        self._turn = threading.RLock()
        weakref.finalize(self, self._engine.dispose)
        with self.writing() as connection:
            tables.metadata.create_all(connection, checkfirst=False)

    def reading(self) -> AbstractContextManager[Connection]:
        return self.writing()

    @contextmanager
    def writing(self, *, create: bool = False) -> Iterator[Connection]:
        try:
            with self._turn, self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN")
                yield connection
        except DBAPIError as error:
            raise StoreError(f"The temporary store cannot be used: {error.orig}.") from error.orig

    def close(self) -> None:
        self._engine.dispose()


@functools.cache
def empty_database() -> ScratchDatabase:
    return ScratchDatabase()


def _connect(path: str) -> sqlite3.Connection:
    # The timeout is short, since Ctrl-C cannot end SQLite's own wait. The cache is small, since
    # the prepared form of a bulk insert is large.
    connection = sqlite3.connect(
        path, timeout=0.5, isolation_level=None, check_same_thread=False, cached_statements=16
    )
    connection.execute("PRAGMA foreign_keys=ON")
    connection.execute("PRAGMA journal_size_limit=16000000")
    return connection


def _patiently(connection: Connection, statement: str) -> None:
    deadline = time.monotonic() + MAX_BUSY_SECONDS
    while True:
        try:
            connection.exec_driver_sql(statement).close()
            return
        except DBAPIError as error:
            if _code(error.orig) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _code(error: object) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _before_fork() -> None:
    for file in list(_files):
        file.close()


def _in_forked_child() -> None:
    empty_database.cache_clear()
    for file in list(_files):
        file.start_afresh()


if hasattr(os, "register_at_fork"):
    # A connection carried across a fork believes in locks that the child does not hold.
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
