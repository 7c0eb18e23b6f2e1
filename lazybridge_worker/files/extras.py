"""The formats whose libraries are optional."""

from importlib.util import find_spec

from lazybridge_worker.errors import UsageError

_EXTRAS = {".xlsx": ("xlsx", "openpyxl"), ".parquet": ("parquet", "pyarrow")}


def require_extra(suffix: str) -> None:
    if suffix in _EXTRAS:
        extra, library = _EXTRAS[suffix]
        if find_spec(library) is None:
            raise UsageError(
                f"{suffix} files need the {extra} extra. In a clone of lazybridge-worker: pip install '.[{extra}]'"
            )
