"""`evalbook experiments`."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
from rich.table import Table

from evalbook import words
from evalbook.analysis.changes import Stored
from evalbook.api.client import Client, store_of
from evalbook.api.datasets import find_dataset
from evalbook.api.experiments import (
    Experiment,
    delete_experiment,
    described,
    get_experiment,
    get_experiment_runs,
    list_experiments,
    tag_experiment,
    update_experiment,
)
from evalbook.api.finding import Found, resolve
from evalbook.arguments import require_count
from evalbook.cli.common import (
    Output,
    client_option,
    confirm,
    emit,
    experiment_json,
    force_option,
    html_option,
    json_option,
    param_option,
    refuse_tagged,
    say,
    show,
    show_json,
    write_report,
    yes_option,
)
from evalbook.errors import suggest
from evalbook.records import ExperimentInfo, Run, Usage
from evalbook.report.terminal import table, text
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import read_tag, spelt
from evalbook.store.locations import held_open

_DEFAULT = click.core.ParameterSource.DEFAULT
_MAX_ROWS = 50
_MAX_COLUMNS = 6


class _Experiments(click.Group):
    """`import` is loaded when it is asked for, since it builds on the commands that run code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), "import"])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name != "import":
            return super().get_command(ctx, cmd_name)
        from evalbook.cli.importing import import_

        return import_


@click.group(cls=_Experiments)
def experiments() -> None:
    """Read and manage experiments. One is named by its id, its name, @TAG or a .db file."""


@experiments.command("list")
@click.option("--dataset", help="Only those of this dataset.")
@param_option("Only those with this parameter. May repeat.")
@click.option("--tag", help="Only those that hold this tag.")
@click.option("--limit", type=int, help=f"How many to list. [default: {_MAX_ROWS}, or all as JSON]")
@client_option
@json_option
def list_(limit: int | None, as_json: bool, **which: Any) -> None:
    """List experiments, newest first, with their parameters, scores and cost."""
    if limit is not None:
        require_count("--limit", limit, least=1)
    client = Client(which.pop("client"))
    with held_open(store_of(client)):
        found = list_experiments(**which, client=client)
        shown = [_listed(each) for each in found[: limit or (None if as_json else _MAX_ROWS)]]
    if as_json:
        show_json([_listed_json(each) for each in shown])
    elif shown:
        show(_listing(shown))
    else:
        say("There are no such experiments yet. Try `evalbook demo` or `evalbook run`.")
    if older := len(found) - len(shown):
        say(f"{older:,} older ones are not shown. Raise --limit to see them.")


class _Listed(NamedTuple):
    experiment: Experiment
    runs: int
    scores: dict[str, float]
    labelled: dict[str, str]
    """What to say after people's labels that only some runs have."""
    usage: Usage


def _listed(experiment: Experiment) -> _Listed:
    summary = experiment.summary()
    scores = {name: each.mean for name, each in summary.metrics.items() if each.mean is not None}
    usage = summary.task_usage + (summary.evaluator_usage or Usage())
    labelled = {
        name: f" of {each.scored:,}"
        for name, each in summary.metrics.items()
        if each.by_people and each.scored < each.total
    }
    return _Listed(experiment, summary.runs, scores, labelled, usage)


def _listed_json(listed: _Listed) -> dict[str, Any]:
    figures = {"run_count": listed.runs, "scores": listed.scores, "cost": listed.usage.cost}
    return experiment_json(listed.experiment) | figures


def _listing(shown: list[_Listed]) -> Table:
    found = [each.experiment for each in shown]
    names = list(dict.fromkeys(name for each in found for name in each.params))[:_MAX_COLUMNS]
    authors = ["by"] if any(each.created_by for each in found) else []
    commits = {each.id: each.git.commit[:7] for each in found if each.git and each.git.commit}
    rows = [
        (
            each.id,
            f"{each.name} {spelt(each.tags)}".rstrip(),
            each.status,
            f"{runs:,}",
            f"{each.created_at:%F %R}",
            *([commits.get(each.id, "")] if commits else []),
            *([each.created_by or ""] if authors else []),
            *(words.brief(each.params.get(name, ""), 24) for name in names),
            ", ".join(
                f"{words.brief(name, 30)} {words.number(scores[name])}{labelled.get(name, '')}"
                for name in scores
            ),
            "–" if usage == Usage() else words.dollars(usage.cost),
        )
        for each, runs, scores, labelled, usage in shown
    ]
    headings = (
        "id",
        "name",
        "status",
        ">runs",
        "created (UTC)",
        *["commit"][: len(commits)],
        *authors,
    )
    return table((*headings, *(f" {words.name(name)}" for name in names), "scores", ">cost"), rows)


