"""In a browser, on both databases: no form loses what somebody typed or stored."""

import threading

import httpx
import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from sending import request, said, span, trace_id
from servers import make_key, postgres, served  # noqa: F401
from support import correct, double, numbers, run, wait_until

import evalbook as eb

expect.set_options(timeout=30_000)

TRACE = f"/traces/{trace_id(1)}"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, home, monkeypatch):
    is_sqlite = request.param == "sqlite"
    location = str(home / "store.db") if is_sqlite else request.getfixturevalue("postgres")
    monkeypatch.setenv("EVALBOOK_URL", location)
    with served(location) as url:
        yield url


@pytest.fixture
def experiment(url):
    return run(eb.create_dataset("sums", numbers(3)), double, [correct], experiment_name="it")


@pytest.fixture
def traced(url):
    sent = request(span(1, attributes=said("Wer zahlt?", "?")))
    httpx.post(f"{url}/v1/traces", json=sent).raise_for_status()


def click(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def refused(page, button, reason, beside=None):
    page.get_by_role("button", name=button).first.click()
    expect(page.get_by_role("alert")).to_contain_text(reason)
    if beside:
        expect(beside).to_have_attribute("aria-invalid", "true")


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    click(page, "Sign in")


def signed_in(page, key, address):
    page.goto(address)
    sign_in(page, key)


def naming(page, **texts):
    page.get_by_text("Rename, describe or tag").click()
    for name, text in texts.items():
        page.locator(f".naming [name={name}]").fill(text)


def labels(experiment):
    given = [each for each in experiment.evaluation_runs if each.kind == "HUMAN"]
    return [(each.annotator, each.result.label, each.result.explanation) for each in given]


def test_an_older_page_changes_only_what_was_edited_on_it(browser, url, experiment):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto(f"/experiments/{experiment.id}")
        eb.update_experiment(experiment, description="theirs")
        naming(page, name="neu")
        click(page, "Save")
        expect(page.locator(".confirmation")).to_have_text("Saved your changes.")
        assert eb.get_experiment("neu").description == "theirs"

        eb.update_experiment(experiment, description="theirs, again")
        naming(page, description="mine")
        refused(page, "Save", "theirs, again", page.locator("[name=description]"))
        assert eb.get_experiment("neu").description == "theirs, again"
        click(page, "Save")
        assert eb.get_experiment("neu").description == "mine"
        page.reload()
        expect(page.locator(".confirmation")).to_have_count(0)


def test_a_second_right_answer_replaces_the_first_only_knowingly(browser, url, traced):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto(TRACE)
        page.get_by_label("The right answer").fill("Wir.")
        page.get_by_label("Dataset").fill("hard")
        click(page, "Add to dataset")
        page.goto(TRACE)
        expect(page.locator("#keep")).to_contain_text("of hard, with the expected value “Wir.”")
        page.get_by_label("The right answer").fill("Sie.")
        refused(page, "Add to dataset", "“Wir.”", page.get_by_label("The right answer"))
        assert [each.output for each in eb.get_dataset("hard")] == ["Wir."]
        click(page, "Add to dataset")
    assert [each.output for each in eb.get_dataset("hard")] == ["Sie."]


def test_an_older_tab_keeps_a_note_from_another_device(browser, url, experiment):  # noqa: F811
    def elsewhere(note):
        result = eb.EvaluationResult(1, "True", note)
        eb.add_evaluation(page.input_value("[name=run]"), "correct_human", result)

    with visiting(browser, url, expected_errors=2) as page:
        page.goto("/experiments/it/labels")
        elsewhere("from the phone")
        click(page, "False")
        assert labels(experiment) == [(None, "False", "from the phone")]
        click(page, "Previous", "link")
        elsewhere("more from the phone")
        refused(page, "Withdraw", "more from the phone")
        click(page, "True")
        assert labels(experiment) == [(None, "True", "more from the phone")]
        click(page, "Previous", "link")
        elsewhere("still more")
        page.get_by_label("Note").fill("from the desk")
        refused(page, "False", "still more", page.get_by_label("Note"))
    assert labels(experiment) == [(None, "True", "still more")]


def test_a_shared_browser_keeps_people_apart(browser, url, experiment):  # noqa: F811
    anas, bos = make_key("Ana", "editor"), make_key("Bo", "editor")
    with visiting(browser, url, expected_errors=2) as page:
        signed_in(page, anas, "/experiments/it/labels")
        page.get_by_label("Note").fill("Ana's thought")
        other = page.context.new_page()
        other.goto("/experiments/it/runs")
        click(other, "Sign out")
        refused(page, "True", "no longer signed in")
        other.go_back()
        expect(other.get_by_label("API key")).to_be_visible()

        signed_in(other, bos, "/experiments/it/labels")
        click(other, "False")
        refused(page, "True", "somebody else's key")
        page.reload()
        page.goto("/experiments/it/labels?at=1")
        expect(page.get_by_label("Note")).to_have_value("")
        page.go_back()
        expect(page.get_by_label("Note")).to_have_value("")
    assert labels(experiment) == [("Bo", "False", None)]


def test_what_was_typed_outlasts_the_sign_in(browser, url, experiment):  # noqa: F811
    def save_after_signing_in(button):
        page.context.clear_cookies()
        refused(page, button, "no longer signed in")
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Sign in").click()
        sign_in(opened.value, key)
        opened.value.close()
        click(page, button)

    key = make_key("Ana", "editor")
    with visiting(browser, url, expected_errors=3) as page:
        signed_in(page, key, "/datasets/sums/examples?id=1")
        page.get_by_label("Expected").fill("22")
        save_after_signing_in("Save as a new version")
        page.goto(f"/experiments/{experiment.id}")
        naming(page, name="neu", tag="best")
        save_after_signing_in("Save")
        page.goto("/experiments/neu/labels")
        page.get_by_label("Note").fill("long thought")
        save_after_signing_in("False")
    assert [each.output for each in eb.get_dataset("sums")] == [0, 22, 4]
    assert eb.get_experiment("@best").name == "neu"
    assert labels(experiment) == [("Ana", "False", "long thought")]


def test_without_scripts_signing_in_again_leads_back_to_the_page(browser, url, experiment):  # noqa: F811
    key = make_key("Ana", "editor")
    with visiting(browser, url, java_script_enabled=False) as page:
        signed_in(page, key, "/experiments/it")
        page.context.clear_cookies()
        naming(page, tag="best")
        click(page, "Save")
        sign_in(page, key)
        naming(page, tag="best")
        click(page, "Save")
    assert eb.get_experiment("@best").id == experiment.id


def test_one_press_saves_all_that_was_typed(browser, url, experiment):  # noqa: F811
    with visiting(browser, url) as page:
        page.goto(f"/experiments/{experiment.id}")  # An update may still ask for this address.
        naming(page, name="neu", description="eins\n二", tag="best")
        click(page, "Save")
        found = eb.get_experiment("@best")
        assert (found.name, found.description) == ("neu", "eins\n二")

        page.goto("/experiments/neu/labels")
        page.get_by_label("Labelling as").fill("Zoë")
        click(page, "True")
        expect(page.get_by_label("Labelling as")).to_have_value("Zoë")
        expect(page.get_by_label("Runs labelled")).to_have_attribute("value", "1")
        page.get_by_label("Note").fill("unsure")
        page.get_by_label("Labelling as").fill("李")
        click(page, "Change")
    assert set(labels(experiment)) == {("Zoë", "True", None), ("李", None, "unsure")}


def test_a_wrong_value_is_explained_beside_its_field(browser, url, experiment, traced):  # noqa: F811
    with visiting(browser, url, expected_errors=4) as page:
        page.goto("/experiments/it")
        naming(page, name="neu", tag="two words")
        refused(page, "Save", "one word", page.get_by_label("Tag to move"))
        page.get_by_label("Tag to move").fill("best")
        page.get_by_label("Name", exact=True).fill("@neu")
        refused(page, "Save", "would hide a tag", page.get_by_label("Name", exact=True))
        assert eb.get_experiment("it").tags == []

        page.goto(TRACE)
        page.get_by_label("The right answer").fill('{"a": 1')
        page.get_by_label("Dataset").fill("new")
        page.get_by_label("The answer is JSON").check()
        refused(page, "Add to dataset", "JSON", page.get_by_label("The right answer"))
        expect(page.get_by_label("The right answer")).to_have_value('{"a": 1')

        page.goto("/traces?project=shop&q=zahlt")
        page.get_by_label("Until").fill("soon")
        refused(page, "Show", "until takes a time", page.get_by_label("Until"))
        expect(page.get_by_label("Search")).to_have_value("zahlt")
        page.get_by_label("Until").fill("now")
        click(page, "Show")
        expect(page.locator("h2")).to_have_text("1 trace")


def test_a_form_outlasts_the_server_and_asks_before_it_is_left(browser, url, experiment):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto("/datasets/sums/examples?id=1")
        page.get_by_label("Expected").fill("22")
        page.context.set_offline(True)
        refused(page, "Save as a new version", "did not answer")
        page.context.set_offline(False)
        page.once("dialog", lambda dialog: dialog.dismiss())
        with page.expect_event("dialog"):
            page.get_by_role("link", name="Versions").click(no_wait_after=True)
        click(page, "Save as a new version")
    assert [each.output for each in eb.get_dataset("sums")] == [0, 22, 4]


def test_a_trace_takes_its_datasets_shape_and_can_be_removed(browser, url, traced):  # noqa: F811
    rows = [{"question": "Wann?", "context": "AGB", "answer": "Bald."}]
    eb.create_dataset("FAQ", rows, input_keys=["question"], output_keys=["answer"])
    eb.create_dataset("rag", rows, input_keys=["question", "context"], output_keys=["answer"])
    with visiting(browser, url, expected_errors=1) as page:
        page.goto(TRACE)
        page.get_by_label("The right answer").fill("Wir.")
        page.get_by_label("Dataset").fill("rag")
        refused(page, "Add to dataset", "'question', 'context'", page.get_by_label("Dataset"))
        page.get_by_label("Dataset").fill("faq")
        click(page, "Add to dataset")
        assert {each.name: len(each) for each in eb.list_datasets()} == {"FAQ": 2, "rag": 1}
        _, added = eb.get_dataset("FAQ")
        assert (added.input, added.output) == ({"question": "Wer zahlt?"}, {"answer": "Wir."})

        click(page, "an example of FAQ", "link")
        click(page, "Remove it")
        expect(page.locator("main")).to_contain_text("no longer has this example")
    assert [len(each) for each in eb.get_dataset("FAQ").versions()] == [2, 1]
    assert len(eb.get_dataset("FAQ")) == 1


def test_an_answer_among_numbers_is_a_number(browser, url, traced):  # noqa: F811
    eb.create_dataset("counts", [{"input": "Wie viele?", "expected": 3}])
    with visiting(browser, url) as page:
        page.goto(TRACE)
        page.get_by_label("The right answer").fill("4")
        page.get_by_label("Dataset").fill("counts")
        click(page, "Add to dataset")
    assert [each.output for each in eb.get_dataset("counts")] == [3, 4]


def test_an_example_that_changed_is_not_removed_unseen(browser, url, experiment):  # noqa: F811
    with visiting(browser, url, expected_errors=1) as page:
        page.goto("/datasets/sums/examples?id=1")
        eb.get_dataset("sums").update_example("1", output=22)
        refused(page, "Remove it", "Somebody changed this example")
    assert len(eb.get_dataset("sums")) == 3


def test_each_run_of_a_running_experiment_is_offered_once(browser, url):  # noqa: F811
    release, seen = threading.Event(), []

    def task(input):
        if input >= 4:
            release.wait()
        return input

    def label(count):
        for _ in range(count):
            seen.append(int(page.locator(".sample .words").first.inner_text()))
            click(page, "True")

    options = {"experiment_name": "it", "concurrency": 1}
    thread = threading.Thread(target=run, args=(numbers(12), task), kwargs=options)
    thread.start()
    try:
        wait_until(lambda: eb.list_experiments() and len(eb.get_experiment("it").runs) == 4)
        with visiting(browser, url) as page:
            page.goto("/experiments/it/labels")
            label(3)
            release.set()
            thread.join()
            label(9)
            expect(page.locator("main")).to_contain_text("Every run is labelled")
    finally:
        release.set()
        thread.join()
    assert sorted(seen) == list(range(12))


def test_labels_without_a_judge_stay_in_the_tab_after_scoring(browser, url):  # noqa: F811
    experiment = run(numbers(3), double, experiment_name="it")
    with visiting(browser, url) as page:
        page.goto("/experiments/it/labels")
        click(page, "True")
        eb.evaluate_experiment(experiment, [correct], progress=False)
        page.goto("/experiments/it/labels")
        expect(page.locator("h2")).to_have_text("Sample 2 of 3")
        click(page, "correct", "link")
        click(page, "True")
        click(page, "no judge", "link")
        assert (page.inner_text("aside code"), page.inner_text("h2")) == ("human", "Sample 2 of 3")


def test_a_finding_is_saved_without_its_removed_examples(browser, url):  # noqa: F811
    rows = [{"id": n, "input": n, "expected": "refund" if n % 3 == 0 else "ok"} for n in range(90)]
    dataset = eb.create_dataset("tickets", rows)
    run(dataset, lambda input: "ok", [correct], experiment_name="it")
    dataset.remove_examples("3")
    with visiting(browser, url, expected_errors=1) as page:
        page.goto("/experiments/it")
        page.locator(".finding summary").first.click()
        name = page.get_by_label("The split's name").first
        name.fill("  ")
        refused(page, "Save as a split", "not empty", name)
        name.fill("refunds")
        click(page, "Save as a split")
        expect(page.locator("main [role=status]")).to_contain_text("apart from 1 example")
    saved = [each.input for each in eb.get_dataset("tickets", splits=["refunds"])]
    assert saved == [0, *range(6, 90, 3)]
