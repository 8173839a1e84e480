"""The queries behind the pages: searching, filtering, sorting and paging, and errors by kind."""

import math
from typing import Any, TypeAlias

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, func, or_, select, tuple_

from evalbook.errors import NotFoundError
from evalbook.rows.datasets import ExampleRow, VersionRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import RunKey, RunRow
from evalbook.store.protocol import MAX_KIND_LENGTH, ErrorGroup, RunFilter
from evalbook.store.sql.database import Database
from evalbook.store.sql.datasets import in_version, read_versions
from evalbook.store.sql.search import Search
from evalbook.store.sql.tables import (
    evaluations,
    examples,
    experiments,
    is_current,
    run_duration,
    runs,
)

Condition: TypeAlias = ColumnElement[bool]

_PLACE = runs.c.ordinal, runs.c.repetition
_MEASURES = {
    "latency": run_duration,
    "tokens": runs.c.input_tokens + runs.c.output_tokens,
    "cost": runs.c.cost,
}


class SqlBrowsing:
    database: Database

    def find_runs(
        self, record: ExperimentRecord, wanted: RunFilter, offset: int, limit: int
    ) -> tuple[list[RunRow], int]:
        """A page of the runs that match, and how many do."""
        with self.database.reading() as connection:
            query = _RunQuery(connection, record, wanted)
            matching = query.conditions()
            # Only keys are sorted, since outputs may be large.
            keys = select(*_PLACE).where(*matching).order_by(*query.order())
            if wanted.text:  # Counted in the same pass, since a search reads all the text.
                keys = keys.add_columns(func.count().over())
            page = connection.execute(keys.offset(offset).limit(limit)).all()
            rows = select(runs).where(
                runs.c.experiment_id == record.id,
                runs.c.ordinal.in_({key.ordinal for key in page}),
                runs.c.repetition.in_({key.repetition for key in page}),
            )
            found = {(row.ordinal, row.repetition): row for row in connection.execute(rows)}
            if wanted.text and page:
                total = page[0][-1]
            else:
                total = _total(connection, runs, matching, offset, limit, len(page))
            return [RunRow._make(found[key.ordinal, key.repetition]) for key in page], total

    def next_run(
        self, record: ExperimentRecord, wanted: RunFilter, run: RunKey, *, backwards: bool = False
    ) -> RunKey | None:
        """The match that follows `run` in the filter's order. `run` itself need not match."""
        with self.database.reading() as connection:
            query = _RunQuery(connection, record, wanted)
            order = query.order()
            here = select(*order).where(tuple_(runs.c.experiment_id, *_PLACE) == tuple(run))
            if (place := connection.execute(here).first()) is None:
                return None
            beyond = tuple_(*order) < tuple(place) if backwards else tuple_(*order) > tuple(place)
            later = select(*_PLACE).where(*query.conditions(), beyond)
            order = [each.desc() for each in order] if backwards else order
            found = connection.execute(later.order_by(*order).limit(1)).first()
            return None if found is None else RunKey(record.id, *found)

    def find_examples(
        self, version: VersionRow, text: str | None, offset: int, limit: int
    ) -> tuple[list[ExampleRow], int]:
        """A page of the version's examples that hold the text, and how many do."""
        with self.database.reading() as connection:
            matching = [in_version(version)]
            if text:
                matching.append(_in_example(Search(connection, text)))
            query = select(*(examples.c[field] for field in ExampleRow._fields)).where(*matching)
            query = query.order_by(examples.c.position).offset(offset).limit(limit)
            page = list(map(ExampleRow._make, connection.execute(query)))
            if not text:
                return page, version.size
            return page, _total(connection, examples, matching, offset, limit, len(page))

    def metric_names(self, experiment_id: str) -> list[str]:
        with self.database.reading() as connection:
            current = is_current(connection, experiment_id, withdrawn=True)
            return sorted(connection.scalars(select(evaluations.c.name).where(current).distinct()))

    def count_experiments(self) -> dict[str, tuple[int, int]]:
        """By dataset: how many it has, and when the newest began. A search counts as one."""
        column = experiments.c
        query = select(column.dataset_id, func.count(), func.max(column.created_at))
        query = query.where(~column.document.contains('"part_of_search":"', autoescape=True))
        with self.database.reading() as connection:
            rows = connection.execute(query.group_by(column.dataset_id))
            return {dataset_id: (count, newest) for dataset_id, count, newest in rows}

    def group_errors(self, experiment_id: str) -> list[ErrorGroup]:
        """The errors of tasks and of evaluators, the commonest kind first."""
        groups = []
        with self.database.reading() as connection:
            for table, names, counts in (
                (runs, [], runs.c.experiment_id == experiment_id),
                (evaluations, [evaluations.c.name], is_current(connection, experiment_id)),
            ):
                failures = (
                    select(_kind(connection, table).label("kind"), table.c.error, *names)
                    .where(counts, table.c.error.is_not(None))
                    .subquery()
                )
                keys = [failures.c.kind, *(failures.c.name for _ in names)]
                query = select(func.count(), func.min(failures.c.error), *keys).group_by(*keys)
                for count, sample, kind, *name in connection.execute(query):
                    groups.append(ErrorGroup(name[0] if name else None, kind, count, sample))
        return sorted(groups, key=lambda group: (-group.runs, group.kind))


