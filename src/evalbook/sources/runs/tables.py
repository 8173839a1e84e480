"""Reads a run from each row of a table or frame."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalbook.errors import DataError, suggest
from evalbook.jsonable import Converter, Json
from evalbook.sources.columns.ids import read_id
from evalbook.sources.exported import EXAMPLE_FIELDS, JSON_CELLS, read_csv_export
from evalbook.sources.formats.json_files import decode_cell
from evalbook.sources.reading import Unreadable, find_column, fold, log, quoted, require_column
from evalbook.sources.runs.cells import Numbers, read_error, read_repetition, text_of
from evalbook.sources.runs.columns import Columns, choose_columns
from evalbook.sources.runs.imported import About, ImportedRun, ImportedRuns, Scale, Step
from evalbook.sources.runs.options import RunOptions

_MAX_LAYOUTS_KEPT = 1000
_TOTALS = ("total", "totals", "grand total", "sum", "average", "avg", "mean", "overall")


def plain_rows(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, dict[str, Json]]]:
    """As strict JSON, cell by cell, since an export holds each value a level deeper."""
    convert = Converter().convert
    for place, row in rows:
        try:
            if not isinstance(row, Mapping):
                raise DataError(
                    f'a row must be a dict, not {type(row).__name__}. Wrap it: {{"output": ...}}.'
                )
            cells = {
                str(name): cell if type(cell) is str else convert(cell, f"row[{quoted(name)}]")
                for name, cell in row.items()
            }
            yield place, read_csv_export(cells) if JSON_CELLS in cells else cells
        except DataError as error:
            raise Unreadable(str(error), place) from None


def table_runs(
    rows: Iterable[tuple[str, dict[str, Json]]], options: RunOptions, about: About, *, tabular: bool
) -> ImportedRuns:
    """The rows of a `tabular` source all have the same columns."""
    seen: dict[str, None] = {}
    outputs: list[str | None] = []

    @functools.lru_cache(_MAX_LAYOUTS_KEPT)
    def layout(own: tuple[str, ...]) -> tuple[list[str], Columns]:
        # A column that the caller named takes the caller's spelling.
        spelling = {find_column(key, own): key for key in (*options.wanted_metrics, *options.keys)}
        names = [name if name in options.keys else spelling.get(name, name) for name in own]
        columns, is_first = choose_columns(names, options), not seen
        seen.update(dict.fromkeys(names))
        outputs.extend({columns.output} - {None, *outputs})
        about.metrics |= dict.fromkeys(columns.scores.values(), Scale())
        if is_first and tabular:
            _require_columns(seen, bool(outputs), options, about)
        if is_first:
            _say_roles(columns, about)
        return names, columns

    numbers = Numbers()
    for place, row in rows:
        try:
            row = _beside_examples(row, options) if "dataset_row" in row else row
            names, columns = layout(tuple(row))
            row = dict(zip(names, row.values(), strict=True))
            for key in options.file.json_keys or ():
                row[key] = decode_cell(key, row.get(key))
            yield _run(place, row, columns, numbers)
        except DataError as error:
            raise Unreadable(str(error), place) from None
    if not tabular:
        _require_columns(seen, bool(outputs), options, about)


def _run(place: str, row: dict[str, Json], columns: Columns, numbers: Numbers) -> ImportedRun:
    def cell(column: str | None) -> Json:
        return row.get(column) if column else None

    step = Step(read_error(cell(columns.error)))
    if columns.latency:
        step.latency = numbers.seconds(columns.latency, cell(columns.latency))
    if columns.cost:
        step.cost = numbers.dollars(columns.cost, cell(columns.cost))
        step.is_free = step.cost == 0
    run = ImportedRun(
        place=place,
        example_id=read_id(cell(columns.id)),
        input=columns.input.value(row),
        expected=columns.expected.value(row),
        metadata=columns.metadata.merged(row),
        dataset_row={name: row[name] for name in columns.of_example},
        repetition=read_repetition(cell(columns.repetition)) if columns.repetition else None,
        system=text_of(cell(columns.system)),
        output=cell(columns.output),
        step=step,
    )
    if run.output in (None, "") or not run.input or not run.example_id:
        _require_example(run, row, columns)
    if step.error is None:
        for column, metric in columns.scores.items():
            if score := numbers.score(column, cell(column)):
                score.name = metric
                run.scores.append(score)
    elif step.error.replace(".", "", 1).isdecimal() and "." in step.error[:-2]:
        raise DataError(
            f"column {columns.error!r} holds a number, and is read as the run's error. Name it in "
            "score_keys= or metadata_keys=."
        )
    return run


def _require_example(run: ImportedRun, row: dict[str, Json], columns: Columns) -> None:
    """A row of totals has scores like any other, which would pass for a run's."""
    if run.output in (None, ""):
        first = next((each for each in row.values() if each not in (None, "")), "")
        if isinstance(first, str) and fold(first).rstrip(":") in _TOTALS:
            raise DataError(f"this looks like a row of totals ({quoted(first)}). Remove it.")
    if not run.example_id and all(row[name] in (None, "") for name in columns.input.columns):
        raise DataError(
            "it has neither an id nor an input, so its example is not known. Fill one in, name its "
            "column with id_key= or input_keys=, or remove the row if it holds totals or notes."
        )


def _beside_examples(row: dict[str, Json], options: RunOptions) -> dict[str, Json]:
    """In a dataset's export, `output` is the expected value, and results are added columns."""
    if not all(name in row for name in EXAMPLE_FIELDS):
        return row
    if options.output_key in (None, "output"):
        raise DataError(
            "this is a dataset's export, whose column 'output' holds the expected values. Add a "
            "column of outputs, and name it with output_key=."
        )
    left_out = ("output", "dataset_row", "splits", JSON_CELLS)
    return {name: row[name] for name in row if name not in left_out} | {"expected": row["output"]}


def _require_columns(
    seen: Mapping[str, None], has_output: bool, options: RunOptions, about: About
) -> None:
    for key in options.keys:
        require_column(key, seen)
    if has_output:
        if not about.metrics and not options.evaluators:
            log.warning(
                f"{about.origin} gave no scores. If a column holds some, name it in "
                "score_keys (--score)."
            )
        return
    if options.evaluators or not about.metrics:
        raise Unreadable(
            "there is no column 'output'. Name the column of outputs with output_key=, and those "
            f"of scores with score_keys=. {suggest('output', seen)}"
        )
    log.warning(f"{about.origin} has no column 'output', so its runs have scores alone.")


def _say_roles(columns: Columns, about: About) -> None:
    message = f"{about.origin} was read with these columns. {columns}."
    if columns.input_is_guessed:
        log.warning(
            f"{message} Two files pair only where all input columns agree. If one of them holds "
            "results, name it in score_keys=, or choose the input with input_keys=."
        )
    else:
        log.info(message)
