"""The files of a call or a batch, checked, and kept within reach until they are sent or stored."""

import binascii
import os
import re
import threading
import weakref
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, cast
from unicodedata import normalize
from urllib.parse import urlsplit

from lazybridge_worker.client.media import HEAD_BYTES, NOT_MEDIA, measure, media_type_of, reference_to
from lazybridge_worker.errors import StageError, UsageError
from lazybridge_worker.flow.attachments import MARK, PDF, File
from lazybridge_worker.models.media import MB

LARGEST_FILE = 50 * MB
GROUP_BYTES = 8 * MB
BINARY = (bytes, bytearray, memoryview)
DATA_URL = re.compile(r"data:([\w/+.-]*+)(?:;[\w-]++=[\w-]++)*+;base64,")
BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR|JVBERi0)[A-Za-z0-9+/]{50}")  # of an image or a PDF
WEB_URL = re.compile(r"(?i)https?://")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def is_encoded(text: str) -> bool:
    return bool(DATA_URL.match(text) or BASE64.match(text))


def is_picture(value: object) -> bool:
    """One of Pillow's images, which is what a Hugging Face dataset gives."""
    return type(value).__module__.startswith("PIL.") and hasattr(value, "save")


class HeldFiles:
    """A file on disk is read again when it is needed. Other bytes are kept: for many rows, in a temporary file."""

    def __init__(
        self,
        folder: Path | None = None,
        in_memory: bool = False,
        at_hand: Mapping[str, Callable[[], bytes]] = {},
        notes: Callable[[], MutableMapping[str, Any]] = dict,
    ) -> None:
        """A relative path is looked for in `folder`, and in the working directory. `at_hand` is by mark or path."""
        self._folders = [*filter(None, [folder]), Path()]
        self._in_memory, self.at_hand = in_memory, at_hand
        self.files: MutableMapping[str, File] = notes()
        self.names: MutableMapping[str, str] = notes()  # for messages
        self._paths: MutableMapping[str, File] = notes()
        self._places: MutableMapping[str, str | bytes | int] = notes()  # a path, the bytes, or where they are kept
        self._spool: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, source: Any, may_be_path: bool = True, is_pdf: bool = False) -> File:
        """From bytes, a path, a URL, Base64, a Pillow image, or Hugging Face's {bytes, path}."""
        name, claim = "The file", ""
        if isinstance(source, dict) and ("bytes" in source or "path" in source):
            name = f"The file {source['path']!r:.200}" if source.get("path") else name
            source = source.get("bytes") or source.get("path")
        if isinstance(source, str) and WEB_URL.match(source):
            return self._add_url(source, is_pdf)
        if isinstance(source, str) and source in self.at_hand:
            source = self.at_hand[source]()
        try:
            if isinstance(source, str) and MARK.fullmatch(source):
                raise UsageError(f"{source} is only a mark, with no bytes behind it here. Give the file itself.")
            if isinstance(source, str) and is_encoded(source):
                start = DATA_URL.match(source)
                source, claim = _decoded(source[start.end() if start else 0 :]), start[1] if start else ""
            if isinstance(source, str | os.PathLike):
                name = f"The file {os.fspath(source)!r:.200}"
                if not may_be_path:
                    raise UsageError("is not read from a message. Give a data: or https: URL, or use attach=.")
                if "://" in os.fspath(source):
                    raise UsageError("is at an address that no provider is sent. Give a path or an https: URL.")
                return self._add_path(Path(source), name)
            if is_picture(source):
                source = _saved(source)
            if not isinstance(source, BINARY):
                raise UsageError(f"is of type {type(source).__name__}. Give its path, its bytes or its URL.")
            return self._add_bytes(bytes(source), claim, name)
        except UsageError as error:
            raise UsageError(f"{name} {error}") from None

    def read(self, digest: str) -> bytes:
        place = self._places[digest]
        if isinstance(place, bytes):
            return place
        if isinstance(place, int):
            assert self._spool
            with self._lock:
                self._spool.seek(place)
                return self._spool.read(self.files[digest]["size"])
        try:
            if sha256(data := _read(Path(place))).hexdigest() == digest:
                return data
        except UsageError:
            pass
        raise StageError("FileChanged", f"{self.names[digest]} was changed after it was checked. Run it again.")

    def in_groups(self) -> Iterator[list[str]]:
        """Digests, a few megabytes' worth at a time, so that storing them never keeps the store's lock for long."""
        group: list[str] = []
        size = 0
        for digest, file in self.files.items():
            group.append(digest)
            if (size := size + file["size"]) > GROUP_BYTES or len(group) == 500:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _add_url(self, url: str, is_pdf: bool) -> File:
        try:
            is_pdf = is_pdf or urlsplit(url).path.lower().endswith(".pdf")
        except ValueError:
            raise UsageError(f"{url!r:.200} is not a valid URL. Repair it.") from None
        digest = sha256(url.encode(errors="replace")).hexdigest()
        self.names[digest] = f"The file at {url.partition('?')[0]!r:.200}"
        return {"digest": digest, "media_type": PDF if is_pdf else "image", "url": url}

    def _add_path(self, path: Path, name: str) -> File:
        found = {real for folder in self._folders if (real := _existing(folder / path))}
        if not found:
            beside = "" if path.is_absolute() or len(self._folders) == 1 else " beside the input or here"
            raise UsageError(f"does not exist{beside}. Check the path.")
        if len(found) > 1 and len({_read(each) for each in found}) > 1:
            raise UsageError(
                "is both beside the input and in the working directory, and they differ. Give a full path."
            )
        if not (file := self._paths.get(place := str(min(found)))):
            suffix = path.suffix.lower()
            claim = PDF if suffix == ".pdf" else "image/" if suffix in IMAGE_SUFFIXES else ""
            file = self._paths[place] = self._add_bytes(_read(Path(place)), claim, name, place)
        return file

    def _add_bytes(self, data: bytes, claim: str, name: str, path: str | None = None) -> File:
        _check_size(len(data))
        if not (media_type := media_type_of(data)):
            raise UsageError(NOT_MEDIA)
        if claim.startswith("image/") if media_type == PDF else claim == PDF:
            raise UsageError(f"holds {media_type}, which is not what its name says. Check it, or rename it.")
        file = reference_to(data, media_type)
        if (digest := file["digest"]) not in self.files:
            self.files[digest] = measure(file, data)
            self._places[digest] = path or (data if self._in_memory else self._keep(data))
        self.names[digest] = name
        return self.files[digest]

    def _keep(self, data: bytes) -> int:
        try:
            if not self._spool:
                self._spool = TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
                weakref.finalize(self, self._spool.close)
            place = self._spool.seek(0, os.SEEK_END)
            self._spool.write(data)
        except OSError as error:
            raise UsageError(f"cannot be kept in a temporary file: {error}. Free some space, or set TMPDIR.") from None
        return place


