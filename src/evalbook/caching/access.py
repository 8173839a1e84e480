"""Reaches a store's cache from within a call, in any process, and never waits long for it."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from evalbook.errors import StoreError
from evalbook.store.locations import open_store, resolve, without_secrets
from evalbook.store.protocol import Store

PATIENCE_SECONDS = 5.0

# By location, and whether they write: operations that outlasted the patience and still go on.
_overdue: defaultdict[tuple[str, bool], set[Future[Any]]] = defaultdict(set)


class Cache(NamedTuple):
    """Where the cache is, and what a call may do with it. It travels to workers."""

    location: str
    codes: dict[str, str]
    """A hash of each step's code and parameters, by the step's key."""
    reads: bool = True
    writes: bool = True
    patience: float = PATIENCE_SECONDS
    is_retry: bool = False
    """Nothing is replayed, and nothing that other code replays is replaced."""

    def __repr__(self) -> str:
        return f"Cache({without_secrets(self.location)!r})"

    async def use(self, operation: Callable[[Store], Any], *, writes: bool, blocks: bool) -> Any:
        """With `blocks` this never suspends, so that sync code can drive it without a loop."""
        if not writes and "://" not in self.location:  # Nothing holds up a reader of SQLite.
            return operation(open_store(self.location))
        overdue = _overdue[self.location, writes]
        if not overdue:
            # A Dask worker finds the password in its own environment.
            future = _on_thread(lambda: operation(open_store(resolve(self.location))))
            if blocks:
                wait([future], self.patience)
            else:
                await asyncio.wait([asyncio.wrap_future(future)], timeout=self.patience)
            if future.done():
                result, error = future.result()
                if error:
                    raise error
                return result
            overdue.add(future)
            future.add_done_callback(overdue.discard)
        raise StoreError(f"The store did not answer within {self.patience:g} s.")


def _on_thread(work: Callable[[], Any]) -> Future[tuple[Any, Exception | None]]:
    """A store may wait minutes for a lock or a server. A daemon does not hold up the exit."""
    future: Future[tuple[Any, Exception | None]] = Future()

    def run() -> None:
        try:
            future.set_result((work(), None))
        except Exception as error:  # As a value, since nobody may be left to retrieve it.
            future.set_result((None, error))

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="evalbook-cache", daemon=True).start()
    return future
