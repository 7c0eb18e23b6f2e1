"""Images and PDFs as a flow knows them: by reference. In text, a file's mark stands where the file goes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NotRequired, TypeAlias, TypedDict

from lazybridge_worker.flow.display import counted

PDF = "application/pdf"
TASK = ""  # among enclosures, the name of the run's own task
AS_FILE = ":file"  # among enclosures, ends the name of an input that a template attaches
MARK = re.compile(r"(<(?:image|pdf) [0-9a-f]{24}>)")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')


class File(TypedDict):
    digest: str  # SHA-256 of its bytes, or of its URL
    media_type: str  # just "image" for an image's URL
    size: NotRequired[int]
    width: NotRequired[int]
    height: NotRequired[int]
    pages: NotRequired[int]
    encrypted: NotRequired[bool]
    url: NotRequired[str]  # the provider fetches it; we never do
    path: NotRequired[str]  # as its cell spells it, only where the flow also reads that cell
    detail: NotRequired[str]  # as a conversation's image part asked


class Enclosure(TypedDict):
    """What comes with a task's or an input's text."""

    files: list[File]
    form: str  # as in Prompt


Enclosed: TypeAlias = Mapping[str, Enclosure]  # by the input's name
Piece: TypeAlias = str | File


def mark(file: File) -> str:
    return f"<{'pdf' if file['media_type'] == PDF else 'image'} {file['digest'][:24]}>"


def described(file: File) -> str:
    """For a trace."""
    if "url" in file:
        return file["url"]
    pixels = f"{file['width']}x{file['height']}" if "width" in file else ""
    pages = counted(file["pages"], "page") if "pages" in file else ""
    return ", ".join(filter(None, [f"{mark(file)} {file['media_type']}", pixels, pages, f"{file['size']:,} bytes"]))


def is_in(file: File, text: str) -> bool:
    """By its mark, or in a message's JSON, by its URL."""
    return mark(file) in text or (
        "url" in file and any(json.dumps(file["url"], ensure_ascii=each) in text for each in (False, True))
    )


def together(*groups: Iterable[File]) -> list[File]:
    """Each group's files, less those of an earlier group."""
    files: list[File] = []
    for group in groups:
        known = {file["digest"] for file in files}
        files += [file for file in group if file["digest"] not in known]
    return files


def going_with(files: Iterable[File], text: str, made_from: str) -> list[File]:
    """A file that was in the earlier text goes on only if it is in this one."""
    return [file for file in files if is_in(file, text) or not is_in(file, made_from)]


def names_of(file: File) -> list[str]:
    """What a text can call it."""
    return [name for name in (mark(file), file.get("url"), file.get("path")) if name]


def divided(files: Sequence[File], items: Sequence[str], whole: str) -> list[list[File]]:
    """For each item of a list, the files that the list does not name, and then those that the item does."""
    if not files:
        return [[] for _ in items]
    by_name = {spelled: file for file in files for name in names_of(file) for spelled in _spellings(name)}
    names = ([item.strip(), *MARK.findall(item), *_QUOTED.findall(item)] for item in items)
    own = [{by_name[name]["digest"]: by_name[name] for name in each if name in by_name} for each in names]
    taken = {digest for each in own for digest in each}
    shared = [file for file in files if file["digest"] not in taken and not is_in(file, whole)]
    return [[*shared, *each.values()] for each in own]


def _spellings(name: str) -> list[str]:
    return [name, json.dumps(name), json.dumps(name, ensure_ascii=False)]


def files_of(enclosed: Enclosed, names: Iterable[str]) -> list[File]:
    return together(*(enclosed[name]["files"] for name in names if name in enclosed))


def pieces_of(text: str, files: Sequence[File]) -> list[Piece]:
    """The text with each file in place of its mark. Those that have none go first, as the providers advise."""
    marked, split = {mark(file): file for file in files}, MARK.split(text)
    marks = set(split[1::2])
    placed = (marked.get(piece, piece) for piece in split if piece.strip())
    return [*(file for file in files if mark(file) not in marks), *placed]


def digests_in(enclosed: Enclosed) -> list[tuple[str, list[str]]]:
    """What tells one row's files from another's."""
    return sorted(
        (name, [file["digest"] for file in each["files"]]) for name, each in enclosed.items() if each["files"]
    )
