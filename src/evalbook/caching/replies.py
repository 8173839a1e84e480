"""Tells a whole, successful reply from one that must be asked for again."""

import re
from typing import NamedTuple

from evalbook.jsonable import Json, decode

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
LAST_EVENT = re.compile("|".join(map(re.escape, ("[DONE]", *_LAST_EVENTS))).encode())
_ANSWERS = ("choices", "data", "content", "output")
_BAD_ENDINGS = ("content_filter", "refusal", "error", "schema_enforcement_failed")
_SLOW_DOWN = {"429": 429, "rate_limit_error": 429, "529": 529, "overloaded_error": 529}


class Reply(NamedTuple):
    """A stored value: a new field needs a default."""

    content_type: str
    text: str


def whole_reply(content_type: str, body: bytes) -> Reply | None:
    try:
        text = body.decode()
        is_whole = _is_whole_stream if "event-stream" in content_type else _is_whole_document
        return Reply(content_type, text) if is_whole(text) else None
    except (ValueError, AttributeError, TypeError):  # It has no shape that is known here.
        return None


def true_status(body: bytes) -> int:
    """Of an HTTP 200. A gateway that has sent that status puts a rate limit in the body."""
    if b'"error"' not in body:
        return 200
    try:
        reply = decode(body.decode())
        errors = [part.get("error") or {} for part in (reply, *(reply.get("choices") or ()))]
        codes = [str(error.get(name)) for error in errors for name in ("code", "type")]
    except (ValueError, AttributeError, TypeError):
        return 200
    return next((_SLOW_DOWN[code] for code in codes if code in _SLOW_DOWN), 200)


def _is_whole_document(text: str) -> bool:
    reply = decode(text)
    is_over = reply.get("status") not in ("queued", "in_progress")
    return is_over and any(map(reply.get, _ANSWERS)) and not _is_faulty(reply)


def _is_whole_stream(text: str) -> bool:
    payloads = []
    for block in _LINE_BREAK.sub("\n", text).split("\n\n"):
        lines = [line.partition(":") for line in block.split("\n")]
        if any(name == "event" and value.strip() == "error" for name, _, value in lines):
            return False
        if data := "\n".join(value for name, _, value in lines if name == "data").strip():
            payloads.append(data)
    events = [decode(each) for each in payloads if each != "[DONE]"]
    if not events or any(map(_is_faulty, events)):
        return False
    return payloads[-1] == "[DONE]" or any(each.get("type") in _LAST_EVENTS for each in events)


def _is_faulty(reply: Json) -> bool:
    """Of a reply or an event: it holds an error, or a content filter ended it."""
    parts = [reply, *(reply.get("choices") or ())]
    parts += (reply[name] for name in ("response", "delta") if isinstance(reply.get(name), dict))
    for part in parts:
        reason = (part.get("incomplete_details") or {}).get("reason")
        ending = str(part.get("finish_reason") or part.get("stop_reason") or reason)
        has_failed = part.get("type") == "error" or part.get("status") in ("failed", "cancelled")
        if part.get("error") or has_failed or ending.startswith(_BAD_ENDINGS):
            return True
    return False
