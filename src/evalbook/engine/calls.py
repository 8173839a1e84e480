"""One call of a task or evaluator: its arguments, its span, its timing and its result."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from opentelemetry import context, trace

from evalbook.binding.returns import read_results
from evalbook.binding.steps import Step
from evalbook.engine.failures import Failure
from evalbook.jsonable import Converter, decode, encode
from evalbook.records import EvaluationResult
from evalbook.rows.clock import now
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.results import SpanRow
from evalbook.tracing.capture import CallSpan

_PLAIN_TYPES = frozenset({str, bool, int, float, dict, list})


class Subject(NamedTuple):
    """What one run's calls are about. Values are text, so that each call decodes its own copy."""

    experiment_id: str
    example: ExampleRow
    repetition: int
    trace_id: str
    root_span_id: str | None
    output: str = "null"
    task_spans: tuple[SpanRow, ...] = ()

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
                return [span.to_record() for span in self.task_spans]
        return getattr(self, name)


class Attempt(NamedTuple):
    span_id: str
    start_time: int
    end_time: int
    spans: list[SpanRow]
    failure: Failure | None
    output: str = "null"
    results: list[EvaluationResult] | None = None
    saw_nonfinite: bool = False
    spans_unseen: bool = False
    """They were made in a process that has no provider of the user's."""


class Call:
    """Sync code runs in `start`, on any thread. Async code runs in `finish`, on the loop, and so
    does an awaitable that `start` left `pending`.
    """

    pending: Awaitable[Any] | None = None
    attempt: Attempt | None = None

    def __init__(
        self,
        step: Step,
        subject: Subject,
        span_id: str,
        on_span: Callable[[SpanRow], None] | None = None,
        value_of: Callable[[str], Any] | None = None,
    ) -> None:
        self.step = step
        self._subject, self._span_id = subject, span_id
        self._value_of = value_of or subject.value_of
        self._span = CallSpan(subject.trace_id, span_id, subject.experiment_id, step.key, on_span)

    def start_clock(self) -> None:
        self._start_time, self._clock = now(), time.perf_counter_ns()

    def start(self) -> None:
        token = context.attach(trace.set_span_in_context(self._span))
        try:
            if _is_awaitable(value := self._invoke()):
                self.pending = value
            else:
                self._succeed(value)
        except BaseException as error:  # Even SystemExit is one run's failure.
            self.fail(Failure.of(error))
        finally:
            context.detach(token)

    async def finish(self) -> None:
        token = context.attach(trace.set_span_in_context(self._span))
        try:
            value = await (self._invoke() if self.pending is None else self.pending)
            while _is_awaitable(value):
                value = await value
            self._succeed(value)
        except GeneratorExit:
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            self.fail(Failure.of(error))
        finally:
            context.detach(token)

    def fail(self, failure: Failure) -> None:
        self._end(time.perf_counter_ns(), failure)

    def _invoke(self) -> Any:
        self.start_clock()
        return self.step.binding.call(self.step.function, self._value_of)

    def _succeed(self, value: object) -> None:
        clock = time.perf_counter_ns()
        if evaluator := self.step.evaluator:
            self._end(clock, None, "null", read_results(value, evaluator.bounds))
        else:
            converter = Converter()
            output = encode(converter.convert(value, "output"))
            self._end(clock, None, output, None, converter.saw_nonfinite)

    def _end(self, clock: int, *outcome: Any) -> None:
        if self.attempt is None:  # A call that timed out may still come back.
            start_time = self._start_time
            end_time = start_time + (clock - self._clock) // 1000
            spans = self._span.close(self._subject.root_span_id, start_time, end_time)
            self.attempt = Attempt(self._span_id, start_time, end_time, spans, *outcome)


def _is_awaitable(value: object) -> bool:
    return type(value) not in _PLAIN_TYPES and inspect.isawaitable(value)
