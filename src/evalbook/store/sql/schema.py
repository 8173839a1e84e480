"""Recognises a store, creates its tables, and upgrades an older one."""

import threading
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select, text

from evalbook.errors import StoreError
from evalbook.store.sql import tables
from evalbook.store.sql.traces import rebuild_traces

_MIGRATIONS = Path(__file__).parent / "migrations"
_REQUIRED_TABLES = {"alembic_version", "datasets", "dataset_versions", "evaluations"}
# An extension's tables, such as PostGIS's, do not make a schema another program's.
_POSTGRES_TABLES = text("""
    SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname = current_schema() AND pg_class.oid NOT IN (
        SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'
    )
""")
# Alembic keeps the migration under way in a global.
_migrating = threading.Lock()

_stamp = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


def revision_of(connection: Connection, location: str) -> str | None:
    """The store's format, or `None` for an empty database. Refuses anything else."""
    found = set(inspect(connection).get_table_names())
    advice = "Name another location."
    if connection.dialect.name == "postgresql" and not found >= _REQUIRED_TABLES:
        found = set(connection.scalars(_POSTGRES_TABLES))
        advice = (
            "To share it, run CREATE SCHEMA evalbook there, and add "
            "?options=-csearch_path%3Devalbook to the URL."
        )
    if not found:
        return None
    if not found >= _REQUIRED_TABLES:
        raise StoreError(
            f"{location} is a database, but not an evalbook store: it has the table "
            f"{min(found)!r}. It was left as it is. {advice}"
        )
    revision = connection.scalar(select(_stamp.c.version_num))
    if revision not in {path.name[:4] for path in _MIGRATIONS.glob("versions/*.py")}:
        raise StoreError(
            f"{location} was written by a newer evalbook (format {revision}; this release reads "
            f"up to {tables.REVISION}). It was left as it is. Upgrade evalbook to open it."
        )
    return str(revision)


def bring_up_to_date(connection: Connection, location: str) -> None:
    """Create or migrate the tables. The caller holds the write lock."""
    revision = revision_of(connection, location)
    if revision is None:
        # The same tables as the migrations make, without Alembic's slow import.
        tables.create(connection)
        _stamp.create(connection)
        connection.execute(_stamp.insert().values(version_num=tables.REVISION))
    elif revision != tables.REVISION:
        migrate(connection)
        rebuild_traces(connection)


def migrate(connection: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    with _migrating:
        command.upgrade(config, revision)
