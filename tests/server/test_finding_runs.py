import html
import re

import pytest
from scoring import CRASH, fields, replayed
from servers import postgres  # noqa: F401
from starlette.testclient import TestClient
from support import run

import evalbook as eb
from evalbook.api.client import Client, store_of
from evalbook.server.app import create_app


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("EVALBOOK_URL", request.getfixturevalue("postgres"))
    return TestClient(create_app(store_of(Client()), None), base_url="http://127.0.0.1")


def links(site, **query):
    page = site.get("/experiments/it/runs", params=query).raise_for_status()
    return [html.unescape(each) for each in re.findall(r'href="(/runs/[^"]+)', page.text)]


def listed(site, **query):
    return [int(link.split("-")[1]) for link in links(site, **query)]


VALUES = [
    {"answer": "Paris", "steps": [{"thought": "one\ntwo"}]},
    {"answer": "The Answer is 42"},
    {'say "x":': ["a", ": b", {"deep": [[True, None, 0.30000000000000004]]}]},
    'C:\\new\\"dir":',
    "\0 behind \x1f \ud800 odd",
    {"ответ": "Ответ: ΟΔΟΣ, 東京"},
    "literal \\u0000, {braces}",
]
FOUND = {
    "answer": [1],
    " paris ": [0],
    "steps": [],
    "thought": [],
    "ONE two": [0],
    "ntwo": [],
    "paris one": [],
    "\\n": [3],
    '"dir":': [3],
    '"': [3],
    "say": [],
    ": b": [2],
    "{": [6],
    ",": [5, 6],
    "true": [2],
    "0.30000000000000004": [2],
    "behind": [4],
    "odd": [4],
    "001f": [],
    "u0000": [6],
    "ответ:": [5],
    "οδος": [5],
    "東京": [5],
    "  ": [0, 1, 2, 3, 4, 5, 6],
}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["output", "input"])
def test_a_search_reads_values_and_not_their_json(site, place):
    examples = [
        eb.Example(id="z" * (n + 1), input=value if place == "input" else n, output="z")
        for n, value in enumerate(VALUES)
    ]
    task = (lambda input: VALUES[input]) if place == "output" else (lambda input: "z")
    experiment = run(examples, task, experiment_name="it")
    assert {text: listed(site, q=text) for text in FOUND} == FOUND
    page = site.get(f"/datasets/{experiment.dataset_id}/examples", params={"q": "answer "})
    assert ("1 example<" if place == "input" else "0 examples<") in page.text


def test_a_search_counts_all_its_pages(site):
    replayed([{"word": "word" if n % 2 else "other"} for n in range(110)], [], name="it")
    for page in (1, 2, 3):
        assert "<h2>55 runs" in site.get(f"/experiments/it/runs?q=word&page={page}").text


def test_any_evaluators_error_is_found(site):
    def both(output):
        if output["a"] == 2:
            raise TimeoutError("Der Richter\nSCHLÄFT")
        return [{"name": "left", "score": 1}, {"name": "right", "score": 0}]

    outputs = [{"a": 1, "b": 1}, {"a": 0}, {"a": 2, "b": 0}, CRASH]
    replayed(outputs, [*fields("a", "b"), both], name="it")
    assert listed(site, status="errored", sort="-score") == [2, 1]
    by_metric = {"a": [], "b": [1], "both": [2], "left": [2]}
    assert {each: listed(site, status="errored", metric=each) for each in by_metric} == by_metric
    assert listed(site, status="errored", max=0.5, metric="b") == []
    assert (listed(site, q="richter schläft"), listed(site, q="keyerror")) == ([2], [1])


def test_a_label_is_found_in_any_case_on_any_metric(site):
    tones = ["Höflich", "höflich", "100%", "Höflicher"]
    replayed(
        [{"tone": each, "ok": n > 1} for n, each in enumerate(tones)],
        fields("tone", "ok"),
        name="it",
    )
    found = {"false": [0, 1], " TRUE ": [2, 3], "HÖFLICH": [0, 1], "fals": [], "%": []}
    assert {label: listed(site, label=label) for label in found} == found
    assert listed(site, label="false", metric="ok") == [0, 1]
    assert listed(site, label="false", metric="tone") == []
    assert listed(site, label="höflich", metric="tone") == [1]  # As its bar's link asks.


def test_the_overview_lists_the_weakest_runs(site):
    replayed([1, 0.5, CRASH, 0], name="it")
    page = site.get("/experiments/it").text.partition("Weakest runs")[2]
    assert re.findall(r'href="/runs/\w+-(\d+)-', page) == ["2", "3", "1", "0"]


@pytest.mark.slow
def test_next_run_walks_the_list_that_it_came_from(site):
    replayed([(0.5, 0), (CRASH, 1), (0.5, "unreadable"), (0, 0.5)], name="it")
    queries = [{}, {"max": 0.5}, {"q": "0.5"}, {"status": "completed", "sort": "-score"}]
    for query in [*queries, *({"sort": each} for each in ("score", "-latency", "cost"))]:
        expected = links(site, **query)
        walked = expected[:1]
        while found := re.search(r'rel="next" href="([^"]+)', site.get(walked[-1]).text):
            walked.append(html.unescape(found[1]))
        assert walked == expected and len(walked) > 2, query
    failed, scored = links(site, status="failed")[0], links(site, min=1)[0]
    assert scored in site.get(failed.replace("status=failed", "min=1")).text
