"""The workers of a Dask cluster, which take the driver's orders over lasting connections.

It is one of Dask's own, to a port that is already open, with the cluster's protocol, certificates
and timeouts. A client can often reach only the scheduler, which then relays the messages.

A Dask task for each call would cost several milliseconds of the scheduler's time.
"""

import asyncio
import contextlib
import importlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import distributed
from distributed.comm.core import connect

from evalbook.engine.threads import Threads, background_loop
from evalbook.engine.workers import serving
from evalbook.engine.workers.protocol import WorkerDied
from evalbook.errors import EvalbookError, UsageError

_RELAY = "evalbook_relay"
_LOST = "its connection was lost"

_SECONDS_TO_RELEASE = 1


class DaskChannel:
    """The driver's end."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    async def send(self, pickled: bytes) -> None:
        try:
            await self._comm.write(pickled)
        except OSError:
            raise WorkerDied(_LOST) from None

    async def receive(self) -> Any:
        try:
            message = await self._comm.read()
        except OSError:
            raise WorkerDied(_LOST) from None
        return pickle.loads(message)

    async def close(self, *, at_once: bool) -> None:
        self._comm.abort()


async def dial(client: Any, worker: str, token: str, *, is_direct: bool) -> DaskChannel:
    """A connection to a worker on which `expect` has run."""
    address = worker if is_direct else client.scheduler.address
    comm = await connect(address, **client.connection_args)  # type: ignore[no-untyped-call]
    if not is_direct:
        await comm.write({"op": _RELAY, "worker": worker, "reply": False})
    await comm.write({"op": token, "reply": False})
    await comm.read()  # Until the worker has answered, it has not taken the connection over.
    return DaskChannel(comm)


def relay_installer() -> Callable[[Any], None]:
    """For `run_on_scheduler`. A closure is sent by value, so the scheduler needs no evalbook."""

    def install(dask_scheduler: Any) -> None:
        async def forward(source: Any, target: Any) -> None:
            with contextlib.suppress(OSError):
                while message := await source.read():
                    await target.write(message)
            await target.close()

        async def relay(comm: Any, worker: str) -> None:
            with contextlib.suppress(OSError):
                if worker in dask_scheduler.workers:
                    other = await connect(worker, **dask_scheduler.connection_args)  # type: ignore[no-untyped-call]
                    await asyncio.gather(forward(comm, other), forward(other, comm))
            comm.abort()

        dask_scheduler.handlers[_RELAY] = relay

    return install


def expect(bundle: bytes, token: str, worker: Any) -> None:
    """Have the worker serve the one connection that names this token."""
    code = serving.load(bundle)

    async def handle(comm: Any) -> None:
        del worker.handlers[token]
        # Users' code gets a loop of its own, so that it cannot hold up the worker's heartbeat.
        end = _WorkersEnd(comm)
        threads = worker.state.nthreads
        served = asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(
                serving.serve(code, end, worker.address, threads), background_loop()
            )
        )
        reading = asyncio.create_task(end.keep_reading())
        try:
            await served
        finally:
            reading.cancel()
            comm.abort()

    worker.handlers[token] = handle


class _WorkersEnd:
    """Carries messages between the worker's loop, which has the connection, and the code's."""

    def __init__(self, comm: Any) -> None:
        self._comm, self._home = comm, asyncio.get_running_loop()
        self._received: asyncio.Queue[bytes] = asyncio.Queue()

    async def keep_reading(self) -> None:
        loop = background_loop()
        try:
            with contextlib.suppress(OSError):
                await self._comm.write(b"ready")
                while message := await self._comm.read():
                    loop.call_soon_threadsafe(self._received.put_nowait, message)
        finally:
            loop.call_soon_threadsafe(self._received.put_nowait, b"")

    async def send(self, pickled: bytes) -> None:
        asyncio.run_coroutine_threadsafe(self._comm.write(pickled), self._home)

    async def receive(self) -> Any:
        if message := await self._received.get():
            return pickle.loads(message)
        raise WorkerDied("the driver is gone")


def _by_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pickled by value, since a Dask worker that cannot unpickle a task shuts itself down."""
    module, name = function.__module__, function.__name__

    def call(*arguments: object) -> object:
        try:
            found = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            return ImportError(str(error))
        return found(*arguments)

    return call


