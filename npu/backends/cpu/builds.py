"""Which builds of the CPU kernels this machine can run. Free of torch."""

from importlib.util import find_spec
from pathlib import Path

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
# The CPU flags that each build of the kernels needs, best first.
INSTRUCTION_SETS = {
    "avx512_bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon": {"asimd", "asimddp", "asimdrdm", "atomics", "crc32"},  # ARMv8.2, with the dot product
}


def supported_instruction_sets() -> list[str]:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needed in INSTRUCTION_SETS.items() if needed <= flags]


def is_built(instruction_set: str) -> bool:
    return find_spec(f"npu.backends.cpu._{instruction_set}") is not None
