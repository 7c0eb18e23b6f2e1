"""Both vendors' batch APIs: the real SDKs against the stand-in provider."""

import asyncio
import json
import socket
import tracemalloc
from dataclasses import replace

import anthropic
import openai
import pytest

from lazybridge_worker.errors import AccountFault, PassingFault, RateLimited, StageError
from lazybridge_worker.flow.conversations import Message
from lazybridge_worker.models.answers import Answers
from lazybridge_worker.models.base import Exchange, Request, ToolResult, ToolSpec
from lazybridge_worker.models.batch_api import (
    MayExist,
    NotFound,
    QueueFull,
    SchemaRefused,
    Search,
    TooLarge,
    Unanswered,
    Unbatchable,
    batch_api,
    batch_cost,
    described,
    new_token,
    why_not,
    wire,
)
from lazybridge_worker.models.dialect import Tokens
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.prices import Listed
from lazybridge_worker.testing import ScriptedModel
from lazybridge_worker.testing.standin import KEY
from tests.support.media import image
from tests.support.waiting import wait_until

ENGINES = {
    "responses": lambda **options: LLMEngine("gpt-5-mini", **options),
    "chat": lambda **options: LLMEngine("gpt-4o-mini", stop="END", **options),
    "messages": lambda **options: LLMEngine("claude-haiku-4-5", **options),
}
TOOLS = [ToolSpec("find", "Finds.", {"type": "object", "properties": {"query": {"type": "string"}}})]
A_LIST = json.dumps({"type": "array", "items": {"type": "string"}})
PICTURE = {"digest": "d", "media_type": "image/png", "size": len(image())}
each_api = pytest.mark.parametrize("name", ENGINES)
each_vendor = pytest.mark.parametrize("name", ["responses", "messages"])


@pytest.fixture(autouse=True)
def provider(shared_standin):
    return shared_standin


class Job:
    """One submission, moved by hand. A number stands for so many prompts."""

    def __init__(self, run, engine, requests=4, plain=False):
        self.run, self.token, self.id, self.plain = run, new_token(), None, plain
        self.requests = [Request(f"{self.token} {n}") for n in range(requests)] if type(requests) is int else requests
        self.api = batch_api(engine, self.requests[0].api)

    async def lines(self):
        for n, request in enumerate(self.requests):
            yield str(n), self.api.line(request, self.plain)

    async def send(self):
        async with self.api.packed(self.token, self.lines()) as parcel:
            self.id = await self.api.create(parcel)

    def submit(self):
        self.run(self.send())
        return self

    def wait(self):
        return wait_until(lambda: (progress := self.run(self.api.poll(self.id))).ended and progress)

    def wait_for_lines(self, provider, count):
        wait_until(lambda: provider.batches()[-1]["run"] >= count)

    def rejection(self):
        """OpenAI gives most of them only after it has made the batch."""
        fault = caught(self.submit)
        return fault if isinstance(fault, StageError) else self.wait().rejection

    def find(self, quiet_seconds=1000, others=()):
        return self.run(self.api.find(self.token, len(self.requests), 10, quiet_seconds, others))

    def results(self):
        async def read():
            return [result async for result in self.api.results(self.token, self.id)]

        return self.run(read())

    def outcomes(self):
        """Each line's reply or fault, in order; None for a missing one."""
        self.wait()
        found = {int(key): caught(self.api.reply, data) for key, data in self.results()}
        return [found.get(n) for n in range(len(self.requests))]

    def is_right(self):
        return [reply.text for reply in self.outcomes()] == [f"({request.prompt})" for request in self.requests]


def caught(function, *arguments):

    try:
        return function(*arguments)
    except StageError as fault:
        return fault


@each_api
def test_a_batch_costs_half_and_leaves_nothing_at_the_provider(run, provider, name):
    engine = ENGINES[name]()
    job = Job(run, engine, 20).submit()
    assert job.is_right()
    assert [result.key for result in job.results()] != list(map(str, range(20)))
    cost, bill = sum(reply.usage.cost_usd for reply in job.outcomes()), provider.stats()
    assert cost == pytest.approx(bill["batch_dollars"]) == pytest.approx(20 * engine.cost(100, 50) / 2)
    assert (bill["calls"], bill["batched"], bill["repeated"], bill["live_dollars"]) == (20, 20, 0, 0)
    for _ in range(2):
        run(job.api.clean_up(job.token, job.id))
    assert provider.stats()["files"] == 0
    assert name != "messages" or provider.batches()[0]["deleted"]


