"""An experiment as its template shows it: means on scales, distributions and chosen runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evalbook import words
from evalbook.analysis.groups import SliceName
from evalbook.analysis.results import Floats, Results, ScoreGrid
from evalbook.analysis.summary import Metric, Summary
from evalbook.records import Example, Usage
from evalbook.report.html.charts import Mark, Scale, Tick, extent
from evalbook.report.summary import footnotes
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunRow
from evalbook.store.paging import chunks, examples_by_id, read_in_pages, run_pages, with_evaluations
from evalbook.store.protocol import ErrorGroup, RunQuery, Store, error_kind

_MAX_BARS = 10
_MAX_SLICES = 100


class Row(NamedTuple):
    part: SliceName | None
    metric: Metric
    mark: Mark | None


class Means(NamedTuple):
    """One metric, overall and then by slice, on one scale."""

    name: str
    rows: list[Row]
    ticks: list[Tick]


class Bar(NamedTuple):
    label: str
    runs: int
    query: dict[str, object] | None
    """The parameters with which the page of runs shows just these."""


class Entry(NamedTuple):
    """A run, with all that is shown beside it."""

    run: RunRow
    example: Example
    evaluations: dict[str, EvaluationRow]


def overview(summary: Summary) -> dict[str, Any]:
    """What the template shows of a summary alone."""
    # Latency and usage have tiles of their own.
    bare = replace(
        summary, latency_p50=None, first_output_p50=None, task_usage=Usage(), evaluator_usage=None
    )
    notes = footnotes(bare)
    if (hidden := len(summary.slices) - _MAX_SLICES) > 0:
        notes.append(f"Not shown: {words.count(hidden, 'more slice')}.")
    return {
        "summary": summary,
        "means": [_means(summary, name) for name in summary.metrics],
        "notes": notes,
    }


def distributions(results: Results) -> dict[str, list[Bar]]:
    found = {name: _bars(name, grid) for name, grid in results.metrics.items()}
    return {name: bars for name, bars in found.items() if bars}


def entries(store: Store, record: ExperimentRecord, runs: Sequence[RunRow]) -> list[Entry]:
    examples = examples_by_id(store, record.selection, (run.example_id for run in runs))
    return [
        Entry(run, examples[run.example_id].to_example(), {row.name: row for row in evaluations})
        for page in chunks(runs)
        for run, evaluations in with_evaluations(store, page)
    ]


def weakest_runs(store: Store, results: Results, count: int) -> Iterator[Entry]:
    """Failed tasks first, then evaluators' errors, then by the first metric's score."""
    grids = [grid for grid in results.metrics.values() if not grid.by_people]
    keys = [~np.any([grid.errored for grid in grids], axis=0)] if grids else []
    for grid in [grid for grid in grids if grid.has_scores][:1]:
        keys.append(-grid.score if grid.evaluator.direction == "minimize" else grid.score)
    order = np.lexsort([key.ravel() for key in reversed([~results.runs.failed, *keys])])
    cells = order[results.runs.present.ravel()[order]][:count].tolist()
    record = results.record
    for runs in read_in_pages(cells, partial(runs_at, store, record), lambda run: len(run.output)):
        yield from entries(store, record, runs)


def runs_at(store: Store, record: ExperimentRecord, cells: list[int]) -> list[RunRow]:
    """The runs at these places of a flattened grid, in that order."""
    width, wanted = record.repetitions, set(cells)
    found = {
        cell: run
        for ordinals in chunks(sorted({cell // width for cell in cells}))
        for page in run_pages(store, RunQuery(record.id, ordinals))
        for run in page
        if (cell := run.ordinal * width + run.repetition - 1) in wanted
    }
    return [found[cell] for cell in cells if cell in found]


def sample_errors(store: Store, results: Results, count: int) -> list[ErrorGroup]:
    """For any store: the kinds among the first `count` errors of the task and of each metric."""
    record = results.record
    failed = run_pages(store, RunQuery(record.id, failed=True), count)
    errors: list[tuple[str | None, str]] = [(None, run.error or "") for p in failed for run in p]
    seen: set[EvaluationRow] = set()
    for grid in results.metrics.values():
        for ordinals in chunks(np.unique(np.nonzero(grid.errored)[0][:count]).tolist()):
            seen |= {row for row in store.evaluations(record.id, ordinals) if row.error}
    errors += sorted((row.name, row.error or "") for row in seen)
    kinds = Counter((metric, error_kind(error)) for metric, error in errors)
    samples = {(metric, error_kind(error)): error for metric, error in reversed(errors)}
    return [ErrorGroup(*key, runs, samples[key]) for key, runs in kinds.most_common()]


def _means(summary: Summary, name: str) -> Means:
    parts = [(None, summary), *list(summary.slices.items())[:_MAX_SLICES]]
    metrics = [(value, part.metrics[name]) for value, part in parts]
    ends = [end for _, each in metrics for end in extent(each.mean, each.interval)]
    is_share = all(0 <= end <= 1 for end in ends if end is not None)
    scale = Scale.covering([0, 1] if is_share else [0, *ends])
    rows = [Row(value, each, scale.mark(each.mean, each.interval)) for value, each in metrics]
    return Means(name, rows, scale.ticks() if any(row.mark for row in rows) else [])


def _bars(name: str, grid: ScoreGrid) -> list[Bar]:
    labels = Counter(grid.label[grid.scored].tolist())
    if grid.has_scores and (None in labels or len(labels) > _MAX_BARS):
        bars = _score_bars(name, grid.score[~np.isnan(grid.score)])
    else:
        common = labels.most_common(_MAX_BARS)
        bars = [Bar(label, runs, {"metric": name, "label": label}) for label, runs in common]
        if others := labels.total() - sum(runs for _, runs in common):
            bars.append(Bar(words.count(len(labels) - len(common), "other label"), others, None))
    if bars and (failed := int(grid.failed.sum())):
        bars.append(Bar("task failed", failed, {"status": "failed"}))
    return bars


def _score_bars(name: str, scores: Floats) -> list[Bar]:
    def bar(label: str, members: Floats) -> Bar:
        if not members.size:
            return Bar(label, 0, None)
        query = {"metric": name, "min": float(members.min()), "max": float(members.max())}
        return Bar(label, members.size, query)

    if len(distinct := np.unique(scores)) <= _MAX_BARS:
        named = zip(words.scores(*distinct), distinct, strict=True)
        return [bar(label, scores[scores == each]) for label, each in named][::-1]
    scale = Scale.covering([float(distinct[0]), float(distinct[-1])], steps=_MAX_BARS)
    edges = [tick.label for tick in scale.ticks()]
    bins = np.clip(np.floor((scores - scale.low) / scale.step + 1e-9), 0, len(edges) - 2)
    return [
        bar(f"{edges[at]} to {edges[at + 1]}", scores[bins == at])
        for at in reversed(range(len(edges) - 1))
    ]
