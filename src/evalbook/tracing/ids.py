"""Trace and span ids."""

import os
import random
import time

# Not the shared generator: a task that seeds that one would make ids repeat.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_span_id() -> str:
    return f"{_random.getrandbits(64) or 1:016x}"


def new_trace_id() -> str:
    """Rises with time, which keeps the store's index cheap. Samplers read the random half."""
    return f"{time.time_ns():016x}{_random.getrandbits(64):016x}"
