"""Decides which columns of a row are the input, the expected value and the metadata."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from evalbook.errors import DataError, mention
from evalbook.files.options import EXPECTED_IN_DATASETS, SourceOptions
from evalbook.files.reading import find_column, fold, require_column
from evalbook.files.writing import EXAMPLE_FIELDS, JSON_CELLS
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.values import Json, canonical

Shape: TypeAlias = Literal["export", "input column", "spans", "plain"]

_NOT_METADATA = (*EXAMPLE_FIELDS, "updated_at", JSON_CELLS)
_MESSAGES = "attributes.llm.input_messages"
_MESSAGE_FIELD = re.compile(rf"{re.escape(_MESSAGES)}\.(\d+)\.(.+)")
_SPAN_INPUT, _SPAN_OUTPUT = "attributes.input.value", "attributes.output.value"
_SPAN_METADATA = "attributes.metadata"
_ANSWER = re.compile(
    r"^[ay]$|answer|expect|referenc|ideal|target|output|label|truth|gold|solution|correct"
    r"|response|reply|completion",
    re.IGNORECASE,
)


def likely_answers(columns: Iterable[str]) -> list[str]:
    """By their names. Much data has no expected values, and needs none."""
    return [*filter(_ANSWER.search, columns)]


@dataclass(frozen=True, slots=True)
class Role:
    """Where a role's value comes from: one whole column, a dict of columns, or both merged."""

    whole: str | None = None
    keys: tuple[str, ...] | None = None

    def value(self, row: dict[str, Json]) -> Json:
        if self.keys is not None:
            values = {}
            for key in self.keys:  # A comprehension costs a call for each role of each row.
                values[key] = row[key]
            return values
        return row[self.whole] if self.whole else None

    def merged(self, row: dict[str, Json]) -> dict[str, Json]:
        if not self.whole:
            return self.value(row) or {}
        whole = row[self.whole]
        if not isinstance(whole, dict):
            whole = {} if whole in (None, "") else {"metadata": whole}
        merged: dict[str, Json] = whole | self.value(row) if self.keys else whole
        return merged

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
    chosen: bool
    """Whether columns were named for the input or the expected value."""

    def fields(self, row: dict[str, Json]) -> dict[str, Any]:
        """The arguments of an `Example`, with its id still as it was read."""
        return {
            "id": row[self.id] if self.id else None,
            "input": self.input.value(row),
            "output": self.output.value(row),
            "metadata": self.metadata.merged(row),
            "dataset_row": _exported_row(row["dataset_row"]) if self.shape == "export" else row,
            "splits": _read_splits(row[self.splits]) if self.splits else [],
        }

    @property
    def shown_answers(self) -> list[str]:
        """The likely answers among several columns that became the input, unchosen."""
        is_guess = self.shape == "plain" and not self.chosen and len(self.input.columns) > 1
        return likely_answers(self.input.columns) if is_guess else []

    @property
    def columns_by_role(self) -> dict[str, list[str]]:
        roles = {"input": self.input, "expected": self.output, "metadata": self.metadata}
        optional = {"id": self.id, "splits": self.splits}
        return {name: role.columns for name, role in roles.items()} | {
            name: [column] for name, column in optional.items() if column
        }

    def __str__(self) -> str:
        return "; ".join(
            f"{name}: {', '.join(map(repr, columns)) or 'none'}"
            for name, columns in self.columns_by_role.items()
        )


def lay_out(columns: Sequence[str], options: SourceOptions, first: Layout | None) -> Layout:
    """Give roles to a row's columns. `first` is the layout of the source's first row."""
    for key in (*(options.input_keys or ()), *filter(None, [options.id_key])):
        require_column(key, columns)
    id_column = options.id_key or find_column("id", columns)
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
            f"({first}). "
            + mention("Give every row the same columns, or choose with {input_keys}.")
        )
    input, output, metadata = (
        default if keys is None else Role(keys=tuple(key for key in keys if key in columns))
        for keys, default in zip(given, _default_roles(shape, free, options), strict=True)
    )
    if shape == "export":
        splits = splits or "splits"
    chosen = bool(options.input_keys or options.output_keys)
    return Layout(shape, input, output, metadata, id_column, splits, chosen)


def _shape(columns: Collection[str], options: SourceOptions) -> Shape:
    if options.input_keys is None and all(column in columns for column in EXAMPLE_FIELDS[1:]):
        return "export"
    if find_column("input", columns):
        return "input column"
    return "spans" if any(map(_is_span_input, columns)) else "plain"


def _default_roles(shape: Shape, free: list[str], options: SourceOptions) -> tuple[Role, ...]:
    def first_of(*names: str) -> str | None:
        return next(filter(None, (find_column(name, free) for name in names)), None)

    match shape:
        case "export":
            added = tuple(name for name in free if name not in _NOT_METADATA)
            return Role("input"), Role("output"), Role("metadata", added)
        case "input column":
            expected = first_of(*EXPECTED_IN_DATASETS) if options.output_keys is None else None
            whole, metadata = first_of("input"), first_of("metadata")
            rest = tuple(name for name in free if name not in (whole, metadata, expected))
            return Role(whole), Role(expected), Role(metadata, rest)
        case "spans":
            input = SpanInput(keys=tuple(filter(_is_span_input, free)))
            return input, Role(first_of(_SPAN_OUTPUT)), Role(first_of(_SPAN_METADATA))
        case "plain":
            return Role(keys=tuple(free)), Role(), Role()


