"""Sessions, and the scores that evaluators and people give to them and to traces."""

import asyncio
import json
import signal
from datetime import timedelta

import openai
import pytest
from opentelemetry.trace import get_tracer
from sending import NOON, rating, said, span, trace_id, turn, used
from support import only_run, run, wait_until

import evalbook as eb
from evalbook.api.client import store_of


@pytest.fixture
def chats(send):
    """Two conversations, of which one outlasts a release, and two lone requests."""
    old, new = ({"service.version": each} for each in ("1.4", "1.5"))
    send(turn(1, "ä\0", "Can I return it?", "Which order?", {"tool.name": "orders"}), resource=old)
    send(turn(3, "b", "退货?", "Sorry."), turn(4, None, "Hi", "Hello."), resource=old)
    send(turn(2, "ä\0", "Number 7.", "Done."), turn(5, None, "Hm", error="Timeout"), resource=new)


def scores(traces):
    return [
        {name: each.result and each.result.score for name, each in trace.evaluations.items()}
        for trace in traces
    ]


def evaluate(traces, evaluators, **options):
    return eb.evaluate_traces(traces, evaluators, progress=False, **options)


def message(role, content):
    return {"role": role, "content": content}


def counted(calls):
    def polite(output):
        calls.append(output)
        return "Sorry" in output

    return polite


def test_a_session_is_a_whole_conversation(anywhere, chats):
    failed, lone, _, chat = eb.get_sessions("shop")
    asked = [("user", "Can I return it?"), ("assistant", "Which order?"), ("user", "Number 7.")]
    assert (chat.input, chat.output) == ([message(*each) for each in asked], "Done.")
    assert (chat.session_id, chat.end_time - chat.start_time) == ("ä\0", timedelta(seconds=61))
    assert [each.attributes["service.version"] for each in chat.turns] == ["1.4", "1.5"]
    assert (lone.input, lone.session_id, failed.error) == ([message("user", "Hi")], None, "Timeout")

    def outputs(**filters):
        return [each.output for each in eb.get_sessions("shop", **filters)]

    assert outputs(attributes={"service.version": "1.4"}) == ["Hello.", "Sorry."]
    assert outputs(attributes={"service.version": "1.5"}, status="OK") == ["Done."]
    assert outputs(attributes={"tool.name": "orders"}) == outputs(text="RETURN") == ["Done."]
    assert outputs(since=NOON + timedelta(minutes=2), limit=9) == [None, "Hello.", "Sorry."]


@pytest.mark.parametrize("window", [None, 3, 1])
def test_each_message_comes_once_however_much_history_a_request_repeats(send, window):
    history, spans = [message("system", "Be kind.")], []
    for number in (1, 2, 3):
        history.append(message("user", "Yes please."))
        sent = history if number == 1 or not window else history[-window:]
        body = json.dumps({"model": "m", "messages": sent})
        spans.append(turn(number, "s", body, f"{number}", {"input.mime_type": "application/json"}))
        history.append(message("assistant", f"{number}"))
    send(*reversed(spans), span(4, 1, None, {"session.id": "s"}, at=999))
    [session] = eb.get_sessions("shop")
    assert (session.input, session.output) == (history[:-1], "3")


def test_a_trace_joins_its_session_when_the_span_that_names_it_arrives(send):
    send(turn(1, "s", "a", "b"), span(2, 9, 2, used(10, 5), at=120))
    store = store_of(eb.Client())
    (_, key), (last, _) = store.arrivals("shop", 0)
    [first] = store.trace_outlines([key], True)
    send(turn(2, "s", "c", "d"))
    [session] = eb.get_sessions("shop")
    assert (len(session.turns), session.usage.input_tokens) == (2, 10)
    assert [each for _, each in store.arrivals("shop", last)] == [key]
    assert store.trace_outlines([key], True)[0].arrival == first.arrival


@pytest.mark.slow
def test_an_id_that_every_request_shares_makes_no_endless_session(send):
    send(*(turn(number, "all", "a", "b") for number in range(1, 1003)))
    assert [len(each.turns) for each in eb.get_sessions("shop")] == [1, 1, 1000]


def test_attributes_leave_out_content_and_take_the_outermost_value(send):
    outer = {"topic": "refund", "metadata": '{"plan": "pro", "odd": NaN}', "page": "x" * 300}
    inner = used(1, 1) | {"topic": "other", "llm.input_messages.0.message.content": "secret"}
    send(turn(1, None, "a", "b", outer), span(1, 2, 1, inner), resource={"service.version": "2"})
    assert eb.get_traces("shop")[0].attributes == {
        "topic": "refund",
        "metadata.plan": "pro",
        "gen_ai.request.model": "gpt-4o-mini",
        "service.version": "2",
    }


