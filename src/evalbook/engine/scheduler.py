"""Carries out plans: keeps `concurrency` jobs in flight until they run out or a stop comes."""

import asyncio
import contextlib
from collections.abc import Sequence
from operator import attrgetter

from evalbook.engine.budget import Budget
from evalbook.engine.executors.loading import start_pool
from evalbook.engine.executors.local import LocalExecutor
from evalbook.engine.executors.pool import Pool
from evalbook.engine.executors.remote import RemoteExecutor
from evalbook.engine.jobs import Job, job_pages
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan
from evalbook.engine.rate_limiter import RateLimiter, SharedLimits
from evalbook.engine.rescoring import Rescoring
from evalbook.engine.runner import Runner
from evalbook.engine.runtime.stop import GRACE_SECONDS, Stop
from evalbook.engine.runtime.threads import Threads
from evalbook.engine.warnings import RunWarnings
from evalbook.engine.worker import Worker
from evalbook.engine.writer import Writer
from evalbook.errors import StoreError
from evalbook.store import liveness
from evalbook.tracing.providers import connect

_POSITION = attrgetter("position")


async def carry_out(plans: Sequence[Plan], options: Options, stop: Stop, threads: Threads) -> None:
    """Run plans of one store, with sync code on `threads`. Raises what stopped it, if anything."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(threads.close)
        background = Threads(options.concurrency + len(plans))
        stack.callback(background.close)
        for plan in plans:
            await background.run(plan.precheck)
        pool = await start_pool(plans, options, stop, background) if options.executor else None
        if pool:
            stack.push_async_callback(background.run, pool.close)
        owner = liveness.new_owner()
        stack.callback(liveness.release, owner)
        rescorings = [await background.run(Rescoring, p, owner, options.prices) for p in plans]
        await _Scheduler(rescorings, options, stop, threads, background, pool).run()


class _Scheduler:
    def __init__(
        self,
        rescorings: list[Rescoring],
        options: Options,
        stop: Stop,
        threads: Threads,
        background: Threads,
        pool: Pool | None,
    ) -> None:
        plans, self._options = [each.plan for each in rescorings], options
        self._stop, self._background = stop, background
        self._in_flight: dict[int, asyncio.Task[None]] = {}
        self._limits = SharedLimits(options)
        ids, self._is_on_trial = [plan.record.id for plan in plans], plans[0].is_on_trial
        limiters = {id: RateLimiter(self._limits, stop.child(id)) for id in ids}
        tracer = connect(options.tracer_provider, set_global=options.set_global_tracer_provider)
        warnings = RunWarnings(options.log, names_experiments=len(plans) > 1)
        self._budget = Budget(options, warnings, stop)
        self._writer = Writer(plans[0].store, ids, rescorings[0].lease.owner.token, stop)
        self._remote = pool and RemoteExecutor(pool, background, limiters, stop, options)
        self._runners = []
        for rescoring, pages in zip(rescorings, job_pages(plans), strict=True):
            limiter = limiters[rescoring.plan.record.id]
            on_span = None if options.use_batch_span_processor else self._writer.put_span
            local = LocalExecutor(threads, options.timeout, on_span, limiter.may_go_on)
            worker = Worker(
                rescoring.plan,
                rescoring,
                options,
                self._remote or local,
                limiter,
                self._budget,
                warnings,
                self._writer,
                tracer,
                background,
            )
            self._runners.append(Runner(worker, pages, local))

    async def run(self) -> None:
        stop = self._stop
        work = asyncio.create_task(self._work())
        try:
            await asyncio.wait([work, stop.requested], return_when="FIRST_COMPLETED")
            if stop.reason == "interrupt" and self._in_flight:
                self._options.log.warning(
                    f"Interrupted. Runs in flight get {GRACE_SECONDS} s to finish. "
                    "Interrupt again to stop at once."
                )
            await asyncio.wait([work, stop.abandoned], return_when="FIRST_COMPLETED")
        finally:
            for task in (work, *self._in_flight.values()):
                task.cancel()
            for runner in self._runners:
                runner.stop_reading()
            try:
                await self._background.run(self._close)
            finally:
                if self._remote:
                    await self._remote.close()
        if stop.error:
            raise stop.error

    async def _work(self) -> None:
        try:
            for runner in self._runners:
                await self._background.run(runner.recover)
            await self._dispatch()
            self._limits.can_lend = False  # No run is left to take the room.
            await self._finish_jobs()
            self._budget.warn_if_blind()
            for runner in self._runners:
                await runner.summarise()
        except Exception as error:
            self._stop.request("error", error)
            await self._finish_jobs()

    async def _dispatch(self) -> None:
        runners, loop = list(self._runners), asyncio.get_running_loop()
        while runners:
            runner = self._next_in_turn(runners)
            if runner is None:
                await self._limits.vacancy()
            elif not runner.jobs:
                if not await runner.read_jobs():
                    runners.remove(runner)
            elif runner.stop.reason:
                runners.remove(runner)
            elif self._writer.is_behind():
                await self._writer.progress()
            else:
                job = runner.take_job()
                # A task for each job gives each run context variables of its own.
                self._in_flight[id(job)] = loop.create_task(self._run_job(runner, job))

    def _next_in_turn(self, runners: list[Runner]) -> Runner | None:
        """The experiment that is furthest behind, if there is room for a job."""
        busy = len(self._in_flight) - self._limits.lent
        if self._limits.was_throttled:  # Jobs that wait out a 429 leave their room to others.
            busy = sum(min(each.in_flight, each.limiter.allowed()) for each in self._runners)
            runners = [each for each in runners if each.in_flight < each.limiter.allowed()]
        room = 1 if self._is_on_trial and self._is_on_trial() else self._options.concurrency
        if busy >= room or not runners:
            return None
        return runners[0] if len(runners) == 1 else min(runners, key=_POSITION)

    async def _run_job(self, runner: Runner, job: Job) -> None:
        try:
            await runner.run(job)
        except Exception as error:
            self._stop.request("error", error)
        finally:
            del self._in_flight[id(job)]
            self._limits.vacated.set()

    async def _finish_jobs(self) -> None:
        if self._in_flight:
            await asyncio.wait(self._in_flight.values())

    def _close(self) -> None:
        self._writer.close()
        failures = []
        for runner in self._runners:
            try:
                runner.close()
            except StoreError as error:
                failures.append(error)
        if failures:
            raise failures[0]
