"""The vision model as an encoder sees it: a size to a layout, and an image to embeddings."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pkgutil import resolve_name
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.cpu.core_sharing import TimeSlice
from npu.backends.opening import describe_numerics, guard, open_tested
from npu.backends.self_test.checks import Shapes
from npu.config import footprint
from npu.config.spec import ModelError, ModelSpec
from npu.kept.memory import Memory
from npu.models.resolution import Framing
from npu.multimodal.layout import ImageLayout, UnusableSize
from npu.runner.progress import SLICE_ROWS
from npu.weights.loader import Checkpoint
from npu.weights.scrub import WeightScrubber

_CHECKED_AT_ONCE = 1 << 22

# The most embedding rows in a batch. Every image waits for its whole batch, so this is modest.
_BATCH_ROWS = 1024

# One image's normalised pixels, [3, height, width] for each of its layout's spans. Frames that
# share their patches have three planes each.
Views = list[NDArray[np.float32]]


class Tower(Protocol):
    def __call__(self, *views: Tensor) -> Tensor:
        """The embedding rows of each view, in order. No view sees another."""


class Images(Protocol):
    """A family's preprocessing, built from `(spec, spec.vision, tick)`."""

    def layout(self, width: int, height: int, resolution: Framing, /) -> ImageLayout: ...

    def pixels(self, image: Image.Image, resolution: Framing, /) -> Views:
        """What the tower is to see, for each of the layout's spans."""


def build_tower(spec: ModelSpec, weights: Checkpoint, backend: Backend) -> Tower:
    assert spec.family.vision is not None
    tower: Tower = resolve_name(spec.family.vision.tower)(spec, spec.vision, weights, backend)
    return tower


def batch_rows(spec: ModelSpec) -> int:
    """The most embedding rows in a batch of several images. The memory plan allows for that."""
    assert spec.vision is not None
    return min(_BATCH_ROWS, spec.vision.max_patches // spec.vision.merge**2)


class VisionRunner:
    """Loads the vision weights alone. Raises ModelError if the checkpoint does not match `spec`.

    On an accelerator, `card` counts among the visible ones, and the tower may raise DeviceFault.
    `image_tick` is for `pixels`, if another thread is to call that.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        tick: Callable[[str], None],
        image_tick: Callable[[str], None] | None = None,
        backend: str | None = None,
        card: int = 0,
        memory: Memory | None = None,
        scrubs: bool = False,
    ) -> None:
        if spec.vision is None or spec.family.vision is None:
            raise ModelError("the model takes no images")
        self._vision = spec.vision
        self._tick = tick
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._guard = guard(spec, card)
        images = resolve_name(spec.family.vision.images)
        self._images: Images = images(spec, spec.vision, image_tick or tick)
        self._row_bytes = spec.embedding_bytes_per_token
        activations, memory = footprint.vision_activations(spec), memory or Memory()
        need = footprint.vision_weights(spec).total + activations
        with self._guard:
            own = activations if memory.is_shared else need
            self._backend = open_tested(spec, backend, card, Shapes.of_tower(spec), own, tick)
            self.store = self._backend.store = memory.weights(self._backend, "vision", need)
            weights = Checkpoint(spec, tick, only=spec.vision_tensors)
            self._tower = build_tower(spec, weights, self._backend)
            self.scrubber = WeightScrubber(self._backend, self._guard)
            self.numerics = describe_numerics(self._backend)
            if scrubs:
                self.scrubber.record()
            weights.finish()
            memory.publish_weights()
        self.watch = weights.watch
        self._planned_bytes = activations if memory.is_shared else need

    @property
    def description(self) -> str:
        return self._backend.description

    @property
    def is_asynchronous(self) -> bool:
        return self._backend.is_asynchronous

    def warm_up(self) -> None:
        """Touches every weight. Then it measures a CPU, or gives a card the largest image."""
        self.try_blank()
        self._backend.warm_up(calibrate=self._calibrate, largest=self._try_largest)
        self._backend.check_peak(self._planned_bytes)

    def try_blank(self, rows: int = 1, columns: int = 1) -> memoryview:
        """The embeddings of a grey image with so many rows and columns of them."""
        square = self._vision.patch_size * self._vision.merge
        return self._embed([torch.zeros(3, rows * square, columns * square)])

    def layout(self, width: int, height: int, resolution: Framing | None = None) -> ImageLayout:
        """Cheap, and safe to call from another thread while the tower runs. Raises UnusableSize.

        `resolution` is the model's own, or one that was narrowed from it.
        """
        if width < 1 or height < 1:
            raise UnusableSize(f"an image cannot be {width} by {height} pixels")
        return self._images.layout(width, height, resolution or self._vision.resolution)

    def pixels(self, image: Image.Image, resolution: Framing | None = None) -> Views:
        """Preprocesses an RGB image. Safe to call from another thread while the tower runs."""
        if image.mode != "RGB":
            raise ValueError(f"the image is {image.mode}, not RGB")
        return self._images.pixels(image, resolution or self._vision.resolution)

    def embed(self, images: Sequence[Views]) -> list[memoryview]:
        """The rows of each image's layout, as flat bytes in the model's dtype.

        Several images together may have no more than `batch_rows`.
        """
        rows = self._embed([torch.from_numpy(pixels) for views in images for pixels in views])
        square = self._vision.patch_size * self._vision.merge
        counts = (sum(pixels[0].size for pixels in views) // square**2 for views in images)
        ends = accumulate((count * self._row_bytes for count in counts), initial=0)
        return [rows[start:end] for start, end in pairwise(ends)]

    def is_finite(self, rows: memoryview) -> bool:
        values = torch.frombuffer(rows, dtype=self._dtype)
        for start in range(0, len(values), _CHECKED_AT_ONCE):
            self._tick("checking")
            if not values[start : start + _CHECKED_AT_ONCE].isfinite().all():
                return False
        return True

    def miscompute(self, add_error: Callable[[Tensor], None]) -> None:
        """For fault injection. It spoils the tower's last operator."""
        tower = self._tower

        def wrong_tower(*views: Tensor) -> Tensor:
            add_error(rows := tower(*views))
            return rows

        self._tower = wrong_tower

    def _calibrate(self) -> None:
        side = math.ceil(math.sqrt(min(SLICE_ROWS, self._vision.max_patches)) / self._vision.merge)
        self._backend.pace.calibrate(lambda: self.try_blank(side, side))

    def _try_largest(self) -> None:
        squares = self._vision.max_patches // self._vision.merge**2
        rows = max(n for n in range(1, math.isqrt(squares) + 1) if squares % n == 0)
        self.try_blank(rows, squares // rows)

    def _embed(self, views: list[Tensor]) -> memoryview:
        with self._guard, self._backend.time_slice(TimeSlice.BRIEF):
            rows = self._backend.download(self._tower(*views).to(self._dtype))
        self.watch.check()
        return rows.view(torch.uint8).flatten().numpy().data
