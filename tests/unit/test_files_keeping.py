import os
from pathlib import Path

import pytest

from lazybridge_worker.files import keeping, write_records, xlsx

pytestmark = pytest.mark.parametrize("extension", ["jsonl", "ndjson", "json", "csv", "tsv", "xlsx", "parquet"])


def write(extension, done, pending=0, text='done\n"status":"done",\ud800'):
    """Other cells say `done` too, and must not be counted."""
    statuses = ["done"] * done + ["pending"] * pending
    records = ({"input.status": "done", "status": status, "output": text} for status in statuses)
    write_records(f"out.{extension}", ["input.status", "status", "output"], records)
    return Path(f"out.{extension}").read_bytes()


def kept():
    return {path.name: path.read_bytes() for path in Path().glob("*kept*")}


def test_a_file_with_more_rows_done_is_kept_and_no_kept_file_is_overwritten(extension, caplog):
    first = write(extension, 3)
    Path(f"out.{extension}").chmod(0o600)
    second = write(extension, 2, pending=5)
    assert "(3, against 2 now)" in caplog.text
    assert f"out.kept-1.{extension}" in caplog.text
    write(extension, 0, pending=1)
    assert kept() == {f"out.kept-1.{extension}": first, f"out.kept-2.{extension}": second}
    assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}


def test_nothing_is_kept_when_nothing_would_be_lost(extension, caplog):
    Path(f"out.{extension}").touch()
    for done, pending in (0, 0), (0, 9), (2, 7), (2, 0), (9, 0):
        write(extension, done, pending)
    assert os.listdir() == [f"out.{extension}"]
    assert not caplog.text


def test_the_same_results_are_kept_once(extension):
    for done in 3, 1, 3, 1:
        write(extension, done)
    assert list(kept()) == [f"out.kept-1.{extension}"]


@pytest.mark.parametrize("content", [b"\xff\x00 not a table", b"name,age\nAda,36\n", b'{"name": "Ada"}\n', b"[1]"])
def test_a_file_that_cannot_be_counted_is_kept(extension, content, caplog):
    Path(f"out.{extension}").write_bytes(content)
    write(extension, 5)
    assert kept() == {f"out.kept-1.{extension}": content}
    assert "could not be read as results" in caplog.text


def test_long_cells_and_further_sheets_are_counted(extension, monkeypatch, caplog):
    monkeypatch.setattr(xlsx, "MAX_SHEET_ROWS", 3)
    monkeypatch.setattr(keeping, "_CHUNK_BYTES", 7)
    write(extension, 5, pending=1, text="long " * 40_000)
    write(extension, 4)
    assert "(5, against 4 now)" in caplog.text
