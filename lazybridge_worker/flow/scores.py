"""What a score is, and where a comparison's row keeps it."""

import math
import re

KEY_END = 12  # enough of a key to tell it from its row's others
NOT_A_SCORE = "NotAScore"
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")


def score_label(variant: str) -> str:
    return f"{variant} score"


def score_in(text: str) -> float | None:
    """The number or truth value that is the whole text."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    return float(word) if _NUMBER.fullmatch(word) and math.isfinite(float(word)) else None
