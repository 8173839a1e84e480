"""`evalbook datasets`."""

import itertools
from typing import Any

import click

from evalbook.api.dataset import Dataset
from evalbook.api.datasets import create_dataset, delete_dataset, get_dataset, list_datasets
from evalbook.api.experiments import list_experiments
from evalbook.cli.common import (
    client_option,
    confirm,
    json_option,
    say,
    show,
    show_json,
    yes_option,
)
from evalbook.report import words
from evalbook.report.terminal import table, text


@click.group()
def datasets() -> None:
    """Import and manage datasets. One is named by its id or its name."""


@datasets.command("import")
@click.argument("file")
@click.option("--name", required=True)
@click.option("--input", "input_keys", multiple=True, metavar="COLUMN", help="May repeat.")
@click.option("--output", "output_keys", multiple=True, metavar="COLUMN", help="May repeat.")
@click.option("--metadata", "metadata_keys", multiple=True, metavar="COLUMN", help="May repeat.")
@click.option("--id-key", metavar="COLUMN")
@click.option("--split-key", metavar="COLUMN")
@click.option("--description")
@client_option
@json_option
def import_(file: str, name: str, as_json: bool, **arguments: Any) -> None:
    """Make a dataset equal to a file."""
    dataset = create_dataset(name, file, **{key: value or None for key, value in arguments.items()})
    if as_json:
        show_json(_dataset_json(dataset))
    else:
        show(text(_headline(dataset)))


@datasets.command("list")
@client_option
@json_option
def list_(client: str | None, as_json: bool) -> None:
    """List datasets, newest first."""
    found = list_datasets(client=client)
    if as_json:
        show_json(list(map(_dataset_json, found)))
    elif not found:
        say("There are no datasets yet. Try `evalbook datasets import`.")
    else:
        rows = ((each.id, each.name, each.version_id, f"{len(each):,}") for each in found)
        show(table(("id", "name", "version", ">examples"), rows))


@datasets.command("show")
@click.argument("dataset")
@click.option("--version", help="[default: the current one]")
@click.option("--limit", type=click.IntRange(0), default=10, show_default=True)
@client_option
@json_option
def show_(dataset: str, version: str | None, limit: int, client: str | None, as_json: bool) -> None:
    """Show a dataset's first examples."""
    found = get_dataset(dataset, version=version, client=client)
    examples = list(itertools.islice(found, limit))
    if as_json:
        show_json(_dataset_json(found) | {"examples": examples})
        return
    rows = (
        map(words.brief, (each.id, each.input, each.output, each.metadata)) for each in examples
    )
    show(
        text(_headline(found), "bold"),
        table(("id", "input", "expected", "metadata"), map(list, rows)),
    )


@datasets.command()
@click.argument("dataset")
@yes_option
@client_option
def delete(dataset: str, yes: bool, client: str | None) -> None:
    """Delete a dataset with all its versions and experiments."""
    found = get_dataset(dataset, client=client)
    if experiments := list_experiments(found):
        names = ", ".join(repr(each.name) for each in experiments[:10])
        confirm(
            f"This also deletes {words.count(len(experiments), 'experiment')} ({names}). Go on?",
            yes=yes,
        )
    delete_dataset(found, force=True)
    say(f"Deleted {found.name!r}.")


def _headline(dataset: Dataset) -> str:
    return f"{dataset.name}: {words.count(len(dataset), 'example')}, version {dataset.version_id}"


def _dataset_json(dataset: Dataset) -> dict[str, Any]:
    names = ("id", "name", "description", "version_id")
    return {name: getattr(dataset, name) for name in names} | {"example_count": len(dataset)}
