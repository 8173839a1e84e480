"""What one command prints can be given to the next, and each door has the other's options."""

import json
import re
from pathlib import Path

import pytest
from searching import PROMPT, questions, rewritten
from shop import good, send
from support import completion

import evalbook as eb


def echo(input, prompt=""):
    return input


@pytest.mark.slow
def test_a_session_is_listed_read_and_kept(cli, caplog):
    send(0, 6, 0.5, turns=2)
    project = "--project", "shop", "--sessions"
    assert "completed, 6 sessions" in cli("traces", "evaluate", *project, "-e", "shop:good").stdout
    bad = [each.session_id for each in eb.get_sessions("shop", scores={"good": False})]
    heading, _, *rows = cli("traces", "list", *project, "--score", "good=0").stdout.splitlines()
    assert heading.startswith("session") and [row.split()[0] for row in rows] == bad != []
    printed = cli("trace", bad[0]).stdout
    assert printed.count("user: Help!\n  assistant: No idea.") == 2 and "good: False" in printed
    assert len(json.loads(cli("trace", bad[0], "--json").stdout)["turns"]) == 2
    failed = cli("traces", "evaluate", *project, "-e", "math:sqrt", code=1)
    [named] = re.findall(r"failed on example '(.*?)'", failed.stderr + caplog.text)[:1]
    assert "user: Help!" in cli("trace", named).stdout
    assert "no session 's0' of 'other'" in cli("trace", "s0", "--project", "other", code=2).stderr
    for _ in range(2):
        cli("traces", "add-to", "bad", *project, "--score", "good=0")
        assert [each.metadata["session_id"] for each in eb.get_dataset("bad")] == bad
    assert "bad: 6 examples" in cli("traces", "add-to", "bad", *project).stdout
    assert (
        "nothing to add" in cli("traces", "add-to", "bad", *project, "--text", "?", code=2).stderr
    )


def test_a_new_release_is_not_explained_by_its_new_instance():
    for start, version, rate in ((0, "1", 0.9), (60, "2", 0.3)):
        instance = {"service.instance.id": f"id-{version}"}
        send(start, 60, rate, version=version, attributes=lambda number, its=instance: its)
    eb.evaluate_traces(eb.get_sessions("shop"), [good], progress=False)
    found = eb.compare(*(eb.get_sessions("shop", attributes={"service.version": v}) for v in "12"))
    assert found.verdict == "worse" and not found.explain().findings


def test_a_stored_prompt_comes_back_as_it_was(cli):
    params = {"prompt": "Sé breve.\r\n\t[丁寧に]\n"}
    eb.run_experiment([{"input": 1}], echo, params=params, progress=False)
    show = "experiments", "show", "echo", "--param"
    Path("kept.txt").write_bytes(cli(*show, "prompt").stdout_bytes)
    assert Path("kept.txt").read_bytes().decode() == params["prompt"]
    assert "'prompt'" in cli(*show, "promt", code=2).stderr
    assert "nothing else" in cli(*show, "prompt", "--limit", 1, code=2).stderr


def test_a_version_goes_by_the_number_that_pages_and_warnings_give_it(cli):
    first = eb.create_dataset("d", [{"input": "a"}])
    first.add_examples([{"input": "b"}])
    assert eb.get_dataset("d", version="v1").version_id == first.version_id
    assert cli("datasets", "versions", "d").stdout.splitlines()[-1].split()[:2] == [
        "v1",
        first.version_id,
    ]
    assert "1 added" in cli("datasets", "diff", "d", "v1", "v2").stdout


@pytest.fixture
def chats():
    """Two experiments on conversations that have no expected values."""

    def agent(messages, reply):
        return f"{reply}, {messages[-1]['content']}."

    def solved(output):
        return "Done" in output["messages"][-1]["content"]

    dataset = eb.create_dataset("chats", [{"input": ["Hello " * 20, f"n{n}"]} for n in range(8)])
    for part, reply in ((dataset, "Done"), (dataset.sample(6), "No")):
        options = {"params": {"reply": reply}, "experiment_name": reply, "progress": False}
        eb.run_experiment(part, eb.simulate(agent), [solved], **options)


def test_tables_show_the_last_reply_and_no_column_of_missing_expected_values(cli, chats):
    assert "Done, n0." in cli("experiments", "show", "Done").stdout
    assert cli("datasets", "show", "chats").stdout.splitlines()[1].split() == ["id", "input"]
    compared = cli("compare", "Done", "No").stdout.partition("Worst regressions")[2]
    assert compared.splitlines()[1].split() == [
        "example",
        "input",
        "baseline",
        "candidate",
        "score",
    ]


def test_a_check_explains_as_a_comparison_does(cli, chats):
    explained = json.loads(cli("compare", "Done", "No", "--explain", "--json").stdout)
    check = "check", "No", "--baseline", "Done", "--explain"
    assert (
        json.loads(cli(*check, "--json", code=1).stdout)["explanation"] == explained["explanation"]
    )
    assert explained["explanation"]["headline"] in cli(*check, code=1).stdout
    assert "needs --baseline" in cli("check", "No", "--explain", code=2).stderr


def test_an_audit_claims_nothing_that_it_cannot_know(chats):
    assert eb.audit("chats").always_passed == []  # Only one system ran two of the examples.
    for number in range(2):
        dataset = eb.create_dataset("open", [{"input": "No idea."}])
        eb.run_experiment(dataset, echo, [good], params={"prompt": str(number)}, progress=False)
    found = eb.audit("open")
    assert len(found.never_passed) == 1 and found.suspects == []


def test_a_nested_record_leaves_room_for_the_request(cli):
    rows = [
        {"brief": f"{n} lámparas " + "rotas " * 30, "customer": {"id": n, "orders": [f"A-{n}"] * 9}}
        for n in range(2)
    ]
    eb.create_dataset("briefs", rows)
    assert "1 lámparas rotas" in cli("datasets", "show", "briefs").stdout


@pytest.mark.slow
def test_a_search_says_how_to_keep_its_prompt(cli, model):
    pytest.importorskip("gepa")
    model.respond = lambda body: completion(rewritten(body["messages"][-1]["content"]))
    eb.create_dataset("questions", questions())
    command = "optimize", "searching:answer", "-e", "searching:correct", "--dataset", "questions"
    more = "--model", "gpt-4o-mini", "--max-runs", 400, "--param", f"prompt={PROMPT}", "--json"
    result = cli(*command, *more)
    [advice] = re.findall(r"To keep it: evalbook (.*) > FILE", result.stderr)
    assert cli(*advice.split()).stdout == json.loads(result.stdout)["params"]["prompt"] != PROMPT


def test_a_rounds_labels_do_not_pass_for_the_experiments_mean(cli, chats):
    for _, run in eb.compare("Done", "No").to_label(2):
        eb.add_evaluation(run, "solved_human", True)
    assert "solved 0.000, solved_human 1.000 of 2" in cli("experiments", "list").stdout
    assert (
        "solved_human is the mean of the labelled runs alone"
        in cli("experiments", "show", "No").stdout
    )


def test_a_certain_gain_is_not_called_a_loss(cli, chats):
    checked = cli("check", "Done", "--baseline", "No", "--margin", "solved=0.1")
    assert "'solved' has lost nothing, within its margin" in checked.stdout
