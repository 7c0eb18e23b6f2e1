"""approval(): nothing passes that a person has not approved, and a decision belongs to the draft that was shown."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, Field, field_validator

from lazybridge_worker import (
    Agent,
    DecisionRefused,
    Pipeline,
    Plan,
    PlanCompileError,
    Step,
    UsageError,
    approval,
    open_batch,
    step,
    when,
)
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
from tests.support.waiting import wait_until


def writer(name="write", **options):
    """Its draft says how many rejections it has been told of."""
    model = ScriptedModel(lambda request: f"{request.prompt} v{request.system.count('rejected it') + 1}")
    return Agent(model, name=name, **options)


def drafts(handle):
    handle.wait(30) if hasattr(handle, "wait") else handle.result(30)
    return list(handle.waiting())


def texts(handle):
    return [item.text for item in drafts(handle)]


def outputs(batch):
    batch.wait(30)
    return [(record["status"], record["output"]) for record in batch.records()]


class Refund(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def is_small(cls, amount):
        if amount > 100:
            raise ValueError("over the limit")
        return amount


WAYS = {
    "a stage": lambda write: Agent.chain(write, approval(), str.upper),
    "a judge": lambda write: Agent.chain(Agent.chain(write, verify=approval()), str.upper),
    "a judge of a function": lambda write: Agent.chain(write, Agent(str.strip, verify=approval()), str.upper),
    "a pipeline's step": lambda write: Pipeline(
        step("write", agent=write, prompt="{topic}"),
        step("score", agent=MockAgent("7")),
        step("check", agent=approval(), prompt="{write.output}"),
        step("send", fn=str.upper),
    ),
    "a plan's step": lambda write: Agent(Plan(Step(write), Step(approval()), Step(str.upper))),
    "an agent inside a function": lambda write: Agent.chain(
        lambda text: Agent.chain(write, approval())(text).text(), str.upper
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_draft_is_approved_corrected_or_written_again_with_the_note(way):
    write = writer()
    batch = WAYS[way](write).batch(["a", "b", "c"])
    first, second, third = drafts(batch)
    assert [(item.row, item.task, item.text) for item in (first, third)] == [(1, "a", "a v1"), (3, "c", "c v1")]
    status = batch.status()
    assert (status.only_waits_left, status.running, [(each.rows, each.for_person) for each in status.waits]) == (
        True,
        0,
        [(3, True)],
    )
    assert next(batch.results()).error.type == "AwaitingApproval"
    first.approve()
    second.approve("mine")
    third.reject("Too long.")
    (again,) = drafts(batch)
    assert (again.row, again.text) == (3, "c v2")
    assert "c v1" in write.engine.requests[-1].system and "Too long." in write.engine.requests[-1].system
    again.approve()
    assert outputs(batch) == [("done", "A V1"), ("done", "MINE"), ("done", "C V2")]
    assert (len(write.engine.requests), batch.status().waits) == (4, [])
    assert sum(stage.rejections for stage in batch.status().stages) == (way != "an agent inside a function")
    shown = [(call.decision, call.note, call.input) for call in batch.show(3).calls if call.decision]
    assert shown == [("rejected", "Too long.", "c v1"), ("approved", "", "c v2")]


def test_a_stage_sends_back_only_to_the_writer_and_a_judge_the_whole_chain():
    for as_judge, researched in (False, 1), (True, 2):
        research, write = writer("research"), writer()
        last, options = ((), {"verify": approval()}) if as_judge else ((approval(),), {})
        run = Agent.chain(research, write, *last, **options).submit("a")
        drafts(run)[0].reject("Again.")
        assert (texts(run), len(research.engine.requests)) == ([f"a v{researched} v2"], researched)


@pytest.mark.parametrize("as_judge", [False, True])
def test_the_last_rejection_drops_the_row_and_nothing_makes_up_for_it(as_judge):
    spare = MockAgent("unseen")
    agent = (
        writer(verify=approval(), max_verify=2, fallback=spare)
        if as_judge
        else Agent.chain(writer(), approval(rounds=2), fallback=spare)
    )
    batch = Agent.chain(agent, str.upper).batch(["a"])
    for note in "No.", "Still no.":
        drafts(batch)[0].reject(note)
    assert outputs(batch) == outputs(batch.resume()) == [("skipped", None)]
    assert (next(batch.results()).skip_reason, spare.calls) == ("A reviewer rejected it: Still no.", [])


def test_a_fallbacks_answer_needs_approving_too():
    run = MockAgent([ValueError("down")], verify=approval(), fallback=MockAgent("spare")).submit("a")
    assert texts(run) == ["spare"]


def test_an_earlier_approver_sees_what_a_later_one_had_rewritten():
    run = Agent.chain(writer(), approval("editor"), approval("lawyer")).submit("a")
    seen = []
    for rejects in False, True, True, False, False:
        (item,) = drafts(run)
        seen.append((item.stage, item.text))
        item.reject("No.") if rejects else item.approve()
    assert seen == [("editor", "a v1"), ("lawyer", "a v1"), ("editor", "a v2"), ("editor", "a v3"), ("lawyer", "a v3")]
    assert run.result(30).text() == "a v3"


def test_each_item_of_a_map_is_decided_alone():
    batch = Agent.chain(str.split, Agent.map(Agent.chain(writer(), approval(rounds=1), str.upper))).batch(["a b a"])
    items = sorted(drafts(batch), key=lambda item: item.text)
    assert ([item.text for item in items], batch.status().waits[0].rows) == (["a v1", "a v1", "b v1"], 1)
    items[2].reject("No.")
    items[0].approve()
    assert texts(batch) == ["a v1"]
    items[1].approve()
    assert outputs(batch) == [("done", '["A V1", "A V1"]')]


def test_a_tools_drafts_wait_together_and_the_loop_goes_on():
    model = ScriptedModel([(call_tool("write", task="a"), call_tool("write", task="b")), "sent"])
    run = Agent(model, tools=[writer().as_tool(verify=approval())]).submit("go")
    for item in drafts(run):
        item.approve(item.text.upper())
    assert run.result(30).text() == "sent"
    assert [result.text for result in model.requests[1].exchanges[0].results] == ["A V1", "B V1"]


def test_a_decided_branch_goes_on_while_another_is_still_at_work():
    sent, slow = MockAgent("sent"), threading.Event()
    run = Agent.parallel(Agent.chain(writer(), approval(), sent), lambda _: str(slow.wait(30))).submit("a")
    wait_until(lambda: list(run.waiting()))
    next(run.waiting()).approve()
    wait_until(lambda: sent.calls)
    slow.set()
    assert run.result(30).ok


@pytest.mark.parametrize("test", [lambda text: "risky v1" in text, when.payload(lambda text: "risky v1" in text)])
def test_when_picks_the_rows_and_a_rejected_one_stays_picked(test):
    batch = Agent.chain(writer(), approval(when=test)).batch(["plain", "risky"])
    assert outputs(batch) == [("done", "plain v1"), ("waiting", None)]
    drafts(batch)[0].reject("No.")
    assert texts(batch) == ["risky v2"]


def declared(_: str) -> Refund:
    return Refund(amount=5)


@pytest.mark.parametrize("maker", [MockAgent({"*": {"amount": 5}}, output=Refund), declared])
def test_a_typed_drafts_correction_is_validated(maker):
    batch = Agent.chain(maker, approval()).batch(["a"])
    (item,) = drafts(batch)
    for bad, why in ("seven", "must be JSON"), ('{"amount": "x"}', "amount: 'x' is not"), (" ", "empty"):
        with pytest.raises(UsageError, match=why):
            item.approve(bad)
    item.approve({"amount": 500})
    (item,) = drafts(batch)
    assert "over the limit" in item.problem
    item.approve(Refund(amount=7))
    assert next(batch.results()).payload == Refund(amount=7)
    assert next(batch.records())["output.amount"] == 7


def test_a_correction_meets_the_output_validator_and_a_maps_items_their_type():
    def is_short(text):
        assert len(text) < 9, "too long"

    run = writer(output_validator=is_short, verify=approval()).submit("a")
    drafts(run)[0].approve("far too long")
    assert "too long" in drafts(run)[0].problem
    run = Agent.chain(str.split, Agent.map(declared), approval()).submit("a b")
    drafts(run)[0].approve('[{"amount": 500}]')
    drafts(run)[0].approve('[{"amount": 9}]')
    assert run.result(30).payload == [Refund(amount=9)]


def test_of_two_people_at_once_one_decides(store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    batch = Agent.chain(writer(), approval(timeout=600)).batch(["a"], name="b")
    batch.wait(30)

    def decide(item, text):
        try:
            return item.approve(text) or item.approve(text) or text
        except DecisionRefused as refusal:
            assert "decided otherwise" in str(refusal)

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(decide, [next(open_batch("b").waiting()) for _ in range(4)], "wxyz"))
    assert outputs(batch) == [("done", winner)]


def test_decisions_that_race_with_workers_and_restarts_lose_no_row(store_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_STORE_URL", store_url)
    write = writer()
    flow = Agent.chain(str.split, Agent.map(Agent.chain(write, approval(), str.upper)))
    rows = [" ".join(f"{row}{item}" for item in "abc") for row in range(8)]
    batch, chance = flow.batch(rows, concurrency=3), random.Random(1)

    def decide_some():
        for item in batch.waiting():
            if chance.random() < 0.5:
                item.reject("No.") if item.text.endswith("b v1") else item.approve()
            elif chance.random() < 0.1:
                batch.resume()
        return batch.status().state == "finished"

    wait_until(decide_some)
    assert [result.payload for result in batch.results()] == [[f"{n}A V1", f"{n}B V2", f"{n}C V1"] for n in range(8)]
    assert (len(write.engine.requests), batch.status().waits) == (32, [])


def test_an_edit_keeps_the_waits_and_decisions_of_drafts_that_stay_the_same():
    before = Agent.chain(str.strip, approval()).batch(["a", "b", "c!", "d!", "gone"], name="b")
    approved, waiting, changed, changed_later, removed = drafts(before)
    approved.approve()
    changed.approve()

    def calm(text):
        return text.replace("!", ".")

    after = Agent.chain(calm, approval(timeout=600), str.upper).batch(["new", "a", "b", "c!", "d!"], name="b")
    assert [(item.row, item.text) for item in drafts(after)] == [(1, "new"), (3, "b"), (4, "c."), (5, "d.")]
    kept = drafts(after)[1]
    assert (kept.since, kept.expires_at, after.status().waits[0].rows) == (waiting.since, waiting.since + 600, 4)
    for stale in changed_later, removed:
        with pytest.raises(DecisionRefused, match="no longer waits"):
            stale.approve()
    waiting.approve()
    assert outputs(after)[1:4] == [("done", "A"), ("done", "B"), ("waiting", None)]


def test_a_timeout_fails_the_row_and_a_retry_asks_again():
    write = writer()
    (item,) = drafts(Agent.chain(write, approval(timeout=600)).batch(["a"], name="b"))
    batch = Agent.chain(write, approval(timeout=0.001)).resume("b")
    wait_until(lambda: batch.status().failed)  # a worker notices
    assert list(batch.waiting()) == []
    with pytest.raises(DecisionRefused, match="time ran out"):
        item.approve()
    assert next(batch.results()).error.type == "ApprovalTimeout"
    again = Agent.chain(write, approval()).resume(batch.name)
    assert (texts(again), len(write.engine.requests)) == (["a v1"], 1)


def test_a_decision_does_not_end_a_pause_that_was_asked_for():
    batch = Agent.chain(writer(), approval()).batch(["a", "b"])
    first, second = drafts(batch)
    batch.pause()
    first.approve()
    assert outputs(batch) == [("pending", None), ("waiting", None)]
    assert outputs(batch.resume()) == [("done", "a v1"), ("waiting", None)]
    batch.cancel()
    with pytest.raises(DecisionRefused, match="cancelled"):
        second.approve()


def test_the_async_forms():
    async def main():
        run = await writer(verify=approval()).asubmit("a")
        await run.aresult(30)
        async for item in run.awaiting():
            await item.areject("No.")
        await run.aresult(30)
        await (await anext(run.awaiting())).aapprove()
        return await run.aresult(30)

    assert asyncio.run(main()).text() == "a v2"


def test_a_direct_call_is_refused_before_any_spend_and_a_dry_run_assumes_approval():
    write = writer()
    for agent in Agent.chain(write, approval()), Agent(write.engine, tools=[write.as_tool(verify=approval())]):
        for call in agent, lambda task, agent=agent: agent.run_many([task]):
            with pytest.raises(UsageError, match=r"Use submit\(\) or batch\(\)"):
                call("a")
    assert (Agent.chain(write, approval(), writer("after")).dry_run(["a"]).calls, write.engine.requests) == (2, [])


def test_forgotten_brackets_are_refused_when_the_agent_is_built():
    for build in lambda: writer(verify=approval), lambda: Agent.chain(writer(), approval), lambda: Agent(approval):
        with pytest.raises(PlanCompileError, match=r"write approval\(\)"):
            build()


@pytest.mark.parametrize(
    ("maker", "field", "status"),
    [
        (declared, "amount", "done"),
        (declared, "amont", "waiting"),
        (lambda _: "Refund 5", "amount", "waiting"),
        (lambda _: '{"amount": 5}', "amount", "done"),
        (lambda _: '{"amount": 500}', "amount", "waiting"),
    ],
)
def test_a_draft_that_lacks_the_tested_field_is_shown(maker, field, status):
    batch = Agent.chain(maker, approval(when=when.field(field).greater_than(100))).batch(["a"])
    assert outputs(batch)[0][0] == status


def test_a_narrower_test_overrules_no_decision():
    def above(length):
        asking = approval(when=lambda text: len(text) > length, rounds=1)
        return Agent.chain(writer(), asking, str.upper).batch(["a", "b", "c"], name="b")

    first, second, _ = drafts(above(0))
    first.reject("Fraud.")
    second.approve("mine")
    assert outputs(batch := above(100)) == [("skipped", None), ("done", "MINE"), ("done", "C V1")]
    assert (batch.status().waits, texts(above(0))) == ([], ["c v1"])


def test_nor_one_that_is_made_while_the_test_is_running():
    def reject_meanwhile(text):
        shown[text].reject("Fraud.")
        return False

    def asking(test):
        return Agent.chain(writer(), approval(when=test, rounds=1)).batch(["a", "b", "c"], name="b", concurrency=1)

    shown = {item.text: item for item in drafts(asking(None))}
    assert outputs(asking(reject_meanwhile)) == [("skipped", None)] * 3


def test_a_verdict_or_an_empty_cell_is_no_correction():
    for maker, mistakes in (str, [False, float("nan"), 5]), (lambda _: {"a": 1}, [True, float("nan")]):
        (item,) = drafts(Agent.chain(maker, approval()).submit("a"))
        for mistake in mistakes:
            with pytest.raises(UsageError, match="is no correction"):
                item.approve(mistake)
        item.reject("No.")
        with pytest.raises(DecisionRefused):
            item.approve("")


class Payment(BaseModel):
    to: str = Field(pattern=r"^\p{L}+$")
    share: float = 0

    @field_validator("share")
    @classmethod
    def from_percent(cls, share):
        return share / 100


def test_only_what_the_person_wrote_or_saw_is_passed_on():
    payer = MockAgent({"*": {"to": "Zoë", "share": 50}}, output=Payment)
    run = Agent.chain(payer, approval()).submit("a")
    with pytest.raises(UsageError, match="no field 'shar'"):
        drafts(run)[0].approve('{"to": "Al", "shar": 1}')
    drafts(run)[0].approve('{"to": "4"}')
    assert "should match pattern" in drafts(run)[0].problem
    drafts(run)[0].approve('{"to": "Al", "share": 25}')
    (item,) = drafts(run)
    assert (item.text, "turned it into" in item.problem) == ('{"to":"Al","share":0.25}', True)
    item.approve()
    assert run.result(30).payload.share == 0.25


def test_a_correction_of_a_correction_meets_the_validator_too():
    def is_short(text):
        assert len(text) < 9, "too long"

    run = Agent.chain(writer(output_validator=is_short), approval("editor"), approval("lawyer")).submit("a")
    for correction in "short", "far too long":
        drafts(run)[0].approve(correction)
    assert "too long" in drafts(run)[0].problem


@pytest.mark.parametrize(
    ("prompt", "redrafted"), [("{tidy.output}", "A V2"), ("{write.output}: {score.output}", "a v2: 7")]
)
def test_a_rejection_goes_to_the_model_that_wrote_the_draft_and_not_to_one_that_came_later(prompt, redrafted):
    run = Pipeline(
        step("write", agent=writer(), prompt="{topic}"),
        step("score", agent=MockAgent("7")),
        step("tidy", fn=str.upper, prompt="{write.output}"),
        step("check", agent=approval(), prompt=prompt),
    ).submit("a")
    drafts(run)[0].reject("No.")
    assert texts(run) == [redrafted]


def test_each_of_several_approvals_has_its_own_rounds():
    run = Agent.chain(writer(), Agent.chain(approval("first", rounds=1), approval("second"))).submit("a")
    drafts(run)[0].reject("No.")
    assert run.result(30).skip_reason == "A reviewer rejected it: No."


def test_the_reviewer_sees_the_columns_that_later_steps_take():
    def send(text, email):
        return email

    (item,) = drafts(Agent.chain(writer(), approval(), send).batch([{"prompt": "a", "email": "al@example.org"}]))
    assert item.task == 'a\nemail: "al@example.org"'


def test_another_name_is_another_approver_and_the_old_name_has_its_decisions_still():
    def under(name):
        return Agent.chain(writer(), approval(name)).batch(["a", "b"], name="b")

    first, second = drafts(under("editor"))
    first.approve()
    assert texts(under("lawyer")) == ["a v1", "b v1"]
    assert texts(batch := under("editor")) == ["b v1"]
    second.approve()
    assert outputs(batch.resume()) == [("done", "a v1"), ("done", "b v1")]
