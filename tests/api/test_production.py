"""Finding, keeping and deleting production traces, in each kind of store."""

import itertools
import json
from dataclasses import replace
from datetime import date, timedelta

import pytest
from opentelemetry.trace import get_current_span
from sending import NOON, said, span, trace_id, used
from support import run

import evalbook as eb
from evalbook.api.client import store_of

DAY = 86_400


@pytest.fixture
def shop(send):
    labels = {"user.id": 7, "tag.tags": ["beta", "eu"], "metadata": '{"plan": "pro"}'}
    send(
        span(1, 1, None, said("Où est ma commande ?", "Lundi.") | {"session.id": "s\0"}),
        span(1, 2, 1, used(1000, 100) | labels),
        span(1, 3, 1, used(1000, 100)),
        span(2, 1, None, said("100% wool?"), at=DAY, seconds=9, error="Timeout: ПОЗДНО"),
        span(3, 1, None, said("退货政策", "30 天") | {"user.id": 77, "vip": True}, at=2 * DAY),
        resource={"service.name": "bot"},
    )
    send(span(4, 1, None, said("Où ?", "Ici.")), project="other/é")


def found(project="shop", **filters):
    return [int(trace.trace_id, 16) for trace in eb.get_traces(project, **filters)]


def test_traces_are_found_by_time_status_text_and_attribute(anywhere, shop):
    assert eb.list_projects() == ["other/é", "shop"]
    first = eb.get_traces("shop")[-1]
    assert (first.input, first.output, first.error) == ("Où est ma commande ?", "Lundi.", None)
    assert (first.project, first.session_id, len(first.spans)) == ("shop", "s\0", 3)
    assert (first.start_time, first.end_time) == (NOON, NOON + timedelta(seconds=1))
    assert first.usage == eb.Usage(2000, 200, pytest.approx(0.00042))
    for filters, expected in [
        ({}, [3, 2, 1]),
        ({"limit": 2}, [3, 2]),
        ({"since": NOON + timedelta(days=1)}, [3, 2]),
        ({"until": NOON + timedelta(days=1)}, [1]),
        ({"since": date(2026, 3, 2), "until": "2026-03-03"}, [2]),
        ({"since": "2026-03-02 14:00+02:00"}, [3, 2]),
        ({"since": "0.5s"}, []),
        ({"status": "error"}, [2]),
        ({"status": "OK"}, [3, 1]),
        ({"text": "OÙ  EST"}, [1]),
        ({"text": "поздно"}, [2]),
        ({"text": "%"}, [2]),
        ({"text": "30 天"}, [3]),
        ({"attributes": {"user.id": 7}}, [1]),
        ({"attributes": {"user.id": "77", "vip": True, "service.name": "bot"}}, [3]),
        ({"attributes": {"tag.tags": "eu", "metadata.plan": "pro", "session.id": "s\0"}}, [1]),
        ({"attributes": {"user.id": 7, "vip": True}}, []),
    ]:
        assert found(**filters) == expected, filters


def test_spans_that_come_late_twice_or_out_of_order_make_the_same_trace(anywhere, send):
    def spans(trace):
        return [
            span(trace, 1, None, said("q", "a") | used(30, 3), seconds=5),
            span(trace, 2, 1, said("inner", "b") | used(10, 1), at=1),
            span(trace, 3, 1, used(20, 2) | {"session.id": "s"}, at=2),
        ]

    for trace, order in enumerate(itertools.permutations(range(3)), 1):
        for place in (*order, order[0]):
            send(spans(trace)[place])
    traces = eb.get_traces("shop")
    assert len(traces) == 6
    assert {
        (t.input, t.output, t.session_id, t.usage.input_tokens, t.end_time, len(t.spans))
        for t in traces
    } == {("q", "a", "s", 30, NOON + timedelta(seconds=5), 3)}


