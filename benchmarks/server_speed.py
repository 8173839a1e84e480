"""How fast `evalbook serve` starts, and how many runs a second each kind of store takes.

python benchmarks/server_speed.py [RUNS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

import evalbook as eb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from servers import ServerProcess, postgres_server


async def task(input):
    return {"answer": input["question"].upper()}


async def exact(output, expected):
    return output == expected


async def short(output):
    return len(output["answer"]) < 40


def runs_per_second(location, count):
    rows = (
        {"input": {"question": f"question {n}"}, "expected": {"answer": f"QUESTION {n}"}}
        for n in range(count)
    )
    dataset = eb.create_dataset("bench", rows, client=location)
    began = time.perf_counter()
    ran = eb.run_experiment(dataset, task, [exact, short], concurrency=100, progress=False)
    seconds = time.perf_counter() - began
    assert (len(ran.runs), len(ran.evaluation_runs)) == (count, 2 * count)
    return count / seconds


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def start_up(location):
    with httpx.Client() as http:
        began = time.perf_counter()
        with ServerProcess(location) as server:
            http.get(f"{server.url}/healthz").raise_for_status()
            return time.perf_counter() - began, megabytes(server)


def main(count, folder):
    runs_per_second(f"{folder}/warm.db", 100)
    with postgres_server().database() as direct, postgres_server().database() as behind:
        stores = {"SQLite": (f"{folder}/a.db", f"{folder}/b.db"), "PostgreSQL": (direct, behind)}
        reference = None
        for name, (location, served) in stores.items():
            rate = runs_per_second(location, count)
            reference = reference or rate
            print(f"{name}: {rate:,.0f} runs/s ({rate / reference:.2f} of SQLite)")
            with ServerProcess(served) as server:
                rate = runs_per_second(server.url, count)
                print(
                    f"server on {name}: {rate:,.0f} runs/s ({rate / reference:.2f} of SQLite), "
                    f"{megabytes(server):.0f} MB afterwards"
                )
            starts = [start_up(served) for _ in range(3)]
            seconds, memory = map(statistics.median, zip(*starts, strict=True))
            print(f"server on {name}: ready in {seconds:.2f} s and {memory:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000, folder)
