"""The workers of a Dask cluster, through Dask's public interface alone.

A Dask task for each call would cost milliseconds of the scheduler's time, so orders go to an actor
on each worker. Dask does not see an actor's work, and two kinds of task tell it of the load: a
hold keeps a worker from being retired, and a wish, which no worker can run, asks for a thread.
"""

import asyncio
import contextlib
import contextvars
import importlib
import io
import pickle
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

import distributed

from evalbook.engine.interrupts import Stop
from evalbook.engine.workers import serving
from evalbook.engine.workers.protocol import WorkerDied
from evalbook.errors import EvalbookError, UsageError

_AHEAD = 1_000_000
"""The priority that goes before the cluster's queued work."""

_SECONDS_TO_BEGIN = 10
_SECONDS_TO_HOLD = 1
_SECONDS_TO_END = 1
_LONGEST_EXCHANGE_SECONDS = 1
"""An open exchange keeps its actor alive, also once the driver is gone."""
_OPEN_EXCHANGES = 2
"""With a second one, results need not wait for the driver to ask again."""


class DaskPool:
    shares_workers = True

    def __init__(self, executor: Any, stop: Stop) -> None:
        self._owns_client = isinstance(executor, str)
        self._client: Any = _connect(executor) if self._owns_client else executor
        self._stop, self._bundle = stop, b""
        self._threads: dict[str, int] = {}
        self._wishes: list[Any] = []
        self._is_closed, self._wishing = False, threading.Lock()
        with self._reaching_scheduler(), self._client.as_current():
            self._context = contextvars.copy_context()  # An actor binds to the current client.
        self._loop = self._client.sync(_running_loop)

    def load(self, bundle: bytes) -> None:
        self._bundle = bundle
        while not self.workers():
            if self._stop.reason:
                raise asyncio.CancelledError
            time.sleep(0.1)
        with self._reaching_scheduler():
            # Each worker is asked, since each may have imported the user's modules at another time.
            answers = self._client.run(
                _call, serving.__name__, "try_loading", bundle, on_error="ignore"
            )
        for answer in answers.values():
            _check(answer)

    def workers(self, calls: int = 0) -> dict[str, int]:
        with self._reaching_scheduler():
            found = dict(self._client.nthreads())
            self._threads |= found
            # Dask adapts to a thread for each task, and counts the holds too.
            wanted = calls - len(found) if calls > sum(found.values()) else 0
            self._wish(wanted if found else 1)
        return found

    async def connect(self, name: str) -> "_Channel":
        channel = _Channel(self._client, self._start)
        try:
            await channel.open(name, self._threads[name], self._bundle)
        except BaseException:
            await channel.close(at_once=True)
            raise
        return channel

    def close(self) -> None:
        self._is_closed = True
        self._wish(0)
        if self._owns_client:
            self._client.close()

    def _wish(self, count: int) -> None:
        """Dask expects a wish to take as long as the holds have, since their keys begin alike."""
        with self._wishing:
            count = 0 if self._is_closed else count
            while len(self._wishes) > count:
                self._wishes.pop().release()
            if keys := [_new_key() for _ in range(count - len(self._wishes))]:
                self._wishes += self._client.map(len, keys, key=keys, resources={"evalbook": 1})

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Actors and futures can be awaited only on their client's loop."""
        return self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    @contextlib.contextmanager
    def _reaching_scheduler(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise ConnectionError(f"its client is {self._client.status}")
            yield
        except (distributed.CancelledError, OSError) as error:
            raise EvalbookError(f"The Dask cluster was lost: {error}.") from error


class _Channel:
    """An actor cannot call back, so each exchange takes orders there and waits for results."""

    def __init__(self, client: Any, start: Callable[..., Future[Any]]) -> None:
        self._client, self._start, self._home = client, start, asyncio.get_running_loop()
        self._actor: Any = None
        self._futures: list[Any] = []
        self._received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._exchanges = 0
        """How many have yet to be received."""
        self._under_way: set[Future[None]] = set()

    async def open(self, worker: str, threads: int, bundle: bytes) -> None:
        try:
            answer = await asyncio.wrap_future(self._start(self._open(worker, threads, bundle)))
        except TimeoutError:
            raise WorkerDied("it does not answer, or has no free thread") from None
        except Exception as error:  # Dask has many for a worker that is gone.
            raise WorkerDied(str(error)) from None
        _check(answer)

    async def send(self, pickled: bytes) -> None:
        self._exchanges += 1
        self._under_way.add(exchange := self._start(self._exchange(pickled)))
        exchange.add_done_callback(self._under_way.discard)

    async def receive(self) -> list[Any]:
        messages: list[Any] = []
        while not messages:
            if not self._exchanges:
                await self.send(b"")
            if (received := await self._received.get()) is None:
                raise WorkerDied("its connection was lost")
            self._exchanges -= 1
            pickles = io.BytesIO(received)
            while pickles.tell() < len(received):
                messages += pickle.load(pickles)
        return messages

    async def close(self, *, at_once: bool) -> None:
        if self._client.status == "running":
            await asyncio.wait([asyncio.wrap_future(self._start(self._close()))], timeout=5)

    async def _open(self, worker: str, threads: int, bundle: bytes) -> object:
        key, place = _new_key(), {"workers": [worker], "priority": _AHEAD}
        async with asyncio.timeout(_SECONDS_TO_BEGIN):
            self._futures.append(self._client.submit(_Actor, actor=True, key=key, **place))
            # Dask gathers several results as one, and a cancellation would reach them all.
            self._actor = await asyncio.shield(self._futures[0].result())
        if refusal := await self._actor.load(key, worker, threads, bundle):
            return refusal
        hold = self._client.submit(_call, __name__, "_hold", key, key=_new_key(), **place)
        hold.add_done_callback(lambda _: self._deliver(None))
        self._futures.append(hold)
        return await self._actor.wait_for_hold()

    async def _exchange(self, pickled: bytes) -> None:
        try:
            self._deliver(await self._actor.exchange(pickled))
        except Exception:
            self._deliver(None)

    def _deliver(self, received: bytes | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, and nobody waits.
            self._home.call_soon_threadsafe(self._received.put_nowait, received)

    async def _close(self) -> None:
        # Dask complains if a worker is closed during an exchange or a hold, so both end first.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_SECONDS_TO_END):
                if self._futures[1:]:
                    await self._actor.close()
                    while self._under_way or not self._futures[1].done():
                        await asyncio.sleep(0.002)
        with contextlib.suppress(Exception):
            await self._client.cancel(self._futures, asynchronous=True)


class _WorkersEnd:
    """What is behind the actor."""

    def __init__(self, key: str, name: str, threads: int, bundle: bytes) -> None:
        self._ready: list[bytes] = []
        self._is_closed = False
        self._waiting: deque[asyncio.Event] = deque()
        self.server = serving.Server(serving.load(bundle), self._send, name, threads)
        self.is_held, _ends[key] = threading.Event(), self

    async def exchange(self, pickled: bytes) -> bytes | None:
        """Runs on the worker's own loop. Returns what is ready to send, or `None` at the end."""
        self._loop = asyncio.get_running_loop()
        if pickled:
            self.server.receive(pickle.loads(pickled))
        if not (self._ready or self._is_closed):
            self._waiting.append(turn := asyncio.Event())
            if len(self._waiting) > _OPEN_EXCHANGES:
                self._waiting.popleft().set()
            expiry = self._loop.call_later(_LONGEST_EXCHANGE_SECONDS, turn.set)
            await turn.wait()
            expiry.cancel()
            if turn in self._waiting:
                self._waiting.remove(turn)
        ready, self._ready = self._ready, []
        return None if self._is_closed else b"".join(ready)

    def close(self) -> None:
        self._is_closed = True
        self.server.close()
        for turn in self._waiting:
            turn.set()

    def _send(self, pickled: bytes) -> None:
        self._loop.call_soon_threadsafe(self._offer, pickled)

    def _offer(self, pickled: bytes) -> None:
        if self._waiting and not self._ready:
            self._waiting.popleft().set()
        self._ready.append(pickled)


_ends: weakref.WeakValueDictionary[str, _WorkersEnd] = weakref.WeakValueDictionary()


def _begin(key: str, name: str, threads: int, bundle: bytes) -> _WorkersEnd | Exception:
    return serving.try_loading(bundle) or _WorkersEnd(key, name, threads, bundle)


def _hold(key: str) -> None:
    distributed.secede()  # type: ignore[no-untyped-call]
    if end := _ends.get(key):
        end.is_held.set()
        end.server.ended.result()


def _stand_ins() -> tuple[Callable[..., Any], type]:
    """Local names are pickled by value. So the scheduler needs no evalbook, and a worker that
    lacks it can say so, where it would otherwise shut itself down.
    """
    here = __name__

    def call(module: str, name: str, *arguments: object) -> Any:
        try:
            function = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            return ImportError(str(error))
        return function(*arguments)

    class Actor:
        def load(self, *arguments: object) -> Exception | None:
            self.end = call(here, "_begin", *arguments)
            if isinstance(self.end, Exception):
                return self.end
            weakref.finalize(self, self.end.server.close)  # Dask drops a lost client's actors.
            return None

        def wait_for_hold(self) -> None:
            """If it is late, other work has the threads, and keeps the worker meanwhile."""
            self.end.is_held.wait(_SECONDS_TO_HOLD)

        async def exchange(self, pickled: bytes) -> Any:
            return await self.end.exchange(pickled)

        async def close(self) -> None:
            self.end.close()

    return call, Actor


_call, _Actor = _stand_ins()


def _check(answer: object) -> None:
    if isinstance(answer, ImportError):
        raise UsageError(
            f"A Dask worker cannot import evalbook: {answer}. Install this version of evalbook on "
            "every worker."
        )
    if isinstance(answer, Exception):
        raise answer


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _new_key() -> str:
    return f"evalbook-{uuid.uuid4().hex}"


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
