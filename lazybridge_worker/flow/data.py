"""What `Prompt.data` and `Outcome.data` hold. Each type is an agreement between one node and the stage that it asks.

All are JSON, so a tuple comes back from the store as a list: unpack it, and never compare it. A prompt's data is part
of its checkpoint's key, so the names, the order and the nesting here must never change.
"""

from typing import Any, TypedDict

# A tool loop and its model
ToolOffer = tuple[str, str, dict[str, Any]]  # name, description, the parameters' JSON schema
ToolUse = tuple[str, str, str]  # the call's id, the tool's name, the arguments as JSON
ToolAnswer = tuple[str, str, bool]  # the call's id, the text, whether it failed
PastTurn = tuple[Any, list[ToolAnswer]]  # what the model said, in its provider's dialect, and what its calls gave


class ToolTurn(TypedDict):
    """In the prompt of each turn."""

    tools: list[ToolOffer]
    exchanges: list[PastTurn]


class ToolsWanted(TypedDict):
    """In the outcome of a turn after which the model wants another."""

    said: Any
    calls: list[ToolUse]


# A tool loop and a Toolbox
BoxContents = list[ToolOffer]  # in the outcome of its `contents`
NameInBox = str  # in the prompt of its `call`

# A conversation and its memory
Turns = list[list[str]]  # each [user, assistant]: in the outcome of a read, and in the prompt of a write
KeptToRow = bool  # in the outcome of a write: true if nothing was saved, since the run is one row of many

# What a user's function is shown
NamedValues = dict[str, tuple[str, str]]  # text and kind, by name: in the prompt of a router, or of further parameters
SeenFailure = tuple[str, str, bool]  # type, message, retryable: in the prompt of a route from a step that failed

# An approval and its person
AskedAgain = str  # in the prompt of the question: what was wrong with the last correction
CorrectedKind = str  # in the prompt of the check of a correction


class Decided(TypedDict):
    """In the question's outcome, whose text is the correction if there is one."""

    decision: str  # approved, corrected or rejected
    note: str
    at: float


# A team and its caller
TeamRound = tuple[int, str, str, str]  # number, member, prompt, output


class TeamRounds(TypedDict):
    """In a team's outcome."""

    rounds: list[TeamRound]


# A comparison and whoever reads its rows
class VariantCalls(TypedDict):
    """In a row's outcome: for each variant, the ends of its calls' keys, with the label that each has in it."""

    calls: dict[str, dict[str, str]]
