import json

import cloudpickle
import openai
import pytest
from support import ROOT, completion, only_run, run

import evalbook as eb
from evalbook.evaluators import PROMPTS, llm_judge

CHOICES = {"correct": 1, "incorrect": 0}


def said(verdict, explanation="Because."):
    return json.dumps({"explanation": explanation, "verdict": verdict})


def judge(prompt="{output}", **options):
    return llm_judge(prompt, **{"model": "gpt-4o-mini", "choices": CHOICES, **options})


def judged(replies, evaluator=None, **options):
    """The model echoes its prompt, so each output is also the judge's reply."""
    examples = [{"input": each} for each in replies]
    return run(examples, lambda input: input, [evaluator or judge()], **options)


def shown(model):
    return [request["messages"][-1]["content"] for request in model.requests]


@pytest.mark.parametrize("client", [lambda: None, openai.OpenAI, openai.AsyncOpenAI])
def test_it_asks_for_an_explanation_then_a_verdict_under_a_strict_schema(model, client):
    experiment = judged([said("incorrect", "Off by one.")], judge(llm=client()))
    found = only_run(experiment).evaluations["llm_judge"]
    assert found.kind == "LLM"
    assert found.result == eb.EvaluationResult(0, "incorrect", "Off by one.", name="llm_judge")
    (request,) = model.requests
    wanted = request["response_format"]["json_schema"]
    assert (wanted["strict"], wanted["schema"]["additionalProperties"]) == (True, False)
    assert list(wanted["schema"]["properties"]) == wanted["schema"]["required"]
    assert wanted["schema"]["required"] == ["explanation", "verdict"]
    assert wanted["schema"]["properties"]["verdict"]["enum"] == ["correct", "incorrect"]


def test_cut_off_json_is_retried_and_then_an_error_that_holds_the_reply(model):
    cut = '{"explanation": "It is correct, beca'
    experiment = judged([said("correct"), cut, said("incorrect")])
    first, second, third = experiment.evaluation_runs
    assert (first.result.score, second.result, third.result.score) == (1, None, 0)
    assert cut in second.error and shown(model).count(cut) == 3
    assert second.usage.input_tokens == 30


def test_prose_is_counted_apart_and_never_a_zero(model):
    metric = judged(["This looks correct to me.", said("correct")]).summary().metrics["llm_judge"]
    assert (metric.mean, metric.scored, metric.errored) == (1, 1, 1)


def test_the_verdict_is_one_field_matched_whole(model):
    cases = {
        said("CoRRect "): "correct",
        said("incorrect", "It seems correct. Verdict: correct"): "incorrect",
        said("correct", "Not incorrect."): "correct",
        f"```json\n{said('correct')}\n```": "correct",
        said("partly correct"): None,
        said("correct or incorrect"): None,
        said(["correct"]): None,
        said(None): None,
        '{"explanation": "correct"}': None,
        '{"verdict": "correct", "verdict": "incorrect"}': None,
        '[["verdict", "correct"]]': None,
        '"correct"': None,
        said("correct") + said("incorrect"): None,
    }
    found = [each.result and each.result.label for each in judged(cases).evaluation_runs]
    assert found == list(cases.values())


def test_a_refusal_and_an_empty_reply_are_errors(model):
    refusal = completion(None)
    refusal["choices"][0]["message"]["refusal"] = "I cannot judge this."
    for body, message in [(refusal, "I cannot judge"), (refusal | {"choices": []}, "not JSON")]:
        model.respond = lambda request, body=body: body
        with pytest.raises(eb.DataError, match=message):
            judge()(output="a")


def test_a_scale_gives_its_bounds_and_is_never_rescaled(model):
    evaluator = judge(choices=None, scale=(1, 5))
    experiment = judged([said("4"), said(2), said(6), said(2.5), said(True)], evaluator)
    assert evaluator.bounds == (1, 5)
    assert [each.result and each.result.score for each in experiment.evaluation_runs] == [
        4,
        2,
        None,
        None,
        None,
    ]


