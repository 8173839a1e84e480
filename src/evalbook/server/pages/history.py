"""The part of a dataset's page that follows one series of experiments."""

from collections import Counter
from typing import NamedTuple

from evalbook.analysis.differences import Difference
from evalbook.analysis.history import History, Point
from evalbook.api.health import finished_among, series_among
from evalbook.errors import UsageError
from evalbook.report import history as wording
from evalbook.report.html.charts import Mark, Scale, Tick, extent
from evalbook.rows.datasets import DatasetRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.server.pages.visits import Visit

_MAX_CHARTS = 12
_MAX_LABELS = 8


class Dot(NamedTuple):
    point: Point
    difference: Difference
    across: float
    mark: Mark
    is_labelled: bool


class Chart(NamedTuple):
    """One metric's change from the baseline, oldest first."""

    dots: list[Dot]
    ticks: list[Tick]
    zero: float


def history_section(
    visit: Visit, dataset: DatasetRow, records: list[ExperimentRecord]
) -> dict[str, object]:
    """By default it follows the newest name that has run more than once."""
    finished = finished_among(records)
    counts = Counter(each.name for each in finished)
    if not (names := sorted(counts, key=lambda name: counts[name] < 2)):
        return {"history": None}
    name = visit.choice("series", names) or names[0]
    branches = sorted({e.git.branch for e in finished if e.name == name and e.git and e.git.branch})
    branch = visit.choice("branch", branches)
    read = [*series_among(records, name, branch, dataset.name), *(e for e in records if e.tags)]
    try:
        found = visit.cache.history(visit.request.app.state.client, dataset.id, name, branch, *read)
    except UsageError as error:  # Such as a baseline that is being scored again.
        return {"history": None, "no_history": str(error)}
    metrics = list(dict.fromkeys(name for each in found.points for name in each.metrics))
    charts = {name: _chart(found, name) for name in metrics[:_MAX_CHARTS]}
    return {
        "history": found,
        "wording": wording,
        "series": {each: counts[each] for each in names},
        "branches": branches,
        "charts": {name: chart for name, chart in charts.items() if chart.dots},
    }


def _chart(history: History, metric: str) -> Chart:
    points, step = history.points, -(-len(history.points) // _MAX_LABELS)
    found = {at: each.metrics[metric] for at, each in enumerate(points) if metric in each.metrics}
    intervals = {at: each.interval if points[at].verdict else None for at, each in found.items()}
    ends = (end for at, each in found.items() for end in extent(each.difference, intervals[at]))
    scale = Scale.covering([0, *ends])
    dots = [
        Dot(points[at], each, round(100 * (at + 0.5) / len(points), 2), mark, is_labelled)
        for at, each in found.items()
        if (mark := scale.mark(each.difference, intervals[at]))
        for is_labelled in [(len(points) - 1 - at) % step == 0]
    ]
    return Chart(dots, scale.ticks(lambda value: f"{value:+g}" if value else "0"), scale.place(0))
