"""Prices model calls, from the user's list or from the one that genai-prices bundles."""

import functools
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import TypeAlias

from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.results import Spending
from evalbook.tracing.usage import UNKNOWN_SPEED, ModelCall, Tokens

Prices: TypeAlias = Mapping[str, tuple[float, float]]

_MINUTE = 60 * SECOND  # Some prices change with the time of day.
_LONG_CALL = Tokens(30_000_000, 5_000_000, 7_000_000)
_SNAPSHOT_DATE = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
# Names of weights that anyone can serve: with Ollama's tag, a size or a file format.
_OPEN_WEIGHTS = re.compile(r"^[^:]+:[^:]+$|\db\b|gguf|deepseek-r1", re.IGNORECASE)


def spending_of(calls: Iterable[ModelCall], prices: Prices) -> Spending:
    total = Spending()
    for call in calls:
        tokens = call.tokens or Tokens(0, 0)
        paid = 0.0 if call.replayed else None
        total = total.plus(Spending(1, tokens.input, tokens.output, cost_of(call, prices), paid))
    return total


def cost_of(call: ModelCall, prices: Prices) -> float | None:
    """US dollars, or `None` when unknown."""
    if call.model is None:
        return None
    # A request for "gpt-4o" is answered by "gpt-4o-2024-08-06".
    own = prices.get(call.model) or prices.get(_SNAPSHOT_DATE.sub("", call.model))
    if call.tokens is None:
        return 0.0 if own and not any(own) else None
    if own:
        return (call.tokens.input * own[0] + call.tokens.output * own[1]) / 1e6
    if call.speed == UNKNOWN_SPEED:
        return None
    return _bundled_cost(call, call.model, call.tokens)


def why_unpriced(call: ModelCall) -> str:
    if call.speed == UNKNOWN_SPEED:
        return "Fast mode was allowed, and only OpenInference's spans say whether it was used."
    return call.gap or (
        f"No price is known for {call.model!r}." if call.model else "A model call named no model."
    )


@functools.lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    """The provider whose API is at this address, if the price list has it."""
    from genai_prices.data_snapshot import get_snapshot

    listed = get_snapshot().providers
    return next((each.id for each in listed if re.match(each.api_pattern, url)), None)


def _bundled_cost(call: ModelCall, model: str, tokens: Tokens) -> float | None:
    # Pricing a call takes longer than storing its span, so the usual kind is priced from rates.
    if not any(tokens[3:]):
        alike = call._replace(span_id="", tokens=None, time=call.time - call.time % _MINUTE)
        if rates := _flat_rates(alike, model):
            return float(_at_rates(tokens, rates))
    price = _listed_price(call, model, tokens)
    return None if price is None else float(price)


@functools.lru_cache(maxsize=1024)
def _flat_rates(call: ModelCall, model: str) -> list[Decimal] | None:
    """Of an input, an output and a cached token. `None` if a long call has others, or a fee."""
    probes = Tokens(1, 0), Tokens(0, 1), Tokens(1, 0, 1), _LONG_CALL
    prices = [price for each in probes if (price := _listed_price(call, model, each)) is not None]
    is_flat = len(prices) == len(probes) and _at_rates(_LONG_CALL, prices[:3]) == prices[3]
    return prices[:3] if is_flat else None


def _at_rates(tokens: Tokens, rates: list[Decimal]) -> Decimal:
    fresh, output, cached = rates
    uncached = tokens.input - tokens.cache_read
    return uncached * fresh + tokens.output * output + tokens.cache_read * cached


def _listed_price(call: ModelCall, model: str, tokens: Tokens) -> Decimal | None:
    import genai_prices

    counts = {f"{name}_tokens": count for name, count in tokens._asdict().items() if count}
    tier = call.service_tier
    context = {"service_tier": tier, "processing": tier, "speed": call.speed}
    for provider, name in _listings(call, model):
        try:
            price = genai_prices.calc_price(
                genai_prices.Usage(**counts),
                name,
                provider_id=provider,
                genai_request_timestamp=to_datetime(call.time),
                price_context={key: each for key, each in context.items() if each} or None,
            )
        except (LookupError, ValueError):
            continue
        return price.total_price
    return None


def _listings(call: ModelCall, model: str) -> list[tuple[str | None, str]]:
    """The providers and names to look up, in order."""
    model = model.removeprefix("models/")  # Gemini takes a name with it or without.
    providers = _providers(call, model)
    route, _, name = model.partition("/")  # LiteLLM puts the provider first.
    routed = [(each or route, name) for each in providers if name]
    return [*((each, model) for each in providers), *routed]


def _providers(call: ModelCall, model: str) -> list[str | None]:
    """Whose prices may apply, in order. `None` is the model's maker, behind some gateway."""
    at_host = provider_at(f"https://{call.host}/") if call.host else None
    if not _OPEN_WEIGHTS.search(model) and call.provider != "ollama":
        return [at_host or call.provider, None]
    # These two name only the client, which can call any server.
    named = None if call.provider in ("openai", "anthropic") else call.provider
    return [provider] if (provider := at_host or named) else []
