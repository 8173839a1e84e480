"""`evalbook monitor`."""

import contextlib
import functools
import sys
import time
from typing import Any

import click

from evalbook.api.client import client_for
from evalbook.api.monitoring import new_monitor
from evalbook.api.passes import Monitor, Pass
from evalbook.api.traces import choose_traces, read_filter
from evalbook.api.webhooks import Undelivered, announce, require_webhook
from evalbook.arguments import age_in
from evalbook.cli.common import Output, emit, json_option, say
from evalbook.cli.comparing import limit_option, metrics_option
from evalbook.cli.running import call, calling_options, evaluator_option
from evalbook.errors import StoreError


def _period(context: click.Context, option: click.Parameter, given: str) -> tuple[str, str]:
    since, has_dots, until = given.partition("..")
    if not (has_dots and since and until):
        raise click.BadParameter(f"{given!r} is not FROM..TO, as in 2026-03-01..2026-03-08.")
    if any(age_in(each) is not None or each.strip().lower() == "now" for each in (since, until)):
        raise click.BadParameter(
            "it takes dates or times, as in 2026-03-01..2026-03-08. An age would slide along, and "
            "take a fall for the new normal."
        )
    return since, until


def _seconds(context: click.Context, option: click.Parameter, given: str | None) -> float | None:
    if given is None:
        return None
    if not (pause := age_in(given)):
        raise click.BadParameter(f"{given!r} is not a length of time, such as 90s or 10m.")
    return pause.total_seconds()


@click.command()
@click.option("--project", required=True)
@evaluator_option
@click.option(
    "--reference",
    required=True,
    metavar="FROM..TO",
    callback=_period,
    help="A good period, in UTC, up to but without TO. All that follows is held against it.",
)
@click.option(
    "--sessions/--traces", default=True, help="Score whole conversations, or each request."
)
@metrics_option("A metric to watch. May repeat. [default: all that the reference has]")
@limit_option("--margin", help="The size of a fall that raises no alarm. May repeat.")
@click.option("--sample", type=float, metavar="SHARE", help="Score only this share, such as 0.1.")
@click.option("--alpha", default=0.05, show_default=True, help="The chance of any false alarm.")
@click.option("--every", metavar="TIME", callback=_seconds, help="Keep running, such as every 10m.")
@click.option("--webhook", metavar="URL", help="Post alarms and outages there.")
@calling_options
@json_option
def monitor(
    project: str,
    reference: tuple[str, str],
    sessions: bool,
    every: float | None,
    webhook: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Score the sessions that are new, and raise an alarm if quality has fallen.

    It makes one pass, which suits cron, and exits with 1 while an alarm is open. Otherwise it
    exits with 2 in an outage, as of the judge, since it then cannot tell.
    """
    if webhook is not None:
        require_webhook(webhook)
    wanted, home = (
        read_filter(project, *reference, sessions=sessions),
        client_for(arguments["client"]),
    )
    arguments |= {"reference_ids": functools.partial(choose_traces, home, wanted), "client": home}
    watching = call(new_monitor, wanted, **arguments)
    output = Output(as_json, markdown=False, html=None)
    if every is None:
        raise click.exceptions.Exit(_pass(watching, webhook, output))
    while True:
        started = time.monotonic()
        try:
            _pass(watching, webhook, output)
        except StoreError as error:  # A store that is down for a while must not end the watch.
            say(f"Error: {error}")
        time.sleep(max(0, started + every - time.monotonic()))


def _pass(watching: Monitor, webhook: str | None, output: Output) -> int:
    """Returns the exit code."""
    try:
        with contextlib.redirect_stdout(
            sys.stderr
        ):  # An evaluator's prints would spoil the result.
            found = Pass.run(watching)
    except SystemExit:  # SIGTERM, which is reported as any other interruption.
        raise KeyboardInterrupt from None
    emit(found, output)
    if any(alarm.to_read for alarm in found.alarms) and not output.as_json:
        say("`evalbook trace SESSION` prints one, and `evalbook serve` shows them all.")
    try:
        if webhook:
            announce(watching, webhook)
    except Undelivered as error:
        say(f"Error: {error}")
        return 1 if found.alarms else 2
    return 1 if found.alarms else 2 if found.outage else 0
