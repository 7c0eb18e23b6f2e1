"""What a Redis must allow. It is asked at the start, since later a refusal would look like an outage."""

from redis.exceptions import AskError, ClusterError, NoPermissionError

from lazybridge_worker.queue.app import exchanges
from lazybridge_worker.queue.connection import CLUSTER, BrokerAddress
from lazybridge_worker.queue.line import Command, RedisLine

ALLOW = "Allow that with ACL SETUSER; docs/fleet.md has the whole rule."
CLUSTER_CODES = ("CLUSTERDOWN", "CROSSSLOT", "MOVED ", "ASK ")  # an older redis-py has no classes for these


def _uses(prefix: str, database: str) -> list[Command]:
    """One use of each command, kind of key and channel."""
    events, control = exchanges()
    key, replies = f"{prefix}.queue", f"reply.{control}.pidbox"
    bindings, commands, task_events = (
        f"_kombu.binding.{replies}",
        f"/{database}.{control}.pidbox",
        f"/{database}.{events}/",
    )
    return [
        ("BRPOP", key, "lazybridge.another", 1),
        *((name, key) for name in ("GET", "DEL", "LLEN", "HGETALL", "EXISTS")),
        *((name, key, 1) for name in ("SET", "LPUSH", "LINDEX", "EXPIRE", "PEXPIRE", "ZREM")),
        *((name, key, 1, 1) for name in ("LRANGE", "LTRIM", "HSET", "ZRANGEBYSCORE")),
        ("LPUSH", f"asker.{replies}", 1),
        ("SMEMBERS", bindings),
        *((name, bindings, 1) for name in ("SADD", "SREM")),
        *(("PUBLISH", channel, 1) for channel in (f"{prefix}.news", f"{task_events}task.multi", commands)),
        ("SUBSCRIBE", f"{prefix}.news"),
        *(("PSUBSCRIBE", pattern) for pattern in (commands, f"{task_events}*")),
        ("ZADD", "_kombu.binding_deadlines", 1, 1),
        ("EVALSHA", "0" * 40, 0),
        *(("SCRIPT", name, "") for name in ("LOAD", "EXISTS")),
        ("PUNSUBSCRIBE",),
        ("TIME",),
        ("PING",),
    ]


async def objection(address: BrokerAddress, line: RedisLine, prefix: str) -> str | None:
    """Why this server will not do. It checks commands as they join a transaction, which is then abandoned."""
    uses: list[Command] = [("MULTI",), ("EXEC",), ("MULTI",)]
    try:
        replies = await line.ask(*uses)
        if not any(isinstance(reply, Exception) for reply in replies):
            replies = await line.ask(*(uses := _uses(prefix, address.database)))
    finally:
        await line.hang_up()
    if any(isinstance(reply, ClusterError | AskError) or str(reply).startswith(CLUSTER_CODES) for reply in replies):
        return CLUSTER
    wants = dict.fromkeys(filter(None, map(_want, uses, replies)))
    if not wants:
        return None
    return f"its user may not {', or '.join(wants)}. {ALLOW}"


def _want(use: Command, reply: object) -> str:
    if not (isinstance(reply, NoPermissionError) or "NOPERM" in str(reply)):  # EXEC has an error of its own
        return ""
    if "to run" in str(reply):
        return f"run SCRIPT|{use[1]!s}" if use[0] == "SCRIPT" else f"run {use[0]!s}"
    return f"use the {'channel' if 'channel' in str(reply) else 'key'} {use[1]!s}"
