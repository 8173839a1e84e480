"""Times Phoenix's Python client against `evalbook serve`, and against Phoenix's own server.

    python benchmarks/phoenix_client.py [--phoenix PYTHON] [--examples 500] [--rounds 3]

PYTHON is the interpreter of a separate environment that has `arize-phoenix`. Each round starts
both servers in turn on an empty SQLite store, and times one experiment with two evaluators.
"""

import argparse
import asyncio
import contextlib
import io
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import httpx
from phoenix.client import AsyncClient

MAX_START_SECONDS = 180

PHOENIX_SETTINGS = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_DISCOVER_CONFIG": "false",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ENABLE_MCP_SERVER": "false",
}
# Phoenix's gRPC listener takes every address and has no switch. The client does not use it.
PHOENIX_WITHOUT_GRPC = """
import contextlib
import phoenix.server.app as app
assert hasattr(app, "GrpcServer")
app.GrpcServer = lambda *arguments, **options: contextlib.nullcontext()
from phoenix.server.main import main
main()
"""


async def answer(input):
    return {"answer": input["question"][:8]}


def exact(output, expected):
    return output == expected


def short(output):
    return len(output["answer"]) < 100


def evalbook_server(folder, port):
    options = ["--port", str(port), "--client", f"{folder}/store.db"]
    return [sys.executable, "-m", "evalbook", "serve", *options], {}


def phoenix_server(python):
    def describe(folder, port):
        place = {"PHOENIX_PORT": str(port), "PHOENIX_WORKING_DIR": folder}
        return [python, "-c", PHOENIX_WITHOUT_GRPC, "serve"], PHOENIX_SETTINGS | place

    return describe


@contextlib.contextmanager
def running(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command, settings = server(folder, port)
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log
        ) as process:
            try:
                deadline = time.monotonic() + MAX_START_SECONDS
                while not is_healthy(url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        sys.exit(f"The server did not start:\n{log.read()}")
                    time.sleep(0.2)
                yield url
            finally:
                process.terminate()


def is_healthy(url):
    try:
        return httpx.get(f"{url}/healthz").is_success
    except httpx.TransportError:
        return False


async def runs_per_second(url, count, concurrency):
    client = AsyncClient(base_url=url)
    inputs = [{"question": f"{number:08d}".ljust(200, "q")} for number in range(count)]
    outputs = [await answer(input) for input in inputs]
    dataset = await client.datasets.create_dataset(
        name="questions", inputs=inputs, outputs=outputs, timeout=120
    )
    start = time.perf_counter()
    ran = await client.experiments.run_experiment(
        dataset=dataset, task=answer, evaluators=[exact, short], concurrency=concurrency
    )
    seconds = time.perf_counter() - start

    stored = await client.experiments.get_experiment(experiment_id=ran["experiment_id"])
    scores = [evaluation.result["score"] for evaluation in stored["evaluation_runs"]]
    if (len(stored["task_runs"]), scores) != (count, [1] * 2 * count):
        sys.exit(f"{len(stored['task_runs'])} runs and {len(scores)} scores were stored.")
    return count / seconds


def measure(server, options):
    # The client's progress bars have no switch.
    chatter = io.StringIO()
    with (
        running(server) as url,
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(chatter),
    ):
        return asyncio.run(runs_per_second(url, options.examples, options.concurrency))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--phoenix", metavar="PYTHON", type=os.path.abspath)
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(("EVALBOOK_", "PHOENIX_", "OTEL_")):
            del os.environ[name]
    os.environ["PHOENIX_DISCOVER_CONFIG"] = "false"

    rounds = []
    for _ in range(options.rounds):
        rates = {"evalbook_runs_per_s": measure(evalbook_server, options)}
        if options.phoenix:
            rates["phoenix_runs_per_s"] = measure(phoenix_server(options.phoenix), options)
            rates["ratio"] = rates["evalbook_runs_per_s"] / rates["phoenix_runs_per_s"]
        rounds.append(rates)
    medians = {key: round(statistics.median(each[key] for each in rounds), 1) for key in rounds[0]}
    print(json.dumps({"examples": options.examples, "rounds": options.rounds, **medians}))


if __name__ == "__main__":
    main()
