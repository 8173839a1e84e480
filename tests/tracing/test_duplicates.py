"""One model call counts once, however many spans record it, and two calls count twice."""

import json

import openai
import pytest
from opentelemetry import trace
from sending import request, span, used
from support import numbers, only_run, run

import evalbook as eb
from evalbook.tracing.otlp import from_json, read_spans
from evalbook.tracing.usage import model_calls

tracer = trace.get_tracer("tests")


def langchains(tokens=1000, model="gpt-4o"):
    return {
        "openinference.span.kind": "LLM",
        "metadata": '{"ls_provider": "openai"}',
        "llm.model_name": model,
    } | ({"llm.token_count.prompt": tokens, "llm.token_count.completion": 7} if tokens else {})


def sdks(id="1", tokens=(1000, 7), model="gpt-4o-2024-08-06"):
    return used(*tokens, model) | {"gen_ai.operation.name": "chat", "gen_ai.response.id": id}


def around(attributes, name="framework", at=0, seconds=9):
    return name, attributes, at, seconds


def within(attributes, name="sdk", at=1, seconds=2):
    return name, attributes, at, seconds


CASES = {
    "side by side": ([around(langchains()), within(sdks())], [1000]),
    "three layers": ([around(langchains()), within(sdks(), "a"), within(sdks(), at=2)], [1000]),
    "the outer miscounts": ([around(sdks(tokens=(600, 8))), within(sdks())], [1000]),
    "the outer missed the stream": ([around(sdks(tokens=(0, 0))), within(sdks())], [1000]),
    "the outer has no tokens": ([around(langchains(0)), within(sdks())], [1000]),
    "the inner has no tokens": ([around(sdks()), within(langchains(0))], [1000]),
    "one after the other": ([around(langchains(), seconds=1), within(sdks())], [1000, 1000]),
    "equal calls at once": ([around(sdks(), "sdk"), within(sdks())], [1000, 1000]),
    "named apart": ([around(langchains(), "draft"), within(langchains())], [1000, 1000]),
    "other ids": ([around(sdks("1")), within(sdks("2"))], [1000, 1000]),
    "other tokens": ([around(langchains(5)), within(sdks())], [5, 1000]),
    "another model": ([around(langchains(model="o3")), within(sdks())], [1000, 1000]),
    "a batch": (
        [around(langchains())] * 40 + [within(sdks(str(n))) for n in range(40)],
        [1000] * 40,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_spans_that_do_not_nest(name):
    outlines, expected = CASES[name]
    spans = [
        span(1, number, None, attributes, at=at, seconds=seconds) | {"name": name}
        for number, (name, attributes, at, seconds) in enumerate(outlines, 1)
    ]
    calls = model_calls(read_spans(from_json(request(*spans))).spans)
    assert [call.tokens.input for call in calls] == expected


def seen_twice(question):
    said = {"llm.input_messages.0.message.content": question}
    outer = tracer.start_span("framework", attributes=langchains() | said)
    asked = json.dumps([{"role": "user", "content": question, "name": "Ada"}])
    tracer.start_span("sdk", attributes=sdks() | {"gen_ai.input.messages": asked}).end()
    outer.end()


def test_a_call_is_one_in_the_transcript_and_in_a_cached_functions_replay():
    cached = eb.cached(seen_twice, key="1")

    def times_asked(trace):
        return trace.transcript.count("Why?")

    for paid in (0.00257, 0):
        found = only_run(run([{"input": "Why?"}], lambda input: cached(input), [times_asked]))
        assert (found.usage.input_tokens, found.usage.paid) == (1000, pytest.approx(paid))
        assert found.evaluations["times_asked"].result.score == 1


def test_a_replay_below_a_span_that_is_never_current_is_not_paid_for(model):
    clients = {True: eb.cached(openai.OpenAI()), False: openai.OpenAI()}

    def paid(*calls):
        def task(input):
            for is_cached, text in calls:
                outer = tracer.start_span("framework", attributes=langchains())
                messages = [{"role": "user", "content": text}]
                clients[is_cached].chat.completions.create(model="gpt-4o", messages=messages)
                outer.end()

        return round(only_run(run(numbers(1), task)).usage.paid / 0.00257)

    assert [paid((True, "a"), (True, "b")) for _ in range(2)] == [2, 0]
    assert paid((True, "a"), (True, "new")) == 1
    assert paid((True, "a"), (False, "a")) == 1
