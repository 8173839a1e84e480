"""A dataset's audit: wrong answers, duplicates, and what it can show."""

import json
import random
import runpy

import pytest
from support import ROOT, correct, numbers, public_data, run

import evalbook as eb
from evalbook.analysis.duplicates import plain


def answering(dataset, evaluator, *systems, **options):
    """Each system is a list of outputs, by example."""

    def task(example, outputs):
        return outputs[int(example.id)]

    return [run(dataset, task, [evaluator], params={"outputs": e}, **options) for e in systems]


def expecting(*values):
    examples = [{"id": at, "input": at, "expected": each} for at, each in enumerate(values)]
    return eb.create_dataset("questions", examples)


def suspects(dataset, *arguments, **options):
    found = eb.audit(dataset, *arguments, **options).suspects
    return [(each.example_id, each.suggested, each.agreeing, each.systems) for each in found]


@pytest.mark.slow
def test_suspects_are_ranked_by_the_different_systems_that_agree(cli):
    dataset = expecting("a", "a", "a", "a", "a")
    first, *_ = answering(dataset, correct, [*"abbbb"], [*"abbcb"], [*"aabda"])
    answering(dataset, correct, [*"aabda"], [*"aabda"])  # Reruns, which would outvote the others.
    found = eb.audit(dataset)
    assert suspects(dataset) == [("2", "b", 3, 3), ("1", "b", 2, 3), ("4", "b", 2, 3)]
    assert (found.systems, found.always_passed, found.never_passed) == (3, ["0"], ["2", "3"])
    assert not suspects(dataset, [first])
    assert found.sensitivity.too_small
    assert "These are leads" in cli("datasets", "audit", "questions").stdout
    listed = json.loads(cli("datasets", "audit", "questions", "--json").stdout)["suspects"]
    assert listed[0]["example_id"] == "2"
    assert (
        "Did you mean" in cli("datasets", "audit", "questions", "--metric", "corect", code=2).stderr
    )

    dataset.update_example("2", output="b").update_example("1", metadata={"evalbook_kept": True})
    assert suspects("questions") == [("4", "b", 2, 3)]


def last_word(output, expected):
    word = output.split()[-1]
    return eb.EvaluationResult(float(word == expected), word)


@pytest.mark.parametrize(
    ("evaluator", "expected", "outputs", "suggested"),
    [
        (eb.evaluators.numeric_match(), "5", ["3 and 4 make 7.", "So 7 apples in all"], "7"),
        (eb.evaluators.multiple_choice(), "A", ["The answer is (C).", "I choose C"], "C"),
        (eb.evaluators.multiple_choice(), "A", ["No idea.", "No idea."], None),
        (eb.evaluators.exact_match(), "北京", ["上海。", " 上海"], "上海"),
        (eb.evaluators.exact_match(), "a", ["", ""], None),
        (eb.evaluators.exact_match(), {"city": "Paris"}, ["paris.", "Paris!"], None),
        (
            eb.evaluators.exact_match(output_key="city"),
            "Rome",
            [{"city": "Oslo", "why": "It is cold."}, {"city": "Oslo", "why": "Fjords."}],
            "Oslo",
        ),
        (last_word, "red", ["I think blue", "Surely it is blue"], "blue"),
        (correct, 5, ["2 plus 5 is 7", "We get 7."], "7"),
        (lambda output: (0, "wrong", "It is wrong."), "a", ["b", "c"], None),
    ],
)
def test_agreement_is_on_what_the_evaluator_read(evaluator, expected, outputs, suggested):
    dataset = expecting(expected)
    answering(dataset, evaluator, *([each] for each in outputs))
    assert suspects(dataset) == ([("0", suggested, 2, 2)] if suggested else [])


def test_failed_runs_agree_on_nothing_and_minimised_scores_are_read_downwards():
    dataset = expecting(1, 1, 1)
    gap = eb.as_evaluator(lambda output: abs(output - 1), name="gap", direction="minimize")
    answering(dataset, gap, [1, 9], [1.5, 9])
    assert suspects(dataset) == [("1", 9, 2, 2)]


