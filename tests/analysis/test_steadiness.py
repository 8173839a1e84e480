"""`score^4` and `score@4`: whether all of an example's repetitions pass, or any."""

import json

import pytest
from scoring import CRASH, replayed, score

import evalbook as eb

STEADY = [(1, 1, 1, 1)] * 30 + [(0, 0, 0, 0)] * 10
ERRATIC = [(1, 1, 0, 1)] * 40


@pytest.mark.slow
def test_a_comparison_tells_of_steadiness_although_the_means_are_equal():
    found = eb.compare(replayed(STEADY), replayed(ERRATIC))
    line = "passes every time (score^4) 0.750 to 0.000, and at least once (score@4) 0.750 to 1.000"
    assert found.verdict == "inconclusive" and list(found.metrics) == ["score"]
    assert line in str(found) and line in found._repr_html_()
    assert "(score^4) 0.750 to 0.000" in found.to_markdown()
    assert found.to_dict()["steadiness"]["score^4"] == {"baseline": 0.75, "candidate": 0}
    assert "Steadiness" not in str(eb.compare(replayed([1] * 40), replayed(ERRATIC)))


@pytest.mark.slow
def test_it_decides_when_named_and_shows_the_run_that_failed():
    def score(output):
        return {"score": output, "explanation": "fine" if output else "off"}

    old, new = replayed(STEADY, [score]), replayed(ERRATIC, [score])
    found = eb.compare(old, new, metrics=["score^4", "score@4"])
    assert [each.verdict for each in found.metrics.values()] == ["worse", "better"]
    change = found.regressions("score^4")[0]
    assert (change.candidate_scores, change.candidate_reason) == ((1, 1, 0, 1), "off")
    assert found.explain("score^4").symptoms[0].description == 'score says "off"'
    assert "why: off" in str(found) and "Steadiness" not in str(found)
    assert "off</" in found._repr_html_()
    assert new.explain("score^4").metric == "score^4"
    assert eb.rank([old, new], metric="score^4").best.experiment.id == old.id
    assert eb.rank([old, new], metric="score@4").best.experiment.id == new.id


@pytest.mark.parametrize("k", [1, 2, 3])
def test_it_agrees_with_the_summary_and_counts_a_crash_as_a_miss(k):
    tried = replayed([(1, CRASH, 1), (0, 0, 1), (1, 1, 1), (1, "unreadable", 0), (CRASH,) * 3])
    metric = tried.summary().metrics["score"]
    found = eb.compare(tried, tried, metrics=[f"score^{k}", f"score@{k}"]).metrics
    assert found[f"score^{k}"].candidate == pytest.approx(metric.pass_all(k))
    assert found[f"score@{k}"].candidate == pytest.approx(metric.pass_at(k))


def test_a_check_takes_it_as_a_limit_and_with_a_margin(cli):
    old, new = replayed(STEADY, name="old"), replayed(ERRATIC, name="new")
    eb.check(old, minimum={"score^4": 0.75}, maximum={"score@4": 0.75})
    with pytest.raises(eb.CheckFailed, match=r"'score\^4' is 0, below"):
        eb.check(new, minimum={"score^4": 0.5})
    with pytest.raises(eb.CheckFailed, match=r"'score\^4' may have lost"):
        eb.check(new, baseline=old, margin={"score^4": 0.1})
    with pytest.raises(eb.UsageError, match="could never fail"):
        eb.check(new, baseline=old, margin={"score^4": 5})
    listed = json.loads(cli("failures", "new", "--metric", "score^4", "--json").stdout)
    assert all(each["run_id"].endswith("-3") for each in listed) and listed


def test_a_file_is_checked_on_it(home):
    rows = [f"{n},{at},x,{int(n < 3 or at == 1)}" for n in range(4) for at in (1, 2)]
    (home / "r.csv").write_text("\n".join(["id,repetition,output,right", *rows]))
    with pytest.raises(eb.CheckFailed, match=r"'right\^2' is 0.75, below"):
        eb.check("r.csv", minimum={"right^2": 0.8})


def test_a_changed_evaluator_is_still_doubted():
    old, new = replayed(ERRATIC), replayed(ERRATIC, {"score": lambda output: True})
    with pytest.raises(eb.CheckFailed, match="different code"):
        eb.check(new, baseline=old, metrics=["score^4"])


def test_a_stored_metric_of_that_name_comes_first():
    tried = replayed(ERRATIC, {"score": score, "score@4": lambda output: 0.25})
    assert eb.compare(tried, tried, metrics=["score@4"]).metrics["score@4"].candidate == 0.25


@pytest.mark.parametrize(
    ("outputs", "name", "message"),
    [
        ([(1, 0)], "score^3", "needs 3 repetitions"),
        ([(1, 0.5)], "score^2", "other scores than 0 and 1"),
        ([(1, 0)], "score^0", "no metric"),
        ([(1, 0)], "other@2", "no metric"),
    ],
)
def test_what_cannot_be_worked_out_is_refused(outputs, name, message):
    with pytest.raises(eb.UsageError, match=message):
        eb.compare(replayed([(1, 1, 1)]), replayed(outputs), metrics=[name])


def raced(race, **options):
    def task(input, repetition, steady):
        return input % 4 > 0 if steady else repetition > 1

    examples = [{"input": n} for n in range(60)]
    options |= {"repetitions": 4, "race": race, "progress": False, "name": "race"}
    return eb.sweep(examples, task, [score], grid={"steady": [True, False]}, **options)


@pytest.mark.slow
def test_a_race_drops_the_erratic_variant_and_a_resume_agrees():
    for options in ({}, {"resume": True}):
        ranking = raced("score^4", **options).ranking()
        best, dropped = ranking.entries
        assert (ranking.metric, best.params, best.mean) == ("score^4", {"steady": True}, 0.75)
        assert dropped.dropped_after < 60 and dropped.mean == 0


def test_a_race_needs_the_repetitions():
    with pytest.raises(eb.UsageError, match="needs 5 repetitions"):
        raced("score^5")
