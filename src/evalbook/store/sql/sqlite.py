"""SQLite databases: a file that several processes share, and a scratch one that nobody keeps."""

import functools
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import Connection, QueuePool, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError, IntegrityError

from evalbook.errors import StoreError
from evalbook.store.protocol import MAX_BUSY_SECONDS
from evalbook.store.sql import schema, tables
from evalbook.store.sql.database import Database, unstorable
from evalbook.store.sql.search import json_holds

NOTICE_SECONDS = 5
DEFAULT_FOLDER = ".evalbook"

_files: weakref.WeakSet["SqliteFile"] = weakref.WeakSet()


class SqliteFile(Database):
    """Keeps connections only once it has written. Until then, the file is closed between reads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(
            "sqlite://",
            creator=functools.partial(_connect_to_file, path),
            poolclass=QueuePool,
            pool_size=2,
            max_overflow=-1,
            pool_use_lifo=True,
        )
        self._opening = threading.Lock()
        self._committing = threading.Lock()
        self._opened: tuple[int, int] | None = None
        self._has_written = False
        self._holders: list[None] = []  # Threads share it, and append is atomic.
        self._upgraded: tuple[object, ScratchDatabase] | None = None
        _files.add(self)
        # The last connection to close folds the write-ahead log into the file.
        weakref.finalize(self, self._engine.dispose)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._errors():
            substitute = self._open(writing=False)
            with substitute.reading() if substitute else self._read() as connection:
                yield connection

    @contextmanager
    def writing(self, *, create: bool = False) -> Iterator[Connection]:
        with self._errors():
            if _is_read_only(self._path):
                raise StoreError(
                    f"The store {self._path} cannot be written: it or its folder is read-only. "
                    "Change the permissions, or name another location."
                )
            if self._open(writing=True, create=create):
                raise StoreError(f"The store {self._path} is gone. Was it deleted or moved?")
            with self._write() as connection:
                yield connection

    @contextmanager
    def held_open(self) -> Iterator[None]:
        self._holders.append(None)
        try:
            yield
        finally:
            self._holders.pop()
            if not (self._holders or self._has_written):
                self._engine.dispose()

    def is_locked(self) -> bool:
        try:
            with closing(_connect_to_file(self._path)) as connection:
                connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            return _code(error) == sqlite3.SQLITE_BUSY
        return False

    def close(self) -> None:
        self._has_written = False
        self._engine.dispose()

    def is_sealed(self) -> bool:
        """Any write after `seal` turns the write-ahead log on for good."""
        with suppress(sqlite3.Error), closing(_connect(self._path)) as connection:
            return bool(connection.execute("PRAGMA journal_mode").fetchone() == ("delete",))
        return False

    def seal(self) -> None:
        """Leave one plain file, which also reads from a folder that cannot be written."""
        self.close()
        with self._errors(), self._engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=DELETE")
        self.close()

    def reset_after_fork(self) -> None:
        """In a forked child, which lacks the threads that held the lock and the connections."""
        self._opening, self._committing = threading.Lock(), threading.Lock()
        self._upgraded = None
        self._engine.dispose(close=False)

    def _open(self, *, writing: bool, create: bool = False) -> "ScratchDatabase | None":
        """Check the file when it is first seen, and again if it was replaced.

        Returns what to read in its place, if it holds no store or must keep its older format.
        """
        with self._opening:
            identity = self._identity()
            if identity and identity == self._opened:
                return None
            if self._opened:
                self._empty_old_log()
            self._opened = None
            self.close()  # An open connection would go on using a deleted file.
            if not writing and self._upgraded and self._upgraded[0] == self._state():
                return self._upgraded[1]
            self._upgraded = None
            revision = self._revision() if identity else None
            if revision is None and not create:
                return empty_database()
            if revision != tables.REVISION:
                if not writing and (_is_read_only(self._path) or self.is_sealed()):
                    self._upgraded = self._state(), self._upgraded_copy()
                    return self._upgraded[1]
                self._make_folder()
                with self._write() as connection:
                    schema.bring_up_to_date(connection, str(self._path))
                self.close()
            self._opened = self._identity()
            return None

    def _upgraded_copy(self) -> "ScratchDatabase":
        with closing(_connect_to_file(self._path)) as original:
            return ScratchDatabase(original)

    def _state(self) -> object:
        """Changes with any write."""
        files = [path.stat() for path in (self._path, _log_of(self._path)) if path.exists()]
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in files]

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
            if not (self._has_written or self._holders):
                connection.detach()
            self._execute_when_free(connection, "BEGIN")
            self._execute_when_free(connection, "PRAGMA schema_version")  # Takes the read lock.
            yield connection

    @contextmanager
    def _write(self) -> Iterator[Connection]:
        self._has_written = True
        with self._engine.connect() as connection:
            if "writes" not in connection.info:
                self._execute_when_free(connection, "PRAGMA journal_mode=WAL")
                # A commit then outlives this process without waiting for the disk, which may take
                # longer than the 50 ms that a kill is allowed to cost.
                self._execute_when_free(connection, "PRAGMA synchronous=NORMAL")
                connection.info["writes"] = True
            self._execute_when_free(connection, "BEGIN IMMEDIATE")
            # A commit may end in a checkpoint. Before SQLite 3.51.3, a write that overlaps one
            # can corrupt the file.
            with self._committing:
                yield connection
                connection.commit()

    def _execute_when_free(self, connection: Connection, statement: str) -> None:
        start, has_said = time.monotonic(), False
        while True:
            try:
                connection.exec_driver_sql(statement).close()
                return
            except DBAPIError as error:
                waited = time.monotonic() - start
                if _code(error.orig) != sqlite3.SQLITE_BUSY or waited > MAX_BUSY_SECONDS:
                    raise
            if waited > NOTICE_SECONDS and not has_said:
                has_said = True
                logging.getLogger("evalbook").warning(
                    "Another writer has locked %s. Waiting up to %s s.",
                    self._path,
                    MAX_BUSY_SECONDS,
                )
            time.sleep(0.01)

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
            advice = "Check the path, its permissions and the free disk space."
            if _code(cause) == sqlite3.SQLITE_BUSY:
                advice = "End the program that holds it."
            raise StoreError(f"The store {self._path} cannot be used: {cause}. {advice}") from cause


class ScratchDatabase(Database):
    """Lives in memory, spills to a nameless file when large, and goes with this object."""

    def __init__(self, original: sqlite3.Connection | None = None) -> None:
        """Empty, or a copy of `original` in the current format."""
        scratch = _connect("")
        self._engine = create_engine("sqlite://", creator=lambda: scratch, poolclass=StaticPool)
        if original:
            original.backup(scratch)
        self._lock = threading.RLock()
        weakref.finalize(self, self._engine.dispose)
        with self.writing() as connection:
            schema.bring_up_to_date(connection, "The temporary store")

    @contextmanager
    def writing(self, *, create: bool = False) -> Iterator[Connection]:
        try:
            with self._lock, self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN")
                yield connection
        except DBAPIError as error:
            raise StoreError(f"The temporary store cannot be used: {error.orig}.") from error.orig

    def close(self) -> None:
        self._engine.dispose()


@functools.cache
def empty_database() -> ScratchDatabase:
    return ScratchDatabase()


def _log_of(path: Path) -> Path:
    return Path(f"{path}-wal")


def _is_read_only(path: Path) -> bool:
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return not is_writable and path.exists()


def _connect_to_file(path: Path) -> sqlite3.Connection:
    # SQLite would have to make a log beside the file even to read it. Where there is none, nobody
    # is writing, and the file is whole.
    if _is_read_only(path) and not _log_of(path).exists():
        return _connect(f"file:{quote(bytes(path), safe='')}?immutable=1")
    return _connect(path)


def _connect(name: Path | str) -> sqlite3.Connection:
    # The timeout is short, since Ctrl-C cannot end SQLite's own wait. The cache is small, since
    # the prepared form of a bulk insert is large.
    connection = sqlite3.connect(
        name,
        uri=True,
        timeout=0.5,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=16,
    )
    connection.create_function("json_holds", 2, json_holds, deterministic=True)
    connection.execute("PRAGMA foreign_keys=ON")
    connection.execute("PRAGMA journal_size_limit=16000000")
    return connection


def _code(error: object) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _before_fork() -> None:
    for file in list(_files):
        file.close()


def _in_forked_child() -> None:
    empty_database.cache_clear()
    for file in list(_files):
        file.reset_after_fork()


if hasattr(os, "register_at_fork"):
    # A connection carried across a fork records locks that the child does not hold.
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
