"""Finds the spans that record one and the same call, as an SDK and each instrumentor does.

They need not nest: LangChain's spans, and those of many streams, stand beside the SDK's.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalbook.jsonable import Json
from evalbook.tracing.capture import is_about_a_model

# The search is quadratic in the calls that are open at once.
_MOST_OPEN = 1000
_IDS = ("gen_ai.response.id", "gen_ai.tool.call.id", "tool.id")
_ID_IN_JSON = re.compile(r'\{"id": ?"([^"]+)"')
_VARIES_BY_CALL = re.compile(r"\d|token|reason")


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
