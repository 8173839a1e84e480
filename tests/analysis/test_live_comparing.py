"""Two selections of live traffic get the same verdict as two experiments."""

import json
import re

import pytest
from scipy import stats
from sending import turn
from shop import good, minute, send

import evalbook as eb
from evalbook.report import forms

pytestmark = pytest.mark.slow


def releases(select=eb.get_sessions, evaluators=(good,)):
    sides = [select("shop", attributes={"service.version": each}) for each in ("1.4", "1.5")]
    for side in sides if evaluators else ():
        eb.evaluate_traces(side, evaluators, progress=False)
    return sides


def periods(at=1000):
    eb.evaluate_traces(eb.get_sessions("shop"), [good], progress=False)
    return eb.get_sessions("shop", until=minute(at)), eb.get_sessions("shop", since=minute(at))


def test_a_worse_release_in_every_form():
    send(0, 200)
    send(1000, 100, 0.5, version="1.5")
    old, new = releases()
    found = eb.compare(old, new)
    moved = found.metrics["good"]
    table = [
        [sum(good(each.output) is state for each in side) for state in (True, False)]
        for side in (old, new)
    ]
    assert isinstance(found, eb.Comparison) and found.verdict == "worse"
    assert (moved.n, moved.baseline_n, [*found.metrics]) == (100, 200, ["good", "task_succeeded"])
    assert moved.p_value == pytest.approx(stats.fisher_exact(table).pvalue)
    assert moved.difference == pytest.approx(table[1][0] / 100 - table[0][0] / 200)
    headline = "service.version 1.5 falls behind service.version 1.4 on 100 sessions, as good fell"
    shown = str(found), found.to_markdown(), found._repr_html_(), forms.as_html(found, "report")
    for text in (*shown, json.dumps(found.to_dict(), allow_nan=False)):
        assert headline in " ".join(text.split())
    assert not any("example" in text for text in shown[:2]) and not found.explain().findings
    assert eb.compare(new, old).verdict == "better"
    assert eb.compare(list(old), list(new)).metrics["good"] == moved
    with pytest.raises(eb.UsageError, match="explain"):
        found.regressions("good")


