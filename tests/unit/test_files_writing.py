import csv
import json
import os
import sys
import tempfile

import openpyxl
import pyarrow.parquet
import pytest

from lazybridge_worker.errors import LazyBridgeError, UsageError
from lazybridge_worker.files import check_output, read_rows, write_records, xlsx

FORMATS = ["jsonl", "json", "csv", "tsv", "xlsx", "parquet"]
FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@A1", "\t=1", " =1"]


def written(path, values, column="output"):
    write_records(path, [column], ({column: value} for value in values))
    return path


@pytest.mark.parametrize("extension", FORMATS)
def test_records_read_back_in_order(tmp_path, extension):
    records = [{"prompt": "007", "output": ' a,"b"\t\r\n世🙂 _x000D_ '}, {"prompt": "NA"}]
    write_records(tmp_path / f"out.{extension}", ["prompt", "output"], iter(records))
    first, second = read_rows(tmp_path / f"out.{extension}")
    assert first == records[0]
    assert second["prompt"] == "NA"
    assert not second.get("output")


@pytest.mark.parametrize("extension", FORMATS)
def test_no_records_still_make_a_file(tmp_path, extension):
    with pytest.raises(UsageError, match="no rows"):
        list(read_rows(written(tmp_path / f"out.{extension}", []), ["output"]))


def test_json_is_exact(tmp_path, capsys):
    values = ["=1+1", "\0\ud83d", 10**30 + 1, {"a": [None, 0.1]}]
    expected = [{"output": value} for value in values]
    assert json.loads(written(tmp_path / "out.json", values).read_text()) == expected
    assert list(map(json.loads, written(tmp_path / "out.jsonl", values).read_text().splitlines())) == expected
    written("-", values)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected


@pytest.mark.parametrize(
    ("extension", "expected"), [("csv", r"a\u0000b\ud83d"), ("xlsx", r"a\u0000b\ud83d"), ("parquet", "a\0b\\ud83d")]
)
def test_what_a_format_cannot_hold_becomes_a_visible_escape(tmp_path, extension, expected):
    path = written(tmp_path / f"out.{extension}", ["a\0b\ud83d"], column="\ud83d")
    assert list(read_rows(path, [r"\ud83d"])) == [{r"\ud83d": expected}]


def test_csv_formulas_stay_text_and_negative_numbers_are_left_alone(tmp_path):
    path = written(tmp_path / "out.csv", [*FORMULAS, "-5", -1.5e-7], column="=head")
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=head", *("'" + text for text in FORMULAS), "-5", "-1.5e-07"]


def test_xlsx_formulas_and_long_integers_stay_text(tmp_path):
    path = written(tmp_path / "out.xlsx", [*FORMULAS, "#N/A", 10**15 + 1, -5], column="=head")
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(path).active["A"]]
    assert cells == [*((text, "s") for text in ["=head", *FORMULAS, "#N/A", str(10**15 + 1)]), (-5, "n")]


@pytest.mark.parametrize("text", ["x" * 70_000, "🙂" * 20_000, "a\r\n" * 12_000], ids=["plain", "emoji", "returns"])
def test_text_too_long_for_an_xlsx_cell_continues_in_the_next_columns(tmp_path, text):
    write_records(tmp_path / "out.xlsx", ["output", "n"], [{"output": "short", "n": 1}, {"output": text, "n": 2}])
    short, long = read_rows(tmp_path / "out.xlsx")
    assert (short["n"], long.pop("n")) == (1, 2)
    assert list(long)[:2] == ["output", "output (part 2)"]
    assert "".join(long.values()) == text
    assert all(len(piece.encode("utf-16-le")) <= 2 * 32_767 for piece in long.values())


def test_rows_too_many_for_a_sheet_continue_on_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_SHEET_ROWS", 3)
    book = openpyxl.load_workbook(written(tmp_path / "out.xlsx", [1, 2, 3, 4]))
    assert {sheet.title: [cell.value for cell in sheet["A"]] for sheet in book} == {
        "Results": ["output", 1, 2],
        "Results 2": ["output", 3, 4],
    }


def test_parquet_columns_take_a_type_that_holds_every_value(tmp_path):
    columns = {
        "mixed": ([1, "a", {"b": True}], "string", ["1", "a", '{"b": true}']),
        "id": ([1, 2**62, None], "int64", [1, 2**62, None]),
        "huge": ([1, 10**30, None], "string", ["1", str(10**30), None]),
        "score": ([1, 0.5, None], "double", [1.0, 0.5, None]),
        "flag": ([True, False, None], "bool", [True, False, None]),
        "cost_usd": ([None] * 3, "double", [None] * 3),
        "input_tokens": ([None] * 3, "int64", [None] * 3),
    }
    records = [{name: given[row] for name, (given, _, _) in columns.items()} for row in range(3)]
    write_records(tmp_path / "out.parquet", list(columns), records)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    for name, (_, kind, values) in columns.items():
        assert (str(table[name].type), table[name].to_pylist()) == (kind, values)


@pytest.mark.parametrize("extension", FORMATS)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, extension):
    def values():
        yield "a"
        raise OSError(28, "No space left on device")

    path = tmp_path / f"out.{extension}"
    path.write_text("old")
    with pytest.raises(LazyBridgeError, match="No space left"):
        written(path, values())
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_new_file_has_normal_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    (tmp_path / "normal").touch()
    path = written(tmp_path / "out.csv", ["a"])
    assert path.stat().st_mode == (tmp_path / "normal").stat().st_mode
    path.chmod(0o600)
    assert written(path, ["b"]).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.pdf", "format is unknown"),
        ("gone/out.csv", "does not exist"),
        (".", "directory"),
        ("in.csv", "it is the input"),
        ("soft.csv", "it is the input"),
        ("hard.csv", "it is the input"),
        ("out.parquet", "parquet extra"),
    ],
)
def test_a_bad_output_is_refused_beforehand(tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    source = written(tmp_path / "in.csv", ["a"])
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    with pytest.raises(UsageError, match=message):
        check_output(tmp_path / name, source)


def test_the_file_behind_standard_input_is_not_overwritten(tmp_path, monkeypatch):
    with written(tmp_path / "in.csv", ["a"]).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        with pytest.raises(UsageError, match="it is the input"):
            check_output(tmp_path / "in.csv", "-")


def test_an_unwritable_folder_is_refused():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(UsageError, match="Permission denied"):
                check_output(f"{folder}/out.csv", None)
        finally:
            os.seteuid(user)


def test_checking_a_good_output_creates_nothing(tmp_path):
    check_output(tmp_path / "out.csv", tmp_path / "gone.csv")
    check_output("-", "-")
    assert not list(tmp_path.iterdir())
