"""Holds an added example to the shape of those that a dataset has, which its tasks rely on."""

from collections.abc import Iterable

from evalbook import words
from evalbook.errors import DataError
from evalbook.files.reading import quoted
from evalbook.rows.datasets import ExampleRow
from evalbook.values import Json, decode

_KINDS = {
    dict: "a dict",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a number",
    float: "a number",
    type(None): "null",
}


class RoleShape:
    """What a dataset's inputs, or its expected values, have in common."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._kinds: set[str] = set()
        self._shared: list[str] = []
        """The keys that every dict has."""
        self._widest = 0
        self._inner_kinds: set[str] = set()

    def note(self, value: Json) -> None:
        if isinstance(value, dict):
            keys = self._shared if _KINDS[dict] in self._kinds else value
            self._shared = [key for key in keys if key in value]
            self._widest = max(self._widest, len(value))
            self._inner_kinds.update(map(_kind, value.values()))
        self._kinds.add(_kind(value))

    def fit(self, value: Json, *, is_input: bool) -> Json:
        """The value, under the dataset's key if there is just one that it can be meant for."""
        if not self._kinds:
            return value
        if isinstance(value, dict):
            present = [key in value for key in self._shared] or [True]
            if _KINDS[dict] in self._kinds and (all if is_input else any)(present):
                return value
        elif bare := self._kinds - {_KINDS[dict]}:
            # One answer may stand among lists of answers, but no conversation among questions.
            are_lists = {kind == _KINDS[list] for kind in bare}
            if not is_input or isinstance(value, list) in are_lists:
                return value
        elif len(self._shared) == self._widest == 1 and _kind(value) in self._inner_kinds:
            return {self._shared[0]: value}
        given = _dict_of(value) if isinstance(value, dict) else _kind(value)
        raise DataError(
            f"The {self._title} is {given}, but in this dataset it is {self._description()}. "
            "Give it that shape, or use another dataset."
        )

    @property
    def takes_text(self) -> bool:
        """As it is, or under the only key."""
        kinds = self._kinds | self._inner_kinds if self._widest == 1 else self._kinds
        return not kinds or _KINDS[str] in kinds

    def _description(self) -> str:
        if _KINDS[dict] not in self._kinds:
            return " or ".join(sorted(self._kinds))
        if len(self._shared) == self._widest == 1:
            return f"{_dict_of(self._shared)}, which holds {' or '.join(sorted(self._inner_kinds))}"
        return _dict_of(self._shared)


class DatasetShape:
    def __init__(self, stored: Iterable[ExampleRow]) -> None:
        self._input, self._output = RoleShape("input"), RoleShape("expected value")
        for row in stored:
            self._input.note(decode(row.input))
            if not _is_absent(output := decode(row.output)):
                self._output.note(output)

    def input(self, value: Json) -> Json:
        """A task may name any key that all inputs have."""
        return self._input.fit(value, is_input=True)

    def output(self, value: Json) -> Json:
        """It may be unknown, or known in part."""
        return value if _is_absent(value) else self._output.fit(value, is_input=False)

    @property
    def expects_text(self) -> bool:
        return self._output.takes_text


def _is_absent(output: Json) -> bool:
    return output is None or output == {}


def _kind(value: Json) -> str:
    return _KINDS.get(type(value), "a file")


def _dict_of(keys: Iterable[str]) -> str:
    names = words.first_few(map(quoted, keys), 10)
    return f"a dict with {names}" if names else _KINDS[dict]
