"""The tests of crashes prove nothing unless these servers fail as real ones do."""

import psycopg
import pytest
import redis

from tests.support.servers import PostgresServer, RedisServer


@pytest.mark.skipif(not RedisServer.program, reason="redis-server is not installed")
@pytest.mark.parametrize("options", [{}, {"password": "p@ss /word", "tls": True}])
def test_a_killed_redis_comes_back_empty_at_the_same_address(options):
    with RedisServer(**options) as server, server.client(retry=None) as client:
        client.set("a", 1)
        server.kill()
        with pytest.raises(redis.ConnectionError):
            client.ping()
        server.start()
        assert client.get("a") is None


@pytest.mark.skipif(not PostgresServer.program, reason="PostgreSQL is not installed")
def test_a_killed_postgresql_comes_back_with_what_was_committed():
    with PostgresServer() as server:
        url = server.new_database()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 1")
            server.kill()
            with pytest.raises(psycopg.OperationalError):
                connection.execute("SELECT 1")
        server.start()
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT *, current_setting('fsync') FROM kept").fetchall() == [(1, "on")]
