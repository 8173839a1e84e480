"""Holds a source's runs on disk until all are read, and gives each its example and repetition."""

import marshal
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evalbook.errors import mention
from evalbook.files.reading import MAX_EXAMPLE_CHARACTERS, Unreadable, as_in_more, log, quoted
from evalbook.importers.runs import ImportedCall, ImportedRun, ImportedScore, SeveralSystems
from evalbook.rows.datasets import ExampleRow, hash_value
from evalbook.rows.results import SpanRow
from evalbook.rows.spools import ScratchTables
from evalbook.values import Json, canonical, decode, encode

# Analysis holds a cell for each example and repetition, whether or not it has a run.
_MAX_EMPTY_CELLS, _MAX_EMPTY_PER_RUN = 1_000_000, 20

# `copy` tells apart the examples that have no id and share an input.
_TABLES = """
PRAGMA cache_size=-16000;
PRAGMA temp_store=FILE;
CREATE TABLE runs (
    n INTEGER PRIMARY KEY, copy INTEGER, id TEXT, is_derived INTEGER, pairing TEXT, digest TEXT,
    input TEXT, repetition, system TEXT, place TEXT
);
CREATE TABLE contents (n INTEGER PRIMARY KEY, example BLOB, result BLOB);
CREATE TABLE examples (ordinal INTEGER PRIMARY KEY, id TEXT, input TEXT, n INTEGER);
"""
_NUMBER_COPIES = """
UPDATE runs SET copy = numbered.copy, id = id || '-' || numbered.copy FROM (
    SELECT n, row_number() OVER (PARTITION BY id ORDER BY {}) AS copy
    FROM runs WHERE is_derived AND repetition IS NULL AND id IN (
        SELECT id FROM runs WHERE is_derived GROUP BY id HAVING count(*) > 1
    )
) AS numbered WHERE runs.n = numbered.n AND numbered.copy > 1
"""
_MATCH_INPUTS = """
UPDATE runs SET id = free.id FROM (
    SELECT id, input, row_number() OVER (PARTITION BY input ORDER BY ordinal) AS copy,
        count(*) OVER (PARTITION BY input) AS copies
    FROM examples
) AS free
WHERE runs.input = free.input AND (runs.copy = free.copy OR free.copies = 1)
    AND (runs.is_derived OR runs.id NOT IN (SELECT id FROM examples))
"""
_PLACES = """
CREATE TABLE places AS SELECT n, ordinal, id, {} AS repetition
FROM (SELECT runs.n, ordinal, id, repetition FROM runs JOIN examples USING (id)) ORDER BY 2, 4
"""
_BY_VALUE = "dense_rank() OVER (ORDER BY repetition)"
_IN_TURN = "row_number() OVER (PARTITION BY ordinal ORDER BY repetition, n)"


class PlacedRun(NamedTuple):
    ordinal: int
    repetition: int
    example_id: str
    output: str
    step: ImportedCall
    scores: list[ImportedScore]
    spans: Sequence[SpanRow]
    fields: dict[str, Any]


