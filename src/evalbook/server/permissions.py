"""The role that each route needs, and checks of store calls. What is not listed needs an admin."""

from typing import Any

from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.keys import ADMIN, EDITOR, LABELLER, SENDER, VIEWER
from evalbook.rows.results import Batch, EvaluationRow, Spending
from evalbook.store.callers import Caller, caller
from evalbook.store.paging import chunks, experiment_by_id, run_pages
from evalbook.store.protocol import ROLE_FOR_CALL, Forbidden, RunQuery, Store

ANYONE = None

ROUTES: dict[str, str | None] = {
    "GET /healthz": ANYONE,
    "HEAD /healthz": ANYONE,
    # Pages.
    "GET /sign-in": ANYONE,
    "POST /sign-in": ANYONE,
    "POST /sign-out": ANYONE,
    "GET /": VIEWER,
    "GET /static/pages.css": VIEWER,
    "GET /static/pages.js": VIEWER,
    "GET /state": VIEWER,
    "GET /datasets/{reference}": VIEWER,
    "GET /datasets/{reference}/examples": VIEWER,
    "POST /datasets/{reference}/examples": EDITOR,
    "GET /datasets/{reference}/versions": VIEWER,
    "GET /datasets/{reference}/audit": VIEWER,
    "POST /datasets/{reference}/audit": EDITOR,
    "GET /experiments/{reference}": VIEWER,
    "GET /experiments/{reference}/runs": VIEWER,
    "GET /experiments/{reference}/labels": VIEWER,
    "POST /experiments/{reference}/labels": LABELLER,
    "POST /annotator": LABELLER,
    "GET /experiments/{reference}/people": VIEWER,
    "POST /experiments/{reference}/description": EDITOR,
    "POST /experiments/{reference}/tags": EDITOR,
    "GET /runs/{run_id}": VIEWER,
    "GET /attachments/{digest}": VIEWER,
    "GET /compare": VIEWER,
    "GET /compare/labels": VIEWER,
    "POST /compare/labels": LABELLER,
    "GET /rank": VIEWER,
    "GET /optimizations/{reference}": VIEWER,
    "GET /findings": VIEWER,
    "POST /findings": EDITOR,
    "GET /projects": VIEWER,
    "GET /project": VIEWER,
    "GET /project/compare": VIEWER,
    "GET /project/sessions": VIEWER,
    "POST /project/sessions": EDITOR,
    "POST /project/labels": LABELLER,
    "GET /sessions": VIEWER,
    "GET /traces": VIEWER,
    "GET /traces/{trace_id}": VIEWER,
    "POST /traces/{trace_id}": EDITOR,
    # The remote store. Each call also needs the role that `Store` declares.
    "POST /rpc/calls/{method}": VIEWER,
    "POST /rpc/uploads/{upload}": EDITOR,
    # OTLP.
    "POST /v1/traces": EDITOR,
    "POST /v1/logs": EDITOR,
    # Phoenix's protocol.
    "GET /arize_phoenix_version": VIEWER,
    "GET /datasets/{dataset_id}/compare": VIEWER,
    "GET /datasets/{dataset_id}/examples": VIEWER,
    "GET /datasets/{dataset_id}/experiments": VIEWER,
    "GET /v1/datasets": VIEWER,
    "GET /v1/datasets/{dataset_id}": VIEWER,
    "GET /v1/datasets/{dataset_id}/examples": VIEWER,
    "GET /v1/datasets/{dataset_id}/experiments": VIEWER,
    "GET /v1/datasets/{dataset_id}/versions": VIEWER,
    "GET /v1/experiments/{experiment_id}": VIEWER,
    "GET /v1/experiments/{experiment_id}/incomplete-evaluations": VIEWER,
    "GET /v1/experiments/{experiment_id}/incomplete-runs": VIEWER,
    "GET /v1/experiments/{experiment_id}/json": VIEWER,
    "GET /v1/experiments/{experiment_id}/runs": VIEWER,
    "GET /v1/projects/{project}/spans": VIEWER,
    "POST /v1/span_annotations": EDITOR,
    "POST /v1/trace_annotations": EDITOR,
    "POST /v1/session_annotations": EDITOR,
    "POST /v1/datasets/upload": EDITOR,
    "POST /v1/datasets/{dataset_id}/experiments": EDITOR,
    "POST /v1/experiment_evaluations": EDITOR,
    "POST /v1/experiments/{experiment_id}/runs": EDITOR,
    "DELETE /v1/experiments/{experiment_id}": ADMIN,
}

