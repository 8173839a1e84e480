"""An optimisation: its verdict, its course and its candidates."""

from fastapi import Response

from evalbook.api.datasets import dataset_row
from evalbook.api.finding import Found
from evalbook.api.optimizing import optimization_of
from evalbook.report.html.optimization import MOST_CHARACTERS, overview
from evalbook.server.pages.visits import Visiting, new_router

router = new_router()


@router.get("/optimizations/{reference}")
def optimization(visit: Visiting, reference: str) -> Response:
    client, record = visit.request.app.state.client, visit.experiment(reference)
    found = optimization_of(Found(client, record))
    tested = found.comparison
    can_check = tested and tested.paired and tested._evidence.labelled.can_check
    shown = overview(found)
    shown["can_check"] = can_check
    dataset = dataset_row(client, record.selection.dataset_id)
    return visit.show("search", **shown, limit=MOST_CHARACTERS, record=record, dataset=dataset)
