"""The command line. Results go to stdout, and progress and errors to stderr."""

import importlib
import io
import logging
import sys
from typing import Any

import click

from evalbook.errors import EvalbookError

# The module and the one-line help of each command. Only the command that runs is imported.
_COMMANDS = {
    "demo": ("demo", "Run two small systems on bundled examples. Needs no key."),
    "run": ("running", "Run a task on a dataset, and score it."),
    "resume": ("running", "Finish an experiment without repeating what is done."),
    "evaluate": ("running", "Score an experiment's stored outputs."),
    "sweep": ("sweeps", "Run the variants of a grid, and rank them."),
    "optimize": ("optimizing", "Rewrite a task's prompts, and test the best on held-out examples."),
    "compare": ("comparing", "Say whether a candidate is better or worse than a baseline."),
    "rank": ("comparing", "Say which of several experiments could be the best."),
    "check": ("comparing", "Exit with 1 unless an experiment meets its limits."),
    "history": ("diagnosing", "Find a slow slide in the experiments of one name."),
    "failures": ("diagnosing", "List the worst runs or the regressions, with reasons."),
    "trace": ("traces", "Print a run's trace."),
    "datasets": ("datasets", "Import and manage datasets."),
    "experiments": ("experiments", "Read and manage experiments."),
    "traces": ("traces", "Find, score, compare, import and delete production traces."),
    "monitor": ("monitoring", "Watch live traffic, and raise an alarm if quality falls."),
    "cache": ("store", "Inspect or empty the cache of model calls."),
    "copy": ("store", "Copy an experiment to another store."),
    "serve": ("serve", "Serve a store: its pages, and its data to a team."),
    "keys": ("store", "Create, list and revoke a server's named keys."),
    "guide": ("diagnosing", "Print a short manual for coding agents."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"evalbook.cli.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EvalbookError as error:
            click.echo(f"Error: {_printable(str(error))}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the progress bar replaces it.
        print(_printable(record.getMessage()), file=sys.stderr)


def _printable(message: str) -> str:
    return str(importlib.import_module("evalbook.values").printable(message))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="evalbook", prog_name="evalbook")
@click.pass_context
def main(context: click.Context) -> None:
    """Find out whether a change made your LLM system better.

    Exit codes: 0 done, 1 a check or a run failed, 2 a wrong call or unreadable input,
    130 interrupted.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows takes few characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("evalbook"), _ToStderr(logging.WARNING)
    logger.addHandler(handler)
    context.call_on_close(lambda: logger.removeHandler(handler))
