"""The five metrics of retrieval, against trec_eval's own."""

import random
from collections import defaultdict

import pytest
import pytrec_eval
from opentelemetry import trace
from support import only_run, public_data, run

import evalbook as eb
from evalbook import evaluators as ev


def scores(output, expected, k=10, **options):
    return {each.name: each.score for each in ev.retrieval(k, **options)(output, expected)}


def as_trec_eval_names(found, k=10):
    names = f"recall_{k}", f"P_{k}", f"ndcg_cut_{k}", "recip_rank", "map"
    return dict(zip(names, found.values(), strict=True))


def rows(name):
    return [line.split() for line in public_data(f"trec-eval/{name}").read_text().splitlines()]


@pytest.mark.parametrize(
    ("qrels", "printed", "least"),
    [("qrels.test", "out.test.aq", 1), ("qrels.rel_level", "out.test.aql", 2)],
)
def test_they_equal_trec_evals_on_its_test_files(qrels, printed, least):
    grades, found = defaultdict(dict), defaultdict(list)
    for query, _, document, grade in rows(qrels):
        grades[query][document] = int(grade)
    for query, _, document, _, score, _ in rows("results.test"):
        found[query].append((float(score), document))
    theirs = {(query, name): value for name, query, value, *_ in rows(printed)}
    for query in ("301", "302", "303"):
        ranked = [document for _, document in sorted(found[query], reverse=True)]
        # Its option -l raises the relevant grade for all but nDCG.
        relevant = [each for each, grade in grades[query].items() if grade >= least]
        ours = scores(ranked, relevant) | {"ndcg@10": scores(ranked, grades[query])["ndcg@10"]}
        for name, score in as_trec_eval_names(ours).items():
            assert f"{score:.4f}" == theirs[query, name]


@pytest.mark.slow
def test_they_equal_pytrec_evals_on_a_thousand_random_cases():
    rng, ids = random.Random(0), [f"d{n}" for n in range(40)]
    for _ in range(1000):
        grades = {each: rng.randint(0, 3) for each in rng.sample(ids, rng.randint(1, 15))}
        grades[rng.choice(ids)] = rng.randint(1, 3)
        ranked, k = rng.sample(ids, rng.randint(1, 30)), rng.choice([1, 3, 10, 50])
        measures = {f"recall.{k}", f"P.{k}", f"ndcg_cut.{k}", "recip_rank", "map"}
        theirs = pytrec_eval.RelevanceEvaluator({"q": grades}, measures).evaluate(
            {"q": {each: -float(rank) for rank, each in enumerate(ranked)}}
        )
        assert as_trec_eval_names(scores(ranked, grades, k), k) == pytest.approx(theirs["q"])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (["x", "x", "x", "7"], ["7", "7"]),
        ([{"id": "x"}, {"id": 7, "text": "七"}], {"relevant": [7.0]}),
        ({"ids": ["x", 7]}, {"7": 2}),
        ('["x", "7"]', '{"7": 1, "x": 0, "y": null}'),
        (["x", "7"], "7"),
        (["x", 7], {"doc_id": 7}),
        (["x", 7], {"relevant_id": "7.0"}),
        (["x", 7], "[7]"),
        (["x", "7"], "{'7': 2, 'x': 0}"),
        ([{"doc_id": "x"}, {"doc_id": 7}], {"query-id": 1, "corpus-id": 7, "score": 2}),
        (["x", 7], [{"id": "x", "relevance": 0}, {"id": 7, "relevance": 3}]),
        (["x", 7], [{"docid": "x", "is_relevant": False}, {"docid": 7, "is_relevant": True}]),
    ],
)
def test_the_forms_that_ids_come_in(output, expected):
    assert list(scores(output, expected, 2).values()) == pytest.approx(
        [1, 0.5, 0.63093, 0.5, 0.5], abs=1e-5
    )


@pytest.mark.parametrize(
    ("output", "expected", "message"),
    [
        (["a"], "a, b", "one id or several"),
        (["a"], {"ids": ["a"], "answer": "x"}, "expected_key="),
        ("An answer.", ["a"], "no retriever's span"),
        ([{"text": "a"}], ["a"], "neither an id"),
        (["a"], {"doc_ids": ["a"], "grades": [2]}, "expected_key="),
        (["a", "b", "c"], [0, 1, 0], "looks like grades"),
        ([7], {"page": 7}, "a grade or an id"),
        (["a"], [{"id": "a", "label": "no"}], "not a number"),
        (["a"], "[a]", "one id or several"),
        (["a"], None, "no expected value"),
    ],
)
def test_what_is_unclear_is_an_error(output, expected, message):
    with pytest.raises(eb.DataError, match=message):
        scores(output, expected)


def test_a_column_of_any_name_holds_ids():
    dataset = eb.create_dataset(
        "a", [{"q": "?", "page": 7}], input_keys=["q"], output_keys=["page"]
    )
    found = run(dataset, lambda input: [8, 7], [ev.retrieval()])
    assert found.summary().metrics["reciprocal_rank"].mean == 0.5


def test_nothing_retrieved_scores_0_and_nothing_relevant_is_skipped():
    examples = [{"input": [], "expected": ["a"]}, {"input": ["a"], "expected": []}]
    both = [ev.retrieval(3), ev.retrieval(3, name="again")]
    metrics = run(examples, lambda input: input, both).summary().metrics
    assert len(metrics) == 10 and "again.ndcg@3" in metrics
    assert {(each.mean, each.scored, each.skipped) for each in metrics.values()} == {(0, 1, 1)}


@pytest.mark.slow
def test_ids_come_from_the_outermost_retriever_of_the_last_attempt():
    def retrieving(*ids):
        found = {f"retrieval.documents.{n}.document.id": each for n, each in enumerate(ids)}
        attributes = {"openinference.span.kind": "RETRIEVER", **found}
        return trace.get_tracer("test").start_as_current_span("search", attributes=attributes)

    attempts = iter([["right"], [*"abcdefghij", "right"]])

    def task(input):
        with retrieving(*(ids := next(attempts))), retrieving("right"):
            return f"An answer from {1 / (len(ids) - 1)}."

    found = only_run(run([{"input": 1, "expected": ["right"]}], task, [ev.retrieval()], retries=1))
    assert found.evaluations["reciprocal_rank"].result.score == 1 / 11
