import os
from pathlib import Path

import cloudpickle
import openai
import pytest
from support import only_run, run

import evalbook as eb
from evalbook.evaluators import semantic_similarity

EXPECTED = "How do I reset my password?"
PARAPHRASE, UNRELATED = "I forgot my login and need a new one.", "Penguins huddle to keep warm."


@pytest.fixture
def local():
    evaluator = semantic_similarity()
    try:
        evaluator.precheck([])
    except eb.DataError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    return evaluator


@pytest.mark.slow
def test_the_real_model_ranks_a_paraphrase_above_an_unrelated_sentence(local):
    examples = [{"input": each, "expected": EXPECTED} for each in (EXPECTED, PARAPHRASE, UNRELATED)]
    pickled = cloudpickle.loads(cloudpickle.dumps(local))
    experiment = run(examples, lambda input: input, [pickled], concurrency=3)
    same, paraphrase, unrelated = (each.result.score for each in experiment.evaluation_runs)
    print(same, paraphrase, unrelated)
    assert same == pytest.approx(1)
    assert paraphrase > 0.5 > 0.2 > unrelated
    assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


@pytest.mark.slow
def test_the_end_of_a_long_text_counts(local):
    start = f"{UNRELATED} " * 80
    near, far = (
        local(output=start + each * 40, expected=EXPECTED) for each in (PARAPHRASE, UNRELATED)
    )
    assert near.score > far.score + 0.1


@pytest.mark.slow
def test_a_model_is_read_from_a_folder(local, home):
    from huggingface_hub import try_to_load_from_cache

    folder = Path(try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    values = {"output": PARAPHRASE, "expected": EXPECTED}
    assert semantic_similarity(folder)(**values).score == pytest.approx(local(**values).score)
    with pytest.raises(eb.DataError, match=r"needs tokenizer\.json"):
        semantic_similarity(home)(**values)
    with pytest.raises(eb.UsageError, match="neither a folder"):
        semantic_similarity(home / "absent")


@pytest.mark.parametrize("client", [openai.OpenAI, openai.AsyncOpenAI])
def test_an_endpoints_embeddings_are_compared_and_their_tokens_counted(model, client):
    vectors = {"a": [3.0, 4.0], "b": [-2.0, 0.0]}
    model.respond = lambda body: {
        "model": body["model"],
        "data": [{"index": n, "embedding": vectors[each]} for n, each in enumerate(body["input"])],
        "usage": {"prompt_tokens": 7, "total_tokens": 7},
    }
    evaluator = semantic_similarity("embedder", client(), name="near")
    experiment = run(
        [{"input": "a", "expected": "b"}], str.lower, [evaluator], prices={"embedder": (1e6, 0)}
    )
    found = only_run(experiment).evaluations["near"]
    assert (found.result.score, found.usage) == (pytest.approx(-0.6), eb.Usage(7, 0, 7))


def test_a_blank_output_is_unrelated_and_a_missing_expected_value_is_an_error(model):
    evaluator = semantic_similarity(llm=openai.OpenAI())
    assert evaluator(output=" ", expected="a").score == 0
    with pytest.raises(eb.DataError, match="no expected value"):
        evaluator(output="a", expected=None)
    assert model.requests == []
