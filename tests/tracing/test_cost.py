import asyncio
import itertools
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import genai_prices
import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from packaging.requirements import Requirement
from support import ROOT, completion, correct, double, numbers, only_run, run

import evalbook as eb
from evalbook.engine import attempts
from evalbook.rows.clock import from_datetime
from evalbook.tracing.prices import cost_of
from evalbook.tracing.usage import ModelCall, Tokens

tracer = trace.get_tracer("tests")
PRICES = {"dear": (1000, 2000)}


def call(model="dear", input=100, output=50):
    """A model call's span, which costs $0.20 by default."""
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.model_name": model,
        "llm.token_count.prompt": input,
        "llm.token_count.completion": output,
    }
    return tracer.start_as_current_span("call", attributes=attributes)


def spender(input):
    with call():
        return 2 * input


@pytest.fixture
def instrumented():
    OpenAIInstrumentor().instrument()
    yield
    OpenAIInstrumentor().uninstrument()


def test_real_calls_land_in_their_own_runs_at_the_listed_price(model, instrumented, cli):
    def respond(body):
        n = int(body["messages"][0]["content"])
        cached = {"cached_tokens": 10 * n}
        return completion(
            str(n), "gpt-4o-mini-2024-07-18", 1000 + n, n, prompt_tokens_details=cached
        )

    model.respond, client = respond, openai.AsyncOpenAI()

    async def task(input):
        messages = [{"role": "user", "content": str(input)}]
        await client.chat.completions.create(model="gpt-4o-mini", messages=messages)

    experiment = run(numbers(20), task, concurrency=10)
    for n, each in enumerate(experiment.runs.values()):
        (span,) = (span for span in eb.get_trace(each.trace_id) if span.kind == "LLM")
        assert span.attributes["llm.input_messages.0.message.content"] == str(n)
        assert (each.usage.input_tokens, each.usage.output_tokens) == (1000 + n, n)
    usage = experiment.summary().task_usage
    assert (usage.input_tokens, usage.output_tokens) == (20_190, 190)
    listed = genai_prices.Usage(input_tokens=20_190, output_tokens=190, cache_read_tokens=1900)
    assert usage.cost == pytest.approx(
        float(genai_prices.calc_price(listed, "gpt-4o-mini").total_price)
    )
    assert usage.cost == pytest.approx((18_290 * 0.15 + 1900 * 0.075 + 190 * 0.6) / 1e6)
    assert "1,019 tokens in, 19 out" in cli("trace", each.id).stdout


def test_nested_calls_count_once_and_judges_count_apart():
    def task(input):
        agent = {"gen_ai.usage.input_tokens": 300, "gen_ai.request.model": "dear-2026-01-31"}
        with tracer.start_as_current_span("agent", attributes=agent):
            with call(), call():
                pass
            usage = {"gen_ai.usage.input_tokens": 200, "gen_ai.usage.output_tokens": "10"}
            tracer.start_span("chat", attributes=usage).end()

    def judge(output):
        with call(input=1, output=1):
            return [{"name": "a", "score": 1}, {"name": "b", "score": 1}]

    experiment = run(numbers(2), task, [judge], prices=PRICES)
    summary = experiment.summary()
    assert summary.task_usage == eb.Usage(600, 120, pytest.approx(0.84))
    assert summary.evaluator_usage == eb.Usage(2, 2, pytest.approx(0.006))


@pytest.mark.parametrize(
    "attributes",
    [
        {"llm.model_name": "home-made", "llm.token_count.prompt": 5},
        {"llm.token_count.prompt": 5},
        {"llm.model_name": "gpt-4o", "openinference.span.kind": "LLM"},
    ],
)
def test_an_unknown_price_is_none_and_stops_a_run_under_a_budget(attributes, log):
    def task(input):
        with call(model="gpt-4o"):
            pass
        tracer.start_span("call", attributes=attributes).end()

    experiment = run(numbers(2), task)
    assert experiment.summary().task_usage.cost is None
    assert [each.usage.cost for each in experiment.runs.values()] == [None, None]
    stopped = run(numbers(5), task, max_cost=100, logger=log)
    assert (stopped.status, len(stopped.runs), "prices=" in log.errors[0]) == ("STOPPED", 1, True)


