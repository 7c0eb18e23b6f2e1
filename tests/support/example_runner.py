"""Runs the program in argv[1], and writes to argv[2] each way in which its work did not end well.

A failure comes back in an Envelope or stays in the store, and raises nothing. So the exit status alone proves little.
"""

import gc
import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path

from lazybridge_worker import Envelope, Run, UsageError, list_batches
from lazybridge_worker.cli import YOUNG_OBJECTS


def instances_of(watched):
    """A list that grows with each one made from now on."""
    made = []

    def make(cls, *_, **__):
        made.append(object.__new__(cls))
        return made[-1]

    watched.__new__ = make
    return made


def troubles(envelopes, runs):
    """Pairs of an error's type or an unfinished state, and the details."""
    yield from ((envelope.error.type, str(envelope.error)) for envelope in envelopes if envelope.error)
    statuses = list_batches() if Path(".lazybridge").exists() else []
    for run in runs:
        with suppress(UsageError):  # the program deleted it
            statuses.append(run.status())
    for status in statuses:
        yield from ((group.type, f"{status.name}, row {group.first_row}: {group.message}") for group in status.errors)
        if status.state != "finished":
            yield status.state, f"{status.name} is {status.state}. {status.reason}"


if __name__ == "__main__":
    gc.set_threshold(YOUNG_OBJECTS)
    program, report = map(Path, sys.argv[1:])
    sys.argv, sys.path[0] = [str(program)], str(program.parent)
    envelopes, runs = instances_of(Envelope), instances_of(Run)
    runpy.run_path(str(program), run_name="__main__")
    report.write_text(json.dumps(dict(troubles(envelopes, runs))))
    gc.freeze()  # or ending would take a third of the time
