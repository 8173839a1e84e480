import asyncio
import contextlib
import contextvars
import dataclasses
import json
import signal
import sqlite3
import threading
import time

import anthropic
import httpx
import openai
import pydantic
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from servers import postgres, served  # noqa: F401
from support import ROOT, completion, message, only_run, outputs, run, wait_until

import evalbook as eb
from evalbook.server.phoenix.shapes import global_id

BRIEF = "Your SECRET order is 17."
BRIEFS = [{"id": "a", "input": BRIEF}]
SCRIPT = [{"input": ["one", "two"]}]
PRICES = {"customer": (1000, 1000), "agent": (1, 1)}


def echo(messages):
    return f"You said {messages[-1]['content']}"


def saying(*texts):
    """A user's model that says these in turn, and then ends."""

    def user(messages):
        turn = messages[-1]["content"].count("You: ")
        return texts[turn] if turn < len(texts) else "[END]"

    return user


def chat_with(user, agent=echo, **options):
    return eb.simulate(agent, model="customer", llm=user, **options)


def said(output):
    return [each["content"] for each in output["messages"]]


def two_turns(body):
    """The server's side of both models."""
    if body["model"] == "customer":
        return completion(saying("Hello", "17")(body["messages"]), "customer", 100, 50)
    return completion(echo(body["messages"]), "agent")


# The conversation


def test_a_script_needs_no_model():
    messages = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "You said one"},
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "You said two"},
    ]
    assert outputs(run(SCRIPT, eb.simulate(echo))) == [{"messages": messages, "ended": "user"}]
    cut = outputs(run(SCRIPT, eb.simulate(echo, max_turns=1)))
    assert cut == [{"messages": messages[:2], "ended": "max_turns"}]


@pytest.mark.parametrize(
    ("texts", "heard", "ended"),
    [
        (["a"], ["a"], "user"),
        (["a", "b"], ["a", "b"], "user"),
        (["a", "b", "c"], ["a", "b"], "max_turns"),
        (["Yes, do it. [END]", "never"], ["Yes, do it."], "user"),
        (["a\nAssistant: Done.\nYou: [END]", "b"], ["a", "b"], "user"),
        (["a", "**[end]**.", "never"], ["a"], "user"),
        (["<think>My SECRET is 17.</think>You: 你好"], ["你好"], "user"),
    ],
)
def test_how_a_conversation_ends(texts, heard, ended):
    [output] = outputs(run(BRIEFS, chat_with(saying(*texts), max_turns=2)))
    assert said(output) == [each for text in heard for each in (text, f"You said {text}")]
    assert output["ended"] == ended


CALL = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
STEPS = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "HIDDEN"},
    {"role": "assistant", "content": "Done."},
]


def appending(history):
    history += STEPS
    return [{"role": "system", "content": "Be kind."}, *history]


def retrieving(history):
    history[-1]["content"] += " HIDDEN documents"
    return history + STEPS


def streaming(messages):
    yield from ("Do", None, "ne.")


async def async_streaming(messages):
    yield "Done."


@pytest.mark.parametrize(
    ("agent", "reply"),
    [
        (lambda messages: STEPS, STEPS),
        (appending, STEPS),
        (retrieving, STEPS),
        (streaming, STEPS[2:]),
        (async_streaming, STEPS[2:]),
        (lambda _: openai.types.chat.ChatCompletionMessage(**STEPS[2]), STEPS[2:]),
    ],
)
def test_the_user_hears_only_the_words_of_any_form_of_reply(agent, reply):
    requests = []

    def user(messages):
        requests.append(messages[-1]["content"])
        return saying("a", "a")(messages)

    [output] = outputs(run(BRIEFS, chat_with(user, agent)))
    assert output["messages"] == [{"role": "user", "content": "a"}, *reply] * 2
    assert requests[-1].count("Assistant: Done.") == 2 and BRIEF in requests[-1]
    assert "HIDDEN" not in requests[-1] and "look_up" not in requests[-1]


