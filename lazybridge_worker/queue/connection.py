"""From the broker's URL to a client and to Celery's settings, and from a fault to what the user should do."""

from typing import Any
from urllib.parse import quote, unquote, urlencode

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.backoff import NoBackoff

from lazybridge_worker.errors import UsageError
from lazybridge_worker.settings import keep_secret, redact
from lazybridge_worker.urls import ServerUrl, split_url

CONNECT_SECONDS = 3
SENTINEL_SECONDS = 1  # for one to answer, before the next is asked
SENTINEL_PORT = 26379
TLS = ("rediss", "sentinels")
FORMS = (
    "Use redis://:PASSWORD@HOST:PORT/DB, rediss:// for TLS, unix:///PATH?db=DB, "
    "or sentinel://:PASSWORD@HOST:PORT,HOST:PORT/DB?master_name=NAME."
)
CLUSTER = (
    "it is a Redis Cluster, where one command cannot wait on several queues. Set LAZYBRIDGE_BROKER_URL to a Redis "
    "with cluster mode off, alone or under Sentinel. It needs no persistence and little memory."
)


class BrokerAddress:
    def __init__(self, url: str) -> None:
        """Raises UsageError. The URL is not shown, since it may hold a password anywhere."""
        if not (parts := _split(url)):
            raise UsageError(f"LAZYBRIDGE_BROKER_URL is not a Redis URL. {FORMS}")
        self._parts, self.url, self.shown = parts, _escaped(parts), repr(parts)
        self.is_sentinel, self._options = parts.scheme.startswith("sentinel"), dict(parts.options)
        self._sentinel_login = {name: self._options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        self._master = self._options.pop("master_name", "") if self.is_sentinel else ""
        keep_secret(parts.password)
        keep_secret(self._sentinel_login["password"] or "")
        if self.is_sentinel and not self._master:
            raise UsageError("LAZYBRIDGE_BROKER_URL does not say which primary to ask for. Add ?master_name=NAME.")

    def client(self) -> Any:
        # A repeated pop would lose messages, and a repeated push would double them.
        once: dict[str, Any] = {
            "socket_connect_timeout": CONNECT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        try:
            if not self.is_sentinel:
                return Redis.from_url(self.url, socket_timeout=None, **once)
            servers = Sentinel(self._sentinels(), sentinel_kwargs=once | self._for_sentinels())
            return servers.master_for(self._master, **{"socket_timeout": None, **once, **self._for_primary()})
        except (ValueError, TypeError):
            raise UsageError(f"LAZYBRIDGE_BROKER_URL is not a Redis URL. {FORMS}") from None

    def for_celery(self) -> dict[str, Any]:
        parts, transport = self._parts, dict[str, Any]()
        url = _escaped(parts._replace(options=[]))
        if parts.scheme == "unix":
            url = _escaped(parts._replace(scheme="redis+socket", options=[("virtual_host", self.database)]))
        elif self.is_sentinel:
            each = (parts._replace(scheme="sentinel", hosts=host, options=[]) for host in parts.hosts.split(","))
            url = ";".join(map(_escaped, each))
            transport = {"master_name": self._master, "sentinel_kwargs": self._for_sentinels()}
        transport |= {"ack_emulation": False, "socket_timeout": 10, "socket_connect_timeout": CONNECT_SECONDS}
        return {"broker_url": url, "broker_transport_options": transport, "broker_use_ssl": self._tls()}

    @property
    def database(self) -> str:
        return self._options.get("db") or (self._parts.scheme != "unix" and self._parts.path.strip("/")) or "0"

    def cause(self, error: Exception) -> str:
        if isinstance(error, TypeError):  # its name may be the rest of a password
            return "its URL has an unknown option"
        if isinstance(error, MasterNotFoundError):  # which describes each client, with its login
            if "Authentication" in str(error) or "NoPermission" in str(error):
                return "its Sentinels refuse the login, which goes in sentinel_password= and sentinel_username="
            if "certificate" in str(error):
                return "its Sentinels' certificate is not trusted. Name your own authority with ssl_ca_certs=FILE"
            return f"no Sentinel knows of a working primary named {self._master!r}"
        if "unknown command" in str(error) and not self.is_sentinel:
            return "it is not a plain Redis. A Sentinel's URL is sentinel://HOST:PORT/DB?master_name=NAME"
        return redact(str(error).rstrip(".")) or "it does not answer"

    def refusal(self, cause: str) -> UsageError:
        return UsageError(redact(f"Cannot use the broker at {self.shown}: {cause}"))

    def _sentinels(self) -> list[tuple[str, int]]:
        places = (parse_url(f"redis://{host}") for host in self._parts.hosts.split(","))
        return [(place.get("host", "localhost"), place.get("port", SENTINEL_PORT)) for place in places]

    def _typed_options(self) -> dict[str, Any]:
        return dict(parse_url(f"redis://?{urlencode(self._options)}"))

    def _tls(self) -> dict[str, Any]:
        """Left to itself, kombu would not check the certificate."""
        if self._parts.scheme not in TLS:
            return {}
        given = {name: value for name, value in self._typed_options().items() if name.startswith("ssl_")}
        return {"ssl_cert_reqs": "required", **given}

    def _for_sentinels(self) -> dict[str, Any]:
        patience = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), SENTINEL_SECONDS)
        return {**self._sentinel_login, **patience, **self._tls(), "ssl": self._parts.scheme in TLS}

    def _for_primary(self) -> dict[str, Any]:
        login = {"username": self._parts.user or None, "password": self._parts.password or None}
        return {**self._typed_options(), **login, "db": int(self.database), "ssl": self._parts.scheme in TLS}


async def disconnect(client: Any) -> None:
    await client.aclose()
    if manager := getattr(client.connection_pool, "sentinel_manager", None):
        for sentinel in manager.sentinels:
            await sentinel.aclose()


def _split(url: str) -> ServerUrl | None:
    """It also reads Celery's spellings of a socket, of several Sentinels and of options."""
    first, *others = url.split(";sentinel://") if url.startswith("sentinel://") else [url]
    each = [split_url(text) for text in (first, *(f"sentinel://{other}" for other in others))]
    known = [parts for parts in each if parts]
    if len(known) < len(each):
        return None
    hosts = ",".join(parts.hosts for parts in known)
    options = [_in_our_spelling(*option) for parts in known for option in parts.options]
    parts = known[0]._replace(hosts=hosts, path=known[0].path or known[-1].path, options=options)
    if parts.scheme == "redis+socket":
        parts = parts._replace(scheme="unix")
    if parts.scheme == "unix":
        return parts._replace(path=quote(unquote(parts.path))) if parts.path and not parts.hosts else None
    return parts


def _in_our_spelling(name: str, value: str) -> tuple[str, str]:
    if name == "ssl_cert_reqs":  # Celery's manual has CERT_REQUIRED
        return name, value.lower().removeprefix("cert_")
    return "db" if name == "virtual_host" else name, value


def _escaped(url: ServerUrl) -> str:
    """The one form that redis-py and kombu both read rightly."""
    login = f"{quote(url.user, safe='')}:{quote(url.password, safe='')}@" if url.user or url.password else ""
    return f"{url.scheme}://{login}{url.hosts}{url.path}?{urlencode(url.options)}".removesuffix("?")
