"""The options and the ways of printing that commands share."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from rich.console import RenderableType

from evalbook.cli.loading import read_value
from evalbook.errors import UsageError
from evalbook.records import ExperimentInfo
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
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
force_option = click.option("--force", is_flag=True, help="Also delete what holds a tag.")


def options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator, shown in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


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


def show(*parts: RenderableType) -> None:
    for part in parts:
        console().print(part)


def show_document(document: str) -> None:
    """As UTF-8 whatever the locale, since it is redirected to a file that others read."""
    click.echo(document.encode(), nl=False)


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