def test_the_unit_is_the_session_or_a_wider_cluster():
    def user(number):
        return {"user.id": number // 10}

    send(0, 40, turns=5, attributes=user)
    send(1000, 40, 0.65, turns=5, version="1.5", attributes=user)
    sides = releases(eb.get_traces)
    found = eb.compare(*sides).metrics["good"]
    assert (found.n, found.units, found.method) == (40, 40, "Fisher's exact")
    by_user = eb.compare(*sides, cluster="user.id").metrics["good"]
    assert (by_user.n, by_user.units) == (40, 4)


def test_a_change_of_mix_is_said_and_by_takes_it_out():
    rates = {"billing": 0.95, "returns": 0.3}
    send(0, 300, rates, topics=["billing"] * 4 + ["returns"])
    send(1000, 300, rates, topics=["billing"] + ["returns"] * 4)
    sides = periods()
    found = eb.compare(*sides)
    assert 'The mix of traffic changed: topic is "returns" in' in found.warnings[0]
    assert found.verdict == "worse" and not found.explain().findings
    fair = eb.compare(*sides, by="topic")
    assert (fair.verdict, fair.warnings, [*fair.slices]) == ("inconclusive", [], [*rates])
    weighed = (
        e.baseline.examples / 300 * e.metrics["good"].difference for e in fair.slices.values()
    )
    assert fair.metrics["good"].difference == pytest.approx(sum(weighed))


def test_a_loss_in_one_slice_decides_and_is_found():
    send(0, 400)
    send(1000, 400, {"returns": 0.4, "billing": 0.98, "delivery": 0.98}, version="1.5")
    sides = releases()
    assert eb.compare(*sides).verdict == "inconclusive"
    assert eb.compare(*sides, by="topic").verdict == "worse"
    explanation = eb.compare(*sides).explain("good")
    [finding] = explanation.findings
    assert (
        finding.description == 'topic is "returns"' and finding.inside < -0.3 < 0 < finding.outside
    )
    assert finding.examples[0].id in finding.example_ids and "No idea." in str(explanation)


@pytest.mark.parametrize("unchanged", [0, 150], ids=["rolled out", "a canary"])
def test_a_period_is_explained_by_its_release(unchanged):
    send(0, 300, attributes=lambda number: {"host.name": "a"})
    send(1000, 150, 0.45, version="1.5", attributes=lambda number: {"host.name": "b"})
    send(2000, unchanged, attributes=lambda number: {"host.name": "a"})
    found = eb.compare(*periods())
    assert [each.description for each in found.explain().findings] == ['service.version is "1.5"']
    assert not found.warnings and "Changed: service.version" in str(found)


def test_feedback_decides_only_while_as_many_give_it():
    send(0, 400, rated=0.25)
    send(1000, 400, 0.4, version="1.5", rated=0.25)
    send(2000, 400, 0.4, version="1.6", rated=0.6)
    old, new = releases(evaluators=())
    assert eb.compare(old, new).verdict == "worse"
    prompted = eb.get_sessions("shop", attributes={"service.version": "1.6"})
    found = eb.check(prompted, baseline=old)
    thumbs = found.metrics["thumbs"]
    assert (found.verdict, thumbs.verdict) == ("inconclusive", "incomplete")
    assert f"{thumbs.baseline_n} of 400" in str(found) and f"{thumbs.n} of 400" in str(found)
    assert eb.compare(old, prompted, by="topic").verdict == "inconclusive"
    for asked in ({"margin": {"thumbs": 0.5}}, {"metrics": ["thumbs"]}):
        with pytest.raises(eb.CheckFailed):
            eb.check(prompted, baseline=old, **asked)


def test_margins_and_limits():
    send(0, 300, fail=0.02)
    send(1000, 300, version="1.5", fail=0.02)
    old, new = releases()
    assert eb.check(new, baseline=old, margin={"good": 0.15}, minimum={"good": 0.7})
    with pytest.raises(eb.CheckFailed, match="more than its margin"):
        eb.check(new, baseline=old, margin={"good": 0.01})
    with pytest.raises(eb.CheckFailed, match=r"below its minimum of 0.9 \(300 of 300 sessions"):
        eb.check(new, minimum={"good": 0.9})
    with pytest.raises(eb.UsageError, match="could never fail"):
        eb.check(new, baseline=old, margin={"good": 5})


def test_failures_count_and_a_baselines_outage_hides_no_loss():
    send(0, 300, 0.9, fail=0.35)
    send(1000, 300, 0.65, version="1.5")
    found = eb.compare(*releases())
    assert (
        found.metrics["good"].difference > 0 and found.metrics["task_succeeded"].verdict == "better"
    )
    assert found.verdict == "worse" and "failures hide a loss" in str(found)


def test_a_failed_turn_counts_in_the_mean_of_a_sessions_turns(send):
    send(turn(1, "a", "?", "Done."), turn(2, "b", "?", error="Down"), turn(3, "b", "?", "Done."))
    send(turn(4, "c", "?", "Done."), turn(5, "c", "?", error="Down"))
    eb.evaluate_traces(eb.get_traces("shop"), [good], progress=False)
    for select in (eb.get_sessions, eb.get_traces):
        chosen = select("shop")
        assert eb.compare(chosen[-1:], chosen[:-1]).metrics["good"].candidate == 0.5


def test_sessions_scored_whole_are_not_held_against_means_of_turns(send):
    send(*(turn(n, f"s{n // 2}", "?", "Done." if n % 2 else "Which?") for n in range(2, 82)))
    old, new = (eb.get_sessions("shop", **{end: minute(42)}) for end in ("until", "since"))
    eb.evaluate_traces(old, [good], progress=False)
    eb.evaluate_traces(eb.get_traces("shop"), [good], progress=False)
    assert eb.compare(old, new).verdict == "incomplete"
    with pytest.raises(eb.CheckFailed, match="score both alike"):
        eb.check(new, baseline=old)
    eb.evaluate_traces(new, [good], progress=False)
    assert eb.compare(old, new).metrics["good"].difference == 0


def test_a_scored_sample_does_not_swell_the_failures():
    send(0, 600, 1, fail=0.1)
    send(1000, 600, 1, version="1.5", fail=0.1)
    sides = releases(evaluators=())
    for side in sides:
        eb.evaluate_traces(side[::5], [good], progress=False)
    assert eb.compare(*sides).metrics["good"].candidate == pytest.approx(0.9, abs=0.05)


def test_what_is_not_scored_or_compared_passes_no_check():
    send(0, 100)
    send(1000, 100, version="1.5", topics=["billing", "gifts"])
    old, new = releases(evaluators=())
    with pytest.raises(eb.CheckFailed, match="have no scores"):
        eb.check(new, baseline=old)
    eb.evaluate_traces(old, [good], progress=False)
    with pytest.raises(eb.CheckFailed, match="Only the baseline has scores of 'good'"):
        eb.check(new, baseline=old)
    eb.evaluate_traces(new[:40], [good], progress=False)
    assert eb.compare(old, new).verdict == "incomplete"
    eb.evaluate_traces(new, [good], progress=False)
    with pytest.raises(eb.CheckFailed, match="a value of 'topic' that the baseline lacks"):
        eb.check(new, baseline=old, by="topic")
    assert "no value of 'service.version'" in str(eb.compare(old, new, by="service.version"))
    assert "because the candidate has no traces" in " ".join(str(eb.compare(old, new[:0])).split())


def test_users_text_stays_text():
    text = "<img src=x> [red]@all שלום\x1b[2J"
    send(0, 100, 1, topics=[text, "other"])
    send(1000, 100, {text: 0, "other": 1}, version="1.5", topics=[text, "other"])
    found = eb.compare(*releases(), by="topic")
    for result in (found, found.explain()):
        for written in (result.to_markdown(), forms.as_html(result, "report")):
            assert "שלום" in written and not re.search(r"(?<!\\)<img|\x1b", written)
        assert "[red]@all שלום" in str(result) and "\x1b" not in str(result)
    send(2000, 2, version="新")
    newest = eb.get_sessions("shop", since=minute(2000))
    assert 'from "1.4" to "新"' in str(eb.compare(releases()[0], newest))


def test_wrong_calls_are_refused():
    send(0, 10, turns=2)
    send(1000, 10, version="1.5")
    old, new = releases()
    experiment = eb.run_experiment([{"input": "a"}], str.upper, progress=False)
    for other, options, message in (
        (eb.get_sessions("shop", since=minute(5)), {}, "overlap, in 5 sessions"),
        (eb.get_traces("shop", until=minute(1)), {}, "overlap, in 2 traces"),
        (experiment, {}, "only with other traces"),
        (new, {"by": "topik"}, "'topic'"),
        (new, {"cluster": len}, "an attribute's name"),
        (new, {"metrics": ["god"]}, "'good'"),
        (new, {"labels": {"good": "x"}}, "applies to experiments"),
    ):
        with pytest.raises(eb.UsageError, match=message):
            eb.compare(old, other, **options)


def test_the_command(cli, home):
    send(0, 150)
    send(150, 150, 0.4, version="1.5")
    releases()
    command = "traces", "compare", "--project", "shop"
    between = *command, "--between", "service.version=1.4,1.5"
    assert json.loads(cli(*between, "--json", "--by", "topic", code=1).stdout)["verdict"] == "worse"
    assert "Better" in cli(*command, "--between", "service.version=1.5,1.4", "--markdown").stdout
    period = "--since", minute(150).isoformat(), "--until", minute(250).isoformat()
    found = json.loads(cli(*command, *period, "--json", "--html", "a.html", code=1).stdout)
    assert (found["baseline"]["examples"], found["candidate"]["examples"]) == (100, 100)
    assert "service.version is" in (home / "a.html").read_text("utf-8")
    assert "no traces" in cli(*command, "--between", "service.version=1.4,9", code=2).output
    assert "--since" in cli(*command, code=2).stderr
    assert "NAME=OLD,NEW" in cli(*command, "--between", "service.version=1.4", code=2).stderr
