"""Turns a checkpoint into W8A8, as msmodelslim and compressed-tensors lay it out."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from bench.checkpoints.builders import edit_json
from bench.checkpoints.gptq import is_projection, read_tensors, write_copy

# Gives a projection's type in ModelSlim's words, by its name.
Recipe = Callable[[str], str]


def write_modelslim(
    source: Path, target: Path, recipe: Recipe, *, smoothed: bool = False, in_int64: bool = False
) -> Path:
    """`smoothed` gives the layers' norms a bias, and `in_int64` is how a float16 model is saved."""
    torch.manual_seed(0)
    tensors = read_tensors(source)
    kinds = dict.fromkeys(tensors, "FLOAT")
    for key, weight in sorted(tensors.items()):
        name = key.removesuffix(".weight")
        if smoothed and name.endswith("_layernorm"):
            tensors[f"{name}.bias"], kinds[f"{name}.bias"] = torch.randn_like(weight) / 4, "FLOAT"
        if not is_projection(key, weight, tower=True) or (kind := recipe(name)) == "FLOAT":
            continue
        levels, scales = _round(weight)
        added = {"weight": levels}
        if kind != "W8A8":
            added |= {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
        if kind != "W8A8_DYNAMIC":
            step, offset = _calibration()
            factors, bias = step * scales[:, 0], tensors.get(f"{name}.bias", torch.zeros(1))
            added |= {
                "input_scale": step,
                "input_offset": offset,
                "deq_scale": factors.view(torch.int32).long() if in_int64 else factors,
                "quant_bias": (bias.float() / factors - offset * levels.sum(1)).round().int(),
            }
        tensors |= {f"{name}.{each}": tensor for each, tensor in added.items()}
        kinds |= {f"{name}.{each}": kind for each in added}

    folder, names = write_copy(source, target / "quantized"), sorted(tensors)
    files = {
        name: f"quant_model_weights-0000{1 + 2 * i // len(names)}-of-00002.safetensors"
        for i, name in enumerate(names)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in names if files[name] == file}, folder / file)
    index = folder / "quant_model_weights.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    about = {"version": "1.0.0", "model_quant_type": "W8A8", "group_size": 0, "metadata": {}}
    (folder / "quant_model_description.json").write_text(json.dumps(kinds | about))
    return folder


def write_compressed_w8a8(
    source: Path, target: Path, *, static: bool = False, ignore: str = "$^"
) -> Path:
    """A static model has asymmetric activations, and one scale for all of a weight."""
    torch.manual_seed(0)
    tensors = read_tensors(source)
    for key, weight in sorted(tensors.items()):
        if is_projection(key, weight) and not re.match(ignore, name := key.removesuffix(".weight")):
            tensors[key], tensors[f"{name}.weight_scale"] = _round(weight, by_output=not static)
            if static:
                step, offset = _calibration()
                tensors[f"{name}.input_scale"] = step
                tensors[f"{name}.input_zero_point"] = offset.to(torch.int8)
    folder = write_copy(source, target / "quantized", tensors)
    integers = {"num_bits": 8, "type": "int", "group_size": None, "actorder": None}
    weights = {"strategy": "tensor" if static else "channel", "symmetric": True, "dynamic": False}
    inputs = {"strategy": "tensor" if static else "token", "symmetric": not static}
    group = {
        "targets": ["Linear"],
        "weights": integers | weights,
        "input_activations": integers | inputs | {"dynamic": not static},
        "output_activations": None,
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", f"re:{ignore}"],
        "kv_cache_scheme": None,
    }
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def _round(weight: Tensor, by_output: bool = True) -> tuple[Tensor, Tensor]:
    largest = weight.float().abs().amax(1, keepdim=True)
    scales = (largest if by_output else largest.max()[None]) / 127
    return (weight / scales).round().to(torch.int8), scales


def _calibration() -> tuple[Tensor, Tensor]:
    """A scale and an offset of each projection's own, under which some activations saturate."""
    return 0.03 + 0.03 * torch.rand(1), torch.randint(-30, 30, [1]).float()
