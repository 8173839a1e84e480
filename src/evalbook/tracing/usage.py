"""Finds the model calls among spans, in OpenInference's attributes and in `gen_ai.*`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalbook.jsonable import Json, decode
from evalbook.rows.results import SpanRow
from evalbook.tracing.built import KIND
from evalbook.tracing.capture import DROPPED_SPANS, MAX_SPANS_PER_CALL, is_about_a_model

_INPUT = ("llm.token_count.prompt", "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
_OUTPUT = (
    "llm.token_count.completion",
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
)
_CACHE_READ = (
    "llm.token_count.prompt_details.cache_read",
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
)
_CACHE_WRITE = (
    "llm.token_count.prompt_details.cache_write",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
)
_MODEL = ("llm.model_name", "embedding.model_name", "gen_ai.response.model", "gen_ai.request.model")
_PROVIDER = ("llm.provider", "gen_ai.provider.name", "llm.system", "gen_ai.system")
_MAX_TOKENS = 10**12


class Tokens(NamedTuple):
    input: int
    """Includes the cached ones."""
    output: int
    cache_read: int
    cache_write: int


class ModelCall(NamedTuple):
    span_id: str
    model: str | None
    provider: str | None
    tokens: Tokens | None
    time: int
    gap: str | None = None
    """Why the tokens are unknown, and what to do about it."""


def model_calls(spans: Sequence[SpanRow]) -> list[ModelCall]:
    """Each call once. Where spans with tokens nest, the outer only repeat or add up the inner."""
    attributes = {span.span_id: decode(span.attributes) for span in spans}
    parents = {span.span_id: span.parent_id for span in spans}
    tokens = {id: found for id, each in attributes.items() if (found := _tokens(each))}

    def ancestors(span_id: str) -> Iterator[str]:
        seen = {span_id}
        while (span_id := parents[span_id] or "") in parents and span_id not in seen:
            seen.add(span_id)
            yield span_id

    def inherited(span_id: str, names: Sequence[str]) -> str | None:
        line = (attributes[each] for each in (span_id, *ancestors(span_id)))
        return next((str(each[name]) for each in line for name in names if each.get(name)), None)

    wrappers = {ancestor for span_id in tokens for ancestor in ancestors(span_id)}
    calls = []
    for span in spans:
        id = span.span_id
        if DROPPED_SPANS in attributes[id]:
            gap = f"A call made over {MAX_SPANS_PER_CALL:,} spans, and the rest were not read."
            calls.append(ModelCall(id, None, None, None, span.start_time, gap))
        gap_here = None if id in tokens else _gap(span, attributes[id])
        if id not in wrappers and (
            id in tokens or (gap_here and not any(map(tokens.get, ancestors(id))))
        ):
            model, provider = inherited(id, _MODEL), inherited(id, _PROVIDER)
            calls.append(ModelCall(id, model, provider, tokens.get(id), span.start_time, gap_here))
    return calls


def _gap(span: SpanRow, attributes: dict[str, Json]) -> str | None:
    """For a span without tokens: `None` unless it is a model call that may have been billed."""
    if "evalbook.dropped_attributes" in attributes and any(map(is_about_a_model, attributes)):
        return (
            "A model call's span lost attributes to its provider's limit. "
            "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
        )
    is_call = attributes.get(KIND) == "LLM" or attributes.get("gen_ai.operation.name") == "chat"
    if not is_call or span.status == "ERROR":
        return None
    if "evalbook.unfinished" in attributes:
        return "A model call was cut off before it reported its tokens. Allow a longer timeout."
    return "A model call reported no tokens. A stream needs stream_options with include_usage."


def _tokens(attributes: dict[str, Json]) -> Tokens | None:
    input, output = _count(attributes, _INPUT), _count(attributes, _OUTPUT)
    if input is None and output is None:
        return None
    input = input or 0
    read, write = _count(attributes, _CACHE_READ) or 0, _count(attributes, _CACHE_WRITE) or 0
    if read + write > input:  # Some instrumentors pass on Anthropic's count, which leaves them out.
        input += read + write
    return Tokens(input, output or 0, read, write)


def _count(attributes: dict[str, Json], names: Sequence[str]) -> int | None:
    for name in names:
        if name in attributes:
            with contextlib.suppress(TypeError, ValueError):
                if 0 <= (count := int(attributes[name])) < _MAX_TOKENS:
                    return count
    return None
