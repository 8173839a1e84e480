"""How well people agree with each other, and a judge with them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from evalbook.analysis.display import Reported
from evalbook.analysis.groups import Outlines, own_clusters
from evalbook.analysis.results import Flags, Floats, Indices, Results, ScoreGrid, example_means
from evalbook.analysis.summary import likely_bounds
from evalbook.binding.evaluator import BOOLEAN_LABELS, folded
from evalbook.errors import UsageError, suggest
from evalbook.rows.experiments import Code, EvaluatorRecord, ExperimentRecord
from evalbook.rows.results import IN_A_PAIR, Answer, RunKey
from evalbook.stats.agreement import (
    Confusion,
    corrected_mean,
    interval_distances,
    krippendorff_alpha,
    nominal_distances,
)
from evalbook.stats.tests import Interval
from evalbook.store.labels import mean_score, most_said
from evalbook.store.protocol import Store

Level: TypeAlias = Literal["nominal", "interval"]

_RUNS_PER_PAGE = 20_000

_MAX_LABELS_SHOWN = 5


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

    @property
    def in_pairs(self) -> Flags:
        """The runs that are labelled only because a round of pairs chose them."""
        found = np.zeros((self.record.example_count, self.record.repetitions), bool)
        for run, answers in self.by_run.items():
            found[cell_of(run)] = all(IN_A_PAIR in (each.metadata or "") for each in answers)
        return found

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


@dataclass(frozen=True, repr=False)
class Agreement(Reported):
    """How often a judge says what people say, and its mean once corrected by their labels."""

    judge: str
    human: str
    n: int
    """Runs that have both a verdict and a label, without the `tied` ones."""
    unlabelled: int
    """Runs that have only the judge's verdict."""
    unjudged: int
    """Runs that succeeded and have no verdict. They are left out."""
    failed: int
    """Runs whose task failed. Each counts as the worst score in both means."""
    accuracy: float
    kappa: float | None
    """Cohen's. `None` when both sides always say one and the same thing."""
    confusion: dict[str, dict[str, int]]
    """Counts by the person's label, then by the judge's."""
    judge_mean: float | None
    corrected_mean: float | None
    """An estimate of the mean had people labelled every run. `None` without scores, and while one
    of the judge's usual verdicts has no label."""
    interval: Interval | None
    alpha: float
    annotators: list[str | None] = field(default_factory=list, kw_only=True)
    """Who labelled. `None` stands for the labels that have no name."""
    shared: int = field(default=0, kw_only=True)
    """Runs that several people labelled."""
    krippendorff_alpha: float | None = field(default=None, kw_only=True)
    """How well people agree on those: 1 always, 0 by chance. `None` if no two labels differ."""
    level: Level = field(default="nominal", kw_only=True)
    """Whether that compares words, or the distance between numbers."""
    disputed: list[str] = field(default_factory=list, kw_only=True)
    """The ids of the runs on which people differ."""
    tied: int = field(default=0, kw_only=True)
    """Judged runs on which people have no majority. Their answers share the run equally in
    `accuracy` and `kappa`, and are not in `confusion`."""
    mistakes: list[str] = field(default_factory=list, kw_only=True)
    """The ids of the runs on which the judge and people's majority differ."""


def measure_agreement(
    results: Results, judge_name: str, human_name: str, alpha: float
) -> Agreement:
    _, human = _metric(results, judge_name), _metric(results, human_name)
    if judge_name == human_name:
        raise UsageError(f"judge and human are both {judge_name!r}. Name two metrics.")
    people = load_people(results.store, results.record, human_name)
    return agreement_between(results, judge_name, human, people, alpha)


