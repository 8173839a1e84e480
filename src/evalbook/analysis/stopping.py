"""Watches a running candidate, and says when its comparison with the baseline is settled."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from evalbook.analysis.pairing import Pairing
from evalbook.analysis.results import (
    SUCCEEDED,
    Floats,
    Results,
    default_metrics,
    example_means,
    grid_of,
)
from evalbook.errors import UsageError
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import EvaluatorRecord
from evalbook.stats.betting import SHARE_OF_ALPHA, Wealth
from evalbook.stats.means import is_binary
from evalbook.stats.tests import Interval

Scores = dict[str, float] | None
"""One run's scores by metric, or `None` if its task failed."""


Score = TypeVar("Score", float, Floats)


class Scale(NamedTuple):
    bounds: Interval
    minimised: bool

    def merit(self, score: Score) -> Score:
        """From 0 for the worst score to 1 for the best."""
        low, high = self.bounds
        return (high - score if self.minimised else score - low) / (high - low)

    def score(self, merit: float) -> float:
        low, high = self.bounds
        return high - merit * (high - low) if self.minimised else low + merit * (high - low)


class _Move(NamedTuple):
    """What one example says of one metric. It is bet on only as far as it is sure."""

    gain: float
    loss: float


_UNKNOWN = _Move(gain=-1, loss=-1)


class _Bets(NamedTuple):
    gains: dict[str, Wealth]
    losses: dict[str, Wealth]
    extra_failures: float = 0

    def after(self, moves: dict[str, _Move]) -> "_Bets":
        return _Bets(
            {name: each.after(moves[name].gain) for name, each in self.gains.items()},
            {name: each.after(moves[name].loss) for name, each in self.losses.items()},
            self.extra_failures + (0 if moves[SUCCEEDED] is _UNKNOWN else moves[SUCCEEDED].loss),
        )

    def are_settled(self) -> bool:
        if any(each.has_won for each in self.losses.values()):
            return True
        # With more failures, the whole run might yet find task_succeeded worse.
        return self.extra_failures <= 1e-9 and all(each.has_won for each in self.gains.values())


def scales_for(baseline: Results, evaluators: dict[str, EvaluatorRecord]) -> dict[str, Scale]:
    """The range of each metric that decides. Refuses what cannot be bet on."""
    scales = {}
    for name in default_metrics(baseline):
        grid = baseline.metrics[name]
        old, new = grid.evaluator, evaluators.get(grid.evaluator.code.name)
        if new is None:
            raise UsageError(
                f"stop_early needs the baseline's evaluator {old.code.name!r}. Add it to the run."
            )
        plain = (0.0, 1.0) if grid.has_scores and is_binary(grid.score) else None
        bounds = new.bounds or old.bounds or plain
        if bounds is None:
            raise UsageError(
                f"stop_early needs to know the range of {name!r}, whose scores are not 0 and 1. "
                "Declare it: as_evaluator(..., bounds=(low, high))."
            )
        if ((grid.score < bounds[0]) | (grid.score > bounds[1])).any():
            raise UsageError(
                f"The baseline has scores of {name!r} outside its bounds, {bounds}. Widen them."
            )
        scales[name] = Scale(bounds, "minimize" in (old.direction, new.direction))
    if not scales:
        raise UsageError("stop_early needs a baseline with scores. Evaluate the baseline first.")
    return scales | {SUCCEEDED: Scale((0.0, 1.0), False)}


def in_turn(shuffled: Sequence[int], pairing: Pairing) -> list[int]:
    """The candidate's ordinals, with each cluster where its first example fell in the shuffle."""
    turns = np.argsort(shuffled)
    if pairing.clusters is not None:
        turns[pairing.candidate] = turns[pairing.candidate[pairing.clusters]]
    return list(np.argsort(turns, kind="stable").tolist())


def largest_cluster(pairing: Pairing) -> int:
    return 1 if pairing.clusters is None else int(np.bincount(pairing.clusters).max())


def mark_of(pairing: Pairing) -> str | None:
    """What a stop rule remembers of the clusters."""
    return None if pairing.clusters is None else hash_text(str(pairing.clusters.tolist()))


