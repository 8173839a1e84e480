"""Calls in other processes, here or on Dask. Scheduling and writes stay with the driver."""
