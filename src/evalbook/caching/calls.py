"""The cache within one call of a task or evaluator. Equal requests are separate draws.

Otherwise each would pay, and only the last answer would be kept for the others to be replayed on.

An entry is shared by all code that makes the call, and a failure never changes it. Code that fails
on it gets an entry of its own in front of it, which is empty until that code has asked anew.
"""

import asyncio
import contextlib
import hashlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import msgspec
from opentelemetry import trace

from evalbook.caching.misses import redacted
from evalbook.errors import StoreError
from evalbook.rows.clock import now
from evalbook.rows.datasets import hash_text
from evalbook.rows.results import EntryRow, Spending
from evalbook.store.protocol import Store
from evalbook.tracing.capture import CallSpan
from evalbook.tracing.harness import IN_HARNESS
from evalbook.tracing.usage import CACHE_HITS, CACHE_MISSES, CACHED_AT
from evalbook.values import Json, decode, encode, storable

PATIENCE_SECONDS = 5.0

# By location, and whether they write: operations that outlasted the patience and still go on.
_overdue: defaultdict[tuple[str, bool], set[Future[Any]]] = defaultdict(set)

Operation: TypeAlias = Callable[[Store], Any]
"""It can be pickled, since a worker has the driver carry it out."""

# Two runs that each hold a stream open could wait for each other.
_LONGEST_WAIT_SECONDS = 120
_POLL_SECONDS = 0.01

# By the cache's location, and the key.
_holders: WeakValueDictionary[tuple[str, str], "Holder"] = WeakValueDictionary()
_lock = threading.Lock()

Result = TypeVar("Result")
Value = TypeVar("Value")

_EMPTY = "null"


class Holder(Protocol):
    """A call that pays for an entry, while others wait for it."""

    def is_recording(self) -> bool:
        """Whether it still goes on."""


class Keeper(Protocol):
    """Reaches the entries. With `blocks` nothing suspends, so that sync code needs no loop."""

    async def use(self, operation: Operation, *, writes: bool, blocks: bool) -> Any: ...

    async def claim(self, key: str, holder: Holder, *, waits: bool, blocks: bool) -> None:
        """Hold the entry, or wait for its holder. If that one fails, all who waited ask at once."""

    def release(self, key: str, holder: Holder) -> None: ...


class Cache(NamedTuple):
    """Where the cache is, and what a call may do with it. It travels to workers."""

    location: str
    codes: dict[str, str]
    """A hash of each step's code and parameters, by the step's key."""
    reads: bool = True
    writes: bool = True
    patience: float = PATIENCE_SECONDS
    is_retry: bool = False
    """Nothing is replayed, and nothing that other code replays is replaced."""
    driver: Keeper | None = None
    """On a worker, in place of the location."""

    def __repr__(self) -> str:
        from evalbook.store.locations import without_secrets

        return f"Cache({without_secrets(self.location)!r})"

    @property
    def keeper(self) -> Keeper:
        return self.driver or _StoreKeeper(self.location, self.patience)


class _StoreKeeper(NamedTuple):
    location: str
    patience: float

    async def use(self, operation: Operation, *, writes: bool, blocks: bool) -> Any:
        from evalbook.store.locations import open_store  # Most of a worker's start, if on top.

        if not writes and "://" not in self.location:  # Nothing holds up a reader of SQLite.
            return operation(open_store(self.location))
        overdue = _overdue[self.location, writes]
        if not overdue:
            future = _on_thread(lambda: operation(open_store(self.location)))
            if blocks:
                wait([future], self.patience)
            else:
                await asyncio.wait([asyncio.wrap_future(future)], timeout=self.patience)
            if future.done():
                result, error = future.result()
                if error:
                    raise error
                return result
            overdue.add(future)
            future.add_done_callback(overdue.discard)
        raise StoreError(f"The store did not answer within {self.patience:g} s.")

    async def claim(self, key: str, holder: Holder, *, waits: bool, blocks: bool) -> None:
        entry, deadline = (self.location, key), time.monotonic() + _LONGEST_WAIT_SECONDS
        with _lock:
            first = _holders.get(entry)
            if first is None or first is holder or not first.is_recording():
                _holders[entry] = holder
                return
        while _holders.get(entry) is first and first.is_recording() and holder.is_recording():
            if not waits or time.monotonic() > deadline:
                return
            if blocks:
                time.sleep(_POLL_SECONDS)
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def release(self, key: str, holder: Holder) -> None:
        with _lock:
            if _holders.get((self.location, key)) is holder:
                del _holders[self.location, key]


