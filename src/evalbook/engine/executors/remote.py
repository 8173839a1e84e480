"""Shares calls out among workers, in orders that are sized by how long the calls take."""

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from evalbook.binding.inputs import gather_from_worker
from evalbook.binding.steps import Step
from evalbook.engine.calls import Attempt, Subject
from evalbook.engine.executors.bundle import StepKey
from evalbook.engine.executors.links import Link, Links
from evalbook.engine.executors.messages import Order, Reply, Request
from evalbook.engine.executors.pool import Pool, WorkerDied, WorkerHung
from evalbook.engine.failures import Failure
from evalbook.engine.options import Options
from evalbook.engine.rate_limiter import RateLimiter
from evalbook.engine.runtime.stop import Stop
from evalbook.engine.runtime.threads import Threads
from evalbook.rows.clock import now
from evalbook.rows.results import TASK
from evalbook.store.locations import without_secrets

_ORDER_MICROSECONDS = 20_000
"""Long enough to pay for the journey, and short enough that a death repeats little."""


@dataclass(slots=True, eq=False)
class _Waiting:
    request: Request
    needs_thread: bool
    limiter: RateLimiter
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
        pool: Pool,
        threads: Threads,
        limiters: dict[str, RateLimiter],
        stop: Stop,
        options: Options,
    ) -> None:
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
        self._links = Links(pool, threads, self)

    async def perform(self, steps: Sequence[Step], subject: Subject, span_id: str) -> list[Attempt]:
        at, limiter = self._places[subject.experiment_id], self._limiters[subject.experiment_id]
        is_async = self._is_shared and steps[0].is_async
        if self._is_shared:  # An async step must not hold a thread while it waits.
            steps = list(itertools.takewhile(lambda step: step.is_async == is_async, steps))
        if self._is_shared and (cache := subject.cache):  # Dask's connections are clear text.
            location = without_secrets(cache.location)
            subject = replace(subject, cache=cache._replace(location=location))
        keys = [(at, step.key) for step in steps]
        request = Request(keys, subject, span_id, subject.attachments())
        reply = asyncio.get_running_loop().create_future()
        waiting = _Waiting(request, not is_async, limiter, reply)
        # A run that has begun goes ahead of those that have not.
        (self._waiting.append if steps[0].key == TASK else self._waiting.appendleft)(waiting)
        self.look_again()
        attempts: list[Attempt] = await waiting.reply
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

    def replied(self, reply: Reply) -> None:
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
        link.give(Order(number, calls[0].needs_thread, [each.request for each in calls]))
