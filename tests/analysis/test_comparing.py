import json

import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from scoring import CRASH, fields, replayed, score
from support import correct, double, numbers, run

import evalbook as eb


def test_crashing_on_half_is_worse_than_being_right_on_eighty_percent():
    steady, crashing = replayed([1] * 80 + [0] * 20), replayed([1, CRASH] * 50)
    assert [each.summary().metrics["score"].mean for each in (steady, crashing)] == [0.8, 0.5]
    comparison = eb.compare(steady, crashing)
    verdicts = {name: each.verdict for name, each in comparison.metrics.items()}
    assert (comparison.verdict, verdicts) == (
        "worse",
        {"score": "worse", "task_succeeded": "worse"},
    )
    assert "the task crashed" in comparison.regressions("score")[0].candidate_error
    with pytest.raises(eb.CheckFailed, match="'score' is worse"):
        eb.check(crashing, baseline=steady, max_errors=100)


def test_on_ten_examples_neither_verdict_nor_gate_prefers_the_crashing_task():
    steady, crashing = replayed([1] * 8 + [0] * 2), replayed([1, CRASH] * 5)
    comparison = eb.compare(steady, crashing)
    assert (comparison.verdict, comparison.metrics["score"].difference) == ("inconclusive", -0.3)
    assert "too few to tell" in str(comparison)
    with pytest.raises(eb.CheckFailed, match="Failed tasks: 5"):
        eb.check(crashing, baseline=steady)


@pytest.mark.parametrize("malformed", ["unreadable", None])
def test_a_mean_that_rises_by_leaving_examples_unscored_is_incomplete(malformed):
    old, new = replayed([1] * 55 + [0] * 45), replayed([1] * 70 + [malformed] * 30)
    assert new.summary().metrics["score"].mean == 1
    assert eb.compare(old, new).verdict == "incomplete"
    with pytest.raises(eb.CheckFailed, match="more examples unscored"):
        eb.check(new, baseline=old, max_errors=100, margin={"score": 0.5})


@pytest.mark.slow
def test_a_baselines_outage_hides_no_loss():
    old = replayed([CRASH] * 50 + ([1] * 20 + [0] * 5) * 18)
    new = replayed(([1] * 18 + [0] * 7) * 20)
    comparison = eb.compare(old, new)
    assert (comparison.verdict, comparison.metrics["score"].difference) == ("worse", 0)
    assert "fell from 0.800 to 0.720 on the tasks that both completed" in str(comparison)
    with pytest.raises(eb.CheckFailed, match="more than its margin"):
        eb.check(new, baseline=old, margin={"score": 0.06})


