import json
import re

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import completion, only_run, public_data, run

import evalbook as eb
from evalbook import evaluators as ev

COMPARING = [
    ev.exact_match,
    ev.contains,
    ev.numeric_match,
    ev.token_f1,
    ev.edit_similarity,
    ev.json_match,
]


def score(evaluator, output, expected):
    return evaluator(output=output, expected=expected).score


def test_each_is_named_bounded_explained_and_picks_its_fields_after_pickling():
    keys = {"output_key": "said", "expected_key": "wanted"}
    evaluators = [factory(**keys) for factory in COMPARING]
    evaluators += [ev.regex("^42$", output_key="said")]
    evaluators += [ev.json_schema({"type": "integer"}, output_key="said")]
    evaluators += [ev.tool_calls(output_key="calls", expected_key="calls", name="tools")]
    evaluators = cloudpickle.loads(cloudpickle.dumps(evaluators))
    examples = [{"input": 1, "expected": {"wanted": "42", "calls": [{"name": "add"}]}}]
    experiment = run(examples, lambda input: {"said": "42", "calls": [{"name": "add"}]}, evaluators)
    found = only_run(experiment).evaluations
    names = [factory.__name__ for factory in COMPARING] + ["regex", "json_schema", "tools"]
    assert {name: each.result.score for name, each in found.items()} == dict.fromkeys(names, 1)
    assert all(each.result.explanation for each in found.values())
    assert {each.bounds for each in evaluators} == {(0, 1)}


def test_a_missing_expected_value_is_an_error_and_not_a_zero():
    evaluators = [factory() for factory in [*COMPARING, ev.tool_calls]]
    experiment = run(
        [{"input": "4"}], str.upper, evaluators, summary_evaluators=ev.classification()
    )
    errors = [each.error for each in experiment.evaluation_runs]
    errors += experiment.summary().total_errors.values()
    assert len(errors) == 8 and all("no expected value" in error for error in errors)


@pytest.mark.parametrize(
    ("evaluator", "output", "expected", "message"),
    [
        (ev.contains(), {"a": "x", "b": "y"}, "x", "output_key=: 'a', 'b'"),
        (ev.contains(), "x", {"a": "x", "b": "y"}, "expected_key="),
        (ev.contains(), "x", ["x", "y"], "is a list"),
        (ev.contains(), "x", "", "blank"),
        (ev.exact_match(), "x", {"answer": None}, "no expected value"),
        (ev.exact_match(output_key="anser"), {"answer": 1}, 1, "Did you mean 'answer'"),
        (ev.exact_match(expected_key="answer"), 1, 1, "not a dict"),
        (ev.token_f1(), "x", [], "no expected value"),
        (ev.numeric_match(), "4", "four", "no number"),
        (ev.tool_calls(), [], "call the weather", "No tool call can be read"),
        (ev.tool_calls(), {"calls": []}, [], "output_key="),
        (ev.tool_calls(), [], [{"name": "a", "parameters": {"x": 1}}], "expected_key="),
    ],
)
def test_values_that_cannot_be_compared_are_errors(evaluator, output, expected, message):
    with pytest.raises(eb.DataError, match=message):
        evaluator(output=output, expected=expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ev.regex("("), "not a regular expression"),
        (lambda: ev.regex(b"a"), "must be text"),
        (lambda: ev.numeric_match(-1), "from 0 up"),
        (lambda: ev.numeric_match("1"), "from 0 up"),
        (lambda: ev.contains(output_key=["a"]), "one field"),
        (lambda: ev.json_schema({"type": "text"}), r"invalid at \$.type"),
        (lambda: ev.json_schema("{}"), "must be a dict"),
        (lambda: ev.json_schema({"items": {"$ref": "#/$defs/gone"}}), "not in it"),
        (lambda: run([{"input": 1}], abs, [ev.exact_match]), r"exact_match\(\)"),
        (lambda: run([{"input": 1}], abs, [ev.classification()]), "'outputs'"),
    ],
)
def test_a_wrong_setting_is_refused(make, message):
    with pytest.raises(eb.UsageError, match=message):
        make()