@each_api
def test_a_line_and_its_outcome_are_those_of_the_live_call(run, provider, name):
    provider.configure(schemas="obeyed")
    provider.refuse(500, "Bad gateway", containing="passing")
    provider.refuse(429, {"error": {"type": "rate_limit_error", "message": "Slow down."}}, containing="limited")
    provider.refuse(400, {"error": {"type": "invalid_request_error", "message": "No."}}, containing="unexplained")
    engine = ENGINES[name](temperature=0.5, extra_body={"metadata": {"user_id": "u"}})
    asking = Request("[[tools:1]]cats", tools=TOOLS)
    first = run(engine.complete(asking))
    requests = [
        Request("a\u2028b\x85c\r\nd \ud83d", "Be brief.", history=[["hi", "hello"]]),
        Request("x", "<think>hm</think>"),
        Request("typed", schema=A_LIST),
        Request("", messages=[Message("user", ["see", PICTURE])], files=[PICTURE], contents={"d": image()}),
        asking,
        replace(asking, exchanges=[Exchange(first.said, [ToolResult(first.tool_calls[0].id, "found", False)])]),
        *map(Request, ["[[cut]]", "[[nul]]", "[[400]]", "passing", "limited", "unexplained"]),
    ]
    live = [caught(run, Answers(engine).to(request, None)) for request in requests]
    batched = Job(run, engine, requests).submit().outcomes()

    bodies = provider.requests()[1:]
    assert bodies[: len(requests)] == bodies[len(requests) :]
    assert (batched[1].text, batched[2].text) == ("(x)", '["typed"]')
    for one, other in zip(live, batched, strict=True):
        if isinstance(one, StageError):
            assert (type(other), other.kind) == (type(one), one.kind)
        else:
            assert other.usage.cost_usd == pytest.approx(one.usage.cost_usd / 2)
            assert other == replace(one, usage=one.usage._replace(cost_usd=other.usage.cost_usd))


def test_a_line_of_a_request_file_goes_to_the_endpoint_that_it_is_written_for(run, provider):
    request = Request("", body={"messages": [], "top_p": 0.5}, api="chat", messages=[Message("user", ["x"])])
    assert Job(run, ENGINES["responses"](), [request]).submit().outcomes()[0].text == "(x)"
    assert (provider.batches()[0]["api"], provider.requests()[0]["top_p"]) == ("completions", 0.5)


def test_what_only_a_live_call_takes_is_left_out(run, provider):
    assert Job(run, LLMEngine("claude-opus-5", extra_body={"speed": "fast"})).submit().is_right()
    assert Job(run, LLMEngine("gpt-5-mini", service_tier="flex")).submit().is_right()
    assert not any({"speed", "service_tier", "stream"} & body.keys() for body in provider.requests())


@each_vendor
def test_a_refused_schema_is_asked_for_again_in_the_prompt_alone(run, provider, name):
    provider.configure(schemas="refused")
    engine, requests = ENGINES[name](), [Request("x", schema=A_LIST)]
    assert isinstance(Job(run, engine, requests).submit().outcomes()[0], SchemaRefused)
    assert Job(run, engine, requests, plain=True).submit().is_right()


@each_vendor
def test_nothing_that_is_stored_holds_a_secret(run, provider, name):
    extra = {"metadata": {"user_id": "hush-hush"}}
    provider.refuse(400, {"error": {"type": "invalid_request_error", "message": f"Not with {KEY}."}})
    job = Job(run, ENGINES[name](extra_body=extra, api_key=KEY), 1).submit()
    job.wait()
    stored = repr([job.api.description, job.api.account, job.results()])
    assert "hush-hush" not in stored
    assert KEY not in stored
    assert "Not with ***" in stored
    assert job.api.account != batch_api(ENGINES[name]()).account


@each_api
def test_a_batch_is_collected_and_priced_with_no_engine_at_hand(run, provider, monkeypatch, name):
    provider.configure_batches(errored=1)
    job = Job(run, ENGINES[name](price=(10, 20)), 2).submit()
    job.api = described(description := json.loads(json.dumps(job.api.description)))
    job.wait()
    charges = [job.api.charge(data) for _, data in sorted(job.results())]
    assert charges == [((0, 0, 0, 0), 0), ((100, 50, 0.001, 1), 0.002)]
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"{provider.url}/elsewhere")
    with pytest.raises(AccountFault, match="_BASE_URL now names another address"):
        described(description)


