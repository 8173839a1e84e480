"""A search finds what a prompt lacks, within its budget, and only held-out examples judge it."""

import asyncio
import functools
import itertools
import json
import re
import signal
import sys
import threading
import time
from collections import Counter
from zlib import crc32

import openai
import pytest
from opentelemetry import trace
from searching import PROMPT, Writer, answer, correct, optimize, questions, rewritten
from servers import postgres_server, served
from support import ROOT, completion, message, public_data

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.evaluators.judges.models import Reply
from evalbook.optimizing.writer import keeps_placeholders, question_for, text_in

slow = pytest.mark.slow
RULES = {"Mind the dates.", "Mind the money.", "Mind the names."}


def rules_in(found):
    return set(found.params["prompt"].splitlines()) - {PROMPT}


def records():
    return store_of(eb.Client()).experiments()


def numbers_in(texts):
    return {int(n) for text in texts for n in re.findall(r"<(\d+)>", text)}


def lucky(input, prompt):
    """Any rewrite is a little better than the original, and none is better than another."""
    is_right = crc32(f"{input} {prompt}".encode()) % 5 < (2 if prompt == PROMPT else 3)
    return f"reply {input.split()[-1]}" if is_right else "No."


def rephrased(question):
    return f"```\n{PROMPT} Take {crc32(question.encode())}.\n```"


def paying(task, tokens=lambda prompt: 1000):
    """At these prices, a token costs a millionth of a dollar."""

    def paid(input, prompt):
        attributes = {"openinference.span.kind": "LLM", "llm.model_name": "mine"}
        attributes["llm.token_count.prompt"] = tokens(prompt)
        with trace.get_tracer("test").start_as_current_span("call", attributes=attributes):
            return task(input, prompt)

    return paid


PRICES = {"mine": (1, 1), "gpt-4o-mini": (1, 1)}


def serve(model, reply=rewritten, tokens=2000):
    model.respond = lambda body: completion(
        reply(body["messages"][-1]["content"]), prompt_tokens=tokens, completion_tokens=0
    )


@slow
def test_it_finds_the_rules_and_confirms_them_with_every_evaluator():
    calls = Counter()

    def counted(input, prompt, model, temperature):
        calls[input, prompt] += 1
        return answer(input, prompt)

    params = {"prompt": PROMPT, "model": "small", "temperature": 0}
    found = optimize(task=counted, evaluators=[correct, len], params=params)
    assert (found.verdict, rules_in(found)) == ("better", RULES)
    assert found.params == params | {"prompt": found.params["prompt"]}
    assert (list(found.comparison.metrics), found.comparison.paired) == (["correct", "len"], 40)
    assert [each.parent for each in found.candidates] == [None, 0, 1, 2]
    assert set(calls.values()) == {1} and found.runs == len(calls) <= 400
    printed = str(found)
    places = [printed.index(each) for each in ("Better:", "latency", "+ Mind", "flattered")]
    assert places == sorted(places) and places[0] == 0


@slow
@pytest.mark.parametrize("has_split", [False, True])
def test_no_held_out_example_nor_a_copy_reaches_the_writer_or_the_search(has_split, log):
    examples = questions(90, splits=lambda n: ["test"] if has_split and n < 30 else ["train"])
    for n, each in enumerate(examples):
        each["metadata"] = {"customer": n % 45}
    copies = [
        {"id": f"c{n}", "input": f" {each['input']}".upper() if n % 2 else each["input"]}
        | {"expected": "another" if n % 3 else each["expected"], "metadata": {}, "splits": []}
        for n, each in enumerate(examples)
    ]
    seen = []

    def watched(input, prompt):
        seen.append(input)
        return lucky(input, prompt)

    writer = Writer(rephrased)
    dataset = [eb.Example(output=each.pop("expected"), **each) for each in examples + copies]
    found = optimize(dataset, watched, llm=writer, cluster="customer", logger=log, max_runs=330)
    ids = [run.dataset_example_id for run in eb.get_experiment(found.id).runs.values()]
    held_out = {int(each[1:]) for each in ids}
    searched = numbers_in(seen[: -2 * len(ids)])
    assert numbers_in(seen[-2 * len(ids) :]) == held_out and len(writer.questions) > 5
    assert numbers_in(writer.questions) <= searched
    assert not {n % 45 for n in held_out} & {n % 45 for n in searched}
    if has_split:
        assert held_out == set(range(30)) and "leaves out 90 examples" in log.warnings[0]


