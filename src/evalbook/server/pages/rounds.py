"""Checking a verdict: a round of pairs of outputs, labelled blind.

A round is fixed in its address before any result is seen, so people share one by its link.
"""

from dataclasses import dataclass
from functools import cached_property

from fastapi import Response
from fastapi.responses import RedirectResponse

from evalbook.analysis.agreement import load_people
from evalbook.analysis.groups import Outlines
from evalbook.analysis.pairing import pair_examples
from evalbook.analysis.results import Flags
from evalbook.api.labels import add_evaluation
from evalbook.errors import UsageError
from evalbook.records import EvaluationResult
from evalbook.report.html.environment import url
from evalbook.report.html.experiment import Entry, entries, runs_at
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import IN_A_PAIR, RunKey
from evalbook.server.pages import labelling
from evalbook.server.pages.compare import read_sides
from evalbook.server.pages.forms import Submitted, about
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.store.callers import caller

SIZES = (30, 60, 120, 240)
_USUAL_SIZE = 60
_PLACES = ("a", "b")

router = new_router()


@dataclass(frozen=True)
class Round:
    visit: Visit
    baseline: ExperimentRecord
    task: labelling.Task
    """Of the candidate."""

    @cached_property
    def pairs(self) -> dict[int, tuple[RunKey, RunKey]]:
        """By the place of the candidate's run in its grid."""
        store, candidate = self.visit.store, self.task.record
        before, after = (Outlines(store, each) for each in (self.baseline, candidate))
        pairing = pair_examples(before, after, cluster=False)
        olds = dict(zip(pairing.candidate.tolist(), pairing.baseline.tolist(), strict=True))
        pairs = {}
        for given in filter(None, (self.visit.text("round") or "").split(".")):
            cell = int(given) if given.isascii() and given.isdecimal() else -1
            ordinal, earlier = divmod(cell, candidate.repetitions)
            if ordinal not in olds or earlier >= self.baseline.repetitions:
                raise UsageError("This round is not one of these experiments'. Start a new one.")
            old = RunKey(self.baseline.id, olds[ordinal], earlier + 1)
            pairs[cell] = old, RunKey(candidate.id, ordinal, earlier + 1)
        return pairs

    def left(self) -> list[int]:
        done = [self._needs_no_label(each) for each in (self.baseline, self.task.record)]
        return [
            cell
            for cell, keys in self.pairs.items()
            if not all(
                side[k.ordinal, k.repetition - 1] for side, k in zip(done, keys, strict=True)
            )
        ]

    def shown(self, cell: int) -> dict[str, Entry]:
        """The two runs in an order that tells nothing, and is the same at every visit."""
        store, found = self.visit.store, []
        for record, key in zip((self.baseline, self.task.record), self.pairs[cell], strict=True):
            found += entries(
                store, record, runs_at(store, record, [labelling.cell_of(record, key)])
            )
        found.sort(key=lambda each: hash_text(f"{self.task.record.id} {each.run.key.id}"))
        return dict(zip(_PLACES, found, strict=True))

    def address(self, *path: str, **more: object) -> str:
        sides = {"baseline": self.baseline.id, "candidate": self.task.record.id}
        return url("compare", *path, **sides, by=self.visit.text("by"), **more)

    def _needs_no_label(self, record: ExperimentRecord) -> Flags:
        labelled = load_people(self.visit.store, record, self.task.name).grid().scored
        return labelled | self.visit.cache.verdicts(record).runs.failed


@router.get("/compare/labels")
def label_pairs(visit: Visiting) -> Response:
    found, annotator = _read_round(visit), labelling.annotator_of(visit)
    if visit.text("round") is None and (size := visit.choice("size", SIZES)):
        candidate = found.task.record
        comparison = visit.cache.comparison(found.baseline, candidate, None, None)
        keys = comparison._keys_to_label(size, found.task.judge)
        cells = ".".join(str(labelling.cell_of(candidate, new)) for _, new in keys)
        address = found.address("labels", judge=found.task.judge, round=cells or ".")
        return RedirectResponse(address, 303)
    left = found.left()
    # People who share a round start at different pairs, so that they seldom label one twice.
    at = left[int(hash_text(annotator), 16) % len(left) if annotator else 0] if left else None
    visit.watched = []  # It must not change under somebody who is reading.
    return visit.show(
        "round",
        round=found,
        task=found.task,
        sizes=SIZES,
        usual_size=_USUAL_SIZE,
        left=len(left),
        at=at,
        shown=None if at is None else found.shown(at),
        annotator=annotator,
        has_named_key=caller().name is not None,
    )


@router.post("/compare/labels")
def store_pair(visit: Visiting, form: Submitted) -> Response:
    found, annotator = _read_round(visit), labelling.annotator_in(visit, form)
    task, cells = found.task, {str(cell): cell for cell in found.pairs}
    if form["pair"] not in cells:
        raise UsageError("That pair is not in this round.")
    labels = {}
    for place, (run, *_) in found.shown(cells[form["pair"]]).items():
        if run.error is None:
            with about(f"value.{place}"):
                answer = labelling.read_answer(
                    task, form[f"choice.{place}"], form[f"value.{place}"]
                )
            earlier = labelling.labels_on(visit, task, run.key).get(annotator)
            note = form[f"note.{place}"].strip() or (earlier.explanation if earlier else None)
            labels[run.key.id] = EvaluationResult(*answer, note, metadata={IN_A_PAIR: True})
    for run_id, label in labels.items():
        client = visit.request.app.state.client
        add_evaluation(run_id, task.name, label, annotator=annotator, client=client)
    return labelling.remembering(annotator, form.saved(visit.here()))


def _read_round(visit: Visit) -> Round:
    baseline, candidate = read_sides(visit)
    old, new = map(visit.cache.verdicts, (baseline, candidate))
    judges = [
        name
        for name in labelling.judges_of(new)
        if new.metrics[name].has_scores and name in old.metrics and old.metrics[name].has_scores
    ]
    if not judges:
        raise UsageError("No evaluator has scored both sides, so there is no verdict to check.")
    judge = visit.choice("judge", judges) or judges[0]
    sample = visit.cache.sample(candidate, judge)
    return Round(visit, baseline, labelling.Task(candidate, new, judges, judge, sample))
