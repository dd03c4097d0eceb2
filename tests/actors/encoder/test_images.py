import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from actors.encoder import images
from actors.encoder.images import FORMATS, BadImage, decode_image, image_size

WHITE = [255, 255, 255]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def narrow_strips(monkeypatch):
    """So that every small image here is converted and turned in several pieces."""
    monkeypatch.setattr(images, "_STRIP_PIXELS", 5 * NOISE.width)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(data):
    image = decode_image(data)
    assert (image.mode, image.size) == ("RGB", image_size(data))
    return np.asarray(image)


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def png(size, bits, colour_type, row, transparent=None):
    """Pillow cannot write every kind of PNG."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + zlib.crc32(name + data).to_bytes(4)

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBB3x", *size, bits, colour_type))
        + (chunk(b"tRNS", transparent) if transparent else b"")
        + chunk(b"IDAT", zlib.compress(b"\0" + row))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_an_ordinary_image_gives_pillows_pixels(kind):
    data = saved(NOISE, kind)
    assert np.array_equal(pixels(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_turned_photo_comes_out_upright(kind, orientation):
    stored = Image.fromarray(pixels(saved(NOISE, kind)))
    stored.info["exif"] = turned(orientation).tobytes()
    data = saved(NOISE, kind, exif=turned(orientation))
    assert np.array_equal(pixels(data), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phones_photo_is_turned_once(kind, orientation):
    stored = NOISE.convert("L").resize((96, 64)).convert("RGB")
    data = saved(stored.copy(), kind, exif=turned(orientation).tobytes(), quality=100)
    stored.info["exif"] = turned(orientation).tobytes()
    assert np.allclose(pixels(data), ImageOps.exif_transpose(stored), atol=4)


def test_a_tiff_that_is_turned_by_its_xmp_comes_out_upright():
    data = saved(NOISE, "TIFF", tiffinfo={700: b'<x tiff:Orientation="6"/>'})
    assert np.array_equal(pixels(data), np.rot90(NOISE, -1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"nonsense", b"II*\0", b"II*\0\x08\0\0\0\xff"])
def test_damaged_exif_does_not_spoil_a_sound_picture(kind, exif):
    data = saved(NOISE, kind, exif=b"Exif\0\0" + exif)
    assert np.array_equal(pixels(data), pixels(saved(NOISE, kind)))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_size_is_found_without_decoding(kind, monkeypatch):
    data = saved(NOISE, kind)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    assert image_size(data) == NOISE.size


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("PA", "TIFF")]
)
def test_an_alpha_channel_is_flattened_on_white(mode, kind):
    image = Image.fromarray(np.uint8([[[90] * 3, [0] * 3, [0] * 3]])).convert(mode[:-1])
    image.putalpha(Image.fromarray(np.uint8([[0, 128, 255]])))
    assert pixels(saved(image, kind, lossless=True)).tolist() == [[WHITE, [127] * 3, [0] * 3]]


@pytest.mark.parametrize(("kind", "transparency"), [("GIF", 0), ("PNG", 0), ("PNG", b"\0\xff\x80")])
def test_a_transparent_palette_entry_is_white(kind, transparency):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([9, 9, 9, 200, 0, 0, 1, 1, 1])
    assert pixels(saved(image, kind, transparency=transparency)).tolist() == [[WHITE, [200, 0, 0]]]


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "transparent"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x50", b"\0\5"),
        (8, 0, b"\x55\0", b"\0\x55"),
        (16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        (8, 2, b"\1\2\3\0\0\0", b"\0\1\0\2\0\3"),
        (16, 2, b"abcdef" + bytes(6), b"abcdef"),
    ],
)
def test_a_transparent_colour_is_white_at_every_bit_depth(bits, colour_type, row, transparent):
    assert pixels(png((2, 1), bits, colour_type, row, transparent)).tolist() == [[WHITE, [0] * 3]]


@pytest.mark.parametrize(
    ("kind", "dtype", "samples"),
    [
        ("PNG", "<u2", [0, 13107, 65535]),
        ("TIFF", ">u2", [0, 13107, 65535]),
        ("TIFF", "i4", [0, 51, 255]),
        ("TIFF", "i4", [0, 200_000, 1_000_000]),
        ("TIFF", "i4", [-100, -60, 100]),
        ("TIFF", "f4", [np.nan, 0.2, 1]),
    ],
)
def test_deep_greyscale_is_scaled_and_not_clipped(kind, dtype, samples):
    data = saved(Image.fromarray(np.array([samples], dtype)), kind)
    assert pixels(data).tolist() == [[[0] * 3, [51] * 3, WHITE]]


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("P", "BMP")]
)
def test_another_colour_mode_keeps_its_colour(mode, kind):
    image = Image.new("RGB", (8, 8), (204, 51, 51)).convert(mode)
    assert np.allclose(pixels(saved(image, kind)), (204, 51, 51), atol=3)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "HEIF", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    black, white = Image.new("RGB", (4, 4)), Image.new("RGB", (4, 4), "white")
    assert pixels(saved(black, kind, save_all=True, append_images=[white])).max() < 5


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(7200, 7200), (10_000, 10_000), (60_000, 60_000), (1, 10**6)])
def test_too_many_pixels_are_refused_from_the_header(size):
    for read in (image_size, decode_image):
        with pytest.raises(BadImage, match="too large"):
            read(png(size, 8, 0, b""))


def test_a_format_that_needs_more_memory_has_a_lower_limit(monkeypatch):
    monkeypatch.setattr(images, "DECODE_BYTES", 13 * 24 * 16)
    for kind in ("JPEG", "AVIF", "HEIF"):
        assert image_size(saved(NOISE, kind)) == NOISE.size
    full_colour = saved(NOISE.convert("RGBA"), "HEIF", chroma=444)
    for data in (saved(NOISE, "WEBP"), full_colour):
        with pytest.raises(BadImage, match="limit for this kind of"):
            image_size(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_48_megapixel_image_is_within_the_limit(kind):
    assert image_size(saved(Image.new("L", (8064, 6048)), kind)) == (8064, 6048)


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(NOISE, "PPM"), saved(NOISE, "ICO")])
def test_another_format_is_refused_with_the_list_of_ours(data):
    with pytest.raises(BadImage, match="not a JPEG, PNG"):
        image_size(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    with pytest.raises(BadImage, match="damaged"):
        decode_image(saved(NOISE, kind)[:-60])


def test_a_png_whose_checksum_is_wrong_is_refused():
    data = bytearray(saved(NOISE, "PNG"))
    data[-13] ^= 1
    with pytest.raises(BadImage, match="checksum"):
        decode_image(bytes(data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_random_damage_gives_a_picture_of_the_promised_size_or_bad_image(kind):
    rng = random.Random(kind)
    sound = saved(NOISE, kind, exif=turned(6))
    for _ in range(200):
        data = bytearray(sound)
        for at in rng.sample(range(200), 2):
            data[at] = rng.randrange(256)
        with contextlib.suppress(BadImage):
            pixels(bytes(data))
