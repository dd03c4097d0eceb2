import io

import numpy as np
import pytest

from actors.api.inputs.decoder.messages import BadFile
from actors.api.inputs.decoder.pdf import MAX_PAGE_PIXELS, read_pdf
from npu.multimodal.limits import MAX_SIDE
from tests.actors.api.inputs.decoder.files import A4, FONT, pdf, text_page

RED_CORNER = "1 0 0 rg 0 742 100 100 re f"
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"


def pages_of(data):
    opened, *pages = read_pdf(io.BytesIO(data))
    assert opened.pictures == len(pages)
    return pages


def test_pages_are_white_and_upright_at_150_dots_per_inch():
    upright, turned = pages_of(pdf((A4, RED_CORNER), (f"{A4} /Rotate 90", RED_CORNER)))
    assert (upright.size, turned.size) == ((1240, 1755), (1755, 1240))
    assert upright.getpixel((9, 9)) == turned.getpixel((1745, 9)) == (255, 0, 0)
    assert upright.getpixel((600, 600)) == turned.getpixel((9, 9)) == (255, 255, 255)


def test_a_huge_or_endless_page_is_rendered_within_the_limits_of_an_image():
    boxes = ("/MediaBox [0 0 14400 14400]", ""), ("/MediaBox [0 0 3 900000]", "")
    poster, strip = pages_of(pdf(*boxes))
    assert poster.width * poster.height == pytest.approx(MAX_PAGE_PIXELS, rel=1e-3)
    assert MAX_SIDE - 2 <= strip.height <= MAX_SIDE


def test_a_filled_form_shows_its_value():
    def ink(value):
        field = f"/Subtype /Widget /FT /Tx /T (name) /V ({value}) /Rect [50 600 400 650] /F 4"
        form = f"/AcroForm << /Fields [3 0 R] /DA (/F 30 Tf 0 g) /DR << {FONT} >> >>"
        [page] = pages_of(pdf((f"{A4} /Annots [3 0 R]", ""), catalog=form, more=[f"<< {field} >>"]))
        return (np.asarray(page.convert("L")) < 99).sum()

    assert ink("") == 0 < ink("Ada")


def test_bytes_around_a_pdf_change_nothing():
    data = pdf(text_page("one"))
    assert pages_of(b"\xef\xbb\xbf\r\n" + data + b"\0" * 500) == pages_of(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pdf(text_page("one"), trailer=f"{LOCK} /ID [<00> <00>]"), "encrypted"),
        (pdf(text_page("one"), text_page("two"))[:-300], "damaged PDF: it is cut short"),
        (pdf(text_page("one")).replace(b"[3 0 R]", b"[9 0 R]"), "page 1 cannot be read"),
        (b"%PDF-1.7 nothing %%EOF", "damaged"),
        (pdf(), "no pages"),
        (b"<html>Please sign in</html>", "not a PDF"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unusable_file_is_refused_with_its_cause(data, words):
    with pytest.raises(BadFile, match=words):
        pages_of(data)
