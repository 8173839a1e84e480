"""Carries out plans: keeps `concurrency` jobs in flight until they run out or a stop comes."""

import _thread
import asyncio
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, TypeVar

from evalbook.engine.attempts import Worker
from evalbook.engine.executor import CLEANUP_SECONDS, LocalExecutor
from evalbook.engine.interrupts import GRACE_SECONDS, Stop, ending_for, listening
from evalbook.engine.jobs import Job, job_pages
from evalbook.engine.limits import Budget, RateLimiter, SharedLimits
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan
from evalbook.engine.rescoring import Rescoring
from evalbook.engine.runner import Runner
from evalbook.engine.threads import CallersThread, Threads, background_loop
from evalbook.engine.warnings import RunWarnings
from evalbook.engine.workers.protocol import WorkerPool
from evalbook.engine.workers.remote import RemoteExecutor
from evalbook.engine.workers.starting import start_pool
from evalbook.engine.writer import Writer
from evalbook.errors import StoreError
from evalbook.store import liveness
from evalbook.tracing.capture import connect
from evalbook.tracing.harness import IN_HARNESS

_POSITION = attrgetter("position")

Returned = TypeVar("Returned")

_awaiter: ContextVar[Stop | None] = ContextVar("awaiter", default=None)
"""Set on the thread on which `awaited` calls a function."""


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
        pool: WorkerPool | None,
    ) -> None:
        plans, self._options = [each.plan for each in rescorings], options
        self._stop, self._background = stop, background
        self._in_flight: dict[int, asyncio.Task[None]] = {}
        self._limits = SharedLimits(options)
        self._has_state = any(plan.task.has_state for plan in plans if plan.task)
        ids, self._is_on_trial = [plan.record.id for plan in plans], plans[0].is_on_trial
        limiters = {id: RateLimiter(self._limits, stop.child(id)) for id in ids}
        tracer = connect(options.tracer_provider, set_global=options.set_global_tracer_provider)
        warnings = RunWarnings(options.log, names_experiments=len(plans) > 1)
        self._budget = Budget(options, warnings, stop)
        self._writer = Writer(plans[0].store, ids, rescorings[0].lease.owner.token, stop)
        self._remote = pool and RemoteExecutor(
            pool, background, limiters, stop, options, self._has_state
        )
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
            cancelled = [task for task in (work, *self._in_flight.values()) if task.cancel()]
            for runner in self._runners:
                runner.stop_reading()
            try:
                await self._background.run(self._close)
            finally:
                if self._remote:
                    await self._remote.close()
                elif cancelled and self._has_state:
                    await asyncio.wait(cancelled, timeout=CLEANUP_SECONDS)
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
        runners, loop, numbers = list(self._runners), asyncio.get_running_loop(), itertools.count()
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
                number = next(numbers)  # Not id(job), which would call every audit hook.
                # A task for each job gives each run context variables of its own.
                running = self._run_job(runner, runner.take_job(), number)
                self._in_flight[number] = loop.create_task(running)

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

    async def _run_job(self, runner: Runner, job: Job, number: int) -> None:
        try:
            await runner.run(job)
        except Exception as error:
            self._stop.request("error", error)
        finally:
            del self._in_flight[number]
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


def run_plans(plans: Sequence[Plan], options: Options) -> None:
    """Blocks until the plans are carried out. An interruption raises, once results are stored."""
    stop = _awaiter.get()
    if stop is None:
        _run_on_own_loop(plans, options)
        return
    if not stop.interrupts:
        running = _outcome(plans, options, stop, Threads(options.concurrency))
        if error := asyncio.run_coroutine_threadsafe(running, stop.loop).result():
            raise error
    if stop.interrupts:
        raise asyncio.CancelledError


async def awaited(function: Callable[[], Returned]) -> Returned:
    """Call a blocking function on a thread, and run its plans on this loop.

    A cancellation is an interruption.
    """
    stop, thread = Stop(asyncio.get_running_loop()), Threads()
    received: list[int] = []
    errors: list[BaseException] = []

    def on_signal(number: int) -> None:
        received.append(number)
        stop.request("interrupt")

    def call() -> Any:
        _awaiter.set(stop)
        try:
            return function()
        except BaseException as error:
            errors.append(error)

    with listening(on_signal, only_unhandled=True):
        calling: asyncio.Future[Returned] = thread.run(call)
        thread.close()
        while not calling.done():
            try:
                await asyncio.wait([calling])
            except asyncio.CancelledError as cancellation:
                errors.insert(0, cancellation)
                stop.request("interrupt")
    _raise_ending(received, errors[0] if errors else None)
    return calling.result()


def _run_on_own_loop(plans: Sequence[Plan], options: Options) -> None:
    """A loop that already runs on this thread, as in a notebook, is then no obstacle."""
    loop = background_loop()
    stop, caller = Stop(loop), CallersThread()
    alone = options.concurrency == 1 and options.timeout is None
    received: list[int] = []

    def on_signal(number: int) -> None:
        received.append(number)
        stop.request("interrupt")
        if len(received) > 1 and caller.is_working:
            raise KeyboardInterrupt  # The only way out of a call on this thread.

    async def run_then_release() -> BaseException | None:
        threads = caller if alone else Threads(options.concurrency)
        error = await _outcome(plans, options, stop, threads)
        if received and caller.is_working:
            _signal_main_thread(received[0])
        caller.close()
        return error

    with listening(on_signal, only_unhandled=False):
        outcome = asyncio.run_coroutine_threadsafe(run_then_release(), loop)
        try:
            caller.serve()
        except BaseException:  # From another signal's handler, such as a test's time limit.
            stop.request("interrupt")
            stop.request("interrupt")
            if not received:
                raise
        finally:
            error = outcome.result()
    _raise_ending(received, error)


async def _outcome(
    plans: Sequence[Plan], options: Options, stop: Stop, threads: Threads
) -> BaseException | None:
    """Returns the error, since a KeyboardInterrupt raised in a task would end the loop."""
    _awaiter.set(None)  # A task may run an experiment of its own.
    IN_HARNESS.set(False)
    try:
        await carry_out(plans, options, stop, threads)
    except BaseException as error:
        return error
    return None


def _raise_ending(received: list[int], error: BaseException | None) -> None:
    if received and not isinstance(error, Exception):
        raise ending_for(received[0]) from None
    if error:
        raise error


def _signal_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # Unlike interrupt_main, this ends a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main()
