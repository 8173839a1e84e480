"""Tool calls and transcripts, from the spans of real agent frameworks and from other messages."""

import json

import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from support import completion, only_run, run

import evalbook as eb
from evalbook import evaluators as ev

TOKYO, OSLO = ({"name": "lookup", "arguments": {"city": city}} for city in ("東京", "Oslo"))
BOOK = {"name": "book", "arguments": {"seats": 2}}


def lookup(city: str) -> str:
    return f"rain in {city}"


def book(seats: int) -> str:
    return "booked"


def scripted(body):
    """Two calls at once, then a third, then words."""
    if "response_format" in body:
        return completion('{"verdict": "1"}')
    done = sum(message["role"] == "tool" for message in body["messages"])
    if done == 3:
        return completion("Done.")
    reply = completion(None)
    reply["choices"][0]["message"]["tool_calls"] = [
        {
            "id": f"c{n}",
            "type": "function",
            "function": each | {"arguments": json.dumps(each["arguments"])},
        }
        for n, each in enumerate([BOOK] if done else [TOKYO, OSLO], done)
    ]
    return reply


def on_pydantic_ai(request):
    from pydantic_ai import Agent

    agent = Agent("openai-chat:gpt-4o-mini", tools=[lookup, book], instructions="Be kind.")
    agent.instrument = True

    async def task(input):
        return (await agent.run(input)).output

    return task


def on_the_agents_sdk(request):
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    agents.set_trace_processors([])  # Its own would send the traces to OpenAI.
    OpenAIAgentsInstrumentor().instrument()
    request.addfinalizer(OpenAIAgentsInstrumentor().uninstrument)
    llm = agents.OpenAIChatCompletionsModel("gpt-4o-mini", openai.AsyncOpenAI())
    tools = [agents.function_tool(each) for each in (lookup, book)]
    agent = agents.Agent("helper", instructions="Be kind.", tools=tools, model=llm)

    async def task(input):
        return (await agents.Runner.run(agent, input)).final_output

    return task


