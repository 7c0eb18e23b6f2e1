"""The SDK's types are imported only as they are used, and users' own code cannot tell."""

import subprocess
import sys

import pytest

from lazybridge_worker.models.lazy_exports import LazyExports

PROGRAM = """
import pickle, sys
from lazybridge_worker.models.clients import import_sdk
import_sdk("openai")
import openai, lazybridge_worker.store.database
assert sum(name.startswith("openai.types") for name in sys.modules) < 100
assert "sqlalchemy.dialects.postgresql" not in sys.modules

from openai.types.chat import ChatCompletionMessage
message = ChatCompletionMessage(role="assistant", content="hello")
assert pickle.loads(pickle.dumps(message)) == message
assert openai.types.responses.Response is openai.types.responses.response.Response
from openai.types import *
assert Batch is openai.types.Batch and "Image" in dir(openai.types) and not hasattr(openai.types, "Nothing")
assert openai.OpenAI(api_key="k").chat.completions.parse
"""


def test_a_worker_leaves_out_what_it_does_not_use_and_finds_the_rest():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


@pytest.mark.parametrize("line", ["y = x", "from .part import x as y", "from .part import *"])
def test_a_package_that_does_more_than_pass_names_on_is_imported_whole(line, tmp_path, monkeypatch):
    (tmp_path / "busy").mkdir()
    (tmp_path / "busy/__init__.py").write_text(f"from .part import x\n{line}")
    (tmp_path / "busy/part.py").write_text("x = y = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [LazyExports("busy"), *sys.meta_path])
    import busy

    del sys.modules["busy"], sys.modules["busy.part"]
    assert (vars(busy)["x"], vars(busy)["y"]) == (1, 1)
