"""Finds the tool calls that a task made or wrote, and compares them with the expected ones."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.fields import (
    Fields,
    parsed_if_json,
    quoted,
    unit_evaluator,
    unpacked,
    verdict,
)
from evalbook.evaluators.prose import without_reasoning
from evalbook.evaluators.structure import differences, listed
from evalbook.records import EvaluationResult, Span
from evalbook.tracing.messages import messages_of
from evalbook.tracing.steps import (
    ends_in_a_call,
    requests_by_step,
    requests_of,
    role_of,
    tool_calls_in,
)
from evalbook.tracing.task_trace import TaskTrace, steps_of
from evalbook.values import Json, to_json

_CALL_TYPES = ("function", "function_call", "custom_tool_call", "tool_use", "tool_call")
_ARGUMENTS = ("arguments", "input", "args")
_HOLDERS = ("tool_calls", "function_call", "messages", "message", "output", "content")
_TYPES_WITHOUT_CALLS = re.compile(
    r"((in|out)put_)?(text|image|image_url|audio|file)|document|refusal|reasoning|\w*thinking"
)
_UNREAD_TYPE = re.compile(r"call|tool", re.IGNORECASE)
_UNREAD_KEY = re.compile(r"^parts$|(tool|function).?(call|use|invocation)", re.IGNORECASE)
_CALLS_IN_PARTS = ("functionCall", "function_call")
_PARTS_WITHOUT_CALLS = re.compile(r"text|thought.*|function_?response|(inline|file)_?data", re.I)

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

_CHOICES = {"source": ("output", "trace"), "match": ("exact", "subset", "superset")}
_DEFAULTS = {"source": "output", "match": "exact", "arguments": True, "forbidden": []}


class Call(NamedTuple):
    name: str
    arguments: Json
    turn: int | None = None
    """Calls of one turn were made in parallel."""

    def __str__(self) -> str:
        return self.name if self.arguments is None else f"{self.name}({quoted(self.arguments)})"


def calls_in_text(reply: str | None) -> list[Call]:
    value = parsed_if_json(reply)
    try:
        return list(calls_in(value, "output"))
    except DataError:
        if _holds_reply(value):
            raise
        return []  # The model answered in words.


def _holds_reply(value: Json) -> bool:
    if isinstance(value, dict):
        return value.get("role") in ("assistant", "model") or _holds_reply([*value.values()])
    return isinstance(value, list) and any(map(_holds_reply, value))


def calls_in(value: Json, role: str) -> Iterator[Call]:
    match value:
        case list():
            for each in value:
                yield from calls_in(each, role)
        case {"span_id": _, "attributes": _}:
            raise DataError(
                f"The {role} holds spans, not tool calls. Give a model's messages or a list of "
                '{"name": ..., "arguments": ...}.'
            )
        case {"choices": list(choices)} | {"candidates": list(choices)}:
            yield from calls_in(choices[:1], role)
        case {"role": "model" | "user", "parts": list(parts)}:  # Gemini's.
            for part in parts:
                yield from _calls_in_part(part, role)
        case {"lc": 1, "kwargs": dict(message)} | {"type": "ai" | "human", "data": dict(message)}:
            yield from calls_in(message, role)  # LangChain's, as it serialises them.
        case {"type": "tool", "tool_call_id": _} | {"type": "tool", "data": _}:
            return
        case {"type": "ai", "invalid_tool_calls": [_, *_] as invalid}:
            yield from calls_in(value.get("tool_calls") or [], role)
            yield from (Call(str(each.get("name")), each.get("args")) for each in invalid)
        case {"function": dict(call)} | {"custom": dict(call)}:
            yield from calls_in(call, role)
        case {"name": str(name)} if "role" not in value and (
            value.get("type", "function") in _CALL_TYPES
        ):
            yield Call(name, _arguments(value, role))
        case dict() if value.keys() & {"role", "type", *_HOLDERS}:
            if (
                str(value.get("type")).endswith(("_result", "_output"))
                or value.get("role") == "tool"
            ):
                return
            # Some frameworks list a message's calls in its content too.
            for holder in _HOLDERS:
                inner = value.get(holder)
                if not isinstance(inner, list | dict):
                    continue
                if holder == "content" and isinstance(inner, list):
                    inner = [block for block in inner if isinstance(block, dict)]
                if found := list(calls_in(inner, role)):
                    yield from found
                    return
            if not _is_known(value):
                raise _unreadable(value, role)
        case _:
            raise _unreadable(value, role)


def _calls_in_part(part: Json, role: str) -> Iterator[Call]:
    given = {key: each for key, each in part.items() if each} if isinstance(part, dict) else None
    for key in _CALLS_IN_PARTS:
        if given and isinstance(call := given.get(key), dict):
            yield Call(str(call.get("name")), call.get("args") or {})
            return
    if given is None or not all(map(_PARTS_WITHOUT_CALLS.fullmatch, given)):
        raise _unreadable(part, role)


def _is_known(message: dict[str, Json]) -> bool:
    """Whether a message or block in which no call was found can be trusted to hold none."""
    kind = str(message.get("type", ""))
    nested = [key for key, each in message.items() if each and isinstance(each, list | dict)]
    unread = [key for key in nested if key not in _HOLDERS]
    if _UNREAD_TYPE.search(kind) or any(map(_UNREAD_KEY.search, unread)):
        return False
    if message.keys() & _HOLDERS or _TYPES_WITHOUT_CALLS.fullmatch(kind):
        return True
    return "role" in message and not unread


def _arguments(call: dict[str, Json], role: str) -> Json:
    for key in _ARGUMENTS:
        if call.get(key) not in (None, ""):
            return parsed_if_json(call[key])
    # They may be under a key that is not read.
    if not call.keys() & _ARGUMENTS and call.keys() - {"name", "type", "id"}:
        raise _unreadable(call, role)
    return {}


def _unreadable(value: Json, role: str) -> DataError:
    return DataError(
        f"No tool call can be read from {quoted(value)} in the {role}. Give a model's response, "
        f'its message or a list of {{"name": ..., "arguments": ...}}, or pick the field that '
        f"holds them with {role.split()[0]}_key=."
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


def tool_calls(
    ordered: bool = False,
    *,
    source: Literal["output", "trace"] = "output",
    match: Literal["exact", "subset", "superset"] = "exact",
    arguments: bool = True,
    forbidden: Iterable[str] = (),
    name: str = "tool_calls",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the calls that were made have the expected names and arguments.

    The expected value, and the output, may be a model's response or messages, or a list of calls.

    Args:
        ordered: Whether the order counts. A trace's parallel calls may still come in any order.
        source: `"trace"` scores the tools that really ran, whatever the task returns.
        match: `"subset"` allows expected calls to be missing, and `"superset"` allows further ones.
        arguments: `False` compares names alone, and then a list of names can be expected.
        forbidden: The names of tools, any call of which scores 0.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> reply = {"content": [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]}
    >>> wanted = [{"name": "weather", "arguments": {"city": "Oslo"}}]
    >>> tool_calls()(output=reply, expected=wanted).score
    1.0
    """
    fields = Fields(output_key, expected_key, unwrap=False)
    banned = sorted([forbidden] if isinstance(forbidden, str) else set(forbidden))
    chosen = {"source": source, "match": match, "arguments": arguments, "forbidden": banned}
    for option, choices in _CHOICES.items():
        if chosen[option] not in choices:
            advice = suggest(str(chosen[option]), choices)
            raise UsageError(f"{option}={chosen[option]!r} is unknown. {advice}")
    if source == "trace" and output_key is not None:
        raise UsageError('With source="trace" the output is not read. Leave out output_key.')

    def scored(given: list[Call], wanted: list[Call]) -> EvaluationResult:
        if not arguments:
            given, wanted = ([c._replace(arguments=None) for c in each] for each in (given, wanted))
        problems = [f"Forbidden: {call}" for call in given if call.name in banned]
        problems += _mismatches(given, wanted, match)
        if not problems and ordered:
            problems += _out_of_order(given, wanted, match)
        made = ", ".join(call.name for call in given) or "no tool"
        return verdict(not problems, listed(problems) or f"Called {made}, as expected.")

    def from_trace(trace: TaskTrace, wanted: list[Call]) -> EvaluationResult:
        given = _traced_calls(trace, arguments)
        result, unsure = scored(given, wanted), _unconfirmed(trace, wanted, banned)
        if unsure and scored(given + unsure, wanted).score != result.score:
            raise DataError(
                f"The model asked for {unsure[0]}, and the trace does not show whether it ran. "
                "Give the tool a span, or return the model's reply and score the output."
            )
        return result

    def evaluate(output: Json, expected: Json, trace: Sequence[Span] = ()) -> EvaluationResult:
        only_bans = expected is None and banned and match == "superset"
        wanted = [] if only_bans else _expected_calls(fields.expected(expected), arguments)
        if source == "trace":
            return from_trace(TaskTrace(trace), wanted)
        given, traced = _returned_calls(fields.output(to_json(output, "output")), trace)
        if traced and not wanted and match != "superset":
            return verdict(False, f"Expected no call, and the trace shows {traced}.")
        if traced:
            raise DataError(
                f"The output has no tool call, but the trace shows {traced}. Have the task "
                'return its messages or its list of calls, or pass source="trace".'
            )
        return scored(given, wanted)

    settings = {option: value for option, value in chosen.items() if value != _DEFAULTS[option]}
    identity = Identity("tool_calls", {"fields": fields, "ordered": ordered, **settings}, version=3)
    return unit_evaluator(evaluate, name, identity)


