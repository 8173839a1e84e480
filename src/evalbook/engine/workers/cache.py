"""Workers use the cache through the driver, so they need no store, and can wait for each other."""

import asyncio
import itertools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalbook.caching.calls import Cache, Holder, Operation
from evalbook.engine.workers.protocol import Answer, Question
from evalbook.errors import StoreError

_NO_DRIVER = "The process that runs the experiment is out of reach."


class Questions:
    """The worker's side. It needs no loop, since a sync call in async code blocks that."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send, self._numbers, self._pid = send, itertools.count(), os.getpid()
        self._open: dict[int, Future[Answer]] = {}
        self._is_closed = False

    def tell(self, question: Question) -> None:
        if os.getpid() == self._pid:
            self._send(pickle.dumps([question]))

    async def ask(self, question: Question, *, blocks: bool) -> Any:
        question.number = next(self._numbers)
        future = self._open[question.number] = Future()
        future.set_running_or_notify_cancel()
        if self._is_closed or os.getpid() != self._pid:  # No answer reaches a forked child.
            raise StoreError(_NO_DRIVER)
        self.tell(question)
        answer = future.result() if blocks else await asyncio.wrap_future(future)
        if answer.error is not None:
            raise StoreError(answer.error)
        return answer.value

    def settle(self, answer: Answer) -> None:
        if future := self._open.pop(answer.number, None):
            future.set_result(answer)

    def close(self) -> None:
        self._is_closed = True
        for number in list(self._open):
            self.settle(Answer(number, error=_NO_DRIVER))


class DriversKeeper(NamedTuple):
    """The cache's `Keeper` for one call."""

    questions: Questions
    order: int
    span_id: str

    async def use(self, operation: Operation, *, writes: bool, blocks: bool) -> Any:
        question = Question(self.order, self.span_id, "use", operation, {"writes": writes})
        return await self.questions.ask(question, blocks=blocks)

    async def claim(self, key: str, holder: Holder, *, waits: bool, blocks: bool) -> None:
        question = Question(self.order, self.span_id, "claim", key, {"waits": waits})
        await self.questions.ask(question, blocks=blocks)

    def release(self, key: str, holder: Holder) -> None:
        self.questions.tell(Question(self.order, self.span_id, "release", key))


@dataclass(eq=False)
class _Call:
    """Stands in for a worker's call as the holder of entries."""

    span_id: str
    goes_on: bool = True

    def is_recording(self) -> bool:
        return self.goes_on


class CacheDesk:
    """The driver's side, for one worker. What a call holds is free once it, or the worker, ends."""

    def __init__(self, send: Callable[[Answer], None]) -> None:
        self._send = send
        self._caches: dict[int, Cache] = {}
        self._calls: dict[int, _Call] = {}
        """By order, whose calls come one after another."""
        self._answering: set[asyncio.Task[None]] = set()

    def admit(self, order: int, cache: Cache) -> None:
        self._caches[order] = cache

    def dismiss(self, order: int) -> None:
        self._caches.pop(order, None)
        self._end_call(order)

    def take(self, question: Question) -> None:
        task = asyncio.create_task(self._answer(question))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    def close(self) -> None:
        for order in list(self._caches):
            self.dismiss(order)
        for task in self._answering:
            task.cancel()

    async def _answer(self, question: Question) -> None:
        cache, call = self._caches.get(question.order), self._calls.get(question.order)
        if question.method == "release":
            if cache and call and call.span_id == question.span_id:
                cache.keeper.release(question.about, call)
            return
        answer = Answer(question.number)
        try:
            if cache is None:
                raise StoreError("The call is over.")
            if question.method == "claim":
                holder = self._call_of(question)
                await cache.keeper.claim(question.about, holder, **question.options, blocks=False)
            else:
                using = cache.keeper.use(question.about, **question.options, blocks=False)
                answer.value = await using
        except Exception as error:
            answer.error = str(error)
        self._send(answer)

    def _call_of(self, question: Question) -> _Call:
        call = self._calls.get(question.order)
        if call is None or call.span_id != question.span_id:
            self._end_call(question.order)
            call = self._calls[question.order] = _Call(question.span_id)
        return call

    def _end_call(self, order: int) -> None:
        if call := self._calls.pop(order, None):
            call.goes_on = False
