"""Decides which columns of a row are the input, the expected value and the metadata."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from evalbook.errors import DataError, suggest
from evalbook.jsonable import Json
from evalbook.sources.options import SourceOptions

Shape: TypeAlias = Literal["export", "input column", "spans", "plain"]

_EXPORTED = ("id", "input", "output", "metadata", "dataset_row", "splits")
_EXPECTED = ("expected", "reference", "ideal", "target", "output")
_MESSAGES = "attributes.llm.input_messages"
_MESSAGE_FIELD = re.compile(rf"{re.escape(_MESSAGES)}\.(\d+)\.(.+)")
_SPAN_INPUT, _SPAN_OUTPUT = "attributes.input.value", "attributes.output.value"
_SPAN_METADATA = "attributes.metadata"


@dataclass(frozen=True, slots=True)
class Role:
    """Where a role's value comes from: one whole column, a dict of columns, or both merged."""

    whole: str | None = None
    keys: tuple[str, ...] | None = None

    def value(self, row: dict[str, Json]) -> Json:
        if self.keys is not None:
            return {key: row[key] for key in self.keys}
        return row[self.whole] if self.whole else None

    def merged(self, row: dict[str, Json]) -> dict[str, Json]:
        whole = row[self.whole] if self.whole else None
        if not isinstance(whole, dict):
            whole = {} if whole in (None, "") else {"metadata": whole}
        return whole | {key: row[key] for key in self.keys} if self.keys else whole

    @property
    def columns(self) -> list[str]:
        return [*filter(None, [self.whole]), *(self.keys or ())]


class SpanInput(Role):
    """A span's messages, whether in one column or in numbered ones, else its input value."""

    def value(self, row: dict[str, Json]) -> Json:
        messages: dict[int, dict[str, Json]] = {}
        for column in self.columns:
            if (field := _MESSAGE_FIELD.fullmatch(column)) and row[column] not in (None, ""):
                messages.setdefault(int(field[1]), {})[field[2]] = row[column]
        numbered = [messages[number] for number in sorted(messages)]
        return row.get(_MESSAGES) or numbered or row.get(_SPAN_INPUT)


@dataclass(frozen=True, slots=True)
class Layout:
    """The roles of one set of columns."""

    shape: Shape
    input: Role
    output: Role
    metadata: Role
    id: str | None
    splits: str | None

    def fields(self, row: dict[str, Json]) -> dict[str, Any]:
        """The arguments of an `Example`, with its id still as it was read."""
        return {
            "id": row[self.id] if self.id else None,
            "input": self.input.value(row),
            "output": self.output.value(row),
            "metadata": self.metadata.merged(row),
            "dataset_row": (row["dataset_row"] or {}) if self.shape == "export" else row,
            "splits": _read_splits(row[self.splits]) if self.splits else [],
        }

    def __str__(self) -> str:
        roles = {"input": self.input, "expected": self.output, "metadata": self.metadata}
        return "; ".join(
            f"{name}: {', '.join(map(repr, role.columns)) or 'none'}"
            for name, role in roles.items()
        )


def lay_out(columns: Sequence[str], options: SourceOptions, first: Layout | None) -> Layout:
    """Give roles to a row's columns. `first` is the layout of the source's first row."""
    for key in (*(options.input_keys or ()), *filter(None, [options.id_key])):
        require_column(key, columns)
    id_column = options.id_key or ("id" if "id" in columns else None)
    splits = options.split_key if options.split_key in columns else None
    given = (options.input_keys, options.output_keys, options.metadata_keys)
    taken = {id_column, splits, *(key for keys in given for key in keys or ())}
    free = [column for column in columns if column not in taken]

    shape = _shape(columns if options.input_keys else free, options)
    if first and first.shape == "spans":
        shape = "spans"  # A span leaves out the attributes that it does not have.
    elif first and (shape == "plain") != (first.shape == "plain"):
        raise DataError(
            f"its columns ({', '.join(map(repr, columns))}) are not like the first row's "
            f"({first}). Give every row the same columns, or choose with input_keys."
        )
    input, output, metadata = (
        default if keys is None else Role(keys=tuple(key for key in keys if key in columns))
        for keys, default in zip(given, _default_roles(shape, free, options), strict=True)
    )
    if shape == "export":
        splits = splits or "splits"
    return Layout(shape, input, output, metadata, id_column, splits)


def require_column(key: str, columns: Collection[str]) -> None:
    if key not in columns:
        raise DataError(f"there is no column {key!r}. {suggest(key, columns)}")


def _shape(columns: Collection[str], options: SourceOptions) -> Shape:
    if options.input_keys is None and all(column in columns for column in _EXPORTED[1:]):
        return "export"
    if "input" in columns:
        return "input column"
    return "spans" if any(map(_is_span_input, columns)) else "plain"


def _default_roles(shape: Shape, free: list[str], options: SourceOptions) -> tuple[Role, ...]:
    def first_of(*names: str) -> str | None:
        return next((name for name in names if name in free), None)

    match shape:
        case "export":
            return Role("input"), Role("output"), Role("metadata")
        case "input column":
            expected = first_of(*_EXPECTED) if options.output_keys is None else None
            rest = tuple(name for name in free if name not in ("input", "metadata", expected))
            return Role("input"), Role(expected), Role(first_of("metadata"), rest)
        case "spans":
            input = SpanInput(keys=tuple(filter(_is_span_input, free)))
            return input, Role(first_of(_SPAN_OUTPUT)), Role(first_of(_SPAN_METADATA))
        case "plain":
            return Role(keys=tuple(free)), Role(), Role()


def _is_span_input(column: str) -> bool:
    return column in (_MESSAGES, _SPAN_INPUT) or bool(_MESSAGE_FIELD.fullmatch(column))


def _read_splits(cell: Json) -> list[str]:
    names = cell if isinstance(cell, list) else [cell]
    return [str(name) for name in names if name not in (None, "")]
