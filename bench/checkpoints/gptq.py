"""Turns a checkpoint into GPTQ-Int8, as AutoGPTQ and GPTQModel lay it out."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.checkpoints.builders import edit_json


def quantize(
    weight: Tensor, group_size: int, desc_act: bool, sym: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Levels [inputs, outputs], zeros and scales [groups, outputs], and each input's group."""
    weight = weight.float().T
    inputs = len(weight)
    g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:
        g_idx = g_idx[torch.randperm(inputs)]
    groups = [weight[g_idx == group] for group in range(g_idx.max() + 1)]
    low = torch.stack([group.amin(0) for group in groups]).clamp(max=0)
    high = torch.stack([group.amax(0) for group in groups]).clamp(min=0)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / 255).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 128) if sym else (-low / scales).round().clamp(0, 255)
    if not sym:
        zeros[0, 1:3] = torch.tensor([0, 255])  # where the first format's offset wraps around
    levels = (weight / scales[g_idx] + zeros[g_idx]).round().clamp(0, 255)
    return levels.long(), zeros.long(), scales, g_idx


def pack(levels: Tensor) -> Tensor:
    """Four rows to a row of words, the first in the lowest byte."""
    return torch.stack([levels[i::4] << 8 * i for i in range(4)]).sum(0).int().contiguous()


def write_gptq(
    source: Path,
    target: Path,
    format: str = "gptq",
    group_size: int = 32,
    desc_act: bool = False,
    sym: bool = False,
    head: bool = False,
) -> tuple[Path, Path]:
    """Returns two folders in `target`: the quantized model, and the floats that it stands for."""
    torch.manual_seed(0)
    tensors = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}
    packed, floats = dict(tensors), dict(tensors)
    for key, weight in sorted(tensors.items()):
        name = key.removesuffix(".weight")
        if (".layers." in key and weight.ndim == 2) or (head and name == "lm_head"):
            levels, zeros, scales, g_idx = quantize(packed.pop(key), group_size, desc_act, sym)
            floats[key] = ((levels - zeros[g_idx]) * scales[g_idx].float()).T.contiguous()
            stored = (zeros - 1) % 256 if format == "gptq" else zeros
            packed[f"{name}.qweight"] = pack(levels)
            packed[f"{name}.qzeros"] = pack(stored.T).T.contiguous()
            packed[f"{name}.scales"] = scales
            packed[f"{name}.g_idx"] = g_idx.int()
            if format == "gptq" and name != "lm_head":
                packed.setdefault(f"{name}.bias", torch.zeros(len(weight), dtype=torch.float16))

    folders = target / "quantized", target / "dequantized"
    for folder, contents in zip(folders, (packed, floats), strict=True):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(contents, folder / "model.safetensors", {"format": "pt"})
    config = {"quant_method": "gptq", "bits": 8, "checkpoint_format": format, "lm_head": head}
    config |= {"group_size": group_size, "desc_act": desc_act, "sym": sym}
    edit_json(folders[0] / "config.json", quantization_config=config)
    return folders
