"""Writes a sheet as JSON Lines, JSON or CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalbook.files.json_files import JSON_CELLS, escape_formula
from evalbook.report.exports.sheets import Sheet
from evalbook.values import encode, storable


def write_json_lines(sheet: Sheet, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{_line(row)}\n" for row in _with_times_as_text(sheet))


def write_json(sheet: Sheet, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("[")
        for index, row in enumerate(_with_times_as_text(sheet)):
            file.write(f"{',' if index else ''}\n{_line(row)}")
        file.write("\n]\n")


def write_csv(sheet: Sheet, path: Path) -> None:
    # A metric's metadata is always a dict, so only these names, which have no spaces, can vary.
    varying = [name for name, kind in sheet.columns.items() if kind == "json" and "." not in name]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*map(escape_formula, sheet.columns), JSON_CELLS])
        for row in _with_times_as_text(sheet):
            encoded = [name for name in varying if not is_plain_text(row[name])]
            writer.writerow([*map(_cell, row.values()), " ".join(encoded)])


def is_plain_text(value: object) -> bool:
    """Text with a lone surrogate can be written only as a JSON string."""
    return isinstance(value, str) and storable(value) == value


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return escape_formula(value) if is_plain_text(value) else encode(value)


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
