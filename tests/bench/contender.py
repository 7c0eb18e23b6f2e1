"""Measures one contender once, in a process of its own: python -m tests.bench.contender NAME WORKLOAD_JSON."""

import json
import os
import sys
from dataclasses import replace
from importlib import import_module

from tests.bench.workload import Workload


def measure(name, workload):
    if name in ("ours", "ours_on_postgres"):
        return import_module("tests.bench.ours").measure(workload, on_postgres=name != "ours")
    if name == "ours_templated":
        return import_module("tests.bench.ours").measure(workload, templated=True)
    if name == "ours_in_process":
        return import_module("tests.bench.ours").measure(replace(workload, processes=0))
    if name == "plain_celery":
        return import_module("tests.bench.plain_celery").measure(workload)
    module, _, pool = name.partition("_on_")
    if module in ("stock", "plain_celery"):
        return import_module(f"tests.bench.{module}").measure(workload, pool)
    peers = import_module("tests.bench.peers")
    return peers.measure(getattr(peers, name), workload)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Workload(**json.loads(sys.argv[2])))), flush=True)
    os._exit(0)  # a peer's own threads must not hold up the run
