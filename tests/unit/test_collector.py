"""A pause of the garbage collector always ends."""

import gc
import subprocess
import sys

import pytest

from lazybridge_worker import collector

FORKING = """
import gc, os
from lazybridge_worker import collector

with collector.paused():
    if not os.fork():
        os._exit(0 if gc.isenabled() else 1)
assert os.wait()[1] == 0
"""


def test_a_pause_ends_with_an_error():
    with pytest.raises(KeyError), collector.paused():
        raise KeyError
    assert gc.isenabled()


def test_pauses_that_overlap_end_with_the_first():
    first, second = collector.paused(), collector.paused()
    first.__enter__()
    with second:
        assert not gc.isenabled()
        first.__exit__(None, None, None)
        assert gc.isenabled()
    assert gc.isenabled()


def test_a_child_forked_in_a_pause_collects():
    subprocess.run([sys.executable, "-c", FORKING], check=True)
