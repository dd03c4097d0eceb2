"""What this machine can read and multiply in a second, and so the least time that work can take."""

import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from npu.config.spec import ModelSpec, TextSpec
from npu.platform.threads import cpu_budget

_READ_BYTES = 1 << 30  # far more than any cache
_GEMM_SIZE = 2048


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    def __str__(self) -> str:
        reads, gemm = self.bytes_per_s / 1e9, self.flops_per_s / 1e9
        return f"{reads:.0f} GB/s of memory reads and {gemm:.0f} GFLOP/s of GEMM"

    def prefill_s(self, text: TextSpec, tokens: int) -> float:
        attention = 2 * text.layers * text.heads * text.head_dim * tokens
        return tokens * (2 * _in_layers(text) + attention) / self.flops_per_s

    def step_s(self, text: TextSpec, sequences: int, weight_bytes: int) -> float:
        """Reads every weight once, and multiplies it once for each sequence."""
        weights = _in_layers(text) + text.vocab * text.hidden
        reading_s = weights * weight_bytes / self.bytes_per_s
        return max(reading_s, 2 * weights * sequences / self.flops_per_s)

    def batch_s(
        self, text: TextSpec, count: int, tokens_in: int, tokens_out: int, weight_bytes: int = 2
    ) -> float:
        steps_s = (tokens_out - 1) * self.step_s(text, count, weight_bytes)
        return count * self.prefill_s(text, tokens_in) + steps_s

    def tile_s(self, spec: ModelSpec) -> float:
        """The least time for one tile, in a tower where every patch attends to all the others."""
        vision = spec.vision
        assert vision is not None
        patches, hidden = vision.max_patches, vision.hidden
        layer = 2 * hidden * (4 * hidden + 2 * vision.intermediate) + 4 * hidden * patches
        return patches * vision.layers * layer / self.flops_per_s


def measure_limits() -> Limits:
    """Measures in a child process, whose threads and memory are gone before any server is timed."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        return child.submit(_measure).result()


def _in_layers(text: TextSpec) -> int:
    attention = 2 * (text.heads + text.kv_heads) * text.head_dim
    return text.layers * text.hidden * (attention + 3 * text.intermediate)


def _measure() -> Limits:
    """The best that numpy and torch reach, since neither is the faster on every CPU."""
    import numpy as np
    import torch

    cores = cpu_budget()
    torch.set_num_threads(cores)
    matrix = np.ones((_READ_BYTES // 4 // 4096, 4096), np.float32)
    tensor = torch.from_numpy(matrix)
    with ThreadPoolExecutor(cores) as threads:
        parts = np.array_split(matrix.view(np.int32), cores)
        reading_s = _fastest_s(
            tensor.sum,
            lambda: tensor @ tensor[0],
            lambda: list(threads.map(np.max, parts)),
            lambda: matrix @ matrix[0],
        )
    square = np.ones((_GEMM_SIZE, _GEMM_SIZE), np.float32)
    operands = [square, torch.from_numpy(square)]
    if torch.cpu._is_avx512_bf16_supported():
        operands.append(torch.from_numpy(square).bfloat16())
    products = (partial(lambda each: each @ each, each) for each in operands)
    return Limits(_READ_BYTES / reading_s, 2 * _GEMM_SIZE**3 / _fastest_s(*products))


def _fastest_s(*ways: Callable[[], object]) -> float:
    best_s = math.inf
    for way in ways:
        time.sleep(0.3)  # the last library's threads spin for a while
        for _ in range(5):
            started = time.perf_counter()
            way()
            best_s = min(best_s, time.perf_counter() - started)
    return best_s
