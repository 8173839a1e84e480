"""Labelling a random sample of runs, without seeing what the judge or other people said."""

import json
from collections import Counter
from dataclasses import dataclass
from urllib.parse import quote, unquote

import numpy as np
from fastapi import Response

from evalbook.analysis.agreement import Agreement, People, agreement_between, as_judged, load_people
from evalbook.analysis.labelling import Answers, Choice, Sample, next_open
from evalbook.analysis.results import Flags, Results, ScoreGrid
from evalbook.api.labels import add_evaluation, read_annotator
from evalbook.errors import UsageError
from evalbook.records import EvaluationResult
from evalbook.report.html.environment import url
from evalbook.report.html.experiment import entries, runs_at
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunKey
from evalbook.server.pages.experiments import show_experiment
from evalbook.server.pages.forms import Submission, Submitted, about
from evalbook.server.pages.visits import Visit, Visiting, new_router, own_page, read_number
from evalbook.store.callers import caller

_ALPHA = 0.05
_WITHOUT_JUDGE = "human"
_END = "end"
_NAME_COOKIE = "evalbook_annotator"
_NAME_SECONDS = 365 * 24 * 3600
_DISPUTES_PER_PAGE = 50
_MISTAKES_SHOWN = 100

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
        """It spells out the experiment, metric and run, since defaults and places change."""
        name, record = None if self.judge else self.name, self.record
        run = None if at is None else self._run_at(at)
        return url("experiments", record.id, page, judge=self.judge, name=name, run=run)

    def place_of(self, run: str | None) -> int | None:
        """From 1. Runs that finish later take places between the others."""
        if run == _END:
            return self.sample.order.size + 1
        if (key := RunKey.parse(run or "")) is None:
            return None
        places = np.flatnonzero(self.sample.order == cell_of(self.record, key))
        return int(places[0]) + 1 if places.size else None

    def answered_by(self, people: People) -> Flags:
        """In the sample's order."""
        return people.grid().scored.ravel()[self.sample.order]

    def _run_at(self, at: int) -> str:
        if at > self.sample.order.size:
            return _END
        ordinal, earlier = divmod(int(self.sample.order[at - 1]), self.record.repetitions)
        return RunKey(self.record.id, ordinal, earlier + 1).id


@router.get("/experiments/{reference}/labels")
def labels(visit: Visiting, reference: str) -> Response:
    task, annotator = _read_task(visit, reference), annotator_of(visit)
    record, order = task.record, task.sample.order
    # Even a total over other runs could give away what somebody said of the next one.
    people = _people(visit, task).on_runs_of(annotator)
    own = people.only(annotator)
    done = task.answered_by(own)
    first_open = next_open(done, 0)
    at = min(task.place_of(visit.text("run")) or visit.position("at") or first_open, order.size + 1)
    found = entries(visit.store, record, runs_at(visit.store, record, order[at - 1 : at].tolist()))
    entry = found[0] if found else None
    others = labels_on(visit, task, entry.run.key) if entry else {}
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
    cells = [cell_of(record, run) for run in disputed[pager.start :][: pager.size]]
    judged = _against_judge(task, people)
    agreement = judged["agreement"]
    wrong = agreement.mistakes[:_MISTAKES_SHOWN] if isinstance(agreement, Agreement) else []
    mistaken = [cell_of(record, key) for key in map(RunKey.parse, wrong) if key]
    return show_experiment(
        visit,
        "people",
        record,
        task=task,
        people=people,
        counts=Counter(each.annotator for each in people.answers),
        entries=entries(visit.store, record, runs_at(visit.store, record, cells)),
        mistakes=entries(visit.store, record, runs_at(visit.store, record, mistaken)),
        pager=pager,
        **judged,
    )


