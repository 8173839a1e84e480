"""`evalbook trace` and `traces`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import click
from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from evalbook import words
from evalbook.analysis.gists import Column, gist, shortened
from evalbook.api import comparing
from evalbook.api.client import Client, client_for, store_of
from evalbook.api.datasets import create_dataset, get_dataset
from evalbook.api.selections import Traces
from evalbook.api.trace_scores import launch_trace_scoring
from evalbook.api.traces import (
    delete_traces,
    find_session,
    find_trace,
    get_sessions,
    get_traces,
    import_traces,
    read_moment,
    score_in,
)
from evalbook.cli.common import (
    Output,
    assignments,
    client_option,
    confirm,
    json_option,
    options,
    output_options,
    say,
    show,
    show_json,
    yes_option,
)
from evalbook.cli.comparing import (
    emit_comparison,
    explain_option,
    metrics_option,
    verdict_alpha_option,
)
from evalbook.cli.datasets import show_edited
from evalbook.cli.running import call, engine_options, evaluator_option
from evalbook.errors import NotFoundError
from evalbook.records import Trace
from evalbook.report.terminal import table, text
from evalbook.rows.clock import SECOND, now, to_datetime
from evalbook.rows.results import SpanRow
from evalbook.tracing.messages import Turn, messages_apart, turns_of
from evalbook.tracing.usage import ModelCall, is_replayed, model_calls
from evalbook.values import decode

_MESSAGE_WIDTH = 1500


@click.command()
@click.argument("id")
@click.option("--project", help="Of a session, if several projects have its id.")
@client_option
@json_option
def trace(id: str, project: str | None, client: str | None, as_json: bool) -> None:
    """Print the spans of a run or a trace, with messages, tokens and errors, or a session's turns.

    Long messages are shortened, and --json has them whole.
    """
    home = client_for(client)
    try:
        spans = None if project else find_trace(home, id)
    except NotFoundError:
        spans = None
    if spans is None:
        session = find_session(home, id, project)
        return show_json(session) if as_json else show(*_conversation(session))
    return show_json([span.to_record() for span in spans]) if as_json else show(_tree(spans))


@click.group()
def traces() -> None:
    """Find, score, compare, keep, import and delete production traces."""


filters = options(
    click.option("--since", metavar="TIME", help="In UTC, as 2026-03-01T14:30, or an age, as 24h."),
    click.option("--until", metavar="TIME"),
    click.option("--status", type=click.Choice(["OK", "ERROR"], case_sensitive=False)),
    click.option("--text", help="A phrase in the input, the output or the error."),
    click.option(
        "--attribute", "attributes", multiple=True, metavar="NAME=VALUE", help="May repeat."
    ),
    click.option(
        "--score",
        "scores",
        multiple=True,
        metavar="NAME=VALUE",
        help="A score or a label, as thumbs=0. May repeat.",
    ),
    click.option("--sample", type=int, help="Draw this many at random."),
    click.option("--seed", default=0, help="The same one draws the same sample."),
)
_FILTERS = ("since", "until", "status", "text", "attributes", "scores", "sample", "seed", "limit")


def read_filters(given: dict[str, Any]) -> dict[str, Any]:
    """Take the `filters` and any limit out of the arguments, as keywords of `get_traces`."""
    which = {name: given.pop(name) for name in _FILTERS if name in given}
    scores = {name: score_in(each) for name, each in assignments(which["scores"]).items()}
    return which | {"attributes": assignments(which["attributes"]), "scores": scores}


def _choose(project: str, sessions: bool, arguments: dict[str, Any]) -> Traces:
    choose = get_sessions if sessions else get_traces
    return cast(Traces, choose(project, **read_filters(arguments), client=arguments["client"]))


@traces.command("list")
@click.option("--project", help="Without it, the projects are listed.")
@click.option("--sessions", is_flag=True, help="List whole conversations.")
@filters
@click.option("--limit", type=int, help="Only the newest. [default: the sample, or 50]")
@client_option
@json_option
def list_(
    project: str | None, sessions: bool, client: str | None, as_json: bool, **which: Any
) -> None:
    """List the projects, or one's traces, newest first. `evalbook trace ID` prints one."""
    if project is None:
        if sessions or any(which.values()):
            raise click.UsageError("Name the project whose traces to choose from, with --project.")
        return _list_projects(client_for(client), as_json)
    limit = which["sample"] or 50 if which["limit"] is None else which["limit"]
    chosen = _choose(project, sessions, which | {"limit": limit, "client": client})
    if as_json:
        return show_json(list(chosen))
    if not chosen:
        return say(f"No {chosen.noun} matches.")
    headings = "started (UTC)", "input", "output or error", ">latency", ">tokens", ">cost"
    found = list(chosen.read(spans=False))
    asked = Column((each.input for each in found), 36)
    answered = Column((each.output for each in found), 36, is_output=True)
    show(table((chosen.noun, *headings), (_row(each, asked, answered) for each in found)))
    if len(chosen) == limit and not which["sample"]:
        say("There may be older ones. Raise --limit to see them.")
    return None


