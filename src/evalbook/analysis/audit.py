"""Reads a dataset's experiments for what they say of its examples."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from evalbook.analysis.changes import Stored
from evalbook.analysis.display import Reported
from evalbook.analysis.duplicates import Duplicates, find_duplicates, plain
from evalbook.analysis.groups import Outlines, clusters_among
from evalbook.analysis.pairing import shared_scale
from evalbook.analysis.results import Floats, Indices, ScoreGrid, example_means, load_results
from evalbook.binding.fingerprints.changes import portable_parts
from evalbook.errors import UsageError, suggest
from evalbook.rows.datasets import ExampleOutline, Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow
from evalbook.stats.means import detectable_effect, paired_test
from evalbook.store.paging import by_position, chunks, examples_by_id, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store
from evalbook.values import Json, canonical, decode

KEPT = "evalbook_kept"
"""An example with this key in its metadata was looked at, and is no suspect."""

Reader: TypeAlias = Callable[[Json, Json, EvaluationRow], Json]
"""The answer that an evaluation read from an output, given the expected value."""

_ALPHA = 0.05
_PAIRS_MEASURED = 20


@dataclass(frozen=True)
class Suspect:
    """An example whose expected value may be wrong."""

    example_id: str
    suggested: Json
    agreeing: int
    """How many systems give that answer."""
    systems: int
    """How many were scored on the example."""
    expected: Json


@dataclass(frozen=True)
class Sensitivity:
    """The smallest change that a comparison finds 80% of the time."""

    detectable: float
    with_twice_the_examples: float
    with_twice_the_repetitions: float | None
    """`None` until a system has run an example twice."""
    too_small: bool
    """Not even a change over the metric's whole range would be found."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Audit(Reported):
    """Leads on a dataset's wrong answers and duplicates, and what it can show."""

    dataset: str
    examples: int
    duplicates: list[Duplicates]
    metric: str | None = None
    """`None` without a scored experiment. Only `duplicates` are then known."""
    systems: int = 0
    suspects: list[Suspect] = field(default_factory=list)
    """The likeliest first."""
    flaky: list[str] = field(default_factory=list)
    """The ids of the examples that one system both passes and fails."""
    always_passed: list[str] = field(default_factory=list)
    never_passed: list[str] = field(default_factory=list)
    sensitivity: Sensitivity | None = None


class _Scored(NamedTuple):
    """An experiment, on the audited examples that it has with the same input and expected value."""

    stored: Stored
    places: Indices
    """Among the audited examples, in rising order."""
    ordinals: Indices
    scores: Floats
    """By example and repetition. A failed run has none, since it gave no answer."""


def audit_dataset(
    store: Store,
    name: str,
    selection: Selection,
    experiments: Sequence[Stored],
    metric: str | None,
    read: Reader,
) -> Audit:
    """`experiments` are newest first."""
    metric = _metric_among(experiments, metric)
    rows = list(by_position(store.outlines, selection))
    duplicates = find_duplicates(by_position(store.examples, selection))
    lined_up, grids = _line_up(rows, experiments, metric)
    if metric is None or not lined_up:
        return Audit(dataset=name, examples=len(rows), duplicates=duplicates)
    settings, _ = shared_scale(grids)
    seen = [end(each.scores) for each in lined_up for end in (np.nanmin, np.nanmax)]
    low, high = settings.bounds or (min(0, *seen), max(1, *seen))
    worst, best = (high, low) if settings.direction == "minimize" else (low, high)
    systems: dict[str, list[_Scored]] = defaultdict(list)
    for each in lined_up:  # From here on, 0 is the worst score and 1 the best.
        scaled = (each.scores - worst) / (best - worst)
        systems[_system_of(each.stored.record)].append(each._replace(scores=scaled))

    tally = _Tally(len(rows))
    for runs in systems.values():
        tally.add(runs)
    doubted = np.flatnonzero((tally.failing > 1) & (tally.failing > tally.passing)).tolist()
    open_ones = (at for at in doubted if KEPT not in decode(rows[at].metadata))
    ranked = []
    for places in chunks(open_ones):
        examples = examples_by_id(store, selection, [rows[at].id for at in places])
        outputs = ((at, decode(examples[rows[at].id].output)) for at in places)
        expected = {at: each for at, each in outputs if each is not None}
        for at, (answer, agreeing) in _agreed(systems.values(), expected, metric, read).items():
            if agreeing > max(1, passing := int(tally.passing[at])):
                scored = passing + int(tally.failing[at])
                suspect = Suspect(rows[at].id, answer, agreeing, scored, expected[at])
                ranked.append((-agreeing, passing, at, suspect))

    # One system alone cannot show that an example tells none apart.
    is_tried = tally.passing + tally.failing >= min(2, len(systems))

    def ids(chosen: Iterable[bool]) -> list[str]:
        return [row.id for row in itertools.compress(rows, chosen)]

    return Audit(
        dataset=name,
        examples=len(rows),
        duplicates=duplicates,
        metric=metric,
        systems=len(systems),
        suspects=[suspect for *_, suspect in sorted(ranked)],
        flaky=ids(tally.is_flaky),
        always_passed=ids(is_tried & (tally.lowest == 1)),
        never_passed=ids(is_tried & (tally.highest == 0)),
        sensitivity=_sensitivity(lined_up, len(rows), high - low, tally.noise),
    )


