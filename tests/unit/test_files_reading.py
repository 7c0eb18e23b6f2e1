import io
import json
import os
import random
import subprocess
import sys
import tracemalloc
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from lazybridge_worker.errors import UsageError
from lazybridge_worker.files import MAX_ROW_BYTES, read_rows
from lazybridge_worker.flow.columns import find_column, prompt_column

TABLE = [{"id": "007", "prompt": "Hello, world"}, {"id": "NA", "prompt": "Bye"}]


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(name, content, wanted=()):
        data = content.encode() if isinstance(content, str) else content
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            return list(read_rows("-", wanted))
        (tmp_path / name).write_bytes(data)
        return list(read_rows(tmp_path / name, wanted))

    return read


def prompts(*texts):
    return [{"prompt": text} for text in texts]


@pytest.mark.parametrize("name", ["in.csv", "in.TSV", "-"])
@pytest.mark.parametrize(
    "content",
    [
        'id,prompt\n007,"Hello, world"\nNA,Bye',
        "\ufeffid;prompt\r\n007;Hello, world\r\nNA;Bye\r\n",
        "id\tprompt\r007\tHello, world\rNA\tBye\r",
        "\n\nid|prompt\n\n007|Hello, world\n|\n  \nNA|Bye\n\n",
        'Prompts, March 2026\nid,prompt\n007,"Hello, world"\nNA,Bye\n',
        "Export;;\nBy:;Ann;\n;;\nid;prompt;\n007;Hello, world;\nNA;Bye;\n",
        "sep=;\nid;prompt\n007;Hello, world\nNA;Bye\n",
        ',id,prompt\n,007,"Hello, world"\n,NA,Bye\n',
        'id, prompt\n007, "Hello, world"\nNA, Bye\n',
        '```csv\nid,prompt\n007,"Hello, world"\nNA,Bye\n```\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, name, content):
    assert read(name, content) == TABLE


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((encoding, "Grüße 世界 🙂") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        ("cp1252", "Le café de Müller coûte 5 €"),
        ("mac-roman", "Résumé à écrire"),
        ("cp1251", "Привет как дела"),
        ("cp932", "こんにちは世界"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 15_000])
def test_usual_encodings_are_read_wherever_the_first_accent_is(read, encoding, text, plain_rows):
    content = "id,prompt\n" + "1,a plain row\n" * plain_rows + f"2,{text}\n"
    assert read("in.csv", content.encode(encoding))[-1] == {"id": "2", "prompt": text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("start", ["", "a", "ab", "abc", "a\0"])
@pytest.mark.parametrize("character", ["世", "🙂"])
def test_unicode_is_read_wherever_the_sample_cuts_a_character(read, encoding, start, character):
    text = start + character * 40_000
    assert read("in.txt", text.encode(encoding)) == prompts(text)


def test_cells_stay_as_typed(read):
    big = "x" * 2**20
    rows = read("in.csv", f' Prompt ,n\n" a\r\n""b""\0",1.50\n{big}\n,3\n')
    assert rows == [{" Prompt ": ' a\r\n"b"\0', "n": "1.50"}, {" Prompt ": big, "n": ""}, {" Prompt ": "", "n": "3"}]


def test_wanted_names_find_the_header_under_a_title(read):
    assert read("in.csv", "Survey\nid;Text\n1;a\n", ["text"]) == [{"id": "1", "Text": "a"}]
    assert read("in.csv", "Survey\n\nid;Text\n1;a\n") == [{"id": "1", "Text": "a"}]


def test_a_data_cell_saying_prompt_is_not_a_header(read):
    assert read("in.csv", "id,kind\n1,prompt\n2,b\n") == [{"id": "1", "kind": "prompt"}, {"id": "2", "kind": "b"}]


def test_an_unnamed_index_column_is_kept(read):
    assert read("in.csv", ",prompt\n0,a\n") == [{"column 1": "0", "prompt": "a"}]


def test_commas_in_the_only_column_are_part_of_the_prompt(read):
    assert read("in.csv", 'prompt\nHi, you\na,b;c\n"x,\ny"\n') == prompts("Hi, you", "a,b;c", "x,\ny")
    assert read("in.csv", "text\nHi, you\n", ["text"]) == [{"text": "Hi, you"}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "-"])
@pytest.mark.parametrize("as_array", [False, True])
def test_json_values_stay_exact(read, name, as_array):
    rows = [{"prompt": "\ud83d \0 \u2028", "id": 10**30 + 1, "more": [{"a": None}, 0.1, True]}, {"prompt": ""}]
    items = [*rows, {}, "bare"]
    content = json.dumps(items, indent=2) if as_array else "\n\n".join(map(json.dumps, items))
    assert read(name, content) == rows + prompts("bare")


def test_array_items_may_span_any_number_of_reads(read):
    rows = prompts(*("é]," * size for size in (1, 30_000, 7, 300_000)), *map(str, range(20_000)))
    assert read("in.json", json.dumps(rows)) == rows


@pytest.mark.parametrize("name", ["in.txt", "-"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, world", "Goodbye, moon"],
        ["Write me a story, prompt, and title", "Be brief, please, thanks"],
        ["Define this word:", "prompt", "and this"],
        ["[INST] hi [/INST]", "[1] cite"],
        ["{name} is here", "x"],
        ['"To be" or not', '"unclosed'],
        ["a,b"],
    ],
)
def test_plain_prompts_are_never_split(read, name, texts):
    assert read(name, "\r\n\r\n".join(texts)) == prompts(*texts)


def test_standard_input_knows_quoted_strings_and_other_headers(read):
    assert read("-", '"a\\nb"\n"c"\n') == prompts("a\nb", "c")
    assert read("-", "id,question\n1,Why\n") == [{"id": "1", "question": "Why"}]


def test_a_pipe_is_read_like_standard_input():
    reader, writer = os.pipe()
    os.write(writer, b"id,prompt\n1,a\n")
    os.close(writer)
    assert list(read_rows(f"/dev/fd/{reader}")) == [{"id": "1", "prompt": "a"}]
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.pdf", "x", "format is unknown"),
        ("in.csv", "", "no rows"),
        ("in.csv", "id,prompt\n", "no rows"),
        ("in.json", "[]", "no rows"),
        ("-", "\n", "standard input: it has no rows"),
        ("in.csv", "prompt, Prompt\na,b\n", "two columns are called 'prompt'"),
        ("in.csv", 'id,prompt\n1,"a\nb"\n2,c,d\n', "line 4 has more cells"),
        ("in.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3 has an unclosed quote"),
        ("in.csv", "text\nHello, world\nBye, moon\n", "line 2 has more cells"),
        ("in.csv", "text\n\nHello, world\n\nBye, moon\n", "line 3 has more cells"),
        ("in.csv", "prompt,\nHello, world\n", "line 2 has more cells"),
        ("in.csv", "Write a poem\nWrite a song\n", "line 1, 'Write a poem', may be a prompt"),
        ("in.csv", "Survey\nid;text\n1;a\n", "line 1, 'Survey', may be a prompt, a title"),
        pytest.param("in.txt", "é\n".encode() * 200 + b"\xff", "Save it as UTF-8", id="mixed encodings"),
        ("-", '// exported\n{"prompt": "a"}\n', "line 1 is not valid JSON"),
        ("in.jsonl", '"a"\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("in.jsonl", '"a" "b"\n', "line 1 is not valid JSON"),
        ("in.jsonl", '"a"\n7\n', "line 2 holds neither"),
        ("in.jsonl", '{"a": 1, "a": 2}\n', "line 1 .* two columns are called 'a'"),
        ("in.json", '[\n"a",\n{\n"b": }]', "line 4 is not valid JSON"),
        ("in.json", '[\n"a"', "line 2 lacks"),
        ("in.json", '["a"]\n["b"]', "line 2 goes on"),
        ("in.json", '{"data": [{"prompt": "a"}]}', "not an array"),
        ("in.xlsx", "id,prompt", "not a readable workbook"),
        ("in.parquet", "id,prompt", "not a readable Parquet"),
    ],
)
def test_bad_input_is_refused_in_one_line(read, name, content, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read(name, content)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "template"),
    [("in.txt", "%s"), ("in.jsonl", '"%s"'), ("in.json", '["%s"]'), ("in.csv", 'prompt\n"\n%s"')],
)
def test_a_row_over_the_limit_is_refused(read, name, template):
    with pytest.raises(UsageError, match="16 MB"):
        read(name, template % ("世" * (MAX_ROW_BYTES // 3 + 1)))


def test_a_missing_file_and_a_directory_are_refused(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        list(read_rows(tmp_path / "gone.csv"))
    with pytest.raises(UsageError, match="directory"):
        list(read_rows(tmp_path))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("in.csv", "prompt\n", "%s\n", ""), ("in.jsonl", "", '"%s"\n', ""), ("in.json", "[", '"%s",', "{}]")],
)
def test_reading_holds_a_small_part_of_the_file(read, tmp_path, name, start, row, end):
    read(name, start + row % ("word " * 200) * 10_000 + end)  # also loads the detector
    tracemalloc.start()
    count = sum(1 for _ in read_rows(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < 2_000_000


def test_a_workbook_gives_json_values_from_the_sheet_with_the_prompts(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [
        ["Title"],
        [],
        ["id", "prompt", "at"],
        ["007", "a", date(2024, 1, 2)],
        [],
        [0, None, datetime(2024, 1, 2, 3)],
    ]:
        sheet.append(row)
    book.save(tmp_path / "in.xlsx")
    assert list(read_rows(tmp_path / "in.xlsx")) == [
        {"id": "007", "prompt": "a", "at": "2024-01-02"},
        {"id": 0, "prompt": None, "at": "2024-01-02T03:00:00"},
    ]


def test_parquet_gives_json_values(tmp_path):
    table = pyarrow.table(
        {
            "price": [Decimal("1.10"), None],
            "score": [float("nan"), None],
            "raw": [b"\xff", None],
            "nested": [[{"day": date(2024, 1, 2)}], None],
            "at": pyarrow.array([1, None], pyarrow.timestamp("ns")),
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    at = "1970-01-01T00:00:00.000000001"
    assert list(read_rows(tmp_path / "in.parquet")) == [
        {"price": "1.10", "score": None, "raw": b"\xff", "nested": [{"day": "2024-01-02"}], "at": at}
    ]


@pytest.mark.parametrize(("extra", "library"), [("xlsx", "openpyxl"), ("parquet", "pyarrow")])
def test_a_missing_extra_is_named(read, monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=rf"\.\[{extra}\]"):
        read(f"in.{extra}", "x")


def test_importing_loads_no_heavy_library():
    code = "import sys, lazybridge_worker.files; print({'openpyxl', 'pyarrow', 'chardet'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_columns_match_whatever_their_case_and_outer_spaces():
    assert find_column(["id", " Text "], "TEXT") == " Text "
    with pytest.raises(UsageError, match="'id', 'text'"):
        find_column(["id", "text"], "body")
    with pytest.raises(UsageError, match="'a', 'A'"):
        find_column(["a", "A"], "a")


def test_the_prompt_column_is_the_asked_one_then_the_only_one_then_prompt():
    assert prompt_column(["text", "prompt"], "Text") == "text"
    assert prompt_column(["text"], None) == "text"
    assert prompt_column(["id", "Prompt "], None) == "Prompt "
    with pytest.raises(UsageError, match=r"'id', 'text'.*--column"):
        prompt_column(["id", "text"], None)


def test_a_sheet_of_notes_does_not_hide_the_one_with_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    data = book.create_sheet("Data")
    data.append(["id", "topic"])
    data.append([1, "tides"])
    book.save(tmp_path / "in.xlsx")
    assert list(read_rows(tmp_path / "in.xlsx")) == [{"id": 1, "topic": "tides"}]


@pytest.mark.parametrize(
    "texts",
    [
        ["apple", "pear"],
        ["Dune", "War and Peace"],
        ["https://example.com/a", "https://example.com/b"],
        ["Customer feedback", "It came late and broken."],
        ["review", "summarise"],
        ["get_user", "set_user"],
        ["12", "13"],
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_first_line_that_could_be_a_row_is_asked_about(tmp_path, texts, suffix):
    path, book = tmp_path / f"in.{suffix}", openpyxl.Workbook()
    for text in texts:
        book.active.append([text])
    book.save(path) if suffix == "xlsx" else path.write_text("\n".join(texts))
    with pytest.raises(UsageError, match="--column no-header"):
        list(read_rows(path))
    assert list(read_rows(path, ["no-header"])) == prompts(*texts)
    assert list(read_rows(path, texts[:1])) == [{texts[0]: texts[1]}]


@pytest.mark.parametrize("name", ["Question", "text", "review_text"])
def test_a_usual_name_above_sentences_is_a_header(read, name):
    texts = ["Why is it?", "你好世界", "Hello, world"]
    assert read("in.csv", "\n".join([name, *texts])) == [{name: text} for text in texts]


def test_fences_round_a_file_with_no_header_are_not_rows(read):
    assert read("in.csv", "```csv\napple\npear\n```\n", ["no-header"]) == prompts("apple", "pear")


def test_a_templates_key_finds_its_column_under_a_title(read):
    assert read("in.csv", "Survey\nid;Due date\n1;May\n", ["due_date"]) == [{"id": "1", "Due date": "May"}]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_spaces_after_a_closing_quote_are_dropped_and_no_others(read, separator):
    chance = random.Random(3)
    pieces = ['"', '" ', " ", separator, "\n", "\r\n", "x"]
    rows = [{name: "x" + "".join(chance.choices(pieces, k=6)) for name in ("id", "prompt")} for _ in range(300)]
    records = [["id", "prompt"], *(row.values() for row in rows)]
    padded = [['"' + cell.replace('"', '""') + '"' + " " * chance.randint(0, 2) for cell in each] for each in records]
    assert read("in.csv", "\n".join(map(separator.join, padded))) == rows
    assert read("in.csv", f'id{separator}prompt\n5" {separator}a "b" \n') == [{"id": '5" ', "prompt": 'a "b" '}]
