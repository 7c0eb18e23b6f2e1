"""The flows that a worker serves. Those that a program lends it are dropped once they are no longer used."""

from collections.abc import Container
from threading import Lock
from time import monotonic

from lazybridge_worker.flow.flow import Flow

IDLE_SECONDS = 2.0
KEPT_IDLE = 8  # the most recently used, so that a program's few pipelines are always ready


class ServedFlows:
    """Callers' threads add to it, so its dicts are copied before they are looped over."""

    def __init__(self) -> None:
        self.by_hash: dict[str, Flow] = {}
        self.lent: dict[str, float] = {}  # when each was last asked for
        self._by_batch: dict[int, tuple[Flow, float]] = {}  # with the time of the start that brought it
        self._choosing = Lock()

    def add(self, flow: Flow, is_lent: bool) -> bool:
        """Whether it is new."""
        is_new = flow.hash not in self.by_hash
        if is_lent and (is_new or flow.hash in self.lent):
            self.lent[flow.hash] = monotonic()
        self.by_hash.setdefault(flow.hash, flow)
        return is_new

    def prefer(self, flow: Flow, batch_id: int, started_at: float) -> None:
        """Equal hashes can still differ in what is not hashed, such as a key. A batch keeps its caller's own flow."""
        self.add(flow, is_lent=True)
        with self._choosing:
            if self.by_hash.get(flow.hash) is flow:
                self._by_batch.pop(batch_id, None)
            else:
                self._by_batch[batch_id] = flow, started_at

    def get(self, flow_hash: str, batch_id: int) -> Flow | None:
        own, _ = self._by_batch.get(batch_id, (None, 0))
        return own if own and own.hash == flow_hash else self.by_hash.get(flow_hash)

    def forget_start(self, batch_id: int, started_at: float) -> None:
        """News that one start has finished can come after the next has begun, perhaps with other values."""
        with self._choosing:
            if batch_id in self._by_batch and self._by_batch[batch_id][1] == started_at:
                del self._by_batch[batch_id]

    def drop_all_but(self, in_use: Container[str]) -> None:
        oldest_first, long_ago = sorted(self.lent.copy(), key=self.lent.__getitem__), monotonic() - IDLE_SECONDS
        idle = {each for each in oldest_first[:-KEPT_IDLE] if each not in in_use and self.lent[each] < long_ago}
        for flow_hash in idle:
            del self.lent[flow_hash], self.by_hash[flow_hash]
        for batch_id, (flow, started_at) in self._by_batch.copy().items() if idle else ():
            if flow.hash in idle:
                self.forget_start(batch_id, started_at)
