"""Published values, and quick forms of the simulations in benchmarks/verdicts.py."""

import itertools
import json
import math
import runpy
import statistics

import numpy as np
import pytest
from scipy import stats
from scoring import replayed
from support import ROOT, public_data

import evalbook as eb
from evalbook.stats.means import paired_test
from evalbook.stats.tests import holm, sign_test, student, tango

simulation = runpy.run_path(str(ROOT / "benchmarks" / "verdicts.py"))


def near(value):
    return pytest.approx(value, abs=1e-6)


# Reference values for GSM8K, tau-bench and LangChain's tool-use results, computed without evalbook.
# Right answers, examples, and Wilson's interval.
MEANS = [
    (286, 1319, 0.195431, 0.239875),
    (458, 1319, 0.322017, 0.373336),
    (515, 1319, 0.364474, 0.417057),
    (742, 1319, 0.535633, 0.589099),
    (0, 20, 0.000000, 0.161125),
    (1, 20, 0.008881, 0.236131),
    (2, 20, 0.027866, 0.301034),
    (5, 20, 0.111862, 0.468701),
    (8, 20, 0.218807, 0.613418),
    (10, 20, 0.299298, 0.700702),
    (12, 20, 0.386582, 0.781193),
    (18, 20, 0.698966, 0.972134),
    (20, 20, 0.838875, 1.000000),
]
# Improved, regressed, examples, Tango's interval, the paired t interval, and McNemar's exact p.
GSM8K_PAIRS = [
    (260, 88, 1319, (0.103708, 0.157456), (0.103555, 0.157248), 7.46601e-21),
    (293, 64, 1319, (0.147353, 0.200387), (0.147115, 0.200117), 3.92887e-36),
    (499, 43, 1319, (0.316582, 0.374862), (0.316547, 0.374886), 1.65693e-99),
    (209, 152, 1319, (0.015052, 0.071458), (0.015042, 0.071388), 0.00315066),
    (360, 76, 1319, (0.186615, 0.244225), (0.186508, 0.244122), 2.89139e-45),
    (306, 79, 1319, (0.144583, 0.199955), (0.144427, 0.199774), 1.24005e-32),
]
GSM8K_SAMPLES = [
    (3, 2, 20, (-0.194619, 0.292297), (-0.188883, 0.288883), 1),
    (5, 7, 50, (-0.184991, 0.103803), (-0.180171, 0.100171), 0.774414),
    (13, 13, 100, (-0.103107, 0.103107), (-0.101685, 0.101685), 1),
]
TAU_BENCH_PAIRS = [
    (10, 9, 50, (-0.154351, 0.193436), (-0.156876, 0.196876), 1),
    (8, 9, 50, (-0.185799, 0.146391), (-0.187298, 0.147298), 1),
    (7, 7, 50, (-0.153761, 0.153761), (-0.151910, 0.151910), 1),
    (5, 7, 50, (-0.184991, 0.103803), (-0.180171, 0.100171), 0.774414),
    (5, 6, 50, (-0.160559, 0.119655), (-0.154531, 0.114531), 1),
    (8, 7, 50, (-0.138011, 0.177811), (-0.137137, 0.177137), 1),
]


def records(name):
    return [json.loads(line) for line in public_data(name).read_text().splitlines()]


def differences(sides):
    return [eb.compare(*pair).metrics["score"] for pair in itertools.combinations(sides, 2)]


def counts(found):
    return [(each.improved, each.regressed, each.n) for each in found]


@pytest.mark.slow
@pytest.mark.parametrize(("right", "n", "low", "high"), MEANS)
def test_a_mean_has_the_reference_interval(right, n, low, high):
    metric = replayed([1] * right + [0] * (n - right)).summary().metrics["score"]
    assert [metric.mean, *metric.interval] == near([right / n, low, high])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("improved", "regressed", "n", "interval", "t_interval", "p"),
    GSM8K_PAIRS + GSM8K_SAMPLES + TAU_BENCH_PAIRS,
)
def test_a_difference_has_the_reference_values(improved, regressed, n, interval, t_interval, p):
    same = [1] * (n - improved - regressed)
    old, new = [0] * improved + [1] * regressed + same, [1] * improved + [0] * regressed + same
    (found,) = differences([replayed(old), replayed(new)])
    assert [found.difference, *found.interval] == near([(improved - regressed) / n, *interval])
    assert found.p_value == pytest.approx(p, rel=1e-5, abs=0)
    # Halving the scores takes them down the continuous path.
    halved = paired_test(np.array(old) / 2, np.array(new) / 2, 0.05)
    assert [2 * end for end in halved.interval] == near(t_interval)


