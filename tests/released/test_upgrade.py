"""A store that the release wrote opens, exports the same, and is finished with nothing paid for again.

The stored keys were made on Python 3.11. Functions' fingerprints come from their source, so they match on any version.
"""

import importlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from lazybridge_worker import list_batches, open_batch
from tests.released import pipelines
from tests.released.cases import CASES, cases, lay_out_project
from tests.released.provider import Provider
from tests.released.reading import FOLDER, STORES, exported, results, standing
from tests.support.cli import column

pytest_plugins = ["tests.support.cli"]
PATIENCE_SECONDS = 60


@pytest.fixture(params=["sqlite", "postgresql"])
def released(request, isolation, monkeypatch):
    """Puts the release's store in place, and gives what the release recorded of each case."""
    dump = (STORES / f"{request.param}.sql").read_text("utf-8").replace(FOLDER, str(Path.cwd()))
    if request.param == "sqlite":
        Path(".lazybridge").mkdir()
        with closing(sqlite3.connect(".lazybridge/store.db")) as connection:
            connection.executescript(dump)
    else:
        url = request.getfixturevalue("postgres_server").new_database()
        with psycopg.connect(url) as connection:
            connection.execute(dump)
        monkeypatch.setenv("LAZYBRIDGE_STORE_URL", url)
    lay_out_project()
    recorded = json.loads((STORES / f"{request.param}.json").read_text("utf-8"))
    return {case: recorded[case.label] for case in CASES}


@pytest.fixture
def provider(isolation, monkeypatch):
    with Provider() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        importlib.reload(pipelines)  # an engine keeps the address that it first used
        yield server


def batch_names(released):
    return sorted(then["name"] for case, then in released.items() if not case.is_submitted)


def key_of(then):
    return then["name"].partition("/")[2]


def assert_finished_with_nothing_repaid(chosen, released, provider):
    assert {case.label: provider.calls(case) for case in chosen} == {
        case.label: released[case]["missing"] for case in chosen
    }
    for case in chosen:
        assert results(open_batch(released[case]["name"])) == released[case]["finished"], case.label
    assert sorted(status.name for status in list_batches()) == batch_names(released)


def test_it_opens_and_exports_what_the_release_did(released):
    assert sorted(status.name for status in list_batches()) == batch_names(released)
    for case, then in released.items():
        batch = open_batch(then["name"])
        assert standing(batch) == then["status"], case.label
        for old, new in zip(then["export"], exported(batch), strict=True):
            assert {name: new[name] for name in new if name in old} == old, case.label  # it may have more columns
        if case.is_submitted:
            assert case.agent.find(key_of(then)).done() == (then["status"]["state"] == "finished"), case.label


def test_the_same_calls_find_their_batches_and_runs_and_pay_only_for_what_is_missing(released, provider, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_LEASE_SECONDS", "1")  # the wait before the killed workers' claims are taken back
    handles = {}
    for case in cases("list", "file"):
        # A list with no name was given a random one, which is all that finds it.
        is_findable = case.named or case.way == "file"
        handles[case] = case.batch(max_cost=None) if is_findable else case.agent.resume(released[case]["name"])
    runs = {case: case.submit(key_of(released[case])) for case in cases("submit")}
    answers = {case: case.agent(case.rows[0]["prompt"]) for case in cases("call")}
    answers |= {case: run.result(PATIENCE_SECONDS) for case, run in runs.items()}

    for case, batch in handles.items():
        assert (batch.name, batch.wait(PATIENCE_SECONDS).state) == (released[case]["name"], "finished"), case.label
    for case, answer in answers.items():
        assert (answer.error, answer.text()) == (None, released[case]["finished"][0]["output"]), case.label
    assert_finished_with_nothing_repaid([*handles, *answers], released, provider)


def test_its_replies_are_found_by_request_once_a_run_has_touched_them(released, provider):
    [case] = [case for case in cases("file") if case.ending == "finished"]
    touched = results_of(case.batch())
    assert results_of(case.agent.batch(case.path, name="another")) == touched
    status = open_batch("another").status()
    assert (status.calls, status.borrowed) == (0, released[case]["status"]["calls"])


def results_of(batch):
    return [result.text() for result in batch.results()]


def test_the_same_commands_and_a_new_worker_pay_only_for_what_is_missing(released, provider, cli, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_LEASE_SECONDS", "3")
    [fleet] = cases("worker")
    worker = cli.start(f"worker pipelines.py:{fleet.composition} --processes 0")  # nobody starts its batch again
    commands = [
        cli.start(f"resume {case.label} --max-cost 1" if case.ending == "over_budget" else case.command())
        for case in cases("command")
    ]
    for command in commands:
        command.ends()
    left_to_the_worker = [case for case in CASES if (case.composition, case.way) == (fleet.composition, "submit")]
    for case in [fleet, *left_to_the_worker]:
        worker.until(lambda case=case: open_batch(released[case]["name"]).status().state == "finished")

    for case in cases("command"):
        assert column("output", f"{case.label}.jsonl") == [row["output"] for row in released[case]["finished"]]
    assert_finished_with_nothing_repaid([*cases("command", "worker"), *left_to_the_worker], released, provider)
