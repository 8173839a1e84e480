"""Simulates how often a race or a ranking rules out the best variant, and measures their speed.

    python benchmarks/sweeps.py errors [--trials 2000]
    python benchmarks/sweeps.py savings [--gsm8k example_model_solutions.jsonl]
    python benchmarks/sweeps.py kills
    python benchmarks/sweeps.py speed

`errors` draws scores in memory, and puts them through the code that `sweep` and `rank` use. The
others run real sweeps.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import evalbook as eb
from evalbook.analysis.lineup import line_up
from evalbook.analysis.ranking import rank_lineup
from evalbook.engine.racing import RaceCounter
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import Drop, Membership
from evalbook.stats.betting import Race

results_of = runpy.run_path(str(Path(__file__).with_name("verdicts.py")))["results_of"]


class Design(NamedTuple):
    means: tuple[float, ...] = (0.8,) * 6
    """The first is a best one."""
    examples: int = 300
    graded: bool = False
    repetitions: int = 1
    cluster: int = 1
    late: bool = False
    outage: int = 0
    margin: float = 0


DESIGNS = {
    "equal variants": Design(),
    "near ties": Design(means=(0.8, 0.795, 0.79, 0.785, 0.78, 0.6)),
    "graded scores": Design(graded=True),
    "three repetitions": Design(repetitions=3),
    "clusters of ten": Design(cluster=10, examples=400),
    "a rival's results arrive late": Design(late=True),
    "0.9 against 0.8, after 16 failures": Design(means=(0.9, 0.8), outage=16),
    "a point worse, with margin=0.02": Design(means=(0.79, 0.8, 0.8), examples=1000, margin=0.02),
}


def drawn(design, rng):
    """Scores by variant, example and repetition. A cluster's examples go alike for a variant."""
    units = design.examples // design.cluster
    means = np.array(design.means)[:, None, None]
    chances = means + 0.09 * rng.uniform(-1, 1, (1, units, 1))
    shape = len(means), units, design.repetitions
    if design.graded:
        return rng.beta(4 * chances, 4 * (1 - chances), shape)
    return np.repeat((rng.random(shape) < chances).astype(float), design.cluster, axis=1)


def raced(design, scores, rng):
    """The counter, once it has had each variant's results, the last variant's perhaps late."""
    order = np.arange(design.examples).reshape(-1, design.cluster).tolist()
    race = Race(len(scores), design.margin, 0.05)
    counter = RaceCounter(race, order, design.repetitions)
    counter.merit[:], counter.known[:] = scores, True
    counter.merit[0, : design.outage], counter.failed[0, : design.outage] = np.nan, True
    counter.known[-1] = not design.late
    if design.late:  # Its wrong answers take longest, so what has arrived flatters it.
        arrival = np.arange(design.examples) + 100 * (1 - scores[-1, :, 0]) * rng.random()
        for ordinal in np.argsort(arrival).tolist():
            counter.add(len(scores) - 1, ordinal, 1, scores[-1, ordinal, 0])
    counter.advance()
    return counter


def ranked(design, scores, beaten=None):
    """The first variant is the cheapest."""
    results, beaten = [], beaten or {}
    for variant, own in enumerate(scores):
        each = results_of(str(variant), own[None])
        runs = replace(each.runs, model_calls=np.ones(own.shape), cost=np.full(own.shape, variant))
        record = each.record
        if variant in beaten:
            drop = Drop(beaten[variant][1], str(beaten[variant][0]), 0, 0, "m0", design.margin)
            member = Membership("s", "s", variant, drop=drop)
            status = ExperimentStatus.STOPPED
            record = replace(record, status=status, stop_reason="beaten", sweep=member)
        results.append(replace(each, runs=runs, record=record))
    clusters = np.arange(design.examples) // design.cluster if design.cluster > 1 else None
    lineup = replace(line_up(results, "m0", None, False), clusters=clusters)
    infos = [SimpleNamespace(id=str(at), name=str(at), params={}) for at in range(len(scores))]
    return rank_lineup(lineup, infos, "m0", None, 0.05)


def ruled_out(design, trials):
    """How often the first variant is dropped, and how often it is dropped or is no contender."""
    rng, dropped, out = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        scores = drawn(design, rng)
        beaten = raced(design, scores, rng).beaten
        dropped += 0 in beaten
        out += all(each.experiment.id != "0" for each in ranked(design, scores, beaten).contenders)
    return dropped / trials, out / trials


def wrongly_cheapest(design, trials, margin=0.05):
    """How often a cheapest variant is chosen that loses just over the margin to one other."""
    design = design._replace(means=(0.8 - margin - 0.001, 0.8, *[0.6] * (len(design.means) - 2)))
    rng = np.random.default_rng(0)
    chosen = (ranked(design, drawn(design, rng)).cheapest(margin) for _ in range(trials))
    return sum(bool(each and each.experiment.id == "0") for each in chosen) / trials