def test_the_agent_and_the_setup_get_what_they_name():
    def setup(metadata, stock, size=3):
        return {"got": [metadata, stock, size]}

    def agent(messages, state, input, repetition, prompt, tone="dry"):
        return json.dumps([input, repetition, prompt, tone, len(messages)])

    chat, examples = eb.simulate(agent, setup=setup), [{"input": ["a"], "metadata": {"m": 1}}]
    [output] = outputs(run(examples, chat, params={"prompt": "P", "stock": 2}))
    assert json.loads(said(output)[1]) == [["a"], 1, "P", "dry", 1]
    assert output["state"] == {"got": [{"m": 1}, 2, 3]}
    chat = eb.simulate(lambda history, prompt: prompt + history[0]["content"], setup=lambda n=2: n)
    [output] = outputs(run(examples, chat, params={"prompt": "P"}))
    assert said(output) == ["a", "Pa"] and output["state"] == 2


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: eb.simulate("agent"), "must be a function"),
        (lambda: eb.simulate(echo, setup={}), "The setup must be a function"),
        (lambda: eb.simulate(echo, max_turns=0), "max_turns"),
        (lambda: eb.simulate(echo, llm=print), "model="),
        (lambda: run(SCRIPT, eb.simulate(lambda input: "")), "would not see the conversation"),
        (lambda: run(SCRIPT, eb.simulate(lambda messages, state: "")), "setup="),
        (lambda: run(SCRIPT, eb.simulate(lambda messages, prompt: "")), "'prompt'.*params="),
        (lambda: run(SCRIPT, eb.simulate(echo), params={"promt": 1}), "no parameter 'promt'"),
        (lambda: run(SCRIPT + BRIEFS, eb.simulate(echo)), "example 'a' is a brief"),
        (lambda: run([{"input": []}], eb.simulate(echo)), "is empty"),
        (lambda: run(BRIEFS, eb.simulate(echo, model="m")), "OPENAI_API_KEY"),
    ],
)
def test_a_mistake_is_refused_before_any_run(call, problem):
    with pytest.raises(eb.UsageError, match=problem):
        call()
    assert not eb.list_experiments()


# Whose failure it is


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: exit(3)])
def test_an_agent_that_fails_leaves_its_earlier_turns(fault):
    chat = eb.simulate(lambda messages: fault() if len(messages) > 8 else "Go on.")
    seen = []
    found = run([{"input": list("abcde")}], chat, summary_evaluators=[lambda o: seen.extend(o)])
    failed = only_run(found)
    assert failed.error.startswith(("ZeroDivisionError", "DataError", "SystemExit"))
    assert said(failed.output)[::2] == list("abcde") and len(said(failed.output)) == 9
    assert seen == [None]


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["", "[END]", "<think>cut off"])
def test_a_user_that_says_nothing_leaves_the_run_for_a_resume(reply, model, log):
    model.respond = lambda body: completion(reply, "customer")
    chat = eb.simulate(echo, model="customer", llm=eb.cached(openai.OpenAI()))
    summary = (first := run(BRIEFS, chat, logger=log)).summary()
    assert (summary.missing, summary.failed, len(model.requests)) == (1, 0, 3)
    assert "simulated user (customer) gave no message" in log.errors[0]
    assert "To resume" in log.warnings[-1]
    model.respond = two_turns
    assert len(said(outputs(eb.resume_experiment(first, chat, progress=False))[0])) == 4


def test_an_error_in_any_harness_is_not_the_systems_even_if_wrapped():
    def task(input):
        try:
            with eb.harness():
                1 / input
        except ZeroDivisionError as error:
            if input is False:
                raise RuntimeError from error
        return 1 / input

    summary = run([{"input": False}, {"input": 0}, {"input": 1}], task).summary()
    assert (summary.missing, summary.failed, summary.runs) == (1, 1, 2)
    with eb.harness():
        assert task(1) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("refusals", "starts"), [(2, 1), (5, 2)])
def test_the_users_rate_limit_is_waited_out_at_no_cost_to_the_agent(model, refusals, starts):
    left = [refusals]

    def respond(body):
        if body["model"] == "customer" and "You: " in body["messages"][-1]["content"] and left[0]:
            left[0] -= 1
            return 429, {"retry-after-ms": 5}, {"error": {"message": "Slow down"}}
        return two_turns(body)

    model.respond = respond
    found = run(BRIEFS, eb.simulate(model_agent, model="customer"))
    assert sum("first message" in str(each) for each in model.requests) == starts
    assert only_run(found).usage.input_tokens == 20 and not left[0]


