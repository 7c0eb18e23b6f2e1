"""A sheet is read as a colleague saved it. What cannot be read for certain is refused, with nothing applied."""

import csv
from pathlib import Path

import openpyxl
import pytest

from lazybridge_worker import Agent, UsageError, approval

DRAFTS = ["Dear Zoë,\r\nit is “done”; 5 €.", "=1+1", "1/2", "Smile 🙂?", "42"]
LONG = "".join(f"word {number} " for number in range(5000))


def waiting(rows, stage=str, name="b"):
    batch = Agent.chain(stage, approval()).batch(rows, name=name)
    batch.wait(30)
    return batch


def written(batch, path="sheet.csv"):
    batch.write_sheet(path)
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(lines, path="back.csv", encoding="utf-8", above="", **layout):
    with open(path, "w", encoding=encoding, errors="replace", newline="") as file:
        file.write(above)
        writer = csv.DictWriter(file, list(lines[0]), **layout)
        writer.writeheader()
        writer.writerows(lines)
    return path


def endings(batch):
    batch.wait(30)
    return [record["output"] or record.get("skip_reason") or record["status"] for record in batch.records()]


def as_in_excel(lines):
    book = openpyxl.Workbook()
    book.active.append(["For Dana, by Friday"])
    book.active.append([])
    book.active.append(list(lines[0]))
    for line in lines:
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in line.values()])
    book.save("back.xlsx")
    return "back.xlsx"


