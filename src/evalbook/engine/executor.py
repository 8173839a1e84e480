"""Where calls run. This is all that differs between one process and many."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

from evalbook.binding.steps import Step
from evalbook.engine.calls import Attempt, Failure, RunData, StepCall
from evalbook.engine.threads import Threads
from evalbook.rows.results import SpanRow
from evalbook.tracing.spans import new_span_id

CHEAP_MICROSECONDS = 10_000

CLEANUP_SECONDS = 4
"""How long a conversation that is given up on gets to clean up its state."""

CALL_TIMEOUT: ContextVar[float | None] = ContextVar("call_timeout", default=None)
"""The seconds that the running call was given, for code that can end itself."""


class Executor(Protocol):
    async def perform(self, steps: Sequence[Step], subject: RunData, span_id: str) -> list[Attempt]:
        """Call the first step under this span id, and go on to the next while that is cheap.

        Only the last attempt can be a failure. There is none if a stop came before the first.
        """


class LocalExecutor:
    """Async code on the running loop, and sync code on threads."""

    def __init__(
        self,
        threads: Threads,
        timeout: float | None,
        on_span: Callable[[SpanRow], None] | None = None,
        may_go_on: Callable[[], bool] = lambda: True,
        on_more_time: Callable[[float], object] = lambda seconds: None,
    ) -> None:
        self._threads, self._timeout, self._on_more_time = threads, timeout, on_more_time
        self._on_span, self._may_go_on = on_span, may_go_on

    async def perform(self, steps: Sequence[Step], subject: RunData, span_id: str) -> list[Attempt]:
        call = StepCall(steps[0], subject, span_id, self._on_span)
        if self._timeout is not None:
            return [await self.complete(call)]
        attempts: list[Attempt] = []
        following: StepCall | None = call
        while following:
            if not following.step.is_async:
                # A hop to a thread costs more than a cheap evaluator, so sync steps share one.
                following = await self._threads.run(self._start_each, following, steps, attempts)
            if following:
                attempts.append(await following.finish(self._threads))
                following = self._next_call(following, steps, attempts)
        return attempts

    async def complete(self, call: StepCall) -> Attempt:
        if self._timeout is None:
            return await (
                call.finish(self._threads) if call.step.is_async else self._on_thread(call)
            )
        # Not asyncio.timeout, which would wait for code that ignores its cancellation.
        call.start_clock()
        CALL_TIMEOUT.set(self._timeout)
        running = asyncio.create_task(
            call.finish(self._threads) if call.step.is_async else self._on_thread(call)
        )
        try:
            await asyncio.wait([running], timeout=self._timeout)
            # The system and the harness each get the whole timeout.
            while call.harness and not running.done():
                if (left := self._timeout - max(call.seconds_used())) <= 0:
                    break
                self._on_more_time(left)
                await asyncio.wait([running], timeout=max(left, 0.01))
            if running.done():
                return running.result()
            own, apart = call.seconds_used()
            return call.failed(Failure.timed_out(self._timeout, in_harness=apart > own))
        finally:
            if running.cancel() and call.harness:
                self._on_more_time(CLEANUP_SECONDS)
                await asyncio.wait([running], timeout=CLEANUP_SECONDS)

    async def _on_thread(self, call: StepCall) -> Attempt:
        return await self._threads.run(call.start) or await call.finish(self._threads)

    def _start_each(
        self, call: StepCall | None, steps: Sequence[Step], attempts: list[Attempt]
    ) -> StepCall | None:
        """Returns the call, if any, that must go on from the loop."""
        while call and not call.step.is_async and (attempt := call.start()):
            attempts.append(attempt)
            call = self._next_call(call, steps, attempts)
        return call

    def _next_call(
        self, last: StepCall, steps: Sequence[Step], attempts: list[Attempt]
    ) -> StepCall | None:
        """`None` when the driver should have the attempts first: to store, retry or pause."""
        done, attempt = len(attempts), attempts[-1]
        if done == len(steps) or attempt.spans or attempt.cache_use or attempt.failure:
            return None
        if attempt.end_time - attempts[0].start_time >= CHEAP_MICROSECONDS or not self._may_go_on():
            return None
        return StepCall(steps[done], last.subject, new_span_id(), self._on_span)