@pytest.mark.slow
@pytest.mark.parametrize("executor", [None, "processes"])
def test_the_agent_and_the_harness_each_get_the_whole_timeout(executor):
    def task(input):
        with eb.harness():
            time.sleep(input[0])
        time.sleep(input[1])

    examples = [{"input": each} for each in ([1.1, 1.1], [0, 60], [60, 0])]
    found = run(examples, task, timeout=2, executor=executor, concurrency=3)
    assert [each.error for each in found.runs.values()] == [
        None,
        "TimeoutError: timed out after 2 s",
    ]


# State


def test_sync_code_of_one_conversation_shares_a_thread_and_a_context():
    tenant, closed = contextvars.ContextVar("tenant"), []

    def setup(input):
        database, token = sqlite3.connect(":memory:"), tenant.set(input[0])
        database.execute("create table notes (text)")
        yield database
        rows = database.execute("select * from notes").fetchall()
        tenant.reset(token)
        closed.append(database.close())
        return rows

    def agent(messages, state):
        state.execute("insert into notes values (?)", [tenant.get()])
        return "Noted."

    examples = [{"input": [name, name]} for name in "abc"]
    found = run(examples, eb.simulate(agent, setup=setup), repetitions=2, concurrency=6)
    assert [each["state"] for each in outputs(found)] == [[[name]] * 2 for name in "aabbcc"]
    assert len(closed) == 6


def setups(events):
    def plain():
        yield (state := [])
        events.append(state.copy())
        state.clear()

    async def asynchronous():
        yield (state := [])
        await asyncio.sleep(0)
        events.append(state.copy())
        state.clear()

    return plain, asynchronous, contextlib.contextmanager(plain)


@pytest.mark.parametrize("kind", range(3))
@pytest.mark.parametrize("is_async", [False, True])
def test_each_attempt_has_its_own_state_which_is_cleaned_up(kind, is_async, monkeypatch):
    monkeypatch.setattr("evalbook.engine.attempts.back_off", lambda failures: 0)
    cleaned = []

    def agent(messages, state):
        state.append(messages[-1]["content"])
        return "Fine." if cleaned else 1 / 0

    async def async_agent(messages, state):
        return agent(messages, state)

    chat = eb.simulate(async_agent if is_async else agent, setup=setups(cleaned)[kind])
    assert outputs(run(SCRIPT, chat, retries=1))[0]["state"] == ["one", "two"]
    assert cleaned == [["one"], ["one", "two"]]


def test_a_setup_that_fails_leaves_runs_missing(log):
    def twice():
        yield from (1, 2)

    for setup, problem in [(lambda: 1 / 0, "ZeroDivisionError"), (twice, "exactly once")]:
        summary = run(SCRIPT, eb.simulate(echo, setup=setup), repetitions=2, logger=log).summary()
        assert (summary.missing, summary.failed) == (2, 0) and problem in log.errors[-1]


@dataclasses.dataclass
class Shop:
    refunds: list


class Ledger(pydantic.BaseModel):
    shop: Shop


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(
    "copied", [lambda s: s, lambda s: {"it": s.refunds}, lambda s: Ledger(shop=s)]
)
def test_one_runs_change_never_counts_for_another(copied, concurrency, log):
    def refunding(messages, state, repetition):
        shop.refunds += [17] * (repetition == 1)
        return "Done."

    shop = Shop([])
    chat = eb.simulate(refunding, setup=lambda: copied(shop))
    found = run(SCRIPT, chat, repetitions=3, concurrency=concurrency, logger=log)
    others = [each.output for each in found.runs.values() if each.repetition > 1]
    assert "17" not in str(others) and found.summary().failed == 0
    assert len(others) == 2 or "gave two runs the same" in log.errors[0]


def test_runs_may_share_what_none_of_them_changes():
    def refunding(messages, state):
        state["refunds"].append(17)
        return "Done."

    prices = {"lamp": [5]}
    chat = eb.simulate(refunding, setup=lambda: {"prices": prices, "refunds": []})
    states = [each["state"] for each in outputs(run(SCRIPT, chat, repetitions=2))]
    assert states == [{"prices": prices, "refunds": [17, 17]}] * 2


def test_a_sync_setup_does_not_stall_the_async_agents_of_other_runs():
    tenant, has_answered = contextvars.ContextVar("tenant"), threading.Event()

    def setup(repetition):
        token = tenant.set(f"Tenant {repetition}")
        yield repetition == 2 or has_answered.wait(5)
        tenant.reset(token)

    async def agent(messages):
        has_answered.set()
        return tenant.get()

    found = outputs(run(SCRIPT, eb.simulate(agent, setup=setup), repetitions=2, concurrency=2))
    assert [(said(e)[1], e["state"]) for e in found] == [("Tenant 1", True), ("Tenant 2", True)]


