"""Real Redis, PostgreSQL and PgBouncer on loopback, each with its own port and files, for tests to use and to kill."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import psycopg
import redis

from tests.support.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class _Server:
    """A subclass gives `program`, `_prepare`, `_command` and `_answers`."""

    stop_signal = signal.SIGINT  # disconnect everyone and end

    def __init__(self):
        self.port = free_port()
        self.process = None
        self._account = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="lazybridge-test-"))
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        """Returns once it answers. After `kill` or `stop`, it comes back on the same port."""
        log = self.folder / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command(), cwd=self.folder, stdout=output, stderr=output, **self._account
            )
        wait_until(lambda: self.process.poll() is not None or self._answers())
        assert self.process.poll() is None, log.read_text()

    def _give_up_root(self):
        if os.geteuid() == 0:  # PostgreSQL and PgBouncer refuse to run as root
            self._account = {"user": "nobody", "extra_groups": []}
            shutil.chown(self.folder, "nobody")

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def kill(self):
        """SIGKILL, for its children too."""
        server = psutil.Process(self.process.pid)
        server.suspend()  # so that it starts no more of them
        family = [server, *server.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_until(lambda: all(map(_has_ended, family)))


class RedisServer(_Server):
    """Keeps nothing, so it restarts empty. With `tls`, `url` names the throwaway `certificate` to trust."""

    program = shutil.which("redis-server") or shutil.which("valkey-server")
    stop_signal = signal.SIGKILL  # it would notice any other only at its next tick

    def __init__(self, password=None, tls=False, settings=""):
        """`settings` are more of the server's arguments."""
        super().__init__()
        self.password, self.tls, self.settings = password, tls, settings

    @property
    def certificate(self):
        return self.folder / "certificate.pem"

    @property
    def url(self):
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        address = f"{login}127.0.0.1:{self.port}/0"
        if self.tls:
            return f"rediss://{address}?ssl_cert_reqs=required&ssl_ca_certs={self.certificate}"
        return f"redis://{address}"

    def client(self, **options):
        return redis.Redis.from_url(self.url, **options)

    def _prepare(self):
        if self.tls:
            request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -keyout key.pem"
            subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
            command = ["openssl", *request.split(), *subject, "-out", self.certificate]
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def _command(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": self.password or ""}
        if self.tls:
            settings |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            settings |= {"tls-cert-file": self.certificate, "tls-key-file": "key.pem"}
        words = (word for name, value in settings.items() for word in (f"--{name}", str(value)))
        return [self.program, *words, *self.settings.split()]

    def _answers(self):
        with suppress(redis.ConnectionError), self.client(retry=None) as client:
            return client.ping()


class SentinelServer(RedisServer):
    """It watches that primary, as `main`, and needs no other Sentinel's agreement."""

    def __init__(self, primary, password=None):
        super().__init__(password, settings="--sentinel")
        self.primary = primary

    def _prepare(self):
        lines = [f"monitor main 127.0.0.1 {self.primary.port} 1", "down-after-milliseconds main 500"]
        lines += [f"auth-pass main {self.primary.password}", "failover-timeout main 2000"]
        (self.folder / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in lines))

    def _command(self):
        program, *words = super()._command()
        del words[words.index("--save") : words.index("--save") + 2]
        return [program, "sentinel.conf", *words]


class PostgresServer(_Server):
    """Syncs its commits, as in production, and keeps its data across `kill` and `start`."""

    program = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)

    def new_database(self, encoding="UTF8"):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} ENCODING {encoding} TEMPLATE template0")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def _prepare(self):
        self._give_up_root()
        options = ["--pgdata=data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [self.program, *options]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._account)

    def _command(self):
        settings = ["--listen_addresses=127.0.0.1", f"--port={self.port}", "--unix_socket_directories=", "--fsync=on"]
        return [Path(self.program).resolve().with_name("postgres"), "-D", "data", *settings]

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True


class PgBouncer(_Server):
    """In transaction mode, with a few connections to one database for all of its clients."""

    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    stop_signal = signal.SIGTERM
    pool_size = 4

    def __init__(self, database_url):
        super().__init__()
        self._database = urlsplit(database_url)
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/pooled"

    def _prepare(self):
        self._give_up_root()
        lines = [
            "[databases]",
            f"pooled = host=127.0.0.1 port={self._database.port} dbname={self._database.path[1:]} user=postgres",
            "[pgbouncer]",
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any",
            f"pool_mode = transaction\ndefault_pool_size = {self.pool_size}",
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))

    def _command(self):
        return [self.program, "pgbouncer.ini"]

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
