"""The charts' geometry, in percentages, so that any width fits and text keeps its size."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from evalbook.stats.tests import Interval

_STEPS = (1, 2, 2.5, 5, 10)
_LARGEST = 1e300


class Mark(NamedTuple):
    """A value and its interval, as places on a scale."""

    at: float
    low: float
    high: float


class Tick(NamedTuple):
    at: float
    label: str


class Scale(NamedTuple):
    low: float
    high: float
    step: float

    @classmethod
    def covering(cls, values: Iterable[float | None], steps: int = 4) -> "Scale":
        """From one round number to another."""
        known = [each for each in values if each is not None and abs(each) < _LARGEST] or [0.0]
        low, high = min(known), max(known)
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            margin = abs(high) / 10 if abs(high) > 1e-9 else 1
            low, high = low - margin, high + margin
        rough = (high - low) / steps
        power = 10.0 ** math.floor(math.log10(rough))
        step = next((each * power for each in _STEPS if each * power >= rough), rough)
        return cls(math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step, step)

    def place(self, value: float) -> float:
        return round(min(100.0, max(0.0, 100 * (value - self.low) / (self.high - self.low))), 2)

    def mark(self, value: float | None, interval: Interval | None) -> Mark | None:
        if value is None:
            return None
        return Mark(*map(self.place, (value, *(interval or (value, value)))))

    def ticks(self, label: Callable[[float], str] = "{:,g}".format) -> list[Tick]:
        first, last = round(self.low / self.step), round(self.high / self.step)
        values = (number * self.step for number in range(first, last + 1))
        return [Tick(self.place(value), label(value)) for value in values]


def extent(value: float | None, interval: Interval | None) -> list[float | None]:
    """What a scale must cover to show a value with its interval."""
    return [value, *(interval or ())]
