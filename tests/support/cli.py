"""The command line as real processes. It is both a pytest plugin and imported, so: PYTEST_DONT_REWRITE"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_until

PATIENCE_SECONDS = 60
PIPELINE = """
import os
import time
from pathlib import Path

from lazybridge_worker import Agent, LLMEngine, version


def model(name, model="gpt-4o-mini"):
    return Agent(LLMEngine(model, system=name, price=(10, 20)), name=name)


@version("1")  # or opening the gate would be a change that runs rows again
def is_open():
    return Path("open").exists()


def gate(text):
    with open("calls", "a") as calls:
        print(text, file=calls)
    while text.startswith("wait") and not is_open():
        time.sleep(0.01)
    if text.startswith("bad"):
        raise ValueError(text)
    return text.upper()


def process_id(text):
    return str(os.getpid())


single = model("write")
both = Agent.chain(model("research", "claude-haiku-4-5"), model("write"), model("edit", "claude-haiku-4-5"))
gated = Agent.chain(gate, str.strip, name="gated")
"""
CALL_COST = (100 * 10 + 50 * 20) / 1e6


class Command:
    def __init__(self, arguments, stdin=""):
        self._out, self._err = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=self._out, stderr=self._err, process_group=0
        )
        with self.process.stdin:
            self.process.stdin.write(stdin.encode())

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 10**8, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 10**8, 0).decode()

    def until(self, condition):
        """Waits for it, unless the command ends first."""
        wait_until(lambda: condition() or self.process.poll() is not None, PATIENCE_SECONDS)
        assert condition(), self.stderr
        return self

    def says(self, words):
        return self.until(lambda: words in self.stderr)

    def signal_group(self, number):
        """As a terminal sends Ctrl-C."""
        os.killpg(self.process.pid, number)

    def ends(self, status=0):
        assert self.process.wait(PATIENCE_SECONDS) == status, self.stderr
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
        self._out.close()
        self._err.close()


class CommandLine:
    def __init__(self, folder):
        self._folder, self.commands = folder, []

    def __call__(self, line, status=0, stdin=""):
        return self.start(line, stdin).ends(status)

    def start(self, line, stdin=""):
        return self.python("-m", "lazybridge_worker", *line.split(), stdin=stdin)

    def python(self, *arguments, stdin=""):
        self.commands.append(Command(arguments, stdin))
        return self.commands[-1]

    def left_behind(self):
        """Processes at work in the test's folder, other than the test and those that it started itself."""
        return [
            process
            for process in psutil.process_iter(["cwd", "ppid"])
            if Path(process.info["cwd"] or "/").is_relative_to(self._folder)
            and os.getpid() not in (process.pid, process.info["ppid"])
        ]


@pytest.fixture
def cli(isolation, tmp_path):
    Path("pipeline.py").write_text(PIPELINE)
    command_line = CommandLine(tmp_path)
    yield command_line
    for command in command_line.commands:
        command.close()
    for process in command_line.left_behind():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def write_prompts(*prompts):
    Path("in.txt").write_text("".join(f"{prompt}\n" for prompt in prompts))


def column(name, path="out.jsonl"):
    return [json.loads(line)[name] for line in Path(path).read_text().splitlines()]


def calls():
    """What `gate` has been called with."""
    return Path("calls").read_text().splitlines() if Path("calls").exists() else []


def open_gate():
    Path("open").touch()
