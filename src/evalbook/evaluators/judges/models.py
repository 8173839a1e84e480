"""Calls a model through an OpenAI or Anthropic client or a function, and counts its tokens."""

import contextlib
import functools
import inspect
import os
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry import trace

from evalbook.binding.signature import is_async
from evalbook.caching.calls import current_draws, finish, reject_last
from evalbook.caching.clients import cached_client, is_cached_client, is_client
from evalbook.engine.calls import SLOW_DOWN
from evalbook.errors import DataError, UsageError, require_extra
from evalbook.evaluators.fields import quoted
from evalbook.tracing.prices import provider_at
from evalbook.tracing.spans import KIND

# What has been added up so far on a span that is not one model call's own.
_totals: weakref.WeakKeyDictionary[trace.Span, tuple[set[str], Counter[str]]]
_totals = weakref.WeakKeyDictionary()

Messages = list[dict[str, Any]]

_MAX_ANTHROPIC_TOKENS = 8_192  # Its API needs a limit.
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*,(.*)", re.DOTALL)
# What a request can do without, and how a refusal of it reads.
_OPTIONAL = {
    "temperature": re.compile("temperature"),
    "schema": re.compile(
        r"response.format|json.schema|structured.output|output.(config|format)", re.I
    ),
}

# Reasoning models refuse a temperature, and some endpoints a schema. Each is found out once.
_refused: defaultdict[tuple[str, str], set[str]] = defaultdict(set)


class ReplyError(DataError):
    """An error within an HTTP 200, as OpenRouter sends once it has passed a request on."""

    code: object = None


def require_model(model: object) -> None:
    if not isinstance(model, str) or not model.strip():
        raise UsageError(f"model must be a model's name, such as 'gpt-4o-mini', not {model!r}.")


def require_client(llm: object, purpose: str, *, embeds: bool = False) -> None:
    if isinstance(llm, type):
        raise UsageError(f"llm must be a client, not its class. Write llm={llm.__name__}().")
    if llm is None or _is_openai(llm):
        require_extra("openai", purpose, "openai")
    elif embeds or not (is_anthropic(llm) or is_function(llm)):
        others = "" if embeds else "an Anthropic client, or a function from messages to text, "
        raise UsageError(
            f"llm must be an OpenAI client, such as openai.OpenAI(base_url=...), {others}"
            f"not {type(llm).__name__}."
        )


def is_anthropic(llm: object) -> bool:
    return hasattr(getattr(llm, "messages", None), "create") and not _is_openai(llm)


def is_function(llm: object) -> bool:
    return callable(llm) and not _is_openai(llm) and not is_anthropic(llm)


def _is_openai(llm: object) -> bool:
    return hasattr(getattr(llm, "chat", None), "completions") or hasattr(llm, "embeddings")


def with_cache(llm: Any, cache: object) -> Any:
    """The client that a factory's `llm` and `cache` stand for. `None` stays the default one."""
    if not isinstance(cache, bool):
        raise UsageError(f"cache must be True or False, not {cache!r}.")
    if not cache or llm is None or is_cached_client(llm):
        return llm
    if not is_client(llm):
        raise UsageError(
            f"cache=True needs the SDK's own client, not {type(llm).__name__}. "
            "Wrap a function with evalbook.cached."
        )
    return cached_client(llm, None)


async def reject_reply(llm: Any) -> None:
    """Keep the client's last reply from being replayed."""
    if (is_cached_client(llm) or is_function(llm)) and (draws := current_draws()):
        await reject_last(draws.cache, draws.use, blocks=not is_async_client(llm))


def client_or_default(llm: Any, cache: bool = False) -> Any:
    if llm is not None:
        return llm
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("OPENAI_"))
    return _default_client(os.getpid(), settings, cache)


def is_async_client(llm: Any) -> bool:
    if llm is None:
        return False
    if is_function(llm):
        return is_async(llm)
    kind = "LLM" if hasattr(llm, "chat") or is_anthropic(llm) else "EMBEDDING"
    return inspect.iscoroutinefunction(inspect.unwrap(_method(llm, kind)))


