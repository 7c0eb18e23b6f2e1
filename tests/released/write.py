"""Has the release write the fixture: `python -m tests.released.write`, in a clone, with PostgreSQL installed.

Run it only to add a case. A test that fails against the stores means that users' stores would fail too.
"""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import lazybridge_worker
from lazybridge_worker import list_batches, open_batch
from tests.released.cases import BUDGET, CASES, cases, lay_out_project
from tests.released.provider import KEY, TOO_LONG, Provider
from tests.released.reading import FOLDER, STORES, exported, results, standing
from tests.support.servers import PostgresServer
from tests.support.waiting import wait_until

RELEASE = "bc554a1"
ROOT = Path(__file__).parents[2]
QUIET_SECONDS = 4
REFUSALS = {
    "failed": TOO_LONG,
    "refused": (401, "invalid_api_key", "This API key was revoked."),
    "cancelled": (500, "api_error", "It came too late."),
    "killed": (500, "api_error", "It came too late."),
}


class StoppingProvider(Provider):
    """After a row's N calls in a composition, it holds or refuses the rest, as the case's ending needs."""

    def __init__(self):
        super().__init__()
        self.endings = {case.label: case.ending for case in CASES}
        self.gates = {case.label: threading.Event() for case in CASES}
        self.asked, self.stopped, self.asked_at = Counter(), set(), time.monotonic()

    def refusal(self, role, row):
        self.asked_at, ending, lane = time.monotonic(), self.endings.get(row[1]), (row[0], role.partition("_")[0])
        self.asked[lane] += 1
        if self.asked[lane] > int(row[2]) and ending in (*REFUSALS, "paused"):
            self.stopped.add(row[1])
            if ending != "failed":
                self.gates[row[1]].wait()
            if ending in REFUSALS:
                return REFUSALS[ending]
        return super().refusal(role, row)

    def wait_until_holding(self, held):
        wait_until(lambda: self.stopped >= {case.label for case in held}, 240)
        wait_until(lambda: time.monotonic() - self.asked_at > QUIET_SECONDS, 240)


def python(*arguments):
    return subprocess.Popen([sys.executable, *arguments], stdin=subprocess.DEVNULL, process_group=0)


def command(line):
    return python("-m", "lazybridge_worker", *line.split())


def step(function, *arguments):
    """Each step is a process of its own, as a user's would be, so that no worker outlives it."""
    return python("-c", f"from tests.released.write import *; {function.__name__}(*{arguments!r})")


def start(case):
    os.environ["LAZYBRIDGE_LOCAL_WORKER"] = "off" if case.composition == "backlog" else "on"
    if case.way == "call":
        case.agent(case.rows[0]["prompt"])
        handle = case.agent.find("night")
    elif case.way == "submit":
        handle = case.submit(case.label if case.named else None)
    else:
        handle = case.batch(**{"limited": {"limit": 1}, "over_budget": {"max_cost": BUDGET}}.get(case.ending, {}))
    Path(f"{case.label}.name").write_text(handle.name)
    return handle


def start_from_python(killed):
    chosen = [case for case in cases("list", "file", "submit", "call") if (case.ending == "killed") == killed]
    for handle in [start(case) for case in chosen]:
        open_batch(handle.name).wait()


def start_from_command_line(case):
    before = {status.name for status in list_batches()}
    options = {"limited": "--limit 1", "over_budget": f"--max-cost {BUDGET}"}.get(case.ending, "")
    process = command(f"{case.command()} {options} --workers {int(case.way == 'command')}")
    [name] = wait_until(lambda: {status.name for status in list_batches()} - before, 240)
    Path(f"{case.label}.name").write_text(name)
    return process


def name_of(case):
    return Path(f"{case.label}.name").read_text()


def leave_at_rest(provider):
    for case in cases("command"):
        if case.ending != "killed":
            start_from_command_line(case).wait()
    program = step(start_from_python, False)
    held = [case for case in CASES if case.ending in ("paused", "cancelled", "refused")]
    provider.wait_until_holding(held)
    for case in held:
        if case.ending != "refused":
            batch = open_batch(name_of(case))
            batch.pause() if case.ending == "paused" else batch.cancel()
        provider.gates[case.label].set()
    assert program.wait() == 0


