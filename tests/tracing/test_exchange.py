"""What a production trace was asked, what it answered, and whether it failed."""

import json

import pytest
from sending import request, said, span

from evalbook.tracing.otlp import from_json, read_spans
from evalbook.tracing.production import summarise

ASKED = [{"role": "user", "content": "q"}]
PARTS = [{"role": "user", "parts": [{"type": "text", "content": "q"}]}]
REPLY = [{"role": "assistant", "parts": [{"type": "text", "content": "a"}]}]
GEN_AI = {"gen_ai.input.messages": json.dumps(PARTS), "gen_ai.output.messages": json.dumps(REPLY)}
OPENINFERENCE = said('{"model": "m"}', '{"choices": []}') | {
    "openinference.span.kind": "LLM",
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.content": "q",
    "llm.output_messages.0.message.content": "a",
}
EVENTS = [("gen_ai.user.message", {"content": "q"}), ("gen_ai.choice", {"message": "a"})]
RAISED = [("exception", {"exception.type": "KeyError", "exception.message": "k"})]
TOOL = {"openinference.span.kind": "TOOL"}
AS_JSON = {"input.mime_type": "application/json", "output.mime_type": "application/json"}
ROOT = span(1, seconds=9)
ASKING = span(1, 1, None, said("q"), seconds=9)
CLASSIFIER = span(1, 2, 1, said("q", "billing"), at=1)
NO_CONTENT = {"gen_ai.operation.name": "chat"}
ROLES = {f"llm.{side}_messages.0.message.role": "user" for side in ("input", "output")}
VERCEL = {"ai.prompt": '{"prompt": "q"}', "ai.response.text": "a"}

CASES = {
    "openinference": ([ROOT, span(1, 2, 1, OPENINFERENCE)], (ASKED, "a", None)),
    "gen_ai": ([ROOT, span(1, 2, 1, GEN_AI)], (PARTS, "a", None)),
    "gen_ai as structures": (
        [span(1, 1, None, {"gen_ai.input.messages": PARTS, "gen_ai.output.messages": REPLY})],
        (PARTS, "a", None),
    ),
    "gen_ai in one event": ([span(1, events=[("gen_ai.details", GEN_AI)])], (PARTS, "a", None)),
    "gen_ai in events": ([span(1, events=EVENTS)], (ASKED, "a", None)),
    "json": (
        [span(1, 1, None, said('{"q": NaN}', '{"cut') | AS_JSON)],
        ({"q": None}, '{"cut', None),
    ),
    "text that looks like json": ([span(1, 1, None, said("[1]", "4"))], ("[1]", "4", None)),
    "the root comes first": (
        [span(1, 1, None, said("q", "a")), span(1, 2, 1, said("x", "y"))],
        ("q", "a", None),
    ),
    "a root with no output": (
        [span(1, 1, None, said("mine")), span(1, 2, 1, OPENINFERENCE)],
        ("mine", "a", None),
    ),
    "a tool runs last": (
        [ROOT, span(1, 2, 1, said("q", "a")), span(1, 3, 1, said("log", "ok") | TOOL, at=3)],
        ("q", "a", None),
    ),
    "a retry succeeds": (
        [ROOT, span(1, 2, 1, said("q"), error="429"), span(1, 3, 1, said("q", "a"), at=3)],
        ("q", "a", None),
    ),
    "a fallback starts within the same millisecond": (
        [
            ROOT,
            span(1, 2, 1, said("q"), seconds=1.0005, error="429"),
            span(1, 3, 1, said("q", "a"), at=1),
        ],
        ("q", "a", None),
    ),
    "the last call fails": (
        [ROOT, span(1, 2, 1, said("q", "wait")), span(1, 3, 1, said("r"), at=3, error="500")],
        ("q", None, "500"),
    ),
    "the last call's error is caught": (
        [ASKING, CLASSIFIER, span(1, 3, 1, said("r"), at=3, error="500")],
        ("q", None, "500"),
    ),
    "the failed call has no content": (
        [ROOT, CLASSIFIER, span(1, 3, 1, NO_CONTENT, at=3, error="500")],
        ("q", None, "500"),
    ),
    "the failed call ran beside the other": (
        [ASKING, span(1, 2, 1, said("q", "x"), seconds=5), span(1, 3, 1, said("r"), error="500")],
        ("q", None, "500"),
    ),
    "a tool's error is caught": (
        [ASKING, CLASSIFIER, span(1, 3, 1, TOOL, at=3, error="500")],
        ("q", None, "500"),
    ),
    "the last call has no content": (
        [ASKING, CLASSIFIER, span(1, 3, 1, NO_CONTENT, at=3)],
        ("q", None, None),
    ),
    "logging fails after the answer": (
        [ASKING, span(1, 2, 1, said("q", "a")), span(1, 3, 1, at=3, error="500")],
        ("q", "a", None),
    ),
    "the root answers after a failure": (
        [span(1, 1, None, said("q", "a"), seconds=9), span(1, 2, 1, NO_CONTENT, error="500")],
        ("q", "a", None),
    ),
    "roles without content": ([span(1, 1, None, said("q", "a") | ROLES)], ("q", "a", None)),
    "hidden content": ([span(1, 1, None, said("q", "__REDACTED__") | ROLES)], ("q", None, None)),
    "vercel": ([ROOT, span(1, 2, 1, VERCEL)], (ASKED, "a", None)),
    "the root fails": (
        [span(1, 1, None, said("q"), error="", events=RAISED), span(1, 2, 1, said("x", "y"))],
        ("q", None, "KeyError: k"),
    ),
    "nothing is said": ([ROOT, span(1, 2, 1, error="")], (None, None, "The span 'span 2' failed.")),
    "a loop of parents": ([span(1, 1, 2, said("q", "a")), span(1, 2, 1)], ("q", "a", None)),
}


@pytest.mark.parametrize("name", CASES)
def test_input_output_and_error(name):
    spans, expected = CASES[name]
    trace = summarise(read_spans(from_json(request(*spans))).spans).to_record([])
    assert (trace.input, trace.output, trace.error) == expected
