"""Turns a checkpoint into GPTQ, as AutoGPTQ and GPTQModel lay it out."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.checkpoints.builders import edit_json

# Levels [inputs, outputs], zeros and scales [groups, outputs], and each input's group.
Rounded = tuple[Tensor, Tensor, Tensor, Tensor]


def quantize(weight: Tensor, bits: int, group_size: int, desc_act: bool, sym: bool) -> Rounded:
    weight, top = weight.float().T, (1 << bits) - 1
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
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(low, top // 2 + 1) if sym else (-low / scales).round().clamp(0, top)
    if not sym:
        zeros[0, 1:3] = torch.tensor([0, top])  # where the first format's offset wraps around
    levels = (weight / scales[g_idx] + zeros[g_idx]).round().clamp(0, top)
    return levels.long(), zeros.long(), scales, g_idx


def pack(levels: Tensor, bits: int) -> Tensor:
    """Several rows to a row of words, the first in the lowest bits."""
    rows = [levels[i :: 32 // bits] << bits * i for i in range(32 // bits)]
    return torch.stack(rows).sum(0).int().contiguous()


def write_gptq(
    source: Path,
    target: Path,
    format: str = "gptq",
    group_size: int = 32,
    desc_act: bool = False,
    sym: bool = False,
    head: bool = False,
    bits: int = 8,
) -> tuple[Path, Path]:
    """Returns two folders in `target`: the quantized model, and the floats that it stands for."""

    def lay_out(rounded: Rounded) -> dict[str, Tensor]:
        levels, zeros, scales, g_idx = rounded
        stored = (zeros - 1) % (1 << bits) if format == "gptq" else zeros
        tensors = {"qweight": pack(levels, bits), "qzeros": pack(stored.T, bits).T.contiguous()}
        if format == "gptq":
            tensors["bias"] = torch.zeros(levels.shape[1], dtype=torch.float16)
        return tensors | {"scales": scales, "g_idx": g_idx.int()}

    config = {"quant_method": "gptq", "bits": bits, "checkpoint_format": format, "lm_head": head}
    config |= {"group_size": group_size, "desc_act": desc_act, "sym": sym}
    return write_rounded(source, target, config, lay_out, bits, group_size, desc_act, sym)


def write_rounded(
    source: Path,
    target: Path,
    config: dict[str, Any],
    lay_out: Callable[[Rounded], dict[str, Tensor]],
    bits: int,
    group_size: int,
    desc_act: bool = False,
    sym: bool = False,
) -> tuple[Path, Path]:
    """`lay_out` gives a projection's tensors in one format. The source's own bias is kept."""
    torch.manual_seed(0)
    tensors = read_tensors(source)
    packed, floats = dict(tensors), dict(tensors)
    for key, weight in sorted(tensors.items()):
        name = key.removesuffix(".weight")
        if is_projection(key, weight) or (config.get("lm_head") and name == "lm_head"):
            rounded = quantize(packed.pop(key), bits, group_size, desc_act, sym)
            levels, zeros, scales, g_idx = rounded
            floats[key] = ((levels - zeros[g_idx]) * scales[g_idx].float()).T.contiguous()
            packed = {f"{name}.{each}": value for each, value in lay_out(rounded).items()} | packed
    quantized = write_copy(source, target / "quantized", packed)
    edit_json(quantized / "config.json", quantization_config=config)
    return quantized, write_copy(source, target / "dequantized", floats)


def is_projection(key: str, weight: Tensor, tower: bool = False) -> bool:
    """Whether quantizers round this tensor. They leave a mixture's routers in floats."""
    in_layer = ".layers." in key or (tower and ".blocks." in key)
    is_router = key.endswith((".gate.weight", ".shared_expert_gate.weight"))
    return in_layer and weight.ndim == 2 and not is_router


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def write_copy(source: Path, folder: Path, tensors: dict[str, Tensor] | None = None) -> Path:
    """Copies a model without its weights, and writes `tensors` in their place."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
