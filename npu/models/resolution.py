"""From an image to the tokens that stand for it, and to the pixels that a tower sees."""

from npu.models.idefics3.tiling import Tiling
from npu.models.qwen2_5_vl.bounds import PixelBounds

# How finely a family looks at an image. A request may narrow its model's.
Resolution = Tiling | PixelBounds