def test_failed_attempts_are_paid_for_too(monkeypatch):
    monkeypatch.setattr(attempts, "back_off", lambda failures: 0)

    def task(input):
        spender(input)
        raise ValueError

    experiment = run(numbers(1), task, retries=2, prices=PRICES)
    assert only_run(experiment).usage.cost == pytest.approx(0.6)
    eb.resume_experiment(experiment, task, prices=PRICES, progress=False)
    assert only_run(experiment).usage.cost == pytest.approx(0.8)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_budget_overshoots_by_no_more_than_the_runs_in_flight_and_resumes(concurrency):
    def judge(output):
        return bool(spender(1))

    options = {"prices": PRICES, "concurrency": concurrency, "progress": False}
    stopped = run(numbers(20), spender, [judge], max_cost=2, **options)
    assert stopped.status == "STOPPED"
    assert 5 <= len(stopped.runs) == len(stopped.evaluation_runs) < 5 + concurrency
    resumed = eb.resume_experiment(stopped, spender, [judge], **options)
    assert (resumed.status, resumed.summary().task_usage.cost) == ("COMPLETED", pytest.approx(4))


def test_a_budget_that_the_last_run_spends_is_no_stop():
    assert run(numbers(5), spender, max_cost=1, prices=PRICES).status == "COMPLETED"


def test_a_budget_that_sees_no_call_says_so_early(log):
    warned = []
    run(numbers(6), lambda input: warned.append(len(log.warnings)), max_cost=1, logger=log)
    assert warned == [0, 0, 0, 1, 1, 1] and "No model call" in log.warnings[0]


def test_a_dry_run_projects_time_and_cost_and_the_bar_shows_spending(capsys):
    options = {"repetitions": 2, "prices": PRICES, "rate_limit": 100, "concurrency": 100}
    eb.run_experiment(numbers(1000), spender, [correct], dry_run=2, progress=True, **options)
    shown = capsys.readouterr().err
    assert "tasks 600 tokens, $0.80" in shown
    assert "All 2,000 runs would take about 20.0 s" in shown and "about $400.00" in shown
    eb.run_experiment(numbers(2), double, dry_run=True)
    assert "no cost is projected" in capsys.readouterr().err


def test_a_call_that_timed_out_is_of_unknown_cost_and_stops_a_budget(log):
    async def task(input):
        with tracer.start_as_current_span("call", attributes={"openinference.span.kind": "LLM"}):
            await asyncio.sleep(60)

    stopped = run(numbers(5), task, timeout=0.2, max_cost=1, logger=log)
    assert (stopped.status, only_run(stopped).usage.cost) == ("STOPPED", None)
    assert "longer timeout" in log.errors[0]


def test_tokens_that_a_providers_limit_dropped_are_unknown_and_explained(log):
    provider = TracerProvider()

    def task(input):
        with provider.get_tracer("app").start_span("call") as span:
            for n in range(400):  # Some SDKs drop the oldest attributes, and some the newest.
                span.set_attribute("llm.token_count.prompt" if n == 200 else f"llm.message.{n}", 1)

    assert only_run(run(numbers(1), task, tracer_provider=provider, logger=log)).usage.cost is None
    assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in log.warnings[0]


def test_a_model_call_on_a_thread_that_lost_the_context_is_pointed_out(log):
    def task(input):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(spender, input).result()

    run(numbers(3), task, logger=log)
    assert len(log.warnings) == 1 and "copy_context" in log.warnings[0]


