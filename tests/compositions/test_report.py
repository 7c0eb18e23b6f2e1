"""The report's page, in headless Chromium. No test's page may ask for anything, or put anything on the console."""

import json
import os
import re
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from lazybridge_worker import Agent, PlanPaused, Skip, UsageError, compare, open_batch
from lazybridge_worker.cli.commands import app
from lazybridge_worker.testing import MockAgent
from tests.compositions.cast import echo
from tests.support.browser import PROGRAM, chromium

QUIET = {"progress": False}
MARKUP = """</template></script></title></svg>"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}&lt;"""
SUMS = [{"prompt": f"sum {number}", "answer": str(number)} for number in range(1, 7)]


@pytest.fixture(scope="module")
def browser():
    if not PROGRAM:
        pytest.skip("Chromium is not installed")
    with chromium() as browser:
        yield browser


@pytest.fixture
def opened(browser):
    """Writes the report of a batch or a comparison, and gives its page."""
    address, heard = Path("report.html").resolve().as_uri(), []

    def opened(subject=None):
        if subject is not None:
            subject.report("report.html")
        page.goto(address)
        return page

    with browser.new_page() as page:
        page.set_default_timeout(20_000)
        page.on("request", lambda request: request.url == address or heard.append(request.url))
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda happened: heard.append(repr(happened)))
        yield opened
    assert not heard


def finished(batch):
    batch.wait(60)
    return batch


def shown(page):
    return [int(text) for text in page.locator("#rows tbody:not([hidden]) button").all_text_contents()]


def filtered(page, kind):
    page.check(f"[name=kind][value={kind}]")
    return shown(page)


def trace_of(page, row):
    page.keyboard.press("Escape")
    page.click(f"#row-{row} button")
    return page.locator("#trace")


def table(page, name):
    return page.eval_on_selector_all(
        f"#{name} tbody tr", "rows => rows.map(row => [...row.cells].map(c => c.innerText))"
    )


def old(text):
    number = int(text.split()[1].strip(")"))
    return f"It is {0 if number in (2, 3) else number}"


def new(text):
    number = int(text.split()[1].strip(")"))
    if number == 5:
        raise ValueError("too hard")
    return f"It {'makes' if number == 6 else 'is'} {0 if number == 4 else number}"


def right(text: str, answer: str) -> bool:
    return text.endswith(answer)


def compared(**options):
    think = echo("think")
    return compare({"old": Agent.chain(think, old), "new": Agent.chain(think, new)}, SUMS, **options, **QUIET)


def test_a_comparison_shows_its_figures_and_its_rows_are_filtered_and_searched(opened):
    comparison = compared(score=right)
    page = opened(open_batch(comparison.batches[0].name))
    figures = {name: texts for name, *texts in table(page, "figures")}
    assert figures["score"] == ["66.7% (22.3 to 95.7)"] * 2 and figures["verdict"] == ["", "could be noise"]
    assert page.locator(".chart .point:has(path) text").all_text_contents() == ["old", "new"]
    assert table(page, "stages")[0][:3] == ["old", "think", "$0.0010"]
    [[variant, stage, error, *counts]] = table(page, "errors")
    assert (variant, stage, counts) == ("new", "new", ["1", "row 5"]) and "ValueError: too hard" in error

    kinds = {"failed": [5], "better": [2, 3], "worse": [4, 5], "changed": [2, 3, 4, 5, 6]}
    assert {kind: filtered(page, kind) for kind in kinds} == kinds
    page.fill("#search", "MAKES it")
    assert shown(page) == [6] and page.inner_text("#shown") == "1 of 6 shown"
    assert filtered(page, "better") == [] and page.is_visible("#none")

    filtered(page, "all")
    trace = trace_of(page, 6)
    assert trace.locator(".result mark").all_inner_texts() == ["is", "makes"]
    assert trace.locator("details:not([open]) b").all_inner_texts().count("think") == 2


