"""What a built-in evaluator's fingerprint is made of, so that its code is free to change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "__evalbook_identity__"


@dataclass(frozen=True, slots=True)
class Identity:
    """Stored experiments hold hashes of these names and values. `test_identity.py` pins them."""

    factory: str
    settings: Mapping[str, object]
    version: int = 1
    """Rises when a correction can change scores. A resume then scores every output again."""

    def attach(self, function: Function) -> Function:
        vars(function)[_ATTRIBUTE] = self
        return function


def identity_of(function: Callable[..., Any]) -> Identity | None:
    # functools.wraps copies attributes to a wrapper, whose own code must count too.
    return None if hasattr(function, "__wrapped__") else vars(function).get(_ATTRIBUTE)
