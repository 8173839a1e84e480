"""`evalbook datasets`."""

import itertools
from collections.abc import Callable
from typing import Any

import click

from evalbook import words
from evalbook.api.client import client_for
from evalbook.api.datasets import (
    Dataset,
    add_source,
    delete_dataset,
    draft_of,
    get_dataset,
    import_source,
    list_datasets,
    split_sizes,
    version_of,
)
from evalbook.cli.common import (
    Output,
    client_option,
    confirm,
    emit,
    force_option,
    json_option,
    options,
    output_options,
    part_options,
    refuse_tagged,
    say,
    seed_for,
    show,
    show_json,
    yes_option,
)
from evalbook.cli.reading import ImportsFile, flags_of, given
from evalbook.datasets.examples import Announce, warn_of_shown_answers
from evalbook.datasets.roles import Layout
from evalbook.files.options import SourceOptions
from evalbook.report.terminal import table, text
from evalbook.rows.clock import to_datetime

_source_options = flags_of(SourceOptions, "COLUMN...")
_part_options = options(part_options, client_option)


@click.group()
def datasets() -> None:
    """Import and manage datasets. One is named by its id or its name."""


@datasets.command("import", cls=ImportsFile)
@click.argument("file")
@click.option("--name", required=True)
@click.option("--description")
@options(_source_options, client_option, json_option)
def import_(
    file: str, name: str, description: str | None, client: str | None, as_json: bool, **how: Any
) -> None:
    """Make a dataset equal to a CSV, TSV, JSONL, JSON, YAML, XLSX or Parquet file."""
    draft = draft_of(name, description)
    _read(lambda *reading: import_source(client_for(client), draft, file, *reading), how, as_json)


@datasets.command(cls=ImportsFile)
@click.argument("dataset")
@click.argument("file")
@options(_source_options, client_option, json_option)
def add(dataset: str, file: str, client: str | None, as_json: bool, **how: Any) -> None:
    """Add a file's examples. One with a known id replaces that example."""
    found = get_dataset(dataset, client=client)
    _read(lambda *reading: add_source(found, file, *reading), how, as_json)


@datasets.command()
@click.argument("dataset")
@click.argument("ids", nargs=-1, required=True)
@options(client_option, json_option)
def remove(dataset: str, ids: tuple[str, ...], client: str | None, as_json: bool) -> None:
    """Remove examples by id. Older versions keep them."""
    show_edited(get_dataset(dataset, client=client).remove_examples(ids), as_json)


@datasets.command("add-split")
@click.argument("dataset")
@click.argument("name")
@click.argument("ids", nargs=-1, required=True)
@options(client_option, json_option)
def add_split(
    dataset: str, name: str, ids: tuple[str, ...], client: str | None, as_json: bool
) -> None:
    """Put examples in the split NAME, by id."""
    show_edited(get_dataset(dataset, client=client).add_split(name, ids), as_json)


def show_edited(edited: Dataset, as_json: bool) -> None:
    if as_json:
        show_json(_dataset_json(edited))
    else:
        show(text(_headline(edited)))


@datasets.command("list")
@options(client_option, json_option)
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
@click.option("--limit", type=click.IntRange(0), default=10, show_default=True)
@options(_part_options, json_option)
def show_(dataset: str, limit: int, as_json: bool, **which: Any) -> None:
    """Show a dataset's splits and its first examples."""
    from evalbook.analysis.gists import Column  # A listing need not load it.

    found = _part(dataset, **which)
    examples, splits = list(itertools.islice(found, limit)), split_sizes(version_of(found))
    if as_json:
        show_json(_dataset_json(found) | {"splits": splits, "examples": examples})
        return
    show(text(_headline(found), "bold"), *map(text, filter(None, [found.description])))
    if splits:
        sizes = ", ".join(f"{name} {size:,}" for name, size in splits.items())
        show(text(f"Splits of this version: {words.brief(sizes, 400)}"))
    roles = {
        "input": [each.input for each in examples],
        "expected": [each.output for each in examples],
        "metadata": [each.metadata or None for each in examples],
    }
    columns = {"id": [words.brief(each.id) for each in examples]}
    for role, values in roles.items():
        if role == "input" or any(each is not None for each in values):
            line = Column(values, 60, is_output=role == "expected")
            columns[role] = ["" if each is None else line(each) for each in values]
    show(table([*columns], zip(*columns.values(), strict=True)))


