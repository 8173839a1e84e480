"""`evalbook failures` and `history`, and `guide`, which tells a coding agent how to act on them."""

from importlib import resources
from typing import Any

import click

from evalbook.analysis.failures import Failure, failing_metric, worst_runs
from evalbook.analysis.results import load_results
from evalbook.api import health
from evalbook.api.comparing import compare
from evalbook.api.finding import file_reader, resolve
from evalbook.cli.common import (
    Output,
    client_option,
    emit,
    json_option,
    output_options,
    say,
    show,
    show_json,
)
from evalbook.errors import UsageError
from evalbook.evaluators.summaries import subject_for
from evalbook.report import failures as listing
from evalbook.report.terminal import render


@click.command()
@click.argument("experiment")
@click.option("--baseline", metavar="EXPERIMENT", help="List the regressions from this one.")
@click.option("--metric", metavar="NAME", help="[default: the first that has failures]")
@click.option("--limit", type=click.IntRange(min=1), default=10, show_default=True)
@client_option
@json_option
def failures(
    experiment: str,
    baseline: str | None,
    metric: str | None,
    limit: int,
    client: str | None,
    as_json: bool,
) -> None:
    """List the worst runs of EXPERIMENT, each with the evaluator's reason or the error.

    Long values are shortened. `evalbook trace RUN` shows what one run did.
    """
    if baseline is None:
        [named] = resolve(experiment, client=client, read_file=file_reader([metric]))
        results = load_results(*named.stored)
        subject = subject_for(results, metric or failing_metric(results))
        metric, noun = subject.metric, "failure"
        found, total = worst_runs(results, subject, limit)
    else:
        compared = compare(baseline, experiment, metrics=metric and [metric], client=client)
        if not compared.paired or not (regressed := compared._subject(metric)):
            raise UsageError("The two have no scored example in common. Leave out --baseline.")
        if compared.verdict == "incomplete":
            say("Warning: The comparison is incomplete. `evalbook compare` says why.")
        metric, noun = regressed.metric, "regression"
        changes = compared.regressions(metric)
        found, total = [Failure.of(each, metric) for each in changes[:limit]], len(changes)
    if as_json:
        show_json([each.to_dict() for each in found])
    else:
        show(render(listing.view(found, total, noun, metric)))


@click.command()
@click.argument("dataset")
@click.option("--name", help="Of the experiments to follow. [default: the newest one's]")
@click.option("--branch", help="Only those that ran on this git branch.")
@click.option("--baseline", metavar="EXPERIMENT", help="[default: @production, or the first]")
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="May repeat.")
@click.option("--alpha", default=0.05, show_default=True, help="For all points together.")
@client_option
@output_options
def history(dataset: str, metrics: tuple[str, ...], output: Output, **options: Any) -> None:
    """Hold each experiment of one name against one baseline. Exit with 1 if the newest is worse."""
    found = health.history(dataset, metrics=metrics or None, **options)
    emit(found, output)
    if found.worse_since:
        raise click.exceptions.Exit(1)


@click.command()
def guide() -> None:
    """Print a short manual for coding agents, to be saved as a SKILL.md."""
    click.echo((resources.files("evalbook.cli") / "SKILL.md").read_bytes(), nl=False)
