"""`multiple_choice` on replies as models write them."""

import json

import pytest
from support import public_data, run

import evalbook as eb
from evalbook import evaluators as ev

GEAR = ["safety goggles", "breathing mask", "A lead apron", "gloves, thick"]
REVIEW = "A. Goggles guard the eyes.\nB. A mask filters air.\nC. An apron stops rays.\n"


def chosen(reply, choices=None, letters="ABCDI"):
    evaluator = ev.multiple_choice(choices)
    letters = letters[: len(choices or letters)]
    return "".join(each for each in letters if evaluator(output=reply, expected=each).score)


@pytest.mark.parametrize(
    "reply",
    [
        *("B", "b", " B.\n", "(B)", "[b]", "**B**", "B)", "Option B", "Ｂ", "$B$", "`B`"),
        *("ANSWER: B", "answer: b", "**Answer:** B", "Answer: **(B)** A mask", "Answer:\n\nB"),
        *("The answer is B.", "The correct option is (b).", "The best answer would be option B."),
        *(r"$\boxed{\text{B}}$", "<answer>B</answer> A is close.", '{"answer": "B", "next": "A"}'),
        *("答案是B。", "答案：B", "故选B", "正解はBです", "Die Antwort ist B.", "Ответ: B"),
        *("B. A mask filters air.", "B: a mask", "B\n\nA is wrong.", "B, since A guards the eyes"),
        *("I think it's B, as I said.", "I'd go with B here.", "So it must be B.", "B is correct."),
        "A mask filters air, so B is the correct answer.",
        "The answer is A. Wait, that guards the eyes. The answer is B.",
        "The answer is B. The answer is not C.",
        "The answer is B, and A is wrong.",
        "The answer is B. A common wrong answer is C.",
        "Answer: B\nI hope that this answer is a help.",
        "<think>The answer is A.</think>B",
        "The answer is A.</think>\n\nB",
        "## Final Answer\nB",
        "Answer - B",
        "Thus, **B. A mask** is the correct answer.",
        "The most appropriate option is B. It fits.",
        "The answer is B. If it were about eyes, the answer would be A.",
        f"{REVIEW}\nAnswer: B",
        f"{REVIEW}\n**B**",
        f"B\n\n{REVIEW}",
        f"The answer is B.\r\n\r\n{REVIEW}",
        f"{REVIEW}\nThe correct answer is:\n\n**B. A mask**",
    ],
)
def test_the_letter_that_a_reply_settles_on(reply):
    assert chosen(reply) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        *(None, "", "I cannot tell.", "A mask would help.", "It is rich in vitamin C."),
        *("Answer: A or B", "The answer is (A) and (C).", "ANSWER: A, B", "A/B", "A\nB\nC\nD"),
        *("The answer is not B.", "Answer: I don't know", "The answer is a mask.", "Is it B?"),
        *(
            "The answer is B-cells.",
            "Answer: C++",
            "B. is incorrect",
            "Neither A nor B is correct.",
        ),
        *(REVIEW, f"Answer:\n{REVIEW}", "<think>The answer is B", "Answer: None of these"),
        "The answer is B. On second thoughts the answer is either A or C.",
    ],
)
def test_a_reply_that_settles_on_none_scores_0(reply):
    assert chosen(reply) == ""


@pytest.mark.parametrize(
    ("reply", "choices", "letter"),
    [
        ("Breathing mask.", GEAR, "B"),
        ("Goggles guard the eyes. So the gear to use is a breathing mask.", GEAR, "B"),
        ("Answer: A lead apron", GEAR, "C"),
        ("The answer is gloves, thick, since they grip.", GEAR, "D"),
        ("It is not a breathing mask.", GEAR, ""),
        ("Answer: E", GEAR, ""),
        ("Yes, there is no doubt.", ["yes", "no", "maybe"], "A"),
        ("No doubt it works.", ["yes", "no", "maybe"], ""),
        ("The answer is 1.5.", ["1", "15", "1.5"], "C"),
        ("I and II", ["I only", "I and II"], "B"),
        ("A", ["B", "A", "AB"], "A"),
        ("答案是北京。", ["上海", "北京"], "B"),
        ("Answer: C", "ABCD", "C"),
        ("Answer: C", ["A", "B", "C"], "C"),
    ],
)
def test_an_option_is_also_read_by_its_text(reply, choices, letter):
    assert chosen(reply, choices) == letter


@pytest.mark.parametrize(
    "example",
    [
        {"input": {"question": "?", "choices": GEAR}},
        {"input": "?", "metadata": {"options": str(GEAR)}},
        {"input": dict(zip("ABCD", GEAR, strict=True))},
        {"input": {"choices": {"text": GEAR, "label": [*"ABCD"]}}},
        {"input": {"choices": ["(A) safety goggles", "(B) breathing mask"]}},
    ],
)
@pytest.mark.parametrize("expected", ["B", "(b)", "breathing mask", "B. breathing mask"])
def test_an_examples_own_options_are_found(example, expected):
    evaluator = ev.multiple_choice()
    scores = [evaluator(output=each, expected=expected, **example).score for each in GEAR[:2]]
    assert scores == [0, 1]


def test_what_names_no_option_is_an_error():
    for expected, message in {1: "from 0 or from 1", "Paris": "not one option"}.items():
        with pytest.raises(eb.DataError, match=message):
            ev.multiple_choice()(output="B", expected=expected)
    with pytest.raises(eb.DataError, match="no 'endings'"):
        ev.multiple_choice("endings")(output="B", expected="B", input={"ending": GEAR})
    with pytest.raises(eb.UsageError, match="2 to 26 texts"):
        ev.multiple_choice(["only"])


def test_it_runs_in_an_experiment_with_a_named_field():
    examples = [{"input": {"gear": GEAR, "reply": each}, "expected": "B"} for each in GEAR]
    found = run(examples, lambda input: input["reply"], [ev.multiple_choice("gear")])
    assert found.summary().metrics["multiple_choice"].mean == 0.25


@pytest.mark.parametrize("name", ["arc_qwen", "arc_sonnet", "pubmedqa_gpt4o_mini"])
def test_it_agrees_with_inspect_on_its_public_logs(name):
    path = public_data(f"inspect-logs/data_{name}.json")
    for each in eb.import_experiment(path, [ev.multiple_choice()], progress=False).runs.values():
        scores = {name: found.result.score for name, found in each.evaluations.items()}
        assert scores["multiple_choice"] == scores["choice"]


@pytest.mark.slow
def test_it_agrees_with_ten_models_letters_on_mmlu():
    evaluator = ev.multiple_choice()
    for row in map(json.loads, public_data("mmlu-redux/questions.jsonl").read_text().splitlines()):
        for letter in set(row["answers"].values()):
            found = evaluator(output=letter, expected=row["expected"])
            assert found.score == (letter == row["expected"])
