"""The durable core through random histories, on a virtual clock. `tests/support/invariants.py` says what must hold."""

import shutil
from collections import Counter

import pytest

from lazybridge_worker.runtime import budget, recovery, waiting
from lazybridge_worker.runtime.changes import Changes
from lazybridge_worker.runtime.group_commit import GroupCommit
from lazybridge_worker.store import waits
from lazybridge_worker.store.database import Database
from tests.support.simulation import simulate

HISTORIES = 12
MISHAPS = {"message lost", "message repeated", "message late", "reply lost", "rollback", "kill", "cut_off", "weather"}
COMMANDS = {"pause", "cancel", "restart", "edit", "edit_rows", "hand_over", "replace"}


def nothing(*_):
    return None


BUGS = {
    "a counter has drifted": (waiting, "begin", lambda changes, added: waits.add(changes.tx, added)),
    "a row is stuck": (Changes, "take_over", Changes.close),
    "the batch is stuck": (recovery, "is_missing", nothing),
    "a reply is in the bill twice": (GroupCommit, "_commit_late", GroupCommit._keep_for_its_cost),
    "a reply is missing from the bill": (GroupCommit, "_keep_for_its_cost", nothing),
    "overshot": (budget, "reserve", lambda *_: 0.0),
}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    Database(str(folder / "blank.db")).close()

    def history(seed):
        # A folder each: a killed worker's connection can keep a store's log, which a copy over it would inherit.
        store = shutil.copy(folder / "blank.db", tmp_path_factory.mktemp("history"))
        try:
            return simulate(seed, store)
        except Exception as error:
            error.add_note(f"in history {seed}")
            raise

    return history


def test_no_history_breaks_an_invariant_or_changes_a_result(history):
    seen = sum(map(history, range(HISTORIES)), Counter())
    assert seen.keys() >= {*MISHAPS, *COMMANDS}


@pytest.mark.parametrize("complaint", BUGS)
def test_the_histories_catch_a_bug(history, monkeypatch, complaint):
    monkeypatch.setattr(*BUGS[complaint])
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(100):
            history(seed)
