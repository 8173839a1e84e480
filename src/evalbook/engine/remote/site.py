"""What a worker does with a batch of requests: the same calls that the driver would make."""

import asyncio
import contextlib
import functools
import pickle
import threading
from collections.abc import Callable
from typing import NamedTuple

from evalbook.engine.calls import Attempt, Subject
from evalbook.engine.loop import background_loop
from evalbook.engine.place import LocalPlace
from evalbook.engine.remote.parcel import Parcel
from evalbook.engine.threads import Threads
from evalbook.errors import UsageError
from evalbook.tracing.ids import new_span_id
from evalbook.tracing.providers import connect

NO_REQUESTS = pickle.dumps([])
_SECONDS_PAST_TIMEOUT = 1

_opening = threading.Lock()


class Request(NamedTuple):
    steps: list[str]
    subject: Subject
    span_id: str


class CannotLoad(UsageError):
    """The worker lacks something that the parcel refers to, or has it in another form."""


class InDoubt(CannotLoad):
    """Its form may be another."""


def try_loading(parcel: bytes) -> CannotLoad | None:
    try:
        _open(parcel)
    except CannotLoad as error:
        return error
    return None


def serve_batch(
    parcel: bytes, requests: bytes, set_alarm: Callable[[float], object] = lambda seconds: None
) -> bytes:
    """Returns a list of attempts for each request. It is empty for one that was not begun.

    Before each call that has a timeout, `set_alarm` gets the seconds by which it must be over.
    """
    serving = _open(parcel).serve(pickle.loads(requests), set_alarm)
    return pickle.dumps(asyncio.run_coroutine_threadsafe(serving, background_loop()).result())


def has_hung_calls() -> bool:
    return _threads().busy > 0


class _Site:
    def __init__(self, parcel: Parcel) -> None:
        self._steps, self._timeout = parcel.steps, parcel.timeout
        self._place = LocalPlace(_threads(), parcel.timeout)
        self._exports_spans = bool(connect(None, set_global=parcel.set_global_tracer_provider))
        for instrumentor in (cls() for cls in parcel.instrumentors):
            if not instrumentor.is_instrumented_by_opentelemetry:
                instrumentor.instrument()

    async def serve(
        self, requests: list[Request], set_alarm: Callable[[float], object]
    ) -> list[list[Attempt]]:
        replies: list[list[Attempt]] = []
        for request in requests:
            replies.append(await asyncio.create_task(self._perform(request, set_alarm)))
            if (failure := replies[-1][-1].failure) and failure.throttled:
                break  # The driver decides when to go on.
        return replies + [[] for _ in requests[len(replies) :]]

    async def _perform(
        self, request: Request, set_alarm: Callable[[float], object]
    ) -> list[Attempt]:
        steps = [self._steps[key] for key in request.steps]
        attempts: list[Attempt] = []
        while (left := steps[len(attempts) :]) and not (attempts and attempts[-1].failure):
            if self._timeout is not None:
                set_alarm(self._timeout + _SECONDS_PAST_TIMEOUT)
            span_id = new_span_id() if attempts else request.span_id
            attempts += await self._place.perform(left, request.subject, span_id)
        for attempt in attempts:
            attempt.spans_unseen = not self._exports_spans
        return attempts


@functools.cache
def _threads() -> Threads:
    return Threads()


def _open(parcel: bytes) -> _Site:
    with _opening:  # Another thread's calls would change the values that are being compared.
        return _load(parcel)


@functools.lru_cache(maxsize=4)
def _load(packed: bytes) -> _Site:
    try:
        parcel: Parcel = pickle.loads(packed)
        if parcel.to_import:
            with contextlib.suppress(Exception):
                pickle.loads(parcel.to_import)
        site = _Site(parcel)
    except Exception as error:
        message = f"A worker cannot load the code: {type(error).__name__}: {error}."
        raise CannotLoad(message) from None
    if differences := parcel.differences():
        is_certain, name = max(differences)
        raise (CannotLoad if is_certain else InDoubt)(
            f"{name!r} is not the same in a worker's import of your code as it is here."
        )
    return site
