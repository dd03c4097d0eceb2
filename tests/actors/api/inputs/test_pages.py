import contextlib
import io
import random
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from actors.api.errors import ApiError
from actors.api.inputs.messages import RequestImage
from actors.api.inputs.pages import expand_pages
from actors.api.inputs.tiff import DamagedTiff, split_pages

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "Read it."}


def noise(index, mode="RGB"):
    shape = (40 + index, 300 - index, 3)
    samples = np.random.default_rng(index).integers(0, 256, shape, dtype=np.uint8)
    return Image.fromarray(samples).convert("L" if mode == "I;16B" else mode).convert(mode)


def tiff(count, mode="RGB", **options):
    first, *others = (noise(index, mode) for index in range(count))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"big_tiff": True}),
        ("RGB", {"compression": "jpeg"}),
        (
            "RGB",
            {"icc_profile": PROFILE},
        ),
        ("RGB", {"tiffinfo": {274: 6}}),
        ("RGBA", {"compression": "tiff_lzw", "strip_size": 4096}),
        ("1", {"compression": "group4"}),
        ("P", {"compression": "packbits"}),
        ("I;16B", {}),
    ],
)
def test_each_page_is_a_file_of_its_own_with_the_same_pixels(mode, options):
    data = tiff(3, mode, **options)
    pages = split_pages(data, 10)
    assert len(pages) == 3
    assert sum(map(len, pages)) < len(data) + 100
    for index, page in enumerate(map(Image.open, map(io.BytesIO, pages))):
        (whole := Image.open(io.BytesIO(data))).seek(index)
        assert page.n_frames == 1
        assert page.info.get("icc_profile") == whole.info.get("icc_profile")
        assert np.array_equal(page.convert("RGBA"), whole.convert("RGBA"))


def test_a_tiled_page_keeps_its_tiles():
    def directory(following, offsets_at):
        fields = [(256, 32), (257, 16), (258, 8), (262, 1), (322, 16), (323, 16)]
        entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in fields]
        entries.append(struct.pack("<HHI2H", 324, 3, 2, *offsets_at))
        entries.append(struct.pack("<HHI2H", 325, 3, 2, 256, 256))
        return struct.pack("<H", 8) + b"".join(entries) + struct.pack("<I", following)

    data = b"II*\0" + struct.pack("<I", 520) + b"\1" * 256 + b"\2" * 256
    data += directory(622, (8, 264)) + directory(0, (264, 8))
    pages = [np.asarray(Image.open(io.BytesIO(page))) for page in split_pages(data, 10)]
    assert [page[0, ::16].tolist() for page in pages] == [[1, 2], [2, 1]]


def test_a_scanners_thumbnail_is_no_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for index, kind in enumerate([1, 2, 1, 2]):
            noise(index).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    sizes = [Image.open(io.BytesIO(page)).size for page in split_pages(file.getvalue(), 10)]
    assert sizes == [noise(1).size, noise(3).size]


def test_a_single_page_stays_as_it_is():
    assert split_pages(data := tiff(1), 10) == [data]


def test_pages_take_the_place_of_their_part_and_keep_its_detail():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [IMAGE, TEXT, IMAGE]},
    ]
    files = [RequestImage(tiff(2), "first", low_detail=True), RequestImage(b"other", "second")]
    expanded, pages = expand_pages(messages, files, 3)
    assert expanded == [messages[0], {"role": "user", "content": [IMAGE, IMAGE, TEXT, IMAGE]}]
    assert [(each.param, each.low_detail) for each in pages] == [
        ("first", True),
        ("first", True),
        ("second", False),
    ]
    with pytest.raises(ApiError, match=r"first has too many pages.*api\.max_images"):
        expand_pages(messages, files, 2)


def test_a_file_that_lacks_its_last_page_is_refused():
    with pytest.raises(ApiError, match="scan: the TIFF is truncated"):
        expand_pages([], [RequestImage(tiff(3)[:-5000], "scan")], None)


@pytest.mark.parametrize("big", [False, True])
def test_random_damage_gives_pages_or_a_refusal(big):
    rng, sound = random.Random(0), tiff(2, "1", big_tiff=big)
    for _ in range(500):
        data = bytearray(sound)
        for at in rng.sample(range(4, 200), 3):
            data[at] = rng.randrange(256)
        with contextlib.suppress(DamagedTiff):
            assert 1 <= len(split_pages(bytes(data), 10)) <= 10
