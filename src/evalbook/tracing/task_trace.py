"""The spans that an evaluator is given, with readings of them that a judge can take in."""

import json
from collections.abc import Iterator
from functools import cached_property

from rapidfuzz.distance import Prefix

from evalbook.errors import DataError
from evalbook.records import Document, Span, ToolCall
from evalbook.tracing.messages import Turn, messages_of, turns_of
from evalbook.tracing.spans import DROPPED_SPANS
from evalbook.tracing.steps import (
    documents_of,
    requests_by_step,
    requests_of,
    role_of,
    steps_among,
    tool_calls_in,
)
from evalbook.values import Json

READINGS = ("tool_calls", "documents", "transcript")
NOTHING_TRACED = (
    "The trace holds no model call, tool call or retrieval. Instrument the client or framework."
)


class TaskTrace(list[Span]):
    """The task's spans, each before its children. The readings are of its last attempt alone.

    >>> def steps(trace):
    ...     return len(trace.tool_calls) + len(trace.documents) + len(trace.transcript)
    >>> run_experiment([{"input": 1}], abs, [steps], progress=False).summary().metrics["steps"].mean
    0.0
    """

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        """The tools that were run, in order. Raises `DataError` if the spans may hide one."""
        _require_replies(self, steps := steps_of(self))
        return tool_calls_in(steps)

    @cached_property
    def documents(self) -> list[Document]:
        """What each retriever found, in order."""
        retrievals = (span for span in steps_of(self) if role_of(span) == "retriever")
        return [document for span in retrievals for document in documents_of(span)]

    @cached_property
    def transcript(self) -> str:
        """Every message, tool call and retrieval once, as plain text."""
        return "\n\n".join(f"{role}: {text}" for role, text in _turns(steps_of(self)))


def steps_of(trace: list[Span]) -> list[Span]:
    """The model calls, tool calls and retrievals of the last attempt."""
    ids = {span.span_id for span in trace}
    attempts = [
        at
        for at, span in enumerate(trace)
        if span.name.startswith("Task: ") and span.parent_id not in ids
    ]
    return steps_among(trace[max(attempts, default=0) :])


def _require_replies(trace: list[Span], steps: list[Span]) -> None:
    if any(DROPPED_SPANS in span.attributes for span in trace):
        raise DataError("The task made more spans than are kept, so tool calls may be missing.")
    if "tool" not in map(role_of, steps) and None in requests_by_step(steps):
        raise DataError(
            "The trace lacks a model's reply, so it cannot show which tools ran. Have the "
            "instrumentor record content. For Anthropic's SDK, set "
            "ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE=content."
        )


def _turns(steps: list[Span]) -> Iterator[Turn]:
    conversations: list[list[Turn]] = []
    requested: set[str] = set()
    last_model_call = max((at for at, s in enumerate(steps) if role_of(s) == "model"), default=-1)
    for at, span in enumerate(steps):
        if role_of(span) == "retriever":
            found = (each.id or "(no id)" for each in documents_of(span))
            yield Turn("retrieved", ", ".join(found) or "nothing")
        elif role_of(span) == "model":
            asked, reply = (messages_of(side, span.attributes) for side in ("input", "output"))
            turns = _conversation(asked + reply)
            yield from turns[max((_repeated(each, turns) for each in conversations), default=0) :]
            if asked and not reply and at == last_model_call and span.status != "ERROR":
                yield Turn("assistant", "[not recorded]")
            conversations.append(turns)
            requested.update(each.name for each in requests_of(span))
        else:
            (call,) = tool_calls_in([span])
            if call.name not in requested or at > last_model_call:  # Else the messages hold it.
                outcome = f"failed: {call.error}" if call.error else _text(call.result)
                yield Turn("tool", f"→ {call.name}({_text(call.arguments)})\n← {outcome}")


def _repeated(earlier: list[Turn], turns: list[Turn]) -> int:
    """How many turns a call sends again. The earlier reply may come back in another form."""
    shared = Prefix.similarity(earlier, turns)
    is_continued = shared == len(earlier) - 1 and len(turns) > len(earlier)
    return shared + (is_continued and turns[shared].role == earlier[-1].role)


def _conversation(messages: list[Json]) -> list[Turn]:
    """The same in every API: the calls of a reply are one turn, and each result is another."""
    turns: list[Turn] = []
    for turn in turns_of([each for message in messages for each in _results_apart(message)]):
        if turns and turns[-1].role == turn.role == "assistant" and turn.text.startswith("→"):
            turn = Turn(turn.role, f"{turns.pop().text}\n{turn.text}")
        turns.append(turn)
    return turns


def _results_apart(message: Json) -> Iterator[Json]:
    match message:
        case {"tool_call_id": answered}:
            yield {"role": "tool", "tool_call_id": answered, "content": message.get("content")}
        case {"parts": [{"type": "tool_call_response"}, *_] as parts}:
            for part in parts:
                is_result = isinstance(part, dict) and part.get("type") == "tool_call_response"
                yield {"role": "tool" if is_result else message.get("role"), "parts": [part]}
        case dict():
            yield {key: value for key, value in message.items() if key != "finish_reason"}
        case _:
            yield message


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
