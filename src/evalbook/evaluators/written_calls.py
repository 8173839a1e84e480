"""Finds the tool calls that a model wrote as text, as open models do when no server parses them."""

import json
import re
from collections.abc import Iterator

from evalbook.errors import DataError
from evalbook.evaluators.fields import quoted
from evalbook.evaluators.prose import without_reasoning
from evalbook.evaluators.replies import Call, calls_in
from evalbook.jsonable import Json

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_BETWEEN_CALLS = re.compile(r"(?:[\s,;]|```(?:jsonl?)?|<\|python_tag\|>|\[TOOL_CALLS\])*")
# Any sign of a call, in the many forms that chat templates teach.
_SIGN = re.compile(
    r"""<(?:\w+:)?(?:tool_call|tool_use|function_call|function=|invoke\ )
    | \[TOOL_CALLS\] | <\|(?:python_tag|tool_call) | <｜tool▁call | \bto=functions\. | ```tool_
    | (?m:^Action\ Input:) | \A\s*\[[\w.]+\(.*\)\]\s*\Z
    | ["'](?:name|tool|tool_name|function|action)["']\s*:\s*["'][\w.-]+["']\s*,\s*
      ["'](?:arguments|parameters|args|input|tool_input|action_input)["']\s*:
    | ["']arguments["']\s*: | \A\s*\{\s*"parameters"\s*:""",
    re.VERBOSE | re.DOTALL,
)
_NOT_THE_MODELS = ("system", "developer", "user", "human", "tool", "function")
_TEXT_HOLDERS = (
    "choices",
    "candidates",
    "messages",
    "message",
    "output",
    "content",
    "parts",
    "text",
    "data",
    "kwargs",
)


def written_calls(reply: Json) -> list[Call]:
    """In a text, or in what the model said within a response or messages."""
    return [call for text in _texts(reply) for call in _calls(text)]


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield without_reasoning(value)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        kind = str(value.get("role", value.get("type")))
        if kind not in _NOT_THE_MODELS and not kind.endswith(("_result", "_output", "reasoning")):
            yield from _texts([value.get(key) for key in _TEXT_HOLDERS])


def _calls(text: str) -> list[Call]:
    if not _SIGN.search(text):
        return []
    try:
        values = [value for piece in _TAGGED.findall(text) or [text] for value in _values(piece)]
        if calls := list(calls_in(values, "output")):
            return calls
    except (ValueError, RecursionError, DataError):
        pass
    raise DataError(
        f"The reply seems to hold a tool call, in a form that is not read: {quoted(text)}. Have "
        'the task parse it, and return a list of {"name": ..., "arguments": ...}.'
    )


def _values(text: str) -> Iterator[Json]:
    """Raises `ValueError` unless the text is one or more values of JSON."""
    decoder, end = json.JSONDecoder(), 0
    while (start := _after_separators(text, end)) < len(text) or not end:
        value, end = decoder.raw_decode(text, start)
        yield from map(_with_arguments, value if isinstance(value, list) else [value])


def _after_separators(text: str, start: int) -> int:
    found = _BETWEEN_CALLS.match(text, start)
    return found.end() if found else start


def _with_arguments(call: Json) -> Json:
    """Llama calls them `parameters`."""
    match call:
        case {"name": name, "parameters": arguments}:
            return {"name": name, "arguments": arguments}
    return call
