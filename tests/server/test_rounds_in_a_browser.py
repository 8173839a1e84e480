"""Checking a verdict: a round of pairs, labelled blind."""

import httpx
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import served
from support import run

import evalbook as eb

PAIR = "baseline=old&candidate=new"


def good(output):
    """An apology fools it."""
    return "right" in output or "sorry" in output, None, "It reads well."


@pytest.fixture
def url(home):
    examples = [{"id": n, "input": f"<i>问题</i> {n}"} for n in range(120)]

    def old(input):
        return "That is right." if int(input.split()[1]) < 90 else "No."

    def new(input):
        if (number := int(input.split()[1])) == 0:
            raise TimeoutError
        return "It is right." if number < 20 else "I am so <b>sorry</b>. " * 40

    run(examples, old, [good], experiment_name="old")
    run(examples, new, [good], experiment_name="new")
    with served(home / "store.db") as url:
        yield url


def test_a_round_labelled_by_keyboard_gives_the_librarys_figures(browser, url):  # noqa: F811
    chosen = {each.id for pair in eb.compare("old", "new").to_label(30) for each in pair}
    with visiting(browser, url, viewport={"width": 390, "height": 800}) as page:
        page.goto(f"/compare?{PAIR}")
        page.get_by_role("link", name="Check this verdict").click()
        page.get_by_label("Pairs").select_option("30")
        page.get_by_role("button", name="Start the round").click()
        firsts = set()
        for left in range(30, 0, -1):
            expect(page.locator(".heading")).to_contain_text(f"{left} pair")
            page.wait_for_load_state()
            assert not {"old", "new", "reads"} & set(page.inner_text(".round").split())
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            outputs = page.locator("fieldset:has([type=radio])").all_inner_texts()
            firsts.add("sorry" in outputs[0])
            for output in outputs:
                page.keyboard.press("1" if "right" in output else "2")
        assert firsts == {True, False}
        page.get_by_role("link", name="See the verdict").click()

        found = eb.compare("old", "new")
        labels = found.metrics["good"].labels
        assert (found.verdict, labels.evaluators_verdict, labels.n) == ("worse", "better", 30)
        expect(page.locator("main")).to_contain_text(found.to_dict()["headline"].split(": ", 1)[1])
        given = [e for name in ("old", "new") for e in eb.get_experiment(name).evaluation_runs]
        assert {each.run_id for each in given if each.evaluator_name == "good_human"} <= chosen

        mistakes = eb.agreement("new", "good", "good_human").mistakes
        page.goto("/experiments/new/people")
        expect(page.locator("#mistakes tbody tr")).to_have_count(len(mistakes))
        expect(page.locator("#mistakes tbody tr").first).to_contain_text("It reads well.")


@pytest.mark.slow
@pytest.mark.parametrize("cells", ["120", "x", "٣", "-1"])
def test_a_round_of_other_runs_is_refused(url, cells):
    answer = httpx.get(f"{url}/compare/labels?{PAIR}&round={cells}")
    assert (answer.status_code, "Start a new one" in answer.text) == (400, True)


@pytest.mark.slow
def test_a_pair_is_stored_whole_or_not_at_all(url):
    form = {"pair": "5", "value.a": "1", "value.b": "many"}
    assert httpx.post(f"{url}/compare/labels?{PAIR}&round=5", data=form).status_code == 400
    for name in ("old", "new"):
        assert {each.evaluator_name for each in eb.get_experiment(name).evaluation_runs} == {"good"}
