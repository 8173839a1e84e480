"""What each role may do, on every route and with every store call."""

import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from opentelemetry import trace
from servers import make_key, served
from support import correct, double, numbers, outputs, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.keys import ROLES
from evalbook.rows.results import TASK, Batch, EntryRow, Superseded
from evalbook.server import permissions
from evalbook.server.app import create_app
from evalbook.server.phoenix.shapes import global_id
from evalbook.store import wire
from evalbook.store.protocol import Forbidden, RunQuery, VersionDraft


@pytest.fixture
def keys():
    return {role: make_key(f"the {role}", role) for role in ROLES}


@pytest.fixture
def team(home, keys, monkeypatch):
    """Gives the server's URL, and sets the key of a role."""
    with served(home / "store.db") as url:

        def as_role(role):
            monkeypatch.setenv("EVALBOOK_API_KEY", keys[role])
            return url

        yield as_role


def contents():
    with closing(sqlite3.connect("store.db")) as connection:
        return list(connection.iterdump())


def routes_of(app):
    found = iter_route_contexts(app.routes)
    return {f"{method} {route.path_format}" for route in found for method in route.methods}


def test_every_route_and_store_call_declares_its_role():
    assert routes_of(create_app(store_of(eb.Client()), None)) == permissions.ROUTES.keys()
    assert wire.METHODS.keys() == permissions.ROLE_FOR_CALL.keys()
    opened = {route.split()[1] for route, role in permissions.ROUTES.items() if role is None}
    assert opened == {"/healthz", "/sign-in", "/sign-out"}
    viewed = {route for route, role in permissions.ROUTES.items() if role == "viewer"}
    assert {each for each in viewed if not each.startswith("GET ")} == {"POST /rpc/calls/{method}"}
    for name, role in (permissions.ROUTES | permissions.ROLE_FOR_CALL).items():
        assert role == "admin" or not name.lower().startswith(("delete", "clear")), name


def test_what_is_not_declared_is_for_admins_only(keys, monkeypatch):
    monkeypatch.delitem(permissions.ROUTES, "GET /v1/datasets")
    monkeypatch.delitem(permissions.ROLE_FOR_CALL, "cache_outline")
    http = TestClient(create_app(store_of(eb.Client()), None))
    for role, status in [("editor", 403), ("admin", 200)]:
        headers = {"authorization": f"Bearer {keys[role]}", wire.VERSION_HEADER: wire.VERSION}
        assert http.get("/v1/datasets", headers=headers).status_code == status
        called = http.post("/rpc/calls/cache_outline", json={}, headers=headers)
        assert called.status_code == status


@pytest.mark.slow
def test_every_route_and_store_call_with_no_key_a_revoked_key_and_each_role(keys):
    experiment, store = run(numbers(2), double, [correct]), store_of(eb.Client())
    revoked, (record,) = make_key("gone", "admin"), store.experiments()
    store.revoke_key("gone")
    store.put_cache_entries([EntryRow("k", 1, "", "", "{}", "1")])
    ids = {
        "reference": experiment.id,
        "run_id": next(iter(experiment.runs)),
        "dataset_id": global_id("Dataset", experiment.dataset_id),
        "experiment_id": global_id("Experiment", experiment.id),
        "method": "datasets",
    }
    # These would change the store if they were let through.
    forms = {"POST /experiments/{reference}/labels": {"run": ids["run_id"], "choice": "[1, null]"}}
    arguments = {
        "put_version": {"draft": VersionDraft("new")},
        "edit_dataset": {"dataset_id": experiment.dataset_id, "remove": ["0"]},
        "add_experiment": {"record": replace(record, id="another")},
        "replace_experiment": {"record": replace(record, name="renamed"), "token": None},
        "write": {"batches": [Batch(record.id)]},
        "put_judgements": {"experiment_id": record.id, "values": {"a": "1"}},
        "put_cache_entries": {"entries": [EntryRow("new", 1, "", "", "{}", "1")]},
        "clear_cache": {"before": None},
        "add_key": {"name": "new", "role": "admin", "digest": "0" * 64},
        "revoke_key": {"name": "the viewer"},
        "delete_experiment": {"experiment_id": record.id},
        "delete_dataset": {"dataset_id": experiment.dataset_id},
    }
    requests = []
    for route, role in permissions.ROUTES.items():
        method, path = re.sub(r"{(\w+)}", lambda name: ids.get(name[1], "x"), route).split()
        if role is not None:
            requests.append((role, method, path, {"data": forms.get(route)}))
    for name, role in permissions.ROLE_FOR_CALL.items():
        body = {"content": wire.dumps(arguments.get(name, {}))}
        requests.append((role, "POST", f"/rpc/calls/{name}", body))

    def send(key, method, path, body):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        headers[wire.VERSION_HEADER] = wire.VERSION
        return http.request(method, path, headers=headers, **body).status_code

    with TestClient(create_app(store, None), "http://127.0.0.1", follow_redirects=False) as http:
        before = contents()
        for needed, *request in requests:
            assert (send(None, *request), send(revoked, *request)) == (401, 401), request
            for role in ROLES[: ROLES.index(needed)]:
                assert send(keys[role], *request) == 403, (role, request)
            if needed == "viewer":
                assert send(keys["viewer"], *request) not in (401, 403), request
        assert contents() == before
        for role in ROLES[1:]:
            for needed, *request in requests:
                if ROLES.index(needed) <= ROLES.index(role):
                    assert send(keys[role], *request) not in (401, 403), (role, request)
    assert eb.list_experiments() == []


