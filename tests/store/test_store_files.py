"""Making a store, recognising one, and what it costs to keep versions."""

import itertools
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import PASSWORD, free_port, postgres, postgres_server  # noqa: F401
from sqlalchemy import NullPool, create_engine, inspect
from support import double, numbers, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.store.sql import datasets, schema, tables
from evalbook.store.sql import datasets as sql_versions


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, home):
    if request.param == "sqlite":
        return str(home / "store.db")
    return request.getfixturevalue("postgres")


def engine_of(location):
    is_url = "://" in location
    url = location.replace("://", "+psycopg://") if is_url else f"sqlite:///{location}"
    return create_engine(url, poolclass=NullPool)


def execute(location, statement):
    with engine_of(location).begin() as connection:
        connection.exec_driver_sql(statement)


def test_several_processes_create_one_store_at_once(location, script):
    script(
        """
        import multiprocessing, sys
        from evalbook import create_dataset, run_experiment

        def work(barrier, n):
            barrier.wait()
            dataset = create_dataset("d", [{"input": 1}, {"input": n % 2}], client=sys.argv[1])
            run_experiment(dataset, lambda x: x, progress=False)

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(6)
        workers = [context.Process(target=work, args=(barrier, n)) for n in range(6)]
        [worker.start() for worker in workers]
        sys.exit(any([worker.join() or worker.exitcode for worker in workers]))
        """,
        location,
    )
    (dataset,) = eb.list_datasets(client=location)
    assert len(dataset.versions()) == 2
    assert [len(each.runs) for each in eb.list_experiments(client=location)] == [2] * 6


def test_reading_creates_nothing(location, home):
    assert eb.list_experiments(client=location) == []
    assert list(home.iterdir()) == []
    assert inspect(engine_of(location)).get_table_names() == []


@pytest.mark.slow
def test_the_migrations_make_exactly_the_tables(location):
    def plain(part):
        """A migration can add a column only at the end, and every statement names its columns."""
        items = part if isinstance(part, list) else [part]
        return sorted(json.dumps(each, default=str) for each in items)

    def made_by(make):
        with engine_of(location).connect() as connection:
            make(connection)
            found = inspect(connection)
            parts = ("columns", "pk_constraint", "foreign_keys", "indexes", "unique_constraints")
            description = {
                (name, part): plain(getattr(found, f"get_{part}")(name))
                for name in found.get_table_names()
                if name != "alembic_version"
                for part in (*parts, "table_options")
            }
            revision = schema.revision_of(connection, location)
            tables.metadata.drop_all(connection)
            connection.exec_driver_sql("DROP TABLE alembic_version")
            connection.commit()
        return revision, description

    assert made_by(schema.migrate) == made_by(lambda each: schema.bring_up_to_date(each, location))


@pytest.mark.parametrize("kind", ["newer", "foreign", "text"])
def test_a_file_that_is_not_our_store_is_refused_and_untouched(kind, home):
    path = home / "other.db"
    if kind == "newer":
        run(numbers(1), double).export(path)
        execute(str(path), "UPDATE alembic_version SET version_num = '9999'")
    elif kind == "foreign":
        execute(str(path), "CREATE TABLE datasets (x)")
    else:
        path.write_text("id,input\n" * 100)
    before = path.read_bytes()
    message = "newer evalbook" if kind == "newer" else "not an evalbook store"
    with pytest.raises(eb.StoreError, match=message):
        eb.list_datasets(client=path)
    with pytest.raises(eb.StoreError, match=message):
        eb.create_dataset("d", numbers(1), client=path)
    assert (path.read_bytes(), list(home.glob("other.db*"))) == (before, [path])


@pytest.mark.slow
def test_a_deleted_or_replaced_file_is_noticed(home):
    elsewhere = run(numbers(2), double, client="elsewhere.db")
    elsewhere.export("export.db")
    dataset = eb.create_dataset("d", numbers(1))
    for path in home.glob("store.db*"):
        path.unlink()
    assert eb.list_datasets() == []
    with pytest.raises(eb.StoreError, match="is gone"):
        store_of(eb.Client()).delete_dataset(dataset.id)
    assert len(eb.create_dataset("again", numbers(3))) == 3
    (home / "export.db").replace(home / "store.db")
    assert [each.id for each in eb.list_experiments()] == [elsewhere.id]
    assert [each.id for each in eb.list_datasets()] == [elsewhere.dataset_id]


