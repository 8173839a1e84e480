"""One workload through one tool, in a process of its own. Prints one line of JSON.

    python benchmarks/workload.py TOOL '{"runs": 1000, "concurrency": 100}'

Every tool gets the same examples, task and two evaluators, with its fastest documented settings.
Only the run is timed, and its scores are counted afterwards.
"""

import asyncio
import contextlib
import gc
import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import dataclass


@dataclass
class Work:
    runs: int
    concurrency: int = 100
    seconds: float = 0
    sync_task: bool = False
    sync_evaluators: bool = False
    output_bytes: int = 0
    loops: int = 0
    executor: str | None = None
    dask_threads: int = 1
    dask_relayed: bool = False
    client: str = "work.db"

    def examples(self):
        for number in range(self.runs):
            yield {"text": f"{number:010d}" * 20}, f"{number:010d}"

    def task(self):
        seconds, padding, loops = self.seconds, self.output_bytes, self.loops

        def reply(input):
            total = 0
            for number in range(loops):
                total += number
            return input["text"][:10] + " " * padding

        def blocking(input):
            if seconds:
                time.sleep(seconds)
            return reply(input)

        async def awaiting(input):
            if seconds:
                await asyncio.sleep(seconds)
            return reply(input)

        return blocking if self.sync_task else awaiting

    def evaluators(self):
        return [matches, numeric] if self.sync_evaluators else [async_matches, async_numeric]


def matches(output, expected):
    return float(output[:10] == expected)


def numeric(output, expected):
    return float(output[:10].isdigit())


async def async_matches(output, expected):
    return matches(output, expected)


async def async_numeric(output, expected):
    return numeric(output, expected)


@contextlib.contextmanager
def timed(figures):
    gc.collect()  # Or a full collection that the imports made due falls into some runs by chance.
    started = time.perf_counter()
    yield
    figures["seconds"] = time.perf_counter() - started
    figures["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def evalbook(work, figures):
    import evalbook as eb

    rows = ({"input": input, "expected": expected} for input, expected in work.examples())
    dataset = eb.create_dataset("work", rows, client=work.client)
    with contextlib.ExitStack() as stack:
        executor = work.executor
        if executor and executor.startswith("dask"):
            executor = stack.enter_context(dask_client(int(executor[4:]), work))
            eb.run_experiment(
                dataset, work.task(), dry_run=4, concurrency=4, executor=executor, progress=False
            )
        with timed(figures):
            experiment = eb.run_experiment(
                dataset,
                work.task(),
                work.evaluators(),
                concurrency=work.concurrency,
                executor=executor,
                experiment_name="work",
                progress=False,
            )
    return points_of(experiment)


def summary(work, figures):
    """Of the experiment that `evalbook` left in the same store."""
    import evalbook as eb

    experiment = eb.get_experiment("work", client=work.client)
    with timed(figures):
        return points_of(experiment)


def points_of(experiment):
    return sum(each.mean * each.scored for each in experiment.summary().metrics.values())


@contextlib.contextmanager
def dask_client(workers, work):
    from distributed import Client, LocalCluster

    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=work.dask_threads, **options) as cluster,
        Client(cluster, direct_to_workers=not work.dask_relayed) as client,
    ):
        yield client


def braintrust(work, figures):
    # It sends nothing with no_send_logs. Should it try, these point at a closed loopback port.
    for service in ("API", "APP", "PROXY"):
        os.environ[f"BRAINTRUST_{service}_URL"] = "http://127.0.0.1:9"
    from braintrust import EvalAsync
    from braintrust.framework import set_thread_pool_max_workers

    set_thread_pool_max_workers(work.concurrency)
    data = [{"input": input, "expected": expected} for input, expected in work.examples()]

    async def main():
        with timed(figures):
            return await EvalAsync(
                "work",
                data=data,
                task=work.task(),
                scores=work.evaluators(),
                max_concurrency=work.concurrency,
                no_send_logs=True,
            )

    return sum(sum(result.scores.values()) for result in asyncio.run(main()).results)


def pydantic_evals(work, figures):
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import Evaluator

    class Matches(Evaluator):
        def evaluate(self, ctx):
            return matches(ctx.output, ctx.expected_output)

    class Numeric(Evaluator):
        def evaluate(self, ctx):
            return numeric(ctx.output, ctx.expected_output)

    cases = [Case(inputs=input, expected_output=expected) for input, expected in work.examples()]
    dataset = Dataset(name="work", cases=cases, evaluators=[Matches(), Numeric()])
    with timed(figures):
        report = dataset.evaluate_sync(
            work.task(), max_concurrency=work.concurrency, progress=False
        )
    return sum(score.value for case in report.cases for score in case.scores.values())


def inspect(work, figures):
    os.environ["XDG_DATA_HOME"] = os.environ["XDG_CACHE_HOME"] = os.path.realpath(".")
    import inspect_ai
    from inspect_ai import dataset, scorer, solver

    task = work.task()

    @solver.solver
    def answering():
        async def solve(state, generate):
            state.output.completion = await task({"text": state.input_text})
            return state

        return solve

    def scoring(evaluator):
        async def score(state, target):
            return scorer.Score(value=evaluator(state.output.completion, target.text))

        return scorer.scorer([scorer.mean()], name=evaluator.__name__)(lambda: score)()

    samples = [
        dataset.Sample(input["text"], target=expected) for input, expected in work.examples()
    ]
    whole = inspect_ai.Task(
        samples, solver=answering(), scorer=[scoring(matches), scoring(numeric)]
    )
    quick = {
        "log_realtime": False,
        "log_buffer": work.runs,
        "log_header_only": True,
        "ctl_server": False,
    }
    with timed(figures):
        (log,) = inspect_ai.eval(
            whole, model="none", display="none", max_samples=work.concurrency, **quick
        )
    return sum(each.metrics["mean"].value * each.scored_samples for each in log.results.scores)


if __name__ == "__main__":
    tools = {
        each.__name__: each for each in (evalbook, summary, braintrust, pydantic_evals, inspect)
    }
    work, figures = Work(**json.loads(sys.argv[2])), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
    ):
        points = tools[sys.argv[1]](work, figures)
    if round(points) != 2 * work.runs:
        sys.exit(f"{sys.argv[1]} scored {points} of {2 * work.runs}")
    print(json.dumps(figures))
