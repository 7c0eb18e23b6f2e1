"""A team's own Celery app, with settings that would all break our messages if they were applied to them."""

import os
import time
from contextlib import suppress

from celery import Celery

from lazybridge_worker import Agent, register
from tests.support import fleet_pipelines as pipelines

app = Celery("project", broker=os.environ.get("PROJECT_BROKER"), set_as_current=False)
app.conf.update(
    result_backend=os.environ.get("PROJECT_RESULTS"),
    task_serializer="pickle",
    accept_content=["pickle"],
    result_accept_content=["json"],
    event_serializer="json",
    task_default_queue="work",
    task_routes={"*": {"queue": "work"}},
    task_default_rate_limit="1/m",  # for each of its own tasks, which the tests send once
    task_track_started=True,
    task_store_errors_even_if_ignored=True,
    worker_cancel_long_running_tasks_on_connection_loss=True,
    broker_transport_options={"global_keyprefix": "project:"},
)


def dawdle(text):
    pipelines.note("dawdle", text)
    time.sleep(60 if text == "dawdle" else 0)
    return text


gated = Agent.chain(pipelines.model("a"), lambda text: text[2:-1], pipelines.wait_at_gate, name="gated")
limited = Agent.chain(dawdle, pipelines.model("a"), name="limited")
unregistered = Agent(str.upper, name="unregistered")

register(app, pipelines.chain, pipelines.joined, pipelines.placed)
register(app, gated, limited, pipelines.nested)


@app.task(name="add", shared=False)
def add(left, right):
    return left + right


@app.task(name="ask", shared=False)
def ask(text):
    return pipelines.joined.submit(text).result(60).text(), unregistered.submit(text).result(60).text()


@app.task(name="give_up", shared=False)
def give_up(text):
    with suppress(TimeoutError):
        pipelines.chain.submit(text, key=text).result(0.5)


@app.task(name="read", shared=False)
def read(key):
    return pipelines.chain.find(key).result(60).text()


@app.task(name="hand_in", shared=False)
def hand_in(text):
    return pipelines.chain.submit(text, key=text).key