def agreement_between(
    results: Results, judge_name: str, labels: ScoreGrid, people: People, alpha: float
) -> Agreement:
    """A verdict is set beside people's majority, and the mean is corrected by their mean."""
    judge, human_name = results.metrics[judge_name], people.name
    people = as_judged(people, judge)
    human, tied = _by_majority(labels, people)
    human = _spelt_as(judge, human)
    both, tied = judge.scored & human.scored, judge.scored & tied
    if not both.any():
        raise UsageError(
            f"People are tied on every judged run that has {human_name!r}. Label more runs, "
            "or have another person label these."
            if tied.any()
            else f"No run has both {judge_name!r} and {human_name!r}. "
            "Label some of the judged runs with add_evaluation."
        )
    meanings = _meanings(judge)
    human_scores = _scores_of(human, meanings)
    has_scores = not np.isnan(judge.score[both] + human_scores[both]).any()
    if by_words := _share_labels(judge, human, both):
        confusion = Confusion(zip(human.label[both], judge.label[both], strict=True))
    elif has_scores:
        pairs = zip(human_scores[both], judge.score[both], strict=True)
        confusion = Confusion((_score_class(one), _score_class(other)) for one, other in pairs)
    else:
        raise UsageError(
            f"{judge_name!r} gives {_vocabulary(judge)} and {human_name!r} gives "
            f"{_vocabulary(human)}, which cannot be matched. Label with the judge's own "
            "labels, or with its scores."
        )

    differs = human.label != judge.label if by_words else ~np.isclose(human_scores, judge.score)
    mistakes = np.argwhere(both & differs).tolist()
    overall = _with_ties(confusion, judge, people, by_words)
    human_scores = _with_means(human_scores, people, meanings)
    worst = judge.worst_score()
    clusters = own_clusters(Outlines(results.store, results.record))
    mean, interval = (
        _corrected(judge, human_scores, people.in_pairs, alpha, clusters)
        if has_scores
        else (None, None)
    )
    if mean is not None:
        seen = np.append(judge.counting_failures(worst), human_scores)
        bounds = likely_bounds(judge.evaluator.bounds, seen)
        low, high = min(bounds[0], *human_scores[both]), max(bounds[1], *human_scores[both])
        mean = float(np.clip(mean, low, high))
        if interval:
            interval = (
                float(np.clip(interval[0], low, high)),
                float(np.clip(interval[1], low, high)),
            )
    return Agreement(
        judge=judge_name,
        human=human_name,
        n=confusion.total,
        unlabelled=int((judge.scored & ~both & ~tied).sum()),
        unjudged=int((results.runs.present & ~judge.failed & ~judge.scored).sum()),
        failed=int(judge.failed.sum()),
        accuracy=overall.accuracy,
        kappa=overall.kappa,
        confusion=confusion.matrix(),
        judge_mean=_mean_by_example(judge.counting_failures(worst)),
        corrected_mean=mean,
        interval=interval,
        alpha=alpha,
        annotators=people.annotators,
        shared=len(people.shared),
        krippendorff_alpha=people.alpha,
        level=people.level,
        disputed=[run.id for run in people.disputed],
        tied=int(tied.sum()),
        mistakes=[RunKey(results.record.id, at, earlier + 1).id for at, earlier in mistakes],
    )


def _corrected(
    judge: ScoreGrid, human: Floats, in_pairs: Flags, alpha: float, clusters: Indices | None
) -> tuple[float | None, Interval | None]:
    """The label of a run that was chosen in a pair speaks for that run alone."""
    unlabelled = ~np.isnan(judge.score) & np.isnan(human)
    own = in_pairs & ~np.isnan(judge.score + human) & unlabelled.any()
    others, worst = np.where(own, np.nan, judge.score), judge.worst_score()
    mean, interval = corrected_mean(others, human, judge.failed, worst, alpha, clusters)
    if mean is None or not own.any():
        return mean, interval
    shift = float((human[own] - mean).sum() / (~np.isnan(judge.score) | judge.failed).sum())
    return mean + shift, interval and (interval[0] + shift, interval[1] + shift)


def peoples_scores(results: Results, metric: str, name: str, others: Sequence[Results]) -> Floats:
    """The labels on the metric's scale, with NaN for none. `others` teach more of its words."""
    judge, labels = results.metrics[metric], results.metrics.get(name)
    if labels is None:
        return np.full(judge.score.shape, np.nan)
    meanings: dict[str | None, float] = {}
    for side in (*others, results):
        meanings |= _meanings(side.metrics[metric])
        labels = _spelt_as(side.metrics[metric], labels)
    people = load_people(results.store, results.record, name)
    return _with_means(_scores_of(labels, meanings), people, meanings)


def as_judged(people: People, judge: ScoreGrid) -> People:
    """So that "yes" and True are one answer, where the judge's "yes" scores 1."""
    return people.in_words(_meanings(judge))