@experiments.command("show")
@click.argument("experiment")
@click.option("--limit", default=5, show_default=True, help="How many runs to show.")
@click.option("--offset", default=0, help="How many runs to pass over.")
@click.option("--status", type=click.Choice(["COMPLETED", "FAILED"], case_sensitive=False))
@click.option(
    "--explain",
    is_flag=False,
    flag_value="",
    metavar="[METRIC]",
    help="Search for the examples on which it is weak.",
)
@click.option("--param", metavar="NAME", help="Print only this parameter, such as a prompt.")
@html_option
@client_option
@json_option
def show_(
    experiment: str,
    param: str | None,
    explain: str | None,
    html: Path | None,
    client: str | None,
    as_json: bool,
    **which: Any,
) -> None:
    """Show an experiment's summary and its first runs, or what an optimisation found."""
    [(home, record, _)] = resolve(experiment, client=client)
    source = click.get_current_context().get_parameter_source
    if param is not None:
        if html or any(source(name) != _DEFAULT for name in ("explain", *which)):
            raise click.UsageError("--param prints nothing else, so leave out the other options.")
        _show_param(record.params, param, as_json)
        return
    if record.search and all(source(name) == _DEFAULT for name in ("explain", *which)):
        from evalbook.api.optimizing import optimization_of

        emit(optimization_of(Found(home, record)), Output(as_json, markdown=False, html=html))
        return
    found = described(Experiment, home, record)
    summary, runs = found.summary(), get_experiment_runs(found, **which)
    explanation = None if explain is None else found.explain(explain or None)
    rescored = [asdict(each) | {"at": to_datetime(each.at)} for each in record.rescored]
    if html:
        from evalbook.report.html.documents import experiment_report

        stored = Stored(store_of(home), record)
        write_report(html, experiment_report(stored, explanation or found.explain()))
    if as_json:
        explained = {"explanation": explanation.to_dict()} if explanation else {}
        show_json(
            experiment_json(found, summary) | {"runs": runs, "rescored": rescored} | explained
        )
        return
    show(summary, text(_origin(found), "dim"))
    for each in rescored:
        when = f"{each['at']:%Y-%m-%d %H:%M} UTC"
        show(text(f"{each['by']} replaced scores of {each['evaluator']!r} on {when}."))
    if runs:
        from evalbook.analysis.gists import Column  # A listing need not load it.

        line = Column((run.output for run in runs if not run.error), 60, is_output=True)
        show("", table(("run", "output or error", "scores"), (_run_row(e, line) for e in runs)))
    if explanation:
        show("", explanation)


@experiments.command()
@click.argument("experiment")
@click.argument("file", type=click.Path(dir_okay=False))
@client_option
def export(experiment: str, file: str, client: str | None) -> None:
    """Write an experiment to a file."""
    get_experiment(experiment, client=client).export(file)
    say(f"Wrote {file}.")


@experiments.command()
@click.argument("experiment")
@force_option
@yes_option
@client_option
def delete(experiment: str, force: bool, yes: bool, client: str | None) -> None:
    """Delete an experiment with its runs, scores and traces."""
    found = get_experiment(experiment, client=client)
    refuse_tagged([found], force=force)
    what = f"{found.name!r} ({found.id}) with its {words.count(len(found.runs), 'run')}"
    confirm(f"Delete {what}?", yes=yes)
    delete_experiment(found, force=force)
    say(f"Deleted {what}.")


@experiments.command("tag")
@click.argument("experiment")
@click.argument("tag")
@click.option("--remove", is_flag=True, help="Take the tag off it.")
@client_option
def tag_(experiment: str, tag: str, remove: bool, client: str | None) -> None:
    """Move a tag to an experiment, which @TAG then names."""
    found = tag_experiment(experiment, tag, remove=remove, client=client)
    say(f"@{read_tag(tag)} {'no longer' if remove else 'now'} names {found.name!r} ({found.id}).")


@experiments.command()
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


@experiments.command()
@click.argument("experiment")
@click.argument("name")
@client_option
def rename(experiment: str, name: str, client: str | None) -> None:
    """Give an experiment another name."""
    found = update_experiment(experiment, name=name, client=client)
    say(f"{found.id} is now named {found.name!r}.")


@experiments.command()
@click.argument("experiment")
@click.argument("description")
@client_option
def describe(experiment: str, description: str, client: str | None) -> None:
    """Replace an experiment's description. An empty one removes it."""
    found = update_experiment(experiment, description=description, client=client)
    say(f"{found.name!r} ({found.id}) has {'a new' if found.description else 'no'} description.")


def _show_param(params: dict[str, Any], name: str, as_json: bool) -> None:
    if name not in params:
        raise click.UsageError(f"It has no parameter {name!r}. {suggest(name, params)}")
    if as_json or not isinstance(value := params[name], str):
        show_json(params[name])
    elif sys.stdout.isatty():
        show(*map(text, value.splitlines()))
    else:  # Byte for byte, so that `--param NAME=@FILE` reads the same text back.
        click.echo(value.encode(), nl=False)


def _origin(experiment: ExperimentInfo) -> str:
    facts = [f"id {experiment.id}", f"dataset version {experiment.dataset_version_id}"]
    if experiment.created_by:
        facts.append(f"by {experiment.created_by}")
    facts += (f"tagged @{tag}" for tag in experiment.tags)
    if (git := experiment.git) and git.commit:
        facts.append(f"commit {git.commit[:10]}{' with changes' if git.dirty else ''}")
    facts += (words.brief(each, 200) for each in (experiment.params, experiment.metadata) if each)
    return "\n".join(filter(None, [", ".join(facts), experiment.description]))


def _run_row(run: Run, line: Callable[[Any], str]) -> tuple[object, ...]:
    scores = []
    for name, evaluation in run.evaluations.items():
        result = evaluation.result
        shown = "error" if result is None else result.label or words.number(result.score)
        scores.append(f"{name} {words.brief(shown, 20)}")
    outcome = text(words.brief(run.error), "red") if run.error else line(run.output)
    return run.id, outcome, ", ".join(scores)
