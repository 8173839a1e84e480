"""Real SDKs under real instrumentors, alone and in pairs, must all tell the same story."""

import contextvars
import importlib
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from scripted_apis import ANSWER, CALLS, respond
from support import ModelServer, only_run, run

import evalbook as eb
from evalbook import evaluators as ev

if not find_spec("langchain_core") and not os.environ.get("REQUIRE_INSTRUMENTORS"):
    pytest.skip("LangChain is not installed: run make test-instrumentors", allow_module_level=True)

import weather_agents as agents

pytestmark = pytest.mark.slow

INSTRUMENTORS = {
    "openinference": [
        "openinference.instrumentation.openai:OpenAIInstrumentor",
        "openinference.instrumentation.anthropic:AnthropicInstrumentor",
    ],
    "openllmetry": [
        "opentelemetry.instrumentation.openai:OpenAIInstrumentor",
        "opentelemetry.instrumentation.anthropic:AnthropicInstrumentor",
    ],
    "openinference-langchain": ["openinference.instrumentation.langchain:LangChainInstrumentor"],
    "openllmetry-langchain": ["opentelemetry.instrumentation.langchain:LangchainInstrumentor"],
}
CHOICES = [names for count in (1, 2) for names in itertools.combinations(INSTRUMENTORS, count)]
CHOICES.append(("openllmetry", "openinference"))  # The order decides which spans nest.
ON_SDKS = [agents.chat, agents.responses, agents.messages]
ON_LANGCHAIN = [agents.langchain_openai, agents.langchain_anthropic]
NO_TELEMETRY = {"LANGSMITH_TRACING_V2": "false", "TRACELOOP_TELEMETRY": "false"}

COSTS = {"gpt": 2 * (600 * 2.5 + 400 * 1.25 + 1000), "claude": 2 * (600 * 3 + 400 * 0.3 + 1500)}
RAN = [(call["name"], call["arguments"], agents.weather(**call["arguments"]), 0) for call in CALLS]
TRANSCRIPT = """\
system: Be brief.

user: Weather?

assistant: → weather({"city": "Oslo"})
→ weather({"city": "東京"})

tool: ← weather({"city": "Oslo"})
rain in Oslo

tool: ← weather({"city": "東京"})
rain in 東京

assistant: """


def observe(task):
    found = {"calls": None}

    def read(trace):
        calls = [(each.name, each.arguments, each.result, each.turn) for each in trace.tool_calls]
        found.update(calls=calls, transcript=trace.transcript)
        return 1

    right = ev.tool_calls(source="trace")
    careful = ev.tool_calls(source="trace", match="superset", forbidden=["weather"], name="careful")
    examples = [{"input": "Weather?", "expected": CALLS}]
    done = only_run(run(examples, task, [read, right, careful]))
    results = (done.evaluations[name].result for name in ("tool_calls", "careful"))
    scores = [each and each.score for each in results]
    return found | {"output": done.output or done.error, "usage": done.usage, "scores": scores}


def three_at_once(task):
    def together(input):
        with ThreadPoolExecutor(3) as pool:
            runs = [pool.submit(contextvars.copy_context().run, task, input) for _ in range(3)]
        return [each.result() for each in runs]

    return together


def observe_all(names, chosen, url, environment):
    os.environ.update(environment)
    for path in (path for name in names for path in INSTRUMENTORS[name]):
        module, _, instrumentor = path.partition(":")
        getattr(importlib.import_module(module), instrumentor)().instrument()
    seen = {}
    for agent, stream in itertools.product(chosen, (False, True)):
        task = agent(url, stream)
        seen[agent, stream] = observe(task), observe(three_at_once(task))
    cached = agents.cached_langchain(url)
    return seen, [observe(cached)["usage"] for _ in range(2)]


def in_a_new_process(names, chosen, **environment):
    """Not every instrumentor can be removed. Each process starts with the imports done."""
    context = multiprocessing.get_context("forkserver")
    modules = [path.partition(":")[0] for paths in INSTRUMENTORS.values() for path in paths]
    context.set_forkserver_preload(["langchain_openai", "langchain_anthropic", *modules])
    environment |= NO_TELEMETRY | {"EVALBOOK_URL": os.environ["EVALBOOK_URL"]}
    with ModelServer() as server, ProcessPoolExecutor(1, context) as pool:
        server.respond = respond
        return pool.submit(observe_all, names, chosen, server.url, environment).result()


def usage_of(agent, times=1):
    is_claude = agent in (agents.messages, agents.langchain_anthropic)
    cost = times * COSTS["claude" if is_claude else "gpt"] / 1e6
    return eb.Usage(times * 2000, times * 200, pytest.approx(cost))


def whole_story(agent, ending=ANSWER):
    story = {"calls": RAN, "transcript": TRANSCRIPT + ending, "scores": [1, 0]}
    return story | {"output": ANSWER, "usage": usage_of(agent)}


@pytest.mark.parametrize("names", CHOICES, ids="+".join)
def test_tokens_tool_calls_and_transcript_are_the_same(names):
    of_langchain = [name.endswith("langchain") for name in names]
    seen, (first, replayed) = in_a_new_process(
        names, ON_LANGCHAIN + ON_SDKS * (not all(of_langchain))
    )
    for (agent, stream), (alone, together) in seen.items():
        # LangChain reads Claude's stream raw, and then the SDK's instrumentors miss the reply.
        is_missed = agent is agents.langchain_anthropic and stream and not any(of_langchain)
        assert alone == whole_story(agent, "[not recorded]" if is_missed else ANSWER), (
            agent,
            stream,
        )
        assert together["usage"] == usage_of(agent, 3), (agent, stream)
        assert is_missed or len(together["calls"]) == 6, (agent, stream)
    assert first == usage_of(agents.chat)
    assert (replayed.input_tokens, replayed.cost, replayed.paid) == (2000, first.cost, 0)


def test_anthropics_own_spans_give_no_score_until_they_hold_content():
    seen, _ = in_a_new_process((), [agents.messages])
    for alone, _ in seen.values():
        assert (alone["usage"], alone["scores"]) == (usage_of(agents.messages), [None, None])
    with_content = {"ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE": "content"}
    seen, _ = in_a_new_process((), [agents.messages], **with_content)
    assert [alone for alone, _ in seen.values()] == [whole_story(agents.messages)] * 2