@pytest.mark.slow
def test_one_collapsed_topic_makes_a_rising_mean_worse():
    def topic(n):
        return {"topic": "abc"[n // 20]}

    old, new = replayed([0] * 40 + [1] * 20), replayed([1] * 40 + [0] * 20, metadata=topic)
    assert eb.compare(old, new).verdict == "better"
    comparison = eb.compare(old, new, by="topic")
    verdicts = {name: part.verdict for name, part in comparison.slices.items()}
    assert verdicts == {"a": "better", "b": "better", "c": "worse"}
    assert (comparison.verdict, comparison.paired, comparison.unpaired) == ("worse", 60, 0)
    assert "where topic is c" in str(comparison).splitlines()[0]
    assert comparison.slices["a"].regressions("score") == []
    assert "different dataset versions" in comparison.warnings[0]
    for margin in (None, {"score": 0.1}):
        with pytest.raises(eb.CheckFailed, match="where topic is 'c'"):
            eb.check(new, baseline=old, by="topic", margin=margin)


def test_a_renamed_evaluator_is_incomplete_and_an_edited_one_warns():
    old = replayed([1, 0])
    assert eb.compare(old, replayed([1, 0], {"renamed": score})).verdict == "incomplete"
    assert eb.compare(old, replayed([1, 0])).warnings == []
    edited = replayed([1, 0], {"score": lambda output: 1 - output})
    assert "different code for the evaluator 'score'" in str(eb.compare(old, edited))


def test_a_baselines_name_never_means_the_candidate():
    old, new = replayed([1] * 8, name="main"), replayed([0] * 8, name="main")
    comparison = eb.compare("main", "main")
    assert (comparison.baseline.id, comparison.candidate.id) == (old.id, new.id)


def test_examples_pair_by_id_across_stores_unless_they_changed():
    old = run(numbers(10), double, [correct], client="one.db")
    rows = numbers(12)[:0:-1]
    rows[-1]["expected"] = 5
    run(rows, lambda n: n * 2 * (n != 4), [correct], client="two.db", experiment_name="new")
    comparison = eb.compare(old, "new", client="two.db")
    assert (comparison.paired, comparison.unpaired) == (8, 4)
    (change,) = comparison.regressions("correct")
    assert (change.example.id, change.baseline_output, change.candidate_output) == ("4", 8, 0)
    unrelated = run([{"input": "x"}], str.upper, [correct])
    assert str(eb.compare(old, unrelated)).startswith("Incomplete")


def test_a_minimised_metric_is_worse_when_it_rises_and_failures_share_one_worst():
    length = [eb.as_evaluator(score, direction="minimize")]
    old, new = replayed([CRASH, *[2] * 19], length), replayed([CRASH, *range(3, 22)], length)
    comparison = eb.compare(old, new)
    found = comparison.metrics["score"]
    assert (found.verdict, found.regressed, found.improved, found.difference) == (
        "worse",
        19,
        0,
        9.5,
    )
    changes = comparison.regressions("score")
    assert [each.difference for each in changes] == list(range(19, 0, -1))
    assert [changes[-1], *changes[1:3]] == [list(changes)[at] for at in (-1, 1, 2)]


def test_a_change_shows_the_repetitions_that_differ():
    old, new = replayed([(0, 1, 0), (0, 0, 0)]), replayed([(0, 0), (0, 1)])
    (lost,), (won,) = (
        each("score")
        for each in (eb.compare(old, new).regressions, eb.compare(old, new).improvements)
    )
    assert old.runs[lost.baseline_run_id].repetition == 2
    assert (won.candidate, won.candidate_output) == (0.5, 1)


def test_metrics_are_corrected_together_and_those_named_decide():
    evaluators = fields("a", "b", "still", "label")
    old = replayed([{"a": 0, "b": n % 2, "still": 1, "label": "x"} for n in range(12)], evaluators)
    outputs = [{"a": n < 6, "b": 1 - n % 2, "still": 1, "label": "y"} for n in range(12)]
    new = replayed(outputs, evaluators)
    together = eb.compare(old, new)
    assert list(together.metrics) == ["a", "b", "still"]
    assert (together.verdict, together.metrics["a"].adjusted_p_value) == ("inconclusive", 1 / 16)
    assert eb.compare(old, new, metrics=["a"]).verdict == "better"
    with pytest.raises(eb.UsageError, match="labels and no scores"):
        eb.compare(old, new, metrics=["label"])


def test_clusters_count_as_one_each():
    def document(n):
        return {"document": n // 10}

    old, new = (replayed(each, metadata=document) for each in ([0] * 80, [1] * 30 + [0] * 50))
    assert eb.compare(old, new).verdict == "better"
    assert eb.compare(old, new, cluster="document").verdict == "inconclusive"


def test_a_constant_shift_has_the_sign_tests_p_and_no_interval():
    old, new = (replayed([n / 10 + shift for n in range(5)]) for shift in (0, 0.1))
    found = eb.compare(old, new).metrics["score"]
    assert (found.p_value, found.interval, found.verdict) == (1 / 16, None, "inconclusive")


@pytest.mark.slow
def test_inconclusive_says_what_could_have_been_found():
    old, new = replayed([0] * 12 + [1] * 88), replayed([1] * 92 + [0] * 8)
    comparison = eb.compare(old, new)
    found, variance = comparison.metrics["score"], (20 - 100 * 0.04**2) / 99
    assert found.detectable == pytest.approx(2.801585 * (variance / 100) ** 0.5)
    assert found.examples_needed == 984
    assert "about 0.125; the observed +0.040 would need about 980" in str(comparison)
    tiny = eb.compare(replayed([1, 0, 0]), replayed([0, 1, 1]))
    assert "3 examples cannot be relied on to find a change of any size" in str(tiny)


def test_peoples_labels_decide_only_when_named():
    old, new = replayed([1] * 8), replayed([1] * 8)
    for experiment, label in ((old, True), (new, False)):
        for each in list(experiment.runs.values())[:7]:
            eb.add_evaluation(each, "liked", label)
    assert list(eb.check(new, baseline=old).metrics) == ["score"]
    assert eb.compare(old, new, metrics=["liked"]).verdict == "worse"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["scor"]}, "Did you mean 'score'"),
        ({"metrics": []}, "one or more"),
        ({"by": "topic"}, "not a metadata key"),
        ({"cluster": ["a"]}, "one metadata key"),
        ({"alpha": 5}, "between 0 and 1"),
    ],
)
def test_a_wrong_call_names_its_fix(options, message):
    with pytest.raises(eb.UsageError, match=message):
        eb.compare(replayed([1]), replayed([1]), **options)


