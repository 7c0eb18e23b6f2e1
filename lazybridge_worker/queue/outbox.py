"""Messages on their way to Redis. Where its memory is limited, they wait here until their queue has room.

Sent all at once, they would be refused, or evicted with their whole queue, each time that the store sent them again.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from time import monotonic

MOST_A_PUSH = 500
LEAST_ROOM_BYTES = 32_000
SHARE = 1 / 3  # of the free memory, for one queue: its messages are there twice while they are sent or fetched
KEPT_SECONDS = 5  # then a message is dropped, and the store sends it again


class Outbox:
    def __init__(self) -> None:
        self._room = math.inf  # bytes, in each queue
        self._waiting: defaultdict[str, deque[tuple[float, bytes]]] = defaultdict(deque)
        self._queued: Counter[str] = Counter()  # the bytes that each queue may hold by now

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, queue: str, message: bytes) -> None:
        self._waiting[queue].append((monotonic(), message))

    def fit_to(self, memory: Mapping[str, int]) -> None:
        """`memory` is Redis's answer to INFO."""
        limit = memory.get("maxmemory") or math.inf
        self._room = max(LEAST_ROOM_BYTES, SHARE * (limit - memory.get("used_memory", 0)))

    def take(self) -> Iterator[tuple[str, list[tuple[float, bytes]]]]:
        """What there is room for, a push at a time. An empty queue has room for one message of any size."""
        oldest = monotonic() - KEPT_SECONDS
        for queue, waiting in list(self._waiting.items()):
            while self._room < math.inf and waiting and waiting[0][0] < oldest:
                waiting.popleft()
            while waiting and self._queued[queue] < self._room:
                push: list[tuple[float, bytes]] = []
                while waiting and len(push) < MOST_A_PUSH and self._queued[queue] < self._room:
                    push.append(waiting.popleft())
                    self._queued[queue] += len(push[-1][1])
                yield queue, push
            if not waiting:
                del self._waiting[queue]

    def put_back(self, queue: str, refused: list[tuple[float, bytes]]) -> None:
        self._waiting[queue].extendleft(reversed(refused))
        self._room = LEAST_ROOM_BYTES

    @property
    def held_queues(self) -> list[str]:
        return list(self._waiting)

    @property
    def is_out_of_room(self) -> bool:
        return self._room == LEAST_ROOM_BYTES or any(self._queued[queue] >= self._room for queue in self._waiting)

    def note_length(self, queue: str, messages: int) -> None:
        """Those in the queue are taken to be as large as the next."""
        self._queued[queue] = messages * len(self._waiting[queue][0][1])
