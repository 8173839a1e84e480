"""A dataset's history, its list of experiments, and its audit."""

import shlex

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import served
from support import correct, run

import evalbook as eb


def bot(input, wrong_below):
    number = int(input.split()[1])
    return -1 if number < wrong_below else 2 * number


@pytest.fixture
def url(home):
    examples = [{"id": f"<b>{n}", "input": f"问题 {n}", "expected": 2 * n} for n in range(60)]
    dataset = eb.create_dataset("doubles", examples)
    for count in (4, 5, 30, 31):
        run(dataset, bot, [correct], params={"wrong_below": count})
    with served(home / "store.db") as url:
        yield url


def test_the_history_leads_to_the_comparison_and_the_list_folds_a_sweep(browser, url):  # noqa: F811
    grid = {"wrong_below": [0, 1, 2]}
    eb.sweep("doubles", bot, [correct], grid=grid, name="tries", progress=False)
    found = eb.history("doubles", name="bot")
    eb.tag_experiment(found.baseline, "production")
    with visiting(browser, url, viewport={"width": 390, "height": 800}) as page:
        page.goto("/datasets/doubles")
        expect(page.locator("#history")).to_contain_text(f"Worse since {found.worse_since.id}")
        expect(page.locator("svg.history")).to_contain_text("@production")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        rows = page.locator("#experiments tbody tr")
        expect(rows).to_have_count(5)
        page.get_by_role("link", name="3 variants").click()
        expect(rows).to_have_count(3)
        page.get_by_label("Filter").fill("BOT wrong_below=3")
        page.keyboard.press("Enter")
        expect(rows).to_have_count(2)
        page.locator("svg.history a.worse circle").first.click()
        expect(page.locator(".verdict")).to_contain_text("Worse")
        assert found.worse_since.id in page.url
        page.goto("/datasets/doubles")
        page.get_by_label("Series").select_option("tries/wrong_below=1")
        page.get_by_role("button", name="Follow").click()
        expect(page.locator("#history")).to_contain_text("Inconclusive")


def test_suspects_are_decided_by_keyboard_in_one_version(browser, url, cli, home):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto("/datasets/doubles")
        page.get_by_role("link", name="Audit").click()
        expect(page.locator("fieldset")).to_have_count(5)
        page.wait_for_load_state()
        for key in "crke":
            page.keyboard.press(key)
        page.keyboard.type("seven")
        page.keyboard.press("Escape")
        page.keyboard.press("s")
        expect(page.locator("fieldset .refusal")).to_be_visible()
        page.locator("textarea").nth(3).fill("7")
        page.get_by_role("button", name="Save as one").click()
        expect(page.locator(".confirmation")).to_contain_text("v2: 2 corrected, 1 removed, 1 kept")
        expect(page.locator("fieldset")).to_have_count(1)
        command = shlex.split(
            page.inner_text("#rescore pre").replace("FILE.py:NAME", "ok.py:correct")
        )

    now = {each.id[3:]: each.output for each in eb.get_dataset("doubles")}
    assert [now.get(str(n)) for n in range(5)] == [-1, None, 4, 7, 8]
    (home / "ok.py").write_text("def correct(output, expected):\n    return output == expected\n")
    cli(*command[1:])
    assert eb.list_experiments()[0].summary().metrics["correct"].mean == pytest.approx(30 / 59)


def test_a_decision_on_an_example_that_has_changed_is_refused(browser, url):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto("/datasets/doubles/audit")
        eb.get_dataset("doubles").update_example("<b>0", output=1)
        for key in "rrs":
            page.keyboard.press(key)
        expect(page.locator("fieldset .refusal")).to_contain_text("Somebody changed")
    assert len(eb.get_dataset("doubles")) == 60
