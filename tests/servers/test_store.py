import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, text

from lazybridge_worker.errors import UsageError
from lazybridge_worker.store.database import REVISION, VERSION_TABLE, Database
from lazybridge_worker.store.entries import StoredKeyValues
from lazybridge_worker.store.migrations import scripts, upgrade
from lazybridge_worker.store.spool import Spool
from lazybridge_worker.store.tables import metadata


@pytest.fixture
def database(store_url):
    database = Database(store_url)
    yield database
    database.close()


def schema_of(connection):
    """All but what only a migration leaves: the defaults that filled old rows, and some constraints' names."""
    tables, facts = inspect(connection), set()
    for table in tables.get_table_names():
        found = [
            *(
                (each["name"], each["type"], each["nullable"], each.get("autoincrement"))
                for each in tables.get_columns(table)
            ),
            *(each["column_names"] for each in tables.get_unique_constraints(table)),
            *(each["sqltext"] for each in tables.get_check_constraints(table)),
            tables.get_pk_constraint(table)["constrained_columns"],
        ]
        for index in tables.get_indexes(table):
            if "duplicates_constraint" not in index:
                found.append(index | {"dialect_options": list(map(str, index.get("dialect_options", {}).values()))})
        if connection.dialect.name == "sqlite":
            spelled = connection.scalar(text("SELECT sql FROM sqlite_master WHERE name = :name"), {"name": table})
            found.append([word for word in ("AUTOINCREMENT", "WITHOUT ROWID") if word in spelled])
        facts |= {(table, repr(fact)) for fact in found}
    return facts


def test_the_migrations_give_the_declared_schema(database):
    with database.engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert context.get_current_revision() == scripts.get_current_head() == REVISION
        declared = schema_of(connection)
        metadata.drop_all(connection)
        connection.execute(text(f"DROP TABLE {VERSION_TABLE}"))
        upgrade(connection, VERSION_TABLE)
        assert schema_of(connection) == declared


def test_processes_that_start_at_once_share_one_store(store_url):
    code = f"from lazybridge_worker.store.database import Database; print(Database({store_url!r}).id)"
    starting = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)]
    assert len({process.communicate()[0] for process in starting}) == 1
    assert [process.returncode for process in starting] == [0] * 4


def test_a_store_from_a_newer_release_is_refused(database, store_url):
    with database.engine.begin() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(UsageError, match="newer release"):
        Database(store_url)


def test_every_commit_is_synced(database):
    with database.engine.connect() as connection:
        query, synced = ("PRAGMA synchronous", 2) if database.path else ("SHOW synchronous_commit", "on")
        assert connection.scalar(text(query)) == synced


def test_changes_to_an_entry_do_not_overlap(database):
    entries, key = StoredKeyValues(database), "a\0\ud83d"
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: entries.change(key, lambda count: ((count or 0) + 1, count)), range(40)))
    assert set(seen) == {None, *range(1, 40)}
    assert entries.everything() == {key: 40}


def test_a_bad_address_is_refused_without_its_password(closed_url, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 100)
    closed = closed_url.replace("http://", "postgresql://me:hunter2@")
    for address in ("mysql://me:hunter2@localhost/db", "sqlite://", closed, "notes.txt"):
        with pytest.raises(UsageError) as refusal:
            Database(address)
        assert "hunter2" not in str(refusal.value)
        assert "\n" not in str(refusal.value)


def test_equal_rows_are_numbered_in_order():
    spool = Spool((content, "{}") for content in "abaab")
    assert [identity for chunk in spool.chunks("s") for identity, _ in chunk] == ["sa0", "sb0", "sa1", "sa2", "sb1"]
    spool.close()
