"""A trace's spans as a waterfall, for the pages of a run and of a production trace."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalbook.errors import NotFoundError
from evalbook.report.html.values import without_inline
from evalbook.rows.results import SpanRow
from evalbook.server.pages.visits import Pager, Visit
from evalbook.tracing.messages import messages_apart, parsed
from evalbook.tracing.spans import KIND
from evalbook.tracing.steps import TOOL_ARGUMENTS, TOOL_RESULT
from evalbook.tracing.usage import ModelCall, model_calls
from evalbook.values import Json, decode

_SPANS_PER_PAGE = 500
_MAX_DEPTH = 8
_THINNEST_BAR = 0.6
# Each call of an agent repeats the images so far. Past this, a span shows them only on its own.
_CHARACTERS_WITH_IMAGES = 10**7


class Step(NamedTuple):
    span: SpanRow
    kind: str | None
    depth: int
    left: float
    width: float
    """Like `left`, a percentage of the whole trace."""
    call: ModelCall | None
    fields: dict[str, Json]
    """The conversation, or else the input and the output, by title."""
    attributes: dict[str, Json]
    """Those that are not among the fields."""


class Waterfall(NamedTuple):
    steps: list[Step]
    pager: Pager
    alone: int | None
    """The place of the one span that is shown in full."""
    call_costs: Mapping[str, float | None]


def waterfall(
    visit: Visit, spans: Sequence[SpanRow], call_costs: Mapping[str, float | None]
) -> Waterfall:
    """The part that the visit asks for. The spans come each before its children."""
    pager, alone = visit.pager(_SPANS_PER_PAGE).of(len(spans)), visit.position("span")
    if alone and alone > len(spans):
        raise NotFoundError(f"There is no span {alone:,}. This trace has {len(spans):,}.")
    places = range(alone - 1, alone) if alone else range(pager.start, pager.start + pager.size)
    return Waterfall(_steps(spans, places), pager, alone, call_costs)


def _steps(spans: Sequence[SpanRow], places: range) -> list[Step]:
    start = min((span.start_time for span in spans), default=0)
    length = max(1, max((span.end_time for span in spans), default=0) - start)
    calls = {call.span_id: call for call in model_calls(spans)}
    depths: dict[str | None, int] = {}
    steps: list[Step] = []
    room = _CHARACTERS_WITH_IMAGES
    for at, span in enumerate(spans[: places.stop]):
        depth = depths[span.span_id] = min(_MAX_DEPTH, depths.get(span.parent_id, -1) + 1)
        if at not in places:
            continue
        width = max(_THINNEST_BAR, 100 * (span.end_time - span.start_time) / length)
        left = min(100 - width, 100 * (span.start_time - start) / length)
        fields, attributes = _fields_apart(decode(span.attributes))
        room -= len(span.attributes)
        if steps and room < 0:
            fields, attributes = without_inline([fields, attributes], {})
        kind, call = attributes.pop(KIND, None), calls.get(span.span_id)
        steps.append(
            Step(span, kind, depth, round(left, 2), round(width, 2), call, fields, attributes)
        )
    return steps


def _fields_apart(attributes: dict[str, Json]) -> tuple[dict[str, Json], dict[str, Json]]:
    messages, others = messages_apart(attributes)
    if messages:
        return {"Conversation": messages}, others
    fields = {}
    for side, of_tool in (("input", TOOL_ARGUMENTS), ("output", TOOL_RESULT)):
        if f"{side}.value" in others:
            value, kind = others.pop(f"{side}.value"), others.pop(f"{side}.mime_type", None)
            fields[side.capitalize()] = parsed(value) if kind == "application/json" else value
        elif key := next((each for each in of_tool if each in others), None):
            fields[side.capitalize()] = parsed(others.pop(key))
    return fields, others
