"""`evalbook trace`."""

import click

from evalbook.api.client import client_for
from evalbook.api.traces import find_trace
from evalbook.cli.common import client_option, json_option, show, show_json
from evalbook.report.trace import show_trace


@click.command()
@click.argument("run_or_trace")
@client_option
@json_option
def trace(run_or_trace: str, client: str | None, as_json: bool) -> None:
    """Print the spans of a run, given its id or its trace's, with durations, tokens and errors."""
    spans = find_trace(client_for(client), run_or_trace)
    if as_json:
        show_json([span.to_record() for span in spans])
    else:
        show(show_trace(spans))
