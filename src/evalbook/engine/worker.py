"""Takes one job through its task and its evaluators, with retries, and hands over the rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from opentelemetry.trace import Tracer

from evalbook.binding.steps import Step
from evalbook.caching.draws import CACHE_FAULT, CacheUse, reject_last
from evalbook.engine.budget import Budget
from evalbook.engine.calls import Attempt
from evalbook.engine.executors.local import CHEAP_MICROSECONDS, Executor
from evalbook.engine.failures import Failure
from evalbook.engine.jobs import Job
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan
from evalbook.engine.rate_limiter import RateLimiter, back_off
from evalbook.engine.recorder import RunRecorder
from evalbook.engine.rescoring import Rescoring
from evalbook.engine.runtime.threads import Threads
from evalbook.engine.warnings import RunWarnings
from evalbook.engine.writer import Writer
from evalbook.rows.results import TASK, RunRow, SpanRow, Spending
from evalbook.store.locations import without_secrets
from evalbook.tracing.prices import spending_of
from evalbook.tracing.usage import ModelCall, model_calls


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
                    self._keep(step, attempt, await self._account(step, attempt), run)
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
            spending = spending.plus(await self._account(step, attempt))
            if pause is not None:
                self.warnings.throttled(self.plan.record, step, pause)
            elif failure and not failure.throttled and failures < self.options.retries:
                failures += 1
                await stop.sleep(back_off(failures))
            else:
                self._keep(step, attempt, spending, run)
                return True
            starts_run, anew = step.key == TASK, failures > 0
            again = [] if stop.reason else await self._attempt([step], run, starts_run, anew)
            if not again:
                if pause is None:
                    self._keep(step, attempt, spending, run)
                return False
            run.set_aside(step, attempt)
            attempt = again[0]

    def _keep(self, step: Step, attempt: Attempt, spending: Spending, run: RunRecorder) -> None:
        run.keep(step, attempt, spending)
        failure, example_id = attempt.failure, run.job.example.id
        took = attempt.end_time - attempt.start_time
        self.plan.stats.add_call(step.key, took, failed=failure is not None)
        if failure:
            self.warnings.failed(self.plan.record, step, failure, f"on example {example_id!r}")
        elif attempt.saw_nonfinite:
            self.warnings.nonfinite(example_id)

    async def _account(self, step: Step, attempt: Attempt) -> Spending:
        # On a thread, since loading the price list would stall other runs and pass for latency.
        calls, spending = await self.background.run(self._price, attempt.spans)
        if use := attempt.cache_use:
            counts = Spending(cached_calls=use.hits, cache_misses=use.misses, cached_age=use.age)
            spending = spending.plus(counts)
            await self._tend_cache(attempt.failure, use)
        self.plan.stats.add_spending(step.key, spending, (call.model for call in calls))
        self.budget.charge(calls, spending)
        return spending

    async def _tend_cache(self, failure: Failure | None, use: CacheUse) -> None:
        if failure and not failure.throttled and self.plan.cache:
            # It may be what the call choked on, and would fail every later run of this code too.
            await reject_last(self.plan.cache, use, blocks=False)
        if use.problem:
            is_out_of_reach = use.problem.startswith(CACHE_FAULT)
            advice = _NO_PASSWORD if is_out_of_reach and self._workers_lack_password() else ""
            self.warnings.once(use.problem.partition(",")[0], use.problem + advice)

    def _workers_lack_password(self) -> bool:
        location = self.plan.cache.location if self.plan.cache else ""
        return self.options.uses_dask and without_secrets(location) != location

    def _price(self, spans: list[SpanRow]) -> tuple[list[ModelCall], Spending]:
        calls = model_calls(spans)
        return calls, spending_of(calls, self.options.prices or {})


def _was_costly(run: RunRow) -> bool:
    return bool(run.model_calls) or run.end_time - run.start_time >= CHEAP_MICROSECONDS


_NOTHING = Spending()
_NO_PASSWORD = (
    " Dask workers are not sent the store's password: set EVALBOOK_URL or PGPASSWORD on each."
)
