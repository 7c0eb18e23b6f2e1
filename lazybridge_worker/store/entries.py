"""Small values by name: users' entries, conversations, and the state of rate limits."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import bindparam, select

from lazybridge_worker.codec import loads
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction, as_json
from lazybridge_worker.store.tables import entries

T = TypeVar("T")

_KEYED = entries.c.key == bindparam("named")
_ALL = select(entries).order_by(entries.c.key)
_GET = select(entries.c.value).where(_KEYED)
_LOCK = _GET.with_for_update()
_SET = entries.update().where(_KEYED).values(value=bindparam("to"))
_DELETE = entries.delete().where(_KEYED)


def change(tx: Transaction, key: str, edit: Callable[[Any], tuple[Any, T]]) -> T:
    """`edit` is given the value, or None, and returns the new one and an answer. Nobody comes in between."""
    named = as_json(key)
    while (old := tx.value(_LOCK, named=named)) is None:
        tx.insert(entries, [{"key": named, "value": "null"}], on="key")
    new, answer = edit(loads(old))
    if new is None:
        tx.run(_DELETE, named=named)
    else:
        tx.run(_SET, named=named, to=as_json(new))
    return answer


class StoredKeyValues:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> Any:
        with self._database.reading() as tx:
            return loads(tx.value(_GET, named=as_json(key)) or "null")

    def everything(self) -> dict[str, Any]:
        with self._database.reading() as tx:
            return {loads(key): loads(value) for key, value in tx.mapping(_ALL).items()}

    def change(self, key: str, edit: Callable[[Any], tuple[Any, T]]) -> T:
        with self._database.writing() as tx:
            return change(tx, key, edit)
