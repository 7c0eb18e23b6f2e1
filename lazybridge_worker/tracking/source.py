"""Reads one function: a normal form of its source, and the names that it reads, writes and calls.

Source is believed only if it compiles to the code that is running. Otherwise the bytecode stands in for it, which is
as exact but differs between versions of Python.
"""

import __future__

import ast
import dis
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

from lazybridge_worker.codec import digest

Chain = tuple[str, ...]
"""A name and what is taken from it: `seen[x].append` is ("seen", ITEM, "append"). Empty for any other expression."""
ITEM = "[]"
ANY_KEY = object()

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LAYOUT_FIELDS = {"ctx", "kind", "type_comment", "is_lazy"}
_ENCLOSING_CLASS = re.compile(r"([^\W_]\w*)\.(?!<locals>)")


class CallSite(NamedTuple):
    callee: Chain
    args: list[Chain]
    keywords: dict[str, Chain]


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]
    attributes: Chain  # from what `__import__` returns to what the statement binds


@dataclass
class CodeFacts:
    """Covers nested functions too. Leaves out defaults, annotations and decorators, which live outside the code."""

    form: str = ""
    reads: set[Chain] = field(default_factory=set)
    writes: set[Chain] = field(default_factory=set)
    keys: dict[Chain, set[object]] = field(default_factory=dict)  # for a chain that may change an item: its first key
    calls: list[CallSite] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    imports: dict[str, list[Import]] = field(default_factory=dict)


@lru_cache(maxsize=8192)
def read(code: CodeType, filename: str) -> CodeFacts:
    """`filename` is the code's own. It is part of the cache's key because code objects compare equal without it."""
    reading = CodeFacts()
    bodies = [_instructions(each) for each in nested(code)]
    for body in bodies:
        _note_names(body, reading)
    if definition := _definition(code, filename):
        _note_source(definition, code, reading)
    else:
        reading.form = digest(*map(_bytecode_form, nested(code), bodies))
        for body in bodies:
            _note_bytecode_chains(body, reading)
    return reading


def literal(value: object) -> str:
    """A constant of the language, spelled the same in every process."""
    if isinstance(value, tuple):
        return f"({','.join(map(literal, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(literal, value)))}}}"
    if isinstance(value, CodeType):
        return value.co_name
    return hex(value) if type(value) is int else ascii(value)  # decimal has a limit on its length


# Finding the source of running code


def _definition(code: CodeType, filename: str) -> _Definition | None:
    linecache.checkcache(filename)
    source = "".join(linecache.getlines(filename))
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for compiler in ("module", "notebook", "pytest"):
        definitions = _definitions(source, flags, compiler)
        if found := definitions.get(code) or definitions.get(_without_positions(code)):
            return found
    return None


@lru_cache(maxsize=32)
def _definitions(source: str, flags: int, compiler: str) -> dict[CodeType, _Definition]:
    """Every function in the source, by the code that it compiles to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were shown when the file was imported
            tree = ast.parse(source)
            units = [compile(unit, "", "exec", flags, dont_inherit=True) for unit in _units(tree, source, compiler)]
    except (SyntaxError, ValueError):
        return {}
    nodes: dict[object, _Definition] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            nodes[node.lineno, node.end_lineno, node.col_offset, node.end_col_offset] = node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes[node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])] = node
    places: list[tuple[CodeType, object]] = []
    for code in (code for unit in units for code in nested(unit)):
        places.append((code, (code.co_name, code.co_firstlineno)))
        if any(isinstance(constant, CodeType) and constant.co_name == "<lambda>" for constant in code.co_consts):
            # Only the instruction that loads a lambda knows its columns.
            places += [(op.argval, op.positions) for op in _instructions(code) if isinstance(op.argval, CodeType)]
    return {key: nodes[place] for code, place in places if place in nodes for key in (_without_positions(code), code)}


def _units(tree: ast.Module, source: str, compiler: str) -> list[ast.Module]:
    """The same text gives different bytecode in a module, in a notebook's cell and in a test file."""
    if compiler == "module":
        return [tree]
    if compiler == "notebook":
        return [ast.Module([statement], []) for statement in tree.body]
    if pytest := sys.modules.get("_pytest.assertion.rewrite"):
        rewritten = ast.parse(source)
        pytest.rewrite_asserts(rewritten, source.encode())
        return [rewritten]
    return []


