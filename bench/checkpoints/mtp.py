"""Gives a small Qwen3.5 a random head for multi-token prediction, which transformers leaves out."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.checkpoints.builders import edit_json

# The first layer with full attention, whose tensors the head's layer has too.
_LIKE = "model.language_model.layers.1."


def with_mtp_head(folder: Path) -> Path:
    files = sorted(folder.glob("*.safetensors"))
    stored = {name: each for file in files for name, each in load_file(file).items()}
    tensors = {
        f"mtp.layers.0.{name.removeprefix(_LIKE)}": each.flip(-1).contiguous()
        for name, each in stored.items()
        if name.startswith(_LIKE)
    }
    norm, random = tensors["mtp.layers.0.input_layernorm.weight"], torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float) -> torch.Tensor:
        return (torch.randn(shape, generator=random) * scale).to(norm.dtype)

    tensors["mtp.fc.weight"] = normal(len(norm), 2 * len(norm), scale=len(norm) ** -0.5)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{name}.weight"] = normal(len(norm), scale=0.3)
    save_file(load_file(files[0]) | tensors, added := folder / "with-head", {"format": "pt"})
    added.replace(files[0])
    for path in folder.glob("model.safetensors.index.json"):
        listed = json.loads(path.read_text())["weight_map"]
        edit_json(path, weight_map=listed | dict.fromkeys(tensors, files[0].name))
    return folder
