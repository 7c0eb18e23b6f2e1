"""Telling the user's own code from libraries', to say where an exception came from."""

import os
import sysconfig
import traceback
from functools import cache
from pathlib import Path

LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))


@cache
def is_library(path: str) -> bool:
    return path.startswith("<") or any(map(Path(path).is_relative_to, LIBRARIES))


def users_line_of(error: BaseException) -> str:
    """The last line of the user's own code that led to it, if any did."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next(
        (f"{os.path.basename(path)}, line {line}" for path, line in reversed(frames) if not is_library(path)), ""
    )
