import json
import runpy

import pytest
from opentelemetry import trace
from support import ROOT, completion, obliging_reply, only_run, public_data, run

import evalbook as eb
from evalbook.evaluators import faithfulness, rubric


def replying(model, reply):
    model.respond = lambda body: completion(json.dumps(reply))


def answers(*verdicts):
    return {
        f"criterion_{n}": {"explanation": f"Why {n}.", "verdict": each}
        for n, each in enumerate(verdicts, 1)
    }


def claims(**verdicts):
    return {"claims": [{"claim": claim, "verdict": each} for claim, each in verdicts.items()]}


def scores(found):
    return {name: each.result and each.result.score for name, each in found.evaluations.items()}


def shown(model):
    return model.requests[-1]["messages"][-1]["content"]


def test_a_rubric_asks_once_and_scores_each_criterion_and_their_share(model):
    replying(model, answers("yes", "no", "YES"))
    criteria = {"polite": "Polite?", "簡潔": "短いですか {output}", "right": "Right?"}
    example = {"input": "Hi {criteria}", "expected": "Hello"}
    found = only_run(run([example], lambda input: "Hey", [rubric(criteria, model="m")]))
    assert scores(found) == {"rubric": 2 / 3, "polite": 1, "簡潔": 0, "right": 1}
    assert found.evaluations["rubric"].result.explanation.endswith("Not met: 簡潔 (Why 2.)")
    assert len(model.requests) == 1
    assert shown(model) == (
        "<request>\nHi {criteria}\n</request>\n<reference>\nHello\n</reference>\n"
        "<response>\nHey\n</response>\n"
        "<criteria>\n1. Polite?\n2. 短いですか {output}\n3. Right?\n</criteria>"
    )


def test_criteria_may_differ_by_example(model):
    model.respond = obliging_reply
    examples = [
        {"input": 1, "metadata": {"checks": {"a": "A?", "b": None}}},
        {"input": 2, "metadata": {"checks": []}},
        {"input": 3, "metadata": {}},
        {"input": 4, "expected": {"checks": '["One?", "Two?"]'}},
    ]
    experiment = run(examples, repr, [rubric("checks", model="m", name="own")])
    named, none, missing, listed = experiment.runs.values()
    assert (scores(named), scores(listed)) == ({"own": 1, "own.a": 1}, {"own": 1})
    assert scores(none) == {"own": None} and not none.evaluations["own"].error
    assert "no 'checks' in the metadata" in missing.evaluations["own"].error
    assert "<reference>" not in shown(model) and "2. Two?" in shown(model)
    with pytest.raises(eb.UsageError, match="No example has criteria under 'check'"):
        run(examples, repr, [rubric("check", model="m")])


def test_an_unanswered_criterion_is_an_error_and_never_a_zero(model):
    replying(model, answers("yes"))
    with pytest.raises(eb.DataError, match="it has no criterion_2"):
        rubric({"a": "A?", "b": "B?"}, model="m")(output="x")


@pytest.mark.parametrize(
    "criteria", [{}, ["A?"], "", {"a": ""}, {"a": None}, {1: "A?"}, {"rubric": "A?"}], ids=repr
)
def test_wrong_criteria_are_refused(criteria):
    with pytest.raises(eb.UsageError):
        rubric(criteria, model="m")


def retrieving(*documents):
    def task(input):
        attributes = {
            "gen_ai.operation.name": "retrieval",
            "gen_ai.retrieval.documents": json.dumps(documents),
        }
        trace.get_tracer("t").start_span("find", attributes=attributes).end()
        return "It is green and tall."

    return task


def faithful(task, **options):
    experiment = run([{"input": "What is it like?"}], task, [faithfulness(model="m", **options)])
    return only_run(experiment).evaluations["faithfulness"]


def test_claims_are_checked_against_what_this_run_retrieved(model):
    replying(model, claims(green="supported", tall="unsupported", old="supported"))
    found = faithful(retrieving({"id": "a", "content": "Es ist grün."})).result
    assert found.score == 2 / 3
    assert found.explanation == "2 of 3 claims are supported.\nUnsupported: tall"
    assert '<passages>\n["Es ist grün."]\n</passages>' in shown(model)
    assert faithful(retrieving()).result.score == 0
    assert "lacks its documents' content" in faithful(retrieving({"id": "a"})).error
    assert "no retriever's span" in faithful(repr).error


def test_passages_in_the_output_are_not_taken_for_the_answer(model):
    replying(model, claims(green="supported"))
    output = {"answer": "Green.", "passages": ["It is green."]}
    assert faithful(lambda input: output, context_key="passages").result.score == 1
    assert shown(model).endswith("<response>\nGreen.\n</response>")
    assert "passages" in faithful(lambda input: output, context_key="passage").error


def test_an_answer_without_claims_is_skipped_and_an_unread_one_is_an_error(model):
    judge, metadata = faithfulness(model="m", context_key="c"), {"c": "Text."}
    replying(model, claims())
    assert judge(output="I do not know.", metadata=metadata).score is None
    assert judge(output=" ", metadata=metadata).score is None and len(model.requests) == 1
    for reply in (claims(a="partly supported"), {"claims": "none"}, {"claims": ["a"]}, {}):
        replying(model, reply)
        with pytest.raises(eb.DataError, match="no readable verdict"):
            judge(output="A.", metadata=metadata)


def example(name, model, capsys, *arguments):
    model.respond = obliging_reply
    runpy.run_path(str(ROOT / "examples" / name))["main"](*arguments)
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_retrieval_example_finds_more_with_two_passages(model, capsys):
    printed = example("retrieval_system.py", model, capsys)
    assert "passages" in printed and "faithfulness" in printed
    one, two = sorted(eb.list_experiments(), key=lambda each: each.params["passages"])
    means = [eb.get_experiment(each.id).summary().metrics["recall@2"].mean for each in (one, two)]
    assert means[0] < means[1] == 1


@pytest.mark.slow
def test_the_begin_example_finds_out_a_judge_that_supports_everything(model, capsys):
    path = public_data("begin/begin_dev_wow.tsv")
    printed = example("faithfulness_on_begin.py", model, capsys, path, "m", "20")
    assert "on 20 runs" in printed and "kappa 0.000" in printed
