"""Prices model calls, from the user's list or from the one that genai-prices bundles."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from evalbook.rows.clock import to_datetime
from evalbook.rows.results import Spending
from evalbook.tracing.usage import ModelCall, Tokens

Prices: TypeAlias = Mapping[str, tuple[float, float]]

_SNAPSHOT_DATE = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")


def spending_of(calls: Iterable[ModelCall], prices: Prices) -> Spending:
    total = Spending()
    for call in calls:
        tokens = call.tokens or Tokens(0, 0, 0, 0)
        total = total.plus(Spending(1, tokens.input, tokens.output, cost_of(call, prices)))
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
    return _bundled_cost(call, call.model, call.tokens)


def _bundled_cost(call: ModelCall, model: str, tokens: Tokens) -> float | None:
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read or None,
        cache_write_tokens=tokens.cache_write or None,
    )
    # OpenAI's client also serves other makers' models, so the provider is only a first guess.
    for provider in dict.fromkeys([call.provider, None]):
        try:
            price = genai_prices.calc_price(
                usage, model, provider_id=provider, genai_request_timestamp=to_datetime(call.time)
            )
        except (LookupError, ValueError):
            continue
        return float(price.total_price)
    return None