def test_a_sync_agent_sees_the_context_of_an_async_setup():
    tenant = contextvars.ContextVar("tenant", default="Everyone's")

    async def setup():
        token = tenant.set("Its own")
        yield
        tenant.reset(token)

    [output] = outputs(run(SCRIPT, eb.simulate(lambda messages: tenant.get(), setup=setup)))
    assert said(output)[1] == "Its own"


def test_a_state_that_is_not_json_is_left_out():
    assert "state" not in outputs(run(SCRIPT, eb.simulate(echo, setup=lambda: threading.Lock())))[0]


HANGING = """
import asyncio, pathlib, sys, time
executor, kind, timeout = sys.argv[1] or None, sys.argv[2], float(sys.argv[3]) or None

def setup():
    yield None
    time.sleep(0.2)
    pathlib.Path("cleaned").touch()

def plain(messages):
    if len(messages) > 1:
        pathlib.Path("hanging").touch()
        time.sleep(600)
    return "Go on."

async def asynchronous(messages):
    return await asyncio.sleep(600, pathlib.Path("hanging").touch()) if messages[1:] else "Go on."

chat = eb.simulate(globals()[kind], setup=setup)
found = eb.run_experiment([{"input": ["a", "b"]}], chat, executor=executor, timeout=timeout)
[run] = found.runs.values()
print(run.error, len(run.output["messages"]), pathlib.Path("cleaned").exists())
"""
PLACES = [("", "plain"), ("", "asynchronous"), ("processes", "plain")]


@pytest.mark.parametrize(("executor", "kind"), PLACES)
def test_state_is_cleaned_up_after_a_timeout(script, executor, kind):
    assert script(HANGING, executor, kind, 1) == "TimeoutError: timed out after 1 s 3 True"


@pytest.mark.parametrize(("executor", "kind"), PLACES)
def test_state_is_cleaned_up_after_ctrl_c(start, home, executor, kind):
    process = start(HANGING, executor, kind, 0)
    wait_until((home / "hanging").exists)
    process.send_signal(signal.SIGINT)
    next(line for line in process.stderr if "Interrupt again" in line)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and (home / "cleaned").exists()


# Whose figures they are

MEASURED = """
import json, sys, openai
from openinference.instrumentation.openai import OpenAIInstrumentor
from pydantic_ai import Agent

OpenAIInstrumentor().instrument()
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]

def plain(messages):
    llm = openai.OpenAI().chat.completions
    asked = llm.create(model="agent", messages=messages, tools=TOOLS).choices[0].message
    steps = [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "found"}]
    return [*steps, llm.create(model="agent", messages=messages + steps).choices[0].message]

async def framework(messages, state):
    agent = Agent("openai-chat:agent")
    agent.instrument = True
    agent.tool_plain(name="find")(lambda: "found")
    result = await agent.run(messages[-1]["content"], message_history=state)
    state += result.new_messages()
    return result.output

def seen(trace):
    return {"explanation": trace.transcript, "score": len(trace.tool_calls)}

chat = eb.simulate(globals()[sys.argv[1]], model="customer", setup=lambda: [])
prices = {"customer": (1000, 1000), "agent": (1, 1)}
examples = [{"input": f"Your SECRET is {n}."} for n in range(2)]
eb.run_experiment(examples, chat, [seen], experiment_name="it", executor=sys.argv[2] or None,
                  prices=prices)
"""


