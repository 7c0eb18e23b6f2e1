"""The manual names no model that the installed SDKs say is retired, or soon will be."""

import inspect
import re
from pathlib import Path
from typing import get_args

from anthropic._data.deprecated_models import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types.shared import chat_model

ROOT = Path(__file__).parents[2]
PLACES = ("README.md", "docs/*.md", "examples/*.py", "deploy/*.py")


def test_no_retired_model_is_named():
    retiring = re.findall(r'"([\w.-]+)"', inspect.getsource(chat_model).partition("Deprecated values")[2])
    assert "gpt-5" in retiring
    current = {*get_args(chat_model.ChatModel), *get_args(get_args(Model)[0])} - {*retiring, *DEPRECATED_MODELS}
    text = "".join(path.read_text("utf-8") for place in PLACES for path in ROOT.glob(place))
    named = set(re.findall(r"\b(?:claude-[a-z]+(?:-\d+)+|gpt-\d[\w.-]*\w|gpt-\d)", text))
    assert named
    assert named - current == set()
