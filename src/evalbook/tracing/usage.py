"""Finds the model calls among spans, each once, in OpenInference's, `gen_ai.*` and `ai.*`.

They need not nest: LangChain's spans, and those of many streams, stand beside the SDK's.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from evalbook.records import Span
from evalbook.rows.results import SpanRow
from evalbook.tracing.messages import parsed
from evalbook.tracing.spans import DROPPED_SPANS, KIND, MAX_SPANS_PER_CALL, is_about_a_model
from evalbook.values import Json, decode

# The search is quadratic in the calls that are open at once.
_MOST_OPEN = 1000
_IDS = ("gen_ai.response.id", "gen_ai.tool.call.id", "tool.id")
_ID_IN_JSON = re.compile(r'\{"id": ?"([^"]+)"')
_VARIES_BY_CALL = re.compile(r"\d|token|reason")

CACHE_HITS = "evalbook.cache.hits"
CACHE_MISSES = "evalbook.cache.misses"
CACHED_AT = "evalbook.cache.stored_at"
"""In microseconds since 1970."""
UNKNOWN_SPEED = "unknown"

_INPUT = (
    "llm.token_count.prompt",
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "ai.usage.inputTokens",
    "ai.usage.promptTokens",
    "ai.usage.tokens",
)
_OUTPUT = (
    "llm.token_count.completion",
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
)
_TOTAL = (
    "llm.token_count.total",
    "gen_ai.usage.total_tokens",
    "llm.usage.total_tokens",
    "ai.usage.totalTokens",
)
_CACHE_READ = (
    "llm.token_count.prompt_details.cache_read",
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "ai.usage.inputTokenDetails.cacheReadTokens",
    "ai.usage.cachedInputTokens",
)
_CACHE_WRITE = (
    "llm.token_count.prompt_details.cache_write",
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "ai.usage.inputTokenDetails.cacheWriteTokens",
)
_CACHE_WRITE_1H = ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",)
_INPUT_AUDIO = ("llm.token_count.prompt_details.audio",)
_OUTPUT_AUDIO = ("llm.token_count.completion_details.audio",)
_COMPACTION_INPUT = ("anthropic.usage.compaction.input_tokens",)
_COMPACTION_OUTPUT = ("anthropic.usage.compaction.output_tokens",)
_MODEL = (
    "llm.model_name",
    "embedding.model_name",
    "gen_ai.response.model",
    "gen_ai.request.model",
    "ai.model.id",
)
_AROUND_A_MODEL = re.compile(r"^.*/|-(latest|\d{4}-\d\d-\d\d|\d{8})$")
_PROVIDER = (
    "llm.provider",
    "gen_ai.provider.name",
    "llm.system",
    "gen_ai.system",
    "ai.model.provider",
)
_TIER = (
    "openai.response.service_tier",
    "gen_ai.openai.response.service_tier",
    "anthropic.response.service_tier",
)
_TIER_IN_JSON = re.compile(r'"service_tier": ?"(\w+)"')
_STREAMED = ("gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming")
_STREAMED_IN_JSON = re.compile(r'"stream": ?true')
_BILLED_OPERATIONS = ("chat", "generate_content", "text_completion", "embeddings")
_MAX_TOKENS = 10**12


@dataclass(eq=False)
class Sighting:
    """What one span saw of a call. Where a set is empty, the span does not say."""

    span_id: str
    name: str
    start: Any
    end: Any
    attributes: dict[str, Json]
    callees: set[str]
    """The names of the model or tool."""
    input_tokens: set[int]

    @cached_property
    def call_id(self) -> Json:
        is_model = "llm.model_name" in self.attributes
        in_reply = is_model and _ID_IN_JSON.match(str(self.attributes.get("output.value")))
        named = (self.attributes[key] for key in _IDS if key in self.attributes)
        return next(named, in_reply[1] if in_reply else None)

    @cached_property
    def writer(self) -> tuple[set[str], bool]:
        """Stands for the instrumentor. Each sets attributes of its own, and LangChain metadata."""
        keys = filter(is_about_a_model, self.attributes)
        is_langchain = '"ls_provider"' in str(self.attributes.get("metadata"))
        return {key for key in keys if not _VARIES_BY_CALL.search(key)}, is_langchain

    def repeats(self, earlier: "Sighting") -> bool:
        """Given that they overlap. Spans of one name are two calls, whatever their ids."""
        if self.name == earlier.name:
            return False
        if self.call_id and earlier.call_id:
            return bool(self.call_id == earlier.call_id) and _agree(self.callees, earlier.callees)
        return (
            self.writer != earlier.writer
            and _agree(self.callees, earlier.callees)
            and _agree(self.input_tokens, earlier.input_tokens)
        )


def grouped_by_call(
    sightings: Iterable[Sighting], parents: Mapping[str, str | None]
) -> list[list[Sighting]]:
    """A list for each call, with its outermost span first."""
    calls: list[list[Sighting]] = []
    unfinished: list[list[Sighting]] = []
    for new in sorted(sightings, key=lambda each: each.start):
        unfinished = [call for call in unfinished[-_MOST_OPEN:] if call[0].end > new.start]
        above = set(ancestors(new.span_id, parents)) if unfinished else set()
        fitting = [
            call
            for call in unfinished
            if call[0].name != new.name or call[0].span_id in above  # For speed alone.
            if all(each.span_id in above or new.repeats(each) for each in call)
        ]
        if fitting:
            min(fitting, key=lambda call: _distance(new, call, above)).append(new)
        else:
            calls.append([new])
            unfinished.append(calls[-1])
    return calls


def ancestors(span_id: str, parents: Mapping[str, str | None]) -> Iterator[str]:
    """The nearest first. Spans from elsewhere may form a loop."""
    seen = {span_id}
    while (span_id := parents[span_id] or "") in parents and span_id not in seen:
        seen.add(span_id)
        yield span_id


def _distance(new: Sighting, call: list[Sighting], above: set[str]) -> tuple[Any, ...]:
    """Of parallel calls that look alike, the first to end has the least time left to be met."""
    is_nested = any(each.span_id in above for each in call)
    shares_id = any(each.call_id and each.call_id == new.call_id for each in call)
    return not is_nested, not shares_id, call[0].end


def _agree(one: set[Any], other: set[Any]) -> bool:
    return not one or not other or not one.isdisjoint(other)


class Tokens(NamedTuple):
    input: int
    """Includes the cached ones."""
    output: int
    """Includes reasoning."""
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    input_audio: int = 0
    output_audio: int = 0


class ModelCall(NamedTuple):
    span_id: str
    model: str | None
    provider: str | None
    tokens: Tokens | None
    time: int
    gap: str | None = None
    """Why the tokens are unknown, and what to do about it."""
    host: str | None = None
    service_tier: str | None = None
    replayed: bool = False
    """It came from the cache, and `time` is when it was paid for."""
    speed: str | None = None


def model_calls(spans: Sequence[SpanRow]) -> list[ModelCall]:
    """Each call once. Where spans with tokens nest, the outer only repeat or add up the inner."""
    attributes = {span.span_id: decode(span.attributes) for span in spans}
    parents = {span.span_id: span.parent_id for span in spans}
    tokens = {id: found for id, each in attributes.items() if (found := _tokens(each))}
    wrappers = {above for id in tokens for above in ancestors(id, parents)}

    def is_billed(span: SpanRow) -> bool:
        id = span.span_id
        if id in wrappers or (span.status == "ERROR" and not any(tokens.get(id, ()))):
            return False
        return id in tokens or (
            bool(_gap(attributes[id])) and not any(map(tokens.get, ancestors(id, parents)))
        )

    billed = (sighting_of(span, attributes[span.span_id]) for span in spans if is_billed(span))
    groups = grouped_by_call(billed, parents)
    calls = []
    replays = _replayed_at(groups, spans, attributes, parents)
    for group, replayed_at in zip(groups, replays, strict=True):
        # The innermost span is nearest to what the provider said.
        ids = sorted((each.span_id for each in reversed(group)), key=lambda id: id not in tokens)
        line = [attributes[id] for id in (*ids, *ancestors(ids[0], parents))]
        call = _model_call(ids[0], line, tokens.get(ids[0]), replayed_at or group[0].start)
        calls.append(call._replace(replayed=replayed_at is not None))
    for span in spans:
        if DROPPED_SPANS in attributes[span.span_id]:
            gap = f"A call made over {MAX_SPANS_PER_CALL:,} spans, and the rest were not read."
            calls.append(ModelCall(span.span_id, None, None, None, span.start_time, gap))
    return calls


def sighting_of(span: SpanRow | Span, attributes: dict[str, Json]) -> Sighting:
    """Of a model call."""
    models = {_AROUND_A_MODEL.sub("", str(attributes[key])) for key in _MODEL if key in attributes}
    counts = set()
    if tokens := _tokens(attributes):  # Only some instrumentors count a compaction.
        counts = {tokens.input, tokens.input - (_count(attributes, _COMPACTION_INPUT) or 0)}
    outline = span.span_id, span.name, span.start_time, span.end_time
    return Sighting(*outline, attributes, models, counts)


def _replayed_at(
    calls: list[list[Sighting]],
    spans: Sequence[SpanRow],
    attributes: Mapping[str, dict[str, Json]],
    parents: Mapping[str, str | None],
) -> list[int | None]:
    """For each call that came from the cache, when it was paid for.

    The cache marks the current span. That is the call's own, one within it or, since LangChain's
    spans are never current, one above it. There, the time of a hit tells whose it is.
    """
    marked = {
        id: each for id, each in attributes.items() if CACHED_AT in each or CACHE_MISSES in each
    }
    within = defaultdict(list)
    for id, marks in marked.items():
        for holder in (id, *ancestors(id, parents)):
            within[holder].append(marks)
    found = [[marks for each in call for marks in within[each.span_id]] for call in calls]
    for span in (span for span in spans if span.span_id in marked):
        below = [
            (call[0], own)
            for call, own in zip(calls, found, strict=True)
            if not own and span.span_id in ancestors(call[-1].span_id, parents)
        ]
        below.sort(key=lambda each: each[0].end)  # Of parallel calls, a replay ends first.
        for hit in (each for each in decode(span.events) if each["name"] == CACHE_HITS):
            open_then = (own for seen, own in below if seen.start <= hit["time"] <= seen.end)
            next((own for own in open_then if not own), []).append(hit["attributes"])
    return [
        _integer(own[0].get(CACHED_AT))
        if own and not any(CACHE_MISSES in each for each in own)
        else None
        for own in found
    ]


def _integer(value: Json) -> int | None:
    return value if isinstance(value, int) else None


def _model_call(
    span_id: str, line: Sequence[dict[str, Json]], tokens: Tokens | None, time: int
) -> ModelCall:
    """`line` holds the span's attributes, then those of spans that say what it leaves out."""

    def nearest(*names: str) -> str | None:
        return next((str(each[name]) for each in line for name in names if each.get(name)), None)

    model, provider, host = nearest(*_MODEL), nearest(*_PROVIDER), nearest("server.address")
    # OpenInference has these two only within the reply's JSON, and failing that the request's.
    bodies = [
        str(each[name])
        for name in ("output.value", "llm.invocation_parameters")
        for each in line
        if name in each and (each is line[0] or each.get(KIND) == "LLM")
    ]
    tiers = (found[1] for body in bodies if (found := _TIER_IN_JSON.search(body)))
    tier, speed = nearest(*_TIER) or next(tiers, None), _speed(bodies)
    gap = None if tokens else _gap(line[0])
    if not bodies and "fast-mode" in (nearest("anthropic.beta") or ""):
        speed = UNKNOWN_SPEED
    return ModelCall(span_id, model, provider, tokens, time, gap, host, tier, speed=speed)


