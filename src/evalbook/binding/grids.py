"""Expands a sweep's grid into its variants."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

from evalbook import words
from evalbook.binding.signature import read_params
from evalbook.binding.steps import Step, task_step
from evalbook.errors import UsageError
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import ExperimentRecord
from evalbook.values import Json, canonical

MAX_VARIANTS = 1000

Grid: TypeAlias = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
Tasks: TypeAlias = Callable[..., Any] | Mapping[str, Callable[..., Any]]

_MAX_NAMED_WIDTH = 60


class Variant(NamedTuple):
    name: str
    """Such as `model=small,prompt=short`."""
    params: dict[str, Json]
    labelled: list[str]
    task: Step


class _Labelled(NamedTuple):
    label: Json
    value: object


def expand_grid(task: Tasks, grid: Grid | None, shared: dict[str, Json]) -> list[Variant]:
    """`shared` are the parameters that every variant has."""
    is_several = isinstance(task, Mapping)
    tasks = _choices("task", task) if is_several else [_Labelled(None, task)]
    settings = [{}] if grid is None and is_several else _settings(grid)
    _require_few(len(tasks) * len(settings))
    given_apart = {*shared, "task"} if is_several else {*shared}
    variants: dict[str, Variant] = {}
    for chosen, setting in itertools.product(tasks, settings):
        for name in setting.keys() & given_apart:
            raise UsageError(f"{name!r} is in the grid, and is also given apart. Keep one.")
        objects = {name: each.value for name, each in setting.items() if type(each) is _Labelled}
        plain = read_params(
            {name: setting[name] for name in setting if name not in objects}, "grid"
        )
        own = {"task": chosen.label} if is_several else {}
        labelled = [*own, *objects]
        own |= {name: plain[name] if name in plain else setting[name].label for name in setting}
        step = task_step(chosen.value, shared | plain, objects)
        name = ",".join(f"{name}={_named(value)}" for name, value in own.items()) or "defaults"
        variant = Variant(name, shared | own, labelled, step)
        if variants.setdefault(canonical(own), variant) is not variant:
            raise UsageError(f"The grid gives the variant {name} twice. Keep one.")
    return list(variants.values())


def stored_arguments(record: ExperimentRecord) -> dict[str, Json]:
    """What a resume gives the task."""
    labelled = record.sweep.labelled if record.sweep else []
    if record.sweep and (lacking := [name for name in labelled if name != "task"]):
        raise UsageError(
            f"Only the label of {lacking[0]!r} is stored with {record.name!r}. Call sweep again "
            f"with the same grid, name={record.sweep.name!r} and resume=True."
        )
    return {name: value for name, value in record.params.items() if name not in labelled}


def _settings(grid: object) -> list[Mapping[str, Any]]:
    settings: list[Any] = []
    if isinstance(grid, Mapping) and grid:
        choices = [_choices(name, values) for name, values in grid.items()]
        _require_few(math.prod(map(len, choices)))
        settings = [dict(zip(grid, each, strict=True)) for each in itertools.product(*choices)]
    elif isinstance(grid, Iterable):
        settings = list(_some(grid))
    if not settings or not all(isinstance(each, Mapping) for each in settings):
        raise UsageError(
            'grid must name what to vary, as in {"model": ["small", "large"]}, or list the '
            f"parameters of each variant. It is {words.brief(repr(grid))}."
        )
    return settings


def _choices(name: str, values: object) -> list[Any]:
    if isinstance(values, Mapping):
        labels = read_params({"labels": list(values)}, f"grid[{name!r}]")["labels"]
        choices = list(map(_Labelled, labels, values.values()))
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | Set):
        choices = list(_some(values))
    else:
        raise UsageError(
            f"The values of {name!r} must be a list or {{label: value}}, not "
            f"{words.brief(repr(values))}. Put what does not vary in params=."
        )
    if not choices:
        raise UsageError(f"{name!r} has no values, so the grid is empty.")
    return choices


def _some(values: Iterable[Any]) -> Iterator[Any]:
    """Enough to tell that there are too many."""
    return itertools.islice(values, MAX_VARIANTS + 1)


def _require_few(count: int) -> None:
    if count > MAX_VARIANTS:
        raise UsageError(
            f"The grid has {count:,} variants or more, and the limit is {MAX_VARIANTS:,}. Vary "
            "fewer parameters at a time, or list a sample of the combinations."
        )


def _named(value: Json) -> str:
    whole = value if isinstance(value, str) else canonical(value)
    shown = words.brief(whole, _MAX_NAMED_WIDTH)
    # Two long prompts may begin alike.
    return shown if shown == whole else f"{words.brief(whole, 24)}#{hash_text(whole)[:6]}"
