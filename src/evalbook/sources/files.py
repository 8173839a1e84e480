"""Reads the rows of a file."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from evalbook.errors import DataError

SUFFIXES = (".csv", ".jsonl")


def file_rows(path: Path) -> Iterator[tuple[str, object]]:
    """Each row with its place, such as `line 3`."""
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(f"{path} is of no known format. Use one of {', '.join(SUFFIXES)}.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() == ".csv":
                reader = csv.DictReader(file)
                yield from ((f"line {reader.line_num}", row) for row in reader)
            else:
                numbered = enumerate(file, 1)
                yield from ((f"line {n}", json.loads(line)) for n, line in numbered if line.strip())
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
