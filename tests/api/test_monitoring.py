"""The monitor raises one alarm for a fall, says what it cannot see, and pays for what is new."""

import asyncio
import json
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sending import NOON
from servers import served
from shop import good, minute, send
from support import ROOT, ModelServer, completion, wait_until

import evalbook as eb
from evalbook.analysis.watching import alarms_in
from evalbook.api.client import client_for, store_of

pytestmark = pytest.mark.slow

END = 400
REFERENCE = f"{minute(0).isoformat()}..{minute(END).isoformat()}"
COMMAND = "monitor", "--project", "shop", "--reference", REFERENCE, "-e", "shop:good"


def watch(evaluators=(good,), select=eb.get_sessions, **options):
    reference = select("shop", until=minute(END))
    return eb.monitor("shop", evaluators, reference=reference, progress=False, **options)


def minutes_ago(count):
    return int((datetime.now(UTC) - NOON).total_seconds() / 60) - count


@pytest.fixture
def judge(model):
    """Asks the model, whose requests count what was paid."""
    model.respond = lambda body: completion(
        json.dumps({"explanation": "So.", "verdict": "yes" if "Done." in str(body) else "no"})
    )
    choices = {"yes": 1, "no": 0}
    return eb.evaluators.llm_judge("{output}", choices=choices, model="gpt-4o-mini", name="good")


def test_a_fall_opens_an_alarm_and_a_recovery_closes_it(anywhere):
    send(0, END + 100)
    assert watch().alarms == []
    send(500, 200, {"returns": 0}, version="1.5")
    found = watch()
    [alarm] = found.alarms
    assert (found.status, found.new_sessions, alarm.metric) == ("alarm", 200, "good")
    assert minute(470) < alarm.since < minute(530) and alarm.current < 0.6 < 0.75 < alarm.reference
    assert alarm.findings == ['service.version is "1.5"', 'topic is "returns"']
    assert [each.description for each in alarm.explain().findings] == alarm.findings
    assert alarm.to_read[0] in str(found) and watch().alarms == [alarm]
    send(700, 700, 0.9, version="1.6")
    found = watch()
    assert found.alarms == [] and found.closed[0].since == alarm.since and not watch().closed
    [marked] = alarms_in(store_of(client_for(None)).states("shop"))
    assert marked.closed_at > marked.opened_at


def test_many_passes_find_what_one_does_whatever_the_order_of_arrival():
    for client, starts in (("many.db", (0, 400, 450, 500)), ("one.db", (500, 450, 400, 0))):
        for start in starts:
            send(start, 50 if start else END, 0.3 if start > 400 else 0.8, client=client)
            if client == "many.db" or not start:
                reference = eb.get_sessions("shop", until=minute(END), client=client)
                found = eb.monitor("shop", [good], reference=reference, progress=False)
        Path(client).with_suffix(".txt").write_text(str((found.metrics, found.alarms[0].opened_at)))
    assert Path("many.txt").read_text() == Path("one.txt").read_text()


def test_a_session_counts_once_when_it_is_idle(monkeypatch):
    send(0, END)
    send(minutes_ago(50), 10)
    send(minutes_ago(20), 5)
    found = watch()
    assert (found.status, found.new_sessions, found.waiting) == ("fine", 10, 5)
    assert not eb.get_sessions("shop")[0].evaluations
    send(END + 10, 7)  # Late, with old times.
    send(minutes_ago(45), 3)  # More turns of sessions that were counted.
    assert watch().new_sessions == 7
    monkeypatch.setattr("evalbook.api.passes.IDLE_SECONDS", 600)
    found = watch()
    assert (found.new_sessions, found.waiting, found.metrics["good"].n) == (5, 0, 22)


def test_it_pays_once_for_a_stable_sample(judge, model):
    send(0, END + 200)
    found = watch([judge], sample=0.2, concurrency=4)
    level = found.metrics["good"]
    assert 90 < len(model.requests) == level.reference_n + level.n < 150
    assert found.metrics["task_succeeded"].n == 200
    before = store_of(client_for(None)).states("shop")
    assert watch([judge], sample=0.2).metrics == found.metrics
    assert len(model.requests) == level.reference_n + level.n
    assert store_of(client_for(None)).states("shop") == before


