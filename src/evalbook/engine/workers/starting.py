"""Starts or reaches a pool of workers, and sees that they can load the users' code."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from evalbook.engine.interrupts import Stop
from evalbook.engine.options import Log, Options
from evalbook.engine.plans import Plan
from evalbook.engine.threads import Threads
from evalbook.engine.workers.bundle import Bundler, Unsendable
from evalbook.engine.workers.processes import ProcessPool
from evalbook.engine.workers.protocol import WorkerPool
from evalbook.engine.workers.serving import CannotLoad, InDoubt
from evalbook.errors import UsageError
from evalbook.store.locations import pickling_for_other_machines

_QUIET_SECONDS = 10


async def start_pool(
    plans: Sequence[Plan], options: Options, stop: Stop, threads: Threads
) -> WorkerPool:
    with pickling_for_other_machines() if options.uses_dask else contextlib.nullcontext():
        opening: asyncio.Future[Any] = threads.run(_open_pool, plans, options, stop, threads)
    either = [opening, stop.requested]
    if not (await asyncio.wait(either, timeout=_QUIET_SECONDS, return_when="FIRST_COMPLETED"))[0]:
        options.log.warning("Waiting for a worker to start and load the code.")
        await asyncio.wait(either, return_when="FIRST_COMPLETED")
    if not opening.done():
        opening.add_done_callback(_close_unused)
        raise asyncio.CancelledError
    pool: WorkerPool = opening.result()
    return pool


def _close_unused(opening: "asyncio.Future[WorkerPool]") -> None:
    if not opening.cancelled() and not opening.exception():
        opening.result().close()


def _open_pool(plans: Sequence[Plan], options: Options, stop: Stop, threads: Threads) -> WorkerPool:
    steps = {(at, step.key): step for at, plan in enumerate(plans) for step in plan.steps}
    bundler = Bundler(steps, options.timeout, options.set_global_tracer_provider)
    bundle = bundler.checked()
    pool: WorkerPool
    if not options.uses_dask:
        pool = ProcessPool(options.processes, options.concurrency, threads)
    else:
        from evalbook.engine.workers.dask import DaskPool

        pool = DaskPool(options.executor, stop)
    try:
        try:
            pool.load(bundle)
        except CannotLoad as refusal:
            _load_whole(pool, bundler, refusal, options.log)
        _warn_of_few_threads(pool, plans, options)
    except BaseException:
        pool.close()
        raise
    return pool


def _load_whole(pool: WorkerPool, bundler: Bundler, refusal: CannotLoad, log: Log) -> None:
    """Send the user's modules along, since the workers' own copies will not do."""
    try:
        pool.load(bundler.whole())
    except CannotLoad as error:
        raise UsageError(f"{error} Install on the workers what the code imports.") from None
    except Unsendable as error:
        if not isinstance(refusal, InDoubt):
            raise UsageError(f"{refusal} {error}") from None
        log.warning(f"{refusal} The workers will use their own. {error}")
        pool.load(bundler.plain())


def _warn_of_few_threads(pool: WorkerPool, plans: Sequence[Plan], options: Options) -> None:
    threads = sum(pool.workers().values())
    is_sync = any(plan.task and not plan.task.is_async for plan in plans)
    if not pool.shares_workers and threads < options.concurrency:
        options.log.warning(
            f"There is one process for each core, so {threads} calls run at a time. For tasks "
            f'that mostly wait, use no executor, or "processes={threads}".'
        )
    elif is_sync and 2 * threads < options.concurrency:
        options.log.warning(
            f"A sync task runs once on each of the cluster's threads, so {threads} run at a time "
            "unless it grows. If the task mostly waits, start the workers with more threads, or "
            "make it async."
        )
