"""A small random Qwen3.5. As in the 27B, three value heads share each key head."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.checkpoints import builders, qwen3_vl
from bench.checkpoints.builders import QWEN_TOKENS, Config


def qwen3_5(
    folder: str | Path, *, dtype: torch.dtype = torch.float32, nested: bool = True, **options: Any
) -> Path:
    text = text_config() | options
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=tower_config(text), **qwen3_vl.TOKENS
    )
    return write(folder, transformers.Qwen3_5ForConditionalGeneration, config, dtype, nested)


def text_config() -> Config:
    """Its end token is not the one that ends a turn, as in the published configs."""
    text: Config = builders.qwen_text() | {"eos_token_id": QWEN_TOKENS["endoftext"]}
    text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text["rope_parameters"] |= {"partial_rotary_factor": 0.25}
    text |= {"head_dim": 64, "num_hidden_layers": 4}
    text |= {"layer_types": [f"{kind}_attention" for kind in ("linear", "full") * 2]}
    text |= {"linear_num_key_heads": 4, "linear_num_value_heads": 12}
    return text | {"linear_key_head_dim": 20, "linear_value_head_dim": 32}


def tower_config(text: Config) -> Config:
    tower = qwen3_vl.TOWER | {"depth": 2, "out_hidden_size": text["hidden_size"]}
    return tower | {"deepstack_visual_indexes": []}


def write(
    folder: str | Path, model_class: Any, config: object, dtype: torch.dtype, nested: bool
) -> Path:
    """Gives the delta net a long memory, without which a wrong state would hardly show."""
    folder = qwen3_vl.write(folder, model_class, config, dtype, nested)
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name in [name for name in tensors if name.endswith(".A_log")]:
            tensors[name] = torch.linspace(-7, 1, len(tensors[name]))
        save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    return folder
