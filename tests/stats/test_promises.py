"""A cut of the grid in benchmarks/promises.py: the cells that are hardest for each promise."""

import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from evalbook.stats.means import lowest_mean
from evalbook.stats.tests import tango

simulation = runpy.run_path(str(ROOT / "benchmarks" / "promises.py"))
Cell = simulation["Cell"]
# Of 400 trials, a true 5% exceeds this 3% of the time, and a true 10% does so 98% of the time.
TRIALS, LIMIT = 400, 0.07


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("promise", "cell"),
    [
        ("verdict", Cell("0/1", 100, (1, 5))),
        ("verdict", Cell("graded", 100, clusters="unequal")),
        ("margin", Cell("graded", 20)),
        slow("verdict", Cell("heavy", 100, (1, 5))),
        slow("verdict", Cell("heavy", 20, clusters="five")),
        slow("verdict", Cell("graded", 1000, (3, 3), trouble="both fail")),
        slow("margin", Cell("0/1", 100, (3, 3), "unequal")),
        slow("margin", Cell("0/1", 100, trouble="candidate skips")),
        slow("margin", Cell("graded", 100, trouble="baseline fails")),
        slow("cheapest", Cell("graded", 20)),
        slow("rank", Cell("0/1", 100, (1, 5))),
        slow("rank", Cell("graded", 100, clusters="unequal")),
        slow("race", Cell("0/1", 100, (3, 3), "unequal")),
    ],
    ids=str,
)
def test_a_promise_holds_on_untidy_data(promise, cell):
    assert simulation["rate"](promise, cell, TRIALS) <= LIMIT


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 300))
def test_the_bound_of_a_margin_is_tangos_on_0_and_1(won, lost, same):
    gains = np.repeat([1.0, -1, 0], [won, lost, same])
    assert lowest_mean(gains, 1, 0.05) == pytest.approx(tango(won, lost, gains.size)[0], abs=1e-6)


@given(st.lists(st.floats(-0.9, 1), min_size=5, max_size=40), st.floats(0.001, 0.1))
def test_a_lower_score_never_makes_a_margin_easier(gains, fall):
    lower = np.array([gains[0] - fall, *gains[1:]])
    assert lowest_mean(lower, 1, 0.05) <= lowest_mean(np.array(gains), 1, 0.05) + 1e-9