def _on_thread(work: Callable[[], Any]) -> Future[tuple[Any, Exception | None]]:
    """A store may wait minutes for a lock or a server. A daemon does not hold up the exit."""
    future: Future[tuple[Any, Exception | None]] = Future()

    def run() -> None:
        try:
            future.set_result((work(), None))
        except Exception as error:  # As a value, since nobody may be left to retrieve it.
            future.set_result((None, error))

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="evalbook-cache", daemon=True).start()
    return future


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class CacheUse(msgspec.Struct):
    """What one call of a task or evaluator did with the cache."""

    code: str
    """A hash of that task or evaluator, with its parameters."""
    counts: Spending = Spending()
    """Its hits and misses, and the age of the oldest entry that was replayed."""
    harness_counts: Spending = Spending()
    places: set[str] = set()
    """Those of the draws that this run has made."""
    last: list[str] = []
    """The keys to blame if the call fails: the last entry's, and the last one's within that."""
    problem: str | None = None


class DrawSource(Protocol):
    def draws(self) -> "Draws | None":
        """`None` if the cache is off, or the call is over."""


class Enclosing(NamedTuple):
    """The cached function that is being computed."""

    place: str | None
    """Set unless it is a first draw, to keep the calls within a later one apart."""
    places: list[str]
    """Of the draws within it."""


CALLER: ContextVar[DrawSource | None] = ContextVar("caller", default=None)
ENCLOSING: ContextVar[tuple[Enclosing, ...]] = ContextVar("enclosing", default=())


def current_draws() -> "Draws | None":
    caller = CALLER.get()
    return caller.draws() if caller else None


def digest(value: Json) -> str:
    """Stored keys are made of it: never change it. The order of a dict's keys counts."""
    return hashlib.sha256(encode(value).encode()).hexdigest()[:32]


