"""Where a change failed: findings, symptoms, and keeping what was found."""

import json

import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from scoring import CRASH, replayed, score
from support import completion, public_data, run

import evalbook as eb
from evalbook.analysis import explanation


def pair(example, is_hit, count=120, evaluator=score, **options):
    """The candidate fails where `is_hit`. `example` gives the fields of example n."""
    examples = [eb.Example(**{"id": str(n), "input": "", **example(n)}) for n in range(count)]
    dataset = eb.create_dataset("cases", examples)
    tasks = {"old": lambda example: 1, "new": lambda example: int(not is_hit(int(example.id)))}
    return [
        run(dataset, task, [evaluator], experiment_name=name, **options)
        for name, task in tasks.items()
    ]


def fifth(n):
    return n % 5 == 0


def topics(n):
    return {"metadata": {"topic": "abcde"[n % 5]}}


def chat(n):
    text = ["a credit card", "a card for credit", "a credit", "my card", "hello"][n % 5]
    return {"input": {"messages": [{"role": "user", "content": f"It is {text}"}]}}


SLICES = {
    'topic is "a"': topics,
    'user.plan is "free"': lambda n: {
        "metadata": {"user": {"plan": "free" if fifth(n) else "pro"}}
    },
    'tags includes "x"': lambda n: {"metadata": {"tags": ["all", "xyzzy"[n % 5]]}},
    "topic is missing": lambda n: {"metadata": {} if fifth(n) else {"topic": "a"}},
    "turns is at least 1000": lambda n: {"metadata": {"turns": str(n + 1000 * fifth(n))}},
    'the split is "hard"': lambda n: {"splits": ["hard"] * fifth(n)},
    'expected.label is "a"': lambda n: {"output": {"label": "abcde"[n % 5]}},
    'input.language is "de"': lambda n: {"input": {"language": "de" if fifth(n) else "en"}},
    'input.city is "São Paulo"': lambda n: {"input": {"city": "São Paulo" if fifth(n) else "Rio"}},
    "input is longer than 199 characters": lambda n: {"input": "x" * (n + 200 * fifth(n))},
    'input mentions "credit card"': chat,
    'input mentions "€"': lambda n: {"input": f"It costs {n}{'€' if fifth(n) else '$'}."},
    'input mentions "возврат"': lambda n: {"input": "Где ВОЗВРАТ" if fifth(n) else "Где посылка"},
    'input mentions "वापसी"': lambda n: {"input": "मेरी वापसी" if fifth(n) else "मेरी किताब"},
    'input mentions "退款"': lambda n: {
        "input": "我你他"[n % 3] + ["退款", "退出", "付款", "订单", "地址"][n % 5] + "吗呢"[n % 2]
    },
    'input mentions "クレジット"': lambda n: {
        "input": "私君彼"[n % 3] + ("クレジット" if fifth(n) else "パスワード") + "はが"[n % 2]
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("description", SLICES, ids=range(len(SLICES)))
def test_each_kind_of_slice_is_found_and_reads_as_a_phrase(description):
    (finding,) = eb.compare(*pair(SLICES[description], fifth)).explain().findings
    assert finding.description == description
    assert finding.example_ids == [str(n) for n in range(0, 120, 5)]
    assert (finding.inside, finding.outside, finding.p_value) == (-1, 0, 0.002)
    assert [each.id for each in finding.examples] == ["0", "5", "10"]


@pytest.mark.slow
def test_long_questions_are_the_weak_spot_of_175b_verification():
    lines = public_data("gsm8k/example_model_solutions.jsonl").read_text().splitlines()
    right = {
        row["question"]: row["175b_verification"]["is_correct"] for row in map(json.loads, lines)
    }
    experiment = run([{"input": each} for each in right], lambda input: right[input], [score])
    found = experiment.explain()
    assert found.findings[0].description.startswith("input is longer than")
    assert found.findings[0].inside < 0.5 < found.findings[0].outside
    assert found.to_dict() == experiment.explain().to_dict()


def test_nothing_stands_out_when_the_losses_are_spread():
    comparison = eb.compare(*pair(topics, lambda n: n % 3 == 0))
    assert comparison.verdict == "worse"
    assert str(comparison.explain()) == "Nothing stands out among 5 slices, for score."
    assert "Finding" not in str(comparison)
    assert "Finding" not in comparison.to_markdown()
    assert "no slices to search" in str(replayed([1, 0]).explain())


@pytest.mark.slow
def test_a_minimised_metric_is_weak_where_it_is_high():
    errors = eb.as_evaluator(lambda output: 1 - output, name="errors", direction="minimize")
    old, new = pair(topics, fifth, evaluator=errors, repetitions=2)
    for found in (eb.compare(old, new).explain(), new.explain()):
        assert [(e.description, e.inside, e.outside) for e in found.findings] == [
            ('topic is "a"', 1, 0)
        ]


def test_a_few_clusters_are_no_evidence_but_a_slice_within_many_is():
    old, new = pair(lambda n: {"metadata": {"document": f"d{n % 5}", "row": f"r{n // 5}"}}, fifth)
    assert eb.compare(old, new, cluster="document").explain().findings == []
    assert new.explain(cluster="document").findings == []
    (finding,) = eb.compare(old, new, cluster="row").explain().findings
    assert finding.description == 'document is "d0"'


@pytest.mark.slow
def test_every_form_shows_the_finding_and_none_changes_the_verdict(cli):
    old, new = pair(lambda n: {"metadata": {"to": "@a <b>" if fifth(n) else "c"}}, fifth)
    line = (
        'to is "@a <b>". On these 24 examples, score changed by -1.000, against 0.000 on the rest'
    )
    assert f"Finding: {line}" in str(eb.compare(old, new))
    assert f"1. {line}" in cli("compare", "old", "new", "--explain").stdout
    assert "score is weakest where" in cli("experiments", "show", "new", "--explain").stdout
    markdown = cli("compare", "old", "new", "--markdown", "--explain").stdout
    assert '- Finding: to is "@\u2060a \\<b\\>". On these 24' in eb.compare(old, new).to_markdown()
    assert '"@\u2060a \\<b\\>". On these 24' in markdown and "<details>" in markdown
    found = json.loads(cli("compare", "old", "new", "--explain", "--json").stdout)["explanation"]
    assert len(found["findings"][0]["example_ids"]) == 24
    with pytest.raises(eb.UsageError, match="Did you mean 'score'"):
        eb.compare(old, new).explain("scor")


def test_a_large_comparison_prints_what_a_sample_shows(monkeypatch):
    monkeypatch.setattr(explanation, "_QUICK_EXAMPLES", 100)
    comparison = eb.compare(*pair(topics, fifth, count=200))
    assert "among 5 slices of a sample of 100 examples" in str(comparison)
    assert len(comparison.explain().findings[0].example_ids) == 40


@pytest.mark.slow
def test_the_demo_finds_its_regression_untold(cli):
    found = json.loads(cli("demo", "--json").stdout)["explanation"]["findings"]
    assert [each["description"] for each in found] == ['team is "returns"']


def symptoms(old, new):
    found = eb.compare(old, new).explain().symptoms
    return {each.description: (each.example_ids, each.share, each.usual_share) for each in found}


def test_symptoms_of_outputs():
    good = '{"answer": 1}'
    outputs = [CRASH, " ", '{"answer": ', {"answer": 1}, *["Sorry."] * 4, *[good] * 4]
    right = {"right": lambda output: output == good}
    assert symptoms(replayed([good] * 12, right), replayed(outputs, right)) == {
        "task failed with RuntimeError": (["0"], 1 / 8, 0),
        "output is empty": (["1"], 1 / 8, 0),
        "output is not valid JSON": (["2", "4", "5", "6", "7"], 5 / 8, 0),
        "output is an object, where it was text": (["3"], 1 / 8, 0),
        'output is "Sorry."': (["4", "5", "6", "7"], 4 / 8, 0),
    }


@pytest.mark.slow
def test_symptoms_of_traces(model):
    def respond(body):
        reply = completion("So")
        reply["choices"][0]["finish_reason"] = body["messages"][0]["content"]
        return reply

    def agent(input, broken):
        case = input if broken else None
        tools = {0: ["other"], 1: ["search"] * 9}.get(case, ["search"])
        for name in tools:
            attributes = {"openinference.span.kind": "TOOL", "tool.name": name}
            with trace.get_tracer("test").start_as_current_span("t", attributes=attributes) as span:
                span.set_status(trace.StatusCode.ERROR if case == 2 else trace.StatusCode.OK)
        message = {"role": "user", "content": "length" if case == 3 else "stop"}
        llm.chat.completions.create(model="gpt-4o-mini", messages=[message])
        return case not in range(4)

    model.respond, llm, examples = (
        respond,
        openai.OpenAI(),
        [{"id": n, "input": n} for n in range(6)],
    )
    OpenAIInstrumentor().instrument()
    try:
        old, new = (run(examples, agent, [score], params={"broken": b}) for b in (False, True))
    finally:
        OpenAIInstrumentor().uninstrument()
    assert {name: ids for name, (ids, *_) in symptoms(old, new).items()} == {
        'tool "other" is newly called': ["0"],
        'tool "search" is no longer called': ["0"],
        "run took many more steps": ["1"],
        'tool "search" failed': ["2"],
        "reply was cut off at the token limit": ["3"],
    }


def test_a_finding_is_kept_as_a_split_that_a_gate_can_watch(cli):
    old, new = pair(lambda n: topics(n) | {"splits": ["test"], "dataset_row": {"n": n}}, fifth)
    before = eb.get_dataset("cases")
    ids = eb.compare(old, new).explain().findings[0].example_ids
    after = before.add_split("難しい", ids)
    assert before.diff(after) == eb.DatasetDiff([], ids, [])
    assert after.add_split("難しい", ids[:2]).version_id == after.version_id
    hard = eb.get_dataset("cases", splits=["難しい"])
    assert [(e.id, e.splits, e.dataset_row) for e in hard] == [
        (each, ["test", "難しい"], {"n": int(each)}) for each in ids
    ]
    with pytest.raises(eb.CheckFailed, match="'score' is worse"):
        eb.check(run(hard, lambda input: 0, [score]), baseline=old)
    for name, given, message in (
        ("x", ["0", "?"], "No split"),
        ("x", [], "empty"),
        (" ", ids, "name"),
    ):
        with pytest.raises(eb.EvalbookError, match=message):
            after.add_split(name, given)
    assert len(after.versions()) == 2
    cli("datasets", "add-split", "cases", "more", "1", "2")
    assert len(eb.get_dataset("cases", splits=["more"])) == 2


def language(n):
    return {"input": {"to": [{"language": "de" if fifth(n) else "en"}]}, "output": {"y": n % 5}}


def is_german(example):
    return example.input["to"][0]["language"] == "de"


@pytest.mark.parametrize(
    ("by", "title", "worst"),
    [
        (is_german, "is_german", True),
        ("input.to.0.language", "input.to.0.language", "de"),
        ("expected", "expected", 0),
        ("expected.y", "expected.y", 0),
    ],
)
def test_slices_and_clusters_after_the_fact(by, title, worst):
    old, new = pair(language, fifth, count=60)
    comparison = eb.compare(old, new, by=by)
    assert comparison.by == new.summary(by=by).by == title
    assert [name for name, e in comparison.slices.items() if e.verdict == "worse"] == [worst]
    assert new.summary(by=by).slices[worst].metrics["score"].mean == 0
    assert eb.rank([old, new], by=by).slices[worst].best.experiment.name == "old"
    assert eb.compare(old, new, cluster=by).metrics["score"].units == len(comparison.slices)
    assert eb.rank([old, new], cluster=by).best is None


def test_metadata_comes_first_and_a_new_key_is_read_from_the_newest_version(cli, home):
    old, new = pair(lambda n: {"output": n, "metadata": {"expected": "same"}}, fifth, count=40)
    assert list(eb.compare(old, new, by="expected").slices) == ["same"]
    tagged = [eb.Example(id=str(n), input="", **topics(n)) for n in range(39)]
    eb.create_dataset("cases", tagged).add_split("hard", ["0", "5"])
    assert list(new.summary(by="topic").slices) == [*"abcde", "(none)"]
    assert eb.compare(old, new, by="splits").slices["hard"].paired == 2
    (home / "slicing.py").write_text("def low(example):\n    return example.output < 9")
    printed = cli("compare", "old", "new", "--by", "slicing.py:low", "--json").stdout
    assert json.loads(printed)["by"] == "low"
    for by, message in (("input.x", "nor a path"), (lambda e: 1 / e.output, "on the example '0'")):
        with pytest.raises(eb.UsageError, match=message):
            eb.compare(old, new, by=by)


@pytest.mark.parametrize(
    "filler, word, other", [("user says ", " us ", " me "), ("请问一下", "退款", "地址")]
)
def test_a_long_input_is_shown_where_it_mentions_the_phrase(filler, word, other):
    def example(n):
        text = filler * 30 + (word if fifth(n) else other) + filler * 30
        return {"input": {"messages": [{"role": "user", "content": text}]}}

    found = eb.compare(*pair(example, fifth)).explain()
    rows = [line for line in found.to_markdown().splitlines() if "1 to 0" in line]
    assert len(rows) == 3 and all(word in row for row in rows)


@pytest.mark.slow
def test_a_classifiers_finding_does_not_call_its_accuracy_f1():
    f1 = eb.evaluators.classification(score="f1", name="f1")
    examples = [{"input": n, "expected": "ab"[fifth(n)]} for n in range(100)]
    old, new = (
        run(examples, task, summary_evaluators=[f1])
        for task in (lambda expected: expected, lambda input: "a")
    )
    compared = eb.compare(old, new, metrics=["f1"]).explain()
    assert "the share of right answers changed by -1.000" in compared.to_markdown()
    assert "the share of right answers is 0.000" in new.explain("f1").to_markdown()
