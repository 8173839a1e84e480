"""The ready-made evaluators on answers as models and people write them."""

import re
import threading
import unicodedata
import warnings

import pandas as pd
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from support import only_run, run

import evalbook as eb
from evalbook import evaluators as ev
from evalbook.evaluators.patterns import search

SPLIT_ACCENT = unicodedata.normalize("NFD", "café")

SAME_NUMBER = [
    *[(f"It fell to {dash}7.", -7) for dash in "-−–‐‑‒﹣－"],
    *[
        (each, -7)
        for each in ("答案是-7。", "答えは－７です", "답은-7", "คำตอบคือ-7", "负7", "−\u200e٧")
    ],
    *[(each, -7) for each in ("negative 7", "x = - 7", "− 7", r"x\approx-7", "-R$ 7", r"-\$7")],
    *[(each, -7) for each in (r"\boxed{- 7}", "{-}7", "$-$7", "**-7**", r"\boxed{x = -7}")],
    *[(each, 7) for each in ("5–7", "3月-7月", "B-7", "ב-7", "the answer—7", "- 7", "10 − 7")],
    *[(each, 7) for each in ("10 minus 7", "costs 5$ - 7$", "7 for x_1", "答案是7。", "७", "(7)")],
    *[
        (each, 7.5)
        for each in ("7,5 Euro", "7,50 €", "7{,}5", "٧٫٥", "７．５", "7½", "7 1/2", "7 ½")
    ],
    *[
        (f"12{mark}500", 12500)
        for mark in (" ", "\xa0", "\u202f", "\u2009", "'", "’", r"\,", r",\!")
    ],
    *[(each, 1234567.5) for each in ("1.234.567,5", "1 234 567,5", "12,34,567.5", "1'234'567.5")],
    *[(each, 1500000) for each in ("1.5 million", "1,5 Millionen", "150万", "15 lakh", "1,5e6")],
    ("-½", -0.5),
    ("0,125", 0.125),
    ("1.234.567", 1234567),
    ("１，２５０", 1250),
    ("有3，250", 250),
    ("1億2千3百万", 123_000_000),
    ("3万5000", 35000),
    ("5千克", 5),
    ("1,250", "1250"),
    ("3.142", 3.142),
    ("in total (1,250)", 1250),
    ("at 3:30", "3:30"),
    (r"$\boxed{18}$ after 3 days", 18),
    (r"\boxed{3}, no, \boxed{18}", r"So \boxed{18} in 2 steps"),
    (r"In \boxed{} as asked: 18", 18),
    *[(rf"\boxed{{{each}}} in 2", 18) for each in (r"\text{18}", r"\$18.00", r"18\%", r"18^\circ")],
    *[(rf"\boxed{{18{each}}}", 18) for each in (r"\text{ cm}^2", " m", r"\text{ in 3 days}")],
    (r"\boxed{\mathbf{18}}", 18),
    (r"\boxed{1.5 \text{ million}}", 1500000),
    ("The area is 6π.", r"6\pi"),
    (r"\boxed{6 \cdot \pi}", r"6\pi"),
    (r"It is $\pi$.", r"\pi"),
    ("After step 3, 2√3.", r"2\sqrt{3}"),
    (r"\boxed{\left( 1, \frac{1}{2} \right)}", "(1,0.5)"),
    ("The point is (1,8).", "(1, 8)"),
    ("So it's y = 2x + 1.", "2x+1"),
    ("The roots are 3, 8.", "3, 8"),
    (r"\boxed{3 \text{ and } 8}", "3, 8"),
]
DIFFERENT_NUMBERS = [
    ("答案是-7。", 7),
    ("7,5", "9,5"),
    ("7,5", 5),
    ("12 500", "3 500"),
    ("12\u202f500", 500),
    ("1.5 million", "1.5 billion"),
    ("3:30", "4:30"),
    ("1.2.3", "4.2.3"),
    ("±7", 7),
    (1.25, 1250),
    ("1250", 1.25),
    (r"\boxed{6}", r"6\pi"),
    ("The area is 6π", 6),
    (r"\boxed{6x}", 6),
    (r"\boxed{5!}", 5),
    (r"\boxed{2^n}", 2),
    (r"\boxed{\log 2}", 2),
    (r"\boxed{x < 3}", 3),
    (r"\boxed{B} of 4", 4),
    (r"0.\overline{3}", 3),
    (r"\boxed{(1, 8)}", "(3, 8)"),
    ("It is (1, 8).", 8),
    ("(1, 8]", "(1, 8)"),
    ("1, 8", "3, 8"),
    ("1 + 3i", "2 + 3i"),
    (r"1+\sqrt{2}", r"\sqrt{2}"),
    (r"\boxed{x=1, y=8}", 8),
    (r"\boxed{17} is not 18", 18),
]


