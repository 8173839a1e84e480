"""Sorts a table that is held in memory by the column that the address names."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from evalbook.server.pages.visits import Visit

Row = TypeVar("Row")


def in_order(
    visit: Visit, rows: list[Row], columns: Mapping[str, Callable[[Row], Any]]
) -> list[Row]:
    """By `sort=NAME`, or highest first by `sort=-NAME`. Rows with no value there come last."""
    asked = visit.choice("sort", [sign + name for name in columns for sign in ("", "-")])
    if asked is None:
        return rows
    valued = list(zip(map(columns[asked.removeprefix("-")], rows), rows, strict=True))
    known = [each for each in valued if each[0] is not None]
    known.sort(key=lambda each: each[0], reverse=asked.startswith("-"))
    return [row for _, row in known] + [row for value, row in valued if value is None]