@traces.command("add-to")
@click.argument("dataset")
@click.option("--project", required=True)
@click.option("--sessions", is_flag=True, help="Add whole conversations.")
@filters
@click.option("--limit", type=int, help="Only the newest.")
@client_option
@json_option
def add_to(dataset: str, project: str, sessions: bool, as_json: bool, **arguments: Any) -> None:
    """Add traces to a dataset, new or existing. Those that it has stay as they are."""
    if not (chosen := _choose(project, sessions, arguments)):
        raise click.UsageError(f"No {chosen.noun} matches, so there is nothing to add.")
    if store_of(chosen.client).datasets(dataset):
        show_edited(get_dataset(dataset, client=chosen.client).add_examples(chosen), as_json)
    else:
        show_edited(create_dataset(dataset, chosen, client=chosen.client), as_json)


@traces.command()
@click.option("--project", required=True)
@evaluator_option
@click.option("--sessions", is_flag=True, help="Score whole conversations.")
@filters
@click.option("--limit", type=int, help="Only the newest.")
@engine_options
def evaluate(project: str, sessions: bool, as_json: bool, **arguments: Any) -> None:
    """Score the traces that lack a score from an evaluator's present code.

    It exits with 1 if an evaluator failed or the budget ran out. Run it again to do the rest.
    """
    chosen = _choose(project, sessions, arguments)
    summary = call(launch_trace_scoring, chosen, **arguments)
    if as_json:
        show_json(summary.to_dict())
    else:
        show(summary)
    errored = summary.total_errors or any(each.errored for each in summary.metrics.values())
    if errored or summary.status != "COMPLETED":
        raise click.exceptions.Exit(1)


@traces.command()
@click.option("--project", required=True)
@click.option("--between", metavar="NAME=OLD,NEW", help="Two values of an attribute.")
@click.option(
    "--sessions/--traces", default=True, help="Choose whole conversations, or single requests."
)
@filters
@metrics_option("A metric that decides. May repeat. [default: those that both sides have]")
@click.option("--by", metavar="ATTRIBUTE", help="Judge each slice, and all at the baseline's mix.")
@click.option("--cluster", metavar="ATTRIBUTE", help="What groups sessions, such as user.id.")
@verdict_alpha_option
@explain_option
@output_options
@client_option
def compare(
    project: str,
    between: str | None,
    sessions: bool,
    explain: bool,
    output: Output,
    **arguments: Any,
) -> None:
    """Say whether a release, or a period, is better or worse than another.

    Without --between, the time from --since is held against as long a time before it.

    Exits with 1 if it is worse.
    """
    which, choose = read_filters(arguments), get_sessions if sessions else get_traces
    sides = [
        choose(project, **which | own, client=arguments["client"])
        for own in (_releases(between, which) if between else _periods(which))
    ]
    for role, side in zip(("baseline", "candidate"), sides, strict=True):
        if not side:
            raise click.UsageError(f"The {role} has no traces. `evalbook traces list` shows some.")
    comparison = comparing.compare(*sides, **arguments)
    emit_comparison(comparison, output, explain)
    if comparison.verdict == "worse":
        raise click.exceptions.Exit(1)


def _releases(between: str, which: dict[str, Any]) -> list[dict[str, Any]]:
    name, _, values = between.partition("=")
    if not name or len(values.split(",")) != 2:
        raise click.BadParameter(f"{between!r} is not NAME=OLD,NEW, as in service.version=1.4,1.5.")
    return [{"attributes": which["attributes"] | {name: each}} for each in values.split(",")]


def _periods(which: dict[str, Any]) -> list[dict[str, Any]]:
    since, until = (read_moment(f"--{name}", which[name]) for name in ("since", "until"))
    if since is None:
        raise click.UsageError("Say what to compare, with --since or --between.")
    until = now() if until is None else until
    ends = [to_datetime(max(0, each)) for each in (2 * since - until, since, until)]
    return [{"since": start, "until": end} for start, end in itertools.pairwise(ends)]


@traces.command("import")
@click.argument("file", type=click.Path(dir_okay=False))
@click.option("--project", help="[default: the one that the file names, else default]")
@click.option("--encoding", help="Of a text file, if not UTF-8.")
@client_option
@json_option
def import_(
    file: str, project: str | None, encoding: str | None, client: str | None, as_json: bool
) -> None:
    """Store the spans in a file of OTLP: JSON, JSON Lines or protobuf (.pb)."""
    spans, projects = import_traces(client_for(client), file, project, encoding)
    if as_json:
        return show_json({"spans": spans, "traces": sum(projects.values()), "projects": projects})
    filed = [f"{words.count(count, 'trace')} in {name!r}" for name, count in projects.items()]
    where = ", ".join(sorted(filed)) or "all of experiments' runs"
    return show(text(f"Imported {words.count(spans, 'span')}: {where}."))


