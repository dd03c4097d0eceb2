"""The Qwen image processor's options, and the size that they scale an image to.

Free of torch. The arithmetic repeats the processor's, float rounding included, so that an image's
layout is known from its header.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from npu.multimodal.layout import UnusableSize
from npu.multimodal.options import COMMON, OptionError, Options, Pixels, flatten
from npu.multimodal.rendering import Rendering, read_rendering

MAX_ASPECT = 200  # the processor refuses a thinner image
_LOW_DETAIL_PIXELS = 512 * 512  # as in OpenAI's API

# Each bound has two names, and both are areas. In a saved processor, the first one wins.
_LEAST = ("min_pixels", "size.shortest_edge")
_MOST = ("max_pixels", "size.longest_edge")
_OF_THE_TOWER = ("patch_size", "merge_size", "temporal_patch_size")
_OPTIONS = COMMON | dict.fromkeys((*_LEAST, *_MOST, *_OF_THE_TOWER), Pixels)
_RENDERING = Rendering(
    resample=3,  # bicubic
    scale=1 / 255,
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
)


class PixelBounds(msgspec.Struct, frozen=True, tag=True):
    square: int  # pixels a side of what becomes one embedding row
    min_pixels: int
    max_pixels: int

    @property
    def max_rows(self) -> int:
        """The most embedding rows. Thin or scaled-up images round up to more than `max_pixels`."""
        least, most = (pixels / self.square**2 for pixels in (self.min_pixels, self.max_pixels))
        one_square_high = math.sqrt(most * MAX_ASPECT)
        rounded_up = least + math.sqrt(least / MAX_ASPECT) * (MAX_ASPECT + 1) + 1
        return int(max(most, one_square_high, rounded_up))

    def low_detail(self) -> "PixelBounds":
        most = min(self.max_pixels, _LOW_DETAIL_PIXELS)
        return PixelBounds(self.square, min(self.min_pixels, most), most)

    def narrowed(self, options: Mapping[str, Any]) -> "PixelBounds":
        """The bounds with one request's options, which cannot raise the model's limit on rows.

        Raises OptionError, whose message begins with the option's name.
        """
        asked = {key: value for key, value in flatten(options) if value is not None and value != {}}
        for key, value in asked.items():
            if key not in (*_LEAST, *_MOST):
                raise OptionError(
                    f"{key[:100]} cannot be set for one request; only min_pixels and max_pixels can"
                )
            if type(value) is not int or not 1 <= value <= self.max_pixels:
                limit = f"{self.max_pixels} (model.processor.max_pixels)"
                raise OptionError(f"{key} must be a whole number from 1 to {limit}")
        least, most = _name_in(asked, _LEAST), _name_in(asked, _MOST)
        max_pixels = asked.get(most, self.max_pixels)
        min_pixels = asked.get(least, min(self.min_pixels, max_pixels))
        if min_pixels > max_pixels:
            raise OptionError(f"{least} must not exceed {most}")
        bounds = PixelBounds(self.square, min_pixels, max_pixels)
        if bounds.max_rows > self.max_rows:
            raise OptionError(
                f"{least} is so large that an image scaled up to it could have {bounds.max_rows} "
                f"tokens, and the server allows {self.max_rows} (model.processor.max_pixels)"
            )
        return bounds

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of squares that an image is scaled to. Raises UnusableSize."""
        require_aspect(width, height)
        square, sides = self.square, (height, width)
        rows, columns = (round(side / square) for side in sides)
        if rows * columns * square**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(math.floor(side / shrink / square), 1) for side in sides)
        elif rows * columns * square**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / square) for side in sides)
        return rows, columns


def require_aspect(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise UnusableSize(
            f"the image is too thin at {width}x{height}: "
            f"this model allows one side to be at most {MAX_ASPECT} times the other"
        )


def read_bounds(
    saved: Mapping[str, Any], asked: Mapping[str, Any], patch: int, merge: int, frames: int
) -> tuple[PixelBounds, Rendering]:
    """Checks the operator's options, laid over those `saved` with the model, against the tower."""
    options = Options(saved, asked, _OPTIONS)
    values = options.values
    for key, default, wanted in zip(_OF_THE_TOWER, (14, 2, 2), (patch, merge, frames), strict=True):
        if values.get(key, default) != wanted:
            raise options.refusal(key, f"must be {wanted}, as in the vision tower")
    if not values.get("do_resize", True):
        raise options.refusal("do_resize", "must be true, or an image's tokens have no bound")
    for first, second in (_LEAST, _MOST):
        if first in options.asked and second in options.asked:
            raise options.refusal(second, f"is another name for {first}; set only one")
    least, most = (
        _name_in(options.asked if options.asked.keys() & names else values, names)
        for names in (_LEAST, _MOST)
    )
    bounds = PixelBounds(patch * merge, values.get(least, 3136), values.get(most, 1003520))
    if bounds.min_pixels > bounds.max_pixels:
        areas = f"{least} is {bounds.min_pixels} and {most} is {bounds.max_pixels}"
        raise options.refusal(
            least if least in options.asked else most,
            f"{areas}, but they are the least and the greatest area of an image",
        )
    return bounds, read_rendering(values, _RENDERING)


def _name_in(table: Mapping[str, Any], names: tuple[str, str]) -> str:
    return next((name for name in names if name in table), names[0])
