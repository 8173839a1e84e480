"""What a span did: a model call, a tool call or a retrieval."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from evalbook.records import Document, Span, ToolCall
from evalbook.tracing.messages import HIDDEN, messages_of, parsed
from evalbook.tracing.spans import KIND
from evalbook.tracing.usage import Sighting, ancestors, grouped_by_call, sighting_of
from evalbook.values import Json

_ROLES = {
    "TOOL": "tool",
    "execute_tool": "tool",
    "RETRIEVER": "retriever",
    "retrieval": "retriever",
    "toolCall": "tool",
}
_MODEL_CALLS = ("LLM", "chat", "generate_content", "text_completion", "doGenerate", "doStream")
_REPLY = ("llm.output_messages.", "gen_ai.completion.", "gen_ai.output.messages")
TOOL_ARGUMENTS = ("gen_ai.tool.call.arguments", "tool_arguments", "ai.toolCall.args", "input.value")
TOOL_RESULT = ("gen_ai.tool.call.result", "tool_response", "ai.toolCall.result", "output.value")
_TOOL_NAME = ("tool.name", "gen_ai.tool.name", "ai.toolCall.name")
_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "ai.toolCall.id")
_REQUESTS = (None, "tool_call", "server_tool_call")
_STOP_REASON = "anthropic.message.stop_reason"
_ENDINGS = (_STOP_REASON, "llm.finish_reason", "gen_ai.response.finish_reasons")
_DOCUMENT = re.compile(r"retrieval\.documents\.(\d{1,6})\.document\.(\w+)")


class Request(NamedTuple):
    """A call that a model's reply asks for."""

    id: Json
    name: str
    arguments: Json


def role_of(span: Span) -> str | None:
    """`model`, `tool` or `retriever`."""
    return role_in(span.attributes)


def role_in(attributes: dict[str, Json]) -> str | None:
    vercels = str(attributes.get("ai.operationId")).rpartition(".")[2]
    for kind in (str(attributes.get(KIND)), str(attributes.get("gen_ai.operation.name")), vercels):
        if role := "model" if kind in _MODEL_CALLS else _ROLES.get(kind):
            return role
    return "model" if any(key.startswith(_REPLY) for key in attributes) else None


def steps_among(spans: Sequence[Span]) -> list[Span]:
    """By start time, and once each, though several instrumentors may record one step."""
    by_id = {span.span_id: span for span in spans}
    parents = {span.span_id: span.parent_id for span in spans}
    roles = {span.span_id: role_of(span) for span in spans}

    def is_nested_copy(span: Span) -> bool:
        above = next((id for id in ancestors(span.span_id, parents) if roles[id]), "")
        role = roles[span.span_id]
        return roles.get(above) == role and (
            role == "retriever" or _tool_name(by_id[above]) == _tool_name(span)
        )

    def outermost(role: str) -> list[Span]:
        return [span for span in spans if roles[span.span_id] == role and not is_nested_copy(span)]

    models = (
        sighting_of(span, span.attributes) for span in spans if roles[span.span_id] == "model"
    )
    steps = [
        _fullest([by_id[each.span_id] for each in call])
        for call in grouped_by_call(models, parents)
    ]
    # Without their parents, since a tool that another one calls is a step of its own.
    tools = grouped_by_call(map(_tool_sighting, outermost("tool")), dict.fromkeys(parents))
    steps += (by_id[call[0].span_id] for call in tools)
    return sorted(steps + outermost("retriever"), key=lambda span: span.start_time)


def _fullest(spans: list[Span]) -> Span:
    """Of one model call's spans, the innermost with most content, and what any says of its end."""
    if len(spans) == 1:
        return spans[0]

    def content(span: Span) -> list[bool]:
        return [bool(messages_of(side, span.attributes)) for side in ("output", "input")]

    best = max(reversed(spans), key=content)
    endings = {
        key: each.attributes[key] for each in spans for key in _ENDINGS if key in each.attributes
    }
    return replace(best, attributes=endings | best.attributes)


def _tool_sighting(span: Span) -> Sighting:
    outline = span.span_id, span.name, span.start_time, span.end_time
    return Sighting(*outline, span.attributes, {_tool_name(span)}, set())


def requests_of(span: Span, side: str = "output") -> list[Request]:
    found = []
    for message in messages_of(side, span.attributes):
        parts = message.get("tool_calls") or message.get("parts") if type(message) is dict else None
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict) and "name" in part and part.get("type") in _REQUESTS:
                arguments = parsed(part.get("arguments"))
                found.append(Request(part.get("id"), str(part["name"]), arguments))
    return found


def ends_in_a_call(span: Span) -> bool:
    """Whether the model says that it stopped for a tool."""
    ending = " ".join(str(span.attributes.get(key)) for key in _ENDINGS).lower()
    return "tool" in ending or "function_call" in ending


def hides_requests(span: Span) -> bool:
    """Whether a model call may have asked for a tool that its span does not name."""
    if span.status == "ERROR" or requests_of(span):
        return False
    # Others' "stop" proves nothing: Gemini and the Responses API end a call for a tool so too.
    is_answer = span.attributes.get(_STOP_REASON) in ("end_turn", "stop_sequence", "refusal")
    return ends_in_a_call(span) or not (is_answer or messages_of("output", span.attributes))