def finish(work: Coroutine[Any, Any, Result]) -> Result:
    """Logic is written once, as coroutines. For a sync caller they block, and need no loop."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("A blocking call was suspended.")


class Draws:
    """Safe to use from the threads and asyncio tasks that the call starts."""

    def __init__(
        self,
        cache: Cache,
        span: CallSpan,
        step: str,
        experiment_id: str,
        example_id: str,
        repetition: int,
        places: Iterable[str],
    ) -> None:
        self.cache, self.span, self._experiment_id = cache, span, experiment_id
        self._example_id, self._repetition = example_id, repetition
        self.use = CacheUse(cache.codes[step], places=set(places))
        self._lock = threading.Lock()
        self._marks: dict[int, dict[str, int]] = {}

    def begin(self, question: Json, *, blocks: bool) -> "Draw":
        """Take the first place that no equal call of this run holds."""
        enclosing = ENCLOSING.get()
        within = [each.place for each in enclosing if each.place]
        asked = digest([question, self._example_id, self._repetition, within])
        with self._lock:
            number = next(n for n in itertools.count() if f"{asked}-{n}" not in self.use.places)
            self.use.places.add(place := f"{asked}-{number}")
        return Draw(self, place, number, blocks, enclosing, key=place)

    async def read(self, key: str, kind: type[Value], *, blocks: bool) -> tuple[int, Value] | None:
        """When the entry was made, and its value."""
        if self.cache.reads:
            with _tolerating_faults(self.use, writes=False):
                operation = partial(_entry, key)
                if found := await self.cache.keeper.use(operation, writes=False, blocks=blocks):
                    return found[0], msgspec.convert(decode(found[1]), kind)
        return None

    async def write(self, key: str, request: Json, value: object, *, blocks: bool) -> None:
        # What arrives after a timeout belongs to a run that has failed.
        if self.cache.writes and self.span.is_recording():
            asked = request and {"example": self._example_id, "repetition": self._repetition}
            texts = encode(asked and asked | redacted(request)), encode(msgspec.to_builtins(value))
            example = hash_text(storable(self._example_id))
            row = EntryRow(key, now(), self._experiment_id, example, *texts)
            with _tolerating_faults(self.use, writes=True):
                await self.cache.keeper.use(partial(_put, row), writes=True, blocks=blocks)

    def so_far(self) -> CacheUse:
        """A copy, since a call that timed out may go on."""
        return msgspec.structs.replace(self.use, places=self.use.places.copy())

    def count(self, made_at: int | None) -> None:
        """Count a hit, or for `None` a miss."""
        use, one = self.use, Spending(cache_misses=1)
        if made_at is not None:
            one = Spending(cached_calls=1, cached_age=now() - made_at)
        with self._lock:
            if IN_HARNESS.get():
                use.harness_counts = use.harness_counts.plus(one)
            else:
                use.counts = use.counts.plus(one)

    def mark_span(self, made_at: int | None) -> None:
        """Say on the span that will hold the tokens whether they were paid for."""
        span = trace.get_current_span()
        with self._lock:
            marks = self._marks.setdefault(span.get_span_context().span_id, {})
            name = CACHE_MISSES if made_at is None else CACHE_HITS
            marks[name] = marks.get(name, 0) + 1
            if made_at is not None:
                marks[CACHED_AT] = made_at
                span.add_event(CACHE_HITS, {CACHED_AT: made_at})
            span.set_attributes(marks)


@dataclass(slots=True)
class Draw:
    """One cached call."""

    draws: Draws
    place: str
    number: int
    """How many equal calls came before it."""
    blocks: bool
    enclosing: tuple[Enclosing, ...]
    key: str
    """The place. A function adds the code and the values that it reads."""
    within: list[str] = field(default_factory=list)
    """The places of the draws that it made itself."""
    claimed: str | None = None
    own_keys: dict[str, str] = field(default_factory=dict)
    """Where the answer goes in place of a shared entry, by that entry's key."""

    async def find(self, kind: type[Value]) -> tuple[int, Value] | None:
        """When the entry to replay was made, and its value."""
        cache, use, found = self.draws.cache, self.draws.use, None
        if cache.reads:
            with _tolerating_faults(use, writes=False):
                found = await self._look_up(kind)
        self.draws.count(found[0] if found else None)
        return found

    async def _look_up(self, kind: type[Value]) -> tuple[int, Value] | None:
        cache, key, code, blocks = self.draws.cache, self.key, self.draws.use.code, self.blocks
        if cache.writes:
            self.claimed = key
            waits = not (blocks and _is_in_a_loop())  # The holder may need this very loop.
            await cache.keeper.claim(key, self.draws.span, waits=waits, blocks=blocks)
        operation = partial(_shared_and_own, key, code)
        shared, own = await cache.keeper.use(operation, writes=False, blocks=blocks)
        if shared is None:
            return None
        made_at, value = own or shared
        if own or cache.is_retry:
            self.own_keys[key] = _own_key(key, shared[0], code)
        if value == _EMPTY or cache.is_retry:
            return None
        return made_at, msgspec.convert(decode(value), kind)

    async def keep(self, request: dict[str, Json], value: object) -> None:
        key, request = self.own_keys.get(self.key, self.key), {"draw": self.number + 1, **request}
        await self.draws.write(key, request, value, blocks=self.blocks)

    def settle(self, last_within: Iterable[str] = ()) -> None:
        """It has its answer, new or replayed."""
        use = self.draws.use
        use.places.update(self.within)
        use.last = [self.key, *last_within]
        for each in self.enclosing:
            each.places.extend([self.place, *self.within])
        self._release()

    def give_up(self) -> None:
        """It got nothing to keep, so its retry takes its place."""
        self.draws.use.places.discard(self.place)
        self._release()

    def _release(self) -> None:
        if self.claimed:
            self.draws.cache.keeper.release(self.claimed, self.draws.span)


async def reject_last(cache: Cache, use: CacheUse, *, blocks: bool) -> None:
    """The last entry proved useless to this code, which asks anew. Other code still replays it."""
    keys, use.last = use.last, []
    use.places.difference_update(keys)
    if keys and cache.writes:
        with _tolerating_faults(use, writes=True):
            await cache.keeper.use(partial(_hide, keys, use.code), writes=True, blocks=blocks)


def _entry(key: str, store: Store) -> tuple[int, str] | None:
    return store.cache_entry(key)


def _shared_and_own(key: str, code: str, store: Store) -> tuple[Any, Any]:
    shared = store.cache_entry(key)
    return shared, shared and store.cache_entry(_own_key(key, shared[0], code))


def _put(row: EntryRow, store: Store) -> None:
    store.put_cache_entries([row])


def _hide(keys: list[str], code: str, store: Store) -> None:
    shared = {key: entry[0] for key in keys if (entry := store.cache_entry(key))}
    own = (_own_key(key, made_at, code) for key, made_at in shared.items())
    if rows := [EntryRow(key, now(), "", "", _EMPTY, _EMPTY) for key in own]:
        store.put_cache_entries(rows)


def _own_key(key: str, made_at: int, code: str) -> str:
    """With the shared entry's time, so that a refresh of that gives all code a fresh start."""
    return digest([key, made_at, code])


@contextlib.contextmanager
def _tolerating_faults(use: CacheUse, *, writes: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever is wrong with the cache, the run goes on.
        outcome = "written, so calls are not kept" if writes else "read, so calls are paid for"
        use.problem = use.problem or f"The cache cannot be {outcome}. {error}"
