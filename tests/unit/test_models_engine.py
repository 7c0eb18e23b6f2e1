"""The real SDKs against the stand-in provider."""

import asyncio
import copy
import json
import socket
import subprocess
import sys
import typing
from itertools import product

import psutil
import pytest
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams
from pydantic import ConfigDict, TypeAdapter, ValidationError

from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, Refusal, StageError
from lazybridge_worker.flow.values import Usage
from lazybridge_worker.models.base import Exchange, Request, ToolResult, ToolSpec
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.providers import CHAT
from lazybridge_worker.testing.standin import StandIn

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [ToolSpec("find", "Finds.", SCHEMA), ToolSpec("count", "Counts.", SCHEMA)]
MODELS = {"messages": "claude-haiku-4-5", "responses": "gpt-5", "chat": "gemini-2.5-flash"}
PARAMETERS = {
    "messages": MessageCreateParams,
    "responses": ResponseCreateParams,
    "chat": CompletionCreateParams,
}


@pytest.fixture(autouse=True)
def provider(shared_standin, monkeypatch):
    for vendor, key in ("GEMINI", "g"), ("DEEPSEEK", "d"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", shared_standin.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", key)
    return shared_standin


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


@pytest.fixture(params=[None, len], ids=["whole", "streamed"])
def on_text(request):
    return request.param


def use_tools(run, engine, request, on_text=None):
    while (reply := run(engine.complete(request, on_text))).said:
        results = [ToolResult(c.id, f"{c.name}:{json.loads(c.arguments)['query']}", False) for c in reply.tool_calls]
        request.exchanges = [*request.exchanges, Exchange(json.loads(json.dumps(reply.said)), results)]
    return reply


def test_a_reply_has_its_text_tokens_and_listed_price(run, model, on_text):
    engine = copy.copy(LLMEngine(model))
    reply = run(engine.complete(Request("now", "S", history=[["before", "answer"]]), on_text))
    assert (reply.text, reply.said, reply.error) == ("S(now)", None, None)
    assert reply.usage == Usage(100, 50, engine.cost(100, 50), 1)
    assert reply.usage.cost_usd > 0


@pytest.mark.parametrize("prompt", ["one\u2028two\n\ndata: é", "x[[tools:1]]", "x[[cut]]", "x[[nul]]"])
def test_a_streamed_reply_equals_the_whole_one(run, model, prompt):
    engine, request, pieces = LLMEngine(model), Request(prompt, "S", tools=TOOLS), []
    streamed = run(engine.complete(request, pieces.append))
    assert streamed == run(engine.complete(request))
    assert "".join(pieces) == streamed.text
    assert streamed.tool_calls or len(pieces) > 1


def test_parallel_tool_results_go_back_for_as_many_turns_as_asked(run, provider, model, on_text):
    reply = use_tools(run, LLMEngine(model), Request("q[[tools:2]]", "S", tools=TOOLS), on_text)
    assert reply.text == "S(find:q,count:q)"
    assert (provider.stats()["calls"], provider.stats()["repeated"]) == (3, 0)


@pytest.mark.parametrize("choice", ["any", "find"])
def test_a_forcing_tool_choice_holds_for_the_first_turn_only(run, provider, model, choice):
    use_tools(run, LLMEngine(model, tool_choice=choice), Request("q[[tools:1]]", tools=TOOLS))
    first, second = (body.get("tool_choice", "auto") for body in provider.requests())
    assert first in ("required", {"type": "any"}) if choice == "any" else "find" in str(first)
    assert second in ("auto", {"type": "auto"})


