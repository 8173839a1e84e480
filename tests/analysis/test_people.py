"""Several people's labels on the same runs."""

import json
import shutil
from pathlib import Path

import krippendorff
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import make_key, served
from support import correct, double, numbers, only_run, public_data, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.results import Batch, EvaluationRow
from evalbook.stats.agreement import interval_distances, krippendorff_alpha, nominal_distances


def label(experiment, name="human", **people):
    for annotator, answers in people.items():
        for each, answer in zip(experiment.runs, answers, strict=False):
            eb.add_evaluation(each, name, answer, annotator=annotator)


def said(experiment, name="human"):
    found = [each for each in experiment.evaluation_runs if each.evaluator_name == name]
    return [(each.annotator, each.result.label or each.result.score) for each in found]


def merged(experiment, name="human"):
    results = [each.evaluations[name].result for each in experiment.runs.values()]
    return [(each.score, each.label) for each in results]


def test_each_label_is_kept_and_the_rest_reads_their_mean_or_majority(anywhere):
    experiment = run(numbers(2), double, [correct])
    label(experiment, a=[True, True], b=[False, False], 丙=[True])
    label(experiment, "tone", a=["Polite", "rude"], b=["polite ", "polite"], c=["rude"])
    assert said(experiment) == [
        ("a", "True"),
        ("b", "False"),
        ("丙", "True"),
        ("a", "True"),
        ("b", "False"),
    ]
    assert merged(experiment) == [(2 / 3, "True"), (0.5, None)]
    assert merged(experiment, "tone") == [(None, "Polite"), (None, None)]
    assert experiment.summary().metrics["human"].mean == pytest.approx(7 / 12)
    assert experiment.to_pandas()["human.score"].tolist() == [2 / 3, 0.5]
    assert (
        len(experiment.evaluation_runs)
        == len({each.id for each in experiment.evaluation_runs})
        == 12
    )
    assert eb.agreement(experiment, "correct", "human").disputed == list(experiment.runs)

    label(experiment, b=[True, None])
    assert merged(experiment) == [(1, "True"), (1, "True")]
    label(experiment, a=[None, None])
    assert said(experiment) == [("b", "True"), ("丙", "True")]
    assert ["human" in each.evaluations for each in experiment.runs.values()] == [True, False]
    assert len(experiment.evaluation_runs) == 9
    eb.delete_experiment(experiment)


@pytest.mark.slow
def test_the_first_releases_labels_stay_under_no_name(home):
    shutil.copy(Path(__file__).parents[1] / "formats" / "0001.db", home / "store.db")
    [(experiment, old), *_] = (
        (each, one)
        for each in eb.list_experiments()
        for one in each.evaluation_runs
        if one.kind == "HUMAN"
    )
    new = eb.add_evaluation(old.run_id, old.evaluator_name, 0.25, annotator="a")
    assert old in experiment.evaluation_runs and new in experiment.evaluation_runs
    assert (old.annotator, new.annotator) == (None, "a")


def test_a_wrong_annotator_is_refused():
    experiment = run(numbers(1), double)
    for wrong in ("", " ", "a\nb", "\0", "x" * 101, 1):
        with pytest.raises(eb.UsageError, match="An annotator is a name"):
            eb.add_evaluation(only_run(experiment), "human", 1, annotator=wrong)
    with pytest.raises(eb.UsageError, match="Only a person's"):
        eb.add_evaluation(only_run(experiment), "human", 1, kind="LLM", annotator="a")
    assert not experiment.evaluation_runs


def test_copies_and_reuse_keep_everyones_labels(cli):
    experiment = run(numbers(1), double, [correct])
    label(experiment, a=[1], b=[2])
    eb.add_evaluation(only_run(experiment), "human", 6)
    everyone = [(None, 6), ("a", 1), ("b", 2)]
    assert said(run(numbers(1), double, [correct], reuse=experiment)) == everyone
    cli("copy", experiment.id, "team.db")
    copy = eb.get_experiment(experiment.id, client="team.db")
    assert said(copy) == everyone
    label(experiment, a=[None], b=[3])
    for annotator in "bc":
        eb.add_evaluation(only_run(copy), "human", 9, annotator=annotator)
    cli("copy", experiment.id, "team.db")
    assert (said(copy), merged(copy)) == ([(None, 6), ("b", 9), ("c", 9)], [(8, None)])
    assert "already has" in cli("copy", experiment.id, "team.db").stderr


