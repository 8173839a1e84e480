"""What a person sees of a regression, a trace and a dataset's versions."""

import re

import openai
import pytest
from browsing import browser, visiting  # noqa: F401
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from scoring import CRASH, fields, replayed
from servers import served
from support import completion, numbers, only_run, run

import evalbook as eb

PAIR = "/compare?baseline=old&candidate=new"


@pytest.fixture
def page(browser, home):  # noqa: F811
    with served(home / "store.db") as url, visiting(browser, url) as page:
        yield page


@pytest.fixture
def report(browser, cli, home):  # noqa: F811
    with visiting(browser) as page:

        def opened(command):
            cli(*command.split(), "--html", "report.html")
            page.goto((home / "report.html").as_uri())
            return page

        yield opened


def regress(old, new):
    right = {"right": lambda input, output: repr(output) == repr(old[input])}
    return replayed(old, right, name="old"), replayed(new, right, name="new")


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()


def test_long_answers_show_every_difference_and_fold_the_rest(page, report):
    steps = " ".join(f"Step {n} holds." for n in range(700))
    regress([f"Hello! {steps} Final answer: 42"], [f"Hi! {steps} Final answer: 17"])
    page.goto(PAIR)
    for tab in (page, report("compare old new")):
        assert tab.locator("del").all_inner_texts() == ["Hello", "42"]
        assert tab.locator("ins").all_inner_texts() == ["Hi", "17"]
        assert len(tab.inner_text(".outputs")) < 1000
    page.locator(".fold summary").first.click()
    assert "Step 350 holds." in page.inner_text(".outputs")


def test_type_white_space_fields_and_turns_are_compared_as_such(page):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    longer = [chat[0], {"role": "assistant", "content": "Wait"}, chat[1]]
    regress(
        [42, "Paris", {"a": "x", "b": "y"}, chat], ["42", "Paris\n", {"b": "z", "a": "x"}, longer]
    )
    page.goto(PAIR)
    cards = page.locator(".outputs").all()
    added = [card.locator("ins").all_inner_texts() for card in cards]
    assert added == [['"42"'], ["↵\n"], ["z"], ["Wait"]]
    assert cards[0].locator(".note").all_inner_texts() == ["number", "text"]
    assert cards[3].locator(".turn").count() == 6 and "role" not in cards[3].inner_text()


def test_a_mean_is_called_one_and_each_repetition_is_shown(page):
    replayed([(1, 1, 1)], name="old")
    replayed([(1, 0, CRASH)], name="new")
    page.goto(PAIR)
    side = page.locator(".outputs > .field").last
    scores = ["mean 0.333 of 3 repetitions", "scored 1", "scored 0", "scored 0"]
    assert side.locator(".score").all_inner_texts() == scores
    side.locator("summary b").last.click()
    assert "the task crashed" in side.locator(".fault").inner_text()


def test_the_slices_shown_are_the_largest_drops_and_each_opens_its_own(page, cli):
    names = [*"abcdefghijklmnopqrs", ""]
    for name, loss in (("old", 0), ("new", 0.01)):
        outputs = [{"good": 1 - loss * (n + 1), "bad": loss * (n + 1)} for n in range(20)]
        evaluators = fields("good") + fields("bad", direction="minimize")
        replayed(outputs, evaluators, name=name, metadata=lambda n: {"team": names[n]})
    worst = ["(empty)", *"srqponmlkjihgf"] * 2
    printed = cli("compare", "old", "new", "--by", "team").output
    assert re.findall(r"^ ?(\S+) +(?:good|bad) ", printed, re.M) == worst
    page.goto(f"{PAIR}&by=team")
    assert [each.split()[1] for each in page.locator(".part th").all_inner_texts()] == worst
    with page.expect_navigation():
        page.locator(".part a").first.click()
    assert "1 regression in" in page.inner_text("#changes h2")
    assert "where team is (empty)" in page.inner_text("#changes h2")


