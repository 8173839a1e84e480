"""Repeats a store's calls through an outage. Every write is harmless twice."""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from evalbook.errors import StoreError
from evalbook.store import wire
from evalbook.store.paging import sending, spooled
from evalbook.store.protocol import Outage
from evalbook.store.sql import SqlStore
from evalbook.store.sql.database import Database

RETRY_SECONDS = 60

Result = TypeVar("Result")


class Retries:
    """A store that has never answered is not waited for, since its address may be mistyped."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self.was_reached = False

    def call(self, attempt: Callable[[], Result]) -> Result:
        deadline, pause = None, 0.05
        while True:
            try:
                result = attempt()
                self.was_reached = True
                return result
            except Outage as outage:
                problem = str(outage)
            if not self.was_reached:
                raise StoreError(f"{problem} {self._advice}")
            if deadline is None:
                deadline = time.monotonic() + RETRY_SECONDS
                logger = logging.getLogger("evalbook")
                logger.warning("%s Trying again for %s s.", problem, RETRY_SECONDS)
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
            if time.monotonic() > deadline:
                self.was_reached = False  # So that the calls that clean up do not each wait too.


class RetryingStore(SqlStore):
    """A store in a database server, which may restart."""

    def __init__(self, database: Database, advice: str) -> None:
        super().__init__(database)
        store, retries = SqlStore(database), Retries(advice)
        for name, method in wire.METHODS.items():
            setattr(self, name, functools.partial(_call, self, store, retries, method))


def _call(
    outer: SqlStore,
    store: SqlStore,
    retries: Retries,
    method: wire.Method,
    /,
    *given: Any,
    **named: Any,
) -> Any:
    attempt = getattr(store, method.name)
    if method.streamed is None:
        return retries.call(lambda: attempt(*given, **named))
    _, *pairs = method.signature.bind(store, *given, **named).arguments.items()
    others, streamed = dict(pairs), method.streamed
    # A source can be read only once.
    with sending(outer) as sender, spooled(sender.examples(others.pop(streamed))) as spool:
        return retries.call(
            lambda: attempt(**others, **{streamed: itertools.chain.from_iterable(spool.pages())})
        )
