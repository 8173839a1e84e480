"""A store that is away, locked, shared with others, or written by another release."""

import csv
import dataclasses
import itertools
import json
import re
import threading
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
from servers import postgres, postgres_server, served  # noqa: F401
from sqlalchemy import select
from support import correct, double, numbers, only_run, outputs, run, wait_until
from test_store_files import engine_of, execute, location  # noqa: F401

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.results import Batch
from evalbook.store import liveness, retrying
from evalbook.store.protocol import Outage, RunFilter, RunQuery
from evalbook.store.sql import SqlStore, sqlite, tables
from evalbook.store.sql.postgres import Postgres

# ruff: noqa: F811


def test_a_run_goes_on_when_postgres_restarts(postgres, caplog):
    calls = []

    def task(input):
        calls.append(input)
        if input == 2:
            postgres_server().stop()
            try:
                finished.set()
                wait_until(lambda: "Trying again" in caplog.text)
            finally:
                postgres_server().start()
        if input == 3:
            finished.wait(60)
        return 2 * input

    finished = threading.Event()
    experiment = run(numbers(6), task, [correct], client=postgres, concurrency=2)
    assert (experiment.status, outputs(experiment)) == ("COMPLETED", [0, 2, 4, 6, 8, 10])
    assert (sorted(calls), len(experiment.evaluation_runs)) == (list(range(6)), 6)


def test_refused_connections_are_waited_out_but_not_for_ever(postgres, caplog, monkeypatch):
    def allow(answer):
        server._execute(f"ALTER DATABASE {postgres.rpartition('/')[2]} ALLOW_CONNECTIONS {answer}")

    server, experiment = postgres_server(), run(numbers(2), double, client=postgres)
    eb.Client(postgres).close()
    allow(False)
    with monkeypatch.context() as patch:
        patch.setattr(retrying.time, "sleep", lambda seconds: allow(True))
        assert (outputs(experiment), caplog.text.count("Trying again")) == ([0, 2], 1)
    eb.Client(postgres).close()
    allow(False)
    monkeypatch.setattr(retrying, "RETRY_SECONDS", 0.1)
    for _ in range(2):
        with pytest.raises(eb.StoreError, match=r"cannot be reached.*Check the URL"):
            outputs(experiment)
    assert caplog.text.count("Trying again") == 2


def test_every_write_may_lose_its_answer(postgres, monkeypatch):
    def twice(name):
        write, answered = getattr(SqlStore, name), itertools.cycle([False, True])

        def unanswered_at_first(*arguments, **options):
            result = write(*arguments, **options)
            if not next(answered):
                raise Outage("The answer was lost.")
            return result

        monkeypatch.setattr(SqlStore, name, unanswered_at_first)

    eb.list_datasets(client=postgres)
    for name in ("put_version", "edit_dataset", "add_experiment", "replace_experiment", "write"):
        twice(name)
    dataset = eb.create_dataset("d", iter(numbers(2)), client=postgres).add_examples(numbers(3)[2:])
    experiment = eb.evaluate_experiment(run(dataset, double, [correct]), [correct], progress=False)
    assert (len(dataset.versions()), len(eb.list_experiments(dataset))) == (2, 1)
    assert (experiment.status, outputs(experiment)) == ("COMPLETED", [0, 2, 4])
    assert len(experiment.evaluation_runs) == 3


def test_an_extensions_table_is_no_obstacle(postgres):
    execute(postgres, "CREATE TABLE spatial_ref_sys (x int)")
    execute(postgres, "ALTER EXTENSION plpgsql ADD TABLE spatial_ref_sys")
    assert outputs(run(numbers(2), double, client=postgres)) == [0, 2]


@pytest.mark.parametrize("rest", ["", ",public"])
def test_a_database_is_shared_as_the_refusal_says(postgres, rest):
    execute(postgres, "CREATE TABLE runs (x int); CREATE TABLE alembic_version (version_num text)")
    with pytest.raises(eb.StoreError, match="CREATE SCHEMA evalbook") as refusal:
        eb.list_datasets(client=postgres)
    url = postgres + re.search(r"\?\S+", str(refusal.value))[0] + rest
    if not rest:
        with pytest.raises(eb.StoreError, match="CREATE SCHEMA"):
            eb.create_dataset("d", numbers(1), client=url)
    execute(postgres, "CREATE SCHEMA evalbook")
    assert outputs(run(numbers(2), double, client=url)) == [0, 2]
    with psycopg.connect(postgres) as connection:
        assert connection.execute("SELECT count(*) FROM public.runs").fetchone() == (0,)


