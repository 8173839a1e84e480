"""`evalbook compare`, `check` and `rank`."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from evalbook.analysis.comparison import Comparison
from evalbook.analysis.gate import Checked
from evalbook.api import comparing, ranking
from evalbook.api.client import ScratchClient
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import ExperimentLike, FileReader, Found, resolve
from evalbook.cli.common import (
    Command,
    Output,
    assignments,
    client_option,
    emit,
    options,
    output_options,
    write_file,
)
from evalbook.cli.loading import load, load_evaluators
from evalbook.cli.reading import ReadsFiles, given, reading_options
from evalbook.errors import UsageError, option
from evalbook.files.options import ResultOptions, declared
from evalbook.report.gate import junit_xml


def _limits(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    limits: dict[str, float] = {}
    for each in given:
        name, _, number = each.rpartition("=")
        try:
            limit = float(number if name else "")
        except ValueError:
            raise click.BadParameter(f"{each!r} is not METRIC=NUMBER, as in correct=0.8.") from None
        if limits.setdefault(name, limit) is not limit:
            raise click.BadParameter(f"{name!r} is given twice. Keep one.")
    return limits


def limit_option(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, metavar="METRIC=X", callback=_limits, help=help)


def metrics_option(help: str) -> Callable[[Command], Command]:
    def read(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> Any:
        return names or None

    names = "--metric", "--metrics", "metrics"
    return click.option(*names, multiple=True, metavar="NAME", callback=read, help=help)


def _key(context: click.Context, option: click.Parameter, given: str | None) -> Any:
    with contextlib.redirect_stdout(sys.stderr):  # A file's prints would spoil the result.
        return load(given).code if given and ".py:" in given else given


def _evaluators(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    with contextlib.redirect_stdout(sys.stderr):
        return load_evaluators(given)


def key_option(name: str, help: str) -> Callable[[Command], Command]:
    kinds = "A metadata key, a path such as input.language, or FILE.py:FUNCTION."
    return click.option(name, metavar="KEY", callback=_key, help=f"{help} {kinds}")


def _switching_off(name: str, help: str) -> Callable[[Command], Command]:
    """`--no-NAME`, which the callback of `--NAME` asks for with `_is_off`."""

    def note(context: click.Context, option: click.Parameter, given: bool) -> None:
        context.meta[f"no_{name}"] = given

    flag = f"--no-{name}"
    return click.option(
        flag, is_flag=True, is_eager=True, expose_value=False, callback=note, help=help
    )


def _is_off(context: click.Context, option: click.Parameter, given: object) -> bool:
    if (is_off := bool(context.meta[f"no_{option.name}"])) and given:
        raise click.UsageError(f"Choose --{option.name} or --no-{option.name}, not both.")
    return is_off


def _cluster(context: click.Context, option: click.Parameter, given: str | None) -> Any:
    return False if _is_off(context, option, given) else _key(context, option, given)


def _labels(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    return False if _is_off(context, option, given) else assignments(given) or None


cluster_option = options(
    click.option(
        "--cluster",
        metavar="KEY",
        callback=_cluster,
        help="What groups related examples, named as for --by. [default: what was declared]",
    ),
    _switching_off("cluster", "Take every example as independent, even copies."),
)
summary_option = click.option(
    "--summary-evaluator",
    "summary_evaluators",
    multiple=True,
    metavar="FILE.py:NAME",
    callback=_evaluators,
    help="Its result is a metric, worked out from the stored outputs. May repeat.",
)
alpha_option = click.option(
    "--alpha", default=0.05, show_default=True, help="How often the best may be ruled out."
)
verdict_alpha_option = click.option(
    "--alpha", default=0.05, show_default=True, help="The rate of false verdicts."
)
explain_option = click.option(
    "--explain", is_flag=True, help="Search every example for where it fared worst."
)
_comparison_options = options(
    metrics_option("A metric that decides. May repeat. [default: the baseline's evaluators]"),
    summary_option,
    key_option("--by", "Also judge each slice."),
    cluster_option,
    click.option(
        "--labels",
        multiple=True,
        metavar="METRIC=NAME",
        callback=_labels,
        help="People's labels that correct a metric. May repeat. [default: METRIC_human]",
    ),
    _switching_off("labels", "Ignore people's labels."),
    verdict_alpha_option,
    output_options,
    client_option,
    reading_options,
)


@click.command(cls=ReadsFiles)
@click.argument("baseline")
@click.argument("candidate")
@explain_option
@_comparison_options
def compare(baseline: str, candidate: str, explain: bool, output: Output, **arguments: Any) -> None:
    """Say whether CANDIDATE is better or worse than BASELINE.

    Each is an id, a name or a file: an export, a table of results or another tool's log.

    Exits with 0 whatever the verdict. To gate on it, use `evalbook check`.
    """
    old, new = _experiments_named(arguments, baseline, candidate)
    emit_comparison(comparing.compare(old, new, **arguments), output, explain)


def emit_comparison(result: Comparison | Checked, output: Output, explain: bool) -> None:
    found = result.comparison if isinstance(result, Checked) else result
    more = {"explanation": lambda: found.explain().to_dict()} if explain and found else {}
    emit(result, output, more, depth="full" if explain else "quick")


@click.command(cls=ReadsFiles)
@click.argument("experiment")
@limit_option("--min", "--minimum", "minimum", help="The lowest mean to accept. May repeat.")
@limit_option("--max", "--maximum", "maximum", help="The highest mean to accept. May repeat.")
@click.option("--max-errors", default=0, help="How many tasks and evaluations may fail.")
@click.option("--baseline", metavar="EXPERIMENT", help="Fail if worse than this, or incomplete.")
@limit_option("--margin", help="The largest loss that the interval may allow. May repeat.")
@click.option(
    "--strict/--no-strict",
    default=True,
    show_default=True,
    help="Fail when the sides are not like for like, or only warn.",
)
@click.option(
    "--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML."
)
@explain_option
@_comparison_options
def check(
    experiment: str,
    baseline: str | None,
    junit: Path | None,
    explain: bool,
    output: Output,
    **arguments: Any,
) -> None:
    """Exit with 1, giving every reason, unless EXPERIMENT is sound and meets its limits."""
    if explain and baseline is None:
        raise click.UsageError("--explain needs --baseline. Or use `experiments show --explain`.")
    started = time.monotonic()
    *old, new = _experiments_named(arguments, *filter(None, [baseline]), experiment)
    checked = comparing.run_check(new, baseline=next(iter(old), baseline), **arguments)
    if junit:
        write_file(junit, junit_xml(checked, time.monotonic() - started))
    emit_comparison(checked, output, explain)
    if checked.reasons:
        raise click.exceptions.Exit(1)


@click.command(cls=ReadsFiles)
@click.argument("experiments", nargs=-1, required=True, metavar="SWEEP | EXPERIMENT EXPERIMENT...")
@click.option("--metric", metavar="NAME", help="What to rank on. [default: the only metric]")
@click.option("--margin", type=float, help="Also name the cheapest that loses at most this.")
@summary_option
@key_option("--by", "Also rank each slice.")
@cluster_option
@alpha_option
@output_options
@client_option
@reading_options
def rank(
    experiments: tuple[str, ...], margin: float | None, output: Output, **arguments: Any
) -> None:
    """Say which variants of a sweep, or which of several experiments, could be the best."""
    named = experiments if experiments[1:] else experiments[0]
    read = _with_files_read(arguments, partial(ranking.find_entries, named, arguments["client"]))
    found = ranking.rank(read or named, **arguments)
    more = {} if margin is None else {"cheapest": partial(found.cheapest, margin)}
    emit(found, output, more, margin=margin)


def _with_files_read(
    arguments: dict[str, Any], find: Callable[[FileReader], list[Found]]
) -> list[Experiment] | None:
    """Takes `reading_options` out of the arguments. If any is given, finds the experiments."""
    how = given({name: arguments.pop(name) for name in (*declared(ResultOptions), "evaluators")})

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
            option(next(iter(how)))
            + " applies to a file of results, and these are stored experiments. Leave it out."
        )
    return [described(Experiment, each.client, each.record) for each in found]


def _experiments_named(arguments: dict[str, Any], *references: str) -> Sequence[ExperimentLike]:
    def find(read_file: FileReader) -> list[Found]:
        return resolve(*references, client=arguments["client"], read_file=read_file)

    return _with_files_read(arguments, find) or references
