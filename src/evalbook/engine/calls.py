"""One call of a task or evaluator: its arguments, its span, its timing and its result."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from pathlib import PurePath
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct
from opentelemetry import context

from evalbook.attachments.attachment import Attachment
from evalbook.attachments.nested import attachments_in
from evalbook.attachments.references import MARK
from evalbook.binding.inputs import WATCH, Watch, gather, start_watching
from evalbook.binding.parts import Parts
from evalbook.binding.returns import Result, read_results
from evalbook.binding.steps import Step
from evalbook.caching.access import Cache
from evalbook.caching.draws import CALLER, CacheUse, Draws
from evalbook.engine.failures import Failure
from evalbook.engine.runtime.threads import Threads
from evalbook.engine.streams import Stream
from evalbook.jsonable import Converter, decode, encode
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.results import SpanRow
from evalbook.tracing.capture import CallSpan
from evalbook.tracing.task_trace import TaskTrace

# Asking whether a value is awaitable costs more than looking for these.
_PLAIN_TYPES = frozenset({str, bool, int, float, dict, list})
_GENERATORS = frozenset({GeneratorType, AsyncGeneratorType})


class Subject(Struct, frozen=True, gc=False):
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


class Call:
    """Sync code runs in `start`, on any thread. Async code runs in `finish`, on the loop, and so
    does an awaitable that `start` got back.
    """

    _pending: Awaitable[Any] | None = None
    _draws: Draws | None = None
    _stream: Stream | None = None
    _watch: Watch | None = None

    def __init__(
        self,
        step: Step,
        subject: Subject,
        span_id: str,
        on_span: Callable[[SpanRow], None] | None = None,
        value_of: Callable[[str], Any] | None = None,
    ) -> None:
        self.step = step
        self.subject, self._span_id = subject, span_id
        self._value_of = value_of or subject.value_of
        self._span = CallSpan(subject.trace_id, span_id, subject.experiment_id, step.key, on_span)

    def start_clock(self) -> None:
        self._start_time, self._clock = time.time_ns() // 1000, time.perf_counter_ns()

    def start(self) -> Attempt | None:
        """`None` if the function returned an awaitable."""
        token = self._span.attach()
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
        token = self._span.attach()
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
        return attempt

    def draws(self) -> Draws | None:
        """Made on first use, so that a call which wraps nothing pays nothing."""
        about = self.subject
        if about.cache is None or not self._span.is_recording():
            return None
        if self._draws is None:
            run = self.step.key, about.experiment_id, about.example.id, about.repetition
            vars(self).setdefault("_draws", Draws(about.cache, self._span, *run, about.drawn))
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
        start_time = self._start_time
        end_time = start_time + (time.perf_counter_ns() - self._clock) // 1000
        spans = self._span.close(self.subject.root_span_id, start_time, end_time)
        attempt = Attempt(self._span_id, start_time, end_time, spans)
        if self._stream and (first := self._stream.first_clock):
            attempt.first_output_time = start_time + (first - self._clock) // 1000
        if self._draws:
            attempt.cache_use = self._draws.so_far()
        return attempt
