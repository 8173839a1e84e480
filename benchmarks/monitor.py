"""Times a monitor's passes over many spans, or kills it at random moments and counts the cost.

python benchmarks/monitor.py passes [--spans 1000000] [--client EMPTY_STORE]
python benchmarks/monitor.py kills [--kills 5]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

from traces import SPANS_PER_TRACE, START, as_json, fill, spans_of

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.clock import SECOND, to_datetime
from evalbook.rows.results import SpanRow
from evalbook.store.paging import chunks
from evalbook.tracing.otlp import from_json, read_spans

CONCURRENCY = 4
JUDGE = """
import os, time

def good(input, output):
    calls = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(calls, f"{input[-1]['content']}\\n".encode())
    os.close(calls)
    time.sleep(0.1)
    return output != "No."
"""


def command(location, seconds_of_reference, *more):
    ends = (to_datetime(START + each * SECOND).isoformat() for each in (0, seconds_of_reference))
    options = ["--project", "shop", "--reference", "..".join(ends), "--client", str(location)]
    return [sys.executable, "-m", "evalbook", "monitor", *options, "--json", *map(str, more)]


def timed(title, arguments):
    """The whole command, from the start of Python."""
    started, child = time.perf_counter(), subprocess.Popen(arguments, stdout=subprocess.PIPE)
    new = json.load(child.stdout)["new_sessions"]
    used = os.wait4(child.pid, 0)[2]
    print(
        f"{title}: {new:,} new sessions, {time.perf_counter() - started:.2f} s "
        f"({used.ru_utime + used.ru_stime:.2f} s of CPU), {used.ru_maxrss / 1024:.0f} MB"
    )


def passes(given):
    location, count = given.client or "store.db", given.spans // SPANS_PER_TRACE
    # In a process of its own, since a child's peak of memory starts at its parent's.
    subprocess.run([sys.executable, __file__, "fill", *sys.argv[2:]], check=True)
    Path("rule.py").write_text("def good(output):\n    return 'Monday' in output\n")
    # A session takes eight seconds, so the reference has 2,000.
    arguments = command(location, 16_000, "-e", "rule.py:good", "--sample", 0.1)
    timed("The first pass", arguments)
    for _ in range(3):
        timed("With nothing new", arguments)
    store = store_of(eb.Client(location))
    for spans in chunks(span for n in range(count, count + 400) for span in spans_of(n)):
        store.add_spans(read_spans(from_json(as_json(spans))).spans)
    timed("With 400 more traces", arguments)


class Hook(BaseHTTPRequestHandler):
    """Takes its time to answer, so that some kills come while a message is in flight."""

    heard: ClassVar = Counter()
    busy = threading.Event()

    def do_POST(self):
        self.heard[json.loads(self.rfile.read(int(self.headers["content-length"])))["id"]] += 1
        self.busy.set()
        time.sleep(0.3)
        self.send_response(204)
        self.end_headers()
        time.sleep(0.05)  # Its sender has yet to note the answer.
        self.busy.clear()

    def log_message(self, *arguments):
        pass


def session(number, is_good):
    said = {"input.value": number, "output.value": "Yes." if is_good else "No."}
    said = json.dumps(
        {key: str(value) for key, value in said.items()} | {"session.id": f"s{number}"}
    )
    times = START + number * SECOND, START + number * SECOND + 1000
    ids = f"{number + 1:032x}", f"{number + 1:016x}", None
    return SpanRow(*ids, "answer", *times, "OK", None, None, None, "shop", said, "[]")


def kills(given):
    """Traffic falls and recovers in turn, and comes in stretches, each met by killed passes."""
    rng, server = random.Random(0), ThreadingHTTPServer(("127.0.0.1", 0), Hook)
    server.handle_error = lambda *arguments: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    Path("judge.py").write_text(JUDGE)
    calls, rates = Path("calls"), [0.9, 0.4, 0.9, 0.4, 0.9]
    calls.touch()
    more = "-e", "judge.py:good", "--concurrency", CONCURRENCY
    arguments = command(
        "store.db", 600, *more, "--webhook", f"http://127.0.0.1:{server.server_port}"
    )
    killed = in_flight = 0

    def kill_after(has_begun):
        nonlocal killed, in_flight
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as child:
            while child.poll() is None and not has_begun():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.6))
            killed += child.poll() is None
            in_flight += child.poll() is None and Hook.busy.is_set()
            child.kill()
        time.sleep(0.4)

    for stretch, rate in enumerate(rates):
        numbers = range(600 * stretch, 600 * (stretch + 1))
        for spans in chunks(session(n, rng.random() < rate) for n in numbers):
            store_of(eb.Client("store.db")).add_spans(spans)
        for _ in range(given.kills):
            size = calls.stat().st_size
            kill_after(lambda size=size: calls.stat().st_size > size)
        kill_after(Hook.busy.is_set)
        found = json.loads(subprocess.run(arguments, capture_output=True, check=False).stdout)
        assert bool(found["alarms"]) == (rate < 0.9), found
    paid = Counter(calls.read_text().split())
    assert len(paid) == 600 * len(rates) and found["metrics"]["good"]["n"] == len(paid) - 600
    assert len(Hook.heard) == len(rates) - 1
    print(
        f"{killed} kills, with {CONCURRENCY} calls in flight: {paid.total() - len(paid)} of "
        f"{len(paid):,} calls were repeated. Of {len(Hook.heard)} messages, "
        f"{Hook.heard.total() - len(Hook.heard)} came again, after {in_flight} kills in flight."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["passes", "kills", "fill"])
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--client", help="an empty store; by default a temporary SQLite file")
    parser.add_argument("--kills", type=int, default=5, help="while each stretch is scored")
    given = parser.parse_args()
    if given.part == "fill":
        sys.exit(fill(given.client or "store.db", given.spans // SPANS_PER_TRACE))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {"passes": passes, "kills": kills}[given.part](given)
