"""The examples of one finding or symptom, and the button that keeps them as a split."""

from functools import partial
from typing import Any

from fastapi import Response

from evalbook.analysis.explanation import EXAMPLES_SHOWN, Depth, Explanation, Finding
from evalbook.analysis.symptoms import Symptom
from evalbook.api.datasets import dataset_row, get_dataset
from evalbook.errors import NotFoundError, UsageError
from evalbook.records import ExperimentStatus
from evalbook.report.html.environment import url
from evalbook.report.html.explanation import explained, item_of, key_of
from evalbook.rows.datasets import Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.server.pages.forms import Submitted, about
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position

_EXAMPLES_PER_PAGE = 50
# What the page with the findings was asked. The way back to it must ask the same.
_QUESTION = ("by", "slice", "show", "summary", "search")

router = new_router()


@router.get("/findings")
def finding(visit: Visiting) -> Response:
    baseline, record, explanation, found = _read_finding(visit)
    pager = visit.pager(_EXAMPLES_PER_PAGE).of(len(found.example_ids))
    asked = {name: visit.text(name) for name in ("on", *_QUESTION)}
    return visit.show(
        "finding",
        dataset=dataset_row(visit.request.app.state.client, record.selection.dataset_id),
        record=record,
        item=item_of(explanation, found, pager.size, pager.start),
        is_sample=explanation._is_sample,
        address=partial(visit.here, page=None),
        back=url("compare", baseline=baseline.id, candidate=record.id, **asked)
        if baseline
        else url("experiments", record.id, **asked),
        saved=visit.text("saved"),
        left_out=visit.position("left_out"),
        pager=pager,
    )


@router.post("/findings")
def save_split(visit: Visiting, form: Submitted) -> Response:
    _, record, explanation, found = _read_finding(visit)
    if explanation._is_sample:
        raise UsageError(
            "This was found in a sample. Search all of the examples, and then save it."
        )
    dataset = get_dataset(record.selection.dataset_id, client=visit.request.app.state.client)
    current = Selection(dataset.id, dataset.version_id, ids=list(found.example_ids))
    ids = [outline.id for outline in by_position(visit.store.outlines, current)]
    if not ids:
        raise UsageError("All of these examples have been removed from the dataset since.")
    with about("name"):
        dataset.add_split(name := form["name"].strip(), ids)
    left_out = len(found.example_ids) - len(ids)
    return form.saved(visit.here(saved=name[:200], left_out=left_out or None))


def findings_section(
    visit: Visit, baseline: ExperimentRecord | None, record: ExperimentRecord, metric: str | None
) -> dict[str, Any]:
    """What a page needs to show its findings. They wait until its experiments have ended."""
    if any(each and status_of(each) == ExperimentStatus.RUNNING for each in (baseline, record)):
        return {"explained": None}
    explanation = _explanation(visit, baseline, record, metric)
    if not (explanation and (explanation.searched or explanation.symptoms)):
        return {"explained": None}
    address = partial(
        url,
        "findings",
        baseline=baseline and baseline.id,
        experiment=record.id,
        on=explanation._subject.metric,
        **{name: visit.text(name) for name in _QUESTION},
    )
    return {"explained": explained(explanation, EXAMPLES_SHOWN), "address": address}


def _explanation(
    visit: Visit, baseline: ExperimentRecord | None, record: ExperimentRecord, metric: str | None
) -> Explanation | None:
    depth: Depth = "full" if visit.choice("search", ["all"]) else "quick"
    return visit.cache.explanation(baseline, record, visit.text("summary"), metric, depth)


def _read_finding(
    visit: Visit,
) -> tuple[ExperimentRecord | None, ExperimentRecord, Explanation, Finding | Symptom]:
    if (reference := visit.text("experiment")) is None:
        raise UsageError("Open a finding from the page of its experiment or comparison.")
    record, other = visit.experiment(reference), visit.text("baseline")
    baseline = None if other is None else visit.experiment(other, record)
    if explanation := _explanation(visit, baseline, record, visit.text("on")):
        listed: list[Finding | Symptom] = [*explanation.findings, *explanation.symptoms]
        for found in listed:
            if key_of(found) == visit.text("of"):
                return baseline, record, explanation, found
    raise NotFoundError("There is no such finding. The results may have changed since.")