@pytest.mark.parametrize(
    "model", ["gpt-4o", "gemini-2.5-pro", "claude-sonnet-4-5", "deepseek-chat", "sonar", "o3"]
)
def test_a_cost_is_the_price_lists_own_whatever_the_length_and_the_hour(model):
    for hour, input, cached in itertools.product((3, 20), (900, 300_000), (0, 400)):
        moment = datetime(2026, 3, 1, hour, 0, 30, tzinfo=UTC)
        usage = genai_prices.Usage(input_tokens=input, output_tokens=7, cache_read_tokens=cached)
        provider = "perplexity" if model == "sonar" else None
        listed = genai_prices.calc_price(
            usage, model, provider_id=provider, genai_request_timestamp=moment
        )
        call = ModelCall("", model, provider, Tokens(input, 7, cached), from_datetime(moment))
        assert cost_of(call, {}) == float(listed.total_price)


CLAUDE = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "anthropic",
    "gen_ai.response.model": "claude-opus-5",
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 100,
}
FAST_ALLOWED = {"anthropic.beta": ["fast-mode-2026-02-01"]}


def usage_of(attributes, outer=None):
    def task(input):
        with tracer.start_as_current_span("outer", attributes=outer):
            tracer.start_span("call", attributes=attributes).end()

    return only_run(run(numbers(1), task)).usage


def test_a_compaction_is_paid_for():
    compaction = {
        "anthropic.usage.compaction.input_tokens": 180_000,
        "anthropic.usage.compaction.output_tokens": 3500,
    }
    assert usage_of(CLAUDE | compaction) == eb.Usage(181_000, 3600, pytest.approx(0.995))


@pytest.mark.parametrize(
    ("asked", "reply", "cost"),
    [
        ('{"speed": "fast"}', "", 0.015),
        ("{}", '{"usage": {"speed": "fast"}}', 0.015),
        ('{"speed": "fast"}', '{"usage": {"speed": "standard"}}', 0.0075),
        ("{}", '{"content": [{"type": "tool_use", "input": {"speed": "fast"}}]}', 0.0075),
    ],
)
def test_fast_mode_is_priced_from_the_span_around_the_sdks(asked, reply, cost):
    outer = {"llm.invocation_parameters": asked, "output.value": reply}
    found = usage_of(CLAUDE | FAST_ALLOWED, outer | {"openinference.span.kind": "LLM"})
    assert found.cost == pytest.approx(cost)


def test_a_call_that_may_have_been_fast_has_no_known_cost():
    assert usage_of(CLAUDE | FAST_ALLOWED) == eb.Usage(1000, 100, None)


@pytest.mark.parametrize(
    ("name", "provider", "cost"),
    [
        ("anthropic/claude-sonnet-4-5", "anthropic", 0.003),
        ("anthropic/claude-sonnet-4-5", None, 0.003),
        ("openai/gpt-4o", "openai", 0.0025),
        ("gemini/gemini-2.5-flash", "google", 0.0003),
        ("ollama/mistral-large", None, None),
        ("openai/gpt-oss-20b", "openai", None),
    ],
)
def test_litellms_names_have_their_providers_price(name, provider, cost):
    assert cost_of(ModelCall("", name, provider, Tokens(1000, 0), 18 * 10**14), {}) == cost


def test_only_a_stream_is_told_to_ask_for_usage(log):
    def ask(messages):
        return '{"explanation": "So.", "verdict": "yes"}'

    judge = eb.evaluators.llm_judge("{output}", model="m", llm=ask, choices={"yes": 1, "no": 0})
    run(numbers(1), double, [judge], logger=log)
    streamed = {"openinference.span.kind": "LLM", "llm.invocation_parameters": '{"stream": true}'}
    run(numbers(1), lambda input: tracer.start_span("s", attributes=streamed).end(), logger=log)
    assert ["stream" in each for each in log.warnings] == [False, True]


def test_the_oldest_openai_that_is_allowed_can_be_instrumented():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    oldest = extra["openai"][0].removeprefix("openai>=")
    (needed,) = OpenAIInstrumentor().instrumentation_dependencies()
    assert oldest in Requirement(needed).specifier
