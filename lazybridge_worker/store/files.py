"""Attached images and PDFs: each kept once, by its content, for as long as some batch holds it."""

from collections.abc import Callable

from sqlalchemy import bindparam, exists, select

from lazybridge_worker.errors import StageError
from lazybridge_worker.store.database import Database
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.tables import file_uses, files

_c, _uses = files.c, file_uses.c
_NAMED, _BATCH = _c.digest == bindparam("named"), bindparam("batch", type_=_uses.batch_id.type)
_CONTENT = select(_c.content).where(_NAMED)
_LOCK = select(_c.content.is_not(None)).where(_NAMED).with_for_update()
_FILL = files.update().where(_NAMED).values(content=bindparam("to"))
_HELD = _c.digest.in_(select(_uses.digest).where(_uses.batch_id == _BATCH))
_LOCK_HELD = select(_c.digest).where(_HELD).order_by(_c.digest).with_for_update()
_FREE = files.delete().where(_HELD, ~exists().where(_uses.digest == _c.digest, _uses.batch_id != _BATCH))
_FORGET = file_uses.delete().where(_uses.batch_id == _BATCH)


def hold(tx: Transaction, batch_id: int, digest: str, read: Callable[[str], bytes]) -> None:
    """The file's row is locked here and in `release`, so that it is not freed just as another batch takes it up.

    Hold several in the order of their digests, which is the order that `release` locks them in.
    """
    while (is_filled := tx.value(_LOCK, named=digest)) is None:
        tx.insert(files, [{"digest": digest}], on="digest")
    if not is_filled:
        tx.run(_FILL, named=digest, to=read(digest))
    tx.insert(file_uses, [{"batch_id": batch_id, "digest": digest}], on="batch_id digest")


def release(tx: Transaction, batch_id: int) -> None:
    """Delete the files that this batch alone holds."""
    if tx.column(_LOCK_HELD, batch=batch_id):
        tx.run(_FREE, batch=batch_id)
        tx.run(_FORGET, batch=batch_id)


def read(database: Database, digest: str) -> bytes:
    with database.reading() as tx:
        content = tx.value(_CONTENT, named=digest)
    if content is None:
        raise StageError("MissingFile", "An attached file is no longer in the store. Run the batch from its input.")
    return bytes(content)
