"""The one switch that ends an experiment early, and the signals that throw it."""

import asyncio
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal, TypeAlias

GRACE_SECONDS = 10

Reason: TypeAlias = Literal["interrupt", "error", "budget", "verdict"]

_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)

# Shared, since awaited experiments overlap and end in any order.
_listeners: dict[int, list[Callable[[int], None]]] = {signal.SIGINT: [], signal.SIGTERM: []}
_hosts: dict[int, Any] = {}


class Stop:
    """Once requested, nothing new starts. Once abandoned, nothing in flight is waited for."""

    def __init__(self, loop: asyncio.AbstractEventLoop, parent: "Stop | None" = None) -> None:
        self.reason: Reason | None = None
        self.error: BaseException | None = None
        """What to raise once the results are stored."""
        self.interrupts = 0
        self.loop, self._parent = loop, parent
        self._children: dict[str, Stop] = {}
        self.requested: asyncio.Future[None] = loop.create_future()
        self.abandoned: asyncio.Future[None] = loop.create_future()

    def child(self, experiment_id: str) -> "Stop":
        """For one experiment of the call."""
        child = self._children[experiment_id] = Stop(self.loop, self)
        if self.reason:
            child._set(self.reason, None)
        return child

    def end_sibling(self, experiment_id: str) -> None:
        """Stop an experiment of the same call, which may be this one, for its verdict."""
        if self._parent and (sibling := self._parent._children.get(experiment_id)):
            sibling._set("verdict", None)

    def request(self, reason: Reason, error: BaseException | None = None) -> None:
        """Stop the whole call. Safe from any thread, and from a signal handler."""
        top = self._parent or self
        for stop in (top, *list(top._children.values())):
            stop._set(reason, error)

    def _set(self, reason: Reason, error: BaseException | None) -> None:
        if self.reason is None or reason in ("interrupt", "error"):
            self.reason = reason
        self.error = self.error or error
        self.interrupts += reason == "interrupt"
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(self._announce)

    async def sleep(self, seconds: float) -> None:
        """Sleep, but wake at a stop."""
        await asyncio.wait([self.requested], timeout=seconds)

    def _announce(self) -> None:
        settle(self.requested)
        if self.interrupts > 1:
            settle(self.abandoned)
        elif self.reason in ("interrupt", "error"):
            self.loop.call_later(GRACE_SECONDS, settle, self.abandoned)


def settle(*futures: "asyncio.Future[None]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Interrupted(KeyboardInterrupt, SystemExit):
    """A Ctrl-C that, uncaught, ends a script with code 130 and no traceback."""

    def __init__(self) -> None:
        super().__init__()
        self.code = 130


def ending_for(number: int) -> BaseException:
    """What to raise, so that the script does not go on."""
    if number == signal.SIGTERM:
        return SystemExit(128 + number)
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    if is_interactive:
        return KeyboardInterrupt()
    if sys.version_info >= (3, 13):  # It takes Interrupted for a plain KeyboardInterrupt.
        sys.excepthook = functools.partial(_exit_quietly, sys.excepthook)
    return Interrupted()


def _exit_quietly(hook: Callable[..., object], kind: type[BaseException], *details: Any) -> None:
    if kind is Interrupted:
        sys.exit(130)
    hook(kind, *details)


@contextmanager
def listening(listener: Callable[[int], None], *, only_unhandled: bool) -> Iterator[None]:
    """Send the signals to `listener`. The host's own handler of SIGTERM hears of it afterwards."""
    received: set[int] = set()

    def listen(number: int) -> None:
        received.add(number)
        listener(number)

    numbers = [number for number in _listeners if _may_borrow(number, only_unhandled)]
    for number in numbers:
        if not _listeners[number]:
            _hosts[number] = signal.signal(number, _handle)
        _listeners[number].append(listen)
    try:
        yield
    finally:
        for number in numbers:
            _listeners[number].remove(listen)
            if not _listeners[number] and signal.getsignal(number) is _handle:
                signal.signal(number, _hosts[number])
        if signal.SIGTERM in received and callable(host := _hosts[signal.SIGTERM]):
            host(signal.SIGTERM, None)


def _may_borrow(number: int, only_unhandled: bool) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    handler = signal.getsignal(number)
    return handler in (*_DEFAULTS, _handle) or (callable(handler) and not only_unhandled)


def _handle(number: int, frame: FrameType | None) -> None:
    for listener in list(_listeners[number]):
        listener(number)
