"""Telling whether some bytes are a whole image or PDF. The libraries for it are imported only when needed."""

import logging
import re
import warnings
from hashlib import sha256
from io import BytesIO

from lazybridge_worker.errors import UsageError
from lazybridge_worker.flow.attachments import PDF, File

SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"(?s)RIFF....WEBP"),
    PDF: re.compile(rb"(?:\xef\xbb\xbf)?\s{0,64}%PDF-"),
}
HEAD_BYTES = 128
NOT_MEDIA = (
    "is not a PNG, JPEG, GIF or WebP image or a PDF. Only those are sent: convert it, or put its text in the row."
)


def media_type_of(data: bytes) -> str | None:
    return next((media_type for media_type, signature in SIGNATURES.items() if signature.match(data)), None)


def reference_to(data: bytes, media_type: str) -> File:
    return {"digest": sha256(data).hexdigest(), "media_type": media_type, "size": len(data)}


def measure(file: File, data: bytes) -> File:
    """The reference with its pixels or pages. Raises UsageError with the rest of a sentence about the file."""
    try:
        return _measure_pdf(file, data) if file["media_type"] == PDF else _measure_image(file, data)
    except (UsageError, ImportError):
        raise
    except Exception:  # the libraries raise errors of every kind for bytes that they cannot read
        kind = file["media_type"].partition("/")[2].upper()
        raise UsageError(f"starts like a {kind}, but is damaged or cut short. Save or download it again.") from None


def _measure_image(file: File, data: bytes) -> File:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata, which the provider does not mind
            image = Image.open(BytesIO(data), formats=[file["media_type"].partition("/")[2]])
    except Image.DecompressionBombError:
        raise UsageError("has more pixels than any provider takes. Scale it down.") from None
    with image:
        width, height = image.size
        if image.format == "PNG":
            image.verify()
        else:  # these have no checksums, so they are decoded, a JPEG at an eighth of its size
            image.draft(None, (1, 1))
            image.load()
    return {**file, "width": width, "height": height}


def _measure_pdf(file: File, data: bytes) -> File:
    from pypdf import PdfReader
    from pypdf.errors import DependencyError, FileNotDecryptedError

    if not (log := logging.getLogger("pypdf")).handlers:
        log.addHandler(logging.NullHandler())  # or it would print each flaw that it gets past
    try:
        reader = PdfReader(BytesIO(data))
        pages = len(reader.pages)
    except FileNotDecryptedError:
        raise UsageError("needs a password. Save it without one.") from None
    except DependencyError:  # its cipher needs a library that is not installed
        return {**file, "encrypted": True}
    if not pages:
        raise UsageError("has no pages. Save it again.")
    return {**file, "pages": pages, "encrypted": True} if reader.is_encrypted else {**file, "pages": pages}
