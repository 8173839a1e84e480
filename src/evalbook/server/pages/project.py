"""A project's days, its worst sessions, and the comparison of two periods or releases."""

from collections import defaultdict
from dataclasses import replace
from datetime import date

from fastapi import Response

from evalbook.analysis.explanation import EXAMPLES_SHOWN
from evalbook.analysis.results import SUCCEEDED
from evalbook.analysis.watching import alarms_in
from evalbook.api.comparing import compare
from evalbook.api.selections import Traces
from evalbook.api.traces import read_filter, read_moment, require_project, select_traces
from evalbook.errors import UsageError
from evalbook.records import Trace
from evalbook.report.explanation import search
from evalbook.report.html.comparison import overview
from evalbook.report.html.explanation import explained
from evalbook.rows.clock import DAY, now, to_datetime
from evalbook.rows.experiments import BUILT_IN_METRICS
from evalbook.rows.traces import attribute_text, id_of, scorers_in
from evalbook.server.pages.days import Calendar, metric_chart, traffic_chart
from evalbook.server.pages.traces import dataset_names, pair_in
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.tracing.messages import turns_of

_SPANS_IN_DAYS = (7, 30, 90)
_MAX_SCORES = 12
_MAX_SLICES, _MAX_SLICING_KEYS = 12, 8
_PER_PAGE = 25
_MAX_COUNTED = 1000

router = new_router()


@router.get("/project")
def days(visit: Visiting) -> Response:
    store, project = visit.store, _project(visit)
    if (span := store.traffic_span(project)) is None:
        return visit.show("project", project=project, charts=[])
    length = visit.choice("days", _SPANS_IN_DAYS) or _SPANS_IN_DAYS[1]
    first, last = (time - time % DAY for time in span)
    # One request from a machine with a wrong clock must not move the page into the future.
    end = _day(visit, "until") or (last if last <= now() + DAY else max(first, now() // DAY * DAY))
    start = max(end - (length - 1) * DAY, min(first, end - (_SPANS_IN_DAYS[0] - 1) * DAY), 0)
    calendar = Calendar(range(start, end + DAY, DAY))

    names = _score_names(visit, project)
    shown = [*names[:_MAX_SCORES], *BUILT_IN_METRICS]
    sums = {name: store.sums_by_day(project, name, calendar.days) for name in shown}
    total = sum(each.sessions for each in sums[SUCCEEDED])
    charts = [metric_chart(calendar, name, each, total) for name, each in sums.items()]
    releases = store.releases(project)
    return visit.show(
        "project",
        project=project,
        calendar=calendar,
        charts=[traffic_chart(calendar, sums[SUCCEEDED]), *filter(None, charts)],
        has_scores=bool(names),
        uncharted=names[_MAX_SCORES:],
        releases=list(releases),
        marked={name: at for name, at in releases.items() if start <= at < end + DAY},
        alarms=alarms_in(store.states(project)),
        spans=_SPANS_IN_DAYS,
        length=length,
        earlier=f"{to_datetime(start - DAY):%F}" if first < start else None,
    )


@router.get("/project/sessions")
def worst_sessions(visit: Visiting) -> Response:
    store, project, day = visit.store, _project(visit), _day(visit, "day")
    names = _score_names(visit, project)
    metric = visit.choice("by", [*names, *BUILT_IN_METRICS]) or next(iter(names), SUCCEEDED)
    pager = visit.pager(_PER_PAGE)
    rows = range(pager.start, pager.start + _MAX_COUNTED + 1)
    keys = store.ranked_sessions(project, metric, day, _is_maximised(visit, project, metric), rows)
    chosen = Traces(visit.request.app.state.client, project, keys[: pager.size], sessions=True)
    outlines = {each.id: each for each in chosen.outlines()}
    return visit.show(
        "sessions",
        project=project,
        day=visit.text("day"),
        metric=metric,
        metrics=names[:_MAX_SCORES],
        listed=[(outlines[id_of(each)], each, _opening(each)) for each in chosen.read(spans=False)],
        pager=pager.of(pager.start + min(len(keys), _MAX_COUNTED)),
        has_more=len(keys) > _MAX_COUNTED,
        names=dataset_names(visit),
    )


@router.get("/project/compare")
def comparison(visit: Visiting) -> Response:
    project = _project(visit)
    baseline, candidate = (_side(visit, project, side) for side in ("baseline", "candidate"))
    found = compare(baseline, candidate, by=visit.text("by"))
    findings = search(found, "quick")
    return visit.show(
        "traffic_compared",
        **overview(found),
        explained=findings and explained(findings, EXAMPLES_SHOWN),
        project=project,
        keys=_slicing_keys(baseline, candidate),
        lists=[],
    )


def _side(visit: Visit, project: str, side: str) -> Traces:
    """The sessions of a release, or of some days."""
    release = pair_in(visit, side, "service.version=1.4")
    first, last = _day(visit, f"{side}_from"), _day(visit, f"{side}_to")
    if not release and (first is None or last is None):
        raise UsageError(
            "A comparison takes two releases or periods. Pick them on a project's page."
        )
    wanted = read_filter(project, attributes=release, sessions=True)
    wanted = replace(wanted, since=first, until=None if last is None else last + DAY)
    return select_traces(visit.request.app.state.client, wanted)


def _slicing_keys(*sides: Traces) -> list[str]:
    """The attributes that have a few values on each side, among its latest sessions."""
    keys = []
    for side in sides:
        values = defaultdict(set)
        for outline in side[:_MAX_COUNTED].outlines():
            for key, value in outline.attributes.items():
                values[key].add(attribute_text(value))
        keys.append({key for key, each in values.items() if 1 < len(each) <= _MAX_SLICES})
    return sorted(set.intersection(*keys))[:_MAX_SLICING_KEYS]


def _opening(session: Trace) -> str:
    """What the user said first."""
    return next((turn.text for turn in turns_of(session.input) if turn.role == "user"), "")


def _project(visit: Visit) -> str:
    if (project := visit.text("name")) is None:
        raise UsageError("A project is given by name. The list of projects links to each.")
    require_project(visit.request.app.state.client, project)
    return project


def _day(visit: Visit, name: str) -> int | None:
    """Its first moment, in UTC."""
    if (given := visit.text(name)) is None:
        return None
    try:
        day = date.fromisoformat(given)
    except ValueError:
        raise UsageError(f"{name} takes a day, such as 2026-03-01, not {given!r}.") from None
    return max(0, read_moment(name, day) or 0)


def _score_names(visit: Visit, project: str) -> list[str]:
    """Evaluators' come first, since any application may add names."""
    scorers = scorers_in(visit.store.states(project))
    own = {name for each in scorers.values() for name in each.names}
    return sorted(visit.store.score_names(project), key=lambda name: name not in own)


def _is_maximised(visit: Visit, project: str, metric: str) -> bool:
    for each in scorers_in(visit.store.states(project)).values():
        if metric in each.names:
            return each.versions[each.current].direction == "maximize"
    return metric not in BUILT_IN_METRICS