def leave_killed(provider):
    """All die together, since a living worker would take back the claims of a dead one."""
    [fleet] = cases("worker")
    killed = [case for case in CASES if case.ending == "killed"]
    processes = [command(f"worker pipelines.py:{fleet.composition} --processes 0 --concurrency 2")]
    try:
        for case in cases("command", "worker"):
            if case.ending == "killed":
                processes.append(start_from_command_line(case))
                provider.wait_until_holding([case])
        processes.append(step(start_from_python, True))
        provider.wait_until_holding([case for case in killed if case.composition != fleet.composition])
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()
    time.sleep(QUIET_SECONDS)  # a command's workers end after it


def finish():
    for case in CASES:
        if case.ending == "limited" and case.way == "command":
            assert command(case.command()).wait() == 0
        elif case.ending == "limited":
            case.batch().wait()
        else:
            case.agent.resume(name_of(case), max_cost=None).wait()


def dump(url):
    if url is None:
        with closing(sqlite3.connect(".lazybridge/store.db")) as connection:
            return "\n".join(connection.iterdump())
    program = Path(PostgresServer.program).resolve().with_name("pg_dump")
    text = subprocess.check_output([program, "--inserts", "--no-owner", "--no-privileges", url], text=True)
    return "\n".join(line for line in text.splitlines() if line and not line.startswith(("--", "\\", "SET ")))


def portable(text):
    """Errors keep the provider's loopback address: a fallback is given the error, so its key depends on that text."""
    text = text.replace(os.getcwd(), FOLDER).replace("@" + re.sub(r"[^\w.]", "_", socket.gethostname())[:40], "@host")
    for private in (KEY, str(ROOT), sys.prefix, str(Path(lazybridge_worker.__file__).parents[1])):
        assert private not in text, private
    return text + "\n"


def write_store(database, url=None):
    os.environ.update({"LAZYBRIDGE_STORE_URL": url} if url else {})
    with TemporaryDirectory() as folder, chdir(folder), StoppingProvider() as provider:
        os.environ.update(provider.env)
        lay_out_project()
        leave_at_rest(provider)
        leave_killed(provider)
        sql, record = dump(url), {}
        for state in ("claimed", "queued", "held"):
            assert re.search(rf"INSERT INTO \S*lazybridge_ticket.*'{state}'", sql), f"No ticket is {state}."
        for case in CASES:
            batch = open_batch(name_of(case))
            record[case.label] = {"name": batch.name, "status": standing(batch), "export": exported(batch)}
        paid = {case: Counter(provider.calls(case)) for case in CASES}
        provider.endings.clear()
        assert step(finish).wait() == 0
        for case in CASES:
            calls, finished = Counter(provider.calls(case)), results(open_batch(name_of(case)))
            assert max(calls.values()) == 1, f"The release itself paid twice in {case.label}: {calls}"
            assert [row["status"] for row in finished] == ["done"] * len(case.rows), case.label
            record[case.label] |= {"missing": sorted(calls - paid[case]), "finished": finished}
        lines = ",\n".join(f"{json.dumps(label)}: {json.dumps(each)}" for label, each in record.items())
        STORES.mkdir(exist_ok=True)
        (STORES / f"{database}.sql").write_text(portable(sql), "utf-8")
        (STORES / f"{database}.json").write_text(portable(f"{{\n{lines}\n}}"), "utf-8")


def main():
    for name in [name for name in os.environ if name.startswith("LAZYBRIDGE_")]:
        del os.environ[name]  # it must not touch a real store or broker
    with TemporaryDirectory() as release, chdir(release), PostgresServer() as server:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "lazybridge_worker"])
        subprocess.run(["tar", "-x"], input=archive, check=True)
        os.environ["PYTHONPATH"] = os.pathsep.join([release, str(ROOT)])
        writers = [step(write_store, "sqlite"), step(write_store, "postgresql", server.new_database())]
        sys.exit(max([writer.wait() != 0 for writer in writers]))


if __name__ == "__main__":
    main()
