"""The store in SQL, on SQLite or PostgreSQL. `SqlStore` is all that other packages import."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalbook.rows.experiments import ExperimentRecord, project_of
from evalbook.rows.results import SpanRow
from evalbook.store.ingestion import SpanIngestion
from evalbook.store.paging import experiment_by_id
from evalbook.store.sql.browsing import SqlBrowsing
from evalbook.store.sql.cache import SqlCache
from evalbook.store.sql.database import Database, OpenTransaction
from evalbook.store.sql.datasets import SqlDatasets
from evalbook.store.sql.experiments import SqlExperiments
from evalbook.store.sql.keys import SqlKeys
from evalbook.store.sql.results import SqlResults
from evalbook.store.sql.traces import SqlProjects, SqlTraces


class SqlStore(
    SqlDatasets, SqlExperiments, SqlResults, SqlCache, SqlProjects, SqlTraces, SqlBrowsing, SqlKeys
):
    """`Store`, and the further queries that a server makes."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def transaction(self) -> Iterator["SqlStore"]:
        """All or nothing. Other writers wait, so that what was read stays true."""
        with self.database.writing(create=True) as connection:
            yield SqlStore(OpenTransaction(connection))

    def add_spans(self, spans: list[SpanRow]) -> None:
        with self.transaction() as store:
            SpanIngestion().receive(store, spans)

    def experiment_of_project(self, project: str) -> ExperimentRecord | None:
        record = experiment_by_id(self, project.removeprefix(project_of("")))
        return record if record and record.project_name == project else None
