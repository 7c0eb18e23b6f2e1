"""The names that batches and submitted runs are found by, and telling apart pipelines that have none of their own."""

import os
import secrets
from pathlib import Path

from lazybridge_worker.client import deployment as deployments
from lazybridge_worker.codec import digest
from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.flow import Flow
from lazybridge_worker.runtime.rows import spec_of
from lazybridge_worker.store import batches, runs
from lazybridge_worker.store.batches import BatchRow
from lazybridge_worker.store.sql import Transaction
from lazybridge_worker.store.states import BatchState, RunState

LONGEST_NAME = 500
PATH_DIGITS = 10
STORED_PATH_DIGITS = 4  # in the names that format 0001 gave


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise UsageError(f"{what} is {name!r:.80}. Use printable text, as str() makes of a number or a UUID.")
    if odd := next((character for character in name if not character.isprintable()), None):
        raise UsageError(f"{what} is {name!r:.80}, and {odd!r} is invisible. Use printable text, or a hash of this.")
    if not name.strip() or len(name) > LONGEST_NAME:
        raise UsageError(f"{what} is {name!r:.80}. Use printable text of up to {LONGEST_NAME} characters.")
    return name


def check_kind(stored: BatchRow | None, flow: Flow) -> None:
    """A trial on a few rows must not replace the results of the full run, nor the other way round."""
    if stored and stored.input_version and not stored.submitted:
        was_compared = "compared" in spec_of(stored.spec)
        if was_compared != ("compared" in flow.spec):
            raise UsageError(
                f"'{stored.name}' is already the name of a {'comparison' if was_compared else 'batch'}, which this "
                "would replace. Choose another name: its replies are reused under any."
            )


def default_name(label: str, path: str | None, unnamed: Flow | None = None) -> str:
    """The same for the same file, so that running it again resumes. Other input has nothing to be known by."""
    if path is None or path == "-":
        return f"{label}-{secrets.token_hex(PATH_DIGITS // 2)}"
    start, mark = f"{label}-{Path(path).stem}-", _path_digest(path)
    name, short_name = start + mark[:PATH_DIGITS], start + mark[:STORED_PATH_DIGITS]
    with deployments.current().database.reading() as tx:
        found = batches.named_like(tx, short_name)
    of_file = [
        batch
        for batch in found
        if batch.name.startswith(name) or (batch.name == short_name and not _is_of_another_file(batch, mark))
    ]
    if unnamed is None:
        return next((batch.name for batch in of_file if batch.name in (name, short_name)), name)
    same = [batch for batch in of_file if _is_of(batch, unnamed)]
    related = same or [batch for batch in of_file if _is_of_another_version(batch, unnamed)]
    return related[-1].name if related else f"{name}-{unnamed.node.signature[:6]}"


def submitted_name(flow: Flow, key: str) -> str:
    return f"{flow.name}/{check_name(key, 'The key')}"


def name_under_key(tx: Transaction, flow: Flow, key: str, taken: BatchRow | None) -> str:
    """`taken` is the run that has the usual name. If that is another unnamed pipeline's, this one gets its own."""
    usual = submitted_name(flow, key)
    if flow.has_own_name:
        return usual
    own = f"{flow.name}~{flow.node.signature[:10]}/{key}"
    if batches.named(tx, own):
        return own
    if not taken or not taken.input_version or not taken.submitted or _is_of(taken, flow):
        return usual
    return usual if _shares_a_stage(taken, flow) and _has_stopped_short(tx, taken) else own


def _has_stopped_short(tx: Transaction, batch: BatchRow) -> bool:
    """Then it has no answer to be mistaken for another pipeline's, and an edit may be meant to mend it."""
    if batch.state == BatchState.ACTIVE:
        return not deployments.current().has_workers(tx, batch)
    return not any(runs.count(tx, batch, 1, state) for state in (RunState.DONE, RunState.SKIPPED))


def _path_digest(path: str) -> str:
    return digest(os.path.relpath(os.path.realpath(path)))


def _is_of_another_file(batch: BatchRow, mark: str) -> bool:
    """A path that gives other digits altogether is this file's, from before its folder was moved."""
    theirs = _path_digest(spec_of(batch.spec).get("input") or ".")
    return theirs != mark and theirs[:STORED_PATH_DIGITS] == mark[:STORED_PATH_DIGITS]


def _is_of(batch: BatchRow, flow: Flow) -> bool:
    return batch.flow == flow.hash or spec_of(batch.spec).get("signature") == flow.node.signature


def _is_of_another_version(batch: BatchRow, flow: Flow) -> bool:
    """It has the same steps, but for some at the end, and at least one stage that does the same."""
    steps = zip(spec_of(batch.spec).get("labels", ()), flow.labels, strict=False)
    return all(theirs == ours for theirs, ours in steps) and _shares_a_stage(batch, flow)


def _shares_a_stage(batch: BatchRow, flow: Flow) -> bool:
    """Format 0001 did not record stages, so its batches are taken to."""
    theirs = spec_of(batch.spec).get("stages")
    return theirs is None or any(stage.signature[:8] in theirs for stage in flow.stages)