def test_only_what_lacks_a_score_is_scored(anywhere, chats, send):
    polite = counted(calls := [])
    evaluate(eb.get_sessions("shop", limit=2), [polite])
    summary = evaluate(eb.get_sessions("shop"), [polite])
    assert sorted(calls) == ["Done.", "Hello.", "Sorry."]
    metric = summary.metrics["polite"]
    assert (summary.status, metric.mean, metric.scored, metric.failed) == ("COMPLETED", 0.25, 3, 1)
    assert scores(eb.get_sessions("shop")) == [{}, {"polite": 0}, {"polite": 1}, {"polite": 0}]
    assert [each.output for each in eb.get_sessions("shop", scores={"polite": True})] == ["Sorry."]
    assert eb.list_experiments() == eb.list_datasets() == []

    send(turn(6, "ä\0", "Not done!", "Sorry!"))
    assert evaluate(eb.get_sessions("shop"), [polite]).metrics["polite"].mean == 0.5
    assert calls[3:] == ["Sorry!"]


@pytest.mark.slow
def test_two_versions_of_a_judge_are_never_mixed_and_a_broken_one_loses_nothing(chats):
    traces, first = eb.get_traces("shop", status="OK"), counted(calls := [])
    evaluate(traces, [first])
    before = scores(traces)
    assert evaluate(traces, {"polite": lambda output: 1 / 0}).metrics["polite"].errored == 4
    assert scores(traces) == before
    evaluate(traces[:1], {"polite": lambda output: 0.5})
    assert scores(traces) == [{"polite": 0.5}, {}, {}, {}]
    evaluate(traces, [first])
    assert (scores(traces), len(calls)) == (before, 4)


@pytest.mark.slow
def test_a_judges_edited_file_makes_its_scores_due(chats, home):
    def has_word(output):
        return (home / "word.txt").read_text() in output

    for word, mean in (("Sorry", 0.25), ("o", 1)):
        (home / "word.txt").write_text(word)
        assert (
            evaluate(eb.get_traces("shop", status="OK"), [has_word]).metrics["has_word"].mean
            == mean
        )


@pytest.mark.slow
def test_an_error_is_stored_as_one_and_is_tried_again(chats):
    calls = []

    def flaky(output):
        calls.append(output)
        if len(calls) == 1:
            raise ValueError("down")
        return [{"name": "short", "score": len(output) < 9}, {"name": "kind", "label": "Warm"}]

    traces = eb.get_traces("shop", text="Hello")
    evaluate(traces, [flaky])
    assert traces[0].evaluations["flaky"].error == "ValueError: down"
    evaluate(traces, [flaky])
    assert scores(eb.get_traces("shop", scores={"kind": "warm"})) == [{"short": 1, "kind": None}]


@pytest.mark.slow
def test_an_evaluator_sees_the_spans_the_attributes_and_the_earlier_turns(chats):
    seen = []

    def look(input, metadata, trace):
        seen.append((input, metadata, len(trace)))

    asyncio.run(eb.async_evaluate_traces(eb.get_traces("shop", text="Number"), [look]))
    [(input, metadata, spans)] = seen
    assert (input, spans, metadata["service.version"]) == ("Number 7.", 1, "1.5")
    assert [each["content"] for each in metadata["earlier_turns"]] == [
        "Can I return it?",
        "Which order?",
    ]


@pytest.mark.slow
def test_a_budget_stops_the_scoring_and_the_cache_spares_an_edited_judge(send, model):
    send(*(turn(number, None, "q", f"a{number}") for number in range(1, 9)))
    chat, traces = eb.cached(openai.OpenAI()), eb.get_traces("shop")

    def judge(output):
        asked = [message("user", output)]
        return bool(chat.chat.completions.create(model="gpt-4o-mini", messages=asked))

    def traced(output):
        get_tracer("judge").start_span("call", attributes=used(10, 0)).end()
        return judge(output)

    prices = {"gpt-4o-mini": (100_000, 0)}
    stopped = evaluate(traces, {"judge": traced}, max_cost=2.5, prices=prices)
    assert (stopped.status, stopped.metrics["judge"].scored) == ("STOPPED", len(model.requests))
    assert 2 <= (paid := len(model.requests)) <= 3
    assert evaluate(traces, {"judge": traced}, prices=prices).evaluator_usage.paid == 8 - paid
    evaluate(traces, {"judge": lambda output: judge(output) and 0.5})
    assert (len(model.requests), scores(traces)) == (8, [{"judge": 0.5}] * 8)


