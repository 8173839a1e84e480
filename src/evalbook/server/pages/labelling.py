"""Labelling a random sample of runs, without seeing what the judge or other people said."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, unquote

import numpy as np
from fastapi import Form, Response
from fastapi.responses import RedirectResponse

from evalbook.analysis.agreement import People, agreement_between, as_judged, load_people
from evalbook.analysis.labelling import Answers, Choice, Sample
from evalbook.analysis.results import Results, ScoreGrid
from evalbook.api.labels import add_evaluation, read_annotator
from evalbook.errors import UsageError
from evalbook.records import EvaluationResult
from evalbook.report.html.environment import url
from evalbook.report.html.experiment import entries, runs_at
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunKey
from evalbook.server.pages.experiments import show_experiment
from evalbook.server.pages.visits import Visit, Visiting, new_router, own_page, read_number
from evalbook.store.callers import caller

_ALPHA = 0.05
_WITHOUT_JUDGE = "human"
_NAME_COOKIE = "evalbook_annotator"
_NAME_SECONDS = 365 * 24 * 3600
_DISPUTES_PER_PAGE = 50

Field = Annotated[str, Form()]

router = new_router()


@dataclass(frozen=True)
class Task:
    """What is being labelled."""

    record: ExperimentRecord
    results: Results
    judges: list[str]
    judge: str | None
    sample: Sample

    @property
    def name(self) -> str:
        """The metric that the labels go to."""
        return _WITHOUT_JUDGE if self.judge is None else f"{self.judge}_human"

    @property
    def grid(self) -> ScoreGrid | None:
        return None if self.judge is None else self.results.metrics[self.judge]

    @property
    def answers(self) -> Answers:
        return self.sample.answers

    @property
    def choices(self) -> dict[str, tuple[str, Choice]]:
        """Each with its key, by the value of its button."""
        return {json.dumps(each): (key, each) for key, each in self.answers.keys.items()}

    @property
    def takes_scores(self) -> bool:
        return self.grid is None or self.grid.has_scores

    def address(self, at: int | None, page: str = "labels") -> str:
        """It spells out the experiment and the metric, since the defaults change over time."""
        name, record = None if self.judge else self.name, self.record
        return url("experiments", record.id, page, judge=self.judge, name=name, at=at)


@router.get("/experiments/{reference}/labels")
def labels(visit: Visiting, reference: str) -> Response:
    task, annotator = _read_task(visit, reference), _annotator(visit)
    record, order = task.record, task.sample.order
    # Even a total over other runs could give away what somebody said of the next one.
    people = _people(visit, task).on_runs_of(annotator)
    own = people.only(annotator)
    done = own.grid().scored.ravel()[order]
    first_open = int(np.append(done, False).argmin()) + 1
    at = min(visit.position("at") or first_open, order.size + 1)
    found = entries(visit.store, record, runs_at(visit.store, record, order[at - 1 : at].tolist()))
    entry = found[0] if found else None
    others = _labels_on(visit, task, entry.run.key) if entry else {}
    given = others.pop(annotator, None)
    # What is to stay hidden is not even sent to the template.
    return show_experiment(
        visit,
        "labels",
        record,
        task=task,
        run=entry and entry.run,
        example=entry and entry.example,
        annotator=annotator,
        has_named_key=caller().name is not None,
        given=given,
        other_labels=list(others.values()) if given and given.has_answer else [],
        at=at,
        first_open=first_open,
        labelled=int(done.sum()),
        size=order.size,
        people=people,
        **_against_judge(task, own),
    )


@router.get("/experiments/{reference}/people")
def everyones_labels(visit: Visiting, reference: str) -> Response:
    task = _read_task(visit, reference)
    record, people = task.record, _people(visit, task)
    disputed = people.disputed
    pager = visit.pager(_DISPUTES_PER_PAGE).of(len(disputed))
    cells = [
        run.ordinal * record.repetitions + run.repetition - 1
        for run in disputed[pager.start :][: pager.size]
    ]
    return show_experiment(
        visit,
        "people",
        record,
        task=task,
        people=people,
        counts=Counter(each.annotator for each in people.answers),
        entries=entries(visit.store, record, runs_at(visit.store, record, cells)),
        pager=pager,
        **_against_judge(task, people),
    )


@router.post("/experiments/{reference}/labels")
def store_label(
    visit: Visiting,
    reference: str,
    run: Field = "",
    choice: Field = "",
    value: Field = "",
    note: Field = "",
    withdraw: Field = "",
    leave_for: Field = "",
) -> Response:
    """With `leave_for`, the address of a link that was followed, only the note is stored."""
    task, at = _read_task(visit, reference), visit.position("at")
    record, key = task.record, RunKey.parse(run)
    if key is None or key.experiment_id != record.id:
        raise UsageError(f"{run!r} is no run of {record.name!r}.")
    # A browser sends every line break as CR LF.
    explanation = re.sub("\r\n?", "\n", note) if note.strip() else None
    if withdraw:
        label, following = None, task.address(at)
    elif leave_for:
        label = EvaluationResult(*_stored_answer(visit, task, key), explanation)
        following = own_page(leave_for)
    else:
        label = EvaluationResult(*_read_answer(task, choice, value), explanation)
        following = task.address(at and at + 1)
    client = visit.request.app.state.client
    add_evaluation(run, task.name, label, annotator=_annotator(visit), client=client)
    return RedirectResponse(following, 303)


@router.post("/annotator")
def set_annotator(visit: Visiting, annotator: Field = "", back: Field = "") -> Response:
    """Without a named key, the browser remembers who labels in it."""
    name = read_annotator(annotator) if annotator.strip() else ""
    response = RedirectResponse(own_page(back), 303)
    response.set_cookie(_NAME_COOKIE, quote(name, safe=""), _NAME_SECONDS, httponly=True)
    return response


def _annotator(visit: Visit) -> str | None:
    return caller().name or unquote(visit.request.cookies.get(_NAME_COOKIE, "")) or None


def _people(visit: Visit, task: Task) -> People:
    people = load_people(visit.store, task.record, task.name)
    return people if task.judge is None else as_judged(people, task.results.metrics[task.judge])


def _against_judge(task: Task, people: People) -> dict[str, object]:
    agreement, obstacle = None, None
    if task.judge is not None and people.by_run:
        try:
            agreement = agreement_between(task.results, task.judge, people.grid(), people, _ALPHA)
        except UsageError as error:
            obstacle = str(error)
    return {"agreement": agreement, "obstacle": obstacle}


def _read_task(visit: Visit, reference: str) -> Task:
    record = visit.experiment(reference)
    results = visit.cache.verdicts(record)
    grids = {
        name: grid
        for name, grid in results.metrics.items()
        if not grid.by_people and grid.scored.any()
    }
    judges = sorted(grids, key=lambda name: grids[name].evaluator.kind != "LLM")
    default = None if visit.choice("name", [_WITHOUT_JUDGE]) else next(iter(judges), None)
    judge = visit.choice("judge", judges) or default
    return Task(record, results, judges, judge, visit.cache.sample(record, judge))


def _labels_on(visit: Visit, task: Task, run: RunKey) -> dict[str | None, EvaluationRow]:
    rows = visit.store.evaluations(run.experiment_id, [run.ordinal], by_person=True)
    wanted = run.repetition, task.name
    return {row.annotator: row for row in rows if (row.repetition, row.name) == wanted}


def _stored_answer(visit: Visit, task: Task, run: RunKey) -> Choice:
    own = _labels_on(visit, task, run).get(_annotator(visit))
    return Choice(own.score, own.label) if own else Choice(None, None)


def _read_answer(task: Task, choice: str, value: str) -> Choice:
    if choice in task.choices:
        return task.choices[choice][1]
    if choice or not value.strip():
        raise UsageError("Choose one of the labels that the page offers, or enter a value.")
    if not task.takes_scores:
        return Choice(None, value.strip())
    score, bounds = read_number("A score", value), task.grid and task.grid.evaluator.bounds
    if bounds and not bounds[0] <= score <= bounds[1]:
        raise UsageError(
            f"{task.judge!r} scores from {bounds[0]:g} to {bounds[1]:g}, not {score:g}."
        )
    # A score that only one of the judge's labels has is stored with that label.
    same = [each for each in task.answers.choices if each.score == score]
    return same[0] if len(same) == 1 else Choice(score, None)
