"""The Idefics3 image processor's options, and the tiles that they cut an image into.

Free of torch. The arithmetic repeats the processor's, float rounding included, so that an image's
layout is known from its header.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from npu.multimodal.options import COMMON, OptionError, Options, Pixels, flatten
from npu.multimodal.rendering import Rendering, read_rendering

_MAX_GRID = 6  # the vocabulary names tiles up to <row_6_col_6>
_MAX_EDGE = 4096  # the processor shrinks anything longer

_OPTIONS: dict[str, Any] = COMMON | {
    "size.longest_edge": Pixels,
    "max_image_size.longest_edge": Pixels,
    "do_image_splitting": bool,
    "do_pad": bool,
}
_RENDERING = Rendering(resample=1, scale=1 / 255, mean=(0.5,) * 3, std=(0.5,) * 3)  # Lanczos


class Tiling(msgspec.Struct, frozen=True, tag=True):
    tile: int  # pixels a side
    longest_edge: int | None  # None if images are not scaled first
    split: bool

    @property
    def max_tiles(self) -> int:
        rows, columns = self.grid(1, 1)  # a square has the most
        return rows * columns + 1

    def low_detail(self) -> "Tiling":
        """The tiling that gives one tile."""
        edge = self.longest_edge and min(self.longest_edge, self.tile)
        return Tiling(self.tile, edge, self.split)

    def narrowed(self, options: Mapping[str, Any]) -> "Tiling":
        """The tiling with one request's options, which may ask for fewer tiles and never for more.

        Raises OptionError, whose message begins with the option's name.
        """
        edge, split = self.longest_edge, self.split
        for key, value in flatten(options):
            if value is None or value == {}:
                continue
            if key == "size.longest_edge" and self.longest_edge is not None:
                if type(value) is not int or not 1 <= value <= self.longest_edge:
                    limit = f"{self.longest_edge} (model.processor.{key})"
                    raise OptionError(f"{key} must be a whole number from 1 to {limit}")
                edge = value
            elif key == "do_image_splitting":
                if type(value) is not bool or value > self.split:
                    allowed = "true or false" if self.split else f"false (model.processor.{key})"
                    raise OptionError(f"{key} must be {allowed}")
                split = value
            else:
                raise OptionError(
                    f"{key[:100]} cannot be set for one request; "
                    "only size.longest_edge and do_image_splitting can"
                )
        return Tiling(self.tile, edge, split)

    def scaled(self, width: int, height: int) -> tuple[int, int]:
        """The size after the processor's first resize."""
        if self.longest_edge is None:
            return width, height
        width, height = _with_longest_edge(width, height, self.longest_edge, round_to=2)
        if max(width, height) > _MAX_EDGE:
            return _with_longest_edge(width, height, _MAX_EDGE, round_to=1)
        return width, height

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of the tiles that precede the overview; (0, 0) if there are none."""
        if not self.split:
            return 0, 0
        width, height = self.scaled(width, height)
        edge = math.ceil(max(width, height) / self.tile) * self.tile
        width, height = _with_longest_edge(width, height, edge, round_to=self.tile)
        return (0, 0) if edge == self.tile else (height // self.tile, width // self.tile)


def read_tiling(
    saved: Mapping[str, Any], options: Mapping[str, Any], tile: int
) -> tuple[Tiling, Rendering]:
    """Checks the operator's `options`, laid over those `saved` with the model."""
    checked = Options(saved, options, _OPTIONS)
    merged, refuse = checked.values, checked.refusal
    edge = merged.get("size.longest_edge", 4 * 364)
    resize, split = merged.get("do_resize", True), merged.get("do_image_splitting", True)
    if merged.get("max_image_size.longest_edge", 364) != tile:
        raise refuse("max_image_size.longest_edge", f"must be {tile}, the vision tower's size")
    if split and not resize:
        raise refuse("do_resize", "false needs do_image_splitting = false, or tiles have no bound")
    if split and edge > _MAX_GRID * tile:
        limit = f"at most {_MAX_GRID * tile}, since the model names {_MAX_GRID} tiles a side"
        raise refuse("size.longest_edge", limit)
    return Tiling(tile, edge if resize else None, split), read_rendering(merged, _RENDERING)


def _with_longest_edge(width: int, height: int, edge: int, round_to: int) -> tuple[int, int]:
    aspect = width / height
    short = int(edge / aspect) if width >= height else int(edge * aspect)
    short = max(math.ceil(short / round_to) * round_to, 1)
    return (edge, short) if width >= height else (short, edge)
