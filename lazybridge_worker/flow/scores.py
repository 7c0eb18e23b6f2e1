"""What a score is, and where a comparison's row keeps it."""

import math
import re
from collections.abc import Iterable

from lazybridge_worker.flow.scope import is_within

KEY_END = 12  # enough of a key to tell it from its row's others
NOT_A_SCORE = "NotAScore"
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")


def score_label(variant: str) -> str:
    return f"{variant} score"


def owner_of(label: str, variants: Iterable[str]) -> str | None:
    """The variant or the scorer that has that step. The variant "gpt-5.4" is no step of "gpt-5"."""
    owners = (owner for name in variants for owner in (name, score_label(name)) if is_within(owner, label))
    return max(owners, key=len, default=None)


def score_in(text: str) -> float | None:
    """The number or truth value that is the whole text."""
    word = text.strip().strip('"').lower()  # a Decimal is written in quotes
    if word in ("true", "false"):
        return word == "true"
    return float(word) if _NUMBER.fullmatch(word) and math.isfinite(float(word)) else None
