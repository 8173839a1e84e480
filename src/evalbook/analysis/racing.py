"""Takes a sweep's runs as they finish, and counts them for its race in the sweep's own order."""

import itertools
from collections.abc import Sequence

import numpy as np

from evalbook.analysis.results import Indices, example_means
from evalbook.rows.datasets import hash_text
from evalbook.stats.racing import Race

FAILING_AFTER_RUNS = 50
"""A variant whose first runs all fail is stopped, so that it does not fail through the dataset."""


def sweep_order(ids: Sequence[str], clusters: Indices | None) -> list[list[int]]:
    """The ordinals of each cluster, in a random order that edits elsewhere leave as it is."""
    hashes = [hash_text(f"sweep {id}") for id in ids]
    members: dict[int, list[int]] = {}
    for ordinal in range(len(ids)):
        members.setdefault(ordinal if clusters is None else clusters[ordinal], []).append(ordinal)
    # By one member's hash: the lowest of all would put large clusters first.
    return sorted(members.values(), key=lambda ordinals: hashes[ordinals[0]])


class RaceCounter:
    """Merits run from 0 for the worst score to 1 for the best. NaN stands for no score."""

    def __init__(self, race: Race, order: list[list[int]], repetitions: int) -> None:
        self._race, self._order = race, order
        self._largest = max(map(len, order))
        shape = len(race.live), sum(map(len, order)), repetitions
        self.merit = np.full(shape, np.nan)
        self.failed, self.known = np.zeros(shape, bool), np.zeros(shape, bool)
        self.leaves_after: dict[int, int] = {}
        """For a variant that was dropped before a resume, the examples that it is counted on."""
        self.beaten: dict[int, tuple[int, int]] = {}
        """For each dropped variant, the one that beat it, and after how many examples."""
        self.failing: list[int] = []
        self._turn = self._examples = 0
        self._has_succeeded = np.zeros(shape[0], bool)

    def add(self, variant: int, ordinal: int, repetition: int, merit: float | None) -> list[int]:
        """`merit` is `None` if the task failed. Returns the variants to stop."""
        cell = variant, ordinal, repetition - 1
        if self.known[cell]:
            return []
        self.known[cell] = True
        if merit is None:
            self.failed[cell] = True
        else:
            self.merit[cell] = merit
        is_awaited = self._turn < len(self._order) and ordinal in self._order[self._turn]
        return self.advance() if is_awaited else []

    def advance(self) -> list[int]:
        """Count each next cluster that every variant still in the race has finished."""
        live, stopped = self._race.live, []
        while self._turn < len(self._order):
            for variant, examples in self.leaves_after.items():
                live[variant] &= self._examples < examples
            ordinals = self._order[self._turn]
            if not self.known[:, ordinals][live].all():
                break
            self._turn, self._examples = self._turn + 1, self._examples + len(ordinals)
            stopped += self._count(ordinals)
        return stopped

    def is_live(self, variant: int) -> bool:
        return bool(self._race.live[variant])

    def mean(self, variant: int, examples: int) -> float:
        """Over the first examples of the order, with failures as the worst."""
        first = list(itertools.islice(itertools.chain(*self._order), examples))
        merits = np.where(self.failed[variant, first], 0, self.merit[variant, first])
        return float(np.nanmean(example_means(merits)))

    def _count(self, ordinals: list[int]) -> list[int]:
        merit, failed = self.merit[:, ordinals], self.failed[:, ordinals]
        with_failures = example_means(np.where(failed, 0, merit))
        dropped = self._race.count(with_failures, example_means(merit), self._largest)
        self.beaten |= {variant: (winner, self._examples) for variant, winner in dropped}
        self._has_succeeded |= ~failed.all(axis=(1, 2))
        failing = []
        if self._examples * merit.shape[2] >= FAILING_AFTER_RUNS:
            failing = np.flatnonzero(self._race.live & ~self._has_succeeded).tolist()
            self._race.live[failing] = False
            self.failing += failing
        return [variant for variant, _ in dropped] + failing
