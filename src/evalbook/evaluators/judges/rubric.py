"""A judge that answers several questions about an output in one call."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from evalbook.binding.evaluator import Evaluator, Identity, read_metric_name
from evalbook.errors import DataError, EvalbookError, UsageError
from evalbook.evaluators.fields import Fields, field_among, quoted, unpacked
from evalbook.evaluators.judges.asking import (
    JudgeModel,
    Verdict,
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
from evalbook.records import EvaluationResult, Example
from evalbook.values import Json

_LABELS = ("yes", "no")
_REPLY = (
    "Say whether the response meets each of the numbered criteria, taken alone. Reply with one "
    'JSON object, with a key for each criterion: "criterion_1", "criterion_2" and so on. '
    f"Each holds an object. {verdict_wording(_LABELS)}"
)


class _Criterion(NamedTuple):
    metric: str | None
    question: str


def rubric(
    criteria: Mapping[str, str] | str,
    *,
    model: str,
    llm: Any = None,
    cache: bool = False,
    name: str = "rubric",
    output_key: str | None = None,
) -> Evaluator:
    """Ask a model several yes-or-no questions at once: a metric for each, and the share met.

    The model sees the input, the output, and the expected value if there is one.

    Args:
        criteria: `{name: question}`, where "yes" is good. Or the key, in the metadata, expected
            value or input, of each example's own: such a dict, or a list of questions.
        model: The model's name at the endpoint.
        llm: As for `llm_judge`.
        cache: Wrap the client with `evalbook.cached`, so that no verdict is paid for twice.
        name: The overall metric's name. Any other than the default also comes before each
            criterion's, as in `tone.polite`.
        output_key: The field of the output that the model sees.

    >>> rubric({"polite": "Is it polite?", "brief": "Is it brief?"}, model="gpt-4o-mini").bounds
    (0.0, 1.0)
    """
    fields, judge = Fields(output_key), JudgeModel.of("rubric", model, llm, cache)
    key = criteria if isinstance(criteria, str) else None
    shared = [] if isinstance(criteria, str) else _shared(criteria, name)
    if key is not None:
        require_key("criteria", key)

    def criteria_of(input: Json, expected: Json, metadata: Any) -> list[_Criterion]:
        holders = {"metadata": metadata, "expected value": expected, "input": input}
        return shared if key is None else _read(unpacked(field_among(key, holders)), name)

    async def evaluate(
        *, output: Json, input: Json = None, expected: Json = None, metadata: Any = None
    ) -> list[EvaluationResult]:
        if not (asked := criteria_of(input, expected, metadata)):
            return []
        prompt = sections(
            request=input,
            reference=without_field(key, expected),
            response="" if (answer := fields.output(output)) is None else answer,
            criteria="\n".join(f"{n}. {each.question}" for n, each in enumerate(asked, 1)),
        )
        # Numbers, since a provider may not take any name as a key.
        keys = [f"criterion_{n + 1}" for n in range(len(asked))]
        verdicts = await ask_for(
            judge.client,
            model,
            instructed(prompt, _REPLY),
            object_schema(dict.fromkeys(keys, verdict_schema(_LABELS))),
            lambda reply: [read_verdict(member(reply, each), _LABELS) for each in keys],
        )
        return _results(list(zip(asked, verdicts, strict=True)), name)

    def check(examples: Iterable[Example]) -> None:
        """Refuse a key that no example has. One that only some lack fails there."""
        problem = None
        for example in examples:
            try:
                criteria_of(example.input, example.output, example.metadata)
                return
            except DataError as error:
                problem = problem or error
        if problem:
            raise UsageError(f"No example has criteria under {key!r}. {problem}")

    settings = {
        "criteria": key or shared,
        "fields": fields,
        "model": model,
        "llm": llm,
        "name": name,
    }
    parameters = ["input", "output", "expected", *["metadata"] * bool(key)]
    identity = Identity("rubric", settings, version=2)
    return judge.evaluator(evaluate, parameters, identity, name, check=check)


def _shared(criteria: object, name: str) -> list[_Criterion]:
    if not isinstance(criteria, Mapping) or not criteria or None in criteria.values():
        raise UsageError(
            'criteria must be {"name": "question", ...}, or the key that holds each example\'s '
            f"own, not {criteria!r}."
        )
    try:
        return _read(criteria, name)
    except DataError as error:
        raise UsageError(str(error)) from None


def _read(criteria: Any, name: str) -> list[_Criterion]:
    prefix = "" if name == "rubric" else f"{name}."
    if isinstance(criteria, Mapping):
        try:
            # Parquet and polars give each row the keys of every other row, as nulls.
            named = {read_metric_name(k): each for k, each in criteria.items() if each is not None}
        except EvalbookError as error:
            raise DataError(str(error)) from None
        found = [_Criterion(prefix + key, each) for key, each in named.items()]
    else:
        found = [
            _Criterion(None, each)
            for each in (criteria if isinstance(criteria, list) else [criteria])
        ]
    for metric, question in found:
        if not isinstance(question, str) or not question.strip():
            raise DataError(f"A criterion must be a question in words, not {quoted(question)}.")
        if metric == name:
            raise DataError(f"{name!r} is the overall metric. Give the criterion another name.")
    return found


def _results(answers: list[tuple[_Criterion, Verdict]], name: str) -> list[EvaluationResult]:
    unmet = [
        f"\nNot met: {criterion.metric or criterion.question} ({verdict.explanation})"
        for criterion, verdict in answers
        if verdict.label == "no"
    ]
    met = len(answers) - len(unmet)
    why = f"{met} of {len(answers)} criteria are met.{''.join(unmet)}"
    return [
        EvaluationResult(met / len(answers), None, why, name=name),
        *(
            EvaluationResult(float(verdict.label == "yes"), *verdict, name=criterion.metric)
            for criterion, verdict in answers
            if criterion.metric
        ),
    ]