def read_through(value):
    """Pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {name: read_through(inner) for name, inner in value.items()}
    return [read_through(inner) for inner in value] if isinstance(value, list | typing.Iterator) else value


@pytest.mark.parametrize("dialect", MODELS)
def test_request_bodies_fit_the_sdks_own_parameter_types(run, provider, dialect):
    adapter = TypeAdapter(list[PARAMETERS[dialect]], config=ConfigDict(extra="forbid"))
    # Anthropic's types have dropped temperature and top_p, which only its older models take.
    sampling = {"temperature": 0.5, "top_p": 0.9}
    options = {"messages": {"stop": "."}, "responses": sampling, "chat": sampling | {"stop": ".", "seed": 1}}[dialect]
    others = {"messages": ["claude-opus-5", "claude-opus-4-6"], "responses": [], "chat": ["gpt-5.4-mini"]}[dialect]
    thinkings = [(True, "any"), (False, "find"), (2000, "none"), ("minimal", "auto"), ("max", "auto"), (None, "auto")]
    for model, (thinking, choice), on_text in product([MODELS[dialect], *others], thinkings, [None, len]):
        engine = LLMEngine(model, thinking=thinking, tool_choice=choice, max_tokens=40_000, **options)
        request = Request("q[[tools:1]]", "S", [["u", "a"]], (), TOOLS, engine.searches_web, cache=True)
        use_tools(run, engine.replace(service_tier="auto"), request, on_text)
        for tools in ((), TOOLS):
            use_tools(run, engine, Request("q[[tools:1]]", tools=tools, schema='{"type": "integer"}'), on_text)
    bodies = provider.requests()
    assert sum("json_schema" in str(body) for body in bodies) >= 12
    assert read_through(adapter.validate_python(bodies)) == bodies
    with pytest.raises(ValidationError):
        read_through(adapter.validate_python([bodies[0] | {"tools": [{"type": "function", "title": "find"}]}]))


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("claude-haiku-4-5", {}, {"max_tokens": 16_000, "thinking": None, "temperature": None}),
        ("claude-haiku-4-5", {"temperature": 0}, {"temperature": 0}),
        ("claude-haiku-4-5", {"thinking": 20_000}, {"max_tokens": 36_000}),
        ("claude-haiku-4-5", {"thinking": True}, {"thinking": {"type": "enabled", "budget_tokens": 8192}}),
        (
            "claude-opus-4-6",
            {"thinking": "max"},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
        ),
        ("claude-opus-4-6", {"thinking": 3000}, {"thinking": {"type": "enabled", "budget_tokens": 3000}}),
        (
            "claude-opus-4-7",
            {"thinking": 3000},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}},
        ),
        ("claude-haiku-5-5", {"thinking": 20_000}, {"thinking": {"type": "adaptive"}, "max_tokens": 32_000}),
        ("claude-opus-5-6", {"thinking": "max"}, {"max_tokens": 64_000}),
        ("claude-opus-5-6", {"stop": "END", "top_p": 0.5}, {"stop_sequences": ["END"], "top_p": 0.5}),
        ("gpt-5.5", {"top_p": 0.5, "service_tier": "flex"}, {"top_p": 0.5, "service_tier": "flex", "store": False}),
        ("gpt-5.5", {"seed": 0, "max_tokens": 9}, {"seed": 0, "max_completion_tokens": 9, "input": None}),
        ("gemini-3.5-flash", {"stop": ("a", "b"), "extra_body": {"top_k": 3}}, {"stop": ["a", "b"], "top_k": 3}),
        (
            "gpt-5.5",
            {"thinking": "low", "extra_body": {"reasoning": {"summary": "auto"}, "store": None}},
            {"reasoning": {"effort": "low", "summary": "auto"}, "store": None},
        ),
        ("gpt-5", {}, {"store": False, "max_output_tokens": None, "reasoning": None}),
        ("gpt-5", {"thinking": 2000, "max_tokens": 99}, {"reasoning": {"effort": "low"}, "max_output_tokens": 99}),
        ("gpt-4o", {"thinking": False}, {"reasoning": None}),
        ("gemini-2.5-flash", {"thinking": "high"}, {"reasoning_effort": "high", "max_tokens": None}),
        ("deepseek-chat", {"thinking": False, "max_tokens": 99}, {"thinking": {"type": "disabled"}, "max_tokens": 99}),
    ],
)
def test_settings_are_sent_in_each_apis_own_words(run, provider, model, options, expected):
    run(LLMEngine(model, **options).complete(Request("x")))
    [body] = provider.requests()
    assert {name: body.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("model", "url", "field"),
    [
        ("my-deployment", "https://mine.openai.azure.com/openai/v1", "max_completion_tokens"),
        ("gpt-5.5", "https://gateway.example/v1", "max_completion_tokens"),
        ("gpt-oss:20b", "http://127.0.0.1:11434/v1", "max_tokens"),
    ],
)
def test_openais_reasoning_models_get_their_own_word_for_the_limit_wherever_they_are(model, url, field):
    body = CHAT.body(LLMEngine(model, base_url=url, max_tokens=9), Request("x"), streamed=False)
    assert [name for name in body if "tokens" in name] == [field]


def test_a_stated_cost_is_the_cost(run, provider, model, on_text):
    provider.configure(cost=0.25)
    for engine in (LLMEngine(model), LLMEngine(model, price=(1, 1))):
        assert run(engine.complete(Request("x"), on_text)).usage == Usage(100, 50, 0.25, 1)
    provider.configure(cost=0)
    assert run(LLMEngine(model).complete(Request("x"), on_text)).usage.cost_usd == 0
    assert run(LLMEngine(model, price=(1, 1)).complete(Request("x"), on_text)).usage.cost_usd == 0.00015


def test_a_connection_is_kept_alive_through_a_long_call(run, provider, model):
    run(LLMEngine(model).complete(Request("x")))
    port = int(provider.url.rpartition(":")[2])
    ours = [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]
    assert ours
    for connection in ours:
        with socket.fromfd(connection.fd, connection.family, connection.type) as same:
            assert same.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert same.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 30


def test_a_cut_off_reply_is_a_paid_failure_unless_allowed(run, model):
    request = Request("x[[cut]][[tools:1]]", tools=TOOLS)
    reply = run(LLMEngine(model).complete(request))
    assert (reply.error.type, reply.usage.output_tokens, reply.tool_calls) == ("TruncatedReply", 50, ())
    allowed = run(LLMEngine(model, allow_truncated=True).complete(Request("x[[cut]]")))
    assert (allowed.text, allowed.error) == ("(x[[cut]])", None)


def test_lone_surrogates_are_replaced_when_sent_and_kept_when_received(run, model):
    assert run(LLMEngine(model).complete(Request("\udc00é😀[[nul]]"))).text == "(\ufffdé😀\0\ud83d)"


@pytest.mark.parametrize(
    ("account", "prompt", "fault", "kind"),
    [
        ("revoked", "x", AccountFault, "AuthenticationError"),
        ("empty", "x", AccountFault, "InsufficientQuota"),
        ("down", "x", PassingFault, "InternalServerError"),
        ("good", "[[400]]", StageError, "BadRequestError"),
    ],
)
def test_a_refusal_is_sorted_and_sent_once(run, provider, model, on_text, account, prompt, fault, kind):
    provider.configure(account=account)
    with pytest.raises(StageError) as caught:
        run(LLMEngine(model).complete(Request(prompt), on_text))
    assert (type(caught.value), caught.value.kind) == (fault, kind)
    assert (provider.stats()["refused"].total(), provider.stats()["calls"]) == (1, 0)


def test_the_stand_in_refuses_the_prompts_that_it_is_told_to(run, provider, model):
    engine = LLMEngine(model)
    provider.refuse(403, "<html>Blocked</html>", containing="bad")
    provider.refuse(429, {"error": {"message": "Wait"}}, containing="busy", headers={"retry-after": "3"})
    assert run(engine.complete(Request("good"))).text == "(good)"
    with pytest.raises(Refusal, match="403: <html>Blocked"):
        run(engine.complete(Request("a bad one")))
    with pytest.raises(RateLimited, check=lambda fault: fault.retry_after_seconds == 3):
        run(engine.complete(Request("busy")))
    provider.recover()
    assert run(engine.complete(Request("bad"))).text == "(bad)"
    assert provider.stats()["refused"] == {403: 1, 429: 1}


def test_the_stand_in_bills_a_request_that_it_leaves_hanging(run, provider):
    run(LLMEngine("gpt-5").complete(Request("warm")))
    provider.hang()
    with pytest.raises(PassingFault, match="did not finish"):
        run(LLMEngine("gpt-5", request_timeout=0.3).complete(Request("x")))
    assert provider.stats()["calls"] == 2


def test_an_unknown_model_is_an_account_fault(run, model):
    with pytest.raises(AccountFault, match="-unknown was not found"):
        run(LLMEngine(f"{model}-unknown").complete(Request("x")))


def test_a_request_over_the_rate_is_told_when_to_return(run, provider):
    provider.configure(rps=0.001)
    run(LLMEngine("gpt-5").complete(Request("x")))
    with pytest.raises(RateLimited) as caught:
        run(LLMEngine("gpt-5").complete(Request("x")))
    assert caught.value.retry_after_seconds == 1


def test_cut_connections_and_half_written_replies_are_passing_faults(run, provider, model, on_text):
    provider.configure(cut_rate=1)
    for _ in range(8):
        with pytest.raises(PassingFault, check=lambda fault: fault.may_be_billed):
            run(LLMEngine(model).complete(Request("x"), on_text))
    assert (provider.stats()["calls"], provider.stats()["repeated"]) == (8, 7)


def test_a_slow_reply_times_out(run, model, on_text):
    with pytest.raises(PassingFault, match="raise request_timeout", check=lambda fault: fault.may_be_billed):
        run(LLMEngine(model, request_timeout=0.05).complete(Request("[[slow:60]]"), on_text))


def test_a_callbacks_own_error_is_not_blamed_on_the_provider(run, model):
    with pytest.raises(ValueError, match="invalid literal"):
        run(LLMEngine(model).complete(Request("x"), int))


def test_thousands_of_calls_can_be_in_flight(run):
    async def flood(standin):
        engine = LLMEngine("local", base_url=standin.url)
        calls = [asyncio.create_task(engine.complete(Request(str(number)))) for number in range(2000)]
        async with asyncio.timeout(60):
            while (await asyncio.to_thread(standin.stats))["in_flight"] < len(calls):
                await asyncio.sleep(0.1)
        for call in calls:
            call.cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    with StandIn(latency=600) as standin:
        assert {type(result) for result in run(flood(standin))} == {asyncio.CancelledError}


def test_a_forked_child_makes_its_own_connections_and_leaves_its_parents_alone(provider):
    program = """
import asyncio, gc, os
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.engine import LLMEngine
engine, loop = LLMEngine("gpt-5", request_timeout=20), asyncio.new_event_loop()
def say(loop, text):
    print(loop.run_until_complete(engine.complete(Request(text))).text, flush=True)
say(loop, "before")
if os.fork():
    os.wait()
    say(loop, "after")
else:
    gc.collect()
    say(asyncio.new_event_loop(), "child")
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["(before)", "(child)", "(after)"], done.stderr


def test_the_stand_in_ends_when_its_parent_is_killed():
    program = (
        "from lazybridge_worker.testing.standin import StandIn; print(StandIn().__enter__().url, flush=True); input()"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        assert parent.stdout.readline().startswith(b"http://127.0.0.1:")
        parent.kill()
        assert parent.communicate(timeout=30) == (b"", b"")  # the stand-in holds standard error open while it lives
