"""Ranges of ranks, the cheapest within a margin, effects and slices."""

import numpy as np
import pytest
from scoring import CRASH, fields, replayed

import evalbook as eb
from evalbook.rows.results import Batch
from evalbook.store.protocol import RunQuery


def right(count, of=100, **options):
    return replayed([n < count for n in range(of)], name=f"right {count}", **options)


def costing(experiment, cost):
    store, _ = experiment._stored()
    runs = store.runs(RunQuery(experiment.id))
    store.write([Batch(experiment.id, runs=[r._replace(model_calls=1, cost=cost) for r in runs])])
    return experiment


@pytest.mark.parametrize("losses", [5, 6])
@pytest.mark.parametrize(("good", "bad"), [(1, 0), (5, 4.5), ((1, 1, 1), (1, 0, 0))])
def test_a_ranking_of_two_agrees_with_their_comparison(losses, good, bad):
    old, new = replayed([good] * 14), replayed([bad] * losses + [good] * (14 - losses))
    assert (eb.compare(old, new).verdict == "worse") == (losses == 6)
    assert (eb.rank([old, new]).best is not None) == (losses == 6)


def test_close_systems_are_contenders_and_are_never_called_equal():
    ranking = eb.rank([right(40), right(80), right(78)])
    assert [(each.mean, each.rank) for each in ranking.entries] == [
        (0.8, (1, 2)),
        (0.78, (1, 2)),
        (0.4, (3, 3)),
    ]
    assert (ranking.best, ranking.contenders) == (None, ranking.entries[:2])
    assert ranking.to_dict()["headline"] == (
        "On 100 examples, the data cannot tell which of 2 contenders is best: telling right 80 "
        "from right 78 would take about 470."
    )
    assert "flattered by chance" in ranking.to_markdown() and "equal" not in repr(ranking)
    assert ranking.to_pandas()["experiment"].tolist() == ["right 80", "right 78", "right 40"]


@pytest.mark.slow
def test_the_flattery_of_twelve_equal_systems_on_200_examples():
    random = np.random.default_rng(0)
    ranking = eb.rank([replayed((random.random(200) < 0.8).tolist()) for _ in range(12)])
    assert ranking.flattery == pytest.approx(0.047, abs=0.005)


@pytest.mark.slow
def test_the_cheapest_must_be_shown_to_lose_little():
    systems = [costing(right(count, 400), cost) for count, cost in ((320, 9), (316, 2), (200, 1))]
    ranking = eb.rank([*systems, right(319, 400)])
    chosen = [ranking.cheapest(margin) for margin in (0, 0.015, 0.03, 0.5)]
    assert [each and each.cost for each in chosen] == [None, 9, 2, 1]
    assert eb.rank(systems[::2]).cheapest(0).cost == 9


def test_lower_may_be_better_and_failures_count_as_the_worst():
    error = fields("error", direction="minimize", bounds=(0, 10))
    low, high = (
        replayed([{"error": 1}] * 9 + [CRASH] * 20, error),
        replayed([{"error": 2}] * 29, error),
    )
    ranking = eb.rank([low, high])
    assert (ranking.best.experiment, ranking.entries[1].failed) == (high, 20)
    assert "error (lower is better)" in repr(ranking)


def test_a_mean_over_what_was_left_scored_is_not_the_best():
    ranking = eb.rank([replayed([1] * 30 + ["unreadable"] * 30), replayed([0] * 30 + [1] * 30)])
    assert (len(ranking.contenders), ranking.best) == (1, None)
    assert "no fair sample" in ranking.warnings[0]


def test_experiments_pair_on_what_all_share_across_stores():
    ranking = eb.rank([right(30, 40, client="other.db"), right(10, 20), right(5, 30)])
    assert (ranking.paired, ranking.unpaired) == (20, 20)
    assert [each.mean for each in ranking.entries] == [1, 0.5, 0.25]


def test_slices_and_clusters():
    def side(n):
        return {"side": "left" if n < 20 else "右", "pair": n // 10}

    left, right_ = (
        replayed([(n < 20) == is_left for n in range(40)], metadata=side)
        for is_left in (True, False)
    )
    ranking = eb.rank([left, right_], by="side")
    assert {name: part.best.experiment for name, part in ranking.slices.items()} == {
        "left": left,
        "右": right_,
    }
    assert eb.rank([left, right_], by="side", cluster="pair").slices["left"].best is None


def test_each_parameters_effect_is_averaged_over_the_others():
    def task(input, size, style):
        return size * (input % 2) + {"plain": 0, "rich": 0.5}[style]

    grid = {"size": [2, 1], "style": ["plain", "rich"]}
    examples, value = [{"input": n} for n in range(20)], {"value": lambda output: output}
    found = eb.sweep(examples, task, value, grid=grid, progress=False)
    effects = found.ranking().effects
    assert effects["size"][2] == eb.Effect(1.25)
    assert (effects["size"][1].difference, effects["style"]["rich"].difference) == (-0.5, 0.5)
    assert effects["size"][1].interval == pytest.approx((-0.740, -0.260), abs=1e-3)
    assert eb.rank(found.experiments[:3]).effects == {}


def test_a_race_on_another_metric_or_margin_names_what_it_cannot_judge(caplog):
    scorers = {"long": lambda output: len(output) > 1, "short": lambda output: len(output) < 2}
    examples, grid = [{"input": n} for n in range(40)], {"text": ["a", "abc"]}
    options = {"grid": grid, "race": "long", "progress": False}
    found = eb.sweep(examples, lambda input, text: text, scorers, name="s", **options)
    other = found.ranking("short")
    assert other.entries[1].rank == (1, 2)
    assert "too short to judge here: 's/text=a'" in other.warnings[0]
    assert "1 that can be judged" in other.to_dict()["headline"]
    found.ranking().cheapest(0.1)
    assert "'s/text=a' by another metric or a smaller margin" in caplog.text


def test_wrong_calls_say_what_would_work():
    one, two = (replayed([{"a": 1, "b": 0}], fields("a", "b")) for _ in range(2))
    for given_, options, message in [
        ([one], {}, "two or more"),
        ([one, one.id], {}, "given twice"),
        ([one, two], {}, "Choose from 'a', 'b'"),
        ([one, two], {"metric": "c"}, "no metric"),
        ("nothing", {}, "no sweep 'nothing'"),
    ]:
        with pytest.raises(eb.EvalbookError, match=message):
            eb.rank(given_, **options)


@pytest.mark.parametrize("cluster", [None, "page"])
def test_an_interval_of_passes_stays_between_0_and_1(cluster):
    options = {"metadata": lambda n: {"page": n // 2}}
    high, low = (replayed([(each, 1 - each)] + [(each, each)] * 11, **options) for each in (1, 0))
    first, last = eb.rank([high, low], cluster=cluster).entries
    assert (first.interval[1], last.interval[0]) == (1, 0)


def test_an_experiment_with_no_score_is_named():
    ranking = eb.rank([right(80), right(20), replayed([1] * 100, [], name="unscored")])
    assert ranking.best is None
    assert ranking.warnings == ["No score on this metric, so any rank is possible: 'unscored'."]
