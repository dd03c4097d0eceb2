"""An image file as people save it becomes the upright RGB picture that a viewer would show."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# Enough for a 50-megapixel phone, or an A4 scan at 600 dpi. Decoding that takes seconds, cannot be
# interrupted, and keeps the encoder's other images waiting.
MAX_PIXELS = 51_000_000
MAX_SIDE = 65_535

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
_PNG_BIT_DEPTH_OFFSET = 24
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
    """The first frame in RGB: upright, and flattened on white. Raises only BadImage."""
    with _blaming_the_data():
        image = _open(data)
        size, turn = _upright_size(image), _UPRIGHT.get(_orientation(image))
        if isinstance(image, TiffImageFile):
            turn = None  # Pillow turns a TIFF as it loads it.
        if image.format == "PNG":
            _open(data).verify()  # Loading does not check the pixels' checksums.
            _rescale_colour_key(image, bits=data[_PNG_BIT_DEPTH_OFFSET])
        image.load()
        image = _on_white(_in_eight_bits(image))
        if turn is not None:
            image = image.transpose(turn)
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
            "the data is not a JPEG, PNG, WebP, GIF, BMP or TIFF image, or its header is damaged"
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
    return image


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, since a PNG's own would decode the pixels to look behind them.
        orientation = Image.Image.getexif(image).get(_Tag.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers, too, show a sound picture with damaged EXIF as it is stored.
    return orientation if isinstance(orientation, int) else 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    if isinstance(image, TiffImageFile):  # Its size allows for some ways to turn it, not for all.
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


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale, which Pillow would clip to nearly all white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    samples = np.asarray(image)
    tags = dict(image.tag_v2) if isinstance(image, TiffImageFile) else {}
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(_Tag.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and wide integers have no fixed range, so take the first usual one that fits.
        black, top = min(0.0, float(levels.min())), float(levels.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if top <= usual), top)
        if black < 0:
            white = max(top, 0.0)
    levels -= black
    levels *= 255 / (white - black)
    grey = np.rint(levels, out=levels).astype(np.uint8)
    if tags.get(_Tag.PhotometricInterpretation) == 0:  # "white is zero"
        grey = 255 - grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