def test_exact_match():
    cases = [("4", 4), (4, 4.0), (True, "true"), ({"a": 1}, 1), (0, 0), ("", ""), ([1], [1])]
    assert [score(ev.exact_match(), *case) for case in cases] == [1] * len(cases)
    cases = [("a", "A"), ("a ", "a"), (True, 1), (None, ""), (None, "null"), ("a", ["a"])]
    assert [score(ev.exact_match(), *case) for case in cases] == [0] * len(cases)
    assert score(ev.exact_match(ignore_case=True), ["STRASSE"], ["straße"]) == 1
    assert "case or whitespace" in ev.exact_match()(output="A ", expected="a").explanation


def test_contains_and_regex():
    assert [score(ev.contains(), each, "ul") for each in ("full", "FULL", None)] == [1, 0, 0]
    pattern = ev.regex(re.compile(r"b\d", re.IGNORECASE))
    assert [pattern(output=each).score for each in ("a B2", "b", None)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 apples cost $1,234.50.", 1234.5),
        ("a loss of -$5", -5),
        ("a loss of $-5", -5),
        ("it fell to −7 °C", -7),
        ("+8", 8),
        ("pages 3-5", 5),
        ("10 - 3", 3),
        ("x=-2", -2),
        ("1,2,3", 3),
        ("12,3456", 12.3456),
        ("about .5", 0.5),
        ("Done.5", 5),
        ("25%", 25),
        ("1.5e-3 m", 0.0015),
        ("3 eggs", 3),
        ("so 3/4", 0.75),
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"-\dfrac{3}{4}", r"\frac{-3}4"),
        (r"2\tfrac12", 2.5),
        ("10^3", 1000),
        ("2**-2", 0.25),
        ("-2^{10}", -1024),
        ("10³", 1000),
        (r"1.5 \times 10^{-3}", 0.0015),
        ("12 cm^2", 12),
        (r"12 \text{ m}^{3}", 12),
        (r"90^{\circ}", 90),
        ("It is **8**.", 8),
        (r"so \frac{\sqrt{3}}{2}", r"\frac{ \sqrt{3} }{2}"),
        ("on 3/4/2024", 2024),
        (r"\boxed{12{,}000}", 12000),
        ("9007199254740993", 9007199254740993),
        (1e-7, "0.0000001"),
    ],
)
def test_numeric_match_reads_the_last_number(text, number):
    assert score(ev.numeric_match(), text, number) == 1
    assert score(ev.numeric_match(), text, 9007199254740992) == 0


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (r"\frac{1}{2}", r"\frac{3}{2}"),
        (r"\frac{\pi}{2}", 2),
        (r"\frac{1}{0}", 0),
        (r"2\sqrt{3}", r"5\sqrt{3}"),
        ("10^3", 3),
        ("4^{1/2}", "9^{1/2}"),
        ("(1/2)^3", "(1/4)^3"),
        ("1/2^3", 3),
        ("0^-1", 1),
        ("9^999999999", 999999999),
    ],
)
def test_numeric_match_takes_no_part_for_the_whole(output, expected):
    assert score(ev.numeric_match(), output, expected) == 0


def test_numeric_match_has_an_exact_tolerance():
    outputs = ("1.1", "0.9", "1.11", "-1", "none", "9" * 5000)
    assert [score(ev.numeric_match(0.1), each, 1) for each in outputs] == [1, 1, 0, 0, 0, 0]


@pytest.mark.slow
def test_numeric_match_agrees_with_gsm8ks_authors():
    lines = public_data("gsm8k/example_model_solutions.jsonl").read_text().splitlines()
    match = ev.numeric_match()
    agreed = [
        score(match, system["solution"], row["ground_truth"]) == system["is_correct"]
        for row in map(json.loads, lines)
        for system in row.values()
        if isinstance(system, dict)
    ]
    print(f"{sum(agreed)} of {len(agreed)}")
    assert len(agreed) == 5276 and all(agreed)


@pytest.mark.parametrize(
    ("output", "expected", "f1"),
    [
        ("The  U.S. Army!", "us army", 1),
        ("theatre", "atre", 0),
        ("cat cat dog", "cat bird", 0.4),
        ("red fox", ["dog", "a red fox", "fox"], 1),
        ("", "cat", 0),
    ],
)
def test_token_f1(output, expected, f1):
    assert score(ev.token_f1(), output, expected) == pytest.approx(f1)