def score(evaluator, output, expected):
    return evaluator(output=output, expected=expected).score


@pytest.mark.parametrize(("output", "expected"), SAME_NUMBER)
def test_a_number_matches_however_it_is_written(output, expected):
    assert score(ev.numeric_match(), output, expected) == 1
    assert score(ev.numeric_match(), output, 41) == 0


@pytest.mark.parametrize(("output", "expected"), DIFFERENT_NUMBERS)
def test_different_answers_do_not_match(output, expected):
    assert score(ev.numeric_match(), output, expected) == 0


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Das kostet 1.250 Euro.", 1250),
        ("1,250", 1.25),
        (1250, "1.250"),
        ("2,5 mal 0,5 ist 1,250", 1250),
        ("In week 2 500 came.", 500),
        ("1.5 million", 1.5),
        ("5k", 5000),
        ("It is —7", 7),
        ("It is —7", -7),
        ("(7,5)", 7.5),
    ],
)
def test_an_ambiguous_number_is_an_error(output, expected):
    with pytest.raises(eb.DataError, match="is ambiguous: it may be"):
        score(ev.numeric_match(), output, expected)


def test_the_tolerance_holds_for_each_part_of_a_list():
    assert [score(ev.numeric_match(0.1), each, "(1, 8)") for each in ("(1.1, 8)", "(2, 8)")] == [
        1,
        0,
    ]


PIECES = [*"0129,.-/^(){}[] =:π√万½e", "000", r"\frac", r"\boxed{", r"\text{", "million"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_matches_itself_or_has_no_number(text):
    try:
        assert ev.numeric_match()(output=rf"{text} \boxed{{{text}}}", expected=text).explanation
        assert score(ev.numeric_match(), rf"\boxed{{1{text}}}", rf"\boxed{{1{text}}}") == 1
    except eb.DataError as error:
        assert "no number" in str(error) or "ambiguous" in str(error)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("北京。", "北京"),
        ("«Paris»", "“Paris”"),
        ("l’eau", "l'eau"),
        (SPLIT_ACCENT, "CAFÉ"),
        ("STRASSE", "straße"),
        ("İstanbul", "istanbul"),
        ("well-known", "well known"),
        ("ＡＢＣ１", "abc1"),
        ("1,000", "1000"),
        ("−7", "-7"),
        ("5kg", "5\xa0kg"),
        ("(A)", "a."),
        ("A cat", "the cat"),
        ("vitamin a deficiency", "Vitamin A deficiency"),
        ("नमस्ते।", "नमस्ते"),
    ],
)
def test_token_f1_keeps_equal_answers_equal(output, expected):
    assert score(ev.token_f1(), output, expected) == 1


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        *[(each, "A") for each in ("", None, "the", "?", "A-", "A+")],
        ("", "?"),
        ("3.5", "35"),
        ("-7", "7"),
        ("1/2", "12"),
        ("10²", "102"),
        ("C++", "C#"),
        ("C++", "C"),
        ("$5", "€5"),
        ("x < 3", "x > 3"),
        ("👍", "👎"),
        ("vitamin", "vitamin A"),
        ("hepatitis virus", "hepatitis A virus"),
        ("or B", "A or B"),
        ("año", "ano"),
        ("काम", "कम"),
    ],
)
def test_token_f1_keeps_different_answers_apart(output, expected):
    assert score(ev.token_f1(), output, expected) < 1


