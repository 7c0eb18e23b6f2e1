"""The commands in deploy/, run as plain processes. No container is built or started."""

import base64
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import redis
import yaml

from tests.support.fleet import PATIENCE_SECONDS, PRODUCT, ROOT, Fleet
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import wait_until

DEPLOY = ROOT / "deploy"
COMPOSE = (DEPLOY / "compose.yaml").read_text()
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
REQUIRED_SETTING = re.compile(r"\$\{(\w+):\?[^}]*}")
PROGRAMS = {"lazybridge-worker": PRODUCT, "python": PRODUCT[:1], "redis-server": [RedisServer.program]}


def local(command):
    return [*PROGRAMS.get(command[0], command[:1]), *command[1:]]


def environment(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def is_healthy(service):
    command, env = local(service["healthcheck"]["test"][1:]), os.environ | environment(service)
    return subprocess.run(command, env=env, capture_output=True).returncode == 0


def get(url, login=None):
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
    with urlopen(Request(url, headers=headers), timeout=30) as response:
        return response.read().decode()


@pytest.mark.timeout(240)
@pytest.mark.skipif(not RedisServer.program, reason="redis-server is not installed")
def test_the_compose_files_commands_make_a_working_fleet(tmp_path, standin, postgres_server, monkeypatch):
    """PostgreSQL is the tests' own, since only its image can prepare it. Every address is moved to loopback."""
    text, redis_port, flower_port = REQUIRED_SETTING.sub(r"secret-\1", COMPOSE), free_port(), free_port()
    text = re.sub(r"postgresql://\S+", postgres_server.new_database(), text.replace('"5432"', '"POSTGRES_PORT"'))
    moves = {"@redis:6379": f"@127.0.0.1:{redis_port}", '"6379"': f'"{redis_port}"', "0.0.0.0": "127.0.0.1"}
    moves |= {'"5555"': f'"{flower_port}"', ":5555/": f":{flower_port}/", "POSTGRES_PORT": str(postgres_server.port)}
    for old, new in moves.items():
        assert old in text
        text = text.replace(old, new)
    services = yaml.safe_load(text)["services"]
    worker, flower, dashboard = services["worker"], services["flower"], f"http://127.0.0.1:{flower_port}"
    entrypoint = local(json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1]))

    with Fleet(tmp_path) as fleet:
        fleet.start(*local(services["redis"]["command"]), "--bind", "127.0.0.1")
        wait_until(lambda: is_healthy(services["redis"]) and is_healthy(services["postgres"]))
        with pytest.raises(redis.AuthenticationError), redis.Redis("127.0.0.1", redis_port, retry=None) as stranger:
            stranger.ping()
        working, watching = (
            fleet.start(*entrypoint, *each["command"], cwd=DEPLOY, **environment(each)) for each in (worker, flower)
        )
        working.ready()
        watching.ready()
        assert is_healthy(worker)
        assert is_healthy(flower)

        for name, value in (environment(worker) | {"LAZYBRIDGE_LOCAL_WORKER": "off"}).items():
            monkeypatch.setenv(name, value)
        brief = runpy.run_path(str(DEPLOY / "pipeline.py"))["brief"]
        output = brief.submit("tides").result(PATIENCE_SECONDS).output
        assert output == "Tighten this brief.(Write a short brief on the topic.(tides))"
        wait_until(
            lambda: "brief.editor" in get(f"{dashboard}/api/tasks", flower["environment"]["LAZYBRIDGE_FLOWER_AUTH"])
        )
        with pytest.raises(HTTPError, match="401"):
            get(f"{dashboard}/api/tasks")
        working.signal(signal.SIGTERM)
        assert working.wait() == 0, working.log


def test_compose_publishes_only_on_loopback_and_has_no_default_password():
    services = yaml.safe_load(COMPOSE)["services"].values()
    assert {port.split(":")[0] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "${" not in REQUIRED_SETTING.sub("", COMPOSE)
    assert set(REQUIRED_SETTING.findall(COMPOSE)) == {"REDIS_PASSWORD", "POSTGRES_PASSWORD", "FLOWER_PASSWORD"}


def test_the_image_the_manifests_and_the_unit_give_the_commands_that_compose_does():
    services = yaml.safe_load(COMPOSE)["services"]
    unit = (DEPLOY / "lazybridge-worker.service").read_text()
    assert json.loads(re.search(r"(?m)^CMD (.*)", DOCKERFILE)[1]) == services["worker"]["command"]
    assert shlex.split(re.search(r"(?m)^ExecStart=(.*)", unit)[1])[1:] == services["worker"]["command"]
    for name in ("worker", "flower"):
        deployment = next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert (container["image"], container["args"]) == (services[name]["image"], services[name]["command"])
        assert re.search(r"(?m)^USER (\d+)", DOCKERFILE)[1] == str(pod["securityContext"]["runAsUser"]) != "0"
