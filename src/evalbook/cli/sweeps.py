"""`evalbook sweep`."""

from typing import Any

import click

from evalbook.api import sweeps
from evalbook.cli.common import (
    assignments,
    experiment_json,
    show,
    show_json,
)
from evalbook.cli.comparing import (
    alpha_option,
)
from evalbook.cli.loading import Written, read_value
from evalbook.cli.running import call_new_run, engine_options, new_run_options


def _grid(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    grid = {}
    for name, values in assignments(given).items():
        if isinstance(whole := read_value(values), list | dict):
            grid[name] = whole
        elif values.startswith(("[", "{")):
            raise click.BadParameter(f"The values of {name!r} begin as JSON, but are not JSON.")
        elif not all(parts := [each.strip() for each in values.split(",")]):
            raise click.BadParameter(f'A value of {name!r} is empty. For empty text, write "".')
        else:
            grid[name] = list(map(Written, parts))
    return grid or None


@click.command()
@new_run_options
@click.option(
    "--grid",
    multiple=True,
    metavar="NAME=A,B,C",
    callback=_grid,
    help="A parameter and its values, or a JSON list or {label: value}. May repeat.",
)
@click.option("--name", help="[default: the task's name]")
@click.option(
    "--race",
    is_flag=False,
    flag_value="",
    default=None,
    metavar="[METRIC]",
    help="Stop each variant once another has certainly beaten it.",
)
@click.option("--no-race", is_flag=True, help="Resume a race, and finish every variant.")
@click.option("--margin", type=float, help="Drop only what loses by more, and name the cheapest.")
@alpha_option
@click.option("--resume", is_flag=True, help="Finish the newest sweep of this name.")
@click.option("--allow-changed", is_flag=True, help="Resume although the code has changed.")
@engine_options
def sweep(race: str | None, no_race: bool, as_json: bool, **arguments: Any) -> None:
    """Run every variant of a grid on one dataset, and rank them."""
    if no_race and race is not None:
        raise click.UsageError("Choose --race or --no-race, not both.")
    chosen = False if no_race else True if race == "" else race
    ending = call_new_run(sweeps.launch_sweep, race=chosen, **arguments)
    if as_json:
        variants = list(map(experiment_json, ending.sweep.experiments))
        found = {"ranking": ending.ranking and ending.ranking.to_dict(), "notes": ending.notes}
        show_json(
            {"id": ending.sweep.id, "name": ending.sweep.name, "experiments": variants} | found
        )
    else:
        show(*ending.shown())
    if ending.has_errors:
        raise click.exceptions.Exit(1)
