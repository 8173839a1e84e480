"""Tables of results, and evalbook's own exports, as experiments."""

import asyncio
import csv
import json
import pickle
import random
from dataclasses import replace
from pathlib import Path

import pandas
import pytest
from support import correct, numbers, only_run, outputs, public_data, run

import evalbook as eb


def imported(*arguments, **options):
    return eb.import_experiment(*arguments, **{"progress": False, **options})


def table(text, name="results.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def save(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def scores(experiment, name="score"):
    found = (each.evaluations.get(name) for each in experiment.runs.values())
    return [each and each.result.score for each in found]


def lines(name):
    return list(map(json.loads, public_data(name).read_text().splitlines()))


@pytest.mark.parametrize("by", ["arguments", "flags"])
def test_expected_values_repetitions_and_errors_come_from_named_columns(cli, by):
    file = table(
        "id,input,正解,回,障害,output\n"
        "a,首都は?,東京,2,時間切れ,\n"
        "a,首都は?,東京,1,,東京\n"
        "b,山は?,富士,1,,阿蘇\n"
        "b,山は?,富士,2,,富士\n"
    )
    if by == "arguments":
        imported(file, name="n", expected_keys=["正解"], repetition_key="回", error_key="障害")
    else:
        flags = ["--expected", "正解", "--repetition-key", "回", "--error-key", "障害"]
        cli("experiments", "import", file, "--name", "n", *flags)
    runs = eb.get_experiment("n").runs.values()
    assert {(each.dataset_example_id, each.repetition): each.output for each in runs} == {
        ("a", 1): "東京",
        ("a", 2): "",
        ("b", 1): "阿蘇",
        ("b", 2): "富士",
    }
    assert ["時間切れ" in each.error for each in runs if each.error] == [True]
    (dataset,) = eb.list_datasets()
    assert [(each.output, each.metadata) for each in dataset] == [
        ({"正解": "東京"}, {}),
        ({"正解": "富士"}, {}),
    ]


@pytest.mark.slow
def test_two_shuffled_files_compare_by_one_command_and_leave_nothing(cli, home, monkeypatch):
    monkeypatch.delenv("EVALBOOK_URL")
    problems = lines("gsm8k/example_model_solutions.jsonl")
    for system in ("175b_finetuning", "6b_verification"):
        rows = [
            {"question": each["question"], "output": each[system]["solution"]}
            | {"is_correct": each[system]["is_correct"]}
            for each in problems
        ]
        random.Random(system).shuffle(rows)
        save(f"{system}.csv", rows)
    printed = cli("compare", "175b_finetuning.csv", "6b_verification.csv", "--json").stdout
    found = json.loads(printed)["metrics"]["is_correct"]
    assert (found["n"], found["difference"]) == (1319, pytest.approx(0.043215, abs=1e-6))
    assert found["p_value"] == pytest.approx(0.00315066, abs=1e-8)
    assert {path.suffix for path in home.iterdir()} == {".csv"}


def test_trials_of_one_task_are_repetitions():
    path = public_data("tau-bench/gpt-4o-airline.jsonl")
    summary = imported(path, id_key="task_id", score_keys=["reward"]).summary()
    reward = summary.metrics["reward"]
    assert (summary.runs, summary.repetitions, reward.examples) == (200, 4, 50)
    assert reward.interval == pytest.approx((0.315068, 0.524932), abs=1e-6)
    assert reward.pass_all(2) == pytest.approx(0.273333, abs=1e-6)


def test_scores_are_read_as_spreadsheets_save_them():
    cells = ["TRUE", "falsch", "pass", " Fail ", "0,5", "", "N/A", "25 %", "−1", "1E-02"]
    rows = "".join(f"{at};x;{cell}\n" for at, cell in enumerate(cells))
    experiment = imported(table(f"id;output;score\n{rows}"))
    assert scores(experiment) == [1, 0, 1, 0, 0.5, None, None, 0.25, -1, 0.01]
    assert experiment.summary().metrics["score"].unscored == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b;y;good", "line 3: in column 'score', 'good' is not a score"),
        ("b;y;#DIV/0!", "line 3: in column 'score', '#DIV/0!' is not a score"),
        ("b;y;1,234", "could be 1.234 or 1234"),
        ("b;y;0,5\nc;z;1.234", "line 4: .* another decimal mark"),
        ("b;y;1e999", "too large"),
        ("Average;;0.5", "line 3: this looks like a row of totals"),
        (";;0.5", "line 3: it has neither an id nor an input"),
    ],
)
def test_a_cell_in_doubt_is_refused_and_nothing_is_stored(rows, message):
    with pytest.raises(eb.DataError, match=message):
        imported(table(f"input;output;score\na;x;1\n{rows}\n"))
    assert eb.list_experiments() == eb.list_datasets() == []


