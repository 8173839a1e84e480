"""Production traces: the projects, a project's traces, a session, one trace, and their forms."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from fastapi import Response
from fastapi.responses import RedirectResponse

from evalbook import words
from evalbook.analysis.watching import alarms_in
from evalbook.api.datasets import create_dataset, get_dataset
from evalbook.api.labels import add_evaluation
from evalbook.api.selections import Traces, trace_rows
from evalbook.api.traces import read_filter, read_moment, require_project, score_in
from evalbook.arguments import read_name
from evalbook.datasets.edits import same
from evalbook.datasets.examples import example_of
from evalbook.datasets.shapes import DatasetShape
from evalbook.errors import DataError, NotFoundError, UsageError
from evalbook.records import EvaluationResult, Trace
from evalbook.report.html.environment import url
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection
from evalbook.rows.results import EvaluationRow
from evalbook.rows.traces import ProjectOutline, TraceFilter, TraceRow, session_key
from evalbook.server.pages.example import json_value
from evalbook.server.pages.forms import FieldError, Submission, Submitted, about
from evalbook.server.pages.labelling import annotator_in, annotator_of, remembering
from evalbook.server.pages.sorting import in_order
from evalbook.server.pages.visits import Pager, Visit, Visiting, new_router, own_page
from evalbook.server.pages.waterfall import waterfall
from evalbook.store.labels import scores_by_name
from evalbook.store.paging import by_position, chunks, examples_by_id
from evalbook.store.protocol import TraceOrder
from evalbook.tracing.conversations import latest_messages
from evalbook.tracing.prices import cost_of
from evalbook.tracing.spans import in_tree_order
from evalbook.tracing.usage import model_calls
from evalbook.values import Json, decode

_PER_PAGE = 50
# To count every match of a common word would take longer than to show a page.
_MAX_COUNTED = 1000
_MAX_NAMES_OFFERED = 200
_VERDICTS = {"good": 1.0, "bad": 0.0, "none": None}
_COLUMNS: dict[str, Callable[[ProjectOutline], object]] = {
    "name": lambda each: each.name.casefold(),
    "traces": lambda each: each.traces,
    "failed": lambda each: each.failed,
    "cost": lambda each: None if each.unpriced == each.traces else each.subtotal,
    "latest": lambda each: each.latest,
}

router = new_router()


@router.get("/projects")
def projects(visit: Visiting) -> Response:
    found = in_order(visit, [each for each in visit.store.projects() if each.traces], _COLUMNS)
    pager = visit.pager(_PER_PAGE).of(len(found))
    listed = found[pager.start :][: pager.size]
    alarms = ((each.name, alarms_in(visit.store.states(each.name))) for each in listed)
    alarmed = {name for name, own in alarms if any(each.closed_at is None for each in own)}
    return visit.show("projects", listed=listed, alarmed=alarmed, pager=pager)


@router.get("/traces")
def traces(visit: Visiting) -> Response:
    if (project := visit.text("project")) is None:
        return RedirectResponse(url("projects"), 303)
    try:
        wanted = _read_filter(visit, project)
    except FieldError as error:
        return visit.show("traces", 400, project=project, wrong={error.field: str(error)})
    order: TraceOrder = visit.choice("sort", get_args(TraceOrder)) or "newest"
    listed, pager, has_more = _page(visit, wanted, order)
    return visit.show(
        "traces",
        project=project,
        wrong={},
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
    asked, key = [decode(row.input) for row in listed], session_key(project, session_id)
    return visit.show(
        "session",
        project=project,
        session_id=session_id,
        key=key,
        evaluations=_scores(visit, project, [key, *visit.store.turns([key]).get(key, ())]),
        annotator=annotator_of(visit),
        names=dataset_names(visit),
        listed=zip(listed, [*asked[:1], *map(latest_messages, asked[1:])], strict=True),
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
    datasets = store.datasets()[:_MAX_NAMES_OFFERED]
    return visit.show(
        "trace",
        project=row.project,
        trace=row,
        waterfall=waterfall(visit, spans, costs),
        evaluations=_scores(visit, row.project, [trace_id]),
        annotator=annotator_of(visit),
        names=[each.name for each in datasets],
        kept=[
            (each, found) for each in datasets if (found := _stored_example(visit, each, trace_id))
        ],
    )


@router.post("/traces/{trace_id}")
def add_to_dataset(visit: Visiting, trace_id: str, form: Submitted) -> Response:
    """A trace that the dataset has already changes only by a new right answer."""
    client = visit.request.app.state.client
    example = example_of(Traces(client, _trace(visit, trace_id).project, [trace_id], False)[0])
    with about("dataset"):
        name = read_name(form["dataset"].strip(), "dataset")
        row = _dataset_named(visit, name)
    stored = row and _stored_example(visit, row, trace_id)
    shape = DatasetShape(
        by_position(visit.store.examples, Selection(row.id, row.version_id)) if row else ()
    )
    with about("expected"):
        answer = shape.output(_read_answer(form, shape))
    if row is None:
        create_dataset(name, [replace(example, output=answer)], client=client)
        said = f"Made the dataset {words.brief(name)}, with this example."
    elif stored is None:
        with about("dataset"):
            example = replace(example, input=shape.input(example.input), output=answer)
        get_dataset(row.id, client=client).add_examples([example])
        said = f"Added to {words.brief(row.name)}."
    elif answer is None or same(answer, old := decode(stored.output)):
        said = f"It is in {words.brief(row.name)} already."
    else:
        if old is not None:
            has = f"In {words.brief(row.name)}, its right answer is “{words.brief(old, 600)}”."
            form.confirm("expected", f"{row.id} {stored.output}", has)
        get_dataset(row.id, client=client).update_example(trace_id, output=answer)
        said = f"Saved the right answer in {words.brief(row.name)}."
    return form.saved(url("traces", trace_id), said)


@router.post("/project/sessions")
def add_conversations(visit: Visiting, form: Submitted) -> Response:
    """Those that the dataset has already stay as they are."""
    client = visit.request.app.state.client
    keys = [field.removeprefix("keep.") for field in form.typed if field.startswith("keep.")]
    if not keys:
        raise UsageError("Tick the conversations to add.")
    sessions = _chosen(visit, keys, sessions=True)
    with about("dataset"):
        name = read_name(form["dataset"].strip(), "dataset")
        if row := _dataset_named(visit, name):
            dataset = get_dataset(row.id, client=client)
            name, added = row.name, len(dataset.add_examples(sessions)) - len(dataset)
        else:
            added = len(create_dataset(name, sessions, client=client))
    said = f"Added {words.count(added, 'conversation')} to {words.brief(name)}."
    others = f" It had {len(keys) - added:,} already." if added < len(keys) else ""
    return form.saved(own_page(form["back"]), said + others)


@router.post("/project/labels")
def store_label(visit: Visiting, form: Submitted) -> Response:
    [labelled] = _chosen(visit, [form["session"] or form["trace"]], sessions=bool(form["session"]))
    if form["verdict"] not in _VERDICTS:
        raise FieldError("verdict", "Choose a verdict.")
    result, said = EvaluationResult(), "Withdrew the label."
    if (score := _VERDICTS[form["verdict"]]) is not None:
        result = EvaluationResult(score, form["verdict"], form["note"].strip() or None)
        said = "Saved the label."
    annotator = annotator_in(visit, form)
    with about("name"):
        add_evaluation(labelled, form["name"].strip(), result, annotator=annotator)
    return remembering(annotator, form.saved(own_page(form["back"]), said))


def dataset_names(visit: Visit) -> list[str]:
    return [each.name for each in visit.store.datasets()[:_MAX_NAMES_OFFERED]]


def _chosen(visit: Visit, ids: list[str], *, sessions: bool) -> list[Trace]:
    client, project = visit.request.app.state.client, visit.text("name") or ""
    found = list(Traces(client, project, ids, sessions).read(spans=False))
    if len(found) < len(ids):
        raise NotFoundError("Some of this was deleted since the page was opened. Reload it.")
    return found


def _scores(visit: Visit, project: str, ids: list[str]) -> dict[str, EvaluationRow]:
    """Those of a trace, or of a session whose turns follow it."""
    rows = (row for chunk in chunks(ids) for row in visit.store.trace_scores(project, chunk))
    return {name: row.evaluation for name, row in scores_by_name(rows, ids[0]).items()}


def _dataset_named(visit: Visit, name: str) -> DatasetRow | None:
    """A slip in the case of a name makes no second dataset."""
    alike = [each for each in visit.store.datasets() if each.name.casefold() == name.casefold()]
    found = [each for each in alike if each.name == name] or alike
    if len(found) > 1:
        names = words.first_few(repr(each.name) for each in found)
        raise UsageError(f"Several datasets have such a name: {names}. Spell out one of them.")
    return found[0] if found else None


def _read_filter(visit: Visit, project: str) -> TraceFilter:
    attributes, scores = (
        pair_in(visit, "attribute", "user.id=7"),
        pair_in(visit, "score", "thumbs=0"),
    )
    wanted = read_filter(project, None, None, visit.phrase("status"), visit.phrase("q"), attributes)
    with about("score"):
        scored = read_filter(
            project, scores={name: score_in(each) for name, each in scores.items()}
        )
    with about("since"):
        since = read_moment("since", visit.phrase("since"))
    with about("until"):
        until = read_moment("until", visit.phrase("until"))
    latency, cost = visit.number("min_latency"), visit.number("min_cost")
    return replace(
        wanted, scores=scored.scores, since=since, until=until, min_latency=latency, min_cost=cost
    )


def pair_in(visit: Visit, field: str, example: str) -> dict[str, str]:
    given = visit.phrase(field)
    key, has_sign, value = (given or "").partition("=")
    if given and not has_sign:
        raise FieldError(field, f"{field} takes NAME=VALUE, as in {example}, not {given!r}.")
    return {key.strip(): value.strip()} if given else {}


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


def _read_answer(form: Submission, shape: DatasetShape) -> Json:
    if not (text := form["expected"].strip()):
        return None
    if form["is_json"]:
        return json_value(text)
    if not shape.expects_text:  # Among numbers, 4 is no text.
        with suppress(DataError):
            return json_value(text)
    return text
