"""Lets the engine score production traces: as the runs of an experiment that nobody keeps.

Each score goes on to the project's own store as it is committed.
"""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from evalbook.binding.fingerprints.changes import continued
from evalbook.binding.steps import Step
from evalbook.engine.options import Log
from evalbook.engine.plans import Plan, evaluator_record, is_as_it_was
from evalbook.errors import StoreError, UsageError
from evalbook.rows.clock import now
from evalbook.rows.experiments import EvaluatorRecord, ExperimentRecord, Owner, new_id
from evalbook.rows.results import Batch, EvaluationRow
from evalbook.rows.traces import (
    EVALUATOR_STATE,
    NO_RUN,
    Scorer,
    ScoreRow,
    StateRow,
    TraceOutline,
    scorers_in,
)
from evalbook.store import liveness
from evalbook.store.locations import ScratchStore
from evalbook.store.paging import by_position, chunks
from evalbook.store.protocol import Store
from evalbook.values import encode
from evalbook.words import listed

_POLL_SECONDS = 0.2
_VERSIONS_KEPT = 20


class Scorers:
    """A project's evaluators, which one process at a time may use, so that it alone pays."""

    def __init__(self, store: Store, project: str, steps: Sequence[Step]) -> None:
        self.store, self.project, self._steps = store, project, steps
        self._held: dict[str, Scorer] = {}
        self._tokens: dict[str, str] = {}
        self._saved_at, self._lock = 0.0, threading.RLock()
        self.versions: dict[str, str] = {}
        """That of each evaluator's present code."""
        self.owners: dict[str, str] = {}
        """The evaluator behind each name that the project has."""

    @property
    def records(self) -> dict[str, EvaluatorRecord]:
        return {name: each.versions[self.versions[name]] for name, each in self._held.items()}

    @contextlib.contextmanager
    def holding(self, log: Log) -> Iterator[None]:
        """Waits until no other process holds any of them."""
        owner, has_said = liveness.new_owner(), False
        try:
            while (busy := self._take(owner)) is not None:
                if busy and not has_said:
                    has_said = True
                    log.warning(f"Waiting for another process that is scoring with {listed(busy)}.")
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            liveness.release(owner)
            with contextlib.suppress(StoreError):  # The hold then ends with the heartbeat.
                self._save({name: replace(each, owner=None) for name, each in self._held.items()})

    def beat(self) -> None:
        if time.monotonic() - self._saved_at >= liveness.HEARTBEAT_SECONDS:
            with self._lock:
                self._save(self._held)

    def note_results(self, rows: Iterable[EvaluationRow]) -> None:
        """Earlier code's scores are read until the present code has shown that it can score."""
        with self._lock:
            held = dict(self._held)
            for row in rows:
                each, version = held[row.evaluator], self.versions[row.evaluator]
                if row.name not in each.names:
                    each = replace(each, names=[*each.names, row.name])
                if row.has_answer and each.current != version:
                    each = replace(each, current=version)
                held[row.evaluator] = each
            if held != self._held:
                self._save(held)
            self.beat()

    def note_code(self, records: dict[str, EvaluatorRecord]) -> None:
        """With what its calls have shown, such as the files that it reads."""
        with self._lock:
            self._save(
                {
                    name: replace(
                        each, versions=each.versions | {self.versions[name]: records[name]}
                    )
                    for name, each in self._held.items()
                }
            )

    def _take(self, owner: Owner) -> list[str] | None:
        """`None` once they are taken. Otherwise those that are held, if that is why not."""
        states = self.store.states(self.project)
        stored = scorers_in(states)
        known = {step.name: stored[step.name] for step in self._steps if step.name in stored}
        held = {name: each for name, each in known.items() if each.owner}
        if busy := [repr(n) for n, e in held.items() if liveness.is_alive(e.owner, e.heartbeat_at)]:
            return busy
        self.owners = dict.fromkeys(self.store.score_names(self.project), "feedback")
        self.owners |= {name: key for key, each in stored.items() for name in each.names}
        for step in self._steps:
            if step.name in self.owners and step.name not in stored:
                raise UsageError(
                    f"In the project {self.project!r}, the name {step.name!r} belongs to "
                    f"{self.owners[step.name]}. Give the evaluator another name."
                )
        self._tokens = {row.name: row.token for row in states}
        taken = {step.name: self._with_code(step, known.get(step.name)) for step in self._steps}
        is_taken = self._swap({name: replace(each, owner=owner) for name, each in taken.items()})
        return None if is_taken else []

    def _with_code(self, step: Step, stored: Scorer | None) -> Scorer:
        """Code that was used before has its old version, so undoing an edit costs nothing."""
        new, known = evaluator_record(step), stored.versions if stored else {}
        same = (version for version, old in known.items() if is_as_it_was(old.code, new.code))
        version = self.versions[step.name] = next(same, None) or new_id()
        if stored is None:
            return Scorer({version: new}, version, [step.name])
        if version in known:
            new = replace(new, code=continued(known[version].code, new.code))
        kept = dict([*known.items()][-_VERSIONS_KEPT:]) | {stored.current: known[stored.current]}
        return replace(stored, versions=kept | {version: new})

    def _save(self, scorers: dict[str, Scorer]) -> None:
        if scorers and not self._swap(scorers):
            raise StoreError("Another process took the scoring over, as this one fell silent.")

    def _swap(self, scorers: dict[str, Scorer]) -> bool:
        rows = [
            StateRow(self.project, EVALUATOR_STATE + name, new_id(), _document(each))
            for name, each in scorers.items()
        ]
        if is_stored := self.store.swap_states(rows, [self._tokens.get(row.name) for row in rows]):
            self._held, self._saved_at = scorers, time.monotonic()
            self._tokens = {row.name: row.token for row in rows}
        return is_stored