def _existing(path: Path) -> Path | None:
    spellings = str(path), *(normalize(form, str(path)) for form in ("NFC", "NFD"))  # a Mac spells accents otherwise
    return next((Path(os.path.realpath(each)) for each in spellings if os.path.exists(each)), None)


def _read(path: Path) -> bytes:
    """Of anything but an image or a PDF, only the first bytes are read. A pipe or a device is never opened."""
    if not path.is_file():
        raise UsageError("is not a file. Give the path of one image or PDF.")
    try:
        with path.open("rb") as file:
            if not media_type_of(head := file.read(HEAD_BYTES)):
                raise UsageError(NOT_MEDIA)
            _check_size(os.fstat(file.fileno()).st_size)
            return head + file.read(LARGEST_FILE)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror or error}. Check the path.") from None


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise UsageError(
            f"is {size / MB:.4g} MB, and the limit is {LARGEST_FILE // MB} MB. Split it, or scale it down."
        )


def _decoded(text: str) -> bytes:
    try:
        return b64decode(text)
    except (binascii.Error, ValueError):
        raise UsageError("is not valid Base64. Encode it again.") from None


def _saved(picture: Any) -> bytes:
    """As a PNG, which loses nothing, unless it came from a JPEG, which would grow tenfold."""
    from PIL import ImageOps

    saved, upright = BytesIO(), ImageOps.exif_transpose(picture)
    if upright.mode[0] in "IF":  # a plain conversion would turn all above 255 white
        upright = upright.convert("F")
        low, high = cast("tuple[float, float]", upright.getextrema())
        scale = 255 / (high - low or 1)
        upright = upright.point(lambda value: (value - low) * scale + 0.5).convert("L")
    if picture.format in ("JPEG", "MPO"):
        upright.convert("L" if picture.mode == "L" else "RGB").save(saved, "JPEG", quality=95)
    else:
        (upright if upright.mode in ("1", "L", "LA", "P", "RGBA") else upright.convert("RGB")).save(saved, "PNG")
    return saved.getvalue()
