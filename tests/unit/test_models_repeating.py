"""A request that is not built anew is the one that the SDK would have built."""

from itertools import count

import pytest

from lazybridge_worker.models.base import Request
from lazybridge_worker.models.clients import Client
from lazybridge_worker.models.engine import LLMEngine


def sent(script, engine, text):
    script.fault(engine, {}, Request(text), status=500)
    assert text in str(script.body)
    headers = {name.lower(): value for name, value in script.headers.items()}
    return script.path, dict(script.query), headers | {"content-length": None}


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "gpt-5", "gemini-2.5-flash"])
def test_later_requests_differ_from_the_first_only_in_their_bodies(script, model):
    engine = LLMEngine(model, extra_headers={"X-Team": model})
    first, *later = (sent(script, engine, "é" * length) for length in (50, 5, 500, 1, 5000))
    assert later == [first] * 4
    assert first[2]["x-team"] == model
    assert not {"x-stainless-os", "x-stainless-runtime-version"} & first[2].keys()


def test_a_header_that_is_meant_for_one_request_is_never_repeated(script, monkeypatch):
    numbers, build = count(), Client.__init__

    def with_keys(client, *arguments):
        build(client, *arguments)
        client.sdk._idempotency_header, client.sdk._idempotency_key = "Idempotency-Key", lambda: str(next(numbers))

    monkeypatch.setattr(Client, "__init__", with_keys)
    engine = LLMEngine("gpt-5", api_key="a-key-of-its-own")
    assert len({sent(script, engine, "x")[2]["idempotency-key"] for _ in range(5)}) == 5