@datasets.command()
@click.argument("dataset")
@options(client_option, json_option)
def versions(dataset: str, client: str | None, as_json: bool) -> None:
    """List a dataset's versions, newest first."""
    current = get_dataset(dataset, client=client)
    described, rows = [], []
    for each in current.versions():
        at, by = to_datetime(version_of(each).created_at), version_of(each).created_by
        now = each.version_id == current.version_id
        described.append(_dataset_json(each) | {"created_at": at, "created_by": by, "current": now})
        made = f"{at:%F %T} by {by}" if by else f"{at:%F %T}"
        rows.append(
            (
                f"v{version_of(each).number}",
                each.version_id,
                f"{len(each):,}",
                made,
                "current" if now else "",
            )
        )
    if as_json:
        show_json(described)
    else:
        show(table(("version", "id", ">examples", "created (UTC)", ""), rows))


@datasets.command()
@click.argument("dataset")
@click.argument("old", required=False)
@click.argument("new", required=False)
@options(client_option, json_option)
def diff(dataset: str, old: str | None, new: str | None, client: str | None, as_json: bool) -> None:
    """Show which examples differ between two versions.

    NEW is the current version by default, and OLD the one made before it.
    """
    after = get_dataset(dataset, version=new, client=client)
    if old is None:
        made = [each.version_id for each in after.versions()]
        # A dataset that went back to its first version is compared with the one it left.
        old = made[(made.index(after.version_id) + 1) % len(made)]
    before = get_dataset(dataset, version=old, client=client)
    found = before.diff(after)
    changes = {"added": found.added, "changed": found.changed, "removed": found.removed}
    if as_json:
        show_json({"old": before.version_id, "new": after.version_id} | changes)
        return
    counts = ", ".join(f"{len(ids):,} {change}" for change, ids in changes.items())
    show(text(f"{after.name}, {before.version_id} to {after.version_id}: {counts}", "bold"))
    for change, ids in changes.items():
        for example_id in ids:
            click.echo(f"{change:8}{words.brief(example_id, 200)}")


@datasets.command()
@click.argument("dataset")
@click.argument("file")
@_part_options
def export(dataset: str, file: str, **which: Any) -> None:
    """Write a dataset to a .jsonl, .json, .csv or .parquet file."""
    found = _part(dataset, **which)
    found.export(file)
    say(f"Wrote {words.count(len(found), 'example')} to {file}.")


@datasets.command()
@click.argument("dataset")
@options(force_option, yes_option, client_option)
def delete(dataset: str, force: bool, yes: bool, client: str | None) -> None:
    """Delete a dataset with all its versions and experiments."""
    found = get_dataset(dataset, client=client)
    from evalbook.api.experiments import list_experiments  # A listing need not load it.

    if experiments := list_experiments(found):
        refuse_tagged(experiments, force=force)
        names = ", ".join(repr(each.name) for each in experiments[:10])
        confirm(
            f"This also deletes {words.count(len(experiments), 'experiment')} ({names}). Go on?",
            yes=yes,
        )
    delete_dataset(found, force=bool(experiments))
    say(f"Deleted {found.name!r}.")


def _read(
    store: Callable[[SourceOptions, Announce], Dataset], how: dict[str, Any], as_json: bool
) -> None:
    layouts: list[Layout] = []
    dataset = store(SourceOptions(**given(how)), layouts.append)
    if as_json:
        show_json(_dataset_json(dataset) | {"roles": layouts[0].columns_by_role})
    else:
        show(text(_headline(dataset)), text(layouts[0]))
    warn_of_shown_answers(layouts[0])


@datasets.command("audit")
@click.argument("dataset")
@click.argument("experiments", nargs=-1)
@click.option("--metric", metavar="NAME", help="[default: the one that most experiments have]")
@client_option
@output_options
def audit_(dataset: str, experiments: tuple[str, ...], output: Output, **options: Any) -> None:
    """Find wrong answers and duplicates, from all experiments on DATASET or from those named."""
    from evalbook.api.health import audit  # The other commands need no statistics.

    emit(audit(dataset, experiments or None, **options), output)


def _part(
    dataset: str,
    version: str | None,
    splits: tuple[str, ...],
    sample: int | None,
    seed: int | None,
    client: str | None,
) -> Dataset:
    seed = seed_for(sample, seed)
    found = get_dataset(dataset, version=version, splits=splits or None, client=client)
    return found.sample(sample, seed) if sample else found


def _headline(dataset: Dataset) -> str:
    return f"{dataset.name}: {words.count(len(dataset), 'example')}, version {dataset.version_id}"


def _dataset_json(dataset: Dataset) -> dict[str, Any]:
    names = ("id", "name", "description", "version_id")
    return {name: getattr(dataset, name) for name in names} | {"example_count": len(dataset)}
