"""Rows in and results out, in the formats that people save."""

from lazybridge_worker.files.frames import held_rows
from lazybridge_worker.files.output import check_output, write_records
from lazybridge_worker.files.reading import read_rows
from lazybridge_worker.files.rows import MAX_ROW_BYTES

__all__ = ["MAX_ROW_BYTES", "check_output", "held_rows", "read_rows", "write_records"]
