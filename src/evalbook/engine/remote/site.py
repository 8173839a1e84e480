"""What a worker does with a batch of requests: the same calls that the driver would make."""

import asyncio
import functools
import pickle
from typing import NamedTuple

from evalbook.engine.calls import Attempt, Subject
from evalbook.engine.loop import background_loop
from evalbook.engine.place import LocalPlace
from evalbook.engine.remote.parcel import Parcel
from evalbook.engine.threads import Threads
from evalbook.tracing.ids import new_span_id
from evalbook.tracing.providers import connect

NO_REQUESTS = pickle.dumps([])


class Request(NamedTuple):
    steps: list[str]
    subject: Subject
    span_id: str


class CannotLoad(Exception):
    """The worker lacks something that the parcel refers to."""


def serve_batch(parcel: bytes, requests: bytes) -> bytes:
    """Returns a list of attempts for each request. It is empty for one that was not begun."""
    site = _open(parcel)
    serving = site.serve(pickle.loads(requests))
    return pickle.dumps(asyncio.run_coroutine_threadsafe(serving, background_loop()).result())


def has_hung_calls() -> bool:
    return _threads().busy > 0


class _Site:
    def __init__(self, parcel: Parcel) -> None:
        self._steps = parcel.steps
        self._place = LocalPlace(_threads(), parcel.timeout)
        self._exports_spans = bool(connect(None, set_global=parcel.set_global_tracer_provider))
        for instrumentor in (cls() for cls in parcel.instrumentors):
            if not instrumentor.is_instrumented_by_opentelemetry:
                instrumentor.instrument()

    async def serve(self, requests: list[Request]) -> list[list[Attempt]]:
        replies: list[list[Attempt]] = []
        for request in requests:
            replies.append(await asyncio.create_task(self._perform(request)))
            if (failure := replies[-1][-1].failure) and failure.throttled:
                break  # The driver decides when to go on.
        return replies + [[] for _ in requests[len(replies) :]]

    async def _perform(self, request: Request) -> list[Attempt]:
        steps = [self._steps[key] for key in request.steps]
        attempts = await self._place.perform(steps, request.subject, request.span_id)
        while (left := steps[len(attempts) :]) and not attempts[-1].failure:
            attempts += await self._place.perform(left, request.subject, new_span_id())
        for attempt in attempts:
            attempt.spans_unseen = not self._exports_spans
        return attempts


@functools.cache
def _threads() -> Threads:
    return Threads()


@functools.lru_cache(maxsize=4)
def _open(parcel: bytes) -> _Site:
    try:
        return _Site(pickle.loads(parcel))
    except Exception as error:
        raise CannotLoad(f"{type(error).__name__}: {error}") from None
