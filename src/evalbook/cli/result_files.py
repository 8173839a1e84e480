"""The options that say how a file of results is read, for an import or straight for a verdict."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from evalbook.api.client import ScratchClient
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import (
    ExperimentLike,
    FileReader,
    Found,
    resolve,
)
from evalbook.cli.common import options
from evalbook.errors import DataError, UsageError

_FLAGS = {
    "output_key": ("--output", "The outputs. [default: output]"),
    "score_keys": ("--score", "Become metrics. [default: those named like score or correct]"),
    "minimize": ("--minimize", "Scores of which less is better."),
    "input_keys": ("--input", "The input."),
    "expected_keys": ("--expected", "The expected value."),
    "metadata_keys": ("--metadata", "What results can be sliced by. [default: the rest]"),
    "id_key": ("--id-key", "The example. Rows of one id are repetitions. [default: id]"),
    "repetition_key": ("--repetition-key", "Tells an example's repetitions apart."),
    "error_key": ("--error-key", "Filled where a run failed. [default: error]"),
    "latency_key": ("--latency-key", "Seconds, or milliseconds if its name ends in ms."),
    "cost_key": ("--cost-key", "US dollars."),
    "json_keys": ("--json-keys", "Columns whose cells are JSON text."),
    "columns": ("--columns", "The names, for a table with no header."),
}
_OF_FILES = {
    "system": "The one to read, of a file that holds several.",
    "encoding": "[default: utf-8]",
    "delimiter": "[default: a comma, semicolon or tab, as the file has]",
    "sheet": "Of a workbook with several.",
    "records_key": "The key of the list of rows, in JSON or YAML.",
}
_ARGUMENT = re.compile(rf"(?<= )({'|'.join([*_FLAGS, *_OF_FILES])})=")


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _short_flag(argument: str) -> str:
    if argument in _FLAGS:
        return _FLAGS[argument][0]
    return "--evaluator" if argument == "evaluators" else _flag(argument)


def _column_option(argument: str, flag: str, help: str) -> Callable[[Any], Any]:
    several = not argument.endswith("_key")
    flags = dict.fromkeys([flag, _flag(argument)])
    return click.option(*flags, argument, multiple=several, metavar="COLUMN", help=help)


reading_options = options(
    *(_column_option(argument, *described) for argument, described in _FLAGS.items()),
    *(click.option(_flag(argument), help=help) for argument, help in _OF_FILES.items()),
    click.option(
        "-e",
        "--evaluator",
        "evaluators",
        multiple=True,
        metavar="FILE.py:NAME",
        help="Scores a file's outputs. May repeat.",
    ),
)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value not in (None, ())}


@contextlib.contextmanager
def flags_in_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, UsageError) as error:
        raise type(error)(
            _ARGUMENT.sub(lambda found: _short_flag(found[1]), f" {error}")[1:]
        ) from None


def with_files_read(
    arguments: dict[str, Any], find: Callable[[FileReader], list[Found]]
) -> list[Experiment] | None:
    """Takes `reading_options` out of the arguments. If any is given, finds the experiments."""
    how = given({name: arguments.pop(name) for name in (*_FLAGS, *_OF_FILES, "evaluators")})

    def read_file(path: str, system: str | None, name: str) -> Found:
        from evalbook.api.importing import launch_import
        from evalbook.cli.running import call

        usual = {"evaluators": (), "summary_evaluators": (), "name": name, "record": False}
        ending = call(launch_import, path, **usual | how | given({"system": system}))
        return resolve(ending.experiment, client=None)[0]

    if not how:
        return None
    found = find(read_file)
    if not any(isinstance(each.client, ScratchClient) for each in found):
        raise UsageError(
            f"{_short_flag(next(iter(how)))} applies to a file of results, and these are stored "
            "experiments. Leave it out."
        )
    return [described(Experiment, each.client, each.record) for each in found]


def experiments_named(arguments: dict[str, Any], *references: str) -> Sequence[ExperimentLike]:
    def find(read_file: FileReader) -> list[Found]:
        return resolve(*references, client=arguments["client"], read_file=read_file)

    return with_files_read(arguments, find) or references
