"""Tasks and evaluators, checked and ready to call."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from evalbook.binding.evaluator import Evaluator, EvaluatorLike, read_metric_name, to_evaluator
from evalbook.binding.fingerprints.parts import Parts
from evalbook.binding.signature import (
    EVALUATOR_OFFER,
    SUMMARY_OFFER,
    TASK_OFFER,
    Binding,
    Offer,
    bind,
    is_async,
    name_of,
    require_keywords,
)
from evalbook.binding.simulated import Simulated
from evalbook.errors import UsageError
from evalbook.rows.results import TASK
from evalbook.values import Json

# mypy takes a list or dict of unlike functions for one of `object`, hence the two with `Any`.
Evaluators: TypeAlias = (
    Iterable[EvaluatorLike]
    | Mapping[str, EvaluatorLike]
    | list[Any]
    | dict[str, Any]
    | EvaluatorLike
    | None
)


@dataclass(frozen=True, slots=True)
class Step:
    """One function that the engine calls."""

    key: str
    """`TASK`, or the evaluator's name."""
    name: str
    function: Callable[..., Any]
    binding: Binding
    is_async: bool
    evaluator: Evaluator | None = None
    location: str | None = None
    """`FILE.py:NAME`, when the command line loaded it."""
    inputs: Parts = field(default_factory=dict, compare=False)
    """The files and variables that its successful calls have read so far."""

    @property
    def simulation(self) -> Simulated | None:
        function = self.function.func if type(self.function) is functools.partial else self.function
        return function if isinstance(function, Simulated) else None

    @property
    def has_state(self) -> bool:
        """Then a call that is given up on may have something to clean up."""
        return bool(self.simulation and self.simulation.setup)

    @property
    def title(self) -> str:
        return f"{'task' if self.key == TASK else 'evaluator'} {self.name!r}"


@dataclass(frozen=True, slots=True)
class Located:
    """A task or evaluator with the place that it was loaded from, so that a resume can find it."""

    code: Any
    location: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.code(*args, **kwargs)


def task_step(
    task: Callable[..., Any],
    params: Mapping[str, Json] | None = None,
    objects: Mapping[str, object] | None = None,
) -> Step:
    """`params` and `objects` are keyword arguments. The objects count as part of its code."""
    task, location = _unwrapped(task)
    name = name_of(task)
    require_keywords(task, name, [*(params or ()), *(objects or ())])
    task = functools.partial(task, **objects) if objects else task
    binding = bind(task, name, TASK_OFFER, params)
    step = Step(TASK, name, task, binding, is_async(task), None, location)
    if step.simulation:
        step.simulation.check_params([*(params or ()), *getattr(task, "keywords", ())])
    return step


def evaluator_steps(evaluators: Evaluators) -> list[Step]:
    return _steps(evaluators, EVALUATOR_OFFER)


def summary_steps(evaluators: Evaluators) -> list[Step]:
    return _steps(evaluators, SUMMARY_OFFER)


def _steps(evaluators: Evaluators, offer: Offer) -> list[Step]:
    steps: dict[str, Step] = {}
    for key, given in _keyed(evaluators):
        code, location = _unwrapped(given)
        evaluator = to_evaluator(code)
        name, function = (
            read_metric_name(evaluator.name if key is None else key),
            evaluator.function,
        )
        if name in steps:
            raise UsageError(
                f"Two {offer.role}s are named {name!r}. Name them with a dict: "
                '{"first": one, "second": other}.'
            )
        binding = bind(function, name, offer)
        steps[name] = Step(name, name, function, binding, is_async(function), evaluator, location)
    return list(steps.values())


def _keyed(evaluators: Evaluators) -> Iterable[tuple[str | None, Any]]:
    if evaluators is None:
        return []
    if isinstance(evaluators, Mapping):
        return evaluators.items()
    if isinstance(evaluators, Iterable) and not hasattr(evaluators, "evaluate"):
        return [(None, each) for each in evaluators]
    return [(None, evaluators)]


def _unwrapped(given: Any) -> tuple[Any, str | None]:
    return (given.code, given.location) if isinstance(given, Located) else (given, None)
