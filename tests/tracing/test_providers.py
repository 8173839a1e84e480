"""Limits, usage and replies in the forms that providers send, through their real SDKs."""

import json

import anthropic
import httpx2
import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from support import completion, double, numbers, only_run, run

import evalbook as eb
from evalbook.engine import limits
from evalbook.engine.calls import Failure
from evalbook.evaluators import llm_judge

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
YES = json.dumps({"explanation": "Because.", "verdict": "yes"})
TIE = json.dumps({"explanation": "Because.", "verdict": "tie"})
LIMITED = {"error": {"message": "Provider returned error", "code": 429}}


@pytest.fixture(params=["plain", "instrumented"])
def either_tracing(request):
    if request.param == "instrumented":
        OpenAIInstrumentor().instrument()
        request.addfinalizer(OpenAIInstrumentor().uninstrument)


@pytest.fixture
def quick_back_off(monkeypatch):
    monkeypatch.setattr(limits, "back_off", lambda failures: 0.001)


def client_of(model, base_url):
    """A client that takes itself to be at `base_url`, and connects only to the loopback server."""

    class ToLoopback(httpx2.HTTPTransport):
        def handle_request(self, request):
            request.url = httpx2.URL(model.url)
            return super().handle_request(request)

    return openai.OpenAI(base_url=base_url, http_client=httpx2.Client(transport=ToLoopback()))


def judged(llm=None, **options):
    judge = llm_judge("{output}", model="gpt-4o-mini", choices={"yes": 1, "no": 0}, llm=llm)
    (found,) = run(numbers(1), double, [judge], **options).evaluation_runs
    return found


def compared(llm=None):
    old, new = run(numbers(1), lambda input: "a"), run(numbers(1), lambda input: "b")
    return eb.pairwise(old, new, "Which is better?", model="gpt-4o-mini", llm=llm)


def in_turn(model, *replies):
    model.respond = lambda body: replies[min(len(model.requests), len(replies)) - 1]


def failure_of(call):
    with pytest.raises((openai.APIError, anthropic.APIError)) as caught:
        call()
    failure = Failure.of(caught.value)
    return failure.throttled, failure.retry_after


