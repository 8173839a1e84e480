"""`evalbook experiments import`."""

from typing import Any

import click

from evalbook.analysis.results import load_results
from evalbook.api.experiments import Experiment
from evalbook.api.finding import resolve
from evalbook.api.importing import launch_import
from evalbook.cli.common import options, param_option
from evalbook.cli.reading import ImportsFile, given, reading_options
from evalbook.cli.running import call, engine_options, json_object, print_ending


@click.command("import", cls=ImportsFile)
@click.argument("file")
@click.option("--name", help="[default: the one in the file, or the file's]")
@click.option("--dataset", metavar="NAME_OR_FILE", help="The examples that the rows belong to.")
@reading_options
@options(
    param_option("A setting that the results were made with. May repeat."),
    click.option("--description", "--experiment-description", "experiment_description"),
    click.option("--experiment-metadata", metavar="JSON", callback=json_object),
    click.option("--record/--no-record", default=True, help="Store the results."),
    engine_options,
)
def import_(file: str, as_json: bool, **arguments: Any) -> None:
    """Store a table of outputs and scores, an export or another tool's log as an experiment."""
    code = {name: arguments.pop(name) for name in ("evaluators", "summary_evaluators")}
    ending = call(launch_import, file, **code, **given(arguments))
    summary = print_ending(ending, as_json)
    # The file's own failures are results like any other. Only the scoring can fail here.
    if any(code.values()) and (summary.total_errors or _scoring_failed(ending.experiment)):
        raise click.exceptions.Exit(1)


def _scoring_failed(experiment: Experiment) -> bool:
    stored = resolve(experiment, client=None)[0].stored
    ran = {name: each for name, each in stored.record.evaluators.items() if each.code.fingerprint}
    grids = load_results(*stored).metrics.values()
    return not all(each.finished for each in ran.values()) or any(
        grid.errored.any() for grid in grids if grid.evaluator.code.name in ran
    )