def test_it_works_by_keyboard_in_the_dark_and_on_a_narrow_screen(opened):
    page = opened(compared())
    assert "Agreement against cost" in page.inner_text("main")

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text("#trace h2") if page.is_visible("dialog") else page.inner_text(":focus")

    assert after("/", "ArrowDown") == "1" and after("/", "Enter") == "Row 1"
    after("Escape")
    page.wait_for_selector("#row-1 button:focus")
    after("/", "Tab", "ArrowRight", "ArrowRight")
    assert shown(page) == [2, 3, 4, 5, 6]
    assert after("Tab") == "2" and after("ArrowDown") == "3"
    assert after("Enter") == "Row 3" and after("ArrowRight") == "Row 4"
    assert after("ArrowLeft", "ArrowLeft", "ArrowLeft") == "Row 2"
    after("Escape")
    page.wait_for_selector("#row-2 button:focus")

    def brightness(part):
        return sum(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{part}"))))

    assert brightness("backgroundColor") > 600 > 150 > brightness("color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 600 > 150 > brightness("backgroundColor")
    page.set_viewport_size({"width": 360, "height": 700})
    result = page.locator("#row-5 .result").last.bounding_box()
    assert result["x"] + result["width"] < 360
    assert trace_of(page, 5).evaluate("trace => trace.scrollWidth <= trace.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_names_columns_outputs_and_errors_stay_text(opened):
    def fails(text):
        raise ValueError(text)

    name = "<img src=x onerror=alert(1)>"
    rows = [{"prompt": f"{MARKUP}\0\u202e\ud800", MARKUP: MARKUP}]
    variants = {name: Agent.chain(echo(name), str.upper), "</text></svg><i>": Agent.chain(echo(name), fails)}
    batch = finished(variants["</text></svg><i>"].batch(rows, name=name, **QUIET))
    for subject in batch, compare(variants, rows, score=lambda text: True, **QUIET):
        page = opened(subject)
        assert name in page.title() and MARKUP in table(page, "errors")[0][-3]
        assert f"{MARKUP}\\x00\\u202e\\ud800" in trace_of(page, 1).inner_text()
        assert page.locator("img, i").count() == 0 and page.locator("script").count() == 1
    assert page.locator(".chart .point text").last.text_content() == "</text></svg><i>"


def test_the_pages_policy_stops_any_other_script(browser):
    finished(echo("a").batch(["x"], **QUIET)).report("report.html")
    with browser.new_page() as page:
        page.set_content(Path("report.html").read_text() + "<script>document.title = 'ran'</script>")
        assert page.title() != "ran"
        assert "default-src 'none'" in page.get_attribute("meta[http-equiv]", "content")


def test_no_key_or_password_reaches_the_page_even_in_part(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "Qz7" * 12)
    secrets = [key, "postgresql://me:Qz7Qz7@db/x", f"sk-{'Qz7' * 9}x", '{"password": "Qz7 Qz7"}', "http://a/b?sig=Qz7"]
    secrets += [str({"apiKey": "Qz7"}), json.dumps({"body": '{"secret": "Qz7"}'}), f"Bearer {'Qz7' * 8}"]
    texts = [*secrets, *(f"{'. ' * (length // 2)}{key}" for length in (90, 990, 3990))]
    rows = [{"prompt": text, "Password": "Qz7", "login": {"api_key": "Qz7Qz7Qz7!"}} for text in [*texts, "Qz7Qz7Qz7!"]]

    def log_in(text, login):
        raise ValueError(f"{login['api_key']} was refused")

    variants = {"a": Agent.chain(echo("a"), MockAgent("fine", name="b", prompt="Say {input}"), log_in), "b": echo("c")}
    for subject in finished(variants["a"].batch(rows, **QUIET)), compare(variants, rows, **QUIET):
        subject.report("report.html")
        assert "Qz7" not in (page := Path("report.html").read_text()) and "postgresql://me:***@db/x" in page


def test_maps_judges_attachments_and_rows_without_an_answer_are_shown(opened):
    def split(text: str) -> list[str]:
        if text in ("skip", "wait"):
            raise Skip("not wanted") if text == "skip" else PlanPaused("ask Ana")
        return [f"part {number}" for number in range(100 if text == "many" else 2)]

    def check(text):
        if "part 50" in text:
            raise ValueError("bad part")
        return text

    writer = MockAgent(["first draft", "second draft"], name="write", verify=lambda text: "second" in text or "Again.")
    flow = Agent.chain(split, Agent.map(Agent.chain(echo("read"), check)), writer)
    page = opened(finished(flow.batch(["two", "skip", "wait", "many"], **QUIET)))
    kinds = {"skipped": [2], "waiting": [3], "failed": [4], "all": [1, 2, 3, 4]}
    assert {kind: filtered(page, kind) for kind in kinds} == kinds
    for row, words in enumerate(["2 items", "not wanted", "ask Ana", "failed at map.check ValueError: bad part"], 1):
        assert words in page.inner_text(f"#row-{row}")
    assert re.search(r"(?s)item 2.*first draft.*Again\..*second draft", trace_of(page, 1).inner_text())
    assert re.search(r"(?s)40 of its \d+ calls.*bad part", trace_of(page, 4).inner_text())

    Image.new("RGB", (8, 6)).save("scan.png")
    rows = [{"prompt": f"Read {number}", "scan": "scan.png"} for number in range(3)]
    page = opened(finished(echo("read").batch(rows, attach="scan", concurrency=1, max_cost=0.001, **QUIET)))
    assert "budget" in page.inner_text(".notice") and filtered(page, "unfinished") == [2, 3]
    assert "no result yet" in trace_of(page, 3).inner_text()
    page.keyboard.press("Escape")
    filtered(page, "all")
    assert "image/png, 8x6" in trace_of(page, 1).inner_text()


def test_what_weakens_a_comparison_is_said_first(opened):
    def length(text):
        return len(text) / (len(text) - 8)  # which fails on the fifth row

    variants = {"old": echo("old", cost_usd=None), "new": echo("new")}
    page = opened(compare(variants, ["x" * number for number in (1, 2, 4, 5, 3)], score=length, **QUIET))
    assert "no score" in page.inner_text("header + .notice") and filtered(page, "unscored") == [5]
    assert page.locator(".chart .point text").all_text_contents() == ["new"] and "left out" in page.inner_text(".plot")

    page = opened(compare({"a": echo("a"), "b": echo("b")}, ["x", "y"], max_cost=0.001, **QUIET))
    assert "unfinished" in page.inner_text("header + .notice") and filtered(page, "unfinished") == [1, 2]


def test_a_page_that_cannot_hold_every_row_says_so_and_has_the_useful_ones(opened, monkeypatch):
    async def before(text):
        return "0" if text == "150" else text

    async def after(text):
        if text in ("170", "199"):
            raise ValueError(text) if text == "170" else KeyError(text)
        return "0" if text == "190" else text

    monkeypatch.setattr("lazybridge_worker.client.choosing.MOST_ROWS", 30)
    rows = [str(number) for number in range(1, 201)]
    comparison = compare({"before": before, "after": after}, rows, score=lambda text: text != "0", **QUIET)
    for subject, useful in (
        (comparison, {150, 170, 190, 199}),
        (finished(Agent(after).batch(rows, **QUIET)), {170, 199}),
    ):
        page = opened(subject)
        assert "includes 30 of the 200 rows" in page.inner_text("#included")
        assert useful < set(shown(page)) and {(number - 1) // 50 for number in set(shown(page)) - useful} == {
            0,
            1,
            2,
            3,
        }


def test_a_comparisons_rows_are_read_once_for_its_figures_and_its_page(monkeypatch):
    comparison = compared()
    monkeypatch.setattr("lazybridge_worker.client.comparing.sources.OneBatch.rows", None)
    comparison.report("report.html")
    assert "includes all 6 rows" in Path("report.html").read_text()


def test_long_rows_fill_neither_the_page_nor_memory(monkeypatch):
    monkeypatch.setattr("lazybridge_worker.display.report.page.MOST_BYTES", 500_000)
    batch = finished(Agent(str.upper).batch([f"{number} " + "<é" * 100_000 for number in range(60)], **QUIET))
    tracemalloc.start()
    try:
        batch.report("report.html")
        assert tracemalloc.get_traced_memory()[1] < 12_000_000  # one copy of the inputs
    finally:
        tracemalloc.stop()
    assert 500_000 < Path("report.html").stat().st_size < 600_000
    assert "of the 60 rows" in Path("report.html").read_text()


def test_the_command_compares_stored_batches_by_their_score_step(opened, monkeypatch):
    monkeypatch.setattr("lazybridge_worker.cli.commands.interrupt_on_signals", lambda: None)
    finished(Agent.chain(old, right).batch(SUMS, name="monday", **QUIET))
    finished(Agent.chain(new, right).batch(SUMS[::-1], name="tuesday", **QUIET))
    finished(Agent.chain(new, right).batch([{"prompt": "add 5", "answer": "5"}], name="other", **QUIET))
    assert CliRunner().invoke(app, "report monday tuesday --score right -o report.html").exit_code == 0
    page = opened()
    assert page.title() == "tuesday against monday" and filtered(page, "better") == [2, 3]
    page.click("#errors button")
    assert re.match(r"(?s)Row 5.*sum 5.*too hard", page.inner_text("#trace"))

    assert "no row in common" in str(CliRunner().invoke(app, "report monday other --score right -o r.html").exception)
    assert CliRunner().invoke(app, "report monday other -o report.html").exit_code == 0
    page = opened()
    assert page.locator(".tiles .card:first-child b").all_inner_texts() == ["6", "0"]
    assert shown(page) == [1, 2, 3, 4, 5, 6, 1] and table(page, "errors")[0][0] == "other"
    page.click("#errors button")
    assert re.match(r"(?s)Row 1.*add 5.*other.*too hard", page.inner_text("#trace"))


def test_it_is_written_whole_or_not_at_all_and_never_over_an_input(monkeypatch):
    Path("in.txt").write_text("x\n")
    Path("link.html").symlink_to("in.txt")
    batch = finished(echo("a").batch("in.txt", **QUIET))
    for path, problem in ("link.html", "it is the input"), ("in.txt", r"\.html"), ("no/r.html", "does not exist"):
        with pytest.raises(UsageError, match=problem):
            batch.report(path)

    def full(_):
        raise OSError(28, "No space left on device")

    Path("report.html").write_text("earlier")
    with monkeypatch.context() as patched, pytest.raises(Exception, match="No space left"):
        patched.setattr(os, "fsync", full)
        batch.report("report.html")
    assert Path("in.txt").read_text() == "x\n" and Path("report.html").read_text() == "earlier"
    assert sorted(os.listdir()) == ["in.txt", "link.html", "report.html"]
