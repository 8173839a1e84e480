"""A project's page, from a bad day to a dataset of whole conversations."""

import httpx
import numpy as np
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from sending import rating, turn, used
from servers import make_key, postgres, served  # noqa: F401

import evalbook as eb
from evalbook.stats.means import mean_interval
from evalbook.words import number

DAY = 86_400
HOSTILE = "<img src=x onerror=alert(1)> 退货"


def solved(output):
    return output == "Done."


@pytest.fixture
def shop(send):
    """Eight days of 20 sessions. From the fifth, a release leaves three in four unsolved."""
    for release, days in (("1.4", range(4)), ("1.5<b>", range(4, 8))):
        spans = []
        for day, place in np.ndindex(8, 20):
            n, at, is_bad = 40 * day + 2 * place + 1, day * DAY + 60 * place, day > 3 and place % 4
            if day in days:
                rated = [rating("thumbs", float(not is_bad))] * (place % 3 == 0)
                ending = {"error": "Timeout"} if place == 0 else {"events": rated}
                spans += [
                    turn(
                        n,
                        f"s{n}",
                        f"{HOSTILE} {n}",
                        "Shall I?",
                        used(900, 50),
                        at=at,
                        seconds=1 + place / 9,
                    ),
                    turn(
                        n + 1,
                        f"s{n}",
                        "Yes please.",
                        "I cannot." if is_bad else "Done.",
                        at=at + 9,
                        **ending,
                    ),
                ]
        send(*spans, resource={"service.version": release})
    eb.evaluate_traces(eb.get_sessions("shop"), [solved], progress=False)


@pytest.fixture
def url(home, shop):
    with served(home / "store.db") as url:
        yield url


def test_from_a_bad_day_to_a_dataset_of_conversations(browser, url):  # noqa: F811
    with visiting(browser, url) as page:
        page.goto("/projects")
        page.get_by_role("link", name="shop").click()
        titles = ["Sessions", "solved", "thumbs", "Failed requests", "Mean latency"]
        expect(page.locator(".days h3")).to_have_text([*titles, "Cost of a session"])
        chart = page.get_by_role("group", name="solved by day")
        expect(chart.locator(".release")).to_have_count(2)
        expect(chart).to_contain_text("1.5<b>")
        low, high = map(number, mean_interval(np.array([1.0] * 4 + [0.0] * 15)))
        chart.get_by_role(
            "link", name=f"2026-03-06: 0.211 ({low} to {high}) in 19 sessions"
        ).click()

        expect(page.locator("h2")).to_have_text("Sessions of 2026-03-06, the worst first")
        expect(page.locator("[data-name=reply]")).to_have_text(["I cannot."] * 15 + ["Done."] * 4)
        for ticked, said in ((2, "Added 2 conversations to bad."), (3, "It had 2 already.")):
            for at in range(ticked):
                page.get_by_role("checkbox").nth(at).check()
            page.get_by_label("Dataset, new or existing").fill("bad")
            page.get_by_role("button", name="Add the ticked conversations").click()
            expect(page.locator(".confirmation")).to_contain_text(said)

        page.get_by_role("link", name=HOSTILE).first.click()
        expect(page.locator(".scores")).to_contain_text("solved")
        for note, following in (("On the session.", "Open the trace"), ("On the trace.", None)):
            page.get_by_label("Your verdict").select_option("Bad")
            page.get_by_label("Note").fill(note)
            page.get_by_role("button", name="Save the label").click()
            expect(page.locator(".scores")).to_contain_text(note)
            if following:
                page.get_by_role("link", name=following).last.click()
        page.get_by_label("Dataset, new or existing").fill("turns")
        page.get_by_role("button", name="Add to dataset").click()
        expect(page.locator("#keep")).to_contain_text("an example of turns")

    [labelled] = eb.get_sessions("shop", scores={"human": "bad"})
    assert labelled.evaluations["human"].result.explanation == "On the session."
    first, *others = eb.get_dataset("bad")
    assert (first.input, first.metadata["service.version"], len(others)) == (
        labelled.input,
        "1.5<b>",
        2,
    )
    assert [each.metadata["earlier_turns"] for each in eb.get_dataset("turns")] == [first.input[:2]]


