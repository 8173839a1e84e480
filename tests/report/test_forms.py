"""Every result in every form. Users' text stays text in each."""

import html
import json
import re

import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from searching import optimize
from shop import good, minute, send
from support import run

import evalbook as eb
from evalbook import words
from evalbook.analysis.display import Reported
from evalbook.api.client import ScratchClient
from evalbook.api.comparing import run_check
from evalbook.report import forms, markdown
from evalbook.report.blocks import Headline, Line, Notes, Table

KINDS = [
    "Summary",
    "Comparison",
    "Checked",
    "Ranking",
    "Explanation",
    "Agreement",
    "Pairwise",
    "History",
    "Audit",
]
KINDS += ["Optimization", "Monitoring"]
HOSTILE = {
    "html": "<img src=x>",
    "rich": "[red]a[/b]",
    "markdown": "*a*|[b](c)`d`",
    "mention": "@all #1 www.a.io",
    "escape code": "\x1b[2Ja",
    "not English": "答案 שלום é",
}
PARSER = MarkdownIt("commonmark").enable("table")


def results_with(text):
    """One of each kind, with the text in names, slices, inputs, outputs and errors."""
    client, metric = ScratchClient(), f"{words.printable(text)} m"
    examples = [
        eb.Example(id=str(n), input=f"{n} {text}", output="yes", metadata={"k": text * (n < 20)})
        for n in range(60)
    ]
    dataset = eb.create_dataset("texts", examples, client=client)
    evaluators = {metric: lambda output, expected: output == expected}
    old, new = (
        run(dataset, task, evaluators, experiment_name=f"{metric} {at}")
        for at, task in enumerate([lambda input: "yes", lambda metadata: metadata["k"] or "yes"])
    )
    for each in list(new.runs.values())[15:25]:
        eb.add_evaluation(each, "person", each.output == "yes")
    unset = ["minimum", "maximum", "margin", "summary_evaluators", "client", "metrics", "cluster"]
    limits = dict.fromkeys([*unset, "labels"]) | {"max_errors": 0, "strict": True, "alpha": 0.05}
    send(0, 20, 1, client=client)
    send(20, 18, 0, client=client, version=text)
    reference = eb.get_sessions("shop", until=minute(20), client=client)
    errored = eb.Judgement("0", 1, "error", text)
    found = [
        new.summary("k"),
        eb.compare(old, new, by="k"),
        run_check(new, baseline=old, by="k", **limits),
        eb.rank([old, new], by="k"),
        new.explain(),
        eb.history(dataset, baseline=old),
        eb.audit(dataset),
        eb.monitor("shop", {metric: good}, reference=reference, progress=False),
        optimize(
            dataset,
            lambda input, prompt: "yes" if text in prompt else text,
            evaluators,
            params={"prompt": "Say it."},
            llm=lambda messages: f"```\nSay it.\n{text}\n```",
            name=metric,
            max_runs=60,
        ),
        eb.agreement(new, metric, "person"),
        eb.Pairwise(
            "worse", 1, 9, 0, 1, 0, 0.1, (0, 0.4), 0.02, 10, 0, [errored], eb.Usage(), 0.05
        ),
    ]
    return {type(each).__name__: each for each in found}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, marks=() if each == "html" else pytest.mark.slow) for each in HOSTILE
    ],
)
def results(request):
    return words.printable(HOSTILE[request.param]), results_with(HOSTILE[request.param])


@pytest.fixture(params=KINDS)
def case(request, results):
    """The text as it should be read, and a result that holds it."""
    return results[0], results[1][request.param]


def read(document):
    """What a browser shows."""
    return html.unescape(re.sub(r"<[^>]*>", "", document)).replace("\u2060", "")


def test_the_table_has_every_kind_of_result():
    assert all(getattr(eb, name) for name in eb.__all__)  # Names are loaded on first use.
    assert {each.__name__ for each in Reported.__subclasses__()} == set(KINDS)


def test_a_result_prints_itself(case):
    text, result = case
    console = Console(width=160, force_terminal=True)
    with console.capture() as captured:
        console.print(result)
    for printed in (str(result), re.sub(r"\x1b\[[\d;]*m", "", captured.get())):
        assert text in printed and "\x1b" not in printed