class EarlyStopper:
    """Takes runs as they finish, and counts their examples or clusters in the order drawn."""

    def __init__(
        self,
        baseline: Results,
        pairing: Pairing,
        scales: dict[str, Scale],
        order: Sequence[int],
        repetitions: int,
        warn: Callable[[str], object],
        alpha: float = 0.05,
    ) -> None:
        self._scales, self._repetitions, self._warn = scales, repetitions, warn
        self._pair = {ordinal: at for at, ordinal in enumerate(pairing.candidate.tolist())}
        clusters = range(len(self._pair)) if pairing.clusters is None else pairing.clusters.tolist()
        turns: dict[int, int] = {}
        self._turn = {
            ordinal: turns.setdefault(clusters[self._pair[ordinal]], len(turns))
            for ordinal in in_turn(order, pairing)
            if ordinal in self._pair
        }
        self._sizes, self._largest = Counter(self._turn.values()), largest_cluster(pairing)
        self._baseline = {
            name: _merits(baseline, name, scale)[pairing.baseline].tolist()
            for name, scale in scales.items()
        }
        start = Wealth(goal=2 * len(scales) / (alpha * SHARE_OF_ALPHA))
        scored = [name for name in scales if name != SUCCEEDED]
        self._bets = _Bets(dict.fromkeys(scored, start), dict.fromkeys(scales, start))
        self._begun: dict[int, list[Scores]] = {}
        self._gathered: dict[int, list[dict[str, _Move]]] = {}
        self._waiting: dict[int, dict[str, _Move]] = {}
        self._counted = self._since_look = 0
        self._given_up = False

    def is_decided(self, ordinal: int, scores: Scores) -> bool:
        if self._given_up or ordinal not in self._pair or not self._in_bounds(scores):
            return False
        self._begun.setdefault(ordinal, []).append(scores)
        if len(self._begun[ordinal]) < self._repetitions:
            return False
        runs, pair = self._begun.pop(ordinal), self._pair[ordinal]
        moves = self._gathered.setdefault(turn := self._turn[ordinal], [])
        moves.append({name: self._move(name, pair, runs) for name in self._scales})
        if len(moves) < self._sizes[turn]:
            return False
        del self._gathered[turn]
        self._waiting[turn] = {
            name: _Move(
                sum(each[name].gain for each in moves) / self._largest,
                sum(each[name].loss for each in moves) / self._largest,
            )
            for name in self._scales
        }
        while self._counted in self._waiting:
            self._bets = self._bets.after(self._waiting.pop(self._counted))
            self._counted += 1
            if self._bets.are_settled():
                return True
        return self._is_settled_whatever_comes()

    def _is_settled_whatever_comes(self) -> bool:
        """Count past the slow examples as if they went badly, so that none holds up the stop."""
        self._since_look += 1
        # Looking less often as the queue grows keeps the work for each run constant.
        if not self._waiting or self._since_look < len(self._waiting) // 4:
            return False
        self._since_look = 0
        bets, unknown = self._bets, dict.fromkeys(self._scales, _UNKNOWN)
        for turn in range(self._counted, max(self._waiting) + 1):
            bets = bets.after(self._waiting.get(turn, unknown))
            if bets.are_settled():
                return True
        return False

    def _move(self, name: str, pair: int, runs: list[Scores]) -> _Move:
        old, scale = self._baseline[name][pair], self._scales[name]
        if math.isnan(old):
            return _Move(0, 0)
        merits = [
            0.0 if run is None else 1.0 if name == SUCCEEDED else scale.merit(run[name])
            for run in runs
            if run is None or name == SUCCEEDED or name in run
        ]
        # Neither a score that the candidate lacks nor a baseline's outage may pass for a gain.
        gain = sum(merits) / len(runs) - old
        if self._baseline[SUCCEEDED][pair] < 1:
            gain = min(gain, 0)
        return _Move(gain, old - sum(merits) / len(merits) if merits else 0)

    def _in_bounds(self, scores: Scores) -> bool:
        for name, score in (scores or {}).items():
            if name in self._scales and not 0 <= self._scales[name].merit(score) <= 1:
                self._given_up = True
                self._warn(
                    f"{name!r} gave {score:g}, outside the baseline's range, so the experiment "
                    "will not stop early. Declare as_evaluator(..., bounds=(low, high))."
                )
                return False
        return True


def _merits(baseline: Results, name: str, scale: Scale) -> Floats:
    grid = grid_of(baseline, name)
    assert grid
    low, high = scale.bounds
    return scale.merit(example_means(grid.counting_failures(high if scale.minimised else low)))
