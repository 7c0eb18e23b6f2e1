"""Reads one function: a normal form of its source, and the names that it reads, writes and calls.

Source is believed only if it compiles to the code that is running. Otherwise the bytecode stands in for it, which is
as exact but differs between versions of Python.
"""

import __future__

import ast
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from lazybridge_worker.codec import digest
from lazybridge_worker.tracking import bytecode
from lazybridge_worker.tracking.facts import ANY_KEY, ITEM, CallSite, Chain, CodeFacts, literal, signature

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LAYOUT_FIELDS = {"ctx", "kind", "type_comment", "is_lazy"}
_ENCLOSING_CLASS = re.compile(r"([^\W_]\w*)\.(?!<locals>)")


@lru_cache(maxsize=8192)
def read(code: CodeType, filename: str) -> CodeFacts:
    """`filename` is the code's own. It is part of the cache's key because code objects compare equal without it."""
    reading = CodeFacts()
    bodies = [bytecode.instructions(each) for each in nested(code)]
    for body in bodies:
        bytecode.note_names(body, reading)
    if definition := _definition(code, filename):
        _note_source(definition, code, reading)
    else:
        reading.form = digest(*map(bytecode.form, nested(code), bodies))
        for body in bodies:
            bytecode.note_chains(body, reading)
    return reading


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
            places += [
                (op.argval, op.positions) for op in bytecode.instructions(code) if isinstance(op.argval, CodeType)
            ]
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
    tokens = signature(code)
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
