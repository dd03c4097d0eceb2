"""How an image's 8-bit samples become the numbers that a vision tower takes. Free of torch."""

from collections.abc import Mapping
from typing import Any

import msgspec


class Rendering(msgspec.Struct, frozen=True):
    """A sample of channel c reaches the tower as `(sample * scale - mean[c]) / std[c]`."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_rendering(options: Mapping[str, Any], default: Rendering) -> Rendering:
    """Reads an image processor's checked options. `default` has that processor's defaults."""
    mean = options.get("image_mean", default.mean)
    std = options.get("image_std", default.std)
    if not options.get("do_normalize", True):
        mean, std = 0.0, 1.0
    scale = options.get("rescale_factor", default.scale) if options.get("do_rescale", True) else 1.0
    mean, std = ((each,) * 3 if isinstance(each, float) else tuple(each) for each in (mean, std))
    return Rendering(options.get("resample", default.resample), scale, mean, std)
