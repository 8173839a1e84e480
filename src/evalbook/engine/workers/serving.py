"""What a worker does with the driver's orders: the same calls that the driver would make."""

import asyncio
import contextlib
import functools
import pickle
import threading
from collections.abc import Callable
from typing import TypeAlias

from msgspec.structs import replace

from evalbook.engine.calls import Attempt
from evalbook.engine.executor import LocalExecutor
from evalbook.engine.threads import Threads, background_loop
from evalbook.engine.workers.bundle import CodeBundle
from evalbook.engine.workers.cache import DriversKeeper, Questions
from evalbook.engine.workers.protocol import (
    Answer,
    CallRequest,
    Order,
    OrderResult,
    Outbox,
    WorkerDied,
)
from evalbook.errors import UsageError
from evalbook.tracing.capture import connect
from evalbook.tracing.spans import new_span_id

SetAlarm: TypeAlias = Callable[[float | None], object]
"""Takes the seconds after which the process must end, or `None` to let it live."""

_SECONDS_PAST_TIMEOUT = 1

_opening = threading.Lock()


class CannotLoad(UsageError):
    """The worker lacks something that the bundle refers to, or has it in another form."""


class InDoubt(CannotLoad):
    """Its form may be another."""


class LoadedBundle:
    """A bundle that this process has loaded and checked."""

    def __init__(self, bundle: CodeBundle) -> None:
        self.steps, self.timeout = bundle.steps, bundle.timeout
        self.exports_spans = bool(connect(None, set_global=bundle.set_global_tracer_provider))
        for instrumentor in (cls() for cls in bundle.instrumentors):
            if not instrumentor.is_instrumented_by_opentelemetry:
                instrumentor.instrument()


def load(bundle: bytes) -> LoadedBundle:
    with _opening:  # Another thread's calls would change the values that are being compared.
        return _load(bundle)


def try_loading(bundle: bytes) -> CannotLoad | None:
    try:
        load(bundle)
    except CannotLoad as error:
        return error
    return None


class Server:
    """Answers one driver's orders, on a loop that is left to users' code. Safe from any thread."""

    def __init__(
        self,
        code: LoadedBundle,
        send: Callable[[bytes], None],
        name: str,
        threads: int,
        set_alarm: SetAlarm | None = None,
    ) -> None:
        """Only a worker that makes one call at a time can have `set_alarm`."""
        self._code, self._send, self._set_alarm = code, send, set_alarm
        self._threads, self._turns = _capacity(name, threads)
        self._executor = LocalExecutor(self._threads, code.timeout, on_more_time=self._allow)
        self._questions, self._loop = Questions(send), background_loop()
        self._inbox: asyncio.Queue[list[Order] | None] = asyncio.Queue()
        self._outbox: Outbox[OrderResult] = Outbox()
        self.ended = asyncio.run_coroutine_threadsafe(self._serve(), self._loop)

    def receive(self, messages: list[Order | Answer]) -> None:
        for message in messages:
            if isinstance(message, Answer):
                self._questions.settle(message)
        if orders := [each for each in messages if isinstance(each, Order)]:
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, orders)

    def close(self) -> None:
        """Cancel what is left of the orders."""
        self._questions.close()
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, None)

    async def _serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_sending())
                while orders := await self._inbox.get():
                    for order in orders:
                        tasks.create_task(self._answer(order))
                raise WorkerDied("the driver is gone")
        except* WorkerDied:
            pass

    async def _keep_sending(self) -> None:
        while True:
            self._send(pickle.dumps(await self._outbox.take()))

    async def _answer(self, order: Order) -> None:
        attempts: list[list[Attempt]] = []
        async with self._turns if order.needs_thread else contextlib.nullcontext():
            for request in order.requests:
                # A task gives each request context variables of its own. The last has this one.
                work, is_final = self._perform(order, request), request is order.requests[-1]
                attempts.append(await (work if is_final else asyncio.create_task(work)))
                if (failure := attempts[-1][-1].failure) and failure.throttled:
                    break  # The driver decides when to go on.
            attempts += ([] for _ in order.requests[len(attempts) :])
            if self._set_alarm:
                self._set_alarm(None)
            is_last = bool(self._set_alarm and self._may_still_compute(attempts))
            self._outbox.put(OrderResult(order.number, attempts, is_last))

    def _allow(self, seconds: float) -> None:
        if self._set_alarm:
            self._set_alarm(seconds + _SECONDS_PAST_TIMEOUT)

    def _may_still_compute(self, attempts: list[list[Attempt]]) -> bool:
        """After a timeout. A conversation, which leaves its turns, has threads of its own."""
        failures = (each.failure for run in attempts for each in run if each.output != "null")
        return bool(self._threads.busy) or any(f and f.kind == "TimeoutError" for f in failures)

    async def _perform(self, order: Order, request: CallRequest) -> list[Attempt]:
        code, subject = self._code, request.subject
        steps = [code.steps[key] for key in request.steps]
        attempts: list[Attempt] = []
        while (left := steps[len(attempts) :]) and not (attempts and attempts[-1].failure):
            if code.timeout is not None:
                self._allow(code.timeout)
            span_id = new_span_id() if attempts else request.span_id
            if cache := subject.cache:
                driver = DriversKeeper(self._questions, order.number, span_id)
                subject = replace(subject, cache=cache._replace(driver=driver))
            attempts += await self._executor.perform(left, subject, span_id)
            if use := attempts[-1].cache_use:
                subject = replace(subject, drawn=frozenset(use.places))
        for attempt in attempts:
            attempt.spans_unseen = not code.exports_spans
        return attempts


@functools.cache
def _capacity(name: str, threads: int) -> tuple[Threads, asyncio.Semaphore]:
    """All experiments on a worker share its threads, and what their code keeps on them."""
    return Threads(threads), asyncio.Semaphore(threads)


@functools.lru_cache(maxsize=4)
def _load(packed: bytes) -> LoadedBundle:
    try:
        bundle: CodeBundle = pickle.loads(packed)
        if bundle.to_import:
            with contextlib.suppress(Exception):
                pickle.loads(bundle.to_import)
        code = LoadedBundle(bundle)
    except Exception as error:
        message = f"A worker cannot load the code: {type(error).__name__}: {error}."
        raise CannotLoad(message) from None
    if differences := bundle.differences():
        is_certain, name = max(differences)
        raise (CannotLoad if is_certain else InDoubt)(
            f"{name!r} is not the same in a worker's import of your code as it is here."
        )
    return code
