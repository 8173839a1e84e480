"""What the driver needs from a set of workers, and what they send each other."""

import asyncio
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct

from evalbook.attachments import Attachment
from evalbook.engine.calls import Attempt, RunData
from evalbook.engine.workers.bundle import StepKey

Item = TypeVar("Item")


class WorkerDied(Exception):
    """The worker ended, left or can no longer be reached."""


class WorkerHung(WorkerDied):
    """It was ended because a call had run past its timeout and would not yield."""


class Channel(Protocol):
    """The driver's connection to a worker. Messages may overtake each other."""

    async def send(self, pickled: bytes) -> None:
        """A list of orders and answers. May raise `WorkerDied`."""

    async def receive(self) -> "list[OrderResult | Question]":
        """Raises `WorkerDied` once the worker is gone."""

    async def close(self, *, at_once: bool) -> None:
        """End the worker's calls. Unless `at_once`, it gets a moment to flush its exporters."""


class WorkerPool(Protocol):
    shares_workers: bool
    """Whether a worker may have several calls at once. If not, a timeout can end it."""

    def load(self, bundle: bytes) -> None:
        """Give the workers their code. Raises `CannotLoad` if they cannot use it. Blocks."""

    def workers(self, calls: int = 0) -> dict[str, int]:
        """The threads of each worker that there is now, by its name. Blocks.

        A pool that can grow is told how many calls are running or waiting.
        """

    async def connect(self, name: str) -> Channel:
        """Have this worker start a `serving.Server` on the other end of a new channel."""

    def close(self) -> None:
        """Blocks."""


class CallRequest(Struct, gc=False):
    steps: list[StepKey]
    subject: RunData
    span_id: str
    attachments: list[Attachment]
    """The subject's. They travel with their bytes, since a worker may not reach the store."""


class Order(Struct, gc=False):
    """Requests that a worker takes one after another."""

    number: int
    needs_thread: bool
    requests: list[CallRequest]


class OrderResult(Struct, gc=False):
    number: int
    attempts: list[list[Attempt]]
    """For each request of the order. Empty for one that was not begun."""
    is_last: bool
    """A call that timed out is still computing, and only the end of the worker stops it."""


class Question(Struct, gc=False):
    """A call on a worker wants a method of the cache's `Keeper` carried out."""

    order: int
    span_id: str
    method: Literal["use", "claim", "release"]
    about: Any
    options: dict[str, bool] = {}
    number: int = 0
    """That of its answer. A release gets none."""


class Answer(Struct, gc=False):
    number: int
    value: Any = None
    error: str | None = None


class Outbox(Generic[Item]):
    """A message costs as much as several cheap calls, so all that is ready goes as one."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._is_due = asyncio.Event()

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._is_due.set()

    async def take(self) -> list[Item]:
        await self._is_due.wait()
        self._is_due.clear()
        items, self._items = self._items, []
        return items
