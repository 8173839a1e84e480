"""In a browser: the runs' filter, pages that stay open, and labelling."""

import json
import re
from dataclasses import replace

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from scoring import fields, replayed
from servers import served
from support import completion, correct, double, numbers, run

import evalbook as eb
from evalbook.api.client import Client, store_of
from evalbook.evaluators import llm_judge

expect.set_options(timeout=30_000)


@pytest.fixture
def page(browser, home):  # noqa: F811
    with served(home / "store.db") as url, visiting(browser, url) as page:
        yield page


def click(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def labels(experiment, name):
    """In the order in which they were given."""
    rows = [each for each in experiment.evaluation_runs if each.evaluator_name == name]
    results = [each.result for each in sorted(rows, key=lambda each: each.start_time)]
    return [(each.score, each.label, each.explanation) for each in results]


def offered(page):
    """Each key, with what it stores."""
    buttons = page.locator("[name=choice]").all()
    return {
        each.get_attribute("data-key"): json.loads(each.get_attribute("value")) for each in buttons
    }


def judged(model, verdict, **options):
    reply = json.dumps({"explanation": "Fine.", "verdict": verdict})
    model.respond = lambda body: completion(reply, body["model"])
    judge = llm_judge("{output}", model="gpt-4o-mini", name="judge", **options)
    return run(numbers(4), double, [judge], experiment_name="it")


def forget_choices(experiment):
    """As the first release stored it."""
    store = store_of(Client())
    [record] = store.experiments(experiment.id)
    evaluators = {"judge": replace(record.evaluators["judge"], choices=None)}
    assert store.replace_experiment(replace(record, evaluators=evaluators), None)


def test_the_form_finds_a_later_evaluators_errors_and_next_run_keeps_to_them(page):
    whole = dict.fromkeys("abcde", 1)
    outputs = [whole, dict.fromkeys("abcd", 1)] * 3
    replayed(outputs, fields(*whole), name="it")
    page.goto("/experiments/it/runs")
    page.get_by_label("Status").select_option("Evaluator failed")
    click(page, "Show", "button")
    assert page.locator("#runs tbody th").all_inner_texts() == ["1", "3", "5"]
    expect(page.locator("#runs [data-name=e]").first).to_contain_text("error")
    with page.expect_navigation():
        page.locator("#runs tbody th a").first.click()
    for title in ("Run 4", "Run 6"):
        click(page, "Next run")
        assert page.inner_text("h1") == title
    assert page.get_by_role("link", name="Next run").count() == 0
    click(page, "Runs")
    assert page.inner_text("#runs h2") == "3 runs"


def test_open_pages_notice_a_resume(page):
    interrupt = [True]

    def task(input):
        if input == 2 and interrupt:
            raise KeyboardInterrupt
        return 2 * input

    run(numbers(6), double, [correct], experiment_name="old")
    with pytest.raises(KeyboardInterrupt):
        run(numbers(6), task, [correct], experiment_name="it", concurrency=1)
    listing, comparison = page.context.new_page(), page.context.new_page()
    page.goto("/experiments/it")
    listing.goto("/experiments/it/runs")
    comparison.goto("/compare?baseline=old&candidate=it")
    expect(page.locator("#status")).to_contain_text("interrupted")
    expect(comparison.get_by_text("out of date")).to_be_hidden()
    interrupt.clear()
    eb.resume_experiment("it", task, [correct], allow_changed=True, progress=False)
    expect(page.locator("#status")).to_contain_text("completed")
    expect(page.locator("#metrics")).to_contain_text("6 / 6")
    expect(listing.locator("#runs h2")).to_have_text("6 runs")
    expect(comparison.get_by_text("out of date")).to_be_visible()
    expect(page.get_by_text("out of date")).to_be_hidden()


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "released"])
def test_every_grade_is_offered_on_its_own_digit(page, model, is_old):
    experiment = judged(model, "5", scale=(1, 5))
    if is_old:
        forget_choices(experiment)
    page.goto("/experiments/it/labels")
    assert offered(page) == {str(n): [n, str(n)] for n in range(1, 6)}
    for key in "135":
        press(page, key)
    assert labels(experiment, "judge_human") == [(1, "1", None), (3, "3", None), (5, "5", None)]
    assert eb.agreement(experiment, "judge", "judge_human").accuracy == pytest.approx(1 / 3)


