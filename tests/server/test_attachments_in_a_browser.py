"""Pages and reports show and play attachments, and never run one."""

import io
import wave

import httpx
from browsing import browser, visiting  # noqa: F401
from servers import served
from support import only_run, run

import evalbook as eb
from evalbook.attachments import digest_of
from evalbook.report import forms
from evalbook.report.html import documents

SCRIPT = '<script>console.error("it ran")</script>'
SVG = f'<svg xmlns="http://www.w3.org/2000/svg" width="31" height="20">{SCRIPT}</svg>'.encode()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as made:
        made.setparams((1, 1, 8000, 0, "NONE", ""))
        made.writeframes(bytes(16000))
    return eb.Attachment(file.getvalue())


def experiments():
    given = {"picture": eb.Attachment(SVG, "image/svg+xml"), "sound": sound()}
    rows, scores = [{"input": given}], {"short": lambda output: len(output.data) < 50}
    return [
        run(rows, lambda input, n=n: eb.Attachment(SCRIPT.encode() * n, "text/html"), scores)
        for n in (1, 2)
    ]


def require_shown(page, saved):
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    page.locator(".figures img").first.scroll_into_view_if_needed()
    assert (
        page.locator(".figures img").first.evaluate("i => i.decode().then(() => i.naturalWidth)")
        == 31
    )
    played = """a => a.readyState ? a.duration
        : new Promise(done => a.onloadedmetadata = () => done(a.duration))"""
    assert page.locator(".figures audio").first.evaluate(played) == 2
    with page.expect_download() as download:
        page.locator(".figures a").last.click()
    assert download.value.path().read_text() == saved


def test_pages_show_play_and_save(browser, home):  # noqa: F811
    old, new = experiments()
    with served(home / "store.db") as url, visiting(browser, url) as page:
        for address in (
            f"/runs/{only_run(new).id}",
            f"/compare?baseline={old.id}&candidate={new.id}",
        ):
            page.goto(address)
            require_shown(page, SCRIPT * 2)
        for address in (f"/datasets/{new.dataset_id}/examples", f"/experiments/{new.id}/runs"):
            assert "image/svg+xml" in httpx.get(url + address).text
        address = f"{url}/attachments/{digest_of(SVG)}"
        reply = httpx.get(address, params={"type": "text/html"}, headers={"range": "bytes=1-3"})
        assert (reply.status_code, reply.text) == (206, "svg")
        assert reply.headers["content-type"] == "application/octet-stream"
        assert reply.headers["content-disposition"] == "attachment"
        assert "sandbox" in reply.headers["content-security-policy"]
        assert httpx.get(f"{address}0").status_code == 404


def test_a_click_shows_an_image_at_full_size_and_leaves_the_keys_working(browser, home):  # noqa: F811
    scan = eb.Attachment(SVG.replace(b'"31" height="20"', b'"900" height="1400"'), "image/svg+xml")
    experiment = run([{"input": scan}], lambda input: "a", {"ok": lambda output: True})
    narrow = {"width": 390, "height": 800}
    with served(home / "store.db") as url, visiting(browser, url, viewport=narrow) as page:
        page.goto(f"/experiments/{experiment.id}/labels")
        image = page.locator(".figures img")
        image.click()
        assert image.bounding_box()["height"] == 1400
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        with page.expect_navigation():
            page.keyboard.press("1")
    assert only_run(eb.get_experiment(experiment.id)).evaluations["ok_human"].result.score == 1


def test_a_report_holds_them_as_far_as_it_has_room(browser, home, monkeypatch):  # noqa: F811
    found = eb.compare(*experiments())
    (home / "report.html").write_text(forms.as_html(found, "report"), "utf-8")
    with visiting(browser) as page:
        page.goto((home / "report.html").as_uri())
        require_shown(page, SCRIPT * 2)
    monkeypatch.setitem(documents._ATTACHMENT_BYTES, "report", 1000)
    text = forms.as_html(found, "report")
    assert "Left out for its size" in text and "<audio" not in text and "<img" in text
