"""Published ranks, and quick forms of the simulations in benchmarks/sweeps.py."""

import runpy

import pytest
from scoring import replayed
from support import ROOT, public_data

import evalbook as eb

simulation = runpy.run_path(str(ROOT / "benchmarks" / "sweeps.py"))


@pytest.fixture
def gsm8k():
    return simulation["gsm8k_scores"](public_data("gsm8k/example_model_solutions.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "middle"), [(1319, [(2, 2), (3, 3)]), (200, [(2, 3), (2, 3)])])
def test_gsm8ks_systems_get_their_ranks(gsm8k, count, middle):
    systems = [replayed(scores[:count]) for scores in gsm8k]
    ranks = {each.experiment.id: each.rank for each in eb.rank(systems).entries}
    assert [ranks[each.id] for each in systems[::-1]] == [(1, 1), *middle, (4, 4)]


@pytest.mark.slow
def test_a_race_keeps_gsm8ks_best_for_a_third_of_the_calls(gsm8k):
    share, kept = simulation["race_on"](gsm8k, trial=0)
    assert (kept, share < 0.35) == ([3], True)


@pytest.mark.slow
@pytest.mark.parametrize("name", simulation["DESIGNS"])
def test_a_best_variant_is_seldom_ruled_out(name):
    design = simulation["DESIGNS"][name]
    dropped, out = simulation["ruled_out"](design, 200)
    assert dropped <= 0.02
    assert design.margin or out <= 0.05


@pytest.mark.slow
def test_cheapest_seldom_loses_more_than_the_margin():
    assert simulation["wrongly_cheapest"](simulation["Design"](means=(0, 0)), 200) <= 0.05