@each_vendor
@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_its_finished_lines(run, provider, name, ending):
    provider.configure_batches(finishes=0.5, cancel_seconds=0.05)
    job = Job(run, ENGINES[name]()).submit()
    job.wait_for_lines(provider, 2)
    assert not run(job.api.poll(job.id)).ended
    assert isinstance(caught(job.results), PassingFault)
    for _ in range(2):
        run(job.api.cancel(job.id)) if ending == "cancelled" else provider.configure_batches(expires_after=0)
    outcomes = job.outcomes()
    assert [type(each) is Unanswered for each in outcomes] == [False, False, True, True]
    assert sum(reply.usage.cost_usd for reply in outcomes[:2]) == pytest.approx(provider.stats()["dollars"])
    run(job.api.cancel(job.id))
    assert (provider.batches()[0]["state"], job.wait().answered) == (ending, 2)


@each_vendor
def test_errored_and_missing_lines_leave_the_others_alone(run, provider, name):
    provider.configure_batches(missing=1, errored=1)
    missing, errored, *answered = Job(run, ENGINES[name]()).submit().outcomes()
    assert (missing, type(errored), errored.may_be_billed) == (None, PassingFault, False)
    assert [reply.text[-2] for reply in answered] == ["2", "3"]
    provider.configure_batches(errored=4)  # OpenAI then has no output file
    assert list(map(type, Job(run, ENGINES[name]()).submit().outcomes())) == [PassingFault] * 4


@each_vendor
def test_an_empty_account_is_never_a_rows_fault(run, provider, name):
    provider.configure_batches(credit=1)
    job = Job(run, ENGINES[name](), [Request("a"), Request("b"), Request("c", schema=A_LIST)]).submit()
    job.wait()
    provider.configure(account="empty")
    paid, *faults = job.outcomes()
    faults.append(Job(run, ENGINES[name]()).rejection())
    assert paid.text == "(a)"
    assert [(type(fault), fault.kind) for fault in faults] == [(AccountFault, "InsufficientQuota")] * 3


@each_vendor
def test_a_key_that_is_put_right_is_used(run, provider, monkeypatch, name):
    engine = ENGINES[name]()
    job = Job(run, engine).submit()
    provider.configure(account="revoked")
    assert caught(job.wait).kind == Job(run, engine).rejection().kind == "AuthenticationError"
    monkeypatch.setenv(f"{engine.provider.upper()}_API_KEY", "the-new-key")
    assert batch_api(engine)._caller.address.key == "the-new-key"


@each_vendor
@pytest.mark.parametrize("cut", ["connection", "inside a line", "between lines"])
def test_a_cut_download_never_passes_for_missing_lines(run, provider, name, cut):
    job = Job(run, ENGINES[name](), 10).submit()
    job.wait()
    provider.configure_batches(cut_downloads=3, cut=cut)
    assert sorted(int(key) for key, _ in job.results()) == list(range(10))
    if cut != "between lines":  # a file that is always short by the same whole lines does lack them
        provider.configure_batches(cut_downloads=100)
        assert type(caught(job.results)) is PassingFault


@each_vendor
def test_a_404_is_a_passing_fault_that_names_the_key(run, provider, name):
    job = Job(run, ENGINES[name]()).submit()
    provider.configure_batches(not_found=4)
    for fault in caught(job.wait), caught(job.results), caught(run, job.api.cancel(job.id)):
        assert type(fault) is NotFound
        assert "_API_KEY is of the project" in str(fault)
    assert job.is_right()


@each_vendor
def test_a_batch_accepted_with_a_500_is_sent_once_and_adopted(run, provider, name):
    stranger = Job(run, ENGINES[name]()).submit()
    provider.configure_batches(lost_creates=1, listing_lag=1000, clock_ahead=-5000)
    job = Job(run, ENGINES[name]())
    assert type(caught(job.submit)) is MayExist
    assert len(provider.batches()) == 2
    assert job.find(quiet_seconds=1) == Search()
    provider.configure_batches(listing_lag=0)
    Job(run, ENGINES[name]()).submit().wait()
    job.id = job.find(quiet_seconds=0).id
    assert job.id == provider.batches()[1]["id"] != stranger.id
    assert job.is_right()