def _with_worker(function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*arguments: object, dask_worker: Any) -> object:
        # It is listed before it has started. If a call killed it then, it would not be restarted.
        await dask_worker
        return function(*arguments, dask_worker)

    return call


def _check(answer: object) -> None:
    if isinstance(answer, ImportError):
        raise UsageError(
            f"A Dask worker cannot import evalbook: {answer}. Install this version of evalbook on "
            "every worker."
        )
    if isinstance(answer, Exception):
        raise answer


_TRY_LOADING = _by_name(serving.try_loading)
_EXPECT = _with_worker(_by_name(expect))


class DaskPool:
    shares_workers = True

    def __init__(self, executor: Any, background: Threads) -> None:
        self._owns_client = isinstance(executor, str)
        self._client: Any = _connect(executor) if self._owns_client else executor
        is_local = isinstance(self._client.cluster, distributed.LocalCluster)
        asked = self._client.direct_to_workers
        self._is_direct = is_local if asked is None else bool(asked)
        self._background, self._bundle = background, b""
        self._holds: dict[str | None, Any] = {}

    def load(self, bundle: bytes) -> None:
        self._bundle, client = bundle, self._client
        with self._reaching_scheduler():
            if not self._is_direct:
                client.run_on_scheduler(relay_installer())
            if not self.workers():
                client.wait_for_workers(1)
                self.workers()
            # Each worker is asked, since each may have imported the user's modules at another time.
            answers = client.run(_TRY_LOADING, bundle, on_error="ignore")
        for answer in answers.values():
            _check(answer)

    def workers(self) -> dict[str, int]:
        with self._reaching_scheduler():
            found = dict(self._client.nthreads())
            names: list[str | None] = [*found] or [None]
            self._holds = {name: self._holds.get(name) or self._hold(name) for name in names}
        return found

    async def connect(self, name: str) -> DaskChannel:
        token = _new_key()
        try:
            await self._background.run(self._prepare, name, token)
            return await dial(self._client, name, token, is_direct=self._is_direct)
        except OSError as error:
            raise WorkerDied(str(error)) from None

    def close(self) -> None:
        keys = [hold.key for hold in self._holds.values()]
        self._holds = {}

        async def released(dask_worker: Any) -> None:
            deadline = time.monotonic() + _SECONDS_TO_RELEASE
            while time.monotonic() < deadline and any(k in dask_worker.state.tasks for k in keys):
                await asyncio.sleep(0.01)

        # A worker that is closed during a task logs a warning. A lost one is not waited for.
        with contextlib.suppress(EvalbookError, TimeoutError), self._reaching_scheduler():
            self._client.run(released, on_error="ignore", callback_timeout=_SECONDS_TO_RELEASE)
        if self._owns_client:
            self._client.close()

    def _hold(self, name: str | None) -> Any:
        """A task that lasts as long as its future, so that Dask does not take the worker for idle.

        Without a worker's name, it makes an adaptive cluster start one.
        """
        key = _new_key()

        def hold() -> None:
            worker = distributed.get_worker()
            distributed.secede()  # type: ignore[no-untyped-call]
            task = worker.state.tasks[key]
            while task.state != "cancelled" and worker.status.name != "closed":
                time.sleep(0.02)

        return self._client.submit(hold, key=key, workers=name)

    def _prepare(self, name: str, token: str) -> None:
        with self._reaching_scheduler():
            answers = self._client.run(
                _EXPECT, self._bundle, token, workers=[name], on_error="return"
            )
        _check(answers[name])

    @contextlib.contextmanager
    def _reaching_scheduler(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise ConnectionError(f"its client is {self._client.status}")
            yield
        except (distributed.CancelledError, OSError) as error:
            raise EvalbookError(f"The Dask cluster was lost: {error}.") from error


def _new_key() -> str:
    return f"evalbook-{uuid.uuid4().hex}"


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
