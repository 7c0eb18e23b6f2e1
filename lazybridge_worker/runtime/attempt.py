"""The stage runner: one try at one call, the same for a direct call and in a worker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from lazybridge_worker.errors import (
    AccountFault,
    PassingFault,
    PlanPaused,
    RateLimited,
    Refusal,
    Skip,
    StageError,
    StoreUnavailable,
)
from lazybridge_worker.flow.values import FREE, Failure, Outcome, Prompt, Usage
from lazybridge_worker.runtime.faults import Circumstances, Fail, Tries
from lazybridge_worker.runtime.loop import await_on_shared_loop
from lazybridge_worker.runtime.rate_limiter import PlaceInLine, RateLimiter
from lazybridge_worker.runtime.stage_context import StageContext, current_stage
from lazybridge_worker.runtime.stages import ExecutableStage, ModelCall
from lazybridge_worker.settings import redact
from lazybridge_worker.tracking.ownership import users_line_of, users_traceback_of

LONGEST_ERROR = 4000  # characters. It is stored for each row that fails.

WaitForPermit = Callable[[asyncio.Future[None]], Awaitable[None]]


async def simply(permit: asyncio.Future[None]) -> None:
    await permit


async def attempt(
    stage: ExecutableStage,
    prompt: Prompt,
    context: StageContext,
    seconds_left: float | None,
    limiters: Sequence[RateLimiter],
    wait: WaitForPermit = simply,
) -> Outcome:
    """Raises PlanPaused, and PassingFault and Refusal for the fault policy. The model's own limiter comes first."""
    if context.inner:
        return await context.inner.around(_perform(stage, prompt, context, seconds_left))
    if not (limiters and isinstance(stage, ModelCall)):
        return await _perform(stage, prompt, context, seconds_left)
    if context.cache:
        call = partial(_within_limits, stage, prompt, context, seconds_left, limiters, wait)
        return await await_on_shared_loop(context.cache.around(call, limiters, wait))
    return await _within_limits(stage, prompt, context, seconds_left, limiters, wait)


async def _within_limits(
    stage: ModelCall,
    prompt: Prompt,
    context: StageContext,
    seconds_left: float | None,
    limiters: Sequence[RateLimiter],
    wait: WaitForPermit,
) -> Outcome:
    model, turns = limiters[0], [PlaceInLine(context.key) for _ in limiters]
    usage: Usage | None = FREE  # None where it is not known
    try:
        for limiter, turn in zip(limiters, turns, strict=True):
            if not limiter.is_open():
                turn.tokens = stage.input_tokens(prompt) + int(limiter.output_tokens) if limiter.tpm else 0
                await await_on_shared_loop(_take_turn(limiter, turn, wait))
        model.send(turns[0])
        usage = None
        outcome = await _perform(stage, prompt, context, seconds_left)
        usage = _counted(outcome)
        return outcome
    except (PassingFault, Refusal) as fault:
        if isinstance(fault, RateLimited):
            model.refuse(turns[0])
        usage = fault.usage or (None if isinstance(fault, PassingFault) and fault.may_be_billed else FREE)
        raise
    finally:
        for limiter, turn in zip(limiters, turns, strict=True):
            limiter.end(turn, usage)


async def _take_turn(limiter: RateLimiter, turn: PlaceInLine, wait: WaitForPermit) -> None:
    permit: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    limiter.join(turn, permit)
    await wait(permit)


def _counted(outcome: Outcome) -> Usage | None:
    """What the server counts against a limit. A request that it turned down counts for nothing."""
    if outcome.usage.input_tokens:
        return outcome.usage
    was_turned_down = outcome.error and outcome.error.type != "TimeoutError" and not outcome.usage.calls
    return FREE if was_turned_down else None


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
    except Skip as skip:
        outcome = Outcome.skipped(redact(str(skip)) or "No reason was given.")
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
    if decision.despite_wording:
        hint = "Other rows were answered, so the cause may lie in this row's request."
        failure = failure._replace(message=f"{failure.message.removesuffix('.')}. {hint}")
    return Outcome(error=failure, seconds=round(seconds, 4), key=key)


def after_tries(outcome: Outcome, tries: Tries) -> Outcome:
    """A timeout is the outage's doing if faults used its time up."""
    if tries.faults and outcome.error and outcome.error.type == "TimeoutError":
        outcome.error = outcome.error._replace(outage=True)
    return outcome
