"""Stock Celery workers of the app in celery_project.py."""

import sys

PROJECT = "tests.support.celery_project"
CELERY = sys.executable, "-m", "celery", "-A", PROJECT


def stock_worker(fleet, redis, *options, **settings):
    command = *CELERY, "worker", "--loglevel=INFO", "--without-mingle", f"--hostname={len(fleet.processes)}@stock"
    settings = {"PROJECT_BROKER": redis.url, "PROJECT_RESULTS": redis.url, "C_FORCE_ROOT": "1", **settings}
    return fleet.start(*command, *options, LAZYBRIDGE_LOCAL_WORKER="on", **settings)
