"""Writes a sheet as JSON Lines, JSON, CSV or Parquet, so that every cell reads back as it was."""

import csv
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from evalbook.errors import UsageError, require_extra
from evalbook.files.json_files import decode_cell
from evalbook.files.reading import read_path
from evalbook.rows.spools import spooled
from evalbook.values import Json, encode, storable

ColumnKind: TypeAlias = Literal["text", "integer", "number", "time", "json"]

EXPORT_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")
EXAMPLE_FIELDS = ("id", "input", "output", "metadata", "dataset_row", "splits")

JSON_CELLS = "json_cells"
"""The column of a CSV export that names the row's cells that are JSON and not text."""

PARQUET_JSON_MARK = {b"evalbook": b"json"}
"""The metadata of a Parquet column of JSON text."""

# Leading apostrophes count too, so that exactly one can always be taken off again.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-+=@＝＋－＠])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_GROUP_CHARACTERS = 4_000_000


class Sheet(NamedTuple):
    columns: dict[str, ColumnKind]
    rows: Iterator[dict[str, Any]]
    """Each has every column, in order. Any cell may be `None`."""


def read_target(path: object, suffixes: tuple[str, ...]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"An export takes the path of a file, not {path!r}.")
    target = read_path(path)
    if target.suffix.lower() not in suffixes:
        raise UsageError(f"{target} must end in one of {', '.join(suffixes)}.")
    return target


def write_sheet(sheet: Sheet, target: Path) -> None:
    writers = _write_json_lines, _write_json, _write_csv, _write_parquet
    with replacing(target) as draft:
        writers[EXPORT_SUFFIXES.index(target.suffix.lower())](sheet, draft)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the target's place if the block ends well."""
    real = Path(os.path.realpath(target))
    try:
        if real.exists() and not real.is_file():
            raise UsageError(f"{target} cannot be written: it is not a file. Choose another name.")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=real.parent) as folder:
            yield (draft := Path(folder, real.name))
            if real.exists():
                draft.chmod(real.stat().st_mode)  # A private file stays private.
            draft.replace(real)
    except FileNotFoundError:
        raise UsageError(
            f"{target} cannot be written: there is no folder {real.parent}. Create it first."
        ) from None
    except OSError as error:
        raise UsageError(
            f"{target} cannot be written: {error.strerror or error}. Check the folder's "
            "permissions and free space, and close any program that has the file open."
        ) from None


def _write_json_lines(sheet: Sheet, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{_line(row)}\n" for row in _with_times_as_text(sheet))


def _write_json(sheet: Sheet, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("[")
        for index, row in enumerate(_with_times_as_text(sheet)):
            file.write(f"{',' if index else ''}\n{_line(row)}")
        file.write("\n]\n")


def _write_csv(sheet: Sheet, path: Path) -> None:
    # A metric's metadata is always a dict, so only these names, which have no spaces, can vary.
    varying = [name for name, kind in sheet.columns.items() if kind == "json" and "." not in name]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*map(_escape_formula, sheet.columns), JSON_CELLS])
        for row in _with_times_as_text(sheet):
            encoded = [name for name in varying if not _is_plain_text(row[name])]
            writer.writerow([*map(_cell, row.values()), " ".join(encoded)])


def _is_plain_text(value: object) -> bool:
    """Text with a lone surrogate can be written only as a JSON string."""
    return isinstance(value, str) and storable(value) == value


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return _escape_formula(value) if _is_plain_text(value) else encode(value)


def _line(row: dict[str, Any]) -> str:
    # JSON allows these in text, but many tools take them for the end of a line.
    line = encode(row)
    for character in "" if line.isascii() else "\x85\u2028\u2029":
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line


def _with_times_as_text(sheet: Sheet) -> Iterator[dict[str, Any]]:
    times = [name for name, kind in sheet.columns.items() if kind == "time"]
    for row in sheet.rows:
        yield row | {name: row[name].isoformat("T", "microseconds") for name in times if row[name]}


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def read_csv_export(row: dict[str, Json]) -> dict[str, Json]:
    encoded = str(row[JSON_CELLS]).split()
    return {
        name: decode_cell(name, cell) if name in encoded else _without_apostrophe(cell)
        for name, cell in row.items()
    }


def _without_apostrophe(cell: Json) -> Json:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell)
    return cell[1:] if is_escaped else cell


def _write_parquet(sheet: Sheet, path: Path) -> None:
    """With a plain type for each column whose values allow one, which only the last can tell."""
    require_extra("parquet", "Writing Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    types = {
        "text": pyarrow.string(),
        "integer": pyarrow.int64(),
        "number": pyarrow.float64(),
        "boolean": pyarrow.bool_(),
        "time": pyarrow.timestamp("us", "UTC"),
    }
    seen: dict[str, set[str]] = defaultdict(set)

    def field(name: str, declared: ColumnKind) -> Any:
        kind = next(iter(seen[name])) if len(seen[name]) == 1 else declared
        if kind == "json":
            return pyarrow.field(name, pyarrow.string(), metadata=PARQUET_JSON_MARK)
        return pyarrow.field(name, types[kind])

    def array(field: Any, group: list[dict[str, Any]]) -> Any:
        cells = [row[field.name] for row in group]
        if field.metadata:
            cells = [None if cell is None else encode(cell) for cell in cells]
        return pyarrow.array(cells, field.type)

    with spooled(_groups(sheet, seen)) as groups:
        schema = pyarrow.schema([field(name, kind) for name, kind in sheet.columns.items()])
        with pyarrow.parquet.ParquetWriter(path, schema, write_page_checksum=True) as writer:
            for group in groups:
                arrays = [array(each, group) for each in schema]
                writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def _groups(sheet: Sheet, seen: dict[str, set[str]]) -> Iterator[list[dict[str, Any]]]:
    """Notes in `seen` which kinds of value each JSON column holds."""
    varying = [name for name, kind in sheet.columns.items() if kind == "json"]
    group, size = [], 0
    for row in sheet.rows:
        for name in varying:
            if row[name] is not None:
                seen[name].add(_kind_of(row[name]))
        group.append(row)
        if (size := size + len(repr(row))) > _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        return "integer" if value.bit_length() < 64 else "json"
    if isinstance(value, float):
        return "number"
    return "text" if _is_plain_text(value) else "json"
