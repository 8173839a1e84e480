"""From a run or a regression to its example, a correction, and new scores."""

import shlex

import httpx
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import make_key, served

import evalbook as eb
from evalbook.values import encode

AWKWARD = {
    "質問": "\n  先頭の改行\t</textarea> &amp; " + "長い文章" * 150 + " \n",
    "windows": "مرحبا بالعالم\r\nسطر ثان\r\n",
    "mixed": "a\r\nb\nc\rd\0\x7f\u202e\ud800",
    "digits": "007",
    "numbers": [1, 1.0, True, None, 2**70, 1e300],
    "empty": "",
}
ROWS = [
    {"id": "問 1&", "input": AWKWARD, "expected": "東京", "metadata": {"n": 1.0}},
    {"id": "b", "input": "b", "expected": "東京"},
]
CODE = """
def old(input): return "東京"
def new(input): return "東京" if input == "b" else "京都"
def correct(output, expected): return output == expected
"""
EXAMPLE = "/datasets/d/examples?id=%E5%95%8F+1%26"


@pytest.fixture
def url(home):
    eb.create_dataset("d", ROWS)
    with served(home / "store.db") as url:
        yield url


def stored():
    return next(iter(eb.get_dataset("d")))


def save(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Save as a new version").click()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def refused(page, reason):
    page.get_by_role("button", name="Save as a new version").click()
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    expect(page.get_by_role("alert").last).to_contain_text(reason)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_regression_is_corrected_and_scored_again(browser, url, cli, home):  # noqa: F811
    (home / "it's mine.py").write_text(CODE)
    for name in ("old", "new"):
        code = f"it's mine.py:{name}", "-e", "it's mine.py:correct"
        cli("run", *code, "--dataset", "d", "--name", name)
    with visiting(browser, url, viewport={"width": 390, "height": 800}) as page:
        page.goto("/compare?baseline=old&candidate=new")
        page.get_by_role("link", name="Open the example").click()
        save(page)
        expect(page.locator("main [role=status]")).to_contain_text("Nothing was changed")
        page.get_by_label("Expected").fill("京都")
        save(page)
        assert (encode(stored().input), stored().output) == (encode(AWKWARD), "京都")
        assert repr(stored().metadata) == "{'n': 1.0}"
        for command in page.locator("#rescore pre").all_inner_texts():
            cli(*shlex.split(command)[1:])
        means = [eb.get_experiment(n).summary().metrics["correct"].mean for n in ("old", "new")]
        assert means == [0.5, 1]

        first = eb.list_experiments()[-1]
        page.goto(f"/runs/{next(iter(eb.get_experiment(first.id).runs))}")
        page.get_by_role("link", name="問 1&").click()
        expect(page.locator("textarea")).to_have_count(0)
        page.get_by_role("link", name="Open it in the current version").click()
        expect(page.locator("#rescore pre")).to_contain_text(first.id)

        eb.create_dataset("d", ROWS)
        eb.get_dataset("d").update_example("b", output="大阪")
        page.goto("/datasets/d/versions")
        expect(page.locator("#changes h2")).to_have_text("From v1 to v3: 1 changed")
        page.locator("#returns").get_by_role("link", name="from v2 back to v1").click()
        expect(page.locator("#changes h2")).to_have_text("From v2 back to v1: 1 changed")


def test_invalid_json_keeps_what_was_typed(browser, url):  # noqa: F811
    with visiting(browser, url, expected_errors=4) as page:
        page.goto(EXAMPLE)
        page.get_by_label("Input: windows").fill("\nواحد \nاثنان")
        for wrong, said in [
            ('\n{"n": 2,}', "On line 2"),
            ('{"n": NaN}', "no NaN"),
            ('{"n": 1, "n": 2}', "is repeated"),
            ("[]", "must be a dict"),
        ]:
            page.get_by_label("Metadata").fill(wrong)
            refused(page, said)
            expect(page.get_by_label("Metadata")).to_have_value(wrong)
        assert len(eb.get_dataset("d").versions()) == 1
        page.get_by_label("Metadata").fill('{"n": 2}')
        page.get_by_label("Splits").fill("難しい\n\n dev ")
        save(page)
        changed = AWKWARD | {"windows": "\r\nواحد \r\nاثنان"}
        assert (encode(stored().input), stored().splits) == (encode(changed), ["dev", "難しい"])

        page.get_by_role("link", name="Edit as JSON").click()
        box = page.get_by_label("Input (JSON)")
        box.fill(box.input_value().replace('"007"', "7"))
        save(page)
        assert encode(stored().input) == encode(changed | {"digits": 7})


def test_neither_of_two_edits_is_lost(browser, url):  # noqa: F811
    dataset = eb.get_dataset("d")
    with visiting(browser, url, expected_errors=3) as page:
        page.goto(EXAMPLE)
        dataset.update_example("b", output="another example")
        page.get_by_label("Expected").fill("京都")
        save(page)
        assert [each.output for each in eb.get_dataset("d")] == ["京都", "another example"]

        dataset.update_example(
            "問 1&", input=AWKWARD | {"digits": "8"}, output="奈良", splits=["x"]
        )
        page.get_by_label("Expected").fill("大阪")
        page.get_by_label("Input: empty").fill("mine")
        refused(page, "Somebody else changed this example")
        expect(page.locator("#edit .halves", has_text="Expected")).to_contain_text("奈良")
        assert stored().output == "奈良"
        dataset.update_example("問 1&", output={"now": "a dict"})
        refused(page, "Somebody else changed this example")
        expect(page.get_by_label("Expected (JSON)")).to_have_value('"大阪"')
        save(page)
        assert encode(stored().input) == encode(AWKWARD | {"digits": "8", "empty": "mine"})
        assert (stored().output, stored().splits) == ("大阪", ["x"])

        dataset.remove_examples("問 1&")
        page.get_by_label("Expected").fill("too late")
        refused(page, "removed this example")
        expect(page.get_by_label("Expected")).to_have_value("too late")
        assert len(eb.get_dataset("d")) == 1


def test_an_edit_keeps_attachments(browser, url, home):  # noqa: F811
    (home / "請求書 1.pdf").write_bytes(b"%PDF-1.7 ...")
    file = eb.Attachment(home / "請求書 1.pdf")
    given = {"parts": [file, "before"], "data": {"$attachment": [1]}}
    eb.get_dataset("d", client=url).update_example("問 1&", input=given, output=file)
    with visiting(browser, url) as page:
        for address, label, old, new in [
            (EXAMPLE, "Input: parts", "before", "between"),
            (EXAMPLE + "&form=json", "Input (JSON)", "between", "after"),
        ]:
            page.goto(address)
            box = page.get_by_label(label)
            box.fill(box.input_value().replace(old, new))
            save(page)
            assert (stored().input, stored().output) == (given | {"parts": [file, new]}, file)
    kept = stored().input["parts"][0]
    assert (kept.data, kept.name) == (b"%PDF-1.7 ...", "請求書 1.pdf")


@pytest.mark.slow
def test_only_an_editor_corrects_and_the_version_says_who(url):
    long = "長" * 400_000
    for role, status in (("labeller", 403), ("editor", 303)):
        headers = {"authorization": f"Bearer {make_key(f'the {role}', role)}"}
        with httpx.Client(base_url=url, headers=headers) as http:
            assert ("<textarea" in http.get(EXAMPLE).text) == (role == "editor")
            assert http.post(EXAMPLE, data={"output": long}).status_code == status
            assert stored().output == (long if role == "editor" else "東京")
            versions = http.get("/datasets/d/versions").text
            assert (f"by <bdi>the {role}</bdi>" in versions) == (role == "editor")