@pytest.mark.slow
def test_small_edits_store_little(home):
    rows = numbers(2000)
    eb.create_dataset("d", rows)
    rows[500] = {**rows[500], "expected": "corrected"}
    rows.insert(0, {"id": "first", "input": -1, "expected": -2})
    rows.append(rows.pop(10))
    del rows[900]
    assert [each.id for each in eb.create_dataset("d", rows)] == [row["id"] for row in rows]
    with closing(sqlite3.connect(home / "store.db")) as connection:
        assert connection.execute("SELECT count(*) FROM examples").fetchone() == (2003,)


def test_a_bulk_import_leaves_the_indexes_as_they_were_even_if_it_fails(home, monkeypatch):
    def indexes():
        with closing(sqlite3.connect(home / "store.db")) as connection:
            return set(connection.execute("SELECT sql FROM sqlite_master WHERE type = 'index'"))

    small, before = eb.create_dataset("small", numbers(3)), indexes()
    monkeypatch.setattr(sql_versions, "_BULK_ROWS", 100)
    assert (len(eb.create_dataset("large", numbers(100))), indexes()) == (100, before)

    fail = "CREATE TRIGGER fail AFTER INSERT ON examples BEGIN SELECT RAISE(FAIL, 'no room'); END"
    execute(str(home / "store.db"), fail)
    with pytest.raises(eb.EvalbookError, match="no room"):
        eb.create_dataset("small", numbers(200))
    assert (eb.get_dataset("small").version_id, indexes()) == (small.version_id, before)


def old_positions(gap):
    kept = st.lists(st.integers(-20, 40), unique=True, max_size=30)
    return kept.map(lambda ranks: [gap * rank if rank > 0 else datasets.NEW for rank in ranks])


@pytest.mark.slow
@given(old_positions(1) | old_positions(3) | old_positions(datasets.GAP))
def test_positions_rise_even_without_room(old):
    placed = datasets.place(old)
    assert len(placed) == len(old)
    assert all(one < other for one, other in itertools.pairwise([datasets.NEW, *placed]))


@given(old_positions(datasets.GAP))
def test_with_room_as_many_positions_as_possible_are_reused(old):
    longest = {}
    for position in filter(None, old):
        longest[position] = 1 + max((n for at, n in longest.items() if at < position), default=0)
    reused = sum(one == other for one, other in zip(old, datasets.place(old), strict=True))
    assert reused == max(longest.values(), default=0)


def test_a_postgres_database_of_another_program_is_refused(postgres):  # noqa: F811
    execute(postgres, "CREATE TABLE invoices (x int)")
    with pytest.raises(eb.StoreError, match="not an evalbook store"):
        eb.create_dataset("d", numbers(1), client=postgres)
    assert inspect(engine_of(postgres)).get_table_names() == ["invoices"]


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://evalbook:hunter2@{address}/postgres",
        "postgresql://evalbook@{address}/postgres?pass%77ord=hunter2",
        "postgresql://evalbook:hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://evalbook:a@hunter2@{address}/postgres",
        "postgresql://evalbook:a/hunter2@{address}/postgres",
        "postgresql://evalbook:%zzhunter2@{address}/postgres",
        "postgresql://{address}?password=a@hunter2",
        "postgresql:/evalbook:hunter2@{address}/postgres",
        "mysql://evalbook:hunter2@{address}/postgres",
        "http://evalbook:hunter2@{address}",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_no_message_shows_a_password(form, cli, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"sought {host}"))
    location = form.format(address=postgres_server().address, closed=free_port())
    output = cli("datasets", "list", "--client", location, code=2).output
    assert output.startswith("Error: ")
    assert "hunter2" not in output


def test_a_location_is_shown_without_its_password_and_works_so(postgres, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EVALBOOK_URL", postgres)
    shown = postgres.replace(f":{PASSWORD}", "")
    assert repr(eb.Client()) == f"Client({shown!r})"
    assert len(eb.create_dataset("d", numbers(2), client=shown)) == 2
