"""Whom a server is working for. Its routes, and the store beneath them, ask `caller()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from evalbook.errors import UsageError
from evalbook.rows.keys import ADMIN, ROLES


class Caller(NamedTuple):
    name: str | None
    role: str

    def has_role(self, role: str) -> bool:
        return self.role in ROLES[ROLES.index(role) :]


UNNAMED = Caller(None, ADMIN)
"""Whoever opens a store directly, uses a keyless server, or has `EVALBOOK_API_KEY`."""

_current = ContextVar("caller", default=UNNAMED)


def caller() -> Caller:
    return _current.get()


def author(claimed: str | None = None) -> str | None:
    """The name to store with a write. Only a caller without one may give another, as in a copy."""
    return caller().name or claimed


@contextmanager
def acting_for(who: Caller) -> Iterator[None]:
    token = _current.set(who)
    try:
        yield
    finally:
        _current.reset(token)


def held_by_labels(name: str) -> UsageError:
    return UsageError(
        f"The name {name!r} belongs to people's labels in the experiment that these scores would "
        "join. Give the evaluator another name."
    )


def not_yours(name: str, annotator: str) -> UsageError:
    return UsageError(
        f"The key {name!r} stores labels under its own name, not as {annotator!r}. Each person "
        "needs their own key. To bring in others' labels, use the server's EVALBOOK_API_KEY or "
        "the database's own address."
    )
