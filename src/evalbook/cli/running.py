"""`evalbook run`, `resume` and `evaluate`."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from evalbook.analysis.summary import Summary
from evalbook.api.finding import resolve
from evalbook.api.launch import Outcome
from evalbook.api.planning import Sampled
from evalbook.api.running import launch_resume, launch_run, launch_scoring
from evalbook.cli.common import (
    client_option,
    experiment_json,
    json_option,
    options,
    param_option,
    part_options,
    seed_for,
    show,
    show_json,
)
from evalbook.cli.loading import as_param, for_tasks, load, load_evaluators
from evalbook.errors import UsageError

Returned = TypeVar("Returned")


def json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None


evaluator_option = click.option(
    "-e", "--evaluator", "evaluators", multiple=True, metavar="FILE.py:NAME", help="May repeat."
)
_summary_option = click.option(
    "--summary-evaluator",
    "summary_evaluators",
    multiple=True,
    metavar="FILE.py:NAME",
    help="Called once, on all outputs. May repeat.",
)
calling_options = options(
    click.option("--concurrency", default=1, show_default=True, help="Runs in flight."),
    click.option("--timeout", type=float, help="Seconds for each call."),
    click.option("--retries", default=0, help="Further attempts after a failure."),
    click.option("--rate-limit", type=float, help="Task starts per second."),
    click.option("--max-cost", type=float, help="US dollars, for tasks and judges together."),
    click.option(
        "--prices",
        metavar="JSON",
        callback=json_object,
        help='Dollars for a million tokens: {"MODEL": [INPUT, OUTPUT]}.',
    ),
    click.option(
        "--executor",
        metavar="WHERE",
        help='"processes", "processes=N", or a Dask scheduler\'s address.',
    ),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    click.option("--refresh-cache", is_flag=True, help="Ask anew, and replace what is cached."),
    click.option(
        "--set-global-tracer-provider/--no-set-global-tracer-provider",
        default=True,
        help="Install a tracer provider if there is none.",
    ),
    click.option(
        "--use-batch-span-processor/--no-use-batch-span-processor",
        default=True,
        help="Store spans with their run, or each as it ends.",
    ),
    click.option("--progress/--no-progress", default=None, help="Show a progress bar."),
    client_option,
)
run_options = options(_summary_option, calling_options)
engine_options = options(run_options, json_option)


new_run_options = options(
    click.argument("task", metavar="FILE.py:TASK"),
    click.option("--dataset", required=True, metavar="NAME_OR_FILE", help="What to run on."),
    part_options,
    evaluator_option,
    param_option("A keyword argument for the task, or @FILE for its text. May repeat.", as_param),
    click.option("--description", "--experiment-description", "experiment_description"),
    click.option(
        "--metadata",
        "--experiment-metadata",
        "experiment_metadata",
        metavar="JSON",
        callback=json_object,
    ),
    click.option("--repetitions", default=1, show_default=True, help="Runs for each example."),
    click.option(
        "--cluster", metavar="KEY", help="The metadata key or path that groups related examples."
    ),
    click.option(
        "--dry-run",
        type=int,
        is_flag=False,
        flag_value=1,
        default=None,
        metavar="[N]",
        help="Try the first example, or the first N, and store nothing.",
    ),
    click.option("--record/--no-record", default=True, help="Store the results."),
)


@click.command()
@new_run_options
@click.option("--name", "--experiment-name", "experiment_name", help="[default: the task's name]")
@click.option("--baseline", metavar="EXPERIMENT", help="Print the comparison with this one.")
@click.option("--stop-early", is_flag=True, help="Stop once that comparison is settled.")
@click.option(
    "--reuse", metavar="EXPERIMENT", help="Take over its runs and scores that still hold."
)
@click.option("--allow-changed", is_flag=True, help="Reuse although the task may have changed.")
@engine_options
def run(as_json: bool, **arguments: Any) -> None:
    """Run a task on every example of a dataset, and score its outputs."""
    _report(call_new_run(launch_run, **arguments), as_json)


@click.command()
@click.argument("experiment")
@click.option("--task", metavar="FILE.py:TASK", help="[default: the one that `run` was given]")
@evaluator_option
@click.option("--allow-changed", is_flag=True, help="Go on although the code has changed.")
@engine_options
def resume(experiment: str, task: str | None, as_json: bool, **arguments: Any) -> None:
    """Run what is missing or failed, and score what is unscored."""
    [(arguments["client"], record, _)] = resolve(experiment, client=arguments["client"])
    task = task or record.task.location
    if task is None:
        raise UsageError(
            f"{record.name!r} was started from Python, so its code is not known by path. Pass "
            "--task FILE.py:TASK and -e FILE.py:EVALUATOR, or call evalbook.resume_experiment."
        )
    locations = {name: each.code.location for name, each in record.evaluators.items()}
    arguments["evaluators"] = arguments["evaluators"] or locations
    arguments["summary_evaluators"] = arguments["summary_evaluators"] or record.summary_locations
    _report(call(launch_resume, record.id, task=task, **arguments), as_json)


@click.command()
@click.argument("experiment")
@evaluator_option
@click.option(
    "--dataset", metavar="NAME_OR_FILE", help="Score against these examples, as a new experiment."
)
@engine_options
def evaluate(experiment: str, as_json: bool, **arguments: Any) -> None:
    """Score an experiment's stored outputs, without calling its task.

    A baseline file, such as main.db, is scored in place.
    """
    _report(call(launch_scoring, experiment, **arguments), as_json)


def call_new_run(
    function: Callable[..., Returned],
    dataset: str,
    version: str | None,
    splits: tuple[str, ...],
    sample: int | None,
    seed: int | None,
    dry_run: int | None,
    **arguments: Any,
) -> Returned:
    part = {"dataset_name": dataset, "version_id": version, "splits": splits or None}
    arguments["dry_run"] = False if dry_run is None else dry_run
    seed = seed_for(sample, seed)
    source = part if version or splits else dataset
    return call(function, Sampled(source, sample, seed) if sample else source, **arguments)


def call(function: Callable[..., Returned], subject: object, **arguments: Any) -> Returned:
    """Load the code that the arguments name, and call one of the `launch_` functions with it."""
    no_cache, refresh = arguments.pop("no_cache", False), arguments.pop("refresh_cache", False)
    if no_cache and refresh:
        raise UsageError("--no-cache writes nothing, and --refresh-cache writes all. Pass one.")
    arguments["cache"] = "refresh" if refresh else not no_cache
    with contextlib.redirect_stdout(sys.stderr):  # A task's prints would spoil the result.
        if "task" in arguments:
            arguments["task"] = load(arguments["task"])
            if isinstance(tasks := arguments["task"].code, dict):  # A sweep's {label: task}.
                arguments["task"] = tasks
            functions = list(tasks.values()) if isinstance(tasks, dict) else [tasks]
            for key in filter(arguments.get, ("params", "grid")):
                arguments[key] = for_tasks(arguments[key], functions)
        for key in filter(arguments.__contains__, ("evaluators", "summary_evaluators")):
            arguments[key] = load_evaluators(arguments[key])
        try:
            return function(subject, **arguments)
        except SystemExit:  # SIGTERM, which this command reports as any other interruption.
            raise KeyboardInterrupt from None


def print_ending(outcome: Outcome, as_json: bool) -> Summary:
    experiment, comparison = outcome.experiment, outcome.comparison
    summary = experiment.summary()
    if as_json:
        compared = {"comparison": comparison.to_dict()} if comparison else {}
        show_json(experiment_json(experiment, summary) | compared)
    else:
        show(*outcome.shown(summary))
    return summary


def _report(outcome: Outcome, as_json: bool) -> None:
    summary, comparison = print_ending(outcome, as_json), outcome.comparison
    finished = comparison.candidate.finished if comparison else summary.status == "COMPLETED"
    # An evaluator that never scored keeps its earlier scores, so the summary does not show it.
    errored = outcome.stats.never_scored or any(each.errored for each in summary.metrics.values())
    if summary.failed or errored or summary.total_errors or not finished:
        raise click.exceptions.Exit(1)
