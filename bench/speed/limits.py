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
_ROUNDS, _TRIES = 10_000_000, 2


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


class Peaks:
    """The best rates that the machine has reached. They drift, so each round measures again."""

    def __init__(self) -> None:
        self._cores, source = cpu_budget(), Path(__file__).with_name("peaks.cpp")
        with TemporaryDirectory() as folder:
            library = f"{folder}/peaks.so"
            flags = ("-O2", "-march=native", "-shared", "-fPIC")
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._memory = mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ctypes.memset(self._start, 1, _READ_BYTES)
        self._bytes_per_s, self._flops_per_s = 0.0, {16: 0.0, 8: 0.0}
        self.measure()

    def limits(self, bits: int) -> Limits:
        """For weights of that width. Those of 4 bits are multiplied as bytes."""
        return Limits(self._bytes_per_s, self._flops_per_s[max(bits, 8)])

    def measure(self) -> None:
        # No one way to read is the fastest on every CPU.
        for way in product((1, 2, 4, 8), (0, 512, 2048)):
            self._bytes_per_s = max(self._bytes_per_s, self._rate(partial(self._read, *way)))
        for bits, best in self._flops_per_s.items():
            self._flops_per_s[bits] = max(best, self._rate(partial(self._multiply, bits)))

    def _rate(self, work: Callable[[int], float]) -> float:
        """`work` runs on every core at once, without the GIL. It is given the core's number."""
        rates = []
        with ThreadPoolExecutor(self._cores) as threads:
            for _ in range(_TRIES):
                started = time.perf_counter()
                done = sum(threads.map(work, range(self._cores)))
                rates.append(done / (time.perf_counter() - started))
        return max(rates)

    def _read(self, streams: int, ahead: int, core: int) -> float:
        read, share = self._library.read_streams, _READ_BYTES // self._cores // 64 * 64
        read.argtypes, read.restype = [ctypes.c_size_t] * 4, ctypes.c_long
        return float(read(self._start + core * share, share, streams, ahead))

    def _multiply(self, bits: int, _core: int) -> float:
        multiply = getattr(self._library, f"multiply_{bits}_bits")
        multiply.argtypes, multiply.restype = [ctypes.c_long], ctypes.c_double
        return float(multiply(_ROUNDS))


def _in_layers(text: TextSpec) -> int:
    attention = 2 * (text.heads + text.kv_heads) * text.head_dim
    return text.layers * text.hidden * (attention + 3 * text.intermediate)
