"""Compares what is remembered of a task or evaluator with another record, or with the present.

Such state counts as it was before any call: a new process then agrees with this one, and an edit
to the prompt that a growing history starts with is still seen.
"""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from cachetools import LRUCache

from evalbook.binding.fingerprints.inputs import gather, is_input, present
from evalbook.binding.fingerprints.parts import (
    LOCAL,
    NONE,
    UNSEEN,
    ZEROS,
    Part,
    Parts,
    is_below,
    is_blank,
    unseen_in,
)
from evalbook.binding.simulated import USER
from evalbook.rows.experiments import Code

_lock = threading.Lock()

_PRIVATE = re.compile(r"\._\w*$")
_NOT_EDITS = ("memo", "unseen")
_OF_LIBRARIES = ("object", "attribute")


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


def is_known(code: Code) -> bool:
    """False of imported results, and of hashes that an earlier scheme made."""
    return len(code.fingerprint.get("", "").split()) == len(Part._fields)


def changed_parts(before: Code, after: Code) -> list[str]:
    """What was edited, added or removed, such as `constant PROMPT`. Two machines agree on it.

    So locations and the environment do not count, and files count by their contents. Of code that
    is not known, nothing is known to have changed.
    """
    if not (is_known(before) and is_known(after)):
        return []
    old, new = _settings(before, after), _settings(after, before)
    # What a library's objects hold differs between its versions.
    lone = {name: part for name, part in _lone(old, new).items() if part.portable != LOCAL}
    lone = {name: part for name, part in lone.items() if part.kind not in _OF_LIBRARIES}
    return _labels(_differing(old, new, _differ_anywhere), lone) + _changed_files(before, after)


def changed_user(before: Code, after: Code) -> list[str]:
    """What differs between two tasks' simulated users, such as `model`."""
    if not (is_known(before) and is_known(after)):
        return []
    if (USER in before.fingerprint) != (USER in after.fingerprint):
        return ["only one side has one"]
    labels = changed_parts(_user_of(before), _user_of(after))
    return [label.partition(" ")[2] for label in labels]


def _user_of(task: Code) -> Code:
    def within(name: str) -> str:
        return name.removeprefix(USER).removeprefix("'s ")

    parts = {within(name): part for name, part in task.fingerprint.items() if name.startswith(USER)}
    return Code(USER, parts, state=[within(n) for n in task.state or () if n.startswith(USER)])


def portable_parts(code: Code) -> dict[str, str]:
    """Equal for two runs of unchanged code. It is empty if the code is not known."""
    if not is_known(code):
        return {}
    parts = _settings(code, code) | _inputs(code)
    return {
        name: part.exact if part.kind == "variable" else part.portable
        for name, part in parts.items()
    }


def corrections(before: Code, after: Code) -> list[str]:
    """The built-in evaluators, such as `token_f1()`, of which the two hold different versions."""
    old, new = _versions(before), _versions(after)
    return sorted(name for name in old | new if old.get(name) != new.get(name))


def edits(stored: Code, current: Code) -> list[str]:
    """All that is certainly not as it was, with locations, files and variables. Both are known."""
    old, new = _settings(stored, current), _settings(current, stored)
    found = _labels(_differing(old, new, lambda a, b: a.exact != b.exact), _lone(old, new))
    for name, part in _inputs(stored).items():
        if part.kind not in _NOT_EDITS and Part.of(present(name)).exact != part.exact:
            found.append(f"{part.kind} {name}")
    return found


def unverified(stored: Code, current: Code) -> list[str]:
    """The places that may have changed for all that can be seen. Both are known."""
    then, now = stored.fingerprint, current.fingerprint
    state, changing = _state_of(current), {*(stored.state or ()), *(current.state or ())}
    blank = {name for name in changing if name in state.names and is_blank(then.get(name))}
    found = {*unseen_in(now), *unseen_in(then)}
    for name, part in (then | now).items():
        if is_input(name):
            if part.startswith("memo") and Part.of(present(name)).exact != Part.of(part).exact:
                found.add(name)
        elif then.get(name) != now.get(name) and (name in changing or part.startswith("memo")):
            found.add(name)
    found -= blank
    return sorted(name for name in found if not is_below(name, found | blank))


