"""The manual's code and the examples run as they stand, end well, and print what is shown.

A page's Python blocks are one program. No Envelope or row may fail, and no batch or run be left unfinished, but for:

  print(result.error)                     the error that this prints, if the provider refused nothing
  <!-- ends with: ValueError, paused -->  those error types and states, which must then occur (in an example, a comment)
  <!-- not run -->                        the block below it

Output is shown by `# prints: LINE` in the code, or by a `text` block after it. `...` stands for any text.
"""

import csv
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNER = ROOT / "tests" / "support" / "example_runner.py"
BLOCK = re.compile(
    r"^(?P<skipped> *<!-- not run -->\n)? *```python\n(?P<code>(?s:.*?))^ *```\n"
    r"(?:(?:\n*.*\bprints\b.*:\n)?\n* *```text\n(?P<output>(?s:.*?))^ *```)?",
    re.MULTILINE,
)
PRINTS = re.compile(r"# prints: (.+)")
PRINTS_ERROR = re.compile(r"print\(.*\.error\b")
ENDS_WITH = re.compile(r"(?:<!--|#) ends with: (\w+(?:, \w+)*)")


def blocks_in(page):
    return [block for block in BLOCK.finditer(page) if not block["skipped"]]


def program_in(page):
    """Its Python blocks, on the lines that they have in the page, so that a traceback points at the page."""
    program = ""
    for block in blocks_in(page):
        program += "\n" * (page.count("\n", 0, block.start("code")) - program.count("\n"))
        program += textwrap.dedent(block["code"])
    return program


def outputs_in(page):
    for block in blocks_in(page):
        yield from PRINTS.findall(block["code"])
        if block["output"]:
            yield textwrap.dedent(block["output"]).rstrip("\n")


def check(program, text, shown):
    """Runs the program, whose marks are in `text`, and gives what it printed."""
    command = [sys.executable, "-W", "error", RUNNER, program, "troubles.json"]
    ended = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert ended.returncode == 0, f"It stopped with an error:\n{ended.stderr}"
    troubles = json.loads(Path("troubles.json").read_text())
    meant = {word for words in ENDS_WITH.findall(text) for word in words.split(", ")}
    if PRINTS_ERROR.search(text):
        meant |= {kind for kind in troubles if kind in ended.stdout}
    assert set(troubles) == meant, f"It ended with {troubles}. Mark what is meant with <!-- ends with: TYPE -->."
    position = 0
    for output in shown:
        pattern = re.compile("(?m)^" + "(?s:.*?)".join(map(re.escape, output.split("..."))) + "$")
        found = pattern.search(ended.stdout, position)
        assert found, f"It shows:\n{output}\nbut from there on it printed:\n{ended.stdout[position:]}"
        position = found.end()
    return ended.stdout


def check_page(page, standin, name="page"):
    script = Path(f"page_{name}.py").resolve()
    script.write_text(program_in(page), "utf-8")
    check(script, page, outputs_in(page))
    assert ENDS_WITH.search(page) or not standin.stats()["refused"], "The provider refused a call."


PAGES = {path.stem: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = [path.name for path in sorted(ROOT.glob("examples/*.py")) if not path.name.startswith("demo")]


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks_in(page) and name != "README"])
def test_a_page_ends_well_and_prints_what_it_shows(name, standin):
    if name == "recipes":  # they ask real models' names for typed answers
        standin.configure(schemas="obeyed")
    check_page(PAGES[name], standin, name)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_ends_well_with_no_key(example):
    path = ROOT / "examples" / example
    text = path.read_text("utf-8")
    assert check(path, text, PRINTS.findall(text))


def test_the_readme_ends_well_and_its_file_gives_the_columns_that_it_shows(standin):
    standin.configure(schemas="obeyed")
    readme = PAGES["README"]
    Path("inbox.csv").write_text(re.search(r"```csv\n(.*?)```", readme, re.DOTALL)[1])
    job = "job = triage.batch('inbox.csv')\njob.wait()\njob.export('results.csv')"
    check_page(f"{readme}```python\n{job}\n```\n", standin, "README")
    rows = list(csv.DictReader(Path("results.csv").read_text("utf-8-sig").splitlines(keepends=True)))
    shown = re.search(r"^\| (id \|.*) \|$", readme, re.MULTILINE)[1].split(" | ")
    assert [row["status"] for row in rows] == ["done", "done"]
    assert all(row[column] for row in rows for column in shown)


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(link, page) for page in pages for link in re.findall(r"]\(([\w./#-]+)\)", page.read_text("utf-8"))]
    assert links
    assert [(link, page.name) for link, page in links if not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page():
    assert {"README", *re.findall(r"^\| \[.*]\(docs/(\w+)\.md\)", PAGES["README"], re.MULTILINE)} == set(PAGES)


# The check itself


def page_of(code, before="", after=""):
    setup = "from lazybridge_worker import Agent\nagent = Agent('gpt-5-mini', name='a')"
    return f"{before}```python\n{setup}\n{code}\n```\n{after}"


def test_only_unmarked_python_blocks_are_run():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n- item\n  ```python\n  d\n  ```\n"
    assert program_in(page) == "\na" + "\n" * 11 + "d\n"


def test_outputs_are_taken_from_comments_and_from_the_text_block_below():
    page = page_of("a  # prints: 1", after="\nIt prints:\n\n```text\n2\n3\n```\n\nAn input:\n\n```text\n4\n```\n")
    assert list(outputs_in(page)) == ["1", "2\n3"]


def test_the_readme_fails_the_check_when_the_provider_refuses_every_call(standin):
    standin.configure(account="revoked")
    with pytest.raises(AssertionError, match="revoked"):
        check_page(PAGES["README"], standin)
    assert standin.stats()["refused"]


@pytest.mark.parametrize(
    ("account", "code", "trouble"),
    [
        ("revoked", "agent('tides')", "ended with {'AuthenticationError'"),
        ("revoked", "print(agent('tides').error)", "The provider refused a call"),
        ("revoked", "agent.batch(['tides']).wait()", "ended with {'paused'"),
        ("good", "Agent(lambda text: int(text)).batch(['7', 'tides']).wait()", "ended with {'ValueError'"),
        ("good", "run = Agent(lambda text: int(text)).submit('tides')\nlist(run.stream())", "ended with {'ValueError'"),
    ],
)
def test_work_that_ends_badly_fails_the_check_though_nothing_is_raised(account, code, trouble, standin):
    standin.configure(account=account)
    with pytest.raises(AssertionError, match=trouble):
        check_page(page_of(code), standin)


def test_a_page_about_a_failure_must_show_that_failure(standin):
    mark = "<!-- ends with: ValueError -->\n"
    check_page(page_of("Agent(lambda text: int(text))('tides')", before=mark), standin)
    with pytest.raises(AssertionError, match=r"It ended with \{}"):
        check_page(page_of("Agent(lambda text: int(text))('7')", before=mark), standin)


def test_an_output_that_is_shown_must_be_printed(standin):
    check_page(page_of("print('two tides a day')  # prints: two ... day"), standin)
    with pytest.raises(AssertionError, match="It shows"):
        check_page(page_of("print('two tides a day')", after="```text\ntwo tides\n```\n"), standin)
