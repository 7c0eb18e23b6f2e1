"""Finds the statements that built a variable's value. They stand for one whose content says nothing, like a client."""

import ast
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from lazybridge_worker.settings import redact
from lazybridge_worker.tracking.outside import names_a_credential
from lazybridge_worker.tracking.ownership import is_own_namespace

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Statement(NamedTuple):
    tokens: tuple[str, ...]  # without layout or credentials
    names: tuple[str, ...]  # the variables that it reads, with their attributes, as "args.model"
    texts: tuple[str, ...]
    binds: bool  # or it sets up what is already bound
    lines: range  # of the function that it is in; empty at the top of a module


class Origin(NamedTuple):
    statements: list[Statement]
    namespace: dict[str, Any]  # where their names are found


def origins(function: FunctionType, name: str, value: object) -> Iterator[Origin]:
    """For the variable that the function calls `name`. One that was imported is followed to its own module."""
    code, namespace = function.__code__, function.__globals__
    if name in code.co_freevars:
        found = _by_variable("".join(linecache.getlines(code.co_filename))).get(name, [])
        yield Origin([each for each in found if code.co_firstlineno in each.lines], {})
    elif found := _at_top(namespace, name, code.co_filename):
        yield Origin(found, namespace)
    else:
        for _, module in sorted(sys.modules.copy().items()):
            other = vars(module) if type(module) is type(sys) else {}
            if other.get("__file__") and is_own_namespace(other):
                for alias in [alias for alias, each in other.copy().items() if each is value]:
                    yield Origin(_at_top(other, alias, other["__file__"]), other)


def _at_top(namespace: dict[str, Any], name: str, filename: str) -> list[Statement]:
    """In a notebook, they start at the last cell that bound the name."""
    found: list[Statement] = []
    for source in namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or filename))]:
        here = [each for each in _by_variable(source).get(name, ()) if not each.lines] if name in source else []
        found = here if any(each.binds for each in here) else found + here
    return list(dict.fromkeys(found))


@lru_cache(maxsize=64)
def _by_variable(source: str) -> dict[str, list[Statement]]:
    found = defaultdict(list)
    try:
        pending: list[tuple[ast.AST, range]] = [(ast.parse(source), range(0))]
    except (SyntaxError, ValueError):
        return {}
    while pending:
        node, lines = pending.pop()
        if isinstance(node, _SCOPES):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for name, binds in _set_by(node):
            found[name].append(_statement(node, binds, lines))
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        pending += reversed([(child, lines) for child in inner])
    return dict(found)


def _set_by(node: ast.AST) -> Iterator[tuple[str, bool]]:
    match node:
        case ast.Assign(targets):
            pass
        case ast.AnnAssign(target) | ast.AugAssign(target) | ast.withitem(_, ast.expr() as target):
            targets = [target]
        case ast.Expr(ast.Call(ast.Attribute(ast.Attribute() | ast.Subscript() as target))):
            targets = [target]  # as `session.headers.update(...)`
        case _:
            return
    for target in targets:
        for each in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
            root = each
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            if isinstance(root, ast.Name) and (root is each or not _is_credential(each)):
                yield root.id, root is each and not isinstance(node, ast.AugAssign)


def _statement(node: ast.AST, binds: bool, lines: range) -> Statement:
    tokens, names, texts, pending = list[str](), list[str](), list[str](), [node]
    while pending:
        match node := pending.pop():
            case ast.Constant(value):
                tokens.append(redact(ascii(value), only_secrets=True))
                texts += [value] if isinstance(value, str) else []
            case ast.keyword(str(name)) if names_a_credential(name):
                pass
            case ast.Dict(keys, values):
                pairs = (pair for pair in zip(keys, values, strict=True) if not _is_credential(pair[0]))
                pending += [part for pair in pairs for part in pair if part]
            case ast.Name() | ast.Attribute() if (dotted := ast.unparse(node)).replace(".", "_").isidentifier():
                tokens.append(dotted)
                names += [dotted] if isinstance(node.ctx, ast.Load) else []
            case _:
                tokens.append(getattr(node, "arg", None) or getattr(node, "attr", type(node).__name__))
                pending += ast.iter_child_nodes(node)
    return Statement(tuple(tokens), tuple(names), tuple(texts), binds, lines)


def _is_credential(node: ast.AST | None) -> bool:
    match node:
        case ast.Constant(str(name)) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return names_a_credential(name)
    return False
