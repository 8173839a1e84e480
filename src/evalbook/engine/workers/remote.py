"""Shares calls out among workers as they join and leave, in orders sized by how long calls take."""

import asyncio
import contextlib
import itertools
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from evalbook.binding.fingerprints.inputs import gather_from_worker
from evalbook.binding.steps import Step
from evalbook.caching.calls import Cache
from evalbook.engine.calls import Attempt, Failure, RunData
from evalbook.engine.interrupts import Stop
from evalbook.engine.limits import RateLimiter
from evalbook.engine.options import Options
from evalbook.engine.threads import Threads
from evalbook.engine.workers.bundle import StepKey
from evalbook.engine.workers.cache import CacheDesk
from evalbook.engine.workers.protocol import (
    Answer,
    CallRequest,
    Channel,
    Order,
    OrderResult,
    Outbox,
    WorkerDied,
    WorkerHung,
    WorkerPool,
)
from evalbook.rows.clock import now
from evalbook.rows.results import TASK

_LOOK_EVERY_SECONDS = 1
_QUIET_LOOKS = 10
_SECONDS_TO_NOTICE = 0.1
"""For a scheduler to stop listing a worker that has died."""

_ORDER_MICROSECONDS = 20_000
"""Long enough to pay for the journey, and short enough that a death repeats little."""


class Link:
    """One connected worker, and the orders that it has."""

    def __init__(self, name: str, threads: int, channel: Channel, background: Threads) -> None:
        self.name, self.threads = name, threads
        self.orders: dict[int, Order] = {}
        self.on_threads = 0
        """How many of the orders need a thread."""
        self._channel, self._background = channel, background
        self._outbox: Outbox[Order | Answer] = Outbox()
        self.desk = CacheDesk(self._outbox.put)

    def give(self, order: Order, cache: Cache | None) -> None:
        self.orders[order.number] = order
        self.on_threads += order.needs_thread
        if cache:
            self.desk.admit(order.number, cache)
        self._outbox.put(order)

    async def keep_sending(self) -> None:
        with contextlib.suppress(WorkerDied):  # Its last replies may still be there to read.
            while True:
                await self._send(await self._outbox.take())

    async def replies(self) -> list[OrderResult]:
        replies = []
        for message in await self._channel.receive():
            if isinstance(message, OrderResult):
                self.on_threads -= self.orders.pop(message.number).needs_thread
                self.desk.dismiss(message.number)
                replies.append(message)
            else:
                self.desk.take(message)
        return replies

    async def _send(self, messages: list[Order | Answer]) -> None:
        for has_attachments, group in itertools.groupby(messages, _has_attachments):
            if not has_attachments:
                await self._channel.send(pickle.dumps(list(group)))
                continue
            for order in group:  # One at a time and off the loop, since this loads their bytes.
                await self._channel.send(await self._background.run(pickle.dumps, [order]))


def _has_attachments(message: Order | Answer) -> bool:
    return isinstance(message, Order) and any(each.attachments for each in message.requests)


class Listener(Protocol):
    has_state: bool
    """Whether calls that are given up on need a moment to clean up."""
    calls: int
    """How many are running or waiting."""

    def look_again(self) -> None:
        """There may be room for more orders."""

    def replied(self, reply: OrderResult) -> None: ...

    def lost(self, link: Link, death: WorkerDied) -> None: ...

    def warn(self, message: str) -> None: ...

    def failed(self, error: Exception) -> None:
        """The pool cannot be used any more."""


