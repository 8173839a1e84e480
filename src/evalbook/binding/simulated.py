"""What binding, fingerprints and the engine know of a task that `simulate` has made."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

from evalbook.binding.evaluator import Identity
from evalbook.records import Example

USER = "simulated user"
"""How the names of its parts begin in a fingerprint."""


class Simulated(abc.ABC):
    agent: Callable[..., Any]
    setup: Callable[..., Any] | None
    user_identity: Identity

    @abc.abstractmethod
    def check_params(self, names: Iterable[str]) -> None:
        """Raises if the agent or the setup cannot be called with these as the parameters."""

    @abc.abstractmethod
    def precheck(self, examples: Iterable[Example]) -> None:
        """Raises if the user cannot play one of them."""
