import ast
from graphlib import TopologicalSorter
from pathlib import Path

import lazybridge_worker

PACKAGE = Path(lazybridge_worker.__file__).parent


def imported_at_once(source):
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom):
            yield statement.module
            yield from (f"{statement.module}.{each.name}" for each in statement.names)


def test_any_module_can_be_the_first_imported():
    """Each kind of process starts from another module, so a cycle that one survives may end the next."""
    imports = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        imports[name] = set(imported_at_once(path.read_text("utf-8"))) - {name}
    assert set(TopologicalSorter(imports).static_order()) > imports.keys()
