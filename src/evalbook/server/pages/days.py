"""A project's charts: one value for each day, with its interval."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evalbook import words
from evalbook.analysis.results import COST, LATENCY, SUCCEEDED
from evalbook.report.html.charts import Mark, Scale, Tick
from evalbook.rows.clock import DAY, to_datetime
from evalbook.rows.traces import Sums
from evalbook.stats.means import ROUNDING
from evalbook.stats.tests import Interval, student, wilson

_plain = "{:,g}".format
_BUILT_IN: dict[str, tuple[str, Callable[[float], str]]] = {
    SUCCEEDED: ("Failed requests", lambda share: f"{100 * share:.3g}%"),
    LATENCY: ("Mean latency", lambda seconds: words.duration(seconds) if seconds else "0"),
    COST: ("Cost of a session", words.dollars),
}


class Day(NamedTuple):
    date: str
    mark: Mark | None
    description: str


class Chart(NamedTuple):
    metric: str
    title: str
    overall: str
    days: list[Day]
    ticks: list[Tick]
    has_bars: bool = False


class Calendar(NamedTuple):
    """The days that are shown, each as its first moment in UTC."""

    days: range

    def place(self, time: int) -> float:
        return Scale(self.days.start, self.days.stop, DAY).place(time)

    @property
    def dates(self) -> list[str]:
        return [f"{to_datetime(day):%F}" for day in self.days]


def traffic_chart(calendar: Calendar, sums: Sequence[Sums]) -> Chart:
    counts = [each.sessions for each in sums]
    scale = Scale.covering([0, 4, *counts], 3)
    days = [
        Day(date, scale.mark(count or None, (0, count)), words.count(count, "session"))
        for date, count in zip(calendar.dates, counts, strict=True)
    ]
    return Chart(SUCCEEDED, "Sessions", f"{sum(counts):,}", days, scale.ticks(), has_bars=True)


def metric_chart(calendar: Calendar, metric: str, sums: Sequence[Sums], among: int) -> Chart | None:
    """`None` if no session has a value. `among` is how many sessions there are."""
    if not (known := [each for each in sums if each.sessions]):
        return None
    if metric in (LATENCY, COST) and not any(each.highest for each in known):
        return None  # Nothing was timed, or no model call was traced.
    title, spell = _BUILT_IN.get(metric, (metric, words.number))
    low, high = min(each.lowest for each in known), max(each.highest for each in known)
    is_share = low >= 0 and high <= 1 and metric not in (LATENCY, COST)
    intervals = [_interval(each, low, is_share=is_share) for each in sums]
    if metric == SUCCEEDED:  # Failures are rare, and of a few Student's interval is too narrow.
        intervals = [wilson(each.total, each.sessions) if each.sessions else None for each in sums]
    means = [each.total / each.sessions if each.sessions else None for each in sums]
    ends = [end for each in intervals for end in each or ()]
    scale = Scale.covering([*means, *ends, 0 if metric in _BUILT_IN else None], 3)

    def day(date: str, count: int, mean: float | None, interval: Interval | None) -> Day:
        if mean is None:
            return Day(date, None, "no value")
        reach = f" ({spell(interval[0])} to {spell(interval[1])})" if interval else ""
        described = f"{spell(mean)}{reach} in {words.count(count, 'session')}"
        return Day(date, scale.mark(mean, interval), described)

    counts = [each.sessions for each in sums]
    overall = spell(sum(each.total for each in known) / sum(counts))
    if sum(counts) < among:
        overall += f", in {sum(counts):,} of {words.count(among, 'session')}"
    days = list(map(day, calendar.dates, counts, means, intervals))
    return Chart(
        metric, title, overall, days, scale.ticks(spell if metric in _BUILT_IN else _plain)
    )


def _interval(sums: Sums, lowest: float, *, is_share: bool) -> Interval | None:
    """As `mean_interval` gives it of the values themselves, within what they can be."""
    count, total, squares, *_ = sums
    if count and is_share and math.isclose(total, squares, abs_tol=ROUNDING):  # Each is 0 or 1.
        return wilson(total, count)
    if count < 2 or sums.lowest == sums.highest:
        return None
    variance = max(0, squares - total**2 / count) / (count - 1)
    low, high = student(total / count, math.sqrt(variance / count), count - 1)
    return max(low, 0) if lowest >= 0 else low, min(high, 1) if is_share else high
