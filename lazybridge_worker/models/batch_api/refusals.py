"""What it means when a provider does not take a batch."""

import re

from lazybridge_worker.errors import AccountFault, PassingFault, StageError
from lazybridge_worker.models import faults
from lazybridge_worker.models.batch_api.values import MayExist, TooLarge, Unbatchable
from lazybridge_worker.models.batch_api.wire import Refused

TOO_LARGE = re.compile(r"(?i)too[ _](large|many|long)|exceeds? the (maximum|limit)|at most \d|(size|request)_limit")
NO_SUCH_PATH = (404, 405, 501)


def rejection(refused: Refused, server: str) -> StageError:
    """What is not known to pass, or to be the account's, is left to live calls, which will show what is wrong."""
    status, fault = refused.status, refused.fault
    if status == 413 or (status == 400 and TOO_LARGE.search(str(fault))):
        return TooLarge(str(fault))
    if status in NO_SUCH_PATH:
        return Unbatchable(f"{server} has no batch API: it answered {status}.")
    if isinstance(fault, PassingFault) or stops_live_calls_too(fault):
        return fault
    return Unbatchable(f"The batch was refused. {fault}")


def made_no_batch(refused: Refused) -> bool:
    return refused.status in NO_SUCH_PATH or (400 <= refused.status < 500 and refused.status not in (408, 409))


def stops_live_calls_too(fault: StageError) -> bool:
    return isinstance(fault, AccountFault) and fault.kind in (faults.BAD_KEY.kind, faults.NO_CREDIT.kind)


def in_doubt(fault: StageError) -> MayExist:
    return MayExist(fault.kind, f"It is not known whether the provider accepted the batch. {fault}")
