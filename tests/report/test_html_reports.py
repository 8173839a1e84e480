import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring import CRASH, replayed
from servers import served
from support import run

import evalbook as eb
from evalbook.analysis.gists import gist
from evalbook.analysis.labelling import answers_for
from evalbook.analysis.results import load_results
from evalbook.report.html.diff import side_by_side, word_diff
from evalbook.report.html.values import parts_of, shown


def marked(value):
    return [piece.text for block in value.blocks for piece in block.pieces if piece.changed]


@given(st.text(), st.text())
def test_a_diff_loses_no_text_and_leaves_only_what_is_shared_unmarked(old, new):
    sides = word_diff(old, new)
    assert ["".join(piece.text for piece in side) for side in sides] == [old, new]
    before, after = ("".join(each.text for each in side if not each.changed) for side in sides)
    assert before == after


@pytest.mark.parametrize(
    ("old", "new", "removed", "added"),
    [
        ("It costs 1,250.50 today.", "It costs 1,350.50 today.", ["1,250.50"], ["1,350.50"]),
        ("a red hat here", "a blue cap here", ["red hat"], ["blue cap"]),
        ("今天天气很好", "今天天气不好", ["很"], ["不"]),
        ({"city": "Oslo", "n": 1}, {"city": "Rome", "n": 1}, ["Oslo"], ["Rome"]),
        ("same " * 500 + "yes", "same " * 500 + "no", ["yes"], ["no"]),
        ("alpha " * 30, "omega " * 30, [], []),
    ],
    ids=["number", "phrase", "chinese", "fields", "late", "rewritten"],
)
def test_a_diff_marks_the_words_that_changed(old, new, removed, added):
    assert list(map(marked, side_by_side(old, new, 200))) == [removed, added]


def test_chat_messages_are_a_conversation():
    call = {"function": {"name": "find", "arguments": '{"id": 1}'}}
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Where is it?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"message.role": "tool", "message.content": "Here."},
    ]
    assert parts_of({"messages": chat}) == [
        ("user", "turn", "Where is it?"),
        ("assistant", "turn", '→ find({"id": 1})'),
        ("tool", "turn", "Here."),
    ]
    assert gist(chat) == "Where is it?"
    assert parts_of({"role": "admin"}) == [("role", "text", "admin")]


def test_a_long_field_does_not_crowd_out_a_short_one():
    value = shown({"context": "x" * 1000, "question": "Why?"}, 104)
    assert [block.pieces[0].text for block in value.blocks] == ["x" * 100 + "…", "Why?"]
    assert value.left_out == 900


@pytest.mark.parametrize(
    ("outputs", "bounds", "choices"),
    [
        ([True, True], None, [(1, "True"), (0, "False")]),
        (["b", "b", "a"], None, [(None, "a"), (None, "b")]),
        ([2, 2], (1, 3), [(1, None), (2, None), (3, None)]),
        ([0.5, 1], None, []),
    ],
)
def test_a_labeller_chooses_among_the_judges_answers(outputs, bounds, choices):
    judge = eb.as_evaluator(lambda output: output, name="judge", bounds=bounds)
    results = load_results(*replayed(outputs, [judge])._stored())
    assert answers_for(results.metrics["judge"]).choices == choices


@pytest.mark.slow
def test_a_report_of_huge_outputs_stays_small_and_says_what_it_left_out(cli, home):
    examples = [{"input": f"{n}" + '"' * 4000, "expected": "&" * 4000} for n in range(150)]
    evaluators = {"good": lambda output: (float(output[0] == "<"), "x", '"' * 4000)}
    for name, letter in (("old", "<"), ("new", ">")):
        run(examples, lambda input, x=letter: x * 4000, evaluators, experiment_name=name)
    for command, entry in (
        ("compare old new", "<article"),
        ("experiments show new", '<details class="entry"'),
    ):
        cli(*command.split(), "--html", "report.html")
        report = (home / "report.html").read_text()
        assert len(report.encode()) < 5_000_000
        kept, left_out = map(int, re.search(r"(\d+) are shown, and (\d+) left", report).groups())
        assert (kept, left_out) == (report.count(entry), 150 - kept) and 0 < kept < 100
        assert "1,000 characters left out" in report


@pytest.mark.slow
def test_reports_are_written_from_a_server_as_from_a_file(cli, home):
    replayed([1, 1, 1, 1], name="old")
    replayed([1, 0.5, CRASH, "unreadable"], name="new")
    with served(home / "store.db") as url:
        for command in ("compare old new", "experiments show new"):
            cli(*command.split(), "--html", "local.html")
            cli(*command.split(), "--html", "out/remote.html", "--client", url)
            report = (home / "out" / "remote.html").read_text()
            assert report == (home / "local.html").read_text()
            assert "the task crashed" in report and not re.search(
                r'(href|src)="(?!data:|#)', report
            )
    assert re.findall(r'class="gist">(\d)', report) == ["2", "3", "1", "0"]
    assert (
        "cannot be written" in cli("compare", "old", "new", "--html", "local.html/x", code=2).output
    )


def test_results_that_are_not_recorded_display_in_a_notebook():
    old, new = (replayed([each] * 10, record=False) for each in (1, 0))
    comparison = eb.compare(old, new)._repr_html_()
    assert "<strong>Worse:</strong>" in comparison and "<del>1</del>" in comparison
    assert "10 / 10" in new.summary()._repr_html_()


def test_a_report_needs_no_server_and_jinja_waits_for_it(script):
    printed = script(
        """
        import sys
        sys.modules.update(fastapi=None, starlette=None, uvicorn=None)
        from evalbook.cli import main
        main(["demo"], standalone_mode=False)
        before = "jinja2" in sys.modules
        main(["compare", "demo-old", "demo-new", "--html", "r.html"], standalone_mode=False)
        print(before, "26 regressions" in open("r.html").read())
        """
    )
    assert printed.endswith("False True")


@pytest.mark.slow
def test_the_demo_ends_with_commands_that_lead_to_the_comparison(cli, home):
    lines = cli("demo", "--client", "demo.db").stderr.splitlines()
    [command] = (line.split()[1:] for line in lines if "--html" in line)
    cli(*command)
    assert "where team is returns" in (home / "comparison.html").read_text()
    assert lines[-1].endswith(":6160/compare?baseline=demo-old&candidate=demo-new&by=team")


def test_a_tools_json_is_shown_in_its_own_letters():
    call = {"id": "1", "function": {"name": "find", "arguments": r'{"q": "\u6ce8"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": r'["\u00e9", "\ud83d"]'}
    asked, answered = parts_of([{"role": "assistant", "tool_calls": [call]}, result])
    assert asked.text == '→ find({"q": "注"})'
    assert answered.text.endswith(r'["é", "\ud83d"]')
