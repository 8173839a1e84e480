"""The logs of Inspect, promptfoo and lm-evaluation-harness.

Inspect and promptfoo wrote the files in `logs/`, of mock models that double a number and fail on
one example. Inspect's tracebacks and summaries were taken out.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import only_run, public_data

import evalbook as eb
from evalbook.importers.logs import zipfile

LOGS = Path(__file__).with_name("logs")
PASSES = [6, 6, 6, 6, 5, 6, 1, 3, 3, 4, 5, 3, 5, 3, 5, 4, 2, 4, 4, 4]


def imported(*arguments, **options):
    return eb.import_experiment(*arguments, **{"progress": False, **options})


def means(experiment):
    return {name: each.mean for name, each in experiment.summary().metrics.items()}


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: json.loads(archive.read(name)) for name in archive.namelist()}


def archived(files, name="made.eval"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            archive.writestr(member, json.dumps(content))
    return name


def stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.glob("store.db*"))


@pytest.mark.parametrize(
    ("name", "runs", "mean"),
    [("pubmedqa_gpt4o_mini", 2, 1), ("arc_qwen", 3, 1 / 3), ("arc_sonnet", 5, 1)],
)
def test_public_inspect_logs_have_their_own_means(name, runs, mean, caplog):
    experiment = imported(public_data(f"inspect-logs/data_{name}.json"))
    assert (len(experiment.runs), means(experiment)) == (runs, {"choice": pytest.approx(mean)})
    assert caplog.text == ""


def test_two_inspect_logs_pair_on_the_samples_that_both_have(home):
    old, new = (public_data(f"inspect-logs/data_arc_{each}.json") for each in ("qwen", "sonnet"))
    comparison = eb.compare(old, new)
    assert (comparison.paired, comparison.metrics["choice"].difference) == (3, pytest.approx(2 / 3))
    assert list(home.iterdir()) == []


def test_an_eval_log_with_errors_epochs_and_several_scorers(caplog, home):
    experiment = imported(LOGS / "new.eval")
    summary = experiment.summary(by="odd")
    assert (summary.runs, summary.failed, summary.repetitions) == (22, 2, 2)
    assert means(experiment) == pytest.approx(
        {"match": 9 / 11, "includes": 9 / 11, "a": 2.5 / 11, "b": 7.5 / 11, "sometimes": 0.9}
    )
    assert (summary.metrics["sometimes"].skipped, summary.task_usage) == (
        2,
        eb.Usage(300, 60, None),
    )
    assert "'match' is 0.818182 here and 0.9 there" in caplog.text
    assert summary.unpriced_runs.count == 22
    *_, last = experiment.runs.values()
    assert (last.dataset_example_id, last.error) == ("11", "RuntimeError('the model is down')")
    assert experiment.params == {"temperature": 0.3, "model": "mockllm/model"}
    assert b"SECRET" not in stored_bytes(home)


def test_a_scorers_error_is_not_the_tasks():
    summary = imported(LOGS / "scorer_error.eval").summary()
    assert (summary.failed, summary.metrics["match"].mean) == (0, 1)
    assert summary.metrics["sometimes"].errored == 2


def test_a_graders_tokens_are_not_the_tasks():
    files = members(LOGS / "new.eval")
    sample = files["samples/1_epoch_1.json"]
    sample["model_usage"] = {"m": {"input_tokens": 110, "output_tokens": 7, "total_cost": 0.5}}
    grading = {"input_tokens": 100, "output_tokens": 4, "total_cost": 0.25}
    sample["events"].append({"event": "model", "output": {"usage": grading}})
    Path("log.json").write_text(json.dumps(files["header.json"] | {"samples": [sample]}))
    assert only_run(imported("log.json")).usage == eb.Usage(10, 3, 0.25)


def test_a_log_of_a_run_that_has_not_ended_is_unfinished():
    files = members(LOGS / "new.eval")
    del files["header.json"], files["samples/3_epoch_1.json"], files["samples/3_epoch_2.json"]
    with pytest.raises(eb.CheckFailed, match="unfinished: interrupted, with 20 of 22 runs"):
        eb.check(archived(files), max_errors=2)
    assert imported("made.eval", [len]).status == "INTERRUPTED"


def test_logs_that_cannot_be_read_say_why():
    Path("cut.eval").write_bytes((LOGS / "new.eval").read_bytes()[:9000])
    Path("cut.json").write_bytes((LOGS / "promptfoo.json").read_bytes()[:9000])
    Path("notes.txt").write_text("a")
    header = members(LOGS / "new.eval")["header.json"]
    with zipfile.ZipFile("large.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", bytes(120_000_000))
    odd = {"header.json": header, "samples/1_epoch_1.json": {"id": 1, "input": 2}}
    for path, message in {
        "cut.eval": "cut off",
        "cut.json": "cut off",
        "notes.txt": "the format is not known",
        "gone.eval": "no such file",
        "large.eval": "unpacks to more than the limit",
        archived({"a.json": 1}, "other.eval"): "no log of Inspect",
        archived({"header.json": header}, "bare.eval"): "no samples",
        archived(odd): r"1_epoch_1.json: this is not as Inspect writes it: .*\$.input",
    }.items():
        with pytest.raises(eb.DataError, match=message):
            imported(path)
    with pytest.raises(eb.UsageError, match="score_keys= does not apply to a log of Inspect"):
        imported(LOGS / "new.eval", score_keys=["match"])
    assert eb.list_experiments() == eb.list_datasets() == []


@pytest.mark.slow
def test_every_system_of_public_promptfoo_results_has_its_passes():
    path = public_data("promptfoo-results/multiplication.first20.json")
    with pytest.raises(eb.DataError, match=r"20 systems.*'openai:o3'"):
        imported(path)
    entries = eb.rank(path, metric="pass").entries
    by_provider = {each.experiment.name.partition("#")[2]: each for each in entries}
    columns = json.loads(path.read_text())["results"]["prompts"]
    assert [round(7 * by_provider[each["provider"]].mean) for each in columns] == PASSES
    cached = by_provider["openrouter:openai/o3-mini-high"]
    assert (cached.latency, cached.cost) == (None, None)


def test_promptfoo_results_with_errors_repeats_and_named_metrics(cli, home):
    document = json.loads((LOGS / "promptfoo.json").read_text())
    secrets = {"apiKey": "SECRET", "apiBaseUrl": "https://me:SECRET@host/v1?key=SECRET"}
    document["config"]["providers"][0]["config"] |= secrets
    Path("all.json").write_text(json.dumps(document))
    experiment = imported("all.json", system="old/double {{n}}")
    summary = experiment.summary()
    assert (summary.runs, summary.failed, summary.repetitions) == (10, 2, 2)
    assert means(experiment) == pytest.approx(
        {"pass": 0.4, "score": 0.6, "exact": 0.6, "length": 0.6}
    )
    assert summary.task_usage == eb.Usage(80, 24, pytest.approx(0.008))
    assert experiment.params["temperature"] == 0.3
    assert b"SECRET" not in stored_bytes(home)
    rows = document["results"]["results"]
    Path("all.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows[::-1]))
    printed = cli("compare", experiment.id, "all.jsonl#new/double {{n}}", "--json").stdout
    assert json.loads(printed)["metrics"]["exact"]["difference"] == pytest.approx(0.2)


def test_public_harness_samples_compare(caplog):
    tuned, base = sorted(public_data("lm-eval").glob("samples_*.jsonl"))
    experiment = imported(tuned)
    scores = [run.evaluations["exact_match"].result.score for run in experiment.runs.values()]
    assert (scores, experiment.params["model"]) == ([1, 0, 0], "gemma3:12b-u1")
    assert "0.333333 here and 0.75" in caplog.text
    found = eb.compare(shutil.copy(base, "base.jsonl"), tuned).metrics["exact_match"]
    assert (found.n, found.regressed, found.improved) == (3, 1, 0)


def test_a_harness_document_under_two_filters_is_one_run(caplog, home):
    rows = [
        {"doc_id": id, "doc": {"q": id}, "target": "1", "resps": [["é"]], "filtered_resps": ["1"]}
        | {"filter": filter, "metrics": ["wrong", "bleu"], "wrong": wrong, "bleu": ["a", "b"]}
        for filter, column in {"strict": [1, 1], "loose": [1, 0]}.items()
        for id, wrong in enumerate(column)
    ]
    path = Path("samples_my_task_2025-01-02T03-04-05.jsonl")
    path.write_text(text := "".join(f"{json.dumps(row)}\n" for row in rows))
    results = {"model_name": "m", "config": {"model_args": "model=m,api_key=SECRET,token=SECRET"}}
    results["higher_is_better"] = {"my_task": {"wrong": False}}
    Path("results_2025-01-02T03-04-05.json").write_text(json.dumps(results))
    experiment = imported(path)
    assert means(experiment) == {"wrong,strict": 1, "wrong,loose": 0.5}
    assert [run.output for run in experiment.runs.values()] == ["é", "é"]
    assert experiment.summary().metrics["wrong,loose"].direction == "minimize"
    assert "'bleu' is no mean" in caplog.text
    assert b"SECRET" not in stored_bytes(home)
    path.write_text(text * 2)
    with pytest.raises(eb.DataError, match=r"line 5: document 0 is scored on 'wrong' a second"):
        imported(path)


def inspect_log(values, metrics, *, reducer=None, epochs=1, invalidated=()):
    samples = [
        {
            "id": n // epochs,
            "epoch": n % epochs + 1,
            "input": "?",
            "scores": {"s": {"value": value}},
        }
        | ({"invalidation": {"author": "a"}} if n in invalidated else {})
        for n, value in enumerate(values)
    ]
    stated = {"name": "s", "scorer": "s", "reducer": reducer, "metrics": metrics}
    log = {"status": "success", "eval": {"task": "t", "model": "m"}, "samples": samples}
    Path("log.json").write_text(json.dumps(log | {"results": {"scores": [stated]}}))
    return "log.json"


def grouped(value):
    params = {"metric": {"type": "metric", "name": "accuracy"}, "group_key": "k", "all_label": "z"}
    return {name: {"name": name, "value": value, "params": params} for name in "az"}


@pytest.mark.parametrize("metrics", [{"accuracy": {"value": 0.5}}, grouped(0.5)])
def test_a_word_that_inspect_counts_as_0_is_0(metrics, caplog):
    found = imported(inspect_log(["C", "wrong", "1e0", [1]], metrics))
    assert (means(found), caplog.text) == ({"s": 0.5}, "")
    assert found.summary().metrics["s"].labels["wrong"] == 1


@pytest.mark.parametrize(
    ("values", "metrics", "reason"),
    [
        ("CCCI", grouped(0.5), "as 0.5, but the scores in the file average 0.75"),
        ("CCPP", {"accuracy": {"value": 0.5}}, "as 0.5, but the scores in the file average 0.75"),
        (["C", "wrong"], {"own": {"value": 0.5}}, "others, such as 'wrong', are not"),
    ],
)
def test_no_check_passes_on_a_mean_that_the_log_contradicts(values, metrics, reason, caplog):
    found = imported(inspect_log(values, metrics))
    assert all(reason in each.error for each in found.evaluation_runs) and reason in caplog.text
    with pytest.raises(eb.CheckFailed):
        eb.check(found, minimum={"s": 0.1}, max_errors=10)


def test_our_stated_rules_and_plain_labels_fail_no_check(caplog):
    eb.check(inspect_log("CICI", {"accuracy": {"value": 1}}, reducer="max", epochs=2))
    assert "0.5 here and 1 there" in caplog.text
    found = imported(inspect_log(["red", "blue"], {}))
    assert found.summary().metrics["s"].labels == {"red": 1, "blue": 1}


def test_an_invalidated_sample_is_a_missing_run():
    with pytest.raises(eb.CheckFailed, match=r"unfinished.* 3 of 4 runs"):
        eb.check(inspect_log("CCCC", {"accuracy": {"value": 1}}, invalidated=[2]))


def test_a_harness_file_that_lacks_documents_is_unfinished():
    with pytest.raises(eb.CheckFailed, match=r"unfinished.* 3 of 100 runs"):
        eb.check(min(public_data("lm-eval").glob("samples_*.jsonl")))


def promptfoo_scores(parts, named, **grading):
    row = {"promptIdx": 0, "testIdx": 0, "success": False, "score": 0.5, "provider": {"id": "p"}}
    row |= {"vars": {"kind": "tone"}, "response": {"output": "a"}, "namedScores": named}
    row["gradingResult"] = {"componentResults": parts, **grading}
    Path("results.jsonl").write_text(json.dumps(row))
    found = only_run(imported("results.jsonl")).evaluations
    return {name: each.error or each.result.score for name, each in found.items()}


def part(score, metric, weight=1, **more):
    return {"score": score, "assertion": {"type": "x", "metric": metric, "weight": weight}, **more}


def test_a_promptfoo_graders_outage_is_an_error_of_the_metrics_that_it_feeds():
    down = part(0, "tone", reason="Timed out", metadata={"graderError": True})
    error = "promptfoo's grader failed: Timed out"
    assert promptfoo_scores([down, part(1, "exact")], {"tone": 0, "exact": 1}) == {
        **dict.fromkeys(["pass", "score", "tone"], error),
        "exact": 1,
    }
    in_set = [{"score": 0, "componentResults": [down]}, down]
    assert promptfoo_scores(in_set, {"set": 0})["set"] == error


@pytest.mark.parametrize(
    ("parts", "total", "grading", "mean"),
    [
        ([part(1, "tone"), part(0, "tone"), part(1, "other")], 1, {}, 0.5),
        ([part(1, "{{ kind }}", 3), part(0, "tone")], 1, {}, 0.75),
        ([part(1, "tone"), part(1, None, namedScores={"tone": 0.5})], 1.5, {}, 0.75),
        ([part(1, "tone", componentResults=[{}, {}]), part(1, "tone"), part(0, "tone")], 1, {}, 1),
        ([part(1, "tone"), part(0, "tone", 0)], 1, {"namedScoreWeights": {"tone": 1}}, 1),
    ],
)
def test_assertions_that_share_a_metric_are_averaged(parts, total, grading, mean):
    assert promptfoo_scores(parts, {"tone": total}, **grading)["tone"] == mean


@pytest.mark.slow
def test_a_log_that_would_fill_memory_is_refused_with_advice_that_fits():
    header = members(LOGS / "new.eval")["header.json"]
    sample = {"id": 1, "input": "?", "metadata": {"a": [0] * 3_000_000}}
    with pytest.raises(eb.DataError, match=r"3,000,000 values\. Run the task without"):
        imported(archived({"header.json": header, "samples/1_epoch_1.json": sample}))
    for opening, advice in {json.dumps(header): "log convert", '{"evalId": 1': "jsonl"}.items():
        with Path("large.json").open("w") as file:
            file.write(opening)
            file.truncate(470_000_000)
        with pytest.raises(eb.DataError, match=f"over the limit.*{advice}"):
            imported("large.json")