class RunSpool(ScratchTables):
    def __init__(self) -> None:
        super().__init__(_TABLES)
        self.metrics: dict[str, None] = {}
        self.has_costs = False
        """Whether the cost of any successful run is known."""
        self.run_count = self.repetitions = 0
        self.example_count = self.examples_with_runs = 0

    def fill(self, runs: Iterable[ImportedRun], *, to_match: bool) -> None:
        """With `to_match`, the examples will be a dataset's."""
        for n, run in enumerate(runs):
            id = run.example_id or hash_value(run.input)
            roles = run.input, run.expected, run.metadata, run.dataset_row, run.splits
            example, output = ExampleRow.pack(id, *roles), encode(run.output)
            if max(example.characters(), len(output)) > MAX_EXAMPLE_CHARACTERS:
                raise Unreadable(
                    f"the run is over the limit of {MAX_EXAMPLE_CHARACTERS:,} characters. Keep "
                    "content of this size in a file, and its path in the row.",
                    run.place,
                )
            is_derived = run.example_id is None
            input = _loose(run.input) if to_match else None
            of_example = id, is_derived, example.pairing, example.digest, input
            outline = n, *of_example, run.repetition, run.system, run.place
            self._db.execute("INSERT INTO runs VALUES (?,1,?,?,?,?,?,?,?,?)", outline)
            result = pickle.dumps((output, run.step, run.scores, run.spans, run.fields))
            contents = n, None if to_match else marshal.dumps(tuple(example)), result
            self._db.execute("INSERT INTO contents VALUES (?,?,?)", contents)
            self.metrics.update((score.name, None) for score in run.scores)
            self.has_costs |= run.step.cost is not None and run.step.error is None
            self.run_count += 1
        if not self.run_count:
            raise Unreadable("it holds no runs. An experiment needs at least one.")

    def arrange(self, origin: str, dataset: Iterable[ExampleRow] | None) -> None:
        """Give every run its place, among the `dataset`'s examples or the source's own."""
        self._db.execute("CREATE INDEX runs_by_id ON runs (id)")
        self._require_one_system()
        # Ids of the source's own must not depend on the order of its rows.
        order = "pairing, digest, n" if dataset is None else "n"
        copies = self._db.execute(_NUMBER_COPIES.format(order)).rowcount
        if dataset is None:
            self._require_same_examples()
            self._db.execute(
                "INSERT INTO examples SELECT row_number() OVER (ORDER BY min(n)) - 1, id, NULL, "
                "min(n) FROM runs GROUP BY id"
            )
        else:
            self._match(origin, dataset)
        self._number_repetitions()
        if copies:
            (place,) = self._first("SELECT place FROM runs WHERE copy > 1")
            taken = "separate examples" if dataset is None else "runs of the examples that have it"
            log.warning(
                f"{origin}, {place}: the input is repeated{as_in_more(copies)}, and there is no "
                f"id. These rows count as {taken}. If they are repetitions, give them one id or "
                "name a column with repetition_key=, or intervals may be too narrow."
            )

    def examples(self) -> Iterator[ExampleRow]:
        query = "SELECT id, example FROM examples JOIN contents USING (n) ORDER BY ordinal"
        for id, packed in self._db.execute(query):
            example = ExampleRow._make(marshal.loads(packed))
            if example.id != id:
                example = ExampleRow.of(replace(example.to_example(), id=id))
            yield example

    def runs(self) -> Iterator[PlacedRun]:
        """By ordinal and then repetition."""
        query = """SELECT ordinal, repetition, id, result
            FROM places CROSS JOIN contents USING (n) ORDER BY places.rowid"""
        for ordinal, repetition, id, result in self._db.execute(query):
            yield PlacedRun(ordinal, repetition, id, *pickle.loads(result))

    def _first(self, query: str, *values: object) -> Any:
        return self._db.execute(f"{query} LIMIT 1", values).fetchone()

    def _require_one_system(self) -> None:
        if self._first("SELECT id FROM runs GROUP BY id HAVING min(system) != max(system)"):
            query = "SELECT system FROM runs WHERE system NOTNULL GROUP BY system ORDER BY min(n)"
            raise SeveralSystems(system for (system,) in self._db.execute(f"{query} LIMIT 1000"))

    def _require_same_examples(self) -> None:
        query = "SELECT id, min(n) FROM runs GROUP BY id HAVING min(pairing) != max(pairing)"
        if found := self._first(query):
            earlier, pairing = self._first("SELECT place, pairing FROM runs WHERE n = ?", found[1])
            query = "SELECT place FROM runs WHERE id = ? AND pairing != ? ORDER BY n"
            raise Unreadable(
                f"it is a repetition of {earlier} (id {quoted(found[0])}), but has another input "
                "or expected value. Give it an id of its own, "
                + mention("or choose the columns with {id_key} and {input_keys}."),
                self._first(query, found[0], pairing)[0],
            )

    def _match(self, origin: str, dataset: Iterable[ExampleRow]) -> None:
        known = ((at, each.id, _loose(decode(each.input))) for at, each in enumerate(dataset))
        self._db.executemany("INSERT INTO examples VALUES (?, ?, ?, NULL)", known)
        self._db.execute("CREATE INDEX examples_by_id ON examples (id)")
        self._db.execute("CREATE INDEX runs_by_input ON runs (input)")
        self._db.execute(_MATCH_INPUTS)
        query = "SELECT count(*), place, id, is_derived, min(n) FROM runs"
        count, place, id, is_derived, _ = self._first(
            f"{query} WHERE id NOT IN (SELECT id FROM examples)"
        )
        if count:
            what = "this input" if is_derived else f"the id {quoted(id)} or this input"
            raise Unreadable(
                f"the dataset has no example with {what}{as_in_more(count)}. Remove such rows, or "
                + mention("name the columns to match by with {id_key} or {input_keys}."),
                place,
            )
        count, place, _ = self._first(
            "SELECT count(*), place, min(runs.n) FROM runs JOIN examples USING (id) "
            "WHERE runs.input != examples.input"
        )
        if count:
            log.warning(
                f"{origin}, {place}: the dataset's example of this id has another input"
                f"{as_in_more(count)}. Check that the ids mean the same in both."
            )

    def _number_repetitions(self) -> None:
        query = """SELECT min(n), max(n) FROM runs WHERE repetition NOTNULL
            GROUP BY id, repetition HAVING count(*) > 1"""
        if twice := self._first(query):
            first, last = (self._first("SELECT place FROM runs WHERE n = ?", n)[0] for n in twice)
            raise Unreadable(f"it has the example and repetition of {first}. Remove one.", last)
        self.repetitions, commonest, self.examples_with_runs = self._first(
            "SELECT max(size), id, count(*) "
            "FROM (SELECT id, count(*) AS size FROM runs GROUP BY id)"
        )
        empty = self.repetitions * self.examples_with_runs - self.run_count
        if empty > _MAX_EMPTY_CELLS + _MAX_EMPTY_PER_RUN * self.run_count:
            raise Unreadable(
                f"the id {quoted(commonest)} has {self.repetitions:,} rows, far more than the "
                "others. Rows of one id are repetitions: give each example an id of its own."
            )
        (self.example_count,) = self._first("SELECT count(*) FROM examples")
        # Where all examples share their repetitions' names, one that is missing leaves a gap.
        counts = self._first("SELECT count(DISTINCT repetition), count(repetition) FROM runs")
        is_shared = counts == (self.repetitions, self.run_count)
        self._db.execute(_PLACES.format(_BY_VALUE if is_shared else _IN_TURN))


def _loose(input: Json) -> str | None:
    """A hash that is equal for an input and for the cells that a table holds it in."""
    if isinstance(input, dict) and len(input) == 1:
        (input,) = input.values()
    if input is None or input == {}:
        return None
    if isinstance(input, dict):
        return hash_value({name: _as_cell(value) for name, value in input.items()})
    return hash_value(_as_cell(input))


def _as_cell(value: Json) -> str:
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else canonical(value)
