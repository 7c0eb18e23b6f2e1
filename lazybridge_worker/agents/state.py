"""What outlives a run: a Store of values, and a Memory of turns. Stages read and write them, once a run."""

import json
import os
from collections.abc import Callable
from typing import Any

from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import decode, encode
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.flow.wrappers import Conversation
from lazybridge_worker.runtime.direct import MemoryShelf
from lazybridge_worker.runtime.job import Job, Shelf, current_job
from lazybridge_worker.runtime.stages import Action
from lazybridge_worker.runtime.threads import invoke

VALUE, OUTPUT, TURNS = "value ", "output ", "turns "  # what a shelf's keys start with


class Store:
    """Values by key, with their types. In memory, or with `db` in a SQLite file or at a PostgreSQL URL."""

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        self.shelf: Shelf = MemoryShelf()
        self.local_only = "a Store or Memory that is kept in this process's memory" if db is None else ""
        if db is not None:
            from lazybridge_worker.store.database import Database  # SQLAlchemy is slow to import
            from lazybridge_worker.store.entries import Entries

            self.shelf = Entries(Database(os.fspath(db)))

    def write(self, key: str, value: Any) -> None:
        self.shelf.change(VALUE + key, lambda _: (list(encode(value)), None))

    def read(self, key: str, default: Any = None) -> Any:
        stored = self.shelf.get(VALUE + key)
        return default if stored is None else decode(*stored)

    def read_all(self) -> dict[str, Any]:
        return {key: decode(*stored) for key, stored in self._stored().items()}

    def keys(self) -> list[str]:
        return list(self._stored())

    def delete(self, key: str) -> None:
        self.shelf.change(VALUE + key, lambda _: (None, None))

    def compare_and_swap(self, key: str, expected: Any, new: Any) -> bool:
        """Write only if the value is still `expected` (None for no value), and say whether it was."""

        def swap(stored: Any) -> tuple[Any, bool]:
            return (list(encode(new)), True) if (stored and decode(*stored)) == expected else (stored, False)

        return self.shelf.change(VALUE + key, swap)

    def text(self) -> str:
        """As it appears in `sources=`."""
        return "\n".join(f"{key}: {text}" for key, (text, _) in self._stored().items())

    def _stored(self) -> dict[str, list[str]]:
        return {
            key.removeprefix(VALUE): value for key, value in self.shelf.everything().items() if key.startswith(VALUE)
        }


class Memory:
    """Earlier turns, replayed on each call. Rows of a batch read it but never add to it."""

    def __init__(self, store: Store | None = None, key: str = "memory", max_turns: int | None = None) -> None:
        self.store, self.key, self.max_turns = store or Store(), key, max_turns

    @property
    def turns(self) -> list[tuple[str, str]]:
        return [(user, assistant) for user, assistant in _turns(self.store.shelf, self.key, self.max_turns)]

    def add(self, user: str, assistant: str) -> None:
        _add_turns(self.store.shelf, self.key, [[user, assistant]], None)

    def clear(self) -> None:
        self.store.shelf.change(TURNS + self.key, lambda _: (None, None))

    def text(self) -> str:
        return "\n".join(f"User: {user}\nAssistant: {assistant}" for user, assistant in self.turns)


def _turns(shelf: Shelf, key: str, most: int | None) -> list[list[str]]:
    return [turn[:2] for turn in (shelf.get(TURNS + key) or [])[-(most or 0) :]]


def _add_turns(shelf: Shelf, key: str, turns: list[list[str]], writer: str | None) -> None:
    """Each is marked with its writer, so that a stage repeated after a crash adds nothing twice."""

    def add(stored: Any) -> tuple[Any, None]:
        stored = stored or []
        repeated = writer and any(turn[2] == writer for turn in stored)
        return stored if repeated else [*stored, *([*turn, writer] for turn in turns)], None

    shelf.change(TURNS + key, add)


def conversation(body: Node, memory: Memory | None, key: str | None, unkeyed: Node | None = None) -> Node:
    """Kept in the Memory, or with none, by the run's own surroundings: the store if it is durable."""
    most, local_only = (memory.max_turns, memory.store.local_only) if memory else (None, "")

    def shelf_of(job: Job) -> Shelf:
        return memory.store.shelf if memory else job.shelf

    async def read(prompt: Prompt) -> Outcome:
        return Outcome(data=await invoke(_turns, shelf_of(current_job.get()), prompt.text, most))

    async def write(prompt: Prompt) -> Outcome:
        job = current_job.get()
        if not job.one_of_many:
            await invoke(_add_turns, shelf_of(job), prompt.text, prompt.data or [], job.key)
        return Outcome()

    return Conversation(
        body, Action(read, ["recall", most], local_only=local_only), Action(write, "remember"), key, unkeyed
    )


def writing(store: Store, key: str) -> Action:
    async def act(prompt: Prompt) -> Outcome:
        await invoke(store.shelf.change, key, lambda _: ([prompt.text, prompt.kind], None))
        return Outcome()

    return Action(act, ["write", key], local_only=store.local_only)


def reading(read: Callable[[], Any], identity: Any, local_only: str = "") -> Action:
    async def act(_: Prompt) -> Outcome:
        value = await invoke(read)
        return Outcome(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))

    return Action(act, ["read", identity], local_only=local_only)
