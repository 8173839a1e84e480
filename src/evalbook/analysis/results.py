"""An experiment's metrics as grids, with a row for each example and a column a repetition."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from evalbook.analysis.steadiness import Attempts
from evalbook.errors import UsageError, suggest
from evalbook.records import Run, Usage
from evalbook.rows.clock import SECOND
from evalbook.rows.experiments import BUILT_IN_METRICS, Code, EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import (
    HARNESS,
    MetricOutline,
    RunColumns,
    ScoreColumns,
    Spending,
    UsageColumns,
)
from evalbook.stats.means import is_binary
from evalbook.store.labels import label_digest
from evalbook.store.paging import read_ahead
from evalbook.store.protocol import Store

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Indices: TypeAlias = NDArray[np.intp]
Columns = TypeVar("Columns", RunColumns, UsageColumns, ScoreColumns)

_RUNS_PER_PAGE = 40_000

SUCCEEDED, LATENCY, COST = BUILT_IN_METRICS
FIRST_OUTPUT = "task_first_output"
"""Unlike the other three, this name is free for an evaluator, which then comes first."""


@dataclass(frozen=True, slots=True)
class RunGrid:
    present: Flags
    failed: Flags
    latency: Floats
    """Seconds, or NaN."""
    model_calls: Floats
    input_tokens: Floats
    output_tokens: Floats
    cost: Floats
    """NaN where it is unknown, as is `paid`."""
    paid: Floats
    reused: Flags
    cached_calls: Floats
    cache_misses: Floats
    """Known only for a run with a cached call."""
    cached_age: Floats
    """Seconds."""
    first_output: Floats
    """Seconds until a stream's first piece, or NaN."""

    @property
    def succeeded(self) -> Flags:
        return self.present & ~self.failed

    def take(self, rows: Indices | slice) -> "RunGrid":
        return RunGrid(*(getattr(self, name)[rows] for name in self.__slots__))


@dataclass(frozen=True, slots=True)
class ScoreGrid:
    """One metric. A run is in at most one of the four states."""

    evaluator: EvaluatorRecord
    scored: Flags
    failed: Flags
    errored: Flags
    skipped: Flags
    score: Floats
    label: NDArray[np.object_]
    by_people: bool = False
    """Labels that people added, which cover a sample of the runs."""
    attempts: Attempts | None = None
    """Set for a metric such as `correct^4`. The grids are then those of `correct`."""

    @property
    def reached(self) -> Flags:
        """The runs that the evaluator was called on."""
        return self.scored | self.errored | self.skipped

    @property
    def has_scores(self) -> bool:
        return not np.isnan(self.score).all()

    @property
    def gives_scores(self) -> bool:
        """False for a metric of labels alone."""
        return not self.scored.any() or self.has_scores

    def worst_score(self) -> float:
        """What a failed run counts as."""
        bounds = self.evaluator.bounds
        if self.evaluator.direction == "minimize":
            return bounds[1] if bounds else float(np.nanmax(self.score, initial=1))
        return bounds[0] if bounds else float(np.nanmin(self.score, initial=0))

    def counting_failures(self, worst: float) -> Floats:
        """The metric's values. Often the grid's own array, so it must not be changed."""
        return self.over_attempts(self.each_run(worst))

    def over_attempts(self, scores: Floats) -> Floats:
        """With `attempts`, each of an example's runs has the example's chance."""
        if self.attempts is None:
            return scores
        return np.broadcast_to(self.attempts.chances(scores)[:, None], scores.shape)

    def each_run(self, worst: float) -> Floats:
        has_any = self.failed.any() and self.gives_scores
        return np.where(self.failed, worst, self.score) if has_any else self.score

    def take(self, rows: Indices | slice) -> "ScoreGrid":
        grids = ("scored", "failed", "errored", "skipped", "score", "label")
        return replace(self, **{name: getattr(self, name)[rows] for name in grids})


@dataclass(frozen=True, slots=True)
class Results:
    record: ExperimentRecord
    runs: RunGrid
    metrics: dict[str, ScoreGrid]
    evaluator_usage: Usage
    store: Store
    outlines: Sequence[MetricOutline] = ()
    handle_on: Callable[[Run], Run] = copy.copy
    """Lets a run stand for its stored self, as the caller's own runs do."""
    reference: str | None = None
    """The file that it was read from, for a command that is suggested."""


