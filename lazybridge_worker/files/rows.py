"""What every reader's rows have in common: JSON values, and a limit on their size."""

import math
from collections.abc import Iterable
from datetime import date, time
from typing import Any

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.columns import listed

Row = dict[str, Any]

MAX_ROW_BYTES = 16 * 1024 * 1024


class TimeText(str):
    """A date or a time in ISO's spelling, whose column can be given back in its own type."""


def check_size(text: str, place: str, number: int) -> None:
    # A character is at most four bytes, which spares nearly every row the encoding.
    if len(text) * 4 > MAX_ROW_BYTES and len(text.encode(errors="surrogatepass")) > MAX_ROW_BYTES:
        raise UsageError(f"{place} {number} is over the limit of {MAX_ROW_BYTES >> 20} MB a row. Shorten or split it.")


def check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise UsageError(f"two columns are called {listed([name])}. Rename one.")
        seen.add(name)


def json_value(value: Any) -> Any:
    """The JSON value nearest to a typed cell. Bytes and Pillow's images stay, since they may be attached."""
    match value:
        case None | str() | int() | bytes():
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case date() | time():
            return TimeText(value.isoformat())
        case bytearray() | memoryview():
            return bytes(value)
        case list() | tuple():
            return [json_value(item) for item in value]
        case dict():
            return {key: json_value(item) for key, item in value.items()}
        case _ if hasattr(value, "tolist"):  # numpy's arrays and scalars
            return json_value(value.tolist())
        case _ if hasattr(value, "getbands"):
            return value
        case _:
            return str(value)
