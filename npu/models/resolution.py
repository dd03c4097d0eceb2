"""From an image to the tokens that stand for it, and to the pixels that a tower sees."""

from npu.models.idefics3.tiling import Tiling
from npu.models.qwen2_5_vl.bounds import PixelBounds

# The resolution at which a family sees an image. A request may narrow the model's.
Resolution = Tiling | PixelBounds
