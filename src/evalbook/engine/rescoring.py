"""Keeps an evaluator's stored scores until its new version has shown that it can score.

Until then the store has the evaluator's earlier record, and its errors and skips wait in a file.
"""

import asyncio
import pickle
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from evalbook.engine.lease import Lease
from evalbook.engine.plans import Plan
from evalbook.engine.threads import Threads
from evalbook.engine.writer import Writer
from evalbook.rows.experiments import EvaluatorRecord, Owner
from evalbook.rows.results import EvaluationRow, SpanRow, Superseded
from evalbook.store.paging import experiment_by_id
from evalbook.tracing.prices import Prices


class ScoredCall(NamedTuple):
    """What one call of an evaluator leaves."""

    rows: list[EvaluationRow]
    spans: list[SpanRow]
    superseded: Superseded | None


class Waiting:
    """The outcomes of one evaluator. There may be one for every run, so they are on disk."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.count, self.has_score = 0, False

    def add(self, outcome: ScoredCall) -> None:
        pickle.dump(outcome, self._file)
        self.count += 1
        self.has_score = self.has_score or any(row.has_answer for row in outcome.rows)

    def take(self) -> Iterator[ScoredCall]:
        with self._file as file:
            file.seek(0)
            for _ in range(self.count):
                yield pickle.load(file)

    def close(self) -> None:
        self._file.close()


class Rescoring:
    def __init__(self, plan: Plan, owner: Owner, prices: Prices | None) -> None:
        """Takes the experiment's lease. Blocks."""
        self.plan, self._owner, self._prices = plan, owner, prices
        self._earlier = _with_scores_to_lose(plan)
        self.lock = threading.Lock()
        """Held while the lease is used, since it is replaced when an evaluator first scores."""
        self._accepting, self._is_over = asyncio.Lock(), False
        self._whole = Lease(plan, owner, prices)  # It must see the code before any call does.
        self._take_lease(self._earlier)
        self.waiting = {name: Waiting() for name in self._earlier}

    async def accept(self, name: str, writer: Writer, background: Threads) -> None:
        """If the evaluator has scored, store its new record, and only then its outcomes."""
        async with self._accepting:
            if name not in self.waiting or not self.waiting[name].has_score:
                return
            others = {each: self._earlier[each] for each in self.waiting if each != name}
            await background.run(self._take_lease, others)
            for outcome in self.waiting.pop(name).take():
                writer.put(self.plan.record.id, None, *outcome)
                if writer.is_behind():
                    await writer.progress()

    def close(self) -> dict[str, int]:
        """Returns the evaluators that were called and never scored, with how often. Blocks."""
        with self.lock:
            self._is_over = True
        for each in self.waiting.values():
            each.close()
        return {name: w.count for name, w in self.waiting.items() if w.count and not w.has_score}

    def _take_lease(self, earlier: dict[str, EvaluatorRecord]) -> None:
        plan, lease = self.plan, self._whole
        if earlier:
            record = replace(plan.record, evaluators=plan.record.evaluators | earlier)
            steps = [step for step in plan.evaluators if step.name not in earlier]
            lease = Lease(replace(plan, record=record, evaluators=steps), self._owner, self._prices)
        with self.lock:
            if not self._is_over:
                lease.take()
                self.lease = lease


def _with_scores_to_lose(plan: Plan) -> dict[str, EvaluatorRecord]:
    """The stored records of the evaluators whose scores the plan would replace."""
    stored = None if plan.is_new else experiment_by_id(plan.store, plan.record.id)
    replaced = {
        name: old
        for name, old in (stored.evaluators.items() if stored else ())
        if plan.record.evaluators.get(name, old).revision > old.revision
    }
    metrics = plan.store.metrics(plan.record.id) if replaced else []
    scored = {metric.evaluator for metric in metrics if metric.has_results}
    return {name: old for name, old in replaced.items() if name in scored}
