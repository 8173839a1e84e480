"""The commands of `evalbook experiments` that tag, rename and describe."""

import click

from evalbook.api.client import Client, store_of
from evalbook.api.datasets import find_dataset
from evalbook.api.experiments import tag_experiment, update_experiment
from evalbook.cli.common import client_option, json_option, say, show, show_json
from evalbook.report.terminal import table
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import read_tag


@click.command("tag")
@click.argument("experiment")
@click.argument("tag")
@click.option("--remove", is_flag=True, help="Take the tag off it.")
@client_option
def tag_(experiment: str, tag: str, remove: bool, client: str | None) -> None:
    """Move a tag to an experiment, which @TAG then names."""
    found = tag_experiment(experiment, tag, remove=remove, client=client)
    say(f"@{read_tag(tag)} {'no longer' if remove else 'now'} names {found.name!r} ({found.id}).")


@click.command()
@click.argument("tag", required=False)
@click.option("--dataset", help="Only those of this dataset.")
@client_option
@json_option
def tags(tag: str | None, dataset: str | None, client: str | None, as_json: bool) -> None:
    """List who moved each tag and when, newest first."""
    home, wanted = Client(client), None if tag is None else read_tag(tag)
    store, dataset_id = store_of(home), None if dataset is None else find_dataset(home, dataset).id
    rows = [row for row in store.tag_history(dataset_id) if wanted in (None, row.tag)]
    names = {each.id: each.name for each in store.datasets()}
    changes = [
        {
            "tag": row.tag,
            "dataset": names.get(row.dataset_id),
            "change": "removed" if row.removed else "set",
            "experiment_name": row.holder_name,
            "experiment_id": row.holder_id,
            "created_by": row.created_by,
            "created_at": to_datetime(row.created_at),
        }
        for row in rows
    ]
    if as_json:
        show_json(changes)
    elif not changes:
        say("There are no such tags yet. `evalbook experiments tag EXPERIMENT TAG` sets one.")
    else:
        cells = ([*facts, by or "–", f"{at:%F %R}"] for *facts, by, at in map(dict.values, changes))
        show(table(("tag", "dataset", "change", "experiment", "id", "by", "when (UTC)"), cells))


@click.command()
@click.argument("experiment")
@click.argument("name")
@client_option
def rename(experiment: str, name: str, client: str | None) -> None:
    """Give an experiment another name."""
    found = update_experiment(experiment, name=name, client=client)
    say(f"{found.id} is now named {found.name!r}.")


@click.command()
@click.argument("experiment")
@click.argument("description")
@client_option
def describe(experiment: str, description: str, client: str | None) -> None:
    """Replace an experiment's description. An empty one removes it."""
    found = update_experiment(experiment, description=description, client=client)
    say(f"{found.name!r} ({found.id}) has {'a new' if found.description else 'no'} description.")


COMMANDS = [tag_, tags, rename, describe]
