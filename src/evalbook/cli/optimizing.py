"""`evalbook optimize`."""

import shlex
from typing import Any

import click

from evalbook.api.optimizing import launch_optimization
from evalbook.cli.common import Output, emit, output_options, say
from evalbook.cli.comparing import alpha_option
from evalbook.cli.running import call_new_run, new_run_options, run_options


@click.command()
@new_run_options
@click.option("--model", required=True, help="The writer, at the endpoint that OPENAI_* names.")
@click.option(
    "--tune",
    multiple=True,
    metavar="NAME",
    help="A parameter to rewrite. May repeat. [default: all texts but model]",
)
@click.option("--metric", help="The one to improve. [default: the first]")
@click.option("--max-runs", type=int, help="For the search and its final test together.")
@click.option("--name", help="[default: the task's name and -optimized]")
@alpha_option
@click.option("--resume", is_flag=True, help="Go on with the newest optimisation of this name.")
@click.option("--allow-changed", is_flag=True, help="Resume although the code has changed.")
@run_options
@output_options
def optimize(tune: tuple[str, ...], output: Output, **arguments: Any) -> None:
    """Rewrite a task's prompts from its failures, and test the best on held-out examples."""
    found = call_new_run(launch_optimization, tune=tune or None, **arguments)
    emit(found, output)
    if found.verdict == "better" and arguments["record"]:
        store = " --client STORE" if arguments["client"] else ""  # Its address may be a secret.
        for name, value in found.params.items():
            if value != found.candidates[0].params.get(name, value):
                how = shlex.join(["evalbook", "experiments", "show", found.id, "--param", name])
                say(f"To keep it: {how}{store} > FILE")
    if found.verdict == "incomplete" and not found.projection:
        raise click.exceptions.Exit(1)
