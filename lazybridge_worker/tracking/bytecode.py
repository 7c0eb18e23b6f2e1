"""Reads one function's bytecode: for its names always, and for the rest where its source is missing."""

import dis
from itertools import pairwise
from types import CodeType
from typing import Any

from lazybridge_worker.tracking.facts import ITEM, Chain, CodeFacts, Import, literal, signature


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]


def _operands(op: dis.Instruction) -> tuple[str, ...]:
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def note_names(body: list[dis.Instruction], reading: CodeFacts) -> None:
    """Scopes are the compiler's business, so these come from the bytecode even when there is source."""
    importing: Import | None = None
    for index, op in enumerate(body):
        if op.opname.endswith("_GLOBAL") or op.opname == "LOAD_NAME":
            reading.globals.add(op.argval)
        if op.opname == "IMPORT_NAME":
            importing = Import(op.argval, body[index - 2].argval, body[index - 1].argval or (), ())
        elif op.opname == "IMPORT_FROM" and importing:
            importing = importing._replace(attributes=(*importing.attributes, op.argval))
        elif op.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")):
            names = _operands(op) if op.opname == "STORE_FAST_STORE_FAST" else _operands(op)[:1]
            reading.assigned.update(names)
            if importing:
                reading.imports.setdefault(names[0], []).append(importing)
                more = importing.names and body[index + 1].opname == "IMPORT_FROM"
                importing = importing._replace(attributes=()) if more else None


def form(code: CodeType, body: list[dis.Instruction]) -> list[Any]:
    offsets = [op.offset for op in body]

    def operand(op: dis.Instruction) -> object:
        # A jump counts in instructions, since the padding left out above follows the line breaks.
        return sum(offset < op.argval for offset in offsets) if op.opcode in dis.hasjrel else literal(op.argval)

    return [signature(code), [(op.opname, operand(op)) for op in body]]


def _gives_slice(op: dis.Instruction) -> bool:
    return op.opname == "BUILD_SLICE" or isinstance(op.argval, slice)  # a constant from 3.14 on


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_OP" and op.argrepr == "[]"  # from 3.14 on


def note_chains(body: list[dis.Instruction], reading: CodeFacts) -> None:
    """The instructions of one chain all start at the line and column of its name."""
    chains: dict[object, Chain] = {}
    for before, op in pairwise(body):
        start = op.positions and (op.positions.lineno, op.positions.col_offset)
        if op.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")):
            reading.reads.add(chains.pop(start, ()))
            chains[start] = _operands(op)[:1]
            if len(_operands(op)) > 1:  # two loads in one instruction: the position of the second is lost
                chains[None] = _operands(op)[1:]
        elif op.opname.startswith("CALL") or op.opname == "BINARY_SLICE" or _gives_slice(before):
            reading.reads.add(chains.pop(start, ()))  # what comes of it is another object
        elif op.opname.endswith(("_ATTR", "_METHOD", "_SUBSCR", "STORE_SLICE")) or _is_subscript(op):
            chain = chains.get(start) or chains.pop(None, ())
            step = op.argval if isinstance(op.argval, str) else ITEM
            stores = op.opname.startswith(("STORE", "DELETE"))
            if chain and not (stores and chain[-1] == step):  # `a.b += 1` has already loaded `a.b`
                chains[start] = chain = (*chain, step)
            if chain and stores:
                reading.writes.add(chain)
    reading.reads.update(chains.values())
    reading.reads.discard(())
