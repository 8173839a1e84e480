import html
import re

import pytest
from scoring import CRASH, replayed, score
from servers import postgres  # noqa: F401
from starlette.testclient import TestClient
from support import correct, double, numbers, only_run, run

import evalbook as eb
from evalbook.api.client import Client, store_of
from evalbook.server.app import create_app
from evalbook.server.phoenix.shapes import global_id


def visitor(key=None):
    app = create_app(store_of(Client()), key)
    return TestClient(app, base_url="http://127.0.0.1", headers={"accept": "text/html"})


@pytest.fixture
def site():
    return visitor()


@pytest.fixture(params=["sqlite", "postgres"])
def any_site(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("EVALBOOK_URL", request.getfixturevalue("postgres"))
    return visitor()


def text_of(response):
    assert response.headers["content-type"].startswith("text/html")
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def listed(site, name, **query):
    """The ordinals of the runs on a page."""
    response = site.get(f"/experiments/{name}/runs", params=query)
    assert response.status_code == 200, text_of(response)
    return [int(each) for each in re.findall(r'href="/runs/\w+-(\d+)-', response.text)]


def test_search_text_stays_text(any_site):
    texts = ["100%", "a_b", 'say "hi"', "back\\slash", "it's; --", "ÉCOLE *?[x]", "école", "a/b"]
    examples = [{"id": f"case-{n}", "input": text} for n, text in enumerate(texts)]
    experiment = run(examples, lambda x: f"out{len(x)}", experiment_name="texts")
    found = {"%": [0], "_": [1], '"HI"': [2], "\\s": [3], "'s; --": [4], "École": [5, 6]}
    found |= {"é*": [], "école *?[": [5], "/": [7], "case-6": [6], "OUT10": [3], "' OR 1=1": []}
    assert {text: listed(any_site, "texts", q=text) for text in found} == found
    page = any_site.get(f"/datasets/{experiment.dataset_id}/examples", params={"q": "école"})
    assert "2 examples" in text_of(page) and "100%" not in text_of(page)


@pytest.mark.slow
def test_runs_are_filtered_sorted_and_paged(any_site):
    replayed([0.5, CRASH, 1, "unreadable", 0, "odd"] + [0.25] * 60, name="mixed")

    def runs(**query):
        return listed(any_site, "mixed", **query)

    assert (runs(), runs(page=2), runs(page=9)) == ([*range(50)], [*range(50, 66)], [])
    assert runs(status="failed") == runs(error="RuntimeError") == [1]
    assert runs(status="errored") == runs(status="errored", error="ValueError") == [3]
    assert runs(status="errored", error="Value") == []
    assert runs(status="completed")[:2] == [0, 2]
    assert (runs(label="odd"), runs(min=0.5), runs(min=0.3, max=0.9)) == ([5], [0, 2], [0])
    assert (runs(sort="score")[:2], runs(sort="-score")[:3]) == ([4, 6], [2, 0, 6])
    assert runs(sort="-score", page=2)[-4:] == [4, 1, 3, 5]
    by_latency = runs(sort="latency") + runs(sort="latency", page=2)
    stored = list(eb.get_experiment("mixed").runs.values())
    assert by_latency == sorted(range(66), key=lambda n: stored[n].end_time - stored[n].start_time)
    assert "1–50 of 62 runs" in text_of(any_site.get("/experiments/mixed/runs?max=0.5"))
    overview = text_of(any_site.get("/experiments/mixed"))
    assert "RuntimeError the task 1 the task crashed" in overview
    assert "ValueError score 1 cannot score this" in overview


@pytest.mark.slow
def test_each_bar_of_a_distribution_leads_to_its_runs(site):
    replayed([n / 40 for n in range(41)] + [CRASH], name="spread")
    bars = re.findall(
        r'<th scope="row"><a href="([^"]+)">[^<]+</a></th>\s*<td class="bar">.*?"number">(\d+)',
        site.get("/experiments/spread").text,
        re.S,
    )
    assert [int(count) for _, count in bars] == [5, *[4] * 9, 1]
    for address, count in bars:
        assert f"<h2>{count} run" in site.get(html.unescape(address)).text


def test_a_remembered_summary_follows_new_scores_and_labels(site):
    experiment = run(numbers(4), double, experiment_name="late")
    assert "Nothing is scored" in text_of(site.get("/experiments/late"))
    eb.evaluate_experiment(experiment, [correct], progress=False)
    assert "correct 1.000" in text_of(site.get("/experiments/late"))
    for label, mean in ((True, "1.000"), (False, "0.000")):
        eb.add_evaluation(next(iter(experiment.runs)), "person", label)
        assert f"person {mean}" in text_of(site.get("/experiments/late"))
    eb.delete_experiment(experiment)
    assert site.get("/experiments/late").status_code == 404


@pytest.mark.slow
def test_a_wrong_address_is_explained(site, home):
    experiment = replayed([1, 0], name="first", metadata=lambda n: {"topic": n})
    replayed([0, 1], name="second", metadata=lambda n: {"topic": n})
    experiment.export(home / "export.db")
    pair, dataset = "/compare?baseline=first&candidate=second", f"/datasets/{experiment.dataset_id}"
    wrong = {
        "/nowhere": (404, "no page at this address"),
        "/experiments/frist": (404, "Did you mean 'first'?"),
        "/experiments/export.db": (404, "no experiment 'export.db'"),
        "/experiments/a%00b": (404, "NUL"),
        "/datasets/none": (404, "no dataset 'none'"),
        f"{dataset}/examples?version=9": (404, "no version '9'"),
        f"{dataset}/examples?id=9": (404, "no example '9'"),
        f"{dataset}/versions?from=9": (404, "no version '9'"),
        f"/runs/{experiment.id}-7-1": (404, "no run"),
        "/compare": (400, "takes two experiments"),
        "/compare?baseline=first&candidate=first": (404, "no other experiment 'first'"),
        f"{pair}&by=topics": (400, "Did you mean 'topic'?"),
        f"{pair}&on=scor": (400, "Did you mean 'score'?"),
        f"{pair}&by=topic&slice=7": (400, "Choose from '0', '1'"),
        "/experiments/first/runs?page=0": (400, "whole number"),
        "/experiments/first/runs?page=1e99": (400, "whole number"),
        "/experiments/first/runs?min=nan": (400, "takes a number"),
        "/experiments/first/runs?sort=up": (400, "'-latency'"),
        "/experiments/first/runs?q=%00": (400, "NUL"),
        "/experiments/first/labels?judge=nobody": (400, "Choose from 'score'"),
    }
    for address, (status, hint) in wrong.items():
        response = site.get(address)
        assert (response.status_code, hint in text_of(response)) == (status, True), address


@pytest.mark.slow
@pytest.mark.parametrize(
    "outputs",
    [
        [CRASH] * 2,
        [None, None],
        ["a", "b"],
        [7, 7],
        [(1, 0), (CRASH, 1)],
        [n * 1e-30 for n in range(12)],
        [n * -1e30 for n in range(12)],
    ],
    ids=lambda each: "-".join(type(value).__name__ for value in each[:2]),
)
def test_every_link_leads_to_a_page_whatever_the_scores(site, outputs):
    old, new = (replayed(each, name="same") for each in (outputs, outputs[::-1]))
    addresses = {"/", f"/datasets/{new.dataset_id}", f"/experiments/{new.id}"}
    addresses.add("/compare?baseline=same&candidate=same")
    for address in list(addresses):
        addresses |= set(re.findall(r'href="(/[^"#]*)', site.get(address).text))
    assert f"/experiments/{old.id}" in addresses
    for address in addresses:
        response = site.get(html.unescape(address))
        assert response.status_code == 200, address
        if not address.startswith("/static"):
            assert "unsafe" not in response.headers["content-security-policy"]
            assert not re.search(r' style=|<style|<script>|"(nan|-?inf)%', response.text)


@pytest.mark.slow
def test_an_experiment_that_has_no_run_yet_has_its_pages(site):
    def peek(input):
        paths = ["/experiments/peek" + tail for tail in ("", "/runs", "/labels")]
        paths += ["/compare?baseline=other&candidate=peek", "/datasets/one"]
        return [text_of(site.get(path).raise_for_status()) for path in paths]

    replayed([1], name="other")
    overview, runs, labels, comparison, dataset = only_run(
        run(eb.create_dataset("one", numbers(1)), peek, [correct])
    ).output
    assert "1 to go" in overview and "No run has finished" in runs and "No run has an" in labels
    assert "Incomplete" in comparison and "running" in dataset


def test_versions_show_what_was_added_changed_and_removed(site):
    eb.create_dataset("sums", [{"id": n, "input": n, "expected": "the old one"} for n in "abc"])
    edited = [{"id": "a", "input": "a", "expected": "the new one"}, {"id": "d", "input": "d"}]
    eb.get_dataset("sums").add_examples(edited).remove_examples("c")
    first = eb.get_dataset("sums").versions()[-1].version_id
    assert "From v2 to v3: 1 removed" in text_of(site.get("/datasets/sums/versions"))
    page = site.get("/datasets/sums/versions", params={"from": first})
    assert "1 changed, 1 added, 1 removed" in text_of(page)
    assert "the <del>old</del> one" in page.text and "the <ins>new</ins> one" in page.text


def run_to_label(site, name, at):
    page = site.get(f"/experiments/{name}/labels", params={"at": at})
    return re.search(r'name="run" value="([^"]+)"', page.text)[1]


@pytest.mark.slow
def test_the_sample_is_a_lasting_shuffle_of_the_judged_runs(site):
    experiment = replayed([CRASH, "unreadable"] + [n % 2 for n in range(20)], name="judged")
    order = [run_to_label(site, "judged", at) for at in range(1, 21)]
    judged = list(experiment.runs)[2:]
    assert sorted(order) == sorted(judged) and order != judged
    eb.add_evaluation(order[0], "score_human", True)
    assert [run_to_label(visitor(), "judged", at) for at in (1, 20)] == [order[0], order[-1]]


def test_a_label_is_refused_unless_it_is_sound_and_from_our_own_page(site):
    experiment = replayed([0.5, 2.5], [eb.as_evaluator(score, bounds=(0, 3))], name="graded")
    address, first = "/experiments/graded/labels", next(iter(experiment.runs))
    other = next(iter(replayed([1]).runs))
    for form in ({"value": "4"}, {"value": "x"}, {"choice": "[9]"}, {}, {"run": other, "value": 1}):
        assert site.post(address, data={"run": first, **form}).status_code == 400, form
    sound = {"run": first, "value": "1.5"}
    for header in ({"sec-fetch-site": "cross-site"}, {"origin": "http://127.0.0.1:1"}):
        assert site.post(address, data=sound, headers=header).status_code == 403
    assert "score_human" not in experiment.summary().metrics
    assert site.post(address, data=sound).status_code == 200
    assert experiment.summary().metrics["score_human"].mean == 1.5


@pytest.mark.parametrize("wanted", ["//127.0.0.1:1", "/\\127.0.0.1:1", "/\t/x", "http://127.0.0.1"])
def test_signing_in_never_leads_to_another_site(wanted):
    response = visitor("sesame").post(
        "/sign-in", params={"next": wanted}, data={"key": "sesame"}, follow_redirects=False
    )
    assert response.headers["location"] == "/"


def test_without_a_key_there_is_nothing_to_sign_in_to(site):
    assert site.get("/sign-in").url.path == "/"


def test_the_links_that_phoenixs_clients_print_lead_to_pages():
    experiment, site = run(numbers(2), double), visitor("sesame")
    printed = f"/datasets/{global_id('Dataset', experiment.dataset_id)}"
    ours = f"/datasets/{experiment.dataset_id}"
    tail = f"/compare?experimentId={global_id('Experiment', experiment.id)}"
    links = {"/experiments": ours, "/examples": f"{ours}/examples"}
    for link, page in (links | {tail: f"/experiments/{experiment.id}"}).items():
        response = site.get(printed + link, headers={"authorization": "Bearer sesame"})
        assert (response.status_code, response.url.path) == (200, page)
