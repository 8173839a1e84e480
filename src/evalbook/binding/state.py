"""Traces what a function changes by running, such as a counter, back to how it started.

Such state counts as it was before any call: a new process then agrees with this one, and an edit
to the prompt that a growing history starts with is still seen.
"""

import threading
from dataclasses import dataclass, field

from cachetools import LRUCache

from evalbook.binding.parts import ZEROS, Part, Parts

_lock = threading.Lock()


@dataclass
class State:
    """What this process has seen one function do. `None` stands for a part that is not there."""

    names: dict[str, str | None] = field(default_factory=dict)
    """How each place that it changes was last seen to start."""
    logs: LRUCache[int, object] = field(default_factory=lambda: LRUCache(32))
    """Containers that started empty, by id. Holding one keeps its id its own."""
    _origins: LRUCache[tuple[str, str | None], str | None] = field(
        default_factory=lambda: LRUCache(5000)
    )

    def origin(self, name: str, part: str | None) -> str | None:
        """A value that no call left behind was set by the user, and is its own origin."""
        with _lock:
            first = self.names.get(name)
            if first and part and Part.of(first).exact in ZEROS:  # Others may count on it too.
                return first
            return self._origins.get((name, part), part)

    def rewound(self, parts: Parts, at_rest: Parts) -> Parts:
        """`at_rest` is from when no call was under way, since one that is may have got halfway."""
        found = parts | {name: self.origin(name, at_rest.get(name)) for name in list(self.names)}
        return {name: part for name, part in found.items() if part}

    def learn(self, before: Parts, after: Parts, at_rest: Parts) -> list[str]:
        """Returns the places that changed."""
        changed = [name for name in before | after if name and before.get(name) != after.get(name)]
        for name in changed:
            origin = self.origin(name, at_rest.get(name))
            with _lock:
                self.names[name] = self._origins[name, after.get(name)] = origin
        return changed

    def log_ids(self) -> set[int]:
        with _lock:
            return set(self.logs)

    def add_log(self, container: object) -> None:
        with _lock:
            self.logs[id(container)] = container


_states: LRUCache[str, State] = LRUCache(64)


def state_of(parts: Parts, scope: str) -> State:
    """By the function's own code, so that it outlasts a wrapper or a closure that is made anew."""
    with _lock:
        return _states.setdefault(f"{scope} {parts['']}", State())
