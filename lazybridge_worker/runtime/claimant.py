"""The worker in whose process a transaction is made, what it has room to claim, and what a claim gives it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.tickets import Ticket
from lazybridge_worker.store.workers import Offer


@dataclass(slots=True)
class Grant:
    """A claimed ticket, with all that its call needs."""

    ticket: Ticket
    batch: BatchRow
    prompt: Prompt | None  # unless its message has it
    inner: list[Outcome] = field(default_factory=list)  # the calls already made inside its stage


class Peers:
    """The other living workers."""

    def __init__(self, offers: Iterable[Offer] = ()) -> None:
        self._serving = Counter((flow, offer.owner) for offer in offers for flow in offer.queues)

    def of(self, batch: BatchRow) -> int:
        return self._serving[batch.flow, None] + self._serving[batch.flow, batch.owner]


@dataclass
class Claimant:
    worker: str
    offer: Offer
    free_slots: int
    claims: int = 0  # as the transaction begins
    peers: Peers = field(default_factory=Peers)

    def __post_init__(self) -> None:
        self._slots = self.free_slots + self.claims

    def wants_new_row(self, batch: BatchRow) -> bool:
        """Only in place of one that it has just finished, and within its share. The rest go to whoever is free.

        Half of its slots are always left to the queues, so that no other batch is kept out.
        """
        claims = self._slots - self.free_slots
        share = batch.concurrency / (1 + self.peers.of(batch))
        return bool(batch.submitted) or claims < min(self.claims, share, self._slots / 2)
