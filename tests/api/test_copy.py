import json
import sqlite3
from contextlib import closing

import pytest
from opentelemetry import trace
from servers import PASSWORD, postgres, served  # noqa: F401
from support import correct, double, numbers, outputs, run

import evalbook as eb
from evalbook.store.sql import SqlStore


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def runs_in(experiment, client=None):
    return list(eb.get_experiment(experiment.id, client=client).runs.values())


def traced(input):
    with trace.get_tracer("test").start_as_current_span("inner"):
        return 2 * input


def test_an_experiment_travels_through_every_kind_of_store(cli, postgres):  # noqa: F811
    ran = run(numbers(5), traced, [correct], repetitions=2, experiment_name="e")
    with served("team.db") as url:
        assert PASSWORD not in cli("copy", "e", postgres).output
        cli("copy", "e", url, "--client", postgres)
        cli("copy", "e", "home.db", "--client", url)
    copy = eb.get_experiment("e", client="home.db")
    assert (copy.status, copy.dataset_version_id) == ("COMPLETED", ran.dataset_version_id)
    assert runs_in(ran, "home.db") == runs_in(ran)
    trace_id = runs_in(ran)[-1].trace_id
    assert "inner" in [span.name for span in eb.get_trace(trace_id, client="home.db")]
    assert eb.get_trace(trace_id, client="home.db") == eb.get_trace(trace_id)


def test_copying_twice_changes_nothing(cli):
    ran = run(numbers(5), traced, [correct])
    assert json.loads(cli("copy", ran.id, "b.db", "--json").stdout)["changed"]
    before = dump("b.db")
    assert not json.loads(cli("copy", ran.id, "b.db", "--json").stdout)["changed"]
    assert dump("b.db") == before


@pytest.mark.slow
def test_an_interrupted_copy_says_so_and_completes(cli, monkeypatch):
    ran, write = run(numbers(600), double, [correct]), SqlStore.write

    def interrupted(self, batches):
        if batches[0].runs[0].ordinal:
            raise KeyboardInterrupt
        write(self, batches)

    with monkeypatch.context() as patch:
        patch.setattr(SqlStore, "write", interrupted)
        cli("copy", ran.id, "b.db", code=130)
    part = eb.get_experiment(ran.id, client="b.db")
    assert (part.status, len(part.runs)) == ("INTERRUPTED", 500)
    cli("copy", ran.id, "b.db")
    assert eb.get_experiment(ran.id, client="b.db").status == "COMPLETED"
    assert runs_in(ran, "b.db") == runs_in(ran)


def test_a_copy_to_a_data_file_points_to_export(cli, home):
    refused = cli("copy", run(numbers(1), double).id, "out.csv", code=2)
    assert ("experiments export" in refused.output, (home / "out.csv").exists()) == (True, False)


def test_new_scores_arrive_and_the_copys_labels_stay(cli):
    ran = run(numbers(2), double, {"m": lambda output: eb.EvaluationResult(1, name="old")})
    cli("copy", ran.id, "b.db")
    eb.add_evaluation(runs_in(ran, "b.db")[0], "liked", True, client="b.db")
    assert "already has" in cli("copy", ran.id, "b.db").output
    eb.evaluate_experiment(ran, {"m": lambda output: 0.5}, progress=False)
    cli("copy", ran.id, "b.db")
    assert [set(each.evaluations) for each in runs_in(ran, "b.db")] == [{"m", "liked"}, {"m"}]


@pytest.mark.parametrize("change", ["resumed", "scored"])
def test_a_newer_copy_is_left_alone_and_can_come_back(change, cli):
    ran = run(numbers(3), lambda input: 2 * input + 0 // input, [correct])
    cli("copy", ran.id, "b.db")
    there = {"client": "b.db", "progress": False}
    if change == "resumed":
        eb.resume_experiment(ran.id, double, [correct], allow_changed=True, **there)
    else:
        eb.evaluate_experiment(ran.id, [correct], **there)
    before = dump("b.db")
    assert "newer results" in cli("copy", ran.id, "b.db", code=2).output
    assert dump("b.db") == before
    cli("copy", ran.id, "store.db", "--client", "b.db")
    assert runs_in(ran) == runs_in(ran, "b.db")


def test_a_running_copy_is_left_alone(cli):
    ran = run(numbers(1), lambda input: 1 / 0)
    cli("copy", ran.id, "b.db")

    def copying(input):
        return cli("copy", ran.id, "b.db", code=2).output

    resumed = eb.resume_experiment(
        ran.id, copying, allow_changed=True, client="b.db", progress=False
    )
    assert "is running" in outputs(resumed)[0]


def test_the_targets_dataset_keeps_its_current_version(cli):
    theirs = eb.create_dataset("d", numbers(9), client="b.db")
    ran = run(eb.create_dataset("d", numbers(2)), double)
    cli("copy", ran.id, "b.db")
    assert eb.get_dataset("d", client="b.db").version_id == theirs.version_id
    assert [each.id for each in eb.list_experiments("d", client="b.db")] == [ran.id]
