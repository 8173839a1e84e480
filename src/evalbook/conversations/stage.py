"""Where one conversation's code runs, and the life of its state."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from evalbook.binding.signature import is_async
from evalbook.conversations.sharing import Part, States, require_unshared
from evalbook.engine.calls import Stream
from evalbook.engine.executor import CLEANUP_SECONDS
from evalbook.engine.harness import harness_named
from evalbook.engine.threads import Threads
from evalbook.errors import DataError, UsageError
from evalbook.values import Json, to_json


class Stage:
    """Async code runs on the loop, and all sync code on one thread, as SQLite's connections need.

    On the loop, a sync setup would stall other conversations, and pass for their agents' latency.
    """

    state: Any = None
    _generator: Any = None
    _running: "asyncio.Future[Any] | None" = None

    def __init__(self, agent: Callable[..., Any], states: States) -> None:
        self.ending: dict[str, Json] = {}
        """`state` as it was at the end, if that is JSON."""
        self._states = states
        self._is_on_loop = is_async(agent) or inspect.isasyncgenfunction(agent)
        self._thread, self._other_thread = Threads(), Threads()
        self._inherited, self._context = contextvars.copy_context(), contextvars.copy_context()

    @contextlib.asynccontextmanager
    async def set_up(self, setup: Callable[[], Any] | None) -> AsyncIterator[None]:
        with contextlib.closing(self._thread), contextlib.closing(self._other_thread):
            try:
                if setup:
                    self.state = await self._apart("Setup", self._begin, setup)
                    self._share_context()
                    parts = await self._apart("Start state", self._states.admit, self.state)
                yield
                if setup:
                    self.ending = await self._apart("End state", self._end, parts)
            except BaseException:
                with contextlib.suppress(Exception):  # The first error is the one that tells.
                    await self._clean_up()
                raise
            if (returned := await self._clean_up()) is not None:
                self.ending = {"state": returned}

    async def reply(self, agent: Callable[[], Any]) -> Any:
        value = agent() if self._is_on_loop else await self._call(agent)
        value = await value if inspect.isawaitable(value) else value
        if isinstance(value, GeneratorType):
            return (await self._call(Stream().read, value)).output()
        if isinstance(value, AsyncGeneratorType):
            return (await Stream().async_read(value)).output()
        return value

    async def aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For code that may block, and does not touch the state."""
        if is_async(function):
            return await function(*arguments)
        return await self._other_thread.run(function, *arguments)

    def _begin(self, setup: Callable[[], Any]) -> Any:
        made = setup()
        if isinstance(made, contextlib.ContextDecorator | contextlib.AsyncContextDecorator):
            made = getattr(made, "gen", made)  # Of @contextmanager.
        if not isinstance(made, GeneratorType | AsyncGeneratorType):
            return made
        self._generator = made
        return _first(made) if isinstance(made, GeneratorType) else _async_first(made)

    def _share_context(self) -> None:
        """What the setup has set, the agent sees, wherever each of them runs."""
        for variable, value in self._context.items():
            if variable not in self._inherited or self._inherited[variable] is not value:
                variable.set(value)
        for variable, value in contextvars.copy_context().items():
            self._context.run(variable.set, value)

    def _end(self, parts: list[Part]) -> dict[str, Json]:
        require_unshared(parts)
        with contextlib.suppress(DataError):
            return {"state": to_json(self.state, "state")}
        return {}

    async def _clean_up(self) -> Json:
        """Returns what the generator does."""
        if self._generator is None:
            return None
        if self._running and not self._running.done():
            # A thread cannot be cancelled. If the agent's turn does not end, another thread serves.
            is_in_setup = getattr(self._generator, "gi_running", False)
            await asyncio.wait(
                [self._running], timeout=None if is_in_setup else CLEANUP_SECONDS / 2
            )
            self._context = self._context if self._running.done() else self._context.copy()
        is_sync = isinstance(self._generator, GeneratorType)
        return await self._apart("Cleanup", _rest if is_sync else _async_rest, self._generator)

    async def _apart(self, name: str, function: Callable[..., Any], argument: Any) -> Any:
        def call() -> Any:
            with harness_named(name):
                return function(argument)

        value = function(argument) if is_async(function) else await self._call(call)
        if not inspect.iscoroutine(value):
            return value
        with harness_named(name):
            return await value

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def outcome() -> tuple[Any, BaseException | None]:
            try:
                return self._context.run(function, *arguments), None
            except BaseException as error:  # The pool would turn a SystemExit into a cancellation.
                return None, error

        self._running = self._thread.run(outcome)
        value, error = await asyncio.shield(self._running)
        if error:
            raise error
        return value


_YIELD_ONCE = "A setup that is a generator must yield the state exactly once."


def _first(generator: Any) -> Any:
    for state in generator:
        return state
    raise UsageError(_YIELD_ONCE)


async def _async_first(generator: Any) -> Any:
    async for state in generator:
        return state
    raise UsageError(_YIELD_ONCE)


def _rest(generator: Any) -> Json:
    """No error is thrown into it, so it cleans up without a `finally`."""
    with contextlib.closing(generator):
        try:
            next(generator)
        except StopIteration as end:
            return to_json(end.value, "What the setup returned")
    raise UsageError(_YIELD_ONCE)


async def _async_rest(generator: Any) -> None:
    async with contextlib.aclosing(generator):
        async for _ in generator:
            raise UsageError(_YIELD_ONCE)