@pytest.mark.slow
def test_what_a_file_does_not_say_stays_unknown(cli):
    experiment = imported(table("id,output,score\n1,a,1\n2,b,0\n"), name="old")
    summary = experiment.summary()
    assert (summary.latency_p50, summary.task_usage.cost) == (None, None)
    for metric in ("task_latency", "task_cost"):
        with pytest.raises(eb.CheckFailed, match=r"unknown.*imported results do not give it"):
            eb.check(experiment, maximum={metric: 100})
    assert eb.compare(experiment, "results.csv", metrics=["task_latency"]).verdict == "incomplete"
    entries = eb.rank([experiment, "results.csv"]).entries
    assert {(each.latency, each.cost) for each in entries} == {(None, None)}
    frame = experiment.to_pandas()
    assert frame[["latency", "cost", "score.latency", "score.cost"]].isna().all(axis=None)
    experiment.export("copy.db")
    assert eb.get_experiment("copy.db").summary().latency_p50 is None
    assert "latency" not in cli("experiments", "show", "old", "--html", "old.html").stdout
    assert "µs" not in Path("old.html").read_text()


def test_latency_cost_and_errors_are_read_where_they_are_named():
    text = (
        "id,output,score,error,time_ms,usd\n1,a,1,,1500,$0.02\n2,,,timed out,30,0.01\n3,c,1,,,0\n"
    )
    experiment = imported(table(text), latency_key="time_ms", cost_key="usd")
    summary = experiment.summary()
    assert (summary.latency_p50, summary.task_usage.cost) == (1.5, pytest.approx(0.03))
    assert [each.error for each in experiment.runs.values()] == [None, "timed out", None]
    assert summary.metrics["score"].mean == pytest.approx(2 / 3)
    eb.check(
        experiment, maximum={"task_latency": 1.5, "task_cost": 0.011}, max_errors=1, strict=False
    )
    free = imported(table("id,output,score,usd\n1,a,1,0\n"), cost_key="usd")
    eb.check(free, maximum={"task_cost": 0})


def test_repeated_inputs_without_ids_warn_and_pair_in_any_order(caplog):
    rows = [{"input": "q", "expected": each, "output": "a", "score": 1} for each in "abc"]
    assert eb.compare(imported(rows), imported(rows[::-1])).paired == 3
    assert "the input is repeated, as in 1 more" in caplog.text


def test_uneven_repetitions_stay_finished_also_after_scoring():
    rows = [{"id": id, "input": id, "output": "x"} for id in "aab"]
    summary = imported(rows, [len]).summary()
    assert (summary.status, summary.repetitions, summary.missing) == ("COMPLETED", 2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,input,output\n1,a,x\n1,b,y", "line 3: it is a repetition of line 2"),
        ("id,trial,output\n1,0,x\n1,0,y", "line 3: it has the example and repetition of line 2"),
        (
            "id,model,output\n1,a,x\n1,b,y",
            "2 systems.* system=.* Choose from 'a', 'b'",
        ),
        ("input,answer\n1,x", "no column 'output'.*output_key="),
        ("input,output,error\n1,x,0.25", "column 'error' holds a number"),
        ("input,output\n", "no rows"),
    ],
)
def test_rows_that_are_not_what_they_seem_are_refused(text, message):
    with pytest.raises(eb.DataError, match=message):
        imported(table(text))


