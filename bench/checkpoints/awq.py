"""Turns a checkpoint into 4 bits, as AutoAWQ and compressed-tensors lay it out.

Each writer returns two folders in `target`: the quantized model, and the floats that it stands for.
"""

from pathlib import Path

import torch
from torch import Tensor

from bench.checkpoints.gptq import Rounded, pack, write_rounded


def write_awq(source: Path, target: Path, group_size: int = 32) -> tuple[Path, Path]:
    def by_outputs(values: Tensor) -> Tensor:
        shuffled = values.view(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack(shuffled.flatten(1).T, 4).T.contiguous()

    def lay_out(rounded: Rounded) -> dict[str, Tensor]:
        levels, zeros, scales, _ = rounded
        return {"qweight": by_outputs(levels), "qzeros": by_outputs(zeros), "scales": scales}

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    config |= {"zero_point": True, "modules_to_not_convert": None}
    return write_rounded(source, target, config, lay_out, 4, group_size)


def write_compressed(
    source: Path, target: Path, bits: int = 4, sym: bool = False, desc_act: bool = False
) -> tuple[Path, Path]:
    def lay_out(rounded: Rounded) -> dict[str, Tensor]:
        levels, zeros, scales, g_idx = rounded
        return {
            "weight_packed": pack(levels, bits).T.contiguous(),
            "weight_scale": scales.T.contiguous(),
            "weight_shape": torch.tensor(levels.T.shape),
            **({} if sym else {"weight_zero_point": pack(zeros.T, bits)}),
            **({"weight_g_idx": g_idx.int()} if desc_act else {}),
        }

    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}
    weights |= {"symmetric": sym, "actorder": "group" if desc_act else None}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    return write_rounded(source, target, config, lay_out, bits, 32, desc_act, sym)