@pytest.mark.slow
def test_many_traces_are_sampled_and_deleted_past_a_page(anywhere, send):
    send(*(span(n, 1, None, said(f"q{n}"), at=n // 3) for n in range(1, 1101)))
    assert found() == list(range(1100, 0, -1))
    sample = found(sample=100)
    assert sample == found(sample=100) == sorted(set(sample), reverse=True) != found(limit=100)
    assert (len(sample), found(sample=100, limit=3)) == (100, sample[:3])
    assert 30 < sum(n > 550 for n in sample) < 70
    assert len(set(sample) & set(found(sample=100, seed=1))) < 30
    assert eb.delete_traces("shop", older_than=NOON + timedelta(seconds=366)) == 1097
    assert found(sample=100) == [1100, 1099, 1098]
    assert store_of(eb.Client()).spans([trace_id(1)]) == []


def test_deleting_leaves_experiments_datasets_and_other_projects_whole(anywhere, shop):
    def span_count(trace):
        return len(trace)

    traces = eb.get_traces("shop")
    dataset = eb.create_dataset("kept", traces)
    experiment = eb.import_experiment([*traces, *traces], [span_count], progress=False)
    assert eb.delete_traces("shop", older_than=timedelta(days=36_500)) == 0
    assert (eb.delete_traces("shop"), eb.delete_traces("shop")) == (3, 0)
    assert (eb.list_projects(), found(), list(traces)) == (["other/é"], [], [])
    assert [example.input for example in dataset][:2] == ["退货政策", "100% wool?"]

    _, failed, first = eb.get_experiment(experiment.id).runs.values()
    assert (experiment.name, experiment.repetitions) == ("shop", 1)
    assert (failed.error, (failed.end_time - failed.start_time).seconds) == ("Timeout: ПОЗДНО", 9)
    assert (first.output, first.start_time, first.usage.input_tokens) == ("Lundi.", NOON, 2000)
    assert first.evaluations["span_count"].result.score == 3
    assert [each.name for each in eb.get_trace(first.trace_id)][:2] == ["span 1", "span 2"]


def test_a_trace_is_added_once_and_its_answer_is_never_expected(shop):
    first, second, third = eb.get_traces("shop")
    dataset = eb.create_dataset("bad", [first, first])
    [example] = dataset
    described = {"user.id": 77, "vip": True, "service.name": "bot"}
    assert (example.output, example.metadata) == (None, described | {"trace_id": trace_id(3)})
    dataset = dataset.add_examples([replace(example, output="14 天")])
    assert dataset.add_examples([first]).version_id == dataset.version_id
    dataset = dataset.add_examples(eb.get_traces("shop"))
    assert [each.output for each in dataset] == ["14 天", None, None]

    def right(output, expected):
        return output == expected

    before = eb.import_experiment([third, first, second], [right], dataset=dataset, progress=False)
    after = run(dataset, lambda expected: expected, [right])
    assert eb.compare(before, after).metrics["right"].difference == 1


def test_a_runs_spans_are_not_productions_whichever_came_first(send):
    def task(input):
        send(span(get_current_span().get_span_context().trace_id, 1), span(9))
        assert len(found()) == 2

    [only] = run([{"input": "a"}], task).runs.values()
    send(span(int(only.trace_id, 16), 2))
    assert (only.error, found(), eb.delete_traces("shop")) == (None, [9], 1)
    assert {"span 1", "span 2"} < {each.name for each in eb.get_trace(only.trace_id)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"since": "last week"}, "since takes a time"),
        ({"until": 30}, "until takes a time"),
        ({"since": timedelta(days=-1)}, "since takes a time"),
        ({"since": "9" * 30 + "d"}, "since takes a time"),
        ({"status": "slow"}, "'OK' or 'ERROR'"),
        ({"attributes": "a=b"}, "takes a dict"),
        ({"sample": 0.1}, "sample must be a whole number"),
        ({"seed": "a"}, "seed takes"),
    ],
)
def test_a_wrong_filter_is_refused(arguments, cause):
    with pytest.raises(eb.UsageError, match=cause):
        eb.get_traces("shop", **arguments)


def test_a_misspelt_project_is_refused(shop):
    for function in (eb.get_traces, eb.delete_traces):
        with pytest.raises(eb.NotFoundError, match="Did you mean 'shop'"):
            function("shpo")


