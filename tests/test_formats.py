"""A store from each released format opens whole. The files in formats/ never change."""

import shutil

import pytest
from opentelemetry import trace
from support import ROOT

import evalbook as eb
from evalbook.store.tables import REVISION

FORMATS = sorted((ROOT / "tests" / "formats").glob("*.db"))
FIRST = [
    {"question": "é\x00", "answer": 2**70, "topic": "a", "part": "dev"},
    {"question": {"n": [1.5, None]}, "answer": 1e-9, "topic": "b", "part": "test"},
]
SECOND = [*FIRST, {"question": "third", "answer": 3, "topic": "b", "part": "test"}]
ROLES = {
    "input_keys": ["question"],
    "output_keys": ["answer"],
    "metadata_keys": ["topic"],
    "split_key": "part",
}


def task(input, expected):
    if input["question"] == "third":
        raise ValueError("no third")
    attributes = {"llm.model_name": "m", "llm.token_count.prompt": 10}
    trace.get_tracer("fixture").start_span("call", attributes=attributes).end()
    return expected["answer"]


def right(output, expected):
    return output == expected["answer"], "same", "They are equal."


def write_fixture(path):
    """How each file was made, by the release of its format."""
    eb.create_dataset("quiz", FIRST, **ROLES, client=path)
    experiment = eb.run_experiment(
        eb.create_dataset("quiz", SECOND, **ROLES, client=path),
        task,
        [eb.as_evaluator(right, bounds=(0, 1))],
        experiment_name="kept",
        experiment_metadata={"seed": 1},
        repetitions=2,
        prices={"m": (1000, 0)},
        summary_evaluators={"count": lambda outputs: len(outputs)},
    )
    eb.add_evaluation(next(iter(experiment.runs.values())), "human", True)


@pytest.fixture(params=FORMATS, ids=lambda path: path.stem)
def old_store(request, home):
    shutil.copy(request.param, home / "store.db")


def test_the_current_format_has_a_fixture():
    assert FORMATS[-1].stem == REVISION


def test_its_datasets_read_whole_and_keep_their_ids(old_store):
    current = eb.get_dataset("quiz")
    assert [example.dataset_row for example in current] == SECOND
    assert len(eb.get_dataset("quiz", splits=["test"])) == 2
    assert eb.create_dataset("quiz", SECOND, **ROLES).version_id == current.version_id
    assert len(eb.create_dataset("quiz", FIRST, **ROLES).versions()) == 2


def test_its_experiment_reads_whole_and_goes_on(old_store):
    experiment = eb.get_experiment("kept")
    first, *_, last = runs = list(experiment.runs.values())
    assert [run.output for run in runs] == [2**70, 2**70, 1e-9, 1e-9, None, None]
    assert (experiment.metadata, last.error) == ({"seed": 1}, "ValueError: no third")
    assert first.evaluations["right"].result.explanation == "They are equal."
    assert (first.evaluations["human"].kind, first.usage) == ("HUMAN", eb.Usage(10, 0, 0.01))
    names = [span.name for span in eb.get_trace(first.trace_id)]
    assert names == ["Run", "Task: task", "call", "Evaluation: right"]
    summary = experiment.summary()
    assert (summary.metrics["right"].mean, summary.totals["count"].score) == (2 / 3, 6)

    with pytest.raises(eb.UsageError, match="allow_changed"):
        eb.resume_experiment(experiment, abs)
    assert eb.resume_experiment(experiment, task, [right]).status == "COMPLETED"
