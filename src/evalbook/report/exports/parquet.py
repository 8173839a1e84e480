"""Writes a sheet as Parquet, with a plain type for each column whose values allow one."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from evalbook.files.json_files import PARQUET_JSON_MARK
from evalbook.report.exports.sheets import Kind, Sheet
from evalbook.report.exports.text import is_plain_text
from evalbook.values import encode

_GROUP_BYTES = 4_000_000
_TYPES = {
    "text": pyarrow.string(),
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "boolean": pyarrow.bool_(),
    "time": pyarrow.timestamp("us", "UTC"),
}


def write_parquet(sheet: Sheet, path: Path) -> None:
    # A column's type is known only after its last value, so the rows wait on disk.
    seen: dict[str, set[str]] = {name: set() for name in sheet.columns}
    varying = [name for name, kind in sheet.columns.items() if kind == "json"]
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for row in sheet.rows:
            for name in varying:
                if row[name] is not None:
                    seen[name].add(_kind_of(row[name]))
            pickle.dump(list(row.values()), waiting)
        fields = [_field(name, kind, seen[name]) for name, kind in sheet.columns.items()]
        schema = pyarrow.schema(fields)
        with pyarrow.parquet.ParquetWriter(path, schema, write_page_checksum=True) as writer:
            for group in _groups(waiting):
                arrays = list(map(_array, fields, zip(*group, strict=True)))
                writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def _kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        return "integer" if value.bit_length() < 64 else "json"
    if isinstance(value, float):
        return "number"
    return "text" if is_plain_text(value) else "json"


def _field(name: str, declared: Kind, seen: set[str]) -> Any:
    kind = next(iter(seen)) if len(seen) == 1 else declared
    if kind == "json":
        return pyarrow.field(name, pyarrow.string(), metadata=PARQUET_JSON_MARK)
    return pyarrow.field(name, _TYPES[kind])


def _array(field: Any, values: tuple[Any, ...]) -> Any:
    if field.metadata:
        values = tuple(None if value is None else encode(value) for value in values)
    return pyarrow.array(values, field.type)


def _groups(waiting: IO[bytes]) -> Iterator[list[list[Any]]]:
    end = waiting.tell()
    waiting.seek(0)
    while (start := waiting.tell()) < end:
        group = []
        while waiting.tell() < min(end, start + _GROUP_BYTES):
            group.append(pickle.load(waiting))
        yield group