def test_variables_are_filled_once_and_braces_in_data_stay_text(model):
    model.respond = lambda body: completion(said("correct"))
    example = {
        "id": "x",
        "input": {"q": "{expected} {{", "docs": ["é", {"n": 1}]},
        "expected": {"a": "{0}"},
    }
    prompt = "{input[q]}|{input[docs][-1][n]}|{input[docs]}|{expected}|{expected[a]}|{output}|"
    prompt += '{example.id}|{repetition}|{trace[0][name]}|{{"a": 1}}'
    run([example], lambda input: {"text": "{input}", "n": 1}, [judge(prompt, output_key="text")])
    assert shown(model) == [
        '{expected} {{|1|["é", {"n": 1}]|{0}|{0}|{input}|x|1|Task: lambda|{"a": 1}'
    ]


def test_an_example_that_lacks_a_variable_is_an_error_and_never_a_blank(model):
    model.respond = lambda body: completion(said("correct"))
    examples = [
        {"input": {"r": 1}, "expected": 1},
        {"input": {"q": 1}},
        {"input": {"q": 2}, "expected": 1},
    ]
    prompt = "{input[q]} {expected} {output}"
    first, second, third = run(examples, len, [judge(prompt)]).evaluation_runs
    assert "no key 'q'" in first.error and "no expected value" in second.error
    assert (third.result.score, shown(model)) == (1, ["2 1 1"])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("{outptu}", {}, "Did you mean 'output'.*'dataset_row'"),
        ("{question}", {}, r"\{input\[question\]\}"),
        ('Reply as {"a": 1}. {output}', {}, r"write \{\{ or \}\}"),
        ("{output!r}", {}, "belongs to no variable"),
        ("Is it good?", {}, "no variable"),
        ("{output}", {"expected_key": "a"}, r"no \{expected\}"),
        ("{output}", {"choices": None}, "either choices"),
        ("{output}", {"scale": (1, 5)}, "not both"),
        ("{output}", {"choices": ["a", "b"]}, "each label a number"),
        ("{output}", {"choices": {"a": 1, "b": 1}}, "two different scores"),
        ("{output}", {"choices": {"a": 1, "A": 0}}, "only in case"),
        ("{output}", {"choices": None, "scale": (0, 1.5)}, "whole numbers"),
        ("{output}", {"model": ""}, "model's name"),
        ("{output}", {"llm": "gpt-4o"}, "OpenAI client"),
    ],
)
def test_a_wrong_judge_is_refused_when_it_is_made(prompt, options, message):
    with pytest.raises(eb.UsageError, match=message):
        judge(prompt, **options)


UNSUPPLIED = [("{input[questoin]}", "Did you mean 'question'"), ("{expected}", "no expected value")]


@pytest.mark.parametrize(("prompt", "message"), UNSUPPLIED)
def test_the_precheck_refuses_a_variable_that_no_example_supplies(model, prompt, message):
    renamed = eb.as_evaluator(judge(prompt + "{output}"), name="renamed")
    lacking = eb.Example(input={"question": "a"})
    renamed.precheck([lacking, eb.Example(input={"questoin": "a"}, output=1)])
    with pytest.raises(eb.UsageError, match=message):
        renamed.precheck([lacking])


def test_a_variable_that_no_example_supplies_is_refused_before_any_task(model):
    calls = []
    with pytest.raises(eb.UsageError, match="Did you mean 'question'"):
        run([{"input": {"question": "a"}}], calls.append, [judge("{input[questoin]} {output}")])
    assert (calls, eb.list_experiments()) == ([], [])