def test_edit_similarity():
    cases = [("kitten", "sitting"), ("", ""), ("", "ab"), ("é😀", "e😀")]
    found = [score(ev.edit_similarity(), *case) for case in cases]
    assert found == pytest.approx([4 / 7, 1, 0, 0.5])


def test_json_match_names_the_paths_that_differ():
    output = '{"a": {"b": [1.0, true]}, "extra key": 1}'
    result = ev.json_match()(output=output, expected={"a": {"b": [1, 1, 3]}, "c": None})
    assert result.score == 0
    assert result.explanation.splitlines() == [
        "$.a.b[1]: expected 1, got true",
        "$.a.b[2]: missing, expected 3",
        "$.c: missing, expected null",
        '$["extra key"]: unexpected, got 1',
    ]
    assert score(ev.json_match(), {"a": 1}, {"b": 1}) == 0
    assert score(ev.json_match(), {"a": 1, "b": 2}, '{"b": 2, "a": 1}') == 1
    assert ev.json_match()(output=[0] * 25, expected=[1] * 25).explanation.endswith("and 15 more")


def test_json_schema_takes_a_value_or_text():
    schema = {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}}
    outputs = [{"n": 1}, '{"n": 1}', {"n": "1"}, '{"n": NaN}', '{"n": 1', "Sorry.", "[" * 10**5]
    results = [ev.json_schema(schema)(output=each) for each in outputs]
    assert [each.score for each in results] == [1, 1, 0, 0, 0, 0, 0]
    assert results[2].explanation == "$.n: '1' is not of type 'number'"
    word = ev.json_schema({"enum": ["yes", "1"]})
    assert [word(output=each).score for each in ("yes", '"yes"', "1", "no")] == [1, 1, 1, 0]


def test_json_schema_fetches_no_remote_reference(model):
    connections = []
    model.verify_request = lambda *request: connections.append(request)
    with pytest.raises(eb.UsageError, match="Nothing is fetched"):
        ev.json_schema({"properties": {"a": {"$ref": f"{model.url}/a.json"}}})
    unchecked = ev.json_schema({"$dynamicRef": f"{model.url}/a.json"})
    assert (
        "Unresolvable"
        in only_run(run([{"input": 1}], abs, [unchecked])).evaluations["json_schema"].error
    )
    assert connections == []


WEATHER = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
CLOCK = {"name": "clock", "arguments": {}}


