"""From an image to the tokens that stand for it, and to the pixels that a tower sees."""

from npu.images.bounds import PixelBounds
from npu.images.tiling import Tiling

# How finely a family looks at an image. A request may narrow its model's.
Resolution = Tiling | PixelBounds
