"""Finds the chat messages in a span or a value, whoever shaped them, and reads them as turns."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from evalbook.values import Json, decode

HIDDEN = "__REDACTED__"
"""What OpenInference writes in place of content that it was told to hide."""

_PREFIXES = {
    "input": (
        "llm.input_messages.",
        "gen_ai.prompt.",
        "gen_ai.input.",
        "gen_ai.system_",
        "ai.prompt",
    ),
    "output": ("llm.output_messages.", "gen_ai.completion.", "gen_ai.output.", "ai.response."),
}
_FLATTENED = re.compile(
    r"(?:llm\.(input|output)_messages|gen_ai\.(prompt|completion))\.(\d{1,6})\.(?:message\.)?(.+)",
    re.S,
)
_ITEM = re.compile(
    r"(contents|tool_calls)\.(\d{1,6})\.(?:message_content\.|tool_call\.)?(?:function\.)?(.+)", re.S
)

_BODIES = ("content", "parts", "tool_calls", "function_call")
# OpenAI's Responses API lists these among the messages, with no role.
_ITEM_ROLES = {
    "function_call": "assistant",
    "function_call_output": "tool",
    "reasoning": "assistant",
}
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}
_LANGCHAIN_BOOKKEEPING = ("type", "id", "example", "response_metadata", "usage_metadata")
_MEDIA = ("image", "audio", "video", "file", "document", "blob", "uri")
_CALL_WIDTH = 80
# OpenLLMetry gives a call of the Responses API the id of its item, which its result does not name.
_ITEM_ID = "fc_"


def messages_apart(attributes: dict[str, Json]) -> tuple[list[Json], dict[str, Json]]:
    """The messages that were sent and then those that came back, and the other attributes."""
    flattened: dict[tuple[bool, int], dict[str, Json]] = defaultdict(dict)
    others = {}
    for key, value in attributes.items():
        if found := _FLATTENED.fullmatch(key):
            is_reply = (found[1] or found[2]) in ("output", "completion")
            flattened[is_reply, int(found[3])][found[4]] = value
        else:
            others[key] = value
    if flattened:
        return [_nested(flattened[place], place[0]) for place in sorted(flattened)], others
    system = _take_list(others, "gen_ai.system_instructions")
    messages = [{"role": "system", "parts": system}] if system else []
    for side in ("input", "output"):
        messages += map(_without_echoes, _take_list(others, f"gen_ai.{side}.messages"))
    return messages or [*_take_vercel_prompt(others), *_take_vercel_reply(others)], others


def messages_of(side: str, attributes: dict[str, Json]) -> list[Json]:
    """Those of the `input` or the `output`. Roles alone, as some spans have, are no messages."""
    own = {key: value for key, value in attributes.items() if key.startswith(_PREFIXES[side])}
    messages = messages_apart(own)[0] if own else []
    return messages if any(map(has_content, messages)) else []


def has_content(message: Json) -> bool:
    if not isinstance(message, dict):
        return True
    is_written = message.get("content") not in (None, HIDDEN)
    parts = message.get("parts") or []
    is_hidden = parts == [{"type": "text", "text": HIDDEN}]
    return is_written or bool(message.get("tool_calls") or (parts and not is_hidden))


def parsed(value: Json) -> Json:
    """What an attribute's JSON text holds. An exporter may have cut it short, and then it stays."""
    try:
        return decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _take_list(attributes: dict[str, Json], key: str) -> list[Json]:
    if not isinstance(found := parsed(attributes.get(key)), list):
        return []
    del attributes[key]
    return found


def _nested(fields: dict[str, Json], is_reply: bool) -> Json:
    """One message, shaped as in OpenAI's chat completions."""
    message: dict[str, Json] = {"role": "assistant" if is_reply else "user", "content": None}
    items: dict[tuple[str, int], dict[str, Json]] = defaultdict(dict)
    for key, value in fields.items():
        if found := _ITEM.fullmatch(key):
            items[found[1], int(found[2])][found[3]] = value
        elif key.startswith("function_call_"):
            items["tool_calls", -1][key.split("_")[2]] = value
        else:
            message[key] = value
    for name, key in (("contents", "parts"), ("tool_calls", "tool_calls")):
        blank = {"arguments": ""} if name == "tool_calls" else {}
        if listed := [blank | items[place] for place in sorted(items) if place[0] == name]:
            message[key] = listed
    return _without_echoes(message)


