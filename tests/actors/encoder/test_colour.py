import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from actors.encoder.images import decode_image

# One colour in Display P3 and in sRGB, by CSS Color 4's matrices.
IN_P3, IN_SRGB = (187, 67, 60), (203, 52, 52)


def profile(space, **tags):
    """An ICC profile of a display, with the least that one must have."""
    tags["wtpt"] = xyz(0.9642, 1, 0.8249)
    table, body = b"", b""
    for name, data in tags.items():
        table += name.encode() + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", 132 + len(table + body), 0x04000000) + b"mntr" + space + b"XYZ "
    header = (header + bytes(12) + b"acsp").ljust(68, b"\0") + tags["wtpt"][8:]
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def xyz(*values):
    return b"XYZ " + bytes(4) + fixed(*values)


def curve(kind, *parameters):
    return b"para" + struct.pack(">4xH2x", kind) + fixed(*parameters)


DISPLAY_P3 = profile(
    b"RGB ",
    rXYZ=xyz(0.5151, 0.2412, -0.0011),
    gXYZ=xyz(0.2920, 0.6922, 0.0419),
    bXYZ=xyz(0.1571, 0.0666, 0.7841),
    **dict.fromkeys(
        ("rTRC", "gTRC", "bTRC"), curve(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    ),
)
LINEAR_GREY = profile(b"GRAY", kTRC=curve(0, 1))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def colour_of(data):
    return decode_image(data).getpixel((0, 0))


def flat(colour=IN_P3):
    return Image.new("RGB", (16, 16), colour)


def png_with_codes(colour, primaries, transfer):
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return saved(flat(colour), "PNG", pnginfo=chunks)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")),
        ("PNG", "RGBA"),
        ("PNG", "P"),
    ],
)
def test_a_wide_gamut_profile_is_converted_to_srgb(kind, mode):
    image = flat().convert(mode, palette=Image.Palette.ADAPTIVE)
    data = saved(image, kind, icc_profile=DISPLAY_P3, quality=100, lossless=True)
    assert np.allclose(colour_of(data), IN_SRGB, atol=3)


def test_a_wide_gamut_that_is_named_by_codes_is_converted_too():
    heic = saved(flat(), "HEIF", quality=100, color_primaries=12, transfer_characteristics=13)
    avif = saved(flat(), "AVIF", quality=100).replace(b"colrnclx\0\1", b"colrnclx\0\x0c")
    for data in (heic, avif, png_with_codes(IN_P3, 12, 13)):
        assert np.allclose(colour_of(data), IN_SRGB, atol=3)


@pytest.mark.parametrize(("transfer", "paper", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdrs_reference_white_is_white_and_its_grey_card_is_grey(transfer, paper, grey):
    def shown(signal):
        return colour_of(png_with_codes((round(255 * signal),) * 3, 9, transfer))

    assert min(shown(paper)) >= 254
    assert np.allclose(shown(grey), 110, atol=12)


@pytest.mark.parametrize("sample", [np.uint8(55), np.uint16(55 * 257)])
def test_a_grey_profile_is_applied(sample):
    data = saved(Image.fromarray(np.full((4, 4), sample)), "PNG", icc_profile=LINEAR_GREY)
    assert np.allclose(colour_of(data), 128, atol=1)


def test_an_srgb_profile_leaves_every_pixel_as_it_is():
    samples = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(Image.fromarray(samples), "PNG", icc_profile=srgb)
    assert np.array_equal(decode_image(data), samples)


@pytest.mark.parametrize(
    ("mode", "icc"), [("RGB", DISPLAY_P3[:150]), ("RGB", LINEAR_GREY), ("L", DISPLAY_P3)]
)
def test_a_profile_that_cannot_describe_the_pixels_leaves_them_as_stored(mode, icc):
    data = saved(flat((90, 90, 90)).convert(mode), "PNG", icc_profile=icc)
    assert colour_of(data) == (90, 90, 90)
