import secrets

import pytest

from lazybridge_worker import BatchPaused, list_batches, open_batch
from lazybridge_worker.client import deployment


@pytest.fixture(scope="package")
def shared_store(tmp_path_factory):
    yield f"sqlite:///{tmp_path_factory.mktemp('compositions') / 'store.db'}"
    deployment.shutdown()


@pytest.fixture(autouse=True)
def shared_deployment(isolation, shared_store, monkeypatch):
    """One store, broker and worker serve all these tests, since starting them takes longer than a test does."""
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", shared_store)
    monkeypatch.setattr(deployment, "shutdown", lambda: None)
    yield
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", shared_store)
    for status in list_batches():  # or the next test's calls would be answered with their replies
        open_batch(status.name).delete()


@pytest.fixture
def key():
    return secrets.token_hex(6)


@pytest.fixture(params=["direct", "submitted"])
def run(request):
    """Runs a composition here and now, or on the Celery worker. Both must give the same result."""
    if request.param == "direct":
        return lambda composition, *task, **inputs: composition(*task, **inputs)
    return lambda composition, *task, **inputs: composition.submit(*task, **inputs).result(30)


@pytest.fixture(params=["run_many", "batch"])
def run_rows(request):
    """Runs rows one after another, so that a later one could see whatever an earlier one left."""
    if request.param == "run_many":
        return lambda composition, rows: composition.run_many(rows, concurrency=1)
    return lambda composition, rows: list(composition.batch(rows, concurrency=1, progress=False).results())


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("lazybridge_worker.runtime.faults.LONGEST_BACKOFF_SECONDS", 0.02)
    monkeypatch.setattr("lazybridge_worker.runtime.faults.outage_seconds", lambda: 1)


@pytest.fixture
def outage_of(run):
    """What a composition says of an outage that lasts. A direct call fails with it, and a durable run pauses."""

    def outage_of(composition, task):
        try:
            error = run(composition, task).error
        except BatchPaused as paused:
            return str(paused)
        assert error.retryable
        return error.message

    return outage_of
