"""Runs, and pairs of runs, of which people have labelled a few: what those say of them all."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray

from evalbook.analysis.agreement import load_people, peoples_scores
from evalbook.analysis.differences import Difference, Labels, Verdict, gain
from evalbook.analysis.pairing import Pairing
from evalbook.analysis.results import Flags, Floats, Indices, Results
from evalbook.errors import UsageError
from evalbook.rows.datasets import hash_text
from evalbook.rows.results import RunKey
from evalbook.stats.agreement import score_strata
from evalbook.stats.means import differences, is_binary
from evalbook.stats.strata import KNOWN, Estimate, Stratified
from evalbook.stats.tests import Interval, least_p, sign_test
from evalbook.store.paging import by_position, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.values import canonical, decode

ENOUGH_LABELS = 30
_SHOW_A_SCALE = 10

# The strata. Graded scores also part large moves from small ones.
_LOST, _TIED, _WON, _LOST_MUCH, _WON_MUCH, _UNSCORED, _OLD_FAILED, _NEW_FAILED = range(_KINDS := 8)


class Level(NamedTuple):
    """One experiment's mean by people's labels."""

    n: int
    mean: float
    interval: Interval
    is_fair: bool
    """Whether it is known how the labelled runs were chosen. A round leaves out equal outputs."""


class LabelledRuns:
    """One side's runs, with the evaluator's scores and people's. A failure needs no label."""

    def __init__(
        self, results: Results, labels: Floats, metric: str, worst: float, name: str = ""
    ) -> None:
        grid, self.name = results.metrics[metric], name
        self.results, self.evaluator = results, grid.evaluator
        self.scores, self.failed = grid.counting_failures(worst), results.runs.failed
        self.given = np.where(self.failed, np.nan, labels)
        self.people = np.where(self.failed, worst, self.given)

    @classmethod
    def load(
        cls, sides: Sequence[Results], metric: str, name: str, worst: float
    ) -> list["LabelledRuns"]:
        return [
            cls(each, peoples_scores(each, metric, name, sides), metric, worst, name)
            for each in sides
        ]

    def sample(
        self, rows: Indices, clusters: Indices | None, kinds: Indices | int = 0
    ) -> Stratified:
        """Of its own mean. `kinds` part the evaluator's verdicts further."""
        scores, ran = self.scores[rows], self.results.runs.present[rows]
        strata = np.where(self.failed[rows], KNOWN, score_strata(scores) * (_KINDS + 1) + kinds)
        guesses = np.nan_to_num(scores, nan=float(np.nanmean(self.scores)))
        cells = _of_runs(clusters, ran)
        return Stratified(strata[ran], self.given[rows][ran], guesses[ran], range_of(self), cells)


def range_of(*sides: LabelledRuns) -> Interval:
    seen = np.concatenate(
        [each for side in sides for each in (side.scores, side.people)], axis=None
    )
    declared = next((side.evaluator.bounds for side in sides if side.evaluator.bounds), None)
    seen = np.append(seen, declared or ((0, 1) if is_binary(seen) else ()))
    return float(np.nanmin(seen)), float(np.nanmax(seen))


def why_unpaired(sides: Sequence[Results]) -> str | None:
    if len({side.record.repetitions for side in sides}) == 1:
        return None
    return "the sides have different numbers of repetitions, so their runs do not pair"


def why_unreadable(name: str, sides: Sequence[LabelledRuns]) -> str | None:
    """Why the labels are not in the evaluator's units, if they are not."""
    declared = next((side.evaluator.bounds for side in sides if side.evaluator.bounds), None)
    low, high = declared or _likely_range(np.concatenate([e.scores for e in sides], axis=None))
    for side in sides:
        labels = side.results.metrics.get(name)
        if labels and (labels.scored & ~side.failed & np.isnan(side.given)).any():
            return "some have no score, and are none of its own words. Give their scores too"
        if ((side.given < low) | (side.given > high)).any():
            if declared:
                return "some lie outside its bounds"
            return "some lie far outside its scores. Label on its scale, or declare its bounds"
    given = np.concatenate([side.given for side in sides], axis=None)
    if np.count_nonzero(~np.isnan(given)) >= _SHOW_A_SCALE:
        top, judges_top = np.nanmax(given), max(np.nanmax(side.scores) for side in sides)
        if judges_top > 1 and top <= max(1, judges_top / 4):
            return f"they go up to {top:g}, and its scores to {judges_top:g}. Label on its scale"
    return None


def _likely_range(scores: Floats) -> Interval:
    low, high = float(np.nanmin(scores)), float(np.nanmax(scores))
    reach = max(high - low, abs(low), abs(high))
    return (0, 1) if 0 <= low <= high <= 1 else (low - reach, high + reach)


