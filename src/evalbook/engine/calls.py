"""One call of a task or evaluator: its arguments, span, timing, and result or failure."""

import asyncio
import contextlib
import email.utils
import inspect
import itertools
import math
import re
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct
from opentelemetry import context

from evalbook.attachments import MARK, Attachment, attachments_in
from evalbook.binding.evaluator import Result, read_results
from evalbook.binding.fingerprints.inputs import WATCH, Watch, gather, start_watching
from evalbook.binding.fingerprints.parts import Parts
from evalbook.binding.steps import Step
from evalbook.caching.calls import CALLER, Cache, CacheUse, Draws
from evalbook.engine.threads import Threads
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.results import SpanRow
from evalbook.tracing.capture import CallSpan
from evalbook.tracing.harness import HarnessClock, set_apart
from evalbook.tracing.task_trace import TaskTrace
from evalbook.values import Converter, Json, decode, encode, storable

_OWN_FOLDER = str(Path(__file__).parents[1]) + "/"

HARNESS_ERROR = "__evalbook_in_harness__"
"""Set on an error as it leaves `harness()`."""

SLOW_DOWN = (429, 529)
"""Too many requests, and Anthropic's status for being overloaded."""

# Limits that no short wait cures: OpenAI's and Anthropic's, then Gemini's and OpenRouter's daily.
_EXHAUSTED = re.compile(
    r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_(reached|exceeded)"
    r"|Request too large|quotaId\W+\w*PerDay|free-models-per-day"
)
_RETRY_DELAY = re.compile(r"retryDelay\W+([\d.]+)s")  # Google's, in the body.

# Of Anthropic's Messages and OpenAI's Responses. Those that carry output have it as a delta.
_EVENTS = ("message_start", "content_block_", "ping", "response.")
_SAID = (
    *("content", "refusal", "audio", "reasoning", "reasoning_content", "thinking"),
    *("tool_calls", "tool_call_chunks", "function_call"),
)

