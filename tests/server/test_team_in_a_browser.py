"""In a browser: tags and names, and several people's labels."""

import httpx
import krippendorff
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from servers import make_key, served
from support import correct, double, numbers, run

import evalbook as eb
from evalbook.server.phoenix.shapes import global_id

expect.set_options(timeout=30_000)


def click(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def sign_in(page, key, address):
    page.goto(address)
    page.get_by_label("API key").fill(key)
    click(page, "Sign in")


def test_an_editor_renames_and_tags_and_the_history_says_who(browser, home):  # noqa: F811
    experiment = run(eb.create_dataset("sums", numbers(2)), double, [correct], experiment_name="it")
    key, admins = make_key("Zoë", "editor"), make_key("root", "admin")
    with served(home / "store.db") as url, visiting(browser, url) as page:
        sign_in(page, key, f"/experiments/{experiment.id}")
        page.get_by_text("Rename, describe or tag").click()
        page.get_by_label("Name", exact=True).fill('<b>"neu"')
        page.get_by_role("textbox", name="Description").fill("eins\n二")
        click(page, "Save")
        page.get_by_text("Rename, describe or tag").click()
        page.get_by_label("Tag to move here").fill("<i>prod")
        click(page, "Save")
        found = eb.get_experiment("@<i>prod")
        assert (found.id, found.name, found.description) == (experiment.id, '<b>"neu"', "eins\n二")

        address = f"{url}/v1/experiments/{global_id('Experiment', found.id)}"
        refusal = httpx.delete(address, headers={"authorization": f"Bearer {admins}"})
        assert refusal.is_client_error and "is tagged" in refusal.text

        assert found.id in page.request.get("/experiments/@<i>prod").text()
        page.get_by_text("Rename, describe or tag").click()
        click(page, "Remove @<i>prod")
        page.goto("/datasets/sums")
        rows = page.locator("#tags tbody tr")
        expect(rows).to_contain_text(['removed from <b>"neu"', 'set on <b>"neu"'])
        expect(rows).to_contain_text(["by Zoë", "by Zoë"])


def test_two_people_label_the_same_runs_at_once(browser, home):  # noqa: F811
    experiment = run(numbers(30), double, [correct], experiment_name="it")
    ids, address = list(experiment.runs), "/experiments/it/labels"
    opinions = {"Ana": [n % 2 for n in range(30)], "李": [n % 2 * (n % 3 > 0) for n in range(30)]}
    keys = [make_key(name, "labeller") for name in opinions]
    with (
        served(home / "store.db") as url,
        visiting(browser, url) as one,
        visiting(browser, url) as other,
    ):
        pages, seen = dict(zip(opinions, (one, other), strict=True)), []
        for page, key in zip(pages.values(), keys, strict=True):
            sign_in(page, key, address)
        for _ in range(30):
            # Both send their label before either has an answer.
            with one.expect_navigation(), other.expect_navigation():
                for name, page in pages.items():
                    seen.append(number := ids.index(page.input_value("[name=run]")))
                    page.keyboard.press("1" if opinions[name][number] else "2")
        one.goto(f"{address}?at=1")
        expect(one.locator("form.answer")).to_contain_text("李 said")
        click(one, "everyone's labels", "link")
        wanted = krippendorff.alpha(list(opinions.values()), level_of_measurement="nominal")
        expect(one.locator("#people")).to_contain_text(f"{wanted:.3f}")
        assert one.locator("#disputes tbody th").all_inner_texts() == ["3", "9", "15", "21", "27"]

    assert sorted(seen[::2]) == list(range(30)) != seen[::2]
    labels = [each for each in experiment.evaluation_runs if each.kind == "HUMAN"]
    assert len(labels) == 60
    for name, theirs in opinions.items():
        assert [each.result.score for each in labels if each.annotator == name] == theirs
    found = eb.agreement(experiment, "correct", "correct_human")
    assert found.krippendorff_alpha == pytest.approx(wanted, abs=1e-12)


def test_others_labels_are_hidden_until_ones_own_is_given(browser, home):  # noqa: F811
    experiment = run(numbers(2), double, [correct], experiment_name="it")
    for each in experiment.runs:
        note = eb.EvaluationResult(0, "False", "my secret reason")
        eb.add_evaluation(each, "correct_human", note, annotator="<b>first")
    with served(home / "store.db") as url, visiting(browser, url) as page:
        page.goto("/experiments/it/labels")
        page.get_by_label("Labelling as").fill("Zoë; 二")
        click(page, "Change")
        for _ in range(2):
            for hidden in ("secret", "first", 'aria-pressed="true"', "You said"):
                assert hidden not in page.content()
            click(page, "True")
        page.goto("/experiments/it/labels?at=1")
        expect(page.locator("form.answer")).to_contain_text("my secret reason")
    labels = [each.annotator for each in experiment.evaluation_runs if each.kind == "HUMAN"]
    assert labels == ["<b>first", "Zoë; 二"] * 2
