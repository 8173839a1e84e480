"""The SQL store's runs, evaluations and spans, as rows and as columns for analysis."""

import functools
import operator
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Double,
    Executable,
    Select,
    Table,
    asc,
    bindparam,
    case,
    cast,
    desc,
    func,
    literal,
    or_,
    select,
    tuple_,
)

from evalbook.attachments import digests_in
from evalbook.errors import StoreError
from evalbook.rows.clock import now
from evalbook.rows.results import (
    TASK,
    Answer,
    Batch,
    EvaluationRow,
    MetricOutline,
    RunColumns,
    RunCounts,
    RunRow,
    ScoreColumns,
    SpanRow,
    UsageColumns,
)
from evalbook.store.callers import caller
from evalbook.store.paging import chunks, sending
from evalbook.store.protocol import PAGE_ROWS, RunQuery
from evalbook.store.sql import labels
from evalbook.store.sql.attachments import SqlAttachments, note_uses
from evalbook.store.sql.database import Database, read_page, upsert
from evalbook.store.sql.experiments import note_rescoring
from evalbook.store.sql.tables import (
    current_rules,
    evaluations,
    experiment_attachments,
    experiments,
    is_current,
    judgements,
    run_duration,
    runs,
    spans,
)
from evalbook.store.sql.traces import hand_over_traces

_HEARTBEAT = (
    experiments.update()
    .where(experiments.c.id.in_(bindparam("ids")))
    .where(experiments.c.token.is_not_distinct_from(bindparam("owner")))
    .values(heartbeat_at=bindparam("time"))
    .returning(experiments.c.id)
)
_LABELLED = (
    experiments.update()
    .where(experiments.c.id == bindparam("experiment"))
    .values(labelled_at=bindparam("time"))
)


class SqlColumns:
    """Building these queries takes longer than running them, so each is built once."""

    database: Database

    def metrics(self, experiment_id: str) -> list[MetricOutline]:
        values = {"experiment": experiment_id}
        with self.database.reading() as connection:
            kinds, sums = _metric_queries(current_rules(connection, experiment_id, withdrawn=True))
            found = connection.execute(kinds, values).all()
            rows = connection.execute(sums, values) if any(row[-1] for row in found) else ()
            usages = {row[:3]: row[3:] for row in rows}
        with_results = {row[:3] for row in found if row[3]}
        return [
            MetricOutline._make((*key, key in with_results, *usages.get(key, _NO_USAGE)))
            for key in sorted({row[:3] for row in found})
        ]

    def run_columns(self, experiment_id: str, start: int, stop: int) -> RunColumns:
        with self.database.reading() as connection:
            return RunColumns(*_run_arrays().read(connection, experiment_id, start, stop))

    def usage_columns(self, experiment_id: str, start: int, stop: int) -> UsageColumns:
        with self.database.reading() as connection:
            return UsageColumns(*_usage_arrays().read(connection, experiment_id, start, stop))

    def score_columns(
        self, experiment_id: str, name: str, revision: int, start: int, stop: int
    ) -> ScoreColumns:
        with self.database.reading() as connection:
            arrays = _score_arrays(current_rules(connection, experiment_id))
            values = {"metric": name, "least": revision}
            return ScoreColumns(*arrays.read(connection, experiment_id, start, stop, **values))


class _Arrays:
    """A query's columns. One row of arrays is several times as quick to fetch as a row a run."""

    def __init__(self, query: Select[*tuple[Any, ...]], table: Table) -> None:
        self._query = query.where(
            table.c.experiment_id == bindparam("experiment"),
            table.c.ordinal.between(bindparam("first"), bindparam("last")),
        ).order_by(*table.primary_key)
        columns = list(self._query.subquery().c)
        self._for_postgres = select(*map(func.array_agg, columns))
        # SQLite's JSON rounds floats. Whole ones go as integers, and other columns row by row.
        whole = [cast(c, BigInteger) if isinstance(c.type, Double) else c for c in columns]
        self._floats = [at for at, each in enumerate(columns) if whole[at] is not each]
        checks = (func.max(whole[at] != columns[at]) for at in self._floats)
        self._for_sqlite = select(*map(func.json_group_array, whole), *checks)

    def read(
        self, connection: Connection, experiment_id: str, start: int, stop: int, **values: object
    ) -> list[list[Any]]:
        values |= {"experiment": experiment_id, "first": start, "last": stop - 1}
        if connection.dialect.name == "postgresql":
            return [each or [] for each in connection.execute(self._for_postgres, values).one()]
        columns, row = (
            self._query.selected_columns,
            connection.execute(self._for_sqlite, values).one(),
        )
        found = [msgspec.json.decode(text) for text in row[: len(columns)]]
        for at, has_fractions in zip(self._floats, row[len(columns) :], strict=True):
            if has_fractions:
                alone = self._query.with_only_columns(columns[at])
                found[at] = list(connection.scalars(alone, values).all())
        return found


