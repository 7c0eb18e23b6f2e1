"""From the broker's URL to a client, and from a failure to connect to what the user should do."""

from typing import Any
from urllib.parse import quote, urlencode

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from lazybridge_worker.errors import UsageError
from lazybridge_worker.settings import keep_secret, redact
from lazybridge_worker.urls import ServerUrl, split_url


class Address:
    def __init__(self, url: str) -> None:
        parts = split_url(url)
        self.url, self._shown = _escaped(parts) if parts else "", repr(parts)
        keep_secret(parts.password if parts else "")

    def client(self) -> Any:
        # A repeated pop would lose messages, and a repeated push would double them.
        options: dict[str, Any] = {
            "socket_timeout": None,
            "socket_connect_timeout": 3,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        try:
            return Redis.from_url(self.url, **options)
        except ValueError:  # the URL is not shown, since it may hold a password anywhere
            raise UsageError(
                "LAZYBRIDGE_BROKER_URL is not one server's URL. Use redis://:PASSWORD@HOST:PORT/DB, or rediss://."
            ) from None

    def refusal(self, error: Exception) -> UsageError:
        is_option = isinstance(error, TypeError)  # its name may be the rest of a password
        cause = "its URL has an unknown option" if is_option else str(error).rstrip(".") or "it does not answer"
        message = f"Cannot use the broker at {self._shown}: {cause}. Start it, or correct LAZYBRIDGE_BROKER_URL."
        return UsageError(redact(message))


def _escaped(url: ServerUrl) -> str:
    """The one form that redis-py and kombu both read rightly."""
    login = f"{quote(url.user, safe='')}:{quote(url.password, safe='')}@" if url.user or url.password else ""
    return f"{url.scheme}://{login}{url.hosts}{url.path}?{urlencode(url.options)}".removesuffix("?")