def fitted_to(llm: Any, evaluate: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """Logic is written once, as a coroutine. With a sync client it becomes a plain function."""
    if is_async_client(llm):
        return evaluate

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return finish(evaluate(*args, **kwargs))

    blocking.__dict__["__signature__"] = inspect.signature(evaluate)
    return blocking


async def request(llm: Any, kind: str, **body: Any) -> Any:
    """One call of the SDK. An instrumentor's span nests in ours, and then counts in its place."""
    with _own_span(kind) as span:
        reply = llm(body["messages"]) if is_function(llm) else _method(llm, kind)(**body)
        if inspect.isawaitable(reply):
            if not is_async_client(llm):
                raise UsageError("llm is async in a way that was not seen. Use an `async def`.")
            reply = await reply
        attributes, error = attributes_of(llm, body["model"], reply), _error_in(reply)
        if error and not getattr(reply, "usage", None):
            # Otherwise an instrumentor's span, which saw a success, is a call of unknown cost.
            attributes["llm.token_count.prompt"] = 0
        _record(span, attributes)
        if error:
            raise error
    return reply


def attributes_of(llm: Any, model: str, reply: Any) -> dict[str, Any]:
    """What a span needs for a call to be priced."""
    url, usage = str(getattr(llm, "base_url", "")), getattr(reply, "usage", None)
    names = {
        "llm.model_name": getattr(reply, "model", None) or model,
        "llm.system": "anthropic" if is_anthropic(llm) else None if is_function(llm) else "openai",
        "llm.provider": provider_at(url),
        "server.address": urlsplit(url).hostname,
        "openai.response.service_tier": getattr(reply, "service_tier", None),
    }
    counts = _token_counts(usage)
    return {name: str(text) for name, text in names.items() if text} | {
        f"llm.token_count.{name}": count for name, count in counts.items() if isinstance(count, int)
    }


def _token_counts(usage: Any) -> dict[str, object]:
    def count(name: str, holder: Any = usage) -> Any:
        return getattr(holder, name, None)

    if count("prompt_tokens") is None and count("input_tokens") is not None:
        # Anthropic counts what its cache held apart from the rest of the prompt.
        read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
        prompt, completion = (
            count("input_tokens") + (read or 0) + (written or 0),
            count("output_tokens"),
        )
    else:
        details = count("prompt_tokens_details")
        read, written = count("cached_tokens", details), count("cache_write_tokens", details)
        prompt, completion = count("prompt_tokens"), count("completion_tokens")
    return {
        "prompt": prompt,
        "completion": completion,
        "total": count("total_tokens"),
        "prompt_details.cache_read": read,
        "prompt_details.cache_write": written,
    }


def _method(llm: Any, kind: str) -> Any:
    if kind == "EMBEDDING":
        return llm.embeddings.create
    return llm.messages.create if is_anthropic(llm) else llm.chat.completions.create


def _error_in(reply: Any) -> ReplyError | None:
    for holder in (reply, *(getattr(reply, "choices", None) or ())):
        if isinstance(body := getattr(holder, "error", None), dict) and body:
            error = ReplyError(f"The endpoint replied with an error: {body}")
            error.code = body.get("code")
            return error
    return None


@contextlib.contextmanager
def _own_span(kind: str) -> Iterator[trace.Span]:
    """A span for the call or, where no provider records one, the evaluation's own."""
    span = trace.get_tracer("evalbook").start_span("Model call", attributes={KIND: kind})
    if span is trace.get_current_span() or not span.is_recording():
        yield trace.get_current_span()
    else:
        with trace.use_span(span, end_on_exit=True):
            yield span


def _record(span: trace.Span, attributes: dict[str, Any]) -> None:
    if not span.is_recording():
        return
    models, total = _totals.setdefault(span, (set(), Counter()))
    tokens = {name: count for name, count in attributes.items() if isinstance(count, int)}
    total.update(tokens)
    span.set_attributes(attributes | total)
    if any(tokens.values()):
        models.add(attributes["llm.model_name"])
    if len(models) > 1:  # No one price fits their tokens, so the cost is left unknown.
        span.set_attribute("llm.model_name", "several models")
    if not tokens:  # Marks a call all the same, whose cost is unknown rather than 0.
        span.set_attribute("gen_ai.operation.name", "chat")


@functools.lru_cache(maxsize=8)
def _default_client(pid: int, settings: frozenset[tuple[str, str]], cache: bool) -> Any:
    """One for each process and setting, since connections cannot cross a fork."""
    import openai

    key = os.environ.get("OPENAI_API_KEY")
    if not key and not os.environ.get("OPENAI_BASE_URL"):
        raise UsageError(
            "There is no model to call. Set OPENAI_API_KEY, or OPENAI_BASE_URL for another "
            "endpoint, or pass a client as llm=."
        )
    http = openai.DefaultHttpxClient(event_hooks={"response": [_leave_waiting_to_the_caller]})
    # A local server needs no key, but the SDK insists on one.
    return with_cache(openai.OpenAI(api_key=key or "none", http_client=http), cache)


def _leave_waiting_to_the_caller(response: Any) -> None:
    """The SDK would wait alone, while the other workers went on sending."""
    if response.status_code in SLOW_DOWN:
        response.headers["x-should-retry"] = "false"


class Reply(NamedTuple):
    text: str
    ending: str = ""
    """Why the model stopped, in OpenAI's words, or `refusal`."""


async def complete(
    llm: Any, model: str, messages: Messages, schema: dict[str, Any], *, steady: bool
) -> Reply:
    """`messages` are a user's, after any system's, in OpenAI's shape. `steady` is temperature 0."""
    if is_function(llm):
        return await _call(llm, model, messages)
    send = _send_to_anthropic if is_anthropic(llm) else _send_to_openai
    refused = _refused[str(getattr(llm, "base_url", "")), model]
    wanted = {"temperature": 0, "schema": schema} if steady else {"schema": schema}
    while True:
        options = {name: value for name, value in wanted.items() if name not in refused}
        try:
            return await send(llm, model, messages, options)
        except Exception as error:
            named = [name for name in options if _OPTIONAL[name].search(str(error))]
            if not named or getattr(error, "status_code", None) not in (400, 422):
                raise
            refused.add(named[0])


async def _call(function: Any, model: str, messages: Messages) -> Reply:
    text = await request(function, "LLM", model=model, messages=messages)
    if not isinstance(text, str):
        raise DataError(f"The llm function must return the reply's text, not {quoted(text)}.")
    return Reply(text)


async def _send_to_openai(llm: Any, model: str, messages: Messages, body: dict[str, Any]) -> Reply:
    body = dict(body)
    if schema := body.pop("schema", None):
        named = {"name": "judgement", "strict": True, "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    reply = await request(llm, "LLM", model=model, messages=messages, **body)
    if not (choices := getattr(reply, "choices", None)):
        return Reply(str(reply))
    message = choices[0].message
    if refusal := getattr(message, "refusal", None):
        return Reply(str(refusal), "refusal")
    content = getattr(message, "content", None) or ""
    if isinstance(content, list):  # Mistral's chunks. Those of its reasoning have no text.
        content = "".join(each.get("text") or "" for each in content if isinstance(each, dict))
    return Reply(str(content), str(choices[0].finish_reason))


async def _send_to_anthropic(
    llm: Any, model: str, messages: Messages, body: dict[str, Any]
) -> Reply:
    body = dict(body)
    if schema := body.pop("schema", None):
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    *system, content = (message["content"] for message in messages)
    content = content if isinstance(content, str) else list(map(_anthropic_block, content))
    reply = await request(
        llm,
        "LLM",
        model=model,
        max_tokens=_MAX_ANTHROPIC_TOKENS,
        **({"system": system[0]} if system else {}),
        messages=[{"role": "user", "content": content}],
        extra_body=body,  # No one version of the SDK has a parameter for both.
    )
    if (blocks := getattr(reply, "content", None)) is None:
        return Reply(str(reply))
    text = "".join(block.text for block in blocks if block.type == "text")
    return Reply(text, "length" if reply.stop_reason == "max_tokens" else str(reply.stop_reason))


def _anthropic_block(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text"}:
            return part
        case {"image_url": {"url": url}} | {"file": {"file_data": url}} if found := _DATA_URL.match(
            url
        ):
            source = {"type": "base64", "media_type": found[1], "data": found[2]}
            return {"type": "image" if "image_url" in part else "document", "source": source}
    raise DataError("Anthropic's models take text, images and PDF files, but not audio.")
