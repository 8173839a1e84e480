"""A real Dask cluster on the loopback interface."""

import contextlib

import dask
from distributed import Client, LocalCluster


@contextlib.contextmanager
def local_cluster(workers, threads=1, **options):
    # The scheduler serves HTTP even with no dashboard, on every interface unless told.
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as started,
        Client(started, set_as_default=False) as client,
    ):
        yield client
