"""`evalbook demo`."""

import click

from evalbook.cli.common import client_option, json_option, say, show, show_json
from evalbook.cli.experiments import experiment_json
from evalbook.demo.experiments import run_demo
from evalbook.report.summary import show_summary


@click.command()
@client_option
@json_option
def demo(client: str | None, as_json: bool) -> None:
    """Run two rule-based routers on 120 model-written support messages. Needs no key or network."""
    say("Routing 120 model-written support messages with two rule-based systems.\n")
    experiments = run_demo(client)
    if as_json:
        show_json([experiment_json(each, each.summary()) for each in experiments])
        return
    for experiment in experiments:
        show(show_summary(experiment.summary()), "")
