"""The vision model as an encoder sees it: a size to a layout, and an image to embeddings."""

import math
from collections.abc import Callable

import torch
from PIL import Image

from npu.backends.choice import choose_backend
from npu.images import Idefics3Images
from npu.layout import ImageLayout
from npu.models.idefics3 import Idefics3Vision
from npu.pace import SLICE_ROWS
from npu.spec import ModelError, ModelSpec
from npu.tiling import Tiling
from npu.weights import Checkpoint


class VisionRunner:
    """Loads the vision weights alone. Raises ModelError if the checkpoint does not match `spec`."""

    def __init__(
        self, spec: ModelSpec, *, tick: Callable[[str], None], backend: str = "auto"
    ) -> None:
        if spec.vision is None:
            raise ModelError("the model takes no images")
        self._vision = spec.vision
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._backend = choose_backend(backend, spec.dtype, tick)
        self.description = self._backend.description
        self._images = Idefics3Images(spec, spec.vision, tick)
        self._tower = Idefics3Vision(spec, spec.vision, Checkpoint(spec, tick), self._backend)

    def warm_up(self) -> None:
        """Touches every weight, then measures the machine on a corner of a tile."""
        square = self._vision.patch_size * self._vision.merge
        self._tower(torch.zeros(3, square, square))
        squares = math.ceil(math.sqrt(SLICE_ROWS) / self._vision.merge)
        edge = min(squares * square, self._vision.image_size)
        self._backend.pace.calibrate(lambda: self._tower(torch.zeros(3, edge, edge)))

    def layout(self, width: int, height: int, tiling: Tiling | None = None) -> ImageLayout:
        """Cheap, and safe to call from another thread while `embed` runs.

        `tiling` is the model's own, or one that was narrowed from it.
        """
        return self._images.layout(width, height, tiling)

    def embed(self, image: Image.Image, tiling: Tiling | None = None) -> memoryview:
        """The rows of an RGB image's layout, as flat bytes in the model's dtype."""
        if image.mode != "RGB":
            raise ValueError(f"the image is {image.mode}, not RGB")
        rows = [self._tower(torch.from_numpy(tile)) for tile in self._images.tiles(image, tiling)]
        return torch.cat(rows).to(self._dtype).view(torch.uint8).flatten().numpy().data

    def is_finite(self, rows: memoryview) -> bool:
        return bool(torch.frombuffer(rows, dtype=self._dtype).isfinite().all())
