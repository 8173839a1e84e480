"""From a finding on a page to its examples, and to a split."""

import httpx
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import served
from support import correct, run

import evalbook as eb
from evalbook.analysis import explanation
from evalbook.evaluators import classification

PAIR = "/compare?baseline=old&candidate=new"
TEAMS = ["<i>退款</i>", "b", "c"]


@pytest.fixture
def url(home):
    rows = [{"id": n, "input": n, "expected": TEAMS[n % 3]} for n in range(180)]
    dataset, f1 = eb.create_dataset("tickets", rows), classification(score="f1", name="f1")
    for name, task in (("old", lambda n: TEAMS[n % 3]), ("new", lambda n: TEAMS[n % 3 or 1])):
        run(dataset, task, [correct], summary_evaluators=f1, experiment_name=name)
    with served(home / "store.db") as url:
        yield url


def test_a_finding_opens_its_examples_and_is_saved_as_a_split(browser, url):  # noqa: F811
    with visiting(browser, url, viewport={"width": 390, "height": 800}) as page:
        for address in ("/experiments/new", PAIR):
            page.goto(address)
            first = page.locator(".finding").first
            expect(first).to_contain_text('expected is "<i>退款</i>" On these 60 examples')
            first.locator("summary").click()
            assert first.locator("tbody tr:visible").count() == 3
            assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.get_by_role("link", name="All 60 examples").first.click()
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tbody tr")).to_have_count(10)
        page.get_by_label("The split's name").fill("返金")
        page.get_by_role("button", name="Save as a split").click()
        expect(page.locator("main [role=status]")).to_contain_text("now in the split 返金")
        assert [e.input for e in eb.get_dataset("tickets", splits=["返金"])] == [*range(0, 180, 3)]

        page.get_by_role("link", name="All findings").click()
        page.get_by_role("link", name="f1", exact=True).click()
        expect(page.locator(".matrix .worse")).to_have_text(["60 to 0", "0 to 60"])


@pytest.mark.slow
def test_reports_hold_the_findings(url, cli, home):
    for command in ("compare old new", "experiments show new"):
        cli(*command.split(), "--html", "report.html")
        report = (home / "report.html").read_text()
        assert "The worst 20 of 60 are shown" in report
        assert "<i>" not in report and "<form" not in report


@pytest.mark.slow
def test_a_sample_is_not_saved_and_a_stale_finding_is_not_found(url, monkeypatch):
    monkeypatch.setattr(explanation, "_QUICK_EXAMPLES", 90)
    sampled, whole = (httpx.get(url + PAIR + more).text for more in ("", "&search=all"))
    assert "Search all 180 examples" in sampled and "Save as a split" not in sampled
    assert "On these 60 examples" in whole and "Save as a split" in whole
    stale = httpx.post(f"{url}/findings?experiment=new&of=0", data={"name": "x"})
    assert (stale.status_code, len(eb.get_dataset("tickets").versions())) == (404, 1)
