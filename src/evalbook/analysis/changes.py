"""The examples that moved between two experiments. Outputs are read only when asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, overload

import numpy as np

from evalbook.analysis.pairing import PairedScores, Pairing, SideScores
from evalbook.analysis.results import Indices
from evalbook.errors import NotFoundError
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import RunRow
from evalbook.stats.means import differences
from evalbook.store.paging import examples_by_id, read_in_pages, run_pages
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
            for pair, example, first, second in page:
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
    return tuple(None if np.isnan(each) else each for each in side.runs[pair].tolist())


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
    wanted = [
        (int(ordinals[pair]), 1 + int((np.nanargmax if high else np.nanargmin)(scores.runs[pair])))
        for pair, high in zip(pairs, highest, strict=True)
    ]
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