def test_holm_has_the_reference_values():
    adjusted = [1.4932e-20, 1.57155e-35, 9.9416e-99, 0.00315066, 1.4457e-44, 3.72016e-32]
    assert holm([row[-1] for row in GSM8K_PAIRS]) == pytest.approx(adjusted, rel=1e-5, abs=0)


@pytest.mark.slow
def test_each_gsm8k_system_beats_the_weaker_ones():
    rows = records("gsm8k/example_model_solutions.jsonl")
    systems = ("6b_finetuning", "175b_finetuning", "6b_verification", "175b_verification")
    found = differences([replayed([row[each]["is_correct"] for row in rows]) for each in systems])
    assert counts(found) == [row[:3] for row in GSM8K_PAIRS]
    assert {each.verdict for each in found} == {"better"}


@pytest.mark.slow
def test_tau_bench_has_the_published_pass_rates_and_no_trial_beats_another():
    rows = records("tau-bench/gpt-4o-airline.jsonl")
    reward = {(row["task_id"], row["trial"]): row["reward"] for row in rows}
    tasks = [tuple(reward[task, trial] for trial in range(4)) for task in range(50)]
    metric = replayed(tasks).summary().metrics["score"]
    assert [metric.mean, *metric.interval] == near([0.42, 0.315068, 0.524932])
    assert [metric.pass_all(k) for k in (1, 2, 3, 4)] == near([0.42, 0.273333, 0.22, 0.2])
    assert [metric.pass_at(k) for k in (1, 2, 3, 4)] == near([0.42, 0.566667, 0.66, 0.72])
    found = differences([replayed(each) for each in zip(*tasks, strict=True)])
    assert counts(found) == [row[:3] for row in TAU_BENCH_PAIRS]
    assert {each.verdict for each in found} == {"inconclusive"}


def test_tango_and_mcnemar_match_the_textbook_and_hold_at_the_extremes():
    assert sign_test(6, 16) == near(0.052479)
    assert tango(6, 16, 161) == pytest.approx((-0.1240, -0.0054), abs=5e-5)
    assert tango(0, 0, 20) == near((-0.161125, 0.161125))
    assert tango(20, 0, 20) == near((1 - 2 * 0.161125, 1))


def test_the_paired_t_is_scipys():
    old, new = np.random.default_rng(1).normal(size=(2, 40))
    ours, theirs = paired_test(old, new, 0.1), stats.ttest_rel(new, old)
    assert (ours.p_value, *ours.interval) == near((theirs.pvalue, *theirs.confidence_interval(0.9)))


def test_equal_clusters_give_the_t_interval_of_their_means():
    old, new = np.random.default_rng(2).normal(size=(2, 60))
    means = (new - old).reshape(12, 5).mean(axis=1)
    found = paired_test(old, new, 0.05, np.arange(60) // 5)
    assert found.interval == near(student(means.mean(), stats.sem(means), 11))


@pytest.mark.slow
@pytest.mark.parametrize("name", simulation["DESIGNS"])
def test_identical_systems_are_seldom_told_apart(name):
    design = simulation["DESIGNS"][name]
    trials = 50 if design.slices or design.stop_early else 300
    limit = 0.05 + 2 * math.sqrt(0.05 * 0.95 / trials)
    assert simulation["verdict_rate"](design, trials) <= limit
    assert simulation["verdict_rate"](design, 3, drop=0.3) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", simulation["QUANTITIES"])
def test_intervals_cover_from_fifty_examples(name):
    assert 0.93 <= simulation["coverage"](*simulation["QUANTITIES"][name], 50, 2000) <= 0.98


@pytest.mark.slow
def test_gsm8ks_largest_gap_stops_within_fifty_examples():
    stops = simulation["gsm8k_stops"](public_data("gsm8k/example_model_solutions.jsonl"), 60)
    assert statistics.median(each.paired for each in stops) <= 50
    assert {each.verdict for each in stops} == {"better"}
