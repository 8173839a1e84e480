"""Where calls run. This is all that differs between one process and many."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Protocol

from evalbook.binding.steps import Step
from evalbook.engine.calls import Attempt, Call, Subject
from evalbook.engine.failures import Failure
from evalbook.engine.threads import Threads
from evalbook.rows.results import SpanRow
from evalbook.tracing.ids import new_span_id


class Place(Protocol):
    async def perform(self, steps: Sequence[Step], subject: Subject, span_id: str) -> list[Attempt]:
        """Call the first step under this span id, and go on to the next while that is cheap.

        Only the last attempt can be a failure. There is none if a stop came before the first.
        """


class LocalPlace:
    """Async code on the running loop, and sync code on threads."""

    def __init__(
        self,
        threads: Threads,
        timeout: float | None,
        on_span: Callable[[SpanRow], None] | None = None,
        may_go_on: Callable[[], bool] = lambda: True,
    ) -> None:
        self._threads, self._timeout = threads, timeout
        self._on_span, self._may_go_on = on_span, may_go_on

    async def perform(self, steps: Sequence[Step], subject: Subject, span_id: str) -> list[Attempt]:
        calls = [Call(steps[0], subject, span_id, self._on_span)]
        if self._timeout is None and not steps[0].is_async:
            # A hop to a thread costs more than a cheap evaluator, so sync steps share one.
            for step in steps[1:]:
                if step.is_async:
                    break
                calls.append(Call(step, subject, new_span_id(), self._on_span))
        await self.complete(calls)
        return [call.attempt for call in calls if call.attempt]

    def complete(self, calls: list[Call]) -> Coroutine[None, None, None]:
        """Leaves an attempt on each call that was made."""
        if self._timeout is None:
            return self._run(calls)
        return self._run_within(self._timeout, calls[0])

    def _run(self, calls: list[Call]) -> Coroutine[None, None, None]:
        return calls[0].finish() if calls[0].step.is_async else self._run_on_thread(calls)

    async def _run_on_thread(self, calls: list[Call]) -> None:
        last = await self._threads.run(self._start_each, calls)
        if last.pending is not None:
            await last.finish()

    def _start_each(self, calls: list[Call]) -> Call:
        for call in calls:
            call.start()
            if not call.attempt or call.attempt.failure or not self._may_go_on():
                break
        return call

    async def _run_within(self, seconds: float, call: Call) -> None:
        # Not asyncio.timeout, which would wait for code that ignores its cancellation.
        call.start_clock()
        running = asyncio.create_task(self._run([call]))
        try:
            await asyncio.wait([running], timeout=seconds)
            if running.done():
                running.result()
            else:
                call.fail(Failure("TimeoutError", f"timed out after {seconds:g} s"))
        finally:
            running.cancel()