FOR_SENDERS = {
    "POST /v1/traces",
    "POST /v1/logs",
    "POST /v1/span_annotations",
    "POST /v1/trace_annotations",
    "POST /v1/session_annotations",
    "GET /arize_phoenix_version",  # Phoenix's clients ask before they annotate.
    "POST /rpc/calls/{method}",
    "add_feedback",
}
"""The routes and store calls that a sender may use."""


def role_for(route: str) -> str | None:
    return ROUTES.get(route, ADMIN)


def may_use(route: str) -> bool:
    """For a page to hide what the caller cannot use."""
    role = ROUTES[route]
    return role is ANYONE or caller().has_role(role)


def require(who: Caller, role: str, action: str = "That") -> None:
    if not who.has_role(role):
        raise Forbidden(
            f"{action} needs the role {role}, and the key {who.name!r} has the role {who.role}. "
            "Ask an admin to do it, or for another key."
        )


def check_use(who: Caller, route_or_call: str, role: str) -> None:
    if who.role != SENDER or route_or_call not in FOR_SENDERS:
        require(who, role)


def check_call(name: str) -> None:
    check_use(caller(), name, ROLE_FOR_CALL.get(name, ADMIN))


def check_arguments(store: Store, name: str, arguments: dict[str, Any]) -> None:
    """Some calls need a higher role for arguments with which they could spoil results."""
    if caller().has_role(ADMIN):
        return
    if name == "write":
        for batch in arguments["batches"]:
            _check_batch(store, batch)
    elif name == "replace_experiment":
        _check_replacement(store, arguments["record"])
    elif name == "add_feedback" and arguments["feedback"].evaluation.kind != "HUMAN":
        check_use(caller(), name, EDITOR)


def _check_batch(store: Store, batch: Batch) -> None:
    if not caller().has_role(EDITOR) and not _is_labels(store, batch):
        require(caller(), EDITOR, "Storing anything but a person's label")
    outcomes = {run.key: (run.output, run.error) for run in batch.runs}
    for ordinals in chunks({run.ordinal for run in batch.runs}):
        for page in run_pages(store, RunQuery(batch.experiment_id, ordinals, failed=False)):
            if any(outcomes.get(run.key) not in (None, (run.output, None)) for run in page):
                require(caller(), ADMIN, "Replacing the output of a run that succeeded")


def _is_labels(store: Store, batch: Batch) -> bool:
    """Whether it holds only people's labels on stored runs, none in the place of a score."""
    rows = batch.evaluations
    if batch != Batch(batch.experiment_id, evaluations=rows):
        return False
    record = experiment_by_id(store, batch.experiment_id)
    taken = set(record.evaluators if record else ())
    unknown = {(row.ordinal, row.repetition) for row in rows}
    for ordinals in chunks({row.ordinal for row in rows}):
        stored = store.evaluations(batch.experiment_id, ordinals, outdated=True)
        taken.update(row.name for row in stored if row.kind != "HUMAN")
        for page in run_pages(store, RunQuery(batch.experiment_id, ordinals)):
            unknown -= {(run.ordinal, run.repetition) for run in page}
    return not unknown and all(_is_label(row) and row.name not in taken for row in rows)


def _is_label(row: EvaluationRow) -> bool:
    """Usage would count toward the experiment's cost, and a trace would join the run's."""
    usage = (getattr(row, name) for name in Spending._fields)
    return row.kind == "HUMAN" and row.evaluator == row.name and not (any(usage) or row.trace_id)


def _check_replacement(store: Store, new: ExperimentRecord) -> None:
    old = experiment_by_id(store, new.id)
    if old and (_frame(old) != _frame(new) or old.evaluators.keys() - new.evaluators.keys()):
        require(caller(), ADMIN, "Changing an experiment's examples, or removing an evaluator,")


def _frame(record: ExperimentRecord) -> object:
    """What no resume, re-scoring or copy changes."""
    return record.selection, record.example_count, record.created_at, record.imported is None