def at_start(code: Code) -> Code:
    """As the code was before this process first ran it."""
    parts = _state_of(code).rewound(now := code.fingerprint, now)
    return _with(code, parts, (name for name in parts | now if parts.get(name) != now.get(name)))


def as_run(code: Code, before: Parts, after: Parts, inputs: Parts) -> Code:
    """With what has changed while the code ran, such as a counter, and what its calls have read."""
    parts = dict(code.fingerprint)
    gather(parts, inputs)
    return _with(code, parts, _state_of(code).learn(before, after, before))


def continued(stored: Code, current: Code) -> Code:
    """What to store of code that goes on unchanged, with all that earlier calls have shown."""
    read = {
        name: part for name, part in stored.fingerprint.items() if is_input(name) or part == UNSEEN
    }
    located = replace(current, location=current.location or stored.location)
    return _with(located, current.fingerprint | read, stored.state or ())


def before_any_call(code: Code) -> Parts:
    """The parts that a new run and a resume of the same code agree on."""
    parts = code.fingerprint.items()
    return {name: part for name, part in parts if not is_input(name) and part != UNSEEN}


def _with(code: Code, parts: Parts, state: Iterable[str]) -> Code:
    names = {*state, *(code.state or ())}
    return replace(code, fingerprint=parts, state=sorted(names))


def _state_of(code: Code) -> State:
    return state_of(code.fingerprint, "step")


def _parts(code: Code) -> dict[str, Part]:
    versions = _versions(code)
    return {name: Part.of(part) for name, part in code.fingerprint.items() if name not in versions}


def _inputs(code: Code) -> dict[str, Part]:
    return {name: part for name, part in _parts(code).items() if is_input(name)}


def _versions(code: Code) -> dict[str, str]:
    return {name: part for name, part in code.fingerprint.items() if part.startswith("version")}


def _settings(code: Code, other: Code) -> dict[str, Part]:
    """The parts that only an edit changes, as far as either side knows."""
    own, others = _parts(code), _parts(other)
    state = {*(code.state or ()), *(other.state or ())}
    for name in own.keys() & others.keys():  # A client that is made on first use.
        sides = own[name], others[name]
        if any(each.exact == NONE for each in sides) and any(
            each.kind in ("object", "unseen") for each in sides
        ):
            state.add(name)
    state.update(name for name, part in (own | others).items() if part.kind in _NOT_EDITS)
    return {
        name: part
        for name, part in own.items()
        if not (is_input(name) or name in state or is_below(name, state))
    }


def _differing(
    old: dict[str, Part], new: dict[str, Part], differ: Callable[[Part, Part], bool]
) -> dict[str, Part]:
    return {name: part for name, part in old.items() if name in new and differ(part, new[name])}


def _differ_anywhere(old: Part, new: Part) -> bool:
    pythons = [each.portable.rpartition(":")[0] for each in (old, new)]
    if LOCAL in (old.portable, new.portable) or pythons[0] != pythons[1]:
        return False
    return old.portable != new.portable


def _lone(old: dict[str, Part], new: dict[str, Part]) -> dict[str, Part]:
    """What one side lacks, but for private attributes, which come with first use."""
    lone = {name: part for name, part in (old | new).items() if (name in old) != (name in new)}
    private = set(filter(_PRIVATE.search, lone))
    return {
        name: part
        for name, part in lone.items()
        if name not in private and not is_below(name, private)
    }


def _labels(changed: dict[str, Part], lone: dict[str, Part]) -> list[str]:
    # An edited function explains the names that came and went with it.
    if not any(part.kind == "function" for part in changed.values()):
        changed = changed | lone
    return [
        f"{part.kind} {name}".strip()
        for name, part in changed.items()
        if not is_below(name, changed)
    ]


def _changed_files(before: Code, after: Code) -> list[str]:
    """One side may have read fewer, on fewer examples. An edit leaves each with one of its own."""
    old, new = (
        {part.portable: name for name, part in _inputs(code).items() if part.portable != LOCAL}
        for code in (before, after)
    )
    if old.keys() <= new.keys() or new.keys() <= old.keys():
        return []
    return sorted({f"file {PurePath(new[each]).name}" for each in new.keys() - old.keys()})
