"""Reads the rows of a data frame or a Parquet file."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evalbook.errors import require_extra
from evalbook.files.json_files import decode_cell
from evalbook.files.options import FileOptions
from evalbook.files.reading import Rows, Unreadable, first_repeated, quoted
from evalbook.files.writing import PARQUET_JSON_MARK

_BATCH_ROWS = 500
_UNNAMED_PANDAS_INDEX = "__index_level_"


def is_frame(source: object) -> bool:
    if isinstance(source, list | tuple | Iterator):
        return _is_arrow(source)
    import narwhals as nw

    lazy = nw.dependencies.is_polars_lazyframe(source)
    return _is_arrow(source) or lazy or nw.dependencies.is_into_dataframe(source)


def frame_rows(source: Any) -> Iterator[dict[str, Any]]:
    if _is_arrow(source):
        streamed = isinstance(source, sys.modules["pyarrow"].RecordBatchReader)
        return _arrow_rows(source.schema, source if streamed else [source])
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(source):
        _refuse_repeats(list(source.columns))
        # A named index is data, as the span id is in Phoenix's exports.
        named = [name for name in source.index.names if name and name not in source.columns]
        source = source.reset_index(named) if named else source
    frame = nw.from_native(source)
    rows: Iterator[dict[str, Any]]
    rows = (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).iter_rows(named=True)
    return rows


def parquet_rows(path: Path, options: FileOptions) -> Rows:
    require_extra("parquet", "Reading Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            rows = _arrow_rows(table.schema_arrow, table.iter_batches(_BATCH_ROWS))
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise Unreadable(
                f"this is not readable Parquet ({str(error).strip()}). Save or copy it again."
            ) from None


def _is_arrow(source: object) -> bool:
    arrow = sys.modules.get("pyarrow")
    kinds = (arrow.Table, arrow.RecordBatch, arrow.RecordBatchReader) if arrow else ()
    return isinstance(source, kinds)


def _arrow_rows(schema: Any, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    _refuse_repeats(schema.names)
    kept = [name for name in schema.names if not name.startswith(_UNNAMED_PANDAS_INDEX)]
    encoded = [each.name for each in schema if each.metadata == PARQUET_JSON_MARK]
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in _plain(batch.slice(start, _BATCH_ROWS).select(kept)):
                yield row | {name: decode_cell(name, row[name]) for name in encoded}


def _plain(batch: Any) -> list[dict[str, Any]]:
    try:
        rows: list[dict[str, Any]] = batch.to_pylist(maps_as_pydicts="strict")
    except KeyError as error:
        raise Unreadable(f"a map has one key twice ({error}). Remove or rename one.") from None
    return rows


def _refuse_repeats(names: list[Any]) -> None:
    if (repeated := first_repeated(names)) is not None:
        raise Unreadable(f"the column {quoted(repeated)} is repeated. Rename one.")
