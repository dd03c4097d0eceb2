"""Qwen3-VL: Qwen3 with interleaved M-RoPE, behind a tower that also feeds its first layers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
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
from npu.config.parts.block import BlockSpec
from npu.config.text_spec import Count, Positive, TextSpec, read_text
from npu.models import qwen3
from npu.models.family import Family, VisionHalf
from npu.models.qwen2_5_vl.bounds import PixelBounds, read_bounds
from npu.models.qwen3_vl.video import Qwen3Video, read_video
from npu.multimodal.rendering import Rendering

_TEXT_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
}
_DEEPSTACK = (8, 16, 24)


class _Tower(msgspec.Struct, frozen=True, kw_only=True):
    layers: Count = msgspec.field(name="depth", default=27)
    hidden: Count = msgspec.field(name="hidden_size", default=1152)
    intermediate: Count = msgspec.field(name="intermediate_size", default=4304)
    heads: Count = msgspec.field(name="num_heads", default=16)
    patch_size: Count = 16
    # A patch spans this many frames. An image is repeated to fill them.
    frames: Count = msgspec.field(name="temporal_patch_size", default=2)
    # Squares of this many patches a side are merged into one embedding row.
    merge: Count = msgspec.field(name="spatial_merge_size", default=2)
    # The rows of the learned position table, which is a square.
    positions: Count = msgspec.field(name="num_position_embeddings", default=2304)
    # DeepStack: the layers whose merged outputs are added after the text model's first layers.
    deepstack: tuple[int, ...] = msgspec.field(name="deepstack_visual_indexes", default=())
    rope_theta: Positive = 10000.0


class Qwen3VisionSpec(_Tower, frozen=True, kw_only=True, tag=True):
    resolution: PixelBounds
    rendering: Rendering
    image_token: int
    video: Qwen3Video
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
        patches = (3 * self.frames * self.patch_size**2 + 1 + self.positions) * hidden
        layer = 4 * hidden * hidden + 2 * hidden * inner + 9 * hidden + inner
        merger = (merged + 1) * (merged + text_hidden)
        mergers = 2 * hidden + merger + len(self.deepstack) * (2 * merged + merger)
        return patches + self.layers * layer + mergers


def text_config(config: Config) -> Config:
    """The language model's section, with the setting that it takes from the top level."""
    text = section(config, "text_config")
    return text | {"tie_word_embeddings": config.get("tie_word_embeddings", False)}


def read_language_model(
    config: Config, parts: Callable[[Config], BlockSpec | Callable[[int], BlockSpec]]
) -> TextSpec:
    """`parts` chooses the layers' parts from the language model's section."""
    own = _TEXT_DEFAULTS | text_config(config)
    text = read_text(own, parts(own), mrope_section=(24, 20, 20), mrope_interleaved=True)
    layers = section(config, "vision_config").get("deepstack_visual_indexes", _DEEPSTACK)
    if (count := len(convert(layers, tuple[int, ...]))) > text.layers:
        raise ModelError(f"config.json: DeepStack needs a language model of {count} layers or more")
    return msgspec.structs.replace(text, deepstack_layers=count)


def _read_vision(
    text_of: Callable[[Config], TextSpec],
    tokens: tuple[int, int],
    folder: Path,
    config: Config,
    options: Mapping[str, Any],
) -> Qwen3VisionSpec:
    settings, text = section(config, "vision_config"), text_of(config)
    settings |= section(settings, "rope_parameters")
    require(settings, "hidden_act", "gelu_pytorch_tanh")
    require(settings, "in_channels", 3)
    require(settings, "rope_type", "axial")
    require({"out_hidden_size": 3584} | settings, "out_hidden_size", text.hidden)
    taps = settings.get("deepstack_visual_indexes", _DEEPSTACK) if text.deepstack_layers else ()
    settings["deepstack_visual_indexes"] = taps
    tower = convert(settings, _Tower, "config.json: vision_config")
    # Half of a head's pairs are rotated by the patch's row, and half by its column.
    if tower.hidden % (4 * tower.heads) or math.isqrt(tower.positions) ** 2 != tower.positions:
        raise ModelError("config.json: the sizes in vision_config do not divide one another")
    if list(tower.deepstack) != [i for i in range(tower.layers) if i in tower.deepstack]:
        raise ModelError("config.json: deepstack_visual_indexes must be tower layers, in order")
    _, saved = read_processor(folder)
    bounds, rendering = read_bounds(saved, options, tower.patch_size, tower.merge, tower.frames)
    return Qwen3VisionSpec(
        **msgspec.structs.asdict(tower),
        resolution=bounds,
        rendering=rendering,
        image_token=convert(config.get("image_token_id", tokens[0]), int),
        video=read_video(read_video_processor(folder), bounds, tower.frames),
        video_token=convert(config.get("video_token_id", tokens[1]), int),
    )


def family(
    text_of: Callable[[Config], TextSpec], tokens: tuple[int, int] = (151655, 151656)
) -> Family:
    """A language model behind this tower. `tokens` are its default image and video tokens."""
    return Family(
        text_of,
        text_prefixes=("model.language_model", "model"),
        vision=VisionHalf(
            partial(_read_vision, text_of, tokens),
            lambda options: read_bounds({"patch_size": 16}, options, patch=16, merge=2, frames=2),
            placeholder="<|image_pad|>",
            tensors=("model.visual.", "visual."),
            images="npu.models.qwen2_5_vl.processor:QwenImages",
            tower="npu.models.qwen3_vl.vision:Qwen3Vision",
            frame="<|vision_start|>{}<|vision_end|>",
        ),
    )


FAMILY = family(partial(read_language_model, parts=lambda text: BlockSpec(qwen3.attention(text))))
