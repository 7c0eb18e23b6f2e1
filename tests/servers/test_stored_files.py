from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from lazybridge_worker.errors import StageError
from lazybridge_worker.store import batches, files, tables
from lazybridge_worker.store.database import Database

CONTENT = {"a": bytes(range(256)), "b": b"\0" * 100_000}


@pytest.fixture
def database(store_url):
    database = Database(store_url)
    yield database
    database.close()


def new_batch(database, name, digests, read=CONTENT.get):
    with database.writing() as tx:
        batch = batches.lock_or_create(tx, name, False, "pipeline", "")
        for digest in digests:
            files.hold(tx, batch.id, digest, read)
    return batch.id


def delete(database, batch_id):
    with database.writing() as tx:
        batches.delete(tx, batch_id)


def count(database, table):
    with database.engine.connect() as connection:
        return len(connection.execute(select(table.c.digest)).all())


def test_a_file_is_stored_once_and_freed_with_the_last_batch_that_holds_it(database):
    first, second = new_batch(database, "first", "aab"), new_batch(database, "second", "a", read=pytest.fail)
    assert (count(database, tables.files), files.read(database, "b")) == (2, CONTENT["b"])
    delete(database, first)
    assert (count(database, tables.files), files.read(database, "a")) == (1, CONTENT["a"])
    with pytest.raises(StageError, match="no longer in the store"):
        files.read(database, "b")
    delete(database, second)
    assert count(database, tables.files) == count(database, tables.file_uses) == 0


def test_batches_that_come_and_go_together_neither_lose_nor_leak_a_file(database):
    def come_and_go(number):
        batch_id = new_batch(database, f"batch {number}", "ab")
        content = files.read(database, "a")
        delete(database, batch_id)
        return content

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(come_and_go, range(45))) == {CONTENT["a"]}
    assert count(database, tables.files) == 0
