"""Calls summary evaluators, once, on everything that an experiment stored."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalbook.engine.calls import Call, Subject
from evalbook.engine.executors.local import LocalExecutor
from evalbook.engine.plans import Plan
from evalbook.engine.runtime.stop import Stop
from evalbook.engine.warnings import RunWarnings
from evalbook.jsonable import decode
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import Total
from evalbook.rows.results import RunRow
from evalbook.store.label_digest import label_digest
from evalbook.store.paging import examples_by_id, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store
from evalbook.tracing.ids import new_span_id, new_trace_id


class Column(Sequence[Any]):
    """One value for each run, in dataset order, read page by page."""

    def __init__(
        self,
        store: Store,
        experiment_id: str,
        length: int,
        values: Callable[[list[RunRow]], list[Any]],
    ) -> None:
        self._store, self._experiment_id = store, experiment_id
        self._length, self._values = length, values
        self._start = 0
        self._page: list[Any] = []

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for page in run_pages(self._store, RunQuery(self._experiment_id)):
            yield from self._values(page)

    def __getitem__(self, index: Any) -> Any:
        place = range(self._length)[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        if not self._start <= place < self._start + len(self._page):
            page = self._store.runs(RunQuery(self._experiment_id, offset=place))
            self._start, self._page = place, self._values(page)
        return self._page[place - self._start]


async def compute_totals(
    plan: Plan, runs: int, executor: LocalExecutor, warnings: RunWarnings, stop: Stop
) -> dict[str, Total]:
    store, record = plan.store, plan.record

    def expected(page: list[RunRow]) -> list[Any]:
        examples = examples_by_id(store, record.selection, (run.example_id for run in page))
        return [decode(examples[run.example_id].output) for run in page]

    readers: dict[str, Callable[[list[RunRow]], list[Any]]] = {
        "outputs": lambda page: [decode(run.output) for run in page],
        "runs": lambda page: [run.to_record(rows) for run, rows in with_evaluations(store, page)],
        "expected": expected,
    }

    def column(name: str) -> Column:
        return Column(store, record.id, runs, readers[name])

    # A summary belongs to no run, so its subject is blank and its spans are not stored.
    blank = Subject(record.id, ExampleRow.of(Example(input=None)), 0, new_trace_id(), None)
    totals = {}
    for step in plan.summary_evaluators:
        reads_scores = step.binding.asks_for("runs")
        labels = await asyncio.to_thread(label_digest, store, record) if reads_scores else None
        seen = reads_scores, labels
        attempt = await executor.complete(Call(step, blank, new_span_id(), value_of=column))
        if attempt.failure and attempt.failure.interrupt:
            stop.request("interrupt", KeyboardInterrupt())
            break
        if attempt.failure:
            warnings.failed(record, step, attempt.failure, "on the whole experiment")
            totals[step.name] = Total(step.name, None, str(attempt.failure), *seen)
        for result in attempt.results or ():
            totals[result.name or step.name] = Total(step.name, result.to_record(), None, *seen)
    return totals