def test_users_text_stays_text_in_markdown_and_in_a_terminal():
    text = "<b>|`*[red]@me\n# \x1b[2J_a_"
    old, new = (
        run(
            [{"id": f"{n}{text}", "input": text, text: text} for n in range(8)],
            lambda input, mark=mark: mark + input,
            {text: lambda output: output.startswith("`")},
            experiment_name=mark + text,
        )
        for mark in ("`", "![x](y) www.x.y")
    )
    comparison = eb.compare(old, new, by=text)
    markdown = comparison.to_markdown()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("@me" in each.content for each in inline if each.type == "text")
    assert "<b>|`*[red]@me # \\x1b[2J_a_" in [each.content for each in inline]
    assert "[red]" in str(comparison)
    assert "\x1b" not in str(comparison) + markdown


@pytest.mark.slow
def test_markdown_fits_a_comment_however_many_slices_and_long_outputs():
    old, new = (
        replayed([letter * 5000] * 400, {"a": lambda x: "a" in x}, metadata=lambda n: {"n": n // 2})
        for letter in "ab"
    )
    markdown = eb.compare(old, new, by="n").to_markdown()
    assert len(markdown) < 10_000
    assert "170 more rows" in markdown


def test_a_narrow_terminal_keeps_each_row_on_one_line(capsys):
    old, new = (replayed([each] * 30, metadata=lambda n: {"team": "returns"}) for each in (0, 1))
    Console(width=80).print(eb.compare(old, new, by="team"))
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("returns"))
    assert "[+0.773, +1.000]" in row


def test_the_command_prints_text_json_or_markdown(cli):
    replayed([1] * 8, name="old")
    replayed([0] * 8, name="new")
    assert cli("compare", "old", "new").stdout.startswith("Worse: new falls behind old")
    assert (
        cli("compare", "old", "new", "--markdown").stdout == eb.compare("old", "new").to_markdown()
    )
    assert json.loads(cli("compare", "old", "new", "--json").stdout)["metrics"]["score"]["n"] == 8
    cli("compare", "old", "new", "--json", "--markdown", code=2)


@pytest.mark.slow
def test_the_demo_ends_in_a_verdict_by_slice(cli):
    assert "where team is returns" in cli("demo").stdout
    comparison = json.loads(cli("demo", "--json").stdout)["comparison"]
    assert (comparison["verdict"], comparison["metrics"]["correct"]["verdict"]) == (
        "worse",
        "better",
    )


def test_labels_and_summary_evaluators_are_said_to_be_left_out():
    def variety(outputs):
        return len(set(outputs))

    evaluators = {"score": score, "word": lambda output: "fine"}
    old, new = (replayed([1, 0], evaluators, summary_evaluators=[variety]) for _ in range(2))
    eb.add_evaluation(next(iter(old.runs.values())), "checked", "right")
    (warning,) = eb.compare(old, new).warnings
    assert warning.startswith(
        "Not compared: 'word' (labels without scores), 'variety' (a summary evaluator)."
    )
    assert eb.compare(old, new, metrics=["task_latency"]).warnings == []
