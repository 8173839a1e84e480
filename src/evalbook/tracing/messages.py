"""Finds the chat messages among a span's attributes, in OpenInference's, `gen_ai.*` and `ai.*`."""

import re
from collections import defaultdict
from collections.abc import Iterator

from evalbook.jsonable import Json, decode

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
