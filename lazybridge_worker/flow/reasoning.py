"""Taking a model's reasoning off the front of its answer."""

import re

_NAMES = "think|thinking|thought|thoughts|reasoning|seed:think"
_OPENING = re.compile(rf"\s*(?:<({_NAMES})(?:\s[^<>]*+)?>|\[(THINK)\]|◁(think)▷)", re.IGNORECASE)
_CLOSING = re.compile(rf"</({_NAMES})>|\[/(THINK)\]|◁/(think)▷", re.IGNORECASE)


def without_reasoning(text: str) -> str:
    """The answer that follows any leading reasoning. Reasoning that never ends leaves no answer."""
    start = _after_unopened(text)
    while opening := _OPENING.match(text, start):
        closings = (each for each in _CLOSING.finditer(text, opening.end()) if _name(each) == _name(opening))
        closing = next((each for each in closings if not _is_quoted(each)), None)
        if closing is None:
            return ""
        start = closing.end()
    return text[start:].lstrip() if start else text


def _after_unopened(text: str) -> int:
    """Some servers put the opening tag in the prompt, so that only the closing one is in the reply."""
    closing = _CLOSING.search(text) if "/" in text else None  # the pattern is many times slower to rule out
    if closing is None:
        return 0
    before, after = text[: closing.start()], text[closing.end() :]
    line = before.rpartition("\n")[2]
    was_opened = re.search(rf"[<\[◁]{_name(closing)}[\s>\]▷]", before, re.IGNORECASE)
    in_code = before.count("```") % 2 or line.count("`") % 2
    in_string = line.replace('\\"', "").count('"') % 2
    in_sentence = line.strip() and line[-1] in " '(" and not (after.startswith("\n\n") and after.strip())
    return 0 if was_opened or in_code or in_string or in_sentence else closing.end()


def _is_quoted(tag: re.Match[str]) -> bool:
    around = tag.string[tag.start() - 1] + tag.string[tag.end() : tag.end() + 1]
    return around in ("``", "''")


def _name(tag: re.Match[str]) -> str:
    return tag[tag.lastindex or 0].lower()
