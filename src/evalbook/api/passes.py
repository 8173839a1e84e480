"""One pass of a monitor. It reads what has changed since the last, and stores its state at once.

Scores are stored as they are made, so a pass that is killed is repeated without paying twice.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evalbook import words
from evalbook.analysis.causes import mix_shifts, worst_sessions
from evalbook.analysis.explanation import Explanation
from evalbook.analysis.monitoring import (
    Alarm,
    Monitoring,
    alarm_of,
    blind_spots,
    level_of,
    stopped_scores,
    stopped_traffic,
)
from evalbook.analysis.results import SUCCEEDED
from evalbook.analysis.traffic import Traffic, is_check, lot_of, require_live_metrics, score_of
from evalbook.analysis.unpaired import UnpairedComparison, compare_traffic
from evalbook.analysis.watching import AlarmRow, MonitorState
from evalbook.api.client import Client, store_of
from evalbook.api.selections import Traces
from evalbook.api.trace_scores import score_traces
from evalbook.api.traces import choose_traces
from evalbook.api.traffic import load_traffic
from evalbook.binding.steps import Step
from evalbook.engine.options import Options
from evalbook.errors import UsageError
from evalbook.records import Usage
from evalbook.rows.clock import SECOND, now
from evalbook.rows.datasets import hash_value
from evalbook.rows.experiments import BUILT_IN_METRICS, new_id
from evalbook.rows.traces import MONITOR_STATE, StateRow, TraceFilter, TraceOutline, scorers_in
from evalbook.store.paging import chunks
from evalbook.values import to_json

IDLE_SECONDS = 30 * 60

_ATTEMPTS = 3
"""At a session on which an evaluator fails, in passes in which it does not fail on all."""
_MOST_EXPLAINED = 5000


@dataclass(frozen=True, kw_only=True)
class Monitor:
    """What is watched, and how. Its `name` is the same for the same settings."""

    client: Client
    reference: TraceFilter
    reference_ids: Callable[[], list[str]]
    steps: Sequence[Step]
    options: Options
    metrics: list[str] | None
    margins: dict[str, float]
    sample: float
    alpha: float

    @property
    def project(self) -> str:
        return self.reference.project

    @property
    def name(self) -> str:
        # Without the filters that are unset, so that a later release may have more.
        chosen = {key: each for key, each in to_json(self.reference, "reference").items() if each}
        names = sorted(step.name for step in self.steps), sorted(self.metrics or ())
        return MONITOR_STATE + hash_value([chosen, *names, self.margins, self.sample, self.alpha])

    def stored(self, name: str) -> StateRow | None:
        rows = store_of(self.client).states(self.project)
        return next((row for row in rows if row.name == name), None)

    def sessions(self, keys: Iterable[str]) -> Traces:
        return Traces(self.client, self.project, list(keys), sessions=True)

    def load_reference(self) -> Traffic:
        """As whole sessions, since that is how later traffic is counted."""
        ids = self.reference_ids()
        if not self.reference.sessions:
            traces = Traces(self.client, self.project, ids, sessions=False)
            ids = list(dict.fromkeys(each.session for each in traces.outlines()))
        return load_traffic(self.sessions(ids))[0]

    def compare(self, reference: Traffic, alarm: AlarmRow, until: int | None) -> UnpairedComparison:
        """The reference against the sessions since the fall."""
        since = max(alarm.since, self.reference.until or 0)
        period = TraceFilter(project=self.project, since=since, until=until, sessions=True)
        keys = choose_traces(self.client, period, sample=int(_MOST_EXPLAINED / self.sample))
        [fallen] = load_traffic(self.sessions(keys))
        return compare_traffic(reference, fallen, metrics=[alarm.metric], alpha=self.alpha)

    def alarm(self, row: AlarmRow) -> Alarm:
        def explain() -> Explanation:
            until = None if row.closed_at is None else row.opened_at
            return self.compare(self.load_reference(), row, until).explain(row.metric)

        return alarm_of(row, explain)


class _Idle(NamedTuple):
    """A session that is ready to be counted. They sort in the order in which they ended."""

    end_time: int
    key: str
    arrival: int


class Pass:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._store = monitor, store_of(monitor.client)
        self._row = monitor.stored(monitor.name)
        self._state = MonitorState.read(self._row)
        self._was_open = [each for each in self._state.alarms if each.closed_at is None]
        self._attempts, self._state.waiting = self._state.waiting, {}
        self._evaluators = {step.name for step in monitor.steps}
        self._problems: list[str] = []
        self._outage: list[str] = []
        self._scored: dict[str, None] = {}
        """The sessions that were given to the evaluators."""
        self._started, self._has_errors, self._is_short = now(), False, False
        self._usage, self._new_sessions = Usage(), 0
        self._is_reference_news = not self._row

    @classmethod
    def run(cls, monitor: Monitor) -> Monitoring:
        """If another process has made the same pass meanwhile, this one goes on from that."""
        while True:
            one = cls(monitor)
            one._advance()
            one._look_for_outage()
            if one._save():
                return one._outcome()

    @functools.cached_property
    def _reference(self) -> Traffic:
        return self._monitor.load_reference()

    def _advance(self) -> None:
        state, had = self._state, self._state.measures
        idle = self._triage([*self._attempts, *self._news()])
        if self._is_reference_news:
            self._settle_reference()
        self._score([each.key for each in idle])
        own = [each for each in state.metrics.values() if each.evaluator in self._evaluators]
        if idle and any(each.version != self._versions()[each.evaluator] for each in own):
            self._settle_reference()
        if self._has_errors or self._is_short:
            self._put_off()
        # The scores that were just made are news too, which the next pass must not read again.
        known = {each.key for each in idle}
        later = self._triage(key for key in self._news() if key not in known)
        state.waiting |= {each.key: 0 for each in later}
        if self._is_reference_news:
            self._adopt_reference()
        if self._row and state.measures - had:  # Earlier sessions may have such scores too.
            state.cursor, known = 0, known | state.waiting.keys()
            idle += self._triage(key for key in self._news() if key not in known)
        self._count(sorted(idle))
        for alarm in state.alarms:
            is_due = alarm.closed_at is None and alarm.explained_n < _MOST_EXPLAINED
            if not alarm.explained_n or (is_due and alarm.n >= 2 * alarm.explained_n):
                self._explain(alarm)

    def _look_for_outage(self) -> None:
        state = self._state
        silence, unscored = stopped_traffic(state), [*stopped_scores(state, self._versions())]
        if not self._problems and not self._monitor.metrics:
            idle = self._evaluators - {each.evaluator for each in state.metrics.values()}
            unscored += (f"{name!r} gave the reference no score to watch." for name in sorted(idle))
        state.was_live |= not silence
        self._problems += [*silence, *unscored]
        self._outage += [*(silence if state.was_live else ()), *unscored]
        state.note_outage(self._outage)

    def _news(self) -> Iterator[str]:
        """The sessions that have arrived, grown or been given a score."""
        while page := self._store.arrivals(self._monitor.project, self._state.cursor):
            self._state.cursor = page[-1][0]
            yield from (key for _, key in page)

    def _triage(self, keys: Iterable[str]) -> list[_Idle]:
        """Those that are idle. The others belong to the reference, or have to wait."""
        state, idle, time = self._state, [], now()
        for each in self._monitor.sessions(dict.fromkeys(keys)).outlines():
            state.latest = max(state.latest, min(each.end_time, time))
            if each.start_time < (self._monitor.reference.until or 0):
                self._is_reference_news = True
            elif each.end_time > time - IDLE_SECONDS * SECOND:
                state.waiting[each.id] = 0
            else:
                idle.append(_Idle(each.end_time, each.id, each.arrival))
        return idle

    def _versions(self) -> dict[str, str]:
        scorers = scorers_in(self._store.states(self._monitor.project))
        return {name: each.current for name, each in scorers.items()}

    def _settle_reference(self) -> None:
        if not self._row and not self._reference.items:
            raise UsageError("The reference has no traces. Choose a period that has some.")
        scores = (each for item in self._reference.items for each in item.scores.values())
        of_sessions = self._evaluators & {each.evaluator for each in scores if each.of_session}
        if of_sessions and not (self._row or self._monitor.reference.sessions):
            raise UsageError(
                f"{min(of_sessions)!r} has scored the reference's sessions whole, and those scores "
                "hide its scores of single requests. Watch sessions, or give it another name."
            )
        self._score([each.id for each in self._reference.items])
        self._adopt_reference(reload=bool(self._evaluators))

    def _adopt_reference(self, *, reload: bool = True) -> None:
        if reload:
            vars(self).pop("_reference", None)
        monitor, state = self._monitor, self._state
        of_sessions = dict.fromkeys(self._evaluators, monitor.reference.sessions)
        whole = self._reference.scored_alike(of_sessions)
        self._is_reference_news = False
        asked = [*(monitor.metrics or ()), *monitor.margins]
        # An evaluator that is down has yet to show its metrics' names.
        if not (self._has_errors or self._is_short):
            require_live_metrics("monitor", (n for n in asked if n not in state.metrics), whole)
        usual = [name for name in whole.metrics if not is_check(name)]
        names = dict.fromkeys([*(monitor.metrics or usual), *asked, SUCCEEDED])
        own = [name for name in names if whole.metrics.get(name) in self._evaluators]
        sample = whole.take(np.flatnonzero([self._is_sampled(each.id) for each in whole.items]))
        references = {name: sample if name in own else whole for name in names}
        state.adopt(references, monitor.margins, monitor.alpha)
        for name in [*asked, *own]:
            if name in state.unbounded or (name in BUILT_IN_METRICS and name != SUCCEEDED):
                raise UsageError(
                    f"A monitor must know the range of {name!r} in advance. Declare it, by "
                    "as_evaluator(..., bounds=(low, high)), or watch a bool that is made of it."
                )
        starts = np.sort([each.start_time for each in whole.items])
        state.longest_pause = max(state.longest_pause, int(np.diff(starts).max(initial=0)))

    def _is_sampled(self, key: str) -> bool:
        return lot_of(key) < self._monitor.sample

    def _targets(self, keys: Iterable[str]) -> Traces:
        """What the evaluators score of these sessions: each whole, or its requests."""
        sessions = self._monitor.sessions(keys)
        if self._monitor.reference.sessions:
            return sessions
        turns = (self._store.turns(chunk).values() for chunk in chunks(sessions.ids))
        ids = [id for page in turns for each in page for id in each]
        return replace(sessions, ids=ids, sessions=False)

    def _score(self, keys: list[str]) -> None:
        monitor, budget = self._monitor, self._monitor.options.max_cost
        if not self._evaluators or not (keys := list(filter(self._is_sampled, keys))):
            return
        self._scored |= dict.fromkeys(keys)
        left = None if budget is None else budget - (self._usage.paid or 0)
        if left is not None and (left <= 0 or self._usage.paid is None):
            self._is_short = True
        elif summary := score_traces(
            self._targets(keys), monitor.steps, replace(monitor.options, max_cost=left)
        ):
            self._usage += summary.evaluator_usage or Usage()
            self._has_errors |= any(each.errored for each in summary.metrics.values())
            self._is_short |= summary.status != "COMPLETED"

    def _put_off(self) -> None:
        """The sessions that are left without a score wait for the next pass."""
        if self._is_short:
            self._problems.append(
                "The scoring stopped short, as at max_cost. The next pass goes on."
            )
        # In an outage no attempt counts, so that all of it is made up for.
        is_attempt = self._note_errors() and not self._is_short
        of_session = self._monitor.reference.sessions
        for each in self._monitor.sessions(self._scored).outlines():
            scores = [e for e in each.scores.values() if e.is_like(of_session)]
            done = {e.evaluator for e in scores} - {e.evaluator for e in scores if e.errored}
            attempts = self._attempts.get(each.id, 0) + is_attempt
            if each.error is None and not done >= self._evaluators and attempts < _ATTEMPTS:
                self._state.waiting[each.id] = attempts
                # One that has failed while others were scored tells nothing of the evaluator.
                if not attempts:
                    self._outage = [*self._problems]

    def _note_errors(self) -> bool:
        """Returns whether each evaluator that failed in this pass has also scored."""
        working, counts, samples = set(), Counter[str](), {}
        targets = self._targets(self._scored)
        for ids in chunks(targets.ids):
            for *_, said in self._store.trace_scores(targets.project, ids, outdated=True):
                if said.end_time < self._started or said.evaluator not in self._evaluators:
                    continue
                if said.error is None:
                    working.add(said.evaluator)
                else:
                    counts[said.evaluator] += 1
                    samples[said.evaluator] = words.brief(said.error, 200).rstrip(".")
        self._problems += (
            f"The evaluator {name!r} failed on {words.count(count, targets.noun)}, which the alarm "
            f"leaves out: {samples[name]}."
            for name, count in counts.items()
        )
        if self._has_errors and not counts:  # A worker's clock may be behind.
            self._problems.append("An evaluator failed on sessions, which the alarm leaves out.")
        return working >= (counts.keys() or self._evaluators)

    def _count(self, idle: list[_Idle]) -> None:
        metrics, arrivals = self._state.metrics, [each.arrival for each in idle]
        due = {name: each.uncounted(arrivals) for name, each in metrics.items() if idle}
        counted: dict[str, list[int]] = {name: [] for name in due}
        for session in self._monitor.sessions(each.key for each in idle).outlines():
            is_new = session.arrival in due.get(SUCCEEDED, ())
            self._new_sessions += is_new
            for name, watched in metrics.items():
                is_own = watched.evaluator in self._evaluators
                if session.arrival not in due[name] or (
                    is_own and not self._is_sampled(session.id)
                ):
                    continue
                if (score := self._fair_score(session, name)) is None:
                    watched.unscored += is_new and session.id not in self._state.waiting
                    continue
                counted[name].append(session.arrival)
                if alarm := self._state.count(name, session, score):
                    self._raise(alarm)
        for name, each in counted.items():
            metrics[name].note_counted(each)

    def _fair_score(self, session: TraceOutline, metric: str) -> float | None:
        given, watched = session.scores.get(metric), self._state.metrics[metric]
        if given and (given.errored or given.version != watched.version):
            return None
        return score_of(session, metric) if not given or given.is_like(watched.of_session) else None

    def _raise(self, alarm: AlarmRow) -> None:
        watched = self._state.metrics[alarm.metric]
        if watched.is_feedback:
            found = self._monitor.compare(self._reference, alarm, alarm.opened_at)
            if found.metrics[alarm.metric].gap == "shares_differ":
                watched.doubted_at = watched.n
                return watched.watch.begin(None)
        watched.doubted_at = None
        return self._state.alarms.append(alarm)

    def _explain(self, alarm: AlarmRow) -> None:
        until = None if alarm.closed_at is None else alarm.opened_at
        found = self._monitor.compare(self._reference, alarm, until)
        subject = found._live_subject(alarm.metric)
        explanation = found._explain(alarm.metric, "quick")
        alarm.findings = [each.description for each in explanation.findings]
        alarm.mix_shifts = [*mix_shifts(subject.old.traffic, subject.new.traffic, None).values()]
        alarm.to_read, alarm.explained_n = worst_sessions(subject, explanation), alarm.n

    def _save(self) -> bool:
        if self._row and self._state == MonitorState.read(self._row):
            return True
        self._state.saved_at, monitor = now(), self._monitor
        row = StateRow(monitor.project, monitor.name, new_id(), self._state.document())
        return self._store.swap_states([row], [self._row.token if self._row else None])

    def _outcome(self) -> Monitoring:
        state, monitor = self._state, self._monitor
        known = len(MonitorState.read(self._row).alarms)
        alarms = [monitor.alarm(each) for each in state.alarms if each.closed_at is None]
        closed = [each for each in [*self._was_open, *state.alarms[known:]] if each.closed_at]
        problems = [*self._problems, *blind_spots(state)]
        return Monitoring(
            project=monitor.project,
            status="alarm" if alarms else "unknown" if problems else "fine",
            alarms=alarms,
            closed=list(map(monitor.alarm, closed)),
            problems=problems,
            outage=self._outage,
            metrics={name: level_of(each) for name, each in state.metrics.items()},
            unwatched=state.unbounded,
            new_sessions=self._new_sessions,
            waiting=len(state.waiting),
            evaluator_usage=self._usage,
        )
