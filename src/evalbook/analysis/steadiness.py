"""Metrics over an example's repetitions: `correct^4` if all 4 pass, `correct@4` if one does."""

import re
from typing import NamedTuple

import numpy as np

from evalbook.errors import UsageError
from evalbook.stats.means import Values
from evalbook.stats.tests import chance_of_all, chance_of_any

_NAME = re.compile(r"(.+)([\^@])([1-9][0-9]{0,5})", re.S)


class Attempts(NamedTuple):
    """The chance that every one, or any, of `k` attempts at an example scores 1 on `metric`."""

    metric: str
    k: int
    every: bool

    @classmethod
    def named(cls, name: str) -> "Attempts | None":
        found = _NAME.fullmatch(name) if isinstance(name, str) else None
        return cls(found[1], int(found[3]), found[2] == "^") if found else None

    @property
    def name(self) -> str:
        return f"{self.metric}{'^' if self.every else '@'}{self.k}"

    def chances(self, scores: Values) -> Values:
        """For each example, from its repetitions on the last axis. NaN if it has too few."""
        width, chance = scores.shape[-1] + 1, chance_of_all if self.every else chance_of_any
        outcomes = (~np.isnan(scores)).sum(axis=-1) * width + (scores == 1).sum(axis=-1)
        found = np.full(outcomes.shape, np.nan)
        for outcome in np.unique(outcomes).tolist():
            runs, passes = divmod(outcome, width)
            if runs >= self.k:
                found[outcomes == outcome] = chance(passes, runs, self.k)
        return found

    def require(self, experiment: str, repetitions: int, *, is_binary: bool) -> None:
        if not is_binary:
            raise UsageError(
                f"{self.name!r} counts passes, and {self.metric!r} has other scores than 0 and 1 "
                f"in {experiment!r}. Have its evaluator return a bool."
            )
        if repetitions < self.k:
            raise UsageError(
                f"{self.name!r} needs {self.k} repetitions, and {experiment!r} has "
                f"{repetitions}. Run it with repetitions={self.k} (--repetitions)."
            )
