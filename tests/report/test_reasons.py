"""Reports say why a run failed, and show the part of a value that matters."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console
from scoring import CRASH, replayed
from support import run

import evalbook as eb
from evalbook.analysis.gists import Column, contrasted, gist, shortened

REASONS = ["The date is missing.", "It answers in English.", "It names no source."]
CONTEXT = "Returns are accepted for thirty days after delivery, in the original box. " * 20


def judged(input, output):
    return True if output.endswith("right") else {"score": 0, "explanation": explanation_of(input)}


def explanation_of(input):
    return REASONS[input["n"] // 2 % 3]


def pair(evaluator=judged, context=CONTEXT, **options):
    """The candidate fails every other example, which no slice of them tells."""
    examples = [
        eb.Example(id=f"e{n}", input={"context": context, "n": n}, output=f"{context}right")
        for n in range(60)
    ]
    dataset = eb.create_dataset("questions", examples)
    tasks = {
        "old": lambda input: f"{context}right",
        "new": lambda input: context + ("wrong" if input["n"] % 2 else "right"),
    }
    evaluators = {"judged": evaluator}
    return [run(dataset, tasks[it], evaluators, experiment_name=it, **options) for it in tasks]


@pytest.mark.slow
def test_every_form_gives_the_reason_beside_a_regression():
    found = eb.compare(*pair())
    change = found.regressions("judged")[0]
    assert (change.baseline_reason, change.candidate_reason) == (None, REASONS[0])
    assert re.search(rf"^e3 .*\n(.*\n)?  why: {REASONS[1]}$", str(found), re.M)
    assert f"- `e3`, 1 to 0: `{REASONS[1]}`" in found.to_markdown()
    listed = found.to_dict()["regressions"]
    assert [(each["example_id"], each["reason"]) for each in listed[:2]] == [
        ("e1", REASONS[0]),
        ("e3", REASONS[1]),
    ]
    assert f'<span class="gist quiet" dir="auto">{REASONS[1]}' in found._repr_html_()
    assert f"| `{REASONS[1]}` |" in found.explain().to_markdown()
    assert f">{REASONS[1]}</td>" in found.explain()._repr_html_()


def test_a_reason_follows_its_row_where_rows_wrap(capsys):
    Console(width=50).print(eb.compare(*pair()))
    printed = capsys.readouterr().out.partition("Worst regressions")[2]
    assert re.findall(r"^e\d|why: \w+ \w+", printed, re.M)[:4] == [
        "e1",
        "why: The date",
        "e3",
        "why: It answers",
    ]


def test_a_label_or_an_error_is_the_reason_where_there_is_no_explanation():
    def graded(output):
        return {"score": output, "label": "fine" if output else "refusal"}

    found = eb.compare(replayed([1, 1], [graded]), replayed([0, CRASH], [graded]))
    assert [(e.baseline_reason, e.candidate_reason) for e in found.regressions("graded")] == [
        ("fine", "refusal"),
        ("fine", "RuntimeError: the task crashed"),
    ]


def test_regressions_that_share_an_explanation_are_a_symptom():
    found = eb.compare(*pair()).explain()
    assert not found.findings and "Nothing stands out" not in str(found)
    sizes = {each.description: len(each.example_ids) for each in found.symptoms}
    assert sizes == {f'judged says "{each}"': 10 for each in REASONS}


def test_explanations_that_differ_only_in_particulars_are_one_symptom():
    def judged(input, output):
        said = f"It's {input['n']}.5 off in 'row {input['n']}'"
        return output.endswith("right") or {"score": 0, "explanation": said, "label": "sums"}

    symptoms = eb.compare(*pair(judged)).explain().symptoms
    assert {each.description: each.share for each in symptoms} == {
        'judged says "It\'s … off in …"': 1,
        'judged gives the label "sums"': 1,
    }


def test_an_experiment_that_fails_everywhere_has_symptoms():
    found = replayed(
        [0] * 6, {"a": lambda output: {"score": 0, "explanation": "No JSON."}}
    ).explain()
    assert [each.description for each in found.symptoms] == ['a says "No JSON."']


@pytest.mark.parametrize("context", [CONTEXT, "退货须在三十天内提出。" * 200], ids=["en", "zh"])
def test_a_comment_is_short(context):
    def judged(input, output):
        said = f"{explanation_of(input)} {context}"
        return output.endswith("right") or {"score": 0, "explanation": said}

    comment = eb.compare(*pair(judged, context, repetitions=2)).to_markdown()
    assert len(comment.encode()) < 4000
    assert comment.count("\n| --- |") == 1 and comment.count("\n- `e") == 5
    assert len(re.findall("candidate: `….*wrong`", comment)) == 5
    assert "input: `1`" in comment


@pytest.mark.slow
def test_a_finding_on_length_comes_last():
    def example(n):
        return {"id": str(n), "input": "a" * (n + 1), "metadata": {"team": "ab"[n % 10 == 0]}}

    def right(input, metadata):
        return len(input) <= 140 and metadata["team"] == "a"

    examples = list(map(example, range(200)))
    old, new = (
        run(examples, task, {"ok": lambda output: output}) for task in (lambda input: True, right)
    )
    found = eb.compare(old, new)
    first, last = (each.description for each in found.explain().findings)
    assert (first, last) == ('team is "b"', "input is longer than 140 characters")
    assert f"Finding: {first}" in str(found) and f"Finding: {first}" in found.to_markdown()


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        (lambda q: {"context": CONTEXT, "question": q}, "Where is it?"),
        (lambda q: {"context": q * 9, "question": q}, "question: Where is it? · context: Where…"),
        (lambda q: {"history": chat("Hi", "Old"), "question": q}, "Where is it?"),
        (lambda q: {"history": chat("Hi", q[:3]), "q": q}, "q: Where is it? · history: Whe"),
        (lambda q: {"messages": chat(CONTEXT, "Old", "Yes", q), "model": "m"}, "Where is it?"),
        (lambda q: chat(CONTEXT, q, "Sure?", "Yes"), "user: Where is it?"),
        (lambda q: f"{CONTEXT}Q: {q}", "…in the original box. Q: Where is it?"),
        (lambda q: {"a": {"b": CONTEXT, "c": q}}, "Where is it?"),
        (lambda q: {"lang": "en", "q": q}, "lang: en · q: Where is it?"),
    ],
)
def test_a_column_leaves_out_what_its_rows_share(row, shown):
    rows = [row("Where is it?"), row("How much?")]
    assert Column(rows, 40)(rows[0]) == shown


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ({"messages": chat(CONTEXT, "Q", "Yes")}, {"messages": chat(CONTEXT, "Q", "No")}, "No"),
        (chat("S", "Q", "Yes", "Bye", "Bye"), chat("S", "Q", "No", "Bye", "Bye"), "assistant: No"),
        ({"why": CONTEXT, "total": 1}, {"why": CONTEXT, "total": 2}, "total: 2"),
        (f"{CONTEXT}It is 42. {CONTEXT}", f"{CONTEXT}It is 17. {CONTEXT}", "…It is 17. Returns"),
        (1, "1", '"1"'),
        ("a b", "a  b", '"a··b"'),
        ({"answer": "x"}, {"reply": "x"}, '{"reply": "x"}'),
    ],
)
def test_two_outputs_are_shown_where_they_differ(old, new, shown):
    before, after, _ = contrasted([old, new], None, 40)
    assert before != after and after.startswith(shown)


@pytest.mark.parametrize("value", [None, "", " ", {}, [], {"": {}}, [[]], {"a": None}, 1.5])
def test_any_value_has_a_gist(value):
    assert gist(value) and Column([value, value, "other"], 10)(value)


def test_an_image_in_a_data_url_is_named():
    assert re.fullmatch(r"<image/png, \w{8}>", gist("data:image/png;base64," + "A" * 999))


def test_an_experiments_report_lists_runs_by_what_tells_them_apart(cli, home):
    pair()
    cli("experiments", "show", "new", "--html", "new.html")
    assert re.findall(r'class="gist">(.*?)<', (home / "new.html").read_text())[:2] == ["1", "3"]


def test_a_shortened_value_keeps_its_shape_and_its_ends():
    value = {"context": f"first {CONTEXT} last", "rows": list(range(5000)), "q": "Why?"}
    short = shortened(value)
    assert short["q"] == "Why?" and (short["rows"][0], short["rows"][-1]) == (0, 4999)
    assert re.fullmatch("first .* … .* last", short["context"])
    for each in (value, [[CONTEXT] * 50] * 50, dict.fromkeys(map(str, range(999)), value)):
        assert len(json.dumps(shortened(each), ensure_ascii=False)) < 1500


def test_failures_lists_errors_and_then_the_worst_runs(cli):
    outputs = [(1, 1), (0, 0), (1, CRASH), ("unreadable", 1), (1, 0)]
    replayed(outputs, name="tried")
    found = json.loads(cli("failures", "tried", "--json").stdout)
    assert [(each["example_id"], each["score"], each["reason"]) for each in found] == [
        ("2", 0, "RuntimeError: the task crashed"),
        ("3", None, "ValueError: cannot score this"),
        ("1", 0, None),
        ("4", 0, None),
        ("1", 0, None),
    ]
    assert {"run_id", "input", "expected", "output"} <= found[0].keys()
    assert "the task crashed" in cli("trace", found[0]["run_id"]).stdout
    printed = cli("failures", "tried", "--limit", 1).stdout
    assert printed.startswith("The worst 1 of 5 failures in score.") and "crashed" in printed
    assert "Did you mean 'score'" in cli("failures", "tried", "--metric", "scor", code=2).stderr
    cli("failures", "tried", "--limit", 0, code=2)


def test_failures_finds_the_metric_that_fails_and_follows_its_direction(cli):
    toxic = eb.as_evaluator(lambda output: output, name="toxic", direction="minimize")
    replayed([1, 1], [eb.as_evaluator(lambda output: True, name="fine"), toxic], name="all")
    assert cli("failures", "all").stdout.startswith("2 failures in toxic.")
    assert cli("failures", "all", "--metric", "fine").stdout == "No failures in fine.\n"
    replayed([3, 7, 5], [toxic], name="some")
    assert [e["score"] for e in json.loads(cli("failures", "some", "--json").stdout)] == [7, 5, 3]


def test_failures_lists_the_regressions_from_a_baseline(cli):
    pair()
    found = json.loads(cli("failures", "new", "--baseline", "old", "--json").stdout)
    assert len(found) == 10 and all(len(json.dumps(each)) < 5000 for each in found)
    first = found[0]
    assert (first["score"], first["baseline_score"], first["reason"]) == (0, 1, REASONS[0])
    assert first["output"].endswith("wrong") and first["baseline_output"].endswith("right")
    assert f"reason    {REASONS[0]}" in cli("failures", "new", "--baseline", "old").stdout
    assert cli("failures", "old", "--baseline", "new").stdout == "No regressions in judged.\n"
    replayed([1], name="other")
    assert "in common" in cli("failures", "other", "--baseline", "old", code=2).stderr


def test_a_trace_shows_each_message_once(cli):
    from opentelemetry import trace

    def agent(input):
        said = ["Be brief.", "Where is [b]it?", "Which one?", "The lamp.", "In \x1b[2Jtransit."]
        for count in (3, 5):
            *sent, reply = chat(*said[:count])
            messages = {"input": json.dumps(sent), "output": json.dumps([reply])}
            attributes = {f"gen_ai.{side}.messages": each for side, each in messages.items()}
            trace.get_tracer("test").start_span("chat", attributes=attributes).end()

    (made,) = run([{"input": 1}], agent).runs.values()
    printed = cli("trace", made.id).stdout
    assert printed.count("user: Where is [b]it?") == 1 and "(3 messages as above)" in printed
    assert "assistant: In \\x1b[2Jtransit." in printed


def test_the_guide_is_a_short_skill(cli):
    guide = cli("guide").stdout
    assert guide.startswith("---\nname: evalbook\ndescription: ") and len(guide.split()) < 1500


@pytest.mark.slow
def test_the_commands_of_the_guide_run(cli, home, monkeypatch):
    guide = cli("guide").stdout
    (home / "evals.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    rows = [
        {"input": f"q{n}", "expected": f"Q{n}", "split": ["dev", "test"][n % 2]} for n in range(30)
    ]
    (home / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    printed = ""
    for command in "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).splitlines():
        mended = command.endswith("after")
        (home / "app.py").write_text(f"answer = str.{'upper' if mended else 'lower'}")
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == 0, command + done.stderr
        printed += done.stdout
    assert "reason    expected 'Q0', got 'q0'" in printed
    assert "**Better: test-after beats test-before" in printed