def test_a_result_is_markdown(case):
    text, result = case
    written = result.to_markdown()
    document = PARSER.render(written)
    assert text in read(document) and result.to_dict()["headline"] in read(document)
    assert not re.search(r"<(img|a|em)\b|\x1b", document)
    assert not re.search(r"@all|#1", re.sub(r"(?s)<code\b.*?</code>", "", document))


def test_a_result_is_strict_json(case):
    _, result = case
    found = result.to_dict()
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert " ".join(found["headline"].split()) in " ".join(str(result).split())


@pytest.mark.parametrize("frame", ["notebook", "report"])
def test_a_result_is_html(case, frame):
    text, result = case
    document = result._repr_html_() if frame == "notebook" else forms.as_html(result, frame)
    assert text in read(document) and not re.search(r"<img|\x1b", document)
    if not isinstance(result, eb.Summary):  # Its headline and some of its notes are tiles.
        for block in forms.blocks(result, compact=False):
            if isinstance(block, Headline | Line | Notes):
                lines = block.lines if isinstance(block, Notes) else [block.text]
                assert all(words.printable(line) in read(document) for line in lines)


@pytest.mark.parametrize("start", ["- a", "+ a", "1. a", "2) a", "---", "# a", "> a", "-1 a"])
def test_a_line_of_markdown_opens_no_block(start):
    document = PARSER.render(markdown.render([Line(start), Notes([start])]))
    assert re.findall(r"<(\w+)", document) == ["p", "ul", "li"]
    assert read(document).split() == start.split() * 2


def test_a_value_with_lines_stays_in_its_cell():
    table = Table(["a"], [["x\n\n# y | z"]], verbatim=True)
    assert "<td><code>x # y | z</code></td>" in PARSER.render(markdown.render([table]))


@pytest.mark.slow
def test_the_report_has_the_terminals_finding_on_a_classification(cli, home):
    examples = [
        {"input": f"{n}%" if n % 4 == 0 else f"{n}", "expected": "ab"[n % 2]}
        for n in range(100, 180)
    ]
    found = run(
        examples,
        lambda input: "b" if "%" in input else "ab"[int(input) % 2],
        summary_evaluators=[eb.evaluators.classification()],
    )
    headline = found.explain().to_dict()["headline"]
    assert 'is weakest where input mentions "%"' in headline
    assert headline in cli("experiments", "show", found.id, "--explain").stdout
    cli("experiments", "show", found.id, "--html", "report.html")
    assert headline in read((home / "report.html").read_text("utf-8"))


def test_every_form_of_a_ranking_answers_the_margin(cli, home):
    ids = [run([{"input": "a"}], task, [len]).id for task in (str.upper, str.lower)]
    command, answer = ("rank", *ids, "--margin", 0.1), "No experiment of known cost is shown"
    assert answer in cli(*command, "--html", "rank.html").stdout
    assert answer in (home / "rank.html").read_text("utf-8")
    assert answer in cli(*command, "--markdown").stdout
    assert json.loads(cli(*command, "--json").stdout)["cheapest"] is None


def test_a_failed_check_writes_its_report(cli, home):
    found = run([{"input": "a"}], str.upper, [len])
    cli("check", found.id, "--min", "len=2", "--html", "check.html", code=1)
    assert "'len' is 1, below its minimum of 2" in read((home / "check.html").read_text("utf-8"))


def test_the_list_as_json_has_the_tables_figures(cli):
    for count in (1, 2):
        run([{"input": "abc"}, {"input": "a"}][:count], str.upper, [len])
    listed = json.loads(cli("experiments", "list", "--json").stdout)
    figures = [(each["run_count"], each["scores"], each["cost"]) for each in listed]
    assert figures == [(2, {"len": 2}, 0), (1, {"len": 3}, 0)]
    assert json.loads(cli("experiments", "list", "--json", "--limit", 1).stdout) == listed[:1]


def test_usages_that_differ_in_what_was_paid_differ():
    assert eb.Usage(1, 1, 0.5) == eb.Usage(1, 1, 0.5, paid=0.5) != eb.Usage(1, 1, 0.5, paid=0)


@pytest.mark.parametrize(
    ("phrases", "listed", "first_few"),
    [("", "", ""), ("ab", "a, b", "a, b"), ("abcde", "a, b and 3 more", "a, b, …")],
)
def test_a_long_list_is_cut_short(phrases, listed, first_few):
    assert (words.listed(iter(phrases), 2), words.first_few(iter(phrases), 2)) == (
        listed,
        first_few,
    )
