"""Core statements, compiled once and run on the driver's own cursor, each on a whole set of rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from importlib import import_module
from itertools import starmap
from operator import itemgetter
from time import time
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Dialect, Double, Table, Text, bindparam, cast, column, extract, func, select, true
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.elements import ClauseElement
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import JSON, NullType

from lazybridge_worker.codec import dumps

R = TypeVar("R")
Upsert = Callable[[Any], Mapping[str, Any]]  # given the row that collided, the columns to set
CLOCK = select(cast(extract("epoch", func.clock_timestamp()), Double))
_NAME = re.compile(r":(\w+)")


class Query(Generic[R]):
    """A SELECT whose rows are of one dataclass. It reads just the columns that the class names."""

    def __init__(self, row_type: type[R], statement: Any) -> None:
        columns = [statement.selected_columns[field.name] for field in fields(row_type)]  # type: ignore[arg-type]
        self.row_type, self.statement = row_type, statement.with_only_columns(*columns, maintain_column_froms=True)


class Among(ColumnElement[bool]):
    """`column IN (...)` with the whole list as one parameter, so that the statement's text never changes."""

    inherit_cache = False

    def __init__(self, of: ColumnElement[Any], name: str) -> None:
        self.of, self.parameter = of, bindparam(name, type_=NullType())


@compiles(Among, "sqlite")
def _among_json(among: Among, compiler: Any, **options: Any) -> str:
    return (
        f"{compiler.process(among.of, **options)} IN (SELECT value FROM json_each({compiler.process(among.parameter)}))"
    )


@compiles(Among, "postgresql")
def _among_array(among: Among, compiler: Any, **options: Any) -> str:
    """The planner cannot see into the list, so one plan serves every use."""
    of, kind = compiler.process(among.of, **options), among.of.type.compile(compiler.dialect)
    return f"{of} = ANY(ARRAY(SELECT json_array_elements_text({compiler.process(among.parameter)}::json)::{kind}))"


class _Elements(FunctionElement[str]):
    name, inherit_cache = "elements", True


@compiles(_Elements, "sqlite")
def _json_each(elements: _Elements, compiler: Any, **options: Any) -> str:
    return f"json_each({compiler.process(elements.clauses, **options)})"


@compiles(_Elements, "postgresql")
def _json_array_elements(elements: _Elements, compiler: Any, **options: Any) -> str:
    return f"json_array_elements_text({compiler.process(elements.clauses, **options)}::json)"


def each_of(name: str) -> ColumnElement[str]:
    """A column of the strings in a parameter that is a JSON list."""
    return _Elements(bindparam(name, type_=Text)).table_valued(column("value", Text), name=name).c.value


def as_json(value: Any) -> str:
    return dumps(value).decode()