def corrected_level(
    side: LabelledRuns,
    clusters: Indices | None,
    alpha: float,
    pairs: "LabelledPairs | None",
) -> Level | None:
    """`None` while the labels are too few. `pairs` tell by what else they may have been chosen."""
    kinds = np.zeros(side.scores.shape, int)
    if pairs:
        kinds[pairs.pairing.candidate, : pairs.width] = pairs.strata + 1
    else:  # Without the other side, a round's labels speak only for their own runs.
        kinds[load_people(side.results.store, side.results.record, side.name).in_pairs] = 1
    sample = side.sample(np.arange(len(side.scores)), clusters, kinds)
    count, found = int(sample.is_labelled.sum()), sample.estimate()
    if not count or (count < ENOUGH_LABELS and sample.unlabelled):
        return None
    is_fair = not sample.unlabelled or bool(pairs and pairs.labelled_on_both_sides == count)
    return Level(count, found.value, _within(found.interval(alpha), range_of(side)), is_fair)


class LabelledPairs:
    """Both sides' runs of each repetition, with a row for each pair of the pairing."""

    def __init__(
        self,
        name: str,
        sides: list[LabelledRuns],
        pairing: Pairing,
        are_equal: Flags | None = None,
    ) -> None:
        """`are_equal` spares reading the outputs."""
        self.name, self.sides, self.pairing = name, sides, pairing
        self._sides = [side.results for side in sides]
        self.width = min(side.record.repetitions for side in self._sides)
        if are_equal is None:
            are_equal = np.equal(*self._paired(list(map(output_hashes, self._sides))))
        self._are_equal = are_equal

    @cached_property
    def strata(self) -> Indices:
        moves, low, high = self._moves, *range_of(*self.sides)
        strata = np.select([moves < 0, moves > 0, moves == 0], [_LOST, _WON, _TIED], _UNSCORED)
        large = np.abs(moves) > (high - low) / 3
        strata[large] = np.where(moves[large] < 0, _LOST_MUCH, _WON_MUCH)
        old_failed, new_failed = self._paired([side.failed for side in self.sides])
        strata[old_failed], strata[new_failed] = _OLD_FAILED, _NEW_FAILED
        strata[self._are_equal] = KNOWN
        return strata

    def corrected(
        self, found: Difference, pairs: Indices, alpha: float, level: float
    ) -> Difference:
        """With its `labels`, and with the verdict and the possible loss that they then allow."""
        whole = self._corrected(found, pairs, alpha, level, self._ran)
        hidden = found.where_both_succeeded
        if not (hidden and whole.labels and whole.labels.decides):
            return whole
        succeeded = np.logical_and(*self._paired([side.runs.succeeded for side in self._sides]))
        hidden = self._corrected(hidden, pairs, alpha, level, succeeded)
        verdict = "worse" if hidden.verdict == "worse" else whole.verdict
        return replace(whole, verdict=verdict, where_both_succeeded=hidden)

    @property
    def obstacle(self) -> str | None:
        """Why the labels cannot be read as this metric's."""
        return why_unpaired(self._sides) or why_unreadable(self.name, self.sides)

    @property
    def labelled_on_both_sides(self) -> int:
        """Of the candidate's labelled runs."""
        _, given = self._paired([side.given for side in self.sides])
        return int((~np.isnan(given + self._gains)).sum())

    def to_label(self, pairs: Indices, count: int) -> list[tuple[RunKey, RunKey]]:
        if why := why_unpaired(self._sides):
            raise UsageError(f"Labels cannot check this verdict: {why}.")
        rows, columns = np.nonzero(self._ran[pairs])
        candidate = self._sides[1]
        # By id, so that the next candidate meets the baseline's runs that are labelled already.
        ids = [
            each.id for each in by_position(candidate.store.outlines, candidate.record.selection)
        ]
        places = zip(self.pairing.candidate[pairs[rows]].tolist(), columns.tolist(), strict=True)
        ranks = (int(hash_text(f"label {ids[ordinal]} {column}"), 16) for ordinal, column in places)
        chosen = self.sample(pairs).next_to_label(count, np.fromiter(ranks, np.uint64))
        return [self.keys(int(pairs[rows[at]]), int(columns[at]) + 1) for at in chosen]

    def keys(self, pair: int, repetition: int) -> tuple[RunKey, RunKey]:
        ordinals = self.pairing.baseline[pair], self.pairing.candidate[pair]
        old, new = (
            RunKey(side.record.id, int(ordinal), repetition)
            for side, ordinal in zip(self._sides, ordinals, strict=True)
        )
        return old, new

    def _corrected(
        self, found: Difference, pairs: Indices, alpha: float, level: float, counted: Flags
    ) -> Difference:
        if found.difference is None or not counted[pairs].any():
            return found
        sample = self.sample(pairs, counted)
        count, estimate = int(sample.is_labelled.sum()), sample.estimate()
        decides = count >= ENOUGH_LABELS or not sample.unlabelled
        given = self._gains[pairs][counted[pairs]][sample.is_labelled]
        p_value = max(estimate.p_value, least_p(int(np.count_nonzero(given))))
        apart = None if decides else self._by_sides(pairs)
        if apart:
            (count, estimate), decides = apart, True
            p_value = estimate.p_value
        if not count:
            return found
        low, high = range_of(*self.sides)
        interval = _within(estimate.interval(alpha), (low - high, high - low))
        verdict: Verdict = "inconclusive"
        if p_value <= level:
            verdict = "better" if gain(found, estimate.value) > 0 else "worse"
        needed = None
        if not decides:
            needed = min(ENOUGH_LABELS - count, sample.unlabelled)
        elif verdict == "inconclusive" and not apart:
            needed = sample.labels_needed(level)
        labels = Labels(
            name=self.name,
            n=count,
            difference=estimate.value,
            interval=interval,
            p_value=p_value,
            verdict=verdict,
            decides=decides,
            evaluators_verdict=found.verdict,
            is_paired=not apart,
            more_needed=needed,
        )
        if not decides:
            return replace(found, labels=labels)
        is_borne_out = interval[0] <= found.difference <= interval[1]
        if verdict == "inconclusive" and found.verdict == "worse" and is_borne_out:
            verdict = "worse"
        unseen = 0 if apart else sample.unseen_loss(alpha) - gain(found, estimate.value)
        wins, losses = (int((gain(found, sign) * given > 0).sum()) for sign in (1, -1))
        is_out_of_reach = verdict != "worse" and least_p(found.units) > level
        is_clear_by_example = losses > wins and sign_test(wins, losses) <= level
        return replace(
            found,
            labels=labels,
            too_few_clusters=found.too_few_clusters or (is_out_of_reach and is_clear_by_example),
            verdict="incomplete" if found.gap and verdict != "worse" else verdict,
            possible_loss=max(unseen, *(-gain(found, end) for end in interval)),
        )

    def _by_sides(self, pairs: Indices) -> tuple[int, Estimate] | None:
        """The difference of the two corrected means, where each side has enough labels."""
        clusters = self.pairing.clusters_at(pairs)
        rows = self.pairing.baseline, self.pairing.candidate
        old, new = (
            side.sample(ordinals[pairs], clusters)
            for side, ordinals in zip(self.sides, rows, strict=True)
        )
        fewest = int(min(old.is_labelled.sum(), new.is_labelled.sum()))
        return (fewest, new.estimate().less(old.estimate())) if fewest >= ENOUGH_LABELS else None

    def sample(self, pairs: Indices, counted: Flags | None = None) -> Stratified:
        """Of the differences, by default of all runs."""
        cells = (self._ran if counted is None else counted)[pairs]
        low, high = range_of(*self.sides)
        # Where outputs are equal, only an evaluator that reads the trace can have seen more.
        reads_trace = "trace" in (self.sides[1].evaluator.code.reads or ())
        guesses = np.where(self._are_equal & (not reads_trace), 0, np.nan_to_num(self._moves))
        strata, labels = self.strata[pairs][cells], self._gains[pairs][cells]
        clusters = _of_runs(self.pairing.clusters_at(pairs), cells)
        return Stratified(strata, labels, guesses[pairs][cells], (low - high, high - low), clusters)

    def _paired(self, grids: list[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        old, new = grids
        return old[self.pairing.baseline, : self.width], new[self.pairing.candidate, : self.width]

    @cached_property
    def _ran(self) -> Flags:
        old, new = self._paired([side.runs.present for side in self._sides])
        return np.asarray(old & new, bool)

    @cached_property
    def _moves(self) -> Floats:
        return differences(*self._paired([side.scores for side in self.sides]))

    @cached_property
    def _gains(self) -> Floats:
        return differences(*self._paired([side.people for side in self.sides]))


@cachetools.cached(
    cachetools.LRUCache(8),
    # Labels come one by one, and change no output.
    key=lambda side: (side.record.id, side.record.heartbeat_at, side.runs.succeeded.tobytes()),
    lock=threading.Lock(),
)
def output_hashes(side: Results) -> NDArray[np.uint64]:
    """By example and repetition. Failed runs all have 0."""
    hashes = np.zeros(side.runs.present.shape, np.uint64)
    for page in run_pages(side.store, RunQuery(side.record.id, failed=False)):
        for run in page:
            hashes[run.ordinal, run.repetition - 1] = int(
                hash_text(canonical(decode(run.output))), 16
            )
    return hashes


def _of_runs(clusters: Indices | None, cells: Flags) -> Indices | None:
    """Each cell's cluster. An example's repetitions are always one."""
    if clusters is None and cells.shape[1] == 1:
        return None
    numbers = np.arange(len(cells)) if clusters is None else clusters
    return np.broadcast_to(numbers[:, None], cells.shape)[cells]


def _within(interval: Interval, bounds: Interval) -> Interval:
    return max(interval[0], bounds[0]), min(interval[1], bounds[1])
