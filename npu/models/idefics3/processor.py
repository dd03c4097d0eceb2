"""Idefics3's view of an image: the tokens that stand for it, and its tiles of pixels.

The pixels are those of transformers' processor. Its class differs between versions, and a vendor's
image may have an old one, so only its functions that have stayed the same are used.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer
from transformers.image_transforms import normalize, rescale
from transformers.image_utils import ChannelDimension

from npu.config.spec import ModelSpec
from npu.config.tokenizer_files import SavedTokenizer
from npu.models.idefics3.config import Idefics3VisionSpec
from npu.models.idefics3.tiling import Tiling
from npu.multimodal.layout import ImageLayout
from npu.multimodal.resize import resize

_WRAPPER = "<fake_token_around_image>"


class Idefics3Images:
    def __init__(
        self, spec: ModelSpec, vision: Idefics3VisionSpec, tick: Callable[[str], None]
    ) -> None:
        self._tick = tick
        self._rendering = vision.rendering
        # The tower ignores what is left over beside whole patches, as in SmolVLM2-2.2B.
        self._seen = vision.image_size - vision.image_size % vision.patch_size
        tokenizer = SavedTokenizer(Path(spec.folder)).load()
        # There are few grids, so all are laid out now, and the tokenizer is not kept.
        sides = range(1, vision.resolution.grid(1, 1)[0] + 1)
        grids = [(0, 0), *((rows, columns) for rows in sides for columns in sides)]
        self._layouts = {grid: _lay_out(vision, tokenizer, *grid) for grid in grids}

    def layout(self, width: int, height: int, tiling: Tiling) -> ImageLayout:
        return self._layouts[tiling.grid(width, height)]

    def pixels(self, image: Image.Image, tiling: Tiling) -> list[NDArray[np.float32]]:
        """Normalised [3, edge, edge] pixels, in the order of the layout's spans."""
        edge = tiling.tile
        rows, columns = tiling.grid(*image.size)
        # Each resize rounds, so repeat every one of the processor's resizes.
        image = self._resize(image, *tiling.scaled(*image.size))
        tiles = []
        if rows:
            image = self._resize(image, columns * edge, rows * edge)
            tiles = [
                image.crop((left, top, left + edge, top + edge))
                for top in range(0, image.height, edge)
                for left in range(0, image.width, edge)
            ]
        tiles.append(self._resize(image, edge, edge))
        return [self._normalize(tile) for tile in tiles]

    def _normalize(self, tile: Image.Image) -> NDArray[np.float32]:
        self._tick("normalize")
        rendering = self._rendering
        planes = np.asarray(tile)[: self._seen, : self._seen].transpose(2, 0, 1)
        scaled = rescale(planes, rendering.scale, input_data_format=ChannelDimension.FIRST)
        pixels = normalize(
            scaled, rendering.mean, rendering.std, input_data_format=ChannelDimension.FIRST
        )
        return np.ascontiguousarray(pixels, np.float32)

    def _resize(self, image: Image.Image, width: int, height: int) -> Image.Image:
        self._tick("resize")
        return resize(image, width, height, self._rendering.resample, self._tick)


def _lay_out(
    vision: Idefics3VisionSpec, tokenizer: Tokenizer, rows: int, columns: int
) -> ImageLayout:
    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    headings = [
        ("\n" if row and not column else "") + f"{_WRAPPER}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    headings.append(("\n\n" if rows else "") + f"{_WRAPPER}<global-img>")
    tokens: list[int] = []
    spans = []
    for heading in headings:
        tokens += encode(heading)
        spans.append((len(tokens), vision.tile_rows))
        tokens += [vision.image_token] * vision.tile_rows
    tokens += encode(_WRAPPER)
    return ImageLayout(tuple(tokens), tuple(spans), (1, max(rows, 1), max(columns, 1)))
