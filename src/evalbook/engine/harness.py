"""The block within a task that is not the system's doing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from evalbook.caching.calls import CALLER, CacheUse
from evalbook.engine.calls import HARNESS_ERROR, StepCall
from evalbook.tracing.harness import IN_HARNESS, MARK, HarnessClock
from evalbook.tracing.sections import recording


def harness() -> AbstractContextManager[None]:
    """Keep a part of a task, such as a simulated user, out of what is measured of the system.

    Its model calls count toward budgets and `evaluator_usage`, and stay out of the task's usage,
    latency, transcript and tool calls. An error in it leaves the run missing, for a resume.
    Outside a task, it does nothing.

    >>> def task(input):
    ...     with harness():
    ...         question = f"What is {input} squared?"
    ...     return len(question)
    >>> [run.output for run in run_experiment([{"input": 3}], task, progress=False).runs.values()]
    [18]
    """
    return harness_named("Harness")


@contextmanager
def harness_named(name: str) -> Iterator[None]:
    if (call := current_task()) is None:
        yield
        return
    clock = vars(call).setdefault("harness", HarnessClock())
    # A failure casts doubt on the last cached reply, but never on one that the other side got.
    use = draws.use if (draws := call.draws()) else CacheUse("")
    systems_last, use.last = use.last, []
    token = IN_HARNESS.set(True)
    try:
        with clock.running(), recording(call.span, name) as span:
            span.set_attribute(MARK, True)
            yield
        use.last = systems_last
    except Exception as error:
        vars(error)[HARNESS_ERROR] = True
        raise
    finally:
        IN_HARNESS.reset(token)


def current_task() -> StepCall | None:
    call = CALLER.get()
    return call if isinstance(call, StepCall) and not call.step.evaluator else None