@pytest.mark.slow
def test_an_editor_runs_resumes_rescores_reuses_and_imports_but_does_not_delete(team):
    url, broken = team("editor"), eb.create_dataset("n", numbers(3), client=team("editor"))
    first = run(broken, lambda input: 2 * input * input // input, [correct])
    assert outputs(first) == [None, 2, 4]
    options = {"progress": False, "client": url}
    resumed = eb.resume_experiment(first, double, [correct], allow_changed=True, **options)
    assert outputs(resumed) == [0, 2, 4]
    scored = eb.evaluate_experiment(first, {"correct": lambda output: output > 0}, **options)
    assert scored.summary().metrics["correct"].mean == pytest.approx(2 / 3)
    assert outputs(run(broken, double, reuse=run(broken, double))) == [0, 2, 4]
    imported = eb.import_experiment([{"input": 1, "output": 2}], client=url)
    store_of(eb.Client(url)).put_cache_entries([EntryRow("k", 1, "", "", "{}", "1")])
    before = contents()
    for delete in (
        lambda: eb.delete_experiment(first),
        lambda: eb.delete_experiment(imported),
        lambda: eb.delete_dataset("n", force=True, client=url),
        lambda: eb.clear_cache(client=url),
    ):
        with pytest.raises(eb.StoreError, match="role admin, and the key 'the editor' has the"):
            delete()
    assert contents() == before


def test_an_editors_failed_import_leaves_nothing(team):
    with pytest.raises(eb.UsageError):
        rows = [{"input": 1, "output": 2}]
        eb.import_experiment(rows, [lambda missing, other: 1], client=team("editor"))
    assert (eb.list_experiments(), eb.list_datasets()) == ([], [])


@pytest.mark.slow
def test_an_editors_calls_cannot_stand_in_for_deleting(team):
    def traced(input):
        with trace.get_tracer("test").start_as_current_span("step"):
            return input

    theirs = eb.import_experiment([{"input": 1, "output": 2}], client=team("admin"))
    unused = eb.create_dataset("unused", numbers(1), client=team("editor"))
    own, other = (run(numbers(2), traced, [correct], client=team("editor")) for _ in range(2))
    store = store_of(eb.Client(team("editor")))
    (record,), (row, _) = store.experiments(own.id), store.runs(RunQuery(own.id))
    before = contents()
    for changes in (
        {"selection": replace(record.selection, dataset_id=unused.id)},
        {"evaluators": {}},
        {"imported": store.experiments(theirs.id)[0].imported},
    ):
        with pytest.raises(Forbidden):
            store.replace_experiment(replace(record, **changes), None)
    with pytest.raises(Forbidden, match="output of a run that succeeded"):
        store.write([Batch(own.id, runs=[row._replace(output="7")])])
    for experiment in (theirs, own):
        store.discard_import(experiment.id)
        store.discard_dataset(experiment.dataset_id)
    store.discard_dataset(unused.id)
    assert contents() == before
    trace_id = next(iter(other.runs.values())).trace_id
    store.write([Batch(own.id, superseded=[Superseded(9, 1, trace_id, TASK)])])
    assert [span.name for span in store.spans([trace_id])] == ["step"]


@pytest.mark.slow
def test_a_labeller_stores_labels_and_nothing_else(team):
    experiment = run(numbers(2), double, [correct, lambda output: {"name": "named", "score": 1}])
    url, run_id = team("labeller"), next(iter(experiment.runs))
    store = store_of(eb.Client(url))
    score, row = store.evaluations(experiment.id, [0])[0], store.runs(RunQuery(experiment.id))[0]
    label, before = score._replace(kind="HUMAN", name="mine", evaluator="mine"), contents()
    for batch in (
        {"evaluations": [score._replace(score=0)]},
        {"evaluations": [label._replace(name="correct", evaluator="correct")]},
        {"evaluations": [label._replace(name="named", evaluator="named")]},
        {"evaluations": [label._replace(ordinal=9)]},
        {"evaluations": [label._replace(cost=-5.0)]},
        {"evaluations": [label], "runs": [row]},
        {"superseded": [Superseded(0, 1, row.trace_id, TASK)]},
    ):
        with pytest.raises(Forbidden, match="role editor"):
            store.write([Batch(experiment.id, **batch)])
    with pytest.raises(Forbidden):
        eb.add_evaluation(run_id, "judged", True, kind="LLM", client=url)
    with pytest.raises(Forbidden, match="role labeller"):
        eb.add_evaluation(run_id, "polite", True, client=team("viewer"))
    assert contents() == before
    eb.add_evaluation(run_id, "polite", True, client=team("labeller"))
    assert experiment.runs[run_id].evaluations["polite"].result.score == 1


@pytest.mark.slow
def test_the_server_says_who_made_what_and_a_copy_keeps_it(team, cli, keys):
    made = run(eb.create_dataset("n", numbers(2), client=team("editor")), double)
    assert made.created_by == "the editor"
    url = team("admin")
    store = store_of(eb.Client(url))
    (record,) = store.experiments()
    assert store.replace_experiment(replace(record, created_by="other"), None)
    assert store.add_experiment(replace(record, id="abc", created_by="other")) == "the admin"
    assert store.put_version(VersionDraft("m", created_by="other"), []).created_by == "the admin"
    eb.get_dataset("n", client=url).remove_examples(["0"])
    authors = [version.created_by for version in store.versions(made.dataset_id)]
    assert authors == ["the admin", "the editor"]
    cli("copy", made.id, "home.db", "--client", url)
    for location in (url, "home.db"):
        assert eb.get_experiment(made.id, client=location).created_by == "the editor"
        for command in (("experiments", "list"), ("datasets", "versions", "n")):
            assert "the editor" in cli(*command, "--client", location).stdout

    local = run(numbers(3), double, client="home.db")
    assert local.created_by is None
    said = [cli("copy", local.id, team("editor"), "--client", "home.db").output for _ in range(2)]
    assert said[0] != said[1] and eb.get_experiment(local.id).created_by == "the editor"

    http = TestClient(create_app(store_of(eb.Client()), None))
    http.headers["authorization"] = f"Bearer {keys['editor']}"
    dataset = f"/datasets/{made.dataset_id}"
    for path in (dataset, f"{dataset}/versions", f"/experiments/{made.id}"):
        assert "by <bdi>the editor</bdi>" in http.get(path).text
    posted = http.post("/v1/datasets/upload", json={"name": "p", "inputs": [{"a": 1}]}).json()
    http.post(f"/v1/datasets/{posted['data']['dataset_id']}/experiments", json={"name": "px"})
    through_phoenix = eb.get_experiment("px")
    assert through_phoenix.created_by == "the editor"
    assert store.versions(through_phoenix.dataset_id)[0].created_by == "the editor"


def test_pages_offer_only_the_forms_that_the_role_may_use(keys):
    examples = [{"input": n, "metadata": {"half": "ab"[n % 2]}} for n in range(60)]
    experiment = run(examples, abs, {"even": lambda output: output % 2 == 0})
    http, page = (
        TestClient(create_app(store_of(eb.Client()), None)),
        f"/experiments/{experiment.id}",
    )
    for role, forms in [("viewer", 0), ("labeller", 1), ("editor", 2)]:
        http.headers["authorization"] = f"Bearer {keys[role]}"
        text = http.get(page).text + http.get(f"{page}/labels").text
        assert ["Note (optional)" in text, "Save as a split" in text] == [forms > 0, forms > 1]
        assert f"the {role}</bdi> · {role}" in text