def test_token_f1_counts_the_characters_of_a_script_without_spaces():
    assert score(ev.token_f1(), "北京市", "北京") == pytest.approx(0.8)


def test_squads_own_rule_is_an_option():
    cases = [("", "A"), ("3.5", "35"), ("北京。", "北京"), ("well-known", "well known")]
    assert [score(ev.token_f1(squad=True), *case) for case in cases] == [1, 1, 0, 0]


def test_contains_finds_only_whole_numbers():
    found = ["40.", "(40)", "$40.00", "30-40", "有40个", "40kg", "20,40,60", "４０"]
    lacking = ["140", "400", "40.5", "0.40", "-40", "40,000", "40,5", "40\u202f000"]
    for wanted in (40, "40", 40.0):
        assert [score(ev.contains(), each, wanted) for each in found] == [1] * len(found)
        assert [score(ev.contains(), each, wanted) for each in lacking] == [0] * len(lacking)
    assert score(ev.contains(), "It takes 15 days.", "5 days") == 0
    assert score(ev.contains(), "It costs 1,250.", 1250) == 1
    with pytest.raises(eb.DataError, match="ambiguous"):
        score(ev.contains(), "100 200 300", 200)


def test_contains_ignores_typography():
    cases = [("It’s “on”", 'It\'s "on"'), ("New\xa0York", "New York"), ("It is True.", True)]
    assert [score(ev.contains(), *case) for case in cases] == [1, 1, 1]
    assert score(ev.contains(), SPLIT_ACCENT, "cafe") == 0


@pytest.mark.parametrize(
    "factory", [ev.exact_match, ev.contains, ev.edit_similarity, ev.json_match]
)
def test_an_accent_is_the_same_in_one_character_or_two(factory):
    assert score(factory(), SPLIT_ACCENT, "café") == 1


def test_exact_match_reads_a_csvs_bools_and_numbers():
    same = [
        (True, "True"),
        (False, "FALSE"),
        ("TRUE", True),
        (2.5, "2.50"),
        (4.0, "4"),
        ([1], "[1]"),
    ]
    assert [score(ev.exact_match(), *case) for case in same] == [1] * len(same)
    different = [(True, "FALSE"), (True, "1"), (1, "True"), (7, "007"), (4, " 4"), ("TRUE", "True")]
    assert [score(ev.exact_match(), *case) for case in different] == [0] * len(different)


def test_classification_reads_a_csvs_bools_and_numbers():
    def classes(outputs, expected):
        result = ev.classification()(outputs=outputs, expected=expected)
        return result.score, list(result.metadata["classes"])

    assert classes([True, False, None, True], ["True", "FALSE", "TRUE", "False"]) == (
        0.5,
        ["false", "true"],
    )
    assert classes([1, 2], ["1.0", "2"]) == (1, ["1", "2"])
    assert classes(["True", SPLIT_ACCENT], ["True", "café"]) == (1, ["True", "café"])


CALLS = [
    [{"name": "lamp", "arguments": {"room": "hall", "look": {"hue": 3}}}],
    [{"name": "lamp", "arguments": {"look": {"level": 2}}}, {"name": "clock", "arguments": {}}],
    [{"name": "timer", "arguments": {"minutes": 5}}],
]


@pytest.mark.parametrize("source", ["parquet", "polars"])
def test_tool_calls_from_a_frame_expect_no_other_rows_arguments(source, tmp_path):
    rows = [{"input": n, "expected": calls} for n, calls in enumerate(CALLS)]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "calls.parquet")
    dataset = path if source == "parquet" else pl.read_parquet(path)
    experiment = run(dataset, lambda n: CALLS[n], [ev.tool_calls()])
    assert [each.result.score for each in experiment.evaluation_runs] == [1, 1, 1]


def test_an_expected_null_argument_allows_no_value():
    def call(**arguments):
        return {"name": "lamp", "arguments": arguments}

    assert score(ev.tool_calls(), [call(room="hall")], [call(room=None)]) == 0
    assert score(ev.tool_calls(), [call(room=None)], [call()]) == 0
    assert score(ev.tool_calls(), [call(), call(room=None)], [call(room=None), call()]) == 1