def test_one_system_of_a_table_is_chosen():
    path = table("id,model,output,score\n1,a,x,0\n1,b,y,1\n")
    assert outputs(imported(path, system="b")) == ["y"]
    assert eb.compare(f"{path}#a", f"{path}#b").metrics["score"].difference == 1
    with pytest.raises(eb.DataError, match="no system 'c'"):
        imported(path, system="c")


def test_rows_are_matched_to_a_dataset_by_id_or_else_by_input():
    dataset = eb.create_dataset("numbers", numbers(3))
    ours = run(dataset, lambda input: 2 * input, [correct])
    by_input = imported(table("question,output\n2,4\n0,0\n1,3\n"), dataset=dataset)
    assert outputs(by_input) == ["0", "3", "4"]
    by_id = imported([{"id": 2, "output": 4}, {"id": 0, "output": 1}], [correct], dataset="numbers")
    assert (by_id.status, by_id.summary().missing) == ("INTERRUPTED", 1)
    assert (scores(by_id, "correct"), eb.compare(ours, by_id).verdict) == ([0, 1], "incomplete")
    with pytest.raises(eb.UsageError, match="its runs were imported"):
        eb.resume_experiment(by_id, abs, [correct])
    with pytest.raises(eb.DataError, match="row 1: the dataset has no example with the id '7'"):
        imported([{"id": 7, "output": 4}], dataset=dataset)


def test_a_frame_is_scored_on_the_callers_loop():
    frame = pandas.DataFrame({"question": ["é", "中"], "expected": [1, 2], "output": [1, 3]})
    frame["loss"], frame["topic"] = [0.5, float("nan")], ["x", "y"]
    options = {"score_keys": ["loss"], "minimize": ["loss"], "params": {"t": 1}, "progress": False}
    experiment = asyncio.run(eb.async_import_experiment(frame, [correct], **options))
    summary = experiment.summary(by="topic")
    assert (scores(experiment, "correct"), scores(experiment, "loss")) == ([1, 0], [0.5, None])
    assert (summary.metrics["loss"].direction, list(summary.slices)) == ("minimize", ["x", "y"])
    assert experiment.params == {"t": 1}


def test_an_evaluators_refusal_takes_the_import_back():
    def refuse(examples):
        raise eb.UsageError("no such field")

    with pytest.raises(eb.UsageError, match="no such field"):
        imported([{"input": 1, "output": 2}], [replace(eb.as_evaluator(correct), precheck=refuse)])
    assert eb.list_experiments() == eb.list_datasets() == []


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_an_export_is_its_experiment_again(suffix):
    def task(input, style):
        return {0: "=1+1", 1: {"a": [None]}, 2: "", 3: None}[input]

    def loss(output):
        return (len(output), "long", "-why") if output != "" else None

    evaluators = [correct, eb.as_evaluator(loss, direction="minimize", bounds=(0, 9))]
    first = run(numbers(5), task, evaluators, repetitions=2, params={"style": "x"})
    eb.add_evaluation(next(iter(first.runs.values())), "grade", 1)
    first.export(f"runs.{suffix}")
    again = imported(f"runs.{suffix}")
    assert again.summary() == first.summary()
    assert (again.params, again.dataset_version_id) == (first.params, first.dataset_version_id)
    ids = ["run_id", "trace_id", "experiment_id"]
    own = ["grade.latency", "grade.cost"]
    before, after = (each.to_pandas().drop(columns=ids + own) for each in (first, again))
    pandas.testing.assert_frame_equal(before, after)


def test_an_edited_export_takes_new_scores_and_refuses_what_it_would_misread():
    frame = run(numbers(2), abs, [correct]).to_pandas().assign(grade=["pass", "fail"])
    assert scores(imported(frame, score_keys=["grade"]), "grade") == [1, 0]
    with pytest.raises(eb.DataError, match="lost its column 'run_id'"):
        imported(frame.rename(columns=str.upper))
    with pytest.raises(eb.DataError, match="row 2: it has no example_id"):
        imported(frame.assign(example_id=["0", None]))


