"""The manual's code and the examples run as they stand."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *<!-- not run -->\n)? *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def program_in(page):
    """Its Python blocks, on the lines that they have in the page, so that a traceback points at the page."""
    program = ""
    for block in BLOCK.finditer(page):
        if not block[1]:
            program += "\n" * (page.count("\n", 0, block.start(2)) - program.count("\n")) + textwrap.dedent(block[2])
    return program


def run_program(path):
    ended = subprocess.run([sys.executable, path], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


PAGES = {
    path.name: program_in(path.read_text("utf-8")) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = [path.name for path in sorted(ROOT.glob("examples/*.py")) if not path.name.startswith("demo")]


def test_only_unmarked_python_blocks_are_run():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n- item\n  ```python\n  d\n  ```\n"
    assert program_in(page) == "\na" + "\n" * 11 + "d\n"


@pytest.mark.parametrize("page", [name for name, program in PAGES.items() if program])
def test_a_page_runs_from_top_to_bottom(page, standin, tmp_path):
    script = tmp_path / f"page_{Path(page).stem}.py"
    script.write_text(PAGES[page], "utf-8")
    run_program(script)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs_with_no_key(example):
    assert run_program(ROOT / "examples" / example)
