"""Where results live."""

import os
import weakref
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from evalbook.store.locations import ScratchStore, for_pickle, open_store, resolve, without_secrets
from evalbook.store.protocol import ClosableStore, Store

Holder = TypeVar("Holder")


class Client:
    """A store's location, with its connections.

    A location is a SQLite file's path, a `postgresql://` URL or a server's `http(s)://` URL.
    The default is `$EVALBOOK_URL`, else `.evalbook/evalbook.db` in this folder or one above.

    Args:
        location: Where the store is.

    >>> client = Client("results.db")
    >>> list_datasets(client=client)
    []
    >>> client.close()  # The end of a `with` block does this too.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self._location = resolve(location)
        self._store = open_store(self._location)

    def close(self) -> None:
        """Close this process's connections to the store, so that its file can be moved or deleted.

        The client, and whatever was read through it, still works: it connects again when used.
        """
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({location_of(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (for_pickle(self._location),)


class ScratchClient(Client):
    """Holds the results of a run that is not recorded, for as long as they are referred to."""

    alive: ClassVar[weakref.WeakSet["ScratchClient"]] = weakref.WeakSet()

    def __init__(self, home: Client | None = None) -> None:
        self._location = "(not recorded)"
        self._cache_location: str = cache_location_of(home or Client())
        self._store = ScratchStore()
        self.alive.add(self)

    def __deepcopy__(self, memo: object) -> "ScratchClient":
        return self


class ServedClient(Client):
    """A server's own store, for its routes. Messages that reach visitors do not say where it is."""

    def __init__(self, store: ClosableStore) -> None:
        self._location = "this server"
        self._store = store


ClientLike: TypeAlias = Client | str | os.PathLike[str] | None


def client_for(client: ClientLike, holder: object = None) -> Client:
    """The client that was given, else the one that `holder` came from, else the default."""
    remembered = getattr(holder, "_client", None)
    if isinstance(remembered, ScratchClient) or (client is None and isinstance(remembered, Client)):
        return remembered
    return client if isinstance(client, Client) else Client(client)


def store_of(client: Client) -> Store:
    return client._store


def cache_location_of(client: Client) -> str:
    """With its password. A run that is not recorded reads the cache of the store it would go to."""
    return client._cache_location if isinstance(client, ScratchClient) else client._location


def location_of(client: Client) -> str:
    """Fit to be shown."""
    return without_secrets(client._location)


def remembering(client: Client, record: Holder) -> Holder:
    """Let a frozen record stand for its stored self in later calls."""
    object.__setattr__(record, "_client", client)
    return record
