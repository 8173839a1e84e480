"""Chat messages as turns of plain text, whichever provider or instrumentor shaped them."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from evalbook.jsonable import Json
from evalbook.tracing.messages import parsed

_BODIES = ("content", "parts", "tool_calls", "function_call")
# OpenAI's Responses API lists these among the messages, with no role.
_ITEM_ROLES = {
    "function_call": "assistant",
    "function_call_output": "tool",
    "reasoning": "assistant",
}
_MEDIA = ("image", "audio", "video", "file", "document", "blob", "uri")
_CALL_WIDTH = 80
# OpenLLMetry gives a call of the Responses API the id of its item, which its result does not name.
_ITEM_ID = "fc_"


class Turn(NamedTuple):
    role: str
    text: str
    """A tool's call is a line that starts with `→`, and its result follows one with `←`."""


def turns_of(value: Json) -> list[Turn]:
    """Empty, unless the value is a message or a list of them."""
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
    return None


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
