"""What a project's page reads: its sessions added up by day, its releases, and its worst."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, Table, cast, func, select

from evalbook.rows.clock import DAY
from evalbook.rows.experiments import BUILT_IN_METRICS
from evalbook.rows.traces import FEEDBACK, Sums
from evalbook.store.sql.database import Database
from evalbook.store.sql.scores import firsts
from evalbook.store.sql.sessions import current_versions
from evalbook.store.sql.tables import session_scores, trace_sessions

_SESSION = trace_sessions.c
_FAILED = cast(_SESSION.failed, Double).op("/", return_type=Double)(_SESSION.traces)
_BUILT_IN = dict(zip(BUILT_IN_METRICS, (_FAILED, _SESSION.latency, _SESSION.cost), strict=True))


class SqlDays:
    """A metric is a score's name or a built-in one. Each session has one value of it, or none.

    For `task_succeeded` it is the opposite, which people watch: the share of requests that failed.
    """

    database: Database

    def traffic_span(self, project: str) -> tuple[int, int] | None:
        """When its first and its last session began."""
        query = select(_SESSION.start_time).where(_SESSION.project == project).limit(1)
        with self.database.reading() as connection:
            first = connection.scalar(query.order_by(_SESSION.start_time))
            last = connection.scalar(query.order_by(_SESSION.start_time.desc()))
        return None if first is None or last is None else (first, last)

    def sums_by_day(self, project: str, metric: str, days: Iterable[int]) -> list[Sums]:
        """A query for each day walks an index once, where grouping would sort every row."""
        with self.database.reading() as connection:
            table, value, where = _values(connection, project, metric)
            sums = func.sum(value), func.sum(value * value), func.min(value), func.max(value)
            query = select(func.count(value), *sums).where(*where)
            start = table.c.start_time
            rows = (
                connection.execute(query.where(start.between(day, day + DAY - 1))).one()
                for day in days
            )
            return [Sums._make(row) if row[0] else Sums() for row in rows]

    def releases(self, project: str) -> dict[str, int]:
        """Each as KEY=VALUE, with when its first session ended. The earliest comes first."""
        with self.database.reading() as connection:
            order = _SESSION.release, _SESSION.end_time
            found = firsts(connection, _SESSION.project == project, *order)
            return dict(sorted(found, key=lambda row: row[1]))

    def ranked_sessions(
        self, project: str, metric: str, day: int | None, lowest_first: bool, rows: range
    ) -> list[str]:
        """The keys of those that have the metric, on one day or on all."""
        with self.database.reading() as connection:
            table, value, where = _values(connection, project, metric)
            key, start = next(iter(table.primary_key)), table.c.start_time
            query = select(key).where(*where, value.is_not(None))
            query = query if day is None else query.where(start.between(day, day + DAY - 1))
            query = query.order_by(value if lowest_first else value.desc(), start.desc(), key)
            return list(connection.scalars(query.offset(rows.start).limit(len(rows))))


def _values(
    connection: Connection, project: str, metric: str
) -> tuple[Table, ColumnElement[Any], Sequence[ColumnElement[bool]]]:
    """Where a metric's values are, and what picks them out."""
    if metric in _BUILT_IN:
        return trace_sessions, _BUILT_IN[metric], [_SESSION.project == project]
    column, version = session_scores.c, current_versions(connection, project).get(metric, FEEDBACK)
    where = [column.project == project, column.name == metric, column.version == version]
    return session_scores, column.score, where
