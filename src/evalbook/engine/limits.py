"""Decides whether a call may start: the budget, the user's rate limit, and the provider's."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Iterator

from evalbook.engine.calls import Failure
from evalbook.engine.interrupts import Stop, settle
from evalbook.engine.options import Options
from evalbook.engine.warnings import RunWarnings
from evalbook.rows.results import Spending
from evalbook.tracing.prices import cost_of, why_unpriced
from evalbook.tracing.usage import ModelCall

_RUNS_BEFORE_WARNING = 3

MAX_THROTTLED_SECONDS = 300
"""How long one call, or one step with no success at all, waits out 429s."""
MAX_BACK_OFF_SECONDS = 30
_LEAST_TO_LEND = 20
"""At a lower concurrency the wait for a commit is short, and code may count on the limit."""

_random = random.Random()


class Budget:
    def __init__(self, options: Options, warnings: RunWarnings, stop: Stop) -> None:
        self._limit, self._prices = options.max_cost, options.prices or {}
        self._warnings, self._stop = warnings, stop
        self._spent, self._runs = Spending(), 0

    def charge(self, calls: list[ModelCall], spending: Spending) -> None:
        self._spent = self._spent.plus(spending)
        if self._limit is None:
            for gap in filter(None, (call.gap for call in calls)):
                self._warnings.once(gap, f"The cost is unknown. {gap}")
        elif spending.spent is None:
            paid = (each for each in calls if not each.replayed)
            call = next(each for each in paid if cost_of(each, self._prices) is None)
            self._warnings.once("price", _unknown_price(call), is_error=True)
            self._stop.request("budget")
        elif (self._spent.spent or 0) >= self._limit * (1 - 1e-9):
            self._warnings.once("budget", f"The budget of ${self._limit:g} is spent.")
            self._stop.request("budget")

    def count_run(self) -> None:
        self._runs += 1
        if self._runs == _RUNS_BEFORE_WARNING:
            self.warn_if_blind()

    def warn_if_blind(self) -> None:
        if self._limit and self._runs and not self._spent.model_calls:
            self._warnings.once(
                "no calls",
                "No model call has been seen, so max_cost limits nothing. Calls are read from "
                "OpenTelemetry spans: instrument your client, as with OpenAIInstrumentor.",
            )


def _unknown_price(call: ModelCall) -> str:
    model, cause = call.model or "MODEL", why_unpriced(call)
    return (
        f"max_cost cannot be kept, so the experiment stops. {cause} Prices are given as "
        f"prices={{{model!r}: (input, output)}}, in dollars for a million tokens."
    )


def back_off(failures: int) -> float:
    """Seconds to wait after this many failures in a row: about 0.5, 1, 2, 4 and so on."""
    return min(0.5 * 2.0 ** min(failures - 1, 10), MAX_BACK_OFF_SECONDS) * _random.uniform(0.5, 1)


class SharedLimits:
    """The user's limits, which hold for all experiments of one call together."""

    def __init__(self, options: Options) -> None:
        self.concurrency = options.concurrency
        self.interval = 1 / options.rate_limit if options.rate_limit else 0.0
        self.next_start, self.calls, self.was_throttled = 0.0, 0, False
        self.can_lend = self.concurrency >= _LEAST_TO_LEND and not self.interval
        self.lent = 0
        """How many runs in flight have given their room to another."""
        self.room: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.vacated = asyncio.Event()

    async def vacancy(self) -> None:
        """Wait until a job ends, or a pause begins or may have ended."""
        self.vacated.clear()
        if self.was_throttled:
            asyncio.get_running_loop().call_later(0.02, self.vacated.set)
        await self.vacated.wait()

    def make_room(self) -> None:
        settle(self.room)
        self.room = self.room.get_loop().create_future()


class RateLimiter:
    """A 429 pauses one experiment and halves its calls in flight. Each success then adds one."""

    def __init__(self, shared: SharedLimits, stop: Stop) -> None:
        self._shared, self.stop = shared, stop
        self._window, self._calls, self._paused_until = shared.concurrency, 0, 0.0
        self._refused_since: dict[str, float] = {}
        # Evaluators have a queue of their own, so that they do not wait behind paced tasks.
        self._queues = {True: asyncio.Lock(), False: asyncio.Lock()}

    def is_open(self) -> bool:
        return time.monotonic() >= self._paused_until

    def may_go_on(self) -> bool:
        return self.is_open() and not self.stop.abandoned.done()

    def allowed(self) -> int:
        """How many calls may be in flight now."""
        return self._window if self.is_open() or self.stop.reason else 0

    async def enter(self, *, starts_run: bool) -> bool:
        """Wait for a turn. A run that has not begun gets none once the experiment is stopping."""
        shared = self._shared
        if (shared.was_throttled or shared.interval) and self._delay(starts_run) > 0:
            async with self._queues[starts_run]:
                while (delay := self._delay(starts_run)) > 0:
                    wakers = [shared.room, self.stop.requested] if starts_run else [shared.room]
                    await asyncio.wait(wakers, timeout=min(delay, 1), return_when="FIRST_COMPLETED")
        if starts_run and self.stop.reason:
            return False
        if starts_run and shared.interval:
            # Counting from the due time keeps late timers from lowering the rate.
            due = time.monotonic() - min(shared.interval / 2, 0.002)
            shared.next_start = max(shared.next_start, due) + shared.interval
        self._calls += 1
        shared.calls += 1
        return True

    @contextlib.contextmanager
    def lending_room(self, *, if_possible: bool) -> Iterator[bool]:
        """Let one more run start meanwhile. Yields whether it does."""
        shared = self._shared
        has_room = shared.can_lend and not shared.was_throttled and shared.lent < shared.concurrency
        if is_lent := if_possible and has_room:
            shared.vacated.set()
        shared.lent += is_lent
        try:
            yield is_lent
        finally:
            shared.lent -= is_lent

    def leave(self) -> None:
        self._calls -= 1
        self._shared.calls -= 1
        if self._shared.was_throttled:
            self._shared.make_room()

    def succeeded(self, step: str) -> None:
        if self._refused_since:
            self._refused_since.pop(step, None)
        if self._window < self._shared.concurrency and self.is_open():
            self._window += 1
            self._shared.make_room()

    def throttle(self, step: str, failure: Failure, refusals: int, since: float) -> float | None:
        """Pause for a 429 and return the seconds, or `None` if that would be past the limit."""
        now = time.monotonic()
        seconds = failure.retry_after or back_off(refusals + 1)
        since = min(since, self._refused_since.setdefault(step, now))
        if now + seconds - since > MAX_THROTTLED_SECONDS:
            return None
        if self.is_open():
            self._window = max(1, min(self._window, self._calls + 1) // 2)
        self._paused_until = max(self._paused_until, now + seconds)
        self._shared.was_throttled = True
        self._shared.vacated.set()
        return seconds

    def _delay(self, starts_run: bool) -> float:
        shared = self._shared
        if starts_run and self.stop.reason:
            return 0
        if self._calls >= self._window or shared.calls >= shared.concurrency:
            return math.inf
        return max(self._paused_until, shared.next_start if starts_run else 0) - time.monotonic()
