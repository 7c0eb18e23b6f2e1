"""Prompt caching, judged by the stand-in's own bill."""

import time

import pytest

from lazybridge_worker import Agent, LLMEngine, Pipeline, Plan, Step, from_start, step
from lazybridge_worker.models import cache_terms
from lazybridge_worker.runtime import caching, prefixes
from tests.support.cached_prompts import CLAUDE, GPT, SHARED_TOKENS, bills, handbook, questions
from tests.support.media import image
from tests.support.waiting import wait_until

VENDORS = pytest.mark.parametrize("model", [CLAUDE, GPT])


@pytest.fixture
def provider(shared_standin, monkeypatch):
    shared_standin.configure(caching=True, latency=0.03)
    monkeypatch.setenv("OPENROUTER_BASE_URL", f"{shared_standin.url}/v1")
    monkeypatch.setenv("OPENROUTER_API_KEY", "k")
    monkeypatch.setattr(caching, "LINGER_SECONDS", 0.05)
    monkeypatch.setattr(caching, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(caching, "_serves_reads", set())
    return shared_standin


@pytest.fixture
def shared(key):
    """Another for each test, since the store remembers what is cached."""
    return handbook(key)


def outputs(composition, rows, **options):
    results = list(composition.batch(rows, progress=False, **options).results())
    assert [result.error for result in results] == [None] * len(rows)
    return [result.output for result in results]


def saving(provider):
    """In tokens at the full price."""
    stats = provider.stats()
    return 0.9 * stats["cache_read_tokens"] - 0.25 * stats["cache_write_tokens"]


def assert_written_once(provider, rows, unmarked=1):
    stats = provider.stats()
    assert (stats["cache_writes"], stats["refused"]) == (1, {})
    assert stats["cache_write_tokens"] == pytest.approx(SHARED_TOKENS, abs=20)
    assert stats["cache_read_tokens"] >= (rows - 1 - unmarked) * stats["cache_write_tokens"]


@pytest.mark.parametrize(
    ("model", "options"),
    [(CLAUDE, {}), (GPT, {}), (GPT, {"seed": 1}), (f"anthropic/{CLAUDE}", {"provider": "openrouter"})],
    ids=["messages", "responses", "chat", "OpenRouter"],
)
def test_a_shared_prompt_is_written_once_and_the_books_agree_with_the_bill(provider, shared, model, options):
    rows = questions(16)
    batch = Agent(LLMEngine(model, system=shared, **options)).batch(rows, progress=False)
    assert [result.output for result in batch.results()] == [f"{shared}({row})" for row in rows]
    assert_written_once(provider, len(rows))
    least, paid = bills(model, rows)[0], provider.stats()["dollars"]
    assert least <= paid + 1e-9 <= least + bills(model, rows[:1])[1]
    assert batch.status().cost_usd == pytest.approx(paid)


@pytest.mark.parametrize(("count", "concurrency"), [(1, 9), (2, 9), (3, 9), (4, 1), (5, 1)])
def test_a_few_rows_never_cost_more_than_with_no_caching(provider, shared, count, concurrency):
    rows, model = questions(count), CLAUDE
    outputs(Agent(LLMEngine(model, system=shared), cache=True), rows, concurrency=concurrency)
    assert provider.stats()["dollars"] <= bills(model, rows)[1] + 1e-9


@VENDORS
@pytest.mark.parametrize("case", ["short", "distinct", "off"])
def test_nothing_is_written_or_waited_for_where_nothing_would_be_read(provider, shared, model, case):
    system = {"short": handbook(tokens=300), "distinct": "Be brief.", "off": shared}[case]
    rows = [f"{number} {shared}" for number in range(8)] if case == "distinct" else questions(8)
    provider.hang()
    batch = Agent(LLMEngine(model, system=system), cache=case != "off").batch(rows, progress=False)
    wait_until(lambda: provider.stats()["in_flight"] == len(rows))
    provider.recover()
    batch.wait(30)
    assert provider.stats()["cache_writes"] == 0


@VENDORS
@pytest.mark.parametrize("where", ["template", "one line", "sources", "before the row's context", "conversation"])
def test_the_mark_comes_before_each_rows_own_text_and_changes_no_text(provider, shared, model, where):
    rows, line = questions(6), shared.replace("\n", " ")
    if where in ("template", "one line"):
        start = shared if where == "template" else line
        agent, expected = (
            Pipeline(step("s", agent=Agent(model), prompt=start + "{row}")),
            [f"({start}{row})" for row in rows],
        )
    elif where == "sources":
        agent, expected = Agent(model, sources=[shared]), [f"Context:\n{shared}({row})" for row in rows]
    elif where == "conversation":
        examples = [{"role": "user", "content": shared}, {"role": "assistant", "content": "I see."}]
        agent, expected = Agent(model), [f"({row})" for row in rows]
        rows = [{"messages": [*examples, {"role": "user", "content": row}]} for row in rows]
    else:
        agent = Agent(Plan(Step(Agent(LLMEngine(model, system=shared)), context=from_start)))
        expected = [f"{shared}\n\nContext:\n{row}({row})" for row in rows]
    assert outputs(agent, rows) == expected
    assert_written_once(provider, len(rows))


@VENDORS
def test_an_image_that_all_rows_show_first_is_cached(provider, shared, model, tmp_path):
    (tmp_path / "map.png").write_bytes(image(size=(1200, 1200)))
    rows = [{"map": str(tmp_path / "map.png"), "question": row} for row in questions(8)]
    outputs(Pipeline(step("s", agent=Agent(model), prompt="{map:file} {question}")), rows)
    assert (provider.stats()["cache_writes"], saving(provider) > 5 * 0.9 * 1500 - 400) == (1, True)


def test_each_group_of_rows_caches_its_own_document_after_the_prompt_that_all_share(provider, shared):
    rows = [handbook(name, 2000) + row for name in "ABC" for row in questions(8)]
    outputs(Agent(LLMEngine(CLAUDE, system=shared)), rows)
    assert provider.stats()["cache_write_tokens"] <= 2 * SHARED_TOKENS + 3 * 2010
    assert saving(provider) > 0.65 * len(rows) * (SHARED_TOKENS + 2000)


def test_rows_that_go_one_at_a_time_are_cached_once_a_few_have_shared_the_prompt(provider, shared):
    provider.configure(latency=0)
    outputs(Agent(LLMEngine(CLAUDE, system=shared)), questions(15), concurrency=1)
    assert_written_once(provider, 15, unmarked=3)


def test_an_entry_that_has_lapsed_is_written_again_by_one_call(provider, shared, monkeypatch):
    monkeypatch.setattr(cache_terms, "CLAUDE", cache_terms.CLAUDE._replace(seconds=0.6))
    provider.configure(cache_seconds=0.6)

    def pause_the_second_half(row: str):
        time.sleep(1.2 if int(row.split()[1][:-1]) >= 6 else 0)
        return row

    outputs(Agent.chain(pause_the_second_half, Agent(LLMEngine(CLAUDE, system=shared))), questions(12))
    assert (provider.stats()["cache_writes"], saving(provider) > 0) == (2, True)


def test_another_call_writes_when_the_first_is_refused(provider, shared):
    rows = [f"{row} [[400]]" for row in questions(4)] + questions(8)
    results = Agent(LLMEngine(CLAUDE, system=shared)).batch(rows, progress=False).results()
    assert [bool(result.error) for result in results] == [True] * 4 + [False] * 8
    assert (provider.stats()["cache_writes"], provider.stats()["cache_read_tokens"] >= 6 * SHARED_TOKENS) == (1, True)


def test_a_write_that_hangs_holds_the_others_up_only_for_a_while_and_they_do_not_all_write(
    provider, shared, monkeypatch
):
    monkeypatch.setattr(caching, "PATIENCE_SECONDS", 0.3)
    provider.hang()
    batch = Agent(LLMEngine(CLAUDE, system=shared)).batch(questions(12), progress=False)
    wait_until(lambda: provider.stats()["in_flight"] == 12)
    provider.recover()
    assert (batch.wait(30).done, provider.stats()["cache_writes"]) == (12, 2)


def test_a_server_that_serves_no_reads_is_paid_for_only_a_few_writes(provider, shared):
    provider.configure(cache_seconds=0, latency=0.01)
    outputs(Agent(LLMEngine(CLAUDE, system=shared)), questions(20))
    assert provider.stats()["cache_writes"] == 1 + prefixes.MOST_MISSES


def test_rows_that_stop_sharing_after_the_fourth_cost_one_write(provider, shared):
    provider.configure(latency=0)
    rows = [f"{name} {shared}{row}" for name in "ABC" for row in questions(4)]
    outputs(Agent(CLAUDE), rows, concurrency=1)
    assert provider.stats()["cache_writes"] == 1


def look_up(query: str) -> str:
    """Find it."""
    return query


@pytest.mark.parametrize(("model", "options"), [(CLAUDE, {}), (GPT, {}), (GPT, {"seed": 1})])
def test_a_tool_loop_caches_the_turns_that_are_usually_followed_by_another(provider, model, options, monkeypatch):
    provider.configure(latency=0)
    monkeypatch.setattr(prefixes, "STEADY_TURNS", 3)
    rows = [f"{number} {handbook(tokens=1500)} [[tools:2]]" for number in range(8)]
    batch = Agent(LLMEngine(model, **options), tools=[look_up]).batch(rows, progress=False, concurrency=2)
    assert batch.wait(30).done == len(rows)
    stats = provider.stats()
    assert 6 <= stats["cache_writes"] <= 10  # never the last turn
    assert (stats["cache_read_tokens"] > stats["cache_write_tokens"], stats["refused"]) == (True, {})
    assert batch.status().cost_usd == pytest.approx(stats["dollars"])


def test_tool_loops_that_stop_going_on_leave_only_a_few_writes_unread(provider):
    provider.configure(latency=0.1)
    rows = [f"{number} {handbook(tokens=1500)} {'[[tools:1]]' * (number < 20)}" for number in range(40)]
    outputs(Agent(CLAUDE, tools=[look_up]), rows, concurrency=20)
    assert saving(provider) >= -prefixes.MOST_MISSES * 0.25 * 1600


def test_a_tool_loop_that_ends_at_once_writes_nothing(provider):
    provider.configure(latency=0)
    rows = [f"{number} {handbook(tokens=1500)}" for number in range(15)]
    outputs(Agent(CLAUDE, tools=[look_up], cache=True), rows, concurrency=2)
    assert provider.stats()["cache_writes"] == 0


@VENDORS
@pytest.mark.parametrize("cache", [None, True, False])
def test_a_lone_call_writes_nothing(provider, shared, run, model, cache):
    assert run(Agent(LLMEngine(model, system=shared), cache=cache), "q").ok
    assert provider.stats()["cache_writes"] == 0


@VENDORS
def test_run_many_caches_as_a_batch_does(provider, shared, model):
    assert all(result.ok for result in Agent(LLMEngine(model, system=shared)).run_many(questions(8)))
    assert_written_once(provider, 8)


@VENDORS
def test_always_marks_lone_calls_and_their_tool_loops(provider, shared, run, model):
    agent = Agent(LLMEngine(model, system=shared), tools=[look_up], cache="always")
    assert all(run(agent, f"{row} [[tools:1]]").ok for row in questions(2))
    assert provider.stats()["cache_read_tokens"] >= 3 * SHARED_TOKENS


def test_given_prices_count_reads_and_writes_at_the_usual_shares(provider, shared):
    batch = Agent(LLMEngine(CLAUDE, system=shared, price=(2, 10))).batch(questions(5), progress=False)
    assert batch.wait(30).cost_usd == pytest.approx(provider.stats()["dollars"])


def test_a_requests_own_marks_are_left_alone_and_an_hours_write_is_booked_as_one(provider, shared):
    system = [{"type": "text", "text": shared, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    params = [{"system": system, "messages": [{"role": "user", "content": shared + row}]} for row in questions(4)]
    rows = [{"custom_id": str(number), "params": each} for number, each in enumerate(params)]
    assert Agent(CLAUDE).batch(rows, progress=False).wait(30).cost_usd == pytest.approx(provider.stats()["dollars"])
    assert [str(body).count("cache_control") for body in provider.requests()] == [1] * 4
