"""Idefics3's view of an image: the tokens that stand for it, and its tiles of pixels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from npu.config.spec import ModelError, ModelSpec
from npu.models.idefics3.config import Idefics3VisionSpec
from npu.models.idefics3.tiling import Tiling, typed_options
from npu.multimodal.layout import ImageLayout
from npu.multimodal.resize import resize

_WRAPPER = "<fake_token_around_image>"


class _TickingProcessor(Idefics3ImageProcessorPil):
    """transformers' processor, reporting progress after each resize and each tile."""

    tick: Callable[[str], None]

    def resize(self, *args: Any, **kwargs: Any) -> Any:
        self.tick("resize")
        return super().resize(*args, **kwargs)

    def rescale(self, *args: Any, **kwargs: Any) -> Any:
        self.tick("rescale")
        return super().rescale(*args, **kwargs)

    def normalize(self, *args: Any, **kwargs: Any) -> Any:
        self.tick("normalize")
        return super().normalize(*args, **kwargs)


class Idefics3Images:
    def __init__(
        self, spec: ModelSpec, vision: Idefics3VisionSpec, tick: Callable[[str], None]
    ) -> None:
        self._tick = tick
        self._processor = _TickingProcessor.from_pretrained(
            spec.folder, local_files_only=True, **typed_options(spec.processor)
        )
        self._processor.tick = tick
        path = Path(spec.folder) / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"cannot read {path}: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # There are few grids, so all are laid out now, and the tokenizer is not kept.
        sides = range(1, vision.resolution.grid(1, 1)[0] + 1)
        grids = [(0, 0), *((rows, columns) for rows in sides for columns in sides)]
        self._layouts = {grid: _lay_out(vision, tokenizer, *grid) for grid in grids}

    def layout(self, width: int, height: int, tiling: Tiling) -> ImageLayout:
        return self._layouts[tiling.grid(width, height)]

    def pixels(self, image: Image.Image, tiling: Tiling) -> list[NDArray[np.float32]]:
        """Normalised [3, edge, edge] pixels, in the order of the layout's spans."""
        # The first resize is done here, since its cost alone grows with what a client sends.
        size = tiling.scaled(*image.size) if tiling.longest_edge else (tiling.tile, tiling.tile)
        own: dict[str, Any] = {"do_image_splitting": tiling.split}
        batch = self._processor(
            resize(image, *size, self._processor.resample, self._tick),
            **own,
            do_resize=False,
            do_pad=False,
            input_data_format="channels_last",
        )
        return [np.asarray(tile, np.float32) for tile in batch["pixel_values"][0]]


def _lay_out(
    vision: Idefics3VisionSpec, tokenizer: Tokenizer, rows: int, columns: int
) -> ImageLayout:
    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    headings = [
        ("\n" if row and not column else "") + f"{_WRAPPER}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    headings.append(("\n\n" if rows else "") + f"{_WRAPPER}<global-img>")
    tokens: list[int] = []
    spans = []
    for heading in headings:
        tokens += encode(heading)
        spans.append((len(tokens), vision.tile_rows))
        tokens += [vision.image_token] * vision.tile_rows
    tokens += encode(_WRAPPER)
    return ImageLayout(tuple(tokens), tuple(spans), (1, max(rows, 1), max(columns, 1)))
