"""Measures a metric of all the outputs, such as macro-F1, so that it is judged like any other."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from evalbook.analysis.differences import Difference, Gap, Measured, Moves
from evalbook.analysis.pairing import PairedScores, Pairing, SideScores
from evalbook.analysis.results import Indices, Results, example_means
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import Direction
from evalbook.rows.results import RunRow
from evalbook.stats.means import ROUNDING, PairedTest
from evalbook.stats.resampling import SWAP_TEST, Answers, ClassScore, bootstrap, swap_test
from evalbook.stats.tests import Interval, least_p, wilson
from evalbook.store.paging import by_position, chunks, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery
from evalbook.values import canonical, decode

NO_ANSWER = "(no answer)"
_RAREST = 20


class Pool:
    """The runs of several experiments, numbered, from which any mixture can be scored."""

    def __init__(self, results: Sequence[Results]) -> None:
        self._results = results
        self._grids: dict[int, Indices] = {}
        self._rows: list[list[RunRow]] = []
        for each in results:
            # The results were read before, and a running experiment has more runs by now.
            pages = run_pages(each.store, RunQuery(each.record.id))
            present, grid = each.runs.present, np.full(each.runs.present.shape, -1)
            rows = [
                run for page in pages for run in page if present[run.ordinal, run.repetition - 1]
            ]
            for number, run in enumerate(rows, sum(map(len, self._rows))):
                grid[run.ordinal, run.repetition - 1] = number
            self._grids[id(each)] = grid
            self._rows.append(rows)
        self._columns: dict[str, list[Any]] = {}

    def grid(self, results: Results) -> Indices:
        """The number of each run, by ordinal and repetition, or -1."""
        return self._grids[id(results)]

    def column(self, name: str) -> list[Any]:
        """What a summary evaluator gets under this name, for every run."""
        if name not in self._columns:
            sides = zip(self._results, self._rows, strict=True)
            self._columns[name] = [value for side in sides for value in _read(name, *side)]
        return self._columns[name]

    @contextlib.contextmanager
    def swapped(self, run: int, other: int) -> Iterator[None]:
        """Within it, one run has the other's output."""
        outputs = self.column("outputs")
        own, outputs[run] = outputs[run], outputs[other]
        try:
            yield
        finally:
            outputs[run] = own

    @cached_property
    def outputs(self) -> Indices:
        """For each run, a number that equal outputs share."""
        seen: dict[str, int] = {}
        hashes = (hash_text(run.output) for rows in self._rows for run in rows)
        return np.array([seen.setdefault(each, len(seen)) for each in hashes], np.intp)


@dataclass(frozen=True, eq=False)
class SummaryMetric:
    """Its methods take the numbers of runs, by example, experiment and repetition."""

    pool: Pool
    score: Callable[[Indices], float]
    """Of a flat array of runs. NaN if it has none."""
    direction: Direction
    bounds: tuple[float, float] | None
    kinds: Indices | None
    """For each run, a number that it shares with those that the metric cannot tell from it."""
    answers: Answers | None = None
    average: ClassScore | None = None
    """What a classifier's answers are scored by."""

    def runs(self, results: Sequence[Results], ordinals: Sequence[Indices]) -> Indices:
        """Only the repetitions that all of these experiments have, so that they can be swapped."""
        width = min(each.record.repetitions for each in results)
        sides = zip(results, ordinals, strict=True)
        grids = [
            np.where(at[:, None] < 0, -1, self.pool.grid(each)[at, :width]) for each, at in sides
        ]
        stacked = np.stack(grids, axis=1)
        return np.where((stacked >= 0).all(axis=1, keepdims=True), stacked, -1)

    def right_answers(self, runs: Indices) -> list[SideScores]:
        """For a classifier, each experiment's score of each example. Else there are none."""
        if self.answers is None:
            return []
        is_right = np.append(self.answers.is_right[self.answers.cell_of], np.nan)  # Last, for -1.
        sides = [(each, example_means(each)) for each in is_right[runs].swapaxes(0, 1)]
        return [SideScores(each, mean, each, 0 * mean) for each, mean in sides]

    def value(self, runs: Indices) -> float:
        """The mean over the experiments."""
        sides = [side[side >= 0] for side in runs.swapaxes(0, 1)]
        return sum(self.score(side) if side.size else math.nan for side in sides) / len(sides)

    def interval(self, runs: Indices, clusters: Indices | None, alpha: float) -> Interval | None:
        with warnings.catch_warnings(action="ignore"):
            return bootstrap(lambda at: self.value(runs[at]), _numbered(clusters, runs), alpha)[0]

    def test(
        self, runs: Indices, clusters: Indices | None, alpha: float | None, level: float | None
    ) -> PairedTest | None:
        """The second half of the experiments against the first.

        It has an interval if `alpha` is given, and a p-value that can reach `level` if that is.
        """
        old, new = np.split(runs, 2, axis=1)
        before, after = self.value(old), self.value(new)
        if math.isnan(before + after):
            return None
        numbers = _numbered(clusters, runs)
        differs = old != new if self.kinds is None else self.kinds[old] != self.kinds[new]
        differing = np.unique(numbers[differs.any(axis=(1, 2))]).size
        interval, error, p_value = None, 0.0, 1.0
        # Libraries warn of a draw that lacks a class, which is no fault of the user's.
        with warnings.catch_warnings(action="ignore"):
            if differing and level:
                p_value = swap_test(self.value, old, new, numbers, differing, level)
            if alpha and self.answers and self.average:
                interval, error = self.answers.difference(old, new, numbers, self.average, alpha)
            elif differing and alpha:
                interval, error = bootstrap(
                    lambda at: self.value(new[at]) - self.value(old[at]), numbers, alpha
                )
        difference = 0.0 if math.isclose(before, after, rel_tol=ROUNDING) else after - before
        units = int(numbers.max()) + 1
        least = least_p(differing)
        return PairedTest(difference, interval, p_value, error, units, least, SWAP_TEST)

    def possible_loss(self, runs: Indices, alpha: float, test: PairedTest | None) -> float | None:
        """The largest loss that the interval, or examples too rare to have been seen, allow."""
        if test is None:
            return None
        sign = -1 if self.direction == "minimize" else 1
        loss = max(-sign * end for end in test.interval or [test.difference])
        if self.answers:
            return loss
        # No resample holds a loss that no example shows. This is the share that could hide one.
        unseen = wilson(0, test.units, alpha)[1] * len(runs)
        low, high = self.bounds or (0, abs(self.value(runs)))
        with warnings.catch_warnings(action="ignore"):
            each = max((high - low) / len(runs), self._cost_of_one_mistake(runs))
        return max(loss, unseen * each - sign * test.difference) if each else None

    def _cost_of_one_mistake(self, runs: Indices) -> float:
        """How far the metric moves when an example of a rare class gets another's output."""
        if self.kinds is None:  # It reads whole runs, which cannot be made up.
            return 0.0
        own = runs[:, -1][runs[:, -1] >= 0]
        expected = [canonical(self.pool.column("expected")[each]) for each in own.tolist()]
        counts, seen, moves = Counter(expected), self.score(own), [0.0]
        for rare in sorted(counts, key=counts.__getitem__)[:_RAREST]:
            at = expected.index(rare)
            if donors := np.flatnonzero(self.kinds[own] != self.kinds[own[at]]).tolist():
                with self.pool.swapped(own[at], own[donors[0]]):
                    moves.append(abs(self.score(own) - seen))
        return float(np.nanmax(moves))


