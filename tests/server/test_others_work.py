"""What one person does on a server never silently undoes another's work."""

import json

import httpx
import pytest
from servers import make_key, postgres, served  # noqa: F401
from support import correct, double, numbers, only_run, run

import evalbook as eb
from evalbook.server.phoenix.shapes import global_id


@pytest.fixture
def team(request, monkeypatch):
    """Gives the server's URL, and sets the key of an editor. Without one, the store's location."""
    location = getattr(request, "param", "team.db")
    location = request.getfixturevalue(location) if location == "postgres" else location
    keys = {name: make_key(name, "editor", location) for name in ("first", "second")}
    with served(location) as url:

        def acting_as(name=None):
            monkeypatch.setenv("EVALBOOK_API_KEY", keys.get(name, ""))
            return url if name else location

        acting_as.keys = keys
        yield acting_as


def labels(experiment, client=None):
    found = eb.get_experiment(experiment.id, client=client).evaluation_runs
    return {(each.annotator, each.result.score) for each in found if each.kind == "HUMAN"}


def post(team, person, its_run, name, kind="LLM", score=0):
    time = "2026-01-01T00:00:00Z"
    body = {"experiment_run_id": global_id("ExperimentRun", its_run.id), "name": name}
    body |= {"annotator_kind": kind, "start_time": time, "end_time": time}
    return httpx.post(
        f"{team(person)}/v1/experiment_evaluations",
        json=body | {"result": {"score": score}},
        headers={"authorization": f"Bearer {team.keys[person]}"},
    )


@pytest.mark.parametrize("team", ["team.db", "postgres"], indirect=True)
def test_phoenixs_route_cannot_put_a_score_in_a_labels_place(team):
    experiment = run(numbers(2), double, client=team("first"))
    labelled, other = experiment.runs.values()
    eb.add_evaluation(labelled, "quality", True)
    for each in (labelled, other):
        refusal = post(team, "second", each, "quality")
        assert (refusal.status_code, "belongs to people's labels" in refusal.text) == (422, True)
    assert post(team, "second", labelled, "quality", "HUMAN").is_success
    assert labels(experiment, team()) == {("first", 1), ("second", 0)}


@pytest.mark.slow
def test_a_copy_cannot_put_a_score_in_a_labels_place(team, cli):
    experiment = run(numbers(1), double)
    cli("copy", experiment.id, team("first"))
    eb.add_evaluation(only_run(experiment).id, "correct", False, client=team("second"))
    eb.evaluate_experiment(experiment, [correct], progress=False)
    assert "people's labels" in cli("copy", experiment.id, team("first"), code=2).stderr
    assert labels(experiment, team()) == {("second", 0)}


@pytest.mark.slow
def test_a_copied_label_stays_one_persons_there_and_back(team, cli):
    experiment, url = run(numbers(1), double), team("first")
    its_run = only_run(experiment).id
    eb.add_evaluation(its_run, "quality", 1)
    cli("copy", experiment.id, url)
    assert labels(experiment, url) == {("first", 1)}
    assert "already has" in cli("copy", experiment.id, url).stderr

    eb.add_evaluation(its_run, "quality", 2, client=url)
    cli("copy", experiment.id, url)
    assert labels(experiment, url) == {("first", 2)}
    cli("copy", experiment.id, "store.db", "--client", url)
    assert labels(experiment) == {(None, 2)}
    eb.add_evaluation(its_run, "quality", 3)
    cli("copy", experiment.id, url)
    assert labels(experiment, url) == {("first", 3)}


@pytest.mark.slow
def test_nobody_signs_a_nameless_label_that_the_server_had(team, cli):
    experiment = run(numbers(1), double, client=team())
    eb.add_evaluation(only_run(experiment), "quality", 1)
    url = team("second")
    cli("copy", experiment.id, "store.db", "--client", url)
    cli("copy", experiment.id, url)
    reusing = run(numbers(1), double, reuse=experiment.id, client=url)
    assert labels(experiment, url) == labels(reusing, url) == {(None, 1)}


def test_a_copy_names_the_tags_that_it_leaves(cli):
    experiment = eb.tag_experiment(run(numbers(1), double), "production")
    said = " ".join(cli("copy", experiment.id, "b.db").stderr.split())
    assert "@production stayed behind" in said
    assert f"evalbook experiments tag {experiment.id} production --client" in said
    eb.tag_experiment(experiment.id, "production", client="b.db")
    assert json.loads(cli("copy", experiment.id, "b.db", "--json").stdout)["tags_left"] == []


@pytest.mark.slow
@pytest.mark.parametrize("how", ["scoring again", "Phoenix's route", "a copy"])
def test_an_experiment_shows_who_replaced_its_scores(team, cli, how):
    def rescored():
        shown = cli("experiments", "show", baseline.id, "--client", team(), "--json").stdout
        return [(each["evaluator"], each["by"]) for each in json.loads(shown)["rescored"]]

    baseline = eb.tag_experiment(run(numbers(2), double, [correct], client=team("first")), "main")
    url, edited = team("second"), {"correct": lambda output: False}
    eb.evaluate_experiment(baseline.id, {"new": lambda output: 1}, client=url, progress=False)
    assert rescored() == []
    url = team("second")
    if how == "scoring again":
        eb.evaluate_experiment(baseline.id, edited, client=url, progress=False)
    elif how == "a copy":
        cli("copy", baseline.id, "store.db", "--client", url)
        eb.evaluate_experiment(baseline.id, edited, progress=False)
        cli("copy", baseline.id, url)
    else:
        for each in eb.get_experiment(baseline.id, client=url).runs.values():
            post(team, "second", each, "correct", "CODE").raise_for_status()
    eb.resume_experiment(baseline.id, double, client=team("first"), progress=False)
    assert rescored() == [("correct", "second")]
    shown = cli("experiments", "show", "@main", "--client", team()).stdout
    assert "second replaced scores of 'correct' on " in shown
    key = {"authorization": f"Bearer {team.keys['first']}"}
    page = httpx.get(f"{url}/experiments/{baseline.id}", headers=key).text
    assert "replaced by <bdi>second</bdi>" in page