@slow
@pytest.mark.parametrize("reads", ["metadata", "dataset_row", "instruction"])
def test_a_copy_with_an_id_of_its_own_stays_on_one_side(reads):
    tasks = {
        "metadata": lambda input, metadata, prompt: lucky(input, prompt),
        "dataset_row": lambda dataset_row, prompt: lucky(dataset_row["input"], prompt),
        "instruction": lambda input, metadata, prompt: lucky(metadata["text"], prompt),
    }
    examples = [
        each | {"id": f"r{n}", "metadata": {"row": n}} for n, each in enumerate(questions(45) * 2)
    ]
    if reads == "instruction":  # One input for all is no sign of a copy.
        examples = [e | {"input": "Answer.", "metadata": {"text": e["input"]}} for e in examples]
    found = optimize(examples, tasks[reads], llm=(writer := Writer(rephrased)), max_runs=200)
    runs = eb.get_experiment(found.id).runs.values()
    held_out = Counter(int(run.dataset_example_id[1:]) % 45 for run in runs)
    assert list(held_out.values()) == [2] * 15
    assert writer.questions and not numbers_in(writer.questions) & held_out.keys()


@slow
def test_each_further_use_of_held_out_examples_is_tested_more_strictly():
    optimize(llm=Writer(lambda question: "No."))  # It finds nothing, and so uses none.
    first, second = optimize(), optimize(questions(123), name="other")
    eb.delete_experiment(first.id)
    third = optimize(record=False)
    levels = [each.comparison.alpha for each in (first, second, third)]
    assert levels == pytest.approx([0.05, 0.1 / 6, 0.1 / 12])
    assert "number 2 on these held-out examples" in str(second) and "number" not in str(first)


@slow
def test_a_search_is_one_entry_which_is_copied_and_deleted_whole(cli):
    found = optimize()
    [entry] = eb.list_experiments()
    assert (entry.id, entry.params, entry.status) == (found.id, found.params, "COMPLETED")
    assert eb.get_experiment(found.candidates[1].experiment_id).status == "STOPPED"
    assert store_of(eb.Client()).count_experiments()[entry.dataset_id][0] == 1
    assert json.loads(cli("experiments", "show", entry.name, "--json").stdout) == found.to_dict()
    assert "reply <" in cli("experiments", "show", entry.name, "--limit", 1).stdout
    with pytest.raises(eb.UsageError, match="belongs to an optimisation"):
        eb.resume_experiment(found.candidates[1].experiment_id, answer)
    cli("copy", entry.name, "team.db")
    shown = cli("experiments", "show", entry.name, "--json", "--client", "team.db").stdout
    assert json.loads(shown) == found.to_dict() and len(eb.list_experiments(client="team.db")) == 1
    eb.delete_experiment(entry)
    assert records() == []


@slow
def test_an_export_keeps_the_verdict_and_stands_for_the_entry(cli):
    found = optimize()
    for _ in range(2):  # It is still an untouched export, which may be replaced.
        cli("experiments", "export", found.name, "main.db")
    assert json.loads(cli("experiments", "show", "main.db", "--json").stdout) == found.to_dict()
    original = found.comparison.baseline.id
    assert eb.compare("main.db", original).baseline.id == found.id
    cli("experiments", "export", original, "part.db")
    assert eb.compare("part.db", found.id).baseline.id == original


