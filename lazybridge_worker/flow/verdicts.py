"""Reading what a model decided: a judge's verdict, or JSON among other words."""

import json
import re
from typing import Any

LEAD = re.compile(r"(?:[\W_]|\d+[.)])*(?:(?:final )?(?:verdict|decision|result|status|answer)[\s*_]*:[\W_]*)?")
FIRM = re.compile(r"(?:approved|accepted|allowed|passed)\b")
LOOSE = re.compile(  # the second group also begins sentences that approve nothing, so it must stand alone
    r"(?:approve|okay|ok|yes)\b|(?:accept|allow|pass|valid|good(?: job| work| to go)?)[\s\"'`]*(?=$|[^\w\s])"
)
TAKEN_BACK = re.compile(
    r"[\s\"'`]*\?|\W*(?:(?:no|not|false|none)(?!\s*\w)|(?:but|however|if|only|once|after|unless|pending|except|provided)\b)"
)
COMPLAINT = re.compile(
    r"\b(?:but|however|although|though|except|unless|not|missing|wrong|incorrect|rewrite|revise|needs?|reject\w*"
    r"|with (?:\w+ )?(?:changes|edits|revisions|reservations))\b|n't"
)


def json_in(text: str) -> Any:
    """The JSON that the text is or, failing that, holds between its outermost brackets. Raises ValueError."""
    try:
        return json.loads(text)
    except ValueError:
        for opening, closing in sorted((("{", "}"), ("[", "]")), key=lambda pair: text.find(pair[0]) % (len(text) + 1)):
            try:
                return json.loads(text[text.index(opening) : text.rindex(closing) + 1])
            except ValueError:
                continue
        raise


def approves(verdict: str) -> bool:
    """Whether a verdict is a clear approval. Any doubt rejects, since a wrong approval is a wrong result."""
    if verdict.lstrip().startswith(("{", "```")) and "{" in verdict:
        try:
            fields = {name.lower(): value for name, value in json_in(verdict).items()}
        except (ValueError, AttributeError):
            return False
        names = ("approved", "approve", "accepted", "passed", "pass", "ok", "valid", "verdict", "decision", "status")
        answer = next((fields[name] for name in names if name in fields), None)
        return answer is True or (isinstance(answer, str) and "{" not in answer and approves(answer))
    line = next((line for line in verdict.lower().splitlines() if re.search(r"\w", line)), "")
    line = LEAD.sub("", line, count=1).replace("*", "").replace("_", " ")
    word = FIRM.match(line) or LOOSE.match(line)
    if not word or TAKEN_BACK.match(line, word.end()):
        return False
    rest = line[word.end() :]
    settled = word.re is FIRM and not re.match(r"\s+\w", rest)  # as in "Approved: terse but right"
    return settled or not COMPLAINT.search(rest)