@each_vendor
def test_a_batch_is_absent_only_once_a_listing_would_show_it(run, provider, name):
    Job(run, ENGINES[name]()).submit().wait()
    provider.configure_batches(failed_creates=1)
    job = Job(run, ENGINES[name]())
    assert type(caught(job.submit)) is MayExist
    assert (job.find(quiet_seconds=299), job.find(quiet_seconds=300)) == (Search(), Search(absent=True))
    files = provider.stats()["files"]
    run(job.api.clean_up(job.token, None))
    assert provider.stats()["files"] == (files - 1 if name == "responses" else 0)


@each_vendor
@pytest.mark.parametrize("move", ["creating", "created"])
def test_a_create_that_is_not_answered_may_exist(run, provider, monkeypatch, name, move):
    job = Job(run, ENGINES[name]())
    provider.hold(move)

    async def create_impatiently():
        async with job.api.packed(job.token, job.lines()) as parcel:
            with monkeypatch.context() as patch:
                patch.setattr(wire, "SILENT_SECONDS", 0.1)
                await job.api.create(parcel)

    assert type(caught(run, create_impatiently())) is MayExist
    provider.wait_until_held()
    provider.release(drop=True)
    made = provider.batches()
    assert job.find() == (Search(made[0]["id"]) if move == "created" else Search(absent=True))


