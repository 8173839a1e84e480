"""Production traces: the projects, a project's traces, a session, and one trace."""

import re
from dataclasses import replace
from typing import Annotated, get_args

from fastapi import Form, Response
from fastapi.responses import RedirectResponse

from evalbook.api.datasets import create_dataset, dataset_row, get_dataset
from evalbook.api.traces import read_filter, require_project, trace_rows
from evalbook.arguments import read_name
from evalbook.datasets.examples import example_of
from evalbook.errors import DataError, NotFoundError, UsageError
from evalbook.report.html.environment import url
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection
from evalbook.rows.traces import TraceFilter, TraceRow
from evalbook.server.limits import parse_json
from evalbook.server.pages.visits import Pager, Visit, Visiting, new_router
from evalbook.server.pages.waterfall import waterfall
from evalbook.store.paging import examples_by_id
from evalbook.store.protocol import TraceOrder
from evalbook.tracing.messages import turns_of
from evalbook.tracing.prices import cost_of
from evalbook.tracing.spans import in_tree_order
from evalbook.tracing.usage import model_calls
from evalbook.values import Json, decode

_PER_PAGE = 50
# To count every match of a common word would take longer than to show a page.
_MAX_COUNTED = 1000
_MAX_NAMES_OFFERED = 200

Field = Annotated[str, Form()]

router = new_router()


@router.get("/projects")
def projects(visit: Visiting) -> Response:
    found = [each for each in visit.store.projects() if each.traces]
    pager = visit.pager(_PER_PAGE).of(len(found))
    return visit.show("projects", listed=found[pager.start :][: pager.size], pager=pager)


@router.get("/traces")
def traces(visit: Visiting) -> Response:
    if (project := visit.text("project")) is None:
        return RedirectResponse(url("projects"), 303)
    attribute = visit.phrase("attribute")
    key, has_sign, value = (attribute or "").partition("=")
    if attribute and not has_sign:
        raise UsageError(f"attribute takes NAME=VALUE, as in user.id=7, not {attribute!r}.")
    since, until, status, text = map(visit.phrase, ("since", "until", "status", "q"))
    attributes = {key.strip(): value.strip()} if attribute else None
    wanted = replace(
        read_filter(project, since, until, status, text, attributes),
        min_latency=visit.number("min_latency"),
        min_cost=visit.number("min_cost"),
    )
    order: TraceOrder = visit.choice("sort", get_args(TraceOrder)) or "newest"
    listed, pager, has_more = _page(visit, wanted, order)
    return visit.show(
        "traces",
        project=project,
        wanted=wanted,
        is_filtered=wanted != TraceFilter(project=project),
        listed=listed,
        pager=pager,
        has_more=has_more,
    )


@router.get("/sessions")
def session(visit: Visiting) -> Response:
    project, session_id = visit.text("project"), visit.text("id")
    if project is None or session_id is None:
        raise UsageError("A session is given by project and id. Each of its traces links to it.")
    wanted = TraceFilter(project=project, session_id=session_id)
    listed, pager, has_more = _page(visit, wanted, "oldest")
    if not listed and pager.number == 1:
        raise NotFoundError(f"The project {project!r} has no session {session_id!r}.")
    asked = [decode(row.input) for row in listed]
    return visit.show(
        "session",
        project=project,
        session_id=session_id,
        listed=zip(listed, [*asked[:1], *map(_latest_messages, asked[1:])], strict=True),
        pager=pager,
        has_more=has_more,
    )


@router.get("/traces/{trace_id}")
def trace(visit: Visiting, trace_id: str) -> Response:
    store = visit.store
    if run := store.run_of_trace(trace_id):
        return RedirectResponse(url("runs", run.key.id), 303)
    row, spans = _trace(visit, trace_id), in_tree_order(store.spans([trace_id]))
    costs = {call.span_id: cost_of(call, {}) for call in model_calls(spans)}
    added = visit.text("added")
    kept_in = dataset_row(visit.request.app.state.client, added) if added else None
    return visit.show(
        "trace",
        project=row.project,
        trace=row,
        waterfall=waterfall(visit, spans, costs),
        names=[each.name for each in store.datasets()[:_MAX_NAMES_OFFERED]],
        kept_in=kept_in,
        kept=kept_in and _stored_example(visit, kept_in, trace_id),
    )


@router.post("/traces/{trace_id}")
def add_to_dataset(
    visit: Visiting, trace_id: str, dataset: Field = "", expected: Field = "", is_json: Field = ""
) -> Response:
    """A trace that the dataset has already changes only by a new right answer."""
    client, name = visit.request.app.state.client, read_name(dataset.strip(), "dataset")
    example = example_of(_trace(visit, trace_id).to_record([]))
    row = next((each for each in visit.store.datasets(name) if each.name == name), None)
    if row and (stored := _stored_example(visit, row, trace_id)):
        example = stored.to_example()
    if expected.strip():
        example = replace(example, output=_read_answer(expected, is_json=bool(is_json)))
    if row:
        changed = get_dataset(row.id, client=client).add_examples([example])
    else:
        changed = create_dataset(name, [example], client=client)
    return RedirectResponse(url("traces", trace_id, added=changed.id) + "#keep", 303)


def _page(
    visit: Visit, wanted: TraceFilter, order: TraceOrder
) -> tuple[list[TraceRow], Pager, bool]:
    """With whether more match than the pager counts."""
    pager = visit.pager(_PER_PAGE)
    found = visit.store.find_traces(wanted, order, pager.start, _MAX_COUNTED + 1)
    total = pager.start + min(len(found), _MAX_COUNTED)
    if not found:
        require_project(visit.request.app.state.client, wanted.project)
        total = pager.start and len(visit.store.find_traces(wanted, order, 0, pager.start))
    listed = list(trace_rows(visit.store, found[: pager.size]))
    return listed, pager.of(total), len(found) > _MAX_COUNTED


def _trace(visit: Visit, trace_id: str) -> TraceRow:
    for row in visit.store.traces([trace_id]):
        return row
    raise NotFoundError(f"There is no production trace {trace_id!r}. It may have been deleted.")


def _stored_example(visit: Visit, dataset: DatasetRow, trace_id: str) -> ExampleRow | None:
    current = Selection(dataset.id, dataset.version_id)
    return examples_by_id(visit.store, current, [trace_id]).get(trace_id)


def _latest_messages(input: Json) -> Json:
    """A chat sends its whole history each time, and the page has shown that already."""
    is_wrapped = isinstance(input, dict) and list(input) == ["messages"]
    messages = input["messages"] if is_wrapped else input
    roles = [turn.role for turn in turns_of(messages)] if isinstance(messages, list) else []
    earlier = (at + 1 for at, role in enumerate(roles) if role in ("system", "assistant", "model"))
    return (messages[max(earlier, default=0) :] or input) if roles else input


def _read_answer(text: str, *, is_json: bool) -> Json:
    if not is_json:
        return re.sub("\r\n?", "\n", text.strip())  # A browser sends each line break as CR LF.
    try:
        return parse_json(text)
    except DataError:
        raise UsageError(
            "The right answer is not valid JSON, so nothing was added. Go back, and correct it or "
            "leave it as text."
        ) from None
