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
from npu.multimodal.normalize import normalize
from npu.multimodal.resize import resize


class QwenImages:
    def __init__(
        self, spec: ModelSpec, vision: QwenVisionSpec, tick: Callable[[str], None]
    ) -> None:
        self._vision = vision
        self._tick = tick

    def layout(self, width: int, height: int, bounds: PixelBounds) -> ImageLayout:
        rows, columns = bounds.grid(width, height)
        count = rows * columns
        # The chat template writes the tokens that open and close an image.
        return ImageLayout((self._vision.image_token,) * count, ((0, count),), (1, rows, columns))

    def pixels(self, image: Image.Image, bounds: PixelBounds) -> list[NDArray[np.float32]]:
        height, width = (squares * bounds.square for squares in bounds.grid(*image.size))
        image = resize(image, width, height, self._vision.rendering.resample, self._tick)
        return [normalize(image, self._vision.rendering, self._tick)]
