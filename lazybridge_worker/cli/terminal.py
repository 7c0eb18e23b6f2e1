"""The standard streams and exit statuses."""

import io
import json
import logging
import os
import sys
from enum import IntEnum
from typing import Any, TextIO

from lazybridge_worker.flow.display import printable
from lazybridge_worker.settings import redact, redactor


class Exit(IntEnum):
    DONE = 0
    SOME_FAILED = 1
    BAD_USAGE = 2
    PAUSED = 3
    WAITING = 4
    INTERRUPTED = 130


def one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines())


def say(text: str) -> None:
    print(printable(redact(text)), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def forgiving(descriptor: int) -> TextIO:
    """A stream for messages. It drops them once the terminal or the pipe's reader is gone, so that work goes on."""
    raw = _Forgiving(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, "backslashreplace", line_buffering=True)


def reserve_stdout() -> TextIO:
    """The real standard output, for results. From now on, whatever else is printed goes to standard error."""
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr = forgiving(2)
    return reserved


def start_logging(level: str) -> None:
    """Call it once the pipelines are loaded, since they may bring keys of their own."""
    hide = redactor()

    class Redacting(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(hide(super().format(record)))

    handler = logging.StreamHandler()
    handler.setFormatter(Redacting("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelName(level)), force=True)
    logging.getLogger("lazybridge_worker").setLevel(level)
    causes, plainly = logging.getLogger("lazybridge_worker.reruns"), logging.StreamHandler()
    plainly.setFormatter(Redacting("%(message)s"))
    causes.handlers, causes.propagate = [plainly], False
