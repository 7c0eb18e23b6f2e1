"""One connection to Redis, kept for a loop that is always asking. Borrowing one costs more than the asking."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from redis import ResponseError

IDLE_SECONDS = 1  # after which the server may have hung up
Command = Sequence[str | bytes | int]


class RedisLine:
    def __init__(self, redis: Any) -> None:
        self._pool = redis.connection_pool
        self._connection: Any = None
        self._asked_at = 0.0

    async def ask(self, *commands: Command) -> list[Any]:
        """The replies, after one round trip. A refusal is returned in its place."""
        connection = self._connection = self._connection or self._pool.get_available_connection()
        try:
            if not connection.is_connected or monotonic() - self._asked_at > IDLE_SECONDS:
                await self._pool.ensure_connection(connection)  # sending would connect too, but ask no Sentinel
            self._asked_at = monotonic()
            await connection.send_packed_command(connection.pack_commands(commands), check_health=False)
            return [await self._reply() for _ in commands]
        except BaseException:
            await connection.disconnect(nowait=True)  # or the next to ask would get these replies
            raise

    async def demand(self, *commands: Command) -> list[Any]:
        """As `ask`, but a refusal is raised."""
        replies = await self.ask(*commands)
        for reply in replies:
            if isinstance(reply, ResponseError):
                raise reply
        return replies

    async def hang_up(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.disconnect()
            await self._pool.release(connection)

    async def _reply(self) -> Any:
        try:
            return await self._connection.read_response()
        except ResponseError as refusal:
            return refusal
