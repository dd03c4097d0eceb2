"""Rescales and normalizes an image, in strips that leave time to report progress."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from npu.multimodal.rendering import Rendering

_STRIP_PIXELS = 1 << 20


def normalize(
    image: Image.Image, rendering: Rendering, tick: Callable[[str], None]
) -> NDArray[np.float32]:
    """[3, height, width] pixels of an RGB image, rounded as transformers rounds them."""
    scaled = (np.arange(256) * rendering.scale).astype(np.float32)
    mean, std = np.array([rendering.mean, rendering.std], np.float32)[:, :, None]
    tables = (scaled - mean) / std  # [channel, sample]
    width, height = image.size
    pixels = np.empty((3, height, width), np.float32)
    step = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, step):
        tick("normalize")
        samples = np.asarray(image.crop((0, top, width, min(top + step, height))))
        for channel, table in enumerate(tables):
            pixels[channel, top : top + step] = table[samples[:, :, channel]]
    return pixels
