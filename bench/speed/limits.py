"""What this machine can read and multiply in a second, and so the least time that work can take."""

import ctypes
import mmap
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from npu.config.spec import ModelSpec, TextSpec
from npu.platform.threads import cpu_budget

_READ_BYTES = 1 << 30  # far more than any cache
_ROUNDS = 10_000_000


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:.0f} GB/s and {self.flops_per_s / 1e9:.0f} GOP/s"

    def prefill_s(self, text: TextSpec, tokens: int) -> float:
        attention = 2 * text.layers * text.heads * text.head_dim * tokens
        return tokens * (2 * _in_layers(text) + attention) / self.flops_per_s

    def step_s(self, text: TextSpec, sequences: int, weight_bytes: float) -> float:
        """Reads every weight once, and multiplies it once for each sequence."""
        weights = _in_layers(text) + text.vocab * text.hidden
        reading_s = weights * weight_bytes / self.bytes_per_s
        return max(reading_s, 2 * weights * sequences / self.flops_per_s)

    def batch_s(
        self, text: TextSpec, count: int, tokens_in: int, tokens_out: int, weight_bytes: float = 2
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


def measure_limits() -> dict[int, Limits]:
    """The limits by the weights' bits. Weights of 4 bits are multiplied as bytes."""
    cores, source = cpu_budget(), Path(__file__).with_name("peaks.cpp")
    with TemporaryDirectory() as folder:
        library = f"{folder}/peaks.so"
        flags = ("-O2", "-march=native", "-shared", "-fPIC")
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        peaks = ctypes.CDLL(library)
    reading = _reading_rate(peaks, cores)
    wide, narrow = (Limits(reading, _multiplying_rate(peaks, bits, cores)) for bits in (16, 8))
    return {16: wide, 8: narrow, 4: narrow}


def _in_layers(text: TextSpec) -> int:
    attention = 2 * (text.heads + text.kv_heads) * text.head_dim
    return text.layers * text.hidden * (attention + 3 * text.intermediate)


def _best_rate(work: Callable[[int], float], cores: int, tries: int) -> float:
    """`work` runs on every core at once, without the GIL. It is given the core's number."""
    rates = []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(tries):
            started = time.perf_counter()
            rates.append(sum(threads.map(work, range(cores))) / (time.perf_counter() - started))
    return max(rates)


def _reading_rate(peaks: ctypes.CDLL, cores: int) -> float:
    """The best of several ways to read, since none is the fastest on every CPU."""
    memory, share = mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE), _READ_BYTES // cores // 64 * 64
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(start, 1, _READ_BYTES)
    peaks.read_streams.argtypes, peaks.read_streams.restype = [ctypes.c_size_t] * 4, ctypes.c_long

    def read(streams: int, ahead: int, core: int) -> float:
        return float(peaks.read_streams(start + core * share, share, streams, ahead))

    ways = product((1, 2, 4, 8), (0, 512, 2048))
    return max(_best_rate(partial(read, *way), cores, tries=4) for way in ways)


def _multiplying_rate(peaks: ctypes.CDLL, bits: int, cores: int) -> float:
    multiply = peaks[f"multiply_{bits}_bits"]
    multiply.argtypes, multiply.restype = [ctypes.c_long], ctypes.c_double
    return _best_rate(lambda _: multiply(_ROUNDS), cores, tries=10)
