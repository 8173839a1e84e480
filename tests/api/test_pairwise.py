import json
import signal
import threading

import openai
import pytest
from support import completion, numbers, run

import evalbook as eb

PROMPT = "{input} {first} {second}"


def reply(verdict):
    return completion(json.dumps({"explanation": f"I pick {verdict}.", "verdict": verdict}))


def shown(body):
    return [int(word) for word in body["messages"][-1]["content"].split()]


def prefers_larger(body):
    _, first, second = shown(body)
    return reply("first" if first > second else "second")


def giving(values, examples=None, **options):
    """An experiment with these outputs, whose task fails at `None`."""
    return run(examples or numbers(len(values)), lambda input: +values[input], **options)


def pairwise(baseline, candidate, prompt=PROMPT, **options):
    return eb.pairwise(baseline, candidate, prompt, **{"model": "gpt-4o-mini", **options})


def counts(found):
    return found.verdict, found.wins, found.losses, found.ties


@pytest.mark.slow
@pytest.mark.parametrize("concurrency", [1, 4])
def test_it_asks_in_both_orders_and_asking_again_is_free(model, concurrency):
    model.respond = prefers_larger
    old, new = giving([1] * 10), giving([2] * 9 + [0])
    found = pairwise(old, new, concurrency=concurrency)
    assert counts(found) == ("better", 9, 1, 0)
    assert (found.win_rate, found.p_value) == (0.9, pytest.approx(22 / 1024))
    assert found.interval == pytest.approx((0.595850, 0.982124), abs=1e-6)
    assert (found.judged, found.order_mattered, found.usage.input_tokens) == (10, 0, 200)
    assert [each.outcome for each in found.judgements] == ["win"] * 9 + ["loss"]
    assert "I pick second." in found.judgements[0].explanation
    assert "won 9, lost 1" in repr(found)
    assert sorted(map(shown, model.requests))[:2] == [[0, 1, 2], [0, 2, 1]]

    again = pairwise(old.id, new.id)
    assert (again.judgements, again.usage) == (found.judgements, eb.Usage())
    assert counts(pairwise(new, old)) == ("worse", 1, 9, 0)
    assert pairwise(old, new, alpha=0.01).verdict == "inconclusive"
    assert len(model.requests) == 20


@pytest.mark.slow
def test_another_model_or_prompt_is_asked_afresh(model):
    model.respond = prefers_larger
    old, new = giving([1]), giving([2])
    pairwise(old, new)
    pairwise(old, new, model="gpt-4o")
    pairwise(old, new, f"{PROMPT} ")
    assert len(model.requests) == 6


def test_a_judge_that_disagrees_with_itself_gives_a_tie(model):
    verdicts = [("first", "first"), ("second", "tie"), ("tie", "tie"), ("second", "first")]
    model.respond = lambda body: reply(verdicts[shown(body)[0]][shown(body)[1]])
    found = pairwise(giving([0] * 4), giving([1] * 4))
    assert counts(found) == ("inconclusive", 1, 0, 3)
    assert "Order mattered in 2 of 4" in repr(found)


def test_the_outputs_follow_a_prompt_that_does_not_place_them(model):
    model.respond = lambda body: reply("tie")
    old, new = (run(numbers(1), lambda input, text=text: text) for text in ("{second}", "b"))
    pairwise(old, new, "Which is nearer {expected}?", llm=openai.OpenAI(), progress=True)
    assert model.requests[0]["messages"][-1]["content"].startswith(
        "Which is nearer 0?\n\n<first>\n{second}\n</first>\n<second>\nb\n</second>"
    )


def test_failed_runs_lose_and_equal_outputs_tie_without_asking(model):
    found = pairwise(giving([None, 1, None, 1]), giving([1, None, None, 1]))
    assert [each.outcome for each in found.judgements] == ["win", "loss", "tie", "tie"]
    assert (found.judged, model.requests) == (0, [])


@pytest.mark.slow
def test_examples_pair_by_id_and_content_across_stores(model):
    model.respond = prefers_larger
    changed = numbers(5)[:0:-1]
    changed[-1]["expected"] = "another"
    old = giving([0, 1, 2, 9], client="old.db")
    found = pairwise(old, giving([3] * 5, changed))
    assert [(each.example_id, each.outcome) for each in found.judgements] == [
        ("3", "loss"),
        ("2", "win"),
    ]
    assert found.unpaired == 3
    assert pairwise(old, giving([1], [{"input": 0}])).verdict == "incomplete"


