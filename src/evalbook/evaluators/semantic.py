"""Compares what two texts mean, by the cosine of their embeddings."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from evalbook.binding.evaluator import Evaluator, Identity, as_evaluator
from evalbook.errors import DataError, UsageError, require_extra
from evalbook.evaluators.encoder import encoder_for, require_source
from evalbook.evaluators.fields import Fields, single_texts
from evalbook.evaluators.judges.models import (
    fitted_to,
    request,
    require_client,
    require_model,
    with_cache,
)
from evalbook.records import EvaluationResult
from evalbook.values import Json

_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
_ENDPOINT_MODEL = "text-embedding-3-small"


def semantic_similarity(
    model: str | os.PathLike[str] | None = None,
    llm: Any = None,
    *,
    cache: bool = False,
    name: str = "semantic_similarity",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """The cosine, from -1 to 1, between the embeddings of the output and the expected text.

    A local model needs the `embeddings` extra, a `tokenizer.json`, and an `onnx/model.onnx` made
    for mean pooling. It runs on the CPU, and averages pieces of 256 tokens.

    Args:
        model: A folder or a name on the Hugging Face Hub, by default `Xenova/all-MiniLM-L6-v2`,
            which is downloaded on first use. With `llm`, a model of that endpoint, by default
            `text-embedding-3-small`.
        llm: An OpenAI client, sync or async.
        cache: Wrap the client with `evalbook.cached`, so that no embedding is paid for twice.
        name: The metric's name.
        output_key: The field of the output to compare.
        expected_key: The field of the expected value to compare.

    >>> from openai import OpenAI
    >>> semantic_similarity(llm=OpenAI(api_key="unused")).bounds
    (-1.0, 1.0)
    """
    fields = Fields(output_key, expected_key)
    if model is None:
        model = _LOCAL_MODEL if llm is None else _ENDPOINT_MODEL
    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    require_model(source)
    client = with_cache(llm, cache)
    if llm is None and cache:
        raise UsageError(
            "cache=True is for an endpoint, and the local model costs nothing. "
            "Pass llm= too, or leave it out."
        )
    if llm is None:
        modules = ("onnxruntime", "tokenizers", "huggingface_hub")
        require_extra("embeddings", "semantic_similarity", *modules)
        require_source(source)
    else:
        require_client(llm, "semantic_similarity", embeds=True)

    async def evaluate(output: Json, expected: Json) -> EvaluationResult:
        given, wanted = single_texts(fields, output, expected)
        if not wanted.strip():
            raise DataError("The expected text is blank, so it has no meaning to compare with.")
        if not given.strip():
            return EvaluationResult(0.0, explanation="The output is blank.")
        cosine = _cosine(*await _embed([given, wanted], source, client))
        return EvaluationResult(cosine, explanation=f"The cosine is {cosine:.3f}, by {source}.")

    def precheck(examples: object) -> None:
        if llm is None:
            encoder_for(source)

    settings = {"fields": fields, "source": source, "llm": llm}
    identity = Identity("semantic_similarity", settings, version=2)
    evaluator = as_evaluator(identity.attach(fitted_to(llm, evaluate)), name=name, bounds=(-1, 1))
    return replace(evaluator, precheck=precheck)


async def _embed(texts: list[str], model: str, llm: Any) -> list[Any]:
    if llm is None:
        return list(map(encoder_for(model).embed, texts))
    reply = await request(llm, "EMBEDDING", model=model, input=texts)
    if len(reply.data) != len(texts):
        raise DataError(f"The endpoint gave {len(reply.data)} embeddings for {len(texts)} texts.")
    return [np.array(each.embedding, dtype=float) for each in reply.data]


def _cosine(one: Any, other: Any) -> float:
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    if not 0 < lengths < np.inf:
        raise DataError("The model gave an embedding that is all zeros, or not finite.")
    return float(np.clip(one @ other / lengths, -1, 1))  # Rounding can pass 1.