@pytest.mark.parametrize(
    ("agent", "executor"), [("plain", ""), ("framework", ""), ("plain", "processes")]
)
def test_the_figures_are_the_agents_alone(script, model, agent, executor):
    def respond(body):
        if body["model"] == "customer":
            time.sleep(0.3)
            return two_turns(body)
        reply = completion(f"Reply {len(body['messages'])}", "agent")
        if body["messages"][-1]["role"] == "user":
            call = CALL | {"id": f"c{len(body['messages'])}"}
            call["function"] = {"name": "find", "arguments": "{}"}
            reply["choices"][0]["message"] |= {"content": None, "tool_calls": [call]}
        return reply | {"id": f"r{time.time_ns()}"}

    model.respond = respond
    script(MEASURED, agent, executor)
    summary = (found := eb.get_experiment("it")).summary()
    assert summary.task_usage == eb.Usage(80, 40, pytest.approx(120e-6))
    assert summary.evaluator_usage == eb.Usage(600, 300, pytest.approx(0.9))
    longest = max((each.end_time - each.start_time).total_seconds() for each in found.runs.values())
    assert summary.latency_p99 <= longest - 0.9
    for each in found.runs.values():
        result = each.evaluations["seen"].result
        assert result.score == 2 and "SECRET" not in result.explanation
        assert [result.explanation.count(text) for text in ("Hello", "Reply 3", "17")] == [1] * 3


def model_agent(messages, prompt="Be kind."):
    """It reports its tokens as an instrumentor would."""
    from opentelemetry import trace

    counts = {"llm.token_count.prompt": 10, "llm.token_count.completion": 5}
    with trace.get_tracer("test").start_as_current_span("call") as span:
        span.set_attributes({"llm.model_name": "agent", **counts})
        sent = [{"role": "system", "content": prompt}, *messages]
        llm = eb.cached(openai.OpenAI()).chat.completions
        return llm.create(model="agent", messages=sent).choices[0].message.content


@pytest.mark.slow
def test_max_cost_counts_the_user_too(model):
    model.respond = two_turns
    chat = eb.simulate(model_agent, model="customer")
    found = run(BRIEFS, chat, repetitions=9, concurrency=1, prices=PRICES, max_cost=0.8)
    assert len(found.runs) == 2 and found.summary().status == "STOPPED"


@pytest.mark.slow
def test_the_calls_of_a_run_that_is_left_missing_stay_in_the_totals(model, log):
    def falling_silent(body):
        is_silent = body["model"] == "customer" and "You: " in body["messages"][-1]["content"]
        return completion("", "customer", 100, 50) if is_silent else two_turns(body)

    model.respond, chat = falling_silent, eb.simulate(model_agent, model="customer")
    found = run(BRIEFS, chat, prices=PRICES, logger=log)
    assert found.summary().evaluator_usage.cost == pytest.approx(4 * 0.15 + 15e-6)
    for model.respond in (falling_silent, two_turns):
        summary = eb.resume_experiment(found, chat, progress=False, prices=PRICES).summary()
    asked = sum(each["model"] == "customer" for each in model.requests)
    assert summary.evaluator_usage.input_tokens == 100 * asked + 2 * 10
    assert (summary.missing, summary.task_usage.input_tokens) == (0, 20)


@pytest.mark.slow
def test_a_second_run_with_cached_clients_makes_no_request(model):
    model.respond = two_turns
    chat = eb.simulate(model_agent, model="customer", cache=True)
    first, second = (run(BRIEFS, chat, repetitions=2, prices=PRICES) for _ in range(2))
    assert len(model.requests) == 10 and outputs(first) == outputs(second)
    summary = second.summary()
    assert (summary.cached_calls, summary.evaluator_usage.paid, summary.task_usage.paid) == (
        10,
        0,
        0,
    )
    # Another prompt meets the same user, and replaying that one does not hide the agent's speed.
    other = run(BRIEFS, chat, repetitions=2, params={"prompt": "Be brief."})
    assert {each["model"] for each in model.requests[10:]} == {"agent"}
    assert other.summary().latency_p50 and not any(r.cached_calls for r in other.runs.values())


@pytest.mark.slow
def test_an_agents_failure_does_not_drop_the_users_cached_reply(model):
    model.respond = two_turns
    chat = eb.simulate(lambda messages: 1 / 0, model="customer", cache=True)
    assert [run(BRIEFS, chat).summary().failed for _ in range(2)] == [1, 1]
    assert len(model.requests) == 1


@pytest.mark.slow
def test_a_harness_within_a_cached_function_stays_apart_when_replayed(model):
    model.respond = two_turns
    task = eb.cached(eb.simulate(model_agent, model="customer"))
    for _ in range(2):
        summary = run(BRIEFS, task, prices=PRICES).summary()
        assert (summary.task_usage.input_tokens, summary.evaluator_usage.input_tokens) == (20, 300)
    assert len(model.requests) == 5