def gemini_limit(period, delay):
    details = [
        {"violations": [{"quotaId": f"GenerateRequests{period}PerProjectPerModel-FreeTier"}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    error = {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}
    return 429, {}, [{"error": error}]


@pytest.mark.parametrize(
    ("reply", "throttled", "seconds"),
    [
        (gemini_limit("PerMinute", "2s"), True, 2),
        (gemini_limit("PerMinute", "0s"), True, None),
        (gemini_limit("PerDay", "2s"), False, None),
        ((429, {}, {"error": {"message": "You exceeded your current quota."}}), False, None),
        ((429, {}, {"error": {"message": "Exceeded: free-models-per-day"}}), False, None),
        ((529, {"Retry-After": 3}, {}), True, 3),
        ((503, {"Retry-After": 3}, {}), True, 3),
        ((503, {}, {}), False, None),
    ],
)
def test_only_a_limit_that_will_pass_is_waited_for(model, reply, throttled, seconds):
    in_turn(model, reply)
    chat = openai.OpenAI(max_retries=0).chat.completions
    messages = anthropic.Anthropic(base_url=model.url, api_key="k", max_retries=0).messages
    assert failure_of(lambda: chat.create(**REQUEST)) == (throttled, seconds)
    assert failure_of(lambda: messages.create(max_tokens=1, **REQUEST)) == (throttled, seconds)


def test_a_limit_within_a_stream_is_waited_for(model):
    def stream(error):
        event = f"event: error\ndata: {json.dumps(error)}\n\n"
        in_turn(model, (200, {"content-type": "text/event-stream"}, event.encode()))

    stream(LIMITED)
    chat = openai.OpenAI().chat.completions
    assert failure_of(lambda: list(chat.create(stream=True, **REQUEST)))[0]
    stream({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    messages = anthropic.Anthropic(base_url=model.url, api_key="k").messages
    assert failure_of(lambda: list(messages.create(stream=True, max_tokens=1, **REQUEST)))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal",
    [
        gemini_limit("PerMinute", "0.001s"),
        (529, {"retry-after-ms": 1}, {}),
        LIMITED,
        {"choices": [{"finish_reason": "error", "message": {"content": ""}, **LIMITED}]},
    ],
)
def test_judges_wait_and_a_refusal_costs_nothing(model, refusal, either_tracing, quick_back_off):
    in_turn(model, *[refusal] * 4, completion(YES))
    found = judged(max_cost=1)
    assert (found.result.score, found.usage) == (1, eb.Usage(10, 5, pytest.approx(4.5e-6)))
    model.requests.clear()
    in_turn(model, *[refusal] * 4, completion(TIE))
    assert compared().ties == 1


def test_another_error_within_a_200_is_tried_again_and_then_named(model):
    in_turn(model, {"error": {"message": "The upstream is down", "code": 502}})
    assert "replied with an error: {'message': 'The upstream" in judged().error
    assert (len(model.requests), compared().errored) == (3, 1)


CACHE_WRITE = {"prompt_tokens_details": {"cache_write_tokens": 800}}
OPENROUTER, GROQ = "https://openrouter.ai/api/v1", "https://api.groq.com/openai/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
LOCAL = "http://127.0.0.1/v1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "name", "usage", "tier", "output", "microdollars"),
    [
        (LOCAL, "grok-3-mini", {"total_tokens": 1500}, None, 500, 300 + 250),
        (GEMINI, "models/gemini-2.5-flash", {"total_tokens": 1500}, None, 500, 300 + 1250),
        (LOCAL, "claude-sonnet-4-5", CACHE_WRITE, None, 100, 600 + 3000 + 1500),
        (LOCAL, "gpt-5", {}, "default", 100, 1250 + 1000),
        (LOCAL, "gpt-5", {}, "priority", 100, 2500 + 2000),
        (LOCAL, "gpt-5", {}, "flex", 100, 625 + 500),
        (OPENROUTER, "openai/gpt-4o-mini", {}, None, 100, 150 + 60),
        (GROQ, "llama-3.3-70b-versatile", {}, "on_demand", 100, 590 + 79),
        (LOCAL, "deepseek-r1:8b", {}, None, 100, None),
        (LOCAL, "deepseek-r1", {}, None, 100, None),
        (LOCAL, "gpt-oss-20b", {}, None, 100, None),
    ],
)
def test_a_call_is_priced_as_its_provider_bills_it(
    model, either_tracing, url, name, usage, tier, output, microdollars
):
    def expected(calls):
        cost = microdollars and pytest.approx(calls * microdollars / 1e6)
        return eb.Usage(calls * 1000, calls * output, cost)

    llm = client_of(model, url)
    in_turn(model, completion(YES, name, 1000, 100, **usage) | {"service_tier": tier})
    assert judged(llm).usage == expected(1)
    if OpenAIInstrumentor().is_instrumented_by_opentelemetry:
        experiment = run(numbers(1), lambda input: llm.chat.completions.create(**REQUEST).id)
        assert only_run(experiment).usage == expected(1)
    in_turn(model, completion(TIE, name, 1000, 100, **usage) | {"service_tier": tier})
    assert compared(llm).usage == expected(2)


def test_a_judges_span_names_its_provider(model):
    in_turn(model, completion(YES))
    judged(client_of(model, GROQ))
    spans = eb.get_trace(only_run(eb.list_experiments()[0]).trace_id)
    (said,) = (span.attributes for span in spans if span.kind == "LLM")
    assert (said["llm.provider"], said["server.address"]) == ("groq", "api.groq.com")


@pytest.mark.parametrize(("for_an_hour", "cost"), [(0, 0.18783), (50_000, 0.30033)])
def test_cache_writes_are_read_from_the_anthropic_sdks_own_spans(model, for_an_hour, cost):
    usage = {"input_tokens": 10, "output_tokens": 20, "cache_creation_input_tokens": 50_000}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": for_an_hour}
    in_turn(model, {"type": "message", "model": "claude-sonnet-4-5", "content": [], "usage": usage})

    def task(input):
        client = anthropic.Anthropic(base_url=model.url, api_key="k")
        client.messages.create(max_tokens=20, **REQUEST)

    assert only_run(run(numbers(1), task)).usage == eb.Usage(50_010, 20, pytest.approx(cost))


def usage_of(attributes):
    tracer = trace.get_tracer("tests")
    experiment = run(numbers(1), lambda input: tracer.start_span("c", attributes=attributes).end())
    return only_run(experiment).usage


@pytest.mark.parametrize("operation", ["generate_content", "text_completion", "embeddings"])
def test_any_model_call_without_tokens_is_of_unknown_cost(operation):
    assert usage_of({"gen_ai.operation.name": operation}).cost is None


def counted(name, **counts):
    attributes = {f"llm.token_count.{key.replace('__', '.')}": n for key, n in counts.items()}
    return usage_of({"llm.model_name": name, **attributes})


def test_cached_input_that_only_the_total_holds_is_not_taken_for_reasoning():
    usage = counted("m", prompt=100, completion=10, total=150, prompt_details__cache_read=40)
    assert (usage.input_tokens, usage.output_tokens) == (140, 10)


def test_audio_has_its_own_price():
    usage = counted("gpt-audio", prompt=1000, completion=0, prompt_details__audio=1000)
    assert usage.cost == pytest.approx(0.032)


DRAFT = 'Perhaps {"verdict": "no"}.'


@pytest.mark.parametrize(
    "content",
    [
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": DRAFT}]},
            {"type": "text", "text": YES[:9]},
            {"type": "text", "text": YES[9:]},
        ],
        f"<think>\n{DRAFT}\n</think>\n\n{YES}",
        f"{DRAFT}</think>```json\n{YES}\n```",
        f"[THINK]{DRAFT}[/THINK]{YES}",
        json.dumps({"explanation": "It ends with </think>", "verdict": "yes"}),
    ],
)
def test_a_verdict_is_read_at_once_from_after_the_reasoning(model, content):
    in_turn(model, completion(content))
    assert (judged().result.label, len(model.requests)) == ("yes", 1)


def test_a_verdict_within_the_reasoning_is_none(model):
    in_turn(model, completion(f"<think>{YES}"))
    assert "no readable verdict" in judged().error


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"finish_reason": "content_filter", "message": {"content": None}}, "content filter"),
        ({"finish_reason": "content_filter: PROHIBITED_CONTENT"}, "PROHIBITED_CONTENT"),
        ({"finish_reason": "stop", "message": {"refusal": "I cannot."}}, "refused"),
    ],
)
def test_a_withheld_verdict_is_named_and_paid_for_once(model, choice, message):
    in_turn(model, completion(None) | {"choices": [choice]})
    assert message in judged().error and len(model.requests) == 1
