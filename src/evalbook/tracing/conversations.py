"""Joins the traces of a session into one conversation."""

from collections.abc import Iterable, Sequence

from evalbook.records import EvaluationRun, Trace, Usage
from evalbook.tracing.messages import turns_of
from evalbook.values import Json

_NOT_THE_USER = ("system", "assistant", "model")


def session_of(
    turns: Sequence[Trace], session_id: str | None, evaluations: dict[str, EvaluationRun]
) -> Trace:
    """The turns come oldest first. One that records nothing, such as a ping, says nothing."""
    spoken = [each for each in turns if (each.input, each.output, each.error) != (None,) * 3]
    *earlier, last = spoken or turns
    exchanges = [*((each.input, each.output) for each in earlier), (last.input, None)]
    return Trace(
        trace_id=last.trace_id,
        project=last.project,
        input=conversation(exchanges),
        output=last.output,
        error=last.error,
        start_time=turns[0].start_time,
        end_time=max(each.end_time for each in turns),
        session_id=session_id,
        usage=sum((each.usage for each in turns), Usage()),
        spans=[span for each in turns for span in each.spans],
        attributes={key: value for each in turns for key, value in each.attributes.items()},
        evaluations=evaluations,
        turns=list(turns),
    )


def conversation(exchanges: Iterable[tuple[Json, Json]]) -> list[Json]:
    """Each message of these inputs and outputs once, whether or not an input repeats the rest."""
    messages: list[Json] = []
    for input, output in exchanges:
        asked = _as_messages(input, "user")
        repeats_all = len(asked) > len(messages) and asked[: len(messages)] == messages
        messages = [*asked] if repeats_all else [*messages, *latest_messages(asked)]
        reply = _as_messages(output, "assistant")
        # An agent's graph returns its whole state, of which the reply is the end.
        messages += reply[-1:] if any(turn.role == "user" for turn in turns_of(reply)) else reply
    return messages


def latest_messages(input: Json) -> Json:
    """What is new in it, since a chat may send its whole history each time."""
    messages = _unwrapped(input)
    roles = [turn.role for turn in turns_of(messages)] if isinstance(messages, list) else []
    earlier = (at + 1 for at, role in enumerate(roles) if role in _NOT_THE_USER)
    return (messages[max(earlier, default=0) :] or input) if roles else input


def _as_messages(value: Json, role: str) -> list[Json]:
    """A request's body has its messages beside its settings."""
    messages = value.get("messages", value) if isinstance(value, dict) else value
    if not turns_of(messages):
        return [] if value is None else [{"role": role, "content": value}]
    return _unwrapped(messages) if isinstance(messages, list) else [messages]


def _unwrapped(input: Json) -> Json:
    match input:
        case {"messages": messages} if len(input) == 1:
            return messages
        case [[dict(), *_] as messages]:  # LangChain hands a model a list of conversations.
            return messages
    return input
