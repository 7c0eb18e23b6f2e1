"""The values of extra_headers are secrets."""

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.client import deployment


def test_a_header_that_the_server_quotes_is_not_stored(standin, tmp_path):
    standin.refuse(400, {"error": {"code": "invalid_prompt", "message": "Not with gate-pass-5678"}})
    engine = LLMEngine("gpt-5.5", extra_headers={"X-Gate": "gate-pass-5678"})
    [result] = Agent(engine).batch(["x"]).results()
    assert "Not with ***" in result.error.message
    deployment.shutdown()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"Not with ***" in stored, b"gate-pass" in stored) == (True, False)