def test_the_commands_list_and_delete(shop, cli):
    listing = ("traces", "list", "--project", "shop")
    assert {"name": "shop", "traces": 3, "failed": 1} in json.loads(
        cli("traces", "list", "--json").stdout
    )
    [only] = json.loads(cli(*listing, "--attribute", "user.id=7", "--json").stdout)
    assert (only["trace_id"], only["usage"]["output_tokens"]) == (trace_id(1), 200)
    shown = " ".join(cli(*listing, "--status", "error").stdout.split())
    assert shown.endswith("2026-03-02 12:00 100% wool? Timeout: ПОЗДНО 9.0 s 0 $0.00")
    assert "--project" in cli("traces", "list", "--status", "ok", code=2).stderr
    deleting = ("traces", "delete", "--project", "shop", "--older-than", "2026-03-03")
    assert "Delete 2 traces" in cli(*deleting, input="n\n", code=1).stderr
    assert (cli(*deleting, "-y").stderr, found()) == ("Deleted 2 traces of 'shop'.\n", [3])


def test_a_caught_error_of_the_last_call_is_found_and_fails_the_run(send):
    send(
        span(1, 1, None, said("Refund?"), seconds=9),
        span(1, 2, 1, said("Refund?", "billing")),
        span(1, 3, 1, said("Answer it."), at=2, error="Overloaded"),
    )
    assert found(text="overloaded") == found(status="ERROR") == [1]
    (only,) = eb.import_experiment(eb.get_traces("shop"), progress=False).runs.values()
    assert only.output is None and "Overloaded" in only.error


def test_a_trace_whose_output_is_not_read_is_not_scored(send, caplog):
    send(span(1, 1, None, {"our.answer": "Yes."}))
    with pytest.raises(eb.EvalbookError, match="none has an output"):
        eb.import_experiment(eb.get_traces("shop"), progress=False)
    send(span(2, 1, None, said("Open?", "Yes.")))
    scored = eb.import_experiment(
        eb.get_traces("shop"), [eb.evaluators.regex("Yes")], progress=False
    )
    assert (len(scored.runs), scored.summary().metrics["regex"].mean) == (1, 1)
    assert "left out: 1 of 2" in caplog.text


def test_the_vercel_ai_sdks_spans(send):
    call = {"toolCallId": "1", "toolName": "sky"}
    asked = [{"role": "user", "content": [{"type": "text", "text": "Rain?"}]}]
    result = call | {"type": "tool-result", "output": {"type": "text", "value": "Wet"}}
    answered = [
        *asked,
        {"role": "assistant", "content": [call | {"type": "tool-call", "input": {"at": "東京"}}]},
        {"role": "tool", "content": [result]},
    ]

    def step(messages, reply):
        return reply | {
            "ai.operationId": "ai.streamText.doStream",
            "ai.model.id": "gpt-4o",
            "ai.prompt.messages": json.dumps(messages),
            "ai.usage.inputTokens": 1000,
            "ai.usage.inputTokenDetails.cacheReadTokens": 400,
            "ai.usage.outputTokens": 100,
        }

    whole = {"ai.prompt": '{"system": "Be brief.", "prompt": "Rain?"}', "ai.response.text": "Yes."}
    requested = {"ai.response.toolCalls": json.dumps([call | {"input": '{"at":"東京"}'}])}
    tool = {"ai.toolCall.name": "sky", "ai.toolCall.args": '{"at":"東京"}'}
    send(
        span(1, 1, None, whole | {"ai.usage.inputTokens": 2000}, seconds=9),
        span(1, 2, 1, step(asked, requested)),
        span(
            1, 3, 1, tool | {"ai.operationId": "ai.toolCall", "ai.toolCall.result": '"Wet"'}, at=1
        ),
        span(1, 4, 1, step(answered, {"ai.response.text": "Yes."}), at=2),
    )
    (only,) = eb.get_traces("shop")
    assert ([each["content"] for each in only.input], only.output) == (
        ["Be brief.", "Rain?"],
        "Yes.",
    )
    assert only.usage == eb.Usage(2000, 200, pytest.approx(0.006))
    steps = eb.TaskTrace(only.spans)
    assert steps.tool_calls == [eb.ToolCall("sky", {"at": "東京"}, "Wet", None, 0)]
    assert steps.transcript.split("\n\n") == [
        "user: Rain?",
        'assistant: → sky({"at": "東京"})',
        'tool: ← sky({"at": "東京"})\nWet',
        "assistant: Yes.",
    ]
