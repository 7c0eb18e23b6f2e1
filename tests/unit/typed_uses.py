"""Read by mypy, and never run. Each ignore marks a mistake that it must find: in strict mode, an unused one fails."""

from typing import Any, Literal, assert_type

from pydantic import BaseModel

from lazybridge_worker import (
    Agent,
    AgentTeam,
    Batch,
    Envelope,
    LLMEngine,
    Memory,
    Pipeline,
    Plan,
    Run,
    RunFailed,
    Step,
    TeamAgent,
    compose,
    from_step,
    open_batch,
    step,
)
from lazybridge_worker.testing import MockAgent


class Label(BaseModel):
    kind: str


def shout(text: str) -> str:
    return text.upper()


engine = LLMEngine("gpt-5", temperature=0)
plain, typed = Agent(llm=engine, prompt="Be brief."), Agent(engine, output=Label)
member = TeamAgent("writer", "Writes", plain)


async def good(failed: RunFailed) -> None:
    assert_type(typed("x").payload, Label)
    assert_type((await typed.run("x")).payload, Label)
    assert_type(typed.run_many(["x"])[0].payload, Label)
    assert_type(Agent(engine, output=list[Label])("x").payload, list[Label])
    assert_type(Agent(engine, output=Label | None)("x").payload, Label | None)
    assert_type(Agent(engine, output=Literal["a", "b"])("x").payload, Literal["a", "b"])
    assert_type(Agent.chain(plain, shout, engine, output=Label, timeout=5)("x").payload, Label)
    assert_type(Agent.with_builtins("gpt-5", output=Label)("x").payload, Label)
    assert_type(MockAgent("{}", output=Label, name="mock")("x").payload, Label)
    assert_type(plain("x").payload, Any)
    assert_type(Envelope(payload=Label(kind="a")), Envelope[Label])
    assert_type(failed.envelope, Envelope)
    assert_type(plain.submit("x"), Run)
    assert_type(await plain.abatch(["x"], name="first", max_cost=None), Batch)
    assert_type(open_batch("first").resume(max_cost=1), Batch)
    Agent.parallel(plain, typed, step_timeout=1.5)
    Plan(Step(member), Step(shout, task=from_step("writer"), routes={"writer": lambda result: result.ok}))
    Pipeline.sequential(step("a", agent=member, prompt="{topic}"), step("b", fn=shout), name="both")
    AgentTeam(coordinator="gpt-5", agents=[member])
    compose(plain, typed, when=lambda result: result.ok).then(shout)


async def bad(batch: Batch) -> None:
    from lazybridge_worker import Agnet  # type: ignore[attr-defined]  # noqa: F401

    Agent(engine, verfy=3)  # type: ignore[call-arg]
    Agent(engine, verify=3)  # type: ignore[arg-type]
    Agent.chain(1)  # type: ignore[arg-type]
    Agent.chain(plain, timeout="soon")  # type: ignore[arg-type]
    Agent.chain(plain, tools=[shout])  # type: ignore[call-arg]
    Agent.parallel(plain, verify=shout)  # type: ignore[call-arg]
    Agent.with_builtins("gpt-5", nme="a")  # type: ignore[call-arg]
    MockAgent("a", max_verify="2")  # type: ignore[arg-type]
    Pipeline.sequential(nme="a")  # type: ignore[call-arg]
    Plan(plain)  # type: ignore[arg-type]
    Step(plain, task=3)  # type: ignore[arg-type]
    Memory(max_turns="3")  # type: ignore[arg-type]
    batch.resume(max_cots=1)  # type: ignore[call-arg]
    plain.resume("first", concurrency="many")  # type: ignore[arg-type]
    await plain.abatch(["x"], nme="first")  # type: ignore[call-arg]
    print(typed("x").payload.knd)  # type: ignore[attr-defined]
