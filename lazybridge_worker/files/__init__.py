"""Rows in and results out, in the formats that people save."""

from lazybridge_worker.files.columns import find_column, prompt_column
from lazybridge_worker.files.output import check_output, write_records
from lazybridge_worker.files.reading import read_rows
from lazybridge_worker.files.rows import MAX_ROW_BYTES

__all__ = ["MAX_ROW_BYTES", "check_output", "find_column", "prompt_column", "read_rows", "write_records"]