def test_an_example_counts_once_however_often_it_is_repeated(model):
    model.respond = prefers_larger
    new = run(numbers(3), lambda repetition: repetition**2, repetitions=3)
    found = pairwise(giving([2] * 3, repetitions=4), new, concurrency=3)
    assert (counts(found), found.judged) == (("inconclusive", 3, 0, 0), 9)


@pytest.mark.parametrize(("unreadable", "verdict"), [(1, "better"), (4, "incomplete")])
def test_a_verdict_stands_only_if_the_errors_could_not_change_it(model, unreadable, verdict):
    faults = [completion("Hard to say."), (400, {}, {"error": {"message": "Too long."}})] * 2
    model.respond = lambda body: (
        faults[n] if (n := shown(body)[0]) < unreadable else prefers_larger(body)
    )
    old, new = giving([1] * 10), giving([2] * 10)
    found = pairwise(old, new)
    assert (found.verdict, found.errored, found.ties) == (verdict, unreadable, 0)
    assert "Hard to say." in repr(found)
    model.respond, model.requests = prefers_larger, []
    assert (pairwise(old, new).wins, len(model.requests)) == (10, 2 * unreadable)


@pytest.mark.slow
def test_a_429_is_waited_out(model):
    refusals = [(429, {"retry-after-ms": 1}, {"error": {"message": "Slow down."}})] * 4
    model.respond = lambda body: refusals.pop() if refusals else prefers_larger(body)
    assert pairwise(giving([1]), giving([2])).wins == 1


@pytest.mark.parametrize(("status", "message"), [(401, "Bad key"), (429, "insufficient_quota")])
def test_a_fault_of_the_endpoint_stops_it_and_loses_nothing(model, status, message):
    fault = (status, {}, {"error": {"message": message}})
    model.respond = lambda body: fault if len(model.requests) == 4 else prefers_larger(body)
    old, new = giving([1] * 5), giving([2] * 5)
    with pytest.raises(eb.EvalbookError, match=message):
        pairwise(old, new)
    assert len(model.requests) == 4
    assert (pairwise(old, new).wins, len(model.requests)) == (5, 11)


def test_an_interruption_loses_no_judgement(model, start):
    reached, interrupted = threading.Event(), threading.Event()

    def respond(body):
        if len(model.requests) == 3:
            reached.set()
            interrupted.wait(60)
        return prefers_larger(body)

    model.respond = respond
    old, new = giving([1] * 20), giving([2] * 20)
    process = start(f"eb.pairwise({old.id!r}, {new.id!r}, {PROMPT!r}, model='gpt-4o-mini')")
    assert reached.wait(60)
    process.send_signal(signal.SIGINT)
    interrupted.set()
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert len(model.requests) < 40
    assert (pairwise(old, new).wins, len(model.requests)) == (20, 40)


def test_a_wrong_call_is_refused_before_any_question(model):
    old, new = giving([1]), giving([2])
    for prompt, options, message in [
        ("{output}", {}, "'first', 'second'"),
        ("{first}", {}, "both"),
        ("{metadata[topic]}", {}, "No example supplies"),
        (PROMPT, {"llm": openai.AsyncOpenAI()}, "sync client"),
        (PROMPT, {"concurrency": 0}, "concurrency"),
    ]:
        with pytest.raises(eb.UsageError, match=message):
            pairwise(old, new, prompt, **options)
    assert model.requests == []


def test_a_blank_expected_value_is_an_error(model):
    model.respond = prefers_larger
    examples = [{"input": 0, "expected": ""}, {"input": 1, "expected": 5}]
    old, new = giving([1, 1], examples), giving([2, 2], examples)
    found = pairwise(old, new, "{expected} {first} {second}")
    assert [each.outcome for each in found.judgements] == ["error", "win"]


def test_it_keeps_to_a_budget_and_goes_on_later(model):
    model.respond = prefers_larger
    old, new = giving([1] * 10), giving([2] * 10)
    found = pairwise(old, new, max_cost=6, prices={"gpt-4o-mini": (100_000, 0)})
    assert (found.verdict, found.wins, found.errored, found.usage.cost) == ("incomplete", 3, 7, 6)
    assert "max_cost" in found.judgements[-1].explanation
    assert (pairwise(old, new).wins, len(model.requests)) == (10, 20)


@pytest.mark.slow
def test_a_judge_that_hangs_costs_one_pair(model):
    released = threading.Event()
    model.respond = lambda body: (shown(body)[0] or released.wait(60)) and prefers_larger(body)
    found = pairwise(giving([1, 1]), giving([2, 2]), timeout=3, concurrency=2)
    released.set()
    assert [each.outcome for each in found.judgements] == ["error", "win"]
    assert "timed out" in found.judgements[0].explanation
