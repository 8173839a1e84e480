"""The list of datasets, and each one's experiments, examples and versions."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from fastapi import Response

from evalbook.analysis.summary import Summary
from evalbook.api.datasets import dataset_row, find_version
from evalbook.datasets.curation import diff
from evalbook.records import Example, Usage
from evalbook.report.html.values import Shown
from evalbook.rows.datasets import DatasetRow, HistoryRow, Selection, VersionRow
from evalbook.rows.experiments import ExperimentRecord, without_parts
from evalbook.server.pages.example import changes_between, show_example
from evalbook.server.pages.history import history_section
from evalbook.server.pages.sorting import in_order
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.store.paging import by_position, examples_by_id

_EXPERIMENTS_PER_PAGE = 30
_EXAMPLES_PER_PAGE = 50
_MAX_METRICS = 3
_MAX_PARAMETERS = 4

router = new_router()


class Row(NamedTuple):
    record: ExperimentRecord
    summary: Summary
    variants: int
    """If it stands for a whole sweep, how many that has. Otherwise 0."""


class Edit(NamedTuple):
    kind: str
    example: Example
    fields: dict[str, tuple[Shown, Shown]]
    """Before and after, of those that changed."""


@router.get("/")
def datasets(visit: Visiting) -> Response:
    store, rows = visit.store, visit.store.datasets()
    pager = visit.pager(_EXAMPLES_PER_PAGE).of(len(rows))
    activity = store.count_experiments()
    rows.sort(key=lambda row: -max(row.updated_at, activity.get(row.id, (0, 0))[1]))
    columns: dict[str, Callable[[DatasetRow], object]] = {
        "name": lambda row: row.name.casefold(),
        "experiments": lambda row: activity.get(row.id, (0, None))[0],
        "latest": lambda row: activity.get(row.id, (0, None))[1],
    }
    listed = [
        (row, {each.id: each for each in store.versions(row.id)}, activity.get(row.id, (0, None)))
        for row in in_order(visit, rows, columns)[pager.start :][: pager.size]
    ]
    return visit.show("datasets", listed=listed, pager=pager)


@router.get("/datasets/{reference}")
def experiments(visit: Visiting, reference: str) -> Response:
    dataset = dataset_row(visit.request.app.state.client, reference)
    records = without_parts(visit.store.experiments(dataset_id=dataset.id))
    phrase = visit.phrase("q")
    matching = [each for each in records if _matches(each, phrase or "")]
    ordered = in_order(visit, matching, _experiment_columns(visit))
    # Somebody who filters, or sorts by a figure, wants to see the variants.
    is_folded = not phrase and (visit.text("sort") or "started").endswith("started")
    rows = _folded(ordered) if is_folded else [(each, 0) for each in ordered]
    pager = visit.pager(_EXPERIMENTS_PER_PAGE).of(len(rows))
    listed = [
        Row(record, visit.cache.summary(record, None), variants)
        for record, variants in rows[pager.start :][: pager.size]
    ]
    visit.watched = sorted((each.record for each in listed), key=lambda each: -each.created_at)
    single = [each for each in listed if not each.variants]
    metrics = [
        (name, metric.direction)
        for each in single
        for name, metric in each.summary.metrics.items()
        if metric.mean is not None
    ]
    names = Counter(name for name, _ in metrics).most_common(_MAX_METRICS)
    params = Counter(name for each in single for name in each.record.params)
    shown = {
        "directions": {name: dict(metrics)[name] for name, _ in names},
        "params": {
            name: [each.record.params[name] for each in single if name in each.record.params]
            for name, _ in params.most_common(_MAX_PARAMETERS)
        },
        "sweeps": {e.record.sweep.id: e.record.sweep.name for e in single if e.record.sweep},
        "costs": [0 if each.variants else _cost(each.summary) for each in listed],
        "tag_history": visit.store.tag_history(dataset.id),
    }
    shown |= history_section(visit, dataset, records)
    return _show(visit, "dataset", dataset, records=records, listed=listed, pager=pager, **shown)


@router.get("/datasets/{reference}/examples")
def examples(visit: Visiting, reference: str) -> Response:
    client = visit.request.app.state.client
    dataset = dataset_row(client, reference)
    version = find_version(client, dataset, visit.text("version"))
    if visit.text("id"):
        return show_example(visit, dataset, version)
    pager = visit.pager(_EXAMPLES_PER_PAGE)
    rows, total = visit.store.find_examples(version, visit.phrase("q"), pager.start, pager.size)
    listed = [row.to_example() for row in rows]
    return _show(visit, "examples", dataset, version=version, listed=listed, pager=pager.of(total))


@router.get("/datasets/{reference}/versions")
def versions(visit: Visiting, reference: str) -> Response:
    client, store = visit.request.app.state.client, visit.store
    dataset = dataset_row(client, reference)
    new = find_version(client, dataset, visit.text("to"))
    history = store.history(dataset.id)
    before = _predecessors(store.versions(dataset.id), history)
    old = find_version(client, dataset, visit.text("from") or before.get(new.id, new).id)
    moved: dict[str, list[str]] = {}
    if old.id != new.id:
        sides = (by_position(store.outlines, Selection(dataset.id, each.id)) for each in (old, new))
        found = diff(*sides)
        moved = {"changed": found.changed, "added": found.added, "removed": found.removed}
    kinds = [(kind, each) for kind, ids in moved.items() for each in ids]
    pager = visit.pager(_EXAMPLES_PER_PAGE).of(len(kinds))
    edits = _edits(visit, old, new, kinds[pager.start :][: pager.size])
    shown = {"old": old, "new": new, "before": before, "moved": moved, "edits": edits}
    return _show(visit, "versions", dataset, pager=pager, history=history, **shown)


def _experiment_columns(visit: Visit) -> dict[str, Callable[[ExperimentRecord], object]]:
    def mean(record: ExperimentRecord) -> float | None:
        metric = visit.cache.summary(record, None).metrics.get(visit.text("on") or "")
        return metric.mean if metric else None

    return {
        "name": lambda record: record.name.casefold(),
        "score": mean,
        "failed": lambda record: visit.cache.summary(record, None).failed,
        "cost": lambda record: _cost(visit.cache.summary(record, None)),
        "started": lambda record: record.created_at,
    }


def _cost(summary: Summary) -> float | None:
    return (summary.task_usage + (summary.evaluator_usage or Usage())).cost


def _predecessors(versions: list[VersionRow], history: list[HistoryRow]) -> dict[str, VersionRow]:
    """What each version is compared with. The current one may be a return to an older one."""
    before = {new.id: old for new, old in pairwise(versions)}
    known = {each.id: each for each in versions}
    # Each was made from what was current when it first appeared.
    for step in [*history, *history[:1]]:
        old, new = known[step.old_version_id], known[step.new_version_id]
        if old.number < new.number or step is history[0]:
            before[new.id] = old
    return before


def _show(visit: Visit, template: str, dataset: DatasetRow, **context: Any) -> Response:
    known = {each.id: each for each in visit.store.versions(dataset.id)}
    return visit.show(template, dataset=dataset, versions=known, **context)


def _matches(record: ExperimentRecord, phrase: str) -> bool:
    facts = [record.id, record.name, *(f"@{tag}" for tag in record.tags)]
    facts += (f"{name}={value}" for name, value in record.params.items())
    if record.git:
        facts += filter(None, (record.git.commit, record.git.branch))
    if record.sweep:
        facts.append(record.sweep.id)
    text = " ".join(facts).casefold()
    return all(word in text for word in phrase.casefold().split())


def _folded(records: list[ExperimentRecord]) -> list[tuple[ExperimentRecord, int]]:
    """Each sweep as its first variant, with their number. One that holds a tag is listed too."""
    sizes = Counter(each.sweep.id for each in records if each.sweep)
    rows = []
    for each in records:
        if each.sweep and (size := sizes.pop(each.sweep.id, 0)):
            rows.append((each, size))
        if each.tags or not each.sweep:
            rows.append((each, 0))
    return rows


def _edits(
    visit: Visit, old: VersionRow, new: VersionRow, kinds: list[tuple[str, str]]
) -> list[Edit]:
    ids = [example_id for _, example_id in kinds]
    before, after = (
        examples_by_id(visit.store, Selection(each.dataset_id, each.id), ids) for each in (old, new)
    )
    edits = []
    for kind, example_id in kinds:
        rows = [side[example_id] for side in (before, after) if example_id in side]
        edits.append(Edit(kind, rows[-1].to_example(), changes_between(rows[0], rows[-1])))
    return edits
