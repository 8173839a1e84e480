"""The one path from any source's rows to stored examples."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from evalbook import words
from evalbook.attachments import Attachment
from evalbook.datasets.ids import IdAssigner
from evalbook.datasets.roles import Layout, StoredRoles, lay_out, likely_answers
from evalbook.datasets.shapes import DatasetShape
from evalbook.errors import DataError, UsageError, mention, message_of, option
from evalbook.files.formats import DELIMITED, open_rows
from evalbook.files.json_files import decode_cell
from evalbook.files.options import SourceOptions
from evalbook.files.reading import (
    MAX_EXAMPLE_CHARACTERS,
    Rows,
    Unreadable,
    as_in_more,
    at,
    faults_of,
    fold,
    log,
    quoted,
    read_path,
    require_column,
)
from evalbook.files.writing import JSON_CELLS, read_csv_export
from evalbook.records import Example, Trace
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.traces import id_of
from evalbook.values import Converter, Json, encode, from_inlined, printable

Announce: TypeAlias = Callable[[Layout], None]

_MAX_STORED_COMPARED = 100
_MAX_PLANS_KEPT = 1000


def example_of(trace: Trace) -> Example:
    """It has no expected value, since what production answered may be wrong."""
    own: dict[str, Json] = {
        "trace_id": trace.trace_id,
        "session_id": trace.session_id,
        "earlier_turns": getattr(trace, "_earlier_turns", list)(),
    }
    metadata = trace.attributes | {key: value for key, value in own.items() if value}
    return Example(id=id_of(trace), input=trace.input, metadata=metadata)


def with_earlier_turns(trace: Trace, read: Callable[[], list[Json]]) -> Trace:
    """They are read only if an example is made of it."""
    object.__setattr__(trace, "_earlier_turns", read)
    return trace


class AttachedFiles:
    """A dataset may come from a stranger, and its files go to a model: so they stay in the root."""

    def __init__(self, source: object, root: str | os.PathLike[str] | None) -> None:
        file = read_path(source) if isinstance(source, str | os.PathLike) else None
        self._folder = _real(file.parent if file else Path())
        self._root = self._folder if root is None else _real(read_path(root))
        if root is not None and not self._root.is_dir():
            raise UsageError(
                option("attachment_root") + f" takes a folder, and {self._root} is none."
            )

    def attach(self, column: str, cell: Json) -> Json:
        if isinstance(cell, list):
            return [self.attach(column, each) for each in cell]
        if cell is None or isinstance(cell, Attachment):
            return cell
        try:
            if not isinstance(cell, str) or "\0" in cell:
                raise DataError(f"{quoted(cell)} is not the path of a file, or a list of paths.")
            return Attachment(self._find(cell.strip())) if cell.strip() else None
        except DataError as error:
            raise DataError(f"in column {quoted(column)}, " + message_of(error)) from None

    def _find(self, given: str) -> Path:
        places = (folder / given for folder in (self._root, self._folder))
        inside = [each for each in places if _real(each).is_relative_to(self._root)]
        if not inside:
            raise DataError(
                f"{quoted(given)} leads out of {self._root}. "
                + mention("To allow that, name a folder that holds it with {attachment_root}.")
            )
        return next(filter(os.path.exists, inside), inside[0])


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def read_examples(
    source: Any,
    options: SourceOptions,
    announce: Announce | None,
    stored: Iterable[ExampleRow] | None = None,
    imported: SourceOptions | None = None,
    shape: DatasetShape | None = None,
) -> Iterator[ExampleRow]:
    """Stream a source's examples. `announce` is told the first row's roles, or else the log is.

    `stored` are the examples that these are to be added to, with their options and `shape`.
    """
    is_file = isinstance(source, str | os.PathLike)
    origin = os.fspath(source) if is_file else "The source"
    announce = announce or (lambda layout: _log_roles(layout, options))
    rest = iter(stored or ())
    first = list(itertools.islice(rest, _MAX_STORED_COMPARED))
    stored = None if stored is None else itertools.chain(first, rest)
    with faults_of(origin):
        rows, mapper = _open(source, options, announce, StoredRoles(first, imported))
        with closing(rows), closing(IdAssigner(stored)) as ids:
            yield from _examples(rows, mapper, ids, shape, origin)
    # In a frame, NaN is the usual way to say that a cell is empty.
    if is_file and mapper.converter.saw_nonfinite:
        log.warning(f"{origin}: NaN and infinity were stored as null.")
    if spare := mapper.possible_answers:
        log.warning(
            f"{origin} gave no expected value, and has columns left over: "
            f"{words.first_few(map(quoted, spare), 10)}. If one holds it, name that in "
            "output_keys (--output). Otherwise name them in metadata_keys (--metadata)."
        )


def _log_roles(layout: Layout, options: SourceOptions) -> None:
    if options.input_keys is None and layout.shape != "export":
        log.info(printable(f"Columns were given these roles. {layout}."))
    warn_of_shown_answers(layout)


def warn_of_shown_answers(layout: Layout) -> None:
    if shown := layout.shown_answers:
        log.warning(
            f"The task will see every column, also {words.first_few(map(quoted, shown), 10)}. If "
            "that is the expected value, name it in create_dataset's output_keys, or with "
            "`evalbook datasets import --output`."
        )


class _Plan(NamedTuple):
    layout: Layout
    names: tuple[str, ...] | None
    """The columns' names, when they differ from the row's own keys."""
    encoded: list[str]
    attached: list[str]


class _Mapper:
    """Maps one source's rows to the fields of examples, laying out each set of columns once.

    Rows of JSON need not all have the same columns. Those of a `tabular` source do.
    """

    def __init__(
        self,
        options: SourceOptions,
        announce: Announce,
        stored: StoredRoles,
        files: AttachedFiles,
        *,
        tabular: bool,
        text_only: bool,
    ) -> None:
        self._options, self._announce, self._stored = options, announce, stored
        self._files, self._tabular, self._text_only = files, tabular, text_only
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._first: Layout | None = None
        self._columns: dict[str, None] = {}
        self._missing = options.keys
        self._expected: str | None = None
        self._spare: dict[str, None] = {}
        self.converter = Converter()

    def fields(self, row: Any) -> dict[str, Any]:
        if type(row) is not dict:
            if not isinstance(row, Mapping):
                raise DataError(
                    f'a row must be a dict, not {type(row).__name__}. Wrap it: {{"input": ...}}.'
                )
            row = dict(row)
        keys = tuple(row)
        layout, names, encoded, attached = self._plans.get(keys) or self._plan(keys)
        if names:
            row = dict(zip(names, row.values(), strict=True))
        if encoded:
            row = row | {name: decode_cell(name, row[name]) for name in encoded}
        if layout.shape == "export":
            row = self._exported(row)
        elif encoded or not self._text_only:
            row = self.converter.convert(row, "row")
        if attached:
            row = row | {name: self._files.attach(name, row[name]) for name in attached}
        return layout.fields(row)

    def finish(self) -> None:
        if self._first is None:
            raise Unreadable("there are no rows. A dataset needs at least one example.")
        self._require_named_columns()

    @property
    def possible_answers(self) -> list[str]:
        """The likely answers that nobody gave a role, if no row has an expected value."""
        return [] if self._expected else likely_answers(self._spare)

    def _exported(self, row: dict[str, Json]) -> dict[str, Json]:
        cells = read_csv_export(row) if JSON_CELLS in row else row
        # One by one, since an export holds each value a level deeper than its source did.
        return {
            name: from_inlined(self.converter.convert(cell, f"row[{quoted(name)}]"))
            for name, cell in cells.items()
        }

    def _plan(self, keys: tuple[object, ...]) -> _Plan:
        own = tuple(self.converter.convert(dict.fromkeys(keys), "row"))
        if self._first is None:
            self._options = self._stored.apply(self._options, own)
            if self._options.attachment_root is not None and not self._options.attachment_keys:
                raise UsageError(mention("{attachment_root} applies only with {attachment_keys}."))
        names = self._options.respelt(own)
        layout = lay_out(names, self._options, self._first)
        if self._options.output_keys is None and layout.shape in ("input column", "plain"):
            self._note_expected(layout, names)
        encoded = [key for key in self._options.json_keys or () if key in names]
        attached = [key for key in self._options.attachment_keys or () if key in names]
        plan = _Plan(layout, None if names == keys else names, encoded, attached)
        self._missing = [key for key in self._missing if key not in names]
        if len(self._plans) < _MAX_PLANS_KEPT:
            self._plans[keys] = plan
            self._columns.update(dict.fromkeys(names))
        if self._first is None:
            self._first = layout
            if self._tabular:
                self._require_named_columns()
            self._announce(layout)
        return plan

    def _note_expected(self, layout: Layout, names: tuple[str, ...]) -> None:
        column = layout.output.whole
        if column and self._expected and fold(column) != fold(self._expected):
            raise DataError(
                f"its expected value would come from {column!r}, and an earlier row's from "
                f"{self._expected!r}. " + mention("Choose the column with {output_keys}.")
            )
        self._expected = self._expected or column
        taken = {*layout.input.columns, *(self._options.metadata_keys or ())}
        taken |= {*filter(None, [layout.id, layout.splits, layout.metadata.whole])}
        if not self._expected and len(self._plans) < _MAX_PLANS_KEPT:
            self._spare.update(dict.fromkeys(name for name in names if name not in taken))

    def _require_named_columns(self) -> None:
        for key in self._missing:
            require_column(key, self._columns)


def _open(
    source: Any,
    options: SourceOptions,
    announce: Announce,
    stored: StoredRoles,
) -> tuple[Rows, _Mapper]:
    rows, format, tabular = open_rows(source, options)
    stored = replace(stored, json_is_text=bool(format and "columns" in format.options))
    files = AttachedFiles(source, options.attachment_root)
    return rows, _Mapper(
        options, announce, stored, files, tabular=tabular, text_only=format is DELIMITED
    )


def _examples(
    rows: Rows, mapper: _Mapper, ids: IdAssigner, shape: DatasetShape | None, origin: str
) -> Iterator[ExampleRow]:
    first_empty, empty_count = "", 0
    for place, row in rows:
        try:
            is_trace = isinstance(row, Trace)
            fields = mapper.fields(example_of(row) if is_trace else row)
            if is_trace and not ids.is_new(id_of(row)):
                continue  # Its example may have been given the right answer since.
            if shape:
                fields["input"] = shape.input(fields["input"])
                fields["output"] = shape.output(fields["output"])
            example = ids.example(fields)
            if example and example.characters() > MAX_EXAMPLE_CHARACTERS:
                raise DataError(_too_long(fields))
        except DataError as error:
            raise at(place, error) from None
        if _is_empty(fields["input"]):
            first_empty, empty_count = first_empty or place, empty_count + 1
        if example:
            yield example
    mapper.finish()
    if empty_count:
        log.warning(
            f"{origin}, {first_empty}: the input is empty{as_in_more(empty_count)}. A row of "
            "totals, units or notes counts as an example until it is removed."
        )


def _is_empty(input: Json) -> bool:
    values = input.values() if type(input) is dict else (input,)
    return not any(values) and all(value in (None, "") for value in values)


def _too_long(fields: dict[str, Any]) -> str:
    cells = fields["dataset_row"] or fields
    longest = max(cells, key=lambda name: len(encode(cells[name])))
    return (
        f"the example is over the limit of {MAX_EXAMPLE_CHARACTERS:,} characters, mostly in column "
        f"{quoted(longest)}. Keep content of this size in a file, and its path in the column."
    )