class _RunQuery:
    """A `RunFilter` in SQL."""

    def __init__(self, connection: Connection, record: ExperimentRecord, wanted: RunFilter) -> None:
        self._connection, self._record, self._wanted = connection, record, wanted
        self._current = is_current(connection, record.id)
        self._of_this_run = and_(
            self._current,
            evaluations.c.ordinal == runs.c.ordinal,
            evaluations.c.repetition == runs.c.repetition,
        )

    def conditions(self) -> list[Condition]:
        found = [runs.c.experiment_id == self._record.id, *self._status(), *self._result()]
        return [*found, self._text(self._wanted.text)] if self._wanted.text else found

    def order(self) -> list[ColumnElement[Any]]:
        """Ascending and never NULL, so that they compare as one row."""
        wanted = self._wanted
        if wanted.sort is None:
            return [*_PLACE]
        score = select(evaluations.c.score).where(
            self._of_this_run, evaluations.c.name == wanted.sort_metric
        )
        measure = _MEASURES.get(wanted.sort, score.correlate(runs).scalar_subquery())
        return [func.coalesce(-measure if wanted.descending else measure, math.inf), *_PLACE]

    def _status(self) -> list[Condition]:
        wanted, column = self._wanted, evaluations.c
        table, found = evaluations if wanted.status == "errored" else runs, []
        if wanted.error_kind is not None:
            found.append(_kind(self._connection, table) == wanted.error_kind)
        if wanted.status == "unpriced":
            found.append(runs.c.cost.is_(None))
        elif wanted.status:
            error = table.c.error
            found.append(error.is_(None) if wanted.status == "completed" else error.is_not(None))
        if table is runs:
            return found
        if wanted.metric is not None:
            # An evaluator that names its results still errs under its own name.
            owner = select(column.evaluator).where(self._current, column.name == wanted.metric)
            found.append(column.evaluator == self._connection.scalar(owner.limit(1)))
        return [self._has_evaluation(*found)]

    def _result(self) -> list[Condition]:
        wanted, column, found = self._wanted, evaluations.c, []
        named = [] if wanted.metric is None else [column.name == wanted.metric]
        if wanted.label is not None:
            exact = column.label == wanted.label
            is_spelt_so = select(exists().where(self._current, exact, *named))
            if named and self._connection.scalar(is_spelt_so):
                found.append(exact)
            else:
                found.append(Search(self._connection, wanted.label).is_all_of(column.label))
        if wanted.lowest is not None:
            found.append(column.score >= wanted.lowest)
        if wanted.highest is not None:
            found.append(column.score <= wanted.highest)
        return [self._has_evaluation(*found, *named)] if found else []

    def _text(self, text: str) -> Condition:
        selection, search = self._record.selection, Search(self._connection, text)
        versions = read_versions(self._connection, selection.dataset_id, selection.version_id)
        if not versions:
            raise NotFoundError(f"The experiment {self._record.name!r} has been deleted.")
        holders = select(examples.c.id).where(in_version(versions[0]), _in_example(search))
        error = evaluations.c.error
        errored = select(evaluations.c.ordinal, evaluations.c.repetition).where(
            self._current, error.is_not(None), search.in_text(error)
        )
        return or_(
            search.in_json(runs.c.output),
            runs.c.error.is_not(None) & search.in_text(runs.c.error),
            runs.c.example_id.in_(holders),
            tuple_(*_PLACE).in_(errored),
        )

    def _has_evaluation(self, *conditions: Condition) -> Condition:
        return exists().where(self._of_this_run, *conditions).correlate(runs)


def _in_example(search: Search) -> Condition:
    values = examples.c.input, examples.c.output, examples.c.metadata
    return or_(*map(search.in_json, values), search.in_text(examples.c.id))


def _total(
    connection: Connection,
    table: Table,
    matching: list[Condition],
    offset: int,
    limit: int,
    found: int,
) -> int:
    """A page that is not full is the last, which spares a second search."""
    if found < limit and (found or not offset):
        return offset + found
    return connection.execute(select(func.count()).select_from(table).where(*matching)).scalar_one()


def _kind(connection: Connection, table: Table) -> ColumnElement[str]:
    """`error_kind`, in SQL."""
    find = func.instr if connection.dialect.name == "sqlite" else func.strpos
    start = func.substr(table.c.error, 1, MAX_KIND_LENGTH)
    return func.substr(start, 1, find(start.concat(":"), ":") - 1)
