"""A selection of live traffic as numbers: its scores, its units and its attributes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from evalbook.analysis.groups import names_of, numbered
from evalbook.analysis.results import COST, LATENCY, SUCCEEDED, Flags, Floats, Indices
from evalbook.errors import UsageError, suggest
from evalbook.records import Trace
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import BUILT_IN_METRICS, Code, EvaluatorRecord
from evalbook.rows.traces import Score, TraceOutline
from evalbook.stats.means import is_binary
from evalbook.stats.tests import Interval
from evalbook.stats.unpaired import Sample
from evalbook.values import Json

SHARES_LEVEL = 0.01
"""At which two shares clearly differ."""

# The attributes that tell which system answered, the likeliest cause of a change first.
_RELEASE = ("^service.version$", "release|version$|commit|revision", "model(_name)?$", "prompt")
_MACHINERY = re.compile(
    r"(telemetry|process|host|os|k8s|container|cloud|faas|otel|service\.instance)\."
)


@dataclass(frozen=True, eq=False)
class Traffic:
    """One side of a comparison. A row is an index into `items`, which are traces or sessions."""

    items: Sequence[TraceOutline]
    evaluators: Mapping[str, EvaluatorRecord]
    read: Callable[[list[str]], Iterable[Trace]]
    """Gives the content of the items with these ids."""
    name: str = ""
    chosen_by: Mapping[str, Json] = field(default_factory=dict)
    """The attributes that selected it."""

    def take(self, rows: Indices) -> Self:
        return replace(self, items=[self.items[row] for row in rows.tolist()])

    def scored_alike(self, of_sessions: Mapping[str, bool]) -> Self:
        """Without the means of turns where an evaluator scored sessions, or as given for it."""
        scores = (each for item in self.items for each in item.scores.values())
        wanted = {each.evaluator: True for each in scores if each.of_session} | dict(of_sessions)

        def kept(item: TraceOutline) -> dict[str, Score]:
            return {n: e for n, e in item.scores.items() if e.is_like(wanted.get(e.evaluator))}

        return replace(self, items=[item._replace(scores=kept(item)) for item in self.items])

    @cached_property
    def sessions(self) -> Indices:
        """For each row, the first row of its session."""
        return numbered(each.session for each in self.items)

    @cached_property
    def failed(self) -> Flags:
        return np.array([each.error is not None for each in self.items], bool)

    @cached_property
    def metrics(self) -> dict[str, str]:
        """The name of the evaluator behind each metric that has a score, or only errors."""
        states = {
            (name, each.evaluator, each.errored, each.score is not None)
            for item in self.items
            for name, each in item.scores.items()
        }
        worked = {evaluator for _, evaluator, errored, _ in states if not errored}
        return {
            name: evaluator
            for name, evaluator, errored, is_scored in sorted(states)
            if is_scored or (errored and evaluator not in worked)
        }

    @cached_property
    def attributes(self) -> dict[str, Counter[Json]]:
        """How many sessions have each plain value of each attribute."""
        counts: dict[str, Counter[Json]] = defaultdict(Counter)
        for row in np.unique(self.sessions).tolist():
            for key, value in self.items[row].attributes.items():
                counts[key].update([] if isinstance(value, list | dict) else [value])
        return dict(counts)

    def count_sessions(self, rows: Flags | Indices | slice = slice(None)) -> int:
        return np.unique(self.sessions[rows]).size

    def scores(self, metric: str) -> Floats:
        return np.array([score_of(each, metric) for each in self.items], float)

    def of_sessions(self, metric: str) -> Floats:
        """Each row's `Score.of_session`, or NaN."""
        given = (each.scores.get(metric) for each in self.items)
        return np.array([each and each.of_session for each in given], float)

    def values_of(self, key: str) -> list[Json]:
        return [each.attributes.get(key) for each in self.items]


def score_of(item: TraceOutline, metric: str) -> float | None:
    if metric == SUCCEEDED:
        return 1 - item.failed / item.traces
    if metric == LATENCY:
        return item.latency if item.error is None else None
    if metric == COST:
        return item.cost if item.model_calls else None
    return item.scores[metric].score if metric in item.scores else None


def is_check(metric: str) -> bool:
    """Labels that check a judge are on traces that people chose, which are no fair sample."""
    return metric.endswith("_human")


def lot_of(session: str) -> float:
    """From 0 to 1, and the same at any time. A sample takes the sessions below its share."""
    return int(hash_text(f"sample {session}"), 16) / 2**64


def release_rank(key: str) -> int | None:
    """Set for an attribute that names a release of the system, and lower for a plainer one."""
    ranks = (at for at, pattern in enumerate(_RELEASE) if re.search(pattern, key, re.IGNORECASE))
    return None if is_machinery(key) else next(ranks, None)


def is_machinery(key: str) -> bool:
    return bool(_MACHINERY.match(key))


def describes_traffic(key: str) -> bool:
    """Whether the attribute is about the request, and not about what served it."""
    is_served = key.startswith(("service.", "llm.", "gen_ai.")) or is_machinery(key)
    return not is_served and release_rank(key) is None