@slow
@pytest.mark.parametrize("reply", ["```\nAnswer.\n```", "```{question} {topic}```", "Sorry."])
def test_an_unsound_rewrite_costs_no_run(reply, cli):
    prompts = set()
    found = optimize(
        task=lambda input, prompt: prompts.add(prompt), llm=Writer(lambda question: reply)
    )
    assert (prompts, found.unsound, found.params) == ({PROMPT}, 20, {"prompt": PROMPT})
    assert (found.verdict, found.comparison, found.use) == ("inconclusive", None, None)
    assert "STOPPED" in cli("experiments", "list").stdout


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("{a} {b}", "{b}, {a} and {a}", True),
        ("{a} {b}", "{a}", False),
        ("{a}", "{a} {b}", False),
        ("{a}", "{{a}}", False),
        ("{} or {}", "{}", False),
        ("{} or {}", "{} and {}", True),
        ("{a}", '{a} as {"x": 1}', False),
        ("{a}", '{a} as {{"x": 1}}', True),
        ("{a}", "{a} :-}", False),
        ("{質問}", "答えて {質問}", True),
        ("{a.b:.2f}", "{a.c:.2f}", False),
        ("Hi {{ name }}", "Dear {{ name }}", True),
        ("Hi {{ name }}", "Hi", False),
        ('{a} as {"x": 1}', '{a} as {"y": 2}', True),
        ('{a} as {"x": 1}', '{"x": 1}', False),
        ("Plain", 'As {"x": 1}', True),
        ("Plain", "Plain {question}", False),
        ("Hi $name", "Hi", False),
        ("Hi $name", "Hi $name $other", False),
        ("Hi ${name}", "Hi {name}", False),
        ("Hi ${name}", '${name} as {"x": 1}', True),
        ("Hi %(name)s", "Hi", False),
        ("%(a)s %(b).2f", "%(b).2f is 5% of %(a)s", True),
        ("{{ q|trim }}", "Answer.", False),
        ("{{ q | default('a') }}", "{{ q }}", False),
        ("{{ q|trim }}", '{{ q|trim }} as {"x": {"y": 1}}', True),
        ("{% if a %}A{% endif %}{% if b %}B{% endif %}", "{% if a %}{% if b %}B{% endif %}", False),
        ("{% if a %}A{% endif %}", "Say {% if a %}B{% endif %}", True),
        ("{{q}} {x}", "{x}", False),
        ("{{q}} {x}", "{x}: {{q}}", True),
        ("$name pays $5", "$name pays $6.50", True),
        ("{a} costs $5", "{a} costs $x + 1$, or ${a}", True),
        ('{a} as {{"x": 1}} or {{y: 2}}', "{a}", True),
        ('$a as {"$ref": "$b"}', '$a, $b as {"$gt": 1}', True),
    ],
)
def test_a_template_keeps_its_placeholders(old, new, is_kept):
    assert keeps_placeholders(old, new) == is_kept


def test_the_writer_is_told_every_placeholder_to_keep():
    asked = question_for("{% if a %}${b} $c $5 %(d)s {{ e|trim }}{% endif %}", [])
    assert asked.endswith("other: $c, ${b}, %(d)s, {{ e|trim }}, {% if a %}, {% endif %}.")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (Reply("Here:\n```text\nNew\n```\nDone."), "New"),
        (Reply("```\nUse\n```json\n1\n```\n```"), "Use\n```json\n1\n```"),
        (Reply("<think>```Draft```</think>```\nNew\n```"), "New"),
        (Reply("```\nUse\n```json\n1", "length"), None),
        (Reply("```\nUnclosed"), None),
        (Reply("```\n\n```"), None),
    ],
)
def test_only_a_whole_fenced_text_is_taken(reply, text):
    assert text_in(reply, "Old") == text