@pytest.mark.slow
def test_it_says_whether_repetitions_would_help():
    def sensitivity(name, is_right):
        dataset = eb.create_dataset(name, numbers(150))

        def task(input, repetition, seed):
            return 2 * input if is_right(input, repetition, seed) else None

        found = [run(dataset, task, [correct], params={"seed": s}, repetitions=2) for s in (0, 1)]
        audit = eb.audit(dataset)
        assert audit.sensitivity.detectable == pytest.approx(
            eb.compare(*found).metrics["correct"].detectable
        )
        return audit

    noisy = sensitivity("noisy", lambda *key: random.Random(repr(key)).random() < 0.5)
    steady = sensitivity("steady", lambda n, _, seed: random.Random(f"{n} {seed}").random() < 0.5)
    assert "so they help too" in repr(noisy) and len(noisy.flaky) > 90
    assert "more examples help far more" in repr(steady) and not steady.flaky


def test_duplicates_need_no_experiment_and_the_harmful_come_first():
    examples = [
        eb.Example(id="a", input={"q": "Hello, world!"}, output="x"),
        eb.Example(id="b", input={"q": "hello  world"}, output="X."),
        eb.Example(id="c", input={"q": "東京はどこ？"}, output="x", splits=["train"]),
        eb.Example(id="d", input={"q": "東京は どこ"}, output="x", splits=["test"]),
        eb.Example(id="e", input={"q": "Is 2 > 1?"}, output=True),
        eb.Example(id="f", input={"q": "is 2>1"}, output=False),
        eb.Example(id="g", input={"q": "Is 2 < 1?"}, output=False),
    ]
    found = eb.audit(eb.create_dataset("copies", examples)).duplicates
    assert [(each.example_ids, each.contradictory, each.across_splits) for each in found] == [
        (["e", "f"], True, False),
        (["c", "d"], False, True),
        (["a", "b"], False, False),
    ]


@pytest.mark.parametrize(
    "expected", ["1,200", 1200.0, "So 3 * 400.\n#### 1200", "3 * 400\nA: 1200"]
)
def test_worked_solutions_agree_on_their_last_number_unless_it_is_the_expected(expected):
    rows = [{"id": said, "input": said, "expected": expected} for said in ("1200", "900")]
    dataset = eb.create_dataset("worked", rows)
    for task in (lambda input: f"2 steps give {input}", lambda input: f"It is ${input}.00."):
        run(dataset, task, [correct])
    assert [(e.example_id, e.suggested) for e in eb.audit(dataset).suspects] == [("900", "900")]


@pytest.mark.parametrize(
    "texts",
    [
        ("Straße", "STRASSE"),
        ("café", "cafe\u0301"),
        ("ＡＢＣ　１２", "abc 12"),
        ("¿Qué?", "«qué»"),
        ("it's −5", "It’s -5."),
        ("1, 2", "1 2"),
        ("co\u00adop\u200b", "co-op"),
    ],
)
def test_these_are_one_input(texts):
    assert plain(texts[0]) == plain(texts[1])


@pytest.mark.parametrize(
    "texts",
    [
        ("5", "-5", "+5", ".5", "5%"),
        ("15", "1.5", "1,5", "1 5", "1/5", "1-5", "1:5", "1*5", "1⁵"),
        ("5 - 3", "5 3", "5 + 3"),
        ("x - y", "xy", "-xy", "10 - x", "10x", "5", "5!", "a = b", "a != b"),
        (
            "f(x)",
            "f'(x)",
            "f''(x)",
            "(a + b) * c",
            "a + b * c",
            "a + (b * c)",
            "a(b - c)",
            "ab - c",
        ),
        ("(1+2)*3", "1+(2*3)"),
        ("कल", "काल", "किल"),
        ("C", "C#", "C++"),
        ("?", "!", "😀", "😡"),
    ],
)
def test_these_are_different_inputs(texts):
    assert len(set(map(plain, texts))) == len(texts)


@pytest.mark.slow
def test_suspects_in_mmlu_are_often_flawed():
    measure = runpy.run_path(ROOT / "benchmarks" / "health.py")["mmlu"]
    assert measure(public_data("mmlu-redux/questions.jsonl")) >= 0.28
