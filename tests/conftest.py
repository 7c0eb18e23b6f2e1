import gc
import os
import socket
import sys

import pytest
import trustme

from lazybridge_worker.cli import YOUNG_OBJECTS
from lazybridge_worker.models.providers import VENDORS
from lazybridge_worker.testing.standin import StandIn
from tests.support.servers import PostgresServer, RedisServer

SKIPS_FAIL = os.environ.get("LAZYBRIDGE_TEST_REQUIRE_SERVERS") == "1"


def pytest_configure():
    gc.set_threshold(YOUNG_OBJECTS // 10)  # every library is loaded here, which makes a full collection slow


def pytest_collection_finish():
    gc.freeze()


def fail_if_skipped(report):
    if SKIPS_FAIL and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]} (LAZYBRIDGE_TEST_REQUIRE_SERVERS allows no skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(scope="session")
def closed_url():
    """An address that refuses connections. Its port is held, so that no server can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture(scope="session")
def lone_authority(tmp_path_factory):
    """A file that trusts no real server. Each HTTP client would otherwise take long to read the system's."""
    path = tmp_path_factory.mktemp("authority") / "authority.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return path


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch, closed_url, lone_authority):
    """Each test has a folder of its own, none of the developer's settings or keys, and no way to a paid API."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("LAZYBRIDGE_", "OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))
    for vendor in VENDORS:
        monkeypatch.setenv(vendor.url_setting, closed_url)
    yield
    if deployment := sys.modules.get("lazybridge_worker.client.deployment"):
        deployment.shutdown()


def send_models_to(provider, monkeypatch):
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    return provider


@pytest.fixture
def standin(isolation, monkeypatch):
    with StandIn() as provider:
        yield send_models_to(provider, monkeypatch)


@pytest.fixture(scope="module")
def running_standin():
    with StandIn() as provider:
        yield provider


@pytest.fixture
def shared_standin(isolation, running_standin, monkeypatch):
    """One process for a whole file, which is quicker. It is for tests that leave no call in flight."""
    running_standin.reset()
    return send_models_to(running_standin, monkeypatch)


@pytest.fixture
def redis_server():
    if not RedisServer.program:
        pytest.skip("redis-server is not installed")
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    """Shared by the whole session. A test that kills PostgreSQL starts one of its own."""
    if not PostgresServer.program:
        pytest.skip("PostgreSQL is not installed")
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue("postgres_server").new_database()
