"""`evalbook demo`."""

import click

from evalbook.api.deciding import compare
from evalbook.cli.common import client_option, json_option, say, show, show_json
from evalbook.cli.experiments import experiment_json
from evalbook.demo.experiments import run_demo
from evalbook.report.summary import show_summary


@click.command()
@client_option
@json_option
def demo(client: str | None, as_json: bool) -> None:
    """Compare two rule-based routers on 120 model-written support messages. Needs no network."""
    say("Routing 120 model-written support messages with two rule-based systems.\n")
    experiments = run_demo(client)
    comparison = compare(*experiments, by="team")
    if as_json:
        described = [experiment_json(each, each.summary()) for each in experiments]
        show_json({"experiments": described, "comparison": comparison.to_dict()})
        return
    for experiment in experiments:
        show(show_summary(experiment.summary()), "")
    show(comparison)
