"""Tells the part of a task that only sets the stage from the system that is being measured."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from evalbook.rows.results import HARNESS, SpanRow

MARK = "evalbook.harness"
"""The attribute of a span that was started within `harness()`."""

IN_HARNESS: ContextVar[bool] = ContextVar("in_harness", default=False)


class HarnessClock:
    """The time that one call spends within `harness()`. Blocks that overlap count once."""

    def __init__(self) -> None:
        self._lock, self._open = threading.Lock(), 0
        self._ticks: list[int] = []
        """`time.perf_counter_ns` at the start and then the end of each stretch."""

    @contextmanager
    def running(self) -> Iterator[None]:
        self._move(1)
        try:
            yield
        finally:
            self._move(-1)

    def microseconds(self, until: int) -> int:
        ticks = [each for each in self._ticks.copy() if each < until]
        return (sum([*ticks, until][1::2]) - sum(ticks[::2])) // 1000

    def _move(self, step: int) -> None:
        with self._lock:
            if not self._open or not self._open + step:
                self._ticks.append(time.perf_counter_ns())
            self._open += step


def set_apart(spans: list[SpanRow]) -> list[SpanRow]:
    """With the step `HARNESS` on the marked spans and all below them."""
    marked = {span.span_id for span in spans if f'"{MARK}":' in span.attributes}
    while marked and (below := {s.span_id for s in spans if s.parent_id in marked} - marked):
        marked |= below
    return [span._replace(step=HARNESS) if span.span_id in marked else span for span in spans]
