"""The one path from any source's rows to stored examples."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evalbook.errors import DataError, UsageError
from evalbook.jsonable import to_json
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.sources.files import file_rows
from evalbook.sources.frames import frame_rows, is_frame
from evalbook.sources.ids import IdLedger
from evalbook.sources.options import SourceOptions
from evalbook.sources.roles import Layout, lay_out, require_column

_MAX_LAYOUTS_KEPT = 1000


def read_examples(
    source: Any, options: SourceOptions, announce: Callable[[Layout], None]
) -> Iterator[ExampleRow]:
    """Stream a source's examples. `announce` is told the roles of the first row."""
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "The source"
    layouts = _Layouts(options, announce)
    with IdLedger() as ids:
        for place, row in _placed_rows(source):
            try:
                fields = layouts.fields(row)
                given = fields.pop("id")
                id = ids.derived(fields["input"]) if given in (None, "") else ids.given(given)
            except DataError as error:
                raise DataError(f"{origin}, {place}: {error}") from None
            yield ExampleRow.of(Example(id=id, **fields))
    try:
        layouts.finish()
    except DataError as error:
        raise DataError(f"{origin}: {error}") from None


def _placed_rows(source: Any) -> Iterator[tuple[str, object]]:
    if isinstance(source, str | os.PathLike):
        return file_rows(Path(source).expanduser())
    if is_frame(source):
        source = frame_rows(source)
    elif isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise UsageError(
            "A source is a path, a data frame or an iterable of dicts or Examples, "
            f"not {type(source).__name__}."
        )
    return ((f"row {number}", row) for number, row in enumerate(source, 1))


class _Layouts:
    """Lays out each set of columns once. Rows of JSON need not all have the same."""

    def __init__(self, options: SourceOptions, announce: Callable[[Layout], None]) -> None:
        self._options, self._announce = options, announce
        self._known: dict[tuple[str, ...], Layout] = {}
        self._first: Layout | None = None
        self._columns: dict[str, None] = {}

    def fields(self, row: object) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise DataError(
                f'a row must be a dict, not {type(row).__name__}. Wrap it: {{"input": ...}}.'
            )
        cells = to_json(row, "row")
        columns = tuple(cells)
        return (self._known.get(columns) or self._lay_out(columns)).fields(cells)

    def finish(self) -> None:
        if self._first is None:
            raise DataError("there are no rows. A dataset needs at least one example.")
        options = self._options
        for key in (*(options.output_keys or ()), *(options.metadata_keys or ())):
            require_column(key, self._columns)
        if options.split_key:
            require_column(options.split_key, self._columns)

    def _lay_out(self, columns: tuple[str, ...]) -> Layout:
        layout = lay_out(columns, self._options, self._first)
        self._columns.update(dict.fromkeys(columns))
        if len(self._known) < _MAX_LAYOUTS_KEPT:
            self._known[columns] = layout
        if self._first is None:
            self._first = layout
            self._announce(layout)
        return layout