def test_tool_calls_reads_the_real_sdks_replies():
    from anthropic.types import Message
    from openai.types.chat import ChatCompletion

    text = '{"days": 2, "city": "Oslo"}'
    body = completion(None)
    body["choices"][0]["message"]["tool_calls"] = [
        {"id": "1", "type": "function", "function": {"name": "weather", "arguments": text}}
    ]
    chat = ChatCompletion.model_validate(body)
    blocks = [
        {"type": "text", "text": "Let me look."},
        {"type": "tool_use", "id": "1", "name": "weather", "input": WEATHER["arguments"]},
    ]
    message = Message.model_validate(
        {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": blocks}
        | {"usage": {"input_tokens": 1, "output_tokens": 1}}
    )
    items = [
        {"type": "reasoning", "content": None},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": text},
    ]
    conversation = [
        {"role": "user", "content": "Weather?"},
        chat.choices[0].message,
        {"role": "tool", "name": "weather", "content": [{"temperature": 3}]},
    ]
    replies = [chat, chat.choices[0].message, chat.choices[0].message.tool_calls, message]
    replies += [message.content, {"output": items}, conversation, json.dumps(WEATHER)]
    examples = [{"input": n, "expected": [WEATHER]} for n in range(len(replies))]
    experiment = run(examples, lambda n: replies[n], [ev.tool_calls()])
    assert [each.error or each.result.score for each in experiment.evaluation_runs] == [1] * 8


@pytest.mark.parametrize(
    ("output", "expected", "explanation"),
    [
        ([CLOCK, CLOCK], [CLOCK], "Unexpected: clock({})"),
        ("It is noon.", [CLOCK], "Missing: clock({})"),
        (
            {"role": "assistant", "content": "Noon.", "tool_calls": None},
            CLOCK,
            "Missing: clock({})",
        ),
        (
            [WEATHER | {"arguments": {"city": "Rome", "days": 2}}],
            [WEATHER],
            "weather.city: expected",
        ),
        ([CLOCK | {"arguments": '{"cut'}], [CLOCK], "clock: expected {}"),
    ],
)
def test_tool_calls_says_what_differs(output, expected, explanation):
    result = ev.tool_calls()(output=output, expected=expected)
    assert result.score == 0 and result.explanation.startswith(explanation)


def test_tool_calls_minds_the_order_only_when_asked():
    assert score(ev.tool_calls(), [CLOCK, WEATHER], [WEATHER, CLOCK]) == 1
    assert score(ev.tool_calls(ordered=True), [CLOCK, WEATHER], [WEATHER, CLOCK]) == 0
    assert score(ev.tool_calls(ordered=True), [CLOCK, WEATHER], [CLOCK, WEATHER]) == 1
    assert score(ev.tool_calls(), "No tool is needed.", []) == 1


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([*"bcd", None])), min_size=1))
def test_classification_equals_scikit_learn(pairs):
    from sklearn import metrics

    truths, answers = zip(*pairs, strict=True)
    result = ev.classification()(outputs=answers, expected=truths)
    found, labels = result.metadata, sorted({*truths, *answers} - {None})
    answers = [each or "failed" for each in answers]
    macro = metrics.precision_recall_fscore_support(
        truths, answers, labels=labels, average="macro", zero_division=0
    )
    assert result.score == pytest.approx(metrics.accuracy_score(truths, answers))
    assert (found["precision"], found["recall"], found["f1"]) == pytest.approx(macro[:3])
    matrix = metrics.confusion_matrix(truths, answers, labels=[*labels, "failed"])[:-1, :-1]
    assert [list(row.values()) for row in found["confusion"].values()] == matrix.tolist()


def test_classification_counts_a_failed_run_as_wrong():
    examples = [{"input": n, "expected": {"class": str(n % 2)}} for n in range(4)]
    summariser = ev.classification(output_key="class", name="parity")
    experiment = run(examples, lambda n: {"class": n // n, "n": n}, summary_evaluators=[summariser])
    total = experiment.summary().totals["parity"]
    assert (total.score, total.metadata["unanswered"]) == (0.5, 1)
    assert total.metadata["classes"]["1"] == {
        "precision": 2 / 3,
        "recall": 1,
        "f1": 0.8,
        "support": 2,
    }


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (ev.regex("a"), ev.regex("b")),
        (ev.numeric_match(), ev.numeric_match(0.1)),
        (ev.exact_match(), ev.exact_match(output_key="a")),
        (ev.json_schema({"type": "string"}), ev.json_schema({"type": "number"})),
        (ev.tool_calls(), ev.tool_calls(ordered=True)),
    ],
)
def test_a_resume_notices_a_changed_setting(before, after):
    experiment = run([{"input": 1, "expected": 1}], abs, [before])
    eb.resume_experiment(experiment, abs, [before], progress=False)
    with pytest.raises(eb.UsageError, match="has changed"):
        eb.resume_experiment(experiment, abs, [after], progress=False)


GEMINI = {"role": "model", "parts": [{"executableCode": {"code": "clock()"}}]}


@pytest.mark.parametrize(
    "reply",
    [
        GEMINI,
        json.dumps({"candidates": [{"content": GEMINI}]}),
        {"role": "assistant", "content": "", "toolCalls": [CLOCK]},
        {"role": "assistant", "content": [{"type": "tool-call", "toolName": "clock"}]},
        {"role": "assistant", "actions": [CLOCK]},
        {"type": "action", "action": "clock"},
    ],
)
def test_tool_calls_refuses_a_message_of_an_unknown_shape(reply):
    with pytest.raises(eb.DataError, match="No tool call can be read"):
        ev.tool_calls()(output=reply, expected=[])


def test_tool_calls_finds_none_in_a_reply_of_words():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Noon."}]
    replies = [completion("Noon."), {"role": "assistant", "content": blocks}, '{"type": "refund"}']
    assert [score(ev.tool_calls(), each, []) for each in replies] == [1, 1, 1]