# Asking whether a value is awaitable costs more than looking for these.
_PLAIN_TYPES = frozenset({str, bool, int, float, dict, list})
_GENERATORS = frozenset({GeneratorType, AsyncGeneratorType})


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a task or evaluator produced no value."""

    kind: str
    message: str
    traceback: str | None = None
    throttled: bool = False
    """A rate limit or an overload that is worth waiting out."""
    retry_after: float | None = None
    interrupt: bool = False
    in_harness: bool = False
    """It is not the system's, so the run is left missing."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" if self.message else self.kind

    @classmethod
    def timed_out(cls, seconds: float, *, in_harness: bool = False) -> "Failure":
        return cls("TimeoutError", f"timed out after {seconds:g} s", in_harness=in_harness)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        described = traceback.TracebackException.from_exception(error)
        described.stack[:] = itertools.dropwhile(
            lambda frame: frame.filename.startswith(_OWN_FOLDER), described.stack
        )
        refusal = next(filter(_asks_to_wait, _causes(error)), None)
        throttled = refusal is not None and not _is_exhausted(_body(refusal))
        return cls(
            kind=type(error).__name__,
            message=storable(str(described)),
            traceback=storable("".join(described.format())),
            throttled=throttled,
            retry_after=_retry_after(refusal) if throttled else None,
            interrupt=isinstance(error, KeyboardInterrupt),
            in_harness=any(HARNESS_ERROR in vars(each) for each in _causes(error)),
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it wraps: frameworks raise their own from the SDK's."""
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _asks_to_wait(error: BaseException) -> bool:
    # The openai and anthropic SDKs, httpx and requests all have `response.status_code`.
    # An error within a stream comes after an HTTP 200, and has only its own code or type.
    codes = {
        str(code)
        for holder in (_attribute(error, "response"), error)
        for name in ("status_code", "status", "code", "type")
        if isinstance(code := _attribute(holder, name), int | str)
    }
    if codes & {*map(str, SLOW_DOWN), "rate_limit_error", "overloaded_error"}:
        return True
    return "503" in codes and _retry_after(error) is not None


def _is_exhausted(body: str) -> bool:
    # OpenAI says this of an empty account, but Google says it of a limit by the minute too.
    is_googles = "RESOURCE_EXHAUSTED" in body or "retryDelay" in body
    return bool(_EXHAUSTED.search(body)) or (
        "exceeded your current quota" in body and not is_googles
    )


def _body(error: BaseException) -> str:
    parts = _attribute(error, "args"), _attribute(_attribute(error, "response"), "text")
    return repr(parts)


def _retry_after(error: Any) -> float | None:
    headers = _attribute(_attribute(error, "response"), "headers") or _attribute(error, "headers")
    hints = {str(name).lower(): value for name, value in dict(headers or {}).items()}
    delay = _RETRY_DELAY.search(_body(error))
    for hint, unit in (
        (hints.get("retry-after-ms"), 0.001),
        (hints.get("retry-after"), 1),
        (_attribute(error, "retry_after"), 1),
        (delay[1] if delay else None, 1),
    ):
        with contextlib.suppress(TypeError, ValueError):
            if 0 < (seconds := float(hint or "") * unit) < math.inf:
                return seconds
    with contextlib.suppress(TypeError, ValueError):
        moment = email.utils.parsedate_to_datetime(hints.get("retry-after", ""))
        return max(0, moment.timestamp() - time.time()) or None
    return None


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # A property may raise, as `text` does on an unread stream.
        return None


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


class RunData(Struct, frozen=True, gc=False):
    """What one run's calls are about. Values are text, so that each call decodes its own copy."""

    experiment_id: str
    example: ExampleRow
    repetition: int
    trace_id: str
    root_span_id: str | None
    cache: Cache | None = None
    output: str = "null"
    task_spans: tuple[SpanRow, ...] = ()
    drawn: frozenset[str] = frozenset()
    """The places of the cached calls of this run's earlier steps."""

    def attachments(self) -> list[Attachment]:
        texts = (*self.example.values, self.output)
        return list(
            {each for text in texts if MARK in text for each in attachments_in(decode(text))}
        )

    def value_of(self, name: str) -> Any:
        match name:
            case "input":
                return decode(self.example.input)
            case "output" | "experiment_output":
                return decode(self.output)
            case "expected" | "reference" | "dataset_output":
                return decode(self.example.output)
            case "metadata":
                return decode(self.example.metadata)
            case "example":
                return self.example.to_example()
            case "dataset_row":
                return self.example.dataset_row()
            case "trace":
                return TaskTrace(span.to_record() for span in self.task_spans)
        return getattr(self, name)


class Attempt(Struct, gc=False):
    span_id: str
    start_time: int
    end_time: int
    spans: list[SpanRow]
    failure: Failure | None = None
    output: str = "null"
    results: list[Result] | None = None
    saw_nonfinite: bool = False
    spans_unseen: bool = False
    """They were made in a process that has no provider of the user's."""
    cache_use: CacheUse | None = None
    inputs: Parts | None = None
    """The files and variables that it read, if it succeeded."""
    first_output_time: int | None = None
    attachments: tuple[Attachment, ...] = ()
    """Those in the output. Their bytes are at hand only while they are held."""
    harness_time: int | None = None


class StepCall:
    """Sync code runs in `start`, on any thread. Async code runs in `finish`, on the loop, and so
    does an awaitable that `start` got back.
    """

    _pending: Awaitable[Any] | None = None
    _draws: Draws | None = None
    _stream: Stream | None = None
    _watch: Watch | None = None
    harness: HarnessClock | None = None
    output_so_far: Json = None
    """What a task leaves if it fails, such as the earlier turns of a conversation."""

    def __init__(
        self,
        step: Step,
        subject: RunData,
        span_id: str,
        on_span: Callable[[SpanRow], None] | None = None,
        value_of: Callable[[str], Any] | None = None,
    ) -> None:
        self.step = step
        self.subject, self._span_id = subject, span_id
        self._value_of = value_of or subject.value_of
        self.span = CallSpan(subject.trace_id, span_id, subject.experiment_id, step.key, on_span)

    def start_clock(self) -> None:
        self._start_time, self._clock = time.time_ns() // 1000, time.perf_counter_ns()

    def seconds_used(self) -> tuple[float, float]:
        """By the system and by the harness."""
        clock = time.perf_counter_ns()
        apart = self.harness.microseconds(clock) / 1e6 if self.harness else 0
        return (clock - self._clock) / 1e9 - apart, apart

    def start(self) -> Attempt | None:
        """`None` if the function returned an awaitable."""
        token = self.span.attach()
        try:
            value = self._invoke()
            if type(value) in _GENERATORS and not self.step.evaluator:
                stream = self._stream = Stream()
                is_sync = type(value) is GeneratorType
                value = stream.read(value) if is_sync else stream.async_read(value)
            if type(value) in _PLAIN_TYPES or not inspect.isawaitable(value):
                return self._succeeded(value)
            self._pending = value
            return None
        except BaseException as error:  # Even SystemExit is one run's failure.
            return self.failed(Failure.of(error))
        finally:
            context.detach(token)

    async def finish(self, threads: Threads) -> Attempt:
        token = self.span.attach()
        try:
            if self._pending is not None:
                CALLER.set(self)
                WATCH.set(self._watch)
            value = await (self._invoke() if self._pending is None else self._pending)
            while type(value) not in _PLAIN_TYPES and inspect.isawaitable(value):
                value = await value
            if type(value) in _GENERATORS and not self.step.evaluator:
                stream = self._stream = Stream()
                is_sync = type(value) is GeneratorType
                await (threads.run(stream.read, value) if is_sync else stream.async_read(value))
            return self._succeeded(value)
        except GeneratorExit:
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            return self.failed(Failure.of(error))
        finally:
            context.detach(token)

    def failed(self, failure: Failure) -> Attempt:
        if self._stream:
            self._stream.is_abandoned = True
        attempt = self._ended()
        attempt.failure = failure
        if so_far := self.output_so_far:
            attempt.output, attempt.attachments = encode(so_far), tuple(attachments_in(so_far))
        return attempt

    def draws(self) -> Draws | None:
        """Made on first use, so that a call which wraps nothing pays nothing."""
        about = self.subject
        if about.cache is None or not self.span.is_recording():
            return None
        if self._draws is None:
            run = self.step.key, about.experiment_id, about.example.id, about.repetition
            vars(self).setdefault("_draws", Draws(about.cache, self.span, *run, about.drawn))
        return self._draws

    def _invoke(self) -> Any:
        CALLER.set(self)
        start_watching()
        WATCH.set(watch := Watch())
        self._watch = watch
        if not self.step.evaluator:
            watch.hear_threads()
        self.start_clock()
        return self.step.binding.call(self.step.function, self._value_of)

    def _succeeded(self, value: object) -> Attempt:
        attempt = self._ended()
        if evaluator := self.step.evaluator:
            attempt.results = read_results(value, evaluator.bounds)
        else:
            stream = self._stream
            converter = stream.converter if stream else Converter()
            output = stream.output() if stream else converter.convert(value, "output")
            attempt.output = encode(output)
            if converter.saw_attachment:
                attempt.attachments = tuple(attachments_in(output))
            attempt.saw_nonfinite = converter.saw_nonfinite
        if self._watch and self._watch.found:
            attempt.inputs = self._watch.steady()
            if evaluator:  # A file that the output names is what is being scored.
                named = (n for n in attempt.inputs if PurePath(n).name in self.subject.output)
                for name in list(named):
                    del attempt.inputs[name]
            gather(self.step.inputs, attempt.inputs)
        return attempt

    def _ended(self) -> Attempt:
        if self._watch:
            self._watch.close()
        start_time, clock = self._start_time, time.perf_counter_ns()
        end_time = start_time + (clock - self._clock) // 1000
        spans = self.span.close(self.subject.root_span_id, start_time, end_time)
        attempt = Attempt(self._span_id, start_time, end_time, spans)
        if self._stream and (first := self._stream.first_clock):
            apart = self.harness.microseconds(first) if self.harness else 0
            attempt.first_output_time = start_time + (first - self._clock) // 1000 - apart
        if self._draws:
            attempt.cache_use = self._draws.so_far()
        if spans and (self.harness or self._draws):  # A replay may bring a harness's spans too.
            attempt.spans = set_apart(spans)
            attempt.harness_time = self.harness.microseconds(clock) if self.harness else None
        return attempt
