"""Measures what a device can do at best. `python -m npu.full_check.limits KIND DTYPE SHRINK`."""

import sys
import time
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from npu.full_check.messages import Limits
from npu.platform.claim import claim

_COPY_BYTES = 4 << 30
_MATRIX_SIDE = 8192
_RUNS = 6


def open_device(kind: str) -> torch.device:
    return torch.device("cpu") if kind == "cpu" else claim(kind, 0, 0, lambda label: None)


def copy_bytes_per_s(device: torch.device, shrink: int) -> float:
    """The bandwidth of a large copy, which reads every byte and writes it."""
    source, target = torch.rand(2, _COPY_BYTES // 4 // shrink**2, device=device)
    return 2 * int(source.nbytes) / _best_seconds(lambda: target.copy_(source)[0])


def product_flops_per_s(device: torch.device, dtype: torch.dtype, shrink: int) -> float:
    side = _MATRIX_SIDE // shrink
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / _best_seconds(lambda: (left @ right)[0, 0])


def _best_seconds(work: Callable[[], Tensor]) -> float:
    """Reading the one value that `work` returns waits for the device."""
    times = []
    for _ in range(_RUNS):
        started = time.perf_counter()
        work().item()
        times.append(time.perf_counter() - started)
    return min(times)


if __name__ == "__main__":
    device, shrink = open_device(sys.argv[1]), int(sys.argv[3])
    dtype = torch.float32 if device.type == "cpu" else getattr(torch, sys.argv[2])
    flops = product_flops_per_s(device, dtype, shrink)
    print(msgspec.json.encode(Limits(copy_bytes_per_s(device, shrink), flops)).decode())
