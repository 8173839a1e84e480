"""Turns one run's attempts into rows for the writer, and into spans for the user's provider."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace
from opentelemetry.trace import Tracer

from evalbook.binding.returns import Result
from evalbook.binding.steps import Step
from evalbook.engine.calls import Attempt, Subject
from evalbook.engine.failures import Failure
from evalbook.engine.jobs import Job
from evalbook.engine.plans import Plan
from evalbook.engine.rescoring import Outcome, Waiting
from evalbook.engine.writer import Writer
from evalbook.jsonable import encode
from evalbook.rows.results import TASK, EvaluationRow, RunRow, SpanRow, Spending, Superseded
from evalbook.tracing import built
from evalbook.tracing.ids import new_span_id, new_trace_id
from evalbook.tracing.mirror import Mirror


class RunRecorder:
    _drawn: frozenset[str] = frozenset()

    def __init__(
        self,
        plan: Plan,
        writer: Writer,
        waiting: dict[str, Waiting],
        tracer: Tracer | None,
        job: Job,
    ) -> None:
        self._plan, self._record, self.job = plan, plan.record, job
        self._writer, self._waiting, self._tracer = writer, waiting, tracer
        self.row = job.stored if job.stored and job.stored.error is None else None
        self._subject: Subject | None = None
        self._mirror: Mirror | None = None
        self._task_spans: list[SpanRow] = []
        self._set_aside: list[SpanRow] = []
        self._ended: list[SpanRow] = []
        self._evaluations: list[EvaluationRow] = []

    def load_task_spans(self) -> None:
        """Of a stored run. Each job reads its own, since a page of traces has no bound in size."""
        assert self.row
        spans = self._plan.store.spans([self.row.trace_id])
        self._task_spans = [span for span in spans if span.step in (TASK, None)]

    def begin(self, steps: Sequence[Step], anew: bool) -> tuple[Sequence[Step], Subject, str]:
        """The arguments of `Executor.perform` for the next of these steps.

        With `anew`, nothing is replayed.
        """
        subject = self._subject = self._subject or self._new_subject()
        if subject.cache and (anew or self._drawn):
            cache = subject.cache._replace(is_retry=anew)
            subject = replace(subject, cache=cache, drawn=self._drawn)
        if self._mirror is None:
            return steps, subject, new_span_id()
        # An SDK span is timed from its creation, so it is opened for one call at a time.
        role = "Task" if steps[0].key == TASK else "Evaluation"
        return steps[:1], subject, self._mirror.start(f"{role}: {steps[0].name}")

    def set_aside(self, step: Step, attempt: Attempt) -> None:
        """Keep a failed attempt that was retried, as spans only."""
        self._set_aside += built.overlaid([self._call_span(step, attempt)], attempt.spans)
        self._reflect(step, attempt)

    def keep(self, step: Step, attempt: Attempt, spending: Spending) -> None:
        """Store a step's last attempt."""
        job, writer, spans, superseded = self.job, self._writer, attempt.spans, None
        if attempt.cache_use:
            self._drawn = frozenset(attempt.cache_use.places)
        if self._set_aside:
            spans, self._set_aside = self._set_aside + spans, []
        if job.stored and (step.key == TASK or step.key in job.scored_by):
            superseded = Superseded(job.ordinal, job.repetition, job.stored.trace_id, step.key)
        if step.key == TASK:
            if job.stored:  # What the failed run had spent is not undone by making it again.
                spending = spending.plus(job.stored.spending)
            self.row, self._task_spans = self._run_row(attempt, spending), spans
            writer.put(self._record.id, self.row, (), spans, superseded, attempt.attachments)
            self._subject = None
        else:
            if attempt.results and attempt.results[0].name:  # One of several has a name too.
                self._require_free_names(step, attempt)
            rows = self._evaluation_rows(step, attempt, spending)
            if step.key in self._waiting:
                self._waiting[step.key].add(Outcome(rows, spans, superseded))
            else:
                writer.put(self._record.id, None, rows, spans, superseded)
            self._evaluations += rows
        if self._mirror:
            self._reflect(step, attempt)

    def close(self) -> Iterable[str]:
        """Returns the ids of the experiments that should stop after this run."""
        plan, run = self._plan, self.row
        assert run
        for row in self._evaluations:
            if row.score is not None:
                plan.stats.add_score(row.name, row.score)
        if self._mirror and run is not self.job.stored:
            self._mirror.end(built.run_span(self._record, self.job.example, run, self._ended))
        return plan.to_stop(run, self._evaluations) if plan.to_stop else ()

    def _new_subject(self) -> Subject:
        job, run, tracer = self.job, self.row, self._tracer
        if tracer and not self._mirror and (run is None or run.root_span_id):
            self._mirror = Mirror(tracer, run)
        about, cache = (self._record.id, job.example, job.repetition), self._plan.cache
        if run:
            ids = run.trace_id, run.root_span_id
            spans = self._trace(run) if self._plan.needs_trace else ()
            return Subject(*about, *ids, cache, run.output, spans)
        if self._mirror:
            return Subject(*about, self._mirror.trace_id, self._mirror.root_span_id, cache)
        return Subject(*about, new_trace_id(), new_span_id(), cache)

    def _trace(self, run: RunRow) -> tuple[SpanRow, ...]:
        task = [built.task_span(self._record, self.job.example, run)] if run.span_id else []
        return tuple(built.in_tree_order(built.overlaid(task, self._task_spans)))

    def _run_row(self, attempt: Attempt, spending: Spending) -> RunRow:
        job, subject, failure = self.job, self._subject, attempt.failure
        ids = subject or self.row
        assert ids
        return RunRow(
            self._record.id,
            job.ordinal,
            job.repetition,
            job.example.id,
            ids.trace_id,
            attempt.start_time,
            attempt.end_time,
            *spending,
            ids.root_span_id,
            attempt.span_id,
            None,
            str(failure) if failure else None,
            failure.traceback if failure else None,
            attempt.output,
            first_output_time=None if spending.cached_calls else attempt.first_output_time,
        )

    def _evaluation_rows(
        self, step: Step, attempt: Attempt, spending: Spending
    ) -> list[EvaluationRow]:
        evaluator, failure = self._record.evaluators[step.name], attempt.failure
        rows = []
        for result in attempt.results or [Result()]:
            rows.append(
                EvaluationRow(
                    self._record.id,
                    self.job.ordinal,
                    self.job.repetition,
                    result.name or step.name,
                    step.name,
                    evaluator.revision,
                    evaluator.kind,
                    result.score,
                    result.label,
                    attempt.start_time,
                    attempt.end_time,
                    *spending,
                    attempt.span_id,
                    None,
                    str(failure) if failure else None,
                    result.explanation,
                    encode(result.metadata) if result.metadata else None,
                    failure.traceback if failure else None,
                )
            )
            spending = _NOTHING  # One call is counted once, on its first result.
        return rows

    def _require_free_names(self, step: Step, attempt: Attempt) -> None:
        """Fail an attempt that names a result as another evaluator's, which it would overwrite."""
        owners = self._plan.metric_owners
        for result in attempt.results or ():
            if result.name and (owner := owners.setdefault(result.name, step.name)) != step.name:
                message = f"The name {result.name!r} belongs to {owner!r}. Name the result apart."
                attempt.results, attempt.failure = None, Failure("DataError", message)

    def _call_span(self, step: Step, attempt: Attempt) -> SpanRow:
        if step.key == TASK:
            return built.task_span(self._record, self.job.example, self._run_row(attempt, _NOTHING))
        assert self.row
        rows = self._evaluation_rows(step, attempt, _NOTHING)
        return built.evaluation_span(self.job.example, self.row, rows)

    def _reflect(self, step: Step, attempt: Attempt) -> None:
        if self._mirror:
            own = [span for span in attempt.spans[-1:] if span.span_id == attempt.span_id]
            self._ended += built.overlaid([self._call_span(step, attempt)], own)
            if attempt.spans_unseen:
                self._mirror.forward(attempt.spans[: len(attempt.spans) - len(own)])
            self._mirror.end(self._ended[-1])


_NOTHING = Spending()
