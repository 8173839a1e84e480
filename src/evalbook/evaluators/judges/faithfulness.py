"""A judge that checks each claim of an answer against the passages that were retrieved."""

from collections.abc import Sequence
from typing import Any

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError
from evalbook.evaluators.fields import Fields, field_among, unpacked
from evalbook.evaluators.judges.asking import (
    TEXT,
    JudgeModel,
    ask_for,
    instructed,
    member,
    object_schema,
    read_verdict,
    require_key,
    sections,
    verdict_schema,
    verdict_wording,
    without_field,
)
from evalbook.records import EvaluationResult, Span
from evalbook.tracing.steps import role_of
from evalbook.tracing.task_trace import TaskTrace, steps_of
from evalbook.values import Json

_LABELS = ("supported", "unsupported")
_TEXT_KEYS = ("text", "content", "page_content", "contents", "passage", "documents")
_NOT_TEXT_KEYS = ("id", "ids", "score", "metadata")
_NO_TEXT = ("", "none", "null", "nan", "n/a", "#n/a")
_CLAIMS = {"type": "array", "items": verdict_schema(_LABELS, claim=TEXT)}
_REPLY = (
    "List each claim that the response makes, and check it against the passages alone. A claim "
    "is supported if the passages state it or it follows directly from them. One that goes beyond "
    "them is unsupported, even if you know it to be true. A greeting, a question or saying that "
    'one does not know is no claim. Reply with one JSON object, whose "claims" is a list of '
    f'objects. Each opens with "claim": one sentence that stands alone. {verdict_wording(_LABELS)}'
)


def faithfulness(
    *,
    model: str,
    llm: Any = None,
    context_key: str | None = None,
    cache: bool = False,
    name: str = "faithfulness",
    output_key: str | None = None,
) -> Evaluator:
    """The share of the answer's claims that the passages support. One with no claim is skipped.

    Args:
        model: The model's name at the endpoint.
        llm: As for `llm_judge`.
        context_key: The field that holds the passages, in the output, the input or the metadata.
            By default they are the documents of the run's retriever spans.
        cache: Wrap the client with `evalbook.cached`, so that no verdict is paid for twice.
        name: The metric's name.
        output_key: The field of the output that holds the answer.

    >>> faithfulness(model="gpt-4o-mini", context_key="passages").bounds
    (0.0, 1.0)
    """
    fields, judge = Fields(output_key), JudgeModel.of("faithfulness", model, llm, cache)
    if context_key is not None:
        require_key("context_key", context_key)

    async def evaluate(
        *, output: Json, input: Json = None, metadata: Any = None, trace: Sequence[Span] = ()
    ) -> EvaluationResult:
        if context_key is None:
            passages = _retrieved(TaskTrace(trace))
        else:
            holders = {"output": output, "input": input, "metadata": metadata}
            passages = unpacked(field_among(context_key, holders))
        answer = fields.output(without_field(context_key, output))
        claims = []
        if answer is not None and str(answer).strip():
            request = without_field(context_key, input)
            messages = instructed(
                sections(request=request, passages=passages, response=answer), _REPLY
            )
            schema = object_schema({"claims": _CLAIMS})
            claims = await ask_for(judge.client, model, messages, schema, _read)
        if not claims:
            return EvaluationResult(explanation="The answer makes no claim.")
        # With no passage nothing is supported, whatever the model knows.
        has_passages = _says_something(passages)
        unsupported = [claim for claim, holds in claims if not (holds and has_passages)]
        supported = len(claims) - len(unsupported)
        why = f"{supported} of {len(claims)} claims are supported."
        why += "" if has_passages else " The passages are empty."
        why += "".join(f"\nUnsupported: {claim}" for claim in unsupported)
        return EvaluationResult(supported / len(claims), None, why)

    settings = {"context_key": context_key, "fields": fields, "model": model, "llm": llm}
    parameters = ["input", "output", "trace" if context_key is None else "metadata"]
    identity = Identity("faithfulness", settings, version=2)
    return judge.evaluator(evaluate, parameters, identity, name)


def _retrieved(trace: TaskTrace) -> Json:
    if not any(role_of(span) == "retriever" for span in steps_of(trace)):
        raise DataError(
            "The trace has no retriever's span. Instrument the retriever, or return the passages "
            "with the answer and name their field with context_key=."
        )
    if any(each.content is None for each in trace.documents):
        raise DataError(
            "The retriever's span lacks its documents' content. Record it, or return the passages "
            "with the answer and name their field with context_key=."
        )
    return list(dict.fromkeys(each.content for each in trace.documents))


def _says_something(passages: Json) -> bool:
    """Blanks, separators, and the ids and scores of documents without text, do not."""
    if isinstance(passages, dict):
        keys = passages.keys() & _TEXT_KEYS or passages.keys() - _NOT_TEXT_KEYS
        return any(_says_something(passages[key]) for key in keys)
    if isinstance(passages, list):
        return any(map(_says_something, passages))
    text = str(passages).strip().lower()
    return text not in _NO_TEXT and any(map(str.isalnum, text))


def _read(reply: object) -> list[tuple[str, bool]]:
    """Each claim once, with whether it is supported every time."""
    if not isinstance(listed := member(reply, "claims"), list):
        raise ValueError("its claims are not a list")
    claims: dict[str, bool] = {}
    for each in listed:
        if not isinstance(claim := member(each, "claim"), str) or not claim.strip():
            raise ValueError("one of its claims has no text")
        holds = read_verdict(each, _LABELS).label == "supported"
        claims[claim] = claims.get(claim, True) and holds
    return list(claims.items())