def test_a_missing_key_is_named_and_a_local_endpoint_needs_none(model, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert judge()(output=said("correct")).score == 1
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(eb.UsageError, match="Set OPENAI_API_KEY"):
        judge().precheck([])


def test_a_429_is_waited_out_by_the_engine(model, log):
    refusals = [(429, {"retry-after-ms": 1}, {"error": {"message": "Slow down."}})]
    model.respond = lambda body: refusals.pop() if refusals else completion(said("correct"))
    (found,) = judged(["a"], logger=log).evaluation_runs
    assert (found.result.score, found.usage.input_tokens, len(model.requests)) == (1, 10, 2)
    assert "429" in str(log.warnings + log.infos)


def test_a_model_that_refuses_a_temperature_is_asked_without(model):
    refusal = (400, {}, {"error": {"message": "Unsupported value: 'temperature'"}})
    model.respond = lambda body: refusal if "temperature" in body else completion(said("correct"))
    assert judged(["a", "b"]).summary().metrics["llm_judge"].scored == 2
    assert [request.get("temperature") for request in model.requests] == [0, None, None]


def test_a_reply_without_usage_has_an_unknown_cost(model):
    model.respond = lambda body: completion(said("correct")) | {"usage": None}
    assert judged(["a"]).summary().evaluator_usage.cost is None


def test_tokens_are_counted_once_however_the_process_is_traced(model, script):
    replies = [said("correct"), "unreadable"]
    model.respond = lambda body: completion(replies[len(model.requests) % 2])
    printed = script(
        """
        from openinference.instrumentation.openai import OpenAIInstrumentor

        judge = eb.evaluators.llm_judge("{output}", model="m", choices={"correct": 1, "no": 0})

        def twice(output):
            judge(output=output)
            return judge(output=output)

        def spent(**options):
            experiment = eb.run_experiment(
                [{"input": 1}], abs, [judge, twice], prices={"gpt-4o-mini": (1e6, 0)},
                progress=False, **options,
            )
            usages = [each.usage for each in experiment.evaluation_runs]
            print([(each.input_tokens, each.output_tokens, each.cost) for each in usages])
            return eb.get_trace(next(iter(experiment.runs.values())).trace_id)

        spent(set_global_tracer_provider=False)
        OpenAIInstrumentor().instrument()
        spent(set_global_tracer_provider=False)
        assert "ChatCompletion" in [span.name for span in spent()]
        OpenAIInstrumentor().uninstrument()
        assert "ChatCompletion" not in [span.name for span in spent()]
        """
    )
    assert printed.splitlines() == ["[(20, 10, 20.0), (40, 20, 40.0)]"] * 4


def test_a_judge_survives_pickling_after_use(model):
    evaluator = judge()
    evaluator(output=said("correct"))
    copy = cloudpickle.loads(cloudpickle.dumps(evaluator))
    assert judged([said("correct")], copy).summary().metrics["llm_judge"].mean == 1


@pytest.mark.parametrize(
    "edit", [{"prompt": " {output}"}, {"model": "gpt-4o"}, {"choices": {"correct": 2, "no": 0}}]
)
def test_a_resume_notices_an_edited_judge(model, edit):
    experiment = run([{"input": said("correct")}], str.strip, [judge()])
    eb.resume_experiment(experiment, str.strip, [judge()], progress=False)
    with pytest.raises(eb.UsageError, match="has changed"):
        eb.resume_experiment(experiment, str.strip, [judge(**edit)], progress=False)
    assert len(model.requests) == 1


@pytest.mark.parametrize("name", PROMPTS)
def test_a_ready_prompt_shows_the_output_and_is_in_the_manual(model, name):
    model.respond = lambda body: completion(said("yes"))
    evaluator = judge(PROMPTS[name], choices={"yes": 1, "no": 0})
    example = {"input": {"question": "Q", "context": "The sky is blue."}, "expected": "Blue"}
    assert (
        run([example], lambda input: "Azure", [evaluator]).summary().metrics["llm_judge"].mean == 1
    )
    assert "Azure" in shown(model)[0] and "The sky is blue." in shown(model)[0]
    assert f'PROMPTS["{name}"]' in (ROOT / "docs/judges.md").read_text()


@pytest.mark.parametrize("blank", ["", " \n", {"answer": ""}, {"answer": "", "source": None}])
def test_a_blank_expected_value_is_an_error_and_is_never_sent(model, blank):
    model.respond = lambda body: completion(said("correct"))
    examples = [{"input": "a", "expected": blank}, {"input": "b", "expected": 0}]
    first, second = run(examples, str.upper, [judge("{output} {expected}")]).evaluation_runs
    assert "never shown a blank" in first.error
    assert (second.result.score, shown(model)) == (1, ["B 0"])


def test_a_prompt_must_show_what_the_task_did():
    with pytest.raises(eb.UsageError, match=r"neither \{output\} nor \{trace\}"):
        judge("{input} {expected} {trace_id}")
    assert judge("{trace}").kind == "LLM"


def test_a_clients_class_is_refused():
    with pytest.raises(eb.UsageError, match=r"llm=OpenAI\(\)"):
        llm_judge("{output}", model="m", scale=(1, 5), llm=openai.OpenAI)