@pytest.mark.slow
@pytest.mark.parametrize("client", [anthropic.Anthropic, anthropic.AsyncAnthropic])
def test_anthropics_models_play_the_user(model, client):
    model.respond = lambda body: message(saying("Hello")(body["messages"]))
    found = run(BRIEFS, chat_with(client(base_url=model.url, api_key="test")))
    assert said(outputs(found)[0]) == ["Hello", "You said Hello"]
    assert found.summary().evaluator_usage.input_tokens == 20


@pytest.mark.slow
def test_the_user_is_named_in_the_cost_and_its_rules_are_printed_once(cli, model, request):
    OpenAIInstrumentor().instrument()
    request.addfinalizer(OpenAIInstrumentor().uninstrument)
    model.respond = two_turns
    found = run(BRIEFS, eb.simulate(echo, model="customer"), prices=PRICES)
    assert "Evaluators and harness: 300 tokens in" in str(found.summary())
    assert cli("trace", next(iter(found.runs))).stdout.count("You play a person") == 1


@pytest.mark.slow
def test_reuse_keeps_the_users_cost_apart_and_an_unknown_price_is_named(model):
    model.respond = two_turns
    chat = eb.simulate(echo, model="customer")
    first = run(BRIEFS, chat, prices=PRICES)
    usage = run(BRIEFS, chat, reuse=first).summary().evaluator_usage
    assert (usage.cost, usage.paid) == (pytest.approx(0.45), 0)
    summary = run(BRIEFS, chat).summary()
    assert summary.unpriced_evaluations.reasons == ["No price is known for 'customer'."]
    assert summary.task_usage.cost == 0


@pytest.mark.slow
@pytest.mark.parametrize(("path", "prices"), [("runs.jsonl", PRICES), ("runs.csv", None)])
def test_an_export_imports_with_what_the_harness_spent(model, path, prices):
    model.respond = two_turns
    first = run(BRIEFS, eb.simulate(echo, model="customer"), prices=prices)
    first.export(path)
    usage = eb.import_experiment(path).summary().evaluator_usage
    assert (usage.input_tokens, usage.cost) == (300, prices and pytest.approx(0.45))


def test_the_harness_stays_apart_in_postgres_behind_a_server(model, postgres):  # noqa: F811
    model.respond = two_turns
    with served(postgres) as url:
        found = run(BRIEFS, eb.simulate(model_agent, model="customer"), prices=PRICES, client=url)
        summary, only = found.summary(), only_run(found)
        address = f"{url}/v1/experiments/{global_id('Experiment', found.id)}/json"
        [for_phoenix] = httpx.get(address).json()
    assert for_phoenix["latency_ms"] == pytest.approx(1000 * summary.latency_p50)
    assert (summary.task_usage.input_tokens, summary.evaluator_usage.input_tokens) == (20, 300)
    assert 0 < summary.latency_p50 < (only.end_time - only.start_time).total_seconds()


# As an ordinary task


def solved(output):
    return output["state"]["solved"]


def moody(messages, state, repetition, patience=4):
    state["solved"] = repetition <= patience
    return "Done." if state["solved"] else "No."


MANY = [{"input": [f"Question {n}"]} for n in range(40)]


@pytest.mark.slow
def test_repetitions_verdicts_and_races_work_on_it():
    chat = eb.simulate(moody, setup=dict)
    old, new = (run(MANY, chat, [solved], repetitions=4, params={"patience": n}) for n in (4, 3))
    found = eb.compare(old, new, metrics=["solved^4"])
    assert (found.verdict, found.metrics["solved^4"].difference) == ("worse", -1)
    assert not found.doubts
    bounded = eb.as_evaluator(solved, bounds=(0, 1))
    eb.sweep(MANY, chat, [bounded], grid={"patience": [0, 1]}, race=True, progress=False)
    raced = {each.params["patience"]: each.status for each in eb.list_experiments() if each.sweep}
    assert raced[0] == "STOPPED"


MOOD = "calm"


