import asyncio
import contextvars
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import correct, double, numbers, only_run, run, wait_until

import evalbook as eb
from evalbook.tracing import capture, spans

tracer = trace.get_tracer("tests")


def paths(trace_id):
    """Each span of a trace as `Run/Task: name/child`."""
    found = {}
    for span in eb.get_trace(trace_id):
        found[span.span_id] = (
            f"{found[span.parent_id]}/{span.name}" if span.parent_id else span.name
        )
    return list(found.values())


def span_named(name, trace_id):
    return next(span for span in eb.get_trace(trace_id) if span.name == name)


def plain(input):
    with tracer.start_as_current_span(f"outer {input}"):
        time.sleep(input % 3 / 1000)
        tracer.start_span("inner").end()


async def awaited(input):
    async def inner():
        tracer.start_span("inner").end()

    with tracer.start_as_current_span(f"outer {input}"):
        await asyncio.sleep(input % 3 / 1000)
        await asyncio.create_task(inner())


def threaded(input):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, plain, input).result()


def failing(input):
    plain(input)
    raise ValueError


@pytest.mark.parametrize("task", [plain, awaited, threaded, failing])
def test_every_run_has_a_trace_of_its_own_with_exactly_its_spans(task):
    run(numbers(1), double)  # Installs the global provider, so that the next span is real.
    with tracer.start_as_current_span("application") as application:
        experiment = run(numbers(20), task, concurrency=10)
    top = f"Run/Task: {task.__name__}"
    for n, each in enumerate(experiment.runs.values()):
        assert paths(each.trace_id) == ["Run", top, f"{top}/outer {n}", f"{top}/outer {n}/inner"]
    with pytest.raises(eb.NotFoundError):
        eb.get_trace(trace.format_trace_id(application.get_span_context().trace_id))


def test_what_user_code_sets_on_the_current_span_is_kept():
    def task(input):
        span = trace.get_current_span()
        span.set_attributes({"retrieved": ("a", "b"), "odd": float("nan")})
        span.add_event("cache miss", {"key": 1})
        span.set_status(trace.StatusCode.ERROR, "degraded")

    def judge(output):
        trace.get_current_span().record_exception(KeyError("k"))

    trace_id = only_run(run(numbers(1), task, [judge])).trace_id
    span = span_named("Task: task", trace_id)
    assert (span.attributes["retrieved"], span.attributes["input.value"]) == (["a", "b"], "0")
    assert (span.status, span.status_message) == ("ERROR", "degraded")
    assert (span.events[0]["name"], span.events[0]["attributes"]) == ("cache miss", {"key": 1})
    assert span_named("Evaluation: judge", trace_id).events[0]["name"] == "exception"


def test_the_span_that_hung_shows_in_a_timed_out_run():
    async def task(input):
        with tracer.start_as_current_span("stuck"):
            await asyncio.sleep(60)

    trace_id = only_run(run(numbers(1), task, timeout=0.2)).trace_id
    assert span_named("stuck", trace_id).attributes == {"evalbook.unfinished": True}


def test_an_evaluator_gets_the_tasks_spans_now_and_later():
    def steps(trace):
        tracer.start_span("grading").end()
        return " ".join(span.name for span in trace)

    experiment = run(numbers(1), plain, {"first": steps, "second": steps})
    eb.evaluate_experiment(experiment.id, {"second": steps, "later": steps}, progress=False)
    stored = only_run(experiment)
    assert [each.result.label for each in stored.evaluations.values()] == [
        "Task: plain outer 0 inner"
    ] * 3
    assert [path for path in paths(stored.trace_id) if "grading" in path] == [
        f"Run/Evaluation: {name}/grading" for name in ("first", "second", "later")
    ]


