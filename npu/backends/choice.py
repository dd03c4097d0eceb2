"""Which back end runs."""

from collections.abc import Callable

from npu.backends.base import Backend
from npu.backends.cpu.backend import CpuBackend
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.backends.reference import ReferenceBackend
from npu.config.spec import DType, ModelError


def choose_backend(name: str, dtype: DType, tick: Callable[[str], None]) -> Backend:
    """`name` is "auto", "reference", or one of the CPU back end's instruction sets."""
    supported = supported_instruction_sets()
    native = [instruction_set for instruction_set in supported if is_built(instruction_set)]
    if name in native:
        return CpuBackend(name, dtype, tick)
    if name == "auto" and native:
        return CpuBackend(native[0], dtype, tick)
    if name not in ("auto", "reference"):
        choices = ", ".join(["auto", *native, "reference"])
        raise ModelError(f"the back end {name} cannot run here; available: {choices}")
    backend = ReferenceBackend(tick)
    if name == "auto":
        needed = "they need x86-64 with AVX2, or aarch64 with the dot product"
        cure = "reinstall with a C++ compiler" if supported else needed
        backend.description += f"; slow, since the native kernels were not built ({cure})"
    return backend