@pytest.mark.slow
def test_the_agent_the_setup_and_the_user_are_all_the_experiments_code(monkeypatch):
    def user(messages):
        asked.append(MOOD)
        return saying("Hello")(messages)

    def chat(agent=moody, model="customer", setup=dict, **options):
        return eb.simulate(agent, model=model, llm=user, setup=setup, **options)

    def differences(task):
        with pytest.raises(eb.UsageError, match="code has changed"):
            eb.resume_experiment(first, task, [solved])
        return " ".join(each.message for each in eb.compare(first, run(BRIEFS, task)).doubts)

    asked = []
    first = run(BRIEFS, chat(), [solved])
    eb.resume_experiment(first, chat(), [solved], progress=False)
    assert not differences(chat(agent=echo)) and not differences(chat(setup=lambda: {"a": 1}))
    assert "users (model)" in differences(chat(model="other"))
    assert "users (max_turns)" in differences(chat(max_turns=3))
    with pytest.raises(eb.CheckFailed, match="different simulated users"):
        eb.check(run(BRIEFS, chat(model="other"), [solved]), baseline=first)
    with monkeypatch.context() as patch:
        patch.setattr("evalbook.conversations.simulation.PROMPT", "Play a person.")
        assert "users (prompt)" in differences(chat())
    monkeypatch.setitem(globals(), "MOOD", "angry")
    assert "users (MOOD)" in differences(chat())


@pytest.mark.slow
def test_the_command_line_runs_and_resumes_it(cli, home, model):
    (home / "shop.py").write_text(
        "import evalbook as eb\n"
        "def agent(history, times: int): return 'x' * times\n"
        "chat = eb.simulate(agent, model='customer')\n"
        "def long(output): return len(output['messages'][1]['content'])\n"
    )
    eb.create_dataset("briefs", BRIEFS)
    model.respond = lambda body: (400, {}, {"error": {"message": "No such model"}})
    options = "--dataset briefs -e shop.py:long --param times=3 --name it"
    cli("run", "shop.py:chat", *options.split(), code=1)
    model.respond = two_turns
    cli("resume", "it")
    assert eb.get_experiment("it").summary().metrics["long"].mean == 3


def shop_models(body):
    """A customer who asks once, and an agent that keeps the rules only if its prompt has them."""
    messages = body["messages"]
    if "tools" not in body:
        return completion(saying(messages[1]["content"].split("\n")[1])(messages))
    asked, reply = messages[1]["content"], completion("That is all I can do.")
    numbers = [n for n in ("17", "23", "31", "42") if n in asked and "where" not in asked]
    numbers = [n for n in numbers if n != "23" or "Refuse" not in messages[0]["content"]]
    if numbers and len(messages) == 2:
        status = "cancelled" if "cancel" in asked else "refunded"
        changes = (json.dumps({"number": int(n), "status": status}) for n in numbers)
        calls = [CALL | {"function": {"name": "change_order", "arguments": c}} for c in changes]
        reply["choices"][0]["message"] |= {"content": None, "tool_calls": calls}
    return reply


def test_the_example_tells_two_prompts_apart_by_the_end_state(script, model):
    model.respond = shop_models
    example = (ROOT / "examples/support_agent.py").read_text()
    assert "correct^4" in script(example)
    found = eb.compare("plain", "careful", metrics=["correct^4"]).metrics["correct^4"]
    assert (found.baseline, found.candidate) == (0.75, 1)
    paid = len(model.requests)
    script(example)
    assert len(model.requests) == paid


@pytest.mark.slow
def test_a_report_shows_where_conversations_part_and_how_they_ended(home, cli):
    def agent(messages, state, is_new):
        state["solved"] = not is_new or len(messages) < 5
        if messages[0]["content"] == "Fail" and not state["solved"]:
            raise ValueError("<b>broken</b>")
        return "Fine." if state["solved"] else "Pardon?"

    def user(messages):
        text = messages[-1]["content"]
        return "[END]" if text.count("Fine.") > 2 else text.split("\n")[1]

    chat = chat_with(user, agent, setup=dict, max_turns=4)
    examples = [{"input": each} for each in ("Fail", "A", "B", "C")]
    old, new = (run(examples, chat, [solved], params={"is_new": each}) for each in (False, True))
    found = eb.compare(old, new)
    assert "conversation ended at max_turns" in [s.description for s in found.explain().symptoms]
    cli("compare", old.id, new.id, "--html", "both.html")
    page = (home / "both.html").read_text()
    assert page.count("<summary>4 more turns</summary>") == 10 and "state.solved" in page
    assert "&lt;b&gt;broken" in page and "<b>broken" not in page
    cli("experiments", "show", new.id, "--html", "one.html")
    assert (home / "one.html").read_text().count("<h4>Conversation</h4>") == 4