def _metric_among(experiments: Sequence[Stored], wanted: str | None) -> str | None:
    """The one that is wanted, or else the evaluator that most of them have. It gives scores."""
    holders = defaultdict(list)
    for each in experiments:
        names = [*each.record.evaluators, *(e.name for e in each.store.metrics(each.record.id))]
        for name in dict.fromkeys(names):
            holders[name].append(each)
    for name in sorted(holders, key=lambda name: -len(holders[name])):
        for each in holders[name] if wanted in (None, name) else ():
            grid = load_results(*each).metrics.get(name)
            if grid and grid.has_scores and (wanted or not grid.by_people):
                return name
    if wanted is not None:
        raise UsageError(f"No experiment has scores on {wanted!r}. {suggest(str(wanted), holders)}")
    return None


def _line_up(
    rows: Sequence[ExampleOutline], experiments: Iterable[Stored], metric: str | None
) -> tuple[list[_Scored], list[ScoreGrid]]:
    places = {(row.id, row.pairing): at for at, row in enumerate(rows)}
    known: dict[str, tuple[Indices, Indices]] = {}
    lined_up, grids = [], []
    for store, record in experiments if metric else ():
        if (grid := load_results(store, record).metrics.get(metric or "")) is None:
            continue
        if (key := repr(record.selection)) not in known:
            theirs = by_position(store.outlines, record.selection)
            found = np.fromiter((places.get((row.id, row.pairing), -1) for row in theirs), np.intp)
            ordinals = np.argsort(found)[np.count_nonzero(found < 0) :]
            known[key] = found[ordinals], ordinals
        if not np.isnan(scores := grid.score[known[key][1]]).all():
            lined_up.append(_Scored(Stored(store, record), *known[key], scores))
            grids.append(grid.take(slice(0)))
    return lined_up, grids


def _system_of(record: ExperimentRecord) -> str:
    """Equal for reruns. Imported results have no code, and go by their name."""
    code = portable_parts(record.task) or record.task.fingerprint or record.name
    return canonical([code, record.params, sorted(record.models)])


class _Tally:
    """For each example, how the systems fared."""

    def __init__(self, count: int) -> None:
        self.passing, self.failing = np.zeros((2, count), int)
        self.lowest, self.highest = np.full((2, count), np.nan)
        self.is_flaky = np.zeros(count, bool)
        self._squares = self._freedom = 0.0

    @property
    def noise(self) -> float:
        """The variance between one system's runs of one example, or NaN."""
        return self._squares / self._freedom if self._freedom else math.nan

    def add(self, experiments: list[_Scored]) -> None:
        """Of one system. It passes an example if its mean is in the upper half of the range."""
        low, high = np.full((2, self.passing.size), np.nan)
        count, total, squares = np.zeros((3, self.passing.size))
        for _, places, _, scores in experiments:
            low[places] = np.fmin(low[places], np.fmin.reduce(scores, axis=1))
            high[places] = np.fmax(high[places], np.fmax.reduce(scores, axis=1))
            count[places] += (~np.isnan(scores)).sum(axis=1)
            total[places] += np.nansum(scores, axis=1)
            squares[places] += np.nansum(np.square(scores), axis=1)
        ran = count > 0
        self.passing += ran & (total >= count / 2)
        self.failing += ran & (total < count / 2)
        self.lowest, self.highest = np.fmin(self.lowest, low), np.fmax(self.highest, high)
        self.is_flaky |= high - low >= 0.5
        self._squares += float((squares[ran] - total[ran] ** 2 / count[ran]).sum())
        self._freedom += float((count[ran] - 1).sum())