def test_a_statement_timeout_is_named(postgres):
    dataset = eb.create_dataset("d", numbers(1), client=postgres)
    hurried = SqlStore(Postgres(f"{postgres}?options=-cstatement_timeout%3D500", "hurried"))
    with store_of(eb.Client(postgres)).database.writing(), pytest.raises(eb.StoreError) as error:
        hurried.delete_dataset(dataset.id)
    assert "statement_timeout" in str(error.value).partition("cannot be used")[2]
    assert "privileges" not in str(error.value)


def test_another_drivers_option_is_named(postgres):
    with pytest.raises(eb.UsageError, match=r"option 'pgbouncer'.*Remove it"):
        eb.list_datasets(client=f"{postgres}?sslmode=disable&pgbouncer=true")


def running_elsewhere(store, **changes):
    """The newest experiment, as if its owner on another machine had long been silent."""
    owner = dataclasses.replace(liveness.new_owner(), machine="another")
    changes = {"status": "RUNNING", "owner": owner, **changes}
    store.replace_experiment(dataclasses.replace(store.experiments()[0], **changes), None)
    with store.database.writing() as connection:
        connection.exec_driver_sql("UPDATE experiments SET heartbeat_at = 0")
    return owner


@pytest.mark.slow
def test_silence_is_not_death_while_the_store_is_locked(location):
    experiment, store = run(numbers(1), double, client=location), store_of(eb.Client(location))
    running_elsewhere(store)
    with store.database.writing():
        assert eb.get_experiment_info(experiment).status == "RUNNING"
    assert eb.get_experiment_info(experiment).status == "INTERRUPTED"


@pytest.mark.slow
def test_a_long_wait_for_the_lock_is_announced_once(caplog, monkeypatch):
    monkeypatch.setattr(sqlite, "NOTICE_SECONDS", 0)
    eb.create_dataset("d", numbers(1))
    waiting = threading.Thread(target=eb.create_dataset, args=("e", numbers(1)))
    with store_of(eb.Client()).database.writing():
        waiting.start()
        wait_until(lambda: "has locked" in caplog.text)
    waiting.join()
    assert (caplog.text.count("has locked"), len(eb.list_datasets())) == (1, 2)


@pytest.mark.parametrize("changes", [{}, {"owner": None}], ids=["own", "posted"])
def test_a_label_is_no_heartbeat(location, changes):
    experiment, store = run(numbers(1), double, client=location), store_of(eb.Client(location))
    owner = running_elsewhere(store, **changes)
    eb.add_evaluation(only_run(experiment), "good", True)
    assert eb.get_experiment_info(experiment).status == "INTERRUPTED"
    rows = store.runs(RunQuery(experiment.id))
    store.write([Batch(experiment.id, runs=rows) if changes else Batch(experiment.id, owner.token)])
    assert eb.get_experiment_info(experiment).status == "RUNNING"


def test_one_batch_of_a_former_owner_refuses_the_whole_write(location):
    first, second = (run(numbers(1), double, client=location) for _ in range(2))
    store = store_of(eb.Client(location))
    (row,) = store.runs(RunQuery(first.id))
    changed = Batch(first.id, runs=[row._replace(output="7")])
    with pytest.raises(eb.StoreError, match=f"{second.id} was deleted, or another process"):
        store.write([changed, Batch(second.id, "former owner")])
    assert store.runs(RunQuery(first.id)) == [row]


def test_a_withdrawn_label_is_as_if_never_given(location):
    silent = eb.as_evaluator(lambda output: None, name="asks", kind="HUMAN")
    experiment = run(numbers(2), double, [silent], client=location)
    for each in experiment.runs.values():
        eb.add_evaluation(each, "good", True)
    eb.add_evaluation(each, "good", None)
    metrics = experiment.summary().metrics
    assert (metrics["good"].scored, metrics["good"].skipped, metrics["asks"].skipped) == (1, 0, 2)
    names = [list(each.evaluations) for each in experiment.runs.values()]
    assert (names, len(experiment.evaluation_runs)) == ([["asks", "good"], ["asks"]], 3)


