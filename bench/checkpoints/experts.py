"""Small random mixtures of experts, in each published layout of their tensors.

Their 10 experts are not a multiple of 4 ranks, and no side of an expert equals another.
"""

import json
import re
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.checkpoints import builders, qwen3_5, qwen3_vl
from bench.checkpoints.builders import Config

EXPERTS: Config = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 96}

# Tensors for each expert, or two for all: [experts, outputs, inputs], or the transpose of that.
Layout = Literal["apart", "fused", "transposed"]


def qwen3_moe(
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    nested: bool = False,
    layout: Layout = "apart",
    **options: Any,
) -> Path:
    own: Config = EXPERTS | {"head_dim": 24, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(**builders.qwen_text() | own | options)
    builders.write_qwen_tokenizer(folder, builders.STRING_CONTENT)
    folder = builders.write_model(folder, transformers.Qwen3MoeForCausalLM, config, dtype, nested)
    return as_published(folder, layout, nested)


def qwen3_vl_moe(
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    nested: bool = False,
    layout: Layout = "transposed",
    **options: Any,
) -> Path:
    text = qwen3_vl.text_config() | EXPERTS | options
    tower = qwen3_vl.TOWER | {"out_hidden_size": text["hidden_size"]}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=tower, **qwen3_vl.TOKENS)
    model = transformers.Qwen3VLMoeForConditionalGeneration
    return as_published(qwen3_vl.write(folder, model, config, dtype, nested), layout, nested)


def qwen3_5_moe(
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    layout: Layout = "fused",
    **options: Any,
) -> Path:
    text = qwen3_5.text_config() | EXPERTS | {"shared_expert_intermediate_size": 160} | options
    del text["intermediate_size"]
    tower = qwen3_5.tower_config(text)
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=tower, **qwen3_vl.TOKENS)
    model = transformers.Qwen3_5MoeForConditionalGeneration
    return as_published(qwen3_5.write(folder, model, config, dtype, True), layout, True)


def as_published(folder: Path, layout: Layout, nested: bool) -> Path:
    """Rewrites what transformers has saved, with the experts in `layout`."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if not nested and "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config, indent=1))

    tensors: dict[str, torch.Tensor] = {}
    for file in folder.glob("model*.safetensors*"):
        if file.suffix == ".safetensors":
            tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
        file.unlink()
    for prefix in {found[0] for name in tensors if (found := re.match(r".*\.experts\.", name))}:
        gate_up, down = _take_fused(tensors, prefix, text["hidden_size"])
        if layout == "apart":
            parts = zip(("gate", "up", "down"), (*gate_up.chunk(2, dim=1), down), strict=True)
            for name, stack in parts:
                tensors |= {
                    f"{prefix}{i}.{name}_proj.weight": w.clone() for i, w in enumerate(stack)
                }
        else:
            for name, stack in {"gate_up_proj": gate_up, "down_proj": down}.items():
                tensors[prefix + name] = (
                    stack.mT if layout == "transposed" else stack
                ).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _take_fused(
    tensors: dict[str, torch.Tensor], prefix: str, hidden: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Removes one layer's experts, and gives them in the layout "fused"."""
    if f"{prefix}gate_up_proj" in tensors:
        gate_up, down = (tensors.pop(f"{prefix}{name}_proj") for name in ("gate_up", "down"))
        is_fused = gate_up.shape[2] == down.shape[1] == hidden
        return (gate_up, down) if is_fused else (gate_up.mT, down.mT)
    count = sum(name.startswith(prefix) for name in tensors) // 3
    gate, up, down = (
        torch.stack([tensors.pop(f"{prefix}{i}.{name}_proj.weight") for i in range(count)])
        for name in ("gate", "up", "down")
    )
    return torch.cat([gate, up], dim=1), down
