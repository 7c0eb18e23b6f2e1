"""The standard streams, signals and exit statuses."""

import json
import logging
import os
import signal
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
    INTERRUPTED = 130


def one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines())


def say(text: str) -> None:
    print(printable(redact(text)), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def reserve_stdout() -> TextIO:
    """The real standard output, for results. From now on, whatever else is printed goes to standard error."""
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def interrupt_on_signals() -> None:
    """Ctrl-C and SIGTERM both raise KeyboardInterrupt, even where a shell started this with the first ignored."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)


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