@slow
def test_the_writer_sees_each_failure_with_its_reason_and_transcript_cut_to_fit():
    def agent(input, prompt):
        for city in ("Oslo", "Rome"):
            tool = {"openinference.span.kind": "TOOL", "tool.name": "weather", "input.value": city}
            trace.get_tracer("test").start_span("weather", attributes=tool).end()
        if "money" in input:
            raise ValueError("no such account")
        return answer(input, prompt) + " 長" * 50_000 * ("names" in input)

    writer = Writer(lambda question: "No.")
    optimize(task=agent, llm=writer)
    asked = "\n".join(writer.questions)
    assert re.search(
        r"## Inputs\ndates number <(\d+)>\n\n## Transcript\n[^#]*weather\(Rome\)[^#]*"
        r"## Generated Outputs\nNo idea.\n\n## Expected\nreply <\1>\n\n"
        r"## Feedback\nIt scored 0 on correct. The best is 1. Mind the dates.",
        asked,
    )
    assert "The task failed. ValueError: no such account" in asked and "長 … " in asked.replace(
        "長  …", "長 …"
    )
    assert max(map(len, writer.questions)) < 20_000 and asked.endswith("brace twice.")


@slow
def test_a_minimised_and_graded_metric_falls_and_a_failed_run_takes_the_worst_score():
    def failing(input, prompt):
        if "Crash." in prompt:
            raise ValueError("crashed")
        return answer(input, prompt)

    def distance(output, expected, input):
        found = correct(output, expected, input)
        return found | {"score": 2.5 if found["score"] else 7.25}

    turns = itertools.count()
    writer = Writer(lambda asked: rewritten(asked) if next(turns) % 2 else f"```{PROMPT} Crash.```")
    found = optimize(
        task=failing,
        evaluators=eb.as_evaluator(distance, direction="minimize"),
        llm=writer,
        max_runs=260,
    )
    assert (found.verdict, rules_in(found)) == ("better", RULES)
    assert found.candidates[found.best].score == 2.5
    assert not any("Crash." in each.params["prompt"] for each in found.candidates)


@slow
def test_a_count_that_starts_at_0_is_not_taken_for_a_pass_or_a_fail():
    def points(output):
        return 2 * output.count("!")

    writer = Writer(lambda asked: f"```{asked.split('```')[1].strip()}!```")
    found = optimize(questions(24), lambda input, prompt: prompt, points, llm=writer, max_runs=80)
    assert found.candidates[found.best].score > 2 and found.ending.endswith("max_runs.")


@slow
def test_an_evaluators_error_is_no_zero_and_no_gain():
    def brittle(output, expected, input):
        if output == "Unreadable" or "money" in input:
            raise ValueError("cannot score")
        return output == expected

    def garbling(input, prompt):
        return (
            "Unreadable"
            if prompt != PROMPT and "dates" in input
            else "plain" in input and answer(input, prompt)
        )

    writer = Writer(rephrased)
    found = optimize(task=garbling, evaluators=[brittle], llm=writer, max_runs=180)
    [original] = found.candidates
    scored = eb.get_experiment(original.experiment_id).runs.values()
    assert original.score == pytest.approx(1 / 3, abs=0.15) and len(scored) > 25
    assert not any("money" in each or "cannot score" in each for each in writer.questions)


@slow
def test_with_repetitions_it_improves_a_metric_of_attempts_and_tunes_only_what_is_named():
    def styled(input, prompt, style):
        return answer(input, prompt)

    params = {"style": "Be brief.", "prompt": PROMPT}
    options = {"tune": "prompt", "metric": "correct^2", "repetitions": 2, "max_runs": 800}
    found = optimize(task=styled, params=params, **options)
    assert (found.verdict, rules_in(found), found.params["style"]) == ("better", RULES, "Be brief.")
    assert list(found.comparison.metrics) == ["correct^2", "correct"]


@slow
@pytest.mark.parametrize("max_runs", [100, 187, 300])
def test_max_runs_holds_for_the_search_and_the_test_together(max_runs):
    calls = []
    found = optimize(
        task=lambda input, prompt: calls.append(1) or lucky(input, prompt),
        llm=Writer(rephrased),
        max_runs=max_runs,
    )
    assert found.runs == len(calls) <= max_runs and found.verdict != "incomplete"