def test_an_alarm_is_marked_and_two_releases_or_periods_are_compared(browser, url):  # noqa: F811
    reference = eb.get_sessions("shop", until="2026-03-05")
    eb.monitor("shop", reference=reference, metrics=["solved"], progress=False)
    with visiting(browser, url) as page:
        page.goto("/projects")
        expect(page.locator("tbody th")).to_contain_text("alarm")
        for button in ("Compare releases", "Compare periods"):
            page.goto("/project?name=shop")
            expect(page.get_by_role("note")).to_contain_text(
                "solved has been worse since 2026-03-0"
            )
            expect(
                page.get_by_role("group", name="solved by day").locator(".alarm")
            ).to_be_visible()
            page.get_by_role("button", name=button).click()
            expect(page.locator(".forest tr", has_text="solved")).to_contain_text("worse")


def test_the_page_reads_the_same_of_postgresql(postgres, monkeypatch, request):  # noqa: F811
    monkeypatch.setenv("EVALBOOK_URL", postgres)
    request.getfixturevalue("shop")
    for session, score in zip(eb.get_sessions("shop", limit=2), (1e300, 1e-300), strict=True):
        eb.add_evaluation(session, "extreme", score)
    with served(postgres) as url:
        page = httpx.get(f"{url}/project?name=shop").text
        for said in (
            "2026-03-06: 0.211 (",
            "2026-03-08: 20 sessions",
            "2026-03-01: 2.5% (",
            "extreme",
        ):
            assert said in page
        for by in ("solved", "task_succeeded", "task_latency", "task_cost"):
            assert "1–25 of 1" in httpx.get(f"{url}/project/sessions?name=shop&by={by}").text
        failures = httpx.get(f"{url}/project/sessions?name=shop&by=task_succeeded").text
        assert failures.count("Timeout") == 8
        assert "20 traces" in httpx.get(f"{url}/traces?project=shop&score=thumbs=false").text


@pytest.mark.slow
def test_a_wrong_request_is_explained_and_a_viewer_gets_no_form(url):
    label = {"trace": f"{1:032x}", "name": "solved", "verdict": "bad"}
    for response, status, cause in [
        (httpx.get(f"{url}/project?name=shpo"), 404, "shop"),
        (httpx.get(f"{url}/project?name=shop&until=soon"), 400, "takes a day"),
        (httpx.get(f"{url}/project?name=shop&until=9999-12-31"), 200, "Earlier"),
        (httpx.get(f"{url}/project?name=shop&until=0001-01-01"), 200, "Latest"),
        (httpx.get(f"{url}/project/compare?name=shop&baseline=a=1"), 400, "two releases"),
        (httpx.get(f"{url}/project/sessions?name=shop&by=solvd"), 400, "solved"),
        (httpx.get(f"{url}/traces?project=shop&score=thumbs=nan"), 400, "scores takes"),
        (httpx.post(f"{url}/project/sessions?name=shop", data={"dataset": "d"}), 400, "Tick"),
        (httpx.post(f"{url}/project/sessions?name=shop", data={"keep.x": "on"}), 404, "deleted"),
        (httpx.post(f"{url}/project/labels?name=shop", data=label), 400, "belongs to an evaluator"),
    ]:
        assert (response.status_code, cause in response.text) == (status, True), response.url
    headers = {"authorization": f"Bearer {make_key('guest', 'viewer')}"}
    for path in ("project/sessions?name=shop", "sessions?project=shop&id=s1"):
        page = httpx.get(f"{url}/{path}", headers=headers).raise_for_status().text
        assert "<button class" not in page and "Save the label" not in page
