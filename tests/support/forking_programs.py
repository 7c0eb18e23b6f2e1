"""Programs that fork, each run in a process of its own by `python -m`, and a web application for gunicorn."""

import asyncio
import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
from concurrent.futures import wait

from lazybridge_worker import Agent, Store
from lazybridge_worker.cli import YOUNG_OBJECTS
from lazybridge_worker.runtime.loop import block_on, shared_loop, start
from tests.support.fleet_pipelines import chain, chained, numbered

SECONDS = 60

gc.set_threshold(YOUNG_OBJECTS)  # a collection in a child copies most of its pages. Those that matter are asked for.


def answer(task):
    assert chain.submit(task, key=task).result(SECONDS).text() == chained(task)
    return chained(task)


def outlive_the_parent():
    """The child also goes on with a handle and a Store that its parent made."""
    notes = Store(db=os.environ["LAZYBRIDGE_STORE_URL"])
    notes.write("parent", 1)
    answer("parent")
    inherited = chain.submit("inherited", key="inherited")
    parent_is_gone, parent_lives = os.pipe()
    if os.fork():
        return
    os.close(parent_lives)
    gc.collect()
    answer("beside")
    os.read(parent_is_gone, 1)
    assert inherited.result(SECONDS).text() == chained("inherited")
    for task in numbered(20):
        answer(task)
    notes.write("child", 2)
    print("The child is done.")


def children_beside_a_batch(method, count):
    rows = numbered(300)
    batch = chain.batch(rows, name="parent", concurrency=20, progress=False)
    context = multiprocessing.get_context(method)
    children = [context.Process(target=answer, args=[task], daemon=True) for task in numbered(int(count), "child")]
    for child in children:
        child.start()
    for child in children:
        child.join(SECONDS)
    assert [child.exitcode for child in children] == [0] * len(children)
    batch.wait(SECONDS)
    assert [result.output for result in batch.results()] == [chained(row) for row in rows]


def children_that_only_exit():
    """They run every finalizer, which must cost the parent none of its connections."""
    batch = chain.batch(numbered(100), name="parent", concurrency=10, progress=False)
    while batch.status().state == "active":
        if not (child := os.fork()):
            gc.collect()
            sys.exit()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, status
    assert batch.status().done == 100


def forks_while_kombu_is_slow():
    """All its channels share a lock for each cached property. A child's own worker would wait for ever on this one."""
    from kombu.transport.redis import Channel

    holds, is_held = [], threading.Event()

    class SlowLock:
        def __enter__(self):
            holds.append(self)
            is_held.set()
            time.sleep(0.02)

        def __exit__(self, *_):
            holds.pop()

    Channel.subclient.lock = SlowLock()
    Agent.chain(str.upper).submit("task").result(SECONDS)
    for _ in range(3):
        is_held.clear()
        assert is_held.wait(SECONDS)
        if not (child := os.fork()):
            os._exit(len(holds))
        assert os.waitpid(child, 0)[1] == 0


def forks_amid_look_ups(host, at_once, forks):
    """Each new connection makes one, even to a numeric address."""

    async def look_up(count):
        await asyncio.gather(*(shared_loop().getaddrinfo(host, 80, family=socket.AF_INET) for _ in range(count)))

    for _ in range(int(forks)):
        looking = start(look_up(int(at_once)))
        block_on(asyncio.sleep(0))
        if not (child := os.fork()):
            os._exit(not wait([start(look_up(1))], 5).done)
        assert os.waitpid(child, 0)[1] == 0
        looking.result()


def application():
    answer("master")

    def respond(request, start_response):
        body = f"{os.getpid()} {answer(request['PATH_INFO'][1:])}".encode()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]

    return respond


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
