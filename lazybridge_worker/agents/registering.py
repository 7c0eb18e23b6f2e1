"""Making pipelines' stages tasks of the user's own Celery app."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery

from lazybridge_worker.agents.agent import flow_if_runnable
from lazybridge_worker.agents.composable import Composable
from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.queue.stock_pool import StagePool
from lazybridge_worker.queue.stock_worker import add_stages, broker_url_of

_pools: dict[Any, StagePool] = {}


def register(app: Any, *pipelines: Composable | Callable[..., Any]) -> None:
    """Have the stock workers of your Celery app run these pipelines' stages, beside the app's own tasks.

    Call it in a module that the workers import. It changes none of the app's settings, and connects to nothing.
    Unless LAZYBRIDGE_BROKER_URL is set, this process then sends its work through the app's Redis.
    """
    if not isinstance(app, Celery):
        raise UsageError(f"register() takes a Celery app first, and was given a {type(app).__name__}.")
    if not pipelines:
        raise UsageError("register() was given no pipeline. Call it as register(app, pipeline, ...).")
    flows = [_flow_of(pipeline) for pipeline in pipelines]
    if app not in _pools:
        pool = _pools[app] = StagePool(deployments.current, deployments.shutdown)
        add_stages(app, pool, sys._getframe(1).f_globals["__name__"])
        deployments.hosts.append(deployments.Host(partial(broker_url_of, app), pool.while_waiting))
    _pools[app].flows += flows


def _flow_of(pipeline: object) -> Flow:
    if flow := flow_if_runnable(pipeline):
        return flow
    raise UsageError(
        f"register() was given a {type(pipeline).__name__}. Give it an Agent, Plan, Pipeline, team or function."
    )
