"""Talking to workers as `celery control` and Flower's pages do."""

from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

from tests.support.waiting import wait_until

LOGIN = "admin:flower-password"


def tell(app, command, **arguments):
    """The one worker's answer."""
    (reply,) = app.control.broadcast(command, arguments, reply=True, limit=1, timeout=20)
    (answer,) = reply.values()
    return answer


def name_of_worker(app):
    """Once it answers."""
    (reply,) = wait_until(lambda: app.control.ping(limit=1, timeout=0.3), 60)
    return next(iter(reply))


def ask_flower(port, path, method="GET", login=LOGIN):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, headers={"Authorization": f"Basic {b64encode(login.encode()).decode()}"})
        response = connection.getresponse()
        return response.status, response.read().decode()
