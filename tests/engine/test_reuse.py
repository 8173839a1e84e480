import json

import openai
import pytest
from opentelemetry import trace
from support import completion, correct, double, numbers, outputs, run

import evalbook as eb
from evalbook.evaluators import llm_judge


def judge(prompt="Is {output} the same as {expected}?"):
    return llm_judge(prompt, model="gpt-4o-mini", choices={"yes": 1, "no": 0})


def reused(experiment):
    return [each.reused_from is not None for each in experiment.runs.values()]


@pytest.mark.slow
def test_with_nothing_wrapped_only_what_changed_is_paid_for(model, log):
    llm = openai.OpenAI()
    model.respond = lambda body: completion('{"verdict": "yes"}')

    def task(input):
        return llm.chat.completions.create(model="task", messages=[]).id

    def step(examples, evaluators, earlier):
        model.requests.clear()
        experiment = run(examples, task, evaluators, reuse=earlier, logger=log, concurrency=4)
        assert experiment.summary().metrics["a"].scored == len(examples)
        return experiment, [each["model"] for each in model.requests]

    first, requests = step(numbers(100), {"a": judge()}, None)
    assert len(requests) == 200
    second, requests = step(examples := numbers(120)[::-1], {"a": judge()}, first)
    assert (len(requests), reused(second)) == (40, [False] * 20 + [True] * 100)
    assert log.warnings[0].startswith("Runs of 'task': 100 reused, 20 to run.")
    assert "environment variables" in log.warnings[0]
    usage = second.summary().evaluator_usage
    assert (usage.cost, usage.paid) == pytest.approx((120 * 4.5e-6, 20 * 4.5e-6))
    assert "Reused 100 runs. That saved $0.00045." in str(second.summary())

    examples[7]["expected"] = "corrected"
    third, requests = step(examples, {"a": judge()}, second)
    assert requests == ["gpt-4o-mini"]
    assert "120 reused, 0 to run. Of their scores, 119 reused, 1 to make." in log.warnings[1]
    fourth, requests = step(examples[:5], {"a": judge(), "b": judge("{output}?")}, third)
    assert len(requests) == 5
    assert len(step(examples[:5], {"a": judge(), "b": judge("{output}!")}, fourth)[1]) == 5


def test_a_reused_run_keeps_its_times_trace_cost_and_labels():
    def task(input):
        tokens = {"llm.model_name": "m", "llm.token_count.prompt": 10}
        trace.get_tracer("t").start_span("call", attributes=tokens).end()
        return 2 * input

    def spans(trace):
        return len(trace)

    first = run(numbers(1), task, [correct], prices={"m": (1000, 0)})
    [old] = first.runs.values()
    eb.add_evaluation(old, "human", True)
    second = run(numbers(1), task, [correct, spans], reuse="task")
    with pytest.raises(eb.CheckFailed, match="Nothing new was measured"):
        eb.check(second, baseline=first, strict=True)
    eb.delete_experiment(first)
    [new] = second.runs.values()
    assert (new.reused_from, new.start_time, new.end_time) == (old.id, old.start_time, old.end_time)
    assert (new.usage.cost, new.usage.paid) == (0.01, 0)
    assert {name: each.result.score for name, each in new.evaluations.items()} == {
        "correct": 1,
        "human": 1,
        "spans": 2,
    }
    assert "call" in [span.name for span in eb.get_trace(new.trace_id)]
    assert second.summary().latency_p50 == pytest.approx(
        (old.end_time - old.start_time).total_seconds()
    )


def test_a_run_is_reused_if_it_succeeded_and_the_task_would_see_the_same():
    def task(input, metadata):
        return 1 / input

    def examples(*changes):
        rows = [{"id": str(n), "input": n, "expected": 0, "metadata": {"a": 1}} for n in range(4)]
        return [row | change for row, change in zip(rows, changes, strict=True)]

    first = run(examples({}, {}, {}, {}), task, repetitions=2)
    changed = examples({}, {"input": 9}, {"metadata": {"a": 2}}, {"expected": 5})
    assert reused(run(changed, task, reuse=first)) == [False, False, False, True]
    assert reused(run(changed[3:], task, reuse=first, repetitions=3)) == [True, True, False]
    assert reused(run(changed[3:], task, reuse=first, client="other.db")) == [True]
    assert reused(run(changed[3:], task, reuse=first, dry_run=True)) == [True]


