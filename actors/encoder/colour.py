"""Samples of any depth and colour space become 8-bit sRGB on white, which models are trained on."""

import io
import re
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import TiffImageFile

Conversion = Callable[[Image.Image], Image.Image]
_Levels = NDArray[np.float32]

_Tag = ExifTags.Base
_SRGB = ImageCms.createProfile("sRGB")
_GREY_MODES = ("1", "L", "LA", "I", "F")
# Where a file states H.273's codes for its primaries and its transfer function.
_CODES = {
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.S),
    "PNG": re.compile(rb"\x04cICP(.)(.)", re.S),
}
_PIXELS_BEGIN = {"AVIF": b"mdat", "PNG": b"IDAT"}
_PQ, _HLG = 16, 18
# From linear light in BT.2020 and in Display P3, by their codes, to linear sRGB.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


def conversions(image: Image.Image, data: bytes, strips: Iterable[Image.Image]) -> list[Conversion]:
    """The steps that convert any part of a loaded image to sRGB. Most images need none."""
    steps: list[Conversion] = []
    if image.mode == "F" or image.mode.startswith("I"):
        steps.append(_to_eight_bits(image, strips))
    if image.has_transparency_data:
        steps.append(_on_white)
    if to_srgb := _by_profile(image) if image.info.get("icc_profile") else _by_codes(image, data):
        steps.append(to_srgb)
    elif image.mode != "RGB":
        steps.append(lambda part: part.convert("RGB"))
    return steps


def _to_eight_bits(image: Image.Image, strips: Iterable[Image.Image]) -> Conversion:
    """Scales deep greyscale, which Pillow would clip to nearly all white."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(_Tag.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and wide integers have no fixed range, so take the first usual one that fits.
        lows, highs = zip(*((each.min(), each.max()) for each in map(_levels, strips)), strict=True)
        black, top = min(0.0, float(min(lows))), float(max(highs))
        white = next((usual for usual in (1.0, 255.0, 65535.0) if top <= usual), top)
        if black < 0:
            white = max(top, 0.0)

    def convert(part: Image.Image) -> Image.Image:
        grey = np.rint((_levels(part) - black) * (255 / (white - black))).astype(np.uint8)
        if tags.get(_Tag.PhotometricInterpretation) == 0:  # "white is zero"
            grey = 255 - grey
        if "transparency" in image.info:
            grey[np.asarray(part) == image.info["transparency"]] = 255
        return Image.fromarray(grey)

    return convert


def _levels(part: Image.Image) -> _Levels:
    return np.nan_to_num(np.asarray(part).astype(np.float32), copy=False, posinf=0, neginf=0)


def _on_white(part: Image.Image) -> Image.Image:
    part = part.convert("RGBA")
    white = Image.new("RGB", part.size, "white")
    white.paste(part, mask=part)
    return white


def _by_profile(image: Image.Image) -> Conversion | None:
    """The conversion by the ICC profile. None for sRGB, or for a profile that does not apply."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        mode = {"GRAY": "L", "RGB ": "RGB", "CMYK": "CMYK"}.get(profile.profile.xcolor_space)
        own = "L" if image.mode.partition(";")[0] in _GREY_MODES else "RGB"
        if mode != (image.mode if image.mode in ("CMYK", "LAB") else own):
            return None
        transform = ImageCms.buildTransform(profile, _SRGB, mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None

    def convert(part: Image.Image) -> Image.Image:
        return transform.apply(part.convert(mode))

    return None if mode == "RGB" and _changes_nothing(convert) else convert


def _changes_nothing(convert: Conversion) -> bool:
    """Whether a profile is equivalent to sRGB, as most are. Such images keep their pixels."""
    steps = np.arange(0, 256, 17, dtype=np.uint8)
    colours = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(convert(Image.fromarray(colours)), np.int16)
    return bool(np.abs(converted - colours).max() <= 1)


def _by_codes(image: Image.Image, data: bytes) -> Conversion | None:
    """HEIC, AVIF and PNG may name a wide gamut or HDR by codes, in place of a profile."""
    primaries, transfer = _codes(image, data)
    if primaries not in _TO_SRGB and transfer not in (_PQ, _HLG):
        return None
    matrix = np.array(_TO_SRGB.get(primaries, np.eye(3)), np.float32)
    light = _to_light(np.linspace(0, 1, 256, dtype=np.float32), transfer)
    steps = np.linspace(0, 1, 2**14)
    encoded = np.where(steps <= 0.0031308, 12.92 * steps, 1.055 * steps ** (1 / 2.4) - 0.055)
    samples = np.rint(255 * encoded).astype(np.uint8)

    def convert(part: Image.Image) -> Image.Image:
        linear = (light[np.asarray(part.convert("RGB"))] @ matrix.T).clip(0, 1)
        return Image.fromarray(samples[np.rint(linear * (len(samples) - 1)).astype(np.uint16)])

    return convert


def _codes(image: Image.Image, data: bytes) -> tuple[int, int]:
    if stated := image.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    if image.format in _CODES:  # Pillow does not expose these codes
        header_end = data.find(_PIXELS_BEGIN[image.format])
        if found := _CODES[image.format].search(data, 0, header_end):
            return ord(found[1]), ord(found[2])
    return 0, 0


def _to_light(signal: _Levels, transfer: int) -> _Levels:
    """Linear light, in which paper is 1. HDR's highlights lie above that, as in BT.2408."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * (10_000 / 203)
    elif transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper) / 0.265
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)
