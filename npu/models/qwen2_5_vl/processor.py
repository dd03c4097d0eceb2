"""Qwen's view of an image: the whole of it, scaled to a grid of squares, a token for each.

transformers' processor gives the same pixels, but in a few long calls that report no progress.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from npu.config.spec import ModelSpec
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.qwen2_5_vl.config import QwenVisionSpec
from npu.models.qwen2_5_vl.video import FramePair
from npu.models.qwen3_vl.config import Qwen3VisionSpec
from npu.multimodal.layout import ImageLayout
from npu.multimodal.resize import resize

_STRIP_PIXELS = 1 << 20


class QwenImages:
    def __init__(
        self, spec: ModelSpec, vision: QwenVisionSpec | Qwen3VisionSpec, tick: Callable[[str], None]
    ) -> None:
        self._vision = vision
        self._tick = tick
        rendering = vision.rendering
        scaled = (np.arange(256) * rendering.scale).astype(np.float32)
        mean, std = np.array([rendering.mean, rendering.std], np.float32)[:, :, None]
        self._levels = (scaled - mean) / std  # [channel, sample]

    def layout(self, width: int, height: int, framing: PixelBounds | FramePair) -> ImageLayout:
        vision = self._vision
        if isinstance(framing, FramePair):
            square = vision.resolution.square
            rows, columns = height // vision.frames // square, width // square
            token, time = vision.video_token, None if framing.is_first else framing.time
        else:
            (rows, columns), token, time = framing.grid(width, height), vision.image_token, None
        count = rows * columns
        # The chat template writes the tokens that open and close an image or a video.
        return ImageLayout((token,) * count, ((0, count),), (1, rows, columns), time)

    def pixels(
        self, image: Image.Image, framing: PixelBounds | FramePair
    ) -> list[NDArray[np.float32]]:
        if isinstance(framing, FramePair):
            # The frames lie one above the other, so this gives each channel's frames in turn.
            return [self._normalize(image).reshape(3 * self._vision.frames, -1, image.width)]
        height, width = (squares * framing.square for squares in framing.grid(*image.size))
        image = resize(image, width, height, self._vision.rendering.resample, self._tick)
        return [self._normalize(image)]

    def _normalize(self, image: Image.Image) -> NDArray[np.float32]:
        width, height = image.size
        pixels = np.empty((3, height, width), np.float32)
        step = max(_STRIP_PIXELS // width, 1)
        for top in range(0, height, step):
            self._tick("normalize")
            samples = np.asarray(image.crop((0, top, width, min(top + step, height))))
            for channel, levels in enumerate(self._levels):
                pixels[channel, top : top + step] = levels[samples[:, :, channel]]
        return pixels
