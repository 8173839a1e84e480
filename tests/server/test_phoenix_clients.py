"""Phoenix's official clients work against our server, and leave ordinary experiments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest
from phoenix.client import Client
from servers import served
from support import ROOT, correct, double, missing_program, numbers, run
from test_docs import RUNNER

import evalbook as eb

KEY = "a-key-for-this-test"


@pytest.fixture
def url(home, monkeypatch):
    monkeypatch.setenv("PHOENIX_DISCOVER_CONFIG", "false")
    with served(home / "store.db", KEY) as url:
        for name in ("PHOENIX_ENDPOINT", "PHOENIX_HOST"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("PHOENIX_API_KEY", KEY)
        yield url


@pytest.fixture
def phoenix(url):
    return Client(base_url=url, api_key=KEY)


def shout(input):
    return {"loud": input["word"].upper()}


def fears_bees(input):
    if input["word"] == "bee":
        raise ValueError("stung")
    return shout(input)


def run_words(phoenix, task, name):
    inputs = [{"word": word} for word in ("ant", "bee", "猫")]
    dataset = phoenix.datasets.create_dataset(
        name="words", inputs=inputs, outputs=list(map(shout, inputs))
    )
    return phoenix.experiments.run_experiment(
        dataset=dataset, task=task, evaluators=[correct], experiment_name=name, retries=0
    )


@pytest.mark.slow
def test_their_experiments_are_summarised_compared_traced_and_exported(phoenix):
    run_words(phoenix, fears_bees, "old")
    run_words(phoenix, shout, "new")
    old = eb.get_experiment("old")
    assert (old.status, old.summary().failed) == ("COMPLETED", 1)
    assert eb.compare("old", "new").metrics["correct"].difference == pytest.approx(1 / 3)
    with pytest.raises(eb.CheckFailed):
        eb.check("old", minimum={"correct": 1})
    old.export("copy.db")
    trace_id = next(iter(old.runs.values())).trace_id
    assert [span.name for span in eb.get_trace(trace_id, client="copy.db")] == ["Task: fears_bees"]


@pytest.mark.slow
@pytest.mark.parametrize("resumer", ["phoenix", "evalbook"])
def test_either_side_resumes_only_the_failure(phoenix, resumer):
    ran, seen = run_words(phoenix, fears_bees, "broken"), []

    def mended(input):
        seen.append(input["word"])
        return shout(input)

    if resumer == "phoenix":
        phoenix.experiments.resume_experiment(
            experiment_id=ran["experiment_id"], task=mended, evaluators=[correct]
        )
    else:
        eb.resume_experiment("broken", mended, [correct], progress=False)
    assert (seen, eb.get_experiment("broken").summary().metrics["correct"].mean) == (["bee"], 1)


@pytest.mark.slow
def test_evalbook_scores_afresh_what_they_scored(phoenix):
    run_words(phoenix, shout, "theirs")
    scored = eb.evaluate_experiment("theirs", {"correct": lambda output: 0.5}, progress=False)
    assert scored.summary().metrics["correct"].mean == 0.5


def test_they_read_what_evalbook_ran(phoenix):
    run(eb.create_dataset("numbers", numbers(40)), double, [correct])
    dataset = phoenix.datasets.get_dataset(dataset="numbers")
    (listed,) = phoenix.experiments.list(dataset_id=dataset.id)
    loaded = phoenix.experiments.get_experiment(experiment_id=listed["id"])
    assert sorted(each["output"] for each in loaded["task_runs"]) == list(range(0, 80, 2))
    assert [each.result["score"] for each in loaded["evaluation_runs"]] == [1] * 40

    project = {"project_identifier": listed["project_name"], "limit": 1000}
    spans = phoenix.spans.get_spans(**project)
    assert len(spans) == len({span["id"] for span in spans}) == 120
    (found,) = phoenix.spans.get_spans(**project, name="Run", attributes={"output.value": "6"})
    assert found["attributes"]["evalbook.example.id"] == "3"


def test_a_frames_dotted_columns_nest(phoenix):
    frame = pd.DataFrame({"input.a.b": ["[1]"], "output.c": [6], "note": [None], "key": ["k"]})
    keys = {"input_keys": ["input.a.b"], "output_keys": ["output.c"], "metadata_keys": ["note"]}
    phoenix.datasets.create_dataset(name="frame", dataframe=frame, example_id_key="key", **keys)
    (example,) = eb.get_dataset("frame")
    assert (example.id, example.input) == ("k", {"a": {"b": [1]}})
    assert (example.output, example.metadata) == ({"c": "6"}, {})


@pytest.mark.slow
def test_the_printed_link_shows_a_name_as_text(phoenix):
    ran = run_words(phoenix, shout, "<b>loud</b>")
    link = phoenix.experiments.get_experiment_url(ran["dataset_id"], ran["experiment_id"])
    page = httpx.get(link, headers={"authorization": f"Bearer {KEY}"}, follow_redirects=True)
    assert "&lt;b&gt;loud" in page.text
    assert "<b>loud" not in page.text


def test_the_manuals_examples_run(url, home, script, monkeypatch):
    page = home / "page.md"
    page.write_text((ROOT / "docs" / "phoenix.md").read_text().replace(" norun\n", "\n"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script(RUNNER, page)
    assert eb.get_experiment("shouting").summary().metrics["exact"].mean == 1


@pytest.mark.slow
@pytest.mark.parametrize("version", ["as pinned", "4.2.0"])
def test_the_typescript_example_runs(url, tmp_path_factory, version):
    if not shutil.which("npm"):
        missing_program("Node")
    folder = tmp_path_factory.getbasetemp() / "typescript"
    ignored = shutil.ignore_patterns("node_modules")
    shutil.copytree(ROOT / "examples" / "typescript", folder, ignore=ignored, dirs_exist_ok=True)
    other = [] if version == "as pinned" else [f"@arizeai/phoenix-client@{version}"]
    install = ["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", *other]
    for command in (install, ["start"]):
        done = subprocess.run(["npm", *command], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    difference = eb.compare("router-v1", "router-v2").metrics["correct"]
    assert (difference.baseline, difference.candidate, difference.n) == (5 / 8, 1, 8)
