"""What a pass of the monitor found: its alarms, and what keeps it from seeing."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from typing import Literal

from evalbook import words
from evalbook.analysis.display import Reported
from evalbook.analysis.explanation import Explanation
from evalbook.analysis.watching import AlarmRow, MonitorState, Watched
from evalbook.records import Usage
from evalbook.rows.clock import SECOND, now, to_datetime

_LATELY = 500
"""Sessions."""
_SHORTEST_SILENCE = 3600 * SECOND
_WIDEST_DOUBT = 0.25
"""About the reference's mean, as a share of the range."""
_MISSED = 14
"""So many scores that were to be expected are all absent by chance once in a million times."""


@dataclass(frozen=True)
class Alarm:
    """A metric that has fallen below its reference. Its times are those of the traffic.

    >>> for project in list_projects():
    ...     found = monitor(project, reference=get_sessions(project, until="2026-03-01"))
    ...     print([(alarm.since, alarm.explain().findings) for alarm in found.alarms])
    """

    metric: str
    since: datetime
    """When the fall most likely began."""
    opened_at: datetime
    closed_at: datetime | None
    reference: float
    current: float
    """The mean of the `n` sessions since then."""
    n: int
    findings: list[str]
    """Where it fared worst, such as a release, a model or a topic."""
    mix_shifts: list[str]
    """How the traffic itself differs from the reference."""
    to_read: list[str] = field(repr=False)
    """The ids of a few of the worst sessions."""
    explainer: InitVar[Callable[[], Explanation]]

    def __post_init__(self, explainer: Callable[[], Explanation]) -> None:
        self._explainer: Callable[[], Explanation]
        object.__setattr__(self, "_explainer", explainer)

    def explain(self) -> Explanation:
        """Search the sessions since the fall for where they fared worse than the reference."""
        return self._explainer()


def alarm_of(row: AlarmRow, explainer: Callable[[], Explanation]) -> Alarm:
    closed_at = None if row.closed_at is None else to_datetime(row.closed_at)
    times = to_datetime(row.since), to_datetime(row.opened_at), closed_at
    found = row.findings, row.mix_shifts, row.to_read
    return Alarm(row.metric, *times, row.reference, row.current, row.n, *found, explainer)


@dataclass(frozen=True)
class MonitoredMetric:
    """One metric that a monitor watches, with its level in the reference and lately."""

    reference: float
    reference_n: int
    limit: float
    """A mean beyond this raises an alarm in time: the reference's bound, less the margin."""
    current: float | None
    """Since the fall, or else over the last 500 sessions."""
    n: int
    """The sessions after the reference that have been counted."""


def level_of(watched: Watched) -> MonitoredMetric:
    watch, score = watched.watch, watched.scale.score
    lately = [merit for _, merit in watch.recent[-_LATELY:]]
    current = watch.fall.mean if watch.fall else statistics.fmean(lately) if lately else None
    levels = score(watch.floor), None if current is None else score(current)
    return MonitoredMetric(score(watch.usual), watched.reference_n, *levels, watched.n)


@dataclass(frozen=True, repr=False)
class Monitoring(Reported):
    """The state of a project's live traffic after one pass. Printed, it opens with any alarm.

    >>> for project in list_projects():
    ...     found = monitor(project, reference=get_sessions(project, until="2026-03-01"))
    ...     print(found.status, found.problems, found.to_dict(), found.to_markdown())
    """

    project: str
    status: Literal["alarm", "unknown", "fine"]
    """`"unknown"` if there is no alarm, but a problem."""
    alarms: list[Alarm]
    """Those that are open."""
    closed: list[Alarm]
    """Those that this pass closed."""
    problems: list[str]
    """What could hide a fall, such as a judge's outage or traffic that has stopped."""
    outage: list[str]
    """The problems that leave traffic unjudged, so that the lack of an alarm says nothing."""
    metrics: dict[str, MonitoredMetric]
    unwatched: list[str]
    """The reference's metrics that have no bounds."""
    new_sessions: int
    waiting: int
    """The sessions that are not yet idle, or not yet scored."""
    evaluator_usage: Usage


def stopped_traffic(state: MonitorState) -> list[str]:
    if (silence := now() - state.latest) <= max(_SHORTEST_SILENCE, 2 * state.longest_pause):
        return []
    age, end = words.age(silence / SECOND), to_datetime(state.latest)
    return [f"Traffic has stopped: the last session ended {age} ago, at {end:%F %R} UTC."]


def stopped_scores(state: MonitorState, versions: Mapping[str, str]) -> Iterator[str]:
    """`versions` has that of each of the project's evaluators."""
    for name, each in state.metrics.items():
        if not each.is_feedback and versions.get(each.evaluator, each.version) != each.version:
            yield f"Other code now scores {name!r} than scored the reference. Score that again."
        elif each.unscored * each.share >= _MISSED:
            yield f"Scores have stopped: the last {each.unscored:,} sessions have none of {name!r}."


def blind_spots(state: MonitorState) -> Iterator[str]:
    if not any(each.n for each in state.metrics.values()):
        yield "No session after the reference has been counted yet."
    for name, each in state.metrics.items():
        watch = each.watch
        if not each.is_feedback and watch.usual - watch.margin - watch.floor > _WIDEST_DOUBT:
            scores = words.count(each.reference_n, "score")
            yield f"The reference has only {scores} of {name!r}, so a large fall could be missed."
        if each.doubted_at is not None and each.n - each.doubted_at < _LATELY:
            yield (
                f"{name!r} looks worse, but the share of sessions that give it has clearly "
                "changed, so it raises no alarm."
            )
        if each.strays:
            low, high = each.scale.bounds
            yield f"{name!r} has scores outside {low:g} to {high:g}, which count as the nearer end."
