"""The examples that moved between two experiments. Outputs are read only when asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, overload

import numpy as np

from evalbook.analysis.pairing import PairedScores, Pairing, SideScores
from evalbook.analysis.results import Indices
from evalbook.binding.evaluator import BOOLEAN_LABELS
from evalbook.errors import NotFoundError
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import EvaluationRow, RunRow
from evalbook.stats.means import differences
from evalbook.store.paging import chunks, examples_by_id, read_in_pages, run_pages
from evalbook.store.protocol import RunQuery, Store
from evalbook.values import Json, decode

_Rows: TypeAlias = tuple[int, ExampleRow, RunRow, RunRow]


class Stored(NamedTuple):
    store: Store
    record: ExperimentRecord


@dataclass(frozen=True)
class Change:
    """One example that moved. Of repetitions, the two runs that show the move best are given."""

    example: Example
    baseline: float
    """The example's mean score on that side."""
    candidate: float
    difference: float
    baseline_output: Json
    candidate_output: Json
    baseline_error: str | None
    candidate_error: str | None
    baseline_run_id: str
    candidate_run_id: str
    baseline_scores: tuple[float | None, ...] = ()
    """Each repetition's score on that side, with the worst for a failure."""
    candidate_scores: tuple[float | None, ...] = ()
    baseline_reason: str | None = None
    """The task's error, or else the evaluator's explanation or label."""
    candidate_reason: str | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Changes(Sequence[Change]):
    """Largest first. Its length costs nothing, and a slice reads only its own outputs."""

    _baseline: Stored
    _candidate: Stored
    _pairing: Pairing
    _scores: PairedScores
    _pairs: Indices

    def __len__(self) -> int:
        return len(self._pairs)

    @overload
    def __getitem__(self, index: int) -> Change: ...
    @overload
    def __getitem__(self, index: slice) -> list[Change]: ...
    def __getitem__(self, index: int | slice) -> Change | list[Change]:
        changes = list(self._read(np.atleast_1d(self._pairs[index])))
        return changes if isinstance(index, slice) else changes[0]

    def __iter__(self) -> Iterator[Change]:
        return self._read(self._pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Changes) and len(self) == len(other) and self[:] == other[:]

    def __repr__(self) -> str:
        return f"<{len(self):,} changed examples, largest first>"

    def part(self, start: int, count: int) -> "Changes":
        """Like a slice, but nothing is read yet."""
        return replace(self, _pairs=self._pairs[start : start + count])

    def _read(self, pairs: Indices) -> Iterator[Change]:
        old, new = self._scores.baseline, self._scores.candidate
        for page in read_in_pages(pairs.tolist(), self._rows, _characters):
            before = reasons_for(self._baseline, old.source, [each[2] for each in page])
            after = reasons_for(self._candidate, new.source, [each[3] for each in page])
            for (pair, example, first, second), *reasons in zip(page, before, after, strict=True):
                yield Change(
                    example=example.to_example(),
                    baseline=float(old.mean[pair]),
                    candidate=float(new.mean[pair]),
                    difference=float(new.mean[pair] - old.mean[pair]),
                    baseline_output=decode(first.output),
                    candidate_output=decode(second.output),
                    baseline_error=first.error,
                    candidate_error=second.error,
                    baseline_run_id=first.key.id,
                    candidate_run_id=second.key.id,
                    baseline_scores=_each_score(old, pair),
                    candidate_scores=_each_score(new, pair),
                    baseline_reason=reasons[0],
                    candidate_reason=reasons[1],
                )

    def _rows(self, pairs: list[int]) -> list[_Rows]:
        old, new, pairing = self._scores.baseline, self._scores.candidate, self._pairing
        store, record = self._candidate
        rose = [bool(new.mean[pair] > old.mean[pair]) for pair in pairs]
        before = chosen_runs(self._baseline, pairing.baseline, old, pairs, [not up for up in rose])
        after = chosen_runs(self._candidate, pairing.candidate, new, pairs, rose)
        examples = examples_by_id(store, record.selection, (run.example_id for run in after))
        return [
            (pair, examples[second.example_id], first, second)
            for pair, first, second in zip(pairs, before, after, strict=True)
        ]


def _each_score(side: SideScores, pair: int) -> tuple[float | None, ...]:
    return tuple(None if np.isnan(each) else each for each in side.each_run[pair].tolist())


def _characters(rows: _Rows) -> int:
    _, example, first, second = rows
    return example.characters() + len(first.output) + len(second.output)


def moved_pairs(scores: PairedScores, pairs: Indices, *, improved: bool) -> Indices:
    """Those that improved, or those that regressed, largest first."""
    gains = differences(scores.baseline.mean[pairs], scores.candidate.mean[pairs]) * scores.sign
    sizes = gains if improved else -gains
    return pairs[sizes > 0][np.argsort(-sizes[sizes > 0], kind="stable")]


def chosen_runs(
    side: Stored, ordinals: Indices, scores: SideScores, pairs: list[int], highest: list[bool]
) -> list[RunRow]:
    """For each pair, its run with the highest score or the lowest."""
    runs = scores.each_run
    wanted = [
        (int(ordinals[pair]), 1 + int((np.nanargmax if high else np.nanargmin)(runs[pair])))
        for pair, high in zip(pairs, highest, strict=True)
    ]
    return runs_in(side, wanted)


def runs_in(side: Stored, wanted: list[tuple[int, int]]) -> list[RunRow]:
    """By ordinal and repetition."""
    query, kept = RunQuery(side.record.id, [ordinal for ordinal, _ in wanted]), set(wanted)
    found = {
        place: run
        for page in run_pages(side.store, query)
        for run in page
        if (place := (run.ordinal, run.repetition)) in kept
    }
    if len(found) < len(kept):
        raise NotFoundError(f"The experiment {side.record.name!r} has been deleted.")
    return [found[place] for place in wanted]


def evaluations_of(side: Stored, runs: Sequence[RunRow]) -> list[list[EvaluationRow]]:
    found = defaultdict(list)
    for ordinals in chunks(sorted({run.ordinal for run in runs})):
        for row in side.store.evaluations(side.record.id, ordinals):
            found[row.ordinal, row.repetition].append(row)
    return [found[run.ordinal, run.repetition] for run in runs]


def reasons_for(side: Stored, metric: str | None, runs: Sequence[RunRow]) -> list[str | None]:
    """Why each run scored as it did."""

    def reason(rows: list[EvaluationRow]) -> str | None:
        if own := next((row for row in rows if row.name == metric), None):
            return own.error or own.explanation or telling_label(own)
        # An evaluator that names its results errs under its own name.
        return next((row.error for row in rows if row.error), None)

    evaluations = evaluations_of(side, runs)
    return [run.error or reason(rows) for run, rows in zip(runs, evaluations, strict=True)]


def telling_label(row: EvaluationRow) -> str | None:
    """That of a bool says no more than its score."""
    return None if row.label in BOOLEAN_LABELS else row.label
