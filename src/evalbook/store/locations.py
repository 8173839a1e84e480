"""From a location to the store that is there."""

import functools
import os
from pathlib import Path

from evalbook.errors import UsageError
from evalbook.store.protocol import Store
from evalbook.store.sql import SqlStore
from evalbook.store.sqlite import DEFAULT_FOLDER, ScratchDatabase, SqliteFile


def resolve(location: str | os.PathLike[str] | None) -> str:
    """A URL as it is, a path made absolute, or the default."""
    if location is None:
        location = os.environ.get("EVALBOOK_URL") or _nearest_folder() / "evalbook.db"
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"client= takes a Client, a path or a URL, not {location!r}.")
    text = os.fspath(location)
    return text if "://" in text else str(Path(text).expanduser().resolve())


@functools.lru_cache(maxsize=8)
def open_store(location: str) -> Store:
    """The store at a resolved location. Nothing is read or created until it is used."""
    if "://" in location:
        raise UsageError(
            f"A location cannot start with {location.partition('://')[0]}://. "
            "Give a SQLite file's path."
        )
    return SqlStore(SqliteFile(Path(location)))


def scratch_store() -> Store:
    return SqlStore(ScratchDatabase())


def _nearest_folder() -> Path:
    here = Path.cwd()
    candidates = (folder / DEFAULT_FOLDER for folder in (here, *here.parents))
    return next(filter(Path.is_dir, candidates), here / DEFAULT_FOLDER)
