import re
import threading

import pytest
from browsing import browser, visiting  # noqa: F401
from opentelemetry import trace
from playwright.sync_api import expect
from scoring import replayed
from servers import served
from support import correct, double, numbers, run, wait_until

import evalbook as eb
from evalbook.demo.experiments import run_demo

expect.set_options(timeout=30_000)


@pytest.fixture
def url(home):
    with served(home / "store.db") as url:
        yield url


@pytest.fixture
def page(browser, url):  # noqa: F811
    with visiting(browser, url) as page:
        yield page


@pytest.fixture
def file_page(browser):  # noqa: F811
    with visiting(browser) as page:
        yield page


def follow(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_from_the_list_of_datasets_to_a_regressions_trace(page):
    page.goto("/")
    expect(page.locator("main")).to_contain_text("evalbook demo")
    old, new = run_demo(None)
    page.reload()
    follow(page, "demo-support")
    expect(page.locator("main")).to_contain_text("demo-old")
    follow(page, "Compare", "button")
    expect(page.locator("h1")).to_contain_text("Better: demo-new beats demo-old")

    follow(page, "team")
    comparison = eb.compare(old, new, by="team")
    assert page.inner_text("h1") == comparison.to_dict()["headline"]
    assert page.locator(".plot circle").count() == 5
    regressions = comparison.slices["returns"].regressions("correct")
    expect(page.locator("#changes h2")).to_contain_text(f"{len(regressions)} regressions")
    follow(page, "Next")
    change, card = regressions[20], page.locator(".change").first
    assert card.locator("del").inner_text() == change.baseline_output
    assert card.locator("ins").inner_text() == change.candidate_output

    follow(page, "Candidate run and trace")
    assert page.url.endswith(f"/runs/{change.candidate_run_id}")
    steps = page.locator(".step summary b").all_inner_texts()
    assert steps == ["Run", "Task: most_stems", "Evaluation: correct"]
    page.locator(".step > summary").nth(1).press("Enter")
    expect(page.locator(".step[open]")).to_contain_text(change.example.input, use_inner_text=True)


def test_runs_are_searched_and_filtered_through_the_form(page):
    replayed([1, 0, "crash", 0.5, "unreadable"], name="mixed")
    page.goto("/experiments/mixed")
    follow(page, "ValueError")
    assert page.locator("#runs tbody th").all_inner_texts() == ["4"]
    follow(page, "Clear the filters")
    page.get_by_label("Score to").fill("0.5")
    page.get_by_label("Order").select_option("Highest score")
    follow(page, "Show", "button")
    assert page.locator("#runs tbody th").all_inner_texts() == ["3", "1"]
    follow(page, "Clear the filters")
    page.keyboard.press("/")
    page.keyboard.type("CRASHED")
    press(page, "Enter")
    assert page.locator("#runs tbody th").all_inner_texts() == ["2"]


def test_labelling_by_keyboard_stores_peoples_labels_and_shows_the_agreement(page):
    def judge(output):
        return (1, "right", "secret reason") if output < 16 else (0, "wrong", "secret reason")

    experiment = run(numbers(12), double, [judge])
    page.goto(f"/experiments/{experiment.id}")
    follow(page, "Label")
    said = {}
    for _ in range(8):
        assert "secret reason" not in page.content()
        number = int(page.locator(".sample .words").first.inner_text())
        said[str(number)] = "right" if number % 3 else "wrong"
        press(page, "1" if number % 3 else "2")

    def stored():
        rows = ((each, each.evaluations.get("judge_human")) for each in experiment.runs.values())
        return {each.dataset_example_id: row for each, row in rows if row and row.result.label}

    assert {key: row.result.label for key, row in stored().items()} == said
    assert {row.kind for row in stored().values()} == {"HUMAN"}
    found = eb.agreement(experiment, "judge", "judge_human")
    figures = ["8", f"{found.accuracy:.0%}", "0.667", f"{found.corrected_mean:.3f}"]
    assert page.locator("aside .figure").all_inner_texts() == figures

    press(page, "ArrowLeft")
    expect(page.locator("[aria-pressed=true]")).to_contain_text(said[str(number)])
    press(page, "u")
    assert str(number) not in stored()
    page.get_by_label("Note").press_sequentially("1 is typed")
    page.keyboard.press("Escape")
    press(page, "2")
    assert stored()[str(number)].result.explanation == "1 is typed"
    page.goto(f"/experiments/{experiment.id}/labels")
    expect(page.locator("h2")).to_have_text("Sample 9 of 12")


def test_an_experiments_page_updates_while_it_runs(page):
    go_on = threading.Event()

    def slow(input):
        return 2 * input if input < 2 or go_on.wait(60) else None

    runner = threading.Thread(target=run, args=(numbers(5), slow, [correct]))
    runner.start()
    try:
        wait_until(lambda: [len(each.runs) for each in eb.list_experiments()] == [2])
        page.goto("/experiments/slow")
        expect(page.locator("#status")).to_contain_text("running")
        expect(page.locator("#tiles")).to_contain_text("3 to go")
    finally:
        go_on.set()
        runner.join()
    expect(page.locator("#status")).to_contain_text("completed")
    expect(page.locator("#metrics")).to_contain_text("5 / 5")


def markup(field):
    return f"\"'><x-{field}>"


def experiments_full_of_markup():
    def examples(edit):
        chat = [{"role": markup("role"), "content": markup("content")}]
        return [
            eb.Example(
                id=markup("id") + str(n),
                input={markup("key"): f"{markup('input')}{n}", "messages": chat},
                output=markup("expected") + edit * (n == 0),
                metadata={markup("by"): markup("slice") + str(n % 2)},
                splits=[markup("split")],
            )
            for n in range(4)
        ]

    def score(output, example):
        if example.id.endswith("2"):
            raise ValueError(markup("verdict"))
        label, notes = markup("label") + output[-1], {"note": markup("note")}
        return eb.EvaluationResult(int(output[-1]), label, markup("why"), notes)

    def system(digit):
        def task(example):
            attributes = {markup("attribute"): markup("value")}
            with trace.get_tracer("test").start_as_current_span(markup("span")) as span:
                span.add_event(markup("event"), attributes)
                span.set_attributes(attributes)
            if example.id.endswith("3"):
                raise RuntimeError(markup("error"))
            return f"{markup('output')} {digit if example.id.endswith('0') else 1}"

        return task

    for edit in ("", "!"):
        dataset = eb.create_dataset(markup("dataset"), examples(edit), description=markup("about"))
    options = {
        "experiment_description": markup("description"),
        "experiment_metadata": {markup("setting"): markup("set")},
    }
    evaluators = {markup("metric"): score}
    return dataset, *(
        run(dataset, system(n), evaluators, experiment_name=markup("name") + str(n), **options)
        for n in (1, 0)
    )


def test_markup_in_every_field_stays_text_and_fits_a_phone(page, file_page, cli, home):
    dataset, old, new = experiments_full_of_markup()
    by, runs = markup("by"), list(new.runs)
    eb.add_evaluation(runs[0], markup("metric") + "_human", (1, markup("label") + "1"))
    cli("compare", old.id, new.id, "--by", by, "--html", "comparison.html")
    cli("experiments", "show", new.id, "--html", "experiment.html")
    cell = eb.compare(old, new, by=by)._repr_html_() + new.summary(by)._repr_html_()
    (home / "notebook.html").write_text(f"<!doctype html><meta charset=utf-8>{cell}")
    paths = [
        "/",
        *(f"/datasets/{dataset.id}{tail}" for tail in ("", "/examples", "/versions")),
        f"/datasets/{dataset.id}/examples?id={markup('id')}0",
        f"/datasets/{dataset.id}/examples?q={markup('query')}",
        *(f"/experiments/{new.id}{tail}" for tail in (f"?by={by}", "/runs", "/labels")),
        f"/experiments/{new.id}/runs?q={markup('query')}&error={by}&label={by}",
        *(f"/runs/{each}" for each in runs),
        f"/compare?baseline={old.id}&candidate={new.id}&by={by}",
    ]
    files = [each.as_uri() for each in sorted(home.glob("*.html"))]
    seen = set()
    for tab, address in [(page, each) for each in paths] + [(file_page, each) for each in files]:
        tab.set_viewport_size({"width": 360, "height": 700})
        assert tab.goto(address).ok, address
        tags = tab.evaluate("[...document.querySelectorAll('*')].map(each => each.localName)")
        assert [tag for tag in tags if tag.startswith("x-")] == [], address
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360, address
        seen |= set(re.findall(r"<x-(\w+)>", tab.text_content("body")))
    assert seen >= {
        *("dataset", "about", "id", "key", "input", "role", "content", "expected", "by", "slice"),
        *("split", "name", "description", "setting", "set", "output", "error", "metric", "label"),
        *("why", "note", "verdict", "span", "attribute", "value", "event"),
    }


def test_a_report_is_styled_in_both_schemes_and_a_notebook_keeps_its_own(file_page, cli, home):
    def background(selector):
        return file_page.locator(selector).evaluate("it => getComputedStyle(it).backgroundColor")

    old, new = run_demo(None)
    cli("compare", old.id, new.id, "--html", "report.html")
    file_page.goto((home / "report.html").as_uri())
    light = background("body")
    file_page.emulate_media(color_scheme="dark")
    assert len({light, background("body"), "rgba(0, 0, 0, 0)"}) == 3
    (home / "cell.html").write_text(f"<pre id=other></pre>{eb.compare(old, new)._repr_html_()}")
    file_page.goto((home / "cell.html").as_uri())
    assert background("#other") == "rgba(0, 0, 0, 0)" != background(".verdict")


def test_the_key_is_asked_for_once(browser, home):  # noqa: F811
    experiment = run(numbers(2), double, [correct], experiment_name="private")
    with (
        served(home / "store.db", "sesame") as url,
        visiting(browser, url, expected_errors=1) as page,  # The wrong key's 403.
    ):
        page.goto("/experiments/private/labels?at=2")
        page.get_by_label("API key").fill("wrong")
        press(page, "Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not the key.")
        page.get_by_label("API key").fill("sesame")
        press(page, "Enter")
        expect(page.locator("h2")).to_have_text("Sample 2 of 2")
        press(page, "1")
        page.goto("/")
        expect(page.locator("h1")).to_have_text("Datasets")
    assert experiment.summary().metrics["correct_human"].scored == 1
