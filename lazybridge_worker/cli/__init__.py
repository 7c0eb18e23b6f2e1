"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys

from dotenv import load_dotenv

from lazybridge_worker.errors import LazyBridgeError
from lazybridge_worker.runtime.loop import collect_less_often


def main() -> None:
    collect_less_often()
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
