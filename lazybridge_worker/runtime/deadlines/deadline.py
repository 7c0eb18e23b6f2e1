"""Reading `by=`, and what a batch stores of it."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from typing import Any

from lazybridge_worker.codec import from_fields, loads
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.display import shown_time
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import as_json

By = str | datetime | time | timedelta
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
LONGEST_SECONDS = 3650 * 86400
FORMS = "Give a length of time, such as 90m, 12h or 3d; a time of day, such as 08:00; or both, as in 2031-05-04 08:00."
_LENGTH = re.compile(r"(\d{1,12}(?:\.\d{1,12})?) ?([smhdw]) ?", re.ASCII)
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?", re.ASCII)
_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d", re.ASCII)


@dataclass
class BatchDeadline:
    """Times are the store's. One that has been lifted is kept, at time 0, for the lines that it leaves."""

    at: float = 0
    asked: str = ""  # as it was spelled at the start, so that the same command again is known
    set_at: float = 0
    live_from: float = 0  # when the provider's batches must be given up, for live calls to finish in time
    call_seconds: float | None = None  # how long its live calls have taken
    is_set_aside: bool = False  # by a run of only some rows, which has none: its new calls are live
    takes_from: list[int] = field(default_factory=list)  # other batches' submissions, whose answers they have left

    @staticmethod
    def of(batch: BatchRow) -> "BatchDeadline":
        return from_fields(BatchDeadline, loads(batch.deadline or "{}"))

    def pack(self) -> str:
        return as_json(vars(self))


def seconds_in(text: str) -> float | None:
    """For a length of time such as 12h or 1h30m."""
    if not text or _LENGTH.sub("", text):
        return None
    return sum(float(count) * UNIT_SECONDS[unit] for count, unit in _LENGTH.findall(text))


def spelling_of(by: By) -> str:
    return by.strip().lower() if isinstance(by, str) else str(by)


def moment_of(by: Any, now: float) -> float:
    """It may be in the past. A time with no zone is this machine's local time."""
    moment = None
    with suppress(ValueError, OverflowError, OSError):
        moment = _read(by.strip(), now) if isinstance(by, str) else _given(by, now)
    if moment is None:
        raise UsageError(f"--by (by= in Python) is {by!r:.80}. {FORMS}")
    if moment > now + LONGEST_SECONDS:
        raise UsageError(f"--by (by= in Python) is {by!r:.80}, which is more than ten years away. {FORMS}")
    return moment


def future_moment_of(by: By, now: float) -> float:
    if (moment := moment_of(by, now)) <= now:
        raise UsageError(f"--by (by= in Python) is '{by}', which leaves no time: it is now {shown_time(now)}. {FORMS}")
    return moment


def _given(by: Any, now: float) -> float | None:
    if isinstance(by, timedelta):
        return now + by.total_seconds()
    if isinstance(by, time):
        return _next(by, now)
    return by.timestamp() if isinstance(by, datetime) else None


def _read(text: str, now: float) -> float | None:
    if "M" not in text and (seconds := seconds_in(text.lower())) is not None:  # 1M may be meant as a month
        return now + seconds
    if match := _TIME_OF_DAY.fullmatch(text):
        hour, minute, second = map(int, match.groups("0"))
        return _next(time(hour, minute, second), now)
    return datetime.fromisoformat(text).timestamp() if _DATE_AND_TIME.match(text) else None


def _next(of_day: time, now: float) -> float:
    today = datetime.combine(datetime.fromtimestamp(now, of_day.tzinfo).date(), of_day)
    return today.timestamp() if today.timestamp() > now else (today + timedelta(days=1)).timestamp()