def on_no_framework(request):
    OpenAIInstrumentor().instrument()
    request.addfinalizer(OpenAIInstrumentor().uninstrument)

    def task(input):
        messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": input}]
        while True:
            reply = openai.OpenAI().chat.completions.create(model="m", messages=messages)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                result = globals()[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return task


CASES = [
    ({"ordered": True}, [OSLO, TOKYO, BOOK], 1),
    ({"ordered": True}, [TOKYO, BOOK, OSLO], 0),
    ({}, [BOOK, OSLO, TOKYO], 1),
    ({}, [TOKYO, TOKYO, BOOK], 0),
    ({"match": "superset", "ordered": True}, [OSLO, BOOK], 1),
    ({"match": "superset", "ordered": True}, [BOOK, OSLO], 0),
    ({"match": "superset", "forbidden": ["book"]}, [OSLO], 0),
    ({"match": "subset", "ordered": True}, [BOOK, OSLO, TOKYO, BOOK], 1),
    ({"match": "subset", "ordered": True}, [OSLO, BOOK, TOKYO], 0),
    ({"match": "subset"}, [TOKYO, BOOK], 0),
    ({"arguments": False}, ["book", "lookup", "lookup"], 1),
    ({"arguments": False}, ["book", "lookup"], 0),
]


@pytest.mark.slow
@pytest.mark.parametrize("agent", [on_pydantic_ai, on_the_agents_sdk, on_no_framework])
def test_what_an_agent_did_is_read_from_its_trace(agent, model, request):
    def results(trace):
        return " ".join(f"{call.turn}:{call['result']}" for call in trace.tool_calls)

    model.respond = scripted
    scorers = [results, ev.llm_judge("{trace.transcript}", model="m", scale=(1, 2))]
    scorers += (
        ev.tool_calls(source="trace", name=str(n), expected_key=str(n), **options)
        for n, (options, _, _) in enumerate(CASES)
    )
    expected = {str(n): calls for n, (_, calls, _) in enumerate(CASES)}
    found = only_run(run([{"input": "Weather?", "expected": expected}], agent(request), scorers))
    assert [found.evaluations[name].result.score for name in expected] == [c[2] for c in CASES]
    assert sorted(found.evaluations["results"].result.label.split(" 0:")) in (
        ["0:rain in 東京", "rain in Oslo 1:booked"],
        ["0:rain in Oslo", "rain in 東京 1:booked"],
    )
    transcript = model.requests[-1]["messages"][-1]["content"]
    assert transcript.startswith("system: Be kind.\n\nuser: Weather?\n\nassistant: → lookup(")
    assert [transcript.count(each) for each in ("Weather?", "→ book", "rain in Oslo")] == [1, 1, 1]
    assert transcript.endswith("booked\n\nassistant: Done.") and len(transcript) < 400


def test_a_pipelines_own_tool_spans_keep_their_order():
    def task(input):
        for name in ("fetch", "clean"):
            found = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
            span = trace.get_tracer("test").start_as_current_span
            with span("outer", attributes=found), span("inner", attributes=found):
                pass

    scorers = {
        "order": ev.tool_calls(True, source="trace", arguments=False),
        "set": ev.tool_calls(source="trace", arguments=False),
        "arguments": ev.tool_calls(source="trace"),
    }
    expected = [{"name": "clean"}, {"name": "fetch"}]
    found = only_run(run([{"input": 1, "expected": expected}], task, scorers)).evaluations
    assert (found["order"].result.score, found["set"].result.score) == (0, 1)
    assert "lacks the arguments of fetch" in found["arguments"].error


def test_an_empty_trace_is_no_evidence_that_no_tool_ran():
    found = only_run(run([{"input": 1, "expected": []}], abs, [ev.tool_calls(source="trace")]))
    assert "Instrument" in found.evaluations["tool_calls"].error


LANGCHAIN = {"type": "ai", "content": "", "name": None, "invalid_tool_calls": []} | {
    "tool_calls": [{"name": "book", "args": {"seats": 2}, "id": "1", "type": "tool_call"}]
}
ANSWER = {"type": "tool", "name": "book", "content": "booked", "tool_call_id": "1"}
PART = {"name": "book", "args": {"seats": 2}, "id": None}


@pytest.mark.parametrize(
    "output",
    [
        {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": PART}]}}]},
        [
            {"role": "model", "parts": [{"text": "Yes."}, {"text": None, "function_call": PART}]},
            {"role": "user", "parts": [{"function_response": {"name": "book", "response": {}}}]},
        ],
        {"messages": [{"type": "human", "content": "Two."}, LANGCHAIN, ANSWER]},
        [{"type": "ai", "data": LANGCHAIN}, {"type": "tool", "data": ANSWER}],
        {"lc": 1, "type": "constructor", "id": ["langchain", "AIMessage"], "kwargs": LANGCHAIN},
    ],
)
def test_geminis_and_langchains_messages(output):
    assert [ev.tool_calls()(output, each).score for each in ([BOOK], [])] == [1, 0]


def test_wrong_settings_are_refused():
    with pytest.raises(eb.UsageError, match="Did you mean 'superset'"):
        ev.tool_calls(match="super")
    with pytest.raises(eb.UsageError, match="Did you mean 'transcript'"):
        ev.llm_judge("{trace.transcipt}", model="m", scale=(1, 2))


CAREFUL = {"match": "superset", "forbidden": ["book"]}
CHAT = {"gen_ai.operation.name": "chat"}
ENDED = "anthropic.message.stop_reason"


def says(side, *parts, role="assistant"):
    return CHAT | {f"gen_ai.{side}.messages": json.dumps([{"role": role, "parts": parts}])}


def asks(call, id="1"):
    return says("output", {"type": "tool_call", "id": id, **call})


def answers(id="1", text="Done."):
    result = {"type": "tool_call_response", "id": id, "response": "ok"}
    return says("input", result, role="tool") | says("output", {"type": "text", "content": text})


def runs(name, arguments):
    called = {"gen_ai.tool.name": name, "gen_ai.tool.call.arguments": json.dumps(arguments)}
    return called | {"gen_ai.operation.name": "execute_tool"}


def outcome(spans, expected=None, source="trace", **options):
    """The score, or else the error."""

    def task(input):
        for attributes in spans:
            trace.get_tracer("test").start_span("step", attributes=attributes).end()
        return "Done."

    scorer = ev.tool_calls(source=source, **options)
    (found,) = run([{"input": 1, "expected": expected}], task, [scorer]).evaluation_runs
    return found.error or found.result.score


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([CHAT | {ENDED: "tool_use"}, CHAT | {ENDED: "end_turn"}], "lacks a model's reply"),
        ([CHAT | {"llm.finish_reason": "stop"}], "lacks a model's reply"),
        ([CHAT | {"llm.output_messages.0.message.role": "assistant"}], "lacks a model's reply"),
        ([CHAT | {"gen_ai.output.messages": '[{"role": "assi'}], "lacks a model's reply"),
        ([{"openinference.span.kind": "RETRIEVER"}], "no model call or tool call"),
        ([asks(BOOK)], "whether it ran"),
        ([asks(BOOK), runs("lookup", {}), answers()], "whether it ran"),
        ([answers(text=f"<tool_call>{json.dumps(BOOK)}</tool_call>")], "whether it ran"),
    ],
)
def test_a_trace_that_may_hide_a_forbidden_call_gives_no_score(spans, cause):
    assert cause in outcome(spans, **CAREFUL)


