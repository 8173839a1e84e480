"""Times the comparison of two large experiments, beside the time to read their runs.

python benchmarks/compare_speed.py [--runs 100000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import evalbook as eb


def correct(output, expected):
    return output == expected


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        rows = ({"input": n, "expected": n, "topic": f"topic {n % 10}"} for n in range(runs))
        dataset = eb.create_dataset("large", rows, client=Path(folder, "store.db"))
        old, new = (
            eb.run_experiment(dataset, task, [correct], progress=False)
            for task in (lambda n: n if n % 7 else -1, lambda n: n if n % 9 else -1)
        )
        timings = {
            "compare, the first call": seconds(lambda: eb.compare(old, new)),
            "compare by ten slices, printed": seconds(
                lambda: str(eb.compare(old, new, by="topic"))
            ),
            "read every run of both": seconds(
                lambda: sum(1 for side in (old, new) for _ in side.runs.values())
            ),
        }
    reading = timings["read every run of both"]
    print(f"Two experiments of {runs:,} runs")
    for name, taken in timings.items():
        print(f"{name:32} {taken:6.2f} s  {taken / reading:5.2f} x reading")


if __name__ == "__main__":
    main()
