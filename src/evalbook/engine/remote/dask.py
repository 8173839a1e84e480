"""The workers of a Dask cluster."""

import time
from typing import Any

import distributed

from evalbook.engine.remote.pool import WorkerDied
from evalbook.engine.remote.site import NO_REQUESTS, serve_batch, try_loading
from evalbook.errors import EvalbookError, UsageError

_COUNT_WORKERS_EVERY_SECONDS = 2


class DaskPool:
    def __init__(self, executor: Any) -> None:
        self._owns_client = isinstance(executor, str)
        self._client: Any = _connect(executor) if self._owns_client else executor
        self._futures: set[Any] = set()
        self._parcel: Any = None
        self._count_workers()

    def load(self, parcel: bytes) -> None:
        # Each worker is asked, since each may have imported the user's modules at another time.
        for answer in self._client.run(try_loading, parcel, on_error="ignore").values():
            if answer:
                raise answer
        # Unlike scattered data, a task's result is made again if its worker dies.
        self._parcel = self._client.submit(bytes, parcel, pure=False)
        self.serve(NO_REQUESTS)

    def serve(self, requests: bytes) -> bytes:
        future = self._client.submit(serve_batch, self._parcel, requests, pure=False)
        self._futures.add(future)
        try:
            return bytes(future.result())
        except distributed.KilledWorker:
            raise WorkerDied("its Dask worker died each time") from None
        except (distributed.CancelledError, OSError) as error:
            raise EvalbookError(f"The Dask cluster was lost: {error!r}.") from error
        finally:
            self._futures.discard(future)
            future.release()
            if time.monotonic() > self._counted + _COUNT_WORKERS_EVERY_SECONDS:
                self._count_workers()

    def close(self) -> None:
        if self._futures:
            self._client.cancel(list(self._futures))
        if self._owns_client:
            self._client.close()

    def _count_workers(self) -> None:
        self._counted = time.monotonic()
        if self._client.status == "running":
            # One batch runs on each thread while the next is on its way.
            self.slots = 2 * max(1, sum(self._client.nthreads().values()))


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