@pytest.mark.slow
def test_an_interrupted_scoring_shows_only_new_scores_everywhere(location, cli):
    def old(input):
        return [{"name": "a", "score": 1 / (3 - input)}, {"name": "dropped", "score": 0}]

    def new(input):
        if input == 2 and not stops:
            stops.append(input)
            raise KeyboardInterrupt
        return [{"name": "a", "score": 5}]

    stops, experiment = [], run(numbers(4), double, {"judge": old}, client=location)
    cli("copy", experiment.id, "copy.db", "--client", location)
    with pytest.raises(KeyboardInterrupt):
        eb.evaluate_experiment(experiment, {"judge": new}, progress=False, concurrency=1)
    cli("copy", experiment.id, "copy.db", "--client", location)
    with served(location) as url:
        for each in (eb.get_experiment(experiment.id, client=at) for at in (url, "copy.db")):
            assert [list(run.evaluations) for run in each.runs.values()] == [["a"], ["a"], [], []]
            assert (len(each.evaluation_runs), list(each.summary().metrics)) == (2, ["a"])
    experiment.export("runs.csv")
    rows = list(csv.DictReader(Path("runs.csv").read_text("utf-8-sig").splitlines()))
    assert [row["a.score"] for row in rows] == ["5.0", "5.0", "", ""]
    assert "dropped.score" not in rows[0]
    store = store_of(eb.Client(location))
    [record] = store.experiments()
    assert store.group_errors(record.id) == []
    assert store.find_runs(record, RunFilter(lowest=0), 0, 9)[1] == 2

    eb.evaluate_experiment(experiment, {"judge": new}, progress=False)
    assert [row.name for row in store.evaluations(record.id, [2, 3], outdated=True)] == ["a", "a"]


@pytest.mark.slow
def test_fields_of_a_newer_release_outlive_a_write(location):
    def stored():
        with engine_of(location).connect() as connection:
            return json.loads(connection.scalar(select(tables.experiments.c.document)))

    experiment = run(numbers(1), double, [correct], client=location)
    document = stored() | {"novelty": {"a": [1]}}
    document["task"]["novelty"] = document["evaluators"]["correct"]["code"]["novelty"] = 2
    with engine_of(location).begin() as connection:
        connection.execute(tables.experiments.update().values(document=json.dumps(document)))
    with served(location) as url:
        eb.evaluate_experiment(experiment.id, [correct], client=url, progress=False)
    after = stored()
    evaluator = after["evaluators"]["correct"]
    assert (after["novelty"], after["task"]["novelty"]) == ({"a": [1]}, 2)
    assert (evaluator["code"]["novelty"], evaluator["revision"]) == (2, 1)


def open_files(home):
    paths = (Path(each.path) for each in psutil.Process().open_files())
    return {path.name for path in paths if path.parent == home and path.suffix == ".db"}


def test_a_closed_client_holds_no_file_and_still_works(home):
    with eb.Client("mine.db") as client:
        experiment = run(numbers(2), double, client=client)
        assert open_files(home) == {"mine.db"}
    assert (open_files(home), [path.name for path in home.glob("mine*")]) == (set(), ["mine.db"])
    assert outputs(experiment) == [0, 2]


@pytest.mark.parametrize("kind", ["postgres", "server"])
def test_a_closed_client_holds_no_connection(postgres, kind):
    with served("team.db") as url, eb.Client(url if kind == "server" else postgres) as client:
        port = urlsplit(url if kind == "server" else postgres).port

        def connections():
            found = psutil.Process().net_connections()
            return sum(bool(each.raddr) and each.raddr.port == port for each in found)

        before = connections()
        dataset = eb.create_dataset("d", numbers(2), client=client)
        assert connections() > before
        client.close()
        assert connections() <= before
        assert len(list(dataset)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["main.db", "whole.db"])
def test_a_file_that_is_only_read_is_not_held_open(home, name):
    with eb.Client("whole.db") as client:
        run(numbers(8), double, [correct], client=client).export("main.db")
    candidate = run(numbers(8), lambda input: -1, [correct])
    comparison, baseline = eb.compare(name, candidate), eb.get_experiment(name)
    assert (len(list(comparison.regressions("correct"))), len(outputs(baseline))) == (8, 8)
    assert (open_files(home), list(home.glob(f"{name}-*"))) == ({"store.db"}, [])
