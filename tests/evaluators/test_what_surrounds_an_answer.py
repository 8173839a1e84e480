"""Reasoning, Markdown, marks and tables' cells do not change what an answer scores."""

import base64
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import run

import evalbook as eb
from evalbook import evaluators as ev

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256))).decode()


def score(evaluator, output, expected):
    return evaluator(output=output, expected=expected).score


def shown_to_judge(output, input="?"):
    shown = []

    def ask(messages):
        shown.append(messages[-1]["content"])
        return '{"explanation": "", "verdict": "1"}'

    ev.llm_judge("{input} {output}", model="m", llm=ask, scale=(0, 1))(output=output, input=input)
    return shown[0]


@pytest.mark.parametrize(
    ("output", "found"),
    [("ANSWER: D", 0), ("An ox", 0), ("DNA", 0), ("A1", 0), ("(A)", 1), ("答案是A", 1), ("A.", 1)],
)
def test_a_lone_letter_is_found_only_as_a_word(output, found):
    assert score(ev.contains(), output, "A") == found


@pytest.mark.parametrize(
    "reply",
    [
        "**Answer: 41**\n\nCheck: 41 - 17 = 24",
        "**Answer:** She has 41 apples.\n\nCheck: 41 - 17 = 24",
        "17 + 24 is 41.\nAnswer: She has 41 apples.\nIt took 2 steps.",
        "Final Answer: **41** (that is 17 + 24)",
        "### Final Answer\n$41\n\nWe used 2 steps.",
        "The answer is 41, since 17 and 24 make it.",
        "The answer is 17 + 24 = 41. That took 1 step.",
        "The answer is 12. No, the answer is 41. So 12 was wrong.",
        "The answer is 41 apples in 3 days.",
        "The answer is 41. The answer is not 12.",
        r"<answer>41</answer> not \boxed{12}",
        '{"answer": 41, "confidence": 0.9}',
        "#### 41\nThat took 3 steps.",
        "答案是41。共3步。",
        "Die Antwort lautet 41. Das sind 2 Schritte.",
        "#### 1. Add\n17 + 24\n#### 2 Result\nIt makes 41",
        "Answer: She has 17 apples. She buys 24. Now she has 41.",
        "Answer: 20 - 3 = 17 are left.\n17 + 24 = 41",
        "Answer:\n1. Take 17\n2. Add 24, for 41",
        "Given 17, this is how to get the answer:\nFirst find the 24 others.\nThat makes 41.",
        "She has **41** apples after 3 days.",
        "**Step 2** gives 41",
        "**17** + 24 = 41",
        *("__41__", "_41_", "`41`", "41 ~~12~~", "41[^1]", "41 [2].", "[41](https://a.test/7)"),
        r"<think>It could be \boxed{12}.</think>It is 41.",
    ],
)
def test_the_number_that_is_the_answer(reply):
    assert [score(ev.numeric_match(), reply, each) for each in (41, 12)] == [1, 0]


def test_markdown_does_not_part_a_number_or_eat_a_power():
    assert score(ev.numeric_match(), "**1.5** million", 1_500_000) == 1
    assert score(ev.numeric_match(), "3**2 or rather 2**3", 8) == 1
    assert score(ev.numeric_match(), "Answer: (1, 8)\nIt took 3 steps.", "(1, 8)") == 1


def test_a_statement_with_two_numbers_does_not_fail_the_second():
    with pytest.raises(eb.DataError, match="ambiguous"):
        score(ev.numeric_match(), "Answer: 3 boxes cost $41.", 41)