def _expected_calls(expected: Json, with_arguments: bool) -> list[Call]:
    expected = unpacked(parsed_if_json(expected))
    if isinstance(expected, list) and expected and all(type(each) is str for each in expected):
        if with_arguments:
            raise DataError("The expected value lists only names. Pass arguments=False.")
        return [Call(name, None) for name in expected]
    return list(calls_in(expected, "expected value"))


def _traced_calls(trace: TaskTrace, with_arguments: bool) -> list[Call]:
    if not {"model", "tool"}.intersection(map(role_of, steps_of(trace))):
        raise DataError(
            "The trace holds no model call or tool call. Instrument the client or framework."
        )
    for call in trace.tool_calls if with_arguments else ():
        if call.arguments is None:
            raise DataError(
                f"The trace lacks the arguments of {call.name}. Have the instrumentor record "
                "content, or pass arguments=False."
            )
    return [Call(call.name, call.arguments, call.turn) for call in trace.tool_calls]


def _unconfirmed(trace: TaskTrace, wanted: list[Call], banned: list[str]) -> list[Call]:
    """Calls that a model asked for, and that may have run unseen.

    One that no example speaks of is left out after others ran, since that is how many frameworks
    ask for a structured answer.
    """
    steps = steps_of(trace)
    asked = [
        Call(each.name, each.arguments) for step in requests_by_step(steps) for each in step or ()
    ]
    names = set(banned)
    if not any(role_of(span) == "tool" for span in steps):
        asked = asked or written_calls([messages_of("output", each.attributes) for each in steps])
        names.update(call.name for call in (wanted if trace.tool_calls else asked))
    unseen, ran = [], Counter(call.name for call in trace.tool_calls)
    for call in asked:
        ran[call.name] -= 1
        if ran[call.name] < 0 and call.name in names:
            unseen.append(call)
    return unseen


