"""One experiment within a call of the engine: its queue of jobs, its totals and its ending."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from evalbook.engine.attempts import Worker
from evalbook.engine.calls import RunData, StepCall
from evalbook.engine.executor import LocalExecutor
from evalbook.engine.interrupts import Stop
from evalbook.engine.jobs import Job, JobPage
from evalbook.engine.plans import Plan
from evalbook.engine.reuse import Reuse
from evalbook.engine.warnings import RunWarnings
from evalbook.engine.writer import store_unsaved, unsaved_path
from evalbook.errors import StoreError
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import ExperimentRecord, Total
from evalbook.rows.results import RunRow
from evalbook.store.labels import label_digest
from evalbook.store.paging import examples_by_id, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store
from evalbook.tracing.spans import new_span_id, new_trace_id
from evalbook.values import decode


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
        "outputs": lambda page: [None if run.error else decode(run.output) for run in page],
        "runs": lambda page: [run.to_record(rows) for run, rows in with_evaluations(store, page)],
        "expected": expected,
    }

    def column(name: str) -> Column:
        return Column(store, record.id, runs, readers[name])

    # A summary belongs to no run, so its subject is blank and its spans are not stored.
    blank = RunData(record.id, ExampleRow.of(Example(input=None)), 0, new_trace_id(), None)
    totals = {}
    for step in plan.summary_evaluators:
        reads_scores = step.binding.asks_for("runs")
        labels = await asyncio.to_thread(label_digest, store, record) if reads_scores else None
        seen = reads_scores, labels
        attempt = await executor.complete(StepCall(step, blank, new_span_id(), value_of=column))
        if attempt.failure and attempt.failure.interrupt:
            stop.request("interrupt", KeyboardInterrupt())
            break
        if attempt.failure:
            warnings.failed(record, step, attempt.failure, "on the whole experiment")
            totals[step.name] = Total(step.name, None, str(attempt.failure), *seen)
        for result in attempt.results or ():
            totals[result.name or step.name] = Total(step.name, result.to_record(), None, *seen)
    return totals


class Runner:
    def __init__(self, worker: Worker, pages: Iterator[JobPage], local: LocalExecutor) -> None:
        self._worker, self._pages, self._local = worker, pages, local
        self._rescoring, self._token = worker.rescoring, worker.rescoring.lease.owner.token
        self._plan, self._log = worker.plan, worker.options.log
        self.limiter, self.stop = worker.limiter, worker.limiter.stop
        self.jobs: deque[Job] = deque()
        self.position = 0
        """How many of its runs have been started, or needed nothing."""
        self.in_flight = self._unfinished = 0
        self._coming: asyncio.Future[JobPage | None] | None = None
        self._totals: dict[str, Total] = {}
        self._is_first, self._finished, self._recovered = True, False, False

    def recover(self) -> None:
        """Store the results that exist elsewhere, so that no job makes them again. Blocks."""
        plan = self._plan
        if plan.reuse:
            self._take_over(plan.reuse)
        self._recovered = unsaved_path(plan.record.id).is_file()
        if self._recovered:
            runs = store_unsaved(plan.store, plan.record, self._token)
            self._log.warning(f"Stored the results that were kept in a file: {runs:,} runs.")

    def _take_over(self, reuse: Reuse) -> None:
        plan, names = self._plan, self._plan.record.evaluators.keys()
        runs = succeeded = scores = labels = 0
        for batch in reuse.batches(plan.store, plan.record):
            if self.stop.abandoned.done():
                return
            plan.store.write([replace(batch, token=self._token)])
            runs += len(batch.runs)
            succeeded += sum(run.error is None for run in batch.runs)
            rows = (row for row in batch.evaluations if row.evaluator in names)
            scores += len({(row.ordinal, row.repetition, row.evaluator) for row in rows})
            others = (row for row in batch.evaluations if row.evaluator not in names)
            labels += sum(row.has_answer for row in others)
        self._log.warning(reuse.notice(plan.record, runs, scores, succeeded * len(names) - scores))
        if left := _count_labels(reuse.store, reuse.record) - labels:
            self._log.warning(
                f"Of people's labels, {labels:,} came along and {left:,} stayed with the earlier "
                f"experiment, {reuse.record.id}. A label comes only with its run, and only if the "
                "example's input and expected value are unchanged."
            )

    async def read_jobs(self) -> bool:
        """Queue a page of jobs, while the next is read. `False` when there is none."""
        read = self._worker.background.run
        page = await (self._coming or read(next, self._pages, None))
        if page:
            self._coming = read(next, self._pages, None)
            self.jobs += page.jobs
            self.position += page.idle
            self._plan.stats.done += page.idle
            self._unfinished += len(page.jobs)
        return page is not None

    def stop_reading(self) -> None:
        if self._coming:
            self._coming.cancel()

    def take_job(self) -> Job:
        self.position += 1
        self.in_flight += 1
        return self.jobs.popleft()

    async def run(self, job: Job) -> None:
        try:
            is_done = await self._worker.run(job)
        finally:
            self.in_flight -= 1
        self._unfinished -= is_done
        if is_done and self._is_first:
            self._is_first = False
            await self._worker.background.run(self._note_state)

    def _note_state(self) -> None:
        with self._rescoring.lock:
            self._rescoring.lease.note_state()

    async def summarise(self) -> None:
        plan, worker = self._plan, self._worker
        if self._unfinished:
            return
        if plan.summary_evaluators:
            await worker.writer.committed()
            if self.stop.reason in ("interrupt", "error"):
                return
            runs = sum(await worker.background.run(plan.store.count_runs, plan.record.id))
            self._totals = await compute_totals(plan, runs, self._local, worker.warnings, self.stop)
        self._finished = not plan.summary_evaluators or self.stop.reason != "interrupt"

    def close(self) -> None:
        """Store how the experiment ended, once the writer is closed. Blocks."""
        plan, writer = self._plan, self._worker.writer
        failure, path = writer.failure, unsaved_path(plan.record.id)
        for name, calls in self._rescoring.close().items():
            plan.stats.never_scored.append(name)
            self._log.error(
                f"The evaluator {name!r} scored 0 of {calls:,} runs, so its earlier scores stand. "
                "Mend it, and score again."
            )
        try:
            plan.stats.final_record = self._rescoring.lease.release(
                finished=self._finished and not failure,
                reason=self.stop.reason,
                totals=self._final_totals(),
            )
            if failure and not plan.store.experiments(plan.record.id):
                path.unlink(missing_ok=True)  # It was deleted, so nothing will resume it.
        except StoreError as error:
            failure = failure or error
        if failure:
            kept = f" The other results are kept in {path}." if path.is_file() else ""
            raise StoreError(
                f"{failure} The experiment {plan.record.id} was stopped. The store had confirmed "
                f"{writer.stored_runs[plan.record.id]:,} of the {plan.stats.tasks:,} runs made "
                f"now.{kept} Once the store works again, resume_experiment does the rest."
            ) from failure

    def _final_totals(self) -> dict[str, Total]:
        plan, stats, recovered = self._plan, self._plan.stats, self._recovered
        scored_by = plan.record.evaluators.keys() if recovered else stats.scored_by
        kept = plan.totals_after(
            new_outputs=bool(stats.tasks) or recovered,
            scored_by=set(scored_by) - self._rescoring.waiting.keys(),
        )
        redone = {total.evaluator for total in self._totals.values()}
        kept = {name: total for name, total in kept.items() if total.evaluator not in redone}
        if stale := [name for name, total in kept.items() if total.is_stale]:
            what, names = "outputs" if stats.tasks else "runs", ", ".join(map(repr, stale))
            self._log.warning(f"The {what} changed, so {names} must be computed again.")
        return kept | self._totals


def _count_labels(store: Store, record: ExperimentRecord) -> int:
    metrics = (each for each in store.metrics(record.id) if each.evaluator not in record.evaluators)
    names = {each.name for each in metrics if each.kind == "HUMAN"}
    return sum(len(store.answers(record.id, name, 0, record.example_count)) for name in names)