@traces.command()
@click.option("--project", required=True)
@click.option("--older-than", metavar="AGE", help="Such as 30d, or a time. [default: all]")
@yes_option
@client_option
def delete(project: str, older_than: str | None, yes: bool, client: str | None) -> None:
    """Delete a project's traces. Experiments and datasets that were made of them stay whole."""
    home, until = client_for(client), read_moment("--older-than", older_than)
    moment = None if until is None else to_datetime(until)
    if count := len(get_traces(project, until=moment, client=home)):
        confirm(f"Delete {words.count(count, 'trace')} of {project!r}?", yes=yes)
        count = delete_traces(project, older_than=moment, client=home)
    say(f"Deleted {words.count(count, 'trace')} of {project!r}.")


def _list_projects(client: Client, as_json: bool) -> None:
    found = [each for each in store_of(client).projects() if each.traces]
    if as_json:
        show_json([{"name": e.name, "traces": e.traces, "failed": e.failed} for e in found])
    elif not found:
        say("There are no traces yet. Send some to `evalbook serve`, or `evalbook traces import`.")
    else:
        rows = (
            (each.name, f"{each.traces:,}", f"{each.failed:,}", _time(each.latest or 0))
            for each in found
        )
        show(table(("project", ">traces", ">failed", "latest (UTC)"), rows))


def _row(trace: Trace, inputs: Column, outputs: Column) -> tuple[object, ...]:
    asked, answered = (
        "–" if side is None else column(side)
        for side, column in ((trace.input, inputs), (trace.output, outputs))
    )
    seconds = sum((e.end_time - e.start_time).total_seconds() for e in trace.turns or [trace])
    return (
        words.brief((trace.turns and trace.session_id) or trace.trace_id, 200),
        f"{trace.start_time:%F %R}",
        asked,
        text(words.brief(trace.error, 36), "red") if trace.error else answered,
        words.duration(seconds),
        f"{trace.usage.input_tokens + trace.usage.output_tokens:,}",
        words.dollars(trace.usage.cost),
    )


def _conversation(session: Trace) -> Iterator[Text]:
    for turn in session.turns:
        yield text(f"Trace {turn.trace_id}", "bold") + text(f"  {turn.start_time:%F %R} UTC", "dim")
        yield text(f"  user: {gist(turn.input, _MESSAGE_WIDTH)}")
        if turn.error:
            yield text(f"  ERROR {words.brief(turn.error, 200)}", "red")
        else:
            yield text(f"  assistant: {gist(turn.output, _MESSAGE_WIDTH, is_output=True)}")
    for name, each in session.evaluations.items():
        if result := each.result:
            given = words.brief(result.label or words.number(result.score))
            why = f" ({words.brief(result.explanation, 300)})" if result.explanation else ""
            yield text(f"{words.name(name)}: {given}{why}")


def _time(time: int) -> str:
    return f"{to_datetime(time):%F %R}"


def _tree(spans: Sequence[SpanRow]) -> RenderableType:
    """The spans come each before its children."""
    calls = {call.span_id: call for call in model_calls(spans)}
    nodes: dict[str | None, Tree] = {}
    roots = []
    earlier: dict[Turn, list[Turn]] = {}  # By first message: a simulated user's calls alternate.
    for span in spans:
        label = _label(span, calls.get(span.span_id))
        if turns := turns_of(messages_apart(decode(span.attributes))[0]):
            label = Text("\n").join([label, *_messages(turns, earlier.get(turns[0], []))])
            earlier[turns[0]] = turns
        if parent := nodes.get(span.parent_id):
            nodes[span.span_id] = parent.add(label)
        else:
            roots.append(nodes.setdefault(span.span_id, Tree(label)))
    return Group(*roots)


def _messages(turns: list[Turn], earlier: list[Turn]) -> Iterator[Text]:
    """Each call of an agent sends the whole conversation again, which is shown only once."""
    pairs = zip(turns[:-1], earlier, strict=False)
    repeated = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if repeated:
        yield text(f"({words.count(repeated, 'message')} as above)", "dim")
    for role, said in turns[repeated:]:
        line = shortened(" ".join(said.split()), _MESSAGE_WIDTH)
        yield text(f"{words.name(role)}: ", "dim") + text(line, "not dim")


def _label(span: SpanRow, call: ModelCall | None) -> Text:
    facts = [words.duration((span.end_time - span.start_time) / SECOND)]
    if is_replayed(span):
        facts.append("replayed")
    if call and call.model:
        facts.append(words.brief(call.model))
    if call and call.tokens:
        facts.append(f"{call.tokens.input:,} tokens in, {call.tokens.output:,} out")
    label = text(words.brief(span.name), "bold") + text(f"  {', '.join(facts)}", "not bold dim")
    if span.status == "ERROR":
        label += text(f"  ERROR {words.brief(span.status_message or '', 200)}", "not bold red")
    return label
