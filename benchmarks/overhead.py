"""Run evalbook and its peers in turn, and print the ratios as medians.

    python benchmarks/overhead.py [peers] [rates] [scale] [workers] [start] [--turns 3]

With no part named, all run. The peers are installed in benchmarks/.venv on first use.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
PEERS = HERE / ".venv"


def measure(tool, **work):
    python = sys.executable if tool == "evalbook" else peers_python()
    command = [python, HERE / "workload.py", tool, json.dumps(work)]
    environment = {**os.environ, "TQDM_DISABLE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def peers_python():
    if not (PEERS / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "-qr", HERE / "peers.txt"], check=True)
        (PEERS / "ready").touch()
    return PEERS / "bin/python"


def in_turn(turns, *cases):
    """For each case, its figures in every turn. Taking turns spreads a machine's drift evenly."""
    return zip(
        *([measure(tool, **work) for tool, work in cases] for _ in range(turns)), strict=True
    )


def ratio(above, below, figure="seconds"):
    return median(one[figure] / other[figure] for one, other in zip(above, below, strict=True))


def middle(figures, figure="seconds"):
    return median(each[figure] for each in figures)


def peers(turns):
    for title, work, names in (
        ("async evaluators", {"runs": 10_000}, ["braintrust", "pydantic_evals"]),
        ("sync evaluators", {"runs": 10_000, "sync_evaluators": True}, ["braintrust"]),
        ("async evaluators", {"runs": 1000}, ["inspect"]),
    ):
        ours, *others = in_turn(turns, *((name, work) for name in ("evalbook", *names)))
        ratios = (
            f"{ratio(theirs, ours):.2f} times {name}"
            for name, theirs in zip(names, others, strict=True)
        )
        print(
            f"{work['runs']:,} no-op runs, {title}: {work['runs'] / middle(ours):,.0f} runs/s,",
            ", ".join(ratios),
        )


def rates(turns):
    for title, work in (
        ("100 ms sync", {"runs": 5000, "concurrency": 100, "seconds": 0.1, "sync_task": True}),
        ("100 ms async", {"runs": 5000, "concurrency": 100, "seconds": 0.1}),
        ("1 s async", {"runs": 20_000, "concurrency": 2000, "seconds": 1}),
    ):
        (figures,) = in_turn(turns, ("evalbook", work))
        ideal = work["runs"] * work["seconds"] / work["concurrency"]
        print(
            f"{title} task, {work['runs']:,} runs at concurrency {work['concurrency']:,}:",
            f"{ideal / middle(figures):.1%} of the ideal rate",
        )


def scale(turns):
    sizes = (10_000, 100_000, 1_000_000)
    results = list(in_turn(turns, *(("evalbook", {"runs": runs}) for runs in sizes)))
    for runs, figures, smaller in zip(sizes, results, [None, *results], strict=False):
        each, megabytes = middle(figures) / runs * 1e6, middle(figures, "megabytes")
        line = f"{runs:,} runs: {each:.0f} µs a run, {megabytes:.0f} MB"
        if smaller:
            line += f" (time a run {ratio(figures, smaller) / 10 - 1:+.0%},"
            line += f" memory {ratio(figures, smaller, 'megabytes') - 1:+.0%})"
        print(line)
    largest = results[-1]
    print(
        f"The largest: {middle(largest, 'stored_bytes') / sizes[-1]:.0f} bytes a run on disk;",
        f"its summary takes {middle(largest, 'summary_seconds'):.1f} s",
        f"and {middle(largest, 'summary_megabytes'):.0f} MB",
    )
    (large,) = in_turn(turns, ("evalbook", {"runs": 5000, "output_bytes": 100_000}))
    print(f"5,000 outputs of 100 KB: {middle(large, 'megabytes'):.0f} MB")


def workers(turns):
    work = {"runs": 100, "loops": 3_000_000, "sync_task": True, "sync_evaluators": True}
    for title, one, two in (
        (
            "processes",
            {"executor": "processes", "concurrency": 1},
            {"executor": "processes", "concurrency": 2},
        ),
        ("Dask", {"executor": "dask1", "concurrency": 8}, {"executor": "dask2", "concurrency": 8}),
    ):
        alone, pair = in_turn(turns, ("evalbook", work | one), ("evalbook", work | two))
        each = middle(alone) / work["runs"] * 1000
        print(
            f"{title}, {each:.0f} ms of CPU a task: 2 workers are {ratio(alone, pair):.2f} times 1"
        )
        (idle,) = in_turn(turns, ("evalbook", two | {"runs": 10_000, "concurrency": 100}))
        print(f"{title}, 10,000 no-op runs on 2 workers: {10_000 / middle(idle):,.0f} runs/s")
    many = {"executor": "dask2", "dask_threads": 50, "concurrency": 200}
    (figures,) = in_turn(turns, ("evalbook", many | {"runs": 3000, "seconds": 0.1}))
    print(f"Dask, a 100 ms task on 100 threads: {3000 / middle(figures):,.0f} of 1,000 runs/s")


def start(turns):
    def seconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    for title, arguments in (
        ("python alone", ["-c", "pass"]),
        ("import evalbook", ["-c", "import evalbook"]),
        ("evalbook --help", ["-m", "evalbook", "--help"]),
        ("first use of a function", ["-c", "from evalbook import run_experiment"]),
    ):
        print(f"{title}: {median(seconds(*arguments) for _ in range(turns)):.2f} s")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (peers, rates, scale, workers, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--turns", type=int, default=3)
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    for name in chosen.parts or parts:
        parts[name](chosen.turns)
