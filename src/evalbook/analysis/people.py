"""What each person said of the runs, and how well they agree with each other."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from evalbook.analysis.results import ScoreGrid
from evalbook.binding.returns import BOOLEAN_LABELS, folded
from evalbook.rows.experiments import Code, EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import Answer, RunKey
from evalbook.stats.agreement import interval_distances, krippendorff_alpha, nominal_distances
from evalbook.store.consensus import mean_score, most_said
from evalbook.store.protocol import Store

Level: TypeAlias = Literal["nominal", "interval"]

_RUNS_PER_PAGE = 20_000


@dataclass(frozen=True)
class People:
    """The labels of one name."""

    record: ExperimentRecord
    name: str
    by_run: dict[RunKey, list[Answer]]

    def in_words(self, meanings: Mapping[str | None, float]) -> "People":
        """With each bool or bare score as the judge's word for it, if others gave its words."""
        counts = Counter(meanings.values())
        word_for = {score: word for word, score in meanings.items() if word and counts[score] == 1}
        said = {folded(each.label) for each in self.answers if each.label}
        if said.isdisjoint(map(folded, word_for.values())):
            return self

        def worded(answer: Answer) -> Answer:
            is_bare = answer.label in BOOLEAN_LABELS or _is_number(answer)
            word = word_for.get(answer.score) if is_bare and answer.score is not None else None
            return answer._replace(label=word) if word else answer

        return _grouped(self.record, self.name, map(worded, self.answers))

    @property
    def answers(self) -> Iterable[Answer]:
        return (each for answers in self.by_run.values() for each in answers)

    @property
    def annotators(self) -> list[str | None]:
        return sorted({each.annotator for each in self.answers}, key=lambda name: name or "")

    @cached_property
    def shared(self) -> dict[RunKey, list[Answer]]:
        """The runs that several people labelled."""
        return {run: answers for run, answers in self.by_run.items() if len(answers) > 1}

    @cached_property
    def level(self) -> Level:
        """Numbers are nearer or further apart. Words are the same or not, whatever they score."""
        answers = (each for answers in self.shared.values() for each in answers)
        return "interval" if all(map(_is_number, answers)) else "nominal"

    @property
    def alpha(self) -> float | None:
        units = self.shared.values()
        if self.level == "interval":
            scores = ([each.score or 0.0 for each in unit] for unit in units)
            return krippendorff_alpha(scores, interval_distances)
        return krippendorff_alpha(map(_votes, units), nominal_distances)

    @property
    def disputed(self) -> list[RunKey]:
        return [run for run, answers in self.shared.items() if len(set(_votes(answers))) > 1]

    def only(self, annotator: str | None) -> "People":
        own = (each for each in self.answers if each.annotator == annotator)
        return _grouped(self.record, self.name, own)

    def on_runs_of(self, annotator: str | None) -> "People":
        return People(
            self.record, self.name, {run: self.by_run[run] for run in self.only(annotator).by_run}
        )

    def grid(self) -> ScoreGrid:
        """Their consensus as the store has it, without the time that loading a metric takes."""
        shape = self.record.example_count, self.record.repetitions
        scored, nowhere = np.zeros(shape, bool), np.zeros(shape, bool)
        score, label = np.full(shape, np.nan), np.full(shape, None)
        for run, answers in self.by_run.items():
            cell, mean, word = cell_of(run), mean_score(answers), most_said(answers)
            scored[cell] = mean is not None or word is not None
            score[cell], label[cell] = np.nan if mean is None else mean, word
        evaluator = EvaluatorRecord(Code(self.name), "HUMAN")
        return ScoreGrid(evaluator, scored, nowhere, nowhere, nowhere, score, label, by_people=True)


def load_people(store: Store, record: ExperimentRecord, name: str) -> People:
    step = max(1, _RUNS_PER_PAGE // record.repetitions)
    starts = range(0, record.example_count, step)
    pages = (store.answers(record.id, name, start, start + step) for start in starts)
    answers = (each for page in pages for each in page)
    given = (each for each in answers if each.score is not None or (each.label or "").strip())
    return _grouped(record, name, given)


def cell_of(run: RunKey) -> tuple[int, int]:
    return run.ordinal, run.repetition - 1


def winners(answers: list[Answer]) -> list[Answer]:
    """One of each answer that no other outnumbers."""
    votes = _votes(answers)
    return [answers[votes.index(each)] for each in statistics.multimode(votes)]


def _grouped(record: ExperimentRecord, name: str, answers: Iterable[Answer]) -> People:
    by_run = defaultdict(list)
    for each in answers:
        by_run[RunKey(record.id, each.ordinal, each.repetition)].append(each)
    return People(record, name, dict(by_run))


def _is_number(answer: Answer) -> bool:
    return answer.score is not None and answer.label in (None, f"{answer.score:g}")


def _votes(answers: list[Answer]) -> list[str | float | None]:
    """Their words if all gave one, and else the scores of those who gave one."""
    has_words = all(each.label is not None for each in answers)
    return [
        folded(each.label or "") if has_words or each.score is None else each.score
        for each in answers
    ]