@functools.cache
def _run_arrays() -> _Arrays:
    query = select(*runs.c["ordinal", "repetition"], _flag(runs.c.error), run_duration)
    return _Arrays(query, runs)


@functools.cache
def _usage_arrays() -> _Arrays:
    column = runs.c
    is_reused, streams = column.reused_from.is_not(None), column.first_output_time.is_not(None)
    query = select(
        *column["ordinal", "repetition", "model_calls", "input_tokens", "output_tokens"],
        *column["cost", "paid", "cached_calls", "cache_misses", "cached_age"],
        _flag(column.reused_from),
        column.first_output_time - column.start_time,
        column.harness_spending,
    ).where(_has_usage(runs) | is_reused | streams | column.harness_spending.is_not(None))
    return _Arrays(query, runs)


@functools.lru_cache(64)
def _score_arrays(current: ColumnElement[bool]) -> _Arrays:
    column = evaluations.c
    query = select(
        column.ordinal, column.repetition, _flag(column.error), column.score, column.label
    ).where(column.name == bindparam("metric"), column.revision >= bindparam("least"), current)
    return _Arrays(query, evaluations)


@functools.lru_cache(64)
def _metric_queries(current: ColumnElement[bool]) -> tuple[Executable, Executable]:
    column = evaluations.c
    group = (column.name, column.evaluator, column.kind)
    has_result = column.score.is_not(None) | column.label.is_not(None)
    paid = func.coalesce(column.paid, column.cost)
    # Grouping sorts the rows, so it is kept to those that have something to add up.
    kinds = select(*group, has_result, _has_usage(evaluations)).distinct()
    sums = select(
        *group,
        cast(func.sum(column.input_tokens), BigInteger),
        cast(func.sum(column.output_tokens), BigInteger),
        func.coalesce(func.sum(column.cost), 0.0),
        func.count() - func.count(column.cost),
        func.min(case((column.cost.is_(None), column.ordinal))),
        case((func.count(paid) == func.count(), func.sum(paid))),
        cast(func.coalesce(func.sum(column.cached_calls), 0), BigInteger),
        func.max(column.cached_age),
    ).where(_has_usage(evaluations))
    own = column.experiment_id == bindparam("experiment")
    return kinds.where(own, current), sums.where(own, current).group_by(*group)


_NO_USAGE = (0, 0, 0.0, 0, None, 0.0, 0, None)


def _has_usage(table: Table) -> Any:
    column = table.c
    return or_(
        column.model_calls + column.input_tokens + column.output_tokens != 0,
        column.cost.is_distinct_from(0),
        column.paid.is_not(None),
        column.cached_calls.is_not(None),
    )


def _flag(column: Any) -> Any:
    return case((column.is_(None), 0), else_=1)


class SqlResults(SqlAttachments, SqlColumns):
    def write(self, batches: list[Batch]) -> None:
        with sending(self) as sender:
            sender.batches(batches)
            self._write(batches)

    def _write(self, batches: list[Batch]) -> None:
        """A sweep has a batch for each variant, so they share statements where they can."""
        with self.database.writing() as connection:
            _note_writes(connection, batches)
            scores: list[EvaluationRow] = []
            for batch in batches:
                if batch.evaluations and not batch.token:  # The engine checks names as it plans.
                    _note_replaced(connection, batch, labels.posted_scores(connection, batch))
                _remove_superseded(connection, batch)
                used = digests_in(run.output for run in batch.runs)
                note_uses(connection, experiment_attachments, batch.experiment_id, used)
                scores += labels.merge_labels(connection, batch)
            hand_over_traces(connection, batches)
            upsert(connection, evaluations, scores)
            for table in (runs, spans):
                rows = [row for batch in batches for row in getattr(batch, table.name)]
                upsert(connection, table, rows)

    def key_name(self) -> str | None:
        return caller().name

    def count_runs(self, experiment_id: str) -> RunCounts:
        query = select(func.count(), func.count(runs.c.error))
        with self.database.reading() as connection:
            total, failed = connection.execute(query.where(_of(runs, experiment_id))).one()
        return RunCounts(total - failed, failed)

    def count_evaluations(self, experiment_id: str) -> int:
        with self.database.reading() as connection:
            return labels.count_by_person(connection, experiment_id)

    def runs(self, query: RunQuery) -> list[RunRow]:
        key = (runs.c.ordinal, runs.c.repetition)
        direction, is_past = (desc, operator.lt) if query.descending else (asc, operator.gt)
        sql = select(runs).where(_of(runs, query.experiment_id)).order_by(*map(direction, key))
        if query.ordinals is not None:
            sql = sql.where(runs.c.ordinal.in_(query.ordinals))
        if query.failed is not None:
            sql = sql.where(runs.c.error.is_not(None) if query.failed else runs.c.error.is_(None))
        if query.after is not None:
            sql = sql.where(is_past(tuple_(*key), tuple_(*map(literal, query.after))))
        sql = sql.offset(query.offset).limit(min(query.limit, PAGE_ROWS))
        with self.database.reading() as connection:
            page = read_page(connection, sql, RunRow._make, lambda run: len(run.output))
        self._offer_for(run.output for run in page)
        return page

    def evaluations(
        self,
        experiment_id: str,
        ordinals: list[int],
        outdated: bool = False,
        by_person: bool = False,
    ) -> list[EvaluationRow]:
        query = select(evaluations).where(evaluations.c.ordinal.in_(ordinals))
        with self.database.reading() as connection:
            query = query.where(
                _of(evaluations, experiment_id)
                if outdated
                else is_current(connection, experiment_id)
            )
            found = connection.execute(query.order_by(*evaluations.primary_key))
            rows = list(map(EvaluationRow._make, found))
            if not by_person:
                return rows
            return labels.by_person(connection, rows, withdrawn=outdated)

    def answers(self, experiment_id: str, name: str, start: int, stop: int) -> list[Answer]:
        with self.database.reading() as connection:
            return labels.read_answers(connection, experiment_id, name, start, stop)

    def put_judgements(self, experiment_id: str, values: dict[str, str]) -> None:
        with self.database.writing() as connection:
            upsert(connection, judgements, ((experiment_id, *item) for item in values.items()))

    def judgements(self, experiment_id: str, after: str) -> dict[str, str]:
        query = select(judgements).where(_of(judgements, experiment_id), judgements.c.key > after)
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(judgements.c.key).limit(PAGE_ROWS))
            return {row.key: row.value for row in rows}

    def run_of_trace(self, trace_id: str) -> RunRow | None:
        query = select(runs).where(runs.c.trace_id == trace_id).order_by(runs.c.start_time.desc())
        with self.database.reading() as connection:
            row = connection.execute(query.limit(1)).first()
        return RunRow._make(row) if row else None

    def spans(self, trace_ids: list[str]) -> list[SpanRow]:
        order = (spans.c.start_time, *spans.primary_key)
        query = select(spans).where(spans.c.trace_id.in_(trace_ids)).order_by(*order)
        with self.database.reading() as connection:
            return list(map(SpanRow._make, connection.execute(query)))


