"""Idefics3, SmolVLM and SmolVLM2: Llama, behind a SigLIP tower that sees an image in tiles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from npu.config.config_file import (
    Config,
    ModelError,
    convert,
    read_processor,
    read_video_processor,
    require,
    section,
)
from npu.config.text_spec import Count, TextSpec
from npu.models.family import Family, VisionHalf
from npu.models.idefics3.tiling import Tiling, read_tiling
from npu.models.idefics3.video import SmolVideo, read_video
from npu.models.llama import read_llama
from npu.multimodal.rendering import Rendering


class Idefics3VisionSpec(msgspec.Struct, frozen=True, tag=True):
    resolution: Tiling
    rendering: Rendering
    # Only SmolVLM2 was trained on video.
    video: SmolVideo | None = None
    image_token: int = msgspec.field(name="image_token_id", default=128257)
    # Squares of this many patches a side are merged into one embedding row.
    merge: Count = msgspec.field(name="scale_factor", default=2)
    layers: Count = msgspec.field(name="num_hidden_layers", default=12)
    hidden: Count = msgspec.field(name="hidden_size", default=1152)
    intermediate: Count = msgspec.field(name="intermediate_size", default=3072)
    heads: Count = msgspec.field(name="num_attention_heads", default=16)
    image_size: Count = 224
    patch_size: Count = 32
    norm_eps: float = msgspec.field(name="layer_norm_eps", default=1e-6)

    @property
    def tile_rows(self) -> int:
        return self.max_patches // self.merge**2

    @property
    def max_rows(self) -> int:
        """The most embedding rows that one image can have."""
        return self.resolution.max_tiles * self.tile_rows

    @property
    def max_patches(self) -> int:
        """The most patches that go through the tower at once."""
        return (self.image_size // self.patch_size) ** 2

    def parameters(self, text_hidden: int) -> int:
        hidden, inner = self.hidden, self.intermediate
        layer = 4 * hidden * hidden + 2 * hidden * inner + 9 * hidden + inner
        patches = (3 * self.patch_size**2 + 1 + self.max_patches) * hidden
        return patches + self.layers * layer + (2 + self.merge**2 * text_hidden) * hidden


def _read_text(config: Config) -> TextSpec:
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return read_llama(section(config, "text_config") | tied)


def _read_vision(folder: Path, config: Config, options: Mapping[str, Any]) -> Idefics3VisionSpec:
    tower = section(config, "vision_config")
    require(tower, "hidden_act", "gelu_pytorch_tanh")
    require(tower, "num_channels", 3)
    processor, saved = read_processor(folder)
    tiling, rendering = read_tiling(saved, options, convert(tower.get("image_size", 224), int))
    shared = {key: config[key] for key in ("image_token_id", "scale_factor") if key in config}
    images: Config = {"resolution": tiling, "rendering": rendering}
    if config.get("model_type") == "smolvlm":
        images["video"] = read_video(read_video_processor(folder), tiling.tile, rendering.resample)
    vision = convert(tower | shared | images, Idefics3VisionSpec)
    if vision.hidden % vision.heads or vision.image_size // vision.patch_size % vision.merge:
        raise ModelError("config.json: the sizes in vision_config do not divide one another")
    if processor.get("image_seq_len", vision.tile_rows) != vision.tile_rows:
        raise ModelError(
            f"processor_config.json: image_seq_len is {processor['image_seq_len']}, "
            f"but the model makes {vision.tile_rows} rows of a tile"
        )
    return vision


FAMILY = Family(
    _read_text,
    text_prefixes=("model.text_model",),
    vision=VisionHalf(
        _read_vision,
        lambda options: read_tiling({"max_image_size": {"longest_edge": 512}}, options, tile=512),
        placeholder="<image>",
        tensors=("model.vision_model.", "model.connector."),
        images="npu.models.idefics3.processor:Idefics3Images",
        tower="npu.models.idefics3.vision:Idefics3Vision",
    ),
)