class Transaction:
    def __init__(self, cursor: Any, dialect: Dialect) -> None:
        self._cursor, self._dialect, self._on_sqlite = cursor, dialect, dialect.name == "sqlite"
        self._now = 0.0
        self.after_commit: list[Callable[[], None]] = []  # until then, any statement may yet be refused

    @property  # not cached_property, whose one lock would make every transaction wait for a stalled one
    def now(self) -> float:
        """By the database's clock, so that machines need not agree on the time."""
        self._now = self._now or (time() if self._on_sqlite else float(self.value(CLOCK)))
        return self._now

    def run(self, statement: ClauseElement, /, **values: Any) -> Any:
        """The statement must be a constant, since it is compiled once and kept.

        PostgreSQL is sent it only with the next whose answer is read, or with the commit, and any error comes then.
        """
        text, fixed = _compiled(statement, self._dialect)
        for name, value in values.items():
            if type(value) is list:
                values[name] = as_json(value)
        return self._cursor.execute(text, fixed | values)

    def count_changed(self, statement: ClauseElement, /, **values: Any) -> int:
        return int(self.run(statement, **values).rowcount)

    def ask(self, statement: ClauseElement, /, **values: Any) -> Callable[[], list[Any]]:
        """Call the answer for its rows. Whatever is asked before then shares its round trip."""
        fetch: Callable[[], list[Any]] = self.run(statement, **values).fetchall
        return fetch().copy if self._on_sqlite else fetch

    def ask_rows(self, query: Query[R], /, **values: Any) -> Callable[[], list[R]]:
        fetch = self.ask(query.statement, **values)
        return lambda: list(starmap(query.row_type, fetch()))

    def rows(self, query: Query[R], /, **values: Any) -> list[R]:
        return self.ask_rows(query, **values)()

    def row(self, query: Query[R], /, **values: Any) -> R | None:
        return next(iter(self.rows(query, **values)), None)

    def column(self, statement: ClauseElement, /, **values: Any) -> list[Any]:
        return [value for (value,) in self.run(statement, **values).fetchall()]

    def value(self, statement: ClauseElement, /, **values: Any) -> Any:
        return next(iter(self.column(statement, **values)), None)

    def mapping(self, statement: ClauseElement, /, **values: Any) -> dict[Any, Any]:
        """From its first column to its second."""
        return dict(self.run(statement, **values).fetchall())

    def insert(
        self, table: Table, rows: Sequence[Mapping[str, Any]], on: str = "", upsert: Upsert | None = None
    ) -> None:
        """A row that collides `on` those columns is left out, or merged by `upsert`."""
        if rows:
            self._run_on_all(_insert(table, tuple(rows[0]), on, upsert, self._on_sqlite), rows)

    def update(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
        """Each row has an `id` and the same columns to set."""
        if rows:
            self._run_on_all(_update(table, tuple(rows[0]), self._on_sqlite), rows, ids=[row["id"] for row in rows])

    def _run_on_all(self, statement: ClauseElement, rows: Sequence[Mapping[str, Any]], **more: Any) -> None:
        if self._on_sqlite:
            text, values_of = _by_position(statement, self._dialect)
            self._cursor.executemany(text, map(values_of, rows))
        else:
            self.run(statement, rows=as_json(rows), **more)


@cache
def _compiled(statement: ClauseElement, dialect: Dialect) -> tuple[str, dict[str, Any]]:
    compiled: Any = statement.compile(dialect=dialect)
    return str(compiled), {name: value for name, value in compiled.params.items() if value is not None}


@cache
def _by_position(statement: ClauseElement, dialect: Dialect) -> tuple[str, Callable[[Any], Sequence[Any]]]:
    """SQLite's driver takes much longer to find a row's values by their names."""
    text, _ = _compiled(statement, dialect)
    names = _NAME.findall(text)
    return _NAME.sub("?", text), itemgetter(*names) if len(names) > 1 else lambda row: [row[names[0]]]


def _given(table: Table, names: Sequence[str]) -> Any:
    """PostgreSQL reads a set of rows from one JSON parameter several times faster than from one statement each."""
    rows = func.json_to_recordset(cast(bindparam("rows", type_=Text), JSON))
    return rows.table_valued(*(column(name, table.c[name].type) for name in names)).render_derived(with_types=True)


def _named(names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    return ((name, column(f":{name}", is_literal=True)) for name in names)


@cache
def _insert(table: Table, names: tuple[str, ...], on: str, upsert: Upsert | None, on_sqlite: bool) -> ClauseElement:
    statement = import_module(f"sqlalchemy.dialects.{'sqlite' if on_sqlite else 'postgresql'}").insert(table)
    if on_sqlite:
        statement = statement.values(dict(_named(names))).inline()
    else:
        statement = statement.from_select(names, select(_given(table, names)).where(true()))
    if upsert:
        statement = statement.on_conflict_do_update(index_elements=on.split(), set_=upsert(statement.excluded))
    elif on:
        statement = statement.on_conflict_do_nothing(index_elements=on.split())
    return statement  # type: ignore[no-any-return]


@cache
def _update(table: Table, names: tuple[str, ...], on_sqlite: bool) -> ClauseElement:
    given = dict(_named(names) if on_sqlite else _given(table, names).c.items())
    statement = table.update().where(table.c.id == given.pop("id")).values(given)
    # Told only of the join, PostgreSQL reads all of a small table, and keeps that plan as it grows.
    return statement if on_sqlite else statement.where(Among(table.c.id, "ids"))
