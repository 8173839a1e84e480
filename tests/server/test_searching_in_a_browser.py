"""A search finds a phrase however Unicode spells it, and the same on both databases."""

import shutil
from unicodedata import normalize

import pytest
from browsing import browser, visiting  # noqa: F401
from playwright.sync_api import expect
from sending import request, said, saved, span
from servers import postgres, served  # noqa: F401
from support import ROOT, run

import evalbook as eb
from evalbook.api.client import Client, store_of
from evalbook.store.protocol import RunFilter

# Each of a group finds all of that group, and nothing else.
ALIKE = [
    ["straße", "STRASSE", "STRAẞE", "Strasse"],
    ["café", normalize("NFD", "café"), "CAFÉ", normalize("NFD", "CAFÉ")],
    ["İstanbul", "istanbul", "ISTANBUL", "İstanbul".lower(), normalize("NFD", "İstanbul")],
    ["ırmak", "IRMAK"],
    ["10 km", "10\xa0km", "10\u202f KM", "10\nkm"],
    ["office", "o\ufb03ce", "of\ufb01ce"],
    ["Việt", "VIÊ\u0323T", normalize("NFD", "việt")],
    ["한국", normalize("NFD", "한국")],
    ["Maßstab", "MASSSTAB"],
    ["a[*]?_%й", normalize("NFD", "A[*]?_%Й")],
    ["cafè"],
]
TEXTS = [text for group in ALIKE for text in group]


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, home, monkeypatch):
    found = request.getfixturevalue("postgres") if request.param == "postgres" else home / "s.db"
    monkeypatch.setenv("EVALBOOK_URL", str(found))
    return found


def test_every_search_box_finds_other_spellings(browser, location, cli):  # noqa: F811
    stored = ["die straße", normalize("NFD", "un café"), "İstanbul", "10\xa0km"]
    run(eb.create_dataset("d", [{"input": each} for each in stored]), len, experiment_name="it")
    spans = (span(n + 1, attributes=said(each)) for n, each in enumerate(stored))
    cli("traces", "import", saved(request(*spans)))
    with served(location) as url, visiting(browser, url) as page:
        for address in ("/experiments/it/runs", "/datasets/d/examples", "/traces?project=shop"):
            page.goto(address)
            for typed, text in zip(["STRASSE", "café", "istanbul", "10 km"], stored, strict=True):
                page.locator("[name=q]").fill(typed)
                with page.expect_navigation():
                    page.keyboard.press("Enter")
                expect(page.locator("tbody th")).to_contain_text([text])
                expect(page.locator("tbody tr")).to_have_count(1)


@pytest.mark.slow
def test_all_spellings_find_each_other_in_values_errors_and_labels(location):
    def fail(input):
        raise ValueError(TEXTS[input])

    examples = [eb.Example(id=f"#{n}", input=n) for n in range(len(TEXTS))]
    label = {"said": lambda input: {"label": TEXTS[input]}}
    answered = run(examples, lambda input: {"a": [f"({TEXTS[input]})"]}, label)
    store = store_of(Client())
    cases = (answered, "text"), (answered, "label"), (run(examples, fail), "text")
    for experiment, field in cases:
        [record] = store.experiments(experiment.id)
        for group in ALIKE:
            for typed in group:
                rows, _ = store.find_runs(record, RunFilter(**{field: typed}), 0, 50)
                assert [TEXTS[row.ordinal] for row in rows] == group, (field, typed)
        assert store.find_runs(record, RunFilter(**{field: "kiss é " * 280}), 0, 50) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["0001", "0002"])
def test_a_store_of_an_earlier_format_is_searched_the_same(home, name):
    shutil.copy(ROOT / "tests" / "formats" / f"{name}.db", home / "store.db")
    store = store_of(Client())
    versions = [each for dataset in store.datasets() for each in store.versions(dataset.id)]
    found = (store.find_examples(each, "E\u0301", 0, 9)[0] for each in versions)
    assert {row.input for rows in found for row in rows} == {'{"question":"é\\u0000"}'}
