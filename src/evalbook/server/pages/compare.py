"""The comparison of two experiments."""

from fastapi import Response

from evalbook.analysis.comparison import Comparison
from evalbook.api.datasets import dataset_row
from evalbook.errors import UsageError
from evalbook.evaluators.summaries import stored_classifications
from evalbook.report.html.comparison import Place, listing, overview, slice_key, worst_places
from evalbook.rows.experiments import ExperimentRecord, without_parts
from evalbook.server.pages.findings import findings_section
from evalbook.server.pages.visits import Visit, Visiting, new_router

_CHANGES_PER_PAGE = 20
_VALUE_CHARACTERS = 50_000

router = new_router()


@router.get("/compare")
def compare(visit: Visiting) -> Response:
    baseline, candidate = read_sides(visit)
    summaries = stored_classifications([baseline, candidate])
    summary = visit.choice("summary", summaries)
    comparison = visit.cache.comparison(baseline, candidate, visit.text("by"), summary)
    pager, place = visit.pager(_CHANGES_PER_PAGE), _read_place(visit, comparison)
    lists = [
        listing(comparison, each, pager.start, pager.size, _VALUE_CHARACTERS)
        for each in ([place] if place else [])
    ]
    dataset = dataset_row(visit.request.app.state.client, candidate.selection.dataset_id)
    records = [*without_parts(visit.store.experiments(dataset_id=dataset.id)), baseline, candidate]
    return visit.show(
        "compare",
        **overview(comparison),
        **findings_section(visit, baseline, candidate, place and place.metric),
        can_check=comparison._evidence.labelled.can_check,
        summaries=summaries,
        dataset=dataset,
        version_id=candidate.selection.version_id,
        records=list({each.id: each for each in records}.values()),
        keys=visit.cache.slicing_keys(candidate),
        lists=lists,
        limit=_VALUE_CHARACTERS,
        pager=pager.of(sum(each.total for each in lists)),
    )


def read_sides(visit: Visit) -> tuple[ExperimentRecord, ExperimentRecord]:
    names = visit.text("baseline"), visit.text("candidate")
    if names[0] is None or names[1] is None:
        raise UsageError(
            "A comparison takes two experiments. Pick them on a dataset's page, or give their ids "
            "or names, as in /compare?baseline=old&candidate=new."
        )
    candidate = visit.experiment(names[1])
    return visit.experiment(names[0], candidate), candidate


def _read_place(visit: Visit, comparison: Comparison) -> Place | None:
    """Unless the address says otherwise, the regressions that decided the verdict."""
    slices = {slice_key(each): each for each in comparison.slices}
    metric, part = visit.choice("on", comparison.metrics), slices.get(visit.choice("slice", slices))
    improved = visit.choice("show", ("regressions", "improvements")) == "improvements"
    if not comparison.metrics or not comparison.paired:
        return None
    [worst, *_] = *worst_places(comparison), Place(next(iter(comparison.metrics)))
    if metric is None and part is None and not improved:
        return worst
    return Place(worst.metric if metric is None else metric, part, improved)
