"""`evalbook copy`."""

import shlex

import click

from evalbook.api.client import Client, location_of, store_of
from evalbook.api.experiments import get_experiment
from evalbook.api.finding import (
    resolve,
)
from evalbook.cli.common import client_option, json_option, say, show_json
from evalbook.errors import UsageError
from evalbook.report import words
from evalbook.report.exports.files import SUFFIXES
from evalbook.store.copying import copy_experiment


@click.command()
@click.argument("experiment")
@click.argument("location")
@client_option
@json_option
def copy(experiment: str, location: str, client: str | None, as_json: bool) -> None:
    """Copy an experiment, with its dataset version, scores and traces, to the store at LOCATION.

    Copying again brings only what is new, and never replaces newer results.
    """
    if location.lower().endswith(SUFFIXES):
        raise UsageError(
            f"A copy goes to a store, such as team.db. To write {location}, use "
            "`evalbook experiments export`."
        )
    target = Client(location)
    [(source, record, _)] = resolve(experiment, client=client)
    copied = copy_experiment(store_of(source), store_of(target), record)
    runs, shown = sum(store_of(target).count_runs(record.id)), location_of(target)
    left = [tag for tag in record.tags if tag not in get_experiment(record.id, client=target).tags]
    if as_json:
        described = {"id": record.id, "name": record.name, "status": copied.record.status}
        outcome = {"location": shown, "runs": runs, "changed": copied.changed, "tags_left": left}
        show_json(described | outcome)
        return
    what = f"{record.name!r} ({record.id}) with its {words.count(runs, 'run')}"
    say(f"Copied {what} to {shown}." if copied.changed else f"{shown} already has {what}.")
    for tag in left:
        command = shlex.join(["evalbook", "experiments", "tag", record.id, tag, "--client", shown])
        say(f"Its tag @{tag} stayed behind. To move that tag there too: {command}")
