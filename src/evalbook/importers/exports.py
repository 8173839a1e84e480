"""Reads the runs of an experiment's own export."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

from evalbook.datasets.ids import read_id
from evalbook.errors import DataError
from evalbook.exporting import CALL_COLUMNS, RUN_FIELDS
from evalbook.files.json_files import decode_cell
from evalbook.files.options import ResultOptions
from evalbook.files.reading import at, fold, quoted, require_column
from evalbook.files.writing import ColumnKind
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedMetric,
    ImportedRun,
    ImportedRuns,
    ImportedScore,
    Numbers,
    microseconds,
    read_repetition,
    text_of,
)
from evalbook.rows.results import Spending
from evalbook.values import Json, from_inlined

_COLUMNS = ("run_id", "example_id", "repetition", "input", "expected", "output", "experiment_name")
_OWN_COLUMNS = {"dataset_row", "trace_id", "experiment_id"}
_VALUES = ("input", "expected", "output", "metadata", "dataset_row")
_KINDS = ("CODE", "LLM", "HUMAN")
# The end follows from the start and the latency.
_OF_A_CALL = {name: kind for name, kind in CALL_COLUMNS.items() if name != "end_time"}
_AMOUNTS = {"latency": Numbers.seconds, "cost": Numbers.dollars}


def is_export(columns: Collection[str]) -> bool:
    """Also one whose columns were renamed or removed, which as a table would lose its scores."""
    spelt_alike = {fold(name).replace(" ", "_") for name in columns}
    return spelt_alike >= _OWN_COLUMNS or all(name in columns for name in _COLUMNS)


def exported_runs(
    rows: Iterable[tuple[str, dict[str, Json]]], options: ResultOptions, about: About
) -> ImportedRuns:
    """`score_keys` may name columns that were added to the export."""
    options.refuse_columns("an experiment's export", but=["score_keys"])
    numbers = Numbers()
    for place, row in rows:
        try:
            if lacking := [name for name in _COLUMNS if name not in row]:
                raise DataError(f"this export has lost its column {lacking[0]!r}. Export it again.")
            for name in options.score_keys or ():
                require_column(name, row)
            values = {name: from_inlined(row[name]) for name in _VALUES if name in row}
            run = _exported_run(place, row | values, numbers)
            if options.system in (None, run.system):
                about.name, about.params = run.system or about.name, _object(row, "params")
                run.scores = _scores(row, about, numbers)
            added = (numbers.score(name, row[name]) for name in options.score_keys or ())
            run.scores += filter(None, added)
            yield run
        except DataError as error:
            raise at(place, error) from None


def _exported_run(place: str, row: dict[str, Json], numbers: Numbers) -> ImportedRun:
    if (example_id := read_id(row["example_id"])) is None:
        raise DataError("it has no example_id. Remove the row if it holds totals or notes.")
    splits, call = row.get("splits"), _call(row, "", numbers)
    # A time says something only beside the start that it is counted from.
    known = {name: kind for name, kind in RUN_FIELDS.items() if kind != "time" or call.start_time}
    fields = _read_cells(row, "", known, numbers)
    if (harness := _call(row, "harness_", numbers)) != ImportedCall():
        spent = Spending(1, harness.input_tokens, harness.output_tokens, harness.cost)
        fields["harness_spending"] = spent.to_text()
    return ImportedRun(
        place=place,
        example_id=example_id,
        input=row["input"],
        expected=row["expected"],
        metadata=_object(row, "metadata"),
        dataset_row=_object(row, "dataset_row"),
        splits=list(map(str, splits)) if isinstance(splits, list) else [],
        repetition=read_repetition(row["repetition"]),
        system=text_of(row["experiment_name"]),
        output=row["output"],
        step=call,
        fields=fields,
    )


def _scores(row: dict[str, Json], about: About, numbers: Numbers) -> list[ImportedScore]:
    scores = []
    for name in (column.removesuffix(".score") for column in row if column.endswith(".score")):
        kind, column = row.get(f"{name}.kind"), f"{name}.score"
        found = numbers.score(column, row[column])
        if name not in about.metrics or (kind in _KINDS and kind != about.metrics[name].kind):
            about.metrics[name] = _scale(row, name)
        if kind or found:  # Otherwise the evaluator never got to this run.
            score = ImportedScore(name, found.score if found else None)
            score.label = text_of(row.get(f"{name}.label"))
            score.explanation = text_of(row.get(f"{name}.explanation"))
            score.metadata = _object(row, f"{name}.metadata")
            score.step = _call(row, f"{name}.", numbers)
            scores.append(score)
    return scores


def _scale(row: dict[str, Json], name: str) -> ImportedMetric:
    kind, bounds = row.get(f"{name}.kind"), None
    match decode_cell(f"{name}.bounds", row.get(f"{name}.bounds")):
        case [int() | float() as low, int() | float() as high]:
            bounds = float(low), float(high)
    is_minimised = row.get(f"{name}.direction") == "minimize"
    return ImportedMetric(
        str(kind) if kind in _KINDS else "CODE", "minimize" if is_minimised else "maximize", bounds
    )


def _call(row: dict[str, Json], prefix: str, numbers: Numbers) -> ImportedCall:
    return ImportedCall(**_read_cells(row, prefix, _OF_A_CALL, numbers))


def _read_cells(
    row: dict[str, Json], prefix: str, columns: dict[str, ColumnKind], numbers: Numbers
) -> dict[str, Any]:
    """Those that are filled, as they are stored."""
    cells: dict[str, Any] = {}
    for name, kind in columns.items():
        column = prefix + name
        if kind == "time":
            cells[name] = _time(column, row.get(column))
        elif kind in ("integer", "number"):
            number = _AMOUNTS.get(name, Numbers.number)(numbers, column, row.get(column))
            cells[name] = int(number) if kind == "integer" and number is not None else number
        else:
            cells[name] = text_of(row.get(column))
    return {name: cell for name, cell in cells.items() if cell is not None}


def _time(column: str, cell: Json) -> int | None:
    try:
        moment = datetime.fromisoformat(cell) if cell else None
    except (TypeError, ValueError):
        raise DataError(
            f"in column {quoted(column)}, {quoted(cell)} is not a time as an export writes it. "
            "Export it again, or remove the column."
        ) from None
    return microseconds(moment)


def _object(row: dict[str, Json], column: str) -> dict[str, Json]:
    value = decode_cell(column, row.get(column)) or {}
    if not isinstance(value, dict):
        raise DataError(f"column {quoted(column)} must hold a dict, as an export writes it.")
    return value