@router.post("/experiments/{reference}/labels")
def store_label(visit: Visiting, reference: str, form: Submitted) -> Response:
    """With `leave_for`, the address of a link that was followed, only the note is stored."""
    task, key = _read_task(visit, reference), RunKey.parse(form["run"])
    if key is None or key.experiment_id != task.record.id:
        raise UsageError(f"{form['run']!r} is no run of {task.record.name!r}.")
    annotator = annotator_in(visit, form)
    own = labels_on(visit, task, key).get(annotator)
    old = EvaluationResult(own.score, own.label, own.explanation) if own else EvaluationResult()
    at = task.place_of(key.id) or 0
    if form["withdraw"]:
        form.require_seen("note", old.explanation)
        new, following, said = EvaluationResult(), task.address(at or None), "Withdrew the label."
    elif form["leave_for"]:
        new = EvaluationResult(old.score, old.label, _read_note(form, old))
        following, said = own_page(form["leave_for"]), "Saved."
    else:
        with about("value"):
            answer = read_answer(task, form["choice"], form["value"])
        new, said = EvaluationResult(*answer, _read_note(form, old)), "Saved the label."
        following = task.address(_place_after(visit, task, annotator, at))
    if new != old:
        client = visit.request.app.state.client
        add_evaluation(key.id, task.name, new, annotator=annotator, client=client)
    return remembering(annotator, form.saved(following, said))


@router.post("/annotator")
def set_annotator(form: Submitted) -> Response:
    name = _read_name(form)
    said = f"You are labelling as {name}." if name else "You are labelling without a name."
    return remembering(name, form.saved(own_page(form["back"]), said))


def annotator_in(visit: Visit, form: Submission) -> str | None:
    given = _read_name(form) if "annotator" in form.typed else annotator_of(visit)
    return given or caller().name


def _read_name(form: Submission) -> str | None:
    with about("annotator"):
        return read_annotator(form["annotator"]) if form["annotator"].strip() else None


def remembering(name: str | None, response: Response) -> Response:
    """Without a named key, the browser remembers who labels in it."""
    if caller().name is None:
        response.set_cookie(_NAME_COOKIE, quote(name or "", safe=""), _NAME_SECONDS, httponly=True)
    return response


def _read_note(form: Submission, old: EvaluationResult) -> str | None:
    if (note := form.edited("note", old.explanation)) is None:
        return old.explanation
    return note if note.strip() else None


def _place_after(visit: Visit, task: Task, annotator: str | None, at: int) -> int:
    """Where an answer at this place leads. Whoever corrects one is going through their labels."""
    done = task.answered_by(_people(visit, task).only(annotator))
    if at and done[at - 1]:
        return at + 1
    done[at - 1 : at] = True
    return next_open(done, at)


def cell_of(record: ExperimentRecord, run: RunKey) -> int:
    return run.ordinal * record.repetitions + run.repetition - 1


def annotator_of(visit: Visit) -> str | None:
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


def judges_of(results: Results) -> list[str]:
    """The metrics that people can check, a model's first."""
    grids = results.metrics
    names = (name for name, grid in grids.items() if not grid.by_people and grid.scored.any())
    return sorted(names, key=lambda name: grids[name].evaluator.kind != "LLM")


def _read_task(visit: Visit, reference: str) -> Task:
    record = visit.experiment(reference)
    results = visit.cache.verdicts(record)
    judges = judges_of(results)
    judge = visit.choice("judge", judges)
    if judge is None and not visit.choice("name", [_WITHOUT_JUDGE]):
        judge = _default_judge(visit, record, judges)
    return Task(record, results, judges, judge, visit.cache.sample(record, judge))


def _default_judge(visit: Visit, record: ExperimentRecord, judges: list[str]) -> str | None:
    """None while the only labels are those that were given without one."""

    def has_labels(name: str) -> bool:
        return bool(load_people(visit.store, record, name).by_run)

    if has_labels(_WITHOUT_JUDGE) and not any(has_labels(f"{each}_human") for each in judges):
        return None
    return next(iter(judges), None)


def labels_on(visit: Visit, task: Task, run: RunKey) -> dict[str | None, EvaluationRow]:
    rows = visit.store.evaluations(run.experiment_id, [run.ordinal], by_person=True)
    wanted = run.repetition, task.name
    return {row.annotator: row for row in rows if (row.repetition, row.name) == wanted}


def read_answer(task: Task, choice: str, value: str) -> Choice:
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
