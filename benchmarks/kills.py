"""Kill a running experiment at random moments, resume it each time, and count what was lost.

python benchmarks/kills.py [KILLS]
"""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean

import evalbook as eb

CONCURRENCY = 8
TASK_SECONDS = 0.01
BOUND_SECONDS = 0.05


def task(input):
    note(f"start {input}")
    time.sleep(TASK_SECONDS)
    note(f"end {input}")
    return {"square": input * input}


def note(event):
    with Path("calls").open("a") as calls:
        calls.write(f"{event} {time.time()}\n")


def even(output):
    return output["square"] % 2 == 0


def carry_on(name):
    options = {"concurrency": CONCURRENCY, "progress": False}
    if any(each.name == name for each in eb.list_experiments()):
        return eb.resume_experiment(name, task, [even], **options)
    return eb.run_experiment("numbers", task, [even], experiment_name=name, **options)


def kill_once(chance):
    """Returns how many calls were lost, and the age of the oldest that had ended."""
    calls = Path("calls")
    calls.unlink(missing_ok=True)
    with subprocess.Popen([sys.executable, Path(__file__).resolve(), "child"]) as child:
        while not calls.exists():
            assert child.poll() is None, "the experiment ended before it was killed"
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.3))
        child.kill()
        killed = time.time()
    experiment = eb.get_experiment("killed")
    assert experiment.status == "INTERRUPTED"
    stored = {run.dataset_example_id for run in experiment.runs.values()}
    lost = [
        line.split() for line in calls.read_text().splitlines() if line.split()[1] not in stored
    ]
    ages = [killed - float(moment) for event, _, moment in lost if event == "end"]
    in_flight = len(lost) - 2 * len(ages)
    assert in_flight <= CONCURRENCY
    return in_flight + len(ages), max(ages, default=0)


def results(experiment):
    return [(run.output, run.evaluations["even"].result) for run in experiment.runs.values()]


def main(kills):
    eb.create_dataset("numbers", ({"id": n, "input": n} for n in range(kills * 200)))
    chance = random.Random(0)
    repeats, ages = zip(*(kill_once(chance) for _ in range(kills)), strict=True)
    same = results(carry_on("killed")) == results(carry_on("undisturbed"))
    with closing(sqlite3.connect(os.environ["EVALBOOK_URL"])) as database:
        (integrity,) = database.execute("PRAGMA integrity_check").fetchone()
    bound = CONCURRENCY * (1 + BOUND_SECONDS / TASK_SECONDS)
    print(f"{kills} kills. Integrity: {integrity}. Equal to an undisturbed run: {same}.")
    print(f"Calls repeated for a kill: mean {mean(repeats):.1f}, most {max(repeats)} of {bound:g}.")
    print(f"Oldest finished result lost: {max(ages):.3f} s of the {BOUND_SECONDS} s allowed.")
    return integrity == "ok" and same and max(ages) <= BOUND_SECONDS


if __name__ == "__main__":
    if sys.argv[1:] == ["child"]:
        carry_on("killed")
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["EVALBOOK_URL"] = f"{folder}/kills.db"
            sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 50))