class Links:
    def __init__(self, pool: WorkerPool, background: Threads, listener: Listener) -> None:
        self._pool, self._background, self._listener = pool, background, listener
        self.connected: list[Link] = []
        self._attending: dict[str, asyncio.Task[None]] = {}
        self._unreachable: set[str] = set()
        self._is_due = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    def count_workers(self) -> int:
        """With those that are connecting, unless that has failed before."""
        return len(self._attending.keys() - self._unreachable)

    async def close(self) -> None:
        tasks = [self._watching, *self._attending.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def _watch(self) -> None:
        empty_looks = 0
        try:
            while True:
                self._is_due.clear()
                workers = await self._background.run(self._pool.workers, self._listener.calls)
                empty_looks = 0 if workers else empty_looks + 1
                if empty_looks == _QUIET_LOOKS:
                    self._listener.warn("No worker is left. Waiting for one to join.")
                for name in workers.keys() - self._attending.keys():
                    self._attending[name] = asyncio.create_task(self._attend(name, workers[name]))
                for name in self._attending.keys() - workers.keys():
                    self._attending[name].cancel()
                self._listener.look_again()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY_SECONDS):
                        await self._is_due.wait()
        except Exception as error:
            self._listener.failed(error)

    async def _attend(self, name: str, threads: int) -> None:
        try:
            channel = await self._pool.connect(name)
            self._unreachable.discard(name)
            await self._use(Link(name, threads, channel, self._background), channel)
            await asyncio.sleep(_SECONDS_TO_NOTICE)
            self._is_due.set()
        except WorkerDied as death:
            if name not in self._unreachable:  # It is tried again for as long as it is listed.
                self._unreachable.add(name)
                self._listener.warn(f"The worker {name} cannot be reached: {death}.")
        except Exception as error:
            self._listener.failed(error)
        finally:
            del self._attending[name]

    async def _use(self, link: Link, channel: Channel) -> None:
        death, is_fit = WorkerDied("it left the cluster"), True
        sending = asyncio.create_task(link.keep_sending())
        sending.add_done_callback(self._report_failure)
        self.connected.append(link)
        try:
            while is_fit:
                self._listener.look_again()
                for reply in await link.replies():
                    self._listener.replied(reply)
                    is_fit = not reply.is_last
        except WorkerDied as error:
            death, is_fit = error, False
        finally:
            sending.cancel()
            link.desk.close()
            self.connected.remove(link)
            if link.orders:
                self._listener.lost(link, death)
            is_busy = bool(link.orders) and not self._listener.has_state
            await channel.close(at_once=is_busy or not is_fit)

    def _report_failure(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._listener.failed(error)


@dataclass(slots=True, eq=False)
class _Waiting:
    request: CallRequest
    needs_thread: bool
    limiter: RateLimiter
    cache: Cache | None
    reply: "asyncio.Future[list[Attempt]]"
    sent_at: int = 0
    was_lost: bool = False
    is_on_trial: bool = False
    """It is alone on its worker, so a death is its doing."""

    def answer(self, attempts: list[Attempt]) -> None:
        if not self.reply.done():
            self.reply.set_result(attempts)


class RemoteExecutor:
    def __init__(
        self,
        pool: WorkerPool,
        threads: Threads,
        limiters: dict[str, RateLimiter],
        stop: Stop,
        options: Options,
        has_state: bool,
    ) -> None:
        self.has_state, self.calls = has_state, 0
        self._limiters, self._stop, self._options = limiters, stop, options
        self._is_shared = pool.shares_workers
        self._places = {experiment_id: at for at, experiment_id in enumerate(limiters)}
        self._waiting: deque[_Waiting] = deque()
        self._suspects: deque[_Waiting] = deque()
        self._sent: dict[int, list[_Waiting]] = {}
        self._trials: set[Link] = set()
        self._numbers = itertools.count()
        self._sending_due = self._has_ended = False
        self._microseconds: dict[StepKey, float] = {}
        self._caches: dict[tuple[str, bool], Cache] = {}
        self._links = Links(pool, threads, self)

    async def perform(self, steps: Sequence[Step], subject: RunData, span_id: str) -> list[Attempt]:
        at, limiter = self._places[subject.experiment_id], self._limiters[subject.experiment_id]
        is_async = self._is_shared and steps[0].is_async
        if self._is_shared:  # An async step must not hold a thread while it waits.
            steps = list(itertools.takewhile(lambda step: step.is_async == is_async, steps))
        if cache := subject.cache:
            subject = replace(subject, cache=self._for_workers(subject.experiment_id, cache))
        keys = [(at, step.key) for step in steps]
        request = CallRequest(keys, subject, span_id, subject.attachments())
        reply = asyncio.get_running_loop().create_future()
        waiting = _Waiting(request, not is_async, limiter, cache, reply)
        # A run that has begun goes ahead of those that have not.
        (self._waiting.append if steps[0].key == TASK else self._waiting.appendleft)(waiting)
        self.look_again()
        self.calls += 1
        try:
            attempts: list[Attempt] = await waiting.reply
        finally:
            self.calls -= 1
        for step, attempt in zip(steps, attempts, strict=False):
            if attempt.inputs:
                gather_from_worker(step.inputs, attempt.inputs)
        return attempts

    async def close(self) -> None:
        """Also ends the work in flight."""
        self._has_ended = True
        await self._links.close()

    def look_again(self) -> None:
        if not self._sending_due and (self._waiting or self._suspects):
            self._sending_due = True
            asyncio.get_running_loop().call_soon(self._send)

    def replied(self, reply: OrderResult) -> None:
        for waiting, attempts in zip(self._sent.pop(reply.number), reply.attempts, strict=True):
            if not attempts:
                self._waiting.appendleft(waiting)
                continue
            step, took = waiting.request.steps[0], attempts[-1].end_time - attempts[0].start_time
            # Quick to rise and slow to fall, so that slow calls seldom share an order.
            self._microseconds[step] = max(took, 0.9 * self._microseconds.get(step, 0))
            waiting.answer(attempts)

    def lost(self, link: Link, death: WorkerDied) -> None:
        lost = [each for number in link.orders for each in self._sent.pop(number, ())]
        if self._has_ended:
            self._waiting += lost
        elif failure := self._fault_of(lost, death):
            lost[0].answer([Attempt(lost[0].request.span_id, lost[0].sent_at, now(), [], failure)])
        else:
            if not isinstance(death, WorkerHung):
                self.warn(
                    f"The worker {link.name} is gone: {death}. Calls to make again: {len(lost):,}."
                )
            # Trying many calls one by one is slow, and most deaths are no call's doing.
            for each in reversed(lost):
                is_suspect = each.was_lost or not self._is_shared or len(lost) == 1
                (self._suspects if is_suspect else self._waiting).appendleft(each)
                each.was_lost = True
        self.look_again()

    def warn(self, message: str) -> None:
        self._options.log.warning(message)

    def failed(self, error: Exception) -> None:
        self._stop.request("error", error)
        self._has_ended = True
        self.look_again()

    def _for_workers(self, experiment_id: str, cache: Cache) -> Cache:
        """Without the location, which may hold a password. One object is pickled only once."""
        key = experiment_id, cache.is_retry
        if key not in self._caches:
            self._caches[key] = cache._replace(location="")
        return self._caches[key]

    def _fault_of(self, lost: list[_Waiting], death: WorkerDied) -> Failure | None:
        """Set when the death can only be the doing of one call."""
        is_alone, timeout = len(lost) == len(lost[0].request.steps) == 1, self._options.timeout
        if is_alone and isinstance(death, WorkerHung) and timeout:
            return Failure.timed_out(timeout)
        if lost[0].is_on_trial:
            return Failure("WorkerDied", f"the call killed its worker: {death}")
        return None

    def _send(self) -> None:
        self._sending_due = False
        self._turn_back()
        if self._has_ended:
            return
        paused = [each for each in self._waiting if not each.limiter.is_open()]
        for each in paused:
            self._waiting.remove(each)
        self._trials = {link for link in self._trials if link.orders}
        links = [link for link in self._links.connected if link not in self._trials]
        if self._suspects:
            self._try_suspects([link for link in links if not link.orders])
        elif links:
            self._share_out(links)
        if paused:
            self._waiting.extendleft(reversed(paused))
            self._sending_due = True
            asyncio.get_running_loop().call_later(0.01, self._send)

    def _turn_back(self) -> None:
        for queue in (self._waiting, self._suspects):
            for each in [each for each in queue if self._has_ended or each.limiter.stop.reason]:
                if self._has_ended or each.reply.done() or each.request.steps[0][1] == TASK:
                    queue.remove(each)
                    each.answer([])

    def _try_suspects(self, idle: list[Link]) -> None:
        for link in idle[: len(self._suspects)]:
            suspect = self._suspects.popleft()
            del suspect.request.steps[1:]
            suspect.is_on_trial = True
            self._trials.add(link)
            self._give(link, [suspect])

    def _share_out(self, links: list[Link]) -> None:
        even_share = -(-self._options.concurrency // self._links.count_workers())

        def room(link: Link) -> int:
            most = max(even_share, link.threads)
            if not self._waiting[0].needs_thread:
                return most - (len(link.orders) - link.on_threads)
            # On a shared worker, one order runs on each thread while the next is on its way.
            return min(most, link.threads * (2 if self._is_shared else 1)) - link.on_threads

        while self._waiting and (free := [link for link in links if room(link) > 0]):
            share = -(-len(self._waiting) // sum(map(room, free)))
            link = min(free, key=lambda link: len(link.orders) / link.threads)
            self._give(link, self._next_order(share))

    def _next_order(self, most: int) -> list[_Waiting]:
        order: list[_Waiting] = []
        duration = 0.0
        while self._waiting and duration < _ORDER_MICROSECONDS and len(order) < most:
            each = self._waiting[0]
            expected = self._microseconds.get(each.request.steps[0], _ORDER_MICROSECONDS)
            is_slow = expected >= _ORDER_MICROSECONDS
            if order and (is_slow or each.needs_thread != order[0].needs_thread):
                break
            order.append(self._waiting.popleft())
            # A call with attachments ends its order, whose bytes are all in memory at once.
            duration += _ORDER_MICROSECONDS if each.request.attachments else expected
        return order

    def _give(self, link: Link, calls: list[_Waiting]) -> None:
        number = next(self._numbers)
        self._sent[number], calls[0].sent_at = calls, now()
        order = Order(number, calls[0].needs_thread, [each.request for each in calls])
        link.give(order, calls[0].cache)  # The plans have one store.