@pytest.mark.slow
def test_a_named_key_labels_only_as_itself(home, monkeypatch, cli):
    keys = {"a": make_key("a", "labeller"), "ci": make_key("ci", "editor")}
    experiment = run(numbers(1), double, [correct])
    elsewhere = run(numbers(1), double, client="mine.db")
    eb.add_evaluation(only_run(elsewhere), "human", 1, annotator="a")
    with served(home / "store.db") as url:
        monkeypatch.setenv("EVALBOOK_URL", url)
        monkeypatch.setenv("EVALBOOK_API_KEY", keys["a"])
        run_id = only_run(experiment).id
        assert eb.add_evaluation(run_id, "human", 1).annotator == "a"
        with pytest.raises(eb.UsageError, match="not as 'b'"):
            eb.add_evaluation(run_id, "human", 0, annotator="b")

        monkeypatch.setenv("EVALBOOK_API_KEY", keys["ci"])
        store = store_of(eb.Client())
        row = EvaluationRow(experiment.id, 0, 1, "human", "human", 0, "HUMAN", 0.0, None, 0, 0)
        with pytest.raises(eb.UsageError, match="not as 'a'"):
            store.write([Batch(experiment.id, evaluations=[row._replace(annotator="a")])])
        store.write([Batch(experiment.id, evaluations=[row])])
        reused = run(numbers(1), double, [correct], reuse=experiment.id)
        assert said(experiment) == said(reused) == [("a", 1), ("ci", 0)]
        assert "not as 'a'" in cli("copy", elsewhere.id, url, "--client", "mine.db", code=2).stderr
        assert len(eb.list_experiments()) == 2


@pytest.mark.parametrize("level", ["nominal", "interval"])
@given(st.lists(st.tuples(*[st.sampled_from([1.0, 2.0, 4.5, np.nan])] * 4), min_size=1))
def test_alpha_equals_the_krippendorff_packages(level, table):
    units = [[each for each in row if not np.isnan(each)] for row in table]
    alpha = krippendorff_alpha(
        units, nominal_distances if level == "nominal" else interval_distances
    )
    if len({each for unit in units if len(unit) > 1 for each in unit}) < 2:
        assert alpha is None
    else:
        wanted = krippendorff.alpha(np.array(table).T, level_of_measurement=level)
        assert alpha == pytest.approx(wanted, abs=1e-12)


def test_the_judge_meets_the_majority_and_its_mean_meets_theirs():
    grades = {"a": [1, 5, 2, 3], "b": [1, 4, 4, 3], "c": [4, 4]}
    experiment = run(numbers(4), double, {"judge": lambda input: [1, 4, 1, 1][input]})
    label(experiment, **grades)
    found = eb.agreement(experiment, "judge", "human")
    table = [[*each, np.nan, np.nan][:4] for each in grades.values()]
    assert found.krippendorff_alpha == pytest.approx(krippendorff.alpha(table))
    assert (found.level, found.annotators, found.shared) == ("interval", ["a", "b", "c"], 4)
    assert (found.n, found.tied, found.unlabelled, found.accuracy) == (3, 1, 0, 2 / 4)
    assert found.corrected_mean == pytest.approx((2 + 13 / 3 + 3 + 3) / 4)
    assert found.disputed == list(experiment.runs)[:3]
    assert "They differ on 3 runs" in repr(found) and "leaves out 1 tied run" in repr(found)


@pytest.mark.slow
def test_pandalms_three_people_agree_as_the_package_says():
    items = json.loads(public_data("pandalm/testset-v1.json").read_text())
    votes = {f"annotator{n}": [each[f"annotator{n}"] for each in items] for n in (1, 2, 3)}
    experiment = run(numbers(len(items)), double, {"judge": lambda input: "1"})
    rows = [
        EvaluationRow(
            experiment.id,
            at,
            1,
            "human",
            "human",
            0,
            "HUMAN",
            None,
            str(vote),
            0,
            0,
            annotator=name,
        )
        for name, theirs in votes.items()
        for at, vote in enumerate(theirs)
    ]
    store_of(eb.Client()).write([Batch(experiment.id, evaluations=rows)])
    found = eb.agreement(experiment, "judge", "human")
    wanted = krippendorff.alpha(list(votes.values()), level_of_measurement="nominal")
    print(found)
    assert found.krippendorff_alpha == pytest.approx(wanted, abs=1e-12)
    assert len(found.disputed) == sum(
        len(set(each)) > 1 for each in zip(*votes.values(), strict=True)
    )
    assert (found.shared, len(experiment.evaluation_runs)) == (999, 4 * 999)
