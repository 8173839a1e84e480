"""A classifier's accuracy and macro averages, quick enough to work out for thousands of draws."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.intervals import Interval
from evalbook.stats.resampling import resamples_for

ClassScore: TypeAlias = Literal["accuracy", "precision", "recall", "f1"]


class Answers:
    """The true and the given class of each run. `None` for the second is no answer."""

    def __init__(
        self, pairs: Sequence[tuple[str, str | None]], labels: Collection[str] | None
    ) -> None:
        numbers = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
        self.cells = list(numbers)
        """The distinct pairs."""
        self.cell_of = np.array([numbers[pair] for pair in pairs], np.intp)
        seen = (name for cell in self.cells for name in cell if name is not None)
        names = dict.fromkeys([*(labels or ()), *seen, None])
        classes = {name: at for at, name in enumerate(names)}
        self._truth, self._given = (
            np.array([classes[cell[side]] for cell in self.cells], np.intp) for side in (0, 1)
        )
        self.is_right = self._truth == self._given
        """Of each cell."""
        self._are_fixed = labels is not None
        self._averaged = np.array(
            [name in labels if labels else name is not None for name in names]
        )

    def counts(self, runs: NDArray[np.intp]) -> NDArray[np.intp]:
        """How many of these runs are in each cell."""
        return np.bincount(self.cell_of[runs], minlength=len(self.cells))

    def score(self, runs: NDArray[np.intp], name: ClassScore) -> float:
        """Without fixed labels, the average is over the classes that these runs have."""
        return self._score(self._truth, self._given, self.counts(runs), name)

    def difference(
        self,
        old: NDArray[np.intp],
        new: NDArray[np.intp],
        clusters: NDArray[np.intp],
        name: ClassScore,
        alpha: float,
    ) -> tuple[Interval, float]:
        """The interval and standard error of the new runs' score less the old ones'.

        They come from random weights on whole clusters (a Bayesian bootstrap). Each class also
        has one made-up example that is lost and one that is won, since a rare class that happened
        not to change would otherwise seem certain. The runs' first axis is the examples.
        """
        of_run = np.broadcast_to(clusters.reshape(-1, *[1] * (old.ndim - 1)), old.shape)[old >= 0]
        cells = [self.cell_of[side[side >= 0]] for side in (old, new)]
        right = np.unique(self._truth[cells[0]])
        if self._are_fixed:
            right = np.union1d(right, np.flatnonzero(self._averaged))
        wrong = np.roll(right, 1) if right.size > 1 else np.full(1, self._averaged.size - 1)
        truth = np.concatenate([self._truth, right, right])
        given = np.concatenate([self._given, right, wrong])
        # Accuracy has no rare class to fear, so it takes a fixed share of made-up examples.
        made_up = 2 / right.size if name == "accuracy" else max(1, 2 / right.size)
        weight = float(np.square(np.bincount(of_run)).sum() / of_run.size)
        rng, units = np.random.default_rng(0), int(clusters.max()) + 1

        def draw() -> float:
            weights = rng.standard_exponential(units)[of_run]
            lost, won = weight * rng.standard_gamma(made_up, (2, right.size))
            before, after = (
                np.concatenate([np.bincount(side, weights, len(self.cells)), *extra])
                for side, extra in zip(cells, [(lost, won), (won, lost)], strict=True)
            )
            return self._score(truth, given, after, name) - self._score(truth, given, before, name)

        draws = np.array([draw() for _ in range(resamples_for(alpha))])
        low, high = np.quantile(draws, [alpha / 2, 1 - alpha / 2]).tolist()
        # The made-up examples pull the draws towards 0.
        seen = self.score(new[new >= 0], name) - self.score(old[old >= 0], name)
        return (min(low, seen), max(high, seen)), float(draws.std(ddof=1))

    def _score(
        self,
        truth: NDArray[np.intp],
        given: NDArray[np.intp],
        counts: NDArray[Any],
        name: ClassScore,
    ) -> float:
        size = self._averaged.size
        hits = np.bincount(truth, counts * (truth == given), size)
        if name == "accuracy":
            return float(hits.sum() / counts.sum())
        truths, answers = np.bincount(truth, counts, size), np.bincount(given, counts, size)
        below = {"precision": answers, "recall": truths}.get(name, (truths + answers) / 2)
        averaged = self._averaged if self._are_fixed else self._averaged & (truths + answers > 0)
        return float((hits / np.maximum(below, 1e-12))[averaged].sum() / averaged.sum())