def test_without_batching_a_span_is_stored_while_its_run_goes_on():
    def task(input):
        tracer.start_span("early").end()
        trace_id = trace.format_trace_id(trace.get_current_span().get_span_context().trace_id)

        def stored():
            try:
                return [span.name for span in eb.get_trace(trace_id)]
            except eb.NotFoundError:
                return None

        return wait_until(stored)

    stored = only_run(run(numbers(1), task, use_batch_span_processor=False))
    assert (stored.output, len(paths(stored.trace_id))) == (["early"], 3)


def test_what_is_past_a_limit_is_cut_and_marked_and_the_run_is_kept(monkeypatch):
    monkeypatch.setattr(capture, "MAX_SPANS_PER_CALL", 3)

    def task(input):
        large = "x" * (spans.MAX_ATTRIBUTE_CHARACTERS + 7)
        many = {f"message.{n}": n for n in range(500)}
        for _ in range(5):
            tracer.start_span("step", attributes={"large": large, **many}).end()

    stored = only_run(run(numbers(1), task))
    _, task_span, *steps = eb.get_trace(stored.trace_id)
    assert (stored.status, len(steps), task_span.attributes["evalbook.dropped_spans"]) == (
        "COMPLETED",
        3,
        2,
    )
    assert steps[0].attributes["large"].endswith("x… [truncated: 7 characters cut]")
    assert (len(steps[0].attributes), stored.usage.cost) == (501, None)


def test_a_given_provider_receives_the_same_trace_as_the_store():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def task(input):
        trace.get_current_span().set_attribute("mine", 1)
        provider.get_tracer("app").start_span("child").end()
        return 0

    experiment = run(numbers(1), task, [correct], tracer_provider=provider)
    eb.evaluate_experiment(experiment, {"late": lambda output: 1 / 0}, tracer_provider=provider)
    stored = eb.get_trace(only_run(experiment).trace_id)
    sent = {
        trace.format_span_id(span.context.span_id): span for span in exporter.get_finished_spans()
    }
    assert len(sent) == len(stored) == 5
    for span in stored:
        twin = sent[span.span_id]
        assert (twin.name, dict(twin.attributes)) == (span.name, span.attributes)
        assert (twin.parent and trace.format_span_id(twin.parent.span_id)) == span.parent_id
        assert trace.format_trace_id(twin.context.trace_id) == span.trace_id
        assert (twin.status.status_code.name, len(twin.events)) == (span.status, len(span.events))


def test_the_users_global_provider_keeps_exporting_whole_traces_over_otlp(model, script):
    model.respond = lambda body: b""
    printed = script(
        """
        import json, sys
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        run = eb.run_experiment  # Loading evalbook first must not claim the global provider.
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(sys.argv[1])))
        trace.set_tracer_provider(provider)
        tracer = trace.get_tracer("app")

        def task(input):
            tracer.start_span("call").end()
            return input

        with tracer.start_as_current_span("before"):
            rows = [{"input": n} for n in range(25)]
            both = [run(rows, task, [abs], concurrency=5) for _ in range(2)]
        tracer.start_span("after").end()
        assert trace.get_tracer_provider() is provider
        print(json.dumps([each.trace_id for one in both for each in one.runs.values()]))
        """,
        f"{model.url}/v1/traces",
    )
    received = {}
    for body in model.requests:
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                received.setdefault(span.trace_id.hex(), set()).add(span.name)
    for trace_id in json.loads(printed):
        stored = {span.name for span in eb.get_trace(trace_id)}
        assert received.pop(trace_id) == stored == {"Run", "Task: task", "call", "Evaluation: abs"}
    assert sorted(map(list, received.values())) == [["after"], ["before"]]


def test_no_global_provider_is_installed_when_that_is_switched_off(script):
    printed = script(
        """
        from opentelemetry import trace

        def task(input):
            trace.get_tracer("app").start_span("call").end()

        for install in (False, True):
            ran = eb.run_experiment([{"input": 1}], task, set_global_tracer_provider=install)
            spans = [eb.get_trace(run.trace_id) for run in ran.runs.values()][0]
            print(isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider), len(spans))
        """
    )
    assert printed == "True 2\nFalse 3"
