"""Calls an OpenAI-compatible endpoint, through a sync or an async client, and counts its tokens."""

import contextlib
import functools
import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from opentelemetry import trace

from evalbook.errors import UsageError, require_extra
from evalbook.tracing.built import KIND

Result = TypeVar("Result")

# What has been added up so far on a span that is not one model call's own.
_totals: weakref.WeakKeyDictionary[trace.Span, tuple[set[str], Counter[str]]]
_totals = weakref.WeakKeyDictionary()


def require_model(model: object) -> None:
    if not isinstance(model, str) or not model.strip():
        raise UsageError(f"model must be a model's name, such as 'gpt-4o-mini', not {model!r}.")


def require_client(llm: object, purpose: str) -> None:
    require_extra("openai", purpose, "openai")
    if isinstance(llm, type):
        raise UsageError(f"llm must be a client, not its class. Write llm={llm.__name__}().")
    if llm is not None and not any(hasattr(llm, part) for part in ("chat", "embeddings")):
        raise UsageError(
            f"llm must be an OpenAI client, such as openai.OpenAI(base_url=...), "
            f"not {type(llm).__name__}."
        )


def client_or_default(llm: Any) -> Any:
    if llm is not None:
        return llm
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("OPENAI_"))
    return _default_client(os.getpid(), settings)


def is_async_client(llm: Any) -> bool:
    if llm is None:
        return False
    resource = llm.chat.completions if hasattr(llm, "chat") else llm.embeddings
    return inspect.iscoroutinefunction(inspect.unwrap(resource.create))


def fitted_to(llm: Any, evaluate: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """Logic is written once, as a coroutine. With a sync client it becomes a plain function."""
    if is_async_client(llm):
        return evaluate

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return finish(evaluate(*args, **kwargs))

    blocking.__dict__["__signature__"] = inspect.signature(evaluate)
    return blocking


def finish(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that only makes blocking calls, and so needs no loop."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    work.close()
    raise UsageError("llm is async in a way that was not seen. Pass OpenAI or AsyncOpenAI.")


async def request(create: Callable[..., Any], kind: str, **body: Any) -> Any:
    """One call of the SDK. An instrumentor's span nests in ours, and then counts in its place."""
    with _own_span(kind) as span:
        reply = create(**body)
        if inspect.isawaitable(reply):
            reply = await reply
        _record_usage(span, getattr(reply, "model", None) or body["model"], tokens_of(reply))
    return reply


def tokens_of(reply: Any) -> Counter[str]:
    usage = getattr(reply, "usage", None)
    details = getattr(usage, "prompt_tokens_details", None)
    counts = {
        "prompt": getattr(usage, "prompt_tokens", None),
        "completion": getattr(usage, "completion_tokens", None),
        "prompt_details.cache_read": getattr(details, "cached_tokens", None),
    }
    return Counter({name: count for name, count in counts.items() if isinstance(count, int)})


@contextlib.contextmanager
def _own_span(kind: str) -> Iterator[trace.Span]:
    """A span for the call or, where no provider records one, the evaluation's own."""
    span = trace.get_tracer("evalbook").start_span("Model call", attributes={KIND: kind})
    if span is trace.get_current_span() or not span.is_recording():
        yield trace.get_current_span()
    else:
        with trace.use_span(span, end_on_exit=True):
            yield span


def _record_usage(span: trace.Span, model: str, tokens: Counter[str]) -> None:
    if not span.is_recording():
        return
    models, total = _totals.setdefault(span, (set(), Counter()))
    models.add(model)
    total.update(tokens)
    span.set_attributes({f"llm.token_count.{name}": count for name, count in total.items()})
    # No one price fits the tokens of several models, so theirs is left unknown.
    span.set_attribute("llm.model_name", model if len(models) == 1 else "several models")
    if not tokens:  # Marks a call all the same, whose cost is unknown rather than 0.
        span.set_attribute("gen_ai.operation.name", "chat")


@functools.lru_cache(maxsize=8)
def _default_client(pid: int, settings: frozenset[tuple[str, str]]) -> Any:
    """One for each process and setting, since connections cannot cross a fork."""
    import openai

    key = os.environ.get("OPENAI_API_KEY")
    if not key and not os.environ.get("OPENAI_BASE_URL"):
        raise UsageError(
            "There is no model to call. Set OPENAI_API_KEY, or OPENAI_BASE_URL for another "
            "endpoint, or pass a client as llm=."
        )
    http = openai.DefaultHttpxClient(event_hooks={"response": [_leave_429_to_the_caller]})
    # A local server needs no key, but the SDK insists on one.
    return openai.OpenAI(api_key=key or "none", http_client=http)


def _leave_429_to_the_caller(response: Any) -> None:
    """The SDK would wait alone, while the other workers went on sending."""
    if response.status_code == 429:
        response.headers["x-should-retry"] = "false"
