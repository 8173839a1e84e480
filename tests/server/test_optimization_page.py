"""An optimisation's entry, page and report, in a real browser."""

from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from searching import PROMPT, optimize
from servers import served

MARKUP = "<img src=x onerror=alert(1)> 答案"


def test_from_the_one_entry_to_each_candidates_difference(browser, home):  # noqa: F811
    found = optimize(params={"prompt": f"{PROMPT} {MARKUP}"}, name=MARKUP)
    with served(str(home / "store.db")) as url, visiting(browser, url) as page:
        page.goto("/")
        page.locator("tbody a").first.click()
        expect(page.locator("#experiments tbody tr")).to_have_count(1)
        page.locator("#experiments").get_by_role("link", name=MARKUP).click()
        expect(page.locator("h1")).to_contain_text("Better: the rewrite beats the original")
        expect(page.locator("h1 strong")).to_have_text("Better:")
        expect(page.locator("#search circle")).to_have_count(len(found.candidates))
        page.locator("#candidates summary").nth(1).click()
        added = found.candidates[2].params["prompt"].splitlines()[-1]
        expect(page.locator("#candidates details[open] ins")).to_contain_text(added)
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.locator("#candidates details[open]").get_by_role("link", name="Its runs").click()
        page.get_by_role("link", name="Its optimisation").click()
        page.get_by_role("link", name="Check this verdict").click()
        expect(page.locator("h1")).to_contain_text("Check this verdict")
        page.go_back()
        page.get_by_role("link", name="one by one").click()
        expect(page.locator("h1")).to_contain_text("on 40 examples")
