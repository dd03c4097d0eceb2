"""What the Qwen towers share: how an image is cut into patches, and how a patch is rotated."""

import torch
from torch import Tensor

from npu.models.qwen2_5_vl.config import QwenVisionSpec
from npu.models.qwen3_vl.config import Qwen3VisionSpec
from npu.models.rotary import frequencies

# Work that reports no progress by itself is done for this many squares at a time.
BAND = 256


class Patches:
    def __init__(self, vision: QwenVisionSpec | Qwen3VisionSpec) -> None:
        self._vision = vision
        self._frequencies = frequencies(vision.rope_theta, vision.hidden // vision.heads // 2)

    def cut(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The patches of the squares at `rows` and `columns`, and each patch's row and column."""
        merge, patch = self._vision.merge, self._vision.patch_size
        high, wide = (side // (merge * patch) for side in pixels.shape[1:])
        cut = pixels.view(3, -1, high, merge, patch, wide, merge, patch)
        # An image is repeated to fill a patch's frames.
        frames = cut.expand(3, self._vision.frames, *cut.shape[2:])
        squares = frames.permute(2, 5, 3, 6, 0, 1, 4, 7)[rows, columns]
        within = torch.cartesian_prod(torch.arange(merge), torch.arange(merge))
        places = torch.stack([rows, columns], 1)[:, None] * merge + within
        return squares.contiguous().flatten(3).flatten(0, 2), places.flatten(0, 1)

    def rotations(self, places: Tensor) -> Tensor:
        """Half of a head's pairs are rotated by the patch's row, and half by its column."""
        angles = (places[..., None] * self._frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def clamp_overflow(x: Tensor) -> None:
    """The published towers' last layers can overflow float16."""
    if x.dtype == torch.float16:
        x.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