def errors(arguments):
    print(f"{arguments.trials} trials each{'dropped':>29}  or no contender  wrongly cheapest")
    for name, design in DESIGNS.items():
        dropped, out = ruled_out(design, arguments.trials)
        line = f"{name:38} {dropped:6.2%}"
        if not design.outage and not design.margin:
            line += f" {out:16.2%} {wrongly_cheapest(design, arguments.trials):17.2%}"
        print(line, flush=True)


def race_on(scores, trial):
    """The share of the calls that a real race makes at concurrency 16, and who is left."""
    calls = []

    async def task(input, variant):
        calls.append(input)
        await asyncio.sleep(0)
        return bool(scores[variant][input])

    examples = [{"id": f"{trial} {n}", "input": n} for n in range(len(scores[0]))]
    options = {"race": True, "concurrency": 16, "record": False, "progress": False}
    grid = {"variant": range(len(scores))}
    found = eb.sweep(examples, task, {"right": lambda output: output}, grid=grid, **options)
    kept = [each.params["variant"] for each in found.experiments if each.status == "COMPLETED"]
    return len(calls) / np.size(scores), kept


def gsm8k_scores(path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    systems = "6b_finetuning", "175b_finetuning", "6b_verification", "175b_verification"
    return [[row[system]["is_correct"] for row in rows] for system in systems]


def savings(arguments):
    def graded_abilities(trial):
        rng = np.random.default_rng(trial)
        ease = np.linspace(-1, 2, 24)[:, None] - rng.normal(0, 1.5, 1000)
        return (rng.random(ease.shape) < 1 / (1 + np.exp(-ease))).tolist()

    cases = {"24 variants": graded_abilities}
    if arguments.gsm8k:
        cases["GSM8K"] = lambda trial: gsm8k_scores(arguments.gsm8k)
    for name, scores in cases.items():
        races = [race_on(scores(trial), trial) for trial in range(30)]
        kept = sum(len(scores(0)) - 1 in left for _, left in races)
        share = statistics.median(share for share, _ in races)
        print(
            f"{name}: the best was kept {kept} of 30 times, with a median {share:.1%} of the calls"
        )


KILLED = """
import sys, time
import evalbook as eb

def task(input, share):
    with open("calls", "a") as file:
        print(input, share, file=file)
    time.sleep(0.02)
    return (input * 37 + 1000 * share) % 100 < 100 * share

found = eb.sweep([{"input": n} for n in range(400)], task, {"right": lambda output: output},
                 name=sys.argv[1], grid={"share": [0.3, 0.6, 0.87, 0.9]}, race=True, resume=True,
                 concurrency=4, progress=False)
print([(each.params, each.mean, each.rank, each.dropped_after) for each in found.ranking().entries])
"""


def kills(arguments):
    Path("killed.py").write_text(KILLED)
    calls, rng = Path("calls"), random.Random(0)
    calls.touch()
    for _ in range(20):
        goal = len(calls.read_text().splitlines()) + rng.randint(10, 60)
        with subprocess.Popen([sys.executable, "killed.py", "killed"]) as process:
            while len(calls.read_text().splitlines()) < goal and process.poll() is None:
                time.sleep(0.005)
            assert process.poll() is None, "it ended before the kill"
            process.kill()
    resumed = subprocess.check_output([sys.executable, "killed.py", "killed"])
    made = calls.read_text().splitlines()
    is_same = resumed == subprocess.check_output([sys.executable, "killed.py", "undisturbed"])
    repeated = len(made) - len(set(made))
    print(f"20 kills, 4 calls in flight: {repeated} calls repeated. The same ranking: {is_same}")


def speed(arguments):
    async def task(input, variant=0):
        return (input * 7919 + variant * 104729) % 100 < 60 + variant % 20

    def rate(function, examples, **options):
        dataset = eb.create_dataset(str(examples), ({"input": n} for n in range(examples)))
        options |= {"concurrency": 32, "progress": False}
        started = time.perf_counter()
        function(dataset, task, {"right": lambda output: output}, **options)
        return examples * len(options.get("grid", [0])) / (time.perf_counter() - started)

    def grid(count):
        return [{"variant": n} for n in range(count)]

    pairs = [(rate(eb.run_experiment, 40_000), rate(eb.sweep, 2000, grid=grid(20))) for _ in "123"]
    alone, together = map(statistics.median, zip(*pairs, strict=True))
    print(f"20 variants: {together:,.0f} runs a second, {together / alone:.2f} of one experiment's")
    rate(eb.sweep, 10_000, grid=grid(50), name="large")
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "evalbook", "rank", "large"], check=True, stdout=subprocess.DEVNULL
    )
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"Ranking 50 of 10,000 runs: {time.perf_counter() - started:.1f} s, {megabytes:.0f} MB")


def main():
    parts = {each.__name__: each for each in (errors, savings, kills, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--gsm8k", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["EVALBOOK_URL"] = f"{folder}/store.db"
        parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
