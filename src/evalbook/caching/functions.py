"""Caches a function by its code, all that it reads, and its arguments.

Which files and variables a call reads is known only afterwards. So one entry lists their names,
and the result lies under a key that holds their contents.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from cachetools import LRUCache

from evalbook.binding.fingerprints.changes import State, state_of
from evalbook.binding.fingerprints.inputs import WATCH, Watch, file_name, present
from evalbook.binding.fingerprints.objects import is_users_object
from evalbook.binding.fingerprints.parts import UNSEEN, Parts, unseen_in
from evalbook.binding.fingerprints.walk import Walk, fingerprint
from evalbook.binding.signature import is_async, name_of, signature_of
from evalbook.caching.calls import ENCLOSING, Draw, Draws, Enclosing, current_draws, digest, finish
from evalbook.caching.misses import hidden
from evalbook.errors import DataError
from evalbook.rows.results import SpanRow
from evalbook.tracing.sections import recording, replay
from evalbook.values import Converter, Json, decode, encode, from_inlined, inlined, to_json
from evalbook.words import listed


class _Outcome(NamedTuple):
    """A stored value: a new field needs a default."""

    result: Json
    spans: list[SpanRow]
    places: list[str]
    """Of the cached calls that it made, so that equal ones after a replay are new draws."""
    last: list[str]
    unseen: Sequence[str] = ()
    """What it read that only its key vouches for."""


def cached_function(function: Callable[..., Any], key: Json) -> Callable[..., Any]:
    # A fingerprint of these functions holds `key`, as a value that they close over.
    cached = _CachedFunction(function)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if draws := current_draws():
            return finish(cached.call(draws, key, arguments, keywords))
        return cached.function(*arguments, **keywords)

    async def async_call(*arguments: Any, **keywords: Any) -> Any:
        if draws := current_draws():
            return await cached.call(draws, key, arguments, keywords)
        return await cached.function(*arguments, **keywords)

    wrapper = functools.wraps(function)(call if cached.blocks else async_call)
    wrapper.__name__ = getattr(function, "__name__", cached.name)
    return wrapper


class _Inputs:
    """What earlier calls of the same code have read. A later one may have it from memory."""

    def __init__(self) -> None:
        self._shared: Parts = {}
        self._by_argument: dict[str, Parts] = {}
        """A file that an argument names matters only to the calls that name it."""

    def completed(self, found: Parts, arguments: Json) -> Parts:
        texts = set(_texts_in(arguments))
        for name, part in found.items():
            base = PurePath(name).name
            named = texts & {name, name.removeprefix("./"), base, base.partition(".")[0]}
            holder = self._by_argument.setdefault(min(named), {}) if named else self._shared
            holder[name] = part
        complete = self._shared.copy()
        for text in texts:
            complete |= self._by_argument.get(text, {})
        return complete | found


_inputs: LRUCache[str, _Inputs] = LRUCache(256)
_lock = threading.Lock()


class _CachedFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name, self.blocks = function, name_of(function), not is_async(function)
        self._under_way, self._at_rest = 0, Walk()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedFunction, (self.function,)  # A worker has state of its own.

    @functools.cached_property
    def _state(self) -> State:
        return state_of(fingerprint(self.function), "cached")

    async def call(self, draws: Draws, key: Json, arguments: Any, keywords: Any) -> Json:
        given, before = self._given(arguments, keywords), self._read()
        with _lock:
            if not self._under_way:
                self._at_rest = before
            self._under_way, at_rest = self._under_way + 1, self._at_rest
        try:
            question = {"function": self._title(), "arguments": given, "key": key}
            draw = draws.begin(question, blocks=self.blocks)
            code = self._state.rewound(before.parts, at_rest.parts)
            if self._can_vouch(draws, code, key) and (outcome := await _replayed(draw, code)):
                return from_inlined(outcome.result)
            try:
                outcome, watch = await self._computed(draw, arguments, keywords)
            finally:
                after = self._learn(before, at_rest)
            code = self._state.rewound(before.parts, at_rest.parts)
        finally:
            with _lock:
                self._under_way -= 1

        for name in {*map(file_name, before.files | after.files)} - watch.written:
            watch.add(name, present(name))
        with _lock:
            inputs = _inputs.setdefault(digest(_exact(code)), _Inputs()).completed(
                watch.found, given
            )
        if self._can_vouch(draws, code | inputs, key):
            await _keep(draw, question, code, inputs, outcome)
        draw.settle(outcome.last)
        return from_inlined(outcome.result)

    async def _computed(self, draw: Draw, arguments: Any, keywords: Any) -> tuple[_Outcome, Watch]:
        enclosing = Enclosing(draw.place if draw.number else None, draw.within)
        watch = Watch(is_nested=True)
        watch.hear_threads()
        tokens = ENCLOSING.set((*draw.enclosing, enclosing)), WATCH.set(watch)
        try:
            with recording(draw.draws.span, self.name) as section:
                value = self.function(*arguments, **keywords)
                value = value if self.blocks else await value
                title = f"The result of the cached function {self.name!r}"
                result = encode(inlined(to_json(value, title)))
        except BaseException:
            draw.give_up()
            raise
        finally:
            watch.close()
            ENCLOSING.reset(tokens[0])
            WATCH.reset(tokens[1])
        last = draw.draws.use.last if draw.within else []
        return _Outcome(decode(result), section.finish(), draw.within, last), watch

    def _read(self) -> Walk:
        walk = Walk(self._state.log_ids())
        walk.through(self.function)
        return walk

    def _learn(self, before: Walk, at_rest: Walk) -> Walk:
        """What a call changes, such as a counter, would otherwise make every call a miss."""
        after = self._read()
        for name in self._state.learn(before.parts, after.parts, at_rest.parts):
            if name in at_rest.empty:
                self._state.add_log(at_rest.empty[name])
        return after

    def _can_vouch(self, draws: Draws, parts: Parts, key: Json) -> bool:
        if key is not None or not (unseen := unseen_in(parts)):
            return True
        draws.use.problem = draws.use.problem or (
            f"The function {self.name!r} is not cached, since evalbook cannot tell whether "
            f"{listed(unseen)} has changed. To vouch for it, give cached a key=, and change the "
            "key whenever that changes."
        )
        return False

    def _title(self) -> str:
        """The module of the user's own code depends on how it was started."""
        inner = inspect.unwrap(getattr(self.function, "func", self.function))
        inner = getattr(inner, "__func__", inner)
        is_users = is_users_object(inner) or is_users_object(type(inner))
        return self.name if is_users else f"{getattr(inner, '__module__', '')}.{self.name}"

    def _given(self, arguments: Any, keywords: Any) -> Json:
        given: dict[str, Any] = {"by place": arguments, "by name": keywords}
        with contextlib.suppress(TypeError, ValueError):  # The call itself says what is wrong.
            given = signature_of(self.function).bind(*arguments, **keywords).arguments
        converter, about = Converter(), f"The cached function {self.name!r} takes only JSON"
        found = {
            name: converter.convert(value, f"{about}, and its argument {name}")
            for name, value in given.items()
        }
        if converter.saw_nonfinite:
            raise DataError(f"{about}, and an argument holds NaN or infinity. Pass None instead.")
        return found


