"""Sources in memory, roles, ids and versions."""

import datetime
import json
import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import numbers, outputs, run

import evalbook as eb

VARIABLES = "attributes.llm.prompt_template.variables"


def roles(rows, **options):
    return [(e.input, e.output, e.metadata) for e in eb.create_dataset("d", rows, **options)]


def ids(rows, **options):
    return [example.id for example in eb.create_dataset("d", rows, **options)]


@pytest.mark.parametrize(
    ("row", "options", "wanted"),
    [
        ({"q": 1, "a": 2}, {}, ({"q": 1, "a": 2}, None, {})),
        ({"id": 7, "q": 1, "a": 2}, {"output_keys": ["a"]}, ({"q": 1}, {"a": 2}, {})),
        ({"q": 1, "a": 2}, {"input_keys": "q", "metadata_keys": ["a"]}, ({"q": 1}, None, {"a": 2})),
        ({"input": [1], "output": 2, "ideal": 3}, {}, ([1], 3, {"output": 2})),
        ({"input": 1, "target": 0, "metadata": {"a": 1}, "b": 2}, {}, (1, 0, {"a": 1, "b": 2})),
        ({"ID": 7, "Input": 1, "EXPECTED": 2}, {}, (1, 2, {})),
        ({"input": 1, "expected": 2, "a": 3}, {"output_keys": "a"}, (1, {"a": 3}, {"expected": 2})),
        (
            {"attributes.input.value": "q", "attributes.output.value": "a", "name": "n"},
            {},
            ("q", "a", {}),
        ),
        (
            {
                "attributes.llm.input_messages.10.message.role": "user",
                "attributes.llm.input_messages.2.message.role": "system",
                "attributes.input.value": "raw",
                "attributes.metadata": {"user": 1},
            },
            {},
            ([{"message.role": "system"}, {"message.role": "user"}], None, {"user": 1}),
        ),
    ],
)
def test_columns_take_roles_and_the_row_is_kept(row, options, wanted):
    assert roles([row], **options) == [wanted]
    assert [example.dataset_row for example in eb.get_dataset("d")] == [row]


def test_an_answer_left_in_the_input_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        roles([{"q": 1, "a": 2}], output_keys=["a"])
        assert not caplog.text
        roles([{"q": 1, "a": 2}])
    assert "will see every column, also 'a'." in caplog.text


def test_expected_values_are_missed_only_where_an_evaluator_needs_them(caplog):
    def run(evaluator, *more):
        rows = [{"message": "Hello", "team": "billing", "language": "en"}]
        eb.create_dataset("d", rows, input_keys=["message"])
        eb.run_experiment(more or rows, lambda input: 1, [evaluator], progress=False)

    with caplog.at_level(logging.WARNING):
        run(lambda output: True)
        run(lambda output, expected=None: True)
        run(lambda output, **rest: True)
        run(lambda output, expected: True, {"input": 1}, {"input": 2, "expected": 4})
        assert not caplog.text
        run(lambda output, expected: output == expected)
    assert caplog.text.count("asks for the expected value, and no example has one") == 1


def test_examples_are_stored_as_given():
    given = eb.Example(id="a", input=[1], output=0, metadata={"m": 1}, splits=["test"])
    (stored,) = eb.create_dataset("d", iter([given]))
    assert dict(stored) | {"updated_at": None} == dict(given)
    assert stored["updated_at"].tzinfo == datetime.UTC


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(),
    ],
)
def test_a_frame_is_the_same_version_as_its_rows(frame):
    rows = [
        {"input": {"tags": ["a", "b"]}, "expected": [1, 2], "note": "007", "weight": 0.5},
        {"input": {"tags": []}, "expected": [], "note": None, "weight": None},
    ]
    assert eb.create_dataset("a", frame(rows)).version_id == eb.create_dataset("b", rows).version_id


def test_arrays_dates_and_maps_in_frames_become_json():
    frame = pd.DataFrame({"input": [np.eye(2, dtype=int)], "expected": [pd.Timestamp(2024, 1, 2)]})
    assert roles(frame) == [([[1, 0], [0, 1]], "2024-01-02T00:00:00", {})]
    table = pa.table({"input": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64()))})
    assert roles(table) == [({"k": 1}, None, {})]