def load_results(store: Store, record: ExperimentRecord) -> Results:
    reads: list[Callable[[], Any]] = [
        lambda: _load_runs(store, record),
        lambda: store.metrics(record.id),
    ]
    (runs, harness), outlines = read_ahead(reads, at_once=_readers(record))
    metrics: dict[str, ScoreGrid] = {}
    for evaluator, names in _names_by_evaluator(record, outlines).items():
        kind = next((each.kind for each in outlines if each.evaluator == evaluator), "CODE")
        settings = record.evaluators.get(evaluator) or EvaluatorRecord(Code(evaluator), kind)
        # An evaluator that names its results still errs and skips under its own name.
        has_own_rows = any(each.name == evaluator for each in outlines)
        grids = {}
        for name in names:
            stored = [evaluator, name] if has_own_rows and evaluator not in names else [name]
            grids[name] = _load_scores(store, record, runs, settings, stored)
        metrics |= _skipping_unnamed(grids)
    outlines += harness
    usages = (
        Usage(each.input_tokens, each.output_tokens, each.cost, paid=each.paid) for each in outlines
    )
    record = _without_outdated_totals(store, record)
    return Results(record, runs, metrics, sum(usages, Usage()), store, outlines)


def _without_outdated_totals(store: Store, record: ExperimentRecord) -> ExperimentRecord:
    """People add labels outside the engine, which drops other results when their ground changes."""
    if not any(each.reads_scores for each in record.totals.values()):
        return record
    now = label_digest(store, record)
    # A result that does not say which it read holds only while none is known to have been added.
    unrecorded = now if record.labelled_at is None else ""
    outdated = {
        name: replace(each, result=None, error=None)
        for name, each in record.totals.items()
        if each.reads_scores and now != (unrecorded if each.labels is None else each.labels)
    }
    return replace(record, totals=record.totals | outdated)


def example_means(values: Floats) -> Floats:
    """Each example's mean over the repetitions that have a value, or NaN."""
    if values.shape[-1] == 1:
        return values[..., 0].copy()
    known = ~np.isnan(values)
    counts = known.sum(axis=-1)
    means: Floats = np.where(known, values, 0).sum(axis=-1) / np.where(counts, counts, np.nan)
    return means


def _skipping_unnamed(grids: dict[str, ScoreGrid]) -> dict[str, ScoreGrid]:
    """An evaluator that gave some of its names for a run has skipped the others."""
    reached = np.logical_or.reduce([grid.reached for grid in grids.values()])
    return {
        name: replace(grid, skipped=reached & ~grid.scored & ~grid.errored)
        for name, grid in grids.items()
    }


def _names_by_evaluator(
    record: ExperimentRecord, outlines: list[MetricOutline]
) -> dict[str, list[str]]:
    names: dict[str, list[str]] = defaultdict(list, {name: [] for name in record.evaluators})
    for outline in outlines:
        found = names[outline.evaluator]
        if (outline.has_results or outline.name != outline.evaluator) and outline.name not in found:
            found.append(outline.name)
    return {evaluator: found or [evaluator] for evaluator, found in names.items()}


class _SparseGrid:
    """Takes no memory until a cell has another value than the usual one. Most never do."""

    def __init__(self, record: ExperimentRecord, usual: float | None) -> None:
        self.values: NDArray[Any] = np.broadcast_to(np.array(usual), _shape(record))

    def put(self, cells: Any, values: Any) -> None:
        if not self.values.flags.writeable:
            self.values = self.values.copy()
        self.values[cells] = values


def _load_runs(store: Store, record: ExperimentRecord) -> tuple[RunGrid, list[MetricOutline]]:
    """Also what was spent in `harness()`, if anything, as though by one more evaluator."""
    present, failed = np.zeros((2, *_shape(record)), bool)
    latency = np.full(_shape(record), np.nan)
    for cells, page in _pages(record, functools.partial(store.run_columns, record.id)):
        present[cells] = True
        failed[cells] = any(page.failed) and page.failed
        latency[cells] = np.array(page.duration, dtype=float) / SECOND
    usage, harness = _load_usage(store, record)
    return RunGrid(present, failed, latency, reused=usage.pop("reused") == 1, **usage), harness