def _speed(bodies: list[str]) -> str | None:
    for body in bodies if any('"fast"' in each for each in bodies) else ():
        match parsed(body):
            case {"usage": {"speed": str(speed)}} | {"speed": str(speed)}:
                return speed
    return None


def _gap(attributes: dict[str, Json]) -> str | None:
    """For a span without tokens: `None` unless it is a model call that may have been billed."""
    if "evalbook.dropped_attributes" in attributes and any(map(is_about_a_model, attributes)):
        return (
            "A model call's span lost attributes to its provider's limit. "
            "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
        )
    operation = attributes.get("gen_ai.operation.name")
    if attributes.get(KIND) != "LLM" and operation not in _BILLED_OPERATIONS:
        return None
    if "evalbook.unfinished" in attributes:
        return "A model call was cut off before it reported its tokens. Allow a longer timeout."
    request = str(attributes.get("llm.invocation_parameters"))
    if any(map(attributes.get, _STREAMED)) or _STREAMED_IN_JSON.search(request):
        return "A model call reported no tokens. A stream needs stream_options with include_usage."
    return "A model call reported no tokens. If it is a function's, instrument the client within."


def _tokens(attributes: dict[str, Json]) -> Tokens | None:
    input, output = _count(attributes, _INPUT), _count(attributes, _OUTPUT)
    if input == output and not input:  # OpenLLMetry gives two zeros for a stream that it missed.
        return None
    parts = (_CACHE_READ, _CACHE_WRITE, _CACHE_WRITE_1H, _INPUT_AUDIO, _OUTPUT_AUDIO)
    total, read, write, *rest = (_count(attributes, names) or 0 for names in (_TOTAL, *parts))
    input, output = max(0, total - (output or 0)) if input is None else input, output or 0
    # Some instrumentors pass on Anthropic's count of the input, which leaves out the cached.
    if read + write > input or input + read + write + output == total:
        input += read + write
    # xAI, and Gemini's OpenAI-compatible endpoint, count reasoning in the total alone.
    output = max(output, total - input)
    input += _count(attributes, _COMPACTION_INPUT) or 0
    output += _count(attributes, _COMPACTION_OUTPUT) or 0
    return Tokens(input, output, read, write, *rest)


def _count(attributes: dict[str, Json], names: Sequence[str]) -> int | None:
    for name in names:
        if name in attributes:
            with contextlib.suppress(TypeError, ValueError):
                if 0 <= (count := int(attributes[name])) < _MAX_TOKENS:
                    return count
    return None


def is_replayed(span: SpanRow) -> bool:
    return CACHE_HITS in span.attributes and CACHE_HITS in decode(span.attributes)
