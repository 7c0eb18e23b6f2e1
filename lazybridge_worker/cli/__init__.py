"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import faulthandler
import gc
import sys

from dotenv import load_dotenv

from lazybridge_worker.errors import LazyBridgeError

STDERR = 2
YOUNG_OBJECTS = 200_000  # between collections. At Python's 700, a busy worker scans its calls again and again.


def set_up_process() -> None:
    """For our own commands alone: a program that imports the package keeps its own settings."""
    gc.set_threshold(YOUNG_OBJECTS)
    faulthandler.enable(STDERR)


def main() -> None:
    set_up_process()
    from lazybridge_worker.cli.commands import app
    from lazybridge_worker.cli.terminal import Exit, one_line, say

    load_dotenv(".env", encoding="utf-8-sig")
    try:
        app(prog_name="lazybridge-worker")
    except LazyBridgeError as error:
        say(f"Error: {one_line(str(error))}")
        sys.exit(Exit.BAD_USAGE)
    finally:
        gc.freeze()  # or the interpreter would go through every object once more on its way out
