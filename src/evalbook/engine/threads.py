"""The event loop behind blocking callers, and threads for blocking code.

They are daemons, so that a hung call cannot hold up the exit.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from evalbook.errors import EvalbookError

_this_thread = threading.local()

MAX_HUNG_THREADS = 1000

Result = TypeVar("Result")


def background_loop() -> asyncio.AbstractEventLoop:
    """A loop that lives as long as the process, since async clients bind to their first loop."""
    # Code on that loop cannot wait for it and needs another, and so does a forked child.
    return _start(getattr(_this_thread, "depth", 0), os.getpid())


@functools.cache
def _start(depth: int, pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        _this_thread.depth = depth + 1
        asyncio.set_event_loop(loop)
        while True:
            # Either ends run_forever when a task that user code created raises it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="evalbook-loop", daemon=True).start()
    return loop


class Threads:
    """A pool that grows on demand, for use from one event loop."""

    def __init__(self, wanted: int = 0) -> None:
        self._limit = wanted + MAX_HUNG_THREADS
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._finished: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._started = self.busy = 0
        self._delivery_due = False

    def run(self, function: Callable[..., Result], *args: Any) -> "asyncio.Future[Result]":
        future = asyncio.get_running_loop().create_future()
        if self.busy == self._started:
            self._add_thread()
        self.busy += 1
        self._work.put((future, contextvars.copy_context(), function, args))
        return future

    def close(self) -> None:
        for _ in range(self._started):
            self._work.put(None)

    def serve(self) -> None:
        while work := self._next():
            if work[0].cancelled():
                self._finish(work[0], None, None)
            else:
                self._perform(*work)

    def _next(self) -> Any:
        return self._work.get()

    def _add_thread(self) -> None:
        if self._started >= self._limit:
            raise EvalbookError(
                f"{MAX_HUNG_THREADS:,} calls timed out and never returned, and Python cannot end "
                "their threads. Give the client that they call a timeout of its own."
            )
        threading.Thread(target=self.serve, name="evalbook-worker", daemon=True).start()
        self._started += 1

    def _perform(
        self, future: "asyncio.Future[Any]", context: contextvars.Context, function: Any, args: Any
    ) -> None:
        try:
            result = context.run(function, *args)
        except BaseException as error:
            self._finish(future, None, error)
        else:
            self._finish(future, result, None)

    def _finish(
        self, future: "asyncio.Future[Any]", result: Any, error: BaseException | None
    ) -> None:
        self._finished.append((future, result, error))
        if not self._delivery_due:  # Waking the loop is costly, so one wake serves many.
            self._delivery_due = True
            with contextlib.suppress(RuntimeError):  # The loop is closed, and nobody waits.
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._finished:
            future, result, error = self._finished.popleft()
            self.busy -= 1
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            elif isinstance(error, Exception):
                future.set_exception(error)
            else:
                future.cancel()


class CallersThread(Threads):
    """A pool of one: the thread that calls `serve`. Its connections and debugger keep working."""

    is_working = False

    def close(self) -> None:
        self._work.put(None)

    def _next(self) -> Any:
        while True:  # On Windows, a signal's handler runs only once the wait has ended.
            with contextlib.suppress(queue.Empty):
                return self._work.get(timeout=0.1)

    def _add_thread(self) -> None:
        pass

    def _perform(self, *work: Any) -> None:
        self.is_working = True
        try:
            super()._perform(*work)
        finally:
            self.is_working = False