def call_tools(attributes):
    for name in ("lookup", "refund"):
        trace.get_tracer("agent").start_span(name, attributes=attributes(name)).end()


@pytest.mark.parametrize(
    "attributes",
    [
        lambda name: {"openinference.span.kind": "TOOL"},
        lambda name: {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name},
        lambda name: {"llm.output_messages.0.message.tool_calls.0.tool_call.function.name": name},
    ],
)
def test_an_agent_that_answers_in_words_does_not_hide_its_calls(attributes):
    def agent(input):
        call_tools(attributes)
        return "Refunded."

    examples = [{"input": 0, "expected": []}, {"input": 1, "expected": [{"name": "lookup"}]}]
    none, some = run(examples, agent, [ev.tool_calls()]).evaluation_runs
    assert none.result.score == 0 and "lookup, refund" in none.result.explanation
    assert "the trace shows lookup, refund" in some.error


def test_the_calls_of_a_failed_attempt_do_not_count_and_spans_are_no_output():
    attempts = []

    def agent(input):
        attempts.append(input)
        if len(attempts) == 1:
            call_tools(lambda name: {"openinference.span.kind": "TOOL"})
            raise RuntimeError("try again")
        return "No tool is needed."

    spans = []
    evaluators = {"tools": ev.tool_calls(), "spans": lambda trace: spans.extend(trace)}
    experiment = run([{"input": 0, "expected": []}], agent, evaluators, retries=1)
    assert only_run(experiment).evaluations["tools"].result.score == 1
    with pytest.raises(eb.DataError, match="holds spans"):
        ev.tool_calls()(output=spans, expected=[])


@pytest.mark.slow
def test_a_catastrophic_pattern_times_out_and_its_thread_ends():
    before = set(threading.enumerate())
    examples = [{"input": "a" * 80 + "!"}, {"input": "aa"}]
    experiment = run(examples, str.lower, [ev.regex(r"^(a|aa)+$")], timeout=0.3)
    slow, quick = experiment.evaluation_runs
    assert "timed out after 0.3 s" in slow.error and quick.result.score == 1
    for thread in set(threading.enumerate()) - before:
        if thread.name == "evalbook-worker":
            thread.join(120)
            assert not thread.is_alive()


SYNTAX = [
    *[
        r"a",
        r"b",
        r"i",
        r"I",
        r"ß",
        r"é",
        r".",
        r"^",
        r"$",
        r"|",
        r"*",
        r"+",
        r"?",
        r"*?",
        r"++",
        r"{2}",
        r"{e}",
        r"{,2}",
        r"#",
        r"\w",
        r"\W",
        r"\s",
        r"\S",
        r"\d",
        r"\b",
        r"\B",
        r"\A",
        r"\Z",
        r"\1",
    ]
]
SYNTAX += [
    *[
        r"[^a]",
        r"[^\W\d]",
        r"[\Wa]",
        r"[a-z]",
        r"[[:alpha:]]",
        r"[a&&b]",
        r"(a)",
        r"(b|)",
        r"(?=a)",
        r"(?<!b)",
        r"(?!)",
        r"(?>a*)",
    ]
]
SYNTAX += [r"(?i:a)", r"(?-i:a)", r"(?a:\w)", r"(?(1)a|b)", r"(?s:.)", " "]


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(SYNTAX), max_size=5).map("".join),
    st.sets(st.sampled_from([re.I, re.M, re.S, re.X, re.A])).map(sum),
    st.lists(st.text("abAiIıİßséÉा²٣_ \n\x1c{e}:]&", max_size=6), min_size=5),
)
def test_a_pattern_means_what_it_does_to_re(pattern, flags, texts):
    with warnings.catch_warnings(action="ignore"):
        try:
            compiled = re.compile(pattern, flags)
        except re.error:
            assume(False)
        for text in texts:
            found = compiled.search(text)
            assert search(compiled, text) == (found and found[0])
