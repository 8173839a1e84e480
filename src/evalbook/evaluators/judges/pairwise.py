"""Asks a model which of two outputs is better. No question is paid for twice."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

from evalbook.caching.calls import finish
from evalbook.engine.calls import SLOW_DOWN, Failure
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import Fields
from evalbook.evaluators.judges.asking import Verdict, ask, messages_for
from evalbook.evaluators.judges.models import ReplyError, client_or_default
from evalbook.evaluators.judges.prompts import EXAMPLE_NAMES, Prompt, Template, example_value
from evalbook.records import Example
from evalbook.values import Json, canonical, decode, encode, storable

SIDES = ("first", "second")

_LABELS = (*SIDES, "tie")
_RESPONSES = """

<first>
{first}
</first>
<second>
{second}
</second>

Say which response is better, "first" or "second", or say "tie". Their order means nothing."""
_FAULTS_OF_ONE_REQUEST = (400, 413, 422)


def pairwise_template(prompt: str) -> Template:
    """The prompt, followed by the two outputs unless it places them itself."""
    offered, fields = (*SIDES, *EXAMPLE_NAMES), Fields(None, unwrap=False)
    template = Template.parse(prompt, offered, fields)
    placed = [side for side in SIDES if side in template.names]
    if len(placed) == 1:
        raise UsageError(
            f"The prompt has only {{{placed[0]}}}. Give it both {{first}} and {{second}}, or "
            "neither: then the two outputs follow it."
        )
    return template if placed else Template.parse(prompt + _RESPONSES, offered, fields)


class PairwiseJudge:
    """Safe to call from several threads."""

    def __init__(
        self, llm: Any, model: str, known: dict[str, str], keep: Callable[[dict[str, str]], None]
    ) -> None:
        self._llm, self._model, self._known, self._keep = llm, model, known, keep
        self._asking: dict[str, threading.Lock] = {}

    def in_both_orders(
        self, template: Template, fields: dict[str, Any], old: Json, new: Json
    ) -> tuple[str, str, bool]:
        """The candidate's outcome, its explanation, and whether the order mattered."""

        def shown(*outputs: Json) -> list[str]:
            sides, example = dict(zip(SIDES, outputs, strict=True)), Example(**fields)
            return template.fill(
                lambda name: sides[name] if name in sides else example_value(example, name)
            )

        forward, backward = map(self.judge, [shown(old, new), shown(new, old)])
        outcome = {"first": "loss", "second": "win"}.get(forward.label, "tie")
        steady = outcome == {"first": "win", "second": "loss"}.get(backward.label, "tie")
        explanation = "\n".join(
            f"With the {side} first, {found.label!r}: {found.explanation or 'no reason given'}"
            for side, found in (("baseline", forward), ("candidate", backward))
        )
        return outcome if steady else "tie", explanation, not steady

    def judge(self, prompt: Prompt) -> Verdict:
        """A `DataError` concerns this question alone. Any other error would meet the rest too."""
        question = canonical([self._model, messages_for(prompt, _LABELS)])
        key = f"pairwise:{hashlib.sha256(storable(question).encode()).hexdigest()}"
        with self._asking.setdefault(key, threading.Lock()):
            if key not in self._known:
                answer = encode(self._ask(prompt)._asdict())
                self._keep({key: answer})
                self._known[key] = answer
        return Verdict(**decode(self._known[key]))

    def _ask(self, prompt: Prompt) -> Verdict:
        try:
            return finish(ask(client_or_default(self._llm), self._model, prompt, _LABELS))
        except Exception as error:
            status = (
                error.code if isinstance(error, ReplyError) else getattr(error, "status_code", None)
            )
            if status in _FAULTS_OF_ONE_REQUEST or (
                isinstance(error, ReplyError) and status not in SLOW_DOWN
            ):
                raise DataError(str(Failure.of(error))) from error
            raise
