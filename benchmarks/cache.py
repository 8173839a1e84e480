"""What a hit adds to the SDK's own time, and whether memory grows with the cache.

    python benchmarks/cache.py [--entries 1000000] [--calls 2000] [--client LOCATION]

The SDK's own time is that of a client whose transport answers at once, from memory. The two clients
take turns within each run, so that both meet the same load.
"""

import argparse
import json
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.clock import now
from evalbook.rows.results import EntryRow
from evalbook.store.paging import chunks

MESSAGE = {"role": "assistant", "content": "An answer of some length. " * 20}
REPLY = json.dumps({"choices": [{"index": 0, "finish_reason": "stop", "message": MESSAGE}]})


def fill(client: eb.Client, count: int) -> None:
    request, value = json.dumps({"url": "x" * 300}), json.dumps(["application/json", REPLY])
    for page in chunks(range(count)):
        keys = (secrets.token_hex(16) for _ in page)
        entries = [EntryRow(key, now(), "filler", key[:16], request, value) for key in keys]
        store_of(client).put_cache_entries(entries)


def measure(client: eb.Client, calls: int) -> tuple[float, float, int]:
    """The median milliseconds of the SDK alone and of the wrapped client, and the hits."""
    headers = {"content-type": "application/json"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, text=REPLY))
    http = httpx.Client(transport=transport)
    plain = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=http)
    clients = plain, eb.cached(plain)

    def task(input):
        messages, times = [{"role": "user", "content": f"Question {input}. " * 20}], []
        for llm in clients:
            start = time.perf_counter()
            llm.chat.completions.create(model="m", messages=messages)
            times.append(1000 * (time.perf_counter() - start))
        return times

    examples = [{"input": n} for n in range(calls)]
    experiment = eb.run_experiment(examples, task, client=client, progress=False)
    alone, wrapped = zip(*(run.output for run in experiment.runs.values()), strict=True)
    return statistics.median(alone), statistics.median(wrapped), experiment.summary().cached_calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--client", help="An empty store. By default, a temporary SQLite file.")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        client = eb.Client(given.client or Path(folder, "store.db"))

        def report(what: str) -> None:
            alone, wrapped, hits = measure(client, given.calls)
            entries = store_of(client).cache_outline().entries
            print(
                f"{what}, {entries:>9,} entries: the SDK alone {alone:.2f} ms, wrapped "
                f"{wrapped - alone:+.2f} ms, {hits:,} hits, "
                f"{psutil.Process().memory_info().rss / 1e6:.0f} MB"
            )

        report("miss")
        report("hit ")
        fill(client, given.entries - given.calls)
        report("hit ")
        client.close()


if __name__ == "__main__":
    main()