@slow
def test_max_cost_holds_for_the_writer_and_the_test_too_although_prompts_grow(model):
    serve(model, lambda asked: f"```{asked.split('```')[1].strip()} {crc32(asked.encode())}```")
    tokens = []
    task = paying(lucky, lambda prompt: tokens.append(50 * len(prompt)) or tokens[-1])
    found = optimize(task=task, llm=None, max_runs=None, max_cost=0.6, prices=PRICES)
    assert found.cost == pytest.approx((sum(tokens) + 2000 * len(model.requests)) / 1e6)
    assert 0.4 < found.cost <= 0.6 and found.comparison.paired == 40
    assert found.comparison.candidate.cost_per_run > found.comparison.baseline.cost_per_run


def test_a_cost_that_cannot_cover_the_test_is_refused_after_three_runs(model):
    with pytest.raises(eb.UsageError, match=r"too small to begin.* 80 runs, about \$0.096"):
        optimize(task=paying(answer), llm=None, max_cost=0.1, prices=PRICES)
    assert sum(len(eb.get_experiment(each.id).runs) for each in records()) == 3


@slow
def test_a_max_cost_that_limits_nothing_is_refused(model):
    with pytest.raises(eb.UsageError, match="cost is unknown"):
        optimize(max_runs=None, max_cost=1)
    serve(model)
    with pytest.raises(eb.UsageError, match="max_cost is no limit"):
        optimize(llm=None, max_runs=None, max_cost=1, prices={"gpt-4o-mini": (0, 0)})


@slow
def test_a_dry_run_projects_the_budget_and_stores_nothing(model):
    serve(model)
    found = optimize(task=paying(answer), llm=None, dry_run=2, prices=PRICES)
    assert " ".join(str(found).split()) == (
        "Dry run: nothing was stored. The final test would take 80 runs. That leaves room for "
        "about 18 rewrites and 318 runs in the search. All of it would cost about $0.45, with "
        "$0.096 set aside for the test. Longer prompts cost more."
    )
    assert (len(model.requests), records(), eb.list_datasets()) == (1, [], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_runs": None}, "needs a budget"),
        ({"max_runs": 85}, "The final test takes 80 runs"),
        ({"params": {"prompt": 1}}, "no text to rewrite"),
        ({"tune": ["promt"]}, "Did you mean 'prompt'"),
        ({"metric": "corect"}, "Did you mean 'correct'"),
        ({"metric": "task_cost"}, "no evaluator"),
        ({"evaluators": []}, "Pass an evaluator"),
        ({"llm": None}, "no model to call"),
        ({"resume": True, "record": False}, "cannot be resumed"),
        ({"dataset": questions(1)}, "needs some examples"),
    ],
)
def test_a_wrong_call_is_refused_before_any_experiment_is_stored(options, message):
    with pytest.raises(eb.UsageError, match=message):
        optimize(**options)
    assert records() == []


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gepa", None)
    with pytest.raises(eb.UsageError, match=r'pip install "\.\[optimize\]"'):
        optimize()


@pytest.mark.parametrize(("count", "is_told"), [(120, True), (480, False)])
def test_too_few_held_out_examples_are_told_before_the_first_run(count, is_told, log):
    def stopping(input, prompt):
        said.extend(log.warnings)
        raise KeyboardInterrupt

    said = []
    with pytest.raises(KeyboardInterrupt):
        optimize(questions(count), stopping, logger=log, max_runs=1000)
    assert (
        any("40 held-out examples can confirm only a gain of about 20" in s for s in said)
        == is_told
    )
    assert bool(said) == is_told


@slow
def test_a_broken_task_or_writer_stops_the_search_and_a_resume_goes_on(model):
    calls, broken = [], threading.Event()

    def task(input, prompt):
        if broken.is_set():
            raise ConnectionError("down")
        calls.append((input, prompt))
        return answer(input, prompt)

    broken.set()
    with pytest.raises(eb.EvalbookError, match="got no score"):
        optimize(task=task, llm=None)
    broken.clear()
    model.respond = lambda body: (401, {}, {"error": {"message": "wrong key"}})
    with pytest.raises(eb.EvalbookError, match=r"cannot be asked.*wrong key"):
        optimize(task=task, llm=None, resume=True)
    assert len(model.requests) == 1
    serve(model)
    assert rules_in(optimize(task=task, llm=None, resume=True)) == RULES
    assert len(calls) == len(set(calls)) and len(eb.list_experiments()) == 1


