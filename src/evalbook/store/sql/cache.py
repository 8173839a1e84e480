"""The SQL store's cache of calls."""

from sqlalchemy import bindparam, func, literal, select

from evalbook.rows.results import CacheOutline, EntryRow
from evalbook.store.sql.database import Database, read_page, upsert
from evalbook.store.sql.tables import cache

_RECENT_ENTRIES = 200
_ENTRY = select(cache.c.created_at, cache.c.value).where(cache.c.key == bindparam("key"))


class SqlCache:
    database: Database

    def cache_entry(self, key: str) -> tuple[int, str] | None:
        with self.database.reading() as connection:
            row = connection.execute(_ENTRY, {"key": key}).first()
        return (row[0], row[1]) if row else None

    def recent_cache_entries(self, example: str | None, not_by: str | None) -> list[EntryRow]:
        column = cache.c
        query = select(*(literal("null") if each is column.value else each for each in column))
        query = query.where(column.request != "null")
        if example is not None:
            query = query.where(column.example == example)
        if not_by is not None:
            query = query.where(column.made_by != not_by)
        query = query.order_by(column.created_at.desc()).limit(_RECENT_ENTRIES)
        with self.database.reading() as connection:
            return read_page(connection, query, EntryRow._make, lambda entry: len(entry.request))

    def cache_outline(self) -> CacheOutline:
        query = select(func.count(), func.min(cache.c.created_at), func.max(cache.c.created_at))
        with self.database.reading() as connection:
            return CacheOutline(*connection.execute(query).one())

    def put_cache_entries(self, entries: list[EntryRow]) -> None:
        with self.database.writing() as connection:
            upsert(connection, cache, entries)

    def clear_cache(self, before: int | None) -> int:
        old = [] if before is None else [cache.c.created_at < before]
        with self.database.writing() as connection:
            return connection.execute(cache.delete().where(*old)).rowcount