SCORING = """
    import os, sys, time
    def slow(output):
        descriptor = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, output.encode() + b" ")
        os.close(descriptor)
        time.sleep(0.05)
        return True
    print(eb.evaluate_traces(eb.get_traces("shop"), [slow], progress=False).metrics["slow"].scored)
"""


@pytest.mark.parametrize("kill", [False, True])
def test_two_processes_pay_once_also_if_one_is_killed(send, start, home, kill):
    send(*(turn(number, None, "q", f"a{number}") for number in range(1, 41)))
    first, second = start(SCORING), None if kill else start(SCORING)
    if kill:
        wait_until(lambda: (home / "calls").exists() and (home / "calls").stat().st_size > 20)
        first.send_signal(signal.SIGKILL)
        second = start(SCORING)
    assert second.communicate(timeout=90)[0].strip() == "40"
    calls = (home / "calls").read_text().split()
    assert len(set(calls)) == 40
    assert len(calls) <= 40 + 2 * kill


def test_people_label_a_trace_a_session_or_a_trace_that_has_yet_to_arrive(anywhere, chats, send):
    chat = eb.get_sessions("shop")[-1]
    eb.add_evaluation(chat, "solved", True)
    eb.add_evaluation(chat.turns[0], "thumbs", True)
    eb.add_evaluation(trace_id(2).upper(), "thumbs", True, annotator="a")
    eb.add_evaluation(trace_id(2), "thumbs", False, annotator="a")
    eb.add_evaluation(trace_id(0xAB), "thumbs", False)
    send(turn(0xAB, None, "Late", "Yes."))
    assert scores(eb.get_sessions("shop", scores={"thumbs": False})) == [
        {"thumbs": 0},
        {"solved": 1, "thumbs": 0.5},
    ]
    eb.add_evaluation(chat, "solved", None)
    assert scores(eb.get_sessions("shop", text="return")) == [{"thumbs": 0.5}]


@pytest.mark.slow
def test_a_name_belongs_to_feedback_or_to_an_evaluator(chats):
    trace, *_ = traces = eb.get_traces("shop", status="OK")
    eb.add_evaluation(trace, "thumbs", True)
    evaluate(traces, {"length": lambda output: len(output)})
    with pytest.raises(eb.UsageError, match="'thumbs' belongs to feedback"):
        evaluate(traces, {"thumbs": lambda output: 0})
    with pytest.raises(eb.UsageError, match="'length' belongs to an evaluator"):
        eb.add_evaluation(trace, "length", 0)
    with pytest.raises(eb.UsageError, match="is of kind HUMAN, not LLM"):
        eb.add_evaluation(trace, "thumbs", False, kind="LLM")
    with pytest.raises(eb.UsageError, match="Label its run"):
        eb.add_evaluation(only_run(run([{"input": 1}], abs)).trace_id, "thumbs", 0)


@pytest.mark.parametrize("arrives_first", [False, True])
def test_feedback_in_a_late_span_changes_no_time(send, arrives_first):
    late = span(1, 2, 1, said("thumbs down"), at=600, events=[rating("thumbs", 0)])
    changed = span(1, 3, 1, at=700, events=[rating("thumbs", 1, explanation="Fine after all.")])
    for each in sorted(
        [span(1, 1, None, said("a", "b")), changed, late],
        key=lambda one: bool(one["parentSpanId"]) != arrives_first,
    ):
        send(each)
    [trace] = eb.get_traces("shop")
    assert (trace.end_time - trace.start_time, trace.output) == (timedelta(seconds=1), "b")
    assert trace.evaluations["thumbs"].result.explanation == "Fine after all."


def test_a_model_call_with_a_score_stays_a_step_and_each_steps_score_counts(send):
    steps = [
        span(1, n, 9, said("q", f"a{n}") | used(1, 1), at=n, events=[rating("ok", n % 2)])
        for n in (2, 3)
    ]
    send(span(1, 1, 9), *steps)
    [trace] = eb.get_traces("shop")
    assert (trace.output, scores([trace])) == ("a3", [{"ok": 0.5}])


