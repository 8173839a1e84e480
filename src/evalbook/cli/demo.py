"""`evalbook demo`."""

import shlex
import sys
from pathlib import Path
from shutil import which

import click

from evalbook.api.comparing import compare
from evalbook.cli.common import client_option, experiment_json, json_option, say, show, show_json
from evalbook.cli.serve import serve
from evalbook.demo.experiments import run_demo, run_race
from evalbook.demo.traffic import PROJECT, run_traffic
from evalbook.report import forms
from evalbook.report.terminal import text
from evalbook.store.locations import without_secrets


@click.command()
@client_option
@json_option
def demo(client: str | None, as_json: bool) -> None:
    """Compare two rule-based routers on 120 model-written support messages. Needs no network."""
    say("Is the new router better than the old one? Both get 120 model-written support messages.\n")
    experiments = run_demo(client)
    overall, comparison = compare(*experiments), compare(*experiments, by="team")
    explanation = overall.explain()
    ranking = run_race(client).ranking()
    monitoring = run_traffic(client)
    if as_json:
        described = [experiment_json(each, each.summary()) for each in experiments]
        found = {"comparison": comparison.to_dict(), "ranking": ranking.to_dict()}
        found["monitoring"] = monitoring.to_dict()
        show_json({"experiments": described, "explanation": explanation.to_dict(), **found})
        return
    for experiment in experiments:
        show(experiment.summary(), "")
    show(text(forms.headline(overall), "bold"))
    say("\nIs it better everywhere? A search of the examples needs no hint where to look.\n")
    show(explanation)
    say("\nSo judge each team by itself.\n")
    show(forms.for_terminal(comparison, depth=None))
    say("\nCould the new router read only the first words of a message? Five lengths race.\n")
    show(ranking)
    say("\nAnd after a release? A monitor watches a fortnight of made-up traffic.\n")
    show(monitoring)
    say(_next_steps(client, *(each.name for each in experiments)))


def _next_steps(client: str | None, baseline: str, candidate: str) -> str:
    # In a virtual environment that is not activated, the bare name would not be found.
    started_as = Path(sys.argv[0])
    is_off_path = started_as.name == "evalbook" and not which("evalbook")
    program = shlex.quote(sys.argv[0]) if is_off_path else "evalbook"
    store = "" if client is None else f" --client {shlex.quote(without_secrets(client))}"
    port = next(option.default for option in serve.params if option.name == "port")
    page = f"/compare?baseline={baseline}&candidate={candidate}&by=team"
    traffic = f"/project?name={PROJECT}"
    if client and client.startswith(("http://", "https://")):
        server = without_secrets(client).rstrip("/")
        return f"\nThe traffic is at {server}{traffic}\nThe comparison page is at {server}{page}"
    return (
        "\nTo see the comparison page, write it to a file and open that in a browser:\n"
        f"  {program} compare {baseline} {candidate} --by team --html comparison.html{store}\n"
        "Or, with the server extra, browse every run and trace:\n"
        f"  {program} serve{store}\n"
        f"  http://127.0.0.1:{port}{traffic}\n"
        f"  http://127.0.0.1:{port}{page}"
    )