@pytest.mark.parametrize(
    "reasoning",
    [
        "<think>{}</think>\n\n",
        "{}\n</think>\n",
        "<thinking>{0}</thinking><reasoning>{0}</reasoning>",
        "[THINK]{}[/THINK]",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_reasoning_is_never_the_answer(reasoning):
    right, wrong = reasoning.format("Is it 12?") + "41", reasoning.format("Is it 41?") + "12"
    factories = ev.exact_match, ev.contains, ev.token_f1, ev.edit_similarity, ev.json_match
    for factory in (*factories, ev.numeric_match):
        assert (score(factory(), right, "41"), score(factory(), wrong, "41")) == (1, 0)
    for evaluator in (ev.regex("41"), ev.json_schema({"type": "integer", "minimum": 41})):
        assert (evaluator(output=right).score, evaluator(output=wrong).score) == (1, 0)
    assert ev.classification()(outputs=[right], expected=["41"]).score == 1
    assert shown_to_judge(right) == "? 41"


def test_reasoning_that_was_cut_off_is_no_answer_and_a_tag_that_is_talked_about_is_text():
    assert score(ev.numeric_match(), "<think>Perhaps 41", 41) == 0
    for text in ("Paris. Close it with `</think>`.", "Paris has no <think> tag."):
        assert score(ev.contains(), text, "Paris") == 1
    assert score(ev.json_match(), '{"a": "</think>"}', {"a": "</think>"}) == 1
    assert ev.regex("(?s)^<think>.*</think>")(output="<think>a</think>b").score == 1


def test_a_judge_is_not_shown_blocks_of_reasoning():
    blocks = [{"type": "thinking", "thinking": "SECRET"}, {"type": "text", "text": "Paris"}]
    shown = shown_to_judge({"role": "assistant", "content": blocks, "reasoning_content": "SECRET"})
    assert "Paris" in shown and "SECRET" not in shown


@pytest.mark.parametrize("write", [json.dumps, list, np.array, lambda x: list(np.array(x))])
def test_a_list_in_a_csv_cell_is_a_list(write):
    answers = ["l'Île", "Paris"]
    pd.DataFrame({"input": ["?"], "expected": [write(answers)]}).to_csv("a.csv", index=False)
    (example,) = eb.create_dataset("a", "a.csv")
    cell = example.output
    assert score(ev.token_f1(), "Paris", cell) == 1
    assert score(ev.exact_match(), answers, cell) == score(ev.json_match(), answers, cell) == 1
    assert ev.retrieval(2)(answers, cell)[0].score == 1
    for factory in (ev.exact_match, ev.contains, ev.edit_similarity, ev.numeric_match):
        with pytest.raises(eb.DataError, match="list"):
            score(factory(), "Paris", cell)


def test_a_cell_with_one_answer_or_with_code_is_read_as_that():
    assert score(ev.contains(), "It is Paris.", "['Paris']") == 1
    assert score(ev.contains(), "It prints ['a', 'b'].", "['a', 'b']") == 1
    assert score(ev.token_f1(), "[citation needed]", "[citation needed]") == 1
    with pytest.raises(eb.DataError, match="NumPy left out"):
        ev.retrieval()(["1"], str(np.arange(2000)))


def test_a_workbooks_cell_matches_what_it_shows():
    cells = {
        "25%": 0.25,
        "7%": 0.07,
        "0.3": 0.3000000000000001,
        "9:30": pd.Timestamp("9:30").time(),
    }
    book = openpyxl.Workbook()
    for row in [("input", "expected"), *cells.items()]:
        book.active.append(row)
    book.save("a.xlsx")
    evaluators = [ev.numeric_match(), ev.contains(), ev.token_f1()]
    metrics = run("a.xlsx", lambda input: input, evaluators).summary().metrics
    assert {(each.mean, each.scored) for each in metrics.values()} == {(1, 4)}
    assert score(ev.exact_match(), "25%", 0.25) == score(ev.numeric_match(), "25%", 25) == 1
    assert score(ev.numeric_match(), "26%", 0.25) == 0
    for output, expected in (("100%", 1), ("0.25", "25%")):
        with pytest.raises(eb.DataError, match="ambiguous"):
            score(ev.numeric_match(), output, expected)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {
            "inline_data": {
                "mime_type": "image/png",
                "data": PNG.replace("/", "_").replace("+", "-"),
            }
        },
        {"inlineData": {"mimeType": "image/png", "data": PNG}},
        {"type": "image", "base64": PNG, "mime_type": "image/png"},
        {"role": "user", "images": [PNG]},
    ],
)
@pytest.mark.parametrize("write", [list, json.dumps])
def test_an_image_in_any_providers_block_reaches_a_judge_as_an_image(block, write):
    before, image, after = shown_to_judge("A dot", write([block]))
    assert image["image_url"]["url"] == f"data:image/png;base64,{PNG}"
    assert PNG[:20] not in before["text"] + after["text"]


def test_a_block_that_a_judge_cannot_be_shown_is_an_error():
    for kind, data in (("video/mp4", PNG), ("image/png", "iVBOR...")):
        with pytest.raises(eb.DataError, match=r"cannot be shown|not a whole file"):
            shown_to_judge("A dot", {"inline_data": {"mime_type": kind, "data": data}, "n": 1})


@pytest.mark.parametrize(
    ("passages", "share"),
    [
        *((each, 0) for each in (" \n", [""], [[], None], "['']", "\n---\n", "nan", {"a": ""})),
        ([{"id": "d1", "score": 0.4, "text": " ", "source": "a.pdf"}], 0),
        ([{"id": "d1", "text": "九時"}], 1),
        (["", {"opens": 9}], 1),
    ],
)
def test_nothing_is_faithful_to_passages_that_say_nothing(passages, share):
    reply = json.dumps({"claims": [{"claim": "It opens at nine.", "verdict": "supported"}]})
    judge = ev.faithfulness(model="m", llm=lambda messages: reply, context_key="passages")
    assert judge(output={"answer": "At nine.", "passages": passages}).score == share