def _returned_calls(reply: Json, trace: Sequence[Span]) -> tuple[list[Call], str]:
    """The reply's calls and, if it is silent on them, the names of those in the trace."""
    is_text = reply is None or isinstance(reply, str)
    given = calls_in_text(reply) if is_text else list(calls_in(reply, "output"))
    given = given or written_calls(reply)
    if given or reply == []:
        return given, ""
    steps = steps_of(list(trace))
    names = [call.name for call in tool_calls_in(steps)]
    names = names or [each.name for span in steps for each in requests_of(span)]
    return given, ", ".join(names) or ("a call" if any(map(ends_in_a_call, steps)) else "")


def _differences(given: Call, wanted: Call) -> Iterator[str]:
    arguments = _without_absent_nulls(wanted.arguments, given.arguments)
    return differences(given.arguments, arguments, given.name)


def _matches(given: Call, wanted: Call) -> bool:
    return given.name == wanted.name and not any(_differences(given, wanted))


def _without_absent_nulls(wanted: Json, given: Json) -> Json:
    """Parquet and polars give each row the keys of every other row, as nulls."""
    if isinstance(wanted, dict) and isinstance(given, dict):
        return {
            key: _without_absent_nulls(each, given.get(key))
            for key, each in wanted.items()
            if each is not None or key in given
        }
    if isinstance(wanted, list) and isinstance(given, list):
        return [*map(_without_absent_nulls, wanted, given), *wanted[len(given) :]]
    return wanted


def _mismatches(given: list[Call], wanted: list[Call], match: str) -> Iterator[str]:
    extra, missing = list(given), []
    # A call with fewer nulls has fewer matches, so it chooses first.
    for call in sorted(wanted, key=lambda call: repr(call.arguments).count("None")):
        place = next((n for n, each in enumerate(extra) if _matches(each, call)), None)
        if place is None:
            missing.append(call)
        else:
            del extra[place]
    for call in missing:
        place = next((n for n, each in enumerate(extra) if each.name == call.name), None)
        if place is not None:
            yield from _differences(extra.pop(place), call)
        elif match != "subset":
            yield f"Missing: {call}"
    yield from (f"Unexpected: {call}" for call in extra if match != "superset")


def _out_of_order(given: list[Call], wanted: list[Call], match: str) -> Iterator[str]:
    """For calls that are right as a set. Each takes its earliest match that the order leaves."""
    made = [(at if call.turn is None else call.turn, call) for at, call in enumerate(given)]
    if match == "exact" and len(dict(made)) == len(given):
        for place, (call, other) in enumerate(zip(given, wanted, strict=True), 1):
            if not _matches(call, other):
                yield f"Call {place} is {call}, expected {other}"
        return
    due = list(enumerate(wanted))
    each_of, among = (made, due) if match == "subset" else (due, made)
    for _, group in itertools.groupby(each_of, key=lambda each: each[0]):
        reached = 0
        for _, call in group:
            pairs = ((each, (call, each[1]) if among is due else (each[1], call)) for each in among)
            found = next((each for each, pair in pairs if _matches(*pair)), None)
            if found is None:
                yield f"Out of order: {call}"
                return
            among.remove(found)
            reached = max(reached, found[0])
        among[:] = [each for each in among if each[0] >= reached]