def test_an_evaluator_of_ones_own_is_not_told_that_no_tool_ran():
    def task(input):
        trace.get_tracer("test").start_span("step", attributes=CHAT).end()

    (found,) = run([{"input": 1}], task, [lambda trace: not trace.tool_calls]).evaluation_runs
    assert "lacks a model's reply" in found.error


def test_a_trace_that_shows_enough_is_scored():
    assert outcome([CHAT | {ENDED: "end_turn"}], **CAREFUL) == 1
    assert outcome([asks(OSLO)], **CAREFUL) == 1
    assert outcome([CHAT | {ENDED: "tool_use"}, runs("book", {})], **CAREFUL) == 0
    structured = asks({"name": "final_answer", "arguments": {}}, "2")
    assert outcome([asks(OSLO), answers() | structured], [OSLO]) == 1


def test_words_do_not_pass_for_no_call_when_the_model_stopped_for_one():
    assert outcome([CHAT | {ENDED: "tool_use"}], [], source="output") == 0


@pytest.mark.parametrize("ids", [("fc_1", "call_1"), (None, None)])
def test_a_result_answers_a_request_of_another_id(ids):
    spans = [asks(BOOK, ids[0]), answers(ids[1])]
    assert (outcome(spans, [BOOK]), outcome(spans, **CAREFUL)) == (1, 0)


def test_arguments_are_taken_out_of_openllmetrys_envelope():
    envelope = {"input_str": "{'seats': 2}", "tags": [], "inputs": {"seats": 2}, "kwargs": {}}
    assert outcome([runs("book", envelope)], [BOOK]) == 1


ONE, TWO = json.dumps(TOKYO, ensure_ascii=False), json.dumps(BOOK)
TAGGED = f"On it.\n<tool_call>\n{ONE}\n</tool_call>\n<tool_call>{TWO}</tool_call>"


@pytest.mark.parametrize(
    "output",
    [
        f"{ONE}\n{TWO}\n",
        TAGGED,
        f"<think>Or <tool_call>{TWO}</tool_call> alone?</think>{TAGGED}",
        f"```json\n[{ONE}, {TWO}]\n```",
        f"[TOOL_CALLS] [{ONE}, {TWO}]",
        f"<|python_tag|>{ONE}; {TWO}".replace("arguments", "parameters"),
        completion(f"<think>Perhaps {TWO}.</think>{TAGGED}"),
        [
            {"role": "system", "content": "Use <tool_call>."},
            {"role": "assistant", "content": TAGGED},
        ],
    ],
)
def test_calls_that_are_written_as_text(output):
    assert ev.tool_calls(ordered=True)(output, [TOKYO, BOOK]).score == 1
    assert ev.tool_calls(**CAREFUL)(output, None).score == 0


@pytest.mark.parametrize(
    "output",
    [
        f"I shall call {TWO} now.",
        TWO[:-2],
        str(BOOK),
        f"<tool_call>{ONE}</tool_call><tool_call>book</tool_call>",
        "<function=book><parameter=seats>2</parameter></function>",
        '<invoke name="book"></invoke>',
        "[lookup(), book(seats=2)]",
        "Action: book\nAction Input: 2",
        '{"tool": "book", "args": {"seats": 2}}',
    ],
)
def test_a_call_in_another_form_is_an_error(output):
    with pytest.raises(eb.DataError, match="form that is not read"):
        ev.tool_calls(**CAREFUL)(output, None)


@pytest.mark.parametrize("output", ["I cannot book that.", '{"seats": 2}', "Try f(x=1).", "", None])
def test_words_and_data_are_no_call(output):
    assert ev.tool_calls()(output, []).score == 1
