"""`evalbook sweep` and `rank`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from evalbook.api import ranking, sweeps
from evalbook.api.launch_sweep import SweepEnding
from evalbook.cli.common import (
    assignments,
    client_option,
    json_option,
    say,
    show,
    show_document,
    show_json,
)
from evalbook.cli.comparing import (
    cluster_option,
    html_option,
    key_option,
    require_one_format,
    summary_option,
    write_file,
)
from evalbook.cli.experiments import experiment_json
from evalbook.cli.loading import Written, read_value
from evalbook.cli.result_files import flags_in_errors, reading_options, with_files_read
from evalbook.cli.running import call_new_run, engine_options, new_run_options
from evalbook.report.markdown import escaped
from evalbook.report.ranking import cheapest_line
from evalbook.report.terminal import text

_alpha_option = click.option(
    "--alpha", default=0.05, show_default=True, help="How often the best may be ruled out."
)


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
@_alpha_option
@click.option("--resume", is_flag=True, help="Finish the newest sweep of this name.")
@click.option("--allow-changed", is_flag=True, help="Resume although the code has changed.")
@engine_options
def sweep(race: str | None, no_race: bool, as_json: bool, **arguments: Any) -> None:
    """Run every variant of a grid on one dataset, and rank them."""
    if no_race and race is not None:
        raise click.UsageError("Choose --race or --no-race, not both.")
    chosen = False if no_race else True if race == "" else race
    ending: SweepEnding = call_new_run(sweeps.sweep, race=chosen, **arguments)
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


@click.command()
@click.argument("experiments", nargs=-1, required=True, metavar="SWEEP | EXPERIMENT EXPERIMENT...")
@click.option("--metric", metavar="NAME", help="What to rank on. [default: the only metric]")
@click.option("--margin", type=float, help="Also name the cheapest that loses at most this.")
@summary_option
@key_option("--by", "Also rank each slice.")
@cluster_option
@_alpha_option
@html_option
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull-request comment.")
@json_option
@client_option
@reading_options
def rank(
    experiments: tuple[str, ...],
    margin: float | None,
    html: Path | None,
    markdown: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Say which variants of a sweep, or which of several experiments, could be the best."""
    require_one_format(as_json, markdown)
    named = experiments if experiments[1:] else experiments[0]
    with flags_in_errors():
        read = with_files_read(arguments, partial(ranking.find_entries, named, arguments["client"]))
        found = ranking.rank(read or named, **arguments)
    if html:
        from evalbook.report.html.documents import ranking_report

        write_file(html, ranking_report(found))
        say(f"Wrote {html}.")
    if as_json:
        cheapest = {} if margin is None else {"cheapest": found.cheapest(margin)}
        show_json(found.to_dict() | cheapest)
        return
    lines = [] if margin is None else [cheapest_line(found, margin)]
    if markdown:
        show_document("\n".join([found.to_markdown(), *(f"{escaped(each)}\n" for each in lines)]))
    else:
        show(found, *map(text, lines))
