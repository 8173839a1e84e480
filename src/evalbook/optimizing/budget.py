"""One budget for a search, its writer and its final test, whose share is set aside first."""

import math
from dataclasses import dataclass

from evalbook import words
from evalbook.errors import UsageError
from evalbook.rows.results import Spending

_SPARE = 1.2
"""The test's cost is an estimate, and a test that is cut short gives no verdict."""


class Ended(Exception):
    """The search can go no further. Its message says why, as a sentence."""


@dataclass
class Tally:
    runs: int = 0
    cost: float = 0
    """With what replayed calls would have cost, since the next may not be replayed."""
    paid: float = 0
    is_priced: bool = True

    def add(self, runs: int, spending: Spending) -> None:
        self.runs += runs
        self.cost += spending.cost or 0
        self.paid += spending.spent or 0
        self.is_priced = self.is_priced and spending.spent is not None

    @property
    def per_run(self) -> float:
        return self.cost / max(1, self.runs)


class Budget:
    def __init__(self, max_runs: int | None, max_cost: float | None, held_out_runs: int) -> None:
        """`held_out_runs` is how many each side of the test makes."""
        self.max_runs, self.max_cost, self._held_out_runs = max_runs, max_cost, held_out_runs
        self.spent = Tally()
        self.original = self.best = 0.0
        """What a run of each side of the test is expected to cost."""

    @property
    def test_runs(self) -> int:
        return 2 * self._held_out_runs

    def test_cost(self, per_run: float = 0) -> float:
        """`per_run` is that of a candidate which may turn out to be the best."""
        return _SPARE * self._held_out_runs * (self.original + max(self.best, per_run))

    def left(self, keeping: float = 0) -> float | None:
        """In dollars, or `None` if there is no limit."""
        return None if self.max_cost is None else self.max_cost - self.spent.paid - keeping

    def allow(self, runs: int, cost: float, per_run: float = 0) -> float | None:
        """The dollars that the search may still spend. Ends it, if these would not fit."""
        if self.spent.runs + runs + self.test_runs > (self.max_runs or math.inf):
            raise Ended("The search spent its share of max_runs.")
        left = self.left(keeping=self.test_cost(per_run))
        if left is not None and left <= cost:
            raise Ended("The search spent its share of max_cost.")
        return left

    def projected(self, first_runs: int, round_runs: float, rewrite_cost: float) -> str:
        """What the limits would buy: the original's runs, then rounds that each take a rewrite."""
        round_cost = round_runs * self.original + rewrite_cost
        fixed = self.test_cost() + first_runs * self.original
        rounds = (
            [(self.max_runs - self.test_runs - first_runs) / round_runs] if self.max_runs else []
        )
        rounds += [(self.max_cost - fixed) / round_cost] if self.max_cost and round_cost else []
        count = max(0, int(min(rounds)))
        runs = round(first_runs + count * round_runs)
        said = (
            f"The final test would take {self.test_runs:,} runs. That leaves room for about "
            f"{words.count(count, 'rewrite')} and {words.count(runs, 'run')} in the search."
        )
        if not self.spent.is_priced:
            return f"{said} A price is unknown, so no cost is projected: pass prices=."
        return (
            f"{said} All of it would cost about {words.dollars(fixed + count * round_cost)}, with "
            f"{words.dollars(self.test_cost())} set aside for the test. Longer prompts cost more."
        )

    def totals(self) -> dict[str, float | None]:
        """As fields of a `Search`."""
        return {"runs": self.spent.runs, "cost": self.spent.paid if self.spent.is_priced else None}

    def require_prices(self, spending: Spending) -> None:
        """The engine has named the model that lacks one."""
        if self.max_cost is not None and spending.spent is None:
            raise UsageError(
                "A call's cost is unknown, so max_cost cannot be kept. Pass prices=, or use "
                "max_runs in its place."
            )
