"""Reads YAML as JSON values, from the parser's events.

PyYAML's own loaders would read `no` as false, `010` as 8 and `1:30` as 90, keep the last of two
values for one key, and let a few aliases stand for billions of values.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from evalbook.files.json_files import key_of_rows
from evalbook.files.options import FileOptions
from evalbook.files.reading import TOO_DEEP, Rows, Unreadable, quoted, read_text
from evalbook.values import MAX_DEPTH, Json

MAX_ALIAS_CHARACTERS = 100_000_000
MAX_ALIAS_GROWTH = 200
_CHARACTERS_PER_VALUE = 100

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Json] = {"": None, "~": None} | {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None))
    for spelling in (word, word.title(), word.upper())
}
_TEXT_TAG = "tag:yaml.org,2002:str"
_JSON_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map)")


def yaml_rows(path: Path, options: FileOptions) -> Rows:
    builder = _Builder(read_text(path, options.encoding))
    documents = [document for document in builder.documents() if document is not None]
    for document in documents:
        if options.records_key or len(documents) == 1:
            key = key_of_rows(document, options.records_key)
            document = document if key is None else document[key]
        for number, row in enumerate(document if isinstance(document, list) else [document], 1):
            line = builder.lines.get(id(row))
            yield f"line {line}" if line else f"record {number}", row


class _Builder:
    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, tuple[Json, int]] = {}
        self._size = 0
        self._allowance = MAX_ALIAS_CHARACTERS + MAX_ALIAS_GROWTH * len(text)
        self.lines: dict[int, int] = {}
        """Where each mapping starts, by its `id`."""

    def documents(self) -> Iterator[Json]:
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    yield self._value(next(self._events), 0)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            if "nesting depth" in str(
                error.problem
            ):  # The scanner looks ahead, with its own limit.
                raise Unreadable(TOO_DEEP, f"line {mark.line + 1}" if mark else None) from None
            raise Unreadable(
                f"this is not valid YAML: {error.problem}. Indent with spaces and not tabs, put a "
                "plain space after each colon, quote text that has ': ' or starts with a symbol, "
                "and remove any code fence.",
                f"line {mark.line + 1}, column {mark.column + 1}" if mark else None,
            ) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise Unreadable(
                f"this is not valid YAML: {str(error).splitlines()[0]}. "
                "Write such a character as an escape, in double quotes."
            ) from None

    def _value(self, event: Any, depth: int) -> Json:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag and not _JSON_TAG.fullmatch(event.tag):
            raise _fault(f"the tag {quoted(event.tag)} has no JSON form. Remove it.", event)
        if depth > MAX_DEPTH + 2:  # A list of rows under a key is two levels more.
            raise _fault(TOO_DEEP, event)
        before, value = self._size, None
        self._size += _CHARACTERS_PER_VALUE
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
            self.lines[id(value)] = event.start_mark.line + 1
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _mapping(self, depth: int) -> dict[str, Json]:
        own: dict[str, Json] = {}
        merged: dict[str, Json] = {}
        for key in self._until(yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise _fault("a key must be text. Put a value like {{name}} in quotes.", key)
            if key.value in own:
                raise _fault(f"the key {quoted(key.value)} is repeated. Remove or rename one.", key)
            self._size += len(key.value)
            value = self._value(next(self._events), depth)
            if key.value != "<<" or key.style:
                own[key.value] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise _fault("'<<' can only merge mappings.", key)
                merged = part | merged
        return merged | own

    def _alias(self, event: Any) -> Json:
        if event.anchor not in self._anchors:
            raise _fault(f"*{event.anchor} refers to nothing before it. Put text in quotes.", event)
        value, size = self._anchors[event.anchor]
        self._size += size
        self._allowance -= size
        if self._allowance < 0:
            raise _fault("the aliases expand far beyond the file's size. Use fewer.", event)
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _scalar(event: Any) -> Json:
    text = event.value
    if event.tag in (_TEXT_TAG, "!") or (event.style and not event.tag):
        return text
    return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, text)


def _fault(problem: str, event: Any) -> Unreadable:
    return Unreadable(problem, f"line {event.start_mark.line + 1}")
