"""Small real images and PDFs, and what a request holds of them."""

import base64
import io
import re

from PIL import Image
from pypdf import PdfWriter


def image(colour="red", size=(8, 6), format="PNG"):
    saved = io.BytesIO()
    Image.new("RGB", size, colour).save(saved, format)
    return saved.getvalue()


def pdf(pages=1, password=None):
    writer, saved = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(72, 72)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(saved)
    return saved.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def seen(request):
    """The bytes of the files that a ScriptedModel was sent, in the order of its messages."""
    pieces = (piece for message in request.messages for piece in message.pieces if not isinstance(piece, str))
    return [piece.get("url") or request.contents[piece["digest"]] for piece in pieces]


def sent(body):
    """The bytes of the files in a request's body."""
    return [base64.b64decode(text) for text in re.findall(r"(?:base64,|'data': ')([\w+/=]+)", str(body))]
