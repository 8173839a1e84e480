"""The flags that say how a file is read: as a dataset, as results, or straight for a verdict."""

import itertools
from collections.abc import Callable
from typing import Any

import click

from evalbook.cli.common import options
from evalbook.errors import EvalbookError, message_of
from evalbook.files.options import FileOptions, ResultOptions, declared

_METAVARS = {"column": "COLUMN", "folder": "FOLDER", "text": None}


class _ReadingOption(click.Option):
    pass


class ReadsFiles(click.Command):
    """Lists the options for reading under their own heading, and names its flags in errors."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], "Reading a file": []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                heading = "Reading a file" if isinstance(param, _ReadingOption) else "Options"
                sections[heading].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EvalbookError as error:
            flags = {
                str(param.name): flag
                for param in self.params
                for flag in reversed(param.opts)
                if flag.startswith("--")
            }
            error.args = (message_of(error).with_flags(flags),)
            raise


class ImportsFile(ReadsFiles):
    """Lets one flag take several columns: `--input a b` is `--input a --input b`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {flag for param in self.params if param.multiple for flag in param.opts}
        wanted = sum(isinstance(param, click.Argument) for param in self.params)
        # Arguments that do not come first could not be told from columns.
        if any(argument.startswith("-") for argument in args[:wanted]):
            return super().parse_args(ctx, args)
        spelt_out, flag = args[:1], None
        for previous, argument in itertools.pairwise(args):
            if argument.startswith("-"):
                flag = argument if argument in lists else None
            elif flag and previous != flag:
                spelt_out.append(flag)
            spelt_out.append(argument)
        return super().parse_args(ctx, spelt_out)


def flags_of(kind: type[FileOptions], several: str = "COLUMN") -> Callable[[Any], Any]:
    """A flag for each declared option, the columns' first. `several` is a list's metavar."""
    flags = []
    for name in sorted(declared(kind), key=declared(FileOptions).__contains__):
        takes, help, short_flag = declared(kind)[name]
        names = *filter(None, [short_flag]), f"--{name.replace('_', '-')}", name
        multiple, metavar = takes not in _METAVARS, _METAVARS.get(takes, several)
        flags.append(
            click.option(*names, cls=_ReadingOption, multiple=multiple, metavar=metavar, help=help)
        )
    return options(*flags)


reading_options = options(
    flags_of(ResultOptions),
    click.option(
        "-e",
        "--evaluator",
        "evaluators",
        cls=_ReadingOption,
        multiple=True,
        metavar="FILE.py:NAME",
        help="Scores a file's outputs. May repeat.",
    ),
)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value not in (None, ())}
