import copy
import pickle

import pytest
from support import correct, double, numbers, run

import evalbook as eb


def fails_on_thirds(input):
    if input % 3 == 0:
        raise ValueError("a third")
    return 2 * input


@pytest.mark.slow
def test_runs_are_a_mapping_across_pages():
    runs = run(numbers(400), double, [correct], repetitions=3, concurrency=50).runs
    listed = list(runs.values())
    assert [(each.output, each.repetition) for each in listed] == [
        (2 * n, repetition) for n in range(400) for repetition in (1, 2, 3)
    ]
    assert (len(runs), list(runs)) == (1200, [each.id for each in listed])
    assert runs[listed[700].id] == listed[700] == dict(runs.items())[listed[700].id]
    for absent in (
        "nothing",
        f"{listed[0].experiment_id}-0-0",
        f"{listed[0].experiment_id}-0-4",
        0,
    ):
        assert absent not in runs


@pytest.mark.slow
def test_runs_are_read_by_limit_offset_and_status():
    experiment = run(numbers(1200), fails_on_thirds, concurrency=50)

    def ids(**which):
        return [
            int(each.dataset_example_id) for each in eb.get_experiment_runs(experiment, **which)
        ]

    assert ids(limit=700, offset=3) == list(range(3, 703))
    assert ids(status="FAILED", offset=1, limit=2) == [3, 6]
    assert len(ids(status="COMPLETED")) == 800
    assert ids(limit=0) == ids(offset=10**30) == []
    with pytest.raises(eb.UsageError, match="Did you mean 'FAILED'"):
        ids(status="failed")


def test_a_name_means_the_newest_and_a_misspelt_one_gets_a_suggestion():
    first, second = (run(numbers(1), double, experiment_name="nightly") for _ in range(2))
    assert eb.get_experiment("nightly") == second
    assert eb.list_experiments() == [second, first]
    with pytest.raises(eb.NotFoundError, match="Did you mean 'nightly'"):
        eb.get_experiment("nightyl")


def test_an_object_remembers_its_store(home):
    experiment = run(eb.create_dataset("d", numbers(2), client="other.db"), double)
    info = eb.get_experiment_info(experiment)
    for holder in (experiment, info, copy.deepcopy(info), pickle.loads(pickle.dumps(experiment))):
        assert len(eb.get_experiment_runs(holder)) == 2
    assert not (home / "store.db").exists()


def test_reading_creates_no_store(home):
    assert (eb.list_datasets(), eb.list_experiments()) == ([], [])
    for read in (eb.get_dataset, eb.get_experiment, eb.get_trace, eb.delete_experiment):
        with pytest.raises(eb.NotFoundError):
            read("nothing")
    assert list(home.iterdir()) == []


def test_the_default_store_is_in_the_nearest_folder_upward(home, monkeypatch):
    monkeypatch.delenv("EVALBOOK_URL")
    experiment = run(numbers(1), double)
    (home / "deep" / "er").mkdir(parents=True)
    monkeypatch.chdir(home / "deep" / "er")
    assert eb.list_experiments() == [experiment]
    assert (home / ".evalbook" / "evalbook.db").exists()


def test_deleting_an_experiment_takes_its_traces_and_leaves_the_rest():
    kept, gone = (run(numbers(1), double, [correct]) for _ in range(2))
    (trace_id,) = (each.trace_id for each in gone.runs.values())
    eb.delete_experiment(gone)
    assert (eb.list_experiments(), len(kept.evaluation_runs)) == ([kept], 1)
    for read in (gone.summary, lambda: eb.get_trace(trace_id)):
        with pytest.raises(eb.NotFoundError):
            read()


def test_a_runs_trace_has_its_task_and_evaluations_with_errors_and_metadata():
    def broken(output):
        raise KeyError("k")

    experiment = run(numbers(2), fails_on_thirds, [correct, broken], experiment_metadata={"t": 1})
    failed, passed = experiment.runs.values()
    root, task, good, bad = spans = eb.get_trace(passed.trace_id)
    assert [(span.name, span.kind, span.status) for span in spans] == [
        ("Run", "CHAIN", "OK"),
        ("Task: fails_on_thirds", "CHAIN", "OK"),
        ("Evaluation: correct", "EVALUATOR", "OK"),
        ("Evaluation: broken", "EVALUATOR", "ERROR"),
    ]
    assert [span.parent_id for span in spans] == [None] + [root.span_id] * 3
    assert root.start_time == task.start_time <= good.start_time <= bad.end_time == root.end_time
    assert root.attributes["metadata"] == '{"t":1}'
    assert root.attributes["evalbook.experiment.id"] == experiment.id
    assert (task.attributes["input.value"], task.attributes["output.value"]) == ("1", "2")
    assert "raise KeyError" in bad.events[0]["attributes"]["exception.stacktrace"]
    assert [(span.status, span.status_message) for span in eb.get_trace(failed.trace_id)] == [
        ("ERROR", "ValueError: a third")
    ] * 2
