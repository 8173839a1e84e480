"""A user's program, for type checkers alone. They must refuse exactly the lines marked `wrong`."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict, assert_type

import evalbook as eb
from evalbook import evaluators as ev


class Row(TypedDict):
    input: str


class Frame:
    columns: list[str]


class Polite:
    def evaluate(self, *, output: str) -> bool:
        return "please" in output


class Slow:
    async def async_evaluate(self, output: str) -> float:
        return 0.5


def task(input: str, suffix: str = "") -> str:
    return input + suffix


async def async_task(input: str) -> str:
    return input


def correct(output: str, expected: str) -> bool:
    return output == expected


@eb.as_evaluator(direction="minimize", bounds=(0, 500), kind="CODE")
def length(output: str) -> int:
    return len(output)


@eb.as_evaluator
def empty(output: str) -> bool:
    return not output


def rows() -> Iterator[Row]:
    yield {"input": "a"}


def datasets() -> eb.Dataset:
    eb.create_dataset("a", Path("a.csv"), input_keys=["question"], client=eb.Client("a.db"))
    eb.create_dataset("a", rows()).add_examples([eb.Example(input=1), {"input": 2}])
    eb.create_dataset("a", 42)  # wrong
    eb.create_dataset("a", ["a row that is no dict"])  # wrong
    eb.create_dataset("a", "a.csv", input_key="question")  # wrong
    assert_type(eb.get_dataset("a").diff("b"), eb.DatasetDiff)
    return eb.create_dataset("a", Frame())


def evaluators() -> list[eb.Evaluator]:
    assert_type(length("abc"), int)
    assert_type(empty(output=""), bool)
    assert_type(length.kind, eb.Kind)
    length(42)  # wrong
    empty(outptu="")  # wrong
    eb.as_evaluator(42)  # wrong
    eb.as_evaluator(correct, direction="up")  # wrong
    eb.as_evaluator(correct, kind="ROBOT")  # wrong
    ev.numeric_match(tolerance="small")  # wrong
    return [length, eb.as_evaluator(Polite()), eb.as_evaluator(name="a")(Slow()), ev.contains()]


async def running(dataset: eb.Dataset) -> None:
    unlike = [correct, length, Polite(), ev.exact_match()]
    named = {"correct": correct, "polite": Polite()}
    assert_type(eb.run_experiment(dataset, task, unlike, concurrency=4), eb.Experiment)
    assert_type(await eb.async_run_experiment("a.csv", async_task, named), eb.Experiment)
    assert_type(eb.resume_experiment("a", partial(task, suffix="!"), correct), eb.Experiment)
    assert_type(eb.evaluate_experiment("a", (correct, Slow())), eb.Experiment)
    eb.run_experiment({"dataset_name": "a", "splits": ["dev"]}, str.upper)
    eb.run_experiment(rows(), task, executor="processes")
    eb.run_experiment(42, task, "nonsense")  # wrong
    eb.run_experiment(42, task)  # wrong
    eb.run_experiment(dataset, task, "nonsense")  # wrong
    eb.run_experiment(dataset, "task")  # wrong
    eb.run_experiment(dataset, task, concurency=4)  # wrong
    eb.run_experiment(dataset, task, timeout="1s")  # wrong
    assert_type(eb.resume_experiment("a", task, timeout=1.5, cache="refresh"), eb.Experiment)
    assert_type(await eb.async_sweep(dataset, task, repetitions=2, retries=1), eb.Sweep)
    eb.resume_experiment("a", task, repetitions=2)  # wrong
    eb.evaluate_experiment("a", correct, concurency=4)  # wrong
    eb.sweep(dataset, task, cache="never")  # wrong
    eb.import_experiment("a.csv", dry_run=True)  # wrong
    await eb.async_run_experiment(dataset, task, concurency=4)  # wrong
    await eb.async_resume_experiment("a", task, timeout="1s")  # wrong
    await eb.async_evaluate_experiment("a", correct, concurency=4)  # wrong
    await eb.async_sweep(dataset, task, gird={})  # wrong
    await eb.async_import_experiment("a.csv", retrys=1)  # wrong


def reading(experiment: eb.Experiment) -> None:
    assert experiment.status == "COMPLETED" or experiment.status is eb.ExperimentStatus.STOPPED
    assert_type(experiment.runs, Mapping[str, eb.Run])
    assert_type(experiment.summary().metrics["correct"].mean, float | None)
    for run in eb.get_experiment_runs(experiment, status="FAILED"):
        assert_type(eb.add_evaluation(run, "checked", True).kind, Literal["CODE", "LLM", "HUMAN"])
        assert_type(eb.get_trace(run.trace_id)[0].status, Literal["OK", "ERROR", "UNSET"])
    eb.get_experiment_runs(experiment, status="BROKEN")  # wrong


def deciding(old: eb.Experiment) -> None:
    comparison, judged = eb.compare(old, "new"), eb.pairwise(old, "new", "Which?", model="a")
    assert_type(comparison.regressions("correct")[0], eb.Change)
    assert_type(eb.agreement(old, "judge", "checked"), eb.Agreement)
    assert_type(judged.verdict, eb.Verdict)
    assert_type(judged.judgements[0].outcome, Literal["win", "loss", "tie", "error"])
    assert comparison.verdict != "worse"
    if comparison.verdict == "beter":  # wrong
        pass
    eb.check(old, minimum={"correct": 1}, baseline=Path("main.db"))
    eb.check(old, minimum=0.8)  # wrong
    eb.comapre(old, old)  # wrong