def _load_usage(
    store: Store, record: ExperimentRecord
) -> tuple[dict[str, Floats], list[MetricOutline]]:
    usual = dict.fromkeys(UsageColumns._fields[2:-1], 0.0) | {"first_output": np.nan}
    harness = [_harness_outline([record.wasted], [None])] if record.wasted else []
    grids = {name: _SparseGrid(record, value) for name, value in usual.items()}
    for cells, page in _pages(record, functools.partial(store.usage_columns, record.id)):
        found = {name: np.array(getattr(page, name), dtype=float) for name in grids}
        found["paid"] = np.where(np.isnan(found["paid"]), found["cost"], found["paid"])
        for name in ("cached_calls", "cache_misses", "cached_age"):
            found[name] = np.nan_to_num(found[name])
        found["cached_age"] /= SECOND
        found["first_output"] /= SECOND
        for name, values in found.items():
            if not np.array_equal(values, np.full_like(values, usual[name]), equal_nan=True):
                grids[name].put(cells, values)
        if any(page.harness_spending):
            harness.append(_harness_outline(page.harness_spending, page.ordinal))
    return {name: grid.values for name, grid in grids.items()}, harness


def _harness_outline(texts: Sequence[str | None], ordinals: Sequence[int | None]) -> MetricOutline:
    spent = list(map(Spending.from_text, texts))
    total = functools.reduce(Spending.plus, spent)
    unpriced = [at for at, each in zip(ordinals, spent, strict=True) if each.cost is None]
    return MetricOutline(
        HARNESS,
        HARNESS,
        "LLM",
        False,
        total.input_tokens,
        total.output_tokens,
        sum(each.cost or 0 for each in spent),
        len(unpriced),
        min((at for at in unpriced if at is not None), default=None),
        total.spent,
        total.cached_calls or 0,
        total.cached_age,
    )


def _load_scores(
    store: Store,
    record: ExperimentRecord,
    runs: RunGrid,
    evaluator: EvaluatorRecord,
    names: list[str],
) -> ScoreGrid:
    shape = _shape(record)
    present, errored, labelled = np.zeros((3, *shape), bool)
    score, label = np.full(shape, np.nan), _SparseGrid(record, None)
    shared: dict[str | None, str | None] = {}  # One string for each label, not one for each run.
    for name in names:
        read = functools.partial(store.score_columns, record.id, name, evaluator.revision)
        for cells, page in _pages(record, read):
            present[cells], errored[cells] = True, any(page.errored) and page.errored
            score[cells] = np.array(page.score, dtype=float)
            if page.label.count(None) < len(page.label) or labelled[cells].any():
                label.put(cells, list(map(shared.setdefault, page.label, page.label)))
                labelled[cells] = [each is not None for each in page.label]

    # People label a sample, so a failed run that they did not see says nothing of their metric.
    by_people = evaluator.code.name not in record.evaluators and evaluator.kind == "HUMAN"
    failed = np.zeros(shape, bool) if by_people else runs.failed
    present &= runs.present & ~failed  # Other clients also evaluate failed runs.
    errored &= present
    scored = present & ~errored & (~np.isnan(score) | labelled)
    score[~scored] = np.nan
    if (void := labelled & ~scored).any():
        label.put(void, None)
    skipped = present & ~scored & ~errored
    return ScoreGrid(evaluator, scored, failed, errored, skipped, score, label.values, by_people)


def _shape(record: ExperimentRecord) -> tuple[int, int]:
    return record.example_count, record.repetitions


