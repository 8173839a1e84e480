"""The ranking's page and report, in a real browser."""

import re

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import served

import evalbook as eb
from evalbook.rows.results import Batch
from evalbook.store.protocol import RunQuery

MARKUP = "<img src=x onerror=alert(1)>"


def answer(input, size, prompt):
    return input["n"] * 37 % 100 < size + len(prompt)


def swept(**options):
    examples = [
        {"input": {"n": n, "text": f"第{n}問 {MARKUP} " * 9}, "metadata": {"odd": n % 2 == 1}}
        for n in range(100)
    ]
    grid = {"size": [20, 70, 60], "prompt": {MARKUP: "", "長い": "x" * 8}}
    right = {"right": lambda output: output}
    found = eb.sweep(examples, answer, right, grid=grid, name="s", progress=False, **options)
    for each in found.experiments:  # The middle size is the dearest.
        store, cost = each._stored()[0], {20: 0.001, 70: 0.01, 60: 0.1}[each.params["size"]]
        runs = [run._replace(model_calls=1, cost=cost) for run in store.runs(RunQuery(each.id))]
        store.write([Batch(each.id, runs=runs)])
    return found


@pytest.mark.parametrize("width", [1280, 390])
def test_from_the_dataset_to_the_ranking_and_on_to_a_comparison(browser, home, width):  # noqa: F811
    found = swept()
    size = {"viewport": {"width": width, "height": 800}}
    with served(str(home / "store.db")) as url, visiting(browser, url, **size) as page:
        page.goto(f"/datasets/{found.experiments[0].dataset_id}")
        page.get_by_role("link", name="variants").click()
        expect(page.locator("tbody tr").first).to_contain_text("$10.00")
        expect(page.locator("td[data-name=prompt]").first).to_have_text("長い")
        page.get_by_role("link", name="the sweep s").click()
        expect(page.locator("h1")).to_contain_text("Pick size=70,prompt=長い")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator(".on-frontier text").all_text_contents() == ["5", "1"]
        expect(page.locator("#effects")).to_contain_text("+0.500")
        expect(page.locator("#examples h2")).to_have_text("They disagree on 58 of 100 examples")
        page.get_by_role("link", name="All", exact=True).click()
        expect(page.locator(".paging")).to_contain_text("of 100 examples")
        page.get_by_role("link", name="odd", exact=True).click()
        expect(page.locator("#slices tbody tr")).to_have_count(2)
        page.get_by_label("Candidate").select_option(label="size=20,prompt=長い")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator(".settings")).to_have_text("Changed: size from 70 to 20.")


def test_the_report_of_a_race(browser, cli, home):  # noqa: F811
    swept(race=True)
    cli("rank", "s", "--html", "ranking.html")
    with visiting(browser) as page:
        page.goto((home / "ranking.html").as_uri())
        expect(page.locator("#dropped")).to_contain_text(f"size=20,prompt={MARKUP}")
        expect(page.locator("main a, img")).to_have_count(0)
    assert "Dropped by the race" in eb.rank("s")._repr_html_()


def test_a_margin_names_the_cheapest_and_every_figure_has_its_unit(browser, home):  # noqa: F811
    swept()
    with served(str(home / "store.db")) as url, visiting(browser, url) as page:
        page.goto("/rank?sweep=s&by=odd")
        expect(page.get_by_text("The sweep s, of 6 variants")).to_be_visible()
        expect(page.locator("#entries thead th")).to_contain_text(["size", "prompt", "Rank"])
        expect(page.locator("[data-name='cost a run']").first).to_have_text("$0.010")
        for margin, cheapest in (("0", "size=70,prompt=長い"), ("0.9", "size=20")):
            page.get_by_label("Margin").fill(margin)
            page.get_by_role("button", name="Name the cheapest").click()
            expect(page.locator(".verdict p")).to_contain_text(f"every other is {cheapest}")
        page.get_by_role("link", name="task_latency").click()
        expect(page.locator("#entries tbody tr").first).to_contain_text(re.compile(r"\[\S+ .?s, "))
        expect(page.locator("#entries .axis text").first).to_contain_text("s")
        page.get_by_role("link", name="Compare with the first").first.click()
        expect(page.get_by_role("link", name="odd", exact=True)).to_have_attribute(
            "aria-current", "page"
        )
