"""Which servers are told what to cache, and that a mark changes no text."""

import random

import pytest

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.cache_terms import GPT
from lazybridge_worker.testing.standin_cache import PromptCache, objection
from lazybridge_worker.testing.standin_dialects import read_question
from tests.support.cached_prompts import CLAUDE, handbook

LOCAL = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("model", "options", "minimum"),
    [
        ("claude-haiku-4-5-20251001", {}, 4096),
        ("claude-opus-4-7", {}, 2048),
        ("claude-sonnet-5", {}, 1024),
        ("claude-sonnet-5-5", {}, 512),
        ("anthropic/claude-haiku-4.5", {"provider": "openrouter"}, 4096),
        ("us.anthropic.claude-sonnet-4-6", {"provider": "bedrock"}, 1024),
        ("claude-opus-4-5@20251101", {"provider": "vertex"}, 4096),
        ("gpt-5.6-luna", {}, 1024),
        ("gpt-6-sol", {"provider": "azure"}, 1024),
        ("openai/gpt-6.2-sol", {"provider": "openrouter"}, 1024),
        ("global.openai.gpt-5.6-luna", {"provider": "bedrock"}, 1024),
        ("gpt-5.5", {}, None),
        ("gpt-5-2025-08-07", {}, None),
        ("gpt-4o", {}, None),
        ("gpt-35-turbo", {"provider": "azure"}, None),
        ("openai/gpt-oss-120b", {"provider": "openrouter"}, None),
        ("gemini-3.5-flash", {}, None),
        ("gpt-5.6-luna", LOCAL, None),
        ("claude-sonnet-5", LOCAL, None),
        ("gpt-5.6-luna", {"extra_body": {"prompt_cache_options": None}}, None),
    ],
)
def test_only_models_and_servers_that_charge_for_writes_are_told_what_to_write(model, options, minimum):
    terms = LLMEngine(model, **options)._requests.cache_terms
    assert (terms and terms.minimum) == minimum


@pytest.mark.parametrize(("model", "options"), [(CLAUDE, {}), ("gpt-6-sol", {}), ("gpt-6-sol", {"seed": 1})])
def test_marks_anywhere_leave_the_text_as_it_was_and_the_request_valid(model, options):
    engine, chance = LLMEngine(model, **options), random.Random(1)

    def text():
        return "é" + "".join(
            chance.choices(["word", " ", "\n", "\n\n  ", "字", " " * 250, "x" * 250], k=chance.randrange(12))
        )

    for _ in range(300):
        request = Request(text(), text(), [[text(), text()]])
        outline = engine._requests.outline(request)
        cuts = sorted({outline.cut_by(chance.randrange(len(outline.text) + 1)) for _ in range(4)} - {0})
        request.marks = outline.marks(cuts)
        body = engine._requests.bodies(request, streamed=False).first
        question = read_question(body)
        assert (question.system, question.prompt, objection(body)) == (request.system, request.prompt, None)
        assert bool(cuts) == bool(request.marks)


def test_a_server_that_refuses_the_fields_is_asked_without_them_from_then_on(standin, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.models.engine.terms_of", lambda *_: GPT)  # as a misleading name would
    standin.configure(caching=True)
    agent = Agent("gpt-5.5")
    assert [agent(task).output for task in "ab"] == ["(a)", "(b)"]
    assert ["prompt_cache_options" in body for body in standin.requests()] == [True, False, False]


def test_the_stand_in_charges_for_a_stampede_and_for_the_default_of_newer_gpt_models():
    def tokens(cache, api, body):
        before = dict(cache.tokens)
        cache.count(api, body, {"input_tokens": 0, "total_tokens": 0}, is_readable=True)
        return [cache.tokens[name] - before[name] for name in ("cache_read_tokens", "cache_write_tokens")]

    cache, messages = PromptCache(), [{"role": "user", "content": "four"}]
    system = [{"type": "text", "text": handbook(tokens=2000), "cache_control": {"type": "ephemeral"}}]
    claude = {"model": CLAUDE, "system": system, "messages": messages}
    assert [tokens(cache, "messages", claude) for _ in range(2)] == [[0, 2000]] * 2
    cache.begin_reply(claude, None)
    assert tokens(cache, "messages", claude) == [2000, 0]
    assert tokens(cache, "messages", claude | {"model": "claude-haiku-4-5"}) == [0, 0]

    gpt = {"model": "gpt-6-sol", "instructions": handbook(tokens=2000), "input": messages}
    cache.begin_reply(gpt | {"input": "else"}, None)
    assert tokens(cache, "responses", gpt) == [0, 2001]
    assert tokens(cache, "responses", gpt | GPT.always) == [0, 0]
    cache.begin_reply(gpt | {"model": "gpt-5.5", "input": "else"}, None)
    assert tokens(cache, "responses", gpt | {"model": "gpt-5.5"}) == [2000, 0]
