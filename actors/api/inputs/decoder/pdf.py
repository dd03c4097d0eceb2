"""Renders the pages of a PDF as a viewer shows them: rotated, with annotations and forms."""

import math
from collections.abc import Generator
from typing import BinaryIO

import pypdfium2
from PIL import Image

from actors.api.inputs.decoder.messages import BadFile, Opened
from actors.api.inputs.messages import is_pdf
from npu.multimodal.limits import MAX_SIDE

DPI = 150
# A larger page is rendered at fewer dots per inch. A2 just fits.
MAX_PAGE_PIXELS = 9_000_000
_POINTS_PER_INCH = 72


def read_pdf(file: BinaryIO) -> Generator[Opened | Image.Image, None, None]:
    """Yields Opened, and then each page. Raises BadFile."""
    data = file.read()
    if not is_pdf(data):
        raise BadFile("is not a PDF, which is the only kind of file that is read from a URL")
    # PDFium would rebuild what it can of such a file, and leave the rest blank.
    if data.rfind(b"%%EOF") <= data.rfind(b"endobj"):
        raise BadFile("is a damaged PDF: it is cut short")
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise BadFile("is an encrypted PDF; send a copy that needs no password") from None
        raise BadFile("is a damaged PDF, or has no pages") from None
    try:
        document.init_forms()
        yield Opened(len(document))
        for index in range(len(document)):
            yield _render(document, index)
    finally:
        document.close()


def _render(document: pypdfium2.PdfDocument, index: int) -> Image.Image:
    try:
        page = document[index]
        width, height = page.get_size()
        scale = min(
            DPI / _POINTS_PER_INCH,
            math.sqrt(MAX_PAGE_PIXELS / (width * height)),
            (MAX_SIDE - 1) / max(width, height),
        )
        image: Image.Image = page.render(scale).to_pil().convert("RGB")
    except (pypdfium2.PdfiumError, ValueError, ZeroDivisionError):
        raise BadFile(f"is a damaged PDF: page {index + 1} cannot be read") from None
    page.close()
    return image
