"""Qwen2.5-VL: Qwen2 with M-RoPE, behind a windowed tower that sees an image at its own size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from npu.config.config_file import Config, ModelError, convert, read_processor, require, section
from npu.config.text_spec import Count, Positive, TextSpec, read_text
from npu.models.family import Family, VisionHalf
from npu.models.qwen2 import PARTS, require_full_attention
from npu.models.qwen2_5_vl.bounds import PixelBounds, read_bounds
from npu.models.qwen2_5_vl.video import QwenVideo
from npu.multimodal.rendering import Rendering

_TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


class _Tower(msgspec.Struct, frozen=True, kw_only=True):
    layers: Count = msgspec.field(name="depth", default=32)
    hidden: Count = msgspec.field(name="hidden_size", default=3584)
    intermediate: Count = msgspec.field(name="intermediate_size", default=3420)
    heads: Count = msgspec.field(name="num_heads", default=16)
    patch_size: Count = 14
    # A patch spans this many frames. An image is repeated to fill them.
    frames: Count = msgspec.field(name="temporal_patch_size", default=2)
    # Squares of this many patches a side are merged into one embedding row.
    merge: Count = msgspec.field(name="spatial_merge_size", default=2)
    # Attention stays within squares of this many pixels a side, except in `full_layers`.
    window_size: Count = 112
    full_layers: tuple[int, ...] = msgspec.field(
        name="fullatt_block_indexes", default=(7, 15, 23, 31)
    )
    rope_theta: Positive = 10000.0


class QwenVisionSpec(_Tower, frozen=True, kw_only=True, tag=True):
    resolution: PixelBounds
    rendering: Rendering
    image_token: int = msgspec.field(name="image_token_id")
    video: QwenVideo
    video_token: int

    @property
    def max_rows(self) -> int:
        """The most embedding rows that one image can have."""
        return self.resolution.max_rows

    @property
    def max_patches(self) -> int:
        """The most patches that go through the tower at once."""
        return self.max_rows * self.merge**2

    def parameters(self, text_hidden: int) -> int:
        hidden, inner, merged = self.hidden, self.intermediate, self.hidden * self.merge**2
        layer = 4 * hidden * hidden + 3 * hidden * inner + 7 * hidden + 2 * inner
        merger = hidden + (merged + 1) * (merged + text_hidden)
        return 3 * self.frames * self.patch_size**2 * hidden + self.layers * layer + merger


def _read_text(config: Config) -> TextSpec:
    """The models were published with a flat config, and transformers 5 saves a nested one."""
    text = _TEXT_DEFAULTS | (section(config, "text_config") or config)
    text["tie_word_embeddings"] = any(each.get("tie_word_embeddings") for each in (config, text))
    require_full_attention(text)
    return read_text(text, PARTS, mrope_section=(16, 24, 24))


def _read_vision(folder: Path, config: Config, options: Mapping[str, Any]) -> QwenVisionSpec:
    settings = section(config, "vision_config")
    settings |= section(settings, "rope_parameters")
    require(settings, "hidden_act", "silu")
    require(settings, "in_channels", 3)
    require(settings, "rope_type", "axial")
    require({"out_hidden_size": 3584} | settings, "out_hidden_size", _read_text(config).hidden)
    tower = convert(settings, _Tower, "config.json: vision_config")
    # Half of a head's pairs are rotated by the patch's row, and half by its column.
    if tower.hidden % (4 * tower.heads) or tower.window_size < tower.patch_size * tower.merge:
        raise ModelError("config.json: the sizes in vision_config do not divide one another")
    _, saved = read_processor(folder)
    bounds, rendering = read_bounds(saved, options, tower.patch_size, tower.merge, tower.frames)
    rate = convert(settings.get("tokens_per_second", 4), Positive, "config.json: tokens_per_second")
    return QwenVisionSpec(
        **msgspec.structs.asdict(tower),
        resolution=bounds,
        rendering=rendering,
        image_token=convert(config.get("image_token_id", 151655), int),
        video=QwenVideo(bounds, rendering.resample, tower.frames, rate),
        video_token=convert(config.get("video_token_id", 151656), int),
    )


FAMILY = Family(
    _read_text,
    text_prefixes=("model.language_model", "model"),
    vision=VisionHalf(
        _read_vision,
        lambda options: read_bounds({}, options, patch=14, merge=2, frames=2),
        placeholder="<|image_pad|>",
        tensors=("model.visual.", "visual."),
        images="npu.models.qwen2_5_vl.processor:QwenImages",
        tower="npu.models.qwen2_5_vl.vision:QwenVision",
        frame="<|vision_start|>{}<|vision_end|>",
    ),
)
