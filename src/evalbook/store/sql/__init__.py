"""The store in SQL, on SQLite or PostgreSQL. Other packages import only these names."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalbook.rows.results import SpanRow
from evalbook.store.sql.browsing import SqlBrowsing
from evalbook.store.sql.cache import SqlCache
from evalbook.store.sql.database import Database, OpenTransaction
from evalbook.store.sql.datasets import SqlDatasets
from evalbook.store.sql.days import SqlDays
from evalbook.store.sql.ingestion import SpanIngestion, SqlIngestion, TraceOwner
from evalbook.store.sql.keys import SqlKeys
from evalbook.store.sql.scores import SqlScores

__all__ = ["SpanIngestion", "SqlStore", "TraceOwner"]


class SqlStore(SqlDatasets, SqlIngestion, SqlCache, SqlBrowsing, SqlKeys, SqlScores, SqlDays):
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
