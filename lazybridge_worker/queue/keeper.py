"""The process that keeps the embedded broker up until its last user has ended. `embedded.py` explains the files.

It is run by path, in the state folder, and imports nothing of the package, so that it starts at once.
"""

import ctypes
import fcntl
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

PR_SET_PDEATHSIG = 1
PORT_WAIT_SECONDS = 2
RESTART_PAUSE_SECONDS = 0.1
SETTINGS = """
bind 127.0.0.1
port {port}
requirepass {password}
save ""
appendonly no
maxmemory-policy noeviction
loglevel warning
"""


class Keeper:
    def __init__(self, life: int) -> None:
        self.life = life
        self.address_file = os.open("broker.url", os.O_RDWR)
        self.users = os.open("broker.users", os.O_RDWR)
        address = urlsplit(os.read(self.address_file, 1024).decode())
        self.port, self.password = address.port or 0, address.password or ""
        self.server: subprocess.Popen[bytes] | None = None
        self.changing_server = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self.end_with_last_user, daemon=True).start()
        listener = self.listen()
        if program := shutil.which("redis-server") or shutil.which("valkey-server"):
            listener.close()
            self.supervise(program)
        else:
            say_ready()  # connections wait in the backlog while fakeredis loads
            sys.path.append(os.path.dirname(__file__))
            importlib.import_module("fake_server").serve(listener, self.password)

    def listen(self) -> socket.socket:
        deadline = time.monotonic() + PORT_WAIT_SECONDS
        while True:
            try:
                return socket.create_server(("127.0.0.1", self.port), backlog=1024)
            except OSError:  # the server of a killed keeper takes a moment to go
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def supervise(self, program: str) -> None:
        server = self.start_server(program)
        while not self.accepts_connections():
            if server.poll() is not None:
                sys.exit(f"{program} ended with status {server.returncode}.")
            time.sleep(0.002)
        say_ready()
        while True:
            server.wait()
            time.sleep(RESTART_PAUSE_SECONDS)
            server = self.start_server(program)

    def start_server(self, program: str) -> "subprocess.Popen[bytes]":
        keeper, libc = os.getpid(), ctypes.CDLL(None)

        def die_with_keeper() -> None:
            if sys.platform == "linux":
                libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != keeper:
                os._exit(1)

        with self.changing_server:
            self.server = server = subprocess.Popen(
                [program, "-"], stdin=subprocess.PIPE, stdout=sys.stderr, bufsize=0, preexec_fn=die_with_keeper
            )
        assert server.stdin
        with server.stdin, suppress(BrokenPipeError):  # through a pipe, since anyone can read a command line
            server.stdin.write(SETTINGS.format(port=self.port, password=self.password).encode())
        return server

    def accepts_connections(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def end_with_last_user(self) -> None:
        fcntl.flock(self.users, fcntl.LOCK_EX)
        self.stop_server()
        os.ftruncate(self.address_file, 0)
        os.close(self.life)  # before `users`, or whoever is waiting for that would join a keeper that is ending
        os._exit(0)

    def stop_server(self) -> None:
        self.changing_server.acquire()  # for good: nothing may start another
        if self.server:
            self.server.kill()
            self.server.wait()


def say_ready() -> None:
    with suppress(BrokenPipeError):  # whoever started this may have been killed
        os.write(sys.stdout.fileno(), b"ready\n")


if __name__ == "__main__":
    Keeper(life=int(sys.argv[1])).run()
