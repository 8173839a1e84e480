"""From a location to the store that is there, and to a form that may be shown."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from evalbook.errors import UsageError, require_extra
from evalbook.store.protocol import ClosableStore, Store
from evalbook.store.sql import SqlStore
from evalbook.store.sql.sqlite import DEFAULT_FOLDER, ScratchDatabase, SqliteFile

# Taken for a path, one of these would make a file whose name may hold a password.
_MISTYPED_URL = re.compile(r"^(postgres(ql)?|https?):|^(localhost|[\d.]+):\d+/?$|\bpassword=")

_SECRET_PARAMETER = re.compile("password|secret|scram", re.IGNORECASE)

_is_leaving = ContextVar("is_leaving", default=False)


def resolve(location: str | os.PathLike[str] | None) -> str:
    """A URL as it is, a path made absolute, or the default."""
    default = os.environ.get("EVALBOOK_URL")
    # Hints show the default without its password, and must work as shown.
    if location is None or (default and location == without_secrets(default)):
        location = default or _nearest_folder() / "evalbook.db"
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"client= takes a Client, a path or a URL, not {location!r}.")
    text = os.fspath(location)
    if "://" in text:
        return text.strip()
    if _MISTYPED_URL.search(text):
        raise UsageError(
            "The location looks like a connection string, but is no URL. Give it as text, in the "
            "form postgresql://user:password@host/database or http://host:port."
        )
    return str(Path(text).expanduser().resolve())


@functools.lru_cache(maxsize=8)
def open_store(location: str) -> ClosableStore:
    """The store at a resolved location. Nothing is read or created until it is used."""
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return SqlStore(SqliteFile(Path(location)))
    if scheme in ("postgresql", "postgres"):
        require_extra("postgres", "A postgresql:// location", "psycopg")
        from evalbook.store.retrying import RetryingStore
        from evalbook.store.sql.postgres import Postgres

        advice = "Check the URL and the password, and that PostgreSQL is running."
        return RetryingStore(Postgres(location, without_secrets(location)), advice)
    if scheme in ("http", "https"):
        from evalbook.store.remote import RemoteStore

        return cast(ClosableStore, RemoteStore(location))
    raise UsageError(
        f"A location cannot start with {scheme}://. "
        "Give a SQLite file's path, a postgresql:// URL or a server's http(s):// URL."
    )


class ScratchStore(SqlStore):
    """Goes with this object."""

    def __init__(self) -> None:
        super().__init__(ScratchDatabase())


def held_open(store: Store) -> AbstractContextManager[None]:
    """Around hundreds of reads, each of which might otherwise open the store's file."""
    return store.database.held_open() if isinstance(store, SqlStore) else nullcontext()


def is_local(store: Store) -> bool:
    """Whether this process does the store's work itself."""
    return type(store) in (SqlStore, ScratchStore)


def without_secrets(location: str) -> str:
    """The location as it may be shown. It still works where the password comes from elsewhere."""
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return location
    credentials, at, rest = rest.rpartition("@")
    address, _, query = rest.partition("?")
    kept = "&".join(
        parameter
        for parameter in query.split("&")
        if not _SECRET_PARAMETER.search(unquote(parameter.partition("=")[0]))
    )
    return f"{scheme}://{credentials.partition(':')[0]}{at}{address}{'?' * bool(kept)}{kept}"


@contextmanager
def pickling_for_other_machines() -> Iterator[None]:
    token = _is_leaving.set(True)
    try:
        yield
    finally:
        _is_leaving.reset(token)


def for_pickle(location: str) -> str:
    """Users' code may hold a dataset or an experiment, and with it the store's location."""
    return without_secrets(location) if _is_leaving.get() else location


def _nearest_folder() -> Path:
    here = Path.cwd()
    candidates = (folder / DEFAULT_FOLDER for folder in (here, *here.parents))
    return next(filter(Path.is_dir, candidates), here / DEFAULT_FOLDER)
