"""A judge's prompt, with variables such as `{output}` and `{input[question]}`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.fields import Fields, as_text, quoted, unwrapped
from evalbook.evaluators.media import Image, Prompt, pieces_of, prompt_of
from evalbook.evaluators.prose import without_reasoning_blocks
from evalbook.jsonable import Json, to_json
from evalbook.records import Example
from evalbook.tracing.task_trace import NOTHING_TRACED, READINGS, TaskTrace

OUTPUT_NAMES = ("output", "experiment_output")
EXPECTED_NAMES = ("expected", "reference", "dataset_output")
EXAMPLE_NAMES = ("input", *EXPECTED_NAMES, "metadata", "example", "dataset_row")

_REPLY_NAMES = (*OUTPUT_NAMES, "first", "second", "response")
_KEY = re.compile(r"\[([^\[\]{}]+)\]|\.(\w+)")
_BRACES = re.compile(rf"\{{\{{|\}}\}}|\{{(?P<name>\w+)(?P<keys>(?:{_KEY.pattern})*)\}}|[{{}}]")
_ESCAPE_HINT = "For a brace that is just text, write {{ or }}."


@dataclass(frozen=True, slots=True)
class Variable:
    written: str
    name: str
    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Template:
    """Filled in one pass, so that braces in users' data stay text."""

    parts: tuple[str | Variable, ...]
    fields: Fields

    @classmethod
    def parse(cls, prompt: object, offered: Sequence[str], fields: Fields) -> "Template":
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"prompt must be text that is not empty, not {prompt!r}.")
        parts: list[str | Variable] = []
        end = 0
        for found in _BRACES.finditer(prompt):
            parts += [prompt[end : found.start()], _part(found, offered)]
            end = found.end()
        return cls((*parts, prompt[end:]), fields)

    @property
    def variables(self) -> list[Variable]:
        return [part for part in self.parts if isinstance(part, Variable)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables))

    @property
    def shown_apart(self) -> list[tuple[str, ...]]:
        """The parts of the output that `{output}` leaves out, since they have their own place."""
        paths = [each.keys for each in self.variables if each.name in OUTPUT_NAMES]
        return [path for path in paths if path] if () in paths else []

    def fill(self, value_of: Callable[[str], Any]) -> Prompt:
        prompt: Prompt = []
        for part in self.parts:
            if isinstance(part, str):
                prompt.append(part)
            else:
                prompt += prompt_of(self._value(part, value_of(part.name)), part.written)
        return prompt

    def require_supplied(self, examples: Iterable[Example]) -> None:
        """Refuse a variable that no example supplies. One that only some lack fails there."""
        waiting = [each for each in self.variables if each.name in EXAMPLE_NAMES]
        problems: dict[Variable, DataError] = {}
        for example in examples:
            for variable in list(waiting):
                try:
                    self._value(variable, example_value(example, variable.name))
                    waiting.remove(variable)
                except DataError as error:
                    problems.setdefault(variable, error)
            if not waiting:
                return
        if problems:
            raise UsageError(
                f"No example supplies the prompt's {waiting[0].written}. {problems[waiting[0]]}"
            )

    def shows_image(self, example: Example) -> bool:
        for each in self.variables:
            with contextlib.suppress(DataError):
                if each.name in EXAMPLE_NAMES:
                    text = as_text(self._value(each, example_value(example, each.name)))
                    if any(isinstance(piece, Image) for piece in pieces_of(text, each.written)):
                        return True
        return False

    def _value(self, variable: Variable, value: Any) -> Json:
        if variable.name == "trace" and variable.keys and variable.keys[0] in READINGS:
            value = {
                variable.keys[0]: to_json(getattr(TaskTrace(value), variable.keys[0]), "trace")
            }
            if value == {"transcript": ""}:
                raise DataError(f"{variable.written} is empty. {NOTHING_TRACED}")
        elif variable.name in ("example", "trace"):
            value = to_json(value, variable.name)
        elif variable.name in EXPECTED_NAMES:
            value = _holder(variable, value, self.fields.expected(value))
        elif variable.name in OUTPUT_NAMES:
            value = _holder(variable, value, self.fields.output(value))
            if not variable.keys:
                value = _without(value, self.shown_apart) or value
        place = variable.name
        for key in variable.keys:
            value, place = _member(value, key, place), f"{place}[{key}]"
        if not variable.keys and variable.name not in ("metadata", "dataset_row", "example"):
            value = unwrapped(value)
        if variable.name in _REPLY_NAMES:
            value = without_reasoning_blocks(value)
        is_expected = variable.name in EXPECTED_NAMES or place.startswith("example[output]")
        empty = _is_blank(value) if is_expected else value is None
        if empty and variable.name not in (*OUTPUT_NAMES, "first", "second"):
            raise DataError(f"{variable.written} is empty, and a judge is never shown a blank.")
        return value


def example_value(example: Example, name: str) -> Any:
    if name == "example":
        return example
    return example.output if name in EXPECTED_NAMES else example[name]


def _holder(variable: Variable, whole: Json, picked: Json) -> Json:
    """A key is looked up in the field that `output_key` or `expected_key` picks, then beside it."""
    if not variable.keys or (isinstance(picked, dict) and variable.keys[0] in picked):
        return picked
    return whole if isinstance(whole, dict) and variable.keys[0] in whole else picked


def _without(value: Json, paths: Sequence[tuple[str, ...]]) -> Json:
    if not paths or not isinstance(value, dict | list):
        return value
    kept = {}
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        names = (key,) if isinstance(value, dict) else (str(key), str(key - len(value)))
        below = [path[1:] for path in paths if path[0] in names]
        if () not in below and ((rest := _without(member, below)) or not below):
            kept[key] = rest
    return kept if isinstance(value, dict) else list(kept.values())


def _is_blank(value: Json) -> bool:
    cells = value.values() if isinstance(value, dict) else [value]
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _part(found: re.Match[str], offered: Sequence[str]) -> str | Variable:
    if found[0] in ("{{", "}}"):
        return found[0][0]
    if found["name"] is None:
        near = found.string[max(0, found.start() - 15) : found.end() + 25]
        raise UsageError(
            f"The prompt has a {found[0]} that belongs to no variable, in {near!r}. A variable "
            f"looks like {{input}} or {{input[question]}}. {_ESCAPE_HINT}"
        )
    if found["name"] not in offered:
        raise UsageError(
            f"The prompt's {found[0]} is unknown. {suggest(found['name'], offered)} "
            f"A field of the input is {{input[{found['name']}]}}. {_ESCAPE_HINT}"
        )
    keys = ((key or attribute).strip("'\"") for key, attribute in _KEY.findall(found["keys"]))
    variable = Variable(found[0], found["name"], tuple(keys))
    first = variable.keys[0] if variable.name == "trace" and variable.keys else "0"
    if first not in READINGS and not re.fullmatch(r"-?\d+", first):
        raise UsageError(f"The prompt's {found[0]} is unknown. {suggest(first, READINGS)}")
    return variable


def _member(value: Json, key: str, place: str) -> Json:
    if isinstance(value, dict):
        if key not in value:
            raise DataError(f"{place} has no key {key!r}. {suggest(key, value)}")
        return value[key]
    is_index = isinstance(value, list) and re.fullmatch(r"-?\d+", key)
    if is_index and -len(value) <= int(key) < len(value):
        return value[int(key)]
    raise DataError(f"{place} has no [{key}]: it is {quoted(value)}.")