class PairedSummary:
    """A summary metric on the two sides of a comparison."""

    def __init__(
        self, metric: SummaryMetric, baseline: Results, candidate: Results, pairing: Pairing
    ) -> None:
        self._metric, self._clusters = metric, pairing.clusters
        self._runs = metric.runs([baseline, candidate], [pairing.baseline, pairing.candidate])
        sides = metric.right_answers(self._runs)
        self.scores = PairedScores("maximize", sides[0], sides[1]) if sides else None

    def measure(self, pairs: Indices, alpha: float, level: float | None) -> Measured:
        """Without a `level` that the p-value should be able to reach, there is no test."""
        metric, used = self._metric, pairs[(self._runs[pairs] >= 0).any(axis=(1, 2))]
        runs, clusters = self._runs[used], None if self._clusters is None else self._clusters[used]
        found = Difference(
            verdict="incomplete", direction=metric.direction, unscored=pairs.size - used.size
        )
        old, new = metric.value(runs[:, :1]), metric.value(runs[:, 1:])
        if not (test := metric.test(runs, clusters, level and alpha, level)):
            gap: Gap = "baseline_lacks" if math.isnan(old) else "candidate_lacks"
            return Measured(replace(found, gap=gap), None)
        found = replace(
            found,
            n=used.size,
            units=test.units,
            baseline=old,
            candidate=new,
            difference=test.difference,
            interval=test.interval,
            p_value=test.p_value if level else None,
            method=test.method,
            possible_loss=metric.possible_loss(runs, alpha, test) if level else None,
            gap=None if level else "untestable",
        )
        if self.scores and metric.answers:
            gains = (self.scores.candidate.mean - self.scores.baseline.mean)[used]
            won, lost = int((gains > 0).sum()), int((gains < 0).sum())
            moves = _confusion(metric.answers, runs)
            found = replace(found, improved=won, regressed=lost, confusion=moves)
        return Measured(found, test if level else None)


def _confusion(answers: Answers, runs: Indices) -> Moves:
    old, new = (answers.counts(side[side >= 0]).tolist() for side in runs.swapaxes(0, 1))
    cells = sorted(
        (truth, NO_ANSWER if given is None else given, counts)
        for (truth, given), counts in zip(answers.cells, zip(old, new, strict=True), strict=True)
        if any(counts)
    )
    moves: Moves = {}
    for truth, given, counts in cells:
        moves.setdefault(truth, {})[given] = counts
    return moves


def _numbered(clusters: Indices | None, runs: Indices) -> Indices:
    return np.arange(len(runs)) if clusters is None else np.unique(clusters, return_inverse=True)[1]


def _read(name: str, results: Results, rows: list[RunRow]) -> list[Any]:
    if name == "outputs":
        return [None if run.error else decode(run.output) for run in rows]
    if name == "expected":
        examples = by_position(results.store.examples, results.record.selection)
        expected = [decode(example.output) for example in examples]
        return [expected[run.ordinal] for run in rows]
    joined = (each for page in chunks(rows) for each in with_evaluations(results.store, page))
    return [run.to_record(evaluations) for run, evaluations in joined]
