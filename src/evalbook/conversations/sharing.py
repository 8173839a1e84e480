"""Notices when one run's changes reach another's state, as they do through a shallow copy."""

import dataclasses
import operator
import threading
from itertools import chain
from typing import Any

from evalbook.errors import UsageError


@dataclasses.dataclass(slots=True)
class Part:
    value: object
    at_first: list[object]
    is_shared: bool = False

    @property
    def has_changed(self) -> bool:
        now = _contents(self.value) or []
        return len(now) != len(self.at_first) or any(map(operator.is_not, now, self.at_first))


class States:
    """Those of one task. Runs may share what none of them changes, such as a catalogue."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: dict[int, Part] = {}

    def admit(self, state: object) -> list[Part]:
        """The parts of a new state, to check again when its run has ended."""
        parts: dict[int, Part] = {}
        with self._lock:
            unseen = [state]
            while unseen:
                if id(value := unseen.pop()) in parts or (contents := _contents(value)) is None:
                    continue
                part = parts[id(value)] = self._last.get(id(value)) or Part(value, contents)
                part.is_shared = id(value) in self._last
                unseen += contents
            self._last = parts
        require_unshared(found := list(parts.values()))
        return found


def require_unshared(parts: list[Part]) -> None:
    for part in parts:
        if part.is_shared and part.has_changed:
            raise UsageError(
                f"The setup gave two runs the same {type(part.value).__name__}, and one of them "
                "changed it. Make all of the state anew in each call, as with copy.deepcopy."
            )


def _contents(value: Any) -> list[object] | None:
    """Of plain data. A client or a connection may be meant to be shared."""
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, dict):
        return list(chain.from_iterable(value.copy().items()))
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return list(vars(value).values()) if hasattr(type(value), "model_fields_set") else None
