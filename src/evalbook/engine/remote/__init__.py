"""Runs calls in other processes. The driver keeps the scheduling, the limits and all writes."""
