"""Images stand in their turn, and other tools' spans and messages read as what they are."""

import base64
import json

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from sending import request, saved, span, trace_id
from servers import served
from support import only_run, run

import evalbook as eb
from evalbook.report.html import values
from evalbook.server.pages import waterfall
from evalbook.tracing.messages import turns_of

SVG = "image/svg+xml"


def picture(width):
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="9"/>'.encode()


def encoded(width):
    return base64.b64encode(picture(width)).decode()


def widths(images):
    decoded = "all.map(i => (i.loading = 'eager', i.decode().then(() => i.naturalWidth)))"
    return images.evaluate_all(f"all => Promise.all({decoded})")


def test_each_image_stands_in_its_turn(browser, home):  # noqa: F811
    parts = [
        eb.Attachment(picture(1), SVG),
        {"type": "image_url", "image_url": {"url": f"data:{SVG};base64,{encoded(2)}"}},
        {"type": "image", "source": {"type": "base64", "media_type": SVG, "data": encoded(3)}},
        {"inlineData": {"mimeType": SVG, "data": encoded(4)}},
        {"type": "blob", "modality": "image", "mime_type": SVG, "content": encoded(5)},
    ]
    messages = [{"role": "user", "content": ["What is this?", each]} for each in parts]
    experiment = run([{"input": {"messages": messages}}], lambda input: "A line.")
    with served(home / "store.db") as url, visiting(browser, url) as page:
        page.goto(f"/runs/{only_run(experiment).id}")
        turns = page.locator("section.panel .turn").all()
        assert [widths(each.locator("img")) for each in turns] == [[1], [2], [3], [4], [5]]
        assert encoded(2)[:20] not in page.inner_text("main")


def test_only_media_in_base64_is_taken_for_a_figure():
    others = [
        f"data:text/html;base64,{encoded(1)}",
        f'data:{SVG};base64,{encoded(1)}" onerror="alert(1)',
        {"mime_type": "image/png", "content": "A cat"},
        {"mime_type": ["image/png"], "data": encoded(1)},
    ]
    assert values.without_inline(others, found := {}) == others and not found
    with values.embedding(10):
        assert values.figure(values.Inline(SVG, encoded(1))).address is None


def test_a_trace_shows_tools_tracebacks_and_images(browser, home, cli, monkeypatch):  # noqa: F811
    tool = {"gen_ai.tool.call.arguments": '{"city": "Oslo"}', "gen_ai.tool.call.result": "Rain"}
    stack = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    1 / 0\n    ~~^~~'
    blob = {"type": "blob", "mime_type": SVG, "content": encoded(7)}
    asked = {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [blob]}])}
    spans = [
        span(1, 1, None, asked),
        span(1, 2, 1, tool, events=[("exception", {"exception.stacktrace": stack})]),
        span(1, 3, 1, asked, at=1),
    ]
    cli("traces", "import", saved(request(*spans)))
    monkeypatch.setattr(waterfall, "_CHARACTERS_WITH_IMAGES", 400)
    with served(home / "store.db") as url, visiting(browser, url) as page:
        page.goto(f"/traces/{trace_id(1)}")
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        step = page.locator(".step").nth(1)
        expect(step.locator("h4")).to_have_text(["Input", "Output", "Event: exception"])
        expect(step.locator(".words")).to_contain_text(["Oslo", "Rain", "Traceback"])
        font = step.get_by_text("Traceback").evaluate("it => getComputedStyle(it).fontFamily")
        assert "monospace" in font
        assert widths(page.locator(".step img")) == [7]
        page.get_by_role("link", name="Show this span in full").last.click()
        expect(page.locator(".step")).to_have_count(1)
        assert widths(page.locator(".step img")) == [7]


def langchain_messages():
    call = {"name": "sky", "args": {"city": "Oslo"}, "id": "1", "type": "tool_call"}
    sent = {"tool_calls": [{"id": "1", "function": {"name": "sky"}}], "refusal": None}
    usual = {"additional_kwargs": {}, "response_metadata": {"a": 1}, "name": None, "id": "x"}
    for kind, fields in (
        ("Human", {"content": "Sky?"}),
        ("AI", {"content": "", "tool_calls": [call], "additional_kwargs": sent}),
        ("Tool", {"content": "Rain", "tool_call_id": "1", "status": "success"}),
    ):
        yield kind, usual | fields | {"type": kind.lower()}


@pytest.mark.parametrize(
    "form",
    [
        lambda kind, fields: fields,
        lambda kind, fields: {"type": kind.lower(), "data": fields},
        lambda kind, fields: {"lc": 1, "id": ["langchain", f"{kind}Message"], "kwargs": fields},
    ],
)
def test_langchains_messages_are_a_conversation(form):
    messages = [form(*each) for each in langchain_messages()]
    call = 'sky({"city": "Oslo"})'
    read = [("user", "Sky?"), ("assistant", f"→ {call}"), ("tool", f"← {call}\nRain")]
    assert turns_of(messages) == turns_of([messages]) == read
    assert turns_of({"type": "article", "content": "Text"}) == []
