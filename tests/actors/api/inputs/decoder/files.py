"""Small files for the decoders, written here so that each test shows what its file holds."""

A4 = "/MediaBox [0 0 595 842]"
FONT = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def text_page(text, points=40):
    return A4, f"BT /F {points} Tf 50 600 Td ({text}) Tj ET"


def stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def pdf(*pages, catalog="", trailer="", more=()):
    """A page is its dictionary's entries and its content. `more` are objects 3, 4 and so on."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    tree = f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /Resources << {FONT} >> >>"
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", tree, *more]
    for entries, content in pages:
        page = f"<< /Type /Page /Parent 2 0 R {entries} /Contents {len(objects) + 2} 0 R >>"
        objects += [page, stream(content)]
    file, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}"
    return f"{file}{table}{end}\n%%EOF\n".encode()


def slow_pdf():
    """A few kilobytes that fill the page with a translucent colour 50,000 times."""
    resources = (
        "/Resources << /ExtGState << /G << /ca 0.5 /BM /Hue >> >> /XObject << /X 3 0 R >> >>"
    )
    form = stream("0 0 595 842 re f\n" * 100, "/Subtype /Form /BBox [0 0 595 842]")
    return pdf((f"{A4} {resources}", "/G gs " + "/X Do " * 500), more=[form])
