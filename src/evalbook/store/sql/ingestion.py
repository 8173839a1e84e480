"""Stores arriving spans: with the run or evaluation that names their trace, or as production's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import FIFOCache

from evalbook.rows.experiments import ExperimentRecord, project_of
from evalbook.rows.results import TASK, RunKey, SpanRow, Spending
from evalbook.store.paging import chunks
from evalbook.store.sql.experiments import SqlExperiments
from evalbook.store.sql.results import SqlResults
from evalbook.store.sql.traces import SqlProjects, SqlTraces
from evalbook.tracing.prices import spending_of
from evalbook.tracing.usage import model_calls

_MAX_OWNERS_KEPT = 20_000


class TraceOwner(NamedTuple):
    """The run or evaluation whose row counts a trace's model calls."""

    key: RunKey
    step: str
    """`TASK`, or the evaluation's name."""


class SqlIngestion(SqlExperiments, SqlResults, SqlProjects, SqlTraces):
    """The parts of the store that arriving spans touch."""

    def experiment_of_project(self, project: str) -> ExperimentRecord | None:
        found = self.experiments(project.removeprefix(project_of("")))
        return next((each for each in found if each.project_name == project), None)


class SpanIngestion:
    """Each call needs a store that is inside `SqlStore.transaction`."""

    def __init__(self) -> None:
        # The store can find a run by its trace, but not an evaluation.
        self._owners: FIFOCache[str, TraceOwner] = FIFOCache(_MAX_OWNERS_KEPT)

    def claim(self, store: SqlIngestion, trace_id: str | None, owner: TraceOwner) -> Spending:
        """What the trace has cost so far. Of rows that share a trace, only the first counts it."""
        if not trace_id or self._owners.setdefault(trace_id, owner) != owner:
            return Spending()
        spans = [span for span in store.spans([trace_id]) if span.project is not None]
        if any(span.experiment_id is None for span in spans):
            store.adopt_trace(trace_id, owner.key.experiment_id)
        return _spending(spans)

    def receive(self, store: SqlIngestion, spans: Sequence[SpanRow]) -> list[str]:
        """Store spans, and bring the usage of the rows that wait for them up to date.

        Returns why any feedback on them was left out.
        """
        projects = {span.project or "" for span in spans}
        records = {name: store.experiment_of_project(name) for name in projects}
        traces: dict[str, dict[str, SpanRow]] = defaultdict(dict)
        for span in spans:
            record = records[span.project or ""]
            traces[span.trace_id][span.span_id] = (
                span._replace(experiment_id=record.id) if record else span
            )
        problems = []
        for trace_ids in chunks(traces):
            problems += self._receive_traces(store, {each: traces[each] for each in trace_ids})
        return problems

    def _receive_traces(
        self, store: SqlIngestion, traces: dict[str, dict[str, SpanRow]]
    ) -> list[str]:
        owners = self._remembered(store, list(traces))
        experiment_ids = {trace: owner.key.experiment_id for trace, owner in owners.items()}
        for run in store.runs_of_traces(list(traces)):
            experiment_ids.setdefault(run.trace_id, run.experiment_id)
            if run.root_span_id is None:
                owners.setdefault(run.trace_id, TraceOwner(run.key, TASK))
            else:  # Our engine traced it. A user's provider may export the same spans back to us.
                traces[run.trace_id].pop(run.root_span_id, None)
                traces[run.trace_id].pop(run.span_id or "", None)
        earlier: dict[str, dict[str, SpanRow]] = defaultdict(dict)
        for span in store.spans(list(traces)):
            if span.project is None:
                traces[span.trace_id].pop(span.span_id, None)
            else:
                earlier[span.trace_id][span.span_id] = span

        rows = [
            span._replace(experiment_id=experiment_ids.get(trace_id, span.experiment_id))
            for trace_id, spans in traces.items()
            for span in spans.values()
        ]
        store.put_spans(rows)
        whole = {each: list((earlier[each] | traces[each]).values()) for each in traces}
        for trace_id, owner in owners.items():
            spending = _spending(whole[trace_id])
            if spending.model_calls:
                store.set_spending(*owner, trace_id, spending)
        return store.put_traces({each: whole[each] for each in whole if each not in experiment_ids})

    def _remembered(self, store: SqlIngestion, trace_ids: list[str]) -> dict[str, TraceOwner]:
        """The owners of these traces, but for those whose experiment was deleted since."""
        owners = {each: self._owners[each] for each in trace_ids if each in self._owners}
        experiment_ids = {owner.key.experiment_id for owner in owners.values()}
        stored = {record.id for each in experiment_ids for record in store.experiments(each)}
        return {each: owner for each, owner in owners.items() if owner.key[0] in stored}


def _spending(spans: Sequence[SpanRow]) -> Spending:
    return spending_of(model_calls(spans), {})
