"""Times the import and export of large files, each in a process of its own, with its peak memory.

python benchmarks/import_speed.py [--rows 100000 1000000] [--formats csv jsonl] [--export jsonl]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROLES = ["--input", "question", "--output", "answer", "--metadata", "topic"]


def write_rows(path, count):
    """The rows have no ids, which is the slower case."""
    rows = (
        {
            "question": f"A shop sells {n} apples, at {n % 97} cents each. What does it earn?",
            "answer": f"{n * (n % 97)} cents",
            "topic": f"topic {n % 10}",
        }
        for n in range(count)
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer", "topic"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


def measure(*arguments):
    """A command's seconds, its seconds of processor time, and its peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "evalbook", "datasets", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=["csv", "jsonl"], default=["csv", "jsonl"])
    parser.add_argument("--export", nargs="+", default=[], help="formats to write each import to")
    arguments = parser.parse_args()
    print(f"{'':22}{'rows':>10}{'seconds':>9}{'processor':>11}{'MB':>6}  time a row, to the first")
    first = {}
    for format in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                write_rows(source := Path(folder, f"rows.{format}"), count)
                store = ["--client", Path(folder, "store.db")]
                jobs = {f"import {format}": ["import", source, "--name", "large", *ROLES]}
                for target in arguments.export:
                    jobs[f"  export {target}"] = ["export", "large", Path(folder, f"out.{target}")]
                for name, job in jobs.items():
                    seconds, processor, peak = measure(*job, *store)
                    ratio = seconds / count / first.setdefault((format, name), seconds / count)
                    figures = f"{count:10,}{seconds:9.1f}{processor:11.1f}{peak:6.0f}"
                    print(f"{name:22}{figures}  {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