def test_an_outage_is_neither_fine_nor_a_fall_and_is_made_up_for(judge, model):
    send(END - 40, 45)
    watch([judge])
    send(minutes_ago(55), 15)
    working, model.respond = model.respond, lambda body: (400, {}, {"error": {"message": "Down"}})
    for number in range(4):
        eb.add_evaluation(eb.get_sessions("shop")[15], "thumbs", number)  # It was scored before.
        found = watch([judge])
        assert (found.status, found.alarms, found.metrics["good"].n) == ("unknown", [], 5)
        [problem] = found.problems
        assert "'good' failed on 15 sessions" in problem and "Down" in problem
    model.respond = working
    found = watch([judge])
    assert (found.status, found.metrics["good"].n, found.waiting) == ("fine", 20, 0)


def test_a_session_that_always_fails_is_given_up():
    def picky(output):
        return {"Done.": True}[output]

    send(END - 20, 20, 1)
    send(END, 1, 0)
    for start in range(1, 4):
        send(END + start, 1, 1)
        assert "failed on 1 session" in watch([picky]).problems[0]
    assert watch([picky]).waiting == 0


def test_a_budget_holds_for_a_pass(judge, model):
    send(END - 30, 60)
    options = {"prices": {"gpt-4o-mini": (1000, 0)}, "max_cost": 0.395}  # A call costs $0.01.
    found = watch([judge], **options)
    assert len(model.requests) == 40 and "max_cost" in found.problems[0]
    assert watch([judge], **options).metrics["good"].n == 30 and len(model.requests) == 60


def test_traffic_or_scores_that_stop_are_said_and_late_scores_count():
    send(0, END + 100)
    eb.evaluate_traces(eb.get_sessions("shop"), [good], progress=False)
    found = watch(None)
    assert found.status == "unknown" and found.problems[0].startswith("Traffic has stopped")
    send(minutes_ago(150), 110, 0.2)
    found = watch(None)
    assert found.problems == ["Scores have stopped: the last 110 sessions have none of 'good'."]
    eb.evaluate_traces(eb.get_sessions("shop"), [good], progress=False)
    found = watch(None)
    assert (found.status, found.problems, found.metrics["good"].n) == ("alarm", [], 210)


@pytest.mark.parametrize(("rated", "status"), [(0.3, "alarm"), (0.9, "unknown")])
def test_feedback_raises_an_alarm_only_while_as_many_give_it(rated, status):
    send(0, END, rated=0.3)
    send(minutes_ago(440), 400, 0.2, rated=rated)
    found = watch(None)
    assert found.status == status
    assert any("share of sessions" in each for each in found.problems) == (status == "unknown")


def test_a_metric_that_the_reference_gains_is_watched_from_the_start():
    send(0, END + 50)
    eb.evaluate_traces(eb.get_sessions("shop", since=minute(END)), [good], progress=False)
    assert [*watch(None).metrics] == ["task_succeeded"]
    eb.evaluate_traces(eb.get_sessions("shop"), [good], progress=False)
    assert {name: each.n for name, each in watch(None).metrics.items()} == {
        "task_succeeded": 50,
        "good": 50,
    }


def test_an_edited_evaluator_scores_the_reference_again():
    send(0, END + 10)
    watch()
    send(END + 10, 200)
    found = watch({"good": lambda output: output != "Done."})
    assert found.alarms == [] and found.metrics["good"].reference < 0.3
    assert found.metrics["good"].n == 210


def test_an_edit_loses_no_session_to_the_budget(judge):
    send(END - 20, 30)
    watch([judge])
    send(END + 10, 15)
    edited = eb.evaluators.llm_judge(
        "Well? {output}", choices={"yes": 1, "no": 0}, model="gpt-4o-mini", name="good"
    )
    for _ in range(3):
        found = watch([edited], prices={"gpt-4o-mini": (1000, 0)}, max_cost=0.145)
    assert (found.metrics["good"].reference_n, found.metrics["good"].n) == (20, 25)


def test_means_of_turns_are_not_held_against_scores_of_whole_sessions():
    send(END - 20, 50, turns=2)
    eb.evaluate_traces(eb.get_traces("shop"), [good], progress=False)
    eb.evaluate_traces(eb.get_sessions("shop", until=minute(END))[:15], [good], progress=False)
    level = watch(None).metrics["good"]
    assert (level.reference_n, level.n) == (15, 0)
    with pytest.raises(eb.UsageError, match="scored the reference's sessions whole"):
        watch(select=eb.get_traces)
    level = watch().metrics["good"]
    assert (level.reference_n, level.n, watch(None).metrics["good"].n) == (20, 30, 30)


