"""Which of the store's faults pass and which do not, and the addresses that reach it."""

import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import psycopg
import pytest
from sqlalchemy import bindparam, func, literal_column, select

from lazybridge_worker import Agent
from lazybridge_worker.client import deployment
from lazybridge_worker.errors import StoreRefused, StoreUnavailable, UsageError
from lazybridge_worker.store import pipelining, postgres
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.entries import StoredKeyValues, change
from lazybridge_worker.store.tables import entries
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, RedisServer

SLEEP = select(func.pg_sleep(bindparam("seconds")))
OUT_OF_ROOM = """
import resource, sys
from lazybridge_worker.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, {ceiling}))
main()
"""


@pytest.fixture
def url(postgres_server, monkeypatch):
    monkeypatch.setattr(postgres, "QUIET_SECONDS", 0.5)
    monkeypatch.setattr(postgres, "STALLED_SECONDS", 1)
    return postgres_server.new_database()


@pytest.fixture(params=["direct", "pooled"])
def either_url(request, url):
    if request.param == "pooled" and not PgBouncer.program:
        pytest.skip("pgbouncer is not installed")
    with ExitStack() as stack:
        yield stack.enter_context(PgBouncer(url)).url if request.param == "pooled" else url


def test_every_transaction_is_synced_whatever_the_servers_default(url, either_url):
    with psycopg.connect(url) as owner:
        owner.execute(f"ALTER DATABASE {owner.info.dbname} SET synchronous_commit = off")
    with closing(Database(either_url)) as database:
        for transaction in database.reading, database.writing, database.writing:
            with transaction() as tx:
                assert tx.value(select(func.current_setting("synchronous_commit"))) == "on"


def test_a_frozen_writer_loses_its_locks_and_its_writes(either_url, monkeypatch):
    monkeypatch.setattr(postgres, "IDLE_WRITER_SECONDS", 0.2)
    with closing(Database(either_url)) as database:
        with pytest.raises(StoreUnavailable), database.writing() as tx:
            change(tx, "a", lambda _: ("frozen", None))
            assert StoredKeyValues(database).change("a", lambda old: ("awake", old)) is None
        assert StoredKeyValues(database).get("a") == "awake"


def test_a_refused_write_takes_with_it_those_that_were_sent_beside_it(store_url):
    with closing(Database(store_url)) as database:
        with pytest.raises(StoreRefused, match="constraint"), database.writing() as tx:
            for key, value in ('"a"', "1"), ('"b"', None), ('"c"', "3"):
                tx.insert(entries, [{"key": key, "value": value}])
        assert StoredKeyValues(database).everything() == {}


def test_a_refused_result_does_not_take_with_it_what_its_stage_depends_on(url, monkeypatch):
    def greeted(greeting):
        monkeypatch.setenv("GREETING", greeting)
        batch = Agent.chain(greet).batch(["Nobody", "Ann"], name="b", concurrency=1)
        return [result.error.type if result.error else result.output for result in batch.results()]

    def greet(name):
        return f"{os.environ['GREETING']} {name}"

    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", url)
    deployment.current()
    with psycopg.connect(url) as owner:
        owner.execute("ALTER TABLE lazybridge_checkpoint ADD CHECK (outcome !~ 'Hello Nobody')")
    assert greeted("Hello") == ["StoreRefused", "Hello Ann"]
    assert greeted("Goodbye") == ["Goodbye Nobody", "Goodbye Ann"]


def test_a_write_that_can_never_work_is_no_outage(store_url):
    with closing(Database(store_url)) as database:
        for rows in [{"key": "a", "value": "1"}] * 2, [{"key": "a", "value": None}]:
            with pytest.raises(StoreRefused, match="constraint"), database.writing() as tx:
                tx.insert(entries, rows)
        with pytest.raises(StoreRefused, match="missing"), database.reading() as tx:
            tx.run(select(literal_column("missing")))
        StoredKeyValues(database).change("b", lambda _: (2, None))
        assert StoredKeyValues(database).everything() == {"b": 2}


def test_what_is_too_large_for_postgres_is_no_outage(url, monkeypatch):
    with closing(Database(url)) as database:
        with pytest.raises(StoreRefused, match="index row"):
            StoredKeyValues(database).change(" ".join(map(str, range(100_000))), lambda _: (1, None))
        monkeypatch.setattr(pipelining, "MOST_CHARACTERS", 1000)
        with pytest.raises(StoreRefused, match="too large"):
            StoredKeyValues(database).change("a", lambda _: ("x" * 1000, None))


