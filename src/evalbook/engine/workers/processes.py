"""Worker processes on this machine.

Not `multiprocessing`, which runs the user's script again in each child, and not an executor in
which one death fails every call.
"""

import abc
import contextlib
import faulthandler
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import IO, Any, cast

from evalbook.engine.threads import Threads
from evalbook.engine.workers import serving
from evalbook.engine.workers.protocol import WorkerDied, WorkerHung
from evalbook.engine.workers.serving import CannotLoad

_IS_POSIX = os.name == "posix"
_MAX_ALARM_SECONDS = 1_000_000
_SECONDS_TO_EXIT = 5
_CHILD = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_parent; serve_parent()"
)


class ProcessPool:
    def __init__(self, count: int | None, concurrency: int, background: Threads) -> None:
        """`count` processes share the calls. With `None`, each makes one call at a time."""
        self.shares_workers = count is not None
        count = min(concurrency, count or _usable_cores())
        self._threads = -(-concurrency // count) if self.shares_workers else 1
        self._names = [str(number + 1) for number in range(count)]
        self._background, self._greeting = background, b""
        self._children: dict[str, _Child] = {}

    def load(self, bundle: bytes) -> None:
        self.close()
        self._greeting = pickle.dumps((bundle, self._threads, self.shares_workers))
        self._children = {name: _Child(self._background) for name in self._names}
        _start(self._greeting, *self._children.values())

    def workers(self, calls: int = 0) -> dict[str, int]:
        return dict.fromkeys(self._names, self._threads)

    async def connect(self, name: str) -> "_Child":
        if self._children[name].has_ended:
            self._children[name] = _Child(self._background)
            await self._background.run(_start, self._greeting, self._children[name])
        return self._children[name]

    def close(self) -> None:
        for child in self._children.values():
            child.end(at_once=True)


def _start(greeting: bytes, *children: "_Child") -> None:
    try:
        for child in children:
            child.write(greeting)
        for child in children:
            if refusal := child.read():
                raise refusal
    except WorkerDied as death:
        raise CannotLoad(f"A worker cannot load the code: {death}.") from None


class _Pipes(abc.ABC):
    """A channel to another process."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def write(self, pickled: bytes) -> None:
        try:
            self._outgoing.write(pickled)
            self._outgoing.flush()
        except (OSError, ValueError):
            raise self._death() from None

    def read(self) -> Any:
        try:
            # No pickle begins as the watchdog's "Timeout" does.
            if cast(io.BufferedReader, self._incoming).peek(1).startswith(b"T"):
                raise WorkerHung("its call ran past the timeout")
            return pickle.load(self._incoming)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise self._death() from None

    @abc.abstractmethod
    def _death(self) -> WorkerDied:
        """Act on the loss of the other end, and describe it."""


class _Parent(_Pipes):
    def send(self, pickled: bytes) -> None:
        """The parent is always reading, and a buffered file writes one message at a time."""
        with contextlib.suppress(WorkerDied):
            self.write(pickled)

    def keep_reading(self, server: serving.Server) -> None:
        try:
            with contextlib.suppress(WorkerDied):
                while True:
                    server.receive(self.read())
        finally:
            server.close()

    def _death(self) -> WorkerDied:
        # The parent may have been killed, and a call that will not end would outlive it.
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [1])
        timer.daemon = True
        timer.start()
        return WorkerDied("the driver is gone")


class _Child(_Pipes):
    def __init__(self, threads: Threads) -> None:
        # In a group of its own, it does not get the terminal's Ctrl-C, and can finish its call.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _CHILD, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin and self._process.stdout
        super().__init__(self._process.stdout, self._process.stdin)
        self._threads, self.has_ended = threads, False

    async def receive(self) -> Any:
        return await self._threads.run(self.read)

    async def send(self, pickled: bytes) -> None:
        await self._threads.run(self.write, pickled)

    async def close(self, *, at_once: bool) -> None:
        await self._threads.run(lambda: self.end(at_once=at_once))

    def end(self, *, at_once: bool) -> None:
        """Given a moment, it exits by itself, and its exporters flush."""
        self.has_ended = True
        if not at_once:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._outgoing.close()
                self._process.wait(_SECONDS_TO_EXIT)
        self._kill()
        for pipe in (self._outgoing, self._incoming):
            with contextlib.suppress(OSError):
                pipe.close()

    def _death(self) -> WorkerDied:
        return WorkerDied(f"its process ended with code {self._kill()}")

    def _kill(self) -> int:
        if _IS_POSIX and self._process.returncode is None:
            with contextlib.suppress(OSError):  # The programs that its call started go too.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        return self._process.wait()


def serve_parent() -> None:
    """The child's whole life."""
    replies = os.fdopen(os.dup(1), "wb")
    parent = _Parent(os.fdopen(os.dup(0), "rb"), replies)
    os.dup2(2, 1)  # What a task prints must not mix with the replies.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def set_alarm(seconds: float | None) -> None:
        """The watchdog ends this process even if a call holds the GIL, on every platform."""
        faulthandler.cancel_dump_traceback_later()
        if seconds is not None:
            seconds = min(seconds, _MAX_ALARM_SECONDS)
            faulthandler.dump_traceback_later(seconds, file=replies, exit=True)

    with contextlib.suppress(WorkerDied):
        bundle, threads, is_shared = parent.read()
        refusal = serving.try_loading(bundle)
        parent.write(pickle.dumps(refusal))
        if not refusal:
            code, alarm = serving.load(bundle), None if is_shared else set_alarm
            server = serving.Server(code, parent.send, "process", threads, alarm)
            threading.Thread(target=parent.keep_reading, args=[server], daemon=True).start()
            server.ended.result()


def _usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
