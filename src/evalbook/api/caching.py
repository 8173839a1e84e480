"""Wrapping clients and functions so that no call is paid for twice, and emptying the cache."""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, overload

from evalbook.api.client import ClientLike, client_for, store_of
from evalbook.arguments import age_in
from evalbook.binding.evaluator import Evaluator
from evalbook.caching.clients import cached_client, is_client
from evalbook.caching.functions import cached_function
from evalbook.errors import DataError, UsageError
from evalbook.rows.clock import now
from evalbook.values import to_json

Wrapped = TypeVar("Wrapped")

_NOT_GIVEN: Any = ...


@overload
def cached(client_or_function: Wrapped, *, key: Any = None) -> Wrapped: ...
@overload
def cached(*, key: Any = None) -> Callable[[Wrapped], Wrapped]: ...
def cached(client_or_function: Any = _NOT_GIVEN, *, key: Any = None) -> Any:
    """Within a run, replay what a client or a function answered to the same call before.

    Entries live in the experiment's store. Each belongs to one example and one repetition, and
    equal calls within a run stay separate draws. Outside a run, every call goes through.

    Args:
        client_or_function: An OpenAI or Anthropic client, which is copied, or a function that
            takes and returns JSON. Either may be async. Left out, the result is a decorator.
        key: A JSON value for whatever else decides the answer, such as an index's version.

    >>> @cached(key="index of May")
    ... def search(input):
    ...     return [input, input.upper()]
    >>> for _ in range(2):
    ...     experiment = run_experiment([{"input": "a"}], search, progress=False)
    ...     print([(run.output, run.cached_calls) for run in experiment.runs.values()])
    [(['a', 'A'], 0)]
    [(['a', 'A'], 1)]
    """
    try:
        key, given = to_json(key, "key"), client_or_function
    except DataError as error:
        raise UsageError(str(error)) from None
    if given is _NOT_GIVEN:
        return functools.partial(cached, key=key)
    if is_client(given):
        return cached_client(given, key)
    _require_function(given)
    return cached_function(given, key)


def clear_cache(*, older_than: timedelta | str | None = None, client: ClientLike = None) -> int:
    """Delete the cache's entries, and return how many there were. Experiments stay as they are.

    Args:
        older_than: Only entries of more than this age: a `timedelta`, or text such as `"30d"`.
        client: Where results live.

    >>> clear_cache(older_than="30d")
    0
    """
    before = None if older_than is None else max(0, now() - _microseconds(older_than))
    store = store_of(client_for(client))
    return store.clear_cache(before) if store.cache_outline().entries else 0


def _require_function(given: object) -> None:
    if isinstance(given, type):
        raise UsageError(f"cached takes a client, not its class. Write cached({given.__name__}()).")
    if isinstance(given, Evaluator):
        raise UsageError(
            "cached takes no evaluator. Pass cache=True to its factory, or wrap the function or "
            "the client that it calls."
        )
    if not callable(given):
        raise UsageError(
            f"cached takes an OpenAI or Anthropic client, or a function, not "
            f"{type(given).__name__}. For another client, wrap the function that calls it."
        )
    if inspect.isgeneratorfunction(given) or inspect.isasyncgenfunction(given):
        raise UsageError("cached takes no generator. Return a list, or wrap the client it calls.")


def _microseconds(age: object) -> int:
    span = age_in(age) if isinstance(age, str) else age
    if not isinstance(span, timedelta) or span < timedelta():
        raise UsageError(
            f"older_than must be an age such as 90m, 12h, 30d or 2w, or a timedelta, not {age!r}."
        )
    return span // timedelta(microseconds=1)