def _without_echoes(message: Json) -> Json:
    """Some instrumentors list Claude's calls twice: as calls, and as blocks of the content."""

    def kind(part: Json) -> Json:
        match part:
            case {"type": "text", "content": str(text)} if '"tool_use"' in text:
                return "tool_use" if kind(parsed(text)) == "tool_use" else "text"
        return part.get("type") if isinstance(part, dict) else None

    match message:
        case {"parts": list(parts)} if "tool_calls" in message or "tool_call" in map(kind, parts):
            return message | {"parts": [part for part in parts if kind(part) != "tool_use"]}
    return message


def _take_vercel_prompt(attributes: dict[str, Json]) -> Iterator[Json]:
    messages = _take_list(attributes, "ai.prompt.messages")
    if not messages and isinstance(call := parsed(attributes.get("ai.prompt")), dict):
        del attributes["ai.prompt"]
        for role, given in (
            ("system", call.get("system")),
            ("user", call.get("messages") or call.get("prompt")),
        ):
            if isinstance(given, str):
                given = {"role": role, "content": given}
            messages += given if isinstance(given, list) else [given] if given else []
    for message in messages:
        match message:
            case {"role": role, "content": list(parts)}:
                yield {"role": role, "parts": list(map(_vercel_part, parts))}
            case _:
                yield message


def _take_vercel_reply(attributes: dict[str, Json]) -> Iterator[Json]:
    text = attributes.pop("ai.response.text", attributes.pop("ai.response.object", None))
    calls = list(map(_vercel_part, _take_list(attributes, "ai.response.toolCalls")))
    if calls:
        yield {"role": "assistant", "content": text, "tool_calls": calls}
    elif text is not None:
        yield {"role": "assistant", "content": text}


def _vercel_part(part: Json) -> Json:
    """In the shape of `gen_ai.*`. Before version 5, `input` was `args` and `output` `result`."""
    match part:
        case (
            {"type": "tool-result", "toolCallId": id, "output": {"value": result}}
            | {"type": "tool-result", "toolCallId": id, "output": result}
            | {"type": "tool-result", "toolCallId": id, "result": result}
        ):
            return {"type": "tool_call_response", "id": id, "response": result}
        case {"toolCallId": id, "toolName": name}:
            arguments = part.get("input", part.get("args"))
            return {"type": "tool_call", "id": id, "name": name, "arguments": arguments}
    return part


class Turn(NamedTuple):
    role: str
    text: str
    """A tool's call is a line that starts with `→`, and its result follows one with `←`."""


def turns_of(value: Json) -> list[Turn]:
    """Empty, unless the value is a message or a list of them."""
    match value:
        case [[dict(), *_] as batch]:  # LangChain hands a model a list of conversations.
            value = batch
    messages = []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or (message := _as_message(each)) is None:
            return []
        messages.append(message)
    reader = _Reader()
    return [Turn(each.pop("role"), "\n".join(reader.lines(each))) for each in messages]


def _as_message(given: dict[str, Json]) -> dict[str, Json] | None:
    if "message.role" in given:
        given = {key.removeprefix("message."): value for key, value in given.items()}
    if isinstance(given.get("role"), str):
        return dict(given) if any(key in given for key in _BODIES) else None
    match given:
        case {"type": str(kind)} if kind in _ITEM_ROLES and given.keys() & {"call_id", "summary"}:
            return {"role": _ITEM_ROLES[kind], "content": given}
        # LangChain's three forms: of `dumpd`, of `messages_to_dict` and of `model_dump`.
        case {"lc": 1, "id": [*_, str(kind)], "kwargs": dict(fields)}:
            return _from_langchain(kind, fields)
        case {"type": str(kind), "data": dict(fields)} if len(given) == 2:
            return _from_langchain(kind, fields)
        case {"type": str(kind)}:
            return _from_langchain(kind, given)
    return None