def _is_span_input(column: str) -> bool:
    return column in (_MESSAGES, _SPAN_INPUT) or bool(_MESSAGE_FIELD.fullmatch(column))


def _exported_row(cell: Json) -> dict[str, Json]:
    if cell and not isinstance(cell, dict):
        raise DataError(
            "column 'dataset_row' must hold a dict. "
            + mention("If the columns hold JSON text, name them in {json_keys}.")
        )
    return cell or {}


def _read_splits(cell: Json) -> list[str]:
    names = cell if isinstance(cell, list) else [cell]
    if any(isinstance(name, list | dict) for name in names):
        raise DataError("the splits must be a name or a list of names.")
    return [str(name) for name in names if name not in (None, "")]


@dataclass(frozen=True, slots=True)
class StoredRoles:
    examples: Sequence[ExampleRow]
    """The dataset's first ones."""
    imported: SourceOptions | None
    """The options of the dataset's import, if they were stored."""
    json_is_text: bool = False
    """Whether the additions come from a format that can hold JSON only as text."""

    def apply(self, options: SourceOptions, columns: Sequence[str]) -> SourceOptions:
        """The options for rows of these columns. Roles that the caller gave stand."""
        given = (options.input_keys, options.output_keys, options.metadata_keys)
        if not self.examples or given != (None, None, None):
            return options
        shape, names = lay_out(columns, SourceOptions(), None).shape, {*map(fold, columns)}
        if shape == "export":
            return options
        examples = [row.to_example() for row in self.examples]
        alike = [each for each in examples if {*map(fold, each.dataset_row)} == names]
        # Only an example that is in a split shows which column names it.
        example = max(alike or examples, key=lambda each: bool(each.splits))
        stored = self.imported if self.imported and _gives(self.imported, example) else None
        found = stored or infer_roles(example)
        chosen = {
            *map(fold, [*(found.input_keys or ()), *(found.output_keys or ())] if found else [])
        }
        # With the input named, a further column cannot reach the task.
        if found and (alike or (stored and stored.input_keys and chosen <= names)):
            json_keys = found.json_keys if self.json_is_text else None
            attached = [key for key in found.attachment_keys or () if fold(key) in names]
            return replace(
                options,
                input_keys=found.input_keys,
                output_keys=found.output_keys,
                metadata_keys=found.metadata_keys,
                id_key=options.id_key
                or (found.id_key if fold(found.id_key or "") in names else None),
                split_key=options.split_key or found.split_key,
                json_keys=json_keys if options.json_keys is None else options.json_keys,
                attachment_keys=attached
                if options.attachment_keys is None
                else options.attachment_keys,
            )
        if shape == "plain":
            fits = (
                found
                and not replace(found, json_keys=None, attachment_keys=None).keys
                and lay_out([*example.dataset_row], found, None).shape == shape
            )
        else:
            fits = not names & chosen
        if not fits:
            raise DataError(
                f"the roles of its columns ({_listed(columns)}) cannot be told from the dataset's "
                f"({_listed(example.dataset_row)}). "
                + mention("Choose them with {input_keys} and {output_keys}.")
            )
        return options


def infer_roles(example: Example) -> SourceOptions | None:
    """For an example whose options are not stored: one of format 0001, an export or an upload."""
    return next((each for each in _candidates(example) if _gives(each, example)), None)


def _candidates(example: Example) -> Iterator[SourceOptions]:
    """The options that the example may have been read with, the default roles first."""
    row = example.dataset_row
    ids = [name for name, cell in row.items() if str(cell) == example.id]
    id_key = ids[0] if ids and "id" not in map(fold, ids) else None
    splits = [
        name for name, cell in row.items() if example.splits and _names(cell) == example.splits
    ]

    def keys(role: Json) -> list[list[str] | None]:
        if not isinstance(role, dict) or role.keys() - row.keys():
            return [None]
        return [list(role), None] if role else [None, []]

    roles = itertools.product(keys(example.input), keys(example.output), keys(example.metadata))
    for input, output, metadata in [(None, None, None), *roles]:
        for split_key in splits or [""]:
            if input != []:
                yield SourceOptions(
                    input_keys=input,
                    output_keys=output,
                    metadata_keys=metadata,
                    id_key=id_key or None,
                    split_key=split_key or None,
                )


def _gives(options: SourceOptions, example: Example) -> bool:
    try:
        fields = lay_out([*example.dataset_row], options, None).fields(example.dataset_row)
    except DataError:
        return False
    roles = ("input", "output", "metadata")
    return all(canonical(fields[role]) == canonical(example[role]) for role in roles)


def _names(cell: Json) -> list[str]:
    return sorted({*map(str, cell if isinstance(cell, list) else [cell])})


def _listed(columns: Collection[str]) -> str:
    return ", ".join(map(repr, columns)) or "none"
