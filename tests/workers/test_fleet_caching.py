"""Workers in processes of their own write a shared prompt once between them."""

import pytest

from tests.support.cached_prompts import MODULE, SHARED_TOKENS, questions, reader
from tests.support.fleet import PATIENCE_SECONDS, Fleet

pytestmark = pytest.mark.timeout(240)


def test_one_worker_writes_the_prompt_and_the_other_reads_it(tmp_path, standin, redis_server, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", redis_server.url)
    monkeypatch.setenv("LAZYBRIDGE_LOCAL_WORKER", "off")
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", f"sqlite:///{tmp_path / 'store.db'}")
    standin.configure(caching=True, latency=0.3)
    with Fleet(tmp_path) as fleet:
        for worker in [fleet.worker(f"{MODULE}:reader", "--concurrency", 10) for _ in range(2)]:
            worker.ready()
        status = reader.batch(questions(30), progress=False).wait(PATIENCE_SECONDS)
    stats = standin.stats()
    assert (status.done, stats["cache_writes"], stats["peak_in_flight"] > 10) == (30, 1, True)
    assert stats["cache_read_tokens"] >= 27 * SHARED_TOKENS  # each worker's first call goes unmarked
    assert status.cost_usd == pytest.approx(stats["dollars"])
