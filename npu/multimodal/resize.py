"""Pillow's resize, in pieces that leave time to report progress however large the image is."""

from collections.abc import Callable, Iterator

from PIL import Image

# The most pixels read and written in one call. That takes about a tenth of a second, so even a much
# slower machine ticks in time.
_CALL_PIXELS = 1 << 24

_Tick = Callable[[str], None]


def resize(image: Image.Image, width: int, height: int, resample: int, tick: _Tick) -> Image.Image:
    """Pillow resizes one axis at a time, so each pass can go in strips across the other."""
    if image.width * image.height + width * height <= _CALL_PIXELS:
        return image.resize((width, height), resample)
    # Pillow's order, which decides how the pixels are rounded.
    if image.height - height > max(2 * (image.width - width), 0):
        return _to_width(_to_height(image, height, resample, tick), width, resample, tick)
    return _to_height(_to_width(image, width, resample, tick), height, resample, tick)


def _to_width(image: Image.Image, width: int, resample: int, tick: _Tick) -> Image.Image:
    result = Image.new(image.mode, (width, image.height), None)
    for top, bottom in _strips(image.height, image.width + width):
        strip = image.crop((0, top, image.width, bottom))
        result.paste(strip.resize((width, strip.height), resample), (0, top))
        tick("resize")
    return result


def _to_height(image: Image.Image, height: int, resample: int, tick: _Tick) -> Image.Image:
    result = Image.new(image.mode, (image.width, height), None)
    for left, right in _strips(image.width, image.height + height):
        strip = image.crop((left, 0, right, image.height))
        result.paste(strip.resize((strip.width, height), resample), (left, 0))
        tick("resize")
    return result


def _strips(lines: int, pixels_per_line: int) -> Iterator[tuple[int, int]]:
    step = max(_CALL_PIXELS // 4 // pixels_per_line, 1)
    return ((start, min(start + step, lines)) for start in range(0, lines, step))