def requests_by_step(steps: Sequence[Span]) -> list[list[Request] | None]:
    """What each asked for, or `None` if unknown. The next call may quote a reply that is hidden."""
    found: list[list[Request] | None] = []
    for span, following in zip(steps, [*steps[1:], None], strict=False):
        if role_of(span) != "model" or not hides_requests(span):
            found.append(requests_of(span))
        elif following and messages_of("input", span.attributes):
            earlier, later = requests_of(span, "input"), requests_of(following, "input")
            is_continued = len(later) > len(earlier) and later[: len(earlier)] == earlier
            found.append(later[len(earlier) :] if is_continued else None)
        else:
            found.append(None)
    return found


def tool_calls_in(steps: Sequence[Span]) -> list[ToolCall]:
    """Without tool spans, a call counts once a later model call has been given its result."""
    if not any(role_of(span) == "tool" for span in steps):
        return list(_answered_requests(steps))
    calls: list[ToolCall] = []
    waiting: list[Request] = []
    turn, turn_ends, is_reply_begun = -1, None, False
    for span in steps:
        if role_of(span) == "model" and (requested := requests_of(span)):
            waiting, is_reply_begun = requested, False
        if role_of(span) != "tool":
            continue
        name, found = _tool_name(span), span.attributes
        request = _take(waiting, name, next(filter(None, map(found.get, _CALL_ID)), None))
        if not (request and is_reply_begun) and (not turn_ends or span.start_time >= turn_ends):
            turn += 1
        turn_ends = max(turn_ends or span.end_time, span.end_time)
        is_reply_begun |= bool(request)
        sides = TOOL_ARGUMENTS, TOOL_RESULT
        arguments, result = (_unwrapped(_first(found, names)) for names in sides)
        # Some frameworks record a lone argument bare, and some record none.
        if request and request.arguments is not None and not isinstance(arguments, dict):
            arguments = request.arguments
        error = span.status_message or "It failed." if span.status == "ERROR" else None
        calls.append(ToolCall(name, arguments, result, error, turn))
    return calls


def documents_of(span: Span) -> list[Document]:
    """In their ranked order."""
    flattened: dict[int, dict[str, Json]] = defaultdict(dict)
    for key, value in span.attributes.items():
        if found := _DOCUMENT.fullmatch(key):
            flattened[int(found[1])][found[2]] = value
    listed = parsed(span.attributes.get("gen_ai.retrieval.documents"))
    if flattened or not isinstance(listed, list):
        listed = [flattened[place] for place in sorted(flattened)]
    return [_document(each if isinstance(each, dict) else {"content": each}) for each in listed]


def _document(fields: dict[str, Json]) -> Document:
    id, content = (None if fields.get(k) is None else str(fields[k]) for k in ("id", "content"))
    score = fields.get("score") if isinstance(fields.get("score"), int | float) else None
    return Document(id, content, score, parsed(fields.get("metadata")))


def _answered_requests(steps: Sequence[Span]) -> Iterator[ToolCall]:
    """A new result whose id names no request answers the oldest one that is left.

    Gemini's calls have no ids, and OpenLLMetry gives those of the Responses API two.
    """
    waiting: list[tuple[int, Request]] = []
    seen: set[str] = set()
    turn = 0
    for span, requested in zip(steps, requests_by_step(steps), strict=True):
        results = list(_results_sent(span))
        ids = [each.id for _, each in waiting]
        by_id = {str(id): result for id, result in results if id is not None}
        others = [
            each[1]
            for each in results
            if repr(each) not in seen and (each[0] is None or each[0] not in ids)
        ]
        seen.update(map(repr, results))
        for asked_in, request in list(waiting):
            if str(request.id) in by_id or others:
                result = by_id[str(request.id)] if str(request.id) in by_id else others.pop(0)
                waiting.remove((asked_in, request))
                result = _unwrapped(parsed(result))
                yield ToolCall(request.name, request.arguments, result, None, asked_in)
        if requested:
            waiting += ((turn, each) for each in requested)
            turn += 1


def _results_sent(span: Span) -> Iterator[tuple[Json, Json]]:
    for message in messages_of("input", span.attributes):
        match message:
            case {"tool_call_id": answered}:
                yield answered, message.get("content")
            case {"parts": list(parts)}:
                for part in parts:
                    if isinstance(part, dict) and part.get("type") == "tool_call_response":
                        yield part.get("id"), part.get("response", part.get("result"))


def _take(waiting: list[Request], name: str, call_id: Json) -> Request | None:
    named = [each for each in waiting if each.name == name]
    request = next((each for each in named if each.id == call_id), named[0] if named else None)
    if request:
        waiting.remove(request)
    return request


def _tool_name(span: Span) -> str:
    name = next(filter(None, map(span.attributes.get, _TOOL_NAME)), None)
    return str(name or span.name.removeprefix("execute_tool "))


def _first(attributes: dict[str, Json], names: Sequence[str]) -> Json:
    given = (attributes[name] for name in names if attributes.get(name, HIDDEN) != HIDDEN)
    return parsed(next(given, None))


def _unwrapped(value: Json) -> Json:
    """A tool's arguments or result, out of what frameworks put around them."""
    match value:
        case {"input_str": text, "kwargs": _}:
            return value.get("inputs") if isinstance(value.get("inputs"), dict) else parsed(text)
        case {"output": result, "kwargs": dict()}:
            return _unwrapped(result)
        case (
            {"lc": 1, "kwargs": {"type": "tool", "content": result}}
            | {"type": "tool", "data": {"content": result}}
            | [{"type": "text", "text": result}]
        ):
            return parsed(result)
    return value