def _pages(
    record: ExperimentRecord, read: Callable[[int, int], Columns]
) -> Iterator[tuple[Any, Columns]]:
    """Each page of columns, with the cells of the grid that it fills."""
    step = max(1, _RUNS_PER_PAGE // record.repetitions)
    reads = (
        functools.partial(read, start, min(start + step, record.example_count))
        for start in range(0, record.example_count, step)
    )
    for page in read_ahead(reads, at_once=_readers(record)):
        if page.ordinal:
            yield (np.array(page.ordinal), np.array(page.repetition) - 1), page


def _readers(record: ExperimentRecord) -> int:
    """The database does most of the work, and holds no GIL for it."""
    return 3 if record.example_count * record.repetitions > _RUNS_PER_PAGE else 1


def grid_of(results: Results, name: str) -> ScoreGrid | None:
    """`None` when the experiment lacks the metric."""
    runs = results.runs
    if name == SUCCEEDED:
        settings = EvaluatorRecord(Code(name), bounds=(0, 1))
        return _built_in(settings, runs.present, runs.succeeded.astype(float))
    settings = EvaluatorRecord(Code(name), direction="minimize")
    if name == LATENCY:
        return _timed(settings, runs, runs.latency)
    if name == FIRST_OUTPUT and name not in results.metrics and name not in results.record.totals:
        return _timed(settings, runs, runs.first_output)
    if name == COST:
        return _built_in(settings, runs.present, runs.cost) if cost_is_known(runs) else None
    if attempts := _attempts_in(results, name):
        grid = results.metrics[attempts.metric]
        if not is_binary(grid.score):
            return None
        return replace(grid, evaluator=replace(grid.evaluator, bounds=(0, 1)), attempts=attempts)
    return results.metrics.get(name)


def _attempts_in(results: Results, name: str) -> Attempts | None:
    """A stored metric of that name comes first."""
    attempts, is_stored = Attempts.named(name), name in {*results.metrics, *results.record.totals}
    return attempts if attempts and not is_stored and attempts.metric in results.metrics else None


def cost_is_known(runs: RunGrid) -> bool:
    """Without a model call, the likelier cause is a client that is not traced, not a free task."""
    return bool(runs.model_calls.any()) and not np.isnan(runs.cost).any()


def never_scored(grid: ScoreGrid, runs: RunGrid) -> Flags:
    """The runs that the evaluator should have been called on, and was not."""
    return runs.succeeded & ~grid.reached & (not grid.by_people)


def default_metrics(baseline: Results, candidate: Results | None = None) -> list[str]:
    """Every evaluator of the baseline that gives scores."""
    names = []
    for name, grid in baseline.metrics.items():
        other = candidate.metrics.get(name) if candidate else None
        if grid.has_scores:
            decides = True
        elif grid.scored.any() or (other and not other.gives_scores):
            decides = False  # It gives labels alone.
        else:  # It broke or never ran, and must be missed, unless it had nothing to say.
            decides = bool(grid.errored.any() or not grid.skipped.any())
        if decides and not grid.by_people:
            names.append(name)
    return names


def require_metrics(option: str, names: Iterable[str], *sides: Results) -> None:
    """Refuse a name that no side has, or that has no scores to give."""
    own = (name for side in sides for name in side.metrics)
    known = dict.fromkeys([*own, *BUILT_IN_METRICS, FIRST_OUTPUT])
    for name in names:
        for side in sides if name not in known else ():
            if attempts := _attempts_in(side, name):
                grid, record = side.metrics[attempts.metric], side.record
                passes = grid.gives_scores and is_binary(grid.score)
                attempts.require(record.name, record.repetitions, is_binary=passes)
        if name not in known and not any(_attempts_in(side, name) for side in sides):
            raise UsageError(f"{option} names {name!r}, which is no metric. {suggest(name, known)}")
        grids = [side.metrics[name] for side in sides if name in side.metrics]
        if grids and not any(grid.gives_scores for grid in grids):
            raise UsageError(
                f"{option} names {name!r}, which gives labels and no scores. "
                "Have its evaluator return a number or a bool."
            )


def _timed(settings: EvaluatorRecord, runs: RunGrid, seconds: Floats) -> ScoreGrid:
    untimed = runs.succeeded & np.isnan(seconds)
    return replace(_built_in(settings, runs.succeeded & ~untimed, seconds), skipped=untimed)


def _built_in(settings: EvaluatorRecord, scored: Flags, values: Floats) -> ScoreGrid:
    none, labels = np.zeros_like(scored), np.full(scored.shape, None)
    return ScoreGrid(settings, scored, none, none, none, np.where(scored, values, np.nan), labels)