def _document(scorer: Scorer) -> str:
    return encode(msgspec.to_builtins(replace(scorer, heartbeat_at=now())))


class Stage(ScratchStore):
    """The store of the experiment that stands for the traces."""

    def __init__(self, scorers: Scorers) -> None:
        super().__init__()
        self._scorers = scorers
        self._span_counts: dict[str, int] = {}
        self._scored: set[str] = set()
        self._ids: list[str] = []

    def note(self, page: Sequence[TraceOutline]) -> set[str]:
        """Take note of traces that are to be its runs. Returns the ids of those that are due."""
        self._scorers.beat()
        self._span_counts |= {each.id: each.span_count for each in page}
        done = defaultdict(set)
        for row in self._standing([each.id for each in page]):
            done[row.target].add(row.evaluation.evaluator)
        self._scored.update(done)
        names = self._scorers.versions.keys()
        return {each.id for each in page if each.error is None and names - done[each.id]}

    def plan(self, record: ExperimentRecord, steps: Sequence[Step]) -> Plan:
        """Once its runs are there. They get the scores that stand, and the rest are to be made."""
        scorers = self._scorers
        self._ids = [each.id for each in by_position(self.outlines, record.selection)]
        scored = ((id, ordinal) for ordinal, id in enumerate(self._ids) if id in self._scored)
        for ordinals in map(dict, chunks(scored)):
            rows = [
                row.evaluation._replace(
                    experiment_id=record.id, ordinal=ordinals[row.target], repetition=1, paid=0.0
                )
                for row in self._standing(list(ordinals))
            ]
            scorers.note_results(rows)
            super().write([Batch(record.id, evaluations=rows)])
        record = replace(record, evaluators=scorers.records)
        return Plan(
            store=self, record=record, task=None, evaluators=steps, other_metrics=scorers.owners
        )

    def write(self, batches: list[Batch]) -> None:
        scorers = self._scorers
        rows = [row for batch in batches for row in batch.evaluations]
        scorers.note_results(rows)
        if rows:
            scorers.store.put_scores(list(map(self._score, rows)))
        super().write(batches)

    def replace_experiment(self, record: ExperimentRecord, token: str | None) -> bool:
        if record.evaluators:
            self._scorers.note_code(record.evaluators)
        return super().replace_experiment(record, token)

    def _standing(self, ids: list[str]) -> Iterator[ScoreRow]:
        """The scores that the present code gave, unless more spans have come since."""
        scorers = self._scorers
        for row in scorers.store.trace_scores(scorers.project, ids, outdated=True):
            is_present = row.version == scorers.versions.get(row.evaluation.evaluator)
            has_seen_all = row.span_count >= self._span_counts[row.target]
            if is_present and has_seen_all and row.evaluation.error is None:
                yield row

    def _score(self, row: EvaluationRow) -> ScoreRow:
        id, version = self._ids[row.ordinal], self._scorers.versions[row.evaluator]
        unplaced = row._replace(span_id=None)._replace(**NO_RUN._asdict())
        return ScoreRow(id, version, "", self._span_counts[id], unplaced)
