"""All the values that a stage's code reaches, as they are now, each under the name that the code gives it."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from lazybridge_worker.codec import digest
from lazybridge_worker.settings import redactor
from lazybridge_worker.tracking.contents import Contents, Encounters
from lazybridge_worker.tracking.facts import Chain
from lazybridge_worker.tracking.objects import UNKNOWN, defaults_of, descend, follow_chain, has
from lazybridge_worker.tracking.outside import look_at_variable, names_a_credential
from lazybridge_worker.tracking.source import nested, read
from lazybridge_worker.tracking.state import Mutations
from lazybridge_worker.tracking.statements import origins

OWN_SETTINGS = "what it was built with"
_WRITERS = ("write", "writerow", "__setitem__")
_READS_DOCS = {"__doc__", "getdoc"}


@dataclass
class ReachedValues:
    digest: str
    parts: dict[str, str]  # a digest for each function and variable, to say which has changed
    findings: Encounters


def reach_of(targets: Sequence[Any], state: Mutations) -> ReachedValues:
    """What `state` says the code changes is left out. It learns more here, so ask again if it has grown."""
    survey = _Survey(state)
    survey.add(OWN_SETTINGS, Contents(state, survey.findings).digest(tuple(targets)))
    for function in survey.findings.functions:  # which grows meanwhile
        survey.function(function)
    if survey.reads_docs:
        survey.add("a docstring", digest(survey.findings.docs))
    parts = {name: digest(each) for name, each in survey.parts.items()}
    return ReachedValues(digest(survey.in_order), parts, survey.findings)


class _Survey:
    def __init__(self, state: Mutations) -> None:
        self.state, self.reads_docs = state, False
        self.findings = Encounters(hide=redactor(only_secrets=True))
        self.parts: dict[str, list[str]] = defaultdict(list)
        self.in_order: list[str] = []
        self._described: dict[int, tuple[object, str]] = {}  # holds each value, so that no id is used again

    def add(self, name: str, described: str) -> None:
        self.parts[name].append(described)
        self.in_order.append(described)

    def function(self, function: FunctionType) -> None:
        self.state.run(function)
        facts, own = read(function.__code__, function.__code__.co_filename), Contents(self.state, self.findings)
        settings = [own.named(defaults_of(function)), own.hints(function, function.__globals__)]
        name = function.__name__.replace("<lambda>", "a lambda")
        self.add(f"the code of {name}", digest(facts.form, own.digest(None), settings))
        self.findings.docs += [function.__doc__, function.__globals__.get("__doc__")]
        for code in nested(function.__code__):
            self.reads_docs |= not _READS_DOCS.isdisjoint(code.co_names)
            for constant in code.co_consts:
                if type(constant) is str:
                    self.findings.note_word(constant)
        for used, (value, is_state) in dict(self._references(function, facts.reads)).items():
            if is_state:
                self.add(".".join(used), digest(self._built_by(function, used[0], value, False)))
            elif not own.hides(used[-1], value):
                self.add(".".join(used), self._value(function, used[0], value))

    def _references(self, function: FunctionType, chains: set[Chain]) -> Iterator[tuple[Chain, tuple[Any, bool]]]:
        for chain in sorted(chains):
            places, value, rest = follow_chain(function, chain)
            if not self.state.changed.isdisjoint(places):  # it may not be set yet
                yield chain[:1], (UNKNOWN, True)
            elif value is sys and rest[:1] == ("argv",):
                yield chain[:2], (sys.argv, False)
            elif chain == ("globals",) and value is UNKNOWN:  # as in `globals()[f"PROMPT_{kind}"]`
                for name, each in sorted(function.__globals__.copy().items()):
                    if isinstance(each, str | FunctionType) and not name.startswith("_"):
                        yield (name,), (each, False)
            elif value is not UNKNOWN:
                yield chain[: len(chain) - len(rest)], (value, False)

    def _value(self, function: FunctionType, variable: str, value: object) -> str:
        if id(value) not in self._described:
            contents = Contents(self.state, self.findings)
            described = contents.digest(value)
            self._described[id(value)] = value, described  # first, since its statements may lead back to it
            if contents.met_live or contents.met_state:
                built_by = self._built_by(function, variable, value, contents.met_live)
                self._described[id(value)] = value, digest(described, built_by)
        return self._described[id(value)][1]

    def _built_by(self, function: FunctionType, variable: str, value: object, is_live: bool) -> list[Any]:
        """State counts by how it starts out. A live object also counts by how it is set up, and from what."""
        described: list[Any] = []
        for statements, namespace in origins(function, variable, value):
            for statement in statements:
                described += [statement.tokens] if is_live or statement.binds else []
                for first, *rest in (name.split(".") for name in statement.names if is_live):
                    _, used, _ = descend(namespace.get(first, UNKNOWN), tuple(rest))
                    is_setting = used is not UNKNOWN and not isinstance(used, ModuleType)
                    if is_setting and first != variable and not names_a_credential([first, *rest][-1]):
                        described.append(self._value(function, first, used))
                if is_live and not any(has(value, name) for name in _WRITERS):  # it may have been loaded from them
                    self.findings.open_files.update(filter(os.path.isfile, statement.texts))
                variables = (text for text in statement.texts if is_live and text.isidentifier() and text in os.environ)
                described += [look_at_variable(name).seen for name in variables if not names_a_credential(name)]
        return described
