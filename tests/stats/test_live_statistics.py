"""The formulas for live traffic, against published values and by simulation."""

import numpy as np
import pytest
from scipy import stats

from evalbook.stats.alarms import Watch
from evalbook.stats.unpaired import Sample, unpaired_test


def sample(values, strata=0, units=None):
    values = np.array(values, float)
    units = np.arange(values.size) if units is None else units
    return Sample(values, np.zeros(values.size, int) + strata, units)


def passes(good, count):
    return sample([1] * good + [0] * (count - good))


def test_two_shares_get_fishers_test_and_newcombes_interval():
    found = unpaired_test(passes(48, 80), passes(56, 70), 0.05, 0.05)
    # Newcombe (1998), the first example, by method 10.
    assert found.interval == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert found.p_value == pytest.approx(stats.fisher_exact([[48, 32], [56, 14]]).pvalue)


@pytest.mark.parametrize("decimals", [0, 6])
def test_graded_scores_get_the_p_value_of_all_permutations(decimals):
    rng = np.random.default_rng(3)
    old, new = (rng.normal(mean, 1, 60).round(decimals) for mean in (0, 0.45))
    exact = stats.permutation_test(
        (old, new), lambda a, b, axis: b.mean(axis) - a.mean(axis), random_state=0
    )
    found = unpaired_test(sample(old), sample(new), 0.05, 0.05)
    assert found.p_value == pytest.approx(exact.pvalue, rel=0.5)


def test_strata_are_weighed_by_the_baselines_mix():
    old = sample([1] * 90 + [0] * 10, np.repeat([0, 1], [90, 10]))
    new = sample([1] * 10 + [0] * 45 + [1] * 45, np.repeat([0, 1], [10, 90]))
    assert unpaired_test(old, new, 0.05, 0.05).difference == pytest.approx(0.1 * 0.5)


@pytest.mark.slow
def test_a_unit_in_many_strata_counts_once():
    rng, strata = np.random.default_rng(0), np.repeat(np.arange(10), 20)
    old, new = (np.tile(rng.normal(mean, 1, 20), 10) for mean in (0, 0.7))
    units = np.tile(np.arange(20), 10)
    repeated = unpaired_test(sample(old, strata, units), sample(new, strata, units), 0.05, 0.05)
    once = unpaired_test(sample(old[:20]), sample(new[:20]), 0.05, 0.05)
    assert repeated.p_value == pytest.approx(once.p_value, rel=0.3)
    assert repeated.standard_error == pytest.approx(once.standard_error)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 4], ids=["skewed", "the small side noisier"])
def test_a_small_side_is_seldom_called_different(spread):
    rng = np.random.default_rng(0)

    def draw(count, noise):
        return sample(rng.binomial(3, 0.97, count) + noise * rng.choice([-1, 1], count))

    found = [unpaired_test(draw(1000, 0), draw(30, spread), 0.05, 0.05) for _ in range(400)]
    assert np.mean([each.p_value <= 0.05 for each in found]) <= 0.07


def watched(rng):
    watch = Watch()
    watch.aim((rng.random(2000) < 0.8).astype(float), 0, 0.05)
    return watch


def turns(watch, rng, rate, count):
    scores = (rng.random(count) < rate).tolist()
    return next((at for at, score in enumerate(scores) if watch.count(at, score)), None)


def test_a_fall_is_seen_dated_and_closed():
    rng = np.random.default_rng(0)
    watch = watched(rng)
    assert not any(watch.count(-1 - at, at % 5 > 0) for at in reversed(range(3000)))
    assert turns(watch, rng, 0.5, 300) and abs(watch.fall.since) < 30
    assert turns(watch, rng, 0.5, 3000) is None
    assert watch.fall.mean == pytest.approx(0.5, abs=0.03)
    assert turns(watch, rng, 0.62, 3000) is None  # Half way back is no recovery.
    assert turns(watch, rng, 0.8, 3000) and watch.fall is None


@pytest.mark.slow
def test_scores_at_the_floor_itself_raise_an_alarm_at_most_half_of_alpha():
    rng = np.random.default_rng(0)
    raised = [turns(Watch(0.8, 0.8, alpha=0.2), rng, 0.8, 2000) is not None for _ in range(300)]
    assert 0 < np.mean(raised) <= 0.1
