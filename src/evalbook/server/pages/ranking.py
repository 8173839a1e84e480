"""The ranking of a sweep, or of any experiments."""

from fastapi import Response

from evalbook.analysis.ranking import Ranking
from evalbook.analysis.results import COST, LATENCY, cost_is_known
from evalbook.api.datasets import dataset_row
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import members_of
from evalbook.api.ranking import get_sweep, rank_results, scored_metrics
from evalbook.errors import UsageError
from evalbook.evaluators.summaries import stored_classifications
from evalbook.report.html.ranking import overview, score_table
from evalbook.report.ranking import cheapest_line
from evalbook.server.pages.visits import Visiting, new_router

_EXAMPLES_PER_PAGE = 50
_MAX_WATCHED = 100

router = new_router()


@router.get("/rank")
def rank(visit: Visiting) -> Response:
    client = visit.request.app.state.client
    if sweep := visit.text("sweep"):
        records = members_of(visit.store, get_sweep(sweep, client=client).id)
    elif listed := visit.text("of"):
        records = list(
            {each.id: each for each in map(visit.experiment, listed.split(","))}.values()
        )
    else:
        raise UsageError("Name what to rank, as in /rank?sweep=models or /rank?of=old,new,newer.")
    visit.watched = records[:_MAX_WATCHED]
    results = list(map(visit.cache.results, records))
    is_priced = any(cost_is_known(each.runs) for each in results)
    metrics = [
        *scored_metrics(results),
        *stored_classifications(records),
        *[COST] * is_priced,
        LATENCY,
    ]
    raced_on = records[0].sweep and records[0].sweep.metric
    metric = visit.choice("metric", metrics) or (raced_on if raced_on in metrics else metrics[0])
    infos = [described(Experiment, client, each) for each in records]
    ranking = rank_results(results, infos, metric, visit.text("by"))
    pager, shows_all = visit.pager(_EXAMPLES_PER_PAGE), visit.choice("show", ["all"])
    scores = score_table(ranking, pager.start, pager.size, only_disagreements=not shows_all)
    return visit.show(
        "rank",
        **overview(ranking),
        dataset=dataset_row(client, records[0].selection.dataset_id),
        records=records,
        metrics=metrics,
        takes_margin=is_priced and metric != COST,
        answers=_cheapest(ranking, visit.number("margin")),
        keys=visit.cache.slicing_keys(records[0]),
        scores=scores,
        pager=pager.of(scores.total),
    )


def _cheapest(ranking: Ranking, margin: float | None) -> list[str]:
    if margin is None:
        return []
    lines = [cheapest_line(ranking, margin)]
    if any(each.dropped_after for each in ranking.entries):
        lines.append("Those that the race dropped are not considered.")
    return lines
