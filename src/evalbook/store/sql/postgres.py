"""A PostgreSQL database, made to keep and to order what SQLite does."""

import functools
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, Engine, create_engine
from sqlalchemy.exc import DBAPIError, StatementError

from evalbook.errors import EvalbookError, StoreError, UsageError
from evalbook.store.protocol import MAX_BUSY_SECONDS, Outage
from evalbook.store.sql import schema, tables
from evalbook.store.sql.database import Database, escape_for_postgres, unstorable
from evalbook.store.sql.sqlite import empty_database

_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "30", "application_name": "evalbook"}
# An @ or a / in a password would make the rest of it pass for the host, which errors name.
_UNAMBIGUOUS_URL = re.compile(r"\w+://([^@/]*@)?[^@]*")
_AT_IN_OPTION = re.compile(r"\?.*=.*@")

_READ = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'evalbook')})"
# A writer that is suspended while it has the lock is disconnected, so that others can write.
_WRITE = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '{MAX_BUSY_SECONDS}s';
    SET LOCAL idle_in_transaction_session_timeout = '120s';
    {_LOCK}
"""
# A new experiment or version is unknown to the statistics. Taking it for small, the planner would
# fetch and sort all of it for every page.
_PLANNING = "SET LOCAL enable_bitmapscan = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
# SQLSTATE classes: bad data, a broken constraint and a size limit.
_VALUE_STATES = ("22", "23", "54")
# A lost or refused connection, a deadlock, too many connections and a shutdown.
_OUTAGE_STATES = ("08", "40", "53300", "57P")
_LOCK_TIMED_OUT = "55P03"
_ADVICE = {
    "25006": "It is read-only. To write, use the primary server and a user that may write.",
    "3F000": "Make the schema that search_path names, with CREATE SCHEMA.",
    "42501": "Check the user's privileges.",
    "53100": "Free some disk space.",
    _LOCK_TIMED_OUT: "Another session holds a lock. pg_stat_activity shows which.",
    "57014": "Raise its statement_timeout, or add ?options=-cstatement_timeout%3D0 to the URL.",
}

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Postgres(Database):
    def __init__(self, url: str, shown: str) -> None:
        """Errors name it as `shown`, which has no password."""
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=functools.partial(_connect, _settings(url)),
            paramstyle="numeric_dollar",
            pool_size=4,
            max_overflow=12,
            pool_timeout=MAX_BUSY_SECONDS,
            pool_use_lifo=True,
            pool_pre_ping=True,
            use_native_hstore=False,
        )
        self._shown = shown
        self._is_ready = False
        _engines.add(self._engine)
        weakref.finalize(self, self._engine.dispose)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._errors():
            exists = self._open(create=False)
            with self._begin(_READ) if exists else empty_database().reading() as connection:
                yield connection

    @contextmanager
    def writing(self, *, create: bool = False) -> Iterator[Connection]:
        with self._errors():
            if not self._open(create=create):
                raise StoreError(f"The store {self._shown} is gone. Were its tables dropped?")
            with self._begin(_WRITE) as connection:
                yield connection

    def is_locked(self) -> bool:
        with self._errors():
            try:
                with self._begin(f"SET LOCAL lock_timeout = '500ms'; {_LOCK}"):
                    return False
            except DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) not in (_LOCK_TIMED_OUT, "57014"):
                    raise
                return True

    def close(self) -> None:
        self._engine.dispose()

    def _open(self, *, create: bool) -> bool:
        if self._is_ready:
            return True
        with self._begin(_READ) as connection:
            self._require_unicode(connection)
            revision = schema.revision_of(connection, self._shown)
        if revision is None and not create:
            return False
        if revision != tables.REVISION:
            with self._begin(_WRITE) as connection:
                schema.bring_up_to_date(connection, self._shown)
        self._is_ready = True
        return True

    def _require_unicode(self, connection: Connection) -> None:
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding not in ("UTF8", "SQL_ASCII"):  # The second keeps any bytes as they come.
            raise StoreError(
                f"The database {self._shown} has the encoding {encoding}, which cannot hold all "
                "text. Use one made with CREATE DATABASE … ENCODING 'UTF8' TEMPLATE template0."
            )

    @contextmanager
    def _begin(self, preamble: str) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql(f"{preamble}; {_PLANNING}").close()
            yield connection

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (StatementError, psycopg.Error, UnicodeEncodeError, OverflowError) as error:
            self._is_ready = False
            # The cause is left out, since a traceback's variables may hold the password.
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> EvalbookError:
        cause = getattr(error, "orig", error)
        reason = str(cause).partition("\n")[0].rstrip(".")
        state = getattr(cause, "sqlstate", None) or ""
        if not isinstance(cause, psycopg.Error) or state.startswith(_VALUE_STATES):
            return unstorable(reason)
        is_lost = isinstance(error, DBAPIError) and error.connection_invalidated
        never_answered = isinstance(cause, psycopg.OperationalError) and not state
        if is_lost or never_answered or state.startswith(_OUTAGE_STATES):
            return Outage(f"The database {self._shown} cannot be reached: {reason}.")
        advice = _ADVICE.get(state, "The server's log says more.")
        return StoreError(f"The database {self._shown} cannot be used: {reason}. {advice}")


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return escape_for_postgres(obj).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        text = str(data, "utf-8")
        return text.replace("\1\1", "\0").replace("\1\2", "\1") if "\1" in text else text


def _settings(url: str) -> dict[str, Any]:
    try:
        if _UNAMBIGUOUS_URL.fullmatch(url) and not _AT_IN_OPTION.search(url):
            return _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "utf8"}
    except (psycopg.Error, UnicodeError):
        _refuse_unknown_options(url)  # The error's own message would quote the password.
    raise UsageError(
        "The PostgreSQL URL cannot be read. Its form is postgresql://user:password@host:port/"
        "database?option=value. Inside a part, write @ as %40, / as %2F, ? as %3F and % as %25."
    )


def _refuse_unknown_options(url: str) -> None:
    known = {"ssl", *(each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults())}
    for name, _ in parse_qsl(url.partition("?")[2]):
        if name == "password":
            return  # What follows may be a part of it.
        if name not in known:
            raise UsageError(
                f"The PostgreSQL URL has the option {name!r}, which is another driver's. Remove "
                "it: evalbook takes libpq's options, and needs none for a connection pooler."
            ) from None


def _connect(settings: dict[str, Any]) -> psycopg.Connection[Any]:
    # A prepared statement keeps the plan that it was given while its table was small.
    connection = psycopg.connect(**settings, prepare_threshold=None)
    # Raw cursors take $1 as it is. Rewriting %s in Python would be most of a bulk insert's cost.
    connection.cursor_factory = psycopg.RawCursor
    connection.server_cursor_factory = psycopg.RawServerCursor
    connection.adapters.register_dumper(str, _TextDumper)
    for kind in ("text", "varchar"):
        connection.adapters.register_loader(kind, _TextLoader)
    return connection


def _forget_connections() -> None:
    for engine in list(_engines):
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    # The parent goes on using them.
    os.register_at_fork(after_in_child=_forget_connections)