def test_a_report_is_short_has_contents_and_keeps_names_with_their_verdicts(page, report):
    names = [f"answer_is_faithful_to_the_retrieved_context_{end}" for end in ("strict", "loose")]
    for name, score in (("old", 0.9997), ("new", 2)):
        replayed(
            [dict.fromkeys(names, score)] * 100, fields(*names, direction="minimize"), name=name
        )
    assert "lower is better" in report("experiments show new").inner_text("#metrics")
    tab = report("compare old new")
    assert tab.locator(".change .badge").first.inner_text().endswith("0.9997 → 2")
    assert tab.evaluate("document.documentElement.scrollHeight") < 12_000
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.locator("#contents").get_by_text(names[1]).click()
    heading = tab.locator(":target h2")
    assert heading.inner_text() == f"100 regressions in {names[1]} lower is better"
    assert 0 <= heading.bounding_box()["y"] < 100

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(PAIR)
    for rows in ("tr.whole", ".chips .group"):
        for name, row in zip(names, page.locator(rows).all(), strict=True):
            title, verdict = row.locator("> *").all()[:2]
            box = title.bounding_box()
            assert name in title.inner_text()
            assert verdict.bounding_box()["y"] < box["y"] + box["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_real_instrumentors_span_reads_as_a_conversation_to_its_end(page, model, request):
    OpenAIInstrumentor().instrument()
    request.addfinalizer(OpenAIInstrumentor().uninstrument)
    call = {"id": "c1", "type": "function", "function": {"name": "sky", "arguments": '{"at": 1}'}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    prompt = " ".join(f"Rule {n}." for n in range(3700))
    messages = [
        {"role": "system", "content": prompt},
        {"role": "user", "content": [{"type": "text", "text": "Where is this?"}, image]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    model.respond = lambda body: completion("Bergen")

    def ask(input):
        openai.OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages)

    page.goto(f"/runs/{only_run(run(numbers(1), ask)).id}")
    page.locator(".step > summary").last.click()
    system, *others = page.locator(".step[open] .turn .words").all_inner_texts()
    assert len(prompt) > 35_000 and system.endswith("Rule 3699.")
    assert others == [
        "Where is this?\n[image: image/png, 26 characters]",
        '→ sky({"at": 1})',
        '← sky({"at": 1})\nRain',
        "Bergen",
    ]
    follow(page, "Show this span in full")
    page.locator(".turn .fold summary").click()
    assert all(each in page.inner_text(".turn") for each in ("Rule 1900.", "Rule 3400."))


def test_every_span_of_a_long_trace_is_reached(page):
    def busy(input):
        for n in range(3, 606):
            trace.get_tracer("test").start_span(f"step {n}", attributes={"n": f"is {n}"}).end()

    page.goto(f"/runs/{only_run(run(numbers(1), busy)).id}")
    follow(page, "Next →")
    page.get_by_text("step 603").click()
    follow(page, "Show this span in full")
    assert "Span 603 of 605" in page.inner_text("#trace") and "is 603" in page.inner_text(".step")


def test_versions_show_a_return_and_a_column_without_a_role(page):
    def save(expected, source):
        rows = [{"id": "a", "q": "1 + 1", "a": expected, "source": source}]
        eb.create_dataset("sums", rows, input_keys=["q"], output_keys=["a"], metadata_keys=[])
        page.goto("/datasets/sums/versions")
        return page.inner_text("#changes h2") if page.locator("#changes").count() else None

    save("two", "book")
    assert save("three", "web") == "From v1 to v2: 1 changed"
    assert page.locator("ins").all_inner_texts() == ["three", "web"]
    assert save("two", "book") == "From v2 back to v1: 1 changed"
    assert page.locator("ins").all_inner_texts() == ["two", "book"]
    assert save("four", "book") == "From v1 to v3: 1 changed"


def test_lists_show_a_conversation_by_its_reply_and_a_failure_as_one(page):
    def chat(input):
        return [
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "content": 6 // input * "Oslo"},
        ]

    experiment = run([{"input": 6}, {"input": 0}], chat, experiment_name="chat")
    for each in experiment.runs.values():
        for name in ("ann", "bo"):
            eb.add_evaluation(each, "human", name == "ann", annotator=name)
    for address in ("runs", "people?name=human"):
        page.goto(f"/experiments/chat/{address}")
        replied, failed = page.locator("[data-name=output]").all_inner_texts()
        assert (replied, "ZeroDivisionError" in failed) == ("Oslo", True)


def test_variants_with_long_values_can_be_told_apart(page):
    models = [f"accounts/a-provider-of-models/models/llama-{size}" for size in ("8b", "70b")]
    dataset = eb.create_dataset("a dataset with a name that is too long for a phone", numbers(2))
    grid = {"model": models, "prompt": ["Be brief. " * 9 + "The end."]}
    scores = {"ok": lambda output: True}
    found = eb.sweep(dataset, lambda input, model, prompt: 1, scores, grid=grid, progress=False)
    page.goto(f"/datasets/{dataset.id}")
    page.get_by_role("link", name="2 variants").click()
    page.wait_for_url("**?q=*")
    for place in (".experiments tbody th", "[name=baseline] option", "[name=series] option"):
        assert len(set(page.locator(place).all_inner_texts())) == 2
    assert set(page.locator("[data-name=model]").all_inner_texts()) == {"…llama-8b", "…llama-70b"}
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/experiments/{found.experiments[0].id}")
    page.get_by_text("Parameters in full").click()
    assert page.get_by_text("The end.").is_visible()
    page.goto(f"/runs/{next(iter(found.experiments[0].runs))}")
    crumb = page.locator(".masthead a", has_text="Runs")
    assert crumb.evaluate("each => each.scrollWidth <= each.clientWidth")