def require_live_metrics(option: str, names: Iterable[str], *sides: Traffic) -> None:
    known = [*dict.fromkeys(name for side in sides for name in side.metrics), *BUILT_IN_METRICS]
    for name in names:
        if name not in known:
            raise UsageError(
                f"{option} names {name!r}, of which these traces have no score. "
                f"{suggest(name, known)}"
            )


def values_named(option: str, key: object, *sides: Traffic) -> list[Json]:
    """What `by=` or `cluster=` names, for the rows of one side after another."""
    if not isinstance(key, str):
        raise UsageError(
            f"On traces, {option} takes an attribute's name, such as 'user.id', not {key!r}."
        )
    known = sorted({each for side in sides for each in side.attributes})
    if key not in known and any(side.items for side in sides):
        raise UsageError(f"{option}={key!r} is no attribute of these traces. {suggest(key, known)}")
    return [each for side in sides for each in side.values_of(key)]


def units_of(side: Traffic, clusters: list[Json] | None) -> Indices:
    """For each row, the first row of its session or, if that names one, of its cluster."""
    if clusters is None:
        return side.sessions
    rows = zip(side.sessions.tolist(), names_of(clusters), strict=True)
    named = {session: name for session, name in rows if name is not None}
    # A session's number, in a tuple, is equal to no name.
    return numbered(named.get(each, (each,)) for each in side.sessions.tolist())


class Scoring(NamedTuple):
    """How a metric is read, on all sides alike."""

    metric: str
    record: EvaluatorRecord
    bounds: Interval | None
    """Those declared, or 0 and 1 if there is no other score."""
    worst: float | None
    """What a failed request counts as. `None` for a metric that leaves them out."""
    is_feedback: bool

    @property
    def sign(self) -> int:
        return -1 if self.record.direction == "minimize" else 1

    def with_failures(self, side: Traffic, scores: Floats) -> Floats:
        """Where a sample was scored, only as large a share of the failures counts."""
        if self.worst is None or not any(each.failed for each in side.items):
            return scores
        # The mean of a session's turns lacks those that failed.
        lacking = np.array([each.failed / each.traces for each in side.items])
        of_turns = side.of_sessions(self.metric) == 0
        scores = np.where(of_turns, scores + lacking * (self.worst - scores), scores)
        share = 1 if side.failed.all() else np.mean(~np.isnan(scores[~side.failed]))
        rows = np.flatnonzero(side.failed & np.isnan(scores)).tolist()
        scores[[row for row in rows if lot_of(side.items[row].session) < share]] = self.worst
        return scores


def scoring_of(metric: str, *sides: Traffic) -> Scoring:
    if metric == SUCCEEDED:
        return Scoring(metric, EvaluatorRecord(Code(metric)), (0, 1), None, False)
    if metric in BUILT_IN_METRICS:
        spent = EvaluatorRecord(Code(metric), direction="minimize")
        return Scoring(metric, spent, None, None, False)
    given = [
        (side, item, item.scores[metric])
        for side in sides
        for item in side.items
        if metric in item.scores
    ]
    records = (side.evaluators.get(each.evaluator) for side, _, each in given if each.version)
    record = next(filter(None, records), None)
    scores = np.array([each.score for *_, each in given], float)
    # The others are means: of a session's turns, or of several people's feedback.
    is_single = np.array([each.span_count == item.span_count for _, item, each in given], bool)
    is_share = is_binary(scores[is_single]) and not (np.abs(scores - 0.5) > 0.5).any()
    bounds = (record and record.bounds) or ((0, 1) if is_share else None)
    if record is None:
        return Scoring(metric, EvaluatorRecord(Code(metric), "HUMAN"), bounds, None, True)
    low, high = bounds or (np.nanmin(scores, initial=0), np.nanmax(scores, initial=1))
    worst = float(high if record.direction == "minimize" else low)
    return Scoring(metric, record, bounds, worst, False)


class Scored(NamedTuple):
    """One side on one metric, with an entry for each row."""

    traffic: Traffic
    values: Floats
    """NaN where there is none."""
    units: Indices
    strata: Indices

    @property
    def rows(self) -> Indices:
        return np.flatnonzero(~np.isnan(self.values))

    def only(self, rows: Indices | Flags) -> "Scored":
        values = np.full(self.values.size, np.nan)
        values[rows] = self.values[rows]
        return self._replace(values=values)

    def sample(self) -> Sample:
        """Each session is averaged first, and then each cluster."""
        rows, size = self.rows, self.values.size
        values, strata = self.values[rows], np.unique(self.strata[rows], return_inverse=True)[1]
        for groups in (self.traffic.sessions, self.units):
            cells = strata * size + groups[rows]
            _, first, numbers = np.unique(cells, return_index=True, return_inverse=True)
            values = np.bincount(numbers, values) / np.bincount(numbers)
            rows, strata = rows[first], strata[first]
        return Sample(values, strata, self.units[rows])


def in_common_strata(old: Scored, new: Scored) -> tuple[Scored, Scored]:
    common = np.intersect1d(old.strata[old.rows], new.strata[new.rows])
    return old.only(np.isin(old.strata, common)), new.only(np.isin(new.strata, common))