SAVINGS = {
    "as written": save,
    "semicolons in Windows' encoding": lambda lines: save(lines, encoding="cp1252", delimiter=";"),
    "Unicode text": lambda lines: save(lines, "back.txt", "utf-16", delimiter="\t"),
    "sorted, titled and in capitals": lambda lines: save(
        [
            {"Who": "Dana", **{name.upper(): cell for name, cell in line.items()}, "ID": line["id"].upper()}
            for line in reversed(lines)
        ],
        above="Replies to check\n\n",
    ),
    "other line ends": lambda lines: save(
        [{name: cell.replace("\n", "\r\n").lstrip("'") for name, cell in line.items()} for line in lines]
    ),
    "only what was filled in": lambda lines: save(
        [{name: line[name] for name in ("id", "decision", "note", "correction")} for line in lines[:4]]
    ),
    "a workbook": as_in_excel,
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_sheet_is_read_however_it_was_saved_and_counts_once(saving):
    batch = waiting(DRAFTS)
    lines = written(batch)
    assert [line["text"] for line in lines[1:3]] == ["'=1+1", "'1/2"]
    lines[0] |= {"decision": "Approve ", "correction": "Chère Zoë,\nc'est réglé."}
    lines[1] |= {"decision": "YES", "correction": lines[1]["text"]}
    lines[2] |= {"decision": "rejected", "note": "Trop bref; à refaire"}
    lines[3] |= {"decision": "ok"}
    path = SAVINGS[saving](lines)
    first, second = batch.apply_sheet(path), batch.apply_sheet(path)
    assert (first.approved, first.corrected, first.rejected, second.repeated, second.left_out) == (2, 1, 1, 4, 0)
    rejection = "A reviewer rejected it: Trop bref; à refaire"
    assert endings(batch) == ["Chère Zoë,\nc'est réglé.", "=1+1", rejection, "Smile 🙂?", "waiting"]


def test_a_line_that_cannot_be_trusted_is_named_and_nothing_is_applied():
    batch, other = waiting(["one", "Smile 🙂", "three"]), waiting(["one"], name="other")
    good, line, third = (each | {"decision": "approve"} for each in written(batch))
    for change, why in [
        ({"decision": "maybe"}, "Row 2 at 'approval': 'maybe' is no decision"),
        ({"decision": "not approved"}, "is no decision"),
        ({"decision": "", "correction": "two"}, "no decision"),
        ({"decision": "reject", "correction": "two"}, "has a correction"),
        ({"text": "Edited in place"}, "under 'correction'"),
        ({"id": third["id"]}, "is not the draft that its id names"),  # one column was sorted alone
        ({"id": "1.23E+41"}, "its id is missing or has been changed"),
        ({"id": line["id"][:-5] + line["id"][-4:]}, "its id is missing"),
        ({"id": written(other, "other.csv")[0]["id"]}, "another batch"),
        ({"correction": "#NAME?"}, "for a formula"),
        ({"correction": "nan"}, "clear that cell"),
        ({"correction": "x" * 32_767}, "cut off"),
        ({"correction": "Frown 🙁"}, "turned characters into"),
        (good | {"decision": "reject"}, "decided twice"),
    ]:
        with pytest.raises(UsageError, match=why):
            batch.apply_sheet(save([good, line | change], encoding="cp1252"))
    with pytest.raises(UsageError, match="no column 'decision'"):
        batch.apply_sheet(save([{"id": good["id"], "verdict": "approve"}]))
    with pytest.raises(UsageError, match="Put that heading back"):
        batch.apply_sheet(save([{"id": good["id"], "decision": "approve", "correction (optional)": "One."}]))
    assert len(list(batch.waiting())) == 3


def test_a_stale_sheet_decides_only_the_drafts_that_are_still_the_same():
    lines = [line | {"decision": "approve"} for line in written(waiting(["same", "Changed", "taken"]))]
    batch = waiting(["same", "Changed", "taken"], str.lower)
    list(batch.waiting())[2].reject("No.")
    applied = batch.apply_sheet(save(lines))
    assert (applied.approved, applied.left_out) == (1, 2)
    assert "Row 2 at 'approval': its draft no longer waits" in applied.reasons[0]
    assert endings(batch) == ["same", "waiting", "A reviewer rejected it: No."]


def test_formulas_stay_text_and_a_long_draft_fits_its_cells():
    batch = waiting(["=SUM(A1)", LONG])
    assert max(len(cell) for line in written(batch) for cell in line.values()) <= 32_767
    batch.write_sheet("sheet.xlsx")
    book = openpyxl.load_workbook("sheet.xlsx")
    header, formula, long = (
        dict(zip([each.value for each in book.active[1]], row, strict=True)) for row in book.active
    )
    assert (formula["text"].value, formula["text"].data_type) == ("=SUM(A1)", "s")
    assert "".join(long[name].value for name in header if name.startswith("text")) == LONG
    formula["decision"].value = long["decision"].value = "approve"
    book.save("sheet.xlsx")
    batch.apply_sheet("sheet.xlsx")
    assert endings(batch) == ["=SUM(A1)", LONG]


def test_a_sheet_that_was_filled_in_is_not_overwritten_until_it_is_applied():
    batch = waiting(["one", "two"])
    one, two = written(batch)
    for change in {"note": "Let me think."}, {"decision": "approve"}:
        before = Path(save([one | change, two], "sheet.csv")).read_bytes()
        with pytest.raises(UsageError, match="not applied"):
            batch.write_sheet("sheet.csv")
        assert Path("sheet.csv").read_bytes() == before
    batch.apply_sheet("sheet.csv")
    assert [line["text"] for line in written(batch)] == ["two"]


def workbook(batch):
    """With a function that fills in a cell of a tab's line."""
    batch.write_sheet("sheet.xlsx")
    book = openpyxl.load_workbook("sheet.xlsx")
    names = [cell.value for cell in book.active[1]]

    def fill(tab, line, **cells):
        for name, value in cells.items():
            tab.cell(line + 1, names.index(name) + 1).value = value
        book.save("sheet.xlsx")

    return book, fill


def test_what_is_typed_into_a_workbook_stays_text_and_a_formula_is_not_taken_for_no_correction():
    batch = waiting(["one", "two"])
    book, fill = workbook(batch)
    formats = {head.value: cell.number_format for head, cell in zip(book.active[1], book.active[2], strict=True)}
    assert (formats["note"], formats["correction"]) == ("@", "@")
    fill(book.active, 1, decision="ok", correction="=== Corrected ===")
    with pytest.raises(UsageError, match="for a formula"):
        batch.apply_sheet("sheet.xlsx")
    fill(book.active, 1, decision=None, correction=None, note="Too short.")
    assert batch.apply_sheet("sheet.xlsx").reasons[0].startswith("Row 1 at 'approval': it has a note but no decision")


def test_every_tab_is_read_and_a_workbook_with_several_is_never_replaced():
    batch = waiting(["one", "two", "three"])
    book, fill = workbook(batch)
    copy = book.copy_worksheet(book.active)
    book.create_sheet("Notes").append(["Ask Dana"])
    fill(book.active, 1, decision="ok")
    fill(copy, 2, decision="ok")
    fill(copy, 1, decision="no")
    with pytest.raises(UsageError, match="decided twice"):
        batch.apply_sheet("sheet.xlsx")
    fill(copy, 1, decision=None)
    assert batch.apply_sheet("sheet.xlsx").approved == 2
    with pytest.raises(UsageError, match="other tabs"):
        batch.write_sheet("sheet.xlsx")