def test_a_datasets_export_needs_a_column_of_outputs():
    eb.create_dataset("one", numbers(2)[1:]).export("one.jsonl")
    with pytest.raises(eb.DataError, match="a dataset's export"):
        imported("one.jsonl")
    row = json.loads(Path("one.jsonl").read_text()) | {"answer": 2}
    experiment = imported([row], [correct], output_key="answer")
    assert only_run(experiment).evaluations["correct"].result.score == 1


@pytest.mark.slow
def test_the_command_line_imports_checks_and_ranks_files(cli):
    Path("judge.py").write_text("def same(output, expected):\n    return output == expected\n")
    for name, reply in (("old.csv", "x"), ("new.csv", "y")):
        save(
            name,
            [{"q": at, "expected": "y", "reply": reply, "ok": reply == "y"} for at in range(9)],
        )
    how = "--output", "reply", "--input", "q"
    assert "better" in cli("compare", "old.csv", "new.csv", *how, "-e", "judge.py:same").stdout
    cli("check", "old.csv", "--baseline", "new.csv", *how, "--score", "ok", code=1)
    ranking = json.loads(cli("rank", "old.csv", "new.csv", *how, "--score", "ok", "--json").stdout)
    assert [each["mean"] for each in ranking["entries"]] == [1, 0]
    assert "with --output" in cli("compare", "old.csv", "new.csv", code=2).stderr
    assert "no file gone.csv" in cli("compare", "old.csv", "gone.csv", code=2).stderr
    assert eb.list_experiments() == []
    printed = cli("experiments", "import", "new.csv", *how, "--score", "ok", "--json").stdout
    assert json.loads(printed)["summary"]["metrics"]["ok"]["mean"] == 1
    assert "--score applies to a file" in cli("check", "new", "--score", "ok", code=2).stderr


def test_a_metric_that_a_verdict_names_is_a_column_of_scores():
    eb.check(table("input,output,F1\na,x,0.9\n"), minimum={"F1": 0.9})


def test_scores_whose_columns_differ_in_case_compare():
    Path("old.csv").write_text("input,output,score\na,x,0\nb,y,1\n")
    Path("new.csv").write_text("input,output,Score\na,x,1\nb,y,1\n")
    assert eb.compare("old.csv", "new.csv").metrics["score"].difference == 0.5
    assert list(eb.compare("old.csv", "new.csv", metrics=["Score"]).metrics) == ["Score"]
    found = eb.import_experiment("new.csv", minimize=["Score"], progress=False)
    assert found.summary().metrics["score"].direction == "minimize"


@pytest.mark.parametrize("cell", ["see system=prod", "{id_key} {0} }{", "--score id_key="])
def test_a_command_names_its_flags_in_an_error_and_leaves_cells_as_they_are(cli, cell):
    Path("a.csv").write_text(f"id,input,output,score\n{cell},a,b,{cell}\n{cell},c,d,1\n")
    for command in (["experiments", "import"], ["check"]):
        assert f"{cell!r} is not a score" in cli(*command, "a.csv", code=2).stderr
    said = f"the id {cell!r} is repeated. Make the ids unique, or name another column with "
    assert f"{said}--id-key." in cli("datasets", "import", "a.csv", "--name", "d", code=2).stderr
    with pytest.raises(eb.DataError) as raised:
        eb.create_dataset("d", "a.csv")
    assert str(pickle.loads(pickle.dumps(raised.value))).endswith(f"{said}id_key=.")


@pytest.mark.parametrize("command", ["check", "compare", "rank"])
def test_help_lists_the_options_for_reading_a_file_after_a_commands_own(cli, command):
    own, reading = cli(command, "--help").stdout.split("\nReading a file:\n")
    for flag in ("--score-keys", "--encoding", "--system", "--evaluator"):
        assert flag in reading
        assert flag not in own
    assert "--client" in own
