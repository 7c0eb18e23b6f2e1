"""Braces in text that is sent as it stands. Those that name a column or a step were meant to be filled."""

import re
from collections.abc import Iterator

from lazybridge_worker.flow.columns import as_key, folded
from lazybridge_worker.flow.fields import KEY

BRACES = re.compile(r"\{[^{}]{1,300}+\}")
_EXAMPLE = re.compile(r"""\{\s*["']|\{[^:]*+:[\s"'\[<]""")  # as {"a": 1} and {label: string} are
_SUBJECT = re.compile(rf"\s*+[$#]?({KEY})\s*+(?:[.\[:!|(=*/+%?-]|$)")
_EXPRESSION = re.compile(rf"\s*+(?:%|[\w.]++\(|{KEY} (?:or ['\"\d]|if .* else ))")  # Jinja's tags, and f-strings' code


def is_doubled(braces: re.Match[str]) -> bool:
    text, (start, end) = braces.string, braces.span()
    return text[start - 1 : start] == "{" and text[end : end + 1] == "}" and not _is_latex(text, start - 1)


def _is_latex(text: str, start: int) -> bool:
    r"""The brace opens a command's argument, as in \boxed{answer} or \frac{a}{b}."""
    return bool(re.search(r"\\[A-Za-z]+(?:\{.*\})?\Z|\^\Z", text[max(0, start - 60) : start]))


def mentions(text: str) -> Iterator[tuple[str, str]]:
    """Each name, folded or as a key, that some braces may be meant for, with those braces as they are written."""
    for braces in BRACES.finditer(text):
        written, inside = braces[0], braces[0][1:-1]
        if _is_latex(text, braces.start()):
            continue
        yield folded(inside), written
        if _EXAMPLE.match(written):
            continue
        names = [inside, re.split(r"[:!\[]|\.output\b", inside)[0]]
        if is_doubled(braces):  # another language's template, such as {{ row.price | round }}
            written = f"{{{written}}}"
            names += re.findall(KEY, inside)
        elif _EXPRESSION.match(inside):
            names += re.findall(KEY, inside)
        elif subject := _SUBJECT.match(inside):
            names.append(subject[1])
        is_code = written.startswith("{{") or _SUBJECT.match(inside) or _EXPRESSION.match(inside)
        if is_code or "," not in inside:  # {due, date} lists two things
            yield from ((key, written) for key in map(as_key, names) if key)