async def _replayed(draw: Draw, code: Parts) -> _Outcome | None:
    draws = draw.draws
    names = await draws.read(_names_key(draw, code), list[str], blocks=draw.blocks)
    inputs = {name: present(name) for name in (names[1] if names else ())}
    draw.key = _result_key(draw, code, inputs)
    if not (found := await draw.find(_Outcome)):
        return None
    made_at, outcome = found
    replay(draws.span, outcome.spans, made_at)
    if watch := WATCH.get():  # The caller depends on them as if they had been read.
        for name, part in (inputs | dict.fromkeys(outcome.unseen, UNSEEN)).items():
            watch.add(name, part)
    draw.within = outcome.places
    draw.settle(outcome.last)
    return outcome


async def _keep(
    draw: Draw, question: dict[str, Json], code: Parts, inputs: Parts, outcome: _Outcome
) -> None:
    unseen = unseen_in(inputs)
    inputs = {name: part for name, part in inputs.items() if name not in unseen}
    if inputs or draw.key != _result_key(draw, code, {}):
        await draw.draws.write(_names_key(draw, code), None, sorted(inputs), blocks=draw.blocks)
    draw.key = _result_key(draw, code, inputs)
    # No name tells a password from any other argument, so only hashes are stored.
    arguments = {name: hidden(value) for name, value in question["arguments"].items()}
    shown = {"arguments": arguments, "code": _exact(code | inputs)}
    await draw.keep(question | shown, outcome._replace(unseen=unseen))


def _names_key(draw: Draw, code: Parts) -> str:
    return digest([draw.place, _exact(code), "inputs"])


def _result_key(draw: Draw, code: Parts, inputs: Parts) -> str:
    return digest([draw.place, _exact(code), _exact(inputs)])


def _exact(parts: Parts) -> dict[str, str]:
    words = {name: parts[name].split() for name in sorted(parts)}
    return {name: f"{each[0]} {each[-1]}" for name, each in words.items()}


def _texts_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
    else:
        yield str(value)