def test_a_create_that_never_left_is_not_in_doubt(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        engine = ENGINES["messages"](provider="anthropic", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert type(caught(Job(run, engine).submit)) is PassingFault


def test_an_unlabelled_batch_is_not_claimed_until_its_results_prove_it(run, provider):
    provider.configure_batches(finishes=0)
    engine = ENGINES["messages"]()
    alike, _, job = Job(run, engine).submit(), Job(run, engine, 5).submit(), Job(run, engine)
    assert job.find() == Search()
    assert job.find(others=[alike.id]) == Search(absent=True)
    provider.configure_batches(clock_ahead=100)  # too old to be it
    assert job.find() == Search(absent=True)
    assert job.submit().find() == Search()
    provider.configure_batches(finishes=1)
    job.wait()
    assert job.find() == Search(job.id)


def test_a_labelled_batch_is_found_beyond_the_first_page(run, provider):
    provider.configure_batches(finishes=0)
    job = Job(run, ENGINES["responses"](), 1).submit()

    async def crowd():
        async with job.api.packed(new_token(), job.lines()) as parcel:
            await asyncio.gather(*(job.api.create(parcel) for _ in range(101)))

    run(crowd())
    assert job.find() == Search(job.id)


@each_vendor
@pytest.mark.parametrize(
    ("limit", "kind"), [({"max_lines": 3}, TooLarge), ({"max_bytes": 300}, TooLarge), ({"offered": False}, Unbatchable)]
)
def test_a_batch_that_is_not_taken_says_what_to_do_and_costs_nothing(run, provider, name, limit, kind):
    provider.configure_batches(**limit)
    assert type(Job(run, ENGINES[name]()).rejection()) is kind
    assert provider.stats()["calls"] == 0


@each_api
def test_the_sizes_of_lines_cover_what_is_sent(run, provider, name):
    job = Job(run, ENGINES[name](extra_body={"metadata": {"user_id": "é" * 200}}))
    lines = [(f"{n:036}", job.api.line(request)) for n, request in enumerate(job.requests)]

    async def with_longest_keys():
        for line in lines:
            yield line

    job.lines = with_longest_keys
    provider.configure_batches(max_bytes=sum(line.size for _, line in lines))
    assert job.submit().is_right()


def test_a_full_queue_is_a_reason_to_wait(run, provider):
    provider.configure_batches(finishes=0, enqueued_tokens=1000, queue=10)
    for name in "responses", "messages":
        Job(run, ENGINES[name](), 8).submit()
    full = Job(run, ENGINES["responses"]()).rejection()
    assert (type(full), full.token_limit) == (QueueFull, 1000)
    assert type(Job(run, ENGINES["messages"]()).rejection()) is RateLimited


def test_a_file_that_fails_as_a_whole_is_left_to_live_calls(run, provider):
    provider.configure_batches(rejected_files=1)
    job = Job(run, ENGINES["responses"]())
    assert type(fault := job.rejection()) is Unbatchable
    assert "not supported by the Batch API" in str(fault)
    assert job.results() == []
    run(job.api.clean_up(job.token, job.id))
    assert provider.stats()["files"] == 0


@each_vendor
def test_lines_and_results_pass_through_in_flat_memory(run, provider, name):
    job = Job(run, ENGINES[name](), [Request("x" * 50_000)] * 400)  # 20 MB each way
    Job(run, ENGINES[name]()).submit().is_right()  # whatever is imported at first use

    async def count():
        return sum([len(job.api.reply(data).text) async for _, data in job.api.results(job.token, job.id)])

    tracemalloc.start()
    try:
        job.submit().wait()
        assert run(count()) == 400 * 50_002
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_only_the_two_vendors_own_apis_are_batched(provider, monkeypatch):
    class Wrapped(LLMEngine):
        async def complete(self, request, on_text=None):
            return await super().complete(request, on_text)

    assert why_not(LLMEngine("any", provider="anthropic", base_url=provider.url)) == ""
    assert why_not(LLMEngine("gpt-5", base_url="https://api.openai.com/v1")) == ""
    reasons = {
        "google": LLMEngine("gemini-2.5-flash"),
        "openrouter": LLMEngine("openai/gpt-5", provider="openrouter"),
        "azure": LLMEngine("gpt-5", provider="azure"),
        "bedrock": LLMEngine("claude-opus-5", provider="bedrock"),
        "not known to have": LLMEngine("gpt-5", base_url=provider.url),
        "by deepseek": LLMEngine("claude-opus-5", provider="anthropic", base_url="https://api.deepseek.com/anthropic"),
        "by azure": LLMEngine("gpt-5", provider="openai", base_url="https://ours.openai.azure.com/openai/v1"),
        "fallbacks": LLMEngine("claude-opus-5", extra_body={"fallbacks": [{"model": "claude-haiku-4-5"}]}),
        "Wrapped makes": Wrapped("gpt-5"),
        "ScriptedModel makes": ScriptedModel(["x"]),
    }
    for words, engine in reasons.items():
        assert words in why_not(engine)
        assert type(caught(batch_api, engine)) is Unbatchable
        assert batch_cost(engine, 100, 50) == engine.cost(100, 50)


@pytest.mark.parametrize(
    ("model", "tokens", "dollars"),
    [
        ("claude-haiku-4-5", Tokens(10_000, 1000, cache_read_tokens=10_000), 0.0005 + 0.0025),
        ("claude-haiku-4-5", Tokens(1000, 0, web_searches=1), 0.0005 + 0.01),
        ("claude-sonnet-4-5", Tokens(1_000_000, 0), 3),  # half the rate for long prompts
        ("gpt-4o-mini", Tokens(10_000, 0, cache_read_tokens=10_000), 0.00075),
        # The list has no batch rates for these two.
        ("claude-opus-4-1", Tokens(1000, 1000), 0.0075 + 0.0375),
        ("claude-opus-4-1", Tokens(2000, 0, cache_read_tokens=1000, web_searches=1), 0.0075 + 0.00075 + 0.01),
        ("o1-mini", Tokens(2000, 0, cache_read_tokens=1000), 0.00055 + 0.00055),
    ],
)
def test_the_batch_rate_is_not_just_half_of_the_total(model, tokens, dollars):
    listed = Listed(model, "anthropic" if "claude" in model else "openai")
    assert listed.in_batch().cost(tokens) == pytest.approx(dollars)


def test_an_estimate_needs_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert batch_cost(LLMEngine("gpt-5-mini", service_tier="priority"), 1000, 1000) == pytest.approx(0.001125)
    assert batch_cost(LLMEngine("gpt-unlisted", price=(2, 4)), 1000, 1000) == 0.003
    assert batch_cost(LLMEngine("gpt-unlisted"), 1000, 1000) is None
    assert type(caught(batch_api, LLMEngine("gpt-5-mini"))) is AccountFault


def test_the_stand_in_fits_the_sdks_own_methods_and_types(provider):
    message = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "x"}]}
    with openai.OpenAI(_strict_response_validation=True) as client:
        line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": message}
        file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
        [batch] = client.batches.list()
        assert client.files.content(batch.output_file_id).json()["response"]["status_code"] == 200
        assert client.files.delete(file.id).deleted
    with anthropic.Anthropic(_strict_response_validation=True) as client:
        client.messages.batches.create(requests=[{"custom_id": "a", "params": message}])
        [batch] = client.messages.batches.list()
        assert [each.result.message.content[0].text for each in client.messages.batches.results(batch.id)] == ["(x)"]
        assert client.messages.batches.delete(batch.id).id == batch.id
    assert provider.stats()["repeats"] == ["(x)"]
