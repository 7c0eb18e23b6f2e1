"""JSON values as the cells of a table."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

_NOT_IN_UTF8 = re.compile("[\ud800-\udfff]")


def cell_text(value: Any, unwritable: re.Pattern[str] = _NOT_IN_UTF8) -> str:
    """Text as it is and other values as JSON, with a visible escape for each character that the format cannot hold."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return unwritable.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


@contextmanager
def surveyed(rows: Iterable[list[Any]], note: Callable[[int, Any], None]) -> Iterator[Iterator[list[Any]]]:
    """Show `note` every cell and its position, then give the rows back: for a header that depends on all of them."""
    with TemporaryFile("w+", encoding="ascii") as spool:
        for row in rows:
            for position, value in enumerate(row):
                note(position, value)
            spool.write(json.dumps(row) + "\n")
        spool.seek(0)
        yield map(json.loads, spool)
