"""How well a dataset's history and audit work, and how quickly.

    python benchmarks/health.py [slides] [speed] [--trials 200] [--mmlu questions.jsonl]

`--mmlu` takes MMLU-Redux (Gema and others, CC BY 4.0) joined with HELM's answers. Each line has an
`id`, `question`, `choices`, `expected`, the `error_type` that people found, and `answers` by model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import evalbook as eb
from evalbook.analysis.history import follow
from evalbook.api.client import ScratchClient, store_of
from evalbook.api.datasets import selection_of
from evalbook.api.experiments import described

EXAMPLES = 200
DESIGNS = {
    "flat": [0.8] * 30,
    "slide": np.linspace(0.935, 0.71, 16),
    "late slide": [*[0.935] * 10, *np.linspace(0.92, 0.71, 15)],
    "step": [*[0.935] * 10, *[0.71] * 6],
}
ONSETS = {"slide": 1, "late slide": 10, "step": 10}


def store(dataset, name, scores, outputs=None, **options):
    outputs = scores if outputs is None else outputs
    rows = (
        {"example_id": str(at), "output": output, "correct": score}
        for at, (output, score) in enumerate(zip(outputs, scores, strict=True))
    )
    return eb.import_experiment(rows, name=name, dataset=dataset, progress=False, **options)


def numbers(count, client):
    rows = ({"id": n, "input": f"What is {n} times two?", "expected": 2 * n} for n in range(count))
    return eb.create_dataset("numbers", rows, client=client)


def slides(trials):
    """Every run is drawn anew, which is the noisiest case. Only the examples are stored."""
    from verdicts import results_of

    client = ScratchClient()
    selection = selection_of(numbers(EXAMPLES, client))

    def drawn(at, rate):
        results = results_of(str(at), (random.random((1, EXAMPLES, 1)) < rate).astype(float))
        record = replace(results.record, selection=selection, created_at=at)
        return replace(results, record=record, store=store_of(client))

    for design, rates in DESIGNS.items():
        random, counts = np.random.default_rng(0), Counter()
        for _ in range(trials):
            series = [drawn(at, rate) for at, rate in enumerate(rates)]
            infos = [described(eb.Experiment, client, each.record) for each in series]
            found = follow(series[0], series, infos, infos[0], ["m0"], 0.05, None)
            counts["worse at the end"] += bool(found.worse_since)
            counts["worse at any point"] += any(each.verdict == "worse" for each in found.points)
            if found.worse_since and design in ONSETS:
                first, last = int(found.may_have_begun.id), int(found.worse_since.id)
                counts["start within the range"] += first <= ONSETS[design] <= last
                counts["range's share of the history"] += (last - first + 1) / len(rates)
        print(f"{design}:", ", ".join(f"{k} {v / trials:.1%}" for k, v in counts.items()))


def mmlu(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    examples = [
        {"id": row["id"], "input": [row["question"], row["choices"]], "expected": row["expected"]}
        for row in rows
    ]
    dataset = eb.create_dataset("mmlu", examples, client=ScratchClient())
    answers = {row["id"]: row["answers"] for row in rows}

    def recorded(example, model):
        return answers[example.id].get(model) or ""

    for model in rows[0]["answers"]:
        evaluators, params = [eb.evaluators.exact_match()], {"model": model}
        eb.run_experiment(dataset, recorded, evaluators, params=params, progress=False)
    found = eb.audit(dataset)
    flawed = {row["id"] for row in rows if row["error_type"] not in ("ok", "expert")}
    share = sum(each.example_id in flawed for each in found.suspects[:50]) / 50
    print(
        found,
        f"Flawed: {share:.0%} of the first 50, {len(flawed) / len(rows):.1%} of all",
        sep="\n",
    )
    return share


def measured(*arguments):
    """Seconds and megabytes of a command."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "evalbook", *arguments], stdout=subprocess.PIPE
    )
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def speed(folder):
    from fastapi.testclient import TestClient

    from evalbook.server.app import create_app

    random = np.random.default_rng(0)
    for count in (10_000, 100_000):
        dataset = numbers(count, client := f"{folder}/{count}.db")
        wrong = random.random(count) < 0.05
        for system in range(10):
            passed = ~wrong & (random.random(count) < 0.7)
            slips = np.where(wrong, 1, random.integers(1, 9, count)) * ~passed
            outputs = [f"Twice that is {2 * n + slip}." for n, slip in enumerate(slips.tolist())]
            store(dataset, f"system {system}", passed.tolist(), outputs)
        seconds, megabytes = measured("datasets", "audit", "numbers", "--client", client)
        print(
            f"Audit of {count:,} examples and 10 experiments: {seconds:.1f} s, {megabytes:.0f} MB"
        )

    dataset = numbers(EXAMPLES, client := f"{folder}/history.db")
    for rate in np.linspace(0.935, 0.71, 500):
        store(dataset, "bot", (random.random(EXAMPLES) < rate).tolist())
    with TestClient(create_app(store_of(eb.Client(client)), None), "http://127.0.0.1") as browser:
        started = time.perf_counter()
        assert "Worse since" in browser.get(f"/datasets/{dataset.id}").text
        print(f"A page with a history of 500 experiments: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="slides, speed")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--mmlu", type=Path)
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - {"slides", "speed"}:
        parser.error(f"unknown part {unknown.pop()!r}")
    if chosen.mmlu:
        mmlu(chosen.mmlu)
    parts = chosen.parts or ([] if chosen.mmlu else ["slides", "speed"])
    if "slides" in parts:
        slides(chosen.trials)
    if "speed" in parts:
        with tempfile.TemporaryDirectory() as folder:
            speed(folder)
