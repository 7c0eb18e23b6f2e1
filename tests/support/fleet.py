"""Real worker and command-line processes, each in a process group of its own, for tests to watch and to kill."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
from sqlalchemy import create_engine, text

from tests.support.servers import _has_ended
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
PRODUCT = (sys.executable, "-m", "lazybridge_worker")
PATIENCE_SECONDS = 90


class Process:
    def __init__(self, command, home, env, cwd=None):
        self._log = home / "log"
        with self._log.open("ab") as output:
            self._popen = subprocess.Popen(
                command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        self.pid = self._popen.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def is_alive(self):
        return self._popen.poll() is None

    @property
    def is_ready(self):
        return "ready" in self.log.replace("already", "")

    @property
    def is_frozen(self):
        return self.is_alive and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def ready(self):
        wait_until(lambda: self.is_ready or not self.is_alive, PATIENCE_SECONDS)
        assert self.is_alive, self.log
        return self

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self):
        return self._popen.wait(PATIENCE_SECONDS)

    def kill(self):
        """SIGKILL for its process group. Returns its descendants, which may have groups of their own."""
        if not self.is_alive:
            return []
        descendants = psutil.Process(self.pid).children(recursive=True)
        os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        return descendants


class Fleet:
    """Its processes take this one's settings and working directory, as they are when each starts."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            for descendant in process.kill():
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        if "_store" in vars(self):
            self._store.dispose()

    def start(self, *command, cwd=None, **settings):
        """With a temporary folder of its own, it cannot see others' lock files: on PostgreSQL it is another machine."""
        home = self.folder / f"process-{len(self.processes)}"
        home.mkdir()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # which may hold another Celery
        env = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(home), **settings}
        self.processes.append(Process([str(word) for word in command], home, env, cwd))
        return self.processes[-1]

    def command(self, *arguments, **settings):
        return self.start(*PRODUCT, *arguments, **settings)

    def worker(self, *arguments, processes=0, **settings):
        return self.command("worker", *arguments, "--processes", processes, **settings)

    def workers(self, count, *arguments, **settings):
        started = [self.worker(*arguments, **settings) for _ in range(count)]
        return [worker.ready() for worker in started]

    def query(self, sql):
        with self._store.connect() as connection:
            return connection.execute(text(sql)).all()

    def tickets(self):
        """The stages that are due or running."""
        return {ticket for (ticket,) in self.query("SELECT id FROM lazybridge_ticket")}

    def claims(self, worker=None):
        """How many calls that worker, or any, has in flight."""
        name = f"{worker.pid}.%" if worker else "%"
        return self.query(f"SELECT count(*) FROM lazybridge_ticket WHERE worker LIKE '{name}'")[0][0]

    @cached_property
    def _store(self):
        url = os.environ.get("LAZYBRIDGE_STORE_URL", "sqlite:///.lazybridge/store.db")
        return create_engine(url.replace("postgresql:", "postgresql+psycopg:"), pool_pre_ping=True)


def wait_until_ended(processes):
    wait_until(lambda: all(map(_has_ended, processes)), PATIENCE_SECONDS)


def queues(redis):
    """The broker's queues that hold messages."""
    return [name for name in redis.scan_iter("lazybridge.*", _type="list") if b".bell." not in name]