def _of(table: Table, experiment_id: str) -> Any:
    return table.c.experiment_id == experiment_id


def _note_writes(connection: Connection, batches: list[Batch]) -> None:
    time, alive = now(), set[str]()
    working = list(filter(_is_work, batches))
    for token in {batch.token for batch in working}:
        ids = [batch.experiment_id for batch in working if batch.token == token]
        alive.update(connection.scalars(_HEARTBEAT, {"ids": ids, "time": time, "owner": token}))
    for batch in (each for each in batches if each.experiment_id not in alive):
        values = {"experiment": batch.experiment_id, "time": time}
        if batch.token or not connection.execute(_LABELLED, values).rowcount:
            raise StoreError(
                f"The experiment {batch.experiment_id} was deleted, or another process took it "
                "over."
            )


def _is_work(batch: Batch) -> bool:
    """Without an owner, the results that clients post count as heartbeats. Labels do not."""
    return bool(batch.token or batch.runs or any(row.kind != "HUMAN" for row in batch.evaluations))


def _note_replaced(connection: Connection, batch: Batch, scores: list[EvaluationRow]) -> None:
    """Record it if a named key posts other scores in the place of stored ones."""
    if not caller().name:
        return
    posted = {(row.ordinal, row.repetition, row.name): (row.score, row.label) for row in scores}
    query, changed = select(evaluations).where(_of(evaluations, batch.experiment_id)), set()
    for ordinals in chunks({row.ordinal for row in scores}):
        stored = connection.execute(query.where(evaluations.c.ordinal.in_(ordinals)))
        for row in map(EvaluationRow._make, stored):
            old, new = (row.score, row.label), posted.get((row.ordinal, row.repetition, row.name))
            if row.has_answer and new not in (None, old):
                changed.add(row.evaluator)
    if changed:
        note_rescoring(connection, batch.experiment_id, changed)


def _remove_superseded(connection: Connection, batch: Batch) -> None:
    for step in {each.step for each in batch.superseded}:
        superseded = [each for each in batch.superseded if each.step == step]
        for repetition in {each.repetition for each in superseded}:
            ordinals = [each.ordinal for each in superseded if each.repetition == repetition]
            connection.execute(
                evaluations.delete().where(
                    _of(evaluations, batch.experiment_id),
                    evaluations.c.ordinal.in_(ordinals),
                    evaluations.c.repetition == repetition,
                    evaluations.c.kind != "HUMAN"
                    if step == TASK
                    else evaluations.c.evaluator == step,
                )
            )
        stale = spans.delete().where(
            spans.c.trace_id.in_([each.trace_id for each in superseded]),
            # Adding nothing keeps the planner on the index of traces.
            spans.c.experiment_id + "" == batch.experiment_id,
        )
        connection.execute(stale if step == TASK else stale.where(spans.c.step == step))