@slow
def test_a_resume_refuses_another_system_and_never_searches_after_the_test():
    first = optimize(task=lucky, llm=Writer(rephrased), max_runs=250)
    with pytest.raises(eb.UsageError, match="other values for params, repetitions"):
        optimize(task=lucky, params={"prompt": "New"}, repetitions=2, resume=True)
    with pytest.raises(eb.UsageError, match="code has changed"):
        optimize(name=first.name, resume=True)
    writer = Writer(rephrased)
    again = optimize(task=lucky, llm=writer, max_runs=1000, resume=True)
    assert again.to_dict() == first.to_dict() and first.use == 1 and not writer.questions


@slow
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_resume_makes_failed_held_out_runs_again_only_within_the_budget(is_cut):
    calls, scored = [], []

    def task(input, prompt):
        if input.endswith(("<0>", "<1>")):
            calls.append(input)
            raise ValueError("down")
        if is_cut and input.endswith("<30>") and "cut" not in scored:
            scored.append("cut")
            raise KeyboardInterrupt
        calls.append(input)
        return answer(input, prompt)

    def judge(output, expected, input):
        scored.append(input)
        return 1 / 0 if input.endswith("<2>") else correct(output, expected, input)

    examples = questions(splits=lambda n: ["test"] if n < 40 else [])
    search = functools.partial(optimize, examples, task, judge, resume=True, allow_changed=True)
    if is_cut:
        with pytest.raises(KeyboardInterrupt):
            search()
        with pytest.raises(eb.UsageError, match="Raise max_runs"):
            search(max_runs=len(calls) + 1)
    found = search()
    held_out = {run.dataset_example_id for run in eb.get_experiment(found.id).runs.values()}
    assert held_out == {f"q{n}" for n in range(40)}  # Though their split is only metadata.
    assert found.runs == len(calls)
    before = len(calls), len(scored)
    assert search(max_runs=found.runs).to_dict() == found.to_dict()
    assert (len(calls), len(scored)) == before
    search(max_runs=found.runs + 4)
    assert len(calls) == before[0] + 4


SEARCH = """
import json, sys, urllib.request
from opentelemetry import trace
sys.path.insert(0, sys.argv[1])
from searching import Writer, optimize

def post(*values):
    body = json.dumps(values).encode()
    request = urllib.request.Request(sys.argv[2], body, {"content-type": "application/json"})
    with trace.get_tracer("test").start_as_current_span("call") as span:
        span.set_attributes({"openinference.span.kind": "LLM", "llm.token_count.prompt": 1})
        return json.load(urllib.request.urlopen(request))

def remote(input, prompt):
    return post(input, prompt)

options = {"max_runs": 200, "resume": True, "name": sys.argv[3], "concurrency": 2}
found = optimize(task=remote, llm=Writer(post), **options)
print(json.dumps([found.params, found.runs, [each.score for each in found.candidates]]))
"""


@slow
def test_after_signals_a_resume_ends_alike_and_pays_again_only_for_calls_in_flight(
    model, start, script
):
    signals, process = {}, None

    def respond(values):
        if number := signals.pop(len(model.requests), None):
            process.send_signal(number)
        return lucky(*values) if len(values) == 2 else rephrased(*values)

    model.respond, arguments = respond, (ROOT / "tests", model.url)
    whole = script(SEARCH, *arguments, "whole")
    calls = len(model.requests)
    writers = [at for at, values in enumerate(model.requests, 1) if len(values) == 1]
    model.requests.clear()
    in_the_test = calls - 30
    signals |= {writers[0]: signal.SIGINT, writers[1] + 2: signal.SIGKILL}
    signals[in_the_test] = signal.SIGKILL
    for code in (130, -9, -9):
        process = start(SEARCH, *arguments, "cut")
        assert process.wait(90) == code
    assert script(SEARCH, *arguments, "cut") == whole
    assert calls < len(model.requests) <= calls + 2 * 2
    assert sum(len(values) == 1 for values in model.requests) == len(writers)