def _agreed(
    systems: Iterable[list[_Scored]], expected: dict[int, Json], metric: str, read: Reader
) -> dict[int, tuple[Json, int]]:
    """By example, the other answer that most systems give, and how many do."""
    # An answer that differs only in form is the evaluator's strictness, and no other answer.
    right = {
        at: {
            canonical(plain(form))
            for form in (each, *(each.values() if type(each) is dict else ()))
        }
        for at, each in expected.items()
    }
    votes: dict[int, Counter[str]] = defaultdict(Counter)
    spelt: dict[tuple[int, str], Json] = {}
    for experiments in systems:
        given: dict[int, list[str | None]] = defaultdict(list)
        for each in experiments:
            for at, answer in _answers(each, expected, metric, read):
                key = None if answer is None else canonical(plain(answer))
                given[at].append(None if key in right[at] else key)
                spelt.setdefault((at, key or ""), answer)
        for at, keys in given.items():  # A system's vote is the answer of most of its runs.
            [(key, times)] = Counter(keys).most_common(1)
            if key is not None and 2 * times > len(keys):
                votes[at][key] += 1
    leading = {at: counts.most_common(1)[0] for at, counts in votes.items()}
    return {at: (spelt[at, key], count) for at, (key, count) in leading.items()}


def _answers(
    experiment: _Scored, expected: dict[int, Json], metric: str, read: Reader
) -> Iterator[tuple[int, Json]]:
    """For each scored run of these examples, its place and its answer, or `None` if it passed."""
    store, record = experiment.stored
    rows = np.flatnonzero(np.isin(experiment.places, list(expected)))
    places = dict(zip(experiment.ordinals[rows].tolist(), rows.tolist(), strict=True))
    for page in run_pages(store, RunQuery(record.id, [*places], failed=False)) if places else ():
        for run, evaluations in with_evaluations(store, page):
            row = places[run.ordinal]
            at, score = int(experiment.places[row]), experiment.scores[row, run.repetition - 1]
            for each in evaluations:
                if each.name == metric and not math.isnan(score):
                    has_failed = score < 0.5 and expected[at] is not None
                    yield at, read(decode(run.output), expected[at], each) if has_failed else None


def _sensitivity(
    experiments: list[_Scored], examples: int, span: float, noise: float
) -> Sensitivity | None:
    """Of the usual one among the newest pairs of neighbours, had it run on all the examples.

    `noise` is a variance on a scale from 0 to 1.
    """
    measured = []
    for old, new in itertools.pairwise(experiments[: _PAIRS_MEASURED + 1]):
        _, *rows = np.intersect1d(old.places, new.places, return_indices=True)
        means = [example_means(e.scores[at]) for e, at in zip((old, new), rows, strict=True)]
        both = ~np.isnan(means[0] + means[1])
        if (shared := int(both.sum())) < 2:
            continue
        clusters = clusters_among([(Outlines(*old.stored), old.ordinals[rows[0][both]])], None)
        test = paired_test(means[0][both], means[1][both], _ALPHA, clusters)
        if test.standard_error:
            by_chance = (
                noise * span**2 * sum(1 / each.scores.shape[1] for each in (old, new)) / shared
            )
            share = min(by_chance / test.standard_error**2, 1)
            measured.append((detectable_effect(test, _ALPHA) * math.sqrt(shared / examples), share))
    if not measured:
        return None
    effect, share = sorted(measured)[len(measured) // 2]
    repeated = None if math.isnan(noise) else effect * math.sqrt(1 - share / 2)
    return Sensitivity(effect, effect / math.sqrt(2), repeated, effect >= span)
