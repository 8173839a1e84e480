"""An older store is upgraded safely, or read as it is where it must not change."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support import missing_program, outputs, run
from test_formats import FORMATS, open_copy, right, task  # noqa: F401
from test_store_files import engine_of

import evalbook as eb
from evalbook.store.sql import schema, tables

OUTPUTS = [2**70, 2**70, 1e-9, 1e-9, None, None]
READ_AND_WRITE = """
import sys, evalbook as eb
experiment = eb.get_experiment("kept", client=sys.argv[1])
print([run.output for run in experiment.runs.values()], experiment.summary().failed)
try:
    eb.delete_experiment(experiment)
except eb.StoreError as error:
    print(error)
"""


def copy_of(fixture, path, journal):
    shutil.copy(fixture, path)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA journal_mode={journal}")
    return path


def revision_at(location):
    with engine_of(str(location)).connect() as connection:
        return schema.revision_of(connection, location)


def bound_by_permissions():
    """The start of a command that permission bits apply to. Root has to give up a capability."""
    if os.name != "posix":
        pytest.skip("needs POSIX permissions")
    if os.geteuid():
        return []
    if not shutil.which("setpriv"):
        missing_program("setpriv")
    command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if subprocess.run([*command, "true"]).returncode:
        pytest.skip("root cannot give up its right to write every file here")
    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "journal", "folder_mode", "file_mode"),
    [
        (FORMATS[0], "WAL", 0o555, 0o444),
        (FORMATS[0], "WAL", 0o755, 0o444),
        (FORMATS[0], "DELETE", 0o555, 0o444),
        (FORMATS[-1], "WAL", 0o555, 0o644),
    ],
)
def test_a_read_only_store_reads_whole(home, fixture, journal, folder_mode, file_mode):
    (folder := home / "50% é?#").mkdir()
    path = copy_of(fixture, folder / "old.db", journal)
    before = path.read_bytes()
    path.chmod(file_mode)
    folder.chmod(folder_mode)
    command = [*bound_by_permissions(), sys.executable, "-c", READ_AND_WRITE, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith(f"{OUTPUTS} 2\n"), done.stderr
    assert "read-only" in done.stdout
    assert (path.read_bytes(), list(folder.iterdir())) == (before, [path])


@pytest.mark.slow
def test_a_read_only_store_is_read_with_its_log(home):
    (folder := home / "mount").mkdir()
    with closing(sqlite3.connect(copy_of(FORMATS[0], home / "old.db", "WAL"))) as connection:
        connection.executescript("UPDATE runs SET output = '7'")
        for path in home.glob("old.db*"):
            shutil.copy(path, folder)
            (folder / path.name).chmod(0o444)
    folder.chmod(0o555)
    command = [*bound_by_permissions(), sys.executable, "-c", READ_AND_WRITE, folder / "old.db"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith(f"{[7] * 6} 2\n"), done.stderr


@pytest.mark.slow
def test_an_exported_baseline_keeps_its_format_until_it_is_written_to(home):
    path = copy_of(FORMATS[0], home / "main.db", "DELETE")
    before = path.read_bytes()
    candidate = run(list(eb.get_dataset("quiz", client=path)), task, [right], repetitions=2)
    comparison = eb.compare("main.db", candidate)
    assert comparison.metrics["right"].difference == 0
    assert (path.read_bytes(), list(home.glob("main.db*"))) == (before, [path])

    candidate.export(path)
    assert eb.get_experiment("main.db").id == candidate.id
    copy_of(FORMATS[0], home / "next.db", "DELETE").replace(path)
    eb.add_evaluation(next(iter(eb.get_experiment("main.db").runs.values())), "new", True)
    assert eb.get_experiment("main.db").summary().metrics["new"].scored == 1
    assert revision_at(path) == tables.REVISION


UPGRADE = """
import multiprocessing, os, signal, sys
from sqlalchemy import Engine, event

@event.listens_for(Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if sys.argv[1] in statement:
        os.kill(os.getpid(), signal.SIGKILL)

def work(barrier, name):
    barrier.wait()
    eb.create_dataset(name, [{"input": 1}])

context = multiprocessing.get_context("fork")
barrier = context.Barrier(len(sys.argv[2:]))
workers = [context.Process(target=work, args=(barrier, name)) for name in sys.argv[2:]]
[worker.start() for worker in workers]
print(*[worker.join() or worker.exitcode for worker in workers])
"""


def test_an_upgrade_may_be_killed_and_then_begun_by_several_at_once(open_copy, script):  # noqa: F811
    open_copy(FORMATS[0], "PRAGMA journal_mode=WAL")
    for statement in ("ALTER TABLE", "UPDATE alembic_version"):
        assert script(UPGRADE, statement, "a") == str(-signal.SIGKILL)
        assert revision_at(os.environ["EVALBOOK_URL"]) == "0001"
    assert script(UPGRADE, "no statement", *"abcd") == "0 0 0 0"
    assert (outputs(eb.get_experiment("kept")), len(eb.list_datasets())) == (OUTPUTS, 5)