def test_margins_directions_failures_and_traces():
    cost = eb.as_evaluator(
        lambda output: 1 if good(output) else 5, name="cost", direction="minimize", bounds=(1, 5)
    )
    send(0, END, turns=2)
    send(END, 300, 0.5, turns=2, fail=0.2)
    found = watch([cost], eb.get_traces)
    assert {each.metric for each in found.alarms} == {"cost", "task_succeeded"}
    assert "cost rose from 1." in str(found) and "cost" in eb.get_traces("shop")[-1].evaluations
    assert watch([cost], eb.get_traces, margin={"cost": 1.5, "task_succeeded": 0.3}).alarms == []


def test_the_reference_outlives_its_traces():
    send(0, END + 10)
    reference = watch().metrics["good"].reference
    eb.delete_traces("shop", older_than=minute(END))
    send(END + 10, 150, 0.3)
    [alarm] = watch().alarms
    assert alarm.reference == reference and alarm.to_read and not alarm.explain().findings


def test_the_twin():
    async def judged(output):
        return good(output)

    send(END - 20, 30)
    reference = eb.get_sessions("shop", until=minute(END))
    found = asyncio.run(eb.async_monitor("shop", [judged], reference=reference[:5]))
    assert found.new_sessions == 10 and "only 5 scores of 'judged'" in str(found)


def test_wrong_calls_are_refused(cli):
    send(END - 20, 30)
    reference = eb.get_sessions("shop", until=minute(END))
    topic, release = {"topic": "billing"}, {"service.version": "1.4"}
    of_release = eb.get_traces("shop", until=minute(END), attributes=release)
    assert eb.monitor("shop", reference=of_release).new_sessions == 10
    for options, message in (
        ({"reference": eb.get_sessions("shop")}, "needs an end"),
        ({"reference": eb.get_sessions("shop", until="2999-01-01")}, "needs an end"),
        ({"reference": eb.get_sessions("shop", until="2001-01-01")}, "has no traces"),
        ({"reference": eb.get_sessions("shop", until=minute(END), status="OK")}, "false alarms"),
        ({"reference": eb.get_sessions("shop", until=minute(END), text="Done")}, "false alarms"),
        ({"reference": eb.get_sessions("shop", until=minute(END), attributes=topic)}, "a part"),
        ({"reference": list(reference)}, "get_sessions"),
        ({"evaluators": {"size": len}}, "range of 'size'"),
        ({"metrics": ["task_latency"]}, "range of 'task_latency'"),
        ({"evaluators": [good], "metrics": ["god"]}, "'good'"),
        ({"evaluators": [good], "margin": {"good": 5}}, "could never fail"),
        ({"evaluators": [good], "sample": 100}, "share"),
    ):
        with pytest.raises(eb.UsageError, match=message):
            eb.monitor("shop", **{"reference": reference, "progress": False} | options)
    assert "would slide" in cli(*COMMAND, "--reference", "14d..7d", code=2).stderr
    assert "FROM..TO" in cli(*COMMAND, "--reference", "2026-03-01", code=2).stderr
    assert "such as 90s" in cli(*COMMAND, "--every", "0m", code=2).stderr
    assert "--summary-evaluator" not in cli("monitor", "--help").stdout
    assert "https://" in cli(*COMMAND, "--webhook", "hooks", code=2).stderr


@pytest.fixture
def hook():
    with ModelServer() as server:
        server.respond = lambda body: {}
        yield server


def test_a_webhook_hears_once_of_each_and_users_text_stays_text(cli, hook):
    command = *COMMAND, "--webhook", f"{hook.url}/secret"
    send(0, END)
    send(END, 150, 0.3, version="<!channel> @here & http://a.io")
    hook.respond = lambda body: (500, {}, {})
    refused = cli(*command, code=1).stderr
    assert "status 500" in refused and "secret" not in refused
    hook.respond, hook.requests = lambda body: {}, []
    for _ in range(2):
        assert json.loads(cli(*command, "--json", code=1).stdout)["status"] == "alarm"
    [opened] = hook.requests
    assert opened["text"].startswith("Alarm: in shop, good fell from") and not opened["mrkdwn"]
    assert "&lt;!channel&gt; @\u2060here &amp; http:\u2060//a.io" in opened["text"]
    send(END + 150, 600, 0.9)
    for _ in range(2):
        cli(*command)
    assert [each["event"] for each in hook.requests] == ["opened", "closed"]