def test_a_counter_does_not_stop_a_chain_of_reuses():
    calls = []

    def task(input):
        calls.append(input)

    earlier = None
    for count in (1, 1, 2, 3):
        earlier = run(numbers(count), task, reuse=earlier)
    assert calls == [0, 1, 2]


def test_a_changed_system_is_refused_before_anything_is_stored():
    def make(prompt, key=None):
        return eb.cached(lambda input, size=1: prompt, key=key)

    first = run(numbers(1), make("a"), params={"size": 1})
    for task, options, said in [
        (make("b"), {"params": {"size": 1}}, "the constant prompt"),
        (make("a", key=2), {"params": {"size": 1}}, "the constant key"),
        (make("a"), {"params": {"size": True}}, "the parameter 'size'"),
        (make("a"), {}, "the parameter 'size'"),
        (make("a"), {"baseline": first, "stop_early": True}, "random order"),
    ]:
        with pytest.raises(eb.UsageError, match=said):
            run(numbers(2), task, reuse=first, **options)
    assert (len(eb.list_experiments()), len(eb.list_datasets())) == (1, 1)


def test_stored_outputs_are_scored_against_corrected_examples(log):
    scored = []

    def task(input):
        return 6 // input

    def right(output, expected):
        scored.append(output)
        return output == expected

    rows = [{"id": str(n), "input": n, "expected": 6} for n in range(4)]
    first = run(eb.create_dataset("six", rows), task, [right])
    rows[2]["expected"], rows[3]["input"] = 3, 6
    scored.clear()
    eb.create_dataset("six", rows)
    second = eb.evaluate_experiment(first, [right], dataset="six", logger=log, progress=False)
    summary = second.summary()
    assert (scored, outputs(second)) == ([3], [None, 6, 3])
    assert (summary.failed, summary.missing, summary.status) == (1, 1, "INTERRUPTED")
    assert "3 reused, 1 missing. Of their scores, 1 reused, 1 to make." in log.warnings[0]
    assert first.summary().metrics["right"].mean == 1 / 4
    resumed = eb.resume_experiment(second, task, [right], progress=False)
    assert (resumed.id, outputs(resumed)) == (second.id, [None, 6, 3, 1])


def test_imported_results_can_be_scored_on_other_examples_but_stand_for_no_task():
    rows = [{"id": "0", "input": 0, "expected": 1, "output": 0}]
    imported = eb.import_experiment(rows, [correct], progress=False)
    with pytest.raises(eb.UsageError, match="is not known"):
        run(numbers(1), double, reuse=imported)
    corrected = [{"id": "0", "input": 0, "expected": 0}]
    found = eb.evaluate_experiment(imported, [correct], dataset=corrected, progress=False).summary()
    assert (found.status, found.metrics["correct"].mean) == ("COMPLETED", 1)


def test_the_command_line_reuses(cli, home):
    (home / "words.csv").write_text("input,expected\na,aa\n")
    code = ["-e", "support:correct", "--dataset", "words.csv", "--json"]
    cli("run", "support:double", *code)
    (home / "words.csv").write_text("input,expected\na,aa\nb,b\n")
    assert "1 reused, 1 to run" in cli("run", "support:double", "--reuse", "double", *code).stderr
    (home / "words.csv").write_text("input,expected\na,aa\nb,bb\n")
    summary = json.loads(cli("evaluate", "double", *code).stdout)["summary"]
    assert (summary["reused_runs"], summary["metrics"]["correct"]["mean"]) == (2, 1)
    assert reused(run("words.csv", double, reuse="double")) == [True, True]


def test_a_dry_run_projects_nothing_from_reused_runs(capsys):
    first = run(numbers(2), double)
    eb.run_experiment(numbers(50), double, reuse=first, dry_run=2)
    printed = " ".join(capsys.readouterr().err.split())
    assert "leave out reuse for a projection" in printed and "would take" not in printed
