"""Takes one job through its task and its evaluators, with retries, and makes its rows."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from opentelemetry.trace import Tracer

from evalbook.binding.evaluator import Result
from evalbook.binding.steps import Step
from evalbook.caching.calls import CacheUse, reject_last
from evalbook.engine.calls import Attempt, Failure, RunData
from evalbook.engine.executor import CHEAP_MICROSECONDS, Executor
from evalbook.engine.jobs import Job
from evalbook.engine.limits import Budget, RateLimiter, back_off
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan
from evalbook.engine.rescoring import Rescoring, ScoredCall, Waiting
from evalbook.engine.threads import Threads
from evalbook.engine.warnings import RunWarnings
from evalbook.engine.writer import Writer
from evalbook.rows.results import (
    HARNESS,
    TASK,
    EvaluationRow,
    RunRow,
    SpanRow,
    Spending,
    Superseded,
)
from evalbook.tracing.capture import Mirror
from evalbook.tracing.prices import spending_of
from evalbook.tracing.spans import (
    evaluation_span,
    in_tree_order,
    new_span_id,
    new_trace_id,
    overlaid,
    run_span,
    task_span,
)
from evalbook.tracing.usage import ModelCall, model_calls
from evalbook.values import encode

_NOTHING = Spending()


class RunRecorder:
    _drawn: frozenset[str] = frozenset()
    harness_spending = _NOTHING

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
        self._subject: RunData | None = None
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

    def begin(self, steps: Sequence[Step], anew: bool) -> tuple[Sequence[Step], RunData, str]:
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

    def spend_apart(self, spending: Spending) -> None:
        self.harness_spending = self.harness_spending.plus(spending)

    def set_aside(self, step: Step, attempt: Attempt) -> None:
        """Keep a failed attempt that was retried, as spans only."""
        self._set_aside += overlaid([self._call_span(step, attempt)], attempt.spans)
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
                self.spend_apart(Spending.from_text(job.stored.harness_spending))
            self.row, self._task_spans = self._run_row(attempt, spending), spans
            writer.put(self._record.id, self.row, (), spans, superseded, attempt.attachments)
            self._subject = None
        else:
            if attempt.results and attempt.results[0].name:  # One of several has a name too.
                self._require_free_names(step, attempt)
            rows = self._evaluation_rows(step, attempt, spending)
            if step.key in self._waiting:
                self._waiting[step.key].add(ScoredCall(rows, spans, superseded))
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
            self._mirror.end(run_span(self._record, self.job.example, run, self._ended))
        return plan.to_stop(run, self._evaluations) if plan.to_stop else ()

    def _new_subject(self) -> RunData:
        job, run, tracer = self.job, self.row, self._tracer
        if tracer and not self._mirror and (run is None or run.root_span_id):
            self._mirror = Mirror(tracer, run)
        about, cache = (self._record.id, job.example, job.repetition), self._plan.cache
        if run:
            ids = run.trace_id, run.root_span_id
            spans = self._trace(run) if self._plan.needs_trace else ()
            return RunData(*about, *ids, cache, run.output, spans)
        if self._mirror:
            return RunData(*about, self._mirror.trace_id, self._mirror.root_span_id, cache)
        return RunData(*about, new_trace_id(), new_span_id(), cache)

    def _trace(self, run: RunRow) -> tuple[SpanRow, ...]:
        task = [task_span(self._record, self.job.example, run)] if run.span_id else []
        own = (span for span in self._task_spans if span.step != HARNESS)
        return tuple(in_tree_order(overlaid(task, own)))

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
            0,
            None if spending.cached_calls else attempt.first_output_time,
            attempt.harness_time,
            None if self.harness_spending is _NOTHING else self.harness_spending.to_text(),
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
            return task_span(self._record, self.job.example, self._run_row(attempt, _NOTHING))
        assert self.row
        rows = self._evaluation_rows(step, attempt, _NOTHING)
        return evaluation_span(self.job.example, self.row, rows)

    def _reflect(self, step: Step, attempt: Attempt) -> None:
        if self._mirror:
            own = [span for span in attempt.spans[-1:] if span.span_id == attempt.span_id]
            self._ended += overlaid([self._call_span(step, attempt)], own)
            if attempt.spans_unseen:
                self._mirror.forward(attempt.spans[: len(attempt.spans) - len(own)])
            self._mirror.end(self._ended[-1])


@dataclass(frozen=True, slots=True)
class Worker:
    plan: Plan
    rescoring: Rescoring
    options: Options
    executor: Executor
    limiter: RateLimiter
    budget: Budget
    warnings: RunWarnings
    writer: Writer
    tracer: Tracer | None
    background: Threads

    async def run(self, job: Job) -> bool:
        """Returns whether the job was done, rather than dropped by a stop."""
        plan, writer = self.plan, self.writer
        run = RunRecorder(plan, writer, self.rescoring.waiting, self.tracer, job)
        only_scoring = run.row is not None
        if plan.task and not only_scoring and not await self._settle([plan.task], run, True):
            return False
        if run.row and run.row.error is None and job.evaluators:
            if only_scoring and plan.needs_trace:
                await self.background.run(run.load_task_spans)
            if only_scoring or (writer.stored_runs and not _was_costly(run.row)):
                is_scored = await self._settle(job.evaluators, run, only_scoring)
            else:
                is_scored = await self._score_once_stored(run)
            if not is_scored:
                return False
        for experiment_id in run.close():
            self.limiter.stop.end_sibling(experiment_id)
        plan.stats.done += 1
        self.budget.count_run()
        self.warnings.check_strays()
        return True

    async def _score_once_stored(self, run: RunRecorder) -> bool:
        """An evaluator may hold the GIL, or kill the process.

        If scoring is free, and no stop hangs on it, the next run need not wait for all this.
        """
        is_free = not self.plan.to_stop and self.plan.stats.scoring_is_free()
        with self.limiter.lending_room(if_possible=is_free) as is_lent:
            await self.writer.committed(hurry=not is_lent)
            return await self._settle(run.job.evaluators, run, False)

    async def _settle(self, steps: Sequence[Step], run: RunRecorder, starts_run: bool) -> bool:
        while steps:
            attempts = await self._attempt(steps, run, starts_run)
            if not attempts:
                return False
            for index, attempt in enumerate(attempts):
                step = steps[index]
                if attempt.failure:
                    if not await self._retry(step, attempt, run):
                        return False
                elif attempt.spans or attempt.cache_use:
                    self._keep(step, attempt, await self._account(step, attempt, run), run)
                else:
                    self._keep(step, attempt, _NOTHING, run)
                if step.key in self.rescoring.waiting:
                    await self.rescoring.accept(step.key, self.writer, self.background)
            steps, starts_run = steps[len(attempts) :], False
        return True

    async def _attempt(
        self, steps: Sequence[Step], run: RunRecorder, starts_run: bool, anew: bool = False
    ) -> list[Attempt]:
        if not await self.limiter.enter(starts_run=starts_run):
            return []
        try:
            attempts = await self.executor.perform(*run.begin(steps, anew))
        finally:
            self.limiter.leave()
        if attempts and not attempts[-1].failure:
            self.limiter.succeeded(steps[len(attempts) - 1].key)
        return attempts

    async def _retry(self, step: Step, attempt: Attempt, run: RunRecorder) -> bool:
        """Keep the attempt that stands. Returns `False` if a stop leaves the step for a resume."""
        spending, failures, refusals, since = _NOTHING, 0, 0, time.monotonic()
        stop = self.limiter.stop
        while True:
            failure, pause = attempt.failure, None
            if failure and failure.throttled:  # Before any await, so that no worker slips in.
                refusals += 1
                pause = self.limiter.throttle(step.key, failure, refusals, since)
            elif failure and failure.interrupt:
                stop.request("interrupt", KeyboardInterrupt())
                return False
            spending = spending.plus(await self._account(step, attempt, run))
            if pause is not None:
                self.warnings.throttled(self.plan.record, step, pause)
            elif failure and not failure.throttled and failures < self.options.retries:
                failures += 1
                await stop.sleep(back_off(failures))
            else:
                return self._keep(step, attempt, spending, run)
            starts_run, anew = step.key == TASK, failures > 0
            again = [] if stop.reason else await self._attempt([step], run, starts_run, anew)
            if not again:
                if pause is None:
                    self._keep(step, attempt, spending, run)
                return False
            run.set_aside(step, attempt)
            attempt = again[0]

    def _keep(self, step: Step, attempt: Attempt, spending: Spending, run: RunRecorder) -> bool:
        """Returns `False` if the harness failed, which leaves the run for a resume."""
        failure, example_id = attempt.failure, run.job.example.id
        if failure and failure.in_harness:
            stats = self.plan.stats
            stats.wasted = stats.wasted.plus(run.harness_spending).plus(spending)
            self.warnings.once(
                (HARNESS, failure.kind),
                f"The harness of the {step.title} failed on example {example_id!r}, so that run "
                "is left missing. Further errors of this kind are not shown.\n"
                f"{(failure.traceback or str(failure)).rstrip()}",
                is_error=True,
            )
            return False
        run.keep(step, attempt, spending)
        took = attempt.end_time - attempt.start_time
        self.plan.stats.add_call(step.key, took, failed=failure is not None)
        if failure:
            self.warnings.failed(self.plan.record, step, failure, f"on example {example_id!r}")
        elif attempt.saw_nonfinite:
            self.warnings.nonfinite(example_id)
        return True

    async def _account(self, step: Step, attempt: Attempt, run: RunRecorder) -> Spending:
        """Returns the step's own spending. The harness's is noted on the run."""
        own, apart = _NOTHING, _NOTHING
        if use := attempt.cache_use:
            own, apart = use.counts, use.harness_counts
            await self._tend_cache(attempt.failure, use)
        if attempt.failure and attempt.failure.in_harness:  # It wasted the system's calls too.
            attempt.spans = [span._replace(step=HARNESS) for span in attempt.spans]
            own, apart = _NOTHING, own.plus(apart)
        spans = [span for span in attempt.spans if span.step != HARNESS]
        if len(spans) < len(attempt.spans):
            others = [span for span in attempt.spans if span.step == HARNESS]
            run.spend_apart(await self._charge(HARNESS, others, apart))
        return await self._charge(step.key, spans, own)

    async def _charge(self, step: str, spans: list[SpanRow], counts: Spending) -> Spending:
        # On a thread, since loading the price list would stall other runs and pass for latency.
        calls, spending = await self.background.run(self._price, spans)
        spending = spending.plus(counts)
        self.plan.stats.add_spending(step, spending, (call.model for call in calls))
        self.budget.charge(calls, spending)
        return spending

    async def _tend_cache(self, failure: Failure | None, use: CacheUse) -> None:
        if failure and not failure.throttled and self.plan.cache:
            # It may be what the call choked on, and would fail every later run of this code too.
            await reject_last(self.plan.cache, use, blocks=False)
        if use.problem:
            self.warnings.once(use.problem.partition(",")[0], use.problem)

    def _price(self, spans: list[SpanRow]) -> tuple[list[ModelCall], Spending]:
        calls = model_calls(spans)
        return calls, spending_of(calls, self.options.prices or {})


def _was_costly(run: RunRow) -> bool:
    return bool(run.model_calls) or run.end_time - run.start_time >= CHEAP_MICROSECONDS
