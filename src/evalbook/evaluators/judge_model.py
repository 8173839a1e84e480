"""What every judge is made from: a model, a way to reach it, and what it is shown."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any

from evalbook.binding.evaluator import Evaluator, as_evaluator
from evalbook.binding.identity import Identity
from evalbook.errors import UsageError
from evalbook.evaluators.endpoint import (
    attributes_of,
    client_or_default,
    fitted_to,
    require_client,
    require_model,
    with_cache,
)
from evalbook.evaluators.fields import Fields
from evalbook.evaluators.media import Prompt
from evalbook.evaluators.template import Template
from evalbook.jsonable import Json
from evalbook.records import Example


@dataclass(frozen=True)
class JudgeModel:
    name: str
    given: Any
    """The client, or `None` for the default one, which each process makes for itself."""
    cache: bool

    @classmethod
    def of(cls, factory: str, model: str, llm: Any, cache: bool) -> "JudgeModel":
        require_model(model)
        require_client(llm, factory)
        return cls(model, with_cache(llm, cache), cache)

    @property
    def client(self) -> Any:
        return client_or_default(self.given, self.cache)

    def evaluator(
        self,
        evaluate: Callable[..., Coroutine[Any, Any, Any]],
        parameters: Iterable[str],
        identity: Identity,
        name: str,
        bounds: tuple[float, float] = (0, 1),
        check: Callable[[Iterable[Example]], None] | None = None,
    ) -> Evaluator:
        """The engine hands over `parameters` alone, so it loads a trace only if one is needed."""

        def precheck(examples: Iterable[Example]) -> None:
            if check:
                check(examples)
            attributes_of(self.client, self.name, None)  # This loads the price list, which is slow.

        evaluate.__dict__["__signature__"] = inspect.Signature(
            [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in parameters]
        )
        function = identity.attach(fitted_to(self.given, evaluate))
        judge = as_evaluator(function, name=name, kind="LLM", bounds=bounds)
        return replace(judge, precheck=precheck)


def sections(**values: Json) -> Prompt:
    """Each value within tags of its name. One that is null is left out."""
    shown = [name for name, value in values.items() if value is not None]
    layout = "\n".join(f"<{name}>\n{{{name}}}\n</{name}>" for name in shown)
    return Template.parse(layout, shown, Fields(None)).fill(values.__getitem__)


def require_key(option: str, key: object) -> None:
    if not isinstance(key, str) or not key:
        raise UsageError(f"{option} must be the name of one field, not {key!r}.")


def without_field(key: str | None, value: Any) -> Any:
    if isinstance(value, dict) and key in value:
        return {name: each for name, each in value.items() if name != key} or None
    return value
