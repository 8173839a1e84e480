"""Datasets and experiments as files."""

import csv
import json
from datetime import datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import correct, double, numbers, run

import evalbook as eb

SUFFIXES = ["jsonl", "json", "csv", "parquet"]
TEXT = st.text() | st.text("'=-+@ \t\r\n\",;1\0\u2028\ufeff") | st.sampled_from(["\ud800", "null"])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


def csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=25)
@given(st.lists(st.tuples(JSON, JSON, JSON), min_size=1, max_size=3))
@example([(json.loads("[" * 199 + "]" * 199), 2**70, -0.0), ("", "4", 4), ("'=1", "-1", 1.0)])
def test_any_json_value_is_exported_and_imported_as_the_same_version(suffix, values):
    rows = [{"input": a, "expected": b, "extra": c, "s": "=dev"} for a, b, c in values]
    for options in ({"split_key": "s"}, {"input_keys": ["input"]}):
        dataset = eb.create_dataset("d", rows, **options)
        dataset.export(f"a.{suffix}")
        again = eb.create_dataset("again", f"a.{suffix}")
        assert again.version_id == dataset.version_id
        assert json.dumps([each.dataset_row for each in again]) == json.dumps(rows)


def test_a_datasets_frame_imports_as_the_same_version():
    dataset = eb.create_dataset("d", [{"input": 1, "expected": 2}, {"input": 0.5}])
    assert eb.create_dataset("again", dataset.to_pandas()).version_id == dataset.version_id


@pytest.mark.parametrize("suffix", [*SUFFIXES, "pandas"])
def test_every_run_and_field_is_exported(suffix):
    def task(input):
        if input % 50 == 7:
            raise ValueError('no "good",\nat all')
        return f'"{input}",\r\né'

    def judge(input):
        return eb.EvaluationResult(1 / input, "ok", f'since "{input}"\n', {"n": input})

    rows = [row | {"topic": "a,b"} for row in numbers(125)]
    experiment = run(rows, task, [judge], repetitions=2)
    if suffix != "pandas":
        experiment.export(path := Path(f"a.{suffix}"))
    exported = {
        "jsonl": lambda: list(map(json.loads, path.read_bytes().splitlines())),
        "json": lambda: json.loads(path.read_bytes()),
        "csv": lambda: csv_rows(path),
        "parquet": lambda: pq.read_table(path).to_pylist(),
        "pandas": lambda: experiment.to_pandas().to_dict("records"),
    }[suffix]()

    def value(cell):
        return json.loads(cell) if suffix in ("csv", "parquet") and isinstance(cell, str) else cell

    assert len(exported) == 250
    for row, stored in zip(exported, experiment.runs.values(), strict=True):
        n, judged = int(stored.dataset_example_id), stored.evaluations.get("judge")
        assert (row["run_id"], value(row["repetition"])) == (stored.id, stored.repetition)
        assert [value(row[name]) for name in ("input", "expected", "metadata", "cost")] == [
            n,
            2 * n,
            {"topic": "a,b"},
            0,
        ]
        assert (row["output"] or None, row["error"] or None) == (stored.output, stored.error)
        assert datetime.fromisoformat(str(row["end_time"])) == stored.end_time
        assert (row["judge.error"] or None) == (judged and judged.error)
        if judged and judged.result:
            assert (value(row["judge.score"]), value(row["judge.metadata"])) == (1 / n, {"n": n})
            assert row["judge.explanation"] == judged.result.explanation
    assert "ZeroDivisionError" in exported[0]["judge.error"]


def test_in_csv_formulas_stay_text_and_numbers_stay_numbers():
    values = ["=1+1", "+A1", "-A1", "@A1", " =1", "\tx", -5, -1e-9, "-5", "a=b"]
    evaluators = {"=name": lambda output: (-1, "=label", "@why")}
    run([{"input": value} for value in values], lambda x: x, evaluators).export("a.csv")
    rows = csv_rows("a.csv")
    guarded = [f"'{value}" for value in values[:6]]
    assert [row["output"] for row in rows] == [*guarded, "-5", "-1e-9", "-5", "a=b"]
    cells = [rows[0][f"'=name.{field}"] for field in ("score", "label", "explanation")]
    assert cells == ["-1.0", "'=label", "'@why"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("no/a.csv", "no folder"), ("no/a.db", "no folder"), ("a.txt", ".jsonl"), ("d.csv", "a file")],
)
def test_a_path_that_cannot_be_written_is_explained(path, message):
    Path("d.csv").mkdir()
    with pytest.raises(eb.UsageError, match=message):
        run(numbers(1), double).export(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_export_leaves_the_old_file_and_no_other(suffix):
    dataset, folder = eb.create_dataset("d", numbers(1)), Path("out")
    folder.mkdir()
    (path := folder / f"a.{suffix}").write_text("old")
    eb.delete_dataset(dataset)
    with pytest.raises(eb.NotFoundError):
        dataset.export(path)
    assert [(each, each.read_text()) for each in folder.iterdir()] == [(path, "old")]


def test_a_baseline_replaces_an_export_but_never_a_store_in_use():
    first = run(numbers(2), double, [correct])
    Path("notes.db").write_text("Some notes")
    for path in ("store.db", "notes.db"):
        with pytest.raises(eb.UsageError, match="left as it is"):
            first.export(path)
    first.export("main.db")
    assert eb.get_experiment("main.db").id == first.id
    (second := run(numbers(2), double)).export("main.db")
    assert eb.get_experiment("main.db").id == second.id
    eb.create_dataset("mine", numbers(1), client="main.db")
    with pytest.raises(eb.UsageError, match="written to since"):
        first.export("main.db")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_import_keeps_when_each_stream_began(suffix):
    def task(input):
        return (piece for piece in "ab") if input else "whole"

    def times(experiment):
        return [(each.start_time, each.first_output_time) for each in experiment.runs.values()]

    made = run(numbers(3), task)
    assert [first is not None for _, first in times(made)] == [False, True, True]
    made.export(f"a.{suffix}")
    assert times(eb.import_experiment(f"a.{suffix}", progress=False)) == times(made)
    without_start = made.to_pandas().drop(columns="start_time")
    assert {first for _, first in times(eb.import_experiment(without_start))} == {None}
