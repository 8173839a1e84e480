"""`evalbook experiments`."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click
from rich.table import Table

from evalbook import words
from evalbook.analysis.changes import Stored
from evalbook.analysis.summary import Summary
from evalbook.api.client import store_of
from evalbook.api.experiments import (
    Experiment,
    delete_experiment,
    described,
    get_experiment,
    get_experiment_runs,
    list_experiments,
)
from evalbook.api.finding import (
    resolve,
)
from evalbook.arguments import require_count
from evalbook.cli import naming
from evalbook.cli.common import (
    client_option,
    confirm,
    force_option,
    json_option,
    param_option,
    refuse_tagged,
    say,
    show,
    show_json,
    yes_option,
)
from evalbook.cli.comparing import html_option, write_file
from evalbook.records import ExperimentInfo, Run, Usage
from evalbook.report.summary import show_summary
from evalbook.report.terminal import table, text
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import spelt

_MAX_COLUMNS = 6


def experiment_json(experiment: ExperimentInfo, summary: Summary | None = None) -> dict[str, Any]:
    described = {field.name: getattr(experiment, field.name) for field in fields(ExperimentInfo)}
    return described if summary is None else described | {"summary": summary}


class _Experiments(click.Group):
    """`import` is loaded when it is asked for, since it builds on the commands that run code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), "import"])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name != "import":
            return super().get_command(ctx, cmd_name)
        from evalbook.cli.importing import import_

        return import_


@click.group(cls=_Experiments, commands=naming.COMMANDS)
def experiments() -> None:
    """Read and manage experiments. One is named by its id, its name, @TAG or a .db file."""


@experiments.command("list")
@click.option("--dataset", help="Only those of this dataset.")
@param_option("Only those with this parameter. May repeat.")
@click.option("--tag", help="Only those that hold this tag.")
@click.option("--limit", default=50, show_default=True, help="How many rows to print.")
@client_option
@json_option
def list_(limit: int, as_json: bool, **which: Any) -> None:
    """List experiments, newest first, with their parameters, scores and cost."""
    require_count("--limit", limit, least=1)
    found = list_experiments(**which)
    if as_json:
        show_json([experiment_json(each) for each in found])
    elif not found:
        say("There are no such experiments yet. Try `evalbook demo` or `evalbook run`.")
    else:
        show(_listing(found[:limit]))
        if found[limit:]:
            say(f"{len(found) - limit:,} older ones are not shown. Raise --limit to see them.")


def _listing(found: list[Experiment]) -> Table:
    names = list(dict.fromkeys(name for each in found for name in each.params))[:_MAX_COLUMNS]
    rows, has_authors = [], any(each.created_by for each in found)
    for each in found:
        summary = each.summary()
        means = ((name, one.mean) for name, one in summary.metrics.items() if one.mean is not None)
        scores = ", ".join(f"{words.brief(name, 30)} {words.number(mean)}" for name, mean in means)
        usage = summary.task_usage + (summary.evaluator_usage or Usage())
        cost = "–" if usage == Usage() else words.dollars(usage.cost)
        values = (
            words.brief(each.params[name], 24) if name in each.params else "" for name in names
        )
        facts = each.status, f"{summary.runs:,}", f"{each.created_at:%F %R}"
        rows.append(
            (
                each.id,
                f"{each.name} {spelt(each.tags)}".rstrip(),
                *facts,
                *[each.created_by or ""] * has_authors,
                *values,
                scores,
                cost,
            )
        )
    headings = "id", "name", "status", ">runs", "created (UTC)", *["by"] * has_authors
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
@html_option
@client_option
@json_option
def show_(
    experiment: str,
    explain: str | None,
    html: Path | None,
    client: str | None,
    as_json: bool,
    **which: Any,
) -> None:
    """Show an experiment's summary and its first runs."""
    [(home, record, _)] = resolve(experiment, client=client)
    found = described(Experiment, home, record)
    summary, runs = found.summary(), get_experiment_runs(found, **which)
    explanation = None if explain is None else found.explain(explain or None)
    rescored = [asdict(each) | {"at": to_datetime(each.at)} for each in record.rescored]
    if html:
        from evalbook.report.html.documents import experiment_report

        write_file(html, experiment_report(Stored(store_of(home), record)))
        say(f"Wrote {html}.")
    if as_json:
        explained = {"explanation": explanation.to_dict()} if explanation else {}
        show_json(
            experiment_json(found, summary) | {"runs": runs, "rescored": rescored} | explained
        )
        return
    show(show_summary(summary), text(_origin(found), "dim"))
    for each in rescored:
        when = f"{each['at']:%Y-%m-%d %H:%M} UTC"
        show(text(f"{each['by']} replaced scores of {each['evaluator']!r} on {when}."))
    if runs:
        show("", table(("run", "output or error", "scores"), map(_run_row, runs)))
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


def _origin(experiment: ExperimentInfo) -> str:
    facts = [f"id {experiment.id}", f"dataset version {experiment.dataset_version_id}"]
    if experiment.created_by:
        facts.append(f"by {experiment.created_by}")
    facts += (f"tagged @{tag}" for tag in experiment.tags)
    if (git := experiment.git) and git.commit:
        facts.append(f"commit {git.commit[:10]}{' with changes' if git.dirty else ''}")
    facts += (words.brief(each, 200) for each in (experiment.params, experiment.metadata) if each)
    return "\n".join(filter(None, [", ".join(facts), experiment.description]))


def _run_row(run: Run) -> tuple[object, ...]:
    scores = []
    for name, evaluation in run.evaluations.items():
        result = evaluation.result
        shown = "error" if result is None else result.label or words.number(result.score)
        scores.append(f"{name} {words.brief(shown, 20)}")
    outcome = text(words.brief(run.error), "red") if run.error else words.brief(run.output)
    return run.id, outcome, ", ".join(scores)
