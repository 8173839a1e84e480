"""A model as the judge of one output."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evalbook.binding.evaluator import Evaluator, Identity, folded
from evalbook.binding.signature import EVALUATOR_OFFER
from evalbook.errors import UsageError
from evalbook.evaluators.fields import Fields
from evalbook.evaluators.judges.asking import JudgeModel, ask
from evalbook.evaluators.judges.prompts import EXPECTED_NAMES, OUTPUT_NAMES, Template
from evalbook.records import EvaluationResult

_MAX_SCALE_SPAN = 100


def llm_judge(
    prompt: str,
    *,
    model: str,
    choices: Mapping[str, float] | None = None,
    scale: tuple[int, int] | None = None,
    llm: Any = None,
    cache: bool = False,
    name: str = "llm_judge",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """Ask a model for a verdict: one of `choices`, or a whole number on `scale`.

    Args:
        prompt: Its `{output}` or `{input[question]}` are filled from the evaluator names. An
            image's data URL in one of them is sent as an image.
        model: The model's name at the endpoint.
        choices: The score of each verdict.
        scale: In place of `choices`, the lowest and the highest score.
        llm: An OpenAI or Anthropic client, or a function from messages to text, sync or async.
            The default is made from the `OPENAI_*` variables.
        cache: Wrap the client with `evalbook.cached`, so that no verdict is paid for twice.
        name: The metric's name.
        output_key: The field of the output that `{output}` shows.
        expected_key: The field of the expected value that `{expected}` shows.

    >>> prompt = "Is this reply polite? {output}"
    >>> llm_judge(prompt, model="gpt-4o-mini", choices={"yes": 1, "no": 0}).bounds
    (0.0, 1.0)
    """
    fields = Fields(output_key, expected_key, unwrap=False)
    template = Template.parse(prompt, EVALUATOR_OFFER.names, fields)
    _require_variables(template)
    scores = _scores(choices, scale)
    judge = JudgeModel.of("llm_judge", model, llm, cache)

    async def evaluate(**names: Any) -> EvaluationResult:
        if missing := [each for each in template.names if each not in names]:
            raise UsageError(f"The judge's prompt needs {missing[0]}=.")
        filled = template.fill(names.__getitem__)
        found = await ask(judge.client, model, filled, list(scores))
        return EvaluationResult(scores[found.label], found.label, found.explanation)

    bounds = min(scores.values()), max(scores.values())
    settings = {"template": template, "scores": scores, "model": model, "llm": llm}
    identity = Identity("llm_judge", settings, version=3)
    made = judge.evaluator(
        evaluate, template.names, identity, name, bounds, template.require_supplied
    )
    return replace(made, choices=scores)


def _require_variables(template: Template) -> None:
    if not template.names:
        raise UsageError(
            "The prompt has no variable, so the judge would see nothing of a run. "
            "Put {output} in it, and do not write it as an f-string."
        )
    for option, names in (("output_key", OUTPUT_NAMES), ("expected_key", EXPECTED_NAMES)):
        if getattr(template.fields, option) is not None and not {*names} & {*template.names}:
            raise UsageError(f"{option} is given, but the prompt has no {{{names[0]}}}.")
    if not {*OUTPUT_NAMES, "trace"} & {*template.names}:
        raise UsageError(
            "The prompt shows neither {output} nor {trace}, so the judge would not see what the "
            "task did. Put one of them in it."
        )


def _scores(choices: Any, scale: Any) -> dict[str, float]:
    """The score of each verdict."""
    if (choices is None) == (scale is None):
        raise UsageError(
            'Give the judge either choices={"right": 1, "wrong": 0} or scale=(1, 5), and not both.'
        )
    if choices is None:
        return _scale_scores(scale)
    if not isinstance(choices, Mapping) or not all(map(_is_choice, choices.items())):
        raise UsageError(
            f'choices must give each label a number, as {{"right": 1, "wrong": 0}} does, '
            f"not {choices!r}."
        )
    if len(set(choices.values())) < 2:
        raise UsageError(f"choices needs at least two different scores, not {choices!r}.")
    if len(set(map(folded, choices))) < len(choices):
        raise UsageError(
            f"Two choices differ only in case or spaces. Name them apart: {choices!r}."
        )
    return {label: float(score) for label, score in choices.items()}


def _is_choice(choice: tuple[object, object]) -> bool:
    label, score = choice
    has_name = isinstance(label, str) and bool(label.strip())
    return has_name and isinstance(score, numbers.Real) and math.isfinite(score)


def _scale_scores(scale: Any) -> dict[str, float]:
    match scale:
        case (numbers.Integral(), numbers.Integral()) if 0 < scale[1] - scale[0] <= _MAX_SCALE_SPAN:
            return {str(step): float(step) for step in range(scale[0], scale[1] + 1)}
    raise UsageError(
        f"scale must be two whole numbers, (low, high), at most {_MAX_SCALE_SPAN} apart, "
        f"not {scale!r}."
    )
