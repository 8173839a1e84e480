"""Published values, and quick forms of the simulations in benchmarks/verdicts.py."""

import csv
import itertools
import json
import math
import re
import runpy
import statistics

import numpy as np
import pytest
from scipy import stats
from scoring import replayed
from support import ROOT, public_data

import evalbook as eb
from evalbook.stats.intervals import student, tango
from evalbook.stats.means import mean_interval, paired_test
from evalbook.stats.tests import holm, sign_test

simulation = runpy.run_path(str(ROOT / "benchmarks" / "verdicts.py"))


def near(value):
    return pytest.approx(value, abs=1e-6)


def published(name, width):
    """The rows of this many cells in a SOURCE.md's tables, as {first cell: the numbers after}."""
    lines = public_data(f"{name}/SOURCE.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    return {
        row[0]: [float(each) for each in re.findall(r"[-+]?[\d.]+(?:e-\d+)?", " ".join(row[1:]))]
        for row in rows
        if len(row) == width and row[1][0].isdigit()
    }


def records(name):
    return [json.loads(line) for line in public_data(name).read_text().splitlines()]


def assert_as_published(old, new, row):
    found = eb.compare(old, new).metrics["score"]
    assert [found.improved, found.regressed, found.difference, *found.interval] == near(row[:5])
    assert found.p_value == pytest.approx(row[9], rel=1e-5)
    # Halving the scores takes them down the continuous path.
    halves = (np.array([run.output for run in side.runs.values()]) / 2 for side in (old, new))
    assert [2 * end for end in paired_test(*halves, 0.05).interval] == near(row[7:9])
    return found


def test_gsm8k_intervals_and_tests_are_the_published_ones():
    rows, means = records("gsm8k/example_model_solutions.jsonl"), published("gsm8k", 5)
    scores = {system: [row[system]["is_correct"] for row in rows] for system in means}
    systems = {system: replayed(each) for system, each in scores.items()}
    for system, (_, mean, _, *ends) in means.items():
        metric = systems[system].summary().metrics["score"]
        assert [metric.mean, *metric.interval] == near([mean, *ends])
    pairs = published("gsm8k", 9)
    found = [
        assert_as_published(*map(systems.get, pair.split(" -> ")), row)
        for pair, row in pairs.items()
    ]
    assert [each.verdict for each in found] == ["better"] * 6
    adjusted = [row[10] for row in pairs.values()]
    assert holm([each.p_value for each in found]) == pytest.approx(adjusted, rel=1e-5, abs=0)
    for n in (20, 50, 100):
        old, new = (replayed(scores[each][:n]) for each in ("175b_finetuning", "6b_verification"))
        assert_as_published(old, new, published("gsm8k", 8)[f"first {n}"])


def test_tau_bench_has_the_published_pass_rates_and_no_trial_beats_another():
    rows = records("tau-bench/gpt-4o-airline.jsonl")
    reward = {(row["task_id"], row["trial"]): row["reward"] for row in rows}
    tasks = [tuple(reward[task, trial] for trial in range(4)) for task in range(50)]
    metric = replayed(tasks).summary().metrics["score"]
    assert [metric.mean, *metric.interval] == near([0.42, 0.315068, 0.524932])
    assert [metric.pass_all(k) for k in (1, 2, 3, 4)] == near([0.42, 0.273333, 0.22, 0.2])
    assert [metric.pass_at(k) for k in (1, 2, 3, 4)] == near([0.42, 0.566667, 0.66, 0.72])
    trials = [replayed(each) for each in zip(*tasks, strict=True)]
    for a, b in itertools.combinations(range(4), 2):
        row = published("tau-bench", 8)[f"trial {a} -> {b}"]
        assert assert_as_published(trials[a], trials[b], row).verdict == "inconclusive"


def test_small_samples_have_the_published_wilson_intervals():
    text = public_data("small-n/langchain_data_tool_use_FULL.csv").read_text()
    rows, expected = list(csv.DictReader(text.splitlines())), published("small-n", 5)
    found = {name: mean_interval(np.array([row[name] for row in rows], float)) for name in expected}
    assert len(found) == 9
    assert found == {name: near(tuple(row[1:3])) for name, row in expected.items()}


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


@pytest.mark.parametrize("name", simulation["DESIGNS"])
def test_identical_systems_are_seldom_told_apart(name):
    design = simulation["DESIGNS"][name]
    trials = 50 if design.slices or design.stop_early else 300
    limit = 0.05 + 2 * math.sqrt(0.05 * 0.95 / trials)
    assert simulation["verdict_rate"](design, trials) <= limit
    assert simulation["verdict_rate"](design, 3, drop=0.3) == 1


@pytest.mark.parametrize("name", simulation["QUANTITIES"])
def test_intervals_cover_from_fifty_examples(name):
    assert 0.93 <= simulation["coverage"](*simulation["QUANTITIES"][name], 50, 2000) <= 0.98


def test_gsm8ks_largest_gap_stops_within_fifty_examples():
    stops = simulation["gsm8k_stops"](public_data("gsm8k/example_model_solutions.jsonl"), 60)
    assert statistics.median(each.paired for each in stops) <= 50
    assert {each.verdict for each in stops} == {"better"}
