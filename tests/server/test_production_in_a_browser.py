"""Production traces, from their pages to a verdict."""

import itertools
import json

import httpx
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from sending import request, said, span, trace_id, turn, used
from servers import served
from support import completion, run

import evalbook as eb
from evalbook.evaluators import llm_judge

PRODUCTS = ["kettle", "lamp", "rug", "chair", "mirror", "clock", "vase", "desk"]
EXCHANGES = {
    "When do you deliver the {}?": "Delivery takes two days.",
    "Return shipping for a {}: who pays?": "I do not know.",
}
PROJECT = "boutique/é <b>"


@pytest.fixture
def url(home, monkeypatch):
    with served(home / "store.db") as url:
        monkeypatch.setenv("EVALBOOK_URL", url)
        yield url


def judge(body):
    label = "no" if "I do not know" in json.dumps(body["messages"]) else "yes"
    return completion(json.dumps({"explanation": "Because.", "verdict": label}))


def test_the_whole_loop(browser, url, model, send):  # noqa: F811
    model.respond = judge
    asked = enumerate(itertools.product(PRODUCTS, EXCHANGES), 1)
    send(*(turn(n, thing, text.format(thing), EXCHANGES[text]) for n, (thing, text) in asked))
    choices = {"yes": 1, "no": 0}
    helpful = llm_judge("{input} {output}", choices=choices, model="gpt-4o-mini", name="helpful")
    eb.import_experiment(eb.get_traces("shop"), [helpful], name="yesterday", progress=False)
    assert eb.get_experiment("yesterday").summary().metrics["helpful"].mean == 0.5

    with visiting(browser, url) as page:
        page.goto("/experiments/yesterday/labels")
        is_bad = "I do not know" in page.inner_text("main")
        with page.expect_navigation():
            page.get_by_role("button", name="no" if is_bad else "yes").first.click()
        assert eb.agreement("yesterday", "helpful", "helpful_human").n == 1

        page.goto("/")
        page.get_by_role("link", name="Production traces").click()
        page.get_by_role("link", name="shop").click()
        page.get_by_label("Search").fill("do not KNOW")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("h2")).to_have_text("8 traces")
        page.get_by_role("link", name="lamp", exact=True).click()
        expect(page.locator(".turn .words")).to_have_text(
            [
                "When do you deliver the lamp?",
                "Delivery takes two days.",
                "Return shipping for a lamp: who pays?",
                "I do not know.",
            ]
        )
        page.get_by_role("link", name="Open the trace").last.click()
        page.get_by_label("The right answer").fill("We do.\nÇa ne coûte rien.")
        page.get_by_label("Dataset, new or existing").fill("regressions")
        for _ in range(2):  # The second time, the box is empty.
            with page.expect_navigation():
                page.get_by_role("button", name="Add to dataset").click()
            expect(page.locator("#keep")).to_contain_text("We do.")

    dataset = eb.get_dataset("regressions").add_examples(eb.get_traces("shop", text="not know"))
    assert [each.output for each in dataset] == ["We do.\nÇa ne coûte rien.", *[None] * 7]
    assert eb.delete_traces("shop") == 16
    old = run(dataset, lambda input: "I do not know.", [helpful])
    fixed = run(dataset, lambda input: "We do.", [helpful])
    assert eb.compare(old, fixed).metrics["helpful"].verdict == "better"


@pytest.fixture
def sent(url):
    def chat(*texts):
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]  # noqa: B905
        return {"gen_ai.input.messages": json.dumps(messages), "session.id": "a/b?"}

    spans = [
        span(1, 1, None, chat("مرحبا") | said("", "أهلاً") | used(10**6, 0)),
        span(2, 1, None, chat("مرحبا", "أهلاً", "<i>退货</i>"), at=5, seconds=30, error="x" * 999),
        span(3, 1, None, said("Donau" * 999, "ja") | used(5, 5, "mine") | {"user.id": 7}, at=9),
        *(span(n, at=-n) for n in range(4, 1100)),
    ]
    httpx.post(f"{url}/v1/traces", json=request(*spans, project=PROJECT)).raise_for_status()


def test_the_pages_filter_and_fit_a_phone(browser, url, sent):  # noqa: F811
    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= 390

    with visiting(browser, url, viewport={"width": 390, "height": 800}) as page:
        page.goto("/projects")
        assert fits()
        page.get_by_role("link", name=PROJECT).click()
        assert fits()
        page.get_by_role("link", name="Traces", exact=True).click()
        expect(page.locator("h2")).to_have_text("Over 1,000 traces")
        listing = page.url
        for query, first, count in [
            ("status=ERROR", 2, "1 trace"),
            ("min_latency=2.5", 2, "1 trace"),
            ("min_cost=0.1", 1, "1 trace"),
            ("attribute=user.id%3D7", 3, "1 trace"),
            ("since=2026-03-01T12:00&sort=slowest", 2, "3 traces"),
            ("since=2026-03-01T12:00&sort=dearest", 1, "3 traces"),
            ("page=22", 1051, "1,099 traces"),
        ]:
            page.goto(f"{listing}&{query}")
            link = page.locator("tbody th a").first.get_attribute("href")
            assert (link, page.inner_text("h2")) == (f"/traces/{trace_id(first)}", count), query
            assert fits()
        page.goto(f"/traces/{trace_id(2)}")
        assert fits()
        page.get_by_role("link", name="The whole session").click()
        expect(page.locator(".turn .words")).to_have_text(["مرحبا", "أهلاً", "<i>退货</i>"])
        assert fits()


@pytest.mark.slow
def test_a_wrong_request_is_explained_and_adds_nothing(url, sent):
    address = f"{url}/traces/{trace_id(3)}"
    answer = {"dataset": "d", "expected": '{"a": 1', "is_json": "on"}
    for response, status, cause in [
        (httpx.get(f"{url}/traces?project=nope"), 404, "no project"),
        (httpx.get(f"{url}/traces?project=p&since=soon"), 400, "since takes a time"),
        (httpx.get(f"{url}/traces?project=p&attribute=a"), 400, "NAME=VALUE"),
        (httpx.get(f"{url}/traces/abc"), 404, "no production trace"),
        (httpx.post(address, data={"dataset": " "}), 400, "not empty"),
        (httpx.post(address, data=answer), 400, "not valid JSON"),
    ]:
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert eb.list_datasets() == []
    assert httpx.post(address, data=answer | {"expected": '{"a": 1}'}).status_code == 303
    assert [each.output for each in eb.get_dataset("d")] == [{"a": 1}]
