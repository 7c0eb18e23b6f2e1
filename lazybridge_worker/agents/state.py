"""What outlives a run: a Store of values, and a Memory of turns. Stages read and write them, once a run."""

import json
import os
from collections.abc import Callable
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from lazybridge_worker.agents.tracked_values import TrackedKeyValues
from lazybridge_worker.errors import PlanCompileError
from lazybridge_worker.flow.data import KeptToRow, Turns
from lazybridge_worker.flow.history import Conversation, Recall, Transcript, transcript
from lazybridge_worker.flow.node import Node
from lazybridge_worker.flow.payloads import decode, encode
from lazybridge_worker.flow.values import Outcome, Prompt
from lazybridge_worker.options import Count, Must, checked
from lazybridge_worker.runtime.direct import MemoryKeyValues
from lazybridge_worker.runtime.stage_context import KeyValues, current_stage
from lazybridge_worker.runtime.stages import FunctionStage
from lazybridge_worker.runtime.threads import invoke
from lazybridge_worker.settings import THIS_PROGRAM

VALUE, OUTPUT, TURNS = "value ", "output ", "turns "  # what a shelf's keys start with
Location = Annotated[str | os.PathLike[str], Must("a file's path or a URL", secret=True)]


class Store:
    """Values by key, with their types. In memory, or with `db` in a SQLite file or at a PostgreSQL URL."""

    @checked()
    def __init__(self, db: Location | None = None) -> None:
        key_values: KeyValues = MemoryKeyValues()
        self.location = THIS_PROGRAM
        if db is not None:
            from lazybridge_worker.store.database import Database  # SQLAlchemy is slow to import
            from lazybridge_worker.store.entries import StoredKeyValues

            database = Database(os.fspath(db))
            key_values, self.location = StoredKeyValues(database), database.id
        self.key_values = TrackedKeyValues(key_values, "memory" if db is None else self.location, VALUE)

    def __tracked__(self) -> list[Any]:
        return [self.key_values]

    def write(self, key: str, value: Any) -> None:
        """Keep the value under the key: text, JSON values or a pydantic model."""
        self.key_values.change(VALUE + key, lambda _: (list(encode(value)), None))

    def read(self, key: str, default: Any = None) -> Any:
        """The value under the key, in the type that it was written with; or `default`."""
        stored = self.key_values.get(VALUE + key)
        return default if stored is None else decode(*stored)

    def read_all(self) -> dict[str, Any]:
        """Every key with its value."""
        return {key: decode(*stored) for key, stored in self._stored().items()}

    def keys(self) -> list[str]:
        """The keys that have a value."""
        return list(self._stored())

    def delete(self, key: str) -> None:
        """Remove the key's value, if it has one."""
        self.key_values.change(VALUE + key, lambda _: (None, None))

    def compare_and_swap(self, key: str, expected: Any, new: Any) -> bool:
        """Write only if the value is still `expected` (None for no value), and say whether it was."""

        def swap(stored: Any) -> tuple[Any, bool]:
            return (list(encode(new)), True) if (stored and decode(*stored)) == expected else (stored, False)

        return self.key_values.change(VALUE + key, swap)

    def text(self) -> str:
        """As it appears in `sources=`."""
        return "\n".join(f"{key}: {text}" for key, (text, _) in self._stored().items())

    def _stored(self) -> dict[str, list[str]]:
        return {key.removeprefix(VALUE): value for key, value in self.key_values.everything().items()}


class Memory:
    """Earlier turns, replayed on each call. A row of a batch reads it, and keeps its own turns to itself.

    They are kept in `store`, under `key`. With `max_turns`, only that many of the latest are replayed.
    """

    @checked(PlanCompileError)
    def __init__(self, store: Store | None = None, key: str = "memory", max_turns: Count | None = None) -> None:
        self.store, self.key = store or Store(), key
        self.max_turns = max_turns

    def __tracked__(self) -> list[Any]:
        return [self.store, self.key, self.max_turns]

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The (user, assistant) pairs that the next call is shown, oldest first."""
        return [(user, assistant) for user, assistant in _turns(self.store.key_values, self.key, self.max_turns)]

    def add(self, user: str, assistant: str) -> None:
        """Append a turn."""
        _add_turns(self.store.key_values, self.key, [[user, assistant]], None)

    def clear(self) -> None:
        """Forget every turn."""
        self.store.key_values.change(TURNS + self.key, lambda _: (None, None))

    def text(self) -> str:
        """The turns as a transcript, as it appears in `sources=`."""
        return transcript(_turns(self.store.key_values, self.key, self.max_turns))


def _turns(key_values: KeyValues, key: str, most: int | None) -> Turns:
    return [turn[:2] for turn in (key_values.get(TURNS + key) or [])[-(most or 0) :]]


def _add_turns(key_values: KeyValues, key: str, turns: Turns, writer: str | None) -> None:
    """Each is marked with its writer, so that a stage repeated after a crash adds nothing twice."""

    def add(stored: Any) -> tuple[Any, None]:
        stored = stored or []
        repeated = writer and any(turn[2] == writer for turn in stored)
        return stored if repeated else [*stored, *([*turn, writer] for turn in turns)], None

    key_values.change(TURNS + key, add)


def _shelf_of(memory: Memory | None) -> KeyValues:
    """With no Memory, turns are kept by the run's own surroundings: the store if it is durable."""
    return memory.store.key_values if memory else current_stage.get().key_values


def _recall(memory: Memory | None) -> Recall:
    most, location = (memory.max_turns, memory.store.location) if memory else (None, "")

    async def read(prompt: Prompt) -> Outcome:
        return Outcome(data=await invoke(_turns, _shelf_of(memory), prompt.text, most))

    return Recall(
        FunctionStage(read, ["recall", most], location=location, reaches=[memory]), memory and memory.store, most
    )


def conversation(body: Node, memory: Memory | None, key: str | None, unkeyed: Node | None = None) -> Node:
    async def write(prompt: Prompt) -> Outcome:
        job = current_stage.get()
        if job.one_of_many:
            return Outcome(data=KeptToRow(True))
        await invoke(_add_turns, _shelf_of(memory), prompt.text, prompt.data or [], job.key)
        return Outcome()

    remember = FunctionStage(write, "remember")
    remember.writes_to_memory = bool(memory and memory.store.location == THIS_PROGRAM)
    return Conversation(body, _recall(memory), remember, key, unkeyed)


def history_of(memory: Memory) -> Node:
    return Transcript(_recall(memory), memory.key)


_written: WeakKeyDictionary[Store, set[str]] = WeakKeyDictionary()  # the keys that this program's stages write


def may_hold_output(store: Store, agent: str) -> bool:
    """Whether an agent of that name was built on this store, or has left an output in it."""
    return OUTPUT + agent in _written.get(store, ()) or store.key_values.get(OUTPUT + agent) is not None


def writing(store: Store, key: str, rows_too: bool = True) -> FunctionStage:
    _written.setdefault(store, set()).add(key)

    async def act(prompt: Prompt) -> Outcome:
        if rows_too or not current_stage.get().one_of_many:
            await invoke(store.key_values.change, key, lambda _: ([prompt.text, prompt.kind], None))
        return Outcome()

    stage = FunctionStage(act, ["write", key], location=store.location)
    stage.writes_to_memory = store.location == THIS_PROGRAM
    return stage


def reading(read: Callable[[], Any], identity: Any, store: Store | None = None) -> FunctionStage:
    async def act(_: Prompt) -> Outcome:
        value = await invoke(read)
        return Outcome(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))

    return FunctionStage(act, ["read", identity], location=store.location if store else "", reaches=[store or read])
