"""What each provider takes of images and PDFs, and roughly what they count for in tokens."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from lazybridge_worker.flow.attachments import PDF, File

MB = 1024 * 1024
PIXELS_PER_TOKEN, LEAST_IMAGE_TOKENS, MOST_IMAGE_TOKENS = 750, 85, 1600  # providers scale larger images down
PAGE_TOKENS, ASSUMED_PAGES = 2000, 5  # a page is billed as its text and as an image
DEAR_IMAGES = re.compile(r"gpt-4o-mini")  # it counts an image 33 times, to cost what it does on gpt-4o
SHORT_CONTEXT = re.compile(r"claude-(3|[a-z]+-4(-[015]\b|[-@]\d{8}|$))")
MANY_IMAGES, SIDE_AMONG_MANY = 20, 2000


class FileLimits(NamedTuple):
    """Sizes are of the files themselves. Base64 adds a third, which some limits count."""

    request: float = math.inf
    image: float = math.inf
    images: float = math.inf
    side: float = math.inf
    side_among_many: float = math.inf
    all_pdfs: float = math.inf
    pages: float = math.inf
    takes_encrypted: bool = True
    takes_urls: bool = True
    takes_pdf_urls: bool = True


def limits_of(api: str, provider: str, model: str) -> FileLimits:
    if api == "messages":
        on_cloud = provider in ("bedrock", "vertex")
        return FileLimits(
            request=32 * MB * 3 / 4,
            image=(5 if on_cloud else 10) * MB * 3 / 4,
            side=8000,
            side_among_many=SIDE_AMONG_MANY,
            pages=100 if SHORT_CONTEXT.search(model) else 600,
            takes_encrypted=False,
            takes_urls=not on_cloud,
        )
    limits = FileLimits(takes_pdf_urls=api == "responses")
    if provider in ("openai", "azure"):
        return limits._replace(request=512 * MB * 3 / 4, images=1500, all_pdfs=50 * MB)
    return limits


def objection(files: Sequence[File], limits: FileLimits) -> tuple[File, str] | None:
    """The first file that is past a limit, and the rest of a sentence that begins with the model's name."""
    image_count = sum(file["media_type"] != PDF for file in files)
    side = limits.side_among_many if image_count > MANY_IMAGES else limits.side
    size = pdf_size = pages = images = 0
    for file in files:
        is_pdf, own = file["media_type"] == PDF, file.get("size", 0)
        size, pdf_size, images = size + own, pdf_size + own * is_pdf, images + (not is_pdf)
        pages, longest = pages + file.get("pages", 0), max(file.get("width", 0), file.get("height", 0))
        if "url" in file and not (limits.takes_urls and (limits.takes_pdf_urls or not is_pdf)):
            return file, "cannot be given its URL. Download it, and attach the file."
        if not is_pdf and own > limits.image:
            return file, f"takes an image of up to {_mb(limits.image)}, and this is {_mb(own)}. Scale it down."
        if longest > side:
            among = f" when there are over {MANY_IMAGES}" if image_count > MANY_IMAGES else ""
            return (
                file,
                f"takes images of up to {side:,} pixels a side{among}, and this has {longest:,}. Scale it down.",
            )
        if file.get("encrypted") and not limits.takes_encrypted:
            return file, "takes no encrypted PDF. Save it without its protection."
        if pages > limits.pages:
            return file, f"takes up to {limits.pages} pages in a request, and this makes {pages:,}. Split it."
        if images > limits.images:
            return file, f"takes up to {limits.images:,} images in a request. Split the row."
        for total, most, what in ((size, limits.request, "files"), (pdf_size, limits.all_pdfs, "PDFs")):
            if total > most:
                return file, f"takes up to {_mb(most)} of {what} in a request, and this makes {_mb(total)}. Split it."
    return None


def file_tokens(file: File, model: str) -> int:
    if file["media_type"] == PDF:
        return PAGE_TOKENS * file.get("pages", ASSUMED_PAGES)
    pixels = file["width"] * file["height"] if "width" in file else math.inf
    tokens = max(LEAST_IMAGE_TOKENS, min(MOST_IMAGE_TOKENS, pixels / PIXELS_PER_TOKEN))
    return int(tokens * (33 if DEAR_IMAGES.search(model) else 1))


def _mb(size: float) -> str:
    return f"{size / MB:.4g} MB"
