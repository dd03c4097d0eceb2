"""Decodes an image file to the upright sRGB picture that a viewer would show."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from actors.encoder.colour import Conversion, conversions
from npu.multimodal.limits import DECODE_BYTES, MAX_PIXELS, MAX_SIDE

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# malloc gives a block of this size back to the system when it is freed. Pillow's default is
# smaller, and what one large image had freed would then lie idle beside the next.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]

_Tag = ExifTags.Base
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
# The EXIF orientations that reverse the order of the stored rows.
_LAST_ROW_FIRST = (3, 4, 6, 7)
_STRIP_PIXELS = 2**19
_PNG_BIT_DEPTH_OFFSET = 24
_AV1_FLAGS = re.compile(rb"av1C\x81.(.)", re.S)
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"


class BadImage(Exception):
    """The data is no image that we can use. The message is for the client."""


def image_size(data: bytes) -> tuple[int, int]:
    """The (width, height) that `decode_image` will give, from the header alone.

    Raises only BadImage.
    """
    with _blaming_the_data():
        return _upright_size(_open(data))


def decode_image(data: bytes) -> Image.Image:
    """The first frame in sRGB: upright, and flattened on white. Raises only BadImage."""
    with _blaming_the_data():
        image = _open(data)
        size, orientation = _upright_size(image), _orientation(image)
        if isinstance(image, TiffImageFile):
            orientation = 1  # Pillow rotates a TIFF as it loads it
        if image.format == "PNG":
            _open(data).verify()  # Loading does not check the pixels' checksums.
            _rescale_colour_key(image, bits=data[_PNG_BIT_DEPTH_OFFSET])
        image.load()
        steps = conversions(image, data, (strip for _, strip in _strips(image)))
        # WebP and AVIF images keep their codec's buffers for as long as they live, and a copy does
        # not.
        if steps or orientation in _UPRIGHT or image.format in ("WEBP", "AVIF"):
            image = _redrawn(image, steps, orientation)
        if image.size != size:
            raise BadImage(f"the image is damaged: its header says {size}, its data {image.size}")
        return image


@contextmanager
def _blaming_the_data() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage(
            "the data is not a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF image, "
            "or its header is damaged"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"the image is too large: {_TOO_LARGE}") from None
    except Exception as error:  # On damaged data, Pillow's parsers raise errors of every type.
        cause = str(error) or type(error).__name__
        raise BadImage(f"the image is truncated or damaged: {cause}") from error


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"the image is too large at {width}x{height}: {_TOO_LARGE}")
    if width * height > (most := int(DECODE_BYTES / _bytes_per_pixel(image, data))):
        raise BadImage(
            f"the image is too large at {width}x{height}: the limit for this kind of "
            f"{image.format} is {most:,} pixels, and for a JPEG or a PNG {MAX_PIXELS:,}"
        )
    return image


def _bytes_per_pixel(image: Image.Image, data: bytes) -> float:
    """The measured peak while decoding: the codec's buffers, and Pillow's 4 bytes a pixel."""
    match image.format:
        case "WEBP":
            return 16.5
        case "HEIF":
            is_deep, is_subsampled = image.info["bit_depth"] > 8, image.info.get("chroma") == 420
        case "AVIF":  # Pillow does not pass these on.
            flags = [ord(each) for each in _AV1_FLAGS.findall(data, 0, data.find(b"mdat"))]
            is_deep = any(each & 0x40 for each in flags)
            is_subsampled = all(each & 0x04 for each in flags)
        case _:  # The worst are a progressive CMYK JPEG, and a 16-bit TIFF of one strip.
            return 12.5
    samples = (1.5 if is_subsampled else 3) + image.has_transparency_data
    return 2 * samples * (2 if is_deep else 1) + len(image.getbands()) + 4


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each strip of whole rows, with the number of its first row."""
    step = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, step):
        yield top, image.crop((0, top, image.width, min(top + step, image.height)))


def _redrawn(image: Image.Image, steps: list[Conversion], orientation: int) -> Image.Image:
    """Converts and rotates strip by strip, so that all steps together cost one copy."""
    is_sideways = orientation in _SIDEWAYS
    result = Image.new("RGB", (image.height, image.width) if is_sideways else image.size, None)
    for top, strip in _strips(image):
        at = image.height - top - strip.height if orientation in _LAST_ROW_FIRST else top
        for step in steps:
            strip = step(strip)
        if orientation in _UPRIGHT:
            strip = strip.transpose(_UPRIGHT[orientation])
        result.paste(strip, (at, 0) if is_sideways else (0, at))
    return result


def _orientation(image: Image.Image) -> int:
    try:
        # Use the base class's method, since PNG's own decodes the pixels to find EXIF after them.
        orientation = Image.Image.getexif(image).get(_Tag.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers, too, show a sound picture with damaged EXIF as it is stored.
    return orientation if isinstance(orientation, int) else 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    if isinstance(image, TiffImageFile):  # a TIFF's size reflects only some orientations
        width, height = image.tag_v2[_Tag.ImageWidth], image.tag_v2[_Tag.ImageLength]
    return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def _rescale_colour_key(png: Image.Image, bits: int) -> None:
    """Pillow brings these PNGs' samples to 8 bits, but not the colour that means transparent."""
    key = png.info.get("transparency")
    if key is None:
        return
    if png.mode == "L" and key < 2**bits:
        png.info["transparency"] = key * 255 // (2**bits - 1)
    elif png.mode == "RGB" and bits == 16:
        png.info["transparency"] = tuple(sample >> 8 for sample in key)
