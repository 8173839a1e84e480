"""Gives a new experiment the runs and scores of an earlier one that still hold."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from evalbook.binding.steps import Step
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import HARNESS, TASK, Batch, EvaluationRow, RunRow, Spending
from evalbook.store.paging import by_position, chunks, examples_by_id, run_pages, whole_runs
from evalbook.store.protocol import RunQuery, Store
from evalbook.tracing.spans import new_trace_id
from evalbook.values import encode

_RUNS_PER_BATCH = 100

# What of an example each name shows. The other names belong to the run.
_SHOWN: dict[tuple[str, ...], Callable[[ExampleRow], str]] = {
    ("input", "trace"): lambda example: example.input,
    ("expected", "reference", "dataset_output"): lambda example: example.output,
    ("metadata",): lambda example: example.metadata,
    ("dataset_row",): lambda example: encode(example.dataset_row()),
    ("example",): lambda example: example.digest,
}


@dataclass(frozen=True, slots=True)
class Reuse:
    store: Store
    record: ExperimentRecord
    """The earlier experiment."""
    task: Step | None
    """`None` when only scoring: then failures are taken over too."""
    evaluators: Sequence[Step]
    """Those whose code is unchanged."""

    def batches(self, store: Store, record: ExperimentRecord) -> Iterator[Batch]:
        """The rows for the new experiment `record`, whose examples are in `store`."""
        outlines = by_position(store.outlines, record.selection)
        ordinals = {outline.id: ordinal for ordinal, outline in enumerate(outlines)}
        query = RunQuery(self.record.id, failed=False if self.task else None)
        for page in run_pages(self.store, query):
            kept = (run for run in page if run.repetition <= record.repetitions)
            for runs in chunks(
                (run for run in kept if run.example_id in ordinals), _RUNS_PER_BATCH
            ):
                examples = examples_by_id(store, record.selection, (run.example_id for run in runs))
                yield self._batch(record, runs, examples, ordinals)

    def notice(self, record: ExperimentRecord, runs: int, scores: int, due: int) -> str:
        rest = f"{record.planned_runs - runs:,} {'to run' if self.task else 'missing'}"
        scoring = f" Of their scores, {scores:,} reused, {due:,} to make." if scores or due else ""
        return (
            f"Runs of {self.record.name!r}: {runs:,} reused, {rest}.{scoring} Unlike code, files "
            "and environment variables, what lies behind a URL is not seen."
        )

    def _task_reads(self) -> Collection[str]:
        if self.task:
            return _asked_for(self.task)
        if (reads := self.record.task.reads) is not None:
            return ["input", *reads]
        # An earlier release did not record them. A task seldom reads the expected value.
        return ["input"] if self.record.imported else ["input", "metadata"]

    def _batch(
        self,
        record: ExperimentRecord,
        runs: list[RunRow],
        examples: dict[str, ExampleRow],
        ordinals: dict[str, int],
    ) -> Batch:
        batch, reads = Batch(record.id), self._task_reads()
        # A trace is copied under a new id, so that either experiment can be changed or deleted.
        traces: dict[str, tuple[str, set[str | None]]] = {}
        for old, run, evaluations in whole_runs(self.store, self.record, runs, by_person=True):
            new, ordinal = examples[run.example_id], ordinals[run.example_id]
            if not _looks_the_same(reads, old, new):
                continue
            rows = self._still_valid(record, evaluations, old, new)
            steps = {TASK, HARNESS, None, *(row.evaluator for row in rows)}
            trace_id, _ = traces.setdefault(run.trace_id, (new_trace_id(), steps))
            batch.runs.append(
                run._replace(
                    experiment_id=record.id,
                    ordinal=ordinal,
                    trace_id=trace_id,
                    paid=0.0,
                    reused_from=run.key.id,
                    harness_spending=run.harness_spending and _unpaid(run.harness_spending),
                )
            )
            batch.evaluations += (
                row._replace(experiment_id=record.id, ordinal=ordinal, revision=0, paid=0.0)
                for row in rows
            )
        for span in self.store.spans(list(traces)):
            trace_id, steps = traces[span.trace_id]
            if span.step in steps:
                batch.spans.append(
                    span._replace(trace_id=trace_id, experiment_id=record.id, project=None)
                )
        return batch

    def _still_valid(
        self, record: ExperimentRecord, rows: list[EvaluationRow], old: ExampleRow, new: ExampleRow
    ) -> list[EvaluationRow]:
        """An unchanged evaluator's scores of unchanged arguments, and people's labels."""
        names = {
            step.name for step in self.evaluators if _looks_the_same(_asked_for(step), old, new)
        }
        if old.pairing == new.pairing:
            labels = {row.evaluator for row in rows if row.kind == "HUMAN"}
            names |= labels - record.evaluators.keys() - self.record.evaluators.keys()
        return [row for row in rows if row.evaluator in names and row.error is None]


def _unpaid(spending: str) -> str | None:
    return Spending.from_text(spending)._replace(paid=0.0).to_text()


def _asked_for(step: Step) -> list[str]:
    return [*step.binding.positional, *step.binding.keywords.values()]


def _looks_the_same(reads: Collection[str], old: ExampleRow, new: ExampleRow) -> bool:
    return all(
        shown(old) == shown(new)
        for names, shown in _SHOWN.items()
        if any(name in reads for name in names)
    )
