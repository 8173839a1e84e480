"""Picks the reader for a file. Each is imported when it is first needed."""

import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evalbook.errors import UsageError, mention
from evalbook.files.frames import frame_rows, is_frame
from evalbook.files.options import FileOptions
from evalbook.files.reading import Rows, Unreadable, read_path


class Format(NamedTuple):
    module: str
    reader: str
    options: tuple[str, ...]
    tabular: bool
    """Whether every row has the same columns."""


DELIMITED = Format("delimited", "delimited_rows", ("encoding", "delimiter", "columns"), True)
_JSON_LINES = Format("json_files", "json_line_rows", ("encoding",), False)
_YAML = Format("yaml_files", "yaml_rows", ("encoding", "records_key"), False)
_WORKBOOK = Format("workbooks", "workbook_rows", ("sheet", "columns"), True)
_FORMATS = {
    ".csv": DELIMITED,
    ".tsv": DELIMITED,
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": Format("json_files", "json_rows", ("encoding", "records_key"), False),
    ".yaml": _YAML,
    ".yml": _YAML,
    ".xlsx": _WORKBOOK,
    ".xlsm": _WORKBOOK,
    ".parquet": Format("frames", "parquet_rows", (), True),
}

SUFFIXES = tuple(_FORMATS)


def open_rows(source: Any, options: FileOptions) -> tuple[Rows, Format | None, bool]:
    """Any source's rows, its format if it is a file, and whether all rows have the same columns."""
    if isinstance(source, str | os.PathLike):
        path = read_path(source)
        format = format_of(path, options)
        return file_rows(path, format, options), format, format.tabular
    tabular = is_frame(source)
    if not tabular and (isinstance(source, Mapping | bytes) or not isinstance(source, Iterable)):
        raise UsageError(
            "A source is a path, a data frame or an iterable of dicts or Examples, "
            f"not {type(source).__name__}."
        )
    options.allow_only((), "a data frame" if tabular else "rows that are in memory")
    numbered = enumerate(frame_rows(source) if tabular else source, 1)
    return ((f"row {number}", row) for number, row in numbered), None, tabular


def format_of(path: Path, options: FileOptions) -> Format:
    found = _FORMATS.get(path.suffix.lower(), DELIMITED if options.delimiter else None)
    if found is None:
        raise Unreadable(
            f"the format is not known. Use one of {', '.join(SUFFIXES)}, "
            + mention("or give the separator of a text table with {delimiter}.")
        )
    options.allow_only(found.options, f"a {path.suffix or 'text'} file")
    return found


def file_rows(path: Path, format: Format, options: FileOptions) -> Rows:
    module = importlib.import_module(f"evalbook.files.{format.module}")
    try:
        yield from getattr(module, format.reader)(path, options)
    except FileNotFoundError:
        raise Unreadable(f"there is no such file. The current folder is {Path.cwd()}.") from None
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror or error}.") from None
