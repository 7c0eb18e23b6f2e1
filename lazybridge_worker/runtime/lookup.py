"""What the store has of some writes: their tickets and checkpoints, and those of the links that follow them."""

from collections.abc import Sequence
from typing import Any

from lazybridge_worker.runtime.writes import Commit, TicketWrite
from lazybridge_worker.store import checkpoints, tickets
from lazybridge_worker.store.sql import Transaction


class Lookup:
    """It only asks, so it can share the round trip that takes the batches' locks."""

    def __init__(self, tx: Transaction, writes: Sequence[TicketWrite[Any]]) -> None:
        commits = [write for write in writes if type(write) is Commit]
        ids = [*(write.ticket for write in writes), *(each.following.ticket for each in commits if each.following)]
        keys = {*map(tickets.key_of, ids), *(commit.checkpoint["key"] for commit in commits)}
        self.tickets, self.attempts = tickets.ask(tx, ids), checkpoints.ask_attempts(tx, list(keys))
