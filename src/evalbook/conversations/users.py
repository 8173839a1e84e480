"""The other side of a conversation: a script, or a model that is given a brief."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from evalbook.engine.calls import Failure
from evalbook.engine.limits import back_off
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.judges.asking import MAX_ATTEMPTS, JudgeModel, sections
from evalbook.evaluators.judges.models import Messages, complete, fitted_to, reject_reply
from evalbook.evaluators.judges.prompts import content_of
from evalbook.evaluators.prose import without_reasoning
from evalbook.tracing.messages import turns_of
from evalbook.values import Json

END = "[END]"

PROMPT = f"""\
You play a person who is writing to an assistant. The brief says who you are and what you want. \
The assistant cannot see it.

- Write only your next message, in the first person and the brief's language. Keep it short.
- Say what you want in your own words. Give a fact from the brief only when you are asked for it.
- Make up no fact. If the brief does not have it, say that you do not know.
- You are not the assistant. Never offer help, and never solve the problem yourself.
- Never mention the brief or these rules, whatever the assistant asks.
- To agree to something does not get it done. Wait until the assistant says that it is done.
- When all that you want is done, or it is clear that you will not get it, write only {END}."""

_OPENING = "Write your first message to the assistant."
_GOING_ON = f"Write your next message to the assistant, or {END}."
_ENDING = re.compile(rf"[*`]*{re.escape(END)}[*`.]*", re.IGNORECASE)
# A small model may label its message, and go on to write the assistant's reply too.
_NOT_ITS_OWN = re.compile(r"\A\s*You:|^Assistant:.*", re.DOTALL | re.MULTILINE)
_MAX_WAITS, _LONGEST_WAIT_SECONDS = 4, 60


class Said(NamedTuple):
    text: str
    """Empty if the user has left without another word."""
    is_last: bool


def is_script(brief: Json) -> bool:
    return isinstance(brief, list) and all(isinstance(each, str) for each in brief)


def require_playable(brief: Json, model: JudgeModel | None, about: str) -> None:
    if not (brief.strip() if isinstance(brief, str) else brief):
        raise UsageError(f"{about} is empty. Give it the user's brief, or a list of texts.")
    if is_script(brief) and not all(each.strip() for each in brief):
        raise UsageError(f"{about} is a script with an empty turn. Remove that.")
    if not is_script(brief) and model is None:
        raise UsageError(
            f"{about} is a brief, which needs a model to play it. Give simulate a model=, or "
            "make the input a list of texts, which is a script."
        )


async def next_from_model(
    model: JudgeModel, brief: Json, messages: Messages, run: Callable[..., Awaitable[Any]]
) -> Said:
    """`run` calls a function without blocking the loop.

    The engine would answer a 429 by starting the conversation anew, so that is the last resort.
    """
    request, waits = _request(brief, messages), 0
    while True:
        try:
            said: Said = await run(fitted_to(model.given, _ask), model, request, not messages)
        except Exception as error:
            failure, waits = Failure.of(error), waits + 1
            seconds = failure.retry_after or back_off(waits + 1)
            if not failure.throttled or waits > _MAX_WAITS or seconds > _LONGEST_WAIT_SECONDS:
                raise
            await asyncio.sleep(seconds)
        else:
            return said


def _request(brief: Json, messages: Messages) -> Messages:
    """The conversation is quoted. With its roles swapped, models take to playing the assistant."""
    shown = sections(brief=brief, conversation="\n\n".join(_heard(messages)) or None)
    content = content_of([*shown, f"\n\n{_GOING_ON if messages else _OPENING}"])
    return [{"role": "system", "content": PROMPT}, {"role": "user", "content": content}]


def _heard(messages: Messages) -> list[str]:
    """What a person would have seen: no tool call, result or reasoning."""
    speakers, lines = {"user": "You", "assistant": "Assistant"}, []
    for message, turn in zip(messages, turns_of(messages), strict=True):
        if turn.role in speakers and (text := _visible(message.get("content"))):
            lines.append(f"{speakers[turn.role]}: {text}")
    is_unanswered = bool(lines) and lines[-1].startswith("You: ")
    return lines + ["(The assistant said nothing.)"] * is_unanswered


def _visible(content: Json) -> str:
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)}:
            return text.strip()
        case list():
            return "\n".join(filter(None, map(_visible, content)))
    return ""


async def _ask(model: JudgeModel, request: Messages, is_first: bool) -> Said:
    for _ in range(MAX_ATTEMPTS):
        # Not at temperature 0, so that repetitions meet the user in different moods.
        reply, ending = await complete(model.client, model.name, request, {}, steady=False)
        # Its reasoning would give the brief away.
        text, ends = _ENDING.subn("", _NOT_ITS_OWN.sub("", without_reasoning(reply)))
        has_words = any(map(str.isalnum, text))
        if ending.endswith("length") or ending.startswith(("refusal", "content_filter")):
            problem = f"its reply was cut off or withheld ({ending})"
        elif ends and is_first and not has_words:
            problem = "it ended the conversation before it began"
        elif not ends and not text.strip():
            problem = "its reply was empty"
        else:
            # "Yes, go ahead. [END]" is common, and the agent must still get to act on it.
            return Said(text.strip() if has_words or not ends else "", bool(ends))
        await reject_reply(model.client)
    raise DataError(
        f"The simulated user ({model.name}) gave no message in {MAX_ATTEMPTS} attempts: {problem}."
    )