def test_choices_that_the_judge_never_gave_are_offered(page, model):
    def keys(verdict, is_old=False, **options):
        experiment = judged(model, verdict, **options)
        if is_old:
            forget_choices(experiment)
        page.goto("/experiments/it/labels")
        return {key: label or score for key, (score, label) in offered(page).items()}

    shares = {"wrong": 0, "partly": 0.5, "right": 1}
    assert keys("right", choices=shares) == {"1": "right", "2": "partly", "3": "wrong"}
    stars = {"poor": 1, "fair": 2, "good": 3}
    assert keys("good", choices=stars) == {"1": "poor", "2": "fair", "3": "good"}
    assert keys("good", True, choices=stars) == {"1": 1, "2": 2, "3": "good"}
    assert keys("9", scale=(0, 10)) == {str(n): str(n) for n in range(10)} | {"a": "10"}
    assert keys("90", scale=(0, 100)) == {}
    page.get_by_label("Your score").fill("7")
    press(page, "Enter")
    assert labels(eb.get_experiment("it"), "judge_human") == [(7, "7", None)]


@pytest.mark.parametrize("count", [1, 2], ids=["tap", "click"])
def test_a_double_click_labels_one_run(page, count):
    experiment = replayed([True] * 4, name="it")
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.goto("/experiments/it/labels")
    box = page.get_by_role("button", name="False").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    with page.expect_navigation():
        page.mouse.down()
        page.mouse.up()
    if count == 2:  # The system may allow a slow double click, and then counts it.
        page.clock.run_for(700)
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)
    page.clock.run_for(700)
    expect(page.locator("h2")).to_have_text("Sample 2 of 4")
    click(page, "True", "button")
    assert labels(experiment, "score_human") == [(0, "False", None), (1, "True", None)]


def test_a_note_is_kept_as_it_was_typed_however_the_run_is_left(page):
    experiment = replayed(["formal", "casual", "formal"], name="it")
    note, text = page.get_by_label("Note"), "\nzwei\n<Zeilen> 二行"
    page.goto("/experiments/it/labels")
    note.fill(text)
    for _ in range(2):
        click(page, "formal", "button")
        click(page, "Previous")
        assert note.input_value() == text
    assert labels(experiment, "score_human") == [(None, "formal", text)]

    note.fill("by another label")
    page.get_by_label("Another label").fill("rude")
    press(page, "Enter")
    note.fill("by Next")
    click(page, "Next")
    expect(page.locator("h2")).to_have_text("Sample 3 of 3")
    assert labels(experiment, "score_human") == [
        (None, "rude", "by another label"),
        (None, None, "by Next"),
    ]
    press(page, "ArrowLeft")
    assert (note.input_value(), page.locator("aside .figure").first.inner_text()) == (
        "by Next",
        "1",
    )
    press(page, "ArrowLeft")
    note.fill("by a tab")
    click(page, "Overview")
    assert page.url.endswith(experiment.id)
    assert labels(experiment, "score_human")[-1] == (None, "rude", "by a tab")


def test_labels_go_to_the_metric_that_the_page_names(page):
    experiment = run(numbers(3), double, experiment_name="it")
    page.goto("/experiments/it/labels")
    eb.evaluate_experiment(experiment, {"ok": correct}, progress=False)
    run(numbers(3), double, experiment_name="it")
    for key in "12":
        assert page.inner_text("aside code") == "human"
        press(page, key)
    assert labels(experiment, "human") == [(1, "True", None), (0, "False", None)]
    assert labels(experiment, "ok_human") == []
    click(page, re.compile("^ok$"))
    assert page.inner_text("aside code") == "ok_human"