def test_a_long_statement_is_not_cut_and_nor_is_the_wait_for_its_locks(url):
    with closing(Database(url)) as database, ThreadPoolExecutor() as pool:
        with database.writing() as tx:
            change(tx, "a", lambda _: (1, None))
            waiting = pool.submit(StoredKeyValues(database).change, "a", lambda old: (old + 1, old))
            tx.value(SLEEP, seconds=2.5)
        assert waiting.result() == 1


def test_a_connection_that_stalls_halfway_through_a_statement_is_dropped_and_loses_its_locks(url):
    with Proxy(url) as proxy, closing(Database(proxy.url)) as stalling, closing(Database(url)) as other:
        StoredKeyValues(other).change("a", lambda _: ("old", None))
        proxy.stall_at(b"halfway")
        with pytest.raises(StoreUnavailable, match="stalled"):
            StoredKeyValues(stalling).change("a", lambda _: ("halfway", None))
        assert StoredKeyValues(other).change("a", lambda old: ("new", old)) == "old"
        assert StoredKeyValues(stalling).get("a") == "new"


def test_a_stranger_that_holds_a_lock_is_waited_for(url):
    with closing(Database(url)) as database, ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as stranger:
            stranger.execute(f"LOCK TABLE {entries.name}")
            waiting = pool.submit(StoredKeyValues(database).get, "a")
            time.sleep(2)
            assert not waiting.done()
        assert waiting.result() is None


def test_each_form_of_address_reaches_postgres(url, closed_url):
    port, name, closed = urlsplit(url).port, urlsplit(url).path[1:], urlsplit(closed_url).port
    addresses = [
        url,
        f"postgres://postgres:p@s/s#w?rd@127.0.0.1:{port}/{name}",
        f"postgresql://postgres@127.0.0.1:{closed},127.0.0.1:{port}/{name}?target_session_attrs=read-write",
        f"postgresql+psycopg://postgres@/{name}?host=127.0.0.1:{closed}&host=127.0.0.1:{port}",
        f"postgresql:///{name}?host=127.0.0.1,127.0.0.1&port={closed},{port}&user=postgres&options=-cjit=off",
        f"host=127.0.0.1 port={port} dbname={name} user=postgres password='a b'",
    ]
    identities = set()
    for address in addresses:
        with closing(Database(address)) as database:
            identities.add(database.id)
    assert len(identities) == 1


@pytest.mark.skipif(not RedisServer.program, reason="redis-server is not installed")
def test_each_form_of_password_reaches_redis(monkeypatch):
    with RedisServer("p@s/s#w?rd") as server:
        place = f"127.0.0.1:{server.port}/0"
        for url in server.url, f"redis://:{server.password}@{place}", f"redis://{place}?password={server.password}":
            monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", url)
            with deployment.current().courier.app.connection() as celerys_own:
                assert celerys_own.default_channel.client.ping()
        deployment.shutdown()


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server, encoding):
    with pytest.raises(UsageError, match=f"has the encoding {encoding}, .* `createdb --encoding=UTF8"):
        Database(postgres_server.new_database(encoding))


def test_a_full_temporary_folder_is_reported_in_one_line(tmp_path):
    """A limit on the size of files stands in for it."""
    (tmp_path / "pipeline.py").write_text("from lazybridge_worker import Agent\nshout = Agent(str.upper, name='shout')")
    (tmp_path / "rows.csv").write_text("prompt\n" + f"{'word ' * 2000}\n" * 1000)
    program = OUT_OF_ROOM.format(ceiling=resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    command = [sys.executable, "-c", program, "run", "pipeline.py:shout", "rows.csv", "-o", "out.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and "Free some space, or set TMPDIR." in done.stderr, done.stderr


def test_a_connection_that_the_server_ended_while_it_was_idle_fails_nothing(postgres_server):
    with closing(Database(url := postgres_server.new_database())) as database:
        StoredKeyValues(database).change("kept", lambda _: ("before", None))
        with psycopg.connect(url) as other:
            others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
            assert other.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}").fetchall()
        assert StoredKeyValues(database).get("kept") == "before"
