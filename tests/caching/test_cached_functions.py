import asyncio
import functools
import itertools
import json
import random
from datetime import timedelta

import openai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from support import completion, numbers, only_run, outputs, run

import evalbook as eb

PRICES = {"m": (1000, 0)}
TOKENS = {"llm.model_name": "m", "llm.token_count.prompt": 10}


def hits(experiment):
    return experiment.summary().cached_calls


def test_a_function_is_replayed_by_its_arguments_and_key():
    def search(query, limit=1):
        return query, random.random()

    cached = eb.cached(search)
    first = run(numbers(2), lambda input: cached({"q": "é"}, 2))
    second = run(numbers(2), lambda input: cached(limit=2, query={"q": "é"}))
    assert (outputs(first), hits(second)) == (outputs(second), 2)
    assert hits(run(numbers(2), lambda input: cached({"q": "é"}, 3))) == 0
    assert hits(run(numbers(2), lambda input: eb.cached(key=2)(search)({"q": "é"}, 2))) == 0
    assert outputs(run(numbers(1), lambda input: type(cached("miss")).__name__)) == ["list"]
    assert isinstance(cached(object()), tuple)


def test_an_edited_constant_is_a_miss_and_a_counter_is_not():
    def make(prompt):
        calls = []

        @eb.cached
        async def answer(input):
            calls.append(input)
            await asyncio.sleep(0)
            return prompt

        return answer

    short = make("short")
    tasks = [short, short, make("short"), make("long"), short]
    found = [run(numbers(3), task, concurrency=3) for task in tasks]
    assert list(map(hits, found)) == [0, 3, 3, 0, 3]
    assert outputs(found[3]) == ["long"] * 3


def test_the_command_line_sees_an_edited_helper(home, script):
    def replayed(word, *flags):
        code = f"import evalbook\ndef helper(): return {word!r}\n"
        (home / "bot.py").write_text(code + "task = evalbook.cached(lambda input: helper())")
        command = ["run", "bot.py:task", "--dataset", "words.csv", "--json", *flags]
        return script("from evalbook.cli import main; main()", *command)

    (home / "words.csv").write_text("input\na\n")
    calls = [("a",), ("a",), ("other",)]
    assert [json.loads(replayed(*each))["summary"]["cached_calls"] for each in calls] == [0, 1, 0]
    info = script("from evalbook.cli import main; main()", "cache", "info")
    assert info.endswith("lambda differs from the nearest entry in\n  the function helper")


def test_flags_pass_the_cache_by_or_refresh_it(home, cli):
    code = "import evalbook, random\ntask = evalbook.cached(lambda input: random.random())"
    (home / "dice.py").write_text(code)
    (home / "words.csv").write_text("input\na\n")
    command = ["run", "dice.py:task", "--dataset", "words.csv", "--name", "dice"]

    def drawn(*flags):
        cli(*command, *flags)
        return outputs(eb.get_experiment("dice"))

    first = drawn()
    assert drawn("--no-cache") != first == drawn()
    assert first != drawn("--refresh-cache") == drawn()
    assert "Pass one" in cli(*command, "--no-cache", "--refresh-cache", code=2).stderr


@pytest.mark.parametrize("where", ["a child", "the current span", "another provider"])
def test_a_replay_brings_the_spans_and_their_cost(where):
    provider = TracerProvider() if where == "another provider" else None

    @eb.cached
    def inner(text):
        if where == "the current span":
            trace.get_current_span().set_attributes(TOKENS)
        else:
            trace.get_tracer("t", None, provider).start_span("call", attributes=TOKENS).end()
        return text

    @eb.cached
    def outer(input):
        return inner("a") + inner("b")

    options = {"prices": PRICES, "tracer_provider": provider}
    first, second = (only_run(run(numbers(1), outer, **options)) for _ in "12")
    assert [(each.usage.cost, each.usage.paid) for each in (first, second)] == [
        (0.02,) * 2,
        (0.02, 0),
    ]

    def tree(each):
        spans = eb.get_trace(each.trace_id)
        names = {span.span_id: span.name for span in spans}
        return [(names.get(span.parent_id), span.name) for span in spans]

    assert tree(first) == tree(second)
    assert tree(first)[2:4] == [("Task: outer", "outer"), ("outer", "inner")]
    assert all("evalbook.cache.hits" in s.attributes for s in eb.get_trace(second.trace_id)[2:])


def test_draws_within_a_replayed_function_are_not_drawn_again(model):
    llm, draws = eb.cached(openai.OpenAI()), itertools.count()
    model.respond = lambda body: completion(str(next(draws)))

    def ask():
        return llm.chat.completions.create(model="m", messages=[]).choices[0].message.content

    sample = eb.cached(ask)
    assert outputs(run(numbers(1), lambda input: [sample()])) == [["0"]]
    assert outputs(run(numbers(1), lambda input: [sample(), sample(), ask()])) == [["0", "1", "2"]]
    # The code that choked on the function's result asks the model anew too.
    first, second = (run(numbers(1), lambda input: 3 / int(sample())) for _ in "12")
    assert "ZeroDivision" in only_run(first).error
    assert outputs(second) == [1]
    assert outputs(run(numbers(1), lambda input: sample())) == ["0"]


def test_an_error_is_not_kept(home):
    @eb.cached
    def read(input):
        return (home / "file").read_text()

    assert "FileNotFound" in only_run(run(numbers(1), read)).error
    (home / "file").write_text("here")
    assert outputs(run(numbers(1), read)) == ["here"]


def test_a_partial_and_a_method_are_keyed_by_their_settings():
    class Index:
        def __init__(self, name):
            self.name = name

        def search(self, input, limit=1):
            return [self.name] * limit

    def found(function):
        experiment = run(numbers(1), eb.cached(function))
        return only_run(experiment).output, hits(experiment)

    twice = functools.partial(Index("a").search, limit=2)
    functions = [Index("a").search, Index("b").search, Index("a").search, twice, twice]
    assert list(map(found, functions)) == [
        (["a"], 0),
        (["b"], 0),
        (["a"], 1),
        (["a", "a"], 0),
        (["a", "a"], 1),
    ]


def test_what_cannot_be_cached_is_refused():
    same, opaque = eb.cached(lambda value: value), eb.cached(lambda: object())
    for task, said in [
        (lambda input: same([object()]), "its argument value[0] is of type object"),
        (lambda input: same(float("nan")), "NaN"),
        (lambda input: opaque(), "The result of the cached function 'lambda' is of type object"),
    ]:
        assert said in only_run(run(numbers(1), task)).error
    for given, said in [
        (openai.OpenAI, "not its class"),
        ("text", "not str"),
        (None, "not NoneType"),
        (lambda: (yield), "no generator"),
        (eb.evaluators.exact_match(), "no evaluator"),
    ]:
        with pytest.raises(eb.UsageError, match=said):
            eb.cached(given)
    with pytest.raises(eb.UsageError, match="key is of type object"):
        eb.cached(len, key=object())


def test_clearing(cli, home):
    assert eb.clear_cache() == 0
    assert not (home / "store.db").exists()
    task = eb.cached(lambda input: input)
    eb.delete_experiment(run(numbers(3), task))
    assert (eb.clear_cache(older_than="1h"), hits(run(numbers(3), task))) == (0, 3)
    assert eb.clear_cache(older_than=timedelta()) == 3
    assert hits(run(numbers(2), task)) == 0
    cli("cache", "clear", input="n\n", code=1)
    assert "30d" in cli("cache", "clear", "--older-than", "30", "--yes", code=2).stderr
    assert cli("cache", "clear", "--yes").stderr == "Deleted 2 entries.\n"
