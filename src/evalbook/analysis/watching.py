"""What a monitor remembers between passes, and how each session moves it on."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from evalbook.analysis.gate import require_reachable
from evalbook.analysis.stopping import Scale
from evalbook.analysis.traffic import Traffic, scoring_of
from evalbook.rows.traces import FEEDBACK, MONITOR_STATE, StateRow, TraceOutline
from evalbook.stats.alarms import Watch
from evalbook.values import decode, encode

_REMEMBERED = 50_000
"""How many sessions later a score may come, and still be counted."""


@dataclass(slots=True, kw_only=True)
class AlarmRow:
    """Times are the traffic's own, and levels are in the metric's units."""

    metric: str
    since: int
    opened_at: int
    closed_at: int | None = None
    reference: float
    current: float
    n: int
    """The sessions behind `current`."""
    findings: list[str] = field(default_factory=list)
    mix_shifts: list[str] = field(default_factory=list)
    to_read: list[str] = field(default_factory=list)
    explained_n: int = 0
    """What `n` was when those three were found."""


@dataclass(slots=True, kw_only=True)
class Watched:
    """One metric."""

    scale: Scale
    evaluator: str = ""
    """Empty for `task_succeeded`."""
    version: str = FEEDBACK
    """Of the code that scored the reference. Other code's scores are not held against it."""
    of_session: bool | None = None
    """As the reference's scores have it."""
    reference_n: int = 0
    share: float = 0
    """Of the reference's sessions, how many have a score."""
    watch: Watch = field(default_factory=Watch)
    n: int = 0
    """The sessions that have been counted."""
    counted: str = ""
    """The last of their arrival numbers, packed."""
    unscored: int = 0
    """The sessions since the last that had a score."""
    doubted_at: int | None = None
    """What `n` was when feedback last fell while its share had changed."""
    strays: int = 0
    """The scores in a row that lay outside the bounds."""

    @property
    def is_feedback(self) -> bool:
        return self.version == FEEDBACK and bool(self.evaluator)

    def adopt(
        self, name: str, reference: Traffic, scale: Scale, margin: float, alpha: float
    ) -> None:
        """A reference that has shrunk, as when old traces are deleted, changes nothing."""
        scores = reference.scores(name)
        scored = np.flatnonzero(~np.isnan(scores))
        given = [item.scores[name] for item in reference.take(scored).items if name in item.scores]
        evaluator, version = (given[0].evaluator, given[0].version) if given else ("", FEEDBACK)
        of_session = next((e.of_session for e in given if e.of_session is not None), None)
        is_same = version == self.version and of_session in (None, self.of_session)
        if is_same and scored.size < self.reference_n:
            return
        self.scale, self.evaluator = scale, evaluator
        self.version, self.of_session = version, of_session
        self.reference_n, self.share = scored.size, scored.size / scores.size
        merits, (low, high) = np.clip(scale.merit(scores[scored]), 0, 1), scale.bounds
        self.watch.aim(merits, margin / (high - low), alpha)

    def uncounted(self, arrivals: Sequence[int]) -> set[int]:
        known = _unpacked(self.counted)
        oldest = known[0] if known.size >= _REMEMBERED else 0
        return {each for each in np.setdiff1d(arrivals, known).tolist() if each > oldest}

    def note_counted(self, arrivals: list[int]) -> None:
        known = np.union1d(_unpacked(self.counted), np.array(arrivals, np.int64))[-_REMEMBERED:]
        steps = np.diff(known, prepend=0).astype("<i8")
        self.counted = base64.b64encode(zlib.compress(steps.tobytes())).decode()


def _unpacked(text: str) -> np.typing.NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", "<i8").cumsum()


