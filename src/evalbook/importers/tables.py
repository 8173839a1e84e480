"""Reads a run from each row of a table or a frame, by the roles of its columns."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalbook.datasets.ids import read_id
from evalbook.datasets.roles import Role
from evalbook.errors import DataError, mention, suggest
from evalbook.files.json_files import decode_cell
from evalbook.files.options import EXPECTED_IN_RESULTS, ResultOptions
from evalbook.files.reading import Unreadable, at, find_column, fold, log, quoted, require_column
from evalbook.files.writing import EXAMPLE_FIELDS, JSON_CELLS, read_csv_export
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedMetric,
    ImportedRun,
    ImportedRuns,
    Numbers,
    read_error,
    read_repetition,
    text_of,
)
from evalbook.values import Converter, Json

_QUESTIONS = ("question", "query", "instruction", "problem", "prompt")
_SCORES = ("score", "correct", "is_correct", "pass", "passed", "success", "reward", "accuracy")
_SYSTEMS = ("model", "system", "provider", "variant")
# These differ between two files of the same examples, so an input that held them would not pair.
_NO_INPUT = (*_SYSTEMS, "latency", "latency_ms", "cost", "timestamp", "column 1", "unnamed: 0")

_MAX_LAYOUTS_KEPT = 1000
_TOTALS = ("total", "totals", "grand total", "sum", "average", "avg", "mean", "overall")


@dataclass(frozen=True, slots=True)
class Columns:
    output: str | None
    scores: dict[str, str]
    """Each column's metric."""
    id: str | None
    repetition: str | None
    error: str | None
    latency: str | None
    cost: str | None
    system: str | None
    input: Role
    expected: Role
    metadata: Role
    input_is_guessed: bool
    """Whether several columns became the input with nobody choosing them."""

    @property
    def of_example(self) -> list[str]:
        roles = (self.input, self.expected, self.metadata, Role(self.id))
        return [column for role in roles for column in role.columns]

    def __str__(self) -> str:
        roles: dict[str, Sequence[str | None]] = {
            "id": [self.id],
            "input": self.input.columns,
            "expected": self.expected.columns,
            "metadata": self.metadata.columns,
            "scores": list(self.scores),
        }
        for role in ("output", "repetition", "error", "latency", "cost"):
            roles[role] = [getattr(self, role)]
        return "; ".join(
            f"{role}: {', '.join(map(repr, names))}" for role, names in roles.items() if any(names)
        )


def choose_columns(names: Sequence[str], options: ResultOptions) -> Columns:
    """A row of JSON may lack a column that the caller named, unless that identifies it."""
    for key in (*(options.input_keys or ()), *filter(None, [options.id_key])):
        require_column(key, names)
    named = set(options.keys) - set(options.json_keys or ())
    free = [name for name in names if name not in named]

    def take(given: object, *usual: str) -> str | None:
        """The first usual column that is free, if the caller named none."""
        found = next(filter(None, (find_column(name, free) for name in usual)), None)
        if given is None and found:
            free.remove(found)
            return found
        return None

    def present(keys: Sequence[str] | None) -> tuple[str, ...] | None:
        return None if keys is None else tuple(key for key in keys if key in names)

    output = options.output_key or take(None, "output")
    id = options.id_key or take(None, "id", "example_id", "task_id", "question_id", "sample_id")
    repetition = options.repetition_key or take(None, "repetition", "trial", "epoch")
    scores = [*(options.score_keys or ())]
    scores += filter(None, (take(None, name) for name in options.wanted_metrics))
    usual = (name for name in _SCORES if name not in map(fold, options.evaluators))
    # A usual column has its usual name in any case, so that `Score` compares with `score`.
    metrics = {name: name for name in scores}
    metrics |= {found: name for name in usual if (found := take(options.score_keys, name))}
    error = options.error_key or take(None, "error")

    known = options.known_input
    keys = present(options.input_keys)
    if keys is None and isinstance(known, dict) and known and known.keys() <= set(free):
        keys, free = tuple(known), [name for name in free if name not in known]
    whole = take(keys, "input")
    expected = Role(
        take(options.expected_keys, *EXPECTED_IN_RESULTS), present(options.expected_keys)
    )
    metadata = take(options.metadata_keys, "metadata")
    if keys is None and not whole and (question := take(None, *_QUESTIONS)):
        keys = (question,)
    is_guessed = keys is None and not whole
    if is_guessed:  # With ids, the other columns are not needed to tell examples apart.
        keys = (
            () if id else tuple(name for name in free if fold(name) not in (*_NO_INPUT, *_SCORES))
        )
    system = next(filter(None, (find_column(name, free) for name in _SYSTEMS)), None)
    rest = present(options.metadata_keys)
    if rest is None:
        rest = tuple(name for name in free if name not in (keys or ()))
    return Columns(
        output,
        metrics,
        id,
        repetition,
        error,
        options.latency_key,
        options.cost_key,
        system,
        Role(whole, keys),
        expected,
        Role(metadata, rest),
        is_guessed and len(keys or ()) > 1,
    )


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
            raise at(place, error) from None


def table_runs(
    rows: Iterable[tuple[str, dict[str, Json]]],
    options: ResultOptions,
    about: About,
    *,
    tabular: bool,
) -> ImportedRuns:
    """The rows of a `tabular` source all have the same columns."""
    seen: dict[str, None] = {}
    outputs: list[str | None] = []

    @functools.lru_cache(_MAX_LAYOUTS_KEPT)
    def layout(own: tuple[str, ...]) -> tuple[Sequence[str], Columns]:
        names = options.respelt(own, options.wanted_metrics)
        columns, is_first = choose_columns(names, options), not seen
        seen.update(dict.fromkeys(names))
        outputs.extend({columns.output} - {None, *outputs})
        about.metrics |= dict.fromkeys(columns.scores.values(), ImportedMetric())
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
            for key in options.json_keys or ():
                row[key] = decode_cell(key, row.get(key))
            yield _run(place, row, columns, numbers)
        except DataError as error:
            raise at(place, error) from None
    if not tabular:
        _require_columns(seen, bool(outputs), options, about)


def _run(place: str, row: dict[str, Json], columns: Columns, numbers: Numbers) -> ImportedRun:
    def cell(column: str | None) -> Json:
        return row.get(column) if column else None

    step = ImportedCall(read_error(cell(columns.error)))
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
            f"column {columns.error!r} holds a number, and is read as the run's error. "
            + mention("Name it in {score_keys} or {metadata_keys}.")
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
            + mention("column with {id_key} or {input_keys}, ")
            + "or remove the row if it holds totals or notes."
        )


def _beside_examples(row: dict[str, Json], options: ResultOptions) -> dict[str, Json]:
    """In a dataset's export, `output` is the expected value, and results are added columns."""
    if not all(name in row for name in EXAMPLE_FIELDS):
        return row
    if options.output_key in (None, "output"):
        raise DataError(
            "this is a dataset's export, whose column 'output' holds the expected values. "
            + mention("Add a column of outputs, and name it with {output_key}.")
        )
    left_out = ("output", "dataset_row", "splits", JSON_CELLS)
    return {name: row[name] for name in row if name not in left_out} | {"expected": row["output"]}


def _require_columns(
    seen: Mapping[str, None], has_output: bool, options: ResultOptions, about: About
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
            mention(
                "there is no column 'output'. Name the column of outputs with {output_key}, and "
                "those of scores with {score_keys}. "
            )
            + suggest("output", seen)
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
