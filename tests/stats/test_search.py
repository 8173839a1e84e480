"""Quick forms of the simulations in benchmarks/findings.py, and the swap test's exact values."""

import runpy
from functools import partial

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support
from support import ROOT, public_data

from evalbook.stats.resampling import Answers, bootstrap, swap_test
from evalbook.stats.tests import sign_test

simulation = runpy.run_path(str(ROOT / "benchmarks" / "findings.py"))
rate = simulation["rate"]


@pytest.fixture(scope="module")
def questions():
    return simulation["read_gsm8k"](public_data("gsm8k/example_model_solutions.jsonl"))


@pytest.mark.parametrize("word", simulation["WORDS"])
def test_a_planted_word_is_the_first_finding(questions, word):
    assert rate(partial(simulation["is_first"], questions, word), 5) >= 0.8


def test_two_planted_words_are_found_and_no_near_duplicate(questions):
    assert rate(partial(simulation["two_words"], questions, ("%", "minutes")), 3).tolist() == [1, 1]


@pytest.mark.slow
def test_without_a_planted_slice_findings_are_rare(questions):
    rates = [rate(trial, 20) for trial in simulation["null_trials"](questions).values()]
    assert np.mean(rates) <= 0.08


@pytest.mark.slow
def test_macro_f1_is_rarely_called_between_equals_and_is_worse_without_a_class():
    assert rate(partial(simulation["f1_is_called"], loses_class=False), 40) <= 0.1
    assert rate(partial(simulation["f1_is_called"], loses_class=True), 3) == 1


@pytest.mark.parametrize("labels", [None, ["a", "b", "unseen"]])
def test_the_scores_of_any_draw_equal_scikit_learns(labels):
    rng = np.random.default_rng(0)
    truth, given = rng.choice([*"abc"], 30), rng.choice([*"abcd"], 30)
    answers = Answers(list(zip(truth.tolist(), given.tolist(), strict=True)), labels)
    for size in (2, 5, 60):
        runs = rng.integers(30, size=size)
        wanted = precision_recall_fscore_support(
            truth[runs], given[runs], labels=labels, average="macro", zero_division=0
        )
        found = [answers.score(runs, name) for name in ("precision", "recall", "f1")]
        assert found == pytest.approx(wanted[:3])


def test_on_a_mean_the_swap_test_is_mcnemars_and_the_interval_is_near_the_usual():
    scores = np.array([1] * 16 + [0] * 6 + [1] * 139 + [0] * 16 + [1] * 6 + [1] * 139, float)
    old = np.arange(161)
    p_value = swap_test(lambda runs: scores[runs].mean(), old, old + 161, old, 22, 0.05)
    assert p_value == pytest.approx(sign_test(6, 16), abs=0.015)
    interval, _ = bootstrap(lambda at: (scores[at + 161] - scores[at]).mean(), old, 0.05)
    assert interval == pytest.approx((-0.1195, -0.0032), abs=0.015)
