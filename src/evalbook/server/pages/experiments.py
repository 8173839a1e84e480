"""An experiment's overview, its name and tags, and its runs."""

from typing import Any, get_args

from fastapi import Response
from fastapi.responses import PlainTextResponse

from evalbook.analysis.summary import step_costs
from evalbook.api.datasets import dataset_row
from evalbook.api.experiments import find_run, read_new_name, tag_experiment, update_experiment
from evalbook.api.traces import find_trace
from evalbook.errors import NotFoundError, UsageError
from evalbook.report.html import experiment
from evalbook.report.html.environment import url
from evalbook.report.html.experiment import entries
from evalbook.rows.experiments import ExperimentRecord, without_parts
from evalbook.server.pages.cache import state_of
from evalbook.server.pages.findings import findings_section
from evalbook.server.pages.forms import Submitted, about
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.server.pages.waterfall import waterfall
from evalbook.store.protocol import Measure, RunFilter, Status

_RUNS_PER_PAGE = 50
_WEAKEST_SHOWN = 5
_METRICS_SHOWN = 4
_FILTER_PARAMETERS = ("q", "status", "error", "metric", "label", "min", "max", "sort", "on")
_SORTS = [sign + measure for measure in get_args(Measure) for sign in ("", "-")]

router = new_router()


@router.get("/experiments/{reference}")
def overview(visit: Visiting, reference: str) -> Response:
    record = visit.experiment(reference)
    summary, results = visit.cache.summary(record, visit.text("by")), visit.cache.results(record)
    return show_experiment(
        visit,
        "overview",
        record,
        **experiment.overview(summary),
        **findings_section(visit, None, record, visit.text("on")),
        keys=visit.cache.slicing_keys(record),
        distributions=experiment.distributions(results),
        errors=visit.store.group_errors(record.id),
        errors_read=None,
        entries=list(experiment.weakest_runs(visit.store, results, _WEAKEST_SHOWN)),
    )


@router.get("/experiments/{reference}/runs")
def runs(visit: Visiting, reference: str) -> Response:
    record = visit.experiment(reference)
    names, pager = metric_names(visit, record), visit.pager(_RUNS_PER_PAGE)
    wanted = read_filter(visit, names)
    rows, total = visit.store.find_runs(record, wanted, pager.start, pager.size)
    entries = experiment.entries(visit.store, record, rows)
    return show_experiment(
        visit,
        "runs",
        record,
        names=names,
        columns=_columns(names, wanted, entries),
        wanted=wanted,
        filters=filter_parameters(visit),
        entries=entries,
        pager=pager.of(total),
    )


@router.get("/state")
def state(visit: Visiting) -> Response:
    """An open page asks for this often, and for itself again only when the answer changes."""
    ids = (visit.text("of") or "").split(",")
    records = [record for each in ids for record in visit.store.experiments(each)]
    return PlainTextResponse(state_of(*records), headers={"cache-control": "no-store"})


def show_experiment(
    visit: Visit, template: str, record: ExperimentRecord, **context: Any
) -> Response:
    """A page with the experiment's heading and tabs."""
    dataset = dataset_row(visit.request.app.state.client, record.selection.dataset_id)
    listed = without_parts(visit.store.experiments(None, dataset.id))
    others = [each for each in listed if each.id != record.id]
    # The one just before it is the likeliest baseline.
    others.sort(key=lambda each: each.created_at > record.created_at)
    return visit.show(template, record=record, dataset=dataset, others=others, **context)


def metric_names(visit: Visit, record: ExperimentRecord) -> list[str]:
    """In the order of the evaluators."""
    stored = visit.store.metric_names(record.id)
    return list(dict.fromkeys([*(name for name in record.evaluators if name in stored), *stored]))


def filter_parameters(visit: Visit) -> dict[str, str]:
    """Those that were given, for links to pass on."""
    return {name: given for name in _FILTER_PARAMETERS if (given := visit.text(name))}


def read_filter(visit: Visit, names: list[str]) -> RunFilter:
    sort, metric = visit.choice("sort", _SORTS) or "", visit.choice("metric", names)
    label, lowest, highest = visit.text("label"), visit.number("min"), visit.number("max")
    if not names and (sort.endswith("score") or (label, lowest, highest) != (None,) * 3):
        raise UsageError("This experiment has no scores to filter or sort by.")
    on = visit.choice("on", names)
    measures: dict[str, Measure] = {each: each for each in get_args(Measure)}
    return RunFilter(
        text=visit.phrase("q"),
        status=visit.choice("status", get_args(Status)),
        error_kind=visit.text("error"),
        metric=metric,
        label=label,
        lowest=lowest,
        highest=highest,
        sort=measures.get(sort.removeprefix("-")),
        sort_metric=(on or metric or names[0]) if sort.endswith("score") else None,
        descending=sort.startswith("-"),
    )


def _columns(names: list[str], wanted: RunFilter, entries: list[experiment.Entry]) -> list[str]:
    """The first few metrics, and any other that may be why a run is listed."""
    if wanted.metric is None and (wanted.label, wanted.lowest, wanted.highest) != (None,) * 3:
        return names
    errored = [row.name for each in entries for row in each.evaluations.values() if row.error]
    shown = {*names[:_METRICS_SHOWN], wanted.metric, wanted.sort_metric, *errored}
    return [name for name in names if name in shown]


@router.post("/experiments/{reference}/description")
@router.post("/experiments/{reference}/tags")
def describe(visit: Visiting, reference: str, form: Submitted) -> Response:
    """Nothing is stored until every field has been read."""
    client, record = visit.request.app.state.client, visit.experiment(reference)
    name, text = form.edited("name", record.name), form.edited("description", record.description)
    with about("name"):
        name = None if name is None else read_new_name(name, record)
    said = []
    if tag := form["tag"].strip():
        with about("tag"):
            tag_experiment(record.id, tag, client=client)
        said.append(f"Moved @{tag.removeprefix('@')} here.")
    if form["remove"] in record.tags:
        tag_experiment(record.id, form["remove"], remove=True, client=client)
        said.append(f"Removed @{form['remove']}.")
    if (name, text) != (None, None):
        update_experiment(record.id, name=name, description=text, client=client)
        said.append("Saved your changes.")
    return form.saved(url("experiments", record.id), " ".join(said) or "Nothing was changed.")


@router.get("/runs/{run_id}")
def run(visit: Visiting, run_id: str) -> Response:
    store = visit.store
    row = find_run(store, run_id) or store.run_of_trace(run_id)
    if row is None:
        raise NotFoundError(f"There is no run {run_id!r}. An experiment's page lists its runs.")
    record, filters = visit.experiment(row.experiment_id), filter_parameters(visit)
    wanted = read_filter(visit, metric_names(visit, record) if filters else [])
    try:
        spans = find_trace(visit.request.app.state.client, row.key.id)
    except NotFoundError:  # Another client may have sent the run without a trace.
        spans = []
    [entry] = entries(store, record, [row])
    costs = step_costs(record, row, entry.evaluations.values(), spans)
    call_costs = {span_id: cost for each in costs for span_id, cost in each.calls.items()}
    return show_experiment(
        visit,
        "run",
        record,
        entry=entry,
        costs=costs,
        filters=filters,
        preceding=store.next_run(record, wanted, row.key, backwards=True),
        following=store.next_run(record, wanted, row.key),
        waterfall=waterfall(visit, spans, call_costs),
    )