def _without_positions(code: CodeType) -> CodeType:
    constants = tuple(_without_positions(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_firstlineno=0, co_linetable=b"", co_consts=constants)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


# Reading source


def _note_source(definition: _Definition, code: CodeType, reading: CodeFacts) -> None:
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    tokens = _signature(code)
    inner: set[ast.AST] = set()
    pending: list[Any] = [body]
    while pending:  # not recursion: a long sum or a long `elif` is a very deep tree
        node = pending.pop()
        if isinstance(node, list):
            items = [item for item in node if not _is_docstring(item)]
            tokens.append(len(items))
            pending += items
        elif isinstance(node, ast.Constant):
            tokens.append(literal(node.value))
        elif isinstance(node, ast.AST):
            parts = _parts(node)
            tokens.append([type(node).__name__, *parts])
            pending += parts.values()
            if node not in inner:
                _note_chain(node, code, reading)
            if isinstance(node, ast.Attribute):
                inner.add(node.value)
        else:
            tokens.append(node)
    reading.form = digest(tokens)


def _signature(code: CodeType) -> list[Any]:
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
    return [code.co_flags & (_STARRED | _ASYNC), code.co_posonlyargcount, code.co_argcount, code.co_varnames[:count]]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _parts(node: ast.AST) -> dict[str, Any]:
    if isinstance(node, ast.JoinedStr):  # versions of Python cut an f-string's text into different pieces
        pieces: list[Any] = [""]
        for value in node.values:
            if isinstance(value, ast.Constant):
                pieces[-1] += value.value
            else:
                pieces += [value, ""]
        return {"values": pieces}
    # Empty fields are left out because each version of Python adds some.
    fields = sorted(ast.iter_fields(node))
    return {name: value for name, value in fields if value not in (None, []) and name not in _LAYOUT_FIELDS}


def _note_chain(node: ast.AST, code: CodeType, reading: CodeFacts) -> None:
    if isinstance(node, ast.Call) and (callee := _chain(node.func, code)):
        keywords = {keyword.arg: _chain(keyword.value, code) for keyword in node.keywords if keyword.arg}
        reading.calls.append(CallSite(callee, [_chain(arg, code) for arg in node.args], keywords))
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and (chain := _chain(node, code)):
        reading.reads.add(chain)
        if len(chain) > 1 and not isinstance(node.ctx, ast.Load):
            reading.writes.add(chain)
        if ITEM in chain and (chain[-1] != ITEM or not isinstance(node.ctx, ast.Load)):
            reading.keys.setdefault(chain, set()).add(_first_key(node))


def _first_key(node: ast.expr) -> object:
    key = ANY_KEY
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else ANY_KEY
        node = node.value
    return key if isinstance(node, ast.Name) else ANY_KEY


def _chain(node: ast.expr, code: CodeType) -> Chain:
    match node:
        case ast.Name(name):
            return (_mangled(name, code),)
        case ast.Call(ast.Name("super")):
            return code.co_varnames[:1]
        case ast.Attribute(owner, name):
            step = _mangled(name, code)
        case ast.Subscript(_, ast.Slice(), ast.Load()):  # a copy
            return ()
        case ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "get")):
            step = ITEM
        case _:
            return ()
    start = _chain(owner, code)
    return start and (*start, step)


def _mangled(name: str, code: CodeType) -> str:
    if name.startswith("__") and not name.endswith("__") and (classes := _ENCLOSING_CLASS.findall(code.co_qualname)):
        return f"_{classes[-1]}{name}"
    return name


# Reading bytecode


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]


def _operands(op: dis.Instruction) -> tuple[str, ...]:
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def _note_names(body: list[dis.Instruction], reading: CodeFacts) -> None:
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


def _bytecode_form(code: CodeType, body: list[dis.Instruction]) -> list[Any]:
    offsets = [op.offset for op in body]

    def operand(op: dis.Instruction) -> object:
        # A jump counts in instructions, since the padding left out above follows the line breaks.
        return sum(offset < op.argval for offset in offsets) if op.opcode in dis.hasjrel else literal(op.argval)

    return [_signature(code), [(op.opname, operand(op)) for op in body]]


def _gives_slice(op: dis.Instruction) -> bool:
    return op.opname == "BUILD_SLICE" or isinstance(op.argval, slice)  # a constant from 3.14 on


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_OP" and op.argrepr == "[]"  # from 3.14 on


def _note_bytecode_chains(body: list[dis.Instruction], reading: CodeFacts) -> None:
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
