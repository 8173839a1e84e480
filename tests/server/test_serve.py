"""`evalbook serve`, and the remote store when things go wrong."""

import json
import signal
import socket
import threading

import httpx
import pytest
from servers import ServerProcess, free_port, postgres, postgres_server, served  # noqa: F401
from support import double, numbers, outputs, run, wait_until

import evalbook as eb
from evalbook.rows.results import RunRow
from evalbook.server.rpc import Uploads
from evalbook.store import retrying, wire


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_eight_writers_lose_and_double_nothing_when_the_server_is_killed(
    kind, request, start, home
):
    location = request.getfixturevalue("postgres") if kind == "postgres" else home / "team.db"
    with ServerProcess(location) as server:
        eb.create_dataset("d", numbers(60), client=server.url)
        writers = start(
            """
            import multiprocessing, os, sys, time
            import evalbook.store.remote
            from evalbook import run_experiment

            def task(input):
                with open(f"calls-{os.getpid()}", "a") as calls:
                    print(input, file=calls)
                while input == 50 and not os.path.exists("killed"):
                    time.sleep(0.01)
                time.sleep(0.002)
                return 2 * input

            def work():
                same = {"same": lambda output, expected: output == expected}
                run_experiment("d", task, same, client=sys.argv[1], progress=False)

            workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(8)]
            [worker.start() for worker in workers]
            sys.exit(any([worker.join() or worker.exitcode for worker in workers]))
            """,
            server.url,
        )
        try:
            wait_until(lambda: len(list(home.glob("calls-*"))) == 8)
            server.stop()
        finally:
            (home / "killed").touch()
        server.start()
        stderr = writers.communicate(timeout=90)[1]
        assert (writers.returncode, stderr.count("Trying again") >= 8) == (0, True), stderr
        experiments = eb.list_experiments(client=server.url)
        assert [each.status for each in experiments] == ["COMPLETED"] * 8
        for each in experiments:
            assert (outputs(each), len(each.evaluation_runs)) == (list(range(0, 120, 2)), 60)
        assert [len(path.read_text().split()) for path in home.glob("calls-*")] == [60] * 8

        how, code = (signal.SIGTERM, 0) if kind == "sqlite" else (signal.SIGINT, 130)
        assert "Traceback" not in server.stop(how)
        assert (server.process.returncode, list(home.glob("team.db-*"))) == (code, [])


def test_an_upload_that_the_server_forgot_is_sent_again(monkeypatch):
    take, forgotten = Uploads.take, []

    def forgetful(self, name):
        if not forgotten:
            forgotten.append(take(self, name).close())
        return take(self, name)

    monkeypatch.setattr(Uploads, "take", forgetful)
    monkeypatch.setattr(wire, "PART_BYTES", 20_000)
    with served("team.db") as url:
        dataset = eb.create_dataset("d", iter(numbers(700)), client=url)
        assert ([each.input for each in dataset], len(forgotten)) == (list(range(700)), 1)


def test_a_run_goes_on_when_the_servers_database_restarts(postgres, caplog):  # noqa: F811
    stopped = threading.Event()

    def task(input):
        if input == 1:
            postgres_server().stop()
            stopped.set()
        if input == 2:
            try:
                wait_until(lambda: stopped.is_set() and "Trying again" in caplog.text)
            finally:
                postgres_server().start()
        return input

    with served(postgres) as url:
        assert outputs(run(numbers(4), task, client=url, concurrency=2)) == [0, 1, 2, 3]


@pytest.mark.slow
def test_only_a_server_that_was_reached_is_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(retrying, "RETRY_SECONDS", 0.1)
    with pytest.raises(eb.StoreError, match="does not answer"):
        eb.list_datasets(client=f"http://127.0.0.1:{free_port()}")
    assert "Trying again" not in caplog.text
    with served("team.db") as url:
        ran = run(numbers(1), double, client=url)
    for _ in range(2):
        with pytest.raises(eb.StoreError, match="does not answer"):
            ran.summary()
    assert caplog.text.count("Trying again") == 1


def test_another_release_or_another_program_is_named(monkeypatch, model):
    with served("team.db") as url, monkeypatch.context() as patch:
        request = httpx.Request
        other = {wire.VERSION_HEADER: "other"}
        patch.setattr(httpx, "Request", lambda *at, **_: request(*at, headers=other))
        with pytest.raises(eb.StoreError, match="same release"):
            eb.list_datasets(client=url)
    model.respond = lambda body: []
    with pytest.raises(eb.StoreError, match="Is that the URL of `evalbook serve`"):
        eb.list_datasets(client=model.url)


def test_a_malformed_call_is_refused_and_stores_nothing():
    draft = json.dumps({"draft": {"name": "d"}})
    example = [0, "id", "digest", "pairing", "[]", 0, "{}", "1", "2", "{}"]
    cut_off = RunRow("e", 0, 1, "id", "trace", 0, 0, output="{")
    calls = [
        ("__init__", "{}", 404),
        ("datasets", "", 422),
        ("datasets", '{"reference": 5}', 422),
        ("datasets", '{"reference": "\\ud800"}', 422),
        ("datasets", "[" * 100_000, 422),
        ("spans", json.dumps({"trace_ids": ["t"] * 501}), 400),
        ("runs", json.dumps({"query": {"experiment_id": "e", "limit": -1}}), 400),
        ("put_version", f"{draft}\n{json.dumps([example])}\n[[1]]", 422),
        ("put_version", f"{draft}\n{json.dumps([[*example[:-1], '{']])}", 422),
        ("write", json.dumps({"batches": [{"experiment_id": "e", "runs": [cut_off]}]}), 422),
    ]
    with (
        served("team.db") as url,
        httpx.Client(headers={wire.VERSION_HEADER: wire.VERSION}) as http,
    ):
        for method, body, status in calls:
            response = http.post(f"{url}{wire.CALLS_PATH}/{method}", content=body)
            assert response.status_code == status, (method, response.text)
        assert eb.list_datasets(client=url) == []


def test_serve_refuses_what_cannot_work(cli, home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in cli("serve", "--port", port, code=2).output
        assert "already" in cli("serve", "--client", f"http://127.0.0.1:{port}", code=2).output
    (home / "store.db").write_text("not a database " * 20)
    assert "not an evalbook store" in cli("serve", "--port", 0, code=2).output