def test_feedback_whose_trace_never_came_goes_with_a_later_deletion(send):
    send(turn(1, None, "a", "b"), span(2, 2, 1, events=[rating("thumbs", 0)]))
    eb.add_evaluation(trace_id(3), "thumbs", 1)
    eb.delete_traces("shop")
    waiting = store_of(eb.Client()).trace_scores("shop", [trace_id(2), trace_id(3)])
    assert [row.target for row in waiting] == [trace_id(3)]
    assert store_of(eb.Client()).spans([trace_id(2)]) == []


@pytest.mark.slow
def test_worker_processes_and_summary_evaluators_serve_traces_too(chats):
    sessions = eb.get_sessions("shop", status="OK")
    evaluate(sessions[:1], [len])
    options = {
        "executor": "processes=1",
        "summary_evaluators": {"all": lambda outputs: "".join(outputs)},
    }
    summary = evaluate(sessions, [len], **options)
    assert (summary.metrics["len"].scored, summary.totals["all"].label) == (3, "Hello.Sorry.Done.")


def test_a_score_does_not_outlast_a_later_failure(send):
    send(turn(1, "a", "?", "Done."), span(2, 2, 1, said("?", "Done."), at=600))
    evaluate(eb.get_sessions("shop"), {"ok": lambda output: True})
    for each in eb.get_sessions("shop"):
        eb.add_evaluation(each, "thumbs", True)
    send(turn(3, "a", "And?", error="Down"), span(2, 1, None, at=600, error="Down"))
    assert scores(eb.get_sessions("shop")) == [{"thumbs": 1}] * 2


def test_deleting_traces_deletes_their_scores(anywhere, chats, send):
    chat = eb.get_sessions("shop")[-1]
    for each in (chat, *chat.turns):
        eb.add_evaluation(each, "ok", each is chat.turns[0])
    evaluate(eb.get_traces("shop"), {"length": lambda output: len(output)})
    evaluate([chat], {"quote": lambda input: str(input)})  # It must not outlive what it quotes.
    eb.delete_traces("shop", older_than=NOON + timedelta(seconds=90))
    assert scores(eb.get_sessions("shop", text="Number")) == [{"length": 5, "ok": 0}]
    eb.delete_traces("shop")
    assert store_of(eb.Client()).score_names("shop") == []
    send(turn(1, "ä\0", "a", "b"), turn(2, "ä\0", "c", "d"))
    assert scores(eb.get_sessions("shop")) == [{}]


@pytest.mark.slow
def test_an_example_keeps_the_conversation_the_session_and_the_release(chats):
    chat = eb.get_sessions("shop")[-1]
    whole, last = dataset = eb.create_dataset("bad", [chat, chat.turns[-1]])
    assert (whole.input, last.input) == (chat.input, "Number 7.")
    assert last.metadata == whole.metadata | {"earlier_turns": chat.input[:-1]}
    assert (whole.metadata["session_id"], whole.metadata["service.version"]) == ("ä\0", "1.5")
    assert len(dataset.add_examples([chat])) == 2
    before = eb.import_experiment(eb.get_sessions("shop"), progress=False)
    assert before.summary(by="service.version").slices["1.4"].runs == 2


def test_what_cannot_be_scored_is_refused(chats, send):
    send(span(9), project="pings")
    with pytest.raises(eb.DataError, match="No trace has an output"):
        evaluate(eb.get_traces("pings"), [len])
    with pytest.raises(eb.UsageError, match="No trace is selected"):
        evaluate(eb.get_traces("shop", text="absent"), [len])
    with pytest.raises(eb.UsageError, match="or else its sessions"):
        evaluate([eb.get_traces("shop")[0], eb.get_sessions("shop")[0]], [len])
    with pytest.raises(eb.UsageError, match="scores takes"):
        eb.get_traces("shop", scores={"thumbs": None})


@pytest.mark.slow
def test_the_command_scores_a_selection(chats, cli, home):
    (home / "judges.py").write_text("def turns(input):\n    return 1 / (len(input) - 1)\n")
    command = "traces", "evaluate", "--project", "shop", "-e", "judges.py:turns", "--sessions"
    summary = json.loads(cli(*command, "--text", "return", "--json").stdout)
    assert summary["metrics"]["turns"]["mean"] == 0.5
    assert "errored" in cli(*command, code=1).stdout
    eb.add_evaluation(trace_id(3), "thumbs", False)
    assert "退货" in cli("traces", "list", "--project", "shop", "--score", "thumbs=false").stdout
