"""Qwen2.5-VL's view of an image: the whole of it, scaled to a grid of squares, a token for each.

transformers' processor gives the same pixels, but in a few long calls that report no progress.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from npu.config.spec import ModelSpec
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.qwen2_5_vl.config import QwenVisionSpec
from npu.multimodal.layout import ImageLayout
from npu.multimodal.resize import resize

_STRIP_PIXELS = 1 << 20


class QwenImages:
    def __init__(
        self, spec: ModelSpec, vision: QwenVisionSpec, tick: Callable[[str], None]
    ) -> None:
        self._vision = vision
        self._tick = tick
        rendering = vision.rendering
        scaled = (np.arange(256) * rendering.scale).astype(np.float32)
        mean, std = np.array([rendering.mean, rendering.std], np.float32)[:, :, None]
        self._levels = (scaled - mean) / std  # [channel, sample]

    def layout(self, width: int, height: int, bounds: PixelBounds) -> ImageLayout:
        rows, columns = bounds.grid(width, height)
        count = rows * columns
        # The chat template writes the tokens that open and close an image.
        return ImageLayout((self._vision.image_token,) * count, ((0, count),), (1, rows, columns))

    def pixels(self, image: Image.Image, bounds: PixelBounds) -> list[NDArray[np.float32]]:
        height, width = (squares * bounds.square for squares in bounds.grid(*image.size))
        image = resize(image, width, height, self._vision.rendering.resample, self._tick)
        pixels = np.empty((3, height, width), np.float32)
        step = max(_STRIP_PIXELS // width, 1)
        for top in range(0, height, step):
            self._tick("normalize")
            samples = np.asarray(image.crop((0, top, width, min(top + step, height))))
            for channel, levels in enumerate(self._levels):
                pixels[channel, top : top + step] = levels[samples[:, :, channel]]
        return [pixels]
