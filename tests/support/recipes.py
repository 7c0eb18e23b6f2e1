"""The manual's recipes as modules, with any number of rows for each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tests.test_docs import PAGES, blocks_in


class Recipe(NamedTuple):
    row: Callable
    calls: int  # for each row, against the stand-in
    column: str | None = None

    def rows(self, count):
        return [self.row(number) for number in range(count)]


def scan(number):
    Image.new("RGB", (8, 8), number).save(path := f"{number}.png")
    return {"scan": path}


RECIPES = {
    "triage": Recipe(lambda n: {"subject": f"Ticket {n}", "body": "Help."}, 1),
    "review": Recipe(lambda n: {"contract": f"Contract {n}", "question": "When?"}, 2),
    "examples": Recipe(lambda n: {"prompt": f"Topic {n}"}, 3),
    "digest": Recipe(lambda n: {"prompt": f"Start {n}\n\nMiddle {n}\n\nEnd {n}"}, 4),
    "gsm8k": Recipe(lambda n: {"question": f"Sum {n}", "answer": "#### 1"}, 5, "question"),
    "invoices": Recipe(scan, 1),
}


def write_modules():
    """NAME.py in the working directory, with each recipe up to where it starts its batch."""
    blocks = [block for block in blocks_in(PAGES["recipes"]) if "compare(" not in block["code"]]
    for name, block in zip(RECIPES, blocks, strict=True):
        Path(f"{name}.py").write_text(block["code"].partition(".batch(")[0].rpartition("\n")[0])
