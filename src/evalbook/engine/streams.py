"""Gathers what a generator task yields into one output."""

import time
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing

from evalbook.jsonable import Converter, Json

# Of Anthropic's Messages and OpenAI's Responses. Those that carry output have it as a delta.
_EVENTS = ("message_start", "content_block_", "ping", "response.")
_SAID = (
    *("content", "refusal", "audio", "reasoning", "reasoning_content", "thinking"),
    *("tool_calls", "tool_call_chunks", "function_call"),
)


class Stream:
    first_clock: int | None = None
    """`time.perf_counter_ns` at the first piece that held any output."""
    is_abandoned = False
    """Set on a timeout, since a thread cannot be cancelled."""

    def __init__(self) -> None:
        self.converter = Converter()
        self._pieces: list[Json] = []

    def read(self, pieces: Generator[object, None, object]) -> "Stream":
        with closing(pieces):
            for piece in pieces:
                if self.is_abandoned:
                    break
                self._add(piece)
        return self

    async def async_read(self, pieces: AsyncGenerator[object, None]) -> "Stream":
        async with aclosing(pieces):
            async for piece in pieces:
                self._add(piece)
        return self

    def output(self) -> Json:
        """A chat stream's first and last deltas are `None`, which must not make text a list."""
        if all(piece is None or type(piece) is str for piece in self._pieces):
            return "".join(filter(None, self._pieces))
        return self._pieces

    def _add(self, piece: object) -> None:
        clock = time.perf_counter_ns()
        # At once, since a task may change a piece and yield it again.
        converted = self.converter.convert(piece, f"output[{len(self._pieces)}]")
        if self.first_clock is None and _holds_output(converted):
            self.first_clock = clock
        self._pieces.append(converted)


def _holds_output(piece: Json) -> bool:
    """Providers open a stream with chunks that give only a role, an id or a count of tokens."""
    match piece:
        case {"choices": list(inner)} | {"candidates": list(inner)} | {"parts": list(inner)}:
            return any(map(_holds_output, inner))
        case {"type": str(kind)} if kind.startswith(_EVENTS):
            return _holds_output(piece.get("delta"))
        case {"type": "AIMessageChunk"} | {"role": _}:
            return any(_holds_output(piece.get(key)) for key in _SAID)
        case {"delta": inner} | {"message": dict(inner)} | {"content": {"parts": inner}}:
            return _holds_output(inner)
        case {"text": str(text)} if piece.keys() & {"type", "index"}:
            return bool(text)
        case dict():
            return any(map(_holds_output, piece.values()))
        case list():
            return any(map(_holds_output, piece))
    return piece not in (None, "")
