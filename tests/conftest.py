import gc
import os
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from sending import request, saved
from servers import postgres_server, served
from support import Log, ModelServer

from evalbook.cli import main

SLOW_FIXTURES = {"browser", "postgres", "cluster", "start"}
SLOW_CASES = {"postgres", "remote", "server", "dask", "processes"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a folder and a default store of its own, and nobody's keys or endpoints."""
    for name in list(os.environ):
        if name.startswith(("EVALBOOK_", "OPENAI_", "ANTHROPIC_", "OTEL_", "PHOENIX_", "DASK_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("EVALBOOK_URL", str(tmp_path / "store.db"))
    return tmp_path


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def model(monkeypatch):
    """A chat model on loopback, which the openai SDK finds by its usual variables."""
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        yield server


@pytest.fixture
def cli():
    """Run a command in this process, and check its exit code."""

    def run(*arguments, code=0, input=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def send(cli):
    """Store production's spans, which `sending` makes."""
    return lambda *spans, **more: cli("traces", "import", saved(request(*spans, **more))).stdout


@pytest.fixture(params=["sqlite", "postgres", "remote"])
def anywhere(request, home, monkeypatch):
    """Each kind of store, as the default."""
    if request.param == "sqlite":
        yield
        return
    is_remote = request.param == "remote"
    with served(home / "store.db") if is_remote else postgres_server().database() as url:
        monkeypatch.setenv("EVALBOOK_URL", url)
        yield


@pytest.fixture(scope="module")
def cluster():
    """Two Dask workers of one thread each."""
    from clusters import local_cluster  # Some tests run without the extras.

    with local_cluster(2) as client:
        yield client


@pytest.fixture
def start(home):
    """Start Python code in a process of its own, which does not outlive the test."""
    processes = []

    def start(code, *arguments):
        path = home / f"script_{len(processes)}.py"
        path.write_text("import evalbook as eb\n" + textwrap.dedent(code))
        command = [sys.executable, path, *map(str, arguments)]
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def script(start):
    """Run Python code in a new process, and return what it printed."""

    def run(code, *arguments):
        process = start(code, *arguments)
        stdout, stderr = process.communicate(timeout=90)
        assert process.returncode == 0, stderr
        return stdout.strip()

    return run


def pytest_collection_modifyitems(items):
    """`make test` leaves out what needs another program, or another store than SQLite."""
    for item in items:
        given = getattr(item, "callspec", None) and item.callspec.params.values()
        named = {each for each in given or () if isinstance(each, str)}
        if named & SLOW_CASES or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or each collection goes through every library that any test has imported.
