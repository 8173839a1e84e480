"""Run evalbook and its peers in turn, and print the ratios as medians.

    python benchmarks/overhead.py [PART ...]

--help lists the parts. With none named, all run. The peers are installed in benchmarks/.venv on
first use. The last release is taken from this repository's history.
"""

import argparse
import atexit
import compileall
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
PEERS = HERE / ".venv"
LAST_RELEASE = "b0c4502"
RELEASED = {"commit": LAST_RELEASE}
FASTEST_PROCESSES = "b1a647d"


def measure(tool, commit=None, **work):
    python = sys.executable if tool in ("evalbook", "summary") else peers_python()
    command = [python, HERE / "workload.py", tool, json.dumps(work)]
    environment = {**os.environ, "TQDM_DISABLE": "1"}
    if commit:
        environment["PYTHONPATH"] = source_at(commit)
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


@functools.cache
def scratch():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def source_at(commit):
    folder = Path(scratch(), commit)
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    for source in (folder / "src", HERE.parent / "src"):
        compileall.compile_dir(source, quiet=1)
    return str(folder / "src")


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


def release(turns):
    work = {"runs": 10_000}
    now, before = in_turn(turns, ("evalbook", work), ("evalbook", work | RELEASED))
    print(f"10,000 no-op runs: {ratio(before, now):.2f} times the last release")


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
        ("100 ms sync", {"runs": 20_000, "concurrency": 100, "seconds": 0.1, "sync_task": True}),
        ("100 ms async", {"runs": 20_000, "concurrency": 100, "seconds": 0.1}),
        ("1 s async", {"runs": 20_000, "concurrency": 2000, "seconds": 1}),
    ):
        (figures,) = in_turn(turns, ("evalbook", work))
        ideal = work["runs"] * work["seconds"] / work["concurrency"]
        print(
            f"{title} task, {work['runs']:,} runs at concurrency {work['concurrency']:,}:",
            f"{ideal / middle(figures):.1%} of the ideal rate",
        )


def scale(turns):
    """Each size runs once. The summaries take turns, each in a new process."""
    for runs in (10_000, 100_000, 1_000_000):
        work = {"runs": runs, "client": f"{scratch()}/{runs}.db"}
        figures, stored = measure("evalbook", **work), Path(work["client"]).stat().st_size
        print(
            f"{runs:,} runs: {figures['seconds'] / runs * 1e6:.0f} µs a run,",
            f"{figures['megabytes']:.0f} MB, {stored / runs:.0f} bytes a run on disk",
        )
    older = work | RELEASED | {"client": f"{scratch()}/released.db"}
    measure("evalbook", **older)
    now, before = in_turn(turns, ("summary", work), ("summary", older))
    print(
        f"Its summary: {middle(now):.1f} s and {middle(now, 'megabytes'):.0f} MB,",
        f"{ratio(now, before):.2f} of the time of the last release's,",
        f"which takes {middle(before, 'megabytes'):.0f} MB",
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
        idle = two | {"runs": 10_000, "concurrency": 100}
        now, before = in_turn(turns, ("evalbook", idle), ("evalbook", idle | RELEASED))
        print(
            f"{title}, 10,000 no-op runs on 2 workers: {10_000 / middle(now):,.0f} runs/s,",
            f"{ratio(before, now):.2f} times the last release",
        )
    sync = {"sync_task": True, "sync_evaluators": True, "dask_threads": 50}
    for title, work in (
        ("Dask, async", {"executor": "dask2"}),
        ("Dask, sync on 100 threads", {"executor": "dask2", **sync}),
        ("Dask through the scheduler, async", {"executor": "dask2", "dask_relayed": True}),
        ("Dask through the scheduler, sync", {"executor": "dask2", "dask_relayed": True, **sync}),
        ("processes=2, sync", {"executor": "processes=2", **sync}),
    ):
        (figures,) = in_turn(turns, ("evalbook", work | {"runs": 10_000, "seconds": 0.1}))
        print(f"{title}, 100 ms task at concurrency 100: {10 / middle(figures):.1%} of the ideal")


def processes(turns):
    work = {"runs": 10_000, "executor": "processes"}
    earlier = work | {"commit": FASTEST_PROCESSES}
    now, before = in_turn(turns, ("evalbook", work), ("evalbook", earlier))
    print(f"10,000 no-op runs on processes: {ratio(before, now):.2f} times {FASTEST_PROCESSES}")


def postgres(turns):
    sys.path.insert(0, str(HERE.parent / "tests"))
    from servers import postgres_server

    local, far = [], []
    for _ in range(turns):
        local.append(measure("evalbook", runs=20_000))
        with postgres_server().database() as url:
            far.append(measure("evalbook", runs=20_000, client=url))
    print(f"PostgreSQL: {20_000 / middle(far):,.0f} runs/s, {ratio(local, far):.2f} of SQLite's")


def start(turns):
    def seconds(*arguments, **environment):
        command, started = [sys.executable, *arguments], time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
        return time.perf_counter() - started

    for title, arguments in (
        ("python alone", ["-c", "pass"]),
        ("import evalbook", ["-c", "import evalbook"]),
        ("evalbook --help", ["-m", "evalbook", "--help"]),
        ("first use of a function", ["-c", "from evalbook import run_experiment"]),
    ):
        print(f"{title}: {median(seconds(*arguments) for _ in range(turns)):.2f} s")

    now = {"EVALBOOK_URL": f"{scratch()}/now.db"}
    before = {"EVALBOOK_URL": f"{scratch()}/before.db", "PYTHONPATH": source_at(LAST_RELEASE)}
    for side in (now, before):
        seconds("-m", "evalbook", "demo", **side)
    for command in ("datasets list", "experiments list", "compare demo-new demo-old"):
        arguments = "-m", "evalbook", *command.split()
        times = [[seconds(*arguments, **side) for side in (now, before)] for _ in range(turns)]
        print(
            f"evalbook {command}: {median(new for new, _ in times):.2f} s,",
            f"{median(new / old for new, old in times):.2f} of the time of the last release",
        )


def clone(turns):
    """`make demo` in a new clone of what is committed, with empty caches of downloads."""

    def seconds(commit, uv=""):
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(subprocess.run, check=True, cwd=folder)
            run(["git", "clone", "--quiet", "--no-checkout", HERE.parent, "."])
            run(["git", "checkout", "--quiet", commit])
            caches = {f"{tool}_CACHE_DIR": f"{folder}/.{tool}" for tool in ("PIP", "UV")}
            environment = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": "", "EVALBOOK_URL": ""}
            started = time.perf_counter()
            done = run(
                ["make", "demo", f"UV={uv}"], env=environment, capture_output=True, check=False
            )
            if done.returncode:
                sys.exit(done.stderr.decode())
            return time.perf_counter() - started

    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=HERE, text=True).strip()
    installers = {"pip": ""}
    if uv := shutil.which("uv"):
        installers["uv"] = uv
    else:
        print("make demo with uv: not measured, since uv is not on the PATH")
    times = [
        [seconds(LAST_RELEASE), *(seconds(head, uv) for uv in installers.values())]
        for _ in range(turns)
    ]
    for at, name in enumerate(installers, 1):
        print(
            f"make demo with {name}: {median(each[at] for each in times):.0f} s,",
            f"{median(each[at] / each[0] for each in times):.2f} of the time of the last release",
        )


if __name__ == "__main__":
    parts = {
        each.__name__: each
        for each in (release, peers, rates, scale, workers, processes, postgres, start, clone)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--turns", type=int, default=3)
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    for name in chosen.parts or parts:
        parts[name](chosen.turns)