def test_a_new_prompt_is_tried_on_exported_spans():
    spans = pd.DataFrame(
        {
            "attributes.llm.input_messages": [[{"message.content": "Hi Oslo"}], None],
            "attributes.input.value": ["raw", "Hi Rome"],
            "attributes.output.value": ["a", "b"],
            VARIABLES: [{"city": "Oslo"}, {"city": "Rome"}],
        },
        index=pd.Index(["s1", "s2"], name="context.span_id"),
    )
    dataset = eb.create_dataset("d", spans, id_key="context.span_id")
    assert [(e.id, e.input) for e in dataset] == [
        ("s1", [{"message.content": "Hi Oslo"}]),
        ("s2", "Hi Rome"),
    ]
    tried = run(dataset, lambda example: "Bye {city}".format(**example.dataset_row[VARIABLES]))
    assert outputs(tried) == ["Bye Oslo", "Bye Rome"]


def test_an_id_is_text_from_the_key_or_the_id_column():
    assert ids([{"id": 1, "input": 0}, {"id": "1.10", "input": 0}]) == ["1", "1.10"]
    assert ids([{"id": 1, "key": "k", "input": 0}], id_key="key") == ["k"]
    assert ids(pd.DataFrame({"id": [1, None], "input": [0, 1]}))[0] == "1"


def test_derived_ids_survive_corrections_and_keep_repeated_inputs_apart():
    before = ids([{"input": "a", "expected": 1}, {"input": "a", "expected": 1}])
    after = ids([{"input": "b"}, {"input": "a", "expected": 2}, {"input": "a", "topic": "t"}])
    assert len(set(before)) == 2
    assert after[1:] == before


def test_the_same_content_is_the_same_version_and_old_ones_never_change():
    first, second, third = (eb.create_dataset("d", numbers(count)) for count in (2, 3, 3))
    assert first.version_id != second.version_id == third.version_id
    assert len(list(eb.get_dataset("d", version=first.version_id))) == 2
    assert eb.create_dataset("d", numbers(2)).version_id == first.version_id
    assert eb.get_dataset("d").version_id == first.version_id
    assert [each.version_id for each in first.versions()] == [second.version_id, first.version_id]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        (["text"], {}, "row 1: a row must be a dict"),
        ([{"id": 1, "input": 1}, {"id": "1", "input": 2}], {}, "row 2: the id '1' is repeated"),
        ([{"input": {"a": b""}}], {}, r"row\['input'\]\['a'\] is of type bytes"),
        ([{"question": 1}], {"input_keys": ["qestion"]}, "Did you mean 'question'"),
        ([{"q": 1, "answer": 1}], {"output_keys": ["anser"]}, "Did you mean 'answer'"),
        ([{"input": 1}], {"json_keys": ["other"]}, "no column 'other'"),
        ([{"input": 1}, {"q": 1}], {}, "row 2: its columns"),
        ([{"input": json.loads("[" * 300 + "]" * 300)}], {}, "200 levels"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "'a' is repeated"),
    ],
)
def test_bad_rows_are_refused_and_store_nothing(rows, options, message):
    with pytest.raises(eb.DataError, match=message):
        eb.create_dataset("d", rows, **options)
    assert eb.list_datasets() == []


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"input": [1]}, {}, "not dict"),
        (numbers(1), {"sheet": "a"}, "sheet= does not apply"),
        (numbers(1), {"input_keys": []}, "at least one column"),
        ("a.jsonl", {"delimiter": ";"}, "delimiter= does not apply"),
        ("a.csv", {"delimiter": "||"}, "one character"),
        ("a.csv", {"encoding": "hex"}, "not a text encoding"),
        ("a.csv", {"columns": ["a", "a"]}, "twice"),
    ],
)
def test_a_wrong_call_is_refused(source, options, message):
    with pytest.raises(eb.UsageError, match=message):
        eb.create_dataset("d", source, **options)


def test_rows_take_their_expected_value_from_one_column():
    logged, checked = {"input": "a", "output": "m"}, {"input": "b", "output": "m", "expected": 2}
    with pytest.raises(eb.DataError, match=r"row 3.*'expected'.*'output'.*output_keys="):
        roles([logged, {"input": "c"}, checked])
    rows = [{"input": "c"}, checked, {"input": "d", "Expected": 3}]
    assert [output for _, output, _ in roles(rows)] == [None, 2, 3]


def test_columns_left_over_without_an_expected_value_are_pointed_out(caplog):
    rows = [{"id": 1, "question": "q", "expected": "a"}]
    with caplog.at_level(logging.WARNING):
        roles(rows, input_keys=["question"], metadata_keys=["expected"])
        roles([{"input": 1, "topic": "t"}, {"input": 2, "expected": 4}])
        assert not caplog.text
        roles(rows, input_keys=["question"])
    assert "no expected value, and has columns left over: 'expected'." in caplog.text
