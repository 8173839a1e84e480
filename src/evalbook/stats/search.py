"""Searches many slices for those that score low, with p-values that allow for the search."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.means import ROUNDING, Values

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

_LEAST_DRAWS, _MOST_DRAWS = 499, 9999
_DRAWS_AT_ONCE = 64
_TIE = 1e-4  # The draws are summed in single precision.
_NEAR_DUPLICATE = 0.5
_SHRINKAGE = 10


class Candidates(NamedTuple):
    """The slices to search. They must be made without a look at the values."""

    members: "csr_array"
    """A row for each slice, with a 1 for each of its examples."""
    handicaps: Values
    """Of the significant slices, the one with the lowest sum of this and its z is named."""
    families: NDArray[np.intp]
    """Of the slices that share a number, such as ranges of one field, only one is named."""


class Found(NamedTuple):
    slice: int
    p_value: float


def low_slices(
    values: Values,
    candidates: Candidates,
    clusters: NDArray[np.intp] | None,
    alpha: float,
    *,
    signs: bool,
) -> Iterator[Found]:
    """The lowest slice, then the lowest once its examples are set aside, while one is significant.

    Shuffles take the values for equally noisy everywhere. With `signs`, a slice must also stand out
    against random signs, which do not.
    """
    members, handicaps, families = candidates
    sizes = np.diff(members.indptr)
    left, open_slices, p_value = np.ones(values.size, bool), np.ones(sizes.size, bool), 0.0
    clusters = np.arange(values.size) if clusters is None else clusters
    while open_slices.any() and left.any():
        if np.ptp(values[left]) <= ROUNDING * np.abs(values[left]).max():
            return
        rows = np.flatnonzero(open_slices)
        part = members if left.all() else members[rows][:, np.flatnonzero(left)]
        z, p_values = _Search(values[left], part, clusters[left]).test(alpha, signs)
        if p_values.min() > alpha:
            return
        chosen = np.where(p_values <= alpha, z + handicaps[rows], np.inf).argmin()
        # A later slice is only looked for because of the earlier ones.
        p_value = max(p_value, float(p_values[chosen]))
        yield Found(found := int(rows[chosen]), p_value)
        inside = members[[found]].toarray()[0]
        shared = members @ inside
        open_slices &= shared < _NEAR_DUPLICATE * (sizes + sizes[found] - shared)
        open_slices &= families != families[found]
        left &= inside == 0


class _Search:
    """Each cluster weighs 1. A value is its cluster's mean, plus its own distance from that."""

    def __init__(self, values: Values, members: "csr_array", clusters: NDArray[np.intp]) -> None:
        from scipy.sparse import csr_array

        numbers, sizes = np.unique(clusters, return_inverse=True, return_counts=True)[1:]
        scaled = (values - values.mean()) / np.ptp(values)
        means, count = np.bincount(numbers, scaled) / sizes, sizes.size

        def by_cluster(weights: Values) -> "csr_array":
            entries = (weights / sizes[numbers]).astype(np.float32)
            return csr_array(members @ csr_array((entries, (np.arange(values.size), numbers))))

        are_single = count == values.size
        shares = members if are_single else by_cluster(np.ones(values.size))
        self._means = (scaled if are_single else means - means.mean()).astype(np.float32)
        self._shares = shares.tocsc()
        self._within = None if are_single else by_cluster(scaled - means[numbers]).tocsc()
        inside = _row_sums(shares)
        spread = (inside if are_single else _row_sums(shares.power(2))) - inside**2 / count
        variance = spread * np.square(self._means, dtype=float).sum() / max(1, count - 1)
        if self._within is not None:
            variance += _row_sums(self._within.power(2))
        # A slice that holds all of the examples, or none, has a z of 0.
        self._scales = np.where(variance > 1e-9, np.maximum(variance, 1e-9) ** -0.5, 0)
        # A small slice's z has a long tail, which would set the bar for all. So it is shrunk.
        self._shrinkage = np.sqrt(inside / (inside + _SHRINKAGE))

    def test(self, alpha: float, signs: bool) -> tuple[Values, Values]:
        """Each slice's z and adjusted p. All are 1 as soon as none can be significant."""
        means, rng = self._means, np.random.default_rng(0)
        z = self._z(means[:, None], np.ones((means.size, 1), np.int8))[:, 0]
        draws = min(_MOST_DRAWS, max(_LEAST_DRAWS, math.ceil(10 / alpha) - 1))
        p_values, shrunk = np.zeros(z.size), z * self._shrinkage
        for is_shuffle in (True, False)[: 1 + signs]:
            reached = np.ones(z.size)
            for start in range(0, draws, _DRAWS_AT_ONCE):
                lowest = self._draw(rng, min(_DRAWS_AT_ONCE, draws - start), is_shuffle)
                reached += np.searchsorted(np.sort(lowest), shrunk + _TIE, side="right")
                if reached.min() > alpha * (1 + draws):
                    return z, np.ones(z.size)
            p_values = np.maximum(p_values, reached / (1 + draws))
        return z, np.where(z < 0, p_values, 1)

    def _draw(self, rng: "np.random.Generator", count: int, is_shuffle: bool) -> Values:
        """The lowest shrunk z of all slices, in each of `count` draws."""
        means = self._means
        signs = None
        if self._within is not None or not is_shuffle:
            signs = rng.integers(2, size=(means.size, count), dtype=bool).view(np.int8) * 2 - 1
        if signs is None or is_shuffle:
            drawn = rng.permuted(np.tile(means, (count, 1)), axis=1).T
        else:
            drawn = signs * means[:, None]
            drawn -= drawn.mean(axis=0)
        return np.asarray((self._z(drawn, signs) * self._shrinkage[:, None]).min(axis=0))

    def _z(self, means: NDArray[np.float32], signs: NDArray[np.int8] | None) -> Values:
        sums = self._shares @ means
        if self._within is not None and signs is not None:
            sums += self._within @ signs
        return np.asarray(sums * self._scales[:, None])


def _row_sums(matrix: "csr_array | csc_array") -> Values:
    return np.asarray(matrix.astype(float).sum(axis=1))