@dataclass(slots=True, kw_only=True)
class MonitorState:
    """It is stored as JSON, so a new field needs a default."""

    cursor: int = 0
    """In the project's arrivals."""
    waiting: dict[str, int] = field(default_factory=dict)
    """The sessions that are not idle or not scored yet, with the failed attempts at each."""
    metrics: dict[str, Watched] = field(default_factory=dict)
    unbounded: list[str] = field(default_factory=list)
    """The reference's metrics that cannot be watched."""
    alarms: list[AlarmRow] = field(default_factory=list)
    """Open and closed, in the order in which they opened."""
    latest: int = 0
    """When the last session ended."""
    longest_pause: int = 0
    """In the reference."""
    was_live: bool = False
    """Whether a pass has met fresh traffic. An import of old traffic has an end, but no outage."""
    outage: list[str] = field(default_factory=list)
    """As it was told when it began. Empty once it is over."""
    outages: int = 0
    """How many have begun."""
    saved_at: int = 0

    @classmethod
    def read(cls, row: StateRow | None) -> "MonitorState":
        return msgspec.convert(decode(row.document), cls) if row else cls()

    def document(self) -> str:
        return encode(msgspec.to_builtins(self))

    @property
    def measures(self) -> set[tuple[str, str, bool | None]]:
        return {(name, each.version, each.of_session) for name, each in self.metrics.items()}

    def note_outage(self, causes: list[str]) -> None:
        if bool(causes) != bool(self.outage):
            self.outage, self.outages = causes, self.outages + bool(causes)

    def open_alarm(self, metric: str) -> AlarmRow | None:
        return next((e for e in self.alarms if e.metric == metric and e.closed_at is None), None)

    def adopt(
        self, references: Mapping[str, Traffic], margins: Mapping[str, float], alpha: float
    ) -> None:
        """Take each metric's level from its reference's sessions. The metrics share `alpha`."""
        scorings = {
            name: scoring_of(name, reference)
            for name, reference in references.items()
            if not np.isnan(reference.scores(name)).all()
        }
        self.unbounded = [name for name, each in scorings.items() if each.bounds is None]
        alpha /= max(1, len({*self.metrics, *scorings} - {*self.unbounded}))
        for name, scoring in scorings.items():
            if scoring.bounds:
                require_reachable(name, margin := margins.get(name, 0), scoring.bounds)
                scale = Scale(scoring.bounds, scoring.sign < 0)
                watched = self.metrics.setdefault(name, Watched(scale=scale))
                watched.adopt(name, references[name], scale, margin, alpha)

    def count(self, metric: str, session: TraceOutline, score: float) -> AlarmRow | None:
        """Returns the alarm that this score opens. It is not yet among `alarms`."""
        watched = self.metrics[metric]
        scale, watch, merit = watched.scale, watched.watch, watched.scale.merit(score)
        watched.n, watched.unscored = watched.n + 1, 0
        watched.strays = 0 if 0 <= round(merit, 9) <= 1 else watched.strays + 1
        has_turned = watch.count(session.start_time, min(1.0, max(0.0, merit)))
        alarm, fall = self.open_alarm(metric), watch.fall
        if alarm and fall:
            alarm.current, alarm.n = scale.score(fall.mean), fall.count
        elif alarm:
            alarm.closed_at = max(session.end_time, alarm.opened_at)
        elif fall and has_turned:
            return AlarmRow(
                metric=metric,
                since=fall.since,
                opened_at=session.end_time,
                reference=scale.score(watch.usual),
                current=scale.score(fall.mean),
                n=fall.count,
            )
        return None


def alarms_in(states: Iterable[StateRow]) -> list[AlarmRow]:
    """Open and closed. Of the monitors that watch one metric, the last to have news speaks."""
    monitors = (MonitorState.read(row) for row in states if row.name.startswith(MONITOR_STATE))
    in_turn = sorted(monitors, key=lambda each: each.saved_at)
    speaker = {name: each for each in in_turn for name in each.metrics}
    return [alarm for each in in_turn for alarm in each.alarms if speaker[alarm.metric] is each]
