"""The options and the ways of printing that commands share."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click
from rich.console import RenderableType

from evalbook.analysis.display import Reported
from evalbook.cli.loading import read_value
from evalbook.errors import UsageError
from evalbook.records import ExperimentInfo
from evalbook.report import forms
from evalbook.report.terminal import console
from evalbook.rows.experiments import spelt
from evalbook.values import printable, to_json

Command = TypeVar("Command", bound=Callable[..., Any])

client_option = click.option(
    "--client",
    metavar="LOCATION",
    help="The store. [default: $EVALBOOK_URL, else .evalbook/evalbook.db]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
html_option = click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report, as one self-contained HTML file.",
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
force_option = click.option("--force", is_flag=True, help="Also delete what holds a tag.")


def options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator, shown in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


part_options = options(
    click.option("--version", help="A version of the stored dataset. [default: the current one]"),
    click.option("--split", "splits", multiple=True, help="Only this split. May repeat."),
    click.option("--sample", type=click.IntRange(1), metavar="N", help="Only N, at random."),
    click.option("--seed", type=int, help="Of the sample. [default: 0]"),
)


def seed_for(sample: int | None, seed: int | None) -> int:
    if seed is not None and sample is None:
        raise UsageError("--seed applies only with --sample.")
    return seed or 0


def assignments(given: Iterable[str]) -> dict[str, str]:
    """Of options such as `--param NAME=VALUE`."""
    found: dict[str, str] = {}
    for each in given:
        name, has_sign, value = each.partition("=")
        if not name or not has_sign:
            raise click.BadParameter(f"{each!r} is not NAME=VALUE, as in temperature=0.5.")
        if name in found:
            raise click.BadParameter(f"{name!r} is given twice. Keep one.")
        found[name] = value
    return found


def param_option(
    help: str, reader: Callable[[str], Any] = read_value
) -> Callable[[Command], Command]:
    def read(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        return {name: reader(text) for name, text in assignments(given).items()}

    names = "--param", "params"
    return click.option(*names, multiple=True, metavar="NAME=VALUE", callback=read, help=help)


class Output(NamedTuple):
    """The forms in which a command was asked for its result."""

    as_json: bool
    markdown: bool
    html: Path | None


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """`--html`, `--markdown` and `--json`, which the command gets as `output`, for `emit`."""

    @html_option
    @click.option("--markdown", is_flag=True, help="Print Markdown, for a pull-request comment.")
    @json_option
    @functools.wraps(command)
    def with_output(as_json: bool, markdown: bool, html: Path | None, **arguments: Any) -> None:
        if as_json and markdown:
            raise click.UsageError("Choose --json or --markdown, not both.")
        command(output=Output(as_json, markdown, html), **arguments)

    return with_output


def emit(
    result: Reported,
    output: Output,
    more: Mapping[str, Callable[[], object]] | None = None,
    **asked: object,
) -> None:
    """`asked` goes to the result's view, and `more` gives the JSON its answers to the same."""
    if output.as_json:
        found = {name: answer() for name, answer in (more or {}).items()}
        show_json(result.to_dict() | found)
    elif output.markdown:
        # As UTF-8 whatever the locale, since it is redirected to a file that others read.
        click.echo(forms.as_markdown(result, **asked).encode(), nl=False)
    else:
        show(forms.for_terminal(result, **asked))
    if output.html:
        write_report(output.html, forms.as_html(result, "report", **asked))


def write_report(path: Path, document: str) -> None:
    write_file(path, document.encode())
    say(f"Wrote {path}.")


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def show(*parts: RenderableType) -> None:
    for part in parts:
        console().print(part)


def experiment_json(experiment: ExperimentInfo, summary: Reported | None = None) -> dict[str, Any]:
    described = {field.name: getattr(experiment, field.name) for field in fields(ExperimentInfo)}
    return described if summary is None else described | {"summary": summary}


def show_json(value: object) -> None:
    click.echo(json.dumps(to_json(value, "result"), indent=2, default=str))


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def confirm(question: str, *, yes: bool) -> None:
    """Go on only with consent. With nobody to ask, that takes --yes."""
    try:
        if yes or click.confirm(printable(question), err=True):
            return
    except click.Abort:
        raise click.UsageError("Nothing was deleted. Answer the question, or pass --yes.") from None
    say("Nothing was deleted.")
    raise click.exceptions.Exit(1)


def refuse_tagged(experiments: Iterable[ExperimentInfo], *, force: bool) -> None:
    for each in experiments:
        if each.tags and not force:
            raise UsageError(
                f"{each.name!r} ({each.id}) is tagged {spelt(each.tags)}, so nothing was deleted. "
                "Move or remove the tag first, or pass --force."
            )
