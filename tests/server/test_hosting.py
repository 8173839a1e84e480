"""The container's command, and the manual's commands that back up and restore."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from servers import PASSWORD, free_port, make_key, postgres, postgres_server, served  # noqa: F401
from support import ROOT, correct, double, numbers, outputs, run

import evalbook as eb
from evalbook.api.client import store_of


def search_path(*folders):
    return os.pathsep.join(map(str, [Path(sys.executable).parent, *folders, os.environ["PATH"]]))


def follow_manual(start, *folders, **variables):
    text = (ROOT / "docs" / "hosting.md").read_text()
    (command,) = re.findall(rf"^{start}.*", text, re.M)
    variables = os.environ | variables | {"PATH": search_path(*folders)}
    subprocess.run(command, shell=True, check=True, env=variables)


def everything(location):
    experiments = eb.list_experiments(client=location)
    runs = [list(each.runs.values()) for each in experiments]
    examples = [list(each) for each in eb.list_datasets(client=location)]
    return experiments, runs, examples, store_of(eb.Client(location)).keys()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_backup_of_a_served_store_restores_everything(kind, request, monkeypatch):
    location = request.getfixturevalue("postgres") if kind == "postgres" else "team.db"
    folders = [postgres_server().programs] if kind == "postgres" else []
    back_up, restore = ("pg_dump", "pg_restore") if folders else ("python -c", "rm -f")
    monkeypatch.setenv("EVALBOOK_API_KEY", make_key("admin", "admin", location))
    with served(location) as url:
        kept = run([{"input": "né\0\1", "expected": "日本"}], double, [correct], client=url)
        eb.add_evaluation(next(iter(kept.runs.values())), "polite", True)
        before = everything(url)
        follow_manual(back_up, *folders, DATABASE=location)
        eb.delete_experiment(kept)
        run(numbers(2), double, client=url)
    eb.Client(location).close()
    follow_manual(restore, *folders, DATABASE=location)
    with served(location) as url:
        assert everything(url) == before
        assert outputs(run(numbers(2), double, client=url)) == [0, 2]
    if folders:
        with postgres_server().database() as empty:
            follow_manual(restore, *folders, DATABASE=empty)
            assert everything(empty) == before


def test_the_images_command_serves_the_compose_files_database(postgres, monkeypatch):  # noqa: F811
    """Outside a container, and so on loopback and a free port."""
    port = str(free_port())
    text = (ROOT / "Dockerfile").read_text().replace("0.0.0.0", "127.0.0.1").replace("6160", port)
    program, command, check = (
        json.loads(re.search(rf"^{word} (.*)", text, re.M)[1])
        for word in ("ENTRYPOINT", "CMD", "HEALTHCHECK CMD")
    )
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    given = services["server"]["environment"]
    assert given["PGPASSWORD"] == services["database"]["environment"]["POSTGRES_PASSWORD"]
    location = given["EVALBOOK_URL"].replace("database/evalbook", postgres.partition("@")[2])
    variables = os.environ | {"EVALBOOK_URL": location, "PGPASSWORD": PASSWORD}
    options = {"env": variables | {"PATH": search_path()}, "text": True}

    key = subprocess.check_output([*program, "keys", "create", "a", "--role", "admin"], **options)
    monkeypatch.setenv("EVALBOOK_API_KEY", key)
    with subprocess.Popen([*program, *command], stdout=subprocess.PIPE, **options) as server:
        try:
            url = server.stdout.readline().strip()
            assert run(numbers(2), double, client=url).created_by == "a"
            subprocess.run(check, check=True, **options)
        finally:
            server.terminate()
    assert server.returncode == 0