@slow
def test_a_running_search_cannot_be_resumed():
    def meddling(question):
        assert eb.list_experiments()[0].status == "RUNNING"
        with pytest.raises(eb.UsageError, match="already running"):
            optimize(resume=True)
        return rewritten(question)

    assert optimize(llm=Writer(meddling)).verdict == "better"


@slow
def test_it_starts_no_tracker_unpickles_nothing_and_contacts_only_the_writer(model, script, home):
    serve(model)
    for tracker in ("wandb", "mlflow", "litellm"):
        (home / f"{tracker}.py").write_text("raise SystemExit('A tracker was loaded.')")
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from searching import optimize
        events = set()
        watched = {"socket.connect": lambda args: args[1], "pickle.find_class": lambda args: args}
        optimize(llm=None, dry_run=True)
        sys.addaudithook(lambda name, args: name in watched and events.add(watched[name](args)))
        for resume in (False, True):
            optimize(llm=__import__("openai").OpenAI(), resume=resume)
        print(events)
    """
    assert script(code, ROOT / "tests") == str({("127.0.0.1", model.server_port)})
    assert not list(home.glob("**/gepa*"))


@slow
def test_the_twin_runs_async_code_on_the_callers_loop_and_waits_out_a_429(model):
    loops = set()

    async def task(input, prompt):
        loops.add(asyncio.get_running_loop())
        return answer(input, prompt)

    def respond(body):
        if len(model.requests) == 1:
            return 429, {"retry-after-ms": "10"}, {}
        return completion(rewritten(body["messages"][-1]["content"]))

    async def main():
        options = {"params": {"prompt": PROMPT}, "max_runs": 400, "progress": False}
        async with openai.AsyncOpenAI(max_retries=0) as llm:
            found = await eb.async_optimize(
                questions(), task, correct, model="m", llm=llm, **options
            )
        return rules_in(found), loops == {asyncio.get_running_loop()}

    model.respond = respond
    assert asyncio.run(main()) == (RULES, True)


@slow
def test_anthropics_client_can_be_the_writer(model):
    anthropic = pytest.importorskip("anthropic")
    model.respond = lambda body: message(rewritten(body["messages"][-1]["content"]))
    assert rules_in(optimize(llm=anthropic.Anthropic(base_url=model.url, api_key="k"))) == RULES


@slow
def test_the_command_reads_a_prompt_from_a_file_and_writes_a_report(cli, model, home):
    serve(model)
    eb.create_dataset("questions", questions())
    (home / "prompt.txt").write_text(f"{PROMPT}\n")
    code = ROOT / "tests/searching.py"
    command = ["optimize", f"{code}:answer", "-e", f"{code}:correct", "--dataset", "questions"]
    command += ["--model", "gpt-4o-mini", "--max-runs", 400, "--param"]
    assert "absent.txt cannot be read" in cli(*command, "prompt=@absent.txt", code=2).stderr
    result = cli(*command, "prompt=@prompt.txt", "--json", "--html", "found.html", "--progress")
    found = json.loads(result.stdout)
    assert (found["verdict"], found["comparison"]["paired"]) == ("better", 40)
    assert found["candidates"][0]["params"] == {"prompt": f"{PROMPT}\n"}
    assert f"{found['runs']} of 400 runs" in result.stderr
    report = (home / "found.html").read_text("utf-8")
    assert "Score by runs spent" in report and report.count("Mind the") == 3 + (1 + 3 + 5)


@slow
def test_the_command_takes_a_cost_limit_and_resumes_without_paying_again(cli, model):
    serve(model)
    eb.create_dataset("questions", questions())
    command = ["optimize", "searching:answer", "-e", "searching:correct", "--dataset", "questions"]
    command += ["--model", "gpt-4o-mini", "--param", f"prompt={PROMPT}", "--json"]
    command += ["--max-runs", 400, "--max-cost"]
    assert "cost" in cli(*command, -1, code=2).stderr and not model.requests
    first, asked = json.loads(cli(*command, 5).stdout), len(model.requests)
    again = json.loads(cli(*command, 5, "--resume").stdout)
    assert (again["id"], again["verdict"]) == (first["id"], "better")
    assert len(model.requests) == asked > 0


@pytest.mark.parametrize("kind", ["postgres", "remote"])
def test_it_stops_and_resumes_in_any_store(kind):
    def interrupted(question):
        if len(writer.questions) == 2:
            raise KeyboardInterrupt
        return rewritten(question)

    writer = Writer(interrupted)
    with served("other.db") if kind == "remote" else postgres_server().database() as url:
        with pytest.raises(KeyboardInterrupt):
            optimize(llm=writer, client=url)
        assert [each.status for each in eb.list_experiments(client=url)] == ["INTERRUPTED"]
        found = optimize(llm=writer, client=url, resume=True)
        assert (rules_in(found), len(writer.questions), found.replies) == (RULES, 4, 3)
        eb.Client(url).close()


@slow
def test_the_cache_replays_a_search_and_the_rate_limit_spans_its_batches(model):
    def task(input, prompt):
        starts.append(time.monotonic())
        messages = [{"role": "user", "content": answer(input, prompt)}]
        return llm.chat.completions.create(model="m", messages=messages).choices[0].message.content

    llm, starts = eb.cached(openai.OpenAI()), []
    first = optimize(questions(24), task)
    requests, starts = len(model.requests), []
    again = optimize(questions(24), task, rate_limit=30, concurrency=4)
    assert (again.params, len(model.requests)) == (first.params, requests) and first.best
    assert starts[-1] - starts[0] > (len(starts) - 2) / 30


def run_example(script, name, *arguments):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['main'](*sys.argv[2:])"
    return script(code, ROOT / "examples" / name, *arguments)


@slow
def test_the_example_improves_a_prompt(model, script):
    def respond(body):
        asked = body["messages"][-1]["content"]
        if body["model"] == "writer":
            return completion("```\nThink of invoices. {message}\n```")
        return completion("billing" if "Think" in asked else "sales")

    model.respond = respond
    assert run_example(script, "improve_prompt.py", "small", "writer", 130).startswith("Think")


@slow
def test_the_example_aligns_a_judge_with_people(model, script, home):
    def respond(body):
        asked = body["messages"][-1]["content"]
        if body["model"] == "writer":
            return completion("```\nBe lenient. {input} {expected} {output}\n```")
        verdict = "yes" if "lenient" in asked else "no"
        return completion(json.dumps({"explanation": "So it is.", "verdict": verdict}))

    model.respond = respond
    lines = public_data("nq301/answers.jsonl").read_text("utf-8").splitlines()
    accepted = [line for line in lines if '"people": false' not in line]
    (home / "some.jsonl").write_text("\n".join(accepted[:30]), "utf-8")
    printed = run_example(script, "align_judge.py", "some.jsonl", "small", "writer", 100)
    assert printed.startswith("Be lenient.")


@slow
def test_it_improves_an_agent_in_a_conversation_whose_user_sometimes_fails(log):
    def user(messages):
        brief = re.search(r"\w+ number <(\d+)>", messages[-1]["content"])
        if brief[1].endswith("7"):
            raise ConnectionError("down")
        return "[END]" if "reply <" in str(messages) or "No idea" in str(messages) else brief[0]

    def agent(messages, prompt):
        return answer(messages[-1]["content"], prompt)

    def solved(output, expected, input):
        return correct(output["messages"][-1]["content"], expected, input)

    writer, chat = Writer(), eb.simulate(agent, model="m", llm=user, max_turns=2)
    found = optimize(questions(60), chat, solved, llm=writer, logger=log)
    assert (rules_in(found), found.verdict) == (RULES, "incomplete")
    assert '"role":"assistant","content":"No idea."' in writer.questions[0]
    assert "resume=True" in log.warnings[-1]
