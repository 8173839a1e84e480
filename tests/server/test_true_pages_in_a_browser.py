"""Links keep their question, an open page stays true, and tables sort."""

import re
import threading
from contextlib import contextmanager

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from scoring import fields, replayed
from sending import request, said, saved, span, used
from servers import served
from support import correct, double, numbers, run, wait_until

import evalbook as eb
from evalbook import words

SOON = {"timeout": 30_000}


@pytest.fixture
def page(browser, home):  # noqa: F811
    with served(home / "store.db") as url, visiting(browser, url) as page:
        yield page


@contextmanager
def paused(dataset, after, name):
    """An experiment that is right from `after` on, and waits there until the block ends."""
    go_on = threading.Event()

    def task(input):
        if input < after:
            return -1
        go_on.wait(120)
        return double(input)

    options = {"experiment_name": name, "concurrency": 1}
    thread = threading.Thread(target=run, args=(dataset, task, [correct]), kwargs=options)
    thread.start()
    try:
        wait_until(lambda: any(each.name == name for each in eb.list_experiments()))
        wait_until(lambda: eb.get_experiment(name).summary().runs == after)
        yield
    finally:
        go_on.set()
        thread.join()


def test_the_way_back_from_a_finding_gives_the_same_verdict(page):
    team = {"metadata": lambda n: {"team": "small" if n < 20 else "large"}}
    replayed([int(n < 20 or n > 150) for n in range(200)], name="old", **team)
    replayed([int(n >= 20) for n in range(200)], name="new", **team)
    page.goto("/compare?baseline=old&candidate=new")
    expect(page.locator("h1")).to_contain_text("Better")
    page.get_by_role("link", name="team", exact=True).click()
    expect(page.locator("h1")).to_contain_text("Worse")
    page.locator(".finding summary").first.click()
    page.get_by_role("link", name=re.compile(r"All \d+ examples")).first.click()
    page.get_by_role("link", name="All findings").click()
    expect(page.locator("h1")).to_contain_text("Worse")


def test_a_live_ranking_keeps_each_score_under_its_experiment(page):
    dataset = eb.create_dataset("d", numbers(12))
    run(dataset, lambda input: double(input) if input < 2 else -1, [correct], experiment_name="a")
    with paused(dataset, 2, "b"):
        page.goto("/rank?of=a,b")
        expect(page.locator("#entries tbody th")).to_have_text(["1 a", "2 b"])
        page.get_by_label("Baseline").select_option(label="b")
    expect(page.locator("#entries tbody th")).to_have_text(["1 b", "2 a"], **SOON)
    expect(page.locator("#examples h2")).to_contain_text("12 of 12", **SOON)
    expect(page.locator(".heat [title]").first).to_have_attribute("title", "b")
    expect(page.locator(".heat tbody tr").first.locator("td")).to_have_text(["0", "1"])
    expect(page.get_by_label("Baseline")).to_have_value(eb.get_experiment("b").id)


def test_an_overview_loses_a_tag_that_has_moved(page):
    old, new = (replayed([1, 0], name=name) for name in ("old", "new"))
    eb.tag_experiment(old, "production")
    page.goto("/experiments/old")
    expect(page.locator(".title")).to_contain_text("@production")
    eb.tag_experiment(new, "production")
    expect(page.locator(".title")).not_to_contain_text("@production", **SOON)


def test_an_overview_shows_progress_only_while_the_server_answers(browser, home):  # noqa: F811
    page = browser.new_page()  # Its console tells of each refused connection.
    with paused(eb.create_dataset("d", numbers(5)), 2, "it"):
        with served(home / "store.db") as url:
            page.goto(f"{url}/experiments/it")
            assert page.get_by_role("progressbar").evaluate("it => it.position") == 0.4
            expect(page.locator("#status .running")).to_be_visible()
        expect(page.get_by_role("status")).to_contain_text("does not answer", **SOON)
        expect(page.locator("#status .running")).to_be_hidden()
        expect(page.get_by_role("progressbar")).to_be_hidden()
    page.route("**/state?*", lambda it: it.fulfill(body=state))
    state = page.locator("main").get_attribute("data-state")
    expect(page.get_by_role("status")).to_be_hidden(**SOON)
    page.close()


def test_an_interrupted_experiment_says_how_to_resume(page):
    def task(input):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(numbers(3), task, experiment_name="it")
    page.goto("/experiments/it")
    call = f'resume_experiment("{eb.get_experiment("it").id}", task, evaluators)'
    expect(page.locator("#progress")).to_contain_text(call)


def test_headings_sort_and_previous_walks_back(page, cli):
    def order(heading):
        with page.expect_navigation():
            page.locator("thead").get_by_role("link", name=heading, exact=True).click()
        return page.locator("tbody th a").all_text_contents()

    for name, scores in (("mid", (2, 1, 3)), ("top", (9, 9, 9)), ("low", (0, 0, 0))):
        it = replayed([{"a": n, "b": b} for n, b in enumerate(scores)], fields("a", "b"), name=name)
    page.goto(f"/datasets/{it.dataset_id}")
    assert (order("b"), order("b")) == (["top", "mid", "low"], ["low", "mid", "top"])

    page.goto("/experiments/mid/runs?metric=a&max=1")
    assert order("b") == ["1", "0"]
    page.goto("/experiments/mid/runs")
    assert (order("b"), order("b")) == (["1", "0", "2"], ["2", "0", "1"])
    expect(page.locator("[aria-sort=descending]")).to_have_text("b")
    page.locator("tbody th a").last.click()
    for heading in ("Run 1", "Run 3"):
        page.get_by_role("link", name="Previous run").click()
        expect(page.locator("h1")).to_have_text(heading)
    expect(page.get_by_role("link", name="Previous run")).to_have_count(0)

    spans = [span(n, 1, None, said(f"q{n}") | used(10**n, 0), at=-n) for n in (5, 6)]
    cli("traces", "import", saved(request(*spans), request(span(9), project="a")))
    page.goto("/traces?project=shop")
    assert order("Cost") == ["q6", "q5"]
    expect(page.locator("tbody td:last-child")).to_have_text(["$0.150", "$0.015"])
    page.goto("/projects")
    assert order("Traces") == ["shop", "a"]


@pytest.mark.parametrize(
    ("column", "shown"),
    [
        ([0.1, 0.03, 0], ["$0.10", "$0.03", "$0.00"]),
        ([0.000123, 0.0021, None], ["$0.00012", "$0.00210", "cost unknown"]),
        ([1234.5, 0.456], ["$1,234.50", "$0.46"]),
        ([1e-9, 1], ["$0.000000", "$1.000000"]),
    ],
)
def test_a_column_of_costs_has_even_decimals(column, shown):
    assert [words.dollars(each, column) for each in column] == shown
