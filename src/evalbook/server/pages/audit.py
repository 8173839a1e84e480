"""A dataset's audit, and the form in which an editor corrects, removes or keeps its suspects."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from fastapi import Response

from evalbook import words
from evalbook.analysis.audit import KEPT, Suspect
from evalbook.api.datasets import dataset_row, find_version
from evalbook.api.health import finished_among
from evalbook.datasets.edits import corrected
from evalbook.errors import DataError, UsageError
from evalbook.records import Example
from evalbook.report import audit as wording
from evalbook.rows.datasets import ExampleRow, Selection
from evalbook.server.pages.example import Box, json_value, read_boxes, rescoring_commands
from evalbook.server.pages.forms import Submission, Submitted, about
from evalbook.server.pages.visits import Visiting, new_router
from evalbook.store.paging import examples_by_id
from evalbook.values import Json, encode

_SUSPECTS_PER_PAGE = 50
_MAX_GROUPS = 50
_MAX_RESCORINGS = 10
_DONE = {"correct": "corrected", "remove": "removed", "keep": "kept"}

router = new_router()


class Case(NamedTuple):
    suspect: Suspect
    example: Example
    box: Box
    """Holds the suggestion."""


@router.get("/datasets/{reference}/audit")
def show_audit(visit: Visiting, reference: str) -> Response:
    client, store = visit.request.app.state.client, visit.store
    dataset = dataset_row(client, reference)
    records = store.experiments(dataset_id=dataset.id)
    found = visit.cache.audit(
        client, dataset.id, dataset.version_id, visit.text("metric"), *records
    )
    pager = visit.pager(_SUSPECTS_PER_PAGE).of(len(found.suspects))
    suspects, groups = found.suspects[pager.start :][: pager.size], found.duplicates[:_MAX_GROUPS]
    ids = [*(each.example_id for each in suspects), *(each.example_ids[0] for each in groups)]
    rows = examples_by_id(store, Selection(dataset.id, dataset.version_id), ids)
    examples = {example_id: row.to_example() for example_id, row in rows.items()}
    cases = [
        Case(each, example := examples[each.example_id], _box(at, example, each.suggested))
        for at, each in enumerate(suspects)
    ]
    newest = {each.name: each for each in reversed(finished_among(records))}
    outdated = [e for e in newest.values() if e.selection.version_id != dataset.version_id]
    server = str(visit.request.base_url).rstrip("/")
    return visit.show(
        "audit",
        dataset=dataset,
        audit=found,
        wording=wording,
        metrics=list(dict.fromkeys(name for each in records for name in each.evaluators)),
        cases=cases,
        pager=pager,
        groups=[(each, examples[each.example_ids[0]]) for each in groups],
        rescorings=[(e, *rescoring_commands(e, server)) for e in outdated[-_MAX_RESCORINGS:]],
    )


@router.post("/datasets/{reference}/audit")
def save_decisions(visit: Visiting, reference: str, form: Submitted) -> Response:
    client, store = visit.request.app.state.client, visit.store
    dataset = dataset_row(client, reference)
    version = find_version(client, dataset, form["version"])
    places = [at for at in range(_SUSPECTS_PER_PAGE) if form[f"decision.{at}"] in _DONE]
    if not places:
        raise UsageError("Choose what to do with at least one example.")
    # As JSON, since a browser would change the line breaks of an id.
    ids = {at: str(json_value(form[f"id.{at}"])) for at in places}
    seen, current = (
        examples_by_id(store, Selection(dataset.id, each), ids.values())
        for each in (version.id, dataset.version_id)
    )
    put, removed = [], []
    for at, example_id in ids.items():
        row, now = seen.get(example_id), current.get(example_id)
        if not (row and now and row.digest == now.digest):
            with about(f"decision.{at}"):
                raise UsageError(
                    "Somebody changed or removed this example since the page was opened. "
                    "Leave it undecided, and save again."
                )
        elif form[f"decision.{at}"] == "remove":
            removed.append(example_id)
        else:
            put.append(_decided(row.to_example(), at, form))
    if len(removed) == version.size:
        raise UsageError("That would remove every example. Delete the dataset instead.")
    saved = store.edit_dataset(dataset.id, put, removed, version.id)
    counts = Counter(_DONE[form[f"decision.{at}"]] for at in places)
    address = visit.here(saved="corrected" if counts["corrected"] else None, page=None)
    return form.saved(address, f"Saved as v{saved.number}: {words.listed(words.tallies(counts))}.")


def _decided(example: Example, at: int, form: Submission) -> ExampleRow:
    if form[f"decision.{at}"] == "keep":
        return corrected(example, {"metadata": example.metadata | {KEPT: True}})
    box = _box(at, example, None)
    with about(box.name):
        if not form[box.name].strip() or not (fields := read_boxes(example, [box], form.typed)):
            raise UsageError("Give the right answer, or choose to keep the example as it is.")
        return corrected(example, fields)


def _box(at: int, example: Example, suggested: Json) -> Box:
    """For an answer in the shape of the expected value, and inside its key if it has just one."""
    key, old = None, example.output
    if isinstance(old, dict) and len(old) == 1:
        [(key, old)] = old.items()
    if isinstance(old, str):
        is_text = suggested is None or isinstance(suggested, str)
        return Box(
            f"answer.{at}", "output", key, "text", suggested if is_text else encode(suggested)
        )
    if isinstance(suggested, str) and isinstance(old, int | float):
        with suppress(DataError):
            suggested = json_value(suggested.replace(",", ""))
    elif isinstance(suggested, dict) and isinstance(old, dict):
        suggested = old | suggested
    return Box(f"answer.{at}", "output", key, "json", suggested)
