"""A small random Qwen3-VL, with the real tower's head size of 72 and three DeepStack layers."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints import builders
from bench.checkpoints.builders import QWEN_TOKENS, Config

TOWER: Config = {
    "depth": 4,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 107,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 1, 2],
}
TOKENS: Config = {
    "image_token_id": QWEN_TOKENS["image_pad"],
    "video_token_id": QWEN_TOKENS["video_pad"],
    "vision_start_token_id": QWEN_TOKENS["vision_start"],
    "vision_end_token_id": QWEN_TOKENS["vision_end"],
}


def qwen3_vl(
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    nested: bool = False,
    tower: Config | None = None,
    **options: Any,
) -> Path:
    text = text_config() | options
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=TOWER | {"out_hidden_size": text["hidden_size"]} | (tower or {}),
        **TOKENS,
    )
    return write(folder, transformers.Qwen3VLForConditionalGeneration, config, dtype, nested)


def text_config() -> Config:
    """As in the real sections, the time has pairs left over after the others' turns."""
    text = builders.qwen_text()
    text["rope_parameters"] |= {"mrope_section": [6, 3, 3], "mrope_interleaved": True}
    return text | {"head_dim": 24, "num_hidden_layers": 4}


def write(
    folder: str | Path, model_class: Any, config: object, dtype: torch.dtype, nested: bool
) -> Path:
    """Writes any model that has this tower, with its tokenizer and processors."""
    builders.write_qwen_tokenizer(folder, builders.PARTS_CONTENT)
    folder = builders.write_model(folder, model_class, config, dtype, nested=True)
    write_processor(folder)
    if not nested:
        text = json.loads((path := folder / "config.json").read_text())["text_config"]
        rope = text.pop("rope_parameters")
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
        builders.edit_json(path, text_config=text)
    return folder


def write_processor(folder: str | Path) -> None:
    """The published settings."""
    shared: Config = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    shared |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    shared |= {"processor_class": "Qwen3VLProcessor"}
    for prefix, kind, least, most in (
        ("", {"image_processor_type": "Qwen2VLImageProcessorFast"}, 65_536, 16_777_216),
        ("video_", {"video_processor_type": "Qwen3VLVideoProcessor"}, 4096, 25_165_824),
    ):
        settings = shared | kind | {"size": {"shortest_edge": least, "longest_edge": most}}
        (Path(folder) / f"{prefix}preprocessor_config.json").write_text(json.dumps(settings))
