"""From a bad release to its fix: traffic, feedback, an alarm, its cause, a dataset and a verdict.

    evalbook serve                          # and in another terminal:
    python examples/production_loop.py

Needs opentelemetry-exporter-otlp-proto-http, and no key. EVALBOOK_URL names the server, whose store
must not have the project yet. The shop, its customers and their ratings are made up.
"""

import os
import random
from datetime import UTC, datetime, timedelta

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import evalbook as eb

SERVER = os.environ.setdefault("EVALBOOK_URL", "http://127.0.0.1:6160")
POLICIES = {"deliver": "Delivery takes two days.", "return": "Returns are free for 30 days."}
QUESTIONS = [
    "When do you deliver order {}?",
    "Can you deliver order {} to my office?",
    "Return shipping for order {}: who pays?",
]
PRODUCTS = ["kettle", "lamp", "rug", "chair", "mirror", "clock", "vase", "desk"]


def bot(input):
    """Release 1.5, which misses a word at the start of a sentence."""
    return next((text for word, text in POLICIES.items() if word in input), "I do not know.")


def fixed_bot(input):
    return bot(input.lower())


def resolved(output):
    """A rule stands in for a model as judge, such as `llm_judge`."""
    return "do not know" not in output


def serve_customers(release, answer, start, count):
    """The application, with one conversation each half hour. It needs nothing of evalbook's."""
    about = {"openinference.project.name": "shop", "service.version": release}
    provider = TracerProvider(resource=Resource(about))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{SERVER}/v1/traces")))
    tracer, rng = provider.get_tracer("shop"), random.Random(release)
    for number in range(count):
        order = rng.randrange(10_000, 100_000)
        question = rng.choice(QUESTIONS).format(order) if number % 10 else "Do you wrap gifts?"
        turns = [(f"I bought a {rng.choice(PRODUCTS)}.", "Good. How can I help?")]
        turns.append((question, answer(question)))
        for turn, (asked, reply) in enumerate(turns):
            began = int(start.timestamp() + 1800 * number + 60 * turn) * 10**9
            said = {"input.value": asked, "output.value": reply}
            span = tracer.start_span("answer", attributes=said, start_time=began)
            span.set_attribute("session.id", f"{release}-{number}")
            if turn and rng.random() < 0.3:  # Some customers rate the last reply.
                rating = {"name": "thumbs", "score.value": int(resolved(reply))}
                fields = {f"gen_ai.evaluation.{key}": value for key, value in rating.items()}
                span.add_event("gen_ai.evaluation.result", fields, began + 10**9)
            span.end(began + 10**9)
    provider.shutdown()


def main():
    released = datetime.now(UTC) - timedelta(hours=101)
    serve_customers("1.4", fixed_bot, released - timedelta(hours=200), 400)
    serve_customers("1.5", bot, released, 200)

    print("1. The monitor holds what is new against a good week.\n")
    good_week = eb.get_sessions("shop", until=released - timedelta(hours=32))
    found = eb.monitor("shop", [resolved], reference=good_week, progress=False)
    print(found)

    print("\n2. It says where.\n")
    alarm = next(each for each in found.alarms if each.metric == "resolved")
    print(alarm.explain())

    print("\n3. The two releases, side by side.\n")
    old, new = (eb.get_sessions("shop", attributes={"service.version": v}) for v in ("1.4", "1.5"))
    print(eb.compare(old, new))

    print("\n4. The conversations that went wrong become a dataset, on which the fix is tried.\n")
    bad = eb.get_sessions("shop", since=alarm.since, scores={"resolved": False})
    dataset = eb.create_dataset("regressions", bad)
    tasks = {
        "released": lambda input: bot(input[-1]["content"]),
        "fixed": lambda input: fixed_bot(input[-1]["content"]),
    }
    before, after = (
        eb.run_experiment(dataset, task, [resolved], experiment_name=name, progress=False)
        for name, task in tasks.items()
    )
    print(eb.compare(before, after))


if __name__ == "__main__":
    main()
