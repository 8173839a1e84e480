"""Built-in evaluators are known by their settings and their version, in any release."""

import functools
import json
from pathlib import Path

import openai
import pytest

from evalbook import evaluators as ev
from evalbook.binding.evaluator import identity_of
from evalbook.binding.fingerprints.changes import changed_parts, corrections
from evalbook.binding.fingerprints.walk import fingerprint
from evalbook.rows.experiments import Code

CLIENT = {"api_key": "none", "base_url": "http://127.0.0.1:9"}
JUDGE = {"prompt": "Is {output} like {expected[answer]}?", "model": "judge"}

BUILT_INS = {
    "exact_match": lambda: ev.exact_match(True, output_key="a"),
    "contains": lambda: ev.contains(expected_key="b"),
    "regex": lambda: ev.regex("[0-9]+"),
    "token_f1": lambda: ev.token_f1(),
    "edit_similarity": lambda: ev.edit_similarity(),
    "numeric_match": lambda: ev.numeric_match(0.5),
    "json_match": lambda: ev.json_match(),
    "json_schema": lambda: ev.json_schema({"type": "object"}),
    "tool_calls": lambda: ev.tool_calls(ordered=True),
    "classification": lambda: ev.classification(),
    "default judge": lambda: ev.llm_judge(**JUDGE, scale=(1, 5)),
    "sync judge": lambda: ev.llm_judge(**JUDGE, scale=(1, 3), llm=openai.OpenAI(**CLIENT)),
    "async judge": lambda: ev.llm_judge(
        **JUDGE, choices={"yes": 1, "no": 0}, llm=openai.AsyncOpenAI(**CLIENT)
    ),
    "semantic_similarity": lambda: ev.semantic_similarity(llm=openai.OpenAI(**CLIENT)),
}


def as_released(name):
    stored = json.loads((Path(__file__).parents[1] / "formats/0001-fingerprints.json").read_text())
    return Code(name, stored[name])


def as_now(evaluator):
    return Code("now", fingerprint(evaluator), state=[])


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_is_compared_with_the_first_release_by_its_version_alone(name):
    made = BUILT_INS[name]()
    old, new, identity = as_released(name), as_now(made), identity_of(made.function)
    assert changed_parts(old, new) == changed_parts(new, old) == []
    assert corrections(old, new) == ([f"{identity.factory}()"] if identity.version > 1 else [])
    assert changed_parts(new, as_now(BUILT_INS[name]())) == []


def test_a_judges_client_only_says_where_its_model_is():
    clients = None, openai.OpenAI(**CLIENT), openai.AsyncOpenAI(**CLIENT)
    first, *others = (as_now(ev.llm_judge(**JUDGE, scale=(1, 5), llm=each)) for each in clients)
    assert [changed_parts(first, each) for each in others] == [[], []]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("exact_match", lambda: ev.exact_match(False, output_key="a")),
        ("token_f1", ev.edit_similarity),
        ("regex", lambda: ev.regex("[0-9]*")),
        ("default judge", lambda: ev.llm_judge(**JUDGE, scale=(1, 4))),
        ("default judge", lambda: ev.llm_judge("Is {output} good?", model="judge", scale=(1, 5))),
        ("default judge", lambda: lambda output: 1.0),
    ],
)
def test_another_setting_or_evaluator_is_still_a_change(name, other):
    assert changed_parts(as_now(BUILT_INS[name]()), as_now(other()))


def test_a_wrapper_of_a_built_in_counts_as_code_of_its_own():
    inner = ev.contains().function

    @functools.wraps(inner)
    def lenient(output, expected):
        return inner(output.lower(), expected.lower())

    assert changed_parts(as_now(inner), as_now(lenient)) == ["function"]