def _from_langchain(kind: str, fields: dict[str, Json]) -> dict[str, Json] | None:
    role = _LANGCHAIN_ROLES.get(kind.removesuffix("Chunk").removesuffix("Message").lower())
    if role is None or "content" not in fields:
        return None
    message = {key: each for key, each in fields.items() if key not in _LANGCHAIN_BOOKKEEPING}
    if message.get("status") == "success":
        del message["status"]
    if isinstance(extra := message.get("additional_kwargs"), dict):
        # The provider's own form of the calls is there too.
        kept = {key: each for key, each in extra.items() if each and not message.get(key)}
        message["additional_kwargs"] = kept
    if message.get("tool_calls") and isinstance(parts := message["content"], list):
        calls = ("tool_use", "tool_call")
        message["content"] = [p for p in parts if not (type(p) is dict and p.get("type") in calls)]
    return message | {"role": role}


class _Reader:
    """Remembers the calls, so that a result can name the one that it answers."""

    def __init__(self) -> None:
        self._calls: dict[str, str] = {}
        self._unanswered: list[str] = []

    def lines(self, message: dict[str, Json]) -> Iterator[str]:
        if answered := message.pop("tool_call_id", None):
            yield self._answering(answered)
            message["content"] = _unescaped(message.get("content"))
        for key in _BODIES:
            yield from self._content(message.pop(key, None))
        for key, value in sorted(message.items()):
            if value not in (None, [], {}):
                yield f"{key}: {_text(value)}"

    def _content(self, part: Json) -> Iterator[str]:
        match part:
            case None | "" | {"type": "text", "content": ""}:
                pass
            case list():
                for each in part:
                    yield from self._content(each)
            case {"type": "reasoning" | "thinking"}:
                yield "[reasoning]"
                for key in ("summary", "thinking", "text", "content"):
                    yield from self._content(part.get(key))
            case str(text) | {"text": str(text)} | {"type": "text", "content": str(text)}:
                yield text
            case {"function": {"name": _} as call} | {"functionCall": {"name": _} as call}:
                yield self._call(part | call)
            case (
                {"name": _, "arguments": _}
                | {"name": _, "args": _}
                | {"name": _, "type": "tool_use"}
            ):
                yield self._call(part)
            case (
                {"type": "tool_result", "tool_use_id": answered, "content": result}
                | {"type": "tool_call_response", "id": answered, "response": result}
                | {"type": "tool_call_response", "id": answered, "result": result}
                | {"type": "function_call_output", "call_id": answered, "output": result}
                | {"functionResponse": {"name": answered, "response": result}}
            ):
                yield self._answering(answered) + " failed" * bool(part.get("is_error"))
                yield from self._content(_unescaped(result))
            case {"type": str(kind)} if any(each in kind for each in _MEDIA):
                medium = kind.removeprefix("input_").removesuffix("_url")
                yield f"[{medium}: {', '.join(_sources(part | {'type': None}))}]"
            case _:
                yield _text(part)

    def _call(self, call: dict[str, Json]) -> str:
        arguments = next((call[key] for key in ("arguments", "args", "input") if key in call), "")
        shown = _sendable(held) if isinstance(held := parsed(arguments), dict) else _text(arguments)
        text = f"{_text(call['name'])}({shown})"
        call_id = _text(call.get("call_id") or call.get("id"))
        self._calls[call_id] = text
        if call_id.startswith(_ITEM_ID):
            self._unanswered.append(text)
        return f"→ {text}"

    def _answering(self, call_id: Json) -> str:
        if _text(call_id) not in self._calls and self._unanswered:
            self._calls[_text(call_id)] = self._unanswered.pop(0)
        call = " ".join(self._calls.get(_text(call_id), _text(call_id)).split())
        return f"← {call if len(call) <= _CALL_WIDTH else call[: _CALL_WIDTH - 1] + '…'}"


def _unescaped(given: Json) -> Json:
    """Tools take and give JSON as text, in which many writers escape each letter beyond ASCII."""
    if isinstance(given, str) and "\\u" in given and isinstance(held := parsed(given), dict | list):
        return _sendable(held)
    return given


def _sendable(value: Json) -> str:
    """Half an emoji stays escaped, since it cannot be sent to a judge."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _sources(media: dict[str, Json]) -> Iterator[str]:
    """Its address and settings. Encoded bytes are given by their size."""
    for key, value in media.items():
        if isinstance(value, dict):
            yield from _sources(value)
        elif isinstance(value, str) and value.startswith("data:"):
            yield f"{value[5:80].partition(';')[0]}, {len(value):,} characters"
        elif isinstance(value, str) and key in ("data", "content") and " " not in value:
            yield f"{len(value):,} characters"
        elif value is not None:
            yield _text(value)


def _text(value: Json) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
