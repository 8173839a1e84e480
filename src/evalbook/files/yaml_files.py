"""Reads YAML as JSON values.

PyYAML's usual loader would read `no` as false, `010` as 8 and `1:30` as 90, keep the last of two
values for one key, and let a few aliases stand for billions of values.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from evalbook.files.json_files import rows_in
from evalbook.files.options import FileOptions
from evalbook.files.reading import TOO_DEEP, Rows, Unreadable, quoted, read_text
from evalbook.values import Json

MAX_ALIAS_CHARACTERS = 100_000_000
MAX_ALIAS_GROWTH = 200
_CHARACTERS_PER_VALUE = 100

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Json] = {"": None, "~": None} | {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None))
    for spelling in (word, word.title(), word.upper())
}
_TAG = "tag:yaml.org,2002:"


def yaml_rows(path: Path, options: FileOptions) -> Rows:
    loader = _Loader(read_text(path, options.encoding))
    documents = [document for document in loader.documents() if document is not None]
    for document in documents:
        rows = rows_in(document, options.records_key, may_wrap=len(documents) == 1)
        for number, row in enumerate(rows, 1):
            line = loader.lines.get(id(row))
            yield f"line {line}" if line else f"record {number}", row


class _Loader(Composer, yaml.CSafeLoader):
    """Python's composer comes first, since the one in C overflows the stack on deep nesting."""

    yaml_implicit_resolvers: Any = {  # noqa: RUF012  PyYAML reads it from the class.
        "<": [(f"{_TAG}merge", re.compile(r"<<\Z"))],
        None: [("plain", re.compile(""))],
    }

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._size, self._allowance = 0, MAX_ALIAS_CHARACTERS + MAX_ALIAS_GROWTH * len(text)
        self._anchor_sizes: dict[yaml.Node, int] = {}
        self.lines: dict[int, int] = {}
        """Where each mapping starts, by its `id`."""

    def documents(self) -> Iterator[Json]:
        try:
            while self.check_data():  # type: ignore[no-untyped-call]
                yield self.get_data()
        except RecursionError:
            raise Unreadable(TOO_DEEP) from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else None
            if "nesting depth" in str(error.problem):  # The scanner has a limit of its own.
                raise Unreadable(TOO_DEEP, place) from None
            raise Unreadable(
                f"this is not valid YAML: {', '.join(filter(None, [error.context, error.problem]))}"
                ". Indent with spaces and not tabs, put a plain space after each colon, quote text "
                "that has ': ' or starts with a symbol, and remove any code fence.",
                place,
            ) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise Unreadable(
                f"this is not valid YAML: {str(error).splitlines()[0]}. "
                "Write such a character as an escape, in double quotes."
            ) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures what the aliases stand for, before any is written out."""
        event: Any = self.peek_event()
        before = self._size
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            size = self._anchor_sizes.get(node, self._allowance + 1)  # Else it holds itself.
            self._size, self._allowance = self._size + size, self._allowance - size
            if self._allowance < 0:
                raise _fault("the aliases expand far beyond the file's size. Use fewer.", event)
            return node
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
        self._size += _CHARACTERS_PER_VALUE + len(getattr(event, "value", ""))
        if event.anchor:
            self._anchor_sizes[node] = self._size - before
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Json:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("plain", "merge", "int", "float", "bool", "null"):
            text = self.construct_scalar(node)  # type: ignore[arg-type]
            return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, text)
        if kind not in ("str", "seq", "map"):
            raise _fault(f"the tag {quoted(node.tag)} has no JSON form. Remove it.", node)
        value = super().construct_object(node, deep)
        if kind == "map":
            self.lines[id(value)] = node.start_mark.line + 1
        return value


def _check_keys(mapping: yaml.MappingNode) -> None:
    """Each is text, as it was written."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault("a key must be text. Put a value like {{name}} in quotes.", key)
        if key.value in seen:
            raise _fault(f"the key {quoted(key.value)} is repeated. Remove or rename one.", key)
        seen.add(key.value)
    mapping.value = [
        (key if key.tag == f"{_TAG}merge" else yaml.ScalarNode(f"{_TAG}str", key.value), value)
        for key, value in mapping.value
    ]


def _fault(problem: str, where: Any) -> Unreadable:
    return Unreadable(problem, f"line {where.start_mark.line + 1}")
