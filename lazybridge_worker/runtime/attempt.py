"""The stage runner: one try at one call, the same for a direct call and in a worker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from lazybridge_worker.errors import (
    AccountFault,
    PassingFault,
    PlanPaused,
    RateLimited,
    Refusal,
    StageError,
    StoreUnavailable,
)
from lazybridge_worker.flow.values import Failure, Outcome, Prompt
from lazybridge_worker.runtime.faults import Circumstances, Fail, Tries
from lazybridge_worker.runtime.loop import await_on_shared_loop, on_shared_loop, shared_loop
from lazybridge_worker.runtime.pacing import Gate
from lazybridge_worker.runtime.stage_context import StageContext, current_stage
from lazybridge_worker.runtime.stages import ExecutableStage, ModelCall
from lazybridge_worker.settings import redact
from lazybridge_worker.tracking.ownership import users_line_of, users_traceback_of

LONGEST_ERROR = 4000  # characters. It is stored for each row that fails.

Wait = Callable[[asyncio.Future[None]], Awaitable[None]]


async def simply(permit: asyncio.Future[None]) -> None:
    await permit


async def attempt(
    stage: ExecutableStage,
    prompt: Prompt,
    context: StageContext,
    seconds_left: float | None,
    gates: Sequence[Gate],
    wait: Wait = simply,
) -> Outcome:
    """Raises PlanPaused, and PassingFault and Refusal for the fault policy. The model's own gate comes last."""
    if context.inner:
        return await context.inner.around(_perform(stage, prompt, context, seconds_left))
    estimate = 0
    for gate in gates:
        if isinstance(stage, ModelCall) and not gate.is_open():
            estimate = estimate or stage.input_tokens(prompt) + int(gate.output_tokens)
            await await_on_shared_loop(_take_turn(gate, estimate, wait))
    try:
        outcome = await _perform(stage, prompt, context, seconds_left)
    except RateLimited as fault:
        if gates and on_shared_loop():
            gates[-1].refused(fault, estimate)
        elif gates:
            shared_loop().call_soon_threadsafe(gates[-1].refused, fault, estimate)
        raise
    for gate in gates:
        gate.settle(estimate, outcome.usage.input_tokens, outcome.usage.output_tokens)
    return outcome


async def _take_turn(gate: Gate, tokens: int, wait: Wait) -> None:
    await wait(gate.join(tokens))


async def _perform(
    stage: ExecutableStage, prompt: Prompt, context: StageContext, seconds_left: float | None
) -> Outcome:
    context.began, token = monotonic(), current_stage.set(context)
    try:
        if seconds_left is None:
            outcome = await stage.perform(prompt, context)
        else:
            outcome = await _within(seconds_left, stage, prompt, context)
    except (PassingFault, Refusal, PlanPaused, GeneratorExit):
        raise
    except StoreUnavailable as error:
        raise PassingFault("StoreUnavailable", str(error)) from error
    except BaseException as error:  # SystemExit and CancelledError too: from a user's function they fail one row
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        outcome = Outcome(error=failure_from(error), traceback=_shortened(redact(users_traceback_of(error))))
        if isinstance(error, StageError) and error.usage:
            outcome.usage = error.usage
    finally:
        with suppress(ValueError):  # a coroutine that is collected is closed in another context
            current_stage.reset(token)
    if outcome.error:
        outcome.error = outcome.error._replace(message=_shortened(outcome.error.message))
    outcome.seconds, outcome.key = round(monotonic() - context.began, 4), context.key
    return outcome


async def _within(seconds: float, stage: ExecutableStage, prompt: Prompt, context: StageContext) -> Outcome:
    limit = context.limit = asyncio.timeout(seconds)
    try:
        if seconds > 0:
            async with limit:
                return await stage.perform(prompt, context)
    except TimeoutError:
        if not limit.expired():
            raise
    raise out_of_time(seconds)


def out_of_time(seconds: float) -> StageError:
    return StageError("TimeoutError", f"No result in the {max(seconds, 0):.3g} s that its timeout left.")


def failure_from(error: BaseException) -> Failure:
    kind = error.kind if isinstance(error, StageError) else type(error).__name__
    retryable = isinstance(error, PassingFault) or kind == "TimeoutError"
    outage = isinstance(error, PassingFault | AccountFault | StoreUnavailable)
    return Failure(kind, _shortened(redact(str(error) or kind)), retryable, where=users_line_of(error), outage=outage)


def _shortened(message: str) -> str:
    """Its start and its end, where the cause usually is."""
    if len(message) <= LONGEST_ERROR:
        return message
    gap = f" [... cut from {len(message):,} characters ...] "
    kept = (LONGEST_ERROR - len(gap)) // 2
    return f"{message[:kept]}{gap}{message[-kept:]}"


def circumstances(stage: ExecutableStage, can_wait: bool, seconds_left: float | None) -> Circumstances:
    if engine := stage.engine:
        return Circumstances(can_wait, seconds_left, engine.max_retries, engine.retry_delay, engine.model)
    return Circumstances(can_wait, seconds_left)


def given_up(fault: StageError, decision: Fail, key: str, seconds: float) -> Outcome:
    failure = failure_from(fault)
    if decision.timed_out:
        failure = failure._replace(type="TimeoutError", message=f"Its timeout left no time for another try. {failure}")
    return Outcome(error=failure, seconds=round(seconds, 4), key=key)


def after_tries(outcome: Outcome, tries: Tries) -> Outcome:
    """A timeout is the outage's doing if faults used its time up."""
    if tries.faults and outcome.error and outcome.error.type == "TimeoutError":
        outcome.error = outcome.error._replace(outage=True)
    return outcome