def _with_ties(confusion: Confusion, judge: ScoreGrid, people: People, by_words: bool) -> Confusion:
    """Runs on which people differ are the hard ones, so leaving them out flatters the judge."""
    meanings = {folded(word): score for word, score in _meanings(judge).items() if word}
    spellings = {folded(each): each for each in confusion.classes}

    def class_of(label: str | None, score: float | None) -> str:
        word = folded(label or "")
        score = meanings.get(word) if score is None else score
        if by_words or score is None:
            return spellings.get(word, word)
        return _score_class(score)

    tied = {
        cell: answers
        for run, given in people.shared.items()
        if len(answers := winners(given)) > 1 and judge.scored[cell := cell_of(run)]
    }
    # Accuracy and kappa are ratios, so whole multiples can stand for the shares.
    whole = math.lcm(*map(len, tied.values()))
    counts = Counter({pair: count * whole for pair, count in confusion.cells.items()})
    for cell, answers in tied.items():
        verdict = class_of(judge.label[cell], judge.score[cell])
        for each in answers:
            counts[class_of(each.label, each.score), verdict] += whole // len(answers)
    return Confusion(counts)


def _by_majority(labels: ScoreGrid, people: People) -> tuple[ScoreGrid, Flags]:
    """The grid with the majority's own answer in place of a mean, and the runs that have none."""
    scored, score, label = labels.scored.copy(), labels.score.copy(), labels.label.copy()
    tied = np.zeros_like(scored)
    for blank in (each for each in set(label[scored]) if each is not None and not each.strip()):
        scored &= (label != blank) | ~np.isnan(score)
    for run, answers in people.shared.items():
        cell, (first, *others) = cell_of(run), winners(answers)
        most = None if others else first
        scored[cell], tied[cell] = most is not None, most is None
        score[cell] = np.nan if most is None or most.score is None else most.score
        label[cell] = most and most.label
    return replace(labels, scored=scored, score=score, label=label), tied


def _metric(results: Results, name: str) -> ScoreGrid:
    if not isinstance(name, str) or name not in results.metrics:
        raise UsageError(
            f"{results.record.name!r} has no metric {name!r}. {suggest(str(name), results.metrics)}"
        )
    return results.metrics[name]


def _spelt_as(judge: ScoreGrid, human: ScoreGrid) -> ScoreGrid:
    """A label that is one of the judge's but for case or outer spaces is that label."""
    verdicts = set(judge.label[judge.scored]) - {None}
    spellings = {folded(verdict): verdict for verdict in sorted(verdicts)}
    labels = human.label.copy()
    for label in set(human.label[human.scored]) - verdicts - {None}:
        labels[human.label == label] = spellings.get(folded(label), label)
    return replace(human, label=labels)


def _mean_by_example(scores: Floats) -> float | None:
    return None if np.isnan(scores).all() else float(np.nanmean(example_means(scores)))


def _meanings(judge: ScoreGrid) -> dict[str | None, float]:
    """The score of each label to which the judge always gives the same."""
    known = judge.scored & ~np.isnan(judge.score)
    pairs = set(zip(judge.label[known].tolist(), judge.score[known].tolist(), strict=True))
    counts = Counter(label for label, _ in pairs)
    seen = {label: score for label, score in pairs if counts[label] == 1}
    return dict((judge.evaluator.choices or {}).items()) | seen


def _scores_of(human: ScoreGrid, meanings: dict[str | None, float]) -> Floats:
    """People's scores. A label without one takes the score that the judge gives that label."""
    scores = human.score.copy()
    for cell in map(tuple, np.argwhere(human.scored & np.isnan(scores))):
        scores[cell] = meanings.get(human.label[cell], np.nan)
    return scores


def _with_means(scores: Floats, people: People, meanings: dict[str | None, float]) -> Floats:
    """Where several people labelled a run, the mean of their scores."""
    means = scores.copy()
    of_word = {folded(word): score for word, score in meanings.items() if word is not None}
    for run, answers in people.shared.items():
        given = (
            of_word.get(folded(each.label or "")) if each.score is None else each.score
            for each in answers
        )
        known = [each for each in given if each is not None]
        means[cell_of(run)] = sum(known) / len(known) if known else np.nan
    return means


def _share_labels(judge: ScoreGrid, human: ScoreGrid, both: Flags) -> bool:
    """Whether both sides label in the same words. A bool's label only spells out its score."""
    verdicts, labels = set(judge.label[judge.scored]), set(human.label[both])
    if None in labels or None in set(judge.label[both]):
        return False
    return bool(labels & verdicts) and not (
        labels & BOOLEAN_LABELS and not verdicts & BOOLEAN_LABELS
    )


def _score_class(score: float) -> str:
    return f"{score + 0.0:.12g}"  # Adding 0.0 turns -0.0 into 0.0.


def _vocabulary(grid: ScoreGrid) -> str:
    labels = sorted(set(grid.label[grid.scored]) - {None})[:_MAX_LABELS_SHOWN]
    return f"labels such as {', '.join(map(repr, labels))}" if labels else "only scores"