def test_a_new_address_hears_only_of_what_is_still_open(hook):
    send(0, END)
    watch(webhook=f"{hook.url}/old")
    send(END, 150, 0.3)
    send(END + 150, 600, 0.9)
    send(END + 750, 150, 0.3)
    [alarm] = watch(webhook=f"{hook.url}/old").alarms
    assert [each["event"] for each in hook.requests] == ["opened", "closed", "opened"]
    for changed in ({"webhook": f"{hook.url}/new"}, {"webhook": f"{hook.url}/old", "alpha": 0.04}):
        hook.requests = []
        watch(**changed)
        [told] = hook.requests
        assert told["event"] == "opened" and told["alarm"]["n"] == pytest.approx(alarm.n, abs=5)


def test_an_outage_of_the_judge_is_no_pass_and_is_posted_once(cli, hook, judge, model):
    Path("judges.py").write_text(
        "import evalbook as eb\ngood = eb.evaluators.llm_judge('{output}', "
        "choices={'yes': 1, 'no': 0}, model='gpt-4o-mini', name='good')"
    )
    command = *COMMAND[:-1], "judges.py:good", "--webhook", hook.url
    send(END - 20, 25)
    cli(*command)
    working = model.respond
    for start in (END + 5, END + 10):
        send(start, 5)
        model.respond = lambda body: (400, {}, {"error": {"message": "Down"}})
        for _ in range(2):
            assert cli(*command, code=2).stdout.startswith("Outage: traffic of shop goes unjudged")
        model.respond = working
        for _ in range(2):
            cli(*command)
    assert [each["event"] for each in hook.requests] == ["outage", "outage_over"] * 2
    assert "'good' failed on 5 sessions" in hook.requests[0]["text"]


def test_live_traffic_that_stops_is_an_outage_and_the_end_of_an_import_is_not(monkeypatch):
    send(END - 20, 25)
    found = watch()
    assert "Traffic has stopped" in found.problems[0] and not found.outage
    send(minutes_ago(50), 5)
    assert not watch().outage
    monkeypatch.setattr("evalbook.analysis.monitoring._SHORTEST_SILENCE", 1)
    assert "Traffic has stopped" in watch().outage[0]


def test_one_session_of_the_reference_that_cannot_be_scored_is_no_outage_and_is_given_up():
    send(END - 20, 25)
    bad = eb.get_sessions("shop")[-1].session_id

    def picky(output, metadata):
        return 1 / (metadata["session_id"] != bad) > 0

    watch([picky])
    found = watch([picky])
    assert found.waiting == 1 and "failed on 1 session" in found.problems[0] and not found.outage
    for start in (END + 5, END + 10):
        send(start, 5)
        found = watch([picky])
    assert found.waiting == 0 and not found.outage


def test_two_that_keep_running_post_once(start, hook):
    Path("rules.py").write_text("def good(output):\n    return output == 'Done.'\n")
    send(0, END + 10)
    command = *COMMAND[:-1], "rules.py:good", "--every", "0.2s", "--webhook", hook.url
    both = [start("from evalbook.cli import main; main()", *command) for _ in range(2)]
    assert all(each.stdout.readline().startswith("Unknown") for each in both)
    send(END + 10, 150, 0.3)
    wait_until(lambda: hook.requests)
    for each in both:
        alarms = (line for line in each.stdout if line.startswith("Alarm"))
        assert next(alarms) and next(alarms)
        each.send_signal(signal.SIGINT)
        assert each.wait(30) == 130
    assert len(hook.requests) == 1


def test_an_evaluator_that_keeps_notes_is_the_same_in_each_pass():
    seen = []

    def noting(output):
        seen.append(output)
        return good(output)

    for start in range(END - 30, END + 60, 30):
        send(start, 30)
        watch([noting])
    assert len(seen) == 90


def test_a_judge_that_is_down_from_the_start(judge, model):
    send(END - 30, 40)
    working, model.respond = model.respond, lambda body: (400, {}, {"error": {"message": "Down"}})
    found = watch([judge], margin={"good": 0.1})
    assert [*found.metrics] == ["task_succeeded"] and "Down" in found.problems[0]
    model.respond = working
    level = watch([judge], margin={"good": 0.1}).metrics["good"]
    assert (level.reference_n, level.n) == (30, 10)


def test_the_example_runs_the_whole_story(home, monkeypatch):
    with served(home / "store.db") as url:
        monkeypatch.setenv("EVALBOOK_URL", url)
        example = [sys.executable, ROOT / "examples/production_loop.py"]
        printed = subprocess.run(example, check=True, capture_output=True, text=True).stdout
        conversations = [each.input for each in eb.get_dataset("regressions")]
    assert 'It fared worst where service.version is "1.5"; input mentions' in printed
    assert "On thumbs, the sessions with a score" in printed and "Better: fixed beats" in printed
    assert len(conversations) > 50 and {len(each) for each in conversations} == {3}
